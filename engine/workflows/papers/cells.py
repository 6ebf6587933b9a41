"""The cells of the papers' tables: a figure on the first line, and its uncertainty below."""

from collections.abc import Sequence

import numpy as np
from scipy import special

from fissure.engine.core.wording import aligned_percent
from fissure.engine.results import stats
from fissure.engine.results.blocks import Cell, Where

NOT_RUN = Cell("not run")
NONE = Cell("no cases")


def published(text: str | None) -> Cell:
    return Cell("–" if text is None else text)


def beside(cell: Cell, published: str | None, images: Where | None = None) -> Cell:
    """Ours and the paper's in one cell."""
    figure, newline, rest = cell.text.partition("\n")
    text = cell.text if published is None else f"{figure} · paper {published}{newline}{rest}"
    return Cell(text, cell.images if images is None else images)


def rate(rate: stats.Rate, images: Where | None = None) -> Cell:
    return rate.cell(images) if rate.total else NONE


def auroc(
    positives: np.ndarray,
    negatives: np.ndarray,
    positive_groups: np.ndarray | None = None,
    negative_groups: np.ndarray | None = None,
    images: Where | None = None,
    *,
    percent: bool = False,
) -> Cell:
    """The AUROC above its interval. Without groups, each case counts as an image of its own."""
    if not (len(positives) and len(negatives)):
        return NONE
    if positive_groups is None or negative_groups is None:
        positive_groups = np.arange(len(positives))
        negative_groups = len(positives) + np.arange(len(negatives))
    low, high = stats.auroc_interval(positives, negatives, positive_groups, negative_groups)
    area, counts = stats.auroc(positives, negatives), f"{len(positives):,} and {len(negatives):,}"
    if percent:
        return Cell(f"{aligned_percent(area)}\n{counts}; {100 * low:.1f}–{100 * high:.1f}%", images)
    return Cell(f"{area:.3f}\n{counts}; {low:.3f}–{high:.3f}", images)


def mean(
    values: np.ndarray | Sequence[float],
    digits: int = 3,
    percent: bool = False,
    images: Where | None = None,
    groups: np.ndarray | None = None,
) -> Cell:
    """The mean above Student's 95% margin, for which each duplicate group is one cluster."""
    numbers = np.asarray(values, float) * (100 if percent else 1)
    finite = np.isfinite(numbers)
    numbers = numbers[finite]
    if not (count := len(numbers)):
        return NONE
    text = f"{numbers.mean():,.{digits}f}{'%' if percent else ''}\nn = {count:,}"
    cluster = np.arange(count) if groups is None else np.unique_inverse(groups[finite])[1]
    excess = np.bincount(cluster, numbers - numbers.mean())
    if (clusters := len(excess)) > 1:
        error = (clusters / (clusters - 1) * (excess**2).sum()) ** 0.5 / count
        freedom = max(stats.effective_count(cluster) - 1, 1)
        text += f"; ±{special.stdtrit(freedom, 0.975) * error:,.{digits}f}"
    return Cell(text, images)
