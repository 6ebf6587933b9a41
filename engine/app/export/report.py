"""Gathers what a report says about some runs, and writes it as HTML or PDF."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import date
from pathlib import Path

from fissure.engine.app.export import kept_signing
from fissure.engine.app.export.command_line import CONTINUATION, repeat_command
from fissure.engine.app.export.identity import file_hash, identity_rows
from fissure.engine.app.export.report_examples import ShownImages
from fissure.engine.app.export.runs import check_target
from fissure.engine.app.setup import descriptions
from fissure.engine.app.setup.input_warnings import data_of, set_warnings
from fissure.engine.app.window.editing import label_of
from fissure.engine.core.errors import UserError
from fissure.engine.core.files import replacing
from fissure.engine.core.progress import Progress, Work, within
from fissure.engine.core.version import VERSION
from fissure.engine.data.readers.source_columns import is_about_columns
from fissure.engine.jobs import runner
from fissure.engine.jobs.method import Step, method_named
from fissure.engine.jobs.run_info import RunInfo, run_key
from fissure.engine.jobs.setting_words import differences, settings_in_words, unusual_settings
from fissure.engine.project.project import Project
from fissure.engine.project.store import LostRecord
from fissure.engine.report.document import (
    Facts,
    IllustratedFinding,
    Report,
    Section,
    sorted_blocks,
)
from fissure.engine.report.front_page import front_page_of
from fissure.engine.report.local_paths import without_local_paths
from fissure.engine.report.signing import AS_BEFORE, Signing, date_text
from fissure.engine.report.texts import without_flags
from fissure.engine.results.alarms import alarm_table
from fissure.engine.results.empty_charts import without_empty_charts

_SUFFIXES = (".html", ".htm", ".pdf")
_GATHERING = 0.3  # the share of the progress that comes before the layout
_TOO_EARLY = (
    "This project file was copied too early. It lacks work that was still being saved, so runs or "
    "parts of them may be missing from this report."
)
_LOST_PICTURES = (
    "Some of the project's images were lost to damage, so their pictures are left out. The figures "
    "were computed before that, and still cover them."
)


def check_report_path(target: Path) -> None:
    """Refuses now what would otherwise fail only after the work is done."""
    if target.suffix.lower() not in _SUFFIXES:
        raise UserError(
            f"A report cannot be written as {target.name or target}.", "Give a .html or .pdf file."
        )
    check_target(target)


def write_report(
    project: Project, run_ids: Sequence[str], target: Path, signing: Signing = AS_BEFORE
) -> Work[None]:
    check_report_path(target)
    if not run_ids:
        raise UserError("There is no run to report on.", "Run an audit or another method first.")
    runs = [project.run_info(run_id) for run_id in dict.fromkeys(run_ids)]
    details = differences(runs, {run.method: method_named(run.method).fields for run in runs})
    sections: list[Section] = []
    for done, run in enumerate(runs):
        yield Progress(_GATHERING * done / len(runs), "Writing the report")
        section = without_flags(_section(project, run, details[run.id]))
        sections.append(_without_repeats(section, sections))
    given, signing = signing, kept_signing.completed(project, run_ids, signing)
    title, front_page = _title(project, runs), front_page_of(sections)
    report = without_local_paths(Report(title, _byline(project), sections, signing, front_page))
    # Imported here, because Matplotlib takes a second to load.
    if target.suffix.lower() == ".pdf":
        from fissure.engine.report.pdf import as_pdf as lay_out
    else:
        from fissure.engine.report.html import as_html as lay_out
    content = yield from within(lay_out(report), _GATHERING, 1, "Writing the report")
    with replacing(target) as file:
        file.write(content)
    if given != AS_BEFORE:
        kept_signing.keep(project, run_ids, signing)


def _without_repeats(section: Section, earlier: list[Section]) -> Section:
    def once(told: Facts) -> Facts:
        first = next((other for other in earlier if told in other.facts), None)
        return Facts(told.heading, [("The same as in", first.title)]) if first else told

    return replace(section, facts=list(map(once, section.facts)))


def _title(project: Project, runs: list[RunInfo]) -> str:
    models = {project.model_info(run.inputs.model).name for run in runs if run.inputs.model}
    what = "Robustness report"
    if len(runs) == 1:
        method = method_named(runs[0].method)
        what = "Robustness audit" if method.is_audit else method.title
    return f"{what}: {models.pop()}" if len(models) == 1 else what


def _byline(project: Project) -> str:
    source = f", from the project {project.file.path.name}" if project.file else ""
    return f"Written by Fissure {VERSION} on {date_text(date.today())}{source}"


def _section(project: Project, run: RunInfo, detail: str) -> Section:
    method, label = method_named(run.method), label_of(project, run_key(run.id))
    try:
        result = runner.as_it_stands(project, run.id)  # with any marks made since it ran
    except LostRecord:
        result = project.result(run.id)
    shown = ShownImages(project, result.sets)
    blocks = sorted_blocks(list(without_empty_charts(result.blocks, shown.columns)))
    findings = [IllustratedFinding(one.text, shown.cases_of(one)) for one in blocks.findings]
    plates = list(map(shown.plate, blocks.pictures))
    examples = [] if findings or plates else shown.examples()
    gaps = _gaps(project, run, shown)
    warnings = [*gaps, *(note.text for note in blocks.notes if note.tone in ("warning", "bad"))]
    warnings += [*set_warnings(project, run.inputs), *descriptions.warnings(project, run.inputs)]
    warnings = list(dict.fromkeys(warnings))
    told = descriptions.assumptions(project, run.inputs)
    assumptions = [text for text in told if not is_about_columns(text)]
    command, command_note = repeat_command(project, run.id)
    name = label.name or ", ".join(filter(None, (method.title, detail)))
    own_note = [f"Note: {label.note}"] if label.note else []
    return Section(
        title=f"{name} (run {run.id})",
        about=" ".join(own_note if blocks.verdicts else [method.about, *own_note]),
        verdict=next(iter(blocks.verdicts), None),
        gist=blocks.gists[0].text if blocks.gists else "",
        scenarios=[one for block in blocks.scenarios for one in block.scenarios],
        steps=[step for step in blocks.steps if not step.report],
        plates=plates,
        headlines=blocks.headlines,
        findings=findings,
        examples=examples,
        plots=blocks.plots,
        tables=[*map(alarm_table, blocks.thresholds), *blocks.tables],
        columns=shown.columns,
        warnings=warnings,
        cautions=[*gaps, *(note.text for note in blocks.notes if note.prominent)],
        assumptions=assumptions,
        notes=[note for note in blocks.notes if note.text not in (*warnings, *assumptions)],
        facts=[one for one in _facts(project, run) if one.rows],
        command=command,
        continuation=CONTINUATION,
        command_note=command_note,
    )


def _gaps(project: Project, run: RunInfo, shown: ShownImages) -> list[str]:
    """What is missing from the run, or from the project."""
    gaps = [_TOO_EARLY] if project.file and project.file.opened.too_early else []
    if shown.lost_pictures:
        gaps.append(_LOST_PICTURES)
    if not run.complete:
        state = f"failed ({run.error})" if run.error else "was stopped before its end"
        gaps.append(f"This run {state}, so its figures cover only a part of the work.")
    return gaps


def _facts(project: Project, run: RunInfo) -> list[Facts]:
    method, inputs, found = method_named(run.method), run.inputs, []
    further = (("Further model", other) for other in inputs.others)
    made = ("Model made", project.model_made_by(run.id))
    for heading, model_id in (("Model", inputs.model), *further, made):
        if model_id is None:
            continue
        model = project.model_info(model_id)
        origin = identity_rows(project, model_id)
        known = descriptions.model_facts(model)
        inherits = model.parent and model.parent == inputs.model
        found.append(Facts(heading, [*(known[:1] if inherits else known), *origin]))
    only_attacks = method.step in (Step.SET_UP, Step.ATTACK) and inputs.seeds != "training"
    training = None if only_attacks else inputs.train_data
    origins = sorted({data_of(project, ref) for ref in inputs.sets} - {inputs.data, training})
    others = (("Images behind a given set", data_id) for data_id in origins)
    for heading, data_id in (("Images", inputs.data), *others, ("Training images", training)):
        if data_id:
            data = project.data_info(data_id)
            rows = [
                ("Source", data.name),
                ("Use", data.split_text()),
                ("SHA-256", file_hash(project, "data", data_id, data.sha256)),
            ]
            if data.depth:
                rows.append(("Bit depth", f"{data.depth.bits} ({data.depth.origin})"))
            if further_columns := list(filter(is_about_columns, data.notes)):
                rows.append(("Further columns", " ".join(further_columns)))
            if not data.labelled:
                rows.append(("Labels", "The model's own answers"))
            found.append(Facts(heading, rows))
    settings = settings_in_words(method.fields, run)
    part = "Limit on the random sample" if inputs.sampled else "Image limit"
    about_run = [
        ("Run", run.id),
        ("Started", run.created.replace("T", " ").replace("+00:00", " UTC")),
        ("Computing time", f"{run.seconds:,.1f} s on {run.device or 'no device'}"),
        ("Seed", str(run.seed)),
        *([(part, f"{inputs.limit:,}")] if inputs.limit else []),
        ("Versions", ", ".join(f"{name} {number}" for name, number in run.versions.items())),
        *([("Method from", method.paper)] if method.paper else []),
    ]
    parts = [
        (f"{method_named(part.method).title} (run {part.id})", _part_text(part, run))
        for part in project.runs()
        if part.parent == run.id
    ]
    return [*found, Facts("Settings", settings), Facts("Run", about_run), Facts("Parts", parts)]


def _part_text(part: RunInfo, whole: RunInfo) -> str:
    """Its size, its time, and the settings that are neither usual nor the whole run's."""
    fields = method_named(part.method).fields
    own = [f for f in fields if part.params.get(f.key) not in whole.params.values()]
    told = [f"Up to {part.inputs.limit:,} images"] if part.inputs.limit else []
    told += [*unusual_settings(own, part), f"{part.seconds:,.1f} s"]
    return " · ".join(told if part.complete else [*told, "not run to its end"])
