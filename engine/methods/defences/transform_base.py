"""What the input transformations share: a new model with one in front of the same network."""

import dataclasses
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Self

import msgspec
from msgspec.structs import replace

from fissure.engine.core.errors import UserError
from fissure.engine.core.progress import Phases, Progress, Steps, Work
from fissure.engine.data.shapes import is_large
from fissure.engine.jobs.context import Batch, Findings, Job
from fissure.engine.jobs.method import Method, Step, Takes
from fissure.engine.jobs.run_info import RunInfo
from fissure.engine.methods.defences.base import defend, describe_defence, register_defence
from fissure.engine.methods.training.evaluation import ModelEvaluationParams
from fissure.engine.methods.training.lineage import derived_model
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.info import ModelInfo
from fissure.engine.models.input_transforms.apply import transformed
from fissure.engine.models.input_transforms.settings import GRADIENT_DRAWS, Crops, InputTransform
from fissure.engine.results.blocks import Block, Finding, Gist, Note, Result, where

_STAGE, _SHOWN, _EXAMPLES = "repaired", "After the repair", 24
_FEWEST_ATTACKED = 8


def is_small(model: ModelInfo) -> bool:
    """The papers' settings are for photographs, and would ruin an image of this size."""
    return not is_large(max(model.input_shape[1:]))


@dataclass(frozen=True, kw_only=True)
class InputTransformParams(ModelEvaluationParams, ABC):
    @abstractmethod
    def transform(self, seed: int) -> InputTransform: ...

    def departures(self, run: RunInfo) -> list[Note]:
        """Where Fissure, and not the user, chose otherwise than the paper."""
        return []

    def sized(self, model: Classifier) -> Self:
        """A repair that takes many passes of the network is attacked on fewer images."""
        params = super().sized(model)
        if self.attacked or not params.attacked:
            return params
        passes = max(self.settled(model.info).transform(0).passes, GRADIENT_DRAWS)
        count = max(params.attacked * GRADIENT_DRAWS // passes, _FEWEST_ATTACKED)
        return dataclasses.replace(params, attacked=count)

    def settled(self, model: ModelInfo) -> Self:
        if model.repair:
            raise UserError(
                f"{model.name} has a repair in front already.",
                "Choose the model that it was made from.",
            )
        return super().settled(model)


def _explanation(transform: InputTransform) -> str:
    text = f"Each image goes through {transform} before the network sees it."
    if transform.random:
        text += (
            " The random choices follow from the image's own pixels, so the same image always "
            "gets the same answer, and attacks average their gradients over several draws."
        )
    return f"{text} Attacks pass gradients straight through any step that has none."


def make(job: Job, params: InputTransformParams) -> Work[str]:
    yield Progress(0, "Adding the repair")
    transform = params.transform(job.run.seed)
    model = derived_model(job, f"behind {transform}")
    # The weights never saw transformed images, and many crops have no one set of activations.
    lost = ("training", "layers") if isinstance(transform, Crops) else ("training",)
    model.info = replace(
        model.info,
        repair=transform,
        capabilities=tuple(one for one in model.info.capabilities if one not in lost),
        assumed=model.info.assumed | {"repair": _explanation(transform)},
    )
    return job.add_model(model)


def work(job: Job, params: InputTransformParams) -> Work[None]:
    def examples(batch: Batch) -> Steps[Findings]:
        yield None
        return {"images": transformed(params.transform(job.run.seed), batch.images)}

    first = job.some("evaluation", job.inputs.limit or _EXAMPLES).head(_EXAMPLES)
    phases = Phases({"examples": 1, "defence": 99})
    yield from phases.run("examples", job.per_image(_STAGE, first, examples, name=_SHOWN))
    yield from phases.run("defence", defend(job, params, making_share=0.01))


def describe(job: Job, params: InputTransformParams) -> Result:
    transform, examples = params.transform(job.run.seed), job.stage(_STAGE)
    blocks: list[Block] = [Note(_explanation(transform)), *params.departures(job.run)]
    blocks.append(Gist("The model has yet to be tested behind the repair."))
    if examples:
        blocks.append(Finding("What the network sees after the repair.", where(set=_SHOWN)))
    result = describe_defence(job, params, "Try gentler settings.", *blocks)
    shown = (job.shown(_STAGE, examples, reference=True),) if examples else ()
    summary = result.summary | {"repair": msgspec.to_builtins(transform)}
    return Result(summary, result.blocks, (*result.sets, *shown))


def register_transform(
    name: str, title: str, about: str, params: type[InputTransformParams], *, paper: str, rank: int
) -> None:
    method = Method(
        name=name,
        title=title,
        step=Step.HARDEN,
        about=about,
        params=params,
        sized=params.sized,
        work=work,
        describe=describe,
        takes=(Takes.MODEL, Takes.EVALUATION),
        paper=paper,
        usual_limit=None,
        rank=rank,
    )
    register_defence(method, make)
