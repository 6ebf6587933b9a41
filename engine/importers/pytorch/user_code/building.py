"""Builds the networks that a Python file defines, and finds those that a set of weights fits."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from msgspec.structs import replace
from torch import Tensor, nn

from fissure.engine.core.errors import UserError
from fissure.engine.importers.pytorch.deepcopy import for_inference, private_copy
from fissure.engine.importers.pytorch.user_code.execution import error_summary, running
from fissure.engine.importers.pytorch.user_code.program import Program, no_model, run_sources

_CLASSES = re.compile(r".*class(es)?|n(um)?_?(outputs?|labels)|out(put)?_?(dim|size|features)")
_CHANNELS = re.compile(r"(in|input|n|num|img|image)?_?(chans?|channels?|ch)|nc")
_FEATURES = re.compile(r"in(put)?_?(dim|size|features)")
_HIDDEN = re.compile(r"(n_|num_)?hidden(_?(dim|size|units))?")
_WRAPPERS = re.compile(r"(^|(?<=\.))(module|_orig_mod)\.")
_COUNTER = "num_batches_tracked"
_LOADERS = ("load", "get_", "build", "create", "make")


@dataclass(frozen=True)
class BuiltModule:
    module: nn.Module
    program: Program  # whose recipe says how to build it again
    guess: str = ""  # why it may not be the network that was meant


def build_for_weights(
    program: Program, file: str, tensors: Mapping[str, Tensor]
) -> list[BuiltModule]:
    """Builds every network in the program that the weights fit, and loads them."""
    by_name: list[BuiltModule] = []
    by_shape: list[BuiltModule] = []
    reason = ""
    with running(program.recipe.name, program.folder):
        for name, maker in _makers(program).items():
            for arguments in _arguments(maker, tensors):
                try:
                    module = _made(maker, arguments)
                except Exception as error:
                    reason = reason or f"{name} could not be built: {error_summary(error)}"
                    continue
                if module is None:
                    break
                own = module.state_dict()
                named = _by_name(own, tensors)
                if state := named or _by_shape(own, tensors):
                    module.load_state_dict(own | state)
                    recipe = replace(program.recipe, builder=name, arguments=arguments)
                    guess = f"The tensors in {file} have other names than the layers of {name}, "
                    guess += "and are matched by their order and shapes."
                    built = BuiltModule(
                        module, Program(recipe, program.parts), "" if named else guess
                    )
                    (by_name if named else by_shape).append(built)
                    break
                reason = f"{name} {_difference(own, tensors)}"
    if found := by_name or by_shape:
        return _distinct(found)
    if not reason:
        raise no_model(program.recipe.name)
    raise UserError(
        f"The weights in {file} fit no network in {program.recipe.name} ({reason}).",
        "Choose the code that they were trained with. If its class needs arguments, add a "
        "function that builds it, and name that (--arch model.py:build).",
    )


def build_standalone(program: Program) -> BuiltModule:
    """Builds the network that a file makes by itself, weights and all."""
    failure: Exception | None = None
    with running(program.recipe.name, program.folder):
        makers = _makers(program)
        latest_first = list(makers)[::-1]
        for name in sorted(latest_first, key=lambda name: _rank(name, makers[name])):
            try:
                module = _made(makers[name], {})
            except Exception as error:
                if failure is None and not _required(makers[name]):
                    failure = error
                    break  # to go on would be to audit the untrained class instead
                continue
            if module is not None:
                guess = f"Of the networks in {program.recipe.name}, {name} is taken as the model."
                recipe = replace(program.recipe, builder=name)
                return BuiltModule(
                    module, Program(recipe, program.parts), guess if len(makers) > 1 else ""
                )
        if failure:
            raise failure
    raise no_model(program.recipe.name)


def _rank(name: str, maker: Any) -> tuple[bool, bool, bool]:
    """Prefers a network that stands ready, then a function that makes one, then a bare class."""
    ready = isinstance(maker, nn.Module)
    usual = name.lower() in ("model", "net") or name.startswith(_LOADERS)
    return not ready, isinstance(maker, type), not usual


def _makers(program: Program) -> dict[str, Any]:
    code, main = run_sources(program)
    assert isinstance(main, ModuleType)
    names = list(program.recipe.wanted)
    if not program.recipe.builder:  # what `from models import *` brought
        names += [
            name
            for name, value in vars(main).items()
            if isinstance(value, type) and value.__module__.startswith(code.package)
        ]
    elif not hasattr(main, program.recipe.builder):
        raise UserError(
            f"{program.recipe.name} has nothing called {program.recipe.builder!r}.",
            "Check the spelling, or leave the name out.",
        )
    found = {name: getattr(main, name, None) for name in names}
    return {name: maker for name, maker in found.items() if _may_make_network(maker)}


def _may_make_network(maker: object) -> bool:
    if isinstance(maker, type):
        return issubclass(maker, nn.Module)
    return bool(maker.state_dict()) if isinstance(maker, nn.Module) else callable(maker)


def _made(maker: Callable[..., Any], arguments: Mapping[str, int]) -> nn.Module | None:
    if isinstance(maker, nn.Module):
        return private_copy(maker)
    made = maker(**arguments)
    return for_inference(made) if isinstance(made, nn.Module) else None


def _parameters(maker: Any) -> list[inspect.Parameter]:
    given = [] if isinstance(maker, nn.Module) else inspect.signature(maker).parameters.values()
    return [p for p in given if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def _required(maker: Any) -> list[str]:
    return [p.name for p in _parameters(maker) if p.default is p.empty]


def _arguments(maker: Any, tensors: Mapping[str, Tensor]) -> Iterator[dict[str, int]]:
    """Yields the arguments to try: as few as can do, then the sizes that the weights reveal."""
    weights = [t for name, t in tensors.items() if t.ndim > 1 and name.endswith("weight")]
    weights = weights or [tensor for tensor in tensors.values() if tensor.ndim > 1]
    sizes = {}
    if weights:
        first, last = weights[0].shape, weights[-1].shape
        sizes = {_CLASSES: last[0], _CHANNELS: first[1], _FEATURES: first[1], _HIDDEN: last[1]}
    revealed = {
        parameter.name: size
        for parameter in _parameters(maker)
        for pattern, size in sizes.items()
        if pattern.fullmatch(parameter.name.lower())
    }
    required = _required(maker)
    least = {name: size for name, size in revealed.items() if name in required}
    ends = {n: size for n, size in revealed.items() if n in required or _CLASSES.fullmatch(n)}
    tried = [least, ends, revealed]
    yield from (choice for at, choice in enumerate(tried) if choice not in tried[:at])


def _stored(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors.items() if not name.endswith(_COUNTER)}


def _by_name(own: Mapping[str, Tensor], tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Matches by name. The file's may start with a wrapper's, such as Lightning's `model.`."""
    own = _stored(own)
    given = {_WRAPPERS.sub("", name): tensor for name, tensor in _stored(tensors).items()}
    wanted = {_WRAPPERS.sub("", name): name for name in own}
    first = next(iter(wanted), None)
    for prefix in (name.removesuffix(first) for name in given if first and name.endswith(first)):
        state = {wanted[n]: given[prefix + n] for n in wanted if prefix + n in given}
        spare = [t for name, t in given.items() if name.removeprefix(prefix) not in wanted]
        whole = len(state) == len(own) and not any(tensor.ndim > 1 for tensor in spare)
        unused = len(spare) if not prefix else 0  # beside a wrapped network, it may be a metric's
        if whole and not unused and all(own[n].shape == t.shape for n, t in state.items()):
            return state
    return {}


def _by_shape(own: Mapping[str, Tensor], tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    def outline(state: Mapping[str, Tensor]) -> list[tuple[str, tuple[int, ...]]]:
        return [(name.rpartition(".")[2], tuple(t.shape)) for name, t in state.items()]

    own, given = _stored(own), _stored(tensors)
    return dict(zip(own, given.values(), strict=True)) if outline(own) == outline(given) else {}


def _difference(own: Mapping[str, Tensor], tensors: Mapping[str, Tensor]) -> str:
    own, given = _stored(own), _stored(tensors)
    for name, tensor in own.items():
        if name in given and given[name].shape != tensor.shape:
            return f"has {name} as {list(tensor.shape)}, and the file as {list(given[name].shape)}"
    if len(own) == len(given):
        return "has other layers"
    return f"has {len(own)} tensors, and the file has {len(given)}"


def _distinct(found: list[BuiltModule]) -> list[BuiltModule]:
    """A class, a function that builds it and a variable that holds it are one network."""
    ordered = sorted(found, key=lambda built: type(built.module).__name__ == _builder(built))
    kinds: dict[tuple[type, str], BuiltModule] = {}
    for built in ordered:
        kinds.setdefault((type(built.module), repr(built.module)), built)
    if len(kinds) == 1:
        return list(kinds.values())
    several = "The weights fit several networks in {}. {} is taken, as it fits the images."
    return [
        BuiltModule(b.module, b.program, several.format(b.program.recipe.name, _builder(b)))
        for b in kinds.values()
    ]


def _builder(built: BuiltModule) -> str:
    return built.program.recipe.builder
