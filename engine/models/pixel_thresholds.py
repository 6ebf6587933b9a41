"""Recognises a first layer that thresholds pixels, and so hides the gradient of most of them."""

from torch import nn

from fissure.engine.models.classifier import Classifier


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
