"""Gives an attack less effort on a costly model, and makes its result own up to that."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Self

from fissure.engine.jobs.method import method_named
from fissure.engine.jobs.params import About, Params, build, fields_of
from fissure.engine.jobs.run_info import RunInfo
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.info import ModelInfo
from fissure.engine.models.parts import affordable_count, is_costly

StepsKey = Annotated[
    int | None,
    About(
        "Steps",
        "More finds smaller changes. Auto is 100, or fewer for a costly model.",
        low=1,
        high=100_000,
    ),
]


@dataclass(frozen=True, kw_only=True)
class SizedParams(Params):
    """Settings that are left out get their `full_effort`, or less of it on a costly model."""

    full_effort: ClassVar[Mapping[str, Any]] = {}
    on_resnet18: ClassVar[Mapping[str, int]] = {}  # a cheaper model gets more, and none gets less

    def on_costly(self, model: Classifier) -> dict[str, Any]:
        return {
            key: affordable_count(model, count, count, self.full_effort[key])
            for key, count in self.on_resnet18.items()
        }

    def sized(self, model: Classifier) -> Self:
        return self.filled(self.on_costly(model)) if is_costly(model) else self

    def settled(self, model: ModelInfo) -> Self:
        return super().settled(model).filled(self.full_effort)

    def filled(self, values: Mapping[str, Any]) -> Self:
        return replace(self, **{k: v for k, v in values.items() if getattr(self, k) is None})


def sizer(params: type[Params]) -> Callable[[Any, Classifier], Params] | None:
    """For `Method.sized`. An attack with nothing to size is spared the loading of the model."""
    return params.sized if issubclass(params, SizedParams) else None


def withheld_effort(run: RunInfo, params: Params) -> dict[str, Any]:
    """The full value of each setting of which Fissure, and not the user, chose less."""
    full = params.full_effort if isinstance(params, SizedParams) else {}
    return {k: v for k, v in full.items() if k in run.asked and getattr(params, k) != v}


def settings_to_repeat(run: RunInfo) -> dict[str, Any]:
    """Withheld effort stays on Auto: given outright, it would pass for the user's own choice."""
    params = build(method_named(run.method).params, run.params)
    return run.params | dict.fromkeys(withheld_effort(run, params))


def withheld_text(params: Params, withheld: Mapping[str, Any]) -> str:
    changes = (
        f"“{field.about.label}” is {field.show(getattr(params, field.key))} in place of "
        f"{field.show(withheld[field.key])}"
        for field in fields_of(type(params))
        if field.key in withheld
    )
    return (
        f"To be quick on this model, the attack was cut short: {', and '.join(changes)}. The full "
        "attack may fool the model on more images, or with smaller changes."
    )
