"""ADAPT learns, as it goes, which kinds of neuron are worth pushing up.

Lee et al. (2020), "Effective White-box Testing of Deep Neural Networks with Adaptive
Neuron-Selection Strategy".
"""

from dataclasses import dataclass, replace
from typing import Annotated, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from fissure.engine.jobs.context import Job
from fissure.engine.jobs.params import About
from fissure.engine.methods.coverage.neuron_layers import KINDS
from fissure.engine.methods.coverage.neurons import Neurons
from fissure.engine.methods.generation.fuzzers.findings import FuzzJudge
from fissure.engine.methods.generation.fuzzers.neuron_search import (
    NeuronParams,
    NeuronSearch,
    highest,
)
from fissure.engine.methods.generation.fuzzers.runner import register_fuzzer
from fissure.engine.methods.generation.fuzzers.state import Stateful
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.info import ModelInfo

FIXED_FEATURES, FEATURES = 17, 29
_BOUND = 5.0
_GENERATIONS_REMEMBERED = 3
_POPULATION, _COSTLY_POPULATION = 100, 10


@dataclass(frozen=True, kw_only=True)
class AdaptParams(NeuronParams):
    population: Annotated[
        int | None,
        About(
            "Strategies",
            "How many ways of choosing neurons are tried before the best of them are bred. Auto "
            "is 100, or 10 with normalised steps on a costly model.",
            low=2,
            high=10_000,
            advanced=True,
        ),
    ] = None

    def for_costly(self, model: Classifier) -> Self:
        params = super().for_costly(model)
        usual = _COSTLY_POPULATION if params.normalised else _POPULATION
        return replace(params, population=self.population or usual)

    def settled(self, model: ModelInfo) -> Self:
        return replace(super().settled(model), population=self.population or _POPULATION)


def _ranks(values: Tensor) -> Tensor:
    """0 for the largest of each row."""
    return values.argsort(descending=True, stable=True).argsort()


def fixed_features(neurons: Neurons) -> Tensor:
    """The quarter of the depth, the tenth by weight (the lighter half as one), the layer's kind."""
    quarter = (4 * neurons.depth).long()
    tenth = (10 * _ranks(neurons.mean_weight) // neurons.count).clamp_max(5)
    kinds = quarter.new_tensor([KINDS.index(layer.kind) for layer in neurons.layers])
    parts = F.one_hot(quarter, 4), F.one_hot(tenth, 6), F.one_hot(kinds[neurons.layer_of], 7)
    return torch.cat(parts, 1).float()


def scores(strategies: Tensor, fixed: Tensor, counts: Tensor, by_findings: Tensor) -> Tensor:
    """Each seed's strategy times each neuron's features. The changing ones are: covered by a
    finding, never covered, and the tenth by count among those covered."""
    changing, covered = strategies[:, FIXED_FEATURES:], counts > 0
    tenth = 10 * _ranks(counts) // covered.sum(1, keepdim=True).clamp_min(1)
    standing = changing.gather(1, torch.where(covered, 2 + tenth, 1))
    return strategies[:, :FIXED_FEATURES] @ fixed.T + by_findings * changing[:, :1] + standing


def parents(covered: Tensor, count: int) -> Tensor:
    """Rows that add the most neurons to those chosen before them, and then the fullest rows."""
    chosen: list[int] = []
    left = covered.clone()
    while len(chosen) < count and left.any():
        chosen.append(int(left.sum(1).argmax()))
        left &= ~left[chosen[-1]].clone()
    totals = covered.sum(1)
    totals[chosen] = -1
    return torch.cat([totals.new_tensor(chosen), totals.topk(count - len(chosen)).indices])


class Breeder(Stateful):
    """Hands out strategies, hears what each covered, and breeds more when they run out."""

    def __init__(self, population: int, neurons: int, device: torch.device) -> None:
        self.population = population
        self.waiting = torch.zeros(0, FEATURES, device=device)
        self.tried = torch.zeros_like(self.waiting)
        self.covered = torch.zeros(0, neurons, dtype=torch.bool, device=device)

    def record(self, strategies: Tensor, covered: Tensor) -> None:
        latest = slice(-_GENERATIONS_REMEMBERED * self.population, None)
        self.tried = torch.cat([self.tried, strategies])[latest]
        self.covered = torch.cat([self.covered, covered])[latest]

    def take(self, count: int, random: torch.Generator) -> Tensor:
        while len(self.waiting) < count:
            self.waiting = torch.cat([self.waiting, self._generation(random)])
        taken, self.waiting = self.waiting[:count].clone(), self.waiting[count:]
        return taken

    def _generation(self, random: torch.Generator) -> Tensor:
        shape, device = (self.population, FEATURES), self.waiting.device
        uniform = torch.rand(shape, generator=random, device=device)
        if len(self.tried) < self.population:
            return _BOUND * (2 * uniform - 1)
        best = self.tried[parents(self.covered, self.population // 2)]
        pairs = torch.randint(len(best), (2, self.population), generator=random, device=device)
        children = torch.where(uniform < 0.5, best[pairs[0]], best[pairs[1]])
        noise = torch.randn(shape, generator=random, device=device)
        return (children + noise).clamp(-_BOUND, _BOUND)


class Adapt(NeuronSearch):
    """Each round of each seed tries one strategy. All seeds learn together, so a strategy is
    credited only with the neurons that its seed did not cover by itself."""

    params: AdaptParams

    def __init__(self, job: Job, params: AdaptParams) -> None:
        super().__init__(job, params)
        self.features = fixed_features(self.neurons)
        self.breeder = Breeder(params.population or _POPULATION, self.neurons.count, self.device)

    def begin(self, judge: FuzzJudge, random: torch.Generator) -> None:
        super().begin(judge, random)
        self.own = self.counts > 0
        self.by_findings, self.in_round = torch.zeros_like(self.own), torch.zeros_like(self.own)
        self.strategies = self.breeder.take(len(self.own), random)

    def choose(self, random: torch.Generator) -> Tensor:
        scored = scores(self.strategies, self.features, self.counts, self.by_findings)
        return highest(scored, self.settings.neurons, random, noise=1e-3)

    def observe(self, scaled: Tensor, hit: Tensor, found: Tensor) -> None:
        super().observe(scaled, hit, found)
        self.in_round |= hit
        self.by_findings |= hit & found[:, None]

    def finish_group(self) -> None:
        """A short search may end no round, and would then teach the later seeds nothing."""
        if self.normalised:
            begun = self.in_round.any(1)
            self.breeder.record(self.strategies[begun], (self.in_round & ~self.own)[begun])

    def end_round(self, rows: Tensor, random: torch.Generator) -> None:
        super().end_round(rows, random)
        self.breeder.record(self.strategies[rows], (self.in_round & ~self.own)[rows])
        self.strategies[rows] = self.breeder.take(len(rows), random)
        self.in_round[rows] = False


register_fuzzer(
    Adapt,
    name="adapt",
    title="ADAPT",
    about="Follows the gradient towards a wrong answer, and learns as it goes which neurons to "
    "push up so as to cover the most.",
    params=AdaptParams,
    paper='Lee, Cha, Lee and Oh, "Effective White-box Testing of Deep Neural Networks with '
    'Adaptive Neuron-Selection Strategy"',
    needs=("gradients", "layers"),
    rank=35,
)
