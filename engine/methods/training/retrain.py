"""The `retrain` method fine-tunes a copy of the model, with any image sets added."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Self

from fissure.engine.core.progress import Phases, Work, within
from fissure.engine.core.records import Record
from fissure.engine.data.imageset import ImageSet
from fissure.engine.jobs.context import Job
from fissure.engine.jobs.method import Method, Step, Takes, register
from fissure.engine.jobs.params import About
from fissure.engine.methods.training.datasets import (
    check_sets,
    given_sets,
    in_memory,
    joined,
    training_set,
    usable_for_training,
)
from fissure.engine.methods.training.evaluation import ModelEvaluation
from fissure.engine.methods.training.history import TrainingHistory
from fissure.engine.methods.training.lineage import derived_model, train_and_store
from fissure.engine.methods.training.mixup import manifold_mixup, mixing_points
from fissure.engine.methods.training.new_model import describe_new_model
from fissure.engine.methods.training.params import NEEDS, RepeatsKey, TuningParams
from fissure.engine.methods.training.recipes import (
    USUAL_REPEATS,
    Schedule,
    TrainingRecipe,
    retraining_recipe,
)
from fissure.engine.methods.training.timing import TrainingSpeed
from fissure.engine.methods.training.trainer import Loss, cross_entropy, train
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.info import ModelInfo
from fissure.engine.results.blocks import Note, Result

_PHASES = Phases({"training": 85, "evaluation": 15})


@dataclass(frozen=True, kw_only=True)
class RetrainParams(TuningParams):
    mixup: Annotated[
        bool,
        About(
            "Manifold Mixup",
            "Learn from blends of the added images, made inside the network. They then fill half "
            "of each step, however few they are.",
        ),
    ] = False
    schedule: Annotated[
        Schedule,
        About(
            "Schedule",
            "paper is RobOT's: a steady rate, and ten epochs for small images. short takes two, "
            "shows each case twice in each, and lets the rate rise and fall.",
            advanced=True,
        ),
    ] = "paper"
    repeats: RepeatsKey = None

    def usual_recipe(self, model: ModelInfo) -> TrainingRecipe:
        return retraining_recipe(model, self.schedule)

    def settled(self, model: ModelInfo) -> Self:
        return replace(super().settled(model), repeats=self.repeats or USUAL_REPEATS[self.schedule])

    @property
    def showings(self) -> int:
        """How often an epoch shows each case. Mixup draws its own, and so needs no repeats."""
        return 1 if self.mixup else self.repeats or 1


def retrain(
    job: Job,
    model: Classifier,
    params: TuningParams,
    cases: Sequence[ImageSet],
    *,
    mixup: bool,
    name: str = "",
) -> Work[TrainingHistory]:
    """Trains on the training images and `cases`, which must be usable for training."""
    images = yield from training_set(job, params.training_images)
    loss: Loss = cross_entropy
    if mixup:
        group = (yield from within(in_memory(joined(cases)), 0, 0)) if cases else None
        loss = manifold_mixup(job, mixing_points(model), group)
    else:
        images = joined([images, *cases])
    recipe, validation = params.recipe(job.info), params.validation(job, images)
    return (yield from train(job, model, images, recipe, loss, validation=validation, name=name))


def work(job: Job, params: RetrainParams) -> Work[None]:
    cases = []
    for given in given_sets(job):
        cases.append((yield from usable_for_training(job, given)))
    job.keep("cases", Record([(images.name, len(images)) for images in cases]))
    model = derived_model(job, "retrained with Mixup" if params.mixup else "retrained")
    shown = cases * params.showings
    training = train_and_store(
        job, model, lambda: retrain(job, model, params, shown, mixup=params.mixup)
    )
    made = yield from _PHASES.run("training", training)
    yield from _PHASES.run("evaluation", ModelEvaluation(job, params).measure(made))


def estimate(job: Job, params: RetrainParams) -> float:
    recipe, images = params.recipe(job.info), params.training_count(job)
    cases, speed = sum(map(len, given_sets(job))), TrainingSpeed.of(job, recipe)
    added = images if params.mixup and cases else cases * params.showings
    return speed.training(recipe, images + added) + speed.evaluation(params, 1)


def describe(job: Job, params: RetrainParams) -> Result:
    result = describe_new_model(job, params)
    cases = job.kept_as("cases", list[tuple[str, int]])
    if cases is None:
        return result
    listed = "; ".join(f"{count:,} from {name}" for name, count in cases)
    text = f"Added to the training images: {listed}."
    if not cases:
        text = "No image set was added, so this shows what more training does by itself."
    summary = result.summary | {"cases": sum(count for _, count in cases)}
    return Result(summary, (*result.blocks, Note(text)), result.sets)


register(
    Method(
        name="retrain",
        title="Retrain",
        step=Step.HARDEN,
        about="Goes on training a copy of the model, with image sets added. Make those sets from "
        "the training images.",
        params=RetrainParams,
        work=work,
        describe=describe,
        sized=RetrainParams.sized,
        estimate=estimate,
        check=check_sets,
        takes=(Takes.MODEL, Takes.SETS, Takes.TRAINING),
        needs=NEEDS,
        rank=30,
        usual_limit=None,
        without_sets="None: the training images alone",
    )
)
