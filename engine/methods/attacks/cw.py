"""The Carlini–Wagner attack minimises the squared distance plus a weighted hinge on the logits.

Carlini and Wagner, "Towards Evaluating the Robustness of Neural Networks" (2017, arXiv:1608.04644).
"""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Literal, Self

import torch
from torch import Tensor

from fissure.engine.core.errors import UserError
from fissure.engine.core.progress import Steps
from fissure.engine.jobs.params import About
from fissure.engine.methods.attacks.base import AttackParams, ModeKey, attack
from fissure.engine.methods.attacks.cw_solved import solved_search
from fissure.engine.methods.attacks.gradients import attack_gradient, forward_with_grad
from fissure.engine.methods.attacks.judge import Judge
from fissure.engine.methods.attacks.sizing import SizedParams
from fissure.engine.methods.attacks.threat_model import LEVELS, per_image
from fissure.engine.methods.attacks.timing import StepCounter
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.info import ModelInfo

_STEPS, _SOLVED_STEPS = 1000, 10
_INSIDE = 0.999999  # artanh is infinite at black and white
_GROWTH = 10
_MOST_RATE = 0.5
_LEAST_TRAVEL = 0.1 / LEVELS
_LEAST_WEIGHT, _MOST_WEIGHT = 0.01, 100
_CHECKS, _SHORTEST_CHECK, _LEAST_FALL = 10, 10, 0.9999
_BETA_1, _BETA_2, _ADAM_FLOOR = 0.9, 0.999, 1e-8


@dataclass(frozen=True, kw_only=True)
class CwParams(SizedParams, AttackParams):
    norm: Annotated[
        Literal["l2"],
        About("Norm", "This attack is for l2 only; fmn does linf too.", advanced=True),
    ] = "l2"
    mode: ModeKey = "smallest"
    search: Annotated[
        Literal["rounds", "solved"] | None,
        About(
            "Search",
            "rounds tries one weight for the hinge after another, as the paper does. solved works "
            "the weight out at each step, and needs far fewer. Auto is rounds, unless the model is "
            "costly and the settings below are left as they are.",
        ),
    ] = None
    steps: Annotated[
        int | None,
        About(
            "Steps",
            "The most steps in one round. Auto is 1,000, or 10 in all if the weight is solved.",
            low=1,
            high=100_000,
        ),
    ] = None
    rounds: Annotated[
        int, About("Rounds", "Each round tries another weight for the hinge.", low=1, high=30)
    ] = 5
    constant: Annotated[
        float,
        About(
            "First weight",
            "The hinge's weight c in the first round.",
            low=1e-9,
            high=1e9,
            advanced=True,
        ),
    ] = 0.01
    learning_rate: Annotated[
        float, About("Learning rate", "Of Adam.", low=1e-9, high=10, advanced=True)
    ] = 0.005
    confidence: Annotated[
        float,
        About("Confidence κ", "The lead in logits that the search asks for.", low=0, advanced=True),
    ] = 0.0

    full_effort: ClassVar = {"search": "rounds", "steps": _STEPS}

    def on_costly(self, model: Classifier) -> dict[str, Any]:
        of_rounds = ("steps", "rounds", "constant", "learning_rate")
        untouched = all(getattr(self, key) == getattr(CwParams, key) for key in of_rounds)
        return {"search": "solved"} if untouched else {}

    @property
    def weaknesses(self) -> list[str]:
        if self.epsilon is None or (self.rounds > 2 and not self.confidence):
            return []
        return [
            "With fewer than three rounds, or a confidence above 0, the attack finds larger "
            "changes than it needs to, or none. Leave rounds and confidence out to do better."
        ]

    def settled(self, model: ModelInfo) -> Self:
        params = super().settled(model)
        if self.search == "solved":
            return replace(params, steps=self.steps or _SOLVED_STEPS)
        assert params.steps
        if self.learning_rate > _MOST_RATE:
            raise UserError(
                f"With a learning rate of {self.learning_rate:g}, each step throws pixels across "
                "much of their range, and the model would look too robust.",
                f"Give {_MOST_RATE:g} or less.",
            )
        # Adam moves a value by at most its learning rate, and tanh halves that.
        travel = params.steps * self.learning_rate / 2
        length = travel * math.sqrt(math.prod(model.input_shape))
        if travel < _LEAST_TRAVEL or length < (params.epsilon or 0):
            goal = "the budget" if params.epsilon else "any change that matters"
            raise UserError(
                f"With steps = {params.steps:,}, a learning rate of {self.learning_rate:g} cannot "
                f"reach {goal}, and the model would look too robust.",
                "Raise the learning rate or the steps, or leave both out.",
            )
        searches = self.rounds - 1
        highest, lowest = self.constant * _GROWTH**searches, self.constant / 2**searches
        if highest < _LEAST_WEIGHT or lowest > _MOST_WEIGHT:
            raise UserError(
                f"With rounds = {self.rounds}, a constant of {self.constant:g} never comes near a "
                "weight that finds small changes, and the model would look too robust.",
                "Leave constant out, or raise rounds.",
            )
        return params


@attack(
    "cw",
    "Carlini–Wagner",
    "Optimises for a small L2 change. It is the attack that most papers on detection use.",
    CwParams,
    paper='Carlini and Wagner, "Towards Evaluating the Robustness of Neural Networks"',
    rank=45,
)
def cw(judge: Judge, params: CwParams) -> Steps[None]:
    assert params.steps
    if params.search == "solved":
        yield from solved_search(judge, params.steps, params.confidence, params.mode == "smallest")
        return
    weight = judge.clean.new_full((len(judge.clean),), params.constant)
    too_low, enough = torch.zeros_like(weight), torch.full_like(weight, torch.inf)
    shortest, counter = torch.full_like(weight, torch.inf), StepCounter()
    for rounds_left in reversed(range(params.rounds)):
        rows = judge.standing() if params.mode == "fixed" else judge.seeds
        if not len(rows):
            return
        later = len(rows) * params.steps * rounds_left
        crossed = yield from _round(judge, rows, weight, shortest, params, counter, later)
        too_low, enough = (
            torch.where(crossed, too_low, weight),
            torch.where(crossed, weight, enough),
        )
        weight = torch.where(enough.isinf(), weight * _GROWTH, (too_low + enough) / 2)


def _round(
    judge: Judge,
    rows: Tensor,
    weight: Tensor,
    shortest: Tensor,
    params: CwParams,
    counter: StepCounter,
    later: int,
) -> Steps[Tensor]:
    """Says which images crossed the boundary, and lowers their squared distances in `shortest`."""
    assert params.steps
    crossed = torch.zeros_like(weight, dtype=torch.bool)
    clean = judge.clean[rows]
    unbounded = ((2 * clean - 1) * _INSIDE).atanh()
    first_moment, second_moment = torch.zeros_like(unbounded), torch.zeros_like(unbounded)
    checked = torch.full_like(weight[rows], torch.inf)
    check_every = max(params.steps // _CHECKS, _SHORTEST_CHECK)
    # Nearly every late step is a little nearer, so only the nearest of them goes to the judge.
    defer_submission = params.mode == "smallest" and not judge.is_random
    best, waiting = clean.clone(), torch.zeros_like(rows, dtype=torch.bool)
    for step in range(1, params.steps + 1):
        tanh = unbounded.tanh()
        images = (tanh + 1) / 2
        # Rounding undoes a change that only just works, so the model sees the rounded image.
        leaf, logits = forward_with_grad(
            judge, (images * LEVELS).round() / LEVELS if judge.threat_model.quantize else images
        )
        margin = judge.margin(logits, rows)
        gradient = attack_gradient(judge, rows, margin, leaf)
        seen, shortfall = leaf.detach(), params.confidence - margin.detach()
        won, squares = shortfall < 0, (seen - clean).square().sum((1, 2, 3))
        crossed[rows] |= won
        nearer = won & (squares < shortest[rows])
        if defer_submission:
            nearer &= judge.clear_win(rows, logits.detach())
            best, waiting = torch.where(nearer.view(-1, 1, 1, 1), seen, best), waiting | nearer
            shortest[rows] = torch.where(nearer, squares, shortest[rows])
        else:
            firm = judge.submit(rows[nearer], seen[nearer])
            beyond = squares[nearer].sqrt() > judge.threat_model.epsilon
            shortest[rows[nearer][firm | beyond]] = squares[nearer][firm | beyond]

        pull = per_image(weight[rows] * ~won)
        slope = (2 * (images - clean) - pull * gradient) * (1 - tanh.square()) / 2
        # Adam is written out because images leave the batch, which torch.optim does not allow.
        first_moment.lerp_(slope, 1 - _BETA_1)
        second_moment.lerp_(slope.square(), 1 - _BETA_2)
        scale = (second_moment / (1 - _BETA_2**step)).sqrt() + _ADAM_FLOOR
        unbounded -= params.learning_rate / (1 - _BETA_1**step) * first_moment / scale

        broken = judge.nearest(rows).isfinite()
        done = broken & (params.mode == "fixed") | (step == params.steps)
        if step % check_every == 0:
            loss = (images - clean).square().sum((1, 2, 3)) + weight[rows] * shortfall.clamp_min(0)
            done, checked = done | (loss > _LEAST_FALL * checked), loss
        if done.any():
            judge.submit(rows[done & waiting], best[done & waiting])
            judge.submit(rows[done & ~broken], seen[done & ~broken])
            rows, clean, checked, best = (x[~done] for x in (rows, clean, checked, best))
            state = (unbounded, first_moment, second_moment, waiting)
            unbounded, first_moment, second_moment, waiting = (x[~done] for x in state)
        yield counter.after(len(done), len(rows) * (params.steps - step) + later)
        if not len(rows):
            break
    return crossed
