"""The order in which the worst-case evaluation spends its effort.

Each effort begins with exactly the work of the one below it, so more effort never leaves more
images standing.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor

from fissure.engine.core.progress import Steps
from fissure.engine.methods.attacks import losses
from fissure.engine.methods.attacks.apgd import start_on_sphere
from fissure.engine.methods.attacks.ensemble.cosine_pgd import cosine_pgd
from fissure.engine.methods.attacks.ensemble.state import QUERY_COST, AttackState
from fissure.engine.methods.attacks.square.method import search_squares

Effort = Literal["quick", "standard", "thorough"]

_NEARLY_FREE = 32  # a part of a batch this small takes hardly longer than one image
_LONG_SEARCH, _QUERIES_PER_PASS = 1000, 4  # queries of Square: in all, and then in each pass
_FULL_SCHEDULE = 5000  # a shorter Square search hurries through the same sizes
_REFINING_FROM = 500  # the place in that schedule where the squares are small enough to refine


@dataclass(frozen=True)
class ScheduledAttack(ABC):
    """An attack on the `share` of the survivors that are closest to breaking."""

    steps: int
    _: KW_ONLY
    share: float = 1
    most_runs: int = 1  # it is repeated for as long as it breaks an image
    name: ClassVar[str]
    step_cost: ClassVar[float] = 1

    @property
    def cost(self) -> float:
        return self.steps * self.share * self.step_cost

    @abstractmethod
    def run(self, state: AttackState, targeted_steps: Tensor) -> Steps[None]:
        """`targeted_steps` holds the longest run that each image has had towards each class."""

    def _closest(self, state: AttackState, margins: Tensor) -> Tensor:
        rows = state.standing()
        fewest = state.judge.model.pool_unit // _NEARLY_FREE
        count = min(max(math.ceil(self.share * len(rows)), fewest), len(rows))
        return rows[margins[rows].topk(count).indices]


@dataclass(frozen=True)
class UntargetedPgd(ScheduledAttack):
    """Attacks towards all the wrong classes at once."""

    name = "PGD"

    def run(self, state: AttackState, targeted_steps: Tensor) -> Steps[None]:
        rows = self._closest(state, state.best_margins)
        loss = losses.scale_free(state.judge, state.clean_logits)
        yield from cosine_pgd(state, rows, start_on_sphere(state, rows), loss, self.steps)


@dataclass(frozen=True)
class TargetedPgd(ScheduledAttack):
    """Attacks towards one class for each image: the closest that has not had so long a run."""

    restart: bool = False  # forget which classes have been tried, and so restart on the closest
    name = "Targeted PGD"

    def run(self, state: AttackState, targeted_steps: Tensor) -> Steps[None]:
        if self.restart:
            targeted_steps.zero_()
        tried = targeted_steps >= self.steps
        leads, rivals = state.best_leads.masked_fill(tried, -torch.inf).max(1)
        if state.judge.target is not None:
            leads = state.best_margins
        rows = self._closest(state, leads)
        rows = rows[leads[rows] > -torch.inf]
        targeted_steps[rows, rivals[rows]] = self.steps
        loss = losses.margin(state.judge, rivals)
        yield from cosine_pgd(state, rows, start_on_sphere(state, rows), loss, self.steps)


@dataclass(frozen=True)
class SquareSearch(ScheduledAttack):
    from_best: bool = False  # from the closest attempt so far, and not from Square's own first one
    name = "Square"
    step_cost = QUERY_COST

    def run(self, state: AttackState, targeted_steps: Tensor) -> Steps[None]:
        rows = self._closest(state, state.best_margins)
        first, start = (_REFINING_FROM, state.best_images[rows]) if self.from_best else (0, None)
        stride = max(_FULL_SCHEDULE // self.steps, 1)
        iterations = range(first, first + stride * self.steps, stride)
        few = len(rows) * _QUERIES_PER_PASS <= state.judge.model.pool_unit
        per_pass = _QUERIES_PER_PASS if few and self.steps >= _LONG_SEARCH else 1
        yield from search_squares(state, rows, iterations, start, per_pass)


Schedule = tuple[ScheduledAttack, ...]


@dataclass(frozen=True)
class EffortRound:
    gradients: Schedule
    squares: Schedule
    wider: Schedule  # when gradients mislead, or there are none
    deeper: Schedule = ()  # then too, and when Square gains on the gradient attacks

    def planned(self, gradients: bool) -> Schedule:
        """What is run when no check raises an alarm."""
        return self.gradients + self.squares if gradients else self.wider + self.deeper


_QUICK = EffortRound(
    gradients=(
        UntargetedPgd(10),
        TargetedPgd(10, share=0.5),
        TargetedPgd(10, share=0.3),
        TargetedPgd(30, share=0.15),
    ),
    squares=(SquareSearch(100, share=0.15),),
    wider=(SquareSearch(100),),
)
_STANDARD = EffortRound(
    gradients=(
        TargetedPgd(30),
        *[TargetedPgd(10)] * 2,
        *[TargetedPgd(10, share=0.5)] * 6,
        TargetedPgd(30, share=0.25),
        TargetedPgd(100, share=0.25),
        TargetedPgd(100, share=0.1),
        UntargetedPgd(100, share=0.1),
        *[TargetedPgd(50, share=0.1, restart=True, most_runs=3)] * 2,
    ),
    squares=(SquareSearch(500, share=0.2), SquareSearch(500, share=0.1, from_best=True)),
    wider=(SquareSearch(500), SquareSearch(2000, share=0.25, from_best=True)),
    deeper=(
        SquareSearch(4000, share=0.04, most_runs=3),
        SquareSearch(1000, share=0.1, from_best=True, most_runs=4),
    ),
)
_THOROUGH = EffortRound(
    gradients=(
        UntargetedPgd(100),
        TargetedPgd(100, restart=True),
        *[TargetedPgd(100)] * 8,
        *[TargetedPgd(300, share=0.1, restart=True, most_runs=3)] * 3,
    ),
    squares=(SquareSearch(5000),),
    wider=(SquareSearch(5000, from_best=True),),
    deeper=(
        SquareSearch(10_000, share=0.1, most_runs=3),
        SquareSearch(5000, share=0.1, from_best=True, most_runs=4),
    ),
)
ROUNDS: dict[Effort, tuple[EffortRound, ...]] = {
    "quick": (_QUICK,),
    "standard": (_QUICK, _STANDARD),
    "thorough": (_QUICK, _STANDARD, _THOROUGH),
}


def survivor_cost(effort: Effort, gradients: bool = True) -> float:
    """Counts the passes with a gradient that the average unbroken image takes."""
    return sum(attack.cost for this in ROUNDS[effort] for attack in this.planned(gradients))
