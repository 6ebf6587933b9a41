"""Rewrites every text of a report or a block, for readers who should not see some of it."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")

_ASIDE = re.compile(r" \((?:(?:--[a-z]|`fissure )[^()]*|[^()]* on the command line)\)")


def with_texts(content: T, rewrite: Callable[[str], str]) -> T:
    def fields(names: tuple[str, ...]) -> dict[str, Any]:
        return {name: with_texts(getattr(content, name), rewrite) for name in names}

    value: Any = content
    if type(value) is str:
        value = rewrite(value)
    elif type(value) in (list, tuple):
        value = type(value)(with_texts(part, rewrite) for part in value)
    elif isinstance(value, msgspec.Struct):
        value = msgspec.structs.replace(value, **fields(value.__struct_fields__))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = dataclasses.replace(
            value, **fields(tuple(field.name for field in dataclasses.fields(value)))
        )
    return value


def without_flags(content: T) -> T:
    """Drops asides such as "(--size on the command line)", which only a terminal's user needs.

    A message may name a flag, a command or a `key=value` only in such an aside.
    """
    return with_texts(content, lambda text: _ASIDE.sub("", text))
