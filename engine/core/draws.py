"""Random numbers that belong to an image, whichever others share its batch.

A generator's numbers depend on how many it was asked for before. These are hashes instead, of the
seed, the image and the count of its earlier draws. So they are also the same on every device.
"""

import copy
import math
from typing import Self

import numpy as np
import torch
from torch import Tensor

from fissure.engine.core.devices import keyed_seed

_STRIDE = 0x61C88647  # odd, so an image's keys do not repeat


class ImageDraws:
    """Each draw has a row for each image. `images` numbers them within their stage."""

    def __init__(self, seed: int, images: range, device: torch.device) -> None:
        self._begin(seed, _hashed(images, device) ^ seed % 2**31)

    def _begin(self, seed: int, bits: Tensor) -> None:
        self._seed, self._shared = seed, np.random.SeedSequence(seed)
        self._keys, self._rows = _mixed(bits), torch.arange(len(bits), device=bits.device)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, rows: Tensor | slice) -> Self:
        """A view: what it draws counts here too. A row named twice gets the same numbers twice."""
        view = copy.copy(self)
        view._rows = self._rows[rows]
        return view

    def apart(self, *key: object) -> Self:
        """Unrelated draws for the same images, which do not count here."""
        other, seed = copy.copy(self), keyed_seed(self._seed, *key)
        other._begin(seed, self._keys[self._rows] ^ seed % 2**31)
        return other

    def copies(self, count: int) -> Self:
        """Fresh draws for that many copies of the batch, one after another."""
        other = copy.copy(self)
        other._begin(self._seed, self.integers(count).T.flatten())
        return other

    def integers(self, *shape: int) -> Tensor:
        """32 random bits for each value."""
        keys = self._keys[self._rows] + _STRIDE
        self._keys[self._rows] = keys
        places = _hashed(range(math.prod(shape)), keys.device)
        return _mixed(_mixed(keys)[:, None] ^ places).view(len(self), *shape)

    def below(self, limit: int, *shape: int) -> Tensor:
        """Whole numbers from 0, for a limit far below 2**31."""
        return (self.integers(*shape) & 2**31 - 1).long() % limit

    def uniform(self, *shape: int) -> Tensor:
        """Between -1 and 1, and never either."""
        return (self.integers(*shape) >> 9).float().add_(0.5).mul_(2**-22)

    def shared(self) -> np.random.Generator:
        """The next of a series of generators on the CPU, which every batch of the stage gets."""
        return np.random.default_rng(self._shared.spawn(1)[0])


def _hashed(numbers: range, device: torch.device) -> Tensor:
    return _mixed(torch.arange(numbers.start, numbers.stop, dtype=torch.int32, device=device))


def _mixed(bits: Tensor) -> Tensor:
    """MurmurHash3's last step, in place. Signed numbers wrap as unsigned ones do."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, None)):
        bits ^= (bits >> shift).bitwise_and_(2 ** (32 - shift) - 1)
        if factor:
            bits *= factor - 2**32
    return bits
