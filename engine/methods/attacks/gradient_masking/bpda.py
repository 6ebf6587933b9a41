"""BPDA (backward pass differentiable approximation) gives each jump in a graph a smooth gradient.

Athalye, Carlini and Wagner, "Obfuscated Gradients Give a False Sense of Security" (2018,
arXiv:1802.00420).
"""

from collections.abc import Mapping
from typing import Self

import torch
from torch import Tensor, nn

from fissure.engine.models.classifier import Classifier
from fissure.engine.models.graph import INPUT, Node, image_values
from fissure.engine.models.input_transforms.ops import straight_through
from fissure.engine.models.jumps import gives_positions, is_lookup, is_rounding, jumps
from fissure.engine.models.layers import COMPARISONS, ROUNDINGS
from fissure.engine.models.network import Network
from fissure.engine.models.opaque import Opaque

_WIDTH = 0.15  # of a smooth step, as a share of the mean distance from its threshold
_LOOKUP_WIDTH = 1 / 32  # of a table's rows: its slope is taken over about so many
_MOVES = ("Reshape", "Permute", "Slice", "Gather", "Concat")


def graph_of(model: Classifier) -> Network | None:
    """The graph that the model's gradients come from, if there is one."""
    network = model.network
    if isinstance(network, Opaque):
        return network.translation
    return network if isinstance(network, Network) else None


def with_bpda(model: Classifier, images: Tensor) -> Classifier:
    """Gives the model's own answers with BPDA's gradients. A model without jumps is unchanged."""
    bpda = BpdaNetwork.of(model, images)
    if bpda is None:
        return model
    if isinstance(model.network, Opaque):
        return model.with_network(_ExactForward(model.network, bpda))
    return model.with_network(bpda)


class BpdaNetwork(nn.Module):
    """Runs a graph with a slope at each jump. Its values are exact, unless it is `smooth`.

    The position that an argmax gives has no slope that means anything. So the chance of each
    position travels beside it, until a comparison turns it into a vote.
    """

    def __init__(self, network: Network, steps: list[int], smooth: bool = False) -> None:
        super().__init__()
        self.network = network
        self.steps = set(steps)
        self.smooth = smooth
        self.lookups = {value for value in steps if is_lookup(network, value)}
        self.kept_exact: set[int] = set()  # even if it is `smooth`
        self._moving = image_values(network.wiring)
        self._widths: dict[int, Tensor] = {}  # of each step, measured in the first pass
        self._positions: set[int] = set()  # the values that hold positions
        self._softened = set(steps)  # and whatever is computed from them
        self.complete = True  # every jump has a smooth approximation
        for value, node in enumerate(network.wiring, 1):
            self._plan(value, node)

    @classmethod
    def of(cls, model: Classifier, images: Tensor, *, smooth: bool = False) -> Self | None:
        """Gives None for a model without jumps. `images` set the width of each smooth step."""
        network = graph_of(model)
        if network is None or not (steps := jumps(network)):
            return None
        bpda = cls(network, steps)
        with torch.no_grad():
            bpda(model.prepare(images[: model.nominal_batch]))
        bpda.smooth = smooth
        return bpda

    def only_levels_smoothed(self) -> "BpdaNetwork":
        """Gives the network with its roundings and lookups smooth, and all else exact."""
        wiring, copy = self.network.wiring, BpdaNetwork(self.network, list(self.steps), smooth=True)
        levels = {value for value in self.steps if is_rounding(wiring[value - 1])} | self.lookups
        copy.kept_exact = set(range(len(wiring) + 1)) - levels
        return copy

    def _plan(self, value: int, node: Node) -> None:
        if self._softened.intersection(node.inputs):
            self._softened.add(value)
        held = [used in self._positions for used in node.inputs]
        keeps = node.op in (*_MOVES, "Mode") or node.args.get("function") in ROUNDINGS
        picks = node.op == "Where" and held == [False, True, True]
        if (gives_positions(node) and not any(held)) or (keeps and all(held)) or picks:
            self._positions.add(value)
        elif node.op == "Compare" and any(held):
            self.lookups.discard(value)  # a vote
            others = self._moving.intersection(node.inputs) - self._positions
            self.complete &= node.args["function"] in ("eq", "ne") if all(held) else not others
        elif any(held) or node.op == "Mode":
            self.complete = False

    def forward(self, x: Tensor) -> Tensor:
        values, chances = {INPUT: x}, dict[int, Tensor]()
        graph = zip(self.network.wiring, self.network.layers, strict=True)
        for value, (node, layer) in enumerate(graph, 1):
            inputs = [values[used] for used in node.inputs]
            x = layer(*inputs)
            if value in self._positions:
                chances[value] = self._chances(value, node, layer, inputs, chances)
            elif (soft := self._soft(value, node, inputs, chances)) is not None:
                smooth = self.smooth and value not in self.kept_exact
                x = soft if smooth else straight_through(soft, x)
            values[value] = x
        return x

    def _width(self, value: int, distances: Tensor) -> Tensor:
        if value not in self._widths:
            usual = distances.detach().abs().nan_to_num(0, 0, 0).mean()
            self._widths[value] = _WIDTH * usual.where(usual > 0, 1)
        return self._widths[value]

    def _soft(
        self, value: int, node: Node, inputs: list[Tensor], chances: Mapping[int, Tensor]
    ) -> Tensor | None:
        """The smooth form of a layer; None if it needs none."""
        if node.op == "Where" and node.inputs[0] in self._softened:
            return _blend(*inputs)
        if node.op == "Compare" and any(used in chances for used in node.inputs):
            return _chance_of(node.args["function"], inputs, [chances.get(u) for u in node.inputs])
        if value not in self.steps:
            return None
        if value in self.lookups:
            return _nearby_rows(*inputs)
        if node.op == "Compare":
            lead = (inputs[0] - inputs[1]).nan_to_num(0)
            return _soft_comparison(node.args["function"], lead / self._width(value, lead))
        if node.args.get("function") == "sign":
            return 2 * (inputs[0] / self._width(value, inputs[0])).sigmoid() - 1
        return inputs[0] if is_rounding(node) else None

    def _chances(
        self,
        value: int,
        node: Node,
        layer: nn.Module,
        inputs: list[Tensor],
        chances: Mapping[int, Tensor],
    ) -> Tensor:
        """The chance of each place that the positions can name, along a further, last dimension."""
        if node.op == "TopK":
            dim = node.args["dim"]
            chosen = inputs[0].topk(node.args["k"], dim, node.args["largest"]).values
            gaps = (inputs[0].unsqueeze(-1).transpose(dim, -1) - chosen.unsqueeze(-1)).abs()
            return (-gaps.nan_to_num(0) / self._width(value, gaps)).softmax(-1)
        given = _equally_long([chances[used] for used in node.inputs if used in chances])
        if node.op == "Where":
            return _blend(inputs[0].unsqueeze(-1), *given)
        if node.op == "Mode":
            return given[0].mean(node.args["dim"], keepdim=True)
        return torch.vmap(layer, -1, -1)(*given) if node.op in _MOVES else given[0]


def _equally_long(chances: list[Tensor]) -> list[Tensor]:
    most = max(part.shape[-1] for part in chances)
    return [nn.functional.pad(part, (0, most - part.shape[-1])) for part in chances]


def _blend(condition: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    """A Where that follows its condition from 0 to 1. Nothing lies half-way to infinity."""
    hard = condition > 0.5
    gap = (chosen - other).nan_to_num(0, 0, 0)
    return torch.where(hard, chosen, other) + (condition - hard.to(gap.dtype)) * gap


def _nearby_rows(position: Tensor, rows: Tensor) -> Tensor:
    """Weights for a table's rows around a position, which give the table its own local slope."""
    width = max(_LOOKUP_WIDTH * rows.numel(), 0.5)
    dim = rows.shape.index(rows.numel()) - rows.ndim
    return (-((position - rows) / width).square() / 2).softmax(dim)


def _soft_comparison(function: str, lead: Tensor) -> Tensor:
    if function in ("eq", "ne"):
        alike = (-lead.abs()).exp()
        return alike if function == "eq" else 1 - alike
    return (lead if function in ("gt", "ge") else -lead).sigmoid()


def _chance_of(function: str, inputs: list[Tensor], chances: list[Tensor | None]) -> Tensor:
    """The chance that a comparison holds, where one side or both are positions."""
    first, *second = _equally_long([part for part in chances if part is not None])
    if second:
        alike = (first * second[0]).sum(-1)
        return alike if function == "eq" else 1 - alike
    places = torch.arange(first.shape[-1], device=first.device)
    sides = (x.unsqueeze(-1) if c is None else places for x, c in zip(inputs, chances, strict=True))
    return torch.einsum("...p,...p->...", first, COMPARISONS[function](*sides).to(first.dtype))


class _ExactForward(nn.Module):
    """The answers of one network, with the gradients of another."""

    def __init__(self, network: nn.Module, bpda: BpdaNetwork) -> None:
        super().__init__()
        self.network = network
        self.bpda = bpda

    def forward(self, x: Tensor) -> Tensor:
        return straight_through(self.bpda(x), self.network(x.detach()))
