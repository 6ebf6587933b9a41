"""A view of a model for the attacks inside its training: the same answers, better gradients.

Against a wide budget, a network learns to threshold pixels in its first layer. A pixel below the
threshold, or beaten in its pooling window, then has no gradient. A short attack never moves it, and
the network learns to withstand that attack alone.
"""

import copy
from collections import Counter
from typing import Any

from torch import Tensor, nn

from fissure.engine.attacks.budget import Budget
from fissure.engine.models.classifier import Classifier

_WIDE = 0.15  # of a pixel's range
_LEAK, _SPREAD = 0.3, 0.25


def is_wide(budget: Budget) -> bool:
    return budget.norm == "linf" and budget.epsilon >= _WIDE


def attacker_view(model: Classifier, *, soft: bool) -> Classifier:
    """It shares the model's layers, so it follows the training. If `soft`, the first ReLU and the
    first max-pooling pass a little gradient to the values that they discard."""
    wiring, own = model.graph.wiring, list(model.graph.layers)
    layers = list(own)
    uses = Counter(value for node in wiring for value in node.inputs)
    for index, node in enumerate(wiring):
        before = node.inputs[0] - 1 if node.op == "MaxPool2d" else -1
        if before >= 0 and wiring[before].op == "ReLU" and uses[before + 1] == 1:
            # They commute, and after the pooling there are fewer values.
            layers[before], layers[index] = layers[index], layers[before]
    for kind, softer in ((nn.ReLU, _SoftRelu), (nn.MaxPool2d, _SoftPool)) if soft else ():
        if (first := next((i for i, x in enumerate(layers) if type(x) is kind), None)) is not None:
            layers[first] = softer(layers[first])
    return copy.deepcopy(model, {id(old): new for old, new in zip(own, layers, strict=True)})


class _SoftRelu(nn.Module):
    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor) -> Tensor:
        return _with_slope(self.layer(x), _LEAK * x.clamp(max=0))


class _SoftPool(nn.Module):
    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.layer = layer
        self.mean = nn.AvgPool2d(layer.kernel_size, layer.stride, layer.padding, layer.ceil_mode)

    def forward(self, x: Tensor) -> Tensor:
        largest, mean = self.layer(x), self.mean(x)
        # Dilated windows have no averaging twin.
        return _with_slope(largest, _SPREAD * mean) if mean.shape == largest.shape else largest


def _with_slope(value: Tensor, term: Tensor) -> Tensor:
    """`value`, with the gradient of `term` added to its own."""
    return value + (term - term.detach())
