"""A program as bytes: what is consented to, what is run, and what a project keeps."""

import hashlib
import io
import logging
import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, Literal

import torch
from msgspec import Struct
from torch import nn

from fissure.engine.core.errors import UserError
from fissure.engine.importers.pytorch.deepcopy import for_inference
from fissure.engine.importers.pytorch.user_code.execution import UserCode, running
from fissure.engine.importers.pytorch.user_code.scripts import without_training
from fissure.engine.importers.pytorch.user_code.sources import Sources, module_name, parsed

FILE, WEIGHTS, CODE = "file", "weights", "code/"
ProgramKind = Literal["torchscript", "exported", "pickle", "python"]
_MODULE_KEYS = ("model", "net", "network", "module", "ema")


class ProgramSpec(Struct, frozen=True):
    name: str
    kind: ProgramKind
    folder: str = ""  # where its code came from, which that code may read files in
    main: str = ""  # the source that the user chose
    wanted: tuple[str, ...] = ()  # the names that are needed from it
    loads_weights: bool = False  # it was given alone
    builder: str = ""  # the one that is, or makes, the network
    arguments: dict[str, int] = {}


@dataclass(frozen=True)
class Program:
    recipe: ProgramSpec
    parts: Mapping[str, bytes]

    @property
    def sources(self) -> Sources:
        return {n.removeprefix(CODE): c for n, c in self.parts.items() if n.startswith(CODE)}

    @property
    def folder(self) -> Path | None:
        return Path(self.recipe.folder) if self.recipe.folder else None


def code_parts(sources: Sources) -> dict[str, bytes]:
    return {CODE + file: content for file, content in sources.items()}


def digest(parts: Mapping[str, bytes]) -> str:
    """Gives a lone file's own SHA-256, or for several files one that changes with any of them."""
    hashes = {name: hashlib.sha256(content).hexdigest() for name, content in parts.items()}
    if len(hashes) == 1:
        return next(iter(hashes.values()))
    return hashlib.sha256(repr(sorted(hashes.items())).encode()).hexdigest()


def load(program: Program) -> nn.Module | None:
    """Runs the program: the caller has checked consent. None for a pickle that holds no module."""
    with running(program.recipe.name, program.folder):
        module = _LOADERS[program.recipe.kind](program)
        return None if module is None else for_inference(module)


def run_sources(program: Program) -> tuple[UserCode, ModuleType | None]:
    recipe, sources = program.recipe, program.sources
    code = UserCode(Path(recipe.folder), sources)
    if not recipe.main:
        return code, None
    tree = parsed(sources[recipe.main], recipe.main)
    tree = without_training(tree, list(recipe.wanted), loads_weights=recipe.loads_weights)
    return code, code.load(module_name(recipe.main), tree)


def _torchscript(program: Program) -> nn.Module:
    return torch.jit.load(io.BytesIO(program.parts[FILE]), map_location="cpu")


def _exported(program: Program) -> nn.Module:
    from torch.export.passes import move_to_device_pass

    log = logging.getLogger("torch.export")  # it prints a traceback before it raises
    was_off, log.disabled = log.disabled, True
    try:
        exported = torch.export.load(io.BytesIO(program.parts[FILE]))
    finally:
        log.disabled = was_off
    return move_to_device_pass(exported, "cpu").module()


def _python(program: Program) -> nn.Module:
    made = getattr(run_sources(program)[1], program.recipe.builder)
    module = made if isinstance(made, nn.Module) else made(**program.recipe.arguments)
    module = for_inference(module)
    module.load_state_dict(torch.load(io.BytesIO(program.parts[WEIGHTS]), weights_only=True))
    return module


def _pickled(program: Program) -> nn.Module | None:
    code, main = run_sources(program)

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if main and name in program.recipe.wanted and not module.startswith("torch."):
                return getattr(main, name)
            if code.has(module):
                module = code.load(module).__name__
            return super().find_class(module, name)

    reader = SimpleNamespace(__name__="pickle", Unpickler=Unpickler, load=pickle.load)
    stream = io.BytesIO(program.parts[FILE])
    return _module_in(torch.load(stream, "cpu", pickle_module=reader, weights_only=False))


def _module_in(content: object) -> nn.Module | None:
    if not isinstance(content, Mapping):
        return content if isinstance(content, nn.Module) else None
    held = (content.get(key) for key in (*_MODULE_KEYS, *content))
    module = next((m for m in held if isinstance(m, nn.Module) and m.state_dict()), None)
    state = content.get("state_dict") or content.get("model_state_dict")
    if module is None or not isinstance(state, Mapping):
        return module
    # A common recipe saves a fresh network, or only its head, beside the trained weights.
    if state.keys() != module.state_dict().keys():
        return None
    module.load_state_dict(state)
    return module


def no_model(name: str) -> UserError:
    return UserError(
        f"No PyTorch model was found in {name}.",
        "Name the class or the function that makes it (--arch model.py:Net).",
    )


_LOADERS: dict[ProgramKind, Callable[[Program], nn.Module | None]] = {
    "torchscript": _torchscript,
    "exported": _exported,
    "pickle": _pickled,
    "python": _python,
}
