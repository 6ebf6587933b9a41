"""How two models differ: paired changes, class by class, and the images behind them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec.structs import replace

from fissure.engine.core.wording import aligned_percent
from fissure.engine.data.imageset import ImageSet
from fissure.engine.methods.training import report
from fissure.engine.methods.training.evaluation import NEW, ORIGINAL, ModelEvaluation, ModelScores
from fissure.engine.methods.training.outcome import collapsed
from fissure.engine.models.info import ModelInfo
from fissure.engine.results.blocks import (
    SAVE_A_REPORT,
    Bars,
    Block,
    Cell,
    Finding,
    Gist,
    Group,
    Headline,
    NextStep,
    Note,
    Result,
    ShownSet,
    Table,
    Where,
    where,
)
from fissure.engine.results.paired_difference import PairedChange
from fissure.engine.workflows.gradient_masking import masking_warnings

_MOST_CLASSES = 20
_PAIRED = (
    "Both models saw the same images, so the interval rests on those where they differ. If it "
    "includes 0, the difference may be chance."
)


@dataclass(frozen=True)
class PairedOutcomes:
    """Each image's outcome under both models."""

    images: ImageSet
    earlier_set: str  # the set that shows how the first model failed

    def change(self, rows: np.ndarray | slice = slice(None)) -> PairedChange:
        images = self.images.take(rows)
        return PairedChange.of(images["correct_before"], images["correct_after"], images.groups)

    @property
    def all(self) -> Where:
        return where(set=self.images.name)

    @property
    def mended(self) -> Where:
        return where(set=self.earlier_set, correct_before=False, correct_after=True)

    @property
    def regressed(self) -> Where:
        return self.all + where(correct_before=True, correct_after=False)


def comparison(
    evaluation: ModelEvaluation,
    models: dict[str, ModelInfo],
    clean: PairedOutcomes,
    attacked: PairedOutcomes,
    shown: list[ShownSet],
) -> Result:
    (before_id, before), (after_id, after) = models.items()
    old, new = evaluation.scores(ORIGINAL), evaluation.scores(NEW)
    summary = report.scores_summary(new) | {
        "model": after_id,
        "original": report.scores_summary(old) | {"model": before_id},
        "effective_epsilon": evaluation.params.threat_model.epsilon,
        **_summary("clean", clean),
        **_summary("robust", attacked),
    }
    sets, picks = report.shown_sets(evaluation, NEW, "Second model")
    replayed = [one for one in sets if "transfer" in one.name]
    rows = (
        _row(report.CLEAN, old, new, "clean", clean),
        (
            Cell(report.TRANSFER),
            report.rate_cell(old.transfer),
            report.rate_cell(new.transfer, picks["transfer"]),
            Cell("not robustness"),
        ),
        _row(report.FRESH, old, new, "fresh", attacked),
    )
    caption = (
        f"Before is {before.name}; after is {after.name}. Transfer replays the images that fooled "
        "the first. The fresh attack is made anew for each, and is the one to go by."
    )
    blocks: list[Block] = [
        _gist(evaluation, clean, attacked),
        _next_step(clean, attacked),
        _headline(
            f"Under a fresh attack, {evaluation.params.threat_model}", old, new, "fresh", attacked
        ),
        _headline(report.CLEAN, old, new, "clean", clean),
        report.transfer_headline(new, picks["transfer"]),
        *report.transfer_warning(new),
        *_masking_notes(evaluation, {ORIGINAL: before, NEW: after}),
        _by_class("Change under attack, by class", attacked, before),
        _by_class("Change on unchanged images, by class", clean, before),
        *_findings(attacked, "now withstand the attack", "fall to the attack now, and did not"),
        *_findings(clean, "are now answered rightly", "are now answered wrongly, with no attack"),
        Table("Side by side", caption, ("Measure", "Before", "After", "Change"), rows),
    ]
    return Result(summary, tuple(blocks), (*shown, *replayed))


def _gist(evaluation: ModelEvaluation, clean: PairedOutcomes, attacked: PairedOutcomes) -> Gist:
    def reading(paired: PairedOutcomes) -> str:
        low, high = paired.change().bounds()
        return "better" if low > 0 else "worse" if high < 0 else "not clearly different"

    text = f"The second model is {reading(clean)} on unchanged images"
    if collapsed(evaluation, NEW):
        return Gist(f"{text}, by so much that it is of no use, however hard it is to fool.")
    sides = {ORIGINAL: "the first", NEW: "the second"}
    if doubted := [side for name, side in sides.items() if evaluation.unresolved(name)]:
        return Gist(
            f"{text}, but which is harder to fool is not known, since the attack may have missed "
            f"much in {' and '.join(doubted)}."
        )
    return Gist(f"{text}, and {reading(attacked)} when someone tries to fool it.")


def _next_step(clean: PairedOutcomes, attacked: PairedOutcomes) -> NextStep:
    lost = next((paired for paired in (clean, attacked) if paired.change().lost), None)
    if lost is None:
        return SAVE_A_REPORT
    text = "Look at the images that got worse, before you hand this on."
    return replace(SAVE_A_REPORT, text=text, images=lost.regressed)


def _summary(kind: str, paired: PairedOutcomes) -> dict[str, Any]:
    change = paired.change()
    return {
        f"{kind}_change": change.value,
        f"{kind}_change_interval": list(change.bounds()),
        f"{kind}_mended": change.gained,
        f"{kind}_regressed": change.lost,
    }


def _row(
    title: str, old: ModelScores, new: ModelScores, part: str, paired: PairedOutcomes
) -> tuple[Cell, ...]:
    return (
        Cell(title),
        report.rate_cell(getattr(old, part), where(set=paired.earlier_set)),
        report.rate_cell(getattr(new, part), paired.all),
        Cell(str(paired.change()), paired.all),
    )


def _headline(
    label: str, old: ModelScores, new: ModelScores, part: str, paired: PairedOutcomes
) -> Headline:
    change = paired.change()
    low, high = change.bounds()
    reading = "Better" if low > 0 else "Worse" if high < 0 else "No clear change"
    value = " → ".join(aligned_percent(getattr(scores, part).value) for scores in (old, new))
    return Headline(label, value, f"{reading} · {change}", _PAIRED, paired.all)


def _masking_notes(evaluation: ModelEvaluation, models: dict[str, ModelInfo]) -> list[Note]:
    return [
        Note(f"{model.name}: {text}", "warning")
        for name, model in models.items()
        for text in masking_warnings(evaluation.fresh_run(name))
    ]


def _findings(paired: PairedOutcomes, better: str, worse: str) -> list[Finding]:
    change = paired.change()
    changes = (
        ("Mended", change.gained, better, paired.mended),
        ("Regressed", change.lost, worse, paired.regressed),
    )
    return [
        Finding(f"{word}: images that {text} ({count:,} of {change.total:,}).", images)
        for word, count, text, images in changes
        if count
    ]


def _by_class(title: str, paired: PairedOutcomes, model: ModelInfo) -> Bars:
    labels = paired.images.labels
    changes = {label: paired.change(labels == label) for label in np.unique(labels).tolist()}
    classes = list(changes)
    if len(classes) > _MOST_CLASSES:
        classes = sorted(classes, key=lambda label: -abs(changes[label].value))[:_MOST_CLASSES]
        title += f" (the {len(classes)} largest)"
    return Bars(
        title,
        "A class above zero got better, and one below it worse. Few images make a wide margin.",
        "True class",
        "Change in accuracy (points)",
        tuple(
            Group(
                model.class_names[label],
                paired.all + where(label=label),
                "adversarial" if changes[label].value < 0 else "retrained",
            )
            for label in classes
        ),
        tuple(round(100 * changes[label].value, 1) for label in classes),
        tuple(f"{changes[label]}, of {changes[label].total:,} images" for label in classes),
    )
