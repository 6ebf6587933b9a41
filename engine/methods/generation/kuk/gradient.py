"""The `kuk-gradient` method reaches the same targets by gradients through the dropout passes.

Each step has two halves. Adam moves the votes of the passes, which sets VRO, and is penalised for
moving the margin with dropout off. A Newton step then brings that margin back, which sets PCS.

The targets are those of `genetic`; this search is Fissure's own.
"""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Self

import torch
from torch import Tensor

from fissure.engine.core.progress import Steps
from fissure.engine.jobs.params import About
from fissure.engine.methods.attacks.threat_model import per_image
from fissure.engine.methods.attacks.timing import StepCounter
from fissure.engine.methods.generation.kuk.confirm import Confirmation
from fissure.engine.methods.generation.kuk.live_charts import SearchState
from fissure.engine.methods.generation.kuk.margins import margin_error, steadiness
from fissure.engine.methods.generation.kuk.params import KukParams
from fissure.engine.methods.generation.kuk.runner import KukSearch, OnRound, register_search
from fissure.engine.methods.generation.kuk.targets import Targets, answers
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.gradients import input_gradient
from fissure.engine.models.info import ModelInfo

_FIRST_STEP, _LAST_STEP = 0.2, 0.02  # shares of ε
_BETA1, _BETA2 = 0.8, 0.95  # Adam's
_FIRST_MULTIPLIER, _MULTIPLIER_STEP = 0.5, 0.05  # a Lagrange multiplier
_VRO_DECAY = 0.7  # of the running VRO
_PROMISING = 0.05  # how far that must be past its threshold to be worth measuring
_STEPS, _COSTLY_STEPS = 100, 20
_USUAL_STEPS = 30  # that a target takes


@dataclass(frozen=True, kw_only=True)
class GradientParams(KukParams):
    steps: Annotated[
        int | None,
        About(
            "Steps",
            "Of each attempt. More find more, and take longer. Auto is 100, or 20 if the model is "
            "costly.",
            low=1,
            high=10_000,
        ),
    ] = None
    attempts: Annotated[
        int,
        About(
            "Attempts",
            "A missed target is tried again, with another answer if its pattern allows one.",
            low=1,
            high=100,
            advanced=True,
        ),
    ] = 3
    step_passes: Annotated[
        int,
        About(
            "Passes per step",
            "Dropout passes behind each gradient.",
            low=2,
            high=256,
            advanced=True,
        ),
    ] = 8

    def for_costly(self, model: Classifier) -> Self:
        return replace(super().for_costly(model), steps=self.steps or _COSTLY_STEPS)

    def settled(self, model: ModelInfo) -> Self:
        return replace(super().settled(model), steps=self.steps or _STEPS)


def descend(confirmation: Confirmation, params: GradientParams, watch: OnRound) -> Steps[None]:
    assert params.steps
    effort = StepCounter()
    for attempt in range(params.attempts):
        current = _Attempt(confirmation, params, attempt)
        for step in range(params.steps):
            state = yield from current.step(step)
            watch(state)
            if not len(current.rows):
                return
            left = params.steps * (params.attempts - attempt) - step - 1
            yield effort.after(len(state.rows), len(current.rows) * left)


def wanted_answers(targets: Targets, clean_logits: Tensor, attempt: int) -> Tensor:
    """Each attempt takes the next likeliest class that the pattern allows."""
    ranked = clean_logits.scatter(1, targets.labels[:, None], torch.inf).argsort(1, descending=True)
    classes = ranked.shape[1]
    wrong, any_class = ranked[:, 1 + attempt % (classes - 1)], ranked[:, attempt % classes]
    free = torch.where(targets.seeks("HL")[:, 0], wrong, any_class)
    return torch.where(targets.seeks("LH")[:, 0], targets.labels, free)


class _Attempt:
    """One attempt on the open targets, which drop out of `rows` as they are reached."""

    def __init__(self, confirmation: Confirmation, params: GradientParams, attempt: int) -> None:
        self._referee, self._params, self._sampler = confirmation, params, confirmation.sampler
        self.rows = confirmation.open()
        targets = confirmation.targets[self.rows]
        self._wanted = wanted_answers(targets, self._sampler.model.logits(targets.clean), attempt)
        reach = params.threat_model.epsilon / 2 if attempt else 0
        draws, shape = confirmation.draws[self.rows], targets.clean.shape[1:]
        noise = reach * params.threat_model.own_noise(draws, shape)
        self._images = _projected(targets, targets.clean + noise)
        self._mean, self._squares = torch.zeros_like(noise), torch.zeros_like(noise)
        # HL's margin is free: its PCS cannot be too high.
        self._multiplier = (-_FIRST_MULTIPLIER * targets.vro_sign).masked_fill(
            targets.seeks("HL"), 0
        )[:, 0]
        self._vro = noise.new_zeros(len(noise))  # about the wanted answer, over the last few steps

    def step(self, step: int) -> Steps[SearchState]:
        confirmation, rows, targets = self._referee, self.rows, self._referee.targets[self.rows]
        images = _projected(targets, self._images, self._params.quantize)
        logits, votes, gradient = self._probe(targets, images)
        yield None
        predictions, pcs = answers(logits[:, None])
        wanted = self._wanted[:, None]
        self._vro.lerp_((votes != wanted).float().mean(1), 1 - _VRO_DECAY if step else 1.0)
        promising = (predictions == wanted) & (
            targets.vro_margin(self._vro[:, None], 1) > _PROMISING
        )
        asking = (promising & targets.eligible(predictions, pcs))[:, 0]
        yield from self._propose(asking, images[asking])
        confirmation.fall_back(rows, images)
        latest = (votes != predictions).float().mean(1, keepdim=True)
        vro = torch.where(predictions == wanted, self._vro[:, None], latest)
        base, weight = targets.fitness(predictions, pcs)
        going_on = torch.isin(rows, confirmation.open())
        self._keep(going_on)
        if len(self.rows):
            self._move(targets[going_on], gradient[going_on], step)
        return SearchState(rows, pcs, vro, base + weight * vro)

    @torch.enable_grad()
    def _probe(self, targets: Targets, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The plain logits, the votes (rows, passes), and the way for VRO to go."""
        leaf = images.detach().requires_grad_()
        prefix = self._sampler.prefix(leaf)
        logits = self._sampler.plain(prefix)
        draws = self._referee.draws[self.rows]
        sampled = self._sampler.sampled(prefix, self._params.step_passes, draws)
        gain = -targets.vro_sign[:, 0] * steadiness(sampled, self._wanted)
        cost = self._multiplier * margin_error(targets, logits, self._wanted)
        return logits.detach(), sampled.argmax(2).T, input_gradient(gain - cost, leaf)

    def _propose(self, asking: Tensor, images: Tensor) -> Steps[None]:
        """Applies the paper's rule first, as in the genetic search, and then the confirmation."""
        confirmation, passes, rows = self._referee, self._params.passes, self.rows[asking]
        assert passes
        if len(rows):
            dissent = yield from self._sampler.dissent(images, passes, confirmation.draws[rows])
            self._vro[asking] = dissent / passes
            found = confirmation.targets[rows].vro_margin(dissent[:, None], passes)[:, 0] > 0
            confirmation.found[rows] |= found
            yield from confirmation.check(rows[found], images[found])

    def _keep(self, kept: Tensor) -> None:
        self.rows, self._wanted, self._vro = self.rows[kept], self._wanted[kept], self._vro[kept]
        self._images, self._multiplier = self._images[kept], self._multiplier[kept]
        self._mean, self._squares = self._mean[kept], self._squares[kept]

    def _move(self, targets: Targets, gradient: Tensor, step: int) -> None:
        assert self._params.steps
        cooling = (1 + math.cos(math.pi * step / self._params.steps)) / 2
        size = self._params.threat_model.epsilon * (
            _LAST_STEP + (_FIRST_STEP - _LAST_STEP) * cooling
        )
        self._mean.lerp_(gradient, 1 - _BETA1)
        self._squares.lerp_(gradient.square(), 1 - _BETA2)
        spread = (self._squares / (1 - _BETA2 ** (step + 1))).sqrt_().clamp_min_(1e-12)
        direction = self._mean / (1 - _BETA1 ** (step + 1)) / spread
        self._images = _projected(targets, self._images + size * direction)
        self._restore(targets, size)

    def _restore(self, targets: Targets, size: float) -> None:
        """One Newton step towards the wanted PCS, on the pixels that still have room for it."""
        with torch.enable_grad():
            leaf = self._images.detach().requires_grad_()
            error = margin_error(targets, self._sampler.model(leaf), self._wanted)
            slope = input_gradient(error, leaf)
        error = error.detach().nan_to_num(0)
        self._multiplier += _MULTIPLIER_STEP * error.clamp(-1, 1)
        downhill = -slope * per_image(error.sign())
        typical = downhill.square().mean((1, 2, 3), keepdim=True).sqrt().clamp_min(1e-12)
        furthest = _projected(targets, self._images + size * (downhill / typical).clamp(-2, 2))
        relief = ((furthest - self._images) * downhill).sum((1, 2, 3)).clamp_min(1e-12)
        self._images.lerp_(furthest, per_image((error.abs() / relief).clamp_max(1)))


def _projected(targets: Targets, images: Tensor, quantize: bool = False) -> Tensor:
    return targets.projected(images[:, None], quantize)[:, 0]


register_search(
    KukSearch(
        title="KuK by gradient",
        run=descend,
        batch_share=lambda params: params.step_passes // 2,
        usual_passes=lambda params: 3 * (params.step_passes + 2) * min(params.steps, _USUAL_STEPS),
        usual_runs=lambda params: 3 * min(params.steps, _USUAL_STEPS),
        round_name="Step",
    ),
    name="kuk-gradient",
    about="Makes images whose confidence and stability disagree in ways that ordinary images "
    "and attacks rarely show, such as errors that look sound. It has the same targets as KuK, "
    "and reaches more of them in far less time.",
    params=GradientParams,
    needs=("layers", "gradients"),
    usual_limit=100,
    rank=10,
)
