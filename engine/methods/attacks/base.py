"""What all attacks share: their settings, and the job that runs a search through the judge."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

import torch
from torch import Tensor

from fissure.engine.core.devices import is_gpu
from fissure.engine.core.errors import UserError
from fissure.engine.core.progress import Steps, Work
from fissure.engine.data.imageset import ImageSet
from fissure.engine.jobs.context import Batch, Findings, Job, PerImage
from fissure.engine.jobs.method import Method, Step, register
from fissure.engine.jobs.params import About, Params
from fissure.engine.methods.attacks.caveats import (
    RANDOM_DOUBT,
    THROUGH_THRESHOLDS,
    AttackCaveat,
    had_no_gradients,
    masking_doubts,
)
from fissure.engine.methods.attacks.epsilon import check_epsilon, epsilon_field, usual_epsilon
from fissure.engine.methods.attacks.gist import gist, next_step
from fissure.engine.methods.attacks.gradient_masking.detect import (
    check_masking,
    stored_masking,
    typical_images,
)
from fissure.engine.methods.attacks.judge import Judge
from fissure.engine.methods.attacks.report import describe_attack, survivors
from fissure.engine.methods.attacks.sizing import sizer, withheld_effort, withheld_text
from fissure.engine.methods.attacks.threat_model import Norm, ThreatModel
from fissure.engine.methods.attacks.timing import trial_seconds
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.info import Capability, ModelInfo
from fissure.engine.results.blocks import Headline, Note, Result

STAGE = "attack"
_POOLED_PASSES, _MOST_POOLED_VALUES = 4, 2**25

Mode = Literal["fixed", "smallest"]
EpsilonKey = Annotated[
    float | None,
    epsilon_field(
        auto="Auto is the usual budget for such images, or no limit when the smallest change is "
        "sought."
    ),
]
NormKey = Annotated[
    Norm,
    About(
        "Norm", "linf limits the change of each pixel; l2 limits the length of the whole change."
    ),
]
ModeKey = Annotated[
    Mode,
    About("Mode", "fixed spends the whole budget; smallest seeks the least change that fools."),
]
QuantizeKey = Annotated[
    bool,
    About(
        "8-bit images",
        "Judge images as they would be saved to a file. Turn off to compare with papers.",
        advanced=True,
    ),
]
TargetKey = Annotated[
    int | None,
    About(
        "Target class",
        "The number of the class that the model should answer. Auto takes any wrong one.",
        low=0,
        advanced=True,
    ),
]


@dataclass(frozen=True, kw_only=True)
class AttackParams(Params):
    epsilon: EpsilonKey = None
    norm: NormKey = "linf"
    mode: ModeKey = "fixed"
    quantize: QuantizeKey = True
    target: TargetKey = None
    uses_eot: ClassVar[bool] = False  # it averages the gradients of a random model

    def __post_init__(self) -> None:
        check_epsilon(self.epsilon, self.norm)

    @property
    def threat_model(self) -> ThreatModel:
        return ThreatModel(self.norm, self.epsilon, self.quantize)

    @property
    def allowance(self) -> str:
        """What the attack may change, in words."""
        return str(self.threat_model)

    @property
    def weaknesses(self) -> list[str]:
        """How these settings may make the model look more robust than the attack usually would."""
        return []

    def settled(self, model: ModelInfo) -> Self:
        self.check_target(model)
        if self.epsilon is None and self.mode == "fixed":
            return replace(self, epsilon=usual_epsilon(model, self.norm))
        return self

    def check_target(self, model: ModelInfo) -> None:
        if self.target is not None and self.target >= model.classes:
            raise UserError(
                f"The model has no class {self.target}.", f"Give 0 to {model.classes - 1}."
            )


@dataclass(frozen=True, kw_only=True)
class FewPixelsParams(AttackParams, ABC):
    """The settings of attacks that a count of pixels limits. ε is a second, optional limit."""

    epsilon: Annotated[
        float | None,
        epsilon_field(
            auto="Auto sets no such limit: this attack is limited by how many pixels it changes.",
            advanced=True,
        ),
    ] = None
    mode: Annotated[
        Literal["fixed"],
        About("Mode", "Fixed only; fmn seeks the smallest change.", advanced=True),
    ] = "fixed"

    @property
    @abstractmethod
    def pixels_allowed(self) -> str: ...

    @property
    def allowance(self) -> str:
        return self.pixels_allowed + ("" if self.epsilon is None else f", {self.threat_model}")

    def settled(self, model: ModelInfo) -> Self:
        self.check_target(model)
        return self


# Proposes images to the judge for the judge's seeds, of which there is at least one.
Search = Callable[[Judge, Any], Steps[None]]
S = TypeVar("S", bound=Search)
# Further summary keys and blocks, from the attacked images.
Report = Callable[[Job, Any, ImageSet], Result]


def several_passes(model: Classifier) -> int:
    """A shard for a search that splits its own passes. Survivors refill them as images retire."""
    size = model.batch_size
    room = _MOST_POOLED_VALUES // (size * math.prod(model.info.input_shape))
    return size * min(max(room, 1), _POOLED_PASSES) if is_gpu(model.device) else size


def attack(
    name: str,
    title: str,
    about: str,
    params: type[AttackParams],
    *,
    paper: str,
    needs: tuple[Capability, ...] = ("gradients",),
    rank: int = 50,
    columns: Mapping[str, torch.dtype] | None = None,
    report: Report | None = None,
    every_image: bool = False,
    shard_size: Callable[[Classifier], int] | None = None,
) -> Callable[[S], S]:
    """Registers a search as a method.

    The search fills `columns` in `judge.flags`, where they start as zeros. With `every_image`,
    it is called even for a batch without seeds.
    """

    def decorate(search: S) -> S:
        def per_batch(job: Job, settings: AttackParams, typical: Tensor | None = None) -> PerImage:
            return partial(
                attack_batch,
                search,
                job.quick_model,
                settings,
                columns=columns,
                every_image=every_image,
                typical=typical,
            )

        def work(job: Job, settings: AttackParams) -> Work[None]:
            typical = None
            if "gradients" in needs:
                yield from check_masking(job, STAGE, briefly=True)
                typical = typical_images(job, job.seeds)
            size = shard_size(job.model) if shard_size else None
            yield from run_stage(job, title, settings, per_batch(job, settings, typical), size)

        black_box = "" if "gradients" in needs else title
        register(
            Method(
                name=name,
                title=title,
                step=Step.ATTACK,
                about=about,
                params=params,
                sized=sizer(params),
                work=work,
                describe=partial(describe, report=report, black_box=black_box),
                estimate=lambda job, p: trial_seconds(job, per_batch(job, p.settled(job.info))),
                needs=needs,
                paper=paper,
                on_one_image=True,
                rank=rank,
            )
        )
        return search

    return decorate


def run_stage(
    job: Job, title: str, params: AttackParams, work: PerImage, shard_size: int | None = None
) -> Work[None]:
    name = f"{title}, {params.allowance if params.mode == 'fixed' else 'smallest change'}"
    yield from job.per_image(STAGE, job.seeds, work, name=name, shard_size=shard_size)


@torch.enable_grad()  # whatever the caller has set; it holds only between two yields
def attack_batch(
    search: Search,
    model: Classifier,
    params: AttackParams,
    batch: Batch,
    *,
    columns: Mapping[str, torch.dtype] | None = None,
    every_image: bool = False,
    typical: Tensor | None = None,
) -> Steps[Findings]:
    judge = Judge(
        model, batch.images, batch.labels, params.threat_model, params.target, batch.draws, typical
    )
    for name, kind in (columns or {}).items():
        judge.flags[name] = torch.zeros_like(batch.labels, dtype=kind)
    if (every_image or len(judge.seeds)) and params.threat_model.epsilon > 0:
        yield from search(judge, params)
    return judge.findings()


def describe(
    job: Job,
    params: AttackParams,
    report: Report | None = None,
    *,
    black_box: str = "",
    ensemble: bool = False,
) -> Result:
    """Builds an attack's result. `black_box` is the title of an attack that uses no gradients."""
    images = job.stage(STAGE)
    if images is None:
        return Result()
    more = report(job, params, images) if report else Result()
    if "unresolved" in more.summary:  # an adaptive attack has checked itself
        doubts = more.summary["unresolved"]
    else:
        doubts = [] if black_box else _doubts(job, params, images)
    withheld = withheld_effort(job.run, params)
    if withheld and (params.mode == "smallest" or survivors(images).any()):
        doubts = [*doubts, withheld_text(params, withheld)]
    blind = "gradients" not in job.info.capabilities or had_no_gradients(images)
    caveat = AttackCaveat(black_box, doubted=bool(doubts), unknown=ensemble and blind)
    summary, blocks = describe_attack(
        images,
        job.info,
        params.threat_model,
        caveat,
        smallest=params.mode == "smallest",
        target=params.target,
        allowance=params.allowance,
    )
    if not black_box:
        summary["unresolved"] = doubts
    summary["withheld_effort"] = withheld
    few_pixels = isinstance(params, FewPixelsParams)
    opening = gist(job, images, params.norm, params.target, caveat, few_pixels=few_pixels)
    step = next_step(job, images, withheld, ensemble)
    headlines = [block for block in blocks if isinstance(block, Headline)]
    *others, chart = (block for block in blocks if not isinstance(block, Headline))
    words = [opening, step, *headlines, *(Note(text, "warning") for text in doubts), *others]
    if stored_masking(job).pixel_thresholds:
        words.append(Note(THROUGH_THRESHOLDS))
    if job.inputs.sets and not job.seeds.bank.key.startswith("data/"):
        text = (
            "The attack began from images that another run had already changed. Clean accuracy, "
            "ε and every distance are measured from those, and not from the originals."
        )
        words.append(Note(text, "warning"))
    return Result(
        summary | more.summary, (*words, *more.blocks, chart), (job.shown(STAGE, images),)
    )


def _doubts(job: Job, params: AttackParams, images: ImageSet) -> list[str]:
    """Why the figure of a gradient attack that does not check itself may be far too high."""
    if params.mode == "fixed" and not survivors(images).any():
        return []
    doubts = masking_doubts(stored_masking(job)) + params.weaknesses
    if "pass_accuracy" in images.columns and not params.uses_eot:
        doubts.append(RANDOM_DOUBT)
    return doubts
