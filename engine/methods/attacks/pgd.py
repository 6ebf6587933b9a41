"""PGD and BIM take many small steps along the gradient. PGD starts from a random point.

Madry, Makelov, Schmidt, Tsipras and Vladu, "Towards Deep Learning Models Resistant to Adversarial
Attacks" (2018, arXiv:1706.06083). Kurakin, Goodfellow and Bengio, "Adversarial Examples in the
Physical World" (2017, arXiv:1607.02533).
"""

from dataclasses import dataclass, replace
from typing import Annotated, Self

import torch
from torch import Tensor

from fissure.engine.core.errors import UserError
from fissure.engine.core.progress import Steps, holding_at
from fissure.engine.jobs.params import About
from fissure.engine.methods.attacks.base import AttackParams, attack, several_passes
from fissure.engine.methods.attacks.gradients import loss_gradient
from fissure.engine.methods.attacks.judge import Judge
from fissure.engine.methods.attacks.sieve import Sieve
from fissure.engine.methods.attacks.threat_model import LEVELS, ThreatModel, per_image
from fissure.engine.methods.attacks.timing import StepCounter
from fissure.engine.models.info import ModelInfo

_FIRST_EPSILON, _GROWTH, _MOST_GROWTHS, _BISECTIONS = 0.3, 1.5, 20, 20
_USUAL_REACH, _LEAST_REACH = 2.5, 1.2  # what all the steps add up to, in units of ε
_SLACK = 1 + 1e-6  # for the rounding of a fraction such as 8/255


@dataclass(frozen=True, kw_only=True)
class PgdParams(AttackParams):
    steps: Annotated[
        int | None,
        About(
            "Steps",
            "More is stronger and slower. Auto is 40, or 10 for each try at a smallest change.",
            low=1,
            high=100_000,
        ),
    ] = None
    step_size: Annotated[
        float | None,
        About(
            "Step size",
            "The length of one step, with pixels running from 0 to 1, such as 2/255. It may not be "
            "longer than ε, and the steps must add up to ε. Auto is ε/10, or more for few steps.",
            low=0,
            advanced=True,
        ),
    ] = None
    retire: Annotated[
        bool,
        About(
            "Stop at first success",
            "Turn off to take every step. It is slower and breaks the same images, but the model "
            "is then wrong with confidence, which is the harder test of a detector.",
        ),
    ] = True

    @property
    def allowance(self) -> str:
        return str(self.threat_model) + ("" if self.retire else ", every step")

    def settled(self, model: ModelInfo) -> Self:
        params = super().settled(model)
        if self.mode == "smallest":
            if not self.retire:
                raise UserError(
                    "When the smallest change is sought, each try stops at its first success.",
                    "Leave retire out, or set mode to fixed.",
                )
            if self.step_size is not None:
                raise UserError(
                    "When the smallest change is sought, the step size follows each ε tried.",
                    "Leave the step size out.",
                )
            return replace(params, steps=self.steps or 10)
        steps = self.steps or 40
        if self.step_size is None:
            usual = params.threat_model.epsilon * max(0.1, _USUAL_REACH / steps)
            return replace(params, steps=steps, step_size=usual)
        _check_step_size(self.step_size, steps, params.threat_model)
        return replace(params, steps=steps)

    @property
    def weaknesses(self) -> list[str]:
        epsilon = self.threat_model.epsilon
        if not (self.steps and self.step_size is not None and epsilon):
            return []
        if self.step_size > _longest_step(self.steps, self.threat_model, share=0.5):
            fault = "is over half of ε, so the attack jumps past the best changes"
        elif self.steps > 1 and self.steps * self.step_size < _LEAST_REACH * epsilon:
            fault = f"barely reaches ε in {self.steps:,} steps"
        else:
            return []
        return [f"A step size of {self.step_size:.4g} {fault}. Leave it out to do better."]


def _longest_step(steps: int, threat_model: ThreatModel, share: float) -> float:
    """That share of ε, unless the steps are so few that they must be longer."""
    return (threat_model.asked or 0) * max(share, _USUAL_REACH / steps) * _SLACK


def _check_step_size(step_size: float, steps: int, threat_model: ThreatModel) -> None:
    if not threat_model.epsilon:
        return
    if step_size > _longest_step(steps, threat_model, share=1):
        raise UserError(
            f"A step size of {step_size:.4g} is longer than the whole budget ({threat_model}). The "
            "attack would jump from edge to edge, and the model would look too robust.",
            "Leave the step size out, or give one of about a tenth of ε.",
        )
    if steps * step_size * _SLACK < threat_model.epsilon:
        raise UserError(
            f"With steps = {steps:,}, a step size of {step_size:.4g} cannot reach the budget "
            f"({threat_model}), and the model would look too robust.",
            "Leave the step size out, or raise it or the steps until they add up to 2.5 times ε.",
        )


@attack(
    "pgd",
    "PGD",
    "Many small steps along the gradient, from a random start. The usual test of robustness.",
    PgdParams,
    paper='Madry, Makelov, Schmidt, Tsipras and Vladu, "Towards Deep Learning Models Resistant '
    'to Adversarial Attacks"',
    rank=10,
    shard_size=several_passes,
)
def pgd(judge: Judge, params: PgdParams) -> Steps[None]:
    return _search(judge, params, random_start=True)


@attack(
    "bim",
    "BIM",
    "Many small steps along the gradient, from the image itself.",
    PgdParams,
    paper='Kurakin, Goodfellow and Bengio, "Adversarial Examples in the Physical World"',
    rank=20,
    shard_size=several_passes,
)
def bim(judge: Judge, params: PgdParams) -> Steps[None]:
    return _search(judge, params, random_start=False)


def _search(judge: Judge, params: PgdParams, *, random_start: bool) -> Steps[None]:
    assert params.steps
    if params.mode == "smallest":
        yield from _smallest(judge, params.steps, random_start)
    else:
        epsilon = judge.clean.new_full((len(judge.seeds),), judge.threat_model.epsilon)
        step_size = torch.full_like(epsilon, params.step_size or 0)
        yield from run_pgd(
            judge, judge.seeds, epsilon, step_size, params.steps, random_start, retire=params.retire
        )


def run_pgd(
    judge: Judge,
    rows: Tensor,
    epsilon: Tensor,
    step_size: Tensor,
    steps: int,
    random_start: bool,
    *,
    retire: bool = True,
) -> Steps[Tensor]:
    """Says which of `rows` it broke. An image may retire once the judge accepts an iterate."""
    threat_model, sieve, attacked = judge.threat_model, Sieve(judge), rows
    images = clean = judge.clean[rows]
    if random_start:
        images = (clean + per_image(epsilon) * judge.noise(rows)).clamp_(0, 1)
    counter = StepCounter()
    for step in range(steps):
        logits, gradient = loss_gradient(judge, rows, images)
        # Without retiring, a first success is kept in case the last iterate fails.
        left = yield from sieve.sift(rows, images, logits, epsilon)
        images = threat_model.step(images, gradient, step_size, clean, epsilon)
        if retire and left is not None:
            state = (rows, images, clean, epsilon, step_size)
            rows, images, clean, epsilon, step_size = (part[left] for part in state)
        yield counter.after(len(logits), len(rows) * (steps - step - 1))
        if not len(rows):
            break
    if retire:  # on a GPU, those that the last step broke are still here
        left = (~sieve.broken[rows]).nonzero()[:, 0]
        rows, images, epsilon = rows[left], images[left], epsilon[left]
    sieve.broken[rows] |= judge.submit(rows, images, epsilon, overwrite=not retire)
    return sieve.broken[attacked]


def _smallest(judge: Judge, steps: int, random_start: bool) -> Steps[None]:
    """Grows ε until the attack succeeds, then bisects it, separately for each image."""
    rows, threat_model = judge.seeds, judge.threat_model
    widest, whole_levels = threat_model.widest(judge.clean), threat_model.whole_levels
    epsilon = judge.clean.new_full((len(rows),), min(_FIRST_EPSILON, widest))
    failed, bisections = torch.zeros_like(epsilon), torch.zeros_like(epsilon)
    worked = torch.full_like(epsilon, torch.inf)
    # The steps of one try add up to so many ε. From a random start they must cross the whole ball.
    relative_step = (2.5 if random_start else 10 / 6) / min(steps, 10)
    for attempt in range(_MOST_GROWTHS + _BISECTIONS + 1):
        if whole_levels:
            epsilon = (epsilon * LEVELS + 0.01).floor().clamp_min(1) / LEVELS
        one_try = run_pgd(judge, rows, epsilon, epsilon * relative_step, steps, random_start)
        broken = yield from holding_at(attempt / (8 if whole_levels else _BISECTIONS), one_try)
        bisections += worked.isfinite()
        failed, worked = torch.where(broken, failed, epsilon), torch.where(broken, epsilon, worked)
        growing = worked.isinf()
        epsilon = torch.where(growing, (epsilon * _GROWTH).clamp_max(widest), (failed + worked) / 2)
        resolution = 1.5 / LEVELS if whole_levels else 1e-4 * worked
        unsettled = torch.where(
            growing,
            failed < widest * 0.9999,
            (worked - failed > resolution) & (bisections < _BISECTIONS),
        )
        state, left = (rows, epsilon, failed, worked, bisections), unsettled.nonzero()[:, 0]
        rows, epsilon, failed, worked, bisections = (part[left] for part in state)
        if not len(rows):
            break
