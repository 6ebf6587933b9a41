"""Windows' rules for files: its names, its limit on paths, and its hold on what is open."""

import ntpath
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

IS_WINDOWS = sys.platform == "win32"

_FORBIDDEN = re.compile(r'[<>:"/\\|?*\x00-\x1f]')
_DEVICE = re.compile(r"(con|conin\$|conout\$|prn|aux|nul|(com|lpt)[\d¹²³]) *(\.|$)", re.IGNORECASE)
_LONGEST_PATH = 247  # that of a folder; a file's may have 12 characters more
_PREFIX = re.compile(r"\\{2,}\?\\+(UNC(\\+))?")  # also as `repr` and JSON double it
_PAUSES = (0.01, 0.02, 0.05, 0.1, 0.3, 0.5)  # seconds


def valid_name(name: str) -> str:
    """Return the nearest name that Windows allows a file."""
    name = _FORBIDDEN.sub("_", name).rstrip(" .") or "_"
    return f"_{name}" if _DEVICE.match(name) else name


def is_too_long(path: Path, room: int = 0) -> bool:
    """Windows takes a longer path for one that does not exist, unless it was set up otherwise."""
    if not IS_WINDOWS:
        return False
    length = len(ntpath.abspath(path).encode("utf-16-le", "replace")) // 2
    return length + room > _LONGEST_PATH


def with_prefix(path: str) -> str:
    """Spell an absolute path in the form that has no limit."""
    if path.startswith(("\\\\?\\", "\\\\.\\")):
        return path
    return f"\\\\?\\UNC{path[1:]}" if path.startswith("\\\\") else f"\\\\?\\{path}"


def without_prefixes(text: str) -> str:
    return _PREFIX.sub(lambda found: 2 * (found[2] or ""), text)


def unlimited(path: Path) -> Path:
    return Path(with_prefix(ntpath.abspath(path))) if IS_WINDOWS else path


def reachable(path: Path, room: int = 0) -> Path:
    """Return the path in a form that works even with `room` more characters."""
    return unlimited(path) if is_too_long(path, room) else path


def patiently(action: Callable[[], T]) -> T:
    """A virus scanner or an indexer opens each new file for a moment, and so blocks its use."""
    for pause in _PAUSES if IS_WINDOWS else ():
        try:
            return action()
        except PermissionError:
            time.sleep(pause)
    return action()
