"""The order in which the worst-case evaluation spends its effort.

Each effort begins with exactly the work of the one below it, so more effort never leaves more
images standing.
"""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from fissure.engine.attacks.ensemble import losses
from fissure.engine.attacks.ensemble.apgd import climb, random_start
from fissure.engine.attacks.ensemble.campaign import Campaign
from fissure.engine.attacks.ensemble.square import search_squares
from fissure.engine.progress import Steps

Effort = Literal["quick", "standard", "thorough"]

_FEWEST = 4  # images in a stage: a batch this small costs hardly more than one image
_FULL_SCHEDULE = 5000  # a shorter Square search hurries through the same sizes
QUERY_COST = 0.4  # of a pass without a gradient, beside one with


def _closest(rows: Tensor, margins: Tensor, share: float) -> Tensor:
    count = min(max(math.ceil(share * len(rows)), _FEWEST), len(rows))
    return rows[margins.topk(count).indices]


@dataclass(frozen=True)
class Climb:
    """APGD against all the wrong classes at once, on the share of survivors closest to breaking."""

    steps: int
    share: float = 1
    name = "APGD"

    @property
    def cost(self) -> float:
        return self.steps * self.share

    def run(self, campaign: Campaign, aimed: Tensor) -> Steps[None]:
        rows = campaign.standing()
        rows = _closest(rows, campaign.closest[rows], self.share)
        loss = losses.tempered(campaign.judge)
        yield from climb(campaign, rows, random_start(campaign, rows), loss, self.steps)


@dataclass(frozen=True)
class Aim:
    """APGD towards one class for each image: the closest that has not had this many steps yet.

    `again` forgets which classes have been tried, and so restarts on the closest.
    """

    steps: int
    share: float = 1
    again: bool = False
    name = "Targeted APGD"

    @property
    def cost(self) -> float:
        return self.steps * self.share

    def run(self, campaign: Campaign, aimed: Tensor) -> Steps[None]:
        if self.again:
            aimed.zero_()
        leads, rivals = campaign.reached.masked_fill(aimed >= self.steps, -torch.inf).max(1)
        if campaign.judge.target is not None:
            leads = campaign.closest
        rows = campaign.standing()
        rows = _closest(rows, leads[rows], self.share)
        rows = rows[leads[rows] > -torch.inf]
        aimed[rows, rivals[rows]] = self.steps
        loss = losses.margin(campaign.judge, rivals)
        yield from climb(campaign, rows, random_start(campaign, rows), loss, self.steps)


@dataclass(frozen=True)
class Squares:
    """Square, from its own first attempt or, with `onward`, from the closest attempt so far."""

    queries: int
    share: float = 1
    onward: bool = False
    name = "Square"

    @property
    def cost(self) -> float:
        return self.queries * self.share * QUERY_COST

    def run(self, campaign: Campaign, aimed: Tensor) -> Steps[None]:
        rows = campaign.standing()
        rows = _closest(rows, campaign.closest[rows], self.share)
        first, start = (500, campaign.images[rows]) if self.onward else (0, None)
        stride = max(_FULL_SCHEDULE // self.queries, 1)
        iterations = range(first, first + stride * self.queries, stride)
        yield from search_squares(campaign, rows, iterations, start)


Stage = Climb | Aim | Squares


@dataclass(frozen=True)
class Round:
    gradients: tuple[Climb | Aim, ...]
    squares: tuple[Squares, ...]
    more_squares: tuple[Squares, ...]  # when gradients mislead, or there are none


_QUICK = Round(
    (Climb(10), Aim(10), Aim(10, 0.5), Aim(30, 0.2)),
    (Squares(100, 0.2),),
    (Squares(100),),
)
_STANDARD = Round(
    (*[Aim(10, 0.5)] * 7, Aim(100, 0.3), Aim(100, 0.15), Aim(100, 0.15), Climb(100, 0.15)),
    (Squares(1000, 0.25),),
    (Squares(1000), Squares(4000, 0.25, onward=True)),
)
_THOROUGH = Round(
    (Climb(100), Aim(100, again=True), *[Aim(100)] * 8),
    (Squares(5000),),
    (Squares(10_000),),
)
ROUNDS: dict[Effort, tuple[Round, ...]] = {
    "quick": (_QUICK,),
    "standard": (_QUICK, _STANDARD),
    "thorough": (_QUICK, _STANDARD, _THOROUGH),
}
