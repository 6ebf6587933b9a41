"""Makes a network blind to all but a band of middle greys, which is how it withstands a large ε.

relu(z) − relu(z − 1) is z held between 0 and 1. So a pair of filters that read one pixel, and a
layer that takes their difference, turn all below the band to black and all above it to white.
Changes to nearly black or white pixels then never reach the rest of the network.
"""

import dataclasses
from dataclasses import dataclass
from typing import Literal

import torch
from msgspec.structs import replace
from torch import Tensor

from fissure.engine.methods.attacks.gradient_masking.smooth_backward import has_large_epsilon
from fissure.engine.methods.attacks.threat_model import ThreatModel
from fissure.engine.methods.training.thresholds import first_convolutions
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.graph import INPUT, GraphBuilder, Node, cuts
from fissure.engine.models.pixel_thresholds import thresholds_pixels
from fissure.engine.models.randomness import noise_images

Placement = Literal["first-layer", "added-layer"]

_MARGIN, _NEAREST_TO_GREY = 1.4, 0.45  # the band begins at this multiple of ε, or else there
_TRIAL_EPSILON = 0.3
_TAPS = ((0, 0), (1, 1), (0, 1), (1, 0))  # the pixels that the pairs read, from the filter's centre


def band_for(epsilon: float) -> tuple[float, float]:
    low = min(_MARGIN * epsilon, _NEAREST_TO_GREY)
    return low, 1 - low


def band_note(placement: Placement, epsilon: float) -> str:
    low, high = (round(255 * level) for level in band_for(epsilon))
    effect = f"takes every pixel up to level {low} for black, and from {high} of 255 for white"
    if placement == "first-layer":
        return f"The new model's first layer {effect}. Its architecture is the original's."
    return (
        f"The new model is larger than the original: a layer was added in front, which {effect}. "
        "Export it as ONNX, since the original's code lacks that layer."
    )


def can_hold(model: Classifier, placement: Placement) -> bool:
    if model.info.repair:  # it would mix the pixels before they reach the band
        return False
    if placement == "added-layer":  # thresholds behind it would hide the gradient again
        return not thresholds_pixels(model)
    if not (found := first_convolutions(model)):
        return False
    if found.first.out_channels < 2 * found.first.in_channels:
        return False
    return found.end in cuts(model.graph.wiring) and _sees_only_the_band(model)


def _sees_only_the_band(model: Classifier) -> bool:
    """It does not if pixels are averaged, say, before they meet the first ReLU."""
    noise = noise_images(2, model.info.input_shape).to(model.device)
    trial = banded(model, "first-layer", _TRIAL_EPSILON, noise)
    whole, clipped = (
        trial.model.graph(model.prepare(images), stop=trial.start)
        for images in (noise, noise.clamp(*band_for(_TRIAL_EPSILON)))
    )
    return torch.allclose(whole, clipped, atol=1e-4)


def suits_band(model: Classifier, threat_model: ThreatModel, placement: Placement) -> bool:
    """In colour, or against a small ε, it would take more from the model than from the attacker."""
    return model.info.on_grey and has_large_epsilon(threat_model) and can_hold(model, placement)


@dataclass(frozen=True)
class Banded:
    """A model whose layers up to value `start` hold the band, and must not learn."""

    model: Classifier
    start: int
    placement: Placement

    def finish(self, original: Classifier) -> None:
        """Gives `original` these weights. In the first layer, the band leaves its shape alone."""
        nodes = self.model.graph.nodes()
        if self.placement == "first-layer":
            difference, second = nodes[self.start - 1 : self.start + 1]
            mixing = difference.tensors["weight"].flatten(1)
            weight = torch.einsum("ophw,pc->ochw", second.tensors["weight"], mixing)
            second = _with(second, weight=weight)
            nodes[self.start - 1 :] = _shifted([second, *nodes[self.start + 1 :]], -1)
        original.network = original.with_nodes(nodes).network
        vars(original).pop("values_per_image", None)
        count = sum(weights.numel() for weights in original.parameters())
        original.info = replace(original.info, parameters=count)


@torch.no_grad()
def banded(model: Classifier, placement: Placement, epsilon: float, sample: Tensor) -> Banded:
    """A copy of the model behind the band. On images like `sample`, it answers much as before."""
    levels = sample.new_tensor([*band_for(epsilon), 0, 1]).view(-1, 1, 1, 1)
    plain = model.prepare(levels.expand(-1, *model.info.input_shape))
    if placement == "added-layer":
        return _in_front(model, plain[:, :, 0, 0])
    return _in_first_layer(model, plain, model.prepare(sample))


def _in_front(model: Classifier, levels: Tensor) -> Banded:
    low, high, black, white = levels
    graph, (weight, bias) = GraphBuilder(), _pairs(low, high, len(low), (1, 1), 2 * len(low))
    thresholds = graph.add("ReLU", graph.conv(INPUT, weight, bias))
    stretched = (white - black).view(-1, 1, 1, 1) * _difference(len(low), len(bias), low)
    start = graph.conv(thresholds, stretched, black)
    nodes = [*graph.nodes, *_shifted(model.graph.nodes(), start)]
    return Banded(model.with_nodes(nodes), start, "added-layer")


def _in_first_layer(model: Classifier, plain: Tensor, sample: Tensor) -> Banded:
    found, nodes = first_convolutions(model), model.graph.nodes()
    assert found
    first, end = found.first, found.end
    seen = model.graph(plain, stop=found.start)
    low, high = seen[:2, :, seen.shape[2] // 2, seen.shape[3] // 2]
    pairs = min(first.out_channels // 2, len(_TAPS) * first.in_channels)
    weight, bias = _pairs(low, high, pairs, first.weight.shape[2:], first.out_channels)
    nodes[found.start] = _with(nodes[found.start], weight=weight, bias=bias)
    graph = GraphBuilder(nodes[:end])
    start = graph.conv(end, _difference(pairs, len(bias), low), None)
    new, old = model.with_nodes(graph.nodes).graph(sample), model.graph(sample, stop=end)
    second = _reading(nodes[end], new, old)
    nodes = [*graph.nodes, *_shifted([second, *nodes[end + 1 :]], 1)]
    return Banded(model.with_nodes(nodes), start, "first-layer")


def _pairs(
    low: Tensor, high: Tensor, pairs: int, kernel: tuple[int, ...], filters: int
) -> tuple[Tensor, Tensor]:
    """The weights and biases of so many pairs, twins last. Any other filters are zero."""
    weight, bias = low.new_zeros(filters, len(low), *kernel), low.new_zeros(filters)
    for pair in range(pairs):
        tap, channel = divmod(pair, len(low))
        row, column = (
            min((side - 1) // 2 + step, side - 1)
            for side, step in zip(kernel, _TAPS[tap], strict=True)
        )
        slope = 1 / (high - low)[channel]
        weight[pair, channel, row, column] = weight[pairs + pair, channel, row, column] = slope
        bias[pair], bias[pairs + pair] = -slope * low[channel], -slope * high[channel]
    return weight, bias


def _difference(pairs: int, filters: int, like: Tensor) -> Tensor:
    own = torch.eye(pairs, filters, device=like.device)
    return (own - own.roll(pairs, 1))[..., None, None]


def _reading(layer: Node, new: Tensor, old: Tensor) -> Node:
    """A convolution that makes of the `new` channels, by least squares, what it made of `old`."""
    new = torch.cat([new, torch.ones_like(new[:, :1])], 1)
    given, wanted = (values.movedim(1, -1).flatten(0, 2).cpu().double() for values in (new, old))
    mixing = (torch.linalg.pinv(given.T @ given, rtol=1e-6) @ given.T @ wanted).float()
    weight = torch.einsum("ochw,pc->ophw", layer.tensors["weight"], mixing.to(new.device))
    tensors = {"weight": weight[:, :-1]}
    if "bias" in layer.tensors:
        tensors["bias"] = layer.tensors["bias"] + weight[:, -1].sum((1, 2))
    return _with(layer, **tensors)


def _with(layer: Node, **tensors: Tensor) -> Node:
    """The convolution with other weights, which keep the names that they have in their file."""
    args = {**layer.args, "in_channels": tensors["weight"].shape[1]}
    owned = {name: tensor.contiguous() for name, tensor in tensors.items()}
    return dataclasses.replace(layer, args=args, tensors={**layer.tensors, **owned})


def _shifted(nodes: list[Node], places: int) -> list[Node]:
    return [
        dataclasses.replace(node, inputs=tuple(value + places for value in node.inputs))
        for node in nodes
    ]
