"""Contests of attacks. Every tool's images are checked with the plain PyTorch network."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.speed import rivals
from benchmarks.speed.arena import Arena
from benchmarks.speed.timing import Row, alternately, best_batch_size

_STEPS = 20
_ALLOWED_POINTS, _ALLOWED_DISTANCE, _ALLOWED_STANDING = 0.01, 1.01, 3


def _rivals(
    arena: Arena, method: str, settings: dict[str, Any], trial_steps: int
) -> dict[str, Callable[[], Tensor]]:
    trial, short = arena.head(max(arena.batch_sizes)), settings | {"steps": trial_steps}
    entrants = {}
    for name, run in rivals.INSTALLED.items():
        size = best_batch_size(
            arena.batch_sizes, lambda size, run=run: run(trial, size, method, short)
        )
        entrants[name] = partial(run, arena, size, method, settings)
    return entrants


def _images(arena: Arena, result: Any) -> Tensor:
    if isinstance(result, Tensor):
        return result
    return torch.from_numpy(result.images[result.columns["source"].argsort()]).to(arena.device)


def _standing(arena: Arena, result: Any, epsilon: float) -> int:
    attacked = _images(arena, result)
    assert (attacked - arena.images).abs().max() <= epsilon + 1e-6, "outside the budget"
    assert attacked.min() >= 0 and attacked.max() <= 1, "a pixel is outside its range"
    before, after = (arena.answers(x) == arena.labels for x in (arena.images, attacked))
    return int((before & after).sum())


def pgd(arena: Arena, rounds: int, epsilon: float) -> Iterator[Row]:
    settings = {"epsilon": epsilon, "steps": _STEPS, "step_size": 2.5 * epsilon / _STEPS}
    peers = _rivals(arena, "pgd", settings, trial_steps=2)
    trial = arena.head(max(arena.batch_sizes))
    size = best_batch_size(arena.batch_sizes, partial(rivals.bare_passes, trial, steps=1))
    entrants = {
        "retiring": arena.ours("pgd", quantize=False, **settings),
        "every step": arena.ours("pgd", quantize=False, retire=False, **settings),
        "bare": partial(rivals.bare_passes, arena, size, _STEPS),
    }
    seconds, results = alternately(entrants | peers, rounds, tuple(peers))
    count, every = len(arena.images), "PGD-20, every step"
    if peers:
        fastest = min(peers, key=seconds.__getitem__)
        theirs = _standing(arena, results[fastest], epsilon)
        for name, work, goal in (
            ("retiring", "Robust accuracy, PGD-20", 2),
            ("every step", every, 1.2),
        ):
            ours = _standing(arena, results[name], epsilon)
            check = f"{ours} against {theirs} left standing"
            equal = ours <= theirs + math.ceil(_ALLOWED_POINTS * count)
            yield Row(
                work,
                arena.title,
                count,
                seconds[name],
                fastest,
                seconds[fastest],
                goal,
                check,
                equal,
            )
    ours_time, bare = seconds["every step"], seconds["bare"]
    yield Row(every, arena.title, count, ours_time, "bare passes", bare, 1 / 1.1, "", True)


def _median_distance(arena: Arena, result: Any) -> float:
    """Over the images that the model gets right. A failure counts as infinitely far."""
    attacked = _images(arena, result).clamp(0, 1)
    lengths = (attacked - arena.images).flatten(1).norm(dim=1)
    lengths[arena.answers(attacked) == arena.labels] = torch.inf
    return float(lengths[arena.answers(arena.images) == arena.labels].median())


def smallest(arena: Arena, rounds: int, method: str, settings: dict[str, Any]) -> Iterator[Row]:
    peers = _rivals(arena, method, settings, trial_steps=1)
    entrants = {"ours": arena.ours(method, quantize=False, **settings)} | peers
    # A rival may be quick because it fails, so in C&W none is written off for being slow.
    seconds, results = alternately(entrants, rounds, tuple(peers) * (method != "cw"))
    medians = {name: _median_distance(arena, result) for name, result in results.items()}
    if able := [name for name in peers if math.isfinite(medians[name])]:
        fastest = min(able, key=seconds.__getitem__)
        check = f"median L2 {medians['ours']:.3g} against {medians[fastest]:.3g}"
        check += "".join(f"; {name} fools under half" for name in peers if name not in able)
        equal = medians["ours"] <= _ALLOWED_DISTANCE * medians[fastest]
        work, count = {"deepfool": "DeepFool", "cw": "C&W"}[method], len(arena.images)
        yield Row(
            work, arena.title, count, seconds["ours"], fastest, seconds[fastest], 2, check, equal
        )


def worst_case(arena: Arena, rounds: int, epsilon: float) -> Iterator[Row]:
    from pyautoattack import AutoAttack

    size = best_batch_size(arena.batch_sizes, partial(rivals.bare_passes, arena, steps=2))

    def standard() -> Tensor:
        attack = AutoAttack(
            arena.network, eps=epsilon, norm="Linf", version="standard", seed=0, device=arena.device
        )
        return attack.run_standard_evaluation(arena.images, arena.labels, batch_size=size)[0]

    rival = "pyautoattack"
    entrants = {"ours": arena.ours("worst-case", epsilon=epsilon, quantize=False), rival: standard}
    seconds, results = alternately(entrants, 1)  # a minute evens the machine's noise out
    ours, theirs = (_standing(arena, results[name], epsilon) for name in entrants)
    check, equal = f"{ours} against {theirs} left standing", ours <= theirs + _ALLOWED_STANDING
    count = len(arena.images)
    yield Row(
        "`worst-case`", arena.title, count, seconds["ours"], rival, seconds[rival], 8, check, equal
    )
