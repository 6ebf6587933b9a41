"""Images and labels held in arrays, in whichever of the usual layouts they come."""

import hashlib
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from fissure.engine.data.dataset import ArrayImages, Dataset
from fissure.engine.data.info import DataInfo, Purpose
from fissure.engine.data.pixels import compact
from fissure.engine.errors import UserError, reading

MOST_CLASSES = 100_000
_IMAGE_KEYS = ("images", "x", "data", "image", "arr_0")
_LABEL_KEYS = ("labels", "y", "targets", "label", "target", "arr_1")
_PARTS = {"evaluation": ("test", "val", "valid"), "training": ("train",)}


def is_npz(path: Path) -> bool:
    if not (path.is_file() and zipfile.is_zipfile(path)):
        return False
    with reading(path, "an archive"), zipfile.ZipFile(path) as archive:
        return any(name.endswith(".npy") and "/" not in name for name in archive.namelist())


def read_npz(path: Path, purpose: Purpose) -> Dataset:
    with reading(path, "a NumPy archive"), np.load(path, allow_pickle=False) as arrays:
        images = arrays[_find(arrays, _IMAGE_KEYS, purpose, path, "images")]
        labels = arrays[_find(arrays, _LABEL_KEYS, purpose, path, "labels")]
        names = arrays["class_names"].astype(str).tolist() if "class_names" in arrays else ()
    return from_arrays(path.name, images, labels, purpose, names)


def _find(
    arrays: Mapping[str, object], keys: Sequence[str], purpose: Purpose, path: Path, what: str
) -> str:
    present = {name.lower(): name for name in arrays}
    patterns = [p for part in _PARTS[purpose] for p in (f"{{}}_{part}", f"{part}_{{}}")] + ["{}"]
    for pattern in patterns:
        for key in keys:
            if pattern.format(key) in present:
                return present[pattern.format(key)]
    raise UserError(
        f"{path.name} has no array of {what}; it holds {', '.join(arrays) or 'nothing'}.",
        "Save it with arrays named images and labels.",
    )


def from_arrays(
    name: str,
    images: np.ndarray,
    labels: np.ndarray,
    purpose: Purpose,
    class_names: Sequence[str] = (),
) -> Dataset:
    images = np.ascontiguousarray(_pixel_values(name, _channels_last(name, images)))
    labels, found_names = _labels(name, labels, len(images))
    numbered = not found_names
    names = found_names or [*class_names, *map(str, range(len(class_names), labels.max() + 1))]
    if len(set(names)) < len(names):  # ImageNet itself has two cranes
        names = [n if names.count(n) == 1 else f"{n} ({i})" for i, n in enumerate(names)]
    digest = hashlib.sha256(images.data)
    digest.update(labels.tobytes() + repr((images.shape, names)).encode())
    info = DataInfo(
        name=name,
        purpose=purpose,
        count=len(images),
        class_names=tuple(names),
        numbered=numbered,
        shape=(images.shape[3], images.shape[1], images.shape[2]),
        sha256=digest.hexdigest(),
    )
    return Dataset(info, ArrayImages(images), labels)


def _channels_last(name: str, images: np.ndarray) -> np.ndarray:
    if images.ndim == 3:
        images = images[..., None]
    if images.ndim == 4 and images.size:
        if images.shape[3] in (1, 3):
            return images
        if images.shape[1] in (1, 3):
            return images.transpose(0, 2, 3, 1)
    raise UserError(
        f"The images in {name} have the shape {images.shape}, which is not a stack of pictures.",
        "Save them as N×H×W, N×H×W×C or N×C×H×W, with 1 or 3 channels.",
    )


def _pixel_values(name: str, images: np.ndarray) -> np.ndarray:
    if images.dtype == np.uint8:
        return images
    fix = "Save the pixels as 0..255 or 0..1, and give any mean and std as the model's settings."
    if images.dtype.kind not in "biuf" or not np.isfinite(images).all():
        raise UserError(f"The images in {name} hold values that are not finite numbers.", fix)
    low, high = float(images.min()), float(images.max())
    if low >= -1e-6 and high <= 1 + 1e-6:
        return compact(images.astype(np.float32).clip(0, 1))
    if low >= 0 and 16 <= high <= 255:
        return compact(images.astype(np.float32) / np.float32(255))
    raise UserError(
        f"The pixels in {name} run from {low:.3g} to {high:.3g}, so they seem to have been "
        "standardised already.",
        fix,
    )


def _labels(name: str, labels: np.ndarray, count: int) -> tuple[np.ndarray, list[str]]:
    """Class numbers, and the class names if the labels were words."""
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and labels.dtype.kind in "biuf" and np.allclose(labels.sum(1), 1):
        labels = labels.argmax(1)
    if labels.shape != (count,):
        raise UserError(
            f"{name} has {count:,} images, but its labels have the shape {labels.shape}.",
            "Give one label for each image.",
        )
    if labels.dtype.kind in "US":
        names, numbers = np.unique(labels.astype(str), return_inverse=True)
        return numbers.astype(np.int64), names.tolist()
    if (
        labels.dtype.kind not in "biuf"
        or not ((labels >= 0) & (labels < MOST_CLASSES) & (labels == np.floor(labels))).all()
    ):
        raise UserError(
            f"The labels in {name} are not class numbers.",
            f"Use whole numbers from 0 to {MOST_CLASSES - 1:,}, or class names.",
        )
    return labels.astype(np.int64), []
