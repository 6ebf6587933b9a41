"""The `train` method trains one of the papers' architectures from scratch."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, Literal

import msgspec
import torch

from fissure.engine.core.errors import UserError
from fissure.engine.core.progress import Phases, Work
from fissure.engine.data.shapes import Fit, shape_text
from fissure.engine.importers.pytorch.tracing.trace import capture
from fissure.engine.jobs.children import RunView, child, run_child
from fissure.engine.jobs.context import Job
from fissure.engine.jobs.method import Method, Step, Takes, register
from fissure.engine.jobs.params import About, Params
from fissure.engine.methods.accuracy import STAGE as SCORED
from fissure.engine.methods.training.datasets import (
    left_out_notes,
    left_out_summary,
    random_subset,
    without_copies,
)
from fissure.engine.methods.training.evaluation import accuracy_in
from fissure.engine.methods.training.history import TrainingHistory, history_of, learning_curves
from fissure.engine.methods.training.lineage import initialise, train_and_store
from fissure.engine.methods.training.outcome import guessing_accuracy, unscored
from fissure.engine.methods.training.params import (
    AugmentKey,
    BatchSizeKey,
    EpochsKey,
    LearningRateKey,
    TrainingImagesKey,
)
from fissure.engine.methods.training.recipes import Optimiser, TrainingRecipe, usual_recipe
from fissure.engine.methods.training.trainer import train
from fissure.engine.methods.training.validation import Validation
from fissure.engine.models.architectures import ARCHITECTURES
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.info import ModelInfo, Preprocessing
from fissure.engine.models.label_map import map_classes, output_names
from fissure.engine.models.network import Network
from fissure.engine.results.blocks import Block, Gist, NextStep, Result

_PHASES = Phases({"training": 97, "scoring": 3})
_STATISTICS_IMAGES = 1000


@dataclass(frozen=True, kw_only=True)
class TrainParams(Params):
    arch: Annotated[  # the choices come from the table of architectures
        Literal[tuple(ARCHITECTURES)],  # type: ignore[valid-type]
        About("Architecture", "lenet5 suits small grey images, and resnet20 small colour ones."),
    ] = "lenet5"
    epochs: EpochsKey = None
    learning_rate: LearningRateKey = None
    batch_size: BatchSizeKey = None
    optimiser: Annotated[
        Optimiser | None,
        About("Optimiser", "The rule for updates. Auto follows the paper.", advanced=True),
    ] = None
    augment: AugmentKey = None
    training_images: TrainingImagesKey = None
    minutes: Annotated[
        float | None,
        About(
            "Minutes",
            "The training hurries, if it must, to end within this time. Auto sets no limit.",
            low=0.01,
            high=10_000,
        ),
    ] = None

    def recipe(self, grey: bool) -> TrainingRecipe:
        keys = TrainingRecipe.__struct_fields__
        given = {k: v for k, v in vars(self).items() if k in keys and v is not None}
        seconds = 60 * self.minutes if self.minutes else None
        return msgspec.structs.replace(usual_recipe(self.arch, grey), seconds=seconds, **given)


def _untrained(job: Job, arch: str) -> Classifier:
    assert job.inputs.train_data
    data = job.data_info(job.inputs.train_data)
    size = ARCHITECTURES[arch].usual_size
    shape = data.shape or (3, size, size)
    if max(shape[1:]) > 2 * size:  # photographs would not fit in memory at their own size
        shape = (shape[0], size, size)
    decimal = all(name.isdecimal() for name in data.class_names)
    classes = max(map(int, data.class_names)) + 1 if decimal else len(data.class_names)
    if not 2 <= classes <= 100_000:
        raise UserError(f"{data.name} has {classes} classes.", "Choose images of two or more.")
    mapping = map_classes(data, classes, {})
    mapping = map_classes(job.data, classes, mapping) if job.inputs.data else mapping
    try:
        with torch.device("cpu"):
            module = ARCHITECTURES[arch].build(shape, classes)
    except RuntimeError as error:
        raise UserError(
            f"{shape_text(shape)} images are too small for {arch}.", "Choose another architecture."
        ) from error
    network = Network(capture(module, shape))
    initialise(network.layers, torch.Generator().manual_seed(job.run.seed))
    info = ModelInfo(
        name=f"{arch} trained on {data.name}",
        architecture=arch,
        input_shape=shape,
        class_names=output_names(classes, mapping),
        label_map=mapping,
        fit=Fit("crop"),
        framing_stated=True,
        filter_stated=True,
        parameters=sum(parameter.numel() for parameter in network.parameters()),
    )
    if shape[0] == 3:
        images = job.data_images(job.inputs.train_data, info, "training")
        pixels = images.head(_STATISTICS_IMAGES).images()
        statistics = pixels.mean((0, 2, 3), float), pixels.std((0, 2, 3), float).clip(0.01)
        mean, std = (tuple(values.round(4).tolist()) for values in statistics)
        info = msgspec.structs.replace(info, preprocessing=Preprocessing(1, mean, std))
    return Classifier(network, info)


def work(job: Job, params: TrainParams) -> Work[None]:
    data, train_data = job.inputs.data, job.inputs.train_data
    assert train_data
    model = _untrained(job, params.arch).placed(job.device)
    images = job.data_images(train_data, model.info, "training")
    if job.run.fair_training:
        images = yield from without_copies(job, images)
    images = random_subset(job, images, params.training_images)
    validation = Validation(job.data_images(data, model.info, "calibration")) if data else None
    recipe = params.recipe(grey=model.info.input_shape[0] == 1)
    training = partial(train, job, model, images, recipe, validation=validation)
    made = yield from _PHASES.run("training", train_and_store(job, model, training))
    if data:
        scored = msgspec.structs.replace(job.inputs, model=made, train_data=None)
        scoring = run_child(job, "score", "accuracy", {}, scored)
        yield from _PHASES.run("scoring", scoring, "Scoring")


def _opening(job: Job, scoring: RunView | None, history: TrainingHistory) -> list[Block]:
    if job.run.complete and not scoring:
        step = NextStep(
            "Add other images to test it on.",
            "The training images cannot say how good it is.",
            method="accuracy",
            button="Set up…",
        )
        return [Gist("The new model has been trained, and has not been tested."), step]
    if not scoring or not scoring.complete:
        return unscored(history)
    step = NextStep(
        "Audit the new model.",
        "That shows how it copes with poor images, and with someone who tries to fool it.",
        method="audit",
        button="Audit…",
        on_new_model=True,
    )
    right, images = accuracy_in(scoring), scoring.stage(SCORED)
    text = f"The new model gets {right.counts()} images right that it never learned from"
    if job.run.params.get("minutes") and history.seconds >= 60 * job.run.params["minutes"]:
        text = f"Time ran out after {history.epochs:.2g} passes over the images. {text}"
    if images and right.value <= guessing_accuracy(images.labels):
        text += ", which is no better than always naming the commonest class"
        step = NextStep(
            "Train it again, with more images or for longer.",
            "From scratch, a model for photos needs thousands of them.",
            method="train",
            settings=job.run.params,
            button="Train again…",
        )
    return [Gist(f"{text}."), step]


def describe_training(job: Job, params: TrainParams) -> Result:
    history, scoring = history_of(job), child(job, "score")
    score = scoring.afresh().result if scoring else Result()
    summary = {"steps": history.steps, "loss": history.losses[-1][1] if history.losses else None}
    opening = _opening(job, scoring, history)
    blocks = (*opening, *learning_curves(history), *score.blocks, *left_out_notes(job))
    return Result(summary | score.summary | left_out_summary(job), blocks, score.sets)


register(
    Method(
        name="train",
        title="Train a model",
        step=Step.HARDEN,
        about="Trains one of the papers' architectures from scratch on your training images.",
        params=TrainParams,
        work=work,
        describe=describe_training,
        takes=(Takes.TRAINING,),
        rank=90,
    )
)
