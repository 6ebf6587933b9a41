"""Turns a PyTorch module into a graph by watching it run.

Every layer ends in a call to a torch function, so modules and their functional twins are recorded
alike, and Python that only looks at shapes needs no special care. The recording is checked against
the module before it is used.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fissure.engine.models.capture_rules import RULES, Call, Unsupported
from fissure.engine.models.graph import INPUT, GraphBuilder, Node
from fissure.engine.models.info import Shape
from fissure.engine.models.network import Network

_READS_VALUES = {"item", "tolist", "numpy", "__bool__", "__int__", "__float__", "__array__"}


def capture(module: nn.Module, shape: Shape) -> list[Node]:
    """Raises `Unsupported` if the module does something that no allow-listed layer does."""
    module = copy.deepcopy(module).to("cpu", torch.float32).eval()
    random = torch.Generator().manual_seed(0)
    two, three, five = (torch.rand(n, *shape, generator=random, device="cpu") for n in (2, 3, 5))
    with torch.no_grad():
        nodes = _with_free_batch(_record(module, two), _record(module, three))
        expected, found = main_output(module(five.clone())), Network(nodes)(five)
    tolerance = 1e-4 * float(expected.nan_to_num().abs().max())
    if found.shape != expected.shape or not torch.allclose(found, expected, 0, tolerance, True):
        raise Unsupported("a computation that changes from one call to the next")
    return nodes


def main_output(output: Any) -> Tensor:
    """The class scores among whatever a module returns."""
    if isinstance(output, Mapping) and "logits" in output:
        output = output["logits"]
    return next(_tensors(getattr(output, "logits", output)))


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(item)


class _Recorder(TorchFunctionMode):
    def __init__(self, module: nn.Module, images: Tensor) -> None:
        super().__init__()
        self.graph = GraphBuilder()
        self.values = {id(images): INPUT}
        self._alive = [images]  # an id stays unique only while its tensor lives
        self._names = {id(t): name for name, t in module.state_dict(keep_vars=True).items()}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if not any(id(tensor) in self.values for tensor in _tensors((args, kwargs))):
            self._pass_name_on(func, args, result)
            return result
        name = func.__name__
        outputs = list(_tensors(result))
        if name in _READS_VALUES or name == "__setitem__":
            raise Unsupported(f"Python code that works on the image's values ({name.strip('_')})")
        if outputs:
            call = Call(name, args, kwargs, outputs, self.graph, self.values, self._names)
            if call.function not in RULES:
                raise Unsupported(f"the operation {call.function}")
            made = RULES[call.function](call)
            self._alive += outputs
            made = [made] if isinstance(made, int) else made
            self.values.update(zip(map(id, outputs), made, strict=False))
        return result

    def _pass_name_on(self, func: Callable[..., Any], args: Any, result: Any) -> None:
        """A parameter that is only reshaped or repeated is still that parameter."""
        if func.__name__ in ("expand", "view", "reshape") and id(args[0]) in self._names:
            self._alive.append(result)
            self._names[id(result)] = self._names[id(args[0])]


def _record(module: nn.Module, images: Tensor) -> list[Node]:
    with _Recorder(module, images) as recorder:
        output = module(images)
    result = recorder.values.get(id(main_output(output)))
    if result is None:
        raise Unsupported("an output that torch did not compute from the image")
    return recorder.graph.finish(result)


def _with_free_batch(nodes: Sequence[Node], others: Sequence[Node]) -> list[Node]:
    """Two recordings at different batch sizes show which dimensions follow the batch."""
    if [node.op for node in nodes] != [node.op for node in others]:
        raise Unsupported("a computation that depends on the batch size")
    freed = []
    for node, other in zip(nodes, others, strict=True):
        if node.op in ("Reshape", "Constant") and node.args["shape"] != other.args["shape"]:
            varies = [a != b for a, b in zip(node.args["shape"], other.args["shape"], strict=True)]
            if sum(varies) > 1:
                raise Unsupported("a computation that mixes the images of a batch")
            shape, dim = list(node.args["shape"]), varies.index(True)
            shape[dim] = -1 if node.op == "Reshape" else 1
            tensors = {name: tensor.narrow(dim, 0, 1) for name, tensor in node.tensors.items()}
            node = replace(node, args={**node.args, "shape": shape}, tensors=tensors)
        freed.append(node)
    return freed
