"""Helps a first layer to become pixel thresholds, which is how networks withstand a large ε.

An ordinary filter adds up the attacker's changes to many pixels. One that reads a single pixel can
ignore whatever is fainter than ε, and a pair of them can also ignore whatever is brighter than
1 − ε. Training alone finds the first slowly, and the second seldom. Only weights are changed.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from fissure.engine.models.classifier import Classifier
from fissure.engine.models.graph import last_uses

_SPARSE = 0.3  # the share of the filters' weight that their largest ones must hold
_BY_CHANNEL = ("ReLU", "MaxPool2d", "AvgPool2d", "Dropout", "Pad")


class FirstConvolutions(NamedTuple):
    start: int  # the value that the first one takes
    end: int  # the value that the second one takes
    first: nn.Conv2d
    second: nn.Conv2d


def first_layer_l1(model: Classifier) -> Tensor:
    """The L1 norm of the first weights, which bounds how far an L∞ change can move that layer."""
    first = next((x for x in model.graph.layers if isinstance(x, nn.Conv2d | nn.Linear)), None)
    return model.mean.new_zeros(()) if first is None else first.weight.abs().sum()


@torch.no_grad()
def keep_single_pixels(model: Classifier) -> bool:
    """Leaves each of the first filters its largest weight alone, in a network fit for pairing.

    Faint weights on other pixels would let it read the traces of the training attack. Says
    whether it did so: filters that still rely on many pixels would be ruined, and are left alone.
    """
    if not (found := first_convolutions(model)):
        return False
    weight = found.first.weight
    largest = weight.abs().amax((1, 2, 3), keepdim=True)
    if largest.sum() < _SPARSE * weight.abs().sum():
        return False
    weight.mul_(weight.abs() == largest)
    return True


@torch.no_grad()
def pair_filters(model: Classifier, epsilon: float) -> None:
    """Makes the stronger half of the first filters saturate, at the cost of the weaker half.

    relu(z) − relu(z − cap) is z held between 0 and cap. So each strong filter gets a twin with a
    lower bias, which the next layer reads with the opposite sign. A network that does not begin
    with a convolution, a ReLU and another convolution is left as it is.
    """
    if not (found := first_convolutions(model)) or epsilon >= 0.5:
        return
    value, first, second = found.start + 1, found.first, found.second
    assert first.bias is not None
    levels = model.mean.new_tensor([epsilon, 1 - epsilon]).view(2, 1, 1, 1)
    answers = model.graph(model.prepare(levels.expand(2, *model.info.input_shape)), stop=value)
    caps = answers[..., answers.shape[2] // 2, answers.shape[3] // 2].amax(0)
    strength = caps.clamp(min=0) * second.weight.transpose(0, 1).flatten(1).norm(dim=1)
    order = strength.argsort(descending=True, stable=True)
    pairs = min(len(order) // 2, int((strength > 0).sum()))
    strong, weak = order[:pairs], order[len(order) - pairs :]
    first.weight[weak], first.bias[weak] = first.weight[strong], (first.bias - caps)[strong]
    second.weight[:, weak] = -second.weight[:, strong]


def first_convolutions(model: Classifier) -> FirstConvolutions | None:
    """The first two, if nothing between them mixes or rescales channels."""
    wiring, layers = model.graph.wiring, model.graph.layers
    places = [index for index, node in enumerate(wiring) if node.op == "Conv2d"][:2]
    if len(places) < 2:
        return None
    (start, end), last_use = places, last_uses(wiring)
    first, second = layers[start], layers[end]
    assert isinstance(first, nn.Conv2d) and isinstance(second, nn.Conv2d)
    between = {node.op for node in wiring[start + 1 : end]}
    chained = all(last_use.get(value) == value + 1 for value in range(start + 1, end + 1))
    plain = first.bias is not None and first.groups == second.groups == 1
    same_channels = first.out_channels == second.in_channels
    fit = chained and plain and same_channels and "ReLU" in between and between <= {*_BY_CHANNEL}
    return FirstConvolutions(start, end, first, second) if fit else None
