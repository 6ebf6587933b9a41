"""Pass, fail or inconclusive, from one-sided 95% Clopper–Pearson bounds."""

from collections.abc import Sequence
from dataclasses import dataclass

from fissure.engine.results import Verdict
from fissure.engine.stats import Rate, percent

_TAIL = 0.05


@dataclass(frozen=True)
class Criterion:
    name: str
    measured: Rate
    least: float

    @property
    def met(self) -> bool:
        return self.measured.bounds(_TAIL)[0] >= self.least

    @property
    def missed(self) -> bool:
        return self.measured.bounds(_TAIL)[1] < self.least

    def __str__(self) -> str:
        measured = f"{self.name} is {percent(self.measured.value)} ({self.measured.counts()})"
        required = f"the required {percent(self.least)}"
        if self.met or self.missed:
            return f"{measured}, {'above' if self.met else 'below'} {required}."
        return f"{measured}, too close to {required} to tell. More images would settle it."


def decide(criteria: Sequence[Criterion], doubts: Sequence[str]) -> Verdict:
    """`doubts` are reasons why the figures, however good, cannot give a pass."""
    reasons = tuple(map(str, criteria))
    if any(criterion.missed for criterion in criteria):
        return Verdict("fail", "The model does not meet the criteria.", reasons)
    if doubts or not all(criterion.met for criterion in criteria):
        return Verdict("inconclusive", "The evidence does not settle it.", (*reasons, *doubts))
    return Verdict("pass", "The model meets the criteria against the attacks tried.", reasons)
