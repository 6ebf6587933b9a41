"""Careful reading and writing of ordinary files."""

import hashlib
import os
import sys
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from fissure.engine.core import windows
from fissure.engine.core.errors import UserError, reading, writing
from fissure.engine.core.local_paths import note_in_use


def require_content(path: Path) -> None:
    note_in_use(path)
    if not path.exists():
        if windows.reachable(path).exists():
            raise UserError(
                f"The path of {path.name} is too long for Windows.",
                "Move it to a folder with a shorter path.",
            )
        raise UserError(f"{path} does not exist.", "Check the path.")
    if not (path.is_file() or path.is_dir()):
        raise UserError(f"{path} is not an ordinary file.", "Save its content to a file first.")
    if path.is_file() and path.stat().st_size == 0:
        raise UserError(f"{path.name} is empty.", "Copy or download it again.")


def first_bytes(path: Path, count: int = 512) -> bytes:
    with reading(path, "a file"), path.open("rb") as file:
        return file.read(count)


def sha256(path: Path) -> str:
    with reading(path, "a file"), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def safe_name(text: str) -> str:
    """Turn a user's text into one path component that is valid on every platform."""
    name = unicodedata.normalize("NFC", text).encode(errors="replace")[:120]
    return windows.valid_name(name.decode(errors="ignore").lstrip(" ."))


def require_valid_name(path: Path) -> None:
    """Windows would take `nul.html` for a device, and `12:30.html` for a hidden part of `12`."""
    if windows.IS_WINDOWS and path.name and (valid := windows.valid_name(path.name)) != path.name:
        raise UserError(
            f"Windows does not allow a file to be called {path.name}.",
            f"Choose another name, such as {valid}.",
        )


def unused_path(path: Path) -> Path:
    candidate, number = path, 1
    while candidate.exists():
        number += 1
        candidate = path.with_stem(f"{path.stem} {number}")
    return candidate


def _sync(descriptor: int) -> None:
    if sys.platform == "darwin":  # whose fsync stops at the drive's cache
        import fcntl

        with suppress(OSError):  # not every file system can do more
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def sync_file(file: BinaryIO) -> None:
    file.flush()
    _sync(file.fileno())


def sync_folder(folder: Path) -> None:
    if sys.platform == "win32":
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # some network file systems cannot sync a folder
            _sync(descriptor)
    finally:
        os.close(descriptor)


def beside(path: Path, name: str) -> Path:
    """Name a file of our own next to the user's, whose path may already be near the limit."""
    return windows.reachable(path.with_name(name))


def draft_of(path: Path) -> Path:
    return beside(path, f".{path.name}.part")


def rename_over(draft: Path, path: Path) -> None:
    windows.patiently(lambda: draft.replace(windows.reachable(path)))


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write `path` whole or not at all: to a neighbour first, synced, then renamed."""
    require_valid_name(path)
    draft = draft_of(path)
    with writing(path):
        try:
            with draft.open("w+b") as file:
                yield file
                sync_file(file)
            try:
                rename_over(draft, path)
            except PermissionError as error:
                raise UserError(
                    f"{path.name} could not be replaced.",
                    "Close any program that has it open, or choose another name.",
                ) from error
            sync_folder(path.parent)
        finally:
            with suppress(OSError):
                draft.unlink()
