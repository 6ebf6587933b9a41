"""A model's neurons: dense units, and channels averaged over their pixels or tokens."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from fissure.engine.core.errors import UserError
from fissure.engine.methods.coverage.neuron_layers import (
    Scope,
    counted,
    find_sites,
    incoming_weights,
    kinds_of,
    weighted_values,
)
from fissure.engine.models.classifier import Classifier, as_logits
from fissure.engine.models.graph import INPUT
from fissure.engine.models.parts import own_runtime
from fissure.engine.models.pixel_thresholds import through_thresholds

# DeepHunter scales a layer's whole feature map and then averages each channel. ADAPT averages
# first, so that some neuron of every layer reaches 1, which covers far more.
Scaling = Literal["map", "means"]


@dataclass(frozen=True)
class NeuronLayer:
    name: str
    kind: str  # one of neuron_layers.KINDS
    start: int  # its first neuron
    width: int

    @property
    def neurons(self) -> slice:
        return slice(self.start, self.start + self.width)


@dataclass(frozen=True)
class Activations:
    """One pass. Gradients flow through `logits`, `values` and `hidden` if the images want them."""

    logits: Tensor
    values: Tensor  # images by neurons, layer after layer
    hidden: Tensor  # the last hidden layer: what the closing convolution or dense layer is given
    extremes: Tensor  # least and greatest, by images, by layers: of the whole feature maps


class Neurons:
    """The layers are the hidden activations, or with `scope="all"` every layer that computes."""

    def __init__(self, model: Classifier, scope: Scope = "activations") -> None:
        self.model, self.scope = through_thresholds(model), scope
        self._nodes, self._all_sites = model.graph.nodes(), find_sites(model)
        values, self.rule = counted(self._nodes, self._all_sites, scope)
        if not values:
            raise UserError(
                f"{model.info.name} has no layer whose neurons could be read.",
                "Choose a method that does not use coverage.",
            )
        self._sites = {value: self._all_sites[value] for value in values}
        closing = weighted_values(self._nodes, self._all_sites)[-1:]
        given = self._nodes[closing[0] - 1].inputs[0] if closing else values[-1]
        self._hidden = self._all_sites.get(given, self._sites[values[-1]])
        self.layers = self._describe_layers()
        self.count = sum(layer.width for layer in self.layers)

    def _describe_layers(self) -> list[NeuronLayer]:
        kinds, layers, start = kinds_of(self._nodes), [], 0
        for value, site in self._sites.items():
            node, kind = self._nodes[value - 1], kinds[value]
            if self.scope == "activations" and kind == "activation":
                kind = kinds.get(node.inputs[0], "other")  # or all layers would be of one kind
            layers.append(NeuronLayer(f"{node.op} {value}", kind, start, site.width))
            start += site.width
        return layers

    def __str__(self) -> str:
        return f"{self.count:,} neurons in {len(self.layers)} layers ({self.rule})"

    def read(self, images: Tensor) -> Activations:
        count, prepared = len(images), self.model.prepare(images)
        means: list[Tensor] = []
        extremes: list[Tensor] = []
        hidden: list[Tensor] = []

        def tap(value: int, tensor: Tensor) -> None:
            if site := self._sites.get(value):
                means.append(site.means(tensor, count))
                extremes.append(site.extremes(tensor.detach(), count))
            if value == self._hidden.value:
                hidden.append(self._hidden.means(tensor, count))

        tap(INPUT, prepared)
        logits = as_logits(self.model.graph(prepared, tap=tap))
        return Activations(logits, torch.cat(means, 1), hidden[0], torch.stack(extremes, 2))

    def read_all(self, images: Tensor) -> Activations:
        """Reads any number of images in batches, without gradients. Answers are the runtime's."""
        with torch.no_grad():
            parts = [self.read(batch) for batch in images.split(self.model.batch_size)]
        runtime = own_runtime(self.model)
        return Activations(
            runtime.logits(images) if runtime else torch.cat([part.logits for part in parts]),
            torch.cat([part.values for part in parts]),
            torch.cat([part.hidden for part in parts]),
            torch.cat([part.extremes for part in parts], 1),
        )

    def scaled(self, activations: Activations, scaling: Scaling = "map") -> Tensor:
        """Each layer of each image brought to [0,1] on its own. A constant layer gives zeros."""
        values = activations.values.detach()
        least, most = activations.extremes
        if scaling == "means":
            layer = self.layer_of.expand_as(values)
            least = least.scatter_reduce(1, layer, values, "amin", include_self=False)
            most = most.scatter_reduce(1, layer, values, "amax", include_self=False)
        least, span = least[:, self.layer_of], (most - least)[:, self.layer_of]
        return torch.where(span > 0, (values - least) / span, 0)

    @cached_property
    def layer_of(self) -> Tensor:
        """Each neuron's position in `layers`."""
        numbers = [n for n, layer in enumerate(self.layers) for _ in range(layer.width)]
        return torch.tensor(numbers, device=self.model.device)

    @cached_property
    def depth(self) -> Tensor:
        """The share of the layers that lie before each neuron's own: from 0 to under 1."""
        return self.layer_of / len(self.layers)

    @cached_property
    def mean_weight(self) -> Tensor:
        """Each neuron's mean incoming weight; 0 if no single layer's weights feed it."""
        parts = []
        for value, site in self._sites.items():
            weights = incoming_weights(self._nodes, self._all_sites, value)
            blank = torch.zeros(site.width, device=self.model.device)
            parts.append(blank if weights is None else weights)
        return torch.cat(parts)
