"""A model with a detector beside it, in a form that can be traced and written to a file.

Its functions take any batch size, and never branch on a tensor's values.
"""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from fissure.engine.core.draws import ImageDraws
from fissure.engine.core.progress import Steps
from fissure.engine.results.columns import Columns


@dataclass(frozen=True)
class Poll:
    """Asks many variants of a network, by a loop over the rows of `tables`."""

    tables: tuple[Tensor, ...]
    ask: Callable[..., Tensor]  # the shared values and a row of each table -> classes of the images
    decide: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]  # logits, classes -> score, flagged


@dataclass(frozen=True)
class Guard:
    """`run` gives the logits, the score and the flags; with a poll, the logits and its values."""

    run: Callable[[Tensor], tuple[Tensor, ...]]
    examine: Callable[[Tensor, ImageDraws], Steps[Columns]]  # what a file must agree with
    threshold: float
    cost: float  # its operations, as a multiple of the model's
    poll: Poll | None = None
