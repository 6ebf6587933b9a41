"""A first layer that thresholds pixels hides the gradient of most of them. This brings it back."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fissure.engine.models.classifier import Classifier

_WIDTH = 0.12  # of the soft step, as a share of a pixel's range
_POOL_SPREAD = 0.25


def thresholds_pixels(model: Classifier) -> bool:
    """Whether each filter of the first convolution reads a single value of the image."""
    if "layers" not in model.info.capabilities:
        return False
    first = next((layer for layer in model.modules() if isinstance(layer, nn.Conv2d)), None)
    if first is None or first.bias is None or first.groups > 1:
        return False
    # Without a ReLU before the next one, it only rescales the channels, or makes three of one.
    ops = [node.op for node in model.graph.wiring if node.op in ("Conv2d", "ReLU")]
    most_read = int(first.weight.flatten(1).count_nonzero(1).max())
    return ops[:2] == ["Conv2d", "ReLU"] and most_read == 1


def through_thresholds(model: Classifier) -> Classifier:
    """The model for any search that follows gradients: the same values, from the same weights.

    A pixel beyond its threshold gets a slope that fades with its distance, whatever else is in
    the batch. A model without pixel thresholds is returned as it is.
    """
    if not thresholds_pixels(model):
        return model
    layers = list(model.graph.layers)
    if any(isinstance(layer, SoftRelu) for layer in layers):
        return model
    relu = next(place for place, layer in enumerate(layers) if isinstance(layer, nn.ReLU))
    ends = model.mean.new_tensor([0, 1]).view(2, 1, 1, 1).expand(2, *model.info.input_shape)
    with torch.no_grad():
        (value,) = model.graph.wiring[relu].inputs
        black, white = model.graph(model.prepare(ends), stop=value)
    layers[relu] = SoftRelu(_WIDTH * (white - black).abs() + 1e-12)
    replace_first(layers, nn.MaxPool2d, SoftPool)
    return with_layers(model, layers)


def with_layers(model: Classifier, layers: Sequence[nn.Module]) -> Classifier:
    """A twin with these layers, uncopied, in the places of the model's own."""
    pairs = zip(model.graph.layers, layers, strict=True)
    return copy.deepcopy(model, {id(old): new for old, new in pairs})


def replace_first(
    layers: list[nn.Module], kind: type[nn.Module], replacement: Callable[[nn.Module], nn.Module]
) -> None:
    for index, layer in enumerate(layers):
        if isinstance(layer, kind):
            layers[index] = replacement(layer)
            return


def soft_relu(x: Tensor, width: Tensor) -> Tensor:
    """Its slope fades below zero. A constant leak would cancel in a pair of filters."""
    z = x.detach()
    return torch.addcmul(z.relu(), (z / width).sigmoid_(), x - z)


class SoftRelu(nn.Module):
    width: Tensor

    def __init__(self, width: Tensor) -> None:
        super().__init__()
        self.register_buffer("width", width, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return soft_relu(x, self.width) if x.requires_grad else x.relu()


class SoftPool(nn.Module):
    """A max-pool that passes a little gradient to the values that it discards."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor) -> Tensor:
        pool = self.layer
        largest = pool(x)
        if not x.requires_grad or pool.dilation not in (1, (1, 1)):
            return largest
        mean = F.avg_pool2d(x, pool.kernel_size, pool.stride, pool.padding, pool.ceil_mode)
        return largest.add(mean - mean.detach(), alpha=_POOL_SPREAD)
