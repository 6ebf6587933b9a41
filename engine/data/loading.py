"""Recognises a collection of images by its content, and hands it to the right reader."""

from pathlib import Path

from fissure.engine.data.arrays import is_npz, read_npz
from fissure.engine.data.dataset import Dataset
from fissure.engine.data.folders import read_class_folders
from fissure.engine.data.idx import is_idx, read_idx
from fissure.engine.data.info import Purpose
from fissure.engine.errors import UserError
from fissure.engine.files import require_content
from fissure.engine.progress import Work


def is_data(path: Path) -> bool:
    """Whether a dropped file or folder is meant as images."""
    return path.is_dir() or is_idx(path) or is_npz(path) or path.suffix.lower() == ".npz"


def read_data(path: Path, purpose: Purpose) -> Work[Dataset]:
    require_content(path)
    if is_idx(path):
        return read_idx(path, purpose)
    if path.is_dir():
        return (yield from read_class_folders(path, purpose))
    if is_npz(path):
        return read_npz(path, purpose)
    raise UserError(
        f"{path.name} is not a collection of images that Fissure knows, or it is cut short.",
        "Choose a folder with a sub-folder for each class, IDX files, or a whole .npz file.",
    )
