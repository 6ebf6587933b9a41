"""What a fuzzer must provide. The budget, the checkpoints and the result are not its concern."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor

from fissure.engine.core.oom import BatchLimit
from fissure.engine.core.progress import Steps, Work
from fissure.engine.jobs.context import Job
from fissure.engine.methods.attacks.threat_model import ThreatModel
from fissure.engine.methods.coverage.criteria import Covered
from fissure.engine.methods.generation.fuzzers.findings import FuzzJudge, Proposals
from fissure.engine.methods.generation.fuzzers.state import Stateful
from fissure.engine.models.gradients import finite
from fissure.engine.models.pixel_thresholds import through_thresholds
from fissure.engine.results.blocks import Note

COVERAGE_CAPTION = (
    "The gap between the lines is what fuzzing adds to the seeds. Coverage describes the test "
    "images, and is no evidence of robustness."
)
NORMALISED = (
    "Every step has the same length, so that seeds which the model is sure of are searched too. "
    "For the paper's steps, set “Step rule” to raw."
)
WIDEST_GROUP = 256  # seeds: their queues are all in memory


class Guidance(Struct, frozen=True):
    """What a fuzzer tries to raise, for its plot, and what the reader should know of the search."""

    title: str
    caption: str
    key: str = "coverage"  # in the summary; coverage is a share, and is plotted as a percentage
    summary: dict[str, Any] = {}
    notes: tuple[Note, ...] = ()
    why_skipped: str = ""


class Turn(Struct, frozen=True):
    steps: int  # for each seed
    tried: int  # changed images, over all seeds
    proposals: Proposals


class Fuzzer(Stateful, ABC):
    """Works on one group of seeds at a time, all in step. Rows index that group."""

    passes_per_step = 3.0  # about what a step costs, in forward passes

    judge: FuzzJudge
    active: Tensor  # the seeds whose search is still going

    def __init__(self, job: Job, params: Any) -> None:
        self.job, self.device, self.params = job, job.device, params
        self.model = through_thresholds(job.model)
        self.batch_limit = BatchLimit(self.model.batch_size)

    @property
    def group_size(self) -> int:
        return min(max(self.model.pool_unit // 4, 1), WIDEST_GROUP)

    def prepare(self) -> Work[None]:
        """Slow preparation, which is not charged to the budget."""
        yield from ()

    def begin(self, judge: FuzzJudge, random: torch.Generator) -> None:
        self.judge = judge
        self.active = torch.ones_like(judge.labels, dtype=torch.bool)
        self.bad_gradient = torch.zeros_like(self.active)

    @abstractmethod
    def turn(self, most: int, random: torch.Generator) -> Steps[Turn]:
        """Take up to `most` steps for each active seed.

        No state may change before the last yield: a run that is stopped takes the turn again.
        """

    def finish_group(self) -> None:
        """Called when the group's budget is spent."""
        return

    @abstractmethod
    def guidance_value(self) -> tuple[float, float]:
        """The guidance's measure for everything tried so far, and for the seeds alone."""

    @property
    @abstractmethod
    def guidance(self) -> Guidance: ...

    @property
    def active_rows(self) -> Tensor:
        return self.active.nonzero()[:, 0]

    def in_batches(
        self, function: Callable[..., Sequence[Tensor]], *tensors: Tensor
    ) -> Steps[list[Tensor]]:
        """`function` of each batch of the tensors, joined. Batches halve if memory runs out."""

        def one_batch(rows: slice) -> Steps[Sequence[Tensor]]:
            result = function(*(tensor[rows] for tensor in tensors))
            yield None
            return result

        parts = yield from self.batch_limit.each(len(tensors[0]), one_batch)
        return [torch.cat(column) for column in zip(*parts, strict=True)]

    def checked(self, rows: Tensor, gradient: Tensor) -> Tensor:
        """Makes the gradient finite, and notes for the result the seeds where it was not."""
        self.bad_gradient[rows] |= ~gradient.isfinite().flatten(1).all(1)
        return finite(gradient)


class CoverageFuzzer(Fuzzer):
    """A fuzzer that is guided by one coverage for the whole run."""

    def start_coverage(self, total: int) -> None:
        self.covered, self.by_seeds = Covered(total, self.device), Covered(total, self.device)

    def cover_seeds(self, items: Tensor) -> None:
        self.covered.add(items)
        self.by_seeds.add(items)

    def guidance_value(self) -> tuple[float, float]:
        return self.covered.share, self.by_seeds.share


def unit_rms(gradient: Tensor) -> Tensor:
    return gradient / (gradient.square().mean((1, 2, 3), keepdim=True).sqrt() + 1e-5)


def normalised(gradient: Tensor) -> Tensor:
    """As `unit_rms`, however small the gradient is."""
    return ThreatModel("l2", None).steepest(gradient) * gradient[0].numel() ** 0.5


def joined(parts: Sequence[tuple[Tensor, Tensor]]) -> Proposals:
    """Joins the rows and images that the steps of a turn propose."""
    rows, images = (torch.cat(column) for column in zip(*parts, strict=True))
    return Proposals(rows, images)
