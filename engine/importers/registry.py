"""The formats of model files, and the one way to open any of them.

The window imports this module for the formats' names and suffixes, so it loads no torch. A
format's importer is loaded when it is first needed.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from fissure.engine.core.errors import UserError
from fissure.engine.core.files import first_bytes, require_content
from fissure.engine.core.progress import Work, finish
from fissure.engine.importers.base import Importer, ModelFile
from fissure.engine.importers.seal import Seal, seal_of
from fissure.engine.importers.unread_formats import unread_format
from fissure.engine.models.info import ModelOptions

if TYPE_CHECKING:
    from fissure.engine.importers.candidate import Candidate
    from fissure.engine.models.opaque import Opaque


@dataclass(frozen=True)
class ModelFormat:
    title: str
    folder: str  # in this package
    suffixes: tuple[str, ...] = ()  # for file dialogs; it is the content that decides

    @property
    def module(self) -> str:
        return f"{__package__}.{self.folder}.reader"


# The first that recognises a source opens it, so a special case goes before the general one.
FORMATS = (
    ModelFormat("ONNX", folder="onnx", suffixes=(".onnx",)),
    ModelFormat("TFLite", folder="tflite", suffixes=(".tflite", ".lite")),
    ModelFormat("Keras", folder="keras", suffixes=(".keras", ".h5", ".hdf5")),
    ModelFormat("timm", folder="timm"),
    ModelFormat("Hugging Face", folder="transformers"),
    ModelFormat("Ultralytics", folder="ultralytics"),
    ModelFormat("PyTorch", folder="pytorch", suffixes=(".pt", ".pth", ".pt2", ".ckpt", ".py")),
    ModelFormat("safetensors", folder="pytorch", suffixes=(".safetensors",)),
    ModelFormat("TF.js", folder="keras", suffixes=(".json",)),
    ModelFormat("Teachable Machine", folder="bundle", suffixes=(".zip",)),
)
_LFS_POINTER = b"version https://git-lfs"


def format_titles() -> str:
    """Lists the formats for a sentence, as in "ONNX, Keras or PyTorch"."""
    *others, last = (model_format.title for model_format in FORMATS)
    return f"{', '.join(others)} or {last}"


def model_suffixes() -> list[str]:
    return [suffix for model_format in FORMATS for suffix in model_format.suffixes]


def is_model(path: Path) -> bool:
    """Says what a file or folder seems to be, not that it will open. It never raises."""
    try:
        return any(importer.recognises(path) for importer in _importers())
    except (UserError, OSError):
        return False


def read_model(source: Path, options: ModelOptions) -> ModelFile:
    """Opens a file, a folder or a name. A program that is not trusted raises `ConsentNeeded`."""
    return finish(fetch_model(source, options))


def fetch_model(source: Path, options: ModelOptions) -> Work[ModelFile]:
    """Is `read_model`, with progress and places to stop if there is something to download."""
    if not source.exists():
        for importer in _importers():
            if fetching := importer.fetch(str(source), options):
                return (yield from fetching)
    require_content(source)
    if refusal := unread_format(source):
        raise refusal
    for importer in _importers():
        if importer.recognises(source) or importer.accepts(source):
            file = importer.read(source, options)
            return _with_seal(replace(file, path=file.path or source), seal_of(source))
    raise _unknown_format(source)


def _with_seal(file: ModelFile, seal: Seal | None) -> ModelFile:
    """A file that Fissure exported says which model it holds, and warns if it has changed."""
    if seal is None:
        return file

    def told(candidates: Iterable["Candidate | None"]) -> Iterator["Candidate | None"]:
        for one in candidates:
            if seal.intact:
                yield one and replace(one, notes=(*one.notes, str(seal)))
            else:
                yield one and replace(one, warnings=(*one.warnings, str(seal)))

    return replace(
        file,
        candidates=lambda sample: told(file.candidates(sample)),
        fallbacks=lambda sample: told(file.fallbacks(sample)),
    )


def restore_network(kind: str, parts: Mapping[str, bytes]) -> "Opaque":
    """Makes a network that is not a graph again, from what a project has stored of it."""
    for importer in _importers():
        if kind in importer.restore:
            return importer.restore[kind](parts)
    raise UserError(
        f"The model is of a kind that this version does not know: {kind!r}.", "Update Fissure."
    )


def _importers() -> Iterator[Importer]:
    for module in dict.fromkeys(model_format.module for model_format in FORMATS):
        yield import_module(module).IMPORTER


def _unknown_format(path: Path) -> UserError:
    name = path.absolute().name
    if path.is_dir():
        return UserError(
            f"{name} is a folder, and not one that Fissure knows as a model.",
            f"Choose the {format_titles()} model inside it.",
        )
    if first_bytes(path, len(_LFS_POINTER)) == _LFS_POINTER:
        return UserError(
            f"{name} is only Git LFS's pointer to the model, and holds none of it.",
            "Run git lfs pull, or download the file itself from the repository's page.",
        )
    return UserError(
        f"{name} is not a model file that Fissure knows, or it is cut short.",
        f"Choose a whole {format_titles()} model.",
    )
