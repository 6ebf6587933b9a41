"""A file that names a model's outputs, as people save one."""

import ast
import json
import re
from contextlib import suppress
from pathlib import Path

from fissure.engine.data.class_lists import read_class_list
from fissure.engine.data.tables import TABLE_SUFFIXES, cleaned, is_table, is_workbook, text_lines
from fissure.engine.errors import UserError, reading
from fissure.engine.files import require_content

_LARGEST = 2**23
_LIST_KEYS = "id2label label_names class_names classes labels names categories label2id".split()
_LIST_KEYS += ["class_to_idx", "class_indices", "idx_to_class"]
_NAME_KEYS = ("name", "class_name", "display_name", "label", "class")
_NUMBER_KEYS = ("index", "id", "idx", "class_id")
_NUMBERED = re.compile(r"(\d+)\s*[:=.)]\s*(\D.*|\d+\D.*)")
_REMARK = re.compile("```|# |// ")
_NUMBERED_ROW = re.compile(r'(\d+)[,;|]"?(.+?)"?')
_SYNSET_FIRST = re.compile(r"n\d{8}[\s,;:]+(.+)")
_FIX = "Write one name on each line, in the order of the model's outputs."


def read_class_names(path: Path) -> tuple[str, ...]:
    """From lines of text, a table, JSON, or a list or dict as Python prints it."""
    require_content(path)
    small = path.is_file() and path.stat().st_size <= _LARGEST
    if not small or not (path.suffix.lower() in TABLE_SUFFIXES or is_table(path)):
        raise UserError(f"{path.name} is not a list of class names.", _FIX)
    with reading(path, "a list of class names"):
        lines = [] if is_workbook(path) else [cleaned(line) for line, _ in text_lines(path)]
        lines = [line for line in lines if line and not _REMARK.match(line)]
        if re.match(r"(\w+ ?= ?)?[\[{]", "".join(lines[:1])):
            names = _from_structure(_structure("\n".join(lines)))
        elif lines and all(line.isdecimal() for line in lines):
            names = dict(enumerate(lines))
        elif lines and all(found := [_NUMBERED.fullmatch(line) for line in lines]):
            names = _once([(int(match[1]), match[2].strip("'\", ")) for match in found if match])
        else:
            names = read_class_list(path)
    return _in_order(path, _below_titles(names))


def _below_titles(names: dict[int, str]) -> dict[int, str]:
    """A table under a title looks like a plain list whose later names all start with numbers."""
    rows = [_NUMBERED_ROW.fullmatch(name) for name in names.values()]
    body = [(int(row[1]), row[2]) for row in rows if row]
    return _once(body) if len(body) > 1 and all(rows[-len(body) :]) else names


def _structure(text: str) -> object:
    text = re.sub(r"^\w+ ?= ?", "", text)
    with suppress(ValueError):
        return json.loads(text, strict=False)
    return ast.literal_eval(text)


def _from_structure(content: object) -> dict[int, str]:
    if isinstance(content, dict):
        inner = (content.get(key) for key in _LIST_KEYS)
        content = next((part for part in inner if isinstance(part, dict | list)), content)
    if isinstance(content, list):
        return _once([(_field(e, _NUMBER_KEYS, at), _name(e)) for at, e in enumerate(content)])
    if not isinstance(content, dict):
        return {}
    if all(str(key).strip().isdecimal() for key in content) and not all(
        isinstance(value, int) for value in content.values()
    ):
        return _once([(int(number), _name(entry)) for number, entry in content.items()])
    if all(str(value).strip().isdecimal() for value in content.values()):
        return _once([(int(number), str(name)) for name, number in content.items()])
    return {}


def _field(entry: object, keys: tuple[str, ...], default: int) -> int:
    given = (entry.get(key) for key in keys) if isinstance(entry, dict) else ()
    return next((int(str(value)) for value in given if str(value).isdecimal()), default)


def _name(entry: object) -> str:
    if isinstance(entry, dict):
        entry = next((entry[key] for key in _NAME_KEYS if isinstance(entry.get(key), str)), None)
    elif isinstance(entry, list | tuple) and entry:
        entry = entry[-1]  # after an id, as in Keras' index of ImageNet
    if not isinstance(entry, str | int):
        raise ValueError("one of its entries is not a name")
    return str(entry)


def _once(pairs: list[tuple[int, str]]) -> dict[int, str]:
    names = dict(pairs)
    return names if len(names) == len(pairs) else {}


def _in_order(path: Path, names: dict[int, str]) -> tuple[str, ...]:
    if len(names) < 2 or not all(name.strip() for name in names.values()):
        raise UserError(f"{path.name} does not give one name for each class.", _FIX)
    first = int(min(names) == 1)
    if missing := set(range(first, first + len(names))) - set(names):
        raise UserError(f"{path.name} has no name for class {min(missing)}.", _FIX)
    ordered = [cleaned(names[number]) for number in sorted(names)]
    return tuple(found[1] if (found := _SYNSET_FIRST.fullmatch(n)) else n for n in ordered)
