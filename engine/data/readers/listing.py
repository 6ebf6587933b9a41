"""What a folder holds, without junk files and without going round in circles."""

import os
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from fissure.engine.core import windows
from fissure.engine.core.errors import reading
from fissure.engine.core.progress import Progress, Work
from fissure.engine.data import limits
from fissure.engine.data.decoding import is_image
from fissure.engine.data.formats import IMAGE_SUFFIXES

_JUNK = {
    "__macosx",
    "__pycache__",
    "thumbs.db",
    "desktop.ini",
    "@eadir",
    "$recycle.bin",
    "dicomdir",
}
_NEVER_IMAGES = (".txt", ".xml", ".json", ".csv", ".npy")


def is_junk(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in _JUNK


def _is_meant_as_image(path: Path) -> bool:
    """By its name, so that a damaged one is reported; failing that, by its content."""
    suffix = path.suffix.lower()
    return suffix in IMAGE_SUFFIXES or (suffix not in _NEVER_IMAGES and is_image(path))


@dataclass(eq=False)
class Folder:
    path: Path
    images: list[Path] = field(default_factory=list)
    others: list[Path] = field(default_factory=list)  # the files that are no images
    folders: list["Folder"] = field(default_factory=list)
    title: str = ""  # of a split that is gathered from several folders, and so has no path

    @property
    def name(self) -> str:
        return self.title or self.path.name

    def all_images(self) -> Iterator[Path]:
        yield from self.images
        for folder in self.folders:
            yield from folder.all_images()

    def all_folders(self) -> Iterator["Folder"]:
        yield self
        for folder in self.folders:
            yield from folder.all_folders()

    @cached_property
    def image_count(self) -> int:
        return len(self.images) + sum(folder.image_count for folder in self.folders)

    @property
    def is_empty(self) -> bool:
        return not (self.images or self.others or self.folders)


def _entries(folder: Path) -> list[Path]:
    with reading(folder, "a folder"):
        return [folder / name for name in sorted(os.listdir(folder)) if not is_junk(name)]  # noqa: PTH208


def files_in(folder: Path) -> list[Path]:
    return [path for path in _entries(folder) if os.path.isfile(path)]  # noqa: PTH113


def folder_name(path: Path) -> str:
    return path.resolve().name or str(path)


def walk(path: Path) -> Work[Folder]:
    """Links are followed, but only to folders that are not reached in any other way."""
    root, name, count = Folder(path), folder_name(path), 0
    seen = {path.resolve(), *path.resolve().parents}
    waiting = deque([(root, 0)])
    links: deque[tuple[Folder, Path, int]] = deque()

    def enter(parent: Folder, inner: Path, depth: int) -> None:
        if (real := inner.resolve()) not in seen:
            limits.check_depth(name, depth)
            seen.add(real)
            parent.folders.append(Folder(inner))
            waiting.append((parent.folders[-1], depth))

    while waiting or links:
        if not waiting:
            enter(*links.popleft())
            continue
        folder, depth = waiting.popleft()
        for entry in _entries(folder.path):
            if windows.is_too_long(entry) and path != windows.unlimited(path):
                return (yield from walk(windows.unlimited(path)))  # or it would go unseen
            if count % 500 == 0:
                yield Progress(0, "Looking for images")
            count += 1
            limits.check_count(name, count, "files")
            with reading(entry, "a file"):
                if entry.is_file():
                    (folder.images if _is_meant_as_image(entry) else folder.others).append(entry)
                elif entry.is_dir() and entry.is_symlink():
                    links.append((folder, entry, depth + 1))
                elif entry.is_dir():
                    enter(folder, entry, depth + 1)
                elif entry.is_symlink() and entry.suffix.lower() in IMAGE_SUFFIXES:
                    folder.images.append(entry)  # it leads nowhere, and is reported as skipped
    return root
