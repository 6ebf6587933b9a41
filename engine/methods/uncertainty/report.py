"""Benign against adversarial images: the PCS–VRO map, the pattern counts and the AUROC table."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fissure.engine.core.wording import counted
from fissure.engine.data.imageset import ImageSet
from fissure.engine.methods.uncertainty import metrics
from fissure.engine.results.blocks import (
    Block,
    Cell,
    Condition,
    Curves,
    Gist,
    Group,
    Guide,
    Landmark,
    NextStep,
    Note,
    Scatter,
    Table,
    Where,
    where,
)
from fissure.engine.results.columns import column_about
from fissure.engine.results.plots import roc_series
from fissure.engine.results.stats import Rate, auroc, auroc_interval

# The sign that makes each measure higher for adversarial images.
SIGNS = {"pcs": -1, "vro": 1, "vr": 1, "pe": 1, "mi": 1}

_CORNERS = (("LL", 0.15, 0.2), ("LH", 0.15, 0.8), ("HL", 0.85, 0.2), ("HH", 0.85, 0.8))
MAP_LANDMARKS = tuple(Landmark(*corner) for corner in _CORNERS)
MAP_GUIDES = (
    *(Guide("x", value) for value in (metrics.LOW_PCS, metrics.HIGH_PCS)),
    *(Guide("y", n / 10) for n in (metrics.LOW_VRO_TENTHS, metrics.HIGH_VRO_TENTHS)),
)
MAP_AXES = "Confidence is the top answer's lead; instability is how often dropout changes it."


def heading(measure: str) -> str:
    """For a table: the measure's name, above its letters."""
    return column_about(measure).label.replace(" (", "\n(")


_PATTERN_WORDS = {
    "HL": "Sure, stable\n(HL)",
    "LH": "Unsure, unstable\n(LH)",
    "HH": "Sure, unstable\n(HH)",
    "LL": "Unsure, stable\n(LL)",
    "middle": "In between\n(middle)",
}
PATTERN_HEADER = (heading("pcs"), heading("vro"), *(_PATTERN_WORDS[p] for p in metrics.PATTERNS))
PATTERN_CAPTION = (
    "Confidence and instability show the mean, with the variance under it. The other columns "
    "count the images in each part of the map, with the 95% interval under each."
)


@dataclass(frozen=True)
class _Subset:
    name: str
    images: ImageSet
    where: Where


def _parts(unchanged: ImageSet, others: list[ImageSet]) -> tuple[_Subset, list[_Subset]]:
    """The benign images, and the adversarial ones of each other set."""

    def part(name: str, images: ImageSet, rows: np.ndarray, *conditions: Condition) -> _Subset:
        return _Subset(name, images.take(rows), (*where(set=images.name), *conditions))

    adversarial = []
    for images in others:
        rows, conditions = ~images["correct"], where(correct=False)
        if "distance" in images.columns:  # an image that was wrong all along was not attacked
            rows = rows & (images["distance"] > 0)
            conditions += (Condition("distance", ">", 0),)
        elif "right_before" in images.columns:
            rows = rows & images["right_before"]
            conditions += where(right_before=True)
        adversarial.append(part(images.name, images, rows, *conditions))
    if not others:
        adversarial = [
            part("Misclassified", unchanged, ~unchanged["correct"], *where(correct=False))
        ]
    return part("Benign", unchanged, unchanged["correct"], *where(correct=True)), adversarial


def uncertainty_map(unchanged: ImageSet, others: list[ImageSet]) -> Scatter:
    benign, adversarial = _parts(unchanged, others)
    return Scatter(
        "PCS–VRO map",
        f"{MAP_AXES} Sound answers gather at HL (High, Low), where wrong ones hide best.",
        x_column="pcs",
        y_column="vro",
        x_label="Confidence (PCS)",
        y_label="Instability (VRO)",
        groups=(
            Group(benign.name, benign.where, "clean"),
            *(Group(part.name, part.where, "adversarial") for part in adversarial),
        ),
        extent=(0, 1, 0, 1),
        guides=MAP_GUIDES,
        landmarks=MAP_LANDMARKS,
    )


def opening(unchanged: ImageSet, others: list[ImageSet]) -> tuple[Gist, NextStep]:
    benign, adversarial = _parts(unchanged, others)

    right = benign.images["pattern"] != "HL"
    wrong = np.concatenate([part.images["pattern"] != "HL" for part in adversarial])

    def on(unsure: np.ndarray, noun: str) -> str:
        return f"on {int(unsure.sum()):,} of its {counted(len(unsure), noun)}"

    text = on(right, "right answer")
    if len(wrong):
        text = on(wrong, "wrong answer") + (f", and {text}" if len(right) else "")
    gist = Gist(f"The model hesitates or wavers {text}.", (Condition("pattern", "≠", "HL"),))
    return gist, _next_step(right, wrong)


def _next_step(right: np.ndarray, wrong: np.ndarray) -> NextStep:
    """Each has, for such an answer, whether the model was unsure of it."""
    if not len(wrong):
        return NextStep(
            "Find out whether it is as sure when it is wrong.",
            "It gave no wrong answer here. An attack makes some.",
            method="worst-case",
            button="Try to fool it…",
        )
    if wrong.mean() > (right.mean() if len(right) else 0.5):
        return NextStep(
            "Have a person look first at the images on which it is least sure.",
            "Here its mistakes gather among those.",
            method="prioritise",
            button="Rank the images…",
        )
    return NextStep(
        "Do not count on it to hesitate. Look for what its mistakes have in common.",
        f"Here it looked sure of {int((~wrong).sum()):,} of {counted(len(wrong), 'wrong answer')}.",
        method="slices",
        button="Find weak groups…",
    )


def compare(unchanged: ImageSet, others: list[ImageSet]) -> tuple[dict[str, Any], list[Block]]:
    benign, adversarial = _parts(unchanged, others)
    filled = [part for part in (benign, *adversarial) if len(part.images)]
    summaries = {part.name: _summary(part) for part in filled}
    blocks: list[Block] = [uncertainty_map(unchanged, others)]
    scored = [part for part in adversarial if len(part.images) and len(benign.images)]
    for part in scored:
        summaries[part.name] |= _areas(part.images, benign.images)
    if scored:
        blocks.append(_auroc_table(scored, summaries))
    blocks += [_pattern_table(filled), *(_roc(part, benign) for part in scored)]
    blocks += [
        Note(f"{part.name} holds no successful attack, so it has no AUROC.")
        for part in adversarial
        if others and not len(part.images)
    ]
    attacks = [part.images for part in scored if "distance" in part.images.columns]
    if attacks and all(images["pcs"].mean() < metrics.HIGH_PCS for images in attacks):
        text = (
            "These attacks stop just past the decision boundary, which makes them easy to tell "
            "apart. For the harder case, add a run of PGD with a large ε, and with “Stop at first "
            "success” off."
        )
        blocks.append(Note(text, "warning"))
    return {"sets": [{"name": name, **values} for name, values in summaries.items()]}, blocks


def _summary(part: _Subset) -> dict[str, Any]:
    images = part.images
    return {
        "images": len(images),
        "mean": {measure: float(images[measure].mean()) for measure in SIGNS},
        "patterns": {name: int((images["pattern"] == name).sum()) for name in metrics.PATTERNS},
    }


def _areas(adversarial: ImageSet, benign: ImageSet) -> dict[str, Any]:
    scores = {name: (sign * adversarial[name], sign * benign[name]) for name, sign in SIGNS.items()}
    groups = (adversarial.groups, benign.groups)
    return {
        "auroc": {name: auroc(*pair) for name, pair in scores.items()},
        "auroc_interval": {name: auroc_interval(*pair, *groups) for name, pair in scores.items()},
    }


def _auroc_table(parts: list[_Subset], summaries: dict[str, dict[str, Any]]) -> Table:
    rows = []
    for part in parts:
        areas, intervals = (summaries[part.name][key] for key in ("auroc", "auroc_interval"))
        texts = [part.name, f"{len(part.images):,}"]
        texts += [f"{areas[m]:.3f}\n{intervals[m][0]:.3f}–{intervals[m][1]:.3f}" for m in SIGNS]
        rows.append(tuple(Cell(text, part.where) for text in texts))
    return Table(
        "Telling them from benign images (AUROC)",
        "1 separates them perfectly and 0.5 is a coin toss; below that, the wrong answers look "
        "sounder than the right ones. The 95% interval is under each figure.",
        ("Set", "Images", *map(heading, SIGNS)),
        tuple(rows),
    )


def _pattern_table(parts: list[_Subset]) -> Table:
    rows = []
    for part in parts:
        images = part.images
        cells = [Cell(part.name, part.where)]
        for measure in ("pcs", "vro"):
            values = images[measure]
            cells.append(Cell(f"{values.mean():.3f}\n{values.var():.3f}", part.where))
        for name in metrics.PATTERNS:
            share = Rate.of(images["pattern"] == name, images.groups)
            text = f"{share.counts()}\n{share.interval()}"
            cells.append(Cell(text, (*part.where, *where(pattern=name))))
        rows.append(tuple(cells))
    return Table(
        "Patterns",
        PATTERN_CAPTION,
        ("Set", *PATTERN_HEADER),
        tuple(rows),
    )


def _roc(part: _Subset, benign: _Subset) -> Curves:
    series = [
        roc_series(
            column_about(measure).label,
            part.images[measure],
            benign.images[measure],
            column=measure,
            among=part.where,
            sign=sign,
        )
        for measure, sign in SIGNS.items()
    ]
    return Curves(
        f"ROC: {part.name}",
        "The nearer a line is to the top left, the better that measure warns of a wrong answer.",
        x_label="Benign images flagged (%)",
        y_label="Wrong answers flagged (%)",
        series=tuple(series),
        y_range=(0, 100),
    )
