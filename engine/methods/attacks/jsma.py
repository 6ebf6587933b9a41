"""JSMA changes two values at a time: those that most favour one class over all the others.

Papernot, McDaniel, Jha, Fredrikson, Celik and Swami, "The Limitations of Deep Learning in
Adversarial Settings" (2016, arXiv:1511.07528).
"""

import math
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fissure.engine.core.errors import UserError
from fissure.engine.core.progress import Steps
from fissure.engine.core.wording import percent
from fissure.engine.data.imageset import ImageSet
from fissure.engine.jobs.context import Job
from fissure.engine.jobs.params import About
from fissure.engine.methods.attacks.base import FewPixelsParams, attack
from fissure.engine.methods.attacks.gradients import attack_gradient, forward_with_grad
from fissure.engine.methods.attacks.judge import Judge
from fissure.engine.methods.attacks.sizing import SizedParams
from fissure.engine.methods.attacks.threat_model import LEVELS
from fissure.engine.methods.attacks.timing import StepCounter
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.info import ModelInfo
from fissure.engine.results.blocks import Condition, Headline, Result, where
from fissure.engine.results.columns import declare_column

_CANDIDATES = 256  # the table of all pairs would have the square of the image's size
_TABLES_AT_ONCE = 16
_USUAL_STEPS = 25
_GROWTH_IF_COSTLY = 0.5
_FURTHEST_NEIGHBOUR = 8  # pixels

declare_column("values_changed", "Values changed", "How many pixel values the attack changed.")


@dataclass(frozen=True, kw_only=True)
class JsmaParams(SizedParams, FewPixelsParams):
    gamma: Annotated[
        float,
        About("Share changed γ", "The largest share of the values that may change.", low=0, high=1),
    ] = 0.12
    theta: Annotated[
        float,
        About(
            "Change θ",
            "What is added to a chosen value. Negative darkens.",
            low=-1,
            high=1,
            advanced=True,
        ),
    ] = 1.0
    growth: Annotated[
        float | None,
        About(
            "Growth",
            "Each step changes this share of the values changed so far, and at least a pair. More "
            "is quicker, and changes more than it needs to. Auto is 0, or 0.5 for a costly model.",
            low=0,
            high=1,
            advanced=True,
        ),
    ] = None

    full_effort: ClassVar = {"growth": 0.0}

    def on_costly(self, model: Classifier) -> dict[str, Any]:
        return {"growth": _GROWTH_IF_COSTLY}

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.theta == 0:
            raise UserError("With a theta of 0, nothing changes.", "Use 1, or -1 to darken.")

    def schedule(self, values: int) -> list[int]:
        """How many of an image's values each step changes."""
        allowed, changed, counts = 2 * int(self.gamma * values / 2 + 1e-9), 0, []
        while changed < allowed:
            pairs = max(int((self.growth or 0) * changed / 2), 1)
            counts.append(min(2 * pairs, allowed - changed))
            changed += counts[-1]
        return counts

    def settled(self, model: ModelInfo) -> Self:
        if not self.schedule(values := math.prod(model.input_shape)):
            raise UserError(
                f"A gamma of {self.gamma:g} is less than one pair of the image's {values:,} "
                "values, so nothing could change.",
                f"Give 2/{values} or more.",
            )
        if self.quantize and abs(self.theta) * LEVELS <= 0.5:
            raise UserError(
                f"A theta of {self.theta:g} is lost in rounding to 8 bits: nothing could change.",
                "Give 1/255 or more, or -1/255 or less.",
            )
        return super().settled(model)

    @property
    def pixels_allowed(self) -> str:
        return f"{percent(self.gamma)} of the values"


def _report(job: Job, params: JsmaParams, images: ImageSet) -> Result:
    counts = images["values_changed"][images["success"] & (images["distance"] > 0)]
    if not len(counts):
        return Result({"median_values_changed": None})
    median = float(np.median(counts))
    headline = Headline(
        "Median values changed",
        f"{median:g}",
        f"of {math.prod(job.info.input_shape):,}",
        "Among the images that were fooled. A colour pixel has three values.",
        (*where(success=True), Condition("distance", ">", 0)),
    )
    return Result({"median_values_changed": median}, (headline,))


@attack(
    "jsma",
    "JSMA",
    "Turns a few pixels fully on, chosen by their influence on the answer.",
    JsmaParams,
    paper='Papernot, McDaniel, Jha, Fredrikson, Celik and Swami, "The Limitations of Deep '
    'Learning in Adversarial Settings"',
    rank=50,
    columns={"values_changed": torch.long},
    report=_report,
)
def jsma(judge: Judge, params: JsmaParams) -> Steps[None]:
    rows, threat_model = judge.seeds, judge.threat_model
    images, targets = judge.clean[rows], _targets(judge)
    unused = images < 1 if params.theta > 0 else images > 0
    # If the class aimed at is never reached, the first image that met the judge's goal serves.
    fallback, has_fallback = judge.clean.clone(), torch.zeros_like(judge.labels, dtype=torch.bool)
    counts, counter = params.schedule(images[0].numel()), StepCounter()
    steps = len(counts)
    for step in range(steps + 1):
        admitted = threat_model.admit(images, judge.clean[rows])
        leaf, logits = forward_with_grad(judge, admitted)
        fallback[rows[~has_fallback[rows]]] = admitted[~has_fallback[rows]]
        has_fallback[rows] |= judge.goal_met(logits, rows)
        done = logits.argmax(1) == targets
        done[done.clone()] = judge.submit(rows[done], admitted[done])
        if step == steps:
            break
        if threat_model.norm == "l2":
            done |= threat_model.length(images - judge.clean[rows]) >= threat_model.epsilon
        gain, rest = _slopes(judge, rows, leaf, logits, targets)
        sign = math.copysign(1, params.theta)
        if not params.growth:
            chosen = best_pairs(sign * gain, sign * rest, unused)
        else:
            room = ((images + params.theta).clamp(0, 1) - images).abs() * unused
            chosen = most_salient(sign * gain, sign * rest, room, counts[step])
        images, unused = (images + params.theta * chosen).clamp_(0, 1), unused & ~chosen
        done |= ~chosen.flatten(1).any(1)
        rows, images, targets, unused = (part[~done] for part in (rows, images, targets, unused))
        yield counter.after(len(done), len(rows) * min(max(step, _USUAL_STEPS), steps - step))
        if not len(rows):
            break
    judge.submit(judge.standing(), fallback[judge.standing()])
    rounding = 0.501 / LEVELS if threat_model.quantize else 0  # of an original that is off the grid
    changed = (judge.images - judge.clean).abs() > rounding
    judge.flags["values_changed"] = changed.sum((1, 2, 3))


def _slopes(
    judge: Judge, rows: Tensor, leaf: Tensor, logits: Tensor, targets: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradients of the target's logit, and of the sum of the others."""
    two = logits.shape[1] == 2
    if two:  # only their difference means anything, and one may be constant
        logits = logits - logits.mean(1, keepdim=True)
    target_logit = logits.gather(1, targets[:, None])[:, 0]
    gain = attack_gradient(judge, rows, target_logit, leaf, retain_graph=not two)
    return gain, -gain if two else attack_gradient(judge, rows, logits.sum(1) - target_logit, leaf)


def _targets(judge: Judge) -> Tensor:
    """The target, or else a wrong class drawn for each seed."""
    labels, classes = judge.labels[judge.seeds], judge.logits.shape[1]
    if judge.target is not None:
        return torch.full_like(labels, judge.target)
    return (labels + 1 + judge.draws[judge.seeds].below(classes - 1)) % classes


def best_pairs(gain: Tensor, rest: Tensor, allowed: Tensor) -> Tensor:
    """A mask of each image's most salient pair of values. It is empty if no pair qualifies."""
    shape = gain.shape
    gain, rest, allowed = gain.flatten(1), rest.flatten(1), allowed.flatten(1)
    promise = (gain - rest).masked_fill(~allowed, -torch.inf)
    candidates = promise.topk(min(_CANDIDATES, gain.shape[1])).indices
    gains = gain.masked_fill(~allowed, -torch.inf).gather(1, candidates)
    losses = -rest.gather(1, candidates)
    best, count = [], candidates.shape[1]
    for up, down in zip(gains.split(_TABLES_AT_ONCE), losses.split(_TABLES_AT_ONCE), strict=True):
        saliency = (up[:, :, None] + up[:, None]).clamp_min_(0)
        saliency *= (down[:, :, None] + down[:, None]).clamp_min_(0)
        saliency.diagonal(dim1=1, dim2=2).zero_()
        best.append(saliency.flatten(1).max(1))
    value, place = (torch.cat(parts) for parts in zip(*best, strict=True))
    pair = candidates.gather(1, torch.stack([place // count, place % count], 1))
    return (torch.zeros_like(allowed).scatter_(1, pair, True) & (value > 0)[:, None]).view(shape)


def most_salient(gain: Tensor, rest: Tensor, room: Tensor, count: int) -> Tensor:
    """A mask of so many of each image's values, or fewer if too few are salient.

    Neighbours would mostly do the same job twice, so each must be the best of its surroundings.
    """
    saliency = gain.clamp_min(0).sqrt() * (-rest).clamp_min(0).sqrt() * room
    reach = min(int(math.sqrt(gain[0, 0].numel() / count) / 4), _FURTHEST_NEIGHBOUR)
    if reach:
        best = saliency.amax(1, keepdim=True)
        for window in ((2 * reach + 1, 1), (1, 2 * reach + 1)):
            best = F.max_pool2d(best, window, 1, (window[0] // 2, window[1] // 2))
        saliency = saliency * (saliency == best)
    values, places = saliency.flatten(1).topk(count)
    chosen = torch.zeros_like(gain, dtype=torch.bool).flatten(1)
    return chosen.scatter(1, places, values > 0).view(gain.shape)
