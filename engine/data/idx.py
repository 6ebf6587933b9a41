"""The IDX files of MNIST and its relatives, plain or gzipped."""

import gzip
import math
import struct
from io import BufferedIOBase
from pathlib import Path

import numpy as np

from fissure.engine.data.arrays import from_arrays
from fissure.engine.data.dataset import Dataset
from fissure.engine.data.info import Purpose
from fissure.engine.errors import UserError, reading
from fissure.engine.files import first_bytes

_IMAGES, _LABELS = b"\0\0\x08\x03", b"\0\0\x08\x01"
_MOST_BYTES = 2**32


def _open(path: Path) -> BufferedIOBase:
    return gzip.open(path) if first_bytes(path, 2) == b"\x1f\x8b" else path.open("rb")


def _magic(path: Path) -> bytes:
    try:
        with _open(path) as file:
            return file.read(4)
    except Exception:  # any other file, readable or not, is simply no IDX file
        return b""


def _files(folder: Path, magic: bytes) -> list[Path]:
    likely = (p for p in folder.iterdir() if p.is_file() and "ubyte" in p.name.lower())
    return sorted(path for path in likely if _magic(path) == magic)


def _home(folder: Path) -> Path:
    """torchvision keeps the files in a folder called raw."""
    return folder / "raw" if (folder / "raw").is_dir() else folder


def is_idx(path: Path) -> bool:
    if path.is_dir():
        return bool(_files(_home(path), _IMAGES))
    return _magic(path) in (_IMAGES, _LABELS)


def read_idx(path: Path, purpose: Purpose) -> Dataset:
    name = path.name
    if path.is_dir():
        name = f"{path.resolve().name} ({'train' if purpose == 'training' else 'test'})"
        path = _part(_home(path), purpose)
    images, labels = _pair(path)
    return from_arrays(name, _array(images), _array(labels), purpose)


def _part(folder: Path, purpose: Purpose) -> Path:
    training = purpose == "training"
    found = [p for p in _files(folder, _IMAGES) if ("train" in p.name.lower()) == training]
    if len({path.name.removesuffix(".gz") for path in found}) != 1:
        raise UserError(
            f"{folder.name} holds {len(found) or 'no'} IDX files of "
            f"{'training' if training else 'test'} images.",
            "Choose the file of images itself.",
        )
    return found[0]


def _pair(path: Path) -> tuple[Path, Path]:
    """The files of images and labels, given either."""
    has_images = _magic(path) == _IMAGES
    swaps = [("images", "labels"), ("idx3", "idx1")]
    name = path.name.removesuffix(".gz")
    for of_images, of_labels in swaps:
        name = name.replace(*((of_images, of_labels) if has_images else (of_labels, of_images)))
    for other in (path.with_name(name), path.with_name(name + ".gz")):
        if other.is_file() and _magic(other) == (_LABELS if has_images else _IMAGES):
            return (path, other) if has_images else (other, path)
    raise UserError(
        f"The {'labels' if has_images else 'images'} that go with {path.name} were not found.",
        "Put both files in one folder, with names that differ only in 'images' and 'labels'.",
    )


def _array(path: Path) -> np.ndarray:
    with reading(path, "an IDX file"), _open(path) as file:
        rank = file.read(4)[3]
        shape = struct.unpack(f">{rank}I", file.read(4 * rank))
        size = math.prod(shape)
        if size > _MOST_BYTES:
            raise ValueError("it declares more than 4 GB of content")
        content = file.read(size)
        if len(content) < size or file.read(1):
            raise ValueError("its length is not the one that it declares")
    return np.frombuffer(content, np.uint8).reshape(shape)
