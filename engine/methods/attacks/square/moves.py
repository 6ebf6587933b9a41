"""The random changes that Square tries. The images of a batch share a place, but not its signs."""

from dataclasses import dataclass
from types import EllipsisType

import numpy as np
import torch
from torch import Tensor

Window = tuple[EllipsisType, slice, slice]

_TILES = 5  # along the shorter side, in the first L2 attempt
_SMALLEST_L2_SIDE = 3
_TINY = 1e-12


@dataclass
class _Moves:
    """Places are drawn on the CPU, which would otherwise wait for a GPU in every query."""

    epsilon: float
    random: np.random.Generator
    keys: Tensor  # 32 random bits for each channel of each image, shaped N × C × 1 × 1

    def _signs(self) -> Tensor:
        """The top bit of a product with a random odd number is a fair coin for each key."""
        return ((self.keys | 1) * (int(self.random.integers(-(2**31), 2**31)) | 1)).sign()

    def _window(self, like: Tensor, side: int) -> Window:
        top, left = (int(self.random.integers(length - side + 1)) for length in like.shape[2:])
        return ..., slice(top, top + side), slice(left, left + side)


class LinfMoves(_Moves):
    """Every value sits at one end of its allowed range."""

    def first(self, clean: Tensor) -> Tensor:
        stripes = torch.cat([self._signs() for _ in range(clean.shape[3])], 3)
        return (clean + self.epsilon * stripes).clamp_(0, 1)

    def next(self, images: Tensor, clean: Tensor, side: int) -> Tensor:
        window, change = self._window(clean, side), self.epsilon * self._signs()
        patch, opposite = ((clean[window] + way).clamp_(0, 1) for way in (change, -change))
        # A square that is there already would waste the query.
        same = (patch - images[window]).abs().amax((1, 2, 3), keepdim=True) < 1e-7
        proposed = images.clone()
        proposed[window] = torch.where(same, opposite, patch)
        return proposed


class L2Moves(_Moves):
    """The budget that one square holds is moved to another, where it forms two opposite bumps."""

    def first(self, clean: Tensor) -> Tensor:
        height, width = clean.shape[2:]
        side = max(min(height, width) // _TILES, 1)
        change = torch.zeros_like(clean)
        for top in range(height % side // 2, height - side + 1, side):
            for left in range(width % side // 2, width - side + 1, side):
                change[..., top : top + side, left : left + side] = self._bumps(clean, side)
        return self._spent(clean, change)

    def next(self, images: Tensor, clean: Tensor, side: int) -> Tensor:
        side = min(max(side | 1, _SMALLEST_L2_SIDE), *clean.shape[2:])
        taker, giver = self._window(clean, side), self._window(clean, side)
        change = images - clean
        # The bumps weigh a little more, so that they never cancel what is there exactly.
        shape = _unit(1.001 * self._bumps(clean, side) + _unit(change[taker]))
        before = _squares(change)
        unused = (self.epsilon**2 - before.sum(1, keepdim=True)).clamp_min(0) / clean.shape[1]
        change[taker] = change[giver] = 0
        change[taker] = shape * ((before - _squares(change)).clamp_min(0) + unused).sqrt()
        return self._spent(clean, change)

    def _bumps(self, like: Tensor, side: int) -> Tensor:
        upper = side // 2
        pair = _unit(torch.cat([_bump(upper, side, like), -_bump(side - upper, side, like)]))
        turned = self._signs()[:, :1] < 0
        return torch.where(turned, pair.T, pair) * self._signs()

    def _spent(self, clean: Tensor, change: Tensor) -> Tensor:
        length = _squares(change).sum(1, keepdim=True).sqrt().clamp_min(_TINY)
        return (clean + change * (self.epsilon / length)).clamp_(0, 1)


def _bump(height: int, width: int, like: Tensor) -> Tensor:
    """Nested rectangles round the centre, of which the k-th adds 1/k² to all that it holds."""
    down, across = (
        (torch.arange(length, device=like.device) - length // 2).abs() for length in (height, width)
    )
    rings = torch.arange(max(height, width) // 2 + 1, 0, -1, device=like.device)
    levels = rings.to(like.dtype).pow(-2).cumsum(0).flip(0)
    return levels[torch.maximum(down[:, None], across)]


def _squares(change: Tensor) -> Tensor:
    """The squared length of each channel."""
    return change.square().sum((-2, -1), keepdim=True)


def _unit(change: Tensor) -> Tensor:
    return change / _squares(change).sqrt().clamp_min(_TINY)
