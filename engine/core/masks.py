"""Indexing by a mask makes the CPU wait for a GPU, which must first count the rows."""

from torch import Tensor

from fissure.engine.core.devices import is_gpu


def copy_where(mask: Tensor, *pairs: tuple[Tensor, Tensor], rows: Tensor | None = None) -> None:
    """Copies the marked rows of each (target, source), without waiting for a GPU.

    `rows` gives the target's row for each row of the source, if they are not the same.
    """
    if is_gpu(mask.device):
        at = slice(None) if rows is None else rows
        for target, source in pairs:
            target[at] = source.where(mask.view(-1, *[1] * (source.ndim - 1)), target[at])
    elif len(marked := mask.nonzero()[:, 0]):  # a CPU is quicker to touch only those
        places = marked if rows is None else rows[marked]
        for target, source in pairs:
            target[places] = source[marked]
