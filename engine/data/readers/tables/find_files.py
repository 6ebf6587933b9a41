"""Finds the files that a table names. It looks only inside the table's own folder."""

import os
import re
import unicodedata
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from fissure.engine.data.formats import unread_format
from fissure.engine.data.readers.classes import parse_integer
from fissure.engine.data.readers.listing import Folder
from fissure.engine.data.readers.tables.cells import cleaned, is_image_name


def path_components(cell: str) -> list[str]:
    return [component for component in re.split(r"[/\\]", cell) if component not in ("", ".")]


def file_at(root: Path, cell: str, listings: dict[Path, set[str]]) -> Path | None:
    """Find the file of just that spelling, though Windows and macOS would open it in any case."""
    components = path_components(cell)
    if not components or ".." in components or ":" in components[0]:
        return None
    path = root
    for component in components:
        with suppress(OSError, ValueError):
            if path not in listings:
                listings[path] = set(os.listdir(path))  # noqa: PTH208
            if component not in listings[path]:
                return None
        path /= component
    return path if os.path.isfile(path) else None  # noqa: PTH113  (never raises)


def _key(name: str) -> str:
    """Normalise a name: spreadsheets turn 007 into 7, and systems differ in case and accents."""
    number = parse_integer(name)
    return unicodedata.normalize("NFC", cleaned(name).casefold()) if number is None else str(number)


class FileIndex:
    """For paths that were written elsewhere, or that leave out the folder or the extension."""

    def __init__(self, folder: Folder) -> None:
        self._root = folder.path
        self._by_name: dict[str, list[Path]] = defaultdict(list)
        self._by_ending: dict[tuple[str, str], list[Path]] = defaultdict(list)
        for path in folder.all_images():
            for name in {_key(path.name), _key(path.stem)}:
                self._by_name[name].append(path)
                self._by_ending[_key(path.parent.name), name].append(path)

    def knows(self, cell: str) -> bool:
        return any(_key(name) in self._by_name for name in path_components(cell)[-1:])

    def matches(self, cell: str) -> list[Path]:
        """Return the files whose paths end as the cell does, for the most steps."""
        components = [_key(component) for component in path_components(cell)]
        if not components or ".." in components:
            return []
        found = (
            self._by_ending.get((components[-2], components[-1]), []) if len(components) > 1 else []
        )
        # If the folder that it names is here, a namesake in another folder is another image.
        if not found and (len(components) == 1 or not self._is_here(cell)):
            found = self._by_name.get(components[-1], [])
        shared = [self._shared_components(path, components) for path in found]
        most = max(shared, default=0)
        found = [path for path, count in zip(found, shared, strict=True) if count == most]
        name = path_components(cell)[-1]
        exact = [p for p in found if name == (p.name if is_image_name(name) else p.stem)]
        found = exact or found
        # A camera that shoots raw and JPEG gives both files one name.
        return [path for path in found if not unread_format(path.name)] or found

    def _is_here(self, cell: str) -> bool:
        components = path_components(cell)[:-1]
        return ":" not in components[0] and os.path.isdir(self._root.joinpath(*components))  # noqa: PTH112

    @staticmethod
    def _shared_components(path: Path, components: list[str]) -> int:
        pairs = zip(reversed(path.parent.parts), reversed(components[:-1]), strict=False)
        return next((n for n, (a, b) in enumerate(pairs) if _key(a) != b), len(components))
