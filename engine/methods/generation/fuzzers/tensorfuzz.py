"""TensorFuzz adds noise, and goes on from images whose logits are unlike any seen so far.

Odena et al. (2019), "TensorFuzz: Debugging Neural Networks with Coverage-Guided Fuzzing",
arXiv:1807.10875.
"""

from dataclasses import dataclass, replace
from typing import Annotated, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fissure.engine.core.progress import Steps
from fissure.engine.jobs.context import Job
from fissure.engine.jobs.params import About
from fissure.engine.methods.attacks.epsilon import GENEROUS_ON_DIGITS, epsilon_field, usual_epsilon
from fissure.engine.methods.generation.fuzzers.base import Fuzzer, Guidance, Turn
from fissure.engine.methods.generation.fuzzers.findings import FuzzJudge, Proposals
from fissure.engine.methods.generation.fuzzers.params import FuzzParams, MutantsKey
from fissure.engine.methods.generation.fuzzers.runner import register_fuzzer
from fissure.engine.methods.generation.seeds import SeedChoiceKey
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.info import ModelInfo
from fissure.engine.results.blocks import Note

_NEWEST = 5
_MUTANTS, _COSTLY_MUTANTS, _COSTLY_GRID = 100, 6, 14
_NOVELTY, _NOVELTY_PER_CLASS = 1.0, 0.01
_CORPUS_VALUES, _CORPUS_ENTRIES = 2**20, (16, 1024)  # for each seed; the oldest give way


@dataclass(frozen=True, kw_only=True)
class TensorFuzzParams(FuzzParams):
    usual_steps, costly_steps, resnet18_seeds = 1000, 48, 16

    seed_choice: SeedChoiceKey = "least-sure"
    epsilon: Annotated[
        float | None,
        epsilon_field(auto="Auto is 0.3 for small grey images, and an attack's usual for others."),
    ] = None
    mutants: MutantsKey = None
    grid: Annotated[
        int | None,
        About(
            "Grid",
            "Add the noise in blocks, so many along each side. 0 gives each pixel its own, as the "
            "paper does, which a photo model mostly averages away. Auto is 0, or 14 if the model "
            "is costly.",
            low=0,
            high=4096,
            advanced=True,
        ),
    ] = None
    deviation: Annotated[
        float | None,
        About(
            "Noise",
            "The deviation of the noise in one mutation. Auto is 0.1, or if that is less ε/3, "
            "and ε on a grid.",
            low=0,
            high=1,
            advanced=True,
        ),
    ] = None
    novelty: Annotated[
        float | None,
        About(
            "Least novelty",
            "The squared distance from all earlier logits beyond which a mutant joins the corpus. "
            "Auto is 1, or less for a costly model with few classes.",
            low=0,
            advanced=True,
        ),
    ] = None

    def for_costly(self, model: Classifier) -> Self:
        novelty = min(_NOVELTY_PER_CLASS * model.info.classes, _NOVELTY)
        return replace(
            super().for_costly(model),
            mutants=self.mutants or _COSTLY_MUTANTS,
            grid=_COSTLY_GRID if self.grid is None else self.grid,
            novelty=novelty if self.novelty is None else self.novelty,
        )

    def settled(self, model: ModelInfo) -> Self:
        epsilon = self.epsilon
        if epsilon is None:
            epsilon = usual_epsilon(model, self.norm, linf_on_digits=GENEROUS_ON_DIGITS)
        deviation = min(0.1, epsilon if self.grid else epsilon / 3)
        return replace(
            super().settled(model),
            epsilon=epsilon,
            deviation=deviation if self.deviation is None else self.deviation,
            mutants=self.mutants or _MUTANTS,
            grid=self.grid or 0,
            novelty=_NOVELTY if self.novelty is None else self.novelty,
        )


def novel(logits: Tensor, corpus: Tensor, least: float) -> list[int]:
    """The rows that lie further than `least`, squared, from the corpus as it grows by them."""
    exactly = "donot_use_mm_for_euclid_dist"
    far = torch.cdist(logits, torch.cat([corpus, logits]), compute_mode=exactly).square() > least
    from_corpus, from_each_other = np.hsplit(far.cpu().numpy(), [len(corpus)])
    added: list[int] = []
    for row in np.flatnonzero(from_corpus.all(1)).tolist():
        if from_each_other[row, added].all():
            added.append(row)
    return added


class TensorFuzz(Fuzzer):
    """Each seed has a corpus of its own: in a shared one, the newest entries starve the rest."""

    params: TensorFuzzParams
    passes_per_step = 1.3

    def __init__(self, job: Job, params: TensorFuzzParams) -> None:
        super().__init__(job, params)
        assert params.mutants and params.novelty is not None
        self.mutants, self.novelty = params.mutants, params.novelty
        fitting = _CORPUS_VALUES // int(np.prod(job.info.input_shape))
        self.capacity = int(np.clip(fitting, *_CORPUS_ENTRIES))
        self.totals = torch.zeros(2, dtype=torch.long, device="cpu")  # entries, seeds

    @property
    def group_size(self) -> int:
        return min(max(self.model.pool_unit // self.mutants, 1), 16)

    def begin(self, judge: FuzzJudge, random: torch.Generator) -> None:
        super().begin(judge, random)
        count = len(judge.clean)
        self.images = judge.clean.new_zeros(count, self.capacity, *judge.clean.shape[1:])
        self.logits = judge.clean.new_zeros(count, self.capacity, judge.clean_logits.shape[1])
        self.images[:, 0], self.logits[:, 0] = judge.clean, judge.clean_logits
        self.added = self.totals.new_ones(count)
        self.totals += count

    def turn(self, most: int, random: torch.Generator) -> Steps[Turn]:
        assert self.params.deviation is not None
        count, draws = min(most, self.mutants), np.random.default_rng(random.initial_seed())
        slots = [self._pick(added, draws) for added in self.added.tolist()]
        rows = self.active_rows.repeat_interleave(count)
        parents = self.images[self.active_rows, rows.new_tensor(slots)].repeat_interleave(count, 0)
        noise = self._noise(parents, random)
        images = self.judge.admitted(rows, parents + self.params.deviation * noise)
        model = self.job.quick_model
        (logits,) = yield from self.in_batches(lambda batch: [model.logits(batch)], images)
        wrong = self.judge.goal_met(logits, rows)
        for row in range(len(slots)):
            right = (rows == row) & ~wrong
            self._extend(row, images[right], logits[right])
        return Turn(count, len(rows), Proposals(rows[wrong], images[wrong], logits=logits[wrong]))

    def _noise(self, like: Tensor, random: torch.Generator) -> Tensor:
        sides = [min(self.params.grid or side, side) for side in like.shape[2:]]
        noise = torch.randn(*like.shape[:2], *sides, generator=random, device=self.device)
        return F.interpolate(noise, like.shape[2:], mode="nearest") if self.params.grid else noise

    def _pick(self, added: int, draws: np.random.Generator) -> int:
        """One of the five newest entries, or as a sixth choice any entry."""
        back = int(draws.integers(min(added, _NEWEST) + 1))
        if back:
            return (added - back) % self.capacity
        return int(draws.integers(min(added, self.capacity)))

    def _extend(self, row: int, images: Tensor, logits: Tensor) -> None:
        added = int(self.added[row])
        new = novel(logits, self.logits[row, :added], self.novelty)
        for place, number in enumerate(new, added):
            slot = place % self.capacity
            self.images[row, slot], self.logits[row, slot] = images[number], logits[number]
        self.added[row] += len(new)
        self.totals[0] += len(new)

    def guidance_value(self) -> tuple[float, float]:
        entries, seeds = self.totals.tolist()
        return entries, seeds

    @property
    def guidance(self) -> Guidance:
        grid = self.params.grid
        note = (
            f"Noise is added in {grid}×{grid} blocks. For the paper's noise, pixel by pixel, set "
            "“Grid” to 0."
        )
        return Guidance(
            "Output coverage",
            "The number of images whose scores were unlike all earlier ones of their seed. The gap "
            "between the lines is what fuzzing adds.",
            key="corpus",
            notes=(Note(note),) if grid else (),
        )


register_fuzzer(
    TensorFuzz,
    name="tensorfuzz",
    title="TensorFuzz",
    about="Adds random noise again and again, and goes on from the images for which the model's "
    "scores are new. It needs nothing from the model but those scores.",
    params=TensorFuzzParams,
    paper='Odena, Olsson, Andersen and Goodfellow, "TensorFuzz: Debugging Neural Networks with '
    'Coverage-Guided Fuzzing"',
    rank=32,
)
