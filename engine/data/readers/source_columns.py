"""What came with the images besides their labels, such as the day or the camera, as columns."""

import itertools
import re
from collections.abc import Sequence

import numpy as np

from fissure.engine.core.local_paths import without_paths
from fissure.engine.core.wording import listed, printable
from fissure.engine.data.readers.classes import BLANKS
from fissure.engine.data.readers.split_names import words
from fissure.engine.results.columns import SOURCE_PREFIX, Columns

_MOST_COLUMNS = 50
_LONGEST_TEXT = 100
_NUMBER = re.compile(r"[+-]?(0|[1-9]\d{0,14})([.,]\d+)?([eE][+-]\d\d?)?")  # 007 is a code
_THOUSANDS = re.compile(r"[^,]*(,\d{3})?")  # 1,250 could be either, unless 12,5 stands beside it
_GROUPED = {
    ",": re.compile(r"[+-]?\d{1,3}(,\d{3})*\.\d+"),
    ".": re.compile(r"[+-]?\d{1,3}(\.\d{3})*,\d+"),
    " ": re.compile(r"[+-]?\d{1,3}( \d{3})*[.,]\d+"),
}
_PERSONAL = re.compile(
    r"patient|\b(mrn|ssn|dob|accession|birth\w*|geburt\w*|e ?mail|address|phone (number|no)"
    r"|(first|last|full|family|given|sur|user|person|subject) ?name|subject id|physician|author"
    r"|photographer|gps\w*|lat|lon|lng|latitude|longitude|(study|series|instance) ?(uid|id))\b"
)
_ABSOLUTE_PATH = re.compile(r"[A-Za-z]:[/\\]|\\\\\w|/[^/]+/|~[/\\]|file:")


def source_columns(
    origin: str, given: Sequence[tuple[str, Sequence[str]]]
) -> tuple[Columns, tuple[str, ...]]:
    """Make columns from headings and their cells. Also return notes on which are kept."""
    columns: Columns = {}
    kept, personal, surplus = [], [], []
    for heading, cells in given:
        if not any(cells):
            continue
        if _PERSONAL.search(" ".join(words(heading))) or any(map(_ABSOLUTE_PATH.match, cells)):
            personal.append(heading)
        elif len(columns) == _MOST_COLUMNS:
            surplus.append(heading)
        else:
            columns[_free_name(heading, columns)] = _values(_ungrouped(cells))
            kept.append(heading)
    notes = {
        f"Kept from {origin}, to filter and export by": kept,
        f"Not kept from {origin}, since they may identify a person": personal,
        f"Not kept from {origin}, past the limit of {_MOST_COLUMNS} columns": surplus,
    }
    return columns, tuple(f"{text}: {listed(names)}." for text, names in notes.items() if names)


def is_about_columns(note: str) -> bool:
    """Whether it is one of the notes of `source_columns`, which assume nothing."""
    return note.startswith(("Kept from ", "Not kept from "))


def _free_name(heading: str, taken: Columns) -> str:
    name = SOURCE_PREFIX + ("_".join(words(heading))[:40] or "column")
    tries = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
    return next(name for name in tries if name not in taken and name != f"{SOURCE_PREFIX}file")


def _ungrouped(cells: Sequence[str]) -> Sequence[str]:
    """Without the marks between thousands, if every cell has them in one unmistakable way."""
    filled = {cell for cell in set(cells) if cell.lower() not in BLANKS}
    for mark, pattern in _GROUPED.items():
        if all(map(pattern.fullmatch, filled)):
            return [cell.replace(mark, "") for cell in cells]
    return cells


def _values(cells: Sequence[str]) -> np.ndarray:
    filled = {cell for cell in set(cells) if cell.lower() not in BLANKS}
    ambiguous = any("," in cell for cell in filled) and all(map(_THOUSANDS.fullmatch, filled))
    if ambiguous or not (filled and all(map(_NUMBER.fullmatch, filled))):
        texts = {cell: printable(without_paths(cell)[:_LONGEST_TEXT]) for cell in set(cells)}
        return np.array([texts[cell] for cell in cells])
    numbers = np.array(
        [float(cell.replace(",", ".")) if cell in filled else np.nan for cell in cells]
    )
    whole = ((numbers == np.floor(numbers)) & (np.abs(numbers) < 2**53)).all()
    return numbers.astype(np.int64) if whole else numbers
