"""The tables and plots of a detector's evaluation: AUROC, score histogram and ROC curve."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from fissure.engine.data.imageset import ImageSet, groups_of
from fissure.engine.methods.detection.evaluation import (
    ADAPTIVE,
    ADVERSARIAL,
    ATTACKS,
    BENIGN,
    CaseSubset,
    DetectorEvaluation,
)
from fissure.engine.results.blocks import Cell, ColourRole, Curves, Guide, Table, Where, where
from fissure.engine.results.columns import column_about
from fissure.engine.results.plots import bin_edges, histogram_series, roc_series
from fissure.engine.results.stats import Rate, auroc, auroc_interval

_BINS = 25


def joined(parts: Sequence[CaseSubset], column: str) -> np.ndarray:
    return np.concatenate([part.images[column] for part in parts] or [np.empty(0)])


def flagged_rate(parts: Sequence[CaseSubset], column: str = "flagged") -> Rate:
    """Of attacks, this is the detection rate; of benign images, the false positive rate."""
    return Rate.of(joined(parts, column), groups_of(part.images for part in parts))


def evasion_rate(images: ImageSet) -> Rate:
    """Of the seeds that were right: an attack that fails to fool the model has not got through."""
    seeds = images.take(images["clean_prediction"] == images.labels)
    return Rate.of((seeds["case"] == ADVERSARIAL) & ~seeds["flagged"], seeds.groups)


def area(
    parts: Sequence[CaseSubset], benign: CaseSubset, column: str = "score", sign: int = 1
) -> tuple[float, list[float]]:
    """The AUROC of the parts together, and its interval. `sign` is -1 where low is suspicious."""
    scores = sign * joined(parts, column)
    groups = np.concatenate([part.images.groups for part in parts])
    others = sign * benign.images[column]
    return auroc(scores, others), list(auroc_interval(scores, others, groups, benign.images.groups))


def _area_cell(part: CaseSubset, benign: CaseSubset, column: str = "score", sign: int = 1) -> Cell:
    value, (low, high) = area([part], benign, column, sign)
    return Cell(f"{value:.3f}\n{low:.2f}–{high:.2f}", part.where)


def _rate_cell(part: CaseSubset) -> Cell:
    return flagged_rate([part]).cell((*part.where, *where(flagged=True)))


def results_table(evaluation: DetectorEvaluation) -> Table:
    benign, blank = evaluation.benign, Cell("–")
    sets = [*evaluation.sets, *([evaluation.adaptive] if evaluation.adaptive else [])]
    harmless = {images.name: CaseSubset.of(images, BENIGN) for images in sets}
    rows = [(Cell(benign.name, benign.where), blank, blank, blank, _rate_cell(benign))]
    for part in evaluation.to_catch:
        missed = f"{int((~part.images['flagged']).sum()):,}"
        own = harmless.pop(part.name, None)
        rows.append(
            (
                Cell(part.name, part.where),
                _area_cell(part, benign),
                _rate_cell(part),
                Cell(missed, (*part.where, *where(flagged=False))),
                _rate_cell(own) if own else blank,
            )
        )
    rows += [
        (Cell(name, part.where), blank, blank, blank, _rate_cell(part))
        for name, part in harmless.items()
        if part
    ]
    return Table(
        "Set by set",
        "An AUROC of 1 is perfect and 0.5 is a coin toss; below that, the attacks look sounder "
        "than benign images. The last column counts the images of each set that the model still "
        "gets right. The 95% interval is under each figure.",
        ("Set", "AUROC", "Caught", "Missed", "Benign, but flagged"),
        tuple(rows),
    )


def comparison_table(evaluation: DetectorEvaluation, signs: Mapping[str, int], title: str) -> Table:
    """The AUROC of several columns side by side."""
    benign = evaluation.benign
    caption = (
        "AUROC, with its 95% interval: 1 is perfect and 0.5 is a coin toss. A detector is only as "
        "good as the lowest figure in its column."
    )
    if evaluation.adaptive:
        caption += " The knowing attacker aimed at the first column alone."
    return Table(
        title,
        caption,
        ("Set", *(column_about(column).label for column in signs)),
        tuple(
            (Cell(part.name, part.where), *(_area_cell(part, benign, *s) for s in signs.items()))
            for part in evaluation.to_catch
        ),
    )


def _score_groups(
    evaluation: DetectorEvaluation,
) -> Iterator[tuple[str, ColourRole, Where, np.ndarray]]:
    """The sets' attacks are pooled: more than three histograms cannot be told apart."""
    benign, attacks = evaluation.benign, evaluation.attacks
    yield benign.name, "clean", benign.where, benign.images["score"]
    if attacks:
        yield "Attacks", "adversarial", ATTACKS, joined(attacks, "score")
    elif wrong := evaluation.wrongly_labelled:
        yield wrong.name, "adversarial", wrong.where, wrong.images["score"]
    if evaluation.adaptive and (adaptive := CaseSubset.of(evaluation.adaptive, ADVERSARIAL)):
        yield adaptive.name, "detected", adaptive.where, adaptive.images["score"]


def histogram(evaluation: DetectorEvaluation, label: str, threshold: float | None) -> Curves:
    groups = list(_score_groups(evaluation))
    edges = bin_edges(np.concatenate([scores for *_, scores in groups]), _BINS)
    series = (
        histogram_series(name, scores, edges, colour_role, column="score", among=among)
        for name, colour_role, among, scores in groups
    )
    caption = "Attacks whose scores lie among the benign ones cannot be caught."
    if threshold is not None and evaluation.cross_validated:
        caption += " The dashed line is the threshold to use. Each fold here had its own."
    elif threshold is not None:
        caption += " Images to the right of the dashed line are flagged."
    return Curves(
        "How the scores are spread",
        caption,
        x_label=label,
        y_label="Share of each kind (%)",
        series=tuple(series),
        guides=() if threshold is None else (Guide("x", threshold, "threshold"),),
    )


def roc(evaluation: DetectorEvaluation) -> Curves:
    benign, series = evaluation.benign.images["score"], []
    for part in evaluation.to_catch:
        colour_role: ColourRole = "detected" if part.name == ADAPTIVE else "other"
        scores = part.images["score"]
        series.append(
            roc_series(part.name, scores, benign, colour_role, column="score", among=part.where)
        )
    return Curves(
        "ROC",
        "What any other threshold would do. The nearer a line comes to the top left corner, the "
        "better; the dashed line marks the threshold in use.",
        x_label="Benign images flagged (%)",
        y_label="Caught (%)",
        series=tuple(series),
        y_range=(0, 100),
        guides=(Guide("x", 100 * flagged_rate([evaluation.benign]).value),),
        x_range=(0, 100),
    )
