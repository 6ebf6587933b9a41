"""Names, counts and shares, made fit to stand in a sentence."""

import math
from collections.abc import Iterable

_MOST_LISTED = 20


def printable(text: str) -> str:
    """Replace control characters, and the surrogates of a file name that could not be decoded."""
    decoded = text.encode(errors="surrogateescape").decode(errors="replace")
    return "".join(" " if c < " " or "\x7f" <= c <= "\x9f" else c for c in decoded)


def quoted(text: str) -> str:
    return f"“{printable(text if len(text) <= 80 else text[:79] + '…')}”"


def listed(names: Iterable[str]) -> str:
    every = list(names)
    more = f" and {len(every) - _MOST_LISTED:,} more" if len(every) > _MOST_LISTED else ""
    return ", ".join(printable(name[:200]) for name in every[:_MOST_LISTED]) + more


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def joined(words: list[str], joint: str = "and") -> str:
    return f"{', '.join(words[:-1])} {joint} {words[-1]}" if words[1:] else "".join(words)


def how_sure(confidence: float) -> str:
    return "over 99% sure" if confidence >= 0.995 else f"{confidence:.0%} sure"


def percent(fraction: float) -> str:
    """For a sentence. One decimal, or two where a stated share has them or one would look whole.

    So 89.96% is never said to miss 90% as "90%", and nothing is 0% or 100% that is not.
    """
    if 0 < fraction < 0.00005 or 0.99995 <= fraction < 1:
        return "<0.01%" if fraction < 0.5 else ">99.99%"
    value = 100 * fraction
    needs_two = math.isclose(value, round(value, 2)) or round(value, 1) % 1 == 0
    return f"{value:.{2 if needs_two else 1}f}".rstrip("0").rstrip(".") + "%"


def aligned_percent(fraction: float) -> str:
    """For a headline or a cell, which stands beside its like: always with one decimal."""
    if 0 < fraction < 0.0005 or 0.9995 <= fraction < 1:
        return "<0.1%" if fraction < 0.5 else ">99.9%"
    return f"{fraction:.1%}"
