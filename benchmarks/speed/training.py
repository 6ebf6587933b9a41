"""Fissure's training, checkpoints and all, against a plain loop over images on the device."""

import copy
from collections.abc import Iterator

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.speed.arena import Arena
from benchmarks.speed.timing import Row, alternately
from fissure.engine.core.precision import precision_restored
from fissure.engine.core.progress import finish
from fissure.engine.methods.training.recipes import TrainingRecipe
from fissure.engine.methods.training.trainer import train

_LEARNING_RATE = 1e-4
_ALLOWED_RATIO, _ALLOWED_LOSS = 1.25, 0.05  # the two shuffle their images differently


def _plain(arena: Arena, size: int, epochs: int) -> nn.Module:
    network = copy.deepcopy(arena.network).train().requires_grad_()
    optimiser = torch.optim.Adam(network.parameters(), _LEARNING_RATE)
    for _ in range(epochs):
        for rows in torch.randperm(len(arena.images), device=arena.device).split(size):
            optimiser.zero_grad()
            F.cross_entropy(network(arena.images[rows]), arena.labels[rows]).backward()
            optimiser.step()
    return network.eval()


@torch.no_grad()
def _loss(arena: Arena, network: nn.Module, size: int) -> float:
    logits = torch.cat([network(part) for part in arena.images.split(size)])
    return float(F.cross_entropy(logits, arena.labels))


def training(arena: Arena, rounds: int, size: int, epochs: int) -> Iterator[Row]:
    recipe = TrainingRecipe("adam", _LEARNING_RATE, size, epochs)

    @precision_restored()  # the rival keeps TF32
    def ours() -> nn.Module:
        job = arena.job()
        finish(train(job, job.model, job.seeds, recipe))
        return job.model

    rival, count = "a plain loop", len(arena.images)
    seconds, results = alternately(
        {"ours": ours, rival: lambda: _plain(arena, size, epochs)}, rounds
    )
    found, theirs = (_loss(arena, results[name], size) for name in ("ours", rival))
    check = f"loss {found:.3f} against {theirs:.3f}"
    equal = found <= _ALLOWED_RATIO * theirs + _ALLOWED_LOSS
    work = f"Training, {epochs} epochs"
    yield Row(work, arena.title, count, seconds["ours"], rival, seconds[rival], 0.8, check, equal)
