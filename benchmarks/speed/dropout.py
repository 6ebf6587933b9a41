"""Fifty dropout passes, against fifty whole passes of the plain network."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.speed.arena import Arena
from benchmarks.speed.timing import Row, alternately, best_batch_size

_PASSES = 50
_ALLOWED_VRO = 0.02
_WORK = {"dense": ("in the dense layers", 12), "throughout": ("throughout", 1.5)}


def _sites(network: nn.Module, placement: str) -> list[nn.Module]:
    """The layers after which Fissure puts dropout, in LeNet-5 and in the ResNets."""
    if isinstance(network, nn.Sequential):
        return [network[place] for place in ((8, 10) if placement == "dense" else (2, 5, 8, 10))]
    if placement == "dense":
        return []
    stages = (network.get_submodule(f"layer{number}") for number in (1, 2, 3))
    return [block for stage in stages for block in stage.children()]


def _whole_passes(arena: Arena, placement: str, rate: float, passes: int, size: int) -> Tensor:
    """Each image's VRO."""
    answers = arena.answers(arena.images)
    with ExitStack() as hooks, torch.no_grad():
        for layer in (sites := _sites(arena.network, placement)):
            hooks.enter_context(layer.register_forward_hook(lambda _, __, y: F.dropout(y, rate)))
        if not sites:
            *_, last = (one for one in arena.network.modules() if isinstance(one, nn.Linear))
            hooks.enter_context(last.register_forward_pre_hook(lambda _, x: F.dropout(x[0], rate)))
        votes = [
            torch.stack([arena.network(batch).argmax(1) for _ in range(passes)], 1)
            for batch in arena.images.split(size)
        ]
    return (torch.cat(votes) != answers[:, None]).float().mean(1)


def dropout(
    arena: Arena, rounds: int, placement: str, rate: float, allowed: float = _ALLOWED_VRO
) -> Iterator[Row]:
    trial = arena.head(max(arena.batch_sizes))
    size = best_batch_size(arena.batch_sizes, partial(_whole_passes, trial, placement, rate, 2))
    rival, count = "whole passes", len(arena.images)
    settings = {"passes": _PASSES, "placement": placement, "rate": rate}
    entrants = {
        "ours": arena.ours("uncertainty", **settings),
        rival: partial(_whole_passes, arena, placement, rate, _PASSES, size),
    }
    seconds, results = alternately(entrants, rounds)
    ours, theirs = float(results["ours"].columns["vro"].mean()), float(results[rival].mean())
    check, equal = f"mean VRO {ours:.3f} against {theirs:.3f}", abs(ours - theirs) <= allowed
    where, goal = _WORK[placement]
    work = f"50 dropout passes, {where}"
    yield Row(work, arena.title, count, seconds["ours"], rival, seconds[rival], goal, check, equal)
