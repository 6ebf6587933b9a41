"""Auto-PGD is PGD with momentum, which halves its own step size when it stalls.

Croce and Hein, "Reliable Evaluation of Adversarial Robustness with an Ensemble of Diverse
Parameter-free Attacks" (2020, arXiv:2003.01690).
"""

from dataclasses import dataclass, fields
from typing import Annotated, Literal

import torch
from torch import Tensor

from fissure.engine.core.masks import copy_where
from fissure.engine.core.progress import Steps
from fissure.engine.data.imageset import ImageSet
from fissure.engine.jobs.context import Job
from fissure.engine.jobs.params import About
from fissure.engine.methods.attacks import losses
from fissure.engine.methods.attacks.base import attack, several_passes
from fissure.engine.methods.attacks.ensemble.params import (
    PAPER,
    PASSES,
    STEPS,
    TARGETS,
    FixedBudgetParams,
    PassesKey,
    StepsKey,
    TargetsKey,
)
from fissure.engine.methods.attacks.ensemble.state import AttackState, between
from fissure.engine.methods.attacks.judge import Judge
from fissure.engine.methods.attacks.threat_model import per_image
from fissure.engine.results.blocks import Result

LossName = Literal["ce", "dlr", "targeted-dlr"]

_MOMENTUM = 0.25
_RISING_SHARE = 0.75


@dataclass(frozen=True, kw_only=True)
class ApgdParams(FixedBudgetParams):
    loss: Annotated[
        LossName,
        About(
            "Loss",
            "ce is cross-entropy. dlr ignores the scale of the model's scores. targeted-dlr aims "
            "at each likely wrong class in turn, and is the strongest and slowest.",
        ),
    ] = "ce"
    steps: StepsKey = STEPS
    targets: TargetsKey = TARGETS
    passes: PassesKey = PASSES
    uses_eot = True


def report(job: Job, params: ApgdParams, images: ImageSet) -> Result:
    needed = {"ce": 0, "dlr": losses.DLR_CLASSES, "targeted-dlr": losses.TARGETED_DLR_CLASSES}
    return losses.dlr_fallback(job.info.classes, needed[params.loss])


@attack(
    "apgd",
    "APGD",
    "PGD that chooses its own step size, so it has nothing to tune.",
    ApgdParams,
    paper=PAPER,
    rank=15,
    report=report,
    shard_size=several_passes,
)
def apgd(judge: Judge, params: ApgdParams) -> Steps[None]:
    state = AttackState(judge)
    state.use_eot(params.passes)
    yield from apgd_runs(state, params.loss, params.steps, params.targets)
    yield from state.submit_closest()


def apgd_runs(state: AttackState, loss: LossName, steps: int, targets: int) -> Steps[None]:
    judge = state.judge
    if loss == "targeted-dlr":
        runs = [losses.dlr(judge, rivals) for rivals in losses.likeliest_rivals(judge, targets)]
    else:
        runs = [losses.cross_entropy(judge) if loss == "ce" else losses.dlr(judge)]
    for number, run in enumerate(runs):
        rows = state.standing()
        attacking = run_apgd(state, rows, start_on_sphere(state, rows), run, steps)
        yield from between(number / len(runs), (number + 1) / len(runs), attacking)


def start_on_sphere(state: AttackState, rows: Tensor) -> Tensor:
    """Draws a start at a distance of exactly ε from each image, as AutoAttack does."""
    clean, threat_model = state.judge.clean[rows], state.judge.threat_model
    if not len(rows):
        return clean
    noise = state.judge.noise(rows)
    radius = threat_model.epsilon / threat_model.length(noise).clamp_min(1e-12)
    return (clean + noise * per_image(radius)).clamp_(0, 1)


def review_steps(steps: int) -> dict[int, int]:
    """The steps after which progress is reviewed, each with the number since the last review."""
    gap, shrink, least = (max(steps * percent // 100, 1) for percent in (22, 3, 6))
    found, step = {}, gap
    while step <= steps:
        found[step] = gap
        gap = max(gap - shrink, least)
        step += gap
    return found


@dataclass
class _Iterates:
    """One entry for each image that is still being attacked."""

    rows: Tensor
    clean: Tensor
    images: Tensor
    previous: Tensor
    direction: Tensor
    value: Tensor
    step_size: Tensor
    best_images: Tensor
    best_direction: Tensor
    best_value: Tensor
    rises: Tensor
    reviewed_value: Tensor
    just_halved: Tensor

    def keep(self, left: Tensor) -> None:
        for field in fields(self):
            setattr(self, field.name, getattr(self, field.name)[left])

    def move_to(self, images: Tensor, direction: Tensor, value: Tensor) -> None:
        self.rises += value > self.value
        self.previous = self.images
        self.images, self.direction, self.value = images, direction, value
        best = (self.best_images, self.best_direction, self.best_value)
        copy_where(value > self.best_value, *zip(best, (images, direction, value), strict=True))

    def review(self, steps: int) -> None:
        """Halves the step size of each image that has stalled, and goes back to its best point."""
        stuck = ~self.just_halved & (self.best_value <= self.reviewed_value)
        halve = (self.rises <= _RISING_SHARE * steps) | stuck
        self.step_size = torch.where(halve, self.step_size / 2, self.step_size)
        copy_where(halve, (self.images, self.best_images), (self.direction, self.best_direction))
        self.just_halved, self.reviewed_value = halve, self.best_value.clone()
        self.rises.zero_()


def run_apgd(
    state: AttackState, rows: Tensor, start: Tensor, loss: losses.Loss, steps: int
) -> Steps[None]:
    """One run of APGD. An image retires as soon as any iterate breaks it."""
    if not len(rows):
        return
    threat_model, reviews = state.judge.threat_model, review_steps(steps)
    logits, gradient = yield from state.gradient(rows, start, loss)
    direction, value = threat_model.steepest(gradient), loss(rows, logits)
    now = _Iterates(
        rows=rows,
        clean=state.judge.clean[rows],
        images=start,
        previous=start,
        direction=direction,
        value=value,
        step_size=torch.full_like(value, 2 * threat_model.epsilon),
        best_images=start.clone(),
        best_direction=direction.clone(),
        best_value=value.clone(),
        rises=torch.zeros_like(rows),
        reviewed_value=value.clone(),
        just_halved=torch.ones_like(rows, dtype=torch.bool),
    )
    left = yield from state.sift(rows, start, logits)
    for step in range(1, steps + 1):
        if left is not None:
            now.keep(left)
        if not len(now.rows):
            return
        moved = now.images + per_image(now.step_size) * now.direction
        images = threat_model.project(moved, now.clean)
        if step > 1:
            images = images.lerp_(2 * now.images - now.previous, _MOMENTUM)
            images = threat_model.project(images, now.clean)
        if step == steps:
            logits = yield from state.logits(images)
            yield from state.sift(now.rows, images, logits)
            return
        logits, gradient = yield from state.gradient(now.rows, images, loss)
        left = yield from state.sift(now.rows, images, logits)
        now.move_to(images, threat_model.steepest(gradient), loss(now.rows, logits))
        if step in reviews:
            now.review(reviews[step])
        yield step / steps
