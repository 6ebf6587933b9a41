"""FGSM, the fast gradient sign method, takes one step along the gradient.

Goodfellow, Shlens and Szegedy, "Explaining and Harnessing Adversarial Examples" (2015,
arXiv:1412.6572).
"""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

import torch
from torch import Tensor

from fissure.engine.core.progress import Steps
from fissure.engine.jobs.params import About
from fissure.engine.methods.attacks.base import AttackParams, attack
from fissure.engine.methods.attacks.gradients import loss_gradient
from fissure.engine.methods.attacks.judge import Judge
from fissure.engine.methods.attacks.sizing import SizedParams
from fissure.engine.methods.attacks.threat_model import LEVELS, per_image
from fissure.engine.methods.attacks.timing import StepCounter
from fissure.engine.models.classifier import Classifier

_SCAN, _RESCAN, _MOST_RESCANS = 1000, 20, 4
_SHORTEST, _GROWTH, _BISECTIONS = 2**-12, 2**0.5, 3  # of a coarse scan; the first, of the widest


@dataclass(frozen=True, kw_only=True)
class OneStepParams(SizedParams, AttackParams):
    scan: Annotated[
        Literal["fine", "coarse"] | None,
        About(
            "Scan",
            "For the smallest change: fine tries every length of step in turn, and coarse takes "
            "ever longer strides. Auto is fine, unless the model is costly.",
            advanced=True,
        ),
    ] = None

    full_effort: ClassVar = {"scan": "fine"}

    def on_costly(self, model: Classifier) -> dict[str, Any]:
        return {"scan": "coarse"} if self.mode == "smallest" else {}


@attack(
    "fgsm",
    "FGSM",
    "One step along the gradient. The quickest attack, and the weakest.",
    OneStepParams,
    paper='Goodfellow, Shlens and Szegedy, "Explaining and Harnessing Adversarial Examples"',
    rank=30,
)
def fgsm(judge: Judge, params: OneStepParams) -> Steps[None]:
    gradient = loss_gradient(judge, judge.seeds, judge.clean[judge.seeds])[1]
    yield from step_along(judge, gradient, params)


def step_along(judge: Judge, gradient: Tensor, params: OneStepParams) -> Steps[None]:
    """Takes one step from each seed: the whole budget, or the shortest that succeeds."""
    rows, threat_model = judge.seeds, judge.threat_model
    direction = threat_model.steepest(gradient)
    if params.mode == "fixed":
        judge.submit(rows, judge.clean[rows] + threat_model.epsilon * direction)
        return
    if params.scan == "coarse":
        yield from _coarse_scan(judge, direction)
        return
    # Success is not monotone in the length of the step, so it is scanned and not bisected.
    widest, whole_levels = threat_model.widest(direction), threat_model.whole_levels
    count = round(widest * LEVELS) if whole_levels else _SCAN
    step_size = direction.new_full((len(rows),), widest / count)
    found_at = yield from _scan(judge, rows, direction, step_size, count)
    coarse = found_at <= _RESCAN
    for _ in range(0 if whole_levels else _MOST_RESCANS):
        step_size = (step_size * found_at / _RESCAN)[coarse]
        rows, direction = rows[coarse], direction[coarse]
        found_at = yield from _scan(judge, rows, direction, step_size, _RESCAN)
        coarse = found_at <= _RESCAN // 2


def _scan(
    judge: Judge, rows: Tensor, direction: Tensor, step_size: Tensor, count: int
) -> Steps[Tensor]:
    """Gives the first multiple of the step size that succeeds; infinite if none does."""
    found_at = torch.full_like(step_size, torch.inf)
    left = torch.arange(len(rows), device=rows.device)
    counter = StepCounter()
    for step in range(1, count + 1):
        if not len(left):
            break
        change = direction[left] * per_image(step_size[left] * step)
        firm = judge.submit(rows[left], judge.clean[rows[left]] + change)
        found_at[left[firm]] = step
        left = left[~firm]
        # An image that has lasted so long tends to last as long again.
        yield counter.after(len(firm), len(left) * min(max(step, _RESCAN), count - step))
    return found_at


def _coarse_scan(judge: Judge, direction: Tensor) -> Steps[None]:
    """Lengthens each step by ever longer strides until it succeeds, then bisects the last one."""
    rows, widest = judge.seeds, judge.threat_model.widest(direction)
    least_stride = 1 / LEVELS if judge.threat_model.whole_levels else 0
    clean = judge.clean[rows]
    length = clean.new_full((len(rows),), least_stride or widest * _SHORTEST)
    failed, worked = torch.zeros_like(length), torch.full_like(length, torch.inf)
    narrowed, total = torch.zeros_like(rows), len(rows)
    while len(rows):
        if least_stride:
            length = (length * LEVELS).round() / LEVELS
        won = judge.submit(rows, clean + direction * per_image(length))
        narrowed += worked.isfinite()
        failed, worked = torch.where(won, failed, length), torch.where(won, length, worked)
        growing, longer = worked.isinf(), (failed * _GROWTH).maximum(failed + least_stride)
        length = torch.where(growing, longer.clamp_max(widest), (failed + worked) / 2)
        room = (worked - failed > 1.5 * least_stride) & (narrowed < _BISECTIONS)
        left = torch.where(growing, failed < 0.9999 * widest, room)
        state = (rows, clean, direction, length, failed, worked, narrowed)
        rows, clean, direction, length, failed, worked, narrowed = (part[left] for part in state)
        yield 1 - len(rows) / total
