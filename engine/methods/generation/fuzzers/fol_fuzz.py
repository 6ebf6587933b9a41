"""FOL-Fuzz climbs towards a wrong answer and a high first-order loss (FOL) at once.

Wang et al. (2021), "RobOT: Robustness-Oriented Testing for Deep Learning Systems",
arXiv:2102.05913.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Annotated, Literal, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fissure.engine.core.progress import Steps, finish, within
from fissure.engine.jobs.context import Job
from fissure.engine.jobs.params import About
from fissure.engine.methods.attacks.threat_model import per_image
from fissure.engine.methods.generation.fuzzers.base import (
    NORMALISED,
    WIDEST_GROUP,
    Fuzzer,
    Guidance,
    Turn,
    joined,
    normalised,
)
from fissure.engine.methods.generation.fuzzers.findings import FuzzJudge
from fissure.engine.methods.generation.fuzzers.params import (
    GradientFuzzParams,
    normalised_step_size,
)
from fissure.engine.methods.generation.fuzzers.runner import register_fuzzer
from fissure.engine.methods.generation.fuzzers.state import Queues
from fissure.engine.methods.selection.fol import (
    fol_l2,
    logits_loss_and_gradient,
    measurable,
    widened,
)
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.gradients import log_odds_loss, raw_gradient
from fissure.engine.models.info import ModelInfo
from fissure.engine.models.pixel_thresholds import through_thresholds
from fissure.engine.results.blocks import Note

_PROBE_LENGTH = 1e-3  # far above float32's rounding, and short enough to cross few ReLU kinks
_RAW_STEP_SIZE = 0.1
_LARGEST_LIFT = 60.0  # as a logarithm
_FIRST_ORDER = (
    "Steps climb the odds of a wrong answer, and FOL only decides which images are kept. For the "
    "paper's objective, switch “Second order” on."
)


@dataclass(frozen=True, kw_only=True)
class FolFuzzParams(GradientFuzzParams):
    usual_steps, costly_steps, resnet18_seeds = 300, 3, 60

    fol_weight: Annotated[
        float,
        About(
            "Weight of FOL λ", "How much a steep loss counts in each step.", low=0, advanced=True
        ),
    ] = 1.0
    top_classes: Annotated[
        int,
        About(
            "Classes k",
            "Steps lower the true class, and raise the next k − 1.",
            low=1,
            advanced=True,
        ),
    ] = 5
    steps_per_entry: Annotated[
        int,
        About(
            "Steps for each entry", "Steps from each queued image.", low=1, high=100, advanced=True
        ),
    ] = 3
    flat_fol: Annotated[
        float,
        About(
            "Small FOL ξ", "An image whose FOL is below this is queued too.", low=0, advanced=True
        ),
    ] = 1e-18
    least_fol: Annotated[
        float,
        About(
            "Least FOL of a seed",
            "With raw steps, a seed whose FOL is no more than this barely moves, and is skipped.",
            low=0,
            advanced=True,
        ),
    ] = 0.001
    second_order: Annotated[
        bool | None,
        About(
            "Second order",
            "Climb the paper's objective, which takes the gradient of a gradient. Otherwise climb "
            "the odds of a wrong answer, at under half the cost. Auto is on, unless the model is "
            "costly and the steps are normalised.",
            advanced=True,
        ),
    ] = None
    counted: Annotated[
        Literal["paper", "code"],
        About(
            "What counts",
            "paper: a wrong answer that is near its seed and raised the FOL. code: every wrong "
            "answer on the way, however far, as in the authors' code.",
            advanced=True,
        ),
    ] = "paper"

    def for_costly(self, model: Classifier) -> Self:
        params = super().for_costly(model)
        if params.normalised and params.second_order is None:
            return replace(params, second_order=False)
        return params

    def settled(self, model: ModelInfo) -> Self:
        params = super().settled(model).preferring_normalised()
        usual = normalised_step_size(model) if params.normalised else _RAW_STEP_SIZE
        return replace(
            params,
            step_rule=params.step_rule or "raw",
            step_size=usual if self.step_size is None else self.step_size,
        )

    @property
    def relative_limit(self) -> float | None:
        return self.relative_distance if self.counted == "paper" else None

    @property
    def own_rule(self) -> str:
        return super().own_rule if self.counted == "paper" else "any distance"


def _with_gradient(
    model: nn.Module, leaf: Tensor, labels: Tensor, *, differentiable: bool, lifted: bool = False
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The logits; the probabilities and the cross-entropy's gradient, times a lift; and that lift.

    It is 1, or if `lifted` about the odds on the right answer, so that nothing underflows.
    """
    logits = model(leaf)
    odds = log_odds_loss(precise := widened(logits), labels)
    lift = (
        (-odds.detach()).nan_to_num(0).clamp(0, _LARGEST_LIFT if lifted else 0).exp().to(leaf.dtype)
    )
    gradient = raw_gradient(
        F.softplus(odds) * lift, leaf, retain_graph=True, create_graph=differentiable
    )
    return logits.detach(), precise.softmax(1) * lift[:, None], gradient, lift


@torch.enable_grad()
def has_second_derivative(model: nn.Module, image: Tensor, label: Tensor) -> bool:
    """A layer that lacks one either raises an error, or silently cuts the graph."""
    leaf = image.detach().requires_grad_()
    try:
        gradient = _with_gradient(model, leaf, label, differentiable=True)[2]
        return torch.autograd.grad(gradient.sum(), leaf, allow_unused=True)[0] is not None
    except RuntimeError:
        return False


def measure(model: nn.Module, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The logits and the FOL."""
    logits, _, gradient = logits_loss_and_gradient(model, images, labels)
    return logits, fol_l2(measurable(gradient))


@torch.enable_grad()
def ascent(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    rivals: Tensor,
    *,
    weight: float,
    exact: bool,
    lifted: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """The logits, the FOL, and the gradient of Σ p(rivals) − p(label) + weight × FOL.

    FOL is the length of a gradient, so its own gradient is of second order. If `lifted`, only
    the direction of that gradient is right.
    """
    leaf, exact = images.detach().requires_grad_(), exact and weight > 0
    logits, probabilities, gradient, lift = _with_gradient(
        model, leaf, labels, differentiable=exact, lifted=lifted
    )
    gradient = measurable(gradient)
    others = probabilities.scatter(1, labels[:, None], 0)  # 1 − p(label) would round to nothing
    objective = probabilities.gather(1, rivals).sum(1) + others.sum(1)
    length = (gradient.square().sum((1, 2, 3)) + 1e-30).sqrt()  # a root has no derivative at 0
    direction = raw_gradient(objective + weight * length if exact else objective, leaf)
    if weight and not exact:
        # The gradient of ‖g‖ is H g / ‖g‖: how g changes along its own direction.
        ahead = images + _PROBE_LENGTH * gradient / per_image(length)
        change = logits_loss_and_gradient(model, ahead, labels)[2] * per_image(lift) - gradient
        direction = direction + weight * change / _PROBE_LENGTH
    return logits, fol_l2(gradient.detach()) / lift, direction


@torch.enable_grad()
def first_order_ascent(
    model: nn.Module, images: Tensor, labels: Tensor, _rivals: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """As `ascent`, from the one gradient of the log-odds, of which the loss is the softplus.

    For two classes and a piecewise linear network, the two directions are the same.
    """
    leaf = images.detach().requires_grad_()
    logits = model(leaf)
    odds = log_odds_loss(logits, labels)
    direction = raw_gradient(odds, leaf)
    return logits.detach(), odds.detach().sigmoid() * fol_l2(measurable(direction)), direction


class FolFuzz(Fuzzer):
    params: FolFuzzParams

    def __init__(self, job: Job, params: FolFuzzParams) -> None:
        super().__init__(job, params)
        self.second_order = params.second_order is not False
        probe = job.tensors(job.seeds.head(1))
        self.exact = self.second_order and has_second_derivative(self.model, *probe)
        self.totals = torch.zeros(3, device=self.device)  # highest FOLs, the seeds' own, seeds
        if self.second_order:  # the graph is kept twice over
            self.batch_limit.size = max(self.model.batch_size // 4, 1)
        # A seed's queue tends to empty within a few entries, whatever the budget.
        usual_steps = 36 if params.normalised else 12
        share = min(1, usual_steps / (params.steps or 1))
        self.passes_per_step = (6 if self.second_order else 3) * share

    @property
    def group_size(self) -> int:
        """Wider than a batch, since most seeds are skipped or soon done."""
        return min(self.model.pool_unit, WIDEST_GROUP)

    def begin(self, judge: FuzzJudge, random: torch.Generator) -> None:
        super().begin(judge, random)
        measuring = self.in_batches(partial(measure, self.model), judge.clean, judge.labels)
        logits, self.seed_fol = finish(within(measuring, 0, 0))
        others = logits.scatter(1, judge.labels[:, None], -torch.inf)
        self.rivals = others.topk(min(self.params.top_classes, logits.shape[1]) - 1).indices
        self.best = torch.zeros_like(self.seed_fol)
        if not self.params.normalised:
            self.active = self.seed_fol > self.params.least_fol
        self.queues = Queues(judge.clean)
        self.queues.push(self.active_rows, judge.clean[self.active])
        own = self.seed_fol.sum()
        self.totals += torch.stack([own, own, own.new_tensor(len(logits))])

    def turn(self, most: int, random: torch.Generator) -> Steps[Turn]:
        params, judge, rows = self.params, self.judge, self.active_rows
        path = yield from self._climb(rows, min(most, params.steps_per_entry), random)
        before, highest = self.queues.oldest(rows), self.best.maximum(self.seed_fol)
        self.queues.pop(rows)
        proposed = []
        for images, logits, fol in path:
            near = judge.relative_distance(rows, images) < params.relative_distance
            admitted = near & (images != before).flatten(1).any(1)
            steeper = admitted & (fol > self.best[rows])
            self.best[rows[steeper]] = fol[steeper]
            queued = steeper | (admitted & (fol < params.flat_fol))
            self.queues.push(rows[queued], images[queued])
            found = (queued | (params.counted == "code")) & judge.goal_met(logits, rows)
            proposed.append((rows[found], images[found]))
            before = images
        self.active = self.queues.size > 0
        self.totals[0] += (self.best.maximum(self.seed_fol) - highest).sum()
        return Turn(len(path), len(path) * len(rows), joined(proposed))

    def _climb(
        self, rows: Tensor, steps: int, random: torch.Generator
    ) -> Steps[list[tuple[Tensor, Tensor, Tensor]]]:
        """The image after each step from the oldest entries, with its logits and its FOL."""
        images = self.queues.oldest(rows)
        labels, rivals = self.judge.labels[rows], self.rivals[rows]
        params, climb = self.params, self._ascent
        assert params.step_size is not None
        *_, direction = yield from self.in_batches(climb, images, labels, rivals)
        path = []
        for step in range(1, steps + 1):
            jitter = 0.5 + torch.rand(len(rows), generator=random, device=self.device)
            direction = self.checked(rows, direction)
            direction = normalised(direction) if params.normalised else direction
            change = per_image(params.step_size * jitter) * direction
            images = self.judge.projected(rows, images + change)
            if step < steps:
                logits, fol, direction = yield from self.in_batches(climb, images, labels, rivals)
            else:
                logits, fol = yield from self.in_batches(
                    partial(measure, self.model), images, labels
                )
            path.append((images, logits, fol))
        return path

    @cached_property
    def _quick_model(self) -> nn.Module:
        return through_thresholds(self.job.quick_model)

    def _ascent(self, *batch: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if not self.second_order:
            return first_order_ascent(self._quick_model, *batch)
        weight, lifted = self.params.fol_weight, self.params.normalised
        return ascent(self.model, *batch, weight=weight, exact=self.exact, lifted=lifted)

    def guidance_value(self) -> tuple[float, float]:
        highest, own, seeds = self.totals.tolist()
        return highest / seeds, own / seeds

    @property
    def guidance(self) -> Guidance:
        way = "exact" if self.exact else "finite difference"
        notes = [NORMALISED] * self.params.normalised + [_FIRST_ORDER] * (not self.second_order)
        return Guidance(
            "Mean highest FOL",
            "FOL is how steeply the model's loss changes at an image. This fuzzer raises it, where "
            "the others raise coverage.",
            key="mean_fol",
            summary={"second_order": way if self.second_order else "none"},
            notes=(Note(" ".join(notes)),) if notes else (),
            why_skipped="the loss is too flat to climb (FOL of "
            f"{self.params.least_fol:g} or less). That is usual where a model is very sure, and "
            "is no sign of robustness. Set “Step rule” to normalised, which searches every seed.",
        )


register_fuzzer(
    FolFuzz,
    name="fol-fuzz",
    title="FOL-Fuzz",
    about="Searches for wrong answers where the model's loss is steepest, which RobOT finds the "
    "most useful ones to retrain on.",
    params=FolFuzzParams,
    paper='Wang, Chen, Sun, Ma, Wang, Sun and Cheng, "RobOT: Robustness-Oriented Testing for Deep '
    'Learning Systems"',
    needs=("gradients",),
    rank=30,
)
