"""A program that has no graph. It is kept as bytes, and loaded only when it has to run."""

import io
import secrets
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Self

import msgspec
import torch
from msgspec.structs import replace
from torch import Tensor, nn

from fissure.engine.core.devices import is_out_of_memory
from fissure.engine.core.errors import UserError
from fissure.engine.importers import consent
from fissure.engine.importers.output_kind import probabilities_as_logits
from fissure.engine.importers.pytorch.deepcopy import copied
from fissure.engine.importers.pytorch.user_code.execution import error_summary
from fissure.engine.importers.pytorch.user_code.feeding import FedModule, ProgramFeed
from fissure.engine.importers.pytorch.user_code.local_traces import (
    aliased_folder,
    folder_alias,
)
from fissure.engine.importers.pytorch.user_code.program import (
    FILE,
    WEIGHTS,
    Program,
    ProgramSpec,
    digest,
    load,
)
from fissure.engine.importers.pytorch.user_code.stored_program import (
    pickled_without_paths,
    without_what_never_runs,
)
from fissure.engine.models.info import Capability, Output
from fissure.engine.models.opaque import Opaque
from fissure.engine.models.randomness import noise_images

_SETTINGS, _TOKEN = "settings.json", "token"
_unsaved: dict[str, nn.Module] = {}  # modules that pickle cannot save, by their token


class ProgramSettings(msgspec.Struct, frozen=True):
    recipe: ProgramSpec
    feed: ProgramFeed
    output: Output = "logits"
    capabilities: tuple[Capability, ...] = ()


class OpaqueProgram(Opaque):
    kind = "program"

    def __init__(self, parts: Mapping[str, bytes], module: nn.Module | None = None) -> None:
        super().__init__()
        self.parts = parts
        self._settings = msgspec.json.decode(parts[_SETTINGS], type=ProgramSettings)
        self.capabilities = self._settings.capabilities
        self.fed = None if module is None else FedModule(module, self._settings.feed)

    @classmethod
    def of(cls, module: nn.Module, parts: Mapping[str, bytes], settings: ProgramSettings) -> Self:
        """Wraps a module that is already running with the user's consent."""
        recipe = replace(settings.recipe, folder=folder_alias(settings.recipe.folder))
        settings = replace(settings, recipe=recipe)
        network = cls({**parts, _SETTINGS: msgspec.json.encode(settings)}, module)
        network.trust()
        return network

    def trust(self) -> None:
        consent.trust_for_this_process(digest(self.parts))

    def _loaded(self) -> FedModule:
        if self.fed is None:
            recipe = self._settings.recipe
            # The hash is of the bytes that will run, never one that the project states.
            consent.require(recipe.name, digest(self.parts))
            if _TOKEN in self.parts:
                module = _unsaved.get(self.parts[_TOKEN].hex())
            else:
                recipe = replace(recipe, folder=aliased_folder(recipe.folder))
                module = load(Program(recipe, self.parts))
            if module is None:
                raise UserError(
                    f"{recipe.name} could not be saved in the project, so it cannot run here.",
                    "Give the module to Fissure again, from Python.",
                )
            self.fed = FedModule(module, self._settings.feed)
        return self.fed

    def forward(self, images: Tensor) -> Tensor:
        fed, settings = self._loaded(), self._settings
        if "gradients" not in self.capabilities:
            images = images.detach()
        try:
            scores = fed.in_batches(images).to(images.device, torch.float32)
        except Exception as error:
            if is_out_of_memory(error):  # the caller halves the batch
                raise
            raise UserError(
                f"{settings.recipe.name} stopped with an error ({error_summary(error)}).",
                "Check that its code works for any number of images, and on this device.",
            ) from error
        return probabilities_as_logits(scores) if settings.output == "probabilities" else scores

    def train(self, mode: bool = True) -> Self:
        return self  # it is only ever evaluated

    def __deepcopy__(self, memo: dict[int, Any]) -> "OpaqueProgram":
        return OpaqueProgram(self.parts, copied(self._loaded().module))

    def __reduce__(self) -> tuple[Any, ...]:
        return OpaqueProgram, (self.parts,)


def parts_of(module: nn.Module, program: Program, feed: ProgramFeed) -> dict[str, bytes]:
    """Gathers all that is needed to make `module` again, and as little else as it can."""
    parts = without_what_never_runs(program)
    if program.recipe.kind == "python":
        return {**parts, WEIGHTS: _saved(dict(module.state_dict()))}
    if program.recipe.kind != "pickle":
        return parts
    with suppress(Exception):  # its code may need one of those paths
        pathless = {**parts, FILE: pickled_without_paths(module)}
        twin = load(Program(program.recipe, pathless))
        if twin is not None and _scores(twin, feed).equal(_scores(module, feed)):
            return pathless
    if parts:
        return parts
    with suppress(Exception):  # a local class, a lambda or an open file cannot be pickled
        return {FILE: _saved(module)}
    token = secrets.token_bytes(16)
    _unsaved[token.hex()] = module
    return {_TOKEN: token}


def _scores(module: nn.Module, feed: ProgramFeed) -> Tensor:
    with torch.random.fork_rng([]):  # some models are random
        images = noise_images(2, feed.shape)
        with torch.no_grad():
            return FedModule(module, feed).in_batches(torch.cat([images, 255 * images]))


def _saved(content: object) -> bytes:
    buffer = io.BytesIO()
    torch.save(content, buffer)
    return buffer.getvalue()
