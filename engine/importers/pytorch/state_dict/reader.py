"""Files that hold weights and no architecture."""

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
from safetensors import safe_open
from torch import Tensor

from fissure.engine.core.errors import UserError, reading
from fissure.engine.core.files import first_bytes, sha256
from fissure.engine.data.dataset import DatasetSubset
from fissure.engine.importers.architecture.clues import ListedLayer
from fissure.engine.importers.architecture.infer import candidates_for_weights
from fissure.engine.importers.architecture.stored import natural_order
from fissure.engine.importers.base import ModelFile
from fissure.engine.importers.candidate import Candidate
from fissure.engine.importers.heads import require_classifier_weights
from fissure.engine.importers.pytorch.state_dict import checkpoints, torch_files
from fissure.engine.importers.seal import CHECKSUM
from fissure.engine.models.info import ModelOptions, Preprocessing

_WEIGHTS_ALONE = (
    "The file holds weights alone, so a report on the model that they came from applies only with "
    "that model's architecture and preprocessing."
)


@dataclass(frozen=True)
class _Weights:
    tensors: dict[str, Tensor]
    parts: tuple[ListedLayer, ...] = ()
    class_names: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    preprocessing: Preprocessing | None = None


def is_weights_file(path: Path) -> bool:
    """Accepts pickled modules too, whose tensors can be read like any others."""
    return path.is_file() and (_is_safetensors(path) or torch_files.is_torch_file(path))


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Reads the state dict, under the file's own keys, on the CPU and in single precision."""
    return _read(path).tensors


def pickled_classes(path: Path) -> set[str]:
    """Names the classes of a pickled module and its layers. A plain state dict has none."""
    if _is_safetensors(path):
        return set()
    with torch_files.opened(path) as content:
        found = checkpoints.networks(content)
    return found[0].classes if found else set()


def read_weights(path: Path, options: ModelOptions) -> ModelFile:
    weights = _read(path)
    require_classifier_weights(path.name, weights.tensors)

    def candidates(sample: DatasetSubset) -> Iterator[Candidate | None]:
        for found in candidates_for_weights(
            path.name,
            weights.tensors,
            sample,
            options,
            parts=weights.parts,
            class_names=weights.class_names,
        ):
            yield found and _as_saved(found, weights)

    return ModelFile(path.name, sha256(path), candidates)


def _as_saved(found: Candidate, weights: _Weights) -> Candidate:
    found = replace(found, notes=(*weights.notes, *found.notes))
    saved = weights.preprocessing
    if not saved or len(saved.mean) not in (1, found.input_shape[0]):
        return found
    # Assumed, and so still tried: the model may have scaled its input in layers without weights.
    sentence = f"The preprocessing that the weights were exported with is assumed: {saved}."
    return replace(found, preprocessing=saved, assumed={**found.assumed, "preprocessing": sentence})


def _is_safetensors(path: Path) -> bool:
    start = first_bytes(path, 10)
    return start[8:] == b'{"' and struct.unpack("<Q", start[:8])[0] < 2**32


def _read(path: Path) -> _Weights:
    weights = _read_safetensors(path) if _is_safetensors(path) else _read_torch(path)
    if not weights.tensors:
        raise UserError(f"{path.name} holds no weights.", "Choose a state dict or a checkpoint.")
    return weights


def _read_safetensors(path: Path) -> _Weights:
    with reading(path, "safetensors"), safe_open(path, "pt", device="cpu") as file:
        keys = sorted(file.keys(), key=natural_order)
        values = sum(math.prod(file.get_slice(key).get_shape()) for key in keys)
        torch_files.check_size(path, values)
        tensors = {key: torch_files.owned(file.get_tensor(key)) for key in keys}
        metadata = file.metadata() or {}
        if CHECKSUM not in metadata:  # other programs may mean other things by these keys
            return _Weights(tensors)
        return _Weights(
            tensors,
            class_names=msgspec.json.decode(metadata["class_names"], type=tuple[str, ...]),
            notes=(_WEIGHTS_ALONE,),
            preprocessing=msgspec.json.decode(metadata["preprocessing"], type=Preprocessing),
        )


def _read_torch(path: Path) -> _Weights:
    with torch_files.opened(path) as content:
        found = checkpoints.networks(content)
        if not found:
            return _Weights({})
        chosen = found[0]
        plain = checkpoints.without_averaged_copy(chosen.tensors)
        notes = []
        if others := [other.place for other in found[1:] if other.place]:
            notes.append(
                f"The weights under {chosen.place!r} were read, not those under {others[0]!r}."
            )
        if len(plain) < len(chosen.tensors):
            notes.append("The file's averaged copy of the weights was left out.")
        tensors = torch_files.read_all(path, plain)
        names = checkpoints.class_names(content)
        return _Weights(tensors, tuple(chosen.parts), names, tuple(notes))
