"""The command that repeats a run."""

import re
import shlex
import sys

from fissure.engine.app.setup.request import first_inputs
from fissure.engine.core.records import read_meta
from fissure.engine.jobs.method import method_named
from fissure.engine.jobs.run_info import Inputs, RunInfo, run_key
from fissure.engine.methods.attacks.sizing import settings_to_repeat
from fissure.engine.project.project import Project
from fissure.engine.workflows.audit.method import PLAN
from fissure.engine.workflows.audit.schedule import AuditPlan

STORED = "project:"  # before an id, names a model or images that the project holds
CONTINUATION = "`" if sys.platform == "win32" else "\\"
_SPELT_OUT = 4  # choices


def repeat_command(project: Project, run_id: str) -> tuple[list[str], str]:
    """The command as quoted pieces, or none if it cannot be done, and a sentence to go with it."""
    run = project.run_info(run_id)
    if run.parent:
        command, note = repeat_command(project, run.parent)
        return command, f"This run was a part of run {run.parent}, and is repeated with it. {note}"
    if project.file is None:
        return [], "The run is in no project file, so no command can repeat it."
    earlier = _earlier_runs(project, run)
    if earlier is None:
        return [], "The run took a hand-picked selection of images, so no command can repeat it."
    method = method_named(run.method)
    settings, limit = settings_to_repeat(run), run.inputs.limit
    if (plan := run_key(run.id, "kept", PLAN)) in project.records and method.is_audit:
        # A time budget would choose another sample on another computer.
        settings["time_budget"], planned = None, read_meta(project.records, plan, AuditPlan)
        limit = planned.sample if planned.scored == planned.sample else limit
    words = ["fissure", run.method] if method.has_own_command else ["fissure", "run", run.method]
    words += ["--project", _as_argument(project.file.path.name), *_subject(project, run)]
    words += [word for other in earlier for word in ("--inputs", other)]
    words += [word for other in run.inputs.others for word in ("--against", STORED + other)]
    if run.inputs.seeds != "evaluation":
        words += ["--seeds", run.inputs.seeds]
    if limit:
        words += ["--sample" if run.inputs.sampled else "--limit", str(limit)]
    words += ["--seed", str(run.seed)]
    for field in method.fields:
        if field.key in settings and (settings[field.key], field.default) != (None, None):
            value = field.show(settings[field.key])
            every = len(field.choices) > _SPELT_OUT and value == field.show(field.choices)
            words += ["--set", f"{field.key}={'all' if every else value}"]
    note = "Run it in the folder of the project file, which holds the model and the images. "
    if settings.get("seconds") or settings.get("minutes"):
        note += "The run goes by the clock, so its figures vary with the speed of the computer."
    else:
        note += "On the same kind of device, with the same versions, "
        note += "this command gives the same figures."
    if method.plan_source == "file":
        note += " The plan's file must be in that folder too."
    if settings.get("photo"):
        note += " The photo must be in that folder too, as a file of that name."
    pieces: list[str] = []
    for word in words:
        joins = pieces and not word.startswith("--")
        pieces.append(f"{pieces.pop()} {quoted(word)}" if joins else word)
    return pieces, note


def _as_argument(file_name: str) -> str:
    return f"./{file_name}" if file_name.startswith("-") else file_name


def _subject(project: Project, run: RunInfo) -> list[str]:
    """Names only what differs from the project's first model and images."""
    method = method_named(run.method)
    used = run.inputs
    first = Inputs() if run.params.get("subject") else first_inputs(project, method)
    pairs = {"--model": (used.model, first.model), "--data": (used.data, first.data)}
    pairs["--train-data"] = (used.train_data, first.train_data)
    return [
        word
        for flag, (own, usual) in pairs.items()
        if own and own != usual
        for word in (flag, STORED + own)
    ]


def _earlier_runs(project: Project, run: RunInfo) -> list[str] | None:
    """The runs whose image sets, taken whole, are this run's."""
    left, found = run.inputs.sets, []
    while left:
        for other in reversed(project.ids("runs")):
            keys = [one.key for one in project.result(other).sets if not one.reference]
            taken = [ref.key if ref.rows is None else None for ref in left[: len(keys)]]
            if keys and keys == taken and other != run.id:
                found.append(other)
                left = left[len(keys) :]
                break
        else:
            return None
    return found


def quoted(word: str, platform: str = sys.platform) -> str:
    """Quotes a word for a POSIX shell, or on Windows for PowerShell."""
    if platform != "win32":
        return shlex.quote(word)
    if re.fullmatch(r"[\w=:./\\-]+", word):
        return word
    return "'" + re.sub("['‘’‚‛]", r"\g<0>\g<0>", word) + "'"
