"""Saves some of a project's runs as a plan, which can then be applied to another model."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fissure.engine.app.export.runs import check_target
from fissure.engine.app.setup.request import latest_settings
from fissure.engine.app.window.editing import label_of
from fissure.engine.core.errors import UserError
from fissure.engine.core.files import replacing
from fissure.engine.jobs.method import method_named
from fissure.engine.jobs.run_info import RunInfo, SetRef, id_order, run_key
from fissure.engine.methods.attacks.sizing import settings_to_repeat
from fissure.engine.project.project import Project
from fissure.engine.workflows.plans.format import FORMAT, SUBJECT


class _Unrepeatable(Exception):
    """Why a run cannot be a step."""


def save_as_plan(project: Project, run_ids: Sequence[str], target: Path) -> list[str]:
    """Saves the named runs, or all, with those they build on. Warns of each that is left out."""
    if target.suffix.lower() != ".toml":
        raise UserError(f"A plan cannot be written as {target.name}.", "Give a .toml file.")
    check_target(target)
    runs = [project.run_info(id) for id in run_ids] or [r for r in project.runs() if not r.parent]
    writer, warnings = _PlanWriter(project), []
    for run in sorted(runs, key=lambda run: id_order(run.id)):
        before = dict(writer.steps), writer.subject
        try:
            writer.step_of(run)
        except _Unrepeatable as why:
            writer.steps, writer.subject = before
            warnings.append(f"Run {run.id} is left out: {why}.")
    if not writer.steps:
        raise UserError("There is no run to save as a plan.", " ".join(warnings) or "Make some.")
    with replacing(target) as file:
        file.write(writer.text(target.stem).encode(errors="replace"))
    return warnings


class _PlanWriter:
    def __init__(self, project: Project) -> None:
        self._project = project
        parts_first = sorted(project.runs(), key=lambda run: not run.parent)  # so the whole wins
        self._makers = {project.model_made_by(run.id): run for run in parts_first}
        self.steps: dict[str, dict[str, Any]] = {}
        self.subject: tuple[str | None, str | None] = None, None  # the model and the images

    def step_of(self, run: RunInfo) -> str:
        name, inputs = f"{run.method}-{run.id.replace('.', '-')}", run.inputs  # TOML splits at dots
        if name in self.steps:
            return name
        method = method_named(run.method)
        if method.plan_source:
            raise _Unrepeatable(f"run {run.id} is a plan itself")
        if run.state == "failed":
            raise _Unrepeatable(f"run {run.id} failed")
        if self.subject[1] not in (None, inputs.data):
            raise _Unrepeatable(f"run {run.id} is on other images than the runs before it")
        self.subject = self.subject[0], inputs.data
        step: dict[str, object] = {
            "method": run.method,
            "model": self._model(inputs.model),
            "others": [self._model(other) for other in inputs.others],
            "sets": [self._part(ref) for ref in inputs.sets],
            "seeds": inputs.seeds,
            "sample" if inputs.sampled else "limit": inputs.limit,
            "seed": run.seed,
        }
        usual = {"model": SUBJECT, "seeds": "evaluation"}
        step = {key: value for key, value in step.items() if value and value != usual.get(key)}
        # Every setting, and not only the unusual ones: a later default must not change the plan.
        settings = settings_to_repeat(run)
        step["settings"] = {
            field.key: "auto" if value is None else _setting(value, field.show(value))
            for field in method.fields
            if (value := settings.get(field.key, field.default)) is not None or field.default
        }
        self.steps[name] = step | {"label": label_of(self._project, run_key(run.id)).name}
        return name

    def _model(self, model: str | None) -> str:
        if model is None:
            return SUBJECT
        while earlier := self._project.model_info(model).replaces:
            model = earlier
        if maker := self._makers.get(model):
            return self.step_of(maker)
        model = latest_settings(self._project, model)
        if self.subject[0] not in (None, model):
            name = self._project.model_info(model).name
            raise _Unrepeatable(f"it needs {name}, and a plan starts from one model")
        self.subject = model, self.subject[1]
        return SUBJECT

    def _part(self, ref: SetRef) -> str | dict[str, str]:
        if ref.rows is not None:
            raise _Unrepeatable("it builds on a hand-picked selection of images")
        maker = self._project.run_info(str(ref.run))
        own = [one.key for one in self._project.result(maker.id).sets if not one.reference]
        step = self.step_of(maker)
        return step if own == [ref.key] else {"step": step, "set": ref.key.partition("/stages/")[2]}

    def text(self, title: str) -> str:
        lines = [f"format = {FORMAT}", f"title = {_toml(title)}"]
        for name, step in self.steps.items():
            comment = [f"# {_toml(step['label'])}"] if step["label"] else []
            lines += ["", *comment, f"[steps.{name}]"]
            lines += [
                f"{k} = {_toml(v)}" for k, v in step.items() if k not in ("settings", "label")
            ]
            lines += [f"settings.{key} = {_toml(value)}" for key, value in step["settings"].items()]
        return "\n".join(lines) + "\n"


def _setting(value: object, shown: str) -> object:
    return shown if isinstance(value, float) and "/" in shown else value


def _toml(value: object) -> str:
    """JSON writes texts, numbers and truth values as TOML does, but for the DEL character."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {_toml(part)}" for key, part in value.items()) + " }"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_toml, value))}]"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", " ")
