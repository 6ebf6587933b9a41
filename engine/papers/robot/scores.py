"""What each model got right, and whether one is ahead of another on the same images."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
from scipy import special

from fissure.engine.attacks.outcome import survivors
from fissure.engine.papers import cells
from fissure.engine.papers.paper import Check
from fissure.engine.plans.evidence import StepRun
from fissure.engine.results import Cell, Where
from fissure.engine.stats import Rate

BY_FOL = ("BE-ST", "KM-ST")
TENTH = 0.1  # the share of the pool that the paper's tables retrain with
CONTROL = "No cases"
WORTHWHILE = 0.05  # every lead over DeepGini in the paper's Table IV is about this or more


@dataclass(frozen=True)
class Score:
    right: np.ndarray
    source: np.ndarray
    images: Where

    @property
    def rate(self) -> Rate:
        return Rate.of(self.right, self.source)


Pair = tuple[Score | None, Score | None]


def accuracy(run: StepRun | None) -> Score | None:
    """From a run of `accuracy`."""
    if run is None:
        return None
    images = run.set()
    return Score(images["correct"], images.source, run.images())


def fresh(run: StepRun | None, model: str = "New model") -> Score | None:
    """From a run of `retrain`, which attacks the "Original" too."""
    if run is None:
        return None
    images = run.set(name := f"{model}: fresh attack")
    return Score(survivors(images), images.source, run.images(set=name))


def cell(score: Score | None) -> Cell:
    return cells.rate(score.rate, score.images) if score else cells.NOT_RUN


@dataclass(frozen=True)
class Lead:
    """A difference in accuracy, with its 95% interval."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, pairs: Iterable[Pair]) -> "Lead | None":
        """Of each pair's first over its second. The cases of one source image are one cluster."""
        known = [(one, other) for one, other in pairs if one and other]
        if not known:
            return None
        gains = np.concatenate([one.right.astype(int) - other.right for one, other in known])
        cluster = np.unique(np.concatenate([one.source for one, _ in known]), return_inverse=True)[
            1
        ]
        totals, sizes = np.bincount(cluster, gains), np.bincount(cluster)
        # One cluster won and one lost are added, as in PairedChange: a few ties prove nothing.
        usual = sizes.mean()
        totals, sizes = np.append(totals, [usual, -usual]), np.append(sizes, [usual, usual])
        centre = totals.sum() / sizes.sum()
        error = np.linalg.norm(totals - centre * sizes) / sizes.sum()
        margin = special.stdtrit(len(sizes) - 1, 0.975) * error
        return cls(float(gains.mean()), max(centre - margin, -1.0), min(centre + margin, 1.0))

    def exceeds(self, least: float, wanted: float) -> bool | None:
        """None if the interval allows both `least` and `wanted`."""
        return True if self.low > least else False if self.high < wanted else None

    def __str__(self) -> str:
        value, low, high = (f"{100 * x:+.1f}" for x in (self.value, self.low, self.high))
        return f"{value} points ({low} to {high})".replace("-", "−")


def all_hold(outcomes: Iterable[bool | None]) -> bool | None:
    seen = set(outcomes)
    return False if False in seen else True if seen == {True} else None


def check(
    statement: str,
    pairs: Mapping[str, Iterable[Pair]],
    least: float = 0.0,
    wanted: float = WORTHWHILE,
) -> Check:
    """Holds if each lead is surely above `least`; fails if one is instead surely below `wanted`."""
    leads = {name: lead for name, some in pairs.items() if (lead := Lead.of(some))}
    held = all_hold(lead.exceeds(least, wanted) for lead in leads.values())
    evidence = "; ".join(f"{name} {lead}" for name, lead in leads.items())
    return Check(
        statement, held, evidence + ": too few images to tell" * bool(leads and held is None)
    )
