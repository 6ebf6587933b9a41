"""FAB steps onto the linearised boundary, biased towards the original, and backs off past it.

Croce and Hein, "Minimally Distorted Adversarial Examples with a Fast Adaptive Boundary Attack"
(2020, arXiv:1907.02044).
"""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import torch
from torch import Tensor

from fissure.engine.core.progress import Steps
from fissure.engine.jobs.params import About
from fissure.engine.methods.attacks import losses
from fissure.engine.methods.attacks.base import AttackParams, ModeKey, attack
from fissure.engine.methods.attacks.ensemble.params import STEPS, TARGETS
from fissure.engine.methods.attacks.ensemble.state import AttackState, between
from fissure.engine.methods.attacks.judge import Judge
from fissure.engine.methods.attacks.sizing import SizedParams, StepsKey
from fissure.engine.methods.attacks.threat_model import LEVELS, Norm, per_image
from fissure.engine.models.classifier import Classifier

_FEW_TARGETS = 2
_OVERSHOOT, _MOST_LEAN, _PULL_BACK = 1.05, 0.1, 0.9
_NEWTON_STEPS = 30
_TINY = 1e-12


@dataclass(frozen=True, kw_only=True)
class FabParams(SizedParams, AttackParams):
    mode: ModeKey = "smallest"
    steps: StepsKey = None
    targets: Annotated[
        int | None,
        About(
            "Classes tried",
            "How many of the likeliest wrong classes to aim at. Auto is 9, or 2 for a costly model "
            "with more than that.",
            low=1,
            high=1000,
            advanced=True,
        ),
    ] = None

    full_effort: ClassVar = {"steps": STEPS, "targets": TARGETS}
    on_resnet18: ClassVar = {"steps": 12}

    def on_costly(self, model: Classifier) -> dict[str, Any]:
        many = model.info.classes > _FEW_TARGETS + 1
        return super().on_costly(model) | ({"targets": _FEW_TARGETS} if many else {})


@attack(
    "fab",
    "FAB",
    "Follows the decision boundary towards the original image. Slower than DeepFool, and finds "
    "smaller changes.",
    FabParams,
    paper='Croce and Hein, "Minimally Distorted Adversarial Examples with a Fast Adaptive Boundary '
    'Attack"',
    rank=48,
)
def fab(judge: Judge, params: FabParams) -> Steps[None]:
    assert params.steps and params.targets
    state = AttackState(judge)
    yield from fab_runs(state, params.steps, params.targets, params.mode == "smallest")
    yield from state.submit_closest()


def fab_runs(state: AttackState, steps: int, targets: int, smallest: bool = False) -> Steps[None]:
    judge = state.judge
    runs = losses.likeliest_rivals(judge, targets)
    for number, rivals in enumerate(runs):
        rows = judge.seeds[_improvable(judge, judge.seeds)] if smallest else judge.standing()
        attacking = _run_fab(state, rows, losses.margin(judge, rivals), steps, smallest)
        yield from between(number / len(runs), (number + 1) / len(runs), attacking)


def _run_fab(
    state: AttackState, rows: Tensor, margin: losses.Loss, steps: int, smallest: bool
) -> Steps[None]:
    judge, threat_model = state.judge, state.judge.threat_model
    images = clean = judge.clean[rows]
    for step in range(1, steps + 1):
        if not len(rows):
            return
        logits, gradient = yield from state.gradient(rows, images, margin)
        here = margin(rows, logits)
        at_clean = here + (gradient * (clean - images)).sum((1, 2, 3))
        move = shortest_move(images, gradient, here, threat_model.norm)
        clean_move = shortest_move(clean, gradient, at_clean, threat_model.norm)
        near, far = threat_model.length(move), threat_model.length(clean_move)
        lean = (near / (near + far + _TINY)).clamp_max(_MOST_LEAN).view(-1, 1, 1, 1)
        images = (images + _OVERSHOOT * move).lerp_(clean + _OVERSHOOT * clean_move, lean)
        images = torch.where(images.isnan(), clean, images).clamp_(0, 1)
        logits = yield from state.logits(images)
        crossed, length = judge.goal_met(logits, rows), threat_model.length(images - clean)
        record = crossed & (length <= threat_model.epsilon) & (length < judge.nearest(rows))
        if record.any():
            yield from _propose_crossing(state, rows[record], images[record], logits[record])
        images[crossed] = clean[crossed].lerp(images[crossed], _PULL_BACK)
        left = _improvable(judge, rows) if smallest else judge.nearest(rows).isinf()
        if not left.all():
            rows, images, clean = rows[left], images[left], clean[left]
        yield step / steps
    unbroken = judge.nearest(rows).isinf()
    judge.submit(rows[unbroken], images[unbroken])


def _improvable(judge: Judge, rows: Tensor) -> Tensor:
    """Under L∞, no change to an 8-bit image is smaller than one level."""
    return judge.nearest(rows) > (1.5 / LEVELS if judge.threat_model.whole_levels else 0)


def _propose_crossing(
    state: AttackState, rows: Tensor, images: Tensor, logits: Tensor
) -> Steps[None]:
    """Rounding to 8 bits often undoes so narrow a crossing. Then a longer change is tried."""
    judge, threat_model = state.judge, state.judge.threat_model
    undone = ~(yield from state.propose(rows, images, logits))
    rows, clean = rows[undone], judge.clean[rows[undone]]
    if len(rows):
        change = images[undone] - clean
        length = threat_model.length(change).clamp_min(_TINY)
        longer = (
            (length * LEVELS).ceil() / LEVELS if threat_model.whole_levels else length * _OVERSHOOT
        )
        judge.submit(rows, clean + change * per_image(longer / length))


def shortest_move(points: Tensor, gradient: Tensor, residual: Tensor, norm: Norm) -> Tensor:
    """The shortest move inside [0,1] for which residual + slope·move = 0, or as near as can be.

    Each value moves at its own speed until it meets 0 or 1. The ground covered is concave and
    piecewise linear in the time taken, so Newton's method from zero finds that time exactly.
    """
    weights = gradient.flatten(1)
    scale = weights.abs().amax(1, keepdim=True).clamp_min(1e-37)
    weights, needed = weights / scale, residual.abs()[:, None] / scale
    way, weights = -weights.sign() * residual.sign()[:, None], weights.abs()
    room = (way.clamp_min(0) - way * points.flatten(1)).clamp_min_(0)
    speed = way.abs() if norm == "linf" else weights
    rates, time = weights * speed, torch.zeros_like(needed)
    moved = torch.zeros_like(room)
    for _ in range(_NEWTON_STEPS):
        missing = (needed - (weights * moved).sum(1, keepdim=True)).clamp_min(0)
        rate = (rates * (room - moved).sign_()).sum(1, keepdim=True)
        if not ((missing > 1e-5 * needed) & (rate > 0)).any():
            break
        time = (time + missing / rate.clamp_min(1e-30)).clamp_max(1e30)
        moved = torch.minimum(time * speed, room)
    return (way * moved).view_as(points)
