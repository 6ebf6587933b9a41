"""Smooths the backward pass of a model's first layers, and leaves its answers as they are.

Against a large ε, a network learns to threshold pixels in its first layer. A pixel below the
threshold, or beaten in its pooling window, then has no gradient. A short attack never moves it, so
the network looks more robust than it is, and in training learns to withstand that attack alone.
"""

from collections import Counter

from torch import Tensor, nn

from fissure.engine.methods.attacks.threat_model import ThreatModel
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.pixel_thresholds import SoftPool, replace_first, soft_relu, with_layers

_LARGE_EPSILON = 0.15  # of a pixel's range
_WIDTH = 0.6  # of the soft step, in mean deviations of the channel
_SAMPLED = 4  # images, for that deviation


def has_large_epsilon(threat_model: ThreatModel) -> bool:
    return threat_model.norm == "linf" and (threat_model.asked or 0) >= _LARGE_EPSILON


def attacker_view(model: Classifier, *, soft: bool) -> Classifier:
    """Gives a model for attacks that shares this one's layers, and so follows its training.

    If `soft`, the first ReLU and max-pooling pass a little gradient to the values they discard.
    """
    wiring, layers = model.graph.wiring, list(model.graph.layers)
    uses = Counter(value for node in wiring for value in node.inputs)
    for index, node in enumerate(wiring):
        before = node.inputs[0] - 1 if node.op == "MaxPool2d" else -1
        if before >= 0 and wiring[before].op == "ReLU" and uses[before + 1] == 1:
            # They commute, and after the pooling there are fewer values.
            layers[before], layers[index] = layers[index], layers[before]
    if soft:
        replace_first(layers, nn.ReLU, lambda _: _FollowingRelu())
        replace_first(layers, nn.MaxPool2d, SoftPool)
    return with_layers(model, layers)


class _FollowingRelu(nn.Module):
    """A soft ReLU that takes its width from each batch, since training changes the scale."""

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim != 4:
            return x.relu()
        sample = x.detach()[:_SAMPLED]
        width = (sample - sample.mean((0, 2, 3), True)).abs_().mean((0, 2, 3), True)
        return soft_relu(x, _WIDTH * width + 1e-12)
