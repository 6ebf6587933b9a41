"""The settings of RobOT's loop, and those that it hands to its generators."""

import math
import re
from dataclasses import dataclass, replace
from typing import Annotated, Literal, Self

from fissure.engine.core.errors import UserError
from fissure.engine.data.shapes import is_large
from fissure.engine.jobs.method import method_named, registered
from fissure.engine.jobs.params import About, Params, build, parse_number, suggestion
from fissure.engine.methods.attacks.base import AttackParams
from fissure.engine.methods.selection.select.method import STRATEGY_HELP, SectionsKey
from fissure.engine.methods.selection.select.strategies import Strategy
from fissure.engine.methods.training.params import RepeatsKey, TuningParams
from fissure.engine.methods.training.recipes import (
    USUAL_REPEATS,
    Schedule,
    TrainingRecipe,
    retraining_recipe,
)
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.info import ModelInfo
from fissure.engine.models.parts import affordable_count, is_costly

# A pool holds its generators' cases in this order, so a seeded run depends on it.
_POOL_ORDER = (
    "fgsm pgd fol-fuzz bim apgd fab square autoattack worst-case fmn deepfool cw jsma patch "
    "substitute kuk kuk-gradient deephunter tensorfuzz deepxplore dlfuzz adapt"
).split()
_QUICK = ("fgsm", "pgd", "bim")
_SLOW_SEEDS = 1000  # as many as the paper fuzzes
_SEEDS_ON_RESNET18, _FEWEST_SEEDS = 64, 16
_ROUNDS, _ROUNDS_IF_COSTLY = 5, 3
_MOST_VALUES = 2**28  # in one attack's images, all of which are stored in the project
_PGD_STEPS, _PGD_STEP_SIZE = 10, 1 / 6  # the paper's Table II


def pool_generators() -> tuple[str, ...]:
    """The usual attacks and fuzzers, and then any other attack that is registered."""
    attacks = (m.name for m in registered() if issubclass(m.params, AttackParams))
    return tuple(dict.fromkeys([*_POOL_ORDER, *attacks]))


@dataclass(frozen=True, kw_only=True)
class _LoopKeys(Params):
    """A class of their own puts these before the keys that all retraining shares."""

    generator: Annotated[
        tuple[str, ...],
        About(
            "Generators",
            "The attacks or fuzzers that make each round's pool of cases from training images.",
            choices=pool_generators,
        ),
    ] = ("fgsm", "pgd")
    strategy: Annotated[
        tuple[Strategy, ...],
        About("Strategies", f"{STRATEGY_HELP} Choose several to compare them."),
    ] = ("BE-ST",)
    share: Annotated[
        str,
        About(
            "Share of cases",
            "The part of the pool to retrain with. To compare several: 1%, 5%, 10%.",
        ),
    ] = "10%"
    requirement: Annotated[
        float,
        About(
            "Required robustness",
            "Stop once robustness reaches this, given as 80% or 0.8.",
            low=0,
            high=1,
        ),
    ] = 0.8
    rounds: Annotated[
        int | None,
        About(
            "Rounds",
            "Stop after so many rounds. Auto is 5, or 3 for a costly model.",
            low=1,
            high=100,
            advanced=True,
        ),
    ] = None


@dataclass(frozen=True, kw_only=True)
class RobotParams(TuningParams, _LoopKeys):
    measure: Annotated[
        Literal["worst-case", "transfer"],
        About(
            "Requirement applies to",
            "worst-case attacks each new model afresh. transfer is the paper's measure: it only "
            "replays images that fooled the original model, and is far easier to meet.",
            advanced=True,
        ),
    ] = "worst-case"
    accuracy_loss: Annotated[
        float,
        About(
            "Accuracy to spare",
            "Stop if clean accuracy falls further than this below the original's. 0.02 is two "
            "points.",
            low=0,
            high=1,
            advanced=True,
        ),
    ] = 0.02
    seconds: Annotated[
        float | None,
        About(
            "Seconds",
            "Begin no further round after this time. Auto sets none.",
            low=0,
            advanced=True,
        ),
    ] = None
    seed_images: Annotated[
        int | None,
        About(
            "Images per round",
            "How many training images each generator starts from. Auto is all for FGSM, PGD and "
            "BIM (fewer if they are large), and 1,000 for the others. A costly model gets fewer.",
            low=1,
            advanced=True,
        ),
    ] = None
    generator_settings: Annotated[
        str,
        About(
            "Generator settings",
            "Such as: steps=20 pgd.retire=true. A key goes to every generator that has it, or to "
            "the one named before the dot.",
            advanced=True,
        ),
    ] = ""
    sections: SectionsKey = 4
    schedule: Annotated[
        Schedule | None,
        About(
            "Schedule",
            "paper trains for ten epochs at a steady rate. short takes two, shows each case twice "
            "in each, and lets the rate rise and fall. Auto is short for small grey images and "
            "for a costly model.",
            advanced=True,
        ),
    ] = None
    epochs: Annotated[
        int | None,
        About(
            "Epochs",
            "Passes over the images in each round. Auto follows the schedule.",
            low=1,
            high=10_000,
            advanced=True,
        ),
    ] = None
    repeats: RepeatsKey = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _shares_in(self.share)

    @property
    def shares(self) -> list[float]:
        return _shares_in(self.share)

    def sized(self, model: Classifier) -> Self:
        if not is_costly(model):
            return self
        seeds = affordable_count(model, _SEEDS_ON_RESNET18, _FEWEST_SEEDS, _SLOW_SEEDS)
        return replace(
            super().sized(model),
            rounds=self.rounds or _ROUNDS_IF_COSTLY,
            seed_images=self.seed_images or seeds,
            schedule=self.schedule or "short",
        )

    def settled(self, model: ModelInfo) -> Self:
        channels, *sides = model.input_shape
        schedule: Schedule = self.schedule or (
            "short" if channels == 1 and not is_large(max(sides)) else "paper"
        )
        repeats = self.repeats or USUAL_REPEATS[schedule]
        chosen = replace(self, schedule=schedule, repeats=repeats, rounds=self.rounds or _ROUNDS)
        params = TuningParams.settled(chosen, model)
        for name, settings in params.generators(model).items():
            build(method_named(name).params, settings).settled(model)  # refused now, not later
        return params

    def usual_recipe(self, model: ModelInfo) -> TrainingRecipe:
        return retraining_recipe(model, self.schedule)

    def seeds_for(self, generator: str, model: ModelInfo) -> int:
        most = max(_MOST_VALUES // math.prod(model.input_shape), 1)
        return self.seed_images or (most if generator in _QUICK else min(most, _SLOW_SEEDS))

    def generators(self, model: ModelInfo) -> dict[str, dict[str, object]]:
        """The settings of each chosen generator, by its name."""
        found: dict[str, dict[str, object]] = {
            name: self._usual_settings(name, model) for name in self.generator
        }
        keys = {name: [field.key for field in method_named(name).fields] for name in found}
        words = re.split(
            r"[\s;]+|,\s*(?=[\w.-]+=)", re.sub(r"\s*=\s*", "=", self.generator_settings)
        )
        for word in filter(None, words):
            target, equals, value = word.partition("=")
            named, _, key = target.rpartition(".")
            takers = [name for name in found if key in keys[name] and named in ("", name)]
            if not equals or not takers:
                known = sorted({f"{name}.{key}" for name in keys for key in keys[name]})
                fix = suggestion(target, known) if equals else "Write each as key=value."
                raise UserError(f"{word!r} is not a setting of the chosen generators.", fix)
            for name in takers:
                found[name][key] = value
        return found

    def _usual_settings(self, generator: str, model: ModelInfo) -> dict[str, object]:
        """The run's budget, unless the generator has its own distance rule or another norm."""
        method = method_named(generator)
        fields = {field.key: field for field in method.fields}
        own_rule = getattr(method.params().settled(model), "epsilon", None) is None
        wanted: dict[str, object] = {"quantize": self.quantize}
        if not own_rule and self.norm in (
            fields["norm"].choices if "norm" in fields else ("linf",)
        ):
            wanted |= {"epsilon": self.epsilon, "norm": self.norm}
        if generator == "pgd":
            step_size = _PGD_STEP_SIZE * (self.epsilon or 0)
            wanted |= {"steps": _PGD_STEPS, "step_size": step_size, "retire": False}
        wanted["most_seeds"] = 0  # the loop has chosen them
        return {key: value for key, value in wanted.items() if key in fields}


def _shares_in(text: str) -> list[float]:
    words = re.findall(r"[^\s,;\[\]()']+", re.sub(r"\s+%", "%", text))
    shares = {parse_number(word) or 0.0 for word in words}
    if not shares or not all(0 < share <= 1 for share in shares):
        raise UserError(
            f"share cannot be {text!r}.",
            "Give one or more shares above 0 and up to 100%, such as 10%, or 1%, 5%, 10%.",
        )
    return sorted(shares)
