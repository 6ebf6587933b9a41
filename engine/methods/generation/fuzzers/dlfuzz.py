"""DLFuzz pushes up neurons that are covered often, covered rarely, or heavily weighted.

Guo et al. (2018), "DLFuzz: Differential Fuzzing Testing of Deep Learning Systems",
arXiv:1808.09413.
"""

from dataclasses import dataclass
from typing import Annotated, Literal

import torch
from torch import Tensor

from fissure.engine.jobs.context import Job
from fissure.engine.jobs.params import About
from fissure.engine.methods.generation.fuzzers.base import Fuzzer, unit_rms
from fissure.engine.methods.generation.fuzzers.findings import FuzzJudge
from fissure.engine.methods.generation.fuzzers.neuron_search import (
    AscentSettings,
    NeuronParams,
    NeuronSearch,
    highest,
)
from fissure.engine.methods.generation.fuzzers.runner import register_fuzzer

Selection = Literal["in-turn", "often", "rarely", "weight", "threshold"]

_IN_TURN: tuple[Selection, ...] = ("often", "rarely", "weight")
_HEAVY_SHARE, _RIVALS = 0.1, 4
_LEAST_GROWTH, _QUEUEING_DISTANCE = 0.01, 0.02


@dataclass(frozen=True, kw_only=True)
class DlfuzzParams(NeuronParams):
    form: Annotated[
        Literal["robot", "original"],
        About(
            "Form",
            "robot is the loop that RobOT and ADAPT compare with. original is that of DLFuzz's "
            "authors, whose steps all have the same length.",
            advanced=True,
        ),
    ] = "robot"
    selection: Annotated[
        Selection | None,
        About(
            "Choice of neurons",
            "Those covered often or rarely, the tenth with the highest weights, or those nearest "
            "the threshold. Auto takes the first three in turn, or weight in the original form.",
            advanced=True,
        ),
    ] = None


class Dlfuzz(NeuronSearch):
    params: DlfuzzParams
    usual_selection: Selection = "in-turn"

    def begin(self, judge: FuzzJudge, random: torch.Generator) -> None:
        super().begin(judge, random)
        self.latest = self._read(judge.clean)[1]

    def choose(self, random: torch.Generator) -> Tensor:
        selection = self.params.selection or self.usual_selection
        if selection != "in-turn":
            return self.chosen_by(selection, random)
        choices = torch.stack([self.chosen_by(each, random) for each in _IN_TURN])
        return choices[self.rounds % len(_IN_TURN), self.active_rows]

    def chosen_by(self, selection: Selection, random: torch.Generator) -> Tensor:
        count = self.settings.neurons
        if selection == "threshold":
            return highest(-(self.latest - self.params.threshold).abs(), count, random, noise=1e-6)
        if selection == "weight":
            weights = self.neurons.mean_weight
            heavy = weights.topk(max(round(_HEAVY_SHARE * len(weights)), 1)).indices
            scores = torch.zeros_like(self.latest).index_fill_(1, heavy, 1)
            return highest(scores, count, random)
        return self.by_count(selection == "often", random)

    def by_count(self, often: bool, random: torch.Generator) -> Tensor:
        return highest(self.counts if often else -self.counts, self.settings.neurons, random)

    def observe(self, scaled: Tensor, hit: Tensor, found: Tensor) -> None:
        super().observe(scaled, hit, found)
        self.latest = scaled


class OriginalDlfuzz(Dlfuzz):
    """Climbs the logits in steps of one length, and has one coverage for all seeds."""

    usual = AscentSettings(neurons=5, neuron_weight=0.5, step_size=0.02, steps_per_entry=5)
    usual_selection = "weight"
    scaling = "map"
    has_raw_steps = False

    def __init__(self, job: Job, params: DlfuzzParams) -> None:
        super().__init__(job, params)
        self.all_counts = torch.zeros(self.neurons.count, dtype=torch.long, device=self.device)
        self.ordinals = self.all_counts.new_zeros(1)  # of the group's seeds in the run, from 1

    def begin(self, judge: FuzzJudge, random: torch.Generator) -> None:
        super().begin(judge, random)
        self.all_counts += self.counts.sum(0)
        self.ordinals = self.ordinals[-1] + 1 + self.active_rows

    def misclassification_objective(self, logits: Tensor, labels: Tensor) -> Tensor:
        others = logits.scatter(1, labels[:, None], -torch.inf)
        rivals = others.topk(min(_RIVALS, logits.shape[1] - 1)).values
        return 0.5 * rivals.sum(1) - logits.gather(1, labels[:, None])[:, 0]

    def direction(self, gradient: Tensor) -> Tensor:
        return unit_rms(gradient)

    def by_count(self, often: bool, random: torch.Generator) -> Tensor:
        """Drawn in proportion to how often, or how seldom, they were covered."""
        odds = self.all_counts if often else self.all_counts.max() - self.all_counts
        count = min(self.settings.neurons, len(odds))
        return torch.multinomial((odds + 1e-6).expand_as(self.counts), count, generator=random)

    def worth_queueing(self, images: Tensor, hit: Tensor, gained: Tensor) -> Tensor:
        close = self.judge.relative_distance(self.active_rows, images) < _QUEUEING_DISTANCE
        return close & (gained / self.neurons.count > _LEAST_GROWTH / self.ordinals)

    def observe(self, scaled: Tensor, hit: Tensor, found: Tensor) -> None:
        super().observe(scaled, hit, found)
        self.all_counts += hit.sum(0)


def _make(job: Job, params: DlfuzzParams) -> Fuzzer:
    return (OriginalDlfuzz if params.form == "original" else Dlfuzz)(job, params)


register_fuzzer(
    _make,
    name="dlfuzz",
    title="DLFuzz",
    about="Follows the gradient towards a wrong answer, while it pushes up neurons that are "
    "chosen by how often they fire or how heavily they are weighted.",
    params=DlfuzzParams,
    paper='Guo, Jiang, Zhao, Chen and Sun, "DLFuzz: Differential Fuzzing Testing of Deep Learning '
    'Systems"',
    needs=("gradients", "layers"),
    rank=34,
)
