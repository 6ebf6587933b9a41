"""Recognises images that were made to fool a network, such as exported counterexamples.

On them the true network, preprocessing and class order score worst of all, so a choice by accuracy
would take another and make them look harmless. But they are brittle: turned a little, they come
out right again, and that never mends the mistakes of a network that is merely wrong.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from scipy import special
from torch import Tensor
from torch.nn import functional as F

MOST_IMAGES = 128
_ANGLE = math.radians(10)
_LEAST_GAIN = 0.15  # in accuracy
_LEAST_RECOVERY = 0.7  # as a share of the best rival's accuracy
_CHANCE = 0.01


def turned(images: Tensor) -> Tensor:
    """To the left and to the right in turn, so that no misalignment is put right by it."""
    count, _, height, width = images.shape
    sines = math.sin(_ANGLE) * (1.0 - 2 * (torch.arange(count, device=images.device) % 2))
    moves = images.new_zeros(count, 2, 3)
    moves[:, 0, 0] = moves[:, 1, 1] = math.cos(_ANGLE)
    moves[:, 0, 1], moves[:, 1, 0] = -sines * height / width, sines * width / height
    grid = F.affine_grid(moves, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


@dataclass(frozen=True)
class Recovery:
    """Which images a network gets right as they are, and once they are turned."""

    before: np.ndarray
    after: np.ndarray

    @property
    def gain(self) -> float:
        return float(self.after.mean() - self.before.mean())

    def suggests_fooling(self, rival_accuracy: float) -> bool:
        return self.gain >= _LEAST_GAIN and self.after.mean() >= _LEAST_RECOVERY * rival_accuracy

    def shows_fooling(self, rival_accuracy: float) -> bool:
        gained, lost = (self.after & ~self.before).sum(), (self.before & ~self.after).sum()
        if not self.suggests_fooling(rival_accuracy) or gained < 4 * lost:
            return False
        return bool(special.bdtrc(gained - 1, gained + lost, 0.5) < _CHANCE)
