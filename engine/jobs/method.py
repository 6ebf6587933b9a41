"""The contract that every method fulfils, and the registry of methods."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING, Any, Literal

from fissure.engine.core.errors import UserError
from fissure.engine.core.progress import Work
from fissure.engine.core.records import Record
from fissure.engine.jobs.params import Field, Params, fields_of, suggestion
from fissure.engine.jobs.run_info import Inputs
from fissure.engine.models.info import Capability, ModelInfo
from fissure.engine.results.blocks import Result

if TYPE_CHECKING:
    from fissure.engine.jobs.context import Job
    from fissure.engine.models.classifier import Classifier
    from fissure.engine.models.guard import Guard


class Step(StrEnum):
    """Where a method appears in the window, in working order."""

    SET_UP = "Set up"
    AUDIT = "Audit"
    ATTACK = "Attack"
    UNCERTAINTY = "Uncertainty"
    GENERATE = "Generate"
    PRIORITISE = "Prioritise"
    DETECT = "Detect"
    HARDEN = "Harden"


class Takes(StrEnum):
    """The inputs of a method, by role."""

    MODEL = "model"
    MODEL_IF_ANY = "model, if there is one"
    SECOND_MODEL = "second model"  # exactly one more; by default the model's parent or child
    OTHER_MODELS = "other models"  # any number more, or none
    SEEDS = "seeds"  # one image set; imported images unless another is given
    SETS = "sets"  # any number of image sets, with the evaluation images as the benign one
    EVALUATION = "evaluation"  # the evaluation images, and no other set
    TRAINING = "training"


_ABILITIES = {
    "gradients": "gives no gradients",
    "layers": "does not show its layers",
    "training": "cannot be trained",
}


@dataclass(frozen=True, kw_only=True)
class Method:
    """The declaration of a method, from which its form, keys, storage and report follow.

    `work` stores its findings through the Job, and goes on from them when it is resumed.

    `describe` turns whatever is stored so far into a Result. It runs no model: it is called for
    live plots, after a stop, and at the end.
    """

    name: str
    title: str
    step: Step | None  # None for plans, which the window offers in a menu
    about: str
    params: type[Params]
    work: Callable[[Job, Any], Work[None]]
    describe: Callable[[Job, Any], Result]
    # Chooses the settings that follow from what the network costs, before `Params.settled`.
    sized: Callable[[Any, Classifier], Params] | None = None
    estimate: Callable[[Job, Any], float] | None = None  # seconds, from a trial that stores nothing
    check: Callable[[Job, Any], object] | None = None  # refuses, before a run is recorded
    begin: Callable[[Job, Any], Mapping[str, Record]] | None = None  # kept with a new run
    guard: Callable[[Job, Any], Work[Guard]] | None = None  # a finished run's detector, to export
    takes: tuple[Takes, ...] = (Takes.MODEL, Takes.SEEDS)
    needs: tuple[Capability, ...] = ()
    paper: str = ""
    on_one_image: bool = False  # offered under Methods by name
    usual_limit: int | None = 500  # the number of images that the window proposes; None for all
    without_sets: str = "Evaluation images"  # what the window calls the choice of no image set
    gives_verdict: bool = False  # its result opens with a pass, a fail or an inconclusive
    has_own_command: bool = False  # `fissure NAME`, and not only `fissure run NAME`
    is_baseline: bool = False  # scores the unchanged images, for other results to be set against
    explains_missing_labels: bool = False  # its own result says what stands in for them
    plan_source: Literal["file", "paper"] | None = None  # where the plan that it runs comes from
    rank: int = 50  # its place among the methods of its step

    @property
    def fields(self) -> tuple[Field, ...]:
        return fields_of(self.params)

    @property
    def takes_model(self) -> bool:
        return Takes.MODEL in self.takes or Takes.MODEL_IF_ANY in self.takes

    @property
    def is_audit(self) -> bool:
        return self.gives_verdict and self.step == Step.AUDIT

    def obstacle(self, inputs: Inputs, model: ModelInfo | None) -> UserError | None:
        """Why it cannot run on these inputs, if it cannot."""
        if Takes.MODEL in self.takes and model is None:
            return UserError(f"{self.title} needs a model.", "Add one first.")
        if {Takes.SEEDS, Takes.SETS, Takes.EVALUATION} & set(self.takes) and not inputs.data:
            return UserError(f"{self.title} needs images.", "Add some first.")
        if (Takes.TRAINING in self.takes or inputs.seeds == "training") and not inputs.train_data:
            return UserError(
                "This needs training images.",
                "Add some, or split the images that you have under Set up (--split 0.7).",
            )
        if inputs.seeds != "evaluation" and (inputs.sets or Takes.SEEDS not in self.takes):
            return UserError(
                f"{self.title} cannot start from the {inputs.seeds} images here.",
                "Leave the choice of seeds out.",
            )
        if Takes.SECOND_MODEL in self.takes and len(inputs.others) != 1:
            return UserError(f"{self.title} needs one second model.", "Add or choose one.")
        if inputs.others and not {Takes.SECOND_MODEL, Takes.OTHER_MODELS} & set(self.takes):
            return UserError(f"{self.title} takes one model.", "Leave the others out.")
        most_sets = None if Takes.SETS in self.takes else int(Takes.SEEDS in self.takes)
        if most_sets is not None and len(inputs.sets) > most_sets:
            takes = "one image set" if most_sets else "no image set from another run"
            return UserError(f"{self.title} takes {takes}.", "Leave the others out.")
        for need in self.needs:
            if model and need not in model.capabilities:
                return UserError(
                    f"{self.title} cannot run, because {model.name} {_ABILITIES[need]}.",
                    "Choose another method, or get the model in another format.",
                )
        return None


_METHODS: dict[str, Method] = {}


def register(method: Method) -> Method:
    if method.name in _METHODS:
        raise ValueError(f"two methods are called {method.name!r}")
    _METHODS[method.name] = method
    return method


def registered() -> list[Method]:
    order = [*Step, None]
    return sorted(_METHODS.values(), key=lambda m: (order.index(m.step), m.rank, m.name))


def method_named(name: str) -> Method:
    if name not in _METHODS:
        raise UserError(f"There is no method called {name!r}.", suggestion(name, sorted(_METHODS)))
    return _METHODS[name]
