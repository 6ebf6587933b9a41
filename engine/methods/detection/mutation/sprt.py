"""Wald's sequential probability ratio test (SPRT): is a label change rate above a threshold?"""

import math
from dataclasses import dataclass, replace

import numpy as np

ADVERSARIAL, NORMAL, UNDECIDED = "adversarial", "normal", "undecided"

_Z_99 = 2.58
_HIGHEST_RATE = 0.999
_INDIFFERENCE = 0.1  # of the normal rate, on each side of the threshold


def normal_rate(rates: np.ndarray, trials: int) -> float:
    """The paper's ς_nr: a 99% upper bound on the mean rate of normal images, and no quantile."""
    return max(float(rates.mean() + _Z_99 * rates.std() / math.sqrt(len(rates))), 1 / trials)


@dataclass(frozen=True)
class Sprt:
    threshold: float
    margin: float
    alpha: float = 0.05  # the most that it says normal of a rate above threshold + margin
    beta: float = 0.05  # the most that it says adversarial of a rate below threshold - margin

    @classmethod
    def above(cls, normal: float, rho: float, alpha: float = 0.05, beta: float = 0.05) -> "Sprt":
        return cls(rho * normal, _INDIFFERENCE * normal, alpha, beta)

    def scaled(self, factor: float) -> "Sprt":
        """The test for a normal rate of so many times its own, or the nearest that is possible."""
        factor = min(factor, _HIGHEST_RATE / (self.threshold + self.margin))
        return replace(self, threshold=factor * self.threshold, margin=factor * self.margin)

    @property
    def possible(self) -> bool:
        return self.threshold + self.margin < 1

    @property
    def steps(self) -> tuple[float, float]:
        """What a changed label adds to the evidence, and what an unchanged one does."""
        high, low = self.threshold + self.margin, self.threshold - self.margin
        return math.log(high / low), math.log((1 - high) / (1 - low))

    @property
    def bounds(self) -> tuple[float, float]:
        """Evidence at the first says normal, and at the second adversarial."""
        return math.log(self.alpha / (1 - self.beta)), math.log((1 - self.alpha) / self.beta)

    @property
    def fewest(self) -> tuple[int, int]:
        """The fewest trials that can say normal, and adversarial."""
        (lower, upper), (up, down) = self.bounds, self.steps
        return math.ceil(lower / down), math.ceil(upper / up)

    def deciding_counts(self, trials: int) -> tuple[np.ndarray, np.ndarray]:
        """After each trial, the most changes that say normal, and the fewest for adversarial."""
        (lower, upper), (up, down) = self.bounds, self.steps
        unchanged = np.arange(1, trials + 1) * down
        return np.floor((lower - unchanged) / (up - down)), np.ceil(
            (upper - unchanged) / (up - down)
        )

    def evidence(self, changed: np.ndarray) -> np.ndarray:
        """The log likelihood ratio after each trial. Trials lie along the last axis."""
        up, down = self.steps
        changes = changed.cumsum(-1)
        return np.asarray(changes * up + (np.arange(1, changed.shape[-1] + 1) - changes) * down)

    def decide(self, changed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's verdict, and the trials that it took. It is tested after every one."""
        evidence, (lower, upper) = self.evidence(changed), self.bounds
        outside = (evidence <= lower) | (evidence >= upper)
        used = np.where(outside.any(1), outside.argmax(1) + 1, changed.shape[1])
        last = evidence[np.arange(len(used)), used - 1]
        return np.select([last >= upper, last <= lower], [ADVERSARIAL, NORMAL], UNDECIDED), used
