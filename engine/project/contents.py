"""The records of a project by key, wherever each one lies."""

import json
import secrets
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from fissure.engine.core.errors import DamagedProject
from fissure.engine.core.records import Record, to_json
from fissure.engine.jobs.run_info import id_order

DELETED = "deleted"  # a record of that name hides its run or model

_ESSENTIAL = ("info", "network", "images")
_ANNOTATIONS = ("label", "marks", DELETED)
_OWNERS = {"runs": "run", "models": "model", "data": "images"}
_OTHER_OWNERS = {"shared": "the answers that runs share", "chosen": "the window's set-up"}


class StoredRecord(Protocol):
    @property
    def stamp(self) -> int:
        """A random number that tells this commit of its key from any other."""

    @property
    def lost(self) -> bool:
        """Whether only its key is left, after a rescue."""

    def json(self) -> bytes: ...

    def names(self) -> list[str]: ...

    def array(self, name: str, rows: slice | np.ndarray | None = None) -> np.ndarray: ...


Contents = dict[str, StoredRecord]


def new_stamp() -> int:
    return secrets.randbits(32) + 1


@dataclass(frozen=True, eq=False)
class NewRecord:
    """A record that is not in a file yet."""

    record: Record
    lost: bool = False
    stamp: int = field(default_factory=new_stamp)

    def json(self) -> bytes:
        return to_json(self.record.meta)

    def names(self) -> list[str]:
        return list(self.record.arrays)

    def array(self, name: str, rows: slice | np.ndarray | None = None) -> np.ndarray:
        array = self.record.arrays[name]
        return array if rows is None else array[rows]


def item_of(key: str) -> str:
    """Name the records that are of use only together: a run, a model, data, or a cached answer."""
    parts = key.split("/")
    stands_alone = parts[-1] in _ANNOTATIONS or (
        parts[0] in ("models", "data") and len(parts) > 2 and parts[2] not in _ESSENTIAL
    )
    return key if stands_alone else "/".join(parts[:2])


def is_bulk(key: str) -> bool:
    """Say whether a record holds a part of a model's network, or imported images."""
    return key.split("/")[2:3] in (["network"], ["images"]) and key.startswith(("models", "data"))


def is_review(key: str) -> bool:
    """Say whether a record holds a reviewer's edits to labels."""
    return key.startswith("data/") and key.split("/")[2:] == ["edits"]


def owner_of(key: str, contents: Mapping[str, StoredRecord]) -> str:
    """Name the images, model or run that a record belongs to, as the user knows them."""
    branch, id, *_ = *key.split("/"), ""
    if branch not in _OWNERS:
        return _OTHER_OWNERS.get(branch, "the project's history")
    try:
        stored = json.loads(contents[f"{branch}/{id}/info"].json())
        info = stored.get("info", stored)
        if branch == "runs":
            return f"run {id}, {info['method']}"
        if is_review(key):
            return f"the label review of “{info['name']}”"
        return f"the {_OWNERS[branch]} “{info['name']}”"
    except (DamagedProject, OSError, KeyError, ValueError):  # its name may be damaged too
        return f"{_OWNERS[branch]} {id}"


def described(key: str, contents: Mapping[str, StoredRecord]) -> str:
    return f"a part of {owner_of(key, contents)} (record {key})"


def run_numbers(keys: Iterable[str]) -> set[int]:
    names = (key.split("/")[1] for key in keys if key.startswith("runs/"))
    return {int(name) for name in names if name.isdecimal()}


def stamp_sums(contents: Mapping[str, StoredRecord]) -> Counter[str]:
    """Sum the stamps of each item. A record that is missing or out of date changes its sum."""
    sums: Counter[str] = Counter()
    for key, record in contents.items():
        sums[item_of(key)] += record.stamp
    return sums


def incomplete_items(contents: Mapping[str, StoredRecord], expected: Mapping[str, int]) -> set[str]:
    found = stamp_sums(contents)
    return {item for item, total in expected.items() if found[item] != total}


def in_writing_order(keys: Iterable[str]) -> list[str]:
    """Put first what the rest depends on, since a file that is cut short loses its end."""
    branches = ("models", "data", "shared", "runs")

    def place(key: str) -> tuple[int, list[tuple[int, str]], str]:
        branch, name, *_ = *key.split("/"), ""
        rank = branches.index(branch) if branch in branches else len(branches)
        return rank, id_order(name) if name[:1].isdecimal() else [], key

    return sorted(keys, key=place)


def as_stored(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind == "U":
        array = np.char.encode(array, "utf-8", "replace")
    if array.dtype.kind not in "biufS":
        raise TypeError(f"An array of {array.dtype} cannot be stored")
    return np.asarray(array, order="C")


def as_used(array: np.ndarray) -> np.ndarray:
    return np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array
