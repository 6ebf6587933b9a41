"""`kuk-gradient`: the same targets, reached by gradient descent through the dropout passes.

Each step has two halves. The first moves the dropout passes' margins away from the plain margin,
which sets VRO. The second is a Newton step that brings the plain margin back, which sets PCS.
"""

import math
from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor

from fissure.engine.attacks.budget import per_image
from fissure.engine.attacks.effort import Effort
from fissure.engine.generation.kuk.campaign import Search, Watch, offer
from fissure.engine.generation.kuk.margins import margin_error, margin_of, wavering_margin
from fissure.engine.generation.kuk.referee import Referee
from fissure.engine.generation.kuk.settings import KukParams
from fissure.engine.generation.kuk.targets import Targets, answers
from fissure.engine.generation.kuk.trail import Position
from fissure.engine.params import About
from fissure.engine.progress import Steps

_FIRST_STEP, _LAST_STEP = 0.2, 0.02  # shares of ε
_MOMENTUM, _SQUARES = 0.8, 0.95  # Adam's
_MEMORY = 0.7  # of the running VRO
_PROMISING = 0.05  # how far that must be past its threshold to be worth measuring
_NEWTON = 1.0


@dataclass(frozen=True, kw_only=True)
class GradientParams(KukParams):
    steps: Annotated[
        int, About("Steps", "Of each attempt. More find more, and take longer.", 1, 10_000)
    ] = 100
    attempts: Annotated[
        int,
        About(
            "Attempts",
            "A missed target is tried again, with another answer if its pattern allows one.",
            1,
            100,
            advanced=True,
        ),
    ] = 3
    step_passes: Annotated[
        int,
        About("Passes per step", "Dropout passes behind each gradient.", 2, 256, advanced=True),
    ] = 8


def descend(referee: Referee, params: GradientParams, watch: Watch) -> Steps[None]:
    effort = Effort()
    for attempt in range(params.attempts):
        rows = referee.open()
        if not len(rows):
            return
        walk = _Walk(referee, params, rows, attempt)
        for step in range(params.steps):
            position = yield from walk.step(step)
            watch(position)
            left = params.steps * (params.attempts - attempt) - step - 1
            yield effort.after(len(position.rows), len(walk.rows) * left)
            if not len(walk.rows):
                return


class _Walk:
    """One attempt on the targets in `rows`, which drop out as they are reached."""

    def __init__(self, referee: Referee, params: GradientParams, rows: Tensor, attempt: int):
        self._referee, self._params, self._sampler = referee, params, referee.sampler
        self.rows = rows
        targets = referee.targets[rows]
        self._wanted = wanted_answers(targets, self._sampler.model.logits(targets.clean), attempt)
        noise = params.budget.noise(targets.clean, referee.random) * params.budget.epsilon
        self._images = _held(targets, targets.clean + noise * (attempt > 0) / 2)
        self._mean, self._squares = torch.zeros_like(noise), torch.zeros_like(noise)
        self._vro = noise.new_zeros(len(rows))  # of the wanted answer, over the last few steps

    def step(self, step: int) -> Steps[Position]:
        referee, params = self._referee, self._params
        rows, targets = self.rows, referee.targets[self.rows]
        images = _held(targets, self._images, params.quantize)
        logits, sampled, gradient = self._vro_gradient(targets, images)
        yield None
        lost = (sampled.argmax(2) != self._wanted).float().mean(0)
        self._vro = self._vro.lerp(lost, 1 - _MEMORY if step else 1.0)
        predictions, pcs = answers(logits[:, None])
        as_wanted = predictions == self._wanted[:, None]
        promising = targets.vro_room(self._vro[:, None], 1) > _PROMISING
        asking = (targets.eligible(predictions, pcs) & as_wanted & promising)[:, 0]
        yield from self._propose(asking, images[asking])
        referee.fall_back(rows, images)
        latest = (predictions != sampled.argmax(2).T).float().mean(1, keepdim=True)
        vro = torch.where(as_wanted, self._vro[:, None], latest)
        base, weight = targets.fitness(predictions, pcs)
        going_on = torch.isin(rows, referee.open())
        self._keep(going_on)
        if len(self.rows):
            self._move(targets[going_on], gradient[going_on], step)
        return Position(rows, pcs, vro, base + weight * vro)

    def _vro_gradient(self, targets: Targets, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The plain logits, the sampled ones, and the direction that takes VRO the right way."""
        with torch.enable_grad():
            leaf = images.detach().requires_grad_()
            prefix = self._sampler.prefix(leaf)
            logits = self._sampler.plain(prefix)
            sampled = self._sampler.sampled(prefix, self._params.step_passes, self._referee.random)
            # Only HL may let the plain margin follow the others: its PCS cannot be too high.
            held_back = margin_of(logits, self._wanted) * ~targets.seeks("HL")[:, 0]
            gain = -targets.vro_sign[:, 0] * (wavering_margin(sampled, self._wanted) - held_back)
            return logits.detach(), sampled.detach(), _gradient(gain, leaf)

    def _propose(self, asking: Tensor, images: Tensor) -> Steps[None]:
        """The paper's rule first, as in the genetic search, and then the referee."""
        referee, passes, rows = self._referee, self._params.passes, self.rows[asking]
        assert passes
        if len(rows):
            dissent = yield from self._sampler.dissent(images, passes, referee.random)
            self._vro[asking] = dissent / passes
            found = referee.targets[rows].vro_room(dissent[:, None], passes)[:, 0] > 0
            referee.found[rows] |= found
            yield from referee.check(rows[found], images[found])

    def _keep(self, kept: Tensor) -> None:
        self.rows, self._wanted, self._vro = self.rows[kept], self._wanted[kept], self._vro[kept]
        self._images, self._mean = self._images[kept], self._mean[kept]
        self._squares = self._squares[kept]

    def _move(self, targets: Targets, gradient: Tensor, step: int) -> None:
        params = self._params
        cooling = (1 + math.cos(math.pi * step / params.steps)) / 2
        size = params.budget.epsilon * (_LAST_STEP + (_FIRST_STEP - _LAST_STEP) * cooling)
        self._mean.lerp_(gradient, 1 - _MOMENTUM)
        self._squares.lerp_(gradient.square(), 1 - _SQUARES)
        spread = (self._squares / (1 - _SQUARES ** (step + 1))).sqrt_().clamp_min_(1e-12)
        direction = self._mean / (1 - _MOMENTUM ** (step + 1)) / spread
        self._images = self._restored(
            targets, _held(targets, self._images + size * direction), size
        )

    def _restored(self, targets: Targets, images: Tensor, size: float) -> Tensor:
        """One Newton step towards the wanted PCS, on the pixels that still have room for it."""
        with torch.enable_grad():
            leaf = images.detach().requires_grad_()
            error = margin_error(targets, self._sampler.model(leaf), self._wanted)
            downhill = -_gradient(error, leaf) * per_image(error.detach().sign())
        longest = _held(targets, images + _NEWTON * size * _scaled(downhill)) - images
        relief = (longest * downhill).flatten(1).sum(1).clamp_min(1e-12)
        return images + longest * per_image(
            (error.detach().abs() / relief).nan_to_num(0).clamp_max(1)
        )


def wanted_answers(targets: Targets, clean_logits: Tensor, attempt: int) -> Tensor:
    """Each attempt takes the next likeliest class that the pattern allows."""
    ranked = clean_logits.scatter(1, targets.labels[:, None], torch.inf).argsort(1, descending=True)
    classes = ranked.shape[1]
    wrong, any_class = ranked[:, 1 + attempt % (classes - 1)], ranked[:, attempt % classes]
    free = torch.where(targets.seeks("HL")[:, 0], wrong, any_class)
    return torch.where(targets.seeks("LH")[:, 0], targets.labels, free)


def _scaled(gradient: Tensor) -> Tensor:
    typical = gradient.square().mean((1, 2, 3), keepdim=True).sqrt().clamp_min(1e-20)
    return (gradient / typical).clamp(-2, 2)


def _held(targets: Targets, images: Tensor, quantize: bool = False) -> Tensor:
    return targets.held(images[:, None], quantize)[:, 0]


def _gradient(values: Tensor, leaf: Tensor) -> Tensor:
    if not values.requires_grad:  # the model cuts itself off from its input
        return torch.zeros_like(leaf)
    (gradient,) = torch.autograd.grad(values.sum(), leaf, materialize_grads=True)
    return gradient.nan_to_num(0, 0, 0)


offer(
    Search(
        name="kuk-gradient",
        title="KuK by gradient",
        about="Makes images whose confidence and stability disagree in ways that ordinary images "
        "and attacks rarely show, such as errors that look sound. It has the same targets as KuK, "
        "and reaches more of them in far less time.",
        params=GradientParams,
        run=descend,
        batch_share=4,
        round_name="Step",
        needs=("layers", "gradients"),
        rank=10,
    )
)
