"""Makes users' text safe to draw, and finds fonts for whatever script it is in."""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import matplotlib
from matplotlib import font_manager, ft2font

FAMILY = "DejaVu Sans"
_FOLDER = Path(matplotlib.get_data_path()) / "fonts" / "ttf"
REGULAR, BOLD = _FOLDER / "DejaVuSans.ttf", _FOLDER / "DejaVuSans-Bold.ttf"
MONOSPACED = _FOLDER / "DejaVuSansMono.ttf"

# Control characters, the ones that reverse what follows them, and those that XML forbids.
_UNDRAWABLE = re.compile(
    "[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def drawable(text: str) -> str:
    return _UNDRAWABLE.sub("\ufffd", text)


@dataclass(frozen=True)
class Fallbacks:
    """The installed fonts that draw what the bundled one cannot."""

    files: dict[str, Path]  # by family
    missing: frozenset[str]

    def legible(self, text: str) -> str:
        """A character that no font has is spelt out, since boxes would make all names alike."""
        return "".join(f"[U+{ord(c):04X}]" if c in self.missing else c for c in drawable(text))


def fallbacks_for(text: str) -> Fallbacks:
    missing = {ord(c) for c in drawable(text) if c != "\n"} - _characters(str(REGULAR))
    files: dict[str, Path] = {}
    installed = font_manager.fontManager.ttflist if missing else []
    for font in sorted(installed, key=lambda f: (f.weight != 400, "Sans" not in f.name, f.fname)):
        usable = font.style == "normal" and not font.name.replace(" ", "").startswith("LastResort")
        if missing and usable and font.name not in files and missing & _characters(font.fname):
            missing -= _characters(font.fname)
            files[font.name] = Path(font.fname)
    return Fallbacks(files, frozenset(map(chr, missing)))


@cache
def _characters(path: str) -> frozenset[int]:
    try:
        font = ft2font.FT2Font(path)
    except (OSError, RuntimeError):  # removed or damaged since it was listed
        return frozenset()
    return frozenset(font.get_charmap()) if font.scalable else frozenset()
