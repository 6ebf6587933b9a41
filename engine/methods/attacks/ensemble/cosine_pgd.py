"""PGD with a cosine schedule for its step size. In a short run it gets much further than APGD."""

import math

import torch
from torch import Tensor

from fissure.engine.core.progress import Steps
from fissure.engine.methods.attacks.ensemble.state import AttackState
from fissure.engine.methods.attacks.losses import Loss

_FIRST_STEP = {"linf": 1.5, "l2": 2.0}  # times ε
_MOMENTUM = 0.5  # it steadies the signs that an L∞ step takes


def cosine_pgd(
    state: AttackState, rows: Tensor, images: Tensor, loss: Loss, steps: int
) -> Steps[None]:
    threat_model, clean = state.judge.threat_model, state.judge.clean[rows]
    momentum = torch.zeros_like(images)
    for step in range(steps):
        if not len(rows):
            return
        logits, gradient = yield from state.gradient(rows, images, loss)
        left = yield from state.sift(rows, images, logits)
        if threat_model.norm == "linf":
            size = gradient.abs().mean((1, 2, 3), keepdim=True).clamp_min(1e-37)
            gradient = momentum = gradient.div_(size).add_(momentum, alpha=_MOMENTUM)
        relative_step = _FIRST_STEP[threat_model.norm] * (1 + math.cos(math.pi * step / steps)) / 2
        images = threat_model.step(images, gradient, relative_step * threat_model.epsilon, clean)
        if left is not None:
            rows, clean, images, momentum = (x[left] for x in (rows, clean, images, momentum))
        yield (step + 1) / steps
    if len(rows):
        yield from state.sift(rows, images, (yield from state.logits(images)))
