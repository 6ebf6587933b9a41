"""The result of `corruptions`."""

from collections import Counter
from typing import Any

import numpy as np

from fissure.engine.core.wording import counted, percent, quoted
from fissure.engine.jobs.context import Job
from fissure.engine.methods.corruptions import state
from fissure.engine.methods.corruptions.examples import showcase
from fissure.engine.methods.corruptions.gist import opening
from fissure.engine.methods.corruptions.kinds import NAMED, SEVERITIES
from fissure.engine.methods.corruptions.outcomes import (
    Condition,
    conditions,
    is_measured,
    wrong_in,
)
from fissure.engine.methods.corruptions.params import CorruptionsParams
from fissure.engine.methods.corruptions.state import UNCHANGED, Answers
from fissure.engine.models.info import ModelInfo
from fissure.engine.results.blocks import (
    Block,
    Cell,
    Finding,
    Group,
    Headline,
    Heatmap,
    Note,
    Picture,
    Pictures,
    Result,
    Table,
    Tone,
    where,
)
from fissure.engine.results.stats import Rate

_MOST_FINDINGS = 3
_STATES = {"met": "Holds", "missed": "Breaks", "open": "Not settled"}


def describe(job: Job, params: CorruptionsParams) -> Result:
    answers, kept = state.answers_of(job), job.stage(state.KEPT)
    if answers is None or kept is None:
        return Result()
    line, side = params.line(job.info), min(job.info.input_shape[1:])
    found, examples = conditions(answers, params.severity, line), job.stage(state.EXAMPLES)
    has_examples = examples is not None and job.run.complete
    blocks: list[Block] = [
        *opening(job, params, answers, found),
        *_headlines(answers, found, line),
        *_findings(answers, found, line, job.info),
        _pictures(answers, found, line, side, has_examples),
        _heatmap(answers),
        _breaking_table(found, line, side),
        _severity_table(answers, side),
        *_notes(answers, params, line),
    ]
    sets = [job.shown(state.KEPT, kept)]
    sets += [job.shown(state.EXAMPLES, examples, reference=True)] if examples else []
    summary = _summary(answers, found, job.info) | {
        "severity": params.severity,
        "min_accuracy": line,
    }
    return Result(summary, tuple(blocks), tuple(sets))


def _overall(answers: Answers) -> Rate:
    """The mean of the cells, which is as uncertain as the cell with the fewest images."""
    rates = [answers.rate(cell) for cell in answers.right]
    fewest = min(rates, key=lambda rate: rate.total)
    total = fewest.total * len(rates)
    return Rate(round(total * float(np.mean([r.value for r in rates]))), total, fewest.independent)


def _summary(answers: Answers, found: list[Condition], model: ModelInfo) -> dict[str, Any]:
    side = min(model.input_shape[1:])
    cells = [
        {"corruption": kind, "severity": severity, "images": len(right)}
        | answers.rate((kind, severity)).summary("accuracy")
        for (kind, severity), right in answers.right.items()
    ]
    kinds = [
        {
            "corruption": one.kind.name,
            "title": one.kind.title,
            "images": one.rate.total,
            **one.rate.summary("accuracy"),
            "bounds": list(one.bounds),
            "state": one.state,
            "breaks_at": one.breaks_at,
            "breaks_between": list(one.breaks_between),
            "strength": one.kind.text(one.breaks_at, side) if one.breaks_at else None,
            "worst_class": None if one.worst_class is None else model.class_names[one.worst_class],
            "worst_class_accuracy": one.worst_class_rate.value if one.worst_class_rate else None,
        }
        for one in found
    ]
    return {
        "images": len(answers.source),
        **answers.clean.summary("clean_accuracy"),
        **_overall(answers).summary("corrupted_accuracy"),
        "cells": cells,
        "conditions": kinds,
    }


def _headlines(answers: Answers, found: list[Condition], line: float) -> list[Headline]:
    states = Counter(one.state for one in found)
    met, missed, unsettled = states["met"], states["missed"], states["open"]
    # With few images, "0 of 14" would read as 14 failures.
    borne = f"{met} of {len(found)}" if met or not unsettled else "Not settled"
    headlines = [
        Headline(
            "Kinds of damage that it bears",
            borne,
            f"at severity {found[0].severity} of 5 · {missed} failed · {unsettled} not settled",
            f"Those under which the accuracy is surely {percent(line)} or more, at severity "
            f"{found[0].severity} of 5.",
        ),
        answers.clean.headline("Clean accuracy", "On the same images, before any damage."),
    ]
    if len(set(map(len, answers.right.values()))) == 1:
        help = f"The mean over {counted(len(found), 'kind')} of damage, each at five severities."
        right = where(set=state.KEPT_NAME, correct=True)
        headlines.append(_overall(answers).headline("Accuracy on degraded images", help, right))
    return headlines


def _findings(
    answers: Answers, found: list[Condition], line: float, model: ModelInfo
) -> list[Finding]:
    """The kinds that do most harm at the judged severity, of those that break it at any."""
    findings: list[Finding] = []
    for one in sorted(found, key=lambda one: one.rate.value):
        before = Rate.of(answers.right_before[: one.rate.total])
        if not one.breaks_at or one.rate.value >= before.value:
            continue
        text = (
            f"{one.kind.title} harms it{'' if findings else ' most'}: at severity {one.severity} "
            f"of 5 it is right on {one.rate.counts()} images, against {before.hits:,} without. "
            f"It was first below {percent(line)} at severity {one.breaks_at}."
        )
        if one.worst_class is not None and one.worst_class_rate:
            name = quoted(model.class_names[one.worst_class])
            text += f" Images of {name} suffer most, with {one.worst_class_rate.counts()} right."
        findings.append(Finding(text, one.wrong))
    return findings[:_MOST_FINDINGS]


def _level(found: Condition) -> str:
    if found.breaks_at:
        is_sure = found.breaks_between[1] == found.breaks_at
        return f"{'Breaks' if is_sure else 'May break'} at severity {found.breaks_at}"
    return f"No break seen by severity {found.holds_to}" if found.holds_to else "Not measured yet"


def _range(found: Condition) -> str:
    earliest, latest = found.breaks_between
    if earliest is None:
        return "Beyond 5"
    if latest is None:
        return f"{earliest} or higher" if earliest > 1 else "Any"
    return str(earliest) if earliest == latest else f"{earliest} to {latest}"


def _pictures(
    answers: Answers, found: list[Condition], line: float, side: int, has_examples: bool
) -> Pictures:
    among = answers.plan.total if has_examples else answers.plan.kept
    source = int(answers.source[showcase(answers, found, among)])

    def picture(label: str, detail: str, cell: state.Cell, tone: Tone) -> Picture:
        shown = where(source=source, corruption=cell[0], severity=cell[1])
        return Picture(label, detail, shown, shown if cell == UNCHANGED else wrong_in(cell), tone)

    pictures = []
    if has_examples:
        pictures.append(picture("Unchanged", f"{answers.clean.counts()} right", UNCHANGED, "plain"))
    for one in sorted(
        found, key=lambda one: (one.breaks_at or len(SEVERITIES) + 1, one.rate.value)
    ):
        cell = one.shown_cell
        detail = (
            f"{_level(one)} ({one.kind.text(cell[1], side)})\n{answers.rate(cell).counts()} right"
        )
        tones: dict[str, Tone] = {"met": "good", "missed": "bad", "open": "warning"}
        pictures.append(picture(one.kind.title, detail, cell, tones[one.state]))
    return Pictures(
        "Where each kind of damage breaks it",
        "Damage comes in severities from 1 to 5. Each picture shows the lowest at which the model "
        f"got fewer than {percent(line)} of the images right, or else the highest that was tried.",
        tuple(pictures),
    )


def _heatmap(answers: Answers) -> Heatmap:
    return Heatmap(
        "Accuracy under everyday damage",
        f"The accuracy is {percent(answers.clean.value)} before any damage."
        + " Blank cells were not needed to find where the model breaks."
        * any(not is_measured(answers, cell) for cell in answers.right),
        x_label="Severity",
        y_label="Damage",
        rows=tuple(Group(NAMED[kind].title, where(corruption=kind)) for kind in answers.plan.kinds),
        columns=tuple(Group(str(severity), where(severity=severity)) for severity in SEVERITIES),
        cells=tuple(
            (*divmod(number, len(SEVERITIES)), 100 * answers.rate(cell).value)
            for number, cell in enumerate(answers.plan.cells)
            if is_measured(answers, cell)
        ),
        unit="percent",
    )


def _breaking_table(found: list[Condition], line: float, side: int) -> Table:
    severity = found[0].severity
    rows = [
        (
            Cell(one.kind.title, where(corruption=one.kind.name)),
            Cell(one.kind.text(severity, side)),
            one.rate.cell(one.wrong),
            Cell(_STATES[one.state]),
            Cell(_level(one), wrong_in(one.shown_cell)),
            Cell(_range(one)),
        )
        for one in found
    ]
    return Table(
        f"Each kind against the line of {percent(line)}",
        "An outcome allows for chance, for stopping early and for the number of kinds. The last "
        "column gives the severities at which, for all that these images show, it may truly break.",
        ("Damage", f"Severity {severity}", "Accuracy", "Outcome", "As measured", "Could break at"),
        tuple(rows),
    )


def _severity_table(answers: Answers, side: int) -> Table:
    rows = {kind: [Cell(NAMED[kind].title, where(corruption=kind))] for kind in answers.plan.kinds}
    for kind, severity in answers.plan.cells:
        rate, text = answers.rate((kind, severity)), NAMED[kind].text(severity, side)
        counts = (
            f"{rate.counts()}\n{rate.interval()}" if is_measured(answers, (kind, severity)) else "–"
        )
        rows[kind].append(Cell(f"{counts}\n{text}", where(corruption=kind, severity=severity)))
    return Table(
        "Right answers at each severity",
        "Under each count stand its 95% interval and the strength of the damage.",
        ("Damage", *map(str, SEVERITIES)),
        tuple(map(tuple, rows.values())),
    )


def _notes(answers: Answers, params: CorruptionsParams, line: float) -> list[Note]:
    plan, notes = answers.plan, []
    if answers.clean.value < line:
        text = (
            f"The model is below the line of {percent(line)} before any damage, so the severity "
            "at which it breaks says little."
        )
        notes.append(Note(text, "warning"))
    if plan.budget and "colour-cast" in set(params.kinds or NAMED) - set(plan.kinds):
        notes.append(Note("Colour cast was left out: it does not apply to grey images."))
    if plan.in_every_cell < plan.total:
        text = (
            f"Each kind and severity took a random part of the {plan.total:,} images, which grew "
            "while its outcome was open. To score them all everywhere, run Corruptions with full "
            "effort."
        )
        notes.append(Note(text))
    if plan.kept < len(answers.source):
        text = (
            f"To keep the project small, only {counted(plan.kept, 'image')} can be viewed under "
            "all the damage" + ", with some errors of the others." * bool(plan.examples)
        )
        notes.append(Note(text.removesuffix(".") + "."))
    return notes
