"""Stand-ins for the layers that cost most, after the convolutions, in thousands of passes."""

from collections import Counter

import torch
from torch import Tensor, nn

from fissure.engine.models.layers import WEIGHTED, Dropout
from fissure.engine.models.network import Network

_OFFSETS = 2**14


class WindowedDropout(Dropout):
    """Each mask is a window, at a random offset, on one strip of random bits.

    Copying a mask is ten times quicker than drawing it. Every call draws a new strip.
    """

    def forward(self, x: Tensor) -> Tensor:
        width = x[0].numel()
        few = x.numel() < 2 * (width + _OFFSETS)
        if self.generator is None or self.p == 0 or self.channelwise or few:
            return super().forward(x)
        strip = super().forward(x.new_ones(width + _OFFSETS))
        offsets = torch.randint(_OFFSETS, (len(x),), generator=self.generator, device=x.device)
        masks = strip.unfold(0, width, 1).index_select(0, offsets)
        if x.ndim == 4 and x.stride(1) == 1:  # the same layout as x, which has channels last
            masks = masks.view(len(x), *x.shape[2:], x.shape[1]).permute(0, 3, 1, 2)
        masks = masks.view(x.shape)
        return x * masks if x.requires_grad else masks.mul_(x)


class HalvingMaxPool(nn.MaxPool2d):
    """A 2×2 pool that does not note where each maximum was, unless a gradient needs that."""

    def forward(self, x: Tensor) -> Tensor:
        if x.requires_grad or x.shape[-2] % 2 or x.shape[-1] % 2:
            return super().forward(x)
        x = torch.maximum(x[..., ::2, :], x[..., 1::2, :])
        return torch.maximum(x[..., ::2], x[..., 1::2])


def quicken(network: Network, keep: int) -> None:
    """Values up to `keep` are never written over."""
    readers = Counter(used for node in network.wiring for used in node.inputs)
    for place, layer in enumerate(network.layers):
        if isinstance(layer, Dropout):
            network.layers[place] = WindowedDropout(layer.p, layer.channelwise)
        elif isinstance(layer, nn.ReLU):
            (used,) = network.wiring[place].inputs
            layer.inplace = used > keep and readers[used] == 1 and _is_fresh(network, used)
        elif isinstance(layer, nn.MaxPool2d) and _halves(layer):
            network.layers[place] = HalvingMaxPool(2, ceil_mode=layer.ceil_mode)


def _is_fresh(network: Network, value: int) -> bool:
    """Whether it is a view of nothing, and no gradient needs it as it was."""
    return network.wiring[value - 1].op in (*WEIGHTED, "BatchNorm2d")


def _halves(pool: nn.MaxPool2d) -> bool:
    wanted = ((pool.kernel_size, 2), (pool.stride, 2), (pool.padding, 0), (pool.dilation, 1))
    return all(setting in (value, (value, value)) for setting, value in wanted)
