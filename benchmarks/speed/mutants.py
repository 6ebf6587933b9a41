"""Screening mutants, against copying the model for each and scoring it on every image."""

import copy
from collections.abc import Iterator

import numpy as np
from torch import Tensor

from benchmarks.speed.arena import Arena
from benchmarks.speed.timing import Row, alternately
from fissure.engine.core.progress import finish, within
from fissure.engine.methods.detection.mutation.operators import change_of, draw
from fissure.engine.methods.detection.mutation.screening import needed, screen
from fissure.engine.methods.detection.mutation.weights import FlatWeights


def screening(arena: Arena, rounds: int, rate: float, candidates: int) -> Iterator[Row]:
    """Both get the same candidates, the same layout of the model, and its accuracy for free."""
    weights, count = FlatWeights(arena.classifier), len(arena.images)
    mutants = (draw(weights, "NAI", rate, np.random.default_rng(n)) for n in range(candidates))
    changes = [change_of(weights, "NAI", mutant) for mutant in mutants]
    need = needed(int((arena.answers(arena.images) == arena.labels).sum()))

    def read(rows: np.ndarray) -> tuple[Tensor, Tensor]:
        return arena.images[rows], arena.labels[rows]

    def ours() -> np.ndarray:
        order = np.random.default_rng(0).permutation(count)
        return finish(within(screen(weights, changes, read, order, need), 0, 1))[0]

    def plain() -> np.ndarray:
        right = []
        for change in changes:
            with weights.changed(change):
                mutant = copy.deepcopy(weights.model)
            right.append(int((mutant.logits(arena.images).argmax(1) == arena.labels).sum()))
        return np.array(right) >= need

    rival = "copy and evaluate"
    ours()  # the first call imports SciPy, which takes longer than the screening
    seconds, results = alternately({"ours": ours, rival: plain}, 1)
    agreed = int((results["ours"] == results[rival]).sum())
    check, work = f"{agreed} of {candidates} decisions agree", "Screening mutants"
    times = seconds["ours"], rival, seconds[rival]
    yield Row(work, arena.title, count, *times, 30, check, agreed == candidates)
