"""A model that could not be translated, run by ONNX Runtime. It has no gradients."""

from collections.abc import Mapping
from typing import Any

import msgspec
import torch
from onnx import ModelProto
from torch import Tensor

from fissure.engine.errors import UserError, first_line
from fissure.engine.models.info import Output
from fissure.engine.models.onnx_import.document import is_external, parsed
from fissure.engine.models.onnx_import.feeds import Feed
from fissure.engine.models.onnx_import.protos import all_nodes, tensors
from fissure.engine.models.onnx_import.session import Refusal, Session
from fissure.engine.models.opaque import Opaque
from fissure.engine.models.outputs import probabilities_as_logits

_MODEL, _SETTINGS = "model.onnx", "settings.json"
_LOADS_FILES = {"EPContext", "Snpe"}  # operators that stand for a compiled model kept elsewhere


class Settings(msgspec.Struct, frozen=True):
    feed: Feed
    scores: str  # the name of the tensor that holds them
    kind: Output  # of that tensor
    at_once: int  # images in one run, if the file leaves the batch free


class RuntimeNetwork(Opaque):
    kind = "onnx"
    capabilities = ()

    def __init__(self, content: bytes, settings: Settings, session: Session) -> None:
        super().__init__()
        self.parts = {_MODEL: content, _SETTINGS: msgspec.json.encode(settings)}
        self._settings = settings
        self._session = session

    def forward(self, images: Tensor) -> Tensor:
        settings, pixels = self._settings, images.detach().cpu().numpy()
        try:
            rows = self._session.rows(settings.feed, pixels, settings.scores, settings.at_once)
        except Refusal as error:
            raise UserError(
                f"ONNX Runtime could not run the model ({error}).",
                "Check that these are the images that it was made for.",
            ) from error
        scores = torch.from_numpy(rows).to(images.device)
        return probabilities_as_logits(scores) if settings.kind == "probabilities" else scores

    def __deepcopy__(self, memo: dict[int, Any]) -> "RuntimeNetwork":
        return RuntimeNetwork(self.parts[_MODEL], self._settings, self._session)  # thread-safe

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, (self.parts,)


def require_self_contained(model: ModelProto) -> None:
    reaches_out = any(node.op_type in _LOADS_FILES for node in all_nodes(model))
    if reaches_out or any(map(is_external, tensors(model))):
        raise UserError(
            "The model refers to other files, which are not opened.",
            "Add the model from an ordinary ONNX file that holds the network itself.",
        )


def restore(parts: Mapping[str, bytes]) -> Opaque:
    """The network that a project stored. Nothing is read but `parts`."""
    try:
        settings = msgspec.json.decode(parts[_SETTINGS], type=Settings)
        content = bytes(parts[_MODEL])
        require_self_contained(parsed(content))
        return RuntimeNetwork(content, settings, Session(content))
    except UserError:
        raise
    except Exception as error:
        raise UserError(
            f"The model in this project is damaged ({first_line(error)}).",
            "Add it again from its own file.",
        ) from error
