"""Square is a random search that changes one square at a time, and needs only the model's scores.

Andriushchenko, Croce, Flammarion and Hein, "Square Attack: a Query-Efficient Black-Box Adversarial
Attack via Random Search" (2020, arXiv:1912.00049).
"""

import bisect
import math
from dataclasses import dataclass
from typing import Annotated, ClassVar

import torch
from torch import Tensor

from fissure.engine.core.devices import is_gpu
from fissure.engine.core.masks import copy_where
from fissure.engine.core.progress import Steps
from fissure.engine.jobs.params import About
from fissure.engine.methods.attacks.base import attack, several_passes
from fissure.engine.methods.attacks.ensemble.params import (
    QUERIES,
    FixedBudgetParams,
    PassesKey,
)
from fissure.engine.methods.attacks.ensemble.state import AttackState
from fissure.engine.methods.attacks.judge import Judge
from fissure.engine.methods.attacks.sizing import SizedParams
from fissure.engine.methods.attacks.square.moves import L2Moves, LinfMoves

_FIRST_AREA = 0.8
_PASSES_PER_SIFT = 10  # each sift waits for a GPU
_HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)


@dataclass(frozen=True, kw_only=True)
class SquareParams(SizedParams, FixedBudgetParams):
    queries: Annotated[
        int | None,
        About(
            "Queries",
            "How often it may ask the model about one image. Auto is 5,000, or far fewer for a "
            "costly model.",
            low=1,
            high=1_000_000,
        ),
    ] = None
    passes: PassesKey = 1

    full_effort: ClassVar = {"queries": QUERIES}
    on_resnet18: ClassVar = {"queries": 60}


@attack(
    "square",
    "Square",
    "Tries random squares and keeps those that help. It needs no gradients, so hiding them does "
    "not stop it.",
    SquareParams,
    paper='Andriushchenko, Croce, Flammarion and Hein, "Square Attack: a Query-Efficient Black-Box '
    'Adversarial Attack via Random Search"',
    needs=(),
    rank=60,
    shard_size=several_passes,
)
def square(judge: Judge, params: SquareParams) -> Steps[None]:
    assert params.queries
    state = AttackState(judge)
    state.use_eot(params.passes)
    yield from search_squares(state, state.standing(), range(params.queries))
    yield from state.submit_closest()


def square_side(iteration: int, height: int, width: int) -> int:
    area = _FIRST_AREA / 2 ** bisect.bisect_left(_HALVINGS, iteration)
    return min(max(round(math.sqrt(area * height * width)), 1), height, width)


def search_squares(
    state: AttackState,
    rows: Tensor,
    iterations: range,
    start: Tensor | None = None,
    per_pass: int = 1,
) -> Steps[None]:
    """Makes one query for each of `iterations`, which set the size of the square.

    The best of `per_pass` queries is kept. Late in a search few help, so little is lost, and a
    pass of a few images takes hardly less time than one of many.
    """
    judge, places = state.judge, state.judge.draws.shared()
    if not len(rows):
        return
    clean, kind = judge.clean[rows], LinfMoves if judge.threat_model.norm == "linf" else L2Moves
    keys = judge.draws[rows].integers(clean.shape[1], 1, 1)
    moves = kind(judge.threat_model.epsilon, places, keys)
    proposed = moves.first(clean) if start is None else start
    images, answers = proposed.clone(), state.clean_logits[rows]
    best = sifted = torch.full_like(state.best_margins[rows], -torch.inf)
    numbers = range(0, len(iterations), per_pass)
    for count, number in enumerate(numbers, 1):
        if number:
            side = square_side(iterations[number], *clean.shape[2:])
            proposed = torch.cat([moves.next(images, clean, side) for _ in range(per_pass)])
        logits = yield from state.logits(proposed)
        margin = judge.margin(logits, rows.repeat(len(proposed) // len(rows)))
        if len(proposed) > len(rows):
            margin, which = margin.nan_to_num(-torch.inf).view(per_pass, -1).max(0)
            chosen = which * len(rows) + torch.arange(len(rows), device=rows.device)
            proposed, logits = proposed[chosen], logits[chosen]
        better, best = margin > best, best.fmax(margin)
        copy_where(better, (images, proposed), (answers, logits))
        due = count % _PASSES_PER_SIFT == 0 or count == len(numbers)
        if due or _worth_a_look(judge, rows, logits, better):
            left = yield from state.sift(rows, images, answers, among=best > sifted)
            if left is not None:
                kept = (rows, clean, images, answers, best, moves.keys)
                rows, clean, images, answers, best, moves.keys = (part[left] for part in kept)
                if not len(rows):
                    return
            sifted = best
        yield min((number + per_pass) / len(iterations), 1)


def _worth_a_look(judge: Judge, rows: Tensor, logits: Tensor, better: Tensor) -> bool:
    """On a CPU it costs nothing to ask, and an image that retires at once saves its queries."""
    if is_gpu(rows.device) or not better.any():
        return False
    return bool((better & judge.promising(rows, logits)).any())
