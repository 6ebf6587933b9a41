"""DeepFool steps to the nearest boundary of the linearised model, and repeats.

Moosavi-Dezfooli, Fawzi and Frossard, "DeepFool: A Simple and Accurate Method to Fool Deep Neural
Networks" (2016, arXiv:1511.04599).
"""

from dataclasses import dataclass
from typing import Annotated, Self

import torch
from torch import Tensor

from fissure.engine.core.errors import UserError
from fissure.engine.core.progress import Steps
from fissure.engine.jobs.params import About
from fissure.engine.methods.attacks.base import AttackParams, ModeKey, NormKey, attack
from fissure.engine.methods.attacks.gradients import attack_gradient, forward_with_grad
from fissure.engine.methods.attacks.judge import Judge
from fissure.engine.methods.attacks.threat_model import per_image
from fissure.engine.methods.attacks.timing import StepCounter
from fissure.engine.models.info import ModelInfo

# Added to each later step, so that they do not creep up on the boundary for ever. The first step
# goes without: for an image that lies very near, the nudge would be most of the change.
_NUDGE = 1e-4
_FIRST_PUSH, _PUSH_GROWTH = 0.02, 1.5
_USUAL_STEPS = 4
_MOST_OVERSHOOT = 0.25


@dataclass(frozen=True, kw_only=True)
class DeepFoolParams(AttackParams):
    norm: NormKey = "l2"
    mode: ModeKey = "smallest"
    steps: Annotated[int, About("Steps", "The most steps for one image.", low=1, high=10_000)] = 50
    overshoot: Annotated[
        float,
        About(
            "Overshoot", "The share by which to go past the boundary.", low=0, high=1, advanced=True
        ),
    ] = 0.02
    candidates: Annotated[
        int,
        About(
            "Classes tried",
            "How many of the likeliest classes to consider.",
            low=2,
            high=1000,
            advanced=True,
        ),
    ] = 10

    def settled(self, model: ModelInfo) -> Self:
        if self.overshoot > _MOST_OVERSHOOT:
            raise UserError(
                f"An overshoot of {self.overshoot:g} makes each change far larger than it needs to "
                "be, and the model would look too robust.",
                f"Give {_MOST_OVERSHOOT:g} or less; 0.02 is usual.",
            )
        return super().settled(model)


@attack(
    "deepfool",
    "DeepFool",
    "Walks to the nearest decision boundary, and so finds a small change quickly.",
    DeepFoolParams,
    paper='Moosavi-Dezfooli, Fawzi and Frossard, "DeepFool: A Simple and Accurate Method to Fool '
    'Deep Neural Networks"',
    rank=40,
)
def deepfool(judge: Judge, params: DeepFoolParams) -> Steps[None]:
    rows = judge.seeds
    total = torch.zeros_like(judge.clean[rows])
    push = total.new_full((len(rows),), _FIRST_PUSH)
    counter = StepCounter()
    for step in range(params.steps + 1):
        images = (judge.clean[rows] + (1 + params.overshoot) * total).clamp_(0, 1)
        if step == params.steps:
            judge.submit(rows, images)
            return
        logits = judge.model.logits(images)
        crossed = judge.goal_met(logits, rows)
        firm = judge.submit_promising(rows, images, logits)
        # Across the boundary but beyond the budget: going further cannot help.
        length = judge.threat_model.length(images - judge.clean[rows])
        left = ~firm & ~(crossed & (length >= judge.threat_model.epsilon))
        rows, total, push, images, crossed = (x[left] for x in (rows, total, push, images, crossed))
        if not len(rows):
            return
        # Across the boundary until it is rounded to 8 bits: go on in the same direction.
        total[crossed] *= per_image(1 + push[crossed])
        push[crossed] *= _PUSH_GROWTH
        if not crossed.all():
            short = ~crossed
            total[short] += yield from boundary_step(
                judge, rows[short], images[short], params.candidates, _NUDGE if step else 0
            )
        yield counter.after(len(rows), len(rows) * min(_USUAL_STEPS, params.steps - step))


def boundary_step(
    judge: Judge, rows: Tensor, images: Tensor, candidates: int, nudge: float = 0
) -> Steps[Tensor]:
    """The shortest step across a linearised boundary between the likeliest classes.

    One gradient at a time is held, however many classes there are.
    """
    leaf, logits = forward_with_grad(judge, images)
    own, others = judge.split(logits, rows)
    if judge.target is None:
        at_start = judge.split(judge.clean_logits[rows], rows)[1]
        rivals = at_start.topk(min(candidates, logits.shape[1]) - 1).indices
        gaps = logits.gather(1, rivals) - own[:, None]
    else:
        gaps = (own - others.amax(1))[:, None]
    best, shortest = torch.zeros_like(images), torch.full_like(own, torch.inf).detach()
    for gap in gaps.unbind(1):
        gradient = attack_gradient(judge, rows, gap, leaf, retain_graph=True)
        direction = judge.threat_model.steepest(gradient)
        length = gap.detach().abs() / (gradient * direction).sum((1, 2, 3))
        nearer = length < shortest
        shortest = torch.where(nearer, length, shortest)
        best = torch.where(nearer.view(-1, 1, 1, 1), direction * per_image(length + nudge), best)
        yield None
    return best
