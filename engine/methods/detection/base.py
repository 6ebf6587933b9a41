"""What every detector offers, so that any of them can be scored, combined and attacked."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, Protocol, Self

from torch import Tensor

from fissure.engine.core.draws import ImageDraws
from fissure.engine.core.progress import Steps, Work
from fissure.engine.jobs.context import Job
from fissure.engine.jobs.method import Method, Step, Takes, method_named, register
from fissure.engine.jobs.params import About, Params, build
from fissure.engine.methods.attacks.base import QuantizeKey
from fissure.engine.methods.attacks.epsilon import (
    GENEROUS_ON_DIGITS,
    check_epsilon,
    epsilon_field,
    usual_epsilon,
)
from fissure.engine.methods.attacks.threat_model import ThreatModel
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.guard import Guard
from fissure.engine.models.info import ModelInfo
from fissure.engine.models.parts import affordable_count, is_costly
from fissure.engine.results.columns import Columns, declare_column

declare_column("score", "Score", "What the run ranks by. A detector's is higher for a suspect.")
declare_column("flagged", "Flagged", "Whether the detector calls the image adversarial.")

LeftOut = tuple[int, ...]  # calibration images that a fit must not see, by their `source`
OwnAttack = Literal["fgsm", "pgd", "deepfool", "cw"]
USUAL_ATTACKS: tuple[OwnAttack, ...] = ("fgsm", "pgd")
_KNOWING_IMAGES, _KNOWING_STEPS, _KNOWING_STEPS_IF_COSTLY = 50, 240, 60
_ATTACKED_ON_RESNET18, _FEWEST_IMAGES, _MOST_ATTACKED = 32, 8, 1000

FalseAlarmsKey = Annotated[
    float,
    About(
        "False alarms",
        "The false positive rate: the share of benign calibration images that may be flagged. "
        "More catches more attacks.",
        low=0.001,
        high=0.5,
    ),
]


class Detector(Protocol):
    """Fitted to one model, on calibration or training images."""

    def examine(self, images: Tensor, draws: ImageDraws) -> Steps[Columns]:
        """Gives the columns `score` (higher is more suspect), `flagged`, and any of its own."""

    def surrogate_score(self, images: Tensor, draws: ImageDraws) -> Tensor:
        """A differentiable stand-in for `score`, which the adaptive attack minimises.

        It gives one value for each image, and may be a noisy estimate.
        """


def testing_epsilon(model: ModelInfo) -> float:
    """An L∞ budget within which attacks usually succeed."""
    return usual_epsilon(model, "linf", linf_on_digits=GENEROUS_ON_DIGITS)


@dataclass(frozen=True, kw_only=True)
class AdaptiveParams(Params):
    """The attacks with which a defence is put to the test."""

    knowing_images: Annotated[
        int | None,
        About(
            "Knowing attacker's images",
            "How many images meet an adaptive attack, by someone who knows the detector and works "
            "round it. It is the hardest test, and the slowest; 0 leaves it out. Auto is 50, or "
            "fewer for a costly model.",
            low=0,
            advanced=True,
        ),
    ] = None
    knowing_steps: Annotated[
        int | None,
        About(
            "Knowing attacker's steps",
            "More is stronger and slower. Steps beyond 120 go only to the images that are still "
            "stopped. Auto is 240, or 60 for a costly model.",
            low=1,
            high=100_000,
            advanced=True,
        ),
    ] = None
    epsilon: Annotated[
        float | None,
        epsilon_field(
            auto="It limits the attacks that this run makes itself. Auto is 0.3 for small grey "
            "images, 8/255 for small colour ones, 4/255 for large ones.",
            advanced=True,
        ),
    ] = None
    quantize: QuantizeKey = True

    def __post_init__(self) -> None:
        check_epsilon(self.epsilon, "linf")

    @property
    def threat_model(self) -> ThreatModel:
        return ThreatModel("linf", self.epsilon, self.quantize)

    knowing_images_on_resnet18: ClassVar[int] = 12

    def sized(self, model: Classifier) -> Self:
        if not is_costly(model):
            return self
        wanted = self.knowing_images_on_resnet18
        images = affordable_count(model, wanted, _FEWEST_IMAGES, _KNOWING_IMAGES)
        return self._with_knowing(images, _KNOWING_STEPS_IF_COSTLY)

    def settled(self, model: ModelInfo) -> Self:
        epsilon = testing_epsilon(model) if self.epsilon is None else self.epsilon
        return replace(self._with_knowing(_KNOWING_IMAGES, _KNOWING_STEPS), epsilon=epsilon)

    def _with_knowing(self, images: int, steps: int) -> Self:
        return replace(
            self,
            knowing_images=images if self.knowing_images is None else self.knowing_images,
            knowing_steps=self.knowing_steps or steps,
        )


@dataclass(frozen=True, kw_only=True)
class DetectorParams(AdaptiveParams):
    """How a detector is put to the test. A detector's own settings are added to these."""

    attacks: Annotated[
        tuple[OwnAttack, ...] | None,
        About(
            "Attacks",
            "Those that the run makes itself, if it is given no image set. Auto is FGSM and PGD; "
            "mutation detection adds the others on a costly model.",
            advanced=True,
        ),
    ] = None
    attack_images: Annotated[
        int | None,
        About(
            "Images attacked",
            "How many images each of those attacks gets. Auto is all that are examined, or fewer "
            "for a costly model.",
            low=1,
            advanced=True,
        ),
    ] = None

    attacks_if_costly: ClassVar[tuple[OwnAttack, ...]] = USUAL_ATTACKS

    def sized(self, model: Classifier) -> Self:
        if not is_costly(model):
            return self
        images = affordable_count(model, _ATTACKED_ON_RESNET18, _FEWEST_IMAGES, _MOST_ATTACKED)
        return replace(
            super().sized(model),
            attacks=self.attacks or self.attacks_if_costly,
            attack_images=self.attack_images or images,
        )


# Makes a detector for the model and data of any job, whatever that job's own method is. It is
# called again on each resume and for each single image tried, so whatever is costly goes
# through `job.shared`.
FitDetector = Callable[[Job, Any], Work[Detector]]
# Given that detector too, makes the one that fewer calibration images would have given.
RefitDetector = Callable[[Job, Any, Any, LeftOut], Work[Detector]]
Refit = Callable[[LeftOut], Work[Detector]]  # the same, for one job and detector

_FITS: dict[str, FitDetector] = {}
_REFITS: dict[str, RefitDetector] = {}


def register_detector(
    fit: FitDetector,
    refit: RefitDetector,
    *,
    name: str,
    params: type[DetectorParams],
    exports: bool = False,
    **declaration: Any,
) -> None:
    """`declaration` holds the rest of the Method. If it `exports`, its detector has a `guard`."""

    def guard(job: Job, settings: DetectorParams) -> Work[Guard]:
        detector: Any = yield from fit(job, settings)
        made: Guard = detector.guard()
        return made

    register(
        Method(
            name=name,
            step=Step.DETECT,
            params=params,
            sized=params.sized,
            guard=guard if exports else None,
            takes=(Takes.MODEL, Takes.SETS),
            without_sets="New attacks, made now",
            on_one_image=True,
            **declaration,
        )
    )
    _FITS[name], _REFITS[name] = fit, refit


def is_detector(method: str) -> bool:
    return method in _FITS


def fitted_detector(
    job: Job, name: str, settings: Mapping[str, object], *, short_cuts: bool = False
) -> Work[tuple[Detector, Refit]]:
    """The detector of the method called `name`, fitted to the job's model.

    Without `short_cuts`, a costly model gets the defaults of a small one.
    """
    method = method_named(name)
    params = build(method.params, settings)
    if short_cuts and method.sized:
        params = method.sized(params, job.model)
    params = params.settled(job.info)
    detector = yield from _FITS[name](job, params)
    return detector, partial(_REFITS[name], job, params, detector)
