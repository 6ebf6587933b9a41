"""What the `coverage` method shows: each set's shares, their growth, and its surprise."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec import Struct

from fissure.engine.core.wording import aligned_percent, counted
from fissure.engine.data.imageset import ImageSet
from fissure.engine.methods.coverage.profile import ReferenceImages
from fissure.engine.methods.coverage.surprise import DSA_RANGE, new_buckets, unseen_notes
from fissure.engine.results.blocks import (
    Block,
    Cell,
    ColourRole,
    Condition,
    Curves,
    Finding,
    Gist,
    Headline,
    NextStep,
    Note,
    Series,
    Table,
    Where,
    where,
)
from fissure.engine.results.plots import histogram_series

CRITERIA = {
    "nc": "Neurons switched on",
    "kmnc": "Usual range reached",
    "nbc": "Limits passed",
    "snac": "Upper limits passed",
    "tknc": "Neurons that led their layer",
    "lsc": "Levels of surprise, by LSA",
    "dsc": "Levels of surprise, by DSA",
}
_HEADLINES = {
    "nc": "The share of neurons that at least one image drives above the threshold.",
    "kmnc": "Each neuron's range on the reference images is cut into equal sections. This is the "
    "share of all sections that at least one image falls in.",
    "nbc": "Each neuron has a lowest and a highest value on the reference images. This is the "
    "share of those limits that at least one image goes beyond.",
}
_SURPRISES = {"lsc": "lsa", "dsc": "dsa"}
_CURVE_POINTS, _BINS = 60, 30


class CoverageSetup(Struct, frozen=True):
    """Coverage that was measured under different settings cannot be compared."""

    neurons: str
    layers: dict[str, int]  # with the neurons of each
    totals: dict[str, int]  # items, by criterion
    reference: ReferenceImages
    lsa_range: tuple[float, float]
    buckets: int

    def total(self, criterion: str) -> int:
        return self.buckets if criterion in _SURPRISES else self.totals[criterion]

    def new(self, criterion: str, *sets: ImageSet) -> np.ndarray:
        """The items that each image adds to those before it."""
        if criterion not in _SURPRISES:
            return sets[0][f"{criterion}_new"]
        values = np.concatenate([images[_SURPRISES[criterion]] for images in sets])
        span = self.lsa_range if criterion == "lsc" else DSA_RANGE
        return new_buckets(values, span, self.buckets)


@dataclass(frozen=True)
class SetCoverage:
    images: ImageSet
    beyond: dict[str, int]  # items that the unchanged images do not cover, by neuron criterion

    def where(self, *conditions: Condition) -> Where:
        return (*where(set=self.images.name), *conditions)

    def adding(self, criterion: str) -> Where:
        if criterion in _SURPRISES:
            return self.where()
        return self.where(Condition(f"{criterion}_new", ">", 0))


def compare(
    sets: list[SetCoverage], setting: CoverageSetup, labelled: bool
) -> tuple[dict[str, Any], list[Block]]:
    """The unchanged images come first. The headlines are of the next set, if there is one."""
    summaries = [_summary(measured, sets[0], setting) for measured in sets]
    lead = min(1, len(sets) - 1)
    summary = {key: value for key, value in summaries[lead].items() if key != "name"}
    summary |= {
        "sets": summaries,
        "items": {name: setting.total(name) for name in CRITERIA},
        "layers": setting.layers,
        "reference": {"role": setting.reference.role, "images": setting.reference.images},
        "lsa_range": list(setting.lsa_range),
    }
    blocks: list[Block] = [
        Gist(
            f"The model's inner parts go through {aligned_percent(summary['kmnc'])} of their "
            f"usual range on {counted(summary['images'], 'image')}, and the rest is untested.",
            sets[lead].where(),
        ),
        NextStep(
            "Search for images that bring out the rest.",
            "Mistakes can hide in behaviour that no test has reached.",
            method="deephunter",
            button="Search for more…",
        ),
    ]
    for name, help in _HEADLINES.items():
        detail = f"{summary['covered'][name]:,} of {setting.total(name):,}"
        if lead:
            detail += f" · unchanged: {aligned_percent(summaries[0][name])}"
        label, value = f"{CRITERIA[name]} ({name.upper()})", aligned_percent(summary[name])
        help += f" It is measured on “{sets[lead].images.name}”."
        blocks.append(Headline(label, value, detail, help, sets[lead].adding(name)))
    growth = [_growth(measured, setting) for measured in (*sets[1:], sets[0])]
    text = "The most surprising images: the least like those that get the same answer."
    blocks += [
        growth[0],
        _histogram(sets, labelled),
        Finding(text, sets[lead].where(), order="dsa", descending=True),
    ]
    blocks += [_table(sets, summaries, setting), *growth[1:], *_notes(sets, setting)]
    return summary, blocks


def _summary(
    measured: SetCoverage, unchanged: SetCoverage, setting: CoverageSetup
) -> dict[str, Any]:
    images = measured.images
    covered = {name: int(setting.new(name, images).sum()) for name in CRITERIA}
    beyond = {
        name: int(setting.new(name, unchanged.images, images)[len(unchanged.images) :].sum())
        for name in _SURPRISES
    }
    return {
        "name": images.name,
        "images": len(images),
        **{name: count / setting.total(name) for name, count in covered.items()},
        **{name: float(np.median(images[name])) for name in _SURPRISES.values()},
        "covered": covered,
        "beyond_unchanged": measured.beyond | beyond,
    }


def _table(
    sets: list[SetCoverage], summaries: list[dict[str, Any]], setting: CoverageSetup
) -> Table:
    pairs = list(zip(sets, summaries, strict=True))
    rows = [(Cell("Images"), *(Cell(f"{s['images']:,}", m.where()) for m, s in pairs))]
    for name, words in CRITERIA.items():
        cells = [Cell(f"{words} ({name.upper()})")]
        for measured, summary in pairs:
            counts = f"{summary['covered'][name]:,} of {setting.total(name):,}"
            if measured is not sets[0]:
                counts += f"; {summary['beyond_unchanged'][name]:,} new"
            cells.append(
                Cell(f"{aligned_percent(summary[name])} ({counts})", measured.adding(name))
            )
        rows.append(tuple(cells))
    for name in _SURPRISES.values():
        medians = (Cell(f"{summary[name]:.3g}", measured.where()) for measured, summary in pairs)
        rows.append((Cell(f"Median surprise ({name.upper()})"), *medians))
    caption = "More images always cover more, so compare sets of the same size."
    if len(sets) > 1:
        caption += (
            " “Unchanged” is a part of the evaluation images; “new” is what they do not cover."
        )
    return Table("Coverage", caption, ("Measure", *(m.images.name for m in sets)), tuple(rows))


def curve_places(count: int) -> np.ndarray:
    """Numbers from 1 to `count`, closer together at the start, where such curves bend."""
    return np.unique(np.ceil(np.linspace(0, 1, _CURVE_POINTS + 1)[1:] ** 2 * count).astype(int))


def _growth(measured: SetCoverage, setting: CoverageSetup) -> Curves:
    places = curve_places(len(measured.images))
    images = tuple(measured.where(Condition("place", "≤", n)) for n in (0, *places.tolist()))
    series = []
    for name in CRITERIA:
        shares = 100 * setting.new(name, measured.images).cumsum()[places - 1] / setting.total(name)
        x, y = (0, *places.tolist()), (0, *shares.tolist())
        series.append(
            Series(
                name.upper(), x, y, images=images, style="dashed" if name in _SURPRISES else "line"
            )
        )
    return Curves(
        f"Growth: {measured.images.name}",
        "Where a line goes flat, more images of this kind bring out nothing new.",
        x_label="Images",
        y_label="Covered (%)",
        series=tuple(series),
        y_range=(0, 100),
    )


def _histogram(sets: list[SetCoverage], labelled: bool) -> Curves:
    """The unchanged images that are right, against the wrong answers of the given sets."""
    usual = "Unchanged, right" if labelled else "Unchanged"
    parts: list[tuple[str, SetCoverage, bool, ColourRole]] = [(usual, sets[0], True, "clean")]
    for measured in sets[1:] or sets:
        name = f"Wrong: {measured.images.name}" if len(sets) > 2 else "Wrong"
        parts.append((name, measured, False, "adversarial"))
    edges = np.linspace(*DSA_RANGE, _BINS + 1)
    series = []
    for name, measured, right, colour_role in parts:
        if len(values := measured.images["dsa"][measured.images["correct"] == right]):
            label, among = f"{name} ({len(values):,})", measured.where(*where(correct=right))
            series.append(
                histogram_series(label, values, edges, colour_role, column="dsa", among=among)
            )
    return Curves(
        "Surprise",
        "Further right, an image is less like the usual ones of its class. The last bar holds "
        "all beyond it.",
        x_label="Surprise (DSA)",
        y_label="Images (%)",
        series=tuple(series),
        x_range=DSA_RANGE,
    )


def _notes(sets: list[SetCoverage], setting: CoverageSetup) -> list[Note]:
    low, high = setting.lsa_range
    notes = [
        Note("Coverage describes a set of images. It is no evidence that the model is robust."),
        setting.reference.note(),
        Note(
            f"Coverage counts {setting.neurons}. Surprise is read from the last hidden layer; its "
            f"levels run from 0 to 2 for DSA and from {low:.4g} to {high:.4g} for LSA."
        ),
    ]
    if not any(measured.images["nc_new"].any() for measured in sets):
        text = (
            "No neuron reaches NC's threshold, as is usual in a network without hidden dense "
            "layers. Set “NC scaling” to means, or lower the threshold."
        )
        notes.append(Note(text, "warning"))
    return notes + unseen_notes(sum(int(m.images["unseen_class"].sum()) for m in sets))
