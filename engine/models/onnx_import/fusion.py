"""Finds the layers that an exporter wrote out as arithmetic, and puts them together again.

Dropout placement, neuron coverage and training all work on whole layers.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fissure.engine.models.graph import Node
from fissure.engine.models.layers import ACTIVATIONS, LAYERS
from fissure.engine.models.onnx_import.values import Dims

_NOTHING = Node("", ())
_NAMED_CURVES: list[tuple[str, dict[str, Any]]] = [
    *((op, {}) for op in "ReLU ReLU6 SiLU Mish SELU ELU Hardswish Hardsigmoid Sigmoid".split()),
    *(("GELU", {"approximate": kind}) for kind in ("none", "tanh")),
]
_LONGEST_FORMULA = 24  # in nodes, constants included


def fused(nodes: Sequence[Node], shapes: Mapping[int, Dims]) -> list[Node]:
    """Every value keeps its number and its meaning. The parts of a fused layer are left unused."""
    graph = _Graph(nodes, shapes)
    for value in range(1, len(nodes) + 1):
        for pattern in (_activation, _bias, _layer_norm, _layer_norm_weight, _softmax):
            if node := pattern(graph, value):
                graph.nodes[value] = node
                break
    return graph.nodes[1:]


class _Graph:
    def __init__(self, nodes: Sequence[Node], shapes: Mapping[int, Dims]) -> None:
        self.nodes = [_NOTHING, *nodes]
        self.shapes = shapes
        self.readers = Counter(used for node in nodes for used in node.inputs)
        # For each value that is a function of one earlier value alone: that function on a grid.
        self.curves: dict[int, dict[int, Tensor]] = {}

    def inputs(self, value: int, function: str) -> tuple[int, ...]:
        """What `value` is made from, if `function` makes it."""
        node = self.nodes[value]
        return node.inputs if node.args.get("function") == function else ()

    def number(self, value: int) -> Tensor | None:
        tensor = self.nodes[value].tensors.get("value")
        return tensor.reshape(()).double() if tensor is not None and tensor.numel() == 1 else None

    def layer_and_constant(self, value: int, function: str) -> tuple[Node, Node]:
        """The operands, if one is a constant and nothing else reads the other."""
        operands = self.inputs(value, function)
        for layer, constant in (operands, operands[::-1]) if operands else ():
            alone = self.readers[layer] == 1 and self.shapes[layer] == self.shapes[value]
            if alone and self.nodes[constant].op == "Constant":
                return self.nodes[layer], self.nodes[constant]
        return _NOTHING, _NOTHING


@cache
def _grid() -> Tensor:
    """Dense where activations bend, and wide enough to show a distant ceiling."""
    far = torch.logspace(1, 9, 17, dtype=torch.float64, device="cpu")
    return torch.cat([-far, torch.linspace(-8, 8, 161, dtype=torch.float64, device="cpu"), far])


@cache
def _named_curves() -> Tensor:
    return torch.stack([LAYERS[op](**args)(_grid()) for op, args in _NAMED_CURVES])


def _activation(graph: _Graph, value: int) -> Node | None:
    """Exporters order and group a formula as they like, so it is known by its values."""
    node = graph.nodes[value]
    pointwise = node.op in ("Unary", "Binary", "Compare", "Where", *ACTIVATIONS)
    if not pointwise or node.tensors or node.args.get("function") == "matmul":
        return None
    numbers = {used: number for used in node.inputs if (number := graph.number(used)) is not None}
    known = {x: {x: _grid()} | graph.curves.get(x, {}) for x in node.inputs if x not in numbers}
    roots = set.intersection(*map(set, known.values())) if known else set()
    layer: Callable[..., Tensor] = LAYERS[node.op](**node.args)
    curves = graph.curves[value] = {
        root: layer(*(numbers[x] if x in numbers else known[x][root] for x in node.inputs))
        for root in sorted(roots, reverse=True)
        if root in node.inputs or value - root <= _LONGEST_FORMULA
    }
    for root, curve in curves.items():
        matches = torch.isclose(curve, _named_curves(), rtol=1e-6, atol=2e-6).all(1).tolist()
        if any(matches) and graph.shapes[root] == graph.shapes[value]:
            op, args = _NAMED_CURVES[matches.index(True)]
            return Node(op, (root,), args)
    return None


def _holding(layer: Node, name: str, constant: Node, shape: Dims, **args: Any) -> Node:
    tensor = constant.tensors["value"].reshape(shape)
    origins = {name: constant.origins["value"]} if constant.origins else {}
    return replace(
        layer,
        args={**layer.args, **args},
        tensors={**layer.tensors, name: tensor},
        origins={**layer.origins, **origins},
    )


def _spans(constant: Node, shape: Dims) -> bool:
    """Whether a constant holds one number for each place in these last dimensions."""
    own = tuple(constant.args["shape"])
    return (1,) * len(shape) + own == (1,) * len(own) + shape


def _bias(graph: _Graph, value: int) -> Node | None:
    layer, constant = graph.layer_and_constant(value, "add")
    if layer.op not in ("Conv2d", "Linear", "LayerNorm") or set(layer.tensors) != {"weight"}:
        return None
    weight = layer.tensors["weight"]
    shape = tuple(weight.shape) if layer.op == "LayerNorm" else (len(weight),)
    if not _spans(constant, (*shape, 1, 1) if layer.op == "Conv2d" else shape):
        return None
    return _holding(layer, "bias", constant, shape, bias=True)


def _layer_norm(graph: _Graph, value: int) -> Node | None:
    """(x - mean(x)) / sqrt(mean((x - mean(x))²) + eps), over the last dimensions."""
    try:
        centred, deviation = graph.inputs(value, "div")
        x, mean = graph.inputs(centred, "sub")
        (shifted,) = graph.inputs(deviation, "sqrt")
        variance, eps = graph.inputs(shifted, "add")
        (squares,) = graph.inputs(variance, "mean")
    except ValueError:  # some step is of another kind
        return None
    square = graph.curves.get(squares, {}).get(centred)
    over, number, shape = graph.nodes[mean].args, graph.number(eps), graph.shapes[x]
    if graph.inputs(mean, "mean") != (x,) or over != graph.nodes[variance].args or number is None:
        return None
    first = over["dims"][0]
    last_dims = over["keepdim"] and over["dims"] == list(range(first, len(shape) + 1))
    if not last_dims or square is None or not torch.allclose(square, _grid() ** 2):
        return None
    args = {"normalized_shape": list(shape[first - 1 :]), "eps": float(number)}
    return Node("LayerNorm", (x,), args | {"elementwise_affine": False})


def _layer_norm_weight(graph: _Graph, value: int) -> Node | None:
    layer, constant = graph.layer_and_constant(value, "mul")
    shape = tuple(layer.args.get("normalized_shape", ()))
    if layer.op != "LayerNorm" or layer.tensors or not _spans(constant, shape):
        return None
    return _holding(layer, "weight", constant, shape, elementwise_affine=True, bias=False)


def _softmax(graph: _Graph, value: int) -> Node | None:
    """exp(x) / sum(exp(x))."""
    try:
        powers, total = graph.inputs(value, "div")
        (x,) = graph.inputs(powers, "exp")
        (dim,) = graph.nodes[total].args.get("dims", ())
    except ValueError:
        return None
    if graph.inputs(total, "sum") != (powers,) or not graph.nodes[total].args["keepdim"]:
        return None
    return Node("Softmax", (x,), {"dim": dim})
