"""Times entrants in turn, so that a slow spell of the machine falls on all of them."""

import math
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

_HOPELESS = 3  # times the leader's time in the first round; such an entrant is not timed again
HEADER = "| Work | Model | Images | Fissure | Rival | Speed | Goal | Results |\n" + "|---" * 8 + "|"


@dataclass(frozen=True)
class Row:
    work: str
    model: str
    images: int
    ours: float  # seconds
    rival: str
    theirs: float
    goal: float
    check: str  # how good the two results are
    equal: bool

    @property
    def speed(self) -> float:
        return self.theirs / self.ours

    @property
    def outcome(self) -> str:
        return (
            "unequal results" if not self.equal else "met" if self.speed >= self.goal else "missed"
        )

    def line(self) -> str:
        speed = math.floor(100 * self.speed) / 100  # so that a miss never reads as the goal
        times = f"{self.ours:.2f} s", f"{self.rival}, {self.theirs:.2f} s", f"{speed:.2f}×"
        goal = f"{self.goal:.2g}×, {self.outcome}"
        cells = (self.work, self.model, f"{self.images:,}", *times, goal, self.check)
        return f"| {' | '.join(cells)} |"


def timed(call: Callable[[], Any]) -> tuple[float, Any]:
    torch.manual_seed(0)
    began = time.perf_counter()
    result = call()
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter() - began, result


def best_batch_size(sizes: tuple[int, ...], trial: Callable[[int], Any]) -> int:
    """`trial` does the same short work at any batch size."""
    tries = 3 * (len(sizes) > 1)  # the first pays for imports and kernels

    def seconds(size: int) -> float:
        return min((timed(lambda: trial(size))[0] for _ in range(tries)), default=0)

    best = min(sizes, key=seconds)
    print(f"batch {best}; ", end="", file=sys.stderr, flush=True)
    return best


def alternately(
    entrants: Mapping[str, Callable[[], Any]], rounds: int, rivals: tuple[str, ...] = ()
) -> tuple[dict[str, float], dict[str, Any]]:
    """Each one's best time, and its result."""
    seconds: dict[str, float] = {}
    results = {}
    for _ in range(rounds):
        leader = min((seconds[name] for name in rivals if name in seconds), default=None)
        for name, call in entrants.items():
            if not (leader and name in rivals and seconds[name] > _HOPELESS * leader):
                spent, results[name] = timed(call)
                seconds[name] = min(spent, seconds.get(name, spent))
    print(", ".join(f"{name} {spent:.2f} s" for name, spent in seconds.items()), file=sys.stderr)
    return seconds, results
