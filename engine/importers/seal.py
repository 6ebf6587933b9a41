"""The seal in an exported file: which model it holds, and whether it has changed since.

A tool that quantises or edits a model keeps its metadata, so a checksum there would prove nothing.
The seal adds the SHA-256 of the whole file, taken with zeros in its own place.
"""

import hashlib
import mmap
import re
from dataclasses import dataclass
from pathlib import Path

from fissure.engine.core.errors import reading

CHECKSUM = "model_checksum"  # its key in the metadata
_MARK = "Fissure-seal:"
_BLANK = "0" * 64
_SEAL = re.compile(rf"{_MARK}([0-9a-f]{{64}}):([0-9a-f]{{64}})".encode())


@dataclass(frozen=True)
class Seal:
    checksum: str  # of the model
    intact: bool

    def __str__(self) -> str:
        origin = f"Fissure exported this file from the model with the checksum {self.checksum}"
        if self.intact:
            return f"{origin}, and it has not changed since."
        return f"{origin}, but it has changed since, so no report on that model covers it."


def blank_seal(checksum: str) -> str:
    """Goes into the metadata, for `sealed` to complete."""
    return f"{_MARK}{checksum}:{_BLANK}"


def sealed(content: bytes, checksum: str) -> bytes:
    blank = blank_seal(checksum)
    whole = blank.removesuffix(_BLANK) + hashlib.sha256(content).hexdigest()
    return content.replace(blank.encode(), whole.encode(), 1)


def seal_of(path: Path) -> Seal | None:
    if not path.is_file():
        return None
    with (
        reading(path, "a file"),
        path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        place = content.find(_MARK.encode())
        if place < 0 or not (found := _SEAL.match(content[place : place + 256])):
            return None
        start, end = (place + offset for offset in found.span(2))
        digest = hashlib.sha256(content[:start])
        digest.update(_BLANK.encode())
        digest.update(content[end:])
    return Seal(found[1].decode(), digest.hexdigest() == found[2].decode())
