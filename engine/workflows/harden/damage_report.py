"""The part of Harden's result that sets the two models side by side on poor images."""

from typing import Any

from msgspec.structs import replace

from fissure.engine.core.wording import counted, joined
from fissure.engine.jobs.context import Job
from fissure.engine.methods.corruptions.kinds import NAMED, SEVERITIES, TITLES
from fissure.engine.methods.training.report import before_and_after
from fissure.engine.results.blocks import Block, Cell, Finding, Note, Result, Table, Where, where
from fissure.engine.workflows.harden.comparison import (
    CHANGED,
    CHANGED_NAME,
    CLEAN,
    Answers,
    answers_of,
    pooled,
)
from fissure.engine.workflows.harden.state import WEAKNESSES, WITHHELD, HardenParams
from fissure.engine.workflows.harden.weaknesses import Weaknesses

_FIGURES = {  # by summary key: the label, and what it means
    "clean_accuracy": ("Clean accuracy", "On unchanged evaluation images."),
    "degraded_accuracy": (
        "Damage that it trained on",
        "Accuracy on evaluation images under the kinds of damage that it learned from.",
    ),
    "unseen_accuracy": (
        "Other damage",
        "Accuracy under the kinds that it did not learn from. Real poor images differ from any "
        "made ones, so expect a gain between this one and that on the trained kinds.",
    ),
}


def describe_damage(job: Job, params: HardenParams) -> Result:
    weaknesses, answers = job.kept_as(WEAKNESSES, Weaknesses), answers_of(job, params)
    if weaknesses is None:
        return Result()
    summary: dict[str, Any] = {"kinds": list(weaknesses.kinds)}
    summary["slices"] = [
        {"name": name, "training_images": len(rows)} for name, rows in weaknesses.slices.items()
    ]
    notes = _notes(weaknesses)
    if len(answers) < 2:
        return Result(summary, tuple(notes))
    trained = [answers[kind] for kind in weaknesses.kinds]
    others = [one for kind, one in answers.items() if kind not in (CLEAN, *weaknesses.kinds)]
    blocks: list[Block] = []
    summary["original"] = {}
    for (key, words), parts in zip(
        _FIGURES.items(), ([answers[CLEAN]], trained, others), strict=True
    ):
        if not parts:
            continue
        before, after = pooled(parts).rates
        summary |= after.summary(key)
        summary["original"] |= before.summary(key)
        if key != "clean_accuracy" or not params.against_attacker:
            blocks.append(before_and_after(*words, after, before, where(set=CHANGED_NAME)))
    gain = pooled(trained).change
    summary |= {"degraded_gain": gain.value, "degraded_gain_interval": list(gain.bounds())}
    summary["conditions"] = [
        {"corruption": kind, "trained": kind in weaknesses.kinds, "images": len(one.images)}
        | one.rates[0].summary("original_accuracy")
        | one.rates[1].summary("accuracy")
        for kind, one in answers.items()
        if kind != CLEAN
    ]
    blocks += [*_findings(job, answers), _table(answers, weaknesses, params), *notes]
    changed = job.stage(CHANGED)
    shown = (
        (replace(job.shown(CHANGED, changed), reference=params.against_attacker),)
        if changed
        else ()
    )
    return Result(summary, tuple(blocks), shown)


def _changed(kind: str, *, correct: bool) -> Where:
    return where(set=CHANGED_NAME, corruption=kind, correct=correct)


def _findings(job: Job, answers: dict[str, Answers]) -> list[Finding]:
    """The largest gain, and every sure loss."""
    changes = {kind: one.change for kind, one in answers.items() if kind != CLEAN}
    best = max(changes, key=lambda kind: changes[kind].value)
    findings = [
        Finding(
            f"It has become worse under {NAMED[kind].noun}: {change}.",
            _changed(kind, correct=False),
        )
        for kind, change in changes.items()
        if change.bounds()[1] < 0
    ]
    if changes[best].bounds()[0] > 0 and not job.kept_as(WITHHELD, str):
        text = f"It has gained most under {NAMED[best].noun}: {changes[best]}."
        findings.append(Finding(text, _changed(best, correct=True)))
    return findings


def _table(answers: dict[str, Answers], weaknesses: Weaknesses, params: HardenParams) -> Table:
    rows = []
    for kind in sorted(answers, key=lambda kind: (kind != CLEAN, kind not in weaknesses.kinds)):
        before, after = answers[kind].rates
        rows.append(
            (
                Cell(TITLES.get(kind, "None"), where(set=CHANGED_NAME, corruption=kind)),
                Cell("Yes" if kind in (CLEAN, *weaknesses.kinds) else "No"),
                before.cell(_changed(kind, correct=True)),
                after.cell(_changed(kind, correct=False)),
                Cell(str(answers[kind].change)),
            )
        )
    levels = " to ".join(map(str, sorted({params.severity, SEVERITIES[-1]})))
    caption = (
        f"Both models saw the same evaluation images, damaged at severity {levels}. A click shows "
        "a few that only that model gets wrong. Intervals are 95%."
    )
    header = ("Damage", "Trained on", "Original", "New model", "Change")
    return Table("Before and after, on poor images", caption, header, tuple(rows))


def _notes(weaknesses: Weaknesses) -> list[Note]:
    text = f"It trains on {joined([NAMED[kind].noun for kind in weaknesses.kinds])}."
    if weaknesses.runs:
        text += (
            f" It draws on what run {' and run '.join(weaknesses.runs)} found on the same "
            "evaluation images, so confirm the gain on new ones."
        )
    notes = [Note(text)]
    for name, rows in weaknesses.slices.items():
        if rows:
            found = counted(len(rows), "training image")
            text = f"The weak slice “{name}” has {found}, which it sees three times as often."
        else:
            text = f"No training image is known to lie in the weak slice “{name}”. Collect some."
        notes.append(Note(text, "plain" if rows else "warning"))
    return notes
