"""What happens when memory runs out.

A `BatchLimit` tries the same rows again in smaller batches. `shrinking` is the last resort: the
whole run begins again, with smaller batches throughout.
"""

import threading
from collections.abc import Callable, Generator
from typing import TypeVar

from fissure.engine.core.devices import is_out_of_memory

Step = TypeVar("Step")
T = TypeVar("T")

_MOST_HALVINGS = 12  # which takes the largest batch down to one image


class _Thread(threading.local):
    halvings = 0


_thread = _Thread()


class BatchLimit:
    """The largest batch that is thought to fit. It halves whenever one does not."""

    def __init__(self, size: int) -> None:
        self.size = size

    def each(
        self, count: int, work: Callable[[slice], Generator[Step, None, T]]
    ) -> Generator[Step, None, list[T]]:
        """The result of `work` for each batch of `count` rows. It must be safe to call again."""
        results, done = [], 0
        while done < count:
            rows = slice(done, min(done + self.size, count))
            try:
                results.append((yield from work(rows)))
                done = rows.stop
            except Exception as error:
                if not self.halved(error, rows.stop - rows.start):
                    raise
        return results

    def halved(self, error: Exception, tried: int) -> bool:
        """Whether a batch of that size failed for lack of memory, and a smaller one is left."""
        if not is_out_of_memory(error) or tried <= 1:
            return False
        self.size = tried // 2
        return True


def batch_rows(count: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def affordable(batch_size: int) -> int:
    return max(batch_size >> _thread.halvings, 1)


def shrinking(begin: Callable[[], Generator[Step, None, T]]) -> Generator[Step, None, T]:
    """`begin` must be safe to call again. The batches grow back when the work ends."""
    before = _thread.halvings
    try:
        while True:
            try:
                return (yield from begin())
            except Exception as error:
                if not is_out_of_memory(error) or _thread.halvings >= _MOST_HALVINGS:
                    raise
                _thread.halvings += 1
    finally:
        _thread.halvings = before
