"""The names of classes, from a file such as classes.txt that lies beside the images."""

import json
import re
from contextlib import suppress
from pathlib import Path

from fissure.engine.data.classes import whole_number
from fissure.engine.data.limits import MOST_CLASSES
from fissure.engine.data.listing import files_in
from fissure.engine.data.parts import words
from fissure.engine.data.tables import (
    TABLE_SUFFIXES,
    cleaned,
    first_rows,
    is_image_name,
    is_workbook,
    text_lines,
)
from fissure.engine.errors import UserError, reading

_LIST_NAMES = re.compile(
    r"(fine |imagenet )?(classes|categories|(class|label) ?(names|map|index|indices|list|to idx))"
    r"|batches meta|labels"
)
_HEADINGS = re.compile(r"(class|label|category)?[ _]?(names?)?|classes|labels", re.IGNORECASE)
_LARGEST = 2**23


def class_names_in(folder: Path, but: Path | None = None) -> dict[int, str]:
    """Empty if no file there lists classes."""
    for path in files_in(folder):
        named = _LIST_NAMES.fullmatch(" ".join(words(path.stem)))
        if named and path != but and path.suffix.lower() in (*TABLE_SUFFIXES, ".json"):
            with suppress(UserError):  # nobody asked for this file, so it cannot spoil the rest
                if path.stat().st_size <= _LARGEST and (names := read_class_list(path)):
                    return names
    return {}


def read_class_list(path: Path) -> dict[int, str]:
    """One name on each line, a table of numbers and names, or JSON. Empty for anything else."""
    with reading(path, "a list of classes"):
        lines = [] if is_workbook(path) else [cleaned(line) for line, _ in text_lines(path)]
        if path.suffix.lower() == ".json":
            names = _from_json(json.loads(" ".join(lines)))
        else:
            rows = [row.cells for row in first_rows(path, MOST_CLASSES)]
            if any(is_image_name(cell) for row in rows for cell in row):
                return {}
            names = _from_table(rows) or _from_lines(lines or [row[0] for row in rows if row])
    # Names that repeat, or that are numbers, are the labels of images.
    distinct = {name for name in names.values() if whole_number(name) is None}
    return names if 2 * len(distinct) > len(names) and min(names) >= 0 else {}


def _from_lines(lines: list[str]) -> dict[int, str]:
    names = [line.strip('"') for line in lines if line]
    if len(names) == 1:
        names = [name.strip(' "') for name in names[0].split(",")]
        if any(map(_HEADINGS.fullmatch, filter(None, names))):
            return {}  # the header of an empty table
    return dict(enumerate(names[1:] if names and _HEADINGS.fullmatch(names[0]) else names))


def _from_table(rows: list[list[str]]) -> dict[int, str]:
    has_header = bool(rows) and all(whole_number(cell) is None for cell in rows[0])
    header, body = (rows[0], rows[1:]) if has_header else ([], rows)
    width = min(map(len, body), default=0)
    numbers = [[whole_number(row[column]) for row in body] for column in range(width)]
    numeric = [
        c for c in range(width) if None not in numbers[c] and len(set(numbers[c])) == len(body)
    ]
    textual = [c for c in range(width) if None in numbers[c]]
    if not numeric or not textual:
        return {}
    if not header and numeric[0] == 0 and len({len(row) for row in body}) > 1:
        names = [" ".join(row[1:]) for row in body]  # names with spaces, cut at the spaces
    else:
        named = [c for c in textual if c < len(header) and "name" in words(header[c])]
        names = [row[(named or textual)[-1]] for row in body]
    return {n: name for n, name in zip(numbers[numeric[0]], names, strict=True) if n is not None}


def _from_json(content: object) -> dict[int, str]:
    if isinstance(content, list):
        content = dict(enumerate(content))
    if not isinstance(content, dict):
        return {}
    if all(isinstance(value, int) for value in content.values()):
        content = {number: name for name, number in content.items()}
    names = {int(n): v[-1] if isinstance(v, list) else v for n, v in content.items()}
    return names if all(isinstance(name, str) for name in names.values()) else {}
