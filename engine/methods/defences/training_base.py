"""What the defences that train share: where they start from, and how long they learn."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, Literal, Self

from msgspec import structs

from fissure.engine.core.errors import UserError
from fissure.engine.core.progress import Work
from fissure.engine.jobs.context import Job
from fissure.engine.jobs.params import About
from fissure.engine.methods.defences.base import describe_defence
from fissure.engine.methods.defences.transform_base import is_small
from fissure.engine.methods.training.datasets import left_out_notes, left_out_summary, training_set
from fissure.engine.methods.training.evaluation import ModelEvaluationParams
from fissure.engine.methods.training.history import TrainingHistory, history_of, learning_curves
from fissure.engine.methods.training.lineage import derived_model, initialise
from fissure.engine.methods.training.outcome import unscored
from fissure.engine.methods.training.params import EpochsKey, LearningRateKey, TrainingImagesKey
from fissure.engine.methods.training.recipes import TrainingRecipe, fine_tuning_recipe, usual_recipe
from fissure.engine.methods.training.trainer import Loss, train
from fissure.engine.methods.training.validation import Validation
from fissure.engine.models.architectures import ARCHITECTURES
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.info import ModelInfo
from fissure.engine.models.parts import is_costly
from fissure.engine.results.blocks import Block, Note, Result

TRAINING_SHARE = 0.8  # of a run's time
_MINUTES_IF_COSTLY = 10.0
_SHORT_CUT = (
    "Only the last block and the head were trained, which is quicker. The paper trains the whole "
    "network: for that, set “Layers” to all."
)


@dataclass(frozen=True, kw_only=True)
class TrainedDefenceParams(ModelEvaluationParams):
    start: Annotated[
        Literal["scratch", "model"] | None,
        About(
            "Start from",
            "scratch trains new weights, as the papers do, and needs many training images. model "
            "goes on from the model's own weights. Auto is scratch for small grey images.",
        ),
    ] = None
    epochs: EpochsKey = None
    learning_rate: LearningRateKey = None
    training_images: TrainingImagesKey = None
    layers: Annotated[
        Literal["all", "last-block"] | None,
        About(
            "Layers",
            "Train the whole network, as the papers do, or its last block and head, which is "
            "quicker. Auto is all, unless a costly model starts from its own weights.",
            advanced=True,
        ),
    ] = None
    minutes: Annotated[
        float | None,
        About(
            "Minutes",
            "The training hurries, if it must, to end within this time. Auto sets no limit, or "
            "10 for a costly model.",
            low=0.01,
            high=10_000,
        ),
    ] = None

    trainings: ClassVar[int] = 1  # which share the minutes

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.start == "scratch" and self.layers == "last-block":
            raise UserError(
                "From scratch, the layers before the last block would stay random.",
                "Train all the layers, or start from the model.",
            )

    def sized(self, model: Classifier) -> Self:
        if not is_costly(model):
            return self
        own_weights = self.settled(model.info).start == "model"
        return replace(
            super().sized(model),
            layers=self.layers or ("last-block" if own_weights else None),
            minutes=self.minutes or _MINUTES_IF_COSTLY,
        )

    def settled(self, model: ModelInfo) -> Self:
        quickly_learnt = (
            model.input_shape[0] == 1 and is_small(model) and self.layers != "last-block"
        )
        params = replace(
            super().settled(model), start=self.start or ("scratch" if quickly_learnt else "model")
        )
        recipe = params.recipe(model)
        return replace(params, epochs=recipe.epochs, learning_rate=recipe.learning_rate)

    def recipe(self, model: ModelInfo) -> TrainingRecipe:
        usual = _from_scratch(model) if self.start == "scratch" else fine_tuning_recipe(model)
        given = {"epochs": self.epochs, "learning_rate": self.learning_rate}
        if self.minutes:
            usual = structs.replace(usual, seconds=60 * self.minutes / self.trainings)
        if self.layers == "last-block":
            usual = structs.replace(usual, from_last_block=True, fixed_statistics=True)
        return structs.replace(usual, **{k: v for k, v in given.items() if v is not None})


def _from_scratch(model: ModelInfo) -> TrainingRecipe:
    grey = model.input_shape[0] == 1
    nearest = "lenet5" if grey else "resnet20"
    return usual_recipe(
        model.architecture if model.architecture in ARCHITECTURES else nearest, grey
    )


def initial_model(job: Job, params: TrainedDefenceParams, title: str) -> Classifier:
    """A model of the same shape as the job's, as it is before its training."""
    model = derived_model(job, title)
    if params.start == "scratch":
        initialise(model.graph.layers, job.random("first weights", title))
    return model


def train_with(
    job: Job, params: TrainedDefenceParams, model: Classifier, loss: Loss, name: str
) -> Work[TrainingHistory]:
    images = yield from training_set(job, params.training_images)
    validation, recipe = Validation(job.imported("calibration")), params.recipe(job.info)
    return (yield from train(job, model, images, recipe, loss, validation=validation, name=name))


def describe_trained_defence(
    job: Job, params: TrainedDefenceParams, trainings: Mapping[str, str], *more: Block
) -> Result:
    """`trainings` gives, by each training's name, what goes after the titles of its plots."""
    curves = [
        block
        for name, suffix in trainings.items()
        for block in learning_curves(history_of(job, name), suffix)
    ]
    if job.kept_as("model", str) and not curves:
        curves.append(Note("The project had a model with these settings, so none was trained."))
    if params.layers == "last-block":
        curves.append(Note(_SHORT_CUT))
    remedy = "Try more epochs" + (
        ", or start from the model." if params.start == "scratch" else " or a lower learning rate."
    )
    opening = unscored(*(history_of(job, name) for name in trainings))
    result = describe_defence(job, params, remedy, *opening, *curves, *left_out_notes(job), *more)
    return structs.replace(result, summary=result.summary | left_out_summary(job))
