"""The settings that the fuzzers share: a budget of work, and a rule on distance."""

from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, Literal, Self

from fissure.engine.jobs.params import About, Params
from fissure.engine.methods.attacks.base import QuantizeKey
from fissure.engine.methods.attacks.epsilon import check_epsilon, epsilon_field, usual_epsilon
from fissure.engine.methods.attacks.threat_model import Norm, ThreatModel
from fissure.engine.methods.generation.seeds import MostSeedsKey, SeedChoiceKey
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.info import ModelInfo
from fissure.engine.models.parts import affordable_count, is_costly

_FEWEST_SEEDS, _MOST_SEEDS = 8, 500
_STEP_SHARE = 0.25  # of an attack's usual L∞ budget: one grey level on a photo

FuzzNormKey = Annotated[
    Norm,
    About(
        "Norm",
        "How ε and each finding's size are measured: linf is the largest change of any pixel, l2 "
        "the length of the whole change.",
        advanced=True,
    ),
]
MutantsKey = Annotated[
    int | None,
    About(
        "Mutants",
        "How many are made from each image that is picked. Auto is the authors' number, or fewer "
        "if the model is costly.",
        low=1,
        high=1000,
        advanced=True,
    ),
]
StepSizeKey = Annotated[
    float | None,
    About(
        "Step size",
        "What a raw gradient is multiplied by; Auto is the authors' value. For a normalised step, "
        "the root mean square of the change; Auto is a quarter of an attack's usual ε.",
        low=0,
        advanced=True,
    ),
]


@dataclass(frozen=True, kw_only=True)
class FuzzParams(Params):
    usual_steps: ClassVar[int]
    costly_steps: ClassVar[int]  # in their place, on a costly model
    resnet18_seeds: ClassVar[int]  # how many seeds ResNet-18 can afford with those

    seconds: Annotated[
        float | None,
        About("Seconds", "A time limit for the whole search, shared among the seeds.", low=0.1),
    ] = None
    steps: Annotated[
        int | None,
        About(
            "Steps for each seed",
            "How many changed images may be tried for each seed. Unlike a time limit, this gives "
            "the same result on every run. Auto is the usual number, fewer if the model is "
            "costly, or as many as fit the time.",
            low=1,
            high=10_000_000,
        ),
    ] = None
    most_seeds: MostSeedsKey = None
    seed_choice: SeedChoiceKey = "random"
    epsilon: Annotated[
        float | None,
        epsilon_field(
            auto="Auto sets none: this fuzzer has a distance rule of its own.", advanced=True
        ),
    ] = None
    norm: FuzzNormKey = "linf"
    findings_per_seed: Annotated[
        int,
        About(
            "Findings kept for each seed",
            "Later findings are counted, but not stored: most are near copies of the first.",
            low=1,
            high=10_000,
            advanced=True,
        ),
    ] = 10
    quantize: QuantizeKey = True

    def __post_init__(self) -> None:
        check_epsilon(self.epsilon, self.norm)

    def sized(self, model: Classifier) -> Self:
        return self.for_costly(model) if is_costly(model) else self

    def for_costly(self, model: Classifier) -> Self:
        if self.seconds:  # the clock decides
            return self
        seeds = affordable_count(model, self.resnet18_seeds, _FEWEST_SEEDS, _MOST_SEEDS)
        most_seeds = seeds if self.most_seeds is None else self.most_seeds
        return replace(self, steps=self.steps or self.costly_steps, most_seeds=most_seeds)

    def settled(self, model: ModelInfo) -> Self:
        unlimited = self.steps is None and self.seconds is None
        return replace(self, steps=self.usual_steps) if unlimited else self

    @property
    def threat_model(self) -> ThreatModel:
        return ThreatModel(self.norm, self.epsilon, self.quantize)

    @property
    def relative_limit(self) -> float | None:
        """What the length of a change must stay under, as a share of the seed's own length."""
        return None

    @property
    def own_rule(self) -> str:
        return ""

    @property
    def rule(self) -> str:
        """What a finding may differ from its seed by, in words."""
        ball = "" if self.epsilon is None else str(self.threat_model)
        return ", ".join(part for part in (self.own_rule, ball) if part)


@dataclass(frozen=True, kw_only=True)
class GradientFuzzParams(FuzzParams):
    relative_distance: Annotated[
        float,
        About(
            "Largest relative change",
            "The length of the change, as a share of the length of the image itself. The papers' "
            "0.5 is plainly visible.",
            low=0,
        ),
    ] = 0.5
    norm: FuzzNormKey = "l2"
    step_rule: Annotated[
        Literal["raw", "normalised"] | None,
        About(
            "Step rule",
            "raw is the papers' step, which vanishes where the model is sure. normalised steps "
            "all have one length. Auto is normalised for FOL-Fuzz, and for any fuzzer on a costly "
            "model, unless a step size is given.",
            advanced=True,
        ),
    ] = None
    step_size: StepSizeKey = None

    def preferring_normalised(self) -> Self:
        """A step size without a rule is a raw one."""
        chosen = self.step_rule or self.step_size is not None
        return self if chosen else replace(self, step_rule="normalised")

    def for_costly(self, model: Classifier) -> Self:
        return super().for_costly(model).preferring_normalised()

    @property
    def normalised(self) -> bool:
        return self.step_rule == "normalised"

    @property
    def relative_limit(self) -> float | None:
        return self.relative_distance

    @property
    def own_rule(self) -> str:
        return f"relative L2 distance under {self.relative_distance:g}"


def normalised_step_size(model: ModelInfo) -> float:
    return _STEP_SHARE * usual_epsilon(model, "linf")
