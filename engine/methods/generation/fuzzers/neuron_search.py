"""The gradient loop that DeepXplore, DLFuzz and ADAPT share. They differ in the neurons chosen."""

from abc import abstractmethod
from dataclasses import asdict, dataclass, fields, replace
from typing import Annotated

import torch
from torch import Tensor

from fissure.engine.core.progress import Steps
from fissure.engine.jobs.context import Job
from fissure.engine.jobs.params import About
from fissure.engine.methods.coverage.criteria import NOTHING, nc
from fissure.engine.methods.coverage.neuron_layers import Scope
from fissure.engine.methods.coverage.neurons import Neurons, Scaling
from fissure.engine.methods.generation.fuzzers.base import (
    COVERAGE_CAPTION,
    NORMALISED,
    CoverageFuzzer,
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
from fissure.engine.methods.generation.fuzzers.state import Queues
from fissure.engine.models.gradients import log_odds_loss, raw_gradient
from fissure.engine.results.blocks import Note

_AUTO = " Auto is the authors' value."


@dataclass(frozen=True, kw_only=True)
class NeuronParams(GradientFuzzParams):
    usual_steps, costly_steps, resnet18_seeds = 200, 6, 30

    threshold: Annotated[
        float,
        About(
            "Threshold",
            "A neuron is covered once it rises above this, with its layer scaled from 0 to 1.",
            low=0,
            high=1,
            advanced=True,
        ),
    ] = 0.5
    layers: Annotated[
        Scope,
        About(
            "Layers",
            "Whose neurons count: every layer that computes, or the hidden activations only.",
            advanced=True,
        ),
    ] = "all"
    neurons: Annotated[
        int | None,
        About("Neurons", "How many neurons are pushed up together." + _AUTO, low=1, advanced=True),
    ] = None
    neuron_weight: Annotated[
        float | None,
        About(
            "Weight of the neurons",
            "How much they count beside the wrong answer; 0 ignores them." + _AUTO,
            low=0,
            advanced=True,
        ),
    ] = None
    steps_per_entry: Annotated[
        int | None,
        About(
            "Steps for each entry",
            "Steps with one choice of neurons." + _AUTO,
            low=1,
            high=100,
            advanced=True,
        ),
    ] = None


@dataclass(frozen=True)
class AscentSettings:
    """The settings whose usual values depend on the form of the search."""

    neurons: int
    neuron_weight: float
    step_size: float
    steps_per_entry: int

    def unless_set(self, params: NeuronParams) -> "AscentSettings":
        given = {field.name: getattr(params, field.name) for field in fields(self)}
        return replace(self, **{key: value for key, value in given.items() if value is not None})


def highest(scores: Tensor, count: int, random: torch.Generator, noise: float = 0.5) -> Tensor:
    """The neurons that score highest in each row. Noise of under one unit breaks the ties."""
    jitter = noise * torch.rand(scores.shape, generator=random, device=scores.device)
    return (scores + jitter).topk(min(count, scores.shape[1])).indices


class NeuronSearch(CoverageFuzzer):
    """Each seed has a coverage of its own, and is searched in rounds. A round starts from the seed,
    goes on from every image that raised the coverage, and ends when none is left."""

    params: NeuronParams
    usual = AscentSettings(neurons=10, neuron_weight=0.5, step_size=0.1, steps_per_entry=3)
    scaling: Scaling = "means"
    has_raw_steps = True

    def __init__(self, job: Job, params: NeuronParams) -> None:
        super().__init__(job, params)
        self.normalised = params.normalised and self.has_raw_steps
        step_size = normalised_step_size(job.info) if self.normalised else self.usual.step_size
        self.settings = replace(self.usual, step_size=step_size).unless_set(params)
        self.neurons = Neurons(self.model, params.layers)
        self.criterion = nc(self.neurons, params.threshold, self.scaling)
        self.start_coverage(self.neurons.count)

    def begin(self, judge: FuzzJudge, random: torch.Generator) -> None:
        super().begin(judge, random)
        items = self.criterion.items(self.neurons.read_all(judge.clean))
        self.cover_seeds(items)
        self.counts = (items != NOTHING).int()  # how often each seed's search covered each neuron
        self.rounds = torch.zeros_like(judge.labels)
        self.queues = Queues(judge.clean)
        self.queues.push(self.active_rows, judge.clean)

    @abstractmethod
    def choose(self, random: torch.Generator) -> Tensor:
        """The neurons to push up, for each seed."""

    def misclassification_objective(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The part of the objective that leads to a wrong answer."""
        if self.normalised:  # beside the neurons, a probability near 1 would count for nothing
            return 0.5 * log_odds_loss(logits, labels)
        return -0.5 * logits.softmax(1).gather(1, labels[:, None])[:, 0]

    def direction(self, gradient: Tensor) -> Tensor:
        return normalised(gradient) if self.normalised else gradient

    def worth_queueing(self, images: Tensor, hit: Tensor, gained: Tensor) -> Tensor:
        """`hit` are the neurons that each image covers, `gained` how many are new to the run."""
        return (hit & (self.counts == 0)).any(1)

    def observe(self, scaled: Tensor, hit: Tensor, found: Tensor) -> None:
        self.counts += hit

    def end_round(self, rows: Tensor, random: torch.Generator) -> None:
        self.rounds[rows] += 1
        self.queues.push(rows, self.judge.clean[rows])

    def turn(self, most: int, random: torch.Generator) -> Steps[Turn]:
        judge, rows = self.judge, self.active_rows
        path = yield from self._climb(min(most, self.settings.steps_per_entry), random)
        self.queues.pop(rows)
        proposed = []
        numbers = torch.arange(self.neurons.count, device=self.device)
        for images, logits, scaled in path:
            near, hit = judge.near(rows, images), scaled > self.params.threshold
            gained = self.covered.add(torch.where(hit & near[:, None], numbers, NOTHING))
            queued = near & self.worth_queueing(images, hit, gained)
            self.queues.push(rows[queued], images[queued])
            found = near & judge.goal_met(logits, rows)
            proposed.append((rows[found], images[found]))
            self.observe(scaled, hit, found)
        self.end_round(rows[self.queues.size == 0], random)
        return Turn(len(path), len(path) * len(rows), joined(proposed))

    def _climb(
        self, steps: int, random: torch.Generator
    ) -> Steps[list[tuple[Tensor, Tensor, Tensor]]]:
        """The image after each step from the oldest entries, with its logits and scaled neurons."""
        rows, labels, chosen = self.active_rows, self.judge.labels, self.choose(random)
        images = self.queues.oldest(rows)
        *_, gradient = yield from self.in_batches(self._ascent, images, labels, chosen)
        path = []
        for step in range(1, steps + 1):
            change = self.settings.step_size * self.direction(self.checked(rows, gradient))
            images = self.judge.projected(rows, images + change)
            if step < steps:
                read = self.in_batches(self._ascent, images, labels, chosen)
                logits, scaled, gradient = yield from read
            else:
                logits, scaled = yield from self.in_batches(self._read, images)
            path.append((images, logits, scaled))
        return path

    def _read(self, images: Tensor) -> tuple[Tensor, Tensor]:
        activations = self.neurons.read_all(images)
        return activations.logits, self.neurons.scaled(activations, self.scaling)

    @torch.enable_grad()
    def _ascent(self, images: Tensor, labels: Tensor, chosen: Tensor) -> tuple[Tensor, ...]:
        leaf = images.detach().requires_grad_()
        activations = self.neurons.read(leaf)
        pushed = self.settings.neuron_weight * activations.values.gather(1, chosen).sum(1)
        gradient = raw_gradient(
            pushed + self.misclassification_objective(activations.logits, labels), leaf
        )
        return activations.logits.detach(), self.neurons.scaled(activations, self.scaling), gradient

    @property
    def guidance(self) -> Guidance:
        note = f"Coverage is of {self.neurons}."
        return neuron_guidance(self.settings, f"{note} {NORMALISED}" if self.normalised else note)


def neuron_guidance(settings: AscentSettings, note: str, why_skipped: str = "") -> Guidance:
    summary = {"recipe": asdict(settings)}
    return Guidance(
        "Neuron coverage",
        COVERAGE_CAPTION,
        key="coverage",
        summary=summary,
        notes=(Note(note),),
        why_skipped=why_skipped,
    )
