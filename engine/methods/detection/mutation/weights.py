"""A model whose weights lie end to end in one tensor, so that a mutation is a single write."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fissure.engine.core.errors import UserError
from fissure.engine.methods.detection.mutation.last_layer import LastLayer
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.graph import INPUT, Node, cuts
from fissure.engine.models.layers import ACTIVATIONS, POOLS, WEIGHTED
from fissure.engine.models.parts import own_runtime
from fissure.engine.models.pixel_thresholds import through_thresholds

_ALIGNMENT = 16  # values; some GPU kernels fault on a tensor that starts elsewhere
_STATISTICS = ("running_mean", "running_var")
_BY_CHANNEL = {*ACTIVATIONS, *POOLS, "BatchNorm2d", "Dropout"}


@dataclass(frozen=True)
class TensorSpan:
    """Where one of the model's tensors lies."""

    value: int  # the output of its layer
    start: int
    size: int


@dataclass(frozen=True)
class WeightedLayer:
    """A convolution or dense layer. Its neurons are filters, or rows of its matrix."""

    weight: TensorSpan
    neurons: int
    output: int  # the value that holds their sums, bias and all
    bias: tuple[TensorSpan, ...]  # its own, and one that an imported graph adds afterwards
    norm: tuple[TensorSpan, ...]  # scale, shift, mean and variance of a BatchNorm that follows it

    @property
    def fan_in(self) -> int:
        return self.weight.size // self.neurons

    def negated(self, exact: bool) -> int:
        """The value whose sign NAI reverses."""
        return self.norm[0].value if exact and self.norm else self.output


@dataclass(frozen=True)
class WeightChange:
    positions: np.ndarray
    values: np.ndarray
    negates: tuple[int, tuple[int, ...]] | None = None  # NAI: its first value, and which channels


class FlatWeights:
    """Works on its own copy of the model. A filter's weights lie with their channels last.

    Only the layers after the value `start` can be changed.
    """

    def __init__(
        self, model: Classifier, start: int = INPUT, last_layer: LastLayer | None = None
    ) -> None:
        self.start, self.runtime = start, own_runtime(model)
        # A quantised model's own runtime would not see a mutant, so only its graph is taken.
        self.model = through_thresholds(model.with_network(model.graph).placed(model.device))
        self.parameters: list[TensorSpan] = []
        self.spans: dict[tuple[int, str], TensorSpan] = {}
        self._flat = self._flatten()
        self.original = self._flat.cpu().numpy().copy()
        self.layers = self._find_layers()
        if not self.layers:
            raise UserError(
                f"{model.info.name} has no convolution or dense layer that could be mutated.",
                "Choose another detector.",
            )
        self.keep_to(last_layer)
        self.parameter_starts = np.cumsum([0, *(span.size for span in self.parameters)])
        whole = cuts(self.model.graph.wiring)
        self._starts = [span.start for span in self.spans.values()]
        self._cuts = [whole[bisect_right(whole, value - 1) - 1] for value, _ in self.spans]
        self.apart_until = self._apart_until(set(whole))
        self.resumable = {start, *self._cuts, *self.apart_until, *self.apart_until.values()}

    def __reduce__(self) -> tuple[type["FlatWeights"], tuple[object, ...]]:
        # Copied tensor by tensor, the layers would part from `_flat`, and no mutant would differ.
        return FlatWeights, (self.runtime or self.model, self.start, self.last_layer)

    def keep_to(self, last_layer: LastLayer | None) -> None:
        """Leaves only that layer's neurons to choose from. It is for NAI."""
        self.last_layer = last_layer
        if last_layer:
            self.layers = [one for one in self.layers if one.output <= last_layer.negated][-1:]
        self.neuron_starts = np.cumsum([0, *(layer.neurons for layer in self.layers)])

    def features(self, images: Tensor) -> Tensor:
        """The value `start`, which every mutant shares."""
        found: Tensor = self.model.graph(self.model.prepare(images), stop=self.start)
        return found

    @staticmethod
    def shaped(flat: Tensor, shape: tuple[int, ...]) -> Tensor:
        """A tensor's stretch of the flat weights, as its layer takes it."""
        if len(shape) == 4:
            return flat.view(shape[0], *shape[2:], shape[1]).permute(0, 3, 1, 2)
        return flat.view(shape)

    def _flatten(self) -> Tensor:
        tensors, end = [], 0
        for value, layer in enumerate(self.model.graph.layers[self.start :], self.start + 1):
            learned = dict(layer.named_parameters())
            statistics = {k: v for k, v in layer.named_buffers() if k in _STATISTICS}
            for name, tensor in (learned | statistics).items():
                span = self.spans[value, name] = TensorSpan(value, end, tensor.numel())
                if name in learned and span.size > 0:
                    self.parameters.append(span)
                tensors.append(tensor)
                end += span.size + -span.size % _ALIGNMENT
        flat = torch.zeros(end, device=self.model.device)
        for tensor, span in zip(tensors, self.spans.values(), strict=True):
            place = self.shaped(flat[span.start : span.start + span.size], tensor.shape)
            tensor.data = place.copy_(tensor)
        return flat

    def _find_layers(self) -> list[WeightedLayer]:
        nodes, spans, layers = self.model.graph.wiring, self.spans, []
        for value, node in enumerate(nodes, 1):
            if node.op not in WEIGHTED or value <= self.start:
                continue
            neurons = node.args["out_channels" if node.op == "Conv2d" else "out_features"]
            bias = [spans[value, "bias"]] if (value, "bias") in spans else []
            output, after = value, _only_reader(nodes, value)
            if after and nodes[after - 1].args.get("function") == "add":
                added = (spans.get((used, "value")) for used in nodes[after - 1].inputs)
                if found := [span for span in added if span and span.size == neurons]:
                    bias, output, after = bias + found, after, _only_reader(nodes, after)
            norm = [spans.get((after, name)) for name in ("weight", "bias", *_STATISTICS)]
            fitting = tuple(span for span in norm if span and span.size == neurons)
            whole = fitting if len(fitting) == len(norm) else ()
            layers.append(
                WeightedLayer(spans[value, "weight"], neurons, output, tuple(bias), whole)
            )
        return layers

    def _apart_until(self, whole: set[int]) -> dict[int, int]:
        """For a convolution on the only path, the last value in which its channels have not met."""
        nodes, ends = self.model.graph.wiring, {}
        convolutions = (c for c in self.layers if nodes[c.weight.value - 1].op == "Conv2d")
        for start in {c.negated(exact) for c in convolutions for exact in (False, True)} & whole:
            end = start
            while end + 1 in whole and nodes[end].op in _BY_CHANNEL:
                end += 1
            ends[start] = end
        return ends

    def masks(self, chosen: Sequence[Sequence[int] | np.ndarray]) -> Tensor:
        """For each mutant a row, which is true at its neurons."""
        masks = np.zeros((len(chosen), self.neuron_starts[-1]), bool)
        for row, neurons in zip(masks, chosen, strict=True):
            row[np.asarray(neurons)] = True
        return torch.from_numpy(masks).to(self.model.device)

    @cached_property
    def moments(self) -> np.ndarray:
        """The mean and the deviation of each parameter tensor."""
        parts = (self.original[span.start : span.start + span.size] for span in self.parameters)
        return np.array([(part.mean(), part.std()) for part in parts])

    def cut_before(self, change: WeightChange) -> int:
        """The last value that carries the whole computation and that `change` leaves as it is."""
        return self._cuts[bisect_right(self._starts, change.positions.min()) - 1]

    @contextmanager
    def changed(self, change: WeightChange) -> Iterator[None]:
        """Gradients must be taken inside, because they read the weights again."""
        positions = torch.from_numpy(change.positions).to(self._flat.device)
        before = self._flat.index_select(0, positions)
        self._flat.index_copy_(0, positions, torch.from_numpy(change.values).to(before.device))
        try:
            yield
        finally:
            self._flat.index_copy_(0, positions, before)


def _only_reader(nodes: list[Node], value: int) -> int:
    """The one layer that reads `value`, or 0."""
    readers = [reader for reader, node in enumerate(nodes, 1) if value in node.inputs]
    return readers[0] if len(readers) == 1 else 0
