"""Recognises a model file by its content, and hands it to the right reader."""

from collections.abc import Iterator
from pathlib import Path

from torch import nn

from fissure.engine.data.dataset import Sample
from fissure.engine.errors import UserError, first_line
from fissure.engine.files import require_content, sha256
from fissure.engine.models.capture import capture
from fissure.engine.models.capture_rules import Unsupported
from fissure.engine.models.info import ModelOptions
from fissure.engine.models.keras_import.reader import is_keras, read_keras
from fissure.engine.models.matching import matching_architectures
from fissure.engine.models.onnx_import.reader import is_onnx, read_onnx
from fissure.engine.models.source import Candidate, ModelFile
from fissure.engine.models.weights import is_torch_file, read_torch_weights


def is_model(path: Path) -> bool:
    return is_onnx(path) or is_keras(path) or (path.is_file() and is_torch_file(path))


def read_model(path: Path, options: ModelOptions) -> ModelFile:
    require_content(path)
    if is_onnx(path):
        return read_onnx(path, options)
    if is_keras(path):
        return read_keras(path, options)
    if path.is_file() and is_torch_file(path):
        tensors = read_torch_weights(path)
        return ModelFile(
            path.name,
            sha256(path),
            lambda sample: matching_architectures(path.name, tensors, sample, options.arch),
        )
    raise UserError(
        f"{path.name} is not a model file that Fissure knows, or it is cut short.",
        "Choose a whole ONNX file or PyTorch checkpoint.",
    )


def from_module(module: nn.Module) -> ModelFile:
    name = type(module).__name__

    def candidates(sample: Sample) -> Iterator[Candidate]:
        shape = sample.dataset.info.shape or (3, 224, 224)
        try:
            yield Candidate.of_graph(capture(module, shape), shape, name)
        except (Unsupported, RuntimeError) as error:
            raise UserError(
                f"{name} could not be read ({first_line(error)}).",
                "Check that it takes these images, or export it as ONNX.",
            ) from error

    return ModelFile(name, None, candidates)
