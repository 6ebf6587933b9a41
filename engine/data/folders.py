"""A folder with one sub-folder of images for each class."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fissure.engine.data.dataset import Dataset
from fissure.engine.data.info import DataInfo, Purpose
from fissure.engine.data.pixels import RawBatch, decode
from fissure.engine.errors import UserError, reading
from fissure.engine.progress import Progress, Work

IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm"}
_NAMES_LISTED = 20


@dataclass(frozen=True)
class FileImages:
    paths: list[Path]

    def read(self, rows: np.ndarray) -> RawBatch:
        return [_content(self.paths[row]) for row in rows]


def _content(path: Path) -> bytes:
    with reading(path, "an image"):
        return path.read_bytes()


def _is_litter(path: Path) -> bool:
    return any(part.startswith(".") or part == "__MACOSX" for part in path.parts)


def read_class_folders(folder: Path, purpose: Purpose) -> Work[Dataset]:
    with reading(folder, "a folder"):
        found = sorted(p.relative_to(folder) for p in folder.rglob("*") if p.is_file())
    files = [
        path
        for path in found
        if len(path.parts) > 1 and path.suffix.lower() in IMAGE_SUFFIXES and not _is_litter(path)
    ]
    digest, shapes, good, skipped = hashlib.sha256(), set(), [], []
    for done, path in enumerate(files):
        if done % 20 == 0:
            yield Progress(done / len(files), "Reading images")
        try:
            content = (folder / path).read_bytes()
            height, width, channels = decode(content).shape
        except Exception:  # Pillow raises many types on a damaged image
            skipped.append(path.as_posix())
            continue
        digest.update(path.as_posix().encode(errors="replace") + content)
        shapes.add((channels, height, width))
        good.append(path)
    if not good:
        raise UserError(
            f"No readable images were found in sub-folders of {folder.name}.",
            "Put the images in one sub-folder for each class, named after it.",
        )
    names, labels = np.unique([path.parts[0] for path in good], return_inverse=True)
    order = interleaved(labels)
    info = DataInfo(
        name=folder.resolve().name,
        purpose=purpose,
        count=len(good),
        class_names=tuple(names.tolist()),
        numbered=False,
        shape=shapes.pop() if len(shapes) == 1 else None,
        sha256=digest.hexdigest(),
        warnings=_skipped_text(skipped),
    )
    good = [good[row] for row in order]
    raw = FileImages([folder / path for path in good])
    return Dataset(info, raw, labels[order], [path.as_posix() for path in good])


def interleaved(labels: np.ndarray) -> np.ndarray:
    """An order in which every prefix holds the classes in their overall proportions."""
    place = np.empty(len(labels))
    for label in np.unique(labels):
        rows = np.flatnonzero(labels == label)
        place[rows] = (np.arange(len(rows)) + 0.5) / len(rows)
    return np.lexsort((labels, place))


def _skipped_text(names: list[str]) -> tuple[str, ...]:
    if not names:
        return ()
    more = f" and {len(names) - _NAMES_LISTED:,} more" if len(names) > _NAMES_LISTED else ""
    return (f"Skipped as unreadable: {', '.join(names[:_NAMES_LISTED])}{more}.",)
