"""Random numbers that belong to an image, whichever others share its batch.

A generator's numbers depend on how many it was asked for before. These are hashes instead, of the
seed, the image and the count of its earlier draws. So they are also the same on every device.
"""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

_STRIDE = 0x61C88647  # odd, so an image's keys do not repeat


class ImageDraws:
    """`images` numbers the batch's images within their stage. `rows` always index the batch."""

    def __init__(self, seed: int, images: range, device: torch.device) -> None:
        self._seed, self._images, self._device = seed, images, device
        self._shared = np.random.SeedSequence(seed)

    @cached_property
    def _keys(self) -> Tensor:
        return _mixed(self._counted(self._images) ^ self._seed % 2**31)

    def _counted(self, numbers: range) -> Tensor:
        made = torch.arange(numbers.start, numbers.stop, dtype=torch.int32, device=self._device)
        return _mixed(made)

    def integers(self, rows: Tensor, shape: Sequence[int]) -> Tensor:
        """32 random bits for each value."""
        self._keys[rows] += _STRIDE
        places = self._counted(range(math.prod(shape)))
        return _mixed(_mixed(self._keys[rows])[:, None] ^ places).view(len(rows), *shape)

    def uniform(self, rows: Tensor, shape: Sequence[int]) -> Tensor:
        """Between -1 and 1, and never either."""
        return (self.integers(rows, shape) >> 9).float().add_(0.5).mul_(2**-22)

    def shared(self) -> np.random.Generator:
        """The next of a series of generators on the CPU, which every batch of the stage gets."""
        return np.random.default_rng(self._shared.spawn(1)[0])


def _mixed(bits: Tensor) -> Tensor:
    """MurmurHash3's last step, in place. Signed numbers wrap as unsigned ones do."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, None)):
        bits ^= (bits >> shift).bitwise_and_(2 ** (32 - shift) - 1)
        if factor:
            bits *= factor - 2**32
    return bits
