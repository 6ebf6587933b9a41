"""Rates and areas with their uncertainty."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from scipy import special

from fissure.engine.core.wording import aligned_percent, percent
from fissure.engine.results.blocks import Cell, Headline, Where

_BISECTIONS = 30
_BOOTSTRAP_DRAWS = 200
_FEW_TO_RESAMPLE = 30  # independent images on either side


def clopper_pearson(hits: Any, total: Any, tail: float = 0.025) -> tuple[Any, Any]:
    """Exact binomial bounds, each wrong with probability `tail`. Takes numbers or arrays."""
    misses = total - hits
    low = special.betaincinv(np.maximum(hits, 1e-12), misses + 1, tail)
    high = special.betaincinv(hits + 1, np.maximum(misses, 1e-12), 1 - tail)
    return np.where(hits > 0, low, 0.0), np.where(misses > 0, high, 1.0)


@lru_cache(maxsize=4096)  # a running attack asks again at every step
def confidence_sequence(hits: float, total: int, chance: float) -> tuple[float, float]:
    """Binomial bounds that hold after every number of trials at once, so for any rule to stop.

    The truth ever leaves them with probability `chance` at most. They enclose the rates against
    which the likelihood ratio of Jeffreys' mixture, a martingale, is under 1 / `chance` (Robbins,
    "Statistical Methods Related to the Law of the Iterated Logarithm", 1970).
    """
    if not total:
        return 0.0, 1.0
    misses, seen = total - hits, hits / total
    level = special.betaln(hits + 0.5, misses + 0.5) - special.betaln(0.5, 0.5) + np.log(chance)

    def room(rate: float) -> float:
        return float(special.xlogy(hits, rate) + special.xlog1py(misses, -rate) - level)

    def edge(inside: float, outside: float) -> float:
        for _ in range(_BISECTIONS):
            middle = (inside + outside) / 2
            inside, outside = (middle, outside) if room(middle) > 0 else (inside, middle)
        return float(outside)

    return edge(seen, 0.0), edge(seen, 1.0)


def effective_count(groups: np.ndarray) -> int:
    """How many independent trials some cases are worth, if those of one group always agree.

    This is Kish's effective sample size. It is the number of groups if they are equally large,
    and near 1 if one group outweighs the rest, as the rate is then that group's own.
    """
    sizes = np.unique(groups, return_counts=True)[1]
    return round(len(groups) ** 2 / int(sizes @ sizes)) if len(groups) else 0


@dataclass(frozen=True)
class Rate:
    """`hits` of `total`, which are worth `independent` separate trials."""

    hits: int
    total: int
    independent: int
    stopped_early: bool = False  # what was seen decided when to stop, so the bounds are wider

    @classmethod
    def of(cls, outcomes: np.ndarray, groups: np.ndarray | None = None) -> "Rate":
        """Cases whose source images are in one duplicate group count as one."""
        independent = len(outcomes) if groups is None else effective_count(groups)
        return cls(round(float(outcomes.sum())), len(outcomes), independent)

    @classmethod
    def among(cls, hits: int, total: int, groups: np.ndarray) -> "Rate":
        """For `total` unnamed cases out of `groups`, which are taken to be the most alike."""
        sizes = -np.sort(-np.unique(groups, return_counts=True)[1])
        most_alike = np.repeat(np.arange(len(sizes)), sizes)[:total]
        return cls(hits, total, effective_count(most_alike))

    @property
    def value(self) -> float:
        return self.hits / self.total if self.total else 0.0

    def bounds(self, tail: float = 0.025) -> tuple[float, float]:
        hits = self.value * self.independent
        if self.stopped_early:
            return confidence_sequence(hits, self.independent, 2 * tail)
        low, high = clopper_pearson(hits, self.independent, tail)
        return float(low), float(high)

    def counts(self) -> str:
        return f"{self.hits:,} of {self.total:,}"

    def interval(self) -> str:
        low, high = self.bounds()
        return f"{100 * low:.1f}–{100 * high:.1f}%"

    def __str__(self) -> str:
        return f"{percent(self.value)} ({self.counts()}; {self.interval()})"

    def summary(self, key: str) -> dict[str, Any]:
        return {key: self.value, f"{key}_interval": list(self.bounds())}

    def headline(self, label: str, help: str, images: Where | None = None) -> Headline:
        detail = f"{self.counts()} · 95% interval {self.interval()}"
        return Headline(label, aligned_percent(self.value), detail, help, images)

    def cell(self, images: Where | None = None) -> Cell:
        if not self.total:
            return Cell("–")
        return Cell(f"{aligned_percent(self.value)}\n{self.counts()}; {self.interval()}", images)


def labelled_ranks(
    positives: np.ndarray, negatives: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Whether each score is a positive's, its place among the distinct scores, and those scores.

    scikit-learn refuses infinite and NaN scores, so it is given their ranks. NaN ranks highest.
    """
    distinct, ranks = np.unique(np.concatenate([positives, negatives]), return_inverse=True)
    return np.arange(len(ranks)) < len(positives), ranks, distinct


def auroc(positives: np.ndarray, negatives: np.ndarray) -> float:
    """The chance that a positive outscores a negative, a tie counting as half."""
    from sklearn.metrics import roc_auc_score  # a second to import

    is_positive, ranks, _ = labelled_ranks(positives, negatives)
    return float(roc_auc_score(is_positive, ranks))


def bootstrap_weights(clusters: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """How often one draw of a cluster bootstrap takes each case. Clusters are numbered from 0."""
    count = int(clusters.max()) + 1
    return np.bincount(random.integers(count, size=count), minlength=count)[clusters]


def auroc_interval(
    positives: np.ndarray,
    negatives: np.ndarray,
    positive_groups: np.ndarray,
    negative_groups: np.ndarray,
) -> tuple[float, float]:
    """A 95% bootstrap interval that resamples duplicate groups, with all the cases of each."""
    groups = np.concatenate([positive_groups, negative_groups])
    clusters = np.unique(groups, return_inverse=True)[1]
    order = np.argsort(negatives)
    left, right = (np.searchsorted(negatives[order], positives, side) for side in ("left", "right"))
    random = np.random.default_rng(0)
    areas = []
    for _ in range(_BOOTSTRAP_DRAWS):
        of_positive, of_negative = np.split(bootstrap_weights(clusters, random), [len(positives)])
        below = np.concatenate([[0], np.cumsum(of_negative[order])])
        if pairs := of_positive.sum() * below[-1]:
            areas.append((of_positive * (below[left] + below[right])).sum() / (2 * pairs))
    low, high = np.percentile(areas, [2.5, 97.5])
    counts = effective_count(positive_groups), effective_count(negative_groups)
    if low == high:  # perfect separation resamples to itself, which would claim certainty
        low, high = clopper_pearson(low * min(counts), min(counts))
    if min(counts) < _FEW_TO_RESAMPLE:  # a handful of cases does not show how much they vary
        least, most = _score_interval(auroc(positives, negatives), *counts)
        low, high = min(low, least), max(high, most)
    return float(low), float(high)


def _score_interval(area: float, positives: int, negatives: int) -> tuple[float, float]:
    """From Newcombe, "Confidence intervals for an effect size measure based on the Mann-Whitney
    statistic. Part 2": every true area from which the one seen is within 1.96 deviations."""
    true = np.append(np.linspace(0, 1, 2001), area)
    shared = ((positives + negatives) / 2 - 1) * ((1 - true) / (2 - true) + true / (1 + true))
    variance = true * (1 - true) * (1 + shared) / (positives * negatives)
    near = true[(true - area) ** 2 <= 1.96**2 * variance]
    return float(near.min()), float(near.max())
