"""FMN attacks within a radius that shrinks after each success and grows after each failure.

Pintor, Roli, Brendel and Biggio, "Fast Minimum-norm Adversarial Attacks through Adaptive Norm
Constraints" (2021, arXiv:2102.12827).
"""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from fissure.engine.core.progress import Steps
from fissure.engine.methods.attacks.base import AttackParams, ModeKey, attack
from fissure.engine.methods.attacks.deepfool import boundary_step
from fissure.engine.methods.attacks.gradients import attack_gradient, forward_with_grad
from fissure.engine.methods.attacks.judge import Judge
from fissure.engine.methods.attacks.sizing import SizedParams, StepsKey
from fissure.engine.methods.attacks.threat_model import LEVELS, ThreatModel, per_image
from fissure.engine.methods.attacks.timing import StepCounter

# At the first step and the last: the step size and the change of the radius, as shares of it.
_STEP_SIZES, _CHANGES = (1.0, 0.02), (0.2, 0.002)
_MOMENTUM = 0.5
_FIRST_CANDIDATES = 10
_FIRST_REACH = 0.15  # of the widest radius: a flat start puts the linearised boundary much too far
_LEAST_GROWTH, _MOST_GROWTH = 1.05, 1.5  # of the radius, until there is a first success


@dataclass(frozen=True, kw_only=True)
class FmnParams(SizedParams, AttackParams):
    mode: ModeKey = "smallest"
    steps: StepsKey = None

    full_effort: ClassVar = {"steps": 100}
    on_resnet18: ClassVar = {"steps": 20}


@attack(
    "fmn",
    "FMN",
    "Seeks the smallest change that fools the model. One run gives its accuracy at every ε.",
    FmnParams,
    paper='Pintor, Roli, Brendel and Biggio, "Fast Minimum-norm Adversarial Attacks through '
    'Adaptive Norm Constraints"',
    rank=15,
)
def fmn(judge: Judge, params: FmnParams) -> Steps[None]:
    assert params.steps
    rows, threat_model = judge.seeds, judge.threat_model
    clean, widest = judge.clean[rows], threat_model.widest(judge.clean)
    start = yield from boundary_step(judge, rows, clean, _FIRST_CANDIDATES)
    radius = _first_radius(start, threat_model)
    images = threat_model.project(clean + start, clean, radius)
    momentum = torch.zeros_like(clean)
    counter = StepCounter()
    counter.after(len(rows) * _FIRST_CANDIDATES / 2, 0)
    for step in range(params.steps):
        step_size = _annealed(*_STEP_SIZES, step / params.steps)
        change = _annealed(*_CHANGES, step / params.steps)
        # The search moves freely, but sees the model only at images that the judge would admit.
        admitted = threat_model.admit(images, clean, _usable(radius, threat_model))
        leaf, logits = forward_with_grad(judge, admitted)
        margin = judge.margin(logits, rows)
        gradient = attack_gradient(judge, rows, margin, leaf)
        margin = margin.detach()
        length = threat_model.distance(admitted, clean) / LEVELS
        crossed = judge.goal_met(logits, rows)
        nearer = crossed & (length < judge.nearest(rows))
        judge.submit(rows[nearer], admitted[nearer])
        nearest = judge.nearest(rows)

        direction = threat_model.steepest(gradient)
        to_boundary = (-margin / (gradient * direction).sum((1, 2, 3))).nan_to_num(math.inf)
        seeking = (radius + to_boundary).clamp(radius * _LEAST_GROWTH, radius * _MOST_GROWTH)
        refining = radius * torch.where(crossed, 1 - change, 1 + change)
        radius = torch.where(nearest.isinf(), seeking, refining).clamp_max(widest)
        radius = radius.minimum(_worth_trying(nearest, threat_model))

        flat = gradient.flatten(1).eq(0).all(1)
        if flat.any():
            direction[flat] = threat_model.steepest(judge.noise(rows[flat]))
        momentum = _MOMENTUM * momentum + (1 - _MOMENTUM) * direction
        reach = _usable(radius, threat_model)
        moved = images + per_image(step_size * reach) * momentum
        images = threat_model.project(moved, clean, reach)

        left = nearest.isinf() if params.mode == "fixed" else radius > 0
        if not left.all():
            state = (rows, clean, images, radius, momentum)
            rows, clean, images, radius, momentum = (part[left] for part in state)
        yield counter.after(len(left), len(rows) * (params.steps - step - 1))
        if not len(rows):
            return
    judge.submit(rows, images)


def _first_radius(start: Tensor, threat_model: ThreatModel) -> Tensor:
    length = threat_model.length(start)
    radius = torch.where(length > 0, length, 1 / LEVELS)  # there is no step without a gradient
    reach = _FIRST_REACH * ThreatModel(threat_model.norm, None).widest(start)
    least = 0.5 / LEVELS if threat_model.quantize else 0
    return radius.clamp(least, reach).clamp_max(threat_model.epsilon)


def _annealed(first: float, last: float, progress: float) -> float:
    return last + (first - last) * (1 + math.cos(math.pi * progress)) / 2


def _usable(radius: Tensor, threat_model: ThreatModel) -> Tensor:
    """No 8-bit image differs from another by less than one level, or in L∞ by a part of one."""
    if not threat_model.quantize:
        return radius
    levels = (radius * LEVELS).clamp_min(1)
    levels = levels.round() if threat_model.whole_levels else levels
    return (levels / LEVELS).clamp_max(threat_model.epsilon)


def _worth_trying(nearest: Tensor, threat_model: ThreatModel) -> Tensor:
    """The largest radius that could improve on the nearest success; zero if none could."""
    return ((nearest * LEVELS).round() - 1) / LEVELS if threat_model.whole_levels else nearest
