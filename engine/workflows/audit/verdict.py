"""Pass, fail or inconclusive, from one-sided 95% Clopper–Pearson bounds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from fissure.engine.core.wording import counted, percent
from fissure.engine.results.blocks import Outcome, Verdict, Where
from fissure.engine.results.stats import Rate, clopper_pearson
from fissure.engine.workflows.audit.sequential import EARLY_CHANCE, TAIL

_MOST_IMAGES = 10**6
_MOST_NAMED = 3  # classes, and conditions

CriterionState = Literal["met", "missed", "open"]


@dataclass(frozen=True)
class Criterion:
    key: str
    name: str
    measured: Rate
    required: float
    images: Where | None = None
    class_name: str | None = None
    condition: str | None = None  # a kind of damage
    upper_bound_only: bool = False  # the work was incomplete
    comparisons: int = 1  # for Bonferroni's correction: the criteria that could fail by chance
    sequential: bool = False  # it could have been missed early, whether or not it was
    given_bounds: tuple[float, float] | None = None

    @cached_property
    def bounds(self) -> tuple[float, float]:
        """A pass needs every criterion met, so only the upper bound allows for `comparisons`."""
        if self.given_bounds:
            return self.given_bounds
        tail = TAIL - EARLY_CHANCE if self.sequential else TAIL
        if self.measured.stopped_early:
            tail = EARLY_CHANCE / 2  # a confidence sequence has two sides
        return self.measured.bounds(TAIL)[0], self.measured.bounds(tail / self.comparisons)[1]

    @property
    def state(self) -> CriterionState:
        low, high = self.bounds
        if high < self.required:
            return "missed"
        return "met" if low >= self.required and not self.upper_bound_only else "open"

    def images_needed(self) -> int | None:
        """About how many images would settle it if the rate stayed as it is; None if none would."""
        rate, count = self.measured.value, max(self.measured.total, 1)
        while count < _MOST_IMAGES:
            low = clopper_pearson(rate * count, count, TAIL)[0]
            high = clopper_pearson(rate * count, count, TAIL / self.comparisons)[1]
            if low >= self.required or high < self.required:
                step = 10 ** max(len(str(count)) - 2, 0)
                return math.ceil(count / step) * step
            count = math.ceil(1.05 * count)
        return None

    def summary(self) -> dict[str, Any]:
        return {
            "criterion": self.key,
            "class": self.class_name,
            "condition": self.condition,
            "required": self.required,
            "measured": self.measured.value,
            "images": self.measured.total,
            "bounds": list(self.bounds),
            "state": self.state,
        }

    def __str__(self) -> str:
        if not self.measured.total:
            return f"{self.name} is not known, because the sample holds no such image."
        figure = percent(self.measured.value)
        if self.upper_bound_only and not self.measured.stopped_early:
            figure = f"at most {figure}"
        measured = f"{self.name} is {figure} ({self.measured.counts()})"
        required = f"the required {percent(self.required)}"
        if self.state != "open":
            return f"{measured}, which {'meets' if self.state == 'met' else 'is below'} {required}."
        if self.upper_bound_only:
            return f"{measured}; {required} has not been shown."
        needed = self.images_needed()
        kind = "images of that class" if self.class_name else "images"
        if needed is None:
            way = "No practical number of images would settle it: reconsider the requirement."
        else:
            way = f"About {needed:,} {kind} would settle it."
        return f"{measured}: too few images to be sure about {required}. {way}"


def outcome_of(criteria: Sequence[Criterion], doubted: bool) -> Outcome:
    """A doubt does not prevent a fail: a counterexample stands however it was found."""
    states = {criterion.state for criterion in criteria}
    if "missed" in states:
        return "fail"
    return "pass" if states == {"met"} and not doubted else "inconclusive"


def overall_outcome(required: Sequence[Outcome]) -> Outcome:
    if "fail" in required:
        return "fail"
    return "pass" if set(required) == {"pass"} else "inconclusive"


def decide(criteria: Sequence[Criterion], doubts: Sequence[str], advice: str = "") -> Verdict:
    """Give the verdict. `doubts` are reasons why the figures, however good, cannot give a pass.

    `advice` says how to get more images, if too few are what leaves it open.
    """
    outcome = outcome_of(criteria, bool(doubts))
    if outcome == "fail":
        return Verdict("fail", _failure(criteria), _reasons(criteria, "missed"))
    if outcome == "pass":
        return Verdict("pass", "The model meets the criteria.", _reasons(criteria, "met"))
    too_few = any(c.state == "open" and not c.upper_bound_only for c in criteria)
    reasons = (*_reasons(criteria, "open"), *([advice] if advice and too_few else []), *doubts)
    if outcome_of(criteria, doubted=False) == "pass":
        sentence = "The figures meet the criteria, but the model cannot pass until this is settled."
        return Verdict("inconclusive", sentence, (*doubts, *_reasons(criteria, "open")))
    return Verdict("inconclusive", "The evidence is not enough to pass or fail the model.", reasons)


def _failure(criteria: Sequence[Criterion]) -> str:
    missed = sorted((c for c in criteria if c.state == "missed"), key=lambda c: c.measured.value)
    classes = list(dict.fromkeys(criterion.class_name for criterion in missed))
    if None in classes:
        return "The model does not meet the criteria."
    others = f" and {counted(len(classes) - 1, 'other')}" if classes[1:] else ""
    return f"The model fails on the class “{classes[0]}”{others}, whatever its overall figures."


def _reasons(criteria: Sequence[Criterion], deciding: CriterionState) -> tuple[str, ...]:
    """The overall criteria, those that decide first, and the few of the rest that decide."""
    whole = [criterion for criterion in criteria if criterion.class_name is None]
    conditions = [criterion for criterion in whole if criterion.condition]
    by_class = [c for c in criteria if c.class_name is not None and c.state == deciding]
    overall = [c for c in whole if not c.condition]
    reasons = [str(c) for c in overall if c.state == deciding]
    if deciding == "met" and conditions:
        hardest = min(conditions, key=lambda criterion: criterion.measured.value)
        others = " No other poor condition was harder." if conditions[1:] else ""
        reasons.append(f"{hardest}{others}")
    else:
        reasons += _worst_few([c for c in conditions if c.state == deciding], "poor conditions")
    reasons += [str(c) for c in overall if c.state != deciding]
    if deciding == "met":
        return (*reasons, *(["Every criterion for a single class is met."] if by_class else []))
    return (*reasons, *_worst_few(by_class, "single classes"))


def _worst_few(criteria: Sequence[Criterion], of: str) -> list[str]:
    """They are all missed, or all open."""
    ranked = sorted(criteria, key=lambda criterion: criterion.measured.value - criterion.required)
    reasons = [str(criterion) for criterion in ranked[:_MOST_NAMED]]
    if others := ranked[_MOST_NAMED:]:
        word = "missed" if others[0].state == "missed" else "left open"
        reasons.append(f"Other criteria for {of} that are {word}: {len(others):,}.")
    return reasons
