"""For each torch function that a classifier may call, the layers that do the same."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fissure.engine.models.graph import GraphBuilder
from fissure.engine.models.layers import BINARY, REDUCTIONS, UNARY

_SYNONYMS = {"truediv": "div", "true_divide": "div", "multiply": "mul", "subtract": "sub"}
_SYNONYMS |= {"bmm": "matmul", "mm": "matmul", "clip": "clamp", "concat": "cat"}


class Unsupported(Exception):
    """Names something in a module that has no allow-listed layer."""


@dataclass
class Call:
    name: str
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    outputs: list[Tensor]
    graph: GraphBuilder
    values: Mapping[int, int]  # id of a tensor that depends on the image -> its value
    names: Mapping[int, str]  # id of a parameter -> its name

    @property
    def function(self) -> str:
        name = self.name.strip("_")
        if (
            self.name.startswith("__")
            and name[0] in "ir"
            and _SYNONYMS.get(name[1:], name[1:]) in BINARY
        ):
            name = name[1:]
        return _SYNONYMS.get(name, name)

    @property
    def x(self) -> int:
        return self.value(self.first)

    @property
    def first(self) -> Any:
        return self.args[0] if self.args else self.kwargs["input"]

    def named(self, **defaults: Any) -> dict[str, Any]:
        """The arguments after the first, by the names and in the order of `defaults`."""
        given = dict(zip(defaults, self.args[1:], strict=False)) | dict(self.kwargs)
        return {name: _plain(given.get(name, default)) for name, default in defaults.items()}

    def value(self, operand: Tensor | float) -> int:
        if id(operand) in self.values:
            return self.values[id(operand)]
        return self.graph.constant(operand, self.names.get(id(operand)))

    def origins(self, **tensors: Tensor | None) -> dict[str, str]:
        if any(id(tensor) in self.values for tensor in tensors.values()):
            raise Unsupported(f"{self.function} with weights that depend on the image")
        return {key: self.names[id(t)] for key, t in tensors.items() if id(t) in self.names}


def _plain(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value


Rule = Callable[[Call], int | list[int]]
RULES: dict[str, Rule] = {}


def _rule(*functions: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(functions, rule))
        return rule

    return register


def _same_layer(function: str, op: str, /, **defaults: Any) -> None:
    RULES[function] = lambda call: call.graph.add(op, call.x, **call.named(**defaults))


for _op in "ReLU ReLU6 SELU SiLU Mish Sigmoid Tanh Hardswish Hardsigmoid Softsign".split():
    _same_layer(_op.lower(), _op)
_same_layer("leaky_relu", "LeakyReLU", negative_slope=0.01)
_same_layer("elu", "ELU", alpha=1.0)
_same_layer("celu", "CELU", alpha=1.0)
_same_layer("gelu", "GELU", approximate="none")
_same_layer("softplus", "Softplus", beta=1.0, threshold=20.0)
_same_layer("softmax", "Softmax", dim=None)
_same_layer("log_softmax", "LogSoftmax", dim=None)
_same_layer("adaptive_avg_pool2d", "AdaptiveAvgPool2d", output_size=1)
_same_layer("adaptive_max_pool2d", "AdaptiveMaxPool2d", output_size=1)
_same_layer("local_response_norm", "LocalResponseNorm", size=1, alpha=1e-4, beta=0.75, k=1.0)
_same_layer(
    "max_pool2d", "MaxPool2d", kernel_size=2, stride=None, padding=0, dilation=1, ceil_mode=False
)
_same_layer(
    "avg_pool2d",
    "AvgPool2d",
    kernel_size=2,
    stride=None,
    padding=0,
    ceil_mode=False,
    count_include_pad=True,
    divisor_override=None,
)
_same_layer(
    "interpolate", "Upsample", size=None, scale_factor=None, mode="nearest", align_corners=None
)


@_rule("contiguous", "clone", "float", "to", "type", "type_as", "cpu", "detach")
def _unchanged(call: Call) -> int:
    if not call.outputs[0].is_floating_point():
        raise Unsupported("a conversion to whole numbers")
    return call.x


@_rule("conv2d")
def _conv(call: Call) -> int:
    given = call.named(weight=None, bias=None, stride=1, padding=0, dilation=1, groups=1)
    origins = call.origins(weight=given["weight"], bias=given["bias"])
    return call.graph.conv(call.x, origins=origins, **given)


@_rule("linear")
def _linear(call: Call) -> int:
    given = call.named(weight=None, bias=None)
    return call.graph.linear(call.x, origins=call.origins(**given), **given)


@_rule("batch_norm")
def _batch_norm(call: Call) -> int:
    tensors = call.named(running_mean=None, running_var=None, weight=None, bias=None)
    given = call.named(**tensors, training=False, momentum=0.1, eps=1e-5)
    if given["training"]:
        raise Unsupported("BatchNorm without stored statistics")
    return call.graph.batch_norm(
        call.x,
        call.first.ndim,
        *tensors.values(),
        origins=call.origins(**tensors),
        eps=given["eps"],
        momentum=given["momentum"] or 0.1,
    )


@_rule("layer_norm")
def _layer_norm(call: Call) -> int:
    given = call.named(normalized_shape=None, weight=None, bias=None, eps=1e-5)
    tensors = {name: given.pop(name) for name in ("weight", "bias")}
    return call.graph.add(
        "LayerNorm",
        call.x,
        tensors=tensors,
        origins=call.origins(**tensors),
        elementwise_affine=tensors["weight"] is not None,
        bias=tensors["bias"] is not None,
        **given,
    )


@_rule("group_norm")
def _group_norm(call: Call) -> int:
    given = call.named(num_groups=1, weight=None, bias=None, eps=1e-5)
    tensors = {name: given.pop(name) for name in ("weight", "bias")}
    return call.graph.add(
        "GroupNorm",
        call.x,
        tensors=tensors,
        origins=call.origins(**tensors),
        num_channels=call.first.shape[1],
        affine=tensors["weight"] is not None,
        **given,
    )


@_rule("prelu")
def _prelu(call: Call) -> int:
    tensors = call.named(weight=None)
    origins, size = call.origins(**tensors), len(tensors["weight"])
    return call.graph.add("PReLU", call.x, tensors=tensors, origins=origins, num_parameters=size)


@_rule("dropout", "dropout1d", "dropout2d")
def _dropout(call: Call) -> int:
    rate = call.named(p=0.5)["p"]
    if rate == 0:
        return call.x
    return call.graph.add("Dropout", call.x, p=rate, channelwise=call.function != "dropout")


@_rule("hardtanh", "clamp")
def _clamp(call: Call) -> int:
    widest = torch.finfo(torch.float32).max
    if call.function == "clamp":
        low, high = call.named(min=None, max=None).values()
    else:
        low, high = call.named(min_val=-1.0, max_val=1.0).values()
    if (low, high) == (0, 6):
        return call.graph.add("ReLU6", call.x)
    low, high = -widest if low is None else float(low), widest if high is None else float(high)
    return call.graph.add("Hardtanh", call.x, min_val=low, max_val=high)


@_rule(*UNARY)
def _unary(call: Call) -> int:
    return call.graph.add("Unary", call.x, function=call.function)


@_rule(*BINARY, "rsub")
def _binary(call: Call) -> int:
    operands = [call.x, call.value(call.named(other=None)["other"])]
    if call.name.startswith("__r") or call.name == "rsub":
        operands.reverse()
    return call.graph.add("Binary", *operands, function=call.function.replace("rsub", "sub"))


@_rule(*REDUCTIONS)
def _reduce(call: Call) -> int:
    dims, keepdim = call.named(dim=None, keepdim=False).values()
    if dims is None:
        raise Unsupported("a computation that mixes the images of a batch")
    dims = [dims] if isinstance(dims, int) else dims
    return call.graph.add("Reduce", call.x, function=call.function, dims=dims, keepdim=keepdim)


@_rule("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as", "reshape_as")
def _reshape(call: Call) -> int:
    return call.graph.add("Reshape", call.x, shape=list(call.outputs[0].shape))


@_rule("permute")
def _permute(call: Call) -> int:
    dims = call.args[1:] if len(call.args) > 2 else call.named(dims=None)["dims"]
    return call.graph.add("Permute", call.x, dims=list(dims))


@_rule("transpose")
def _transpose(call: Call) -> int:
    first, second = call.named(dim0=0, dim1=1).values()
    dims = list(range(call.first.ndim))
    dims[first], dims[second] = dims[second], dims[first]
    return call.graph.add("Permute", call.x, dims=dims)


@_rule("cat")
def _concat(call: Call) -> int:
    parts = [call.value(part) for part in call.first]
    return call.graph.add("Concat", *parts, dim=call.named(dim=0)["dim"])


@_rule("pad")
def _pad(call: Call) -> int:
    given = call.named(pad=None, mode="constant", value=None)
    given["value"] = float(given["value"] or 0)
    return call.graph.add("Pad", call.x, **given)


@_rule("flip")
def _flip(call: Call) -> int:
    dims = call.args[1:] if len(call.args) > 2 else call.named(dims=None)["dims"]
    x = call.x
    for dim in [dims] if isinstance(dims, int) else dims:
        x = call.graph.add("Gather", x, dim=dim, positions=[*range(call.first.shape[dim])][::-1])
    return x


@_rule("getitem")
def _index(call: Call) -> int:
    given = call.args[1] if isinstance(call.args[1], tuple) else (call.args[1],)
    parts = [part for part in given if part is not None]
    index: list[Any] = []
    x = call.x
    for part in parts:
        if part is Ellipsis:
            index += [[None]] * (call.first.ndim - len(parts) + 1)
        elif isinstance(part, slice):
            index.append([part.start, part.stop, part.step])
        elif isinstance(part, list):
            x = call.graph.add("Gather", x, dim=len(index), positions=part)
            index.append([None])
        elif isinstance(part, int):
            index.append(part)
        else:
            raise Unsupported("indexing by a tensor")
    x = call.graph.add("Slice", x, index=index)
    if len(parts) < len(given):
        x = call.graph.add("Reshape", x, shape=list(call.outputs[0].shape))
    return x
