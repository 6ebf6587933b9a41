"""Opens a Keras file."""

from collections.abc import Iterator
from pathlib import Path

from fissure.engine.data.dataset import Sample
from fissure.engine.errors import reading
from fissure.engine.models.info import ModelOptions
from fissure.engine.models.keras_import.bare_weights import bare_weights
from fissure.engine.models.keras_import.saved import fingerprint, holds_keras, read_saved
from fissure.engine.models.matching import candidates_for_weights
from fissure.engine.models.source import Candidate, ModelFile


def is_keras(path: Path) -> bool:
    try:
        return holds_keras(path)
    except Exception:  # parsers raise every type of exception on what is not theirs
        return False


def read_keras(path: Path, options: ModelOptions) -> ModelFile:
    with reading(path, "a Keras model"):
        weights = bare_weights(read_saved(path))

    def candidates(sample: Sample) -> Iterator[Candidate | None]:
        for first in weights.channels_first:
            yield from candidates_for_weights(
                path.name,
                weights.tensors,
                sample,
                options,
                keras=not first,
                layer_kinds=weights.layer_kinds,
            )

    return ModelFile(path.name, fingerprint(path), candidates)
