"""The random patch attack paints four pixels at a random place, many times over.

It is the perturbation of Li, Zhang, Yan, Zhang, Zhang and Tse, "PEACEPACT: Prioritizing Examples
to Accelerate Perturbation-Based Adversary Generation for DNN Classification Testing" (2020).
"""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self

import torch
from torch import Tensor

from fissure.engine.core.draws import ImageDraws
from fissure.engine.core.errors import UserError
from fissure.engine.core.progress import Steps
from fissure.engine.data.imageset import ImageSet
from fissure.engine.data.shapes import shape_text
from fissure.engine.jobs.context import Job
from fissure.engine.jobs.params import About
from fissure.engine.methods.attacks.base import FewPixelsParams, attack
from fissure.engine.methods.attacks.judge import Judge
from fissure.engine.methods.attacks.sizing import SizedParams
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.info import ModelInfo
from fissure.engine.results.blocks import Condition, Result
from fissure.engine.results.columns import declare_column
from fissure.engine.results.stats import Rate, effective_count

declare_column("trial_rate", "Effective trials", "The share of patches that changed the answer.")
declare_column(
    "first_trial", "First effective trial", "The first patch to change the answer; 0 if none did."
)


PAPERS_TRIALS, PAPERS_SIZE, _PAPERS_SIDE = 100, 2, 28

TrialsKey = Annotated[
    int | None,
    About(
        "Trials",
        "Patches tried on each image. Auto is 100, or fewer for a costly model.",
        low=1,
        high=1_000_000,
    ),
]
SizeKey = Annotated[
    int | None,
    About(
        "Patch size",
        "Its side, in pixels. Auto is 2, or a fourteenth of the image's for a costly model.",
        low=1,
        high=10_000,
        advanced=True,
    ),
]


@dataclass(frozen=True, kw_only=True)
class PatchParams(SizedParams, FewPixelsParams):
    trials: TrialsKey = None
    size: SizeKey = None
    fill: Annotated[
        Literal["random", "inverted"],
        About("Fill", "One random colour, or the negative of what is there.", advanced=True),
    ] = "random"

    full_effort: ClassVar = {"trials": PAPERS_TRIALS}
    on_resnet18: ClassVar = {"trials": 20}

    @property
    def side(self) -> int:
        return self.size or PAPERS_SIZE

    @property
    def pixels_allowed(self) -> str:
        return f"one {self.side}×{self.side} patch"

    def on_costly(self, model: Classifier) -> dict[str, Any]:
        """The patch covers as much of the image as the paper's covers of a digit."""
        size = max(PAPERS_SIZE * min(model.info.input_shape[1:]) // _PAPERS_SIDE, PAPERS_SIZE)
        return super().on_costly(model) | {"size": size}

    def settled(self, model: ModelInfo) -> Self:
        if self.side > (side := min(model.input_shape[1:])):
            raise UserError(
                f"A patch of {self.side} pixels does not fit in {shape_text(model.input_shape)} "
                "images.",
                f"Give a size of {side} or less.",
            )
        return super().settled(model).filled({"size": PAPERS_SIZE})


def _report(job: Job, params: PatchParams, images: ImageSet) -> Result:
    assert params.trials
    hits = int((images["trial_rate"] * params.trials).round().sum())
    rate = Rate(hits, len(images) * params.trials, effective_count(images.groups))
    help = (
        "The share of all patches that changed the model's answer, whether right or wrong before."
    )
    headline = rate.headline("Effective trials", help, (Condition("first_trial", ">", 0),))
    return Result(rate.summary("trial_rate"), (headline,))


@attack(
    "patch",
    "Random patch",
    "Paints a tiny square at random, again and again. It needs only the model's answers.",
    PatchParams,
    paper='Li, Zhang, Yan, Zhang, Zhang and Tse, "PEACEPACT: Prioritizing Examples to Accelerate '
    'Perturbation-Based Adversary Generation for DNN Classification Testing"',
    needs=(),
    rank=70,
    columns={"trial_rate": torch.float32, "first_trial": torch.long},
    report=_report,
    every_image=True,
)
def patch(judge: Judge, params: PatchParams) -> Steps[None]:
    """Every image gets every trial: the counts rank inputs whose labels need not be known."""
    assert params.trials
    before, first = judge.clean_logits.argmax(1), judge.flags["first_trial"]
    hits = torch.zeros_like(first)
    for trial in range(1, params.trials + 1):
        images = judge.threat_model.admit(patched(judge.clean, params, judge.draws), judge.clean)
        logits = judge.answers(images)[0]
        changed = (logits.argmax(1) != before) & ~logits.isnan().any(1)
        hits += changed
        first.masked_fill_(changed & (first == 0), trial)
        rows = judge.standing()
        if trial < params.trials:
            judge.submit_promising(rows, images[rows], logits[rows])
        else:
            judge.submit(rows, images[rows])
        yield trial / params.trials
    judge.flags["trial_rate"] = hits.float() / params.trials


def patched(images: Tensor, params: PatchParams, draws: ImageDraws) -> Tensor:
    _, channels, height, width = images.shape
    rows, columns = (_span(side, params.side, draws) for side in (height, width))
    paint = 1 - images if params.fill == "inverted" else draws.uniform(channels, 1, 1).abs()
    return torch.where(rows[:, None, :, None] & columns[:, None, None, :], paint, images)


def _span(side: int, size: int, draws: ImageDraws) -> Tensor:
    """For each image, a mask of `size` neighbouring places out of `side`."""
    start = draws.below(side - size + 1, 1)
    places = torch.arange(side, device=start.device)
    return (start <= places) & (places < start + size)
