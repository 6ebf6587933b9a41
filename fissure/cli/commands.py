"""What each command does."""

import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from msgspec import MsgspecError
from msgspec.structs import replace

from fissure.cli import printing
from fissure.cli.charts import write_charts
from fissure.cli.edits import asked_decisions, edit_lines
from fissure.cli.guesses import guess_json, guess_lines
from fissure.cli.status import Status
from fissure.cli.terminal import watch
from fissure.engine.app.demo import DEMO, PHOTO_DEMO
from fissure.engine.app.edits import DataEditor, check_labels_path
from fissure.engine.app.export.command_line import STORED
from fissure.engine.app.export.model import MODEL_SUFFIXES, export_model
from fissure.engine.app.export.plan import save_as_plan
from fissure.engine.app.export.report import check_report_path, write_report
from fissure.engine.app.export.runs import check_target, export_run
from fissure.engine.app.setup.descriptions import assumptions, model_facts, open_guesses, warnings
from fissure.engine.app.setup.input_warnings import set_warnings
from fissure.engine.app.setup.other_models import with_others
from fissure.engine.app.setup.plan_inputs import set_up_for
from fissure.engine.app.setup.request import Request
from fissure.engine.catalogue import method_named, registered
from fissure.engine.core.devices import choose_device, set_threads
from fissure.engine.core.errors import DamagedProject, UserError, first_line
from fissure.engine.core.files import require_content, sha256, unused_path
from fissure.engine.core.paths import projects_folder
from fissure.engine.core.progress import Work
from fissure.engine.importers.consent import trust_for_this_process
from fissure.engine.importers.preprocessing.reading_scores import score_readings
from fissure.engine.importers.seal import seal_of
from fissure.engine.jobs import runner
from fissure.engine.jobs.cluster import connect
from fissure.engine.jobs.method import Takes
from fissure.engine.models.info import ModelOptions
from fissure.engine.models.pipelines import with_preset
from fissure.engine.project.project import Project
from fissure.engine.project.rescue import save_sound_part, verify
from fissure.engine.report.signing import Signing
from fissure.engine.results.blocks import Result
from fissure.engine.workflows.plans.choices import with_values

_VERDICTS = {
    "pass": Status.DONE,
    "fail": Status.AUDIT_FAILED,
    "inconclusive": Status.AUDIT_INCONCLUSIVE,
}


def dispatch(options: Namespace) -> int:
    if options.threads:
        set_threads(options.threads)
    computing = (demo, check, run, audit, reproduce, apply, resume)
    commands = (*computing, methods, save_plan, show, edits, rescue, report, export)
    chosen = {command.__name__.replace("_", "-"): command for command in commands}[options.command]
    if options.cluster is None or chosen not in computing:
        return chosen(options)
    with closing(connect(options.cluster)) as cluster:
        return chosen(Namespace(**vars(options) | {"cluster": cluster}))


@contextmanager
def _opened(path: Path, *, read_only: bool = False) -> Iterator[Project]:
    created = not path.exists()
    project = Project.open(path, read_only=read_only)
    file = project.file
    assert file
    succeeded = False
    try:
        if read_only and file.is_empty and file.warnings:
            raise UserError(f"{path.name} holds nothing yet.", " ".join(file.warnings))
        printing.print_lines([f"Warning: {text}" for text in file.warnings], sys.stderr)
        yield project
        file.require_sound()
        succeeded = True
    except MsgspecError as error:
        if file.checksummed:
            raise
        raise DamagedProject(path, f"a record makes no sense ({first_line(error)})") from error
    finally:
        try:
            watch(file.save(tidy=succeeded), "Saving")
        finally:
            file.close()
            if created and file.is_empty:  # only now: Windows cannot remove a file that is open
                path.unlink(missing_ok=True)


def _model_named(project: Project, given: str) -> Path | str:
    if given.startswith("run:"):
        return project.model_of_run(given.removeprefix("run:"))
    return _file_or_id(project, "models", Path(given))


def _request(project: Project, options: Namespace) -> Request:
    model = None if options.model is None else _model_named(project, options.model)
    said = {k: v for k, v in vars(options).items() if k in ModelOptions.__struct_fields__}
    settings = with_preset(ModelOptions(**said))
    images = (getattr(options, name, None) for name in ("data", "train_data"))
    data, train_data = (given and _file_or_id(project, "data", given) for given in images)
    split = getattr(options, "split", None)
    return Request(model, data, train_data, settings, split, options.bit_depth)


def _file_or_id(project: Project, branch: str, given: Path) -> Path | str:
    if not str(given).startswith(STORED):
        return given
    if (wanted := str(given).removeprefix(STORED)) not in project.ids(branch):
        kind = "model" if branch == "models" else "images"
        raise UserError(f"The project holds no {kind} {wanted!r}.", "`fissure show` lists them.")
    return wanted


def _new_run(
    project: Project,
    method: str,
    settings: Mapping[str, object],
    request: Request,
    options: Namespace,
    earlier: Sequence[str] = (),
) -> str:
    declared = method_named(method)
    settings = with_values(declared, settings)
    sets = tuple(ref for run_id in earlier for ref in project.sets_of(run_id))
    device = choose_device(options.device)
    inputs = watch(set_up_for(project, declared, settings, request, device), "Setting up")
    trust = ModelOptions(trust_code=request.options.trust_code)
    others = [(_model_named(project, given), trust) for given in getattr(options, "against", ())]
    inputs = watch(with_others(project, declared, inputs, others, device), "Setting up")
    seeds = getattr(options, "seeds", inputs.seeds)
    inputs = replace(inputs, sets=sets, limit=options.limit, sample=options.sample, seeds=seeds)
    run_id = runner.start(project, method, settings, inputs, options.seed)
    if options.command != "check" and (request.model or request.data):
        told = [*warnings(project, inputs), *assumptions(project, inputs)]
        printing.print_lines(told, sys.stderr)
    printing.print_lines([f"Warning: {text}" for text in set_warnings(project, inputs)], sys.stderr)
    if declared.is_audit:
        seconds = runner.estimate(project, method, settings, inputs, device)
        printing.print_lines([f"This should take {printing.duration(seconds or 0)}."], sys.stderr)
    _execute(project, run_id, options, method)
    return run_id


def _execute(project: Project, run_id: str, options: Namespace, title: str) -> None:
    project.cluster = options.cluster
    device = choose_device(options.device)
    watch(project.save(), "Saving")
    work = runner.execute(project, run_id, device)
    trains = Takes.TRAINING in method_named(project.run_info(run_id).method).takes
    watch(_forewarning(project, run_id, work) if trains else work, title)
    watch(project.save(), "Saving")


def _forewarning(project: Project, run_id: str, work: Work[Result]) -> Work[None]:
    """Tells that a training will buy little while there is still time to stop it."""
    told = False
    with closing(work):
        for progress in work:
            due = progress.refreshed and not told
            if due and (forecast := project.result(run_id).summary.get("forecast")):
                printing.print_lines([f"Warning: {forecast}"], sys.stderr)
                told = True
            yield progress


def _print_run(project: Project, run_id: str, options: Namespace, /, **paths: Path) -> Status:
    info, result = project.run_info(run_id), project.result(run_id)
    if options.json:
        printing.print_json(printing.run_json(info, result) | {k: str(p) for k, p in paths.items()})
    else:
        places = [f"{name.capitalize()}: {path}" for name, path in paths.items()]
        printing.print_lines([printing.run_line(info), *printing.result_lines(result), *places])
    return _verdict_status(project, run_id)


def _verdict_status(project: Project, run_id: str) -> Status:
    method, summary = method_named(project.run_info(run_id).method), project.result(run_id).summary
    # A plan has a verdict only if one of its steps gives one.
    if method.gives_verdict or (method.plan_source and "verdict" in summary):
        return _VERDICTS[summary["verdict"]]
    return Status.DONE


def _print_written(
    options: Namespace, facts: dict[str, object], warned: list[str], told: Sequence[str] = ()
) -> Status:
    if options.json:
        printing.print_json(facts)
    else:
        printing.print_lines(
            [f"Wrote {options.to}", *told, *(f"Warning: {text}" for text in warned)]
        )
    return Status.DONE


def demo(options: Namespace) -> Status:
    path = unused_path((options.out or projects_folder()) / "demo.h5").resolve()
    written = unused_path(path.with_suffix(".html"))
    check_report_path(written)
    with _opened(path) as project:
        subject = PHOTO_DEMO if options.photos else DEMO
        run_id = _new_run(project, "audit", {"preset": "quick"}, subject, options)
        watch(write_report(project, [run_id], written), "Writing the report")
        _print_run(project, run_id, options, project=path, report=written)
    return Status.DONE  # the demo shows a verdict; it does not gate on it


def methods(options: Namespace) -> Status:
    if options.json:
        printing.print_json({"methods": [printing.method_json(method) for method in registered()]})
    else:
        printing.print_lines([line for m in registered() for line in printing.method_lines(m)])
    return Status.DONE


def check(options: Namespace) -> Status:
    project = Project()
    run_id = _new_run(project, "accuracy", {}, _request(project, options), options)
    inputs, result = project.run_info(run_id).inputs, project.result(run_id)
    assert inputs.model and inputs.data
    model = project.model_info(inputs.model)
    assumed, warned = assumptions(project, inputs), warnings(project, inputs)
    guesses, readings = open_guesses(project, inputs), {}
    for guess in guesses if options.readings else ():
        subject = project.load_model(inputs.model), project.dataset(inputs.data)
        scoring = score_readings(guess.topic, *subject, choose_device(options.device))
        readings[guess.topic] = watch(scoring, "Scoring the readings")
    if options.json:
        understood = {
            "classes": model.classes,
            "class_names": model.class_names,
            "architecture": model.architecture,
            "input_shape": model.input_shape,
            "preprocessing": model.preprocessing,
            "output": model.output,
            "checked": model.notes,
            "guesses": [guess_json(guess, readings.get(guess.topic, [])) for guess in guesses],
        }
        printing.print_json(result.summary | understood | {"assumed": assumed, "warnings": warned})
    else:
        lines = [f"{label}: {value}" for label, value in model_facts(model)]
        lines += [project.data_info(inputs.data).split_text(), *printing.result_lines(result)]
        lines += [f"Assumed: {text}" for text in assumed]
        lines += [f"Warning: {text}" for text in warned]
        printing.print_lines([*lines, *guess_lines(guesses, readings)])
    return Status.DONE


def run(options: Namespace) -> Status:
    _signing(options)  # a bad date is refused before the work
    if options.report:
        _check_report(options.report, options.project)
    with _opened(options.project) as project:
        request, settings = _request(project, options), dict(options.set)
        run_id = _new_run(project, options.method, settings, request, options, options.inputs)
        return _print_run(project, run_id, options, **_reported(project, run_id, options))


def _reported(project: Project, run_id: str, options: Namespace) -> dict[str, Path]:
    """A paper always ends in a report: beside the project, if no place is named."""
    target = getattr(options, "report", None)
    if target is None and method_named(project.run_info(run_id).method).plan_source == "paper":
        target = unused_path(options.project.with_suffix(".html"))
    if target is None:
        return {}
    watch(write_report(project, [run_id], target, _signing(options)), "Writing the report")
    return {"report": target}


def _signing(options: Namespace) -> Signing:
    return Signing.read(*(getattr(options, key, None) for key in ("purpose", "author", "signed")))


def _check_report(target: Path, project: Path) -> None:
    if target.resolve() == project.resolve():
        raise UserError("The report would replace the project.", "Give it another name.")
    check_report_path(target)


def audit(options: Namespace) -> Status:
    return run(Namespace(**vars(options), method="audit", inputs=[]))


def reproduce(options: Namespace) -> Status:
    settings = [*options.set, ("paper", options.paper)]
    return run(Namespace(**vars(options) | {"set": settings}, method="reproduce", inputs=[]))


def apply(options: Namespace) -> Status:
    settings = [*options.set, ("file", str(options.plan.resolve()))]
    return run(Namespace(**vars(options) | {"set": settings}, method="plan", inputs=[]))


def save_plan(options: Namespace) -> Status:
    with _opened(options.project, read_only=True) as project:
        warned = save_as_plan(project, options.runs, options.to)
    return _print_written(options, {"to": str(options.to), "warnings": warned}, warned)


def _stopped(project: Project) -> list[str]:
    """A run that failed may well fail again, so it is tried only by name, and never in silence."""
    runs = [info for info in project.runs() if not info.parent]
    stopped = [info.id for info in runs if info.state == "unfinished"]
    for info in (info for info in reversed(runs) if info.state == "failed"):
        failure = UserError(
            f"Run {info.id} failed ({info.error.rstrip('.')}).",
            f"To try it again, add {info.id} after the project's name.",
        )
        if not stopped and info is runs[-1]:
            raise failure
        printing.print_lines([f"Warning: {failure}"], sys.stderr)
    return stopped


def resume(options: Namespace) -> Status:
    require_content(options.project)
    if options.trust_code:
        trust_for_this_process()
    with _opened(options.project) as project:
        chosen = [project.run_info(options.run).id] if options.run else _stopped(project)
        reports = {}
        for run_id in chosen:
            _execute(project, run_id, options, "Resuming")
            reports[run_id] = _reported(project, run_id, options)
        if options.json:
            runs = [printing.run_json(project.run_info(id), project.result(id)) for id in chosen]
            for told in runs:
                told |= {name: str(path) for name, path in reports[told["run"]].items()}
            printing.print_json((runs[-1] if runs else {}) | {"runs": runs})
        else:
            for run_id in chosen:
                _print_run(project, run_id, options, **reports[run_id])
            if not chosen:
                printing.print_lines(["No run was left unfinished."])
        statuses = {_verdict_status(project, run_id) for run_id in chosen}
        return min(statuses - {Status.DONE}, default=Status.DONE)


def show(options: Namespace) -> Status:
    verified = watch(verify(options.project), "Checking") if options.verify else None
    with _opened(options.project, read_only=True) as project:
        assert project.file
        warned = [*project.file.warnings, *(verified.remarks if verified else ())]
        runs = [(info, project.result(info.id)) for info in project.runs()]
        if options.json:
            facts = {"runs": [printing.run_json(*pair) for pair in runs], "warnings": warned}
            printing.print_json(facts | ({"verified": verified.records} if verified else {}))
            return Status.DONE
        lines = [f"Model {id}: {project.model_info(id).name}" for id in project.ids("models")]
        for data_id in project.ids("data"):
            data = project.data_info(data_id)
            size = f"{data.count:,}" + (f", at {data.depth.bits} bits" if data.depth else "")
            lines.append(f"Images {data_id}, for {data.purpose}: {data.name} ({size})")
        for info, result in runs:
            figures = printing.result_lines(result, brief=True)
            lines += [printing.run_line(info), *(f"  {line}" for line in figures)]
        printing.print_lines(lines or ["The project is empty."])
        if verified:
            printing.print_lines([verified.text])
    return Status.DONE


def edits(options: Namespace) -> Status:
    require_content(options.project)
    asked = options.correct, options.exclude, options.keep, options.undo, options.undo_all
    with _opened(options.project, read_only=not any(asked)) as project:
        editor = DataEditor.of(project, options.run)
        if options.to:
            check_labels_path(options.to)
        if any(asked):
            editor.decide(asked_decisions(editor, options))
        if options.to:
            editor.export_labels(options.to)
        written = {"to": str(options.to)} if options.to else {}
        facts, lines = editor.edits.summary() | {"edits": editor.listing()}, edit_lines(editor)
    if options.json:
        printing.print_json(facts | written)
    else:
        printing.print_lines([*lines, *(f"Wrote {path}" for path in written.values())])
    return Status.DONE


def rescue(options: Namespace) -> Status:
    if options.to.exists():
        raise UserError(f"{options.to} exists already.", "Give the new project another name.")
    warned = watch(save_sound_part(options.project, options.to), "Saving what is sound")
    return _print_written(options, {"to": str(options.to), "warnings": warned}, warned)


def report(options: Namespace) -> Status:
    with _opened(options.project, read_only=True) as project:
        _check_report(options.to, options.project)
        chosen = options.runs or [info.id for info in project.runs() if not info.parent]
        watch(write_report(project, chosen, options.to, _signing(options)), "Writing the report")
    return _print_written(options, {"runs": chosen, "report": str(options.to)}, [])


def export(options: Namespace) -> Status:
    with _opened(options.project, read_only=True) as project:
        suffix, warned = options.to.suffix.lower(), []
        if options.run.startswith(STORED) and suffix in MODEL_SUFFIXES:
            check_target(options.to)
            model = str(_model_named(project, options.run))
            warned = watch(export_model(project, model, options.to), "Exporting")
        elif options.chart or suffix in (".png", ".svg"):
            write_charts(project, options.run, options.chart, options.to)
        else:
            warned = watch(export_run(project, options.run, options.to), "Exporting")
        if suffix not in MODEL_SUFFIXES and not project.run_info(options.run).complete:
            warned.append(f"Run {options.run} is unfinished, so only a part of it was exported.")
    facts: dict[str, object] = {"run": options.run, "to": str(options.to), "warnings": warned}
    told = []
    if suffix in MODEL_SUFFIXES and (seal := seal_of(options.to)):
        facts |= {"model_checksum": seal.checksum, "sha256": (own := sha256(options.to))}
        told = [f"Model checksum, as in reports: {seal.checksum}", f"SHA-256 of this file: {own}"]
    return _print_written(options, facts, warned, told)
