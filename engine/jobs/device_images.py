"""Gets images to a device. A GPU is sent bytes, and keeps those that a job may ask for again."""

import math
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from fissure.engine.core.devices import free_memory, is_gpu
from fissure.engine.data.imageset import ImageSet, PixelSource
from fissure.engine.data.pixels import as_floats

_KEPT_SHARE = 1 / 8  # of a GPU's free memory


def read_pixels(images: ImageSet) -> np.ndarray:
    """As they are stored: bytes where they can be."""
    return images.bank.read(images.positions) if len(images) else images.images()


def pixels_on(pixels: np.ndarray, device: torch.device) -> Tensor:
    if not is_gpu(device):
        return torch.from_numpy(as_floats(pixels))
    return _as_floats(torch.from_numpy(pixels).to(device))


def labels_on(images: ImageSet, device: torch.device) -> Tensor:
    return torch.from_numpy(images.labels.copy()).to(device)


def _as_floats(pixels: Tensor) -> Tensor:
    if pixels.dtype != torch.uint8:
        return pixels
    # A divisor on the device gets a true division; a plain number may become a reciprocal.
    return pixels.float().div_(pixels.new_full((), 255, dtype=torch.float32))


class _Shelf:
    """The images of one bank that are on the GPU."""

    def __init__(self, bank: PixelSource, device: torch.device) -> None:
        self.places: dict[int, int] = {}  # by position in the bank
        self.pixels = torch.empty(0, *bank.shape, dtype=torch.uint8, device=device)

    def add(self, positions: list[int], pixels: np.ndarray) -> None:
        start, stop = len(self.places), len(self.places) + len(positions)
        if stop > len(self.pixels):
            larger = self.pixels.new_empty(max(stop, 2 * start), *pixels.shape[1:])
            larger[:start] = self.pixels[:start]
            self.pixels = larger
        self.pixels[start:stop] = torch.from_numpy(pixels).to(self.pixels.device)
        self.places.update(zip(positions, range(start, stop), strict=True))


class DeviceImages:
    """Training and screening read the same images again and again. Each travels only once."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._shelves: WeakKeyDictionary[PixelSource, _Shelf] = WeakKeyDictionary()
        self._room: float | None = None  # in bytes

    def pixels(self, images: ImageSet) -> Tensor:
        if not (is_gpu(self._device) and len(images)):
            return pixels_on(read_pixels(images), self._device)
        if images.bank not in self._shelves:
            self._shelves[images.bank] = _Shelf(images.bank, self._device)
        shelf, positions = self._shelves[images.bank], images.positions.tolist()
        if new := [place for place in dict.fromkeys(positions) if place not in shelf.places]:
            if not self._has_room(len(new) * math.prod(images.bank.shape)):
                return pixels_on(read_pixels(images), self._device)
            pixels = images.bank.read(np.array(new))
            if pixels.dtype != np.uint8:  # four times the size, and not worth the room
                return pixels_on(pixels if new == positions else read_pixels(images), self._device)
            shelf.add(new, pixels)
        places = torch.tensor([shelf.places[place] for place in positions], device=self._device)
        return _as_floats(shelf.pixels[places])

    def _has_room(self, size: int) -> bool:
        if self._room is None:
            self._room = _KEPT_SHARE * free_memory(self._device)
        held = sum(shelf.pixels.numel() for shelf in self._shelves.values())
        return 2 * (held + size) <= self._room  # a shelf doubles as it grows
