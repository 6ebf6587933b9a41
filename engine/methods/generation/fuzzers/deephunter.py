"""DeepHunter transforms images at random, and goes on from those that cover something new.

Xie et al. (2019), "DeepHunter: A Coverage-Guided Fuzz Testing Framework for Deep Neural Networks".
"""

from dataclasses import dataclass, replace
from typing import Annotated, Self

import numpy as np
import torch
from torch import Tensor

from fissure.engine.core.progress import Steps, Work
from fissure.engine.jobs.params import About
from fissure.engine.methods.coverage import criteria
from fissure.engine.methods.coverage.criteria import CoverageCriterion
from fissure.engine.methods.coverage.neurons import Neurons
from fissure.engine.methods.coverage.params import (
    MarginKey,
    NeuronKeys,
    SectionsKey,
    ThresholdKey,
    TopKey,
)
from fissure.engine.methods.coverage.profile import profile
from fissure.engine.methods.generation.fuzzers import transformations
from fissure.engine.methods.generation.fuzzers.base import (
    COVERAGE_CAPTION,
    CoverageFuzzer,
    Guidance,
    Turn,
)
from fissure.engine.methods.generation.fuzzers.findings import FuzzJudge, Proposals
from fissure.engine.methods.generation.fuzzers.params import FuzzParams, MutantsKey
from fissure.engine.methods.generation.fuzzers.runner import register_fuzzer
from fissure.engine.methods.generation.fuzzers.state import Stateful
from fissure.engine.methods.generation.fuzzers.transformations import ImageMutant, mutate
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.info import ModelInfo
from fissure.engine.results.blocks import Note
from fissure.engine.results.columns import declare_column

_CAPACITY = 32
_MUTANTS, _COSTLY_MUTANTS = 20, 12

declare_column("transformation", "Transformation", "The one large change that the image has had.")
declare_column(
    "geometric", "Moved or turned", "Such a change lies in no ε-ball, and may alter the true class."
)


@dataclass(frozen=True, kw_only=True)
class DeepHunterParams(FuzzParams):
    usual_steps, costly_steps, resnet18_seeds = 200, 24, 30

    criterion: Annotated[
        criteria.CriterionName,
        About(
            "Coverage criterion",
            "What counts as new. kmnc: a neuron takes a value that it has not had. nc: a neuron "
            "fires for the first time. nbc, snac: it leaves its usual range. tknc: it leads its "
            "layer.",
        ),
    ] = "kmnc"
    mutants: MutantsKey = None
    threshold: ThresholdKey = 0.75
    sections: SectionsKey = 1000
    margin: MarginKey = 0.0
    top: TopKey = 1

    def for_costly(self, model: Classifier) -> Self:
        return replace(super().for_costly(model), mutants=self.mutants or _COSTLY_MUTANTS)

    def settled(self, model: ModelInfo) -> Self:
        return replace(super().settled(model), mutants=self.turn_size)

    @property
    def turn_size(self) -> int:
        return self.mutants or _MUTANTS

    @property
    def own_rule(self) -> str:
        return (
            f"one transformation, plus changes to under {transformations.FEW_VALUES:.0%} of the "
            f"values or by under {transformations.SMALL_CHANGE:g}"
        )


class MutationCorpus(Stateful):
    """For each seed, the images that are worth mutating. They stay on the CPU, as OpenCV does."""

    def __init__(self, seeds: Tensor) -> None:
        self.images = seeds.new_zeros(len(seeds), _CAPACITY, *seeds.shape[1:])
        self.images[:, 0] = seeds
        self.references = self.images.clone()
        self.transformations = seeds.new_zeros(len(seeds), _CAPACITY, dtype=torch.long)
        self.fuzzed = torch.zeros_like(self.transformations)
        self.size = self.fuzzed.new_ones(len(seeds))
        self.cursor = torch.zeros_like(self.size)

    def next(self, row: int, random: np.random.Generator) -> int:
        """Walks round the entries. The more one was fuzzed, the likelier it is passed over."""
        slot = int(self.cursor[row]) % int(self.size[row])
        while random.random() >= max(0.2, 0.8 - 0.2 * int(self.fuzzed[row, slot])):
            slot = (slot + 1) % int(self.size[row])
        return slot

    def at(self, row: int, slot: int) -> ImageMutant:
        pixels = self.images[row, slot].numpy().copy(), self.references[row, slot].numpy().copy()
        return ImageMutant(*pixels, int(self.transformations[row, slot]))

    def mark_fuzzed(self, row: int, slot: int) -> None:
        self.fuzzed[row, slot] += 1
        self.cursor[row] = slot + 1

    def add(self, row: int, mutant: ImageMutant) -> None:
        """In a full list it replaces the entry that was fuzzed most, but never the seed."""
        slot = int(self.size[row])
        if slot < _CAPACITY:
            self.size[row] += 1
        elif not self.fuzzed[row, slot := 1 + int(self.fuzzed[row, 1:].argmax())]:
            return
        self.images[row, slot] = torch.from_numpy(mutant.image)
        self.references[row, slot] = torch.from_numpy(mutant.reference)
        self.transformations[row, slot], self.fuzzed[row, slot] = mutant.transformation, 0


class DeepHunter(CoverageFuzzer):
    """One coverage for the whole run, and one list of entries for each seed."""

    params: DeepHunterParams
    passes_per_step = 1.5

    @property
    def group_size(self) -> int:
        return min(max(self.model.pool_unit // self.params.turn_size, 1), 32)

    def prepare(self) -> Work[None]:
        self.neurons = Neurons(self.model)
        self.notes = [Note(f"Coverage is of {self.neurons}.")]
        self.criterion = yield from self._criterion()
        self.start_coverage(self.criterion.total)

    def _criterion(self) -> Work[CoverageCriterion]:
        params, ranges = self.params, None
        if params.criterion in criteria.PROFILED:
            ranges = yield from profile(self.job, self.neurons)
            self.notes.append(ranges.reference.note())
        keys = NeuronKeys(
            threshold=params.threshold,
            sections=params.sections,
            margin=params.margin,
            top=params.top,
        )
        return keys.criterion_named(params.criterion, self.neurons, ranges)

    def begin(self, judge: FuzzJudge, random: torch.Generator) -> None:
        super().begin(judge, random)
        self.cover_seeds(self._read(judge.clean)[1])
        self.entries = MutationCorpus(judge.admitted(self.active_rows, judge.clean).cpu())

    def turn(self, most: int, random: torch.Generator) -> Steps[Turn]:
        count, entries = min(most, self.params.turn_size), self.entries
        draws = np.random.default_rng(random.initial_seed())
        slots = [entries.next(row, draws) for row in range(len(self.active))]
        mutants: list[ImageMutant] = []
        for row, slot in enumerate(slots):
            parent = entries.at(row, slot)
            mutants += [mutate(parent, draws, self.params.quantize) for _ in range(count)]
        rows = self.active_rows.repeat_interleave(count)
        if self.params.epsilon is not None:
            mutants = self._within_epsilon(rows, mutants)
        images = self._stacked([mutant.image for mutant in mutants])
        logits, items = yield from self.in_batches(self._read, images)

        for row, slot in enumerate(slots):
            entries.mark_fuzzed(row, slot)
        wrong = self.judge.goal_met(logits, rows)
        novel = self.covered.add(items[~wrong]) > 0
        for number in (~wrong).nonzero()[novel, 0].tolist():
            entries.add(number // count, mutants[number])
        names = np.array(transformations.NAMES)[[mutant.transformation for mutant in mutants]]
        names = names[wrong.cpu().numpy()]
        geometric = np.isin(names, transformations.GEOMETRIC) & (self.params.epsilon is None)
        arrays = {"transformation": names, "geometric": geometric}
        found = Proposals(rows[wrong], images[wrong], arrays=arrays, logits=logits[wrong])
        return Turn(count, len(rows), found)

    def _stacked(self, images: list[np.ndarray]) -> Tensor:
        return torch.from_numpy(np.stack(images)).to(self.device)

    def _within_epsilon(self, rows: Tensor, mutants: list[ImageMutant]) -> list[ImageMutant]:
        images, references = (
            self.judge.admitted(rows, self._stacked(part)).cpu().numpy()
            for part in ([m.image for m in mutants], [m.reference for m in mutants])
        )
        return [
            ImageMutant(images[n], references[n], m.transformation) for n, m in enumerate(mutants)
        ]

    def _read(self, images: Tensor) -> tuple[Tensor, Tensor]:
        activations = self.neurons.read_all(images)
        return activations.logits, self.criterion.items(activations)

    @property
    def guidance(self) -> Guidance:
        title = f"{self.params.criterion.upper()} coverage"
        return Guidance(title, COVERAGE_CAPTION, notes=tuple(self.notes))


register_fuzzer(
    DeepHunter,
    name="deephunter",
    title="DeepHunter",
    about="Turns, shifts, blurs and speckles images at random, and goes on from those that make "
    "the model's neurons do something new. It needs no gradients.",
    params=DeepHunterParams,
    paper='Xie, Ma, Juefei-Xu, Xue, Chen, Liu, Zhao, Li, Yin and See, "DeepHunter: A '
    'Coverage-Guided Fuzz Testing Framework for Deep Neural Networks"',
    needs=("layers",),
    rank=31,
)
