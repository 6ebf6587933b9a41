"""Users' names and values, made fit to be quoted in a one-line message."""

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
