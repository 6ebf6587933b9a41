"""The keys that both searches share."""

from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, Literal, Self

from fissure.engine.jobs.params import About, Params
from fissure.engine.methods.attacks.base import QuantizeKey
from fissure.engine.methods.attacks.epsilon import check_epsilon, epsilon_field
from fissure.engine.methods.attacks.threat_model import ThreatModel
from fissure.engine.methods.generation.kuk.targets import PATTERNS
from fissure.engine.methods.generation.seeds import MostSeedsKey, SeedChoiceKey
from fissure.engine.methods.uncertainty.method import UncertaintyParams
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.info import ModelInfo
from fissure.engine.models.parts import affordable_count, is_costly

# The paper's 0.3 has no unit. On colour images it is plausible only after standardisation.
_GREY_RADIUS, _COLOUR_RADIUS = 0.3, 0.075
_CONFIRM_PASSES, _COSTLY_CONFIRM_PASSES = 1000, 200
_FEWEST_SEEDS, _MOST_SEEDS = 2, 200


@dataclass(frozen=True, kw_only=True)
class _TargetKeys(Params):
    """A class of their own makes these keys come before those of dropout."""

    pattern: Annotated[
        Literal["all", "LL", "HH", "LH", "HL"],
        About(
            "Pattern",
            "High or low confidence, then high or low instability. LL is unsure yet stable; HH is "
            "sure yet unstable; LH is right, though unsure and unstable; HL is wrong, though sure "
            "and stable.",
        ),
    ] = "all"
    epsilon: Annotated[
        float | None,
        epsilon_field(auto="Auto is 0.3 for grey images and 0.075 for colour."),
    ] = None
    most_seeds: MostSeedsKey = None
    seed_choice: SeedChoiceKey = "least-sure"


@dataclass(frozen=True, kw_only=True)
class KukParams(UncertaintyParams, _TargetKeys):
    resnet18_targets: ClassVar[int] = 20  # how many ResNet-18 can afford

    passes: Annotated[
        int | None,
        About(
            "Passes",
            "Runs with dropout on behind the paper's verdict, “found”. Auto is 50 for grey "
            "images, 100 for colour, and fewer for a costly model.",
            low=1,
            high=10_000,
            advanced=True,
        ),
    ] = None
    confirm_passes: Annotated[
        int | None,
        About(
            "Passes to confirm",
            "Fresh runs with dropout on that decide whether a case is confirmed. Auto is 1,000, or "
            "200 if the model is costly.",
            low=20,
            high=10_000,
            advanced=True,
        ),
    ] = None
    seconds: Annotated[
        float | None,
        About(
            "Time limit (s)",
            "Stop searching after so long, and leave the other seeds. Auto sets no limit.",
            low=0,
            advanced=True,
        ),
    ] = None
    quantize: QuantizeKey = True

    def __post_init__(self) -> None:
        check_epsilon(self.epsilon, "linf")

    @property
    def threat_model(self) -> ThreatModel:
        return ThreatModel("linf", self.epsilon, self.quantize)

    @property
    def patterns(self) -> tuple[str, ...]:
        return PATTERNS if self.pattern == "all" else (self.pattern,)

    @property
    def confirming_passes(self) -> int:
        return self.confirm_passes or _CONFIRM_PASSES

    @property
    def short_cuts(self) -> list[str]:
        """Each way in which the search departs from the paper's, and how to undo it."""
        if self.placement != "last-block":
            return []
        return [
            "Dropout is in the last block only, so that the backbone runs once for each image. For "
            "dropout in the whole network, set “Placement” to throughout."
        ]

    def sized(self, model: Classifier) -> Self:
        params = super().sized(model)
        return params.for_costly(model) if is_costly(model) else params

    def for_costly(self, model: Classifier) -> Self:
        on_resnet18 = self.resnet18_targets // len(self.patterns)
        seeds = affordable_count(model, on_resnet18, _FEWEST_SEEDS, _MOST_SEEDS)
        automatic = self.most_seeds is None and self.seconds is None  # or the clock decides
        return replace(
            self,
            most_seeds=seeds if automatic else self.most_seeds,
            confirm_passes=self.confirm_passes or _COSTLY_CONFIRM_PASSES,
        )

    def settled(self, model: ModelInfo) -> Self:
        usual = _GREY_RADIUS if model.on_grey else _COLOUR_RADIUS
        epsilon = usual if self.epsilon is None else self.epsilon
        params = super().settled(model)
        return replace(params, epsilon=epsilon, confirm_passes=self.confirming_passes)
