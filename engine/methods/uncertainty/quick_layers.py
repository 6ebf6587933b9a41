"""Faster dropout, ReLU and pooling layers, for the thousands of Monte Carlo dropout passes."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from fissure.engine.core.devices import is_gpu
from fissure.engine.core.draws import ImageDraws
from fissure.engine.models.layers import WEIGHTED, Dropout
from fissure.engine.models.network import Network
from fissure.engine.models.optimise.halving_pool import quicken_pools

_OFFSETS = 2**16


class WindowedDropout(nn.Module):
    """Each mask is a window on one fixed strip of random bits. It is off until given offsets.

    Copying a mask is ten times quicker than drawing it, and one number decides an image's mask.
    """

    def __init__(self, p: float, channelwise: bool, batch_axis: int | None) -> None:
        super().__init__()
        self.p = p
        self.channelwise = channelwise
        self.batch_axis = batch_axis
        self.offsets: Tensor | None = None
        self._made_for: tuple[float, int, torch.device] | None = None  # of the strip

    def forward(self, x: Tensor) -> Tensor:
        if self.offsets is None or self.p == 0:
            return x
        shape = (*x.shape[:2], *[1] * (x.ndim - 2)) if self.channelwise else tuple(x.shape)
        order = [0, 2, 3, 1] if x.ndim == 4 else list(range(x.ndim))  # as convolutions leave it
        offsets = self.offsets
        if self.batch_axis is None or shape[self.batch_axis] < len(offsets):
            offsets = offsets[:1]  # the images share this mask
        else:
            order.sort(key=lambda axis: axis != self.batch_axis)
        windows = self._windows(math.prod(shape) // len(offsets), x.device)
        # `index_select` is the quicker on a CPU, but Apple's GPU would first copy every window.
        masks = windows[offsets] if is_gpu(x.device) else windows.index_select(0, offsets)
        masks = masks.view([shape[axis] for axis in order]).movedim([*range(x.ndim)], order)
        return x * masks if x.requires_grad or self.channelwise else masks.mul_(x)

    def _windows(self, width: int, device: torch.device) -> Tensor:
        if self._made_for != (wanted := (self.p, width, device)):
            length, random = width + _OFFSETS, torch.Generator().manual_seed(width)
            dropped = min(round(self.p * length), length - 1)
            kept = torch.randperm(length, generator=random, device="cpu") >= dropped
            self._strip = kept.to(device, torch.float32) * (length / (length - dropped))
            self._made_for = wanted
        return self._strip.unfold(0, width, 1)


@contextmanager
def masks_on(network: Network, draws: ImageDraws) -> Iterator[None]:
    """Turns dropout on, for passes of the images that `draws` has."""
    dropouts = [layer for layer in network.layers if isinstance(layer, WindowedDropout)]
    offsets = draws.below(_OFFSETS, len(dropouts)).T.contiguous()
    for layer, own in zip(dropouts, offsets, strict=True):
        layer.offsets = own
    try:
        yield
    finally:
        for layer in dropouts:
            layer.offsets = None


def quicken(network: Network, batch_axes: Sequence[int | None], keep: int) -> None:
    """Values up to `keep` are never written over."""
    readers = Counter(used for node in network.wiring for used in node.inputs)
    for place, layer in enumerate(network.layers):
        if isinstance(layer, Dropout):
            network.layers[place] = WindowedDropout(
                layer.p, layer.channelwise, batch_axes[place + 1]
            )
        elif isinstance(layer, nn.ReLU):
            (used,) = network.wiring[place].inputs
            layer.inplace = used > keep and readers[used] == 1 and _is_fresh(network, used)
    quicken_pools(network.layers)


def _is_fresh(network: Network, value: int) -> bool:
    """Whether it is a view of nothing, and no gradient needs it as it was."""
    return network.wiring[value - 1].op in (*WEIGHTED, "BatchNorm2d")
