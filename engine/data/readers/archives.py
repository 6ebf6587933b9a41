"""Zip and tar archives, unpacked into a temporary folder that no member can leave."""

import re
import shutil
import stat
import tarfile
import tempfile
import weakref
import zipfile
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from fissure.engine.core import windows
from fissure.engine.core.errors import UserError, reading, writing
from fissure.engine.core.files import first_bytes
from fissure.engine.core.progress import Progress, Work
from fissure.engine.core.wording import quoted
from fissure.engine.data import limits
from fissure.engine.data.dataset import Dataset, RawImages
from fissure.engine.data.pixels import RawBatch
from fissure.engine.data.readers.arrays.buffers import CHUNK_BYTES
from fissure.engine.data.readers.listing import is_junk

_ENCRYPTED, _UTF8_NAME = 0x1, 0x800


class UnpackedArchive:
    """A temporary folder that lasts as long as this object."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="fissure-"))
        whole = windows.unlimited(self.path)
        self.remove = weakref.finalize(self, shutil.rmtree, whole, ignore_errors=True)

    def holding(self, dataset: Dataset) -> Dataset:
        """Return a data set that was read from this folder, and now keeps it in being."""
        return replace(dataset, raw=_UnpackedImages(dataset.raw, self))


@dataclass(frozen=True)
class _UnpackedImages:
    images: RawImages
    folder: UnpackedArchive

    def read(self, rows: np.ndarray) -> RawBatch:
        return self.images.read(rows)


@dataclass(frozen=True)
class _ArchiveMember:
    name: str
    size: int
    open: Callable[[], IO[bytes] | None] | None  # None for a folder
    fraction: float


def _is_zip(path: Path) -> bool:
    return first_bytes(path, 2) == b"PK"


def is_archive(path: Path) -> bool:
    if _is_zip(path):
        return zipfile.is_zipfile(path)
    try:
        with tarfile.open(path) as archive:
            return archive.next() is not None
    except Exception:  # each kind of compression fails in its own way on another file
        return False


def _members(path: Path) -> Generator[_ArchiveMember, None, None]:
    """Yield the files and folders, within the limits. Links and devices are left out."""
    return _zip_members(path) if _is_zip(path) else _tar_members(path)


def _check_totals(path: Path, size: int, count: int) -> None:
    limits.check_expansion(path.name, size, path.stat().st_size)
    limits.check_count(path.name, count, "files")


def _zip_members(path: Path) -> Generator[_ArchiveMember, None, None]:
    with zipfile.ZipFile(path) as archive:
        entries = archive.infolist()
        _check_totals(path, sum(entry.file_size for entry in entries), len(entries))
        for done, entry in enumerate(entries):
            if entry.flag_bits & _ENCRYPTED:
                raise UserError(
                    f"{path.name} is locked with a password.", "Unpack it, and choose the folder."
                )
            name = entry.filename
            if not entry.flag_bits & _UTF8_NAME:  # macOS writes UTF-8 without saying so
                with suppress(UnicodeError):
                    name = name.encode("cp437").decode()
            if not stat.S_ISLNK(entry.external_attr >> 16):
                content = None if name.endswith(("/", "\\")) else partial(archive.open, entry)
                yield _ArchiveMember(name, entry.file_size, content, done / len(entries))


def _tar_members(path: Path) -> Generator[_ArchiveMember, None, None]:
    with path.open("rb") as file, tarfile.open(fileobj=file) as archive:
        size = 0
        for count, entry in enumerate(archive, 1):
            size += entry.size
            _check_totals(path, size, count)
            if entry.isfile() or entry.isdir():
                content = partial(archive.extractfile, entry) if entry.isfile() else None
                yield _ArchiveMember(
                    entry.name, entry.size, content, file.tell() / path.stat().st_size
                )
        # tarfile takes a damaged header for the end, and stops short of the checksum.
        archive.fileobj.seek(archive.offset)
        ending = archive.fileobj.read(CHUNK_BYTES)
        if not ending or ending[: tarfile.BLOCKSIZE].strip(b"\0"):
            raise ValueError("it does not end as an archive should")


def member_names(path: Path, most: int = limits.MOST_FILES) -> list[str]:
    """Return the files in an archive, without junk files."""
    names: list[str] = []
    with reading(path, "an archive"), closing(_members(path)) as members:
        for member in members:
            if member.open and (components := _safe_components(path, member.name)):
                names.append("/".join(components))
            if len(names) >= most:
                break
    return names


def _safe_components(path: Path, name: str) -> list[str]:
    """Split a member's path, refusing one that leads outside. Junk files give nothing."""
    components = [component for component in re.split(r"[/\\]", name) if component not in ("", ".")]
    if ".." in components or (re.match(r"[/\\]|[A-Za-z]:[/\\]", name) and components):
        raise UserError(
            f"{path.name} holds a path that leads out of it: {quoted(name)}.",
            "Ask its sender for an archive whose paths stay inside it.",
        )
    limits.check_depth(path.name, len(components) - 1)
    if any(map(is_junk, components)):
        return []
    return [*map(windows.valid_name, components)] if windows.IS_WINDOWS else components


def unpack(path: Path, into: Path) -> Work[None]:
    with reading(path, "an archive"), closing(_members(path)) as members:
        for member in members:
            if not (components := _safe_components(path, member.name)):
                continue
            target = windows.reachable(into.joinpath(*components))
            (target.parent if member.open else target).mkdir(parents=True, exist_ok=True)
            if not member.open or not (source := member.open()):
                continue
            if target.exists():
                raise UserError(
                    f"{path.name} holds two files called {quoted(member.name)}.",
                    "Unpack it, keep the right one, and choose the folder.",
                )
            limits.check_room(path.name, member.size)
            with source, target.open("xb") as file:
                while chunk := source.read(CHUNK_BYTES):
                    with writing(into):
                        file.write(chunk)
                    yield Progress(member.fraction, f"Unpacking {path.name}")
