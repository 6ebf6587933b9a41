"""Label smoothing trains a model never to be quite sure.

Warde-Farley and Goodfellow, "Adversarial Perturbations of Deep Neural Networks" (2016).
"""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, Self

from torch import Tensor
from torch.nn import functional as F

from fissure.engine.core.errors import UserError
from fissure.engine.core.progress import Work
from fissure.engine.jobs.context import Job
from fissure.engine.jobs.method import Method, Step, Takes
from fissure.engine.jobs.params import About
from fissure.engine.methods.defences.base import defend, register_defence
from fissure.engine.methods.defences.training_base import (
    TRAINING_SHARE,
    TrainedDefenceParams,
    describe_trained_defence,
    initial_model,
    train_with,
)
from fissure.engine.methods.training.lineage import train_and_store
from fissure.engine.methods.training.trainer import TrainingBatch
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.info import ModelInfo

NAME = "label-smoothing"


@dataclass(frozen=True, kw_only=True)
class SmoothingParams(TrainedDefenceParams):
    smoothing: Annotated[
        float,
        About(
            "Smoothing",
            "The share of each label that is spread over the wrong classes.",
            low=0,
            high=1,
        ),
    ] = 0.1

    def settled(self, model: ModelInfo) -> Self:
        if self.smoothing >= (most := 1 - 1 / model.classes):
            raise UserError(
                f"With a smoothing of {self.smoothing:g}, the true class would count for no more "
                "than a wrong one.",
                f"Give less than {most:.3g}.",
            )
        return super().settled(model)


def smoothed_loss(smoothing: float, model: Classifier, batch: TrainingBatch) -> Tensor:
    classes = model.info.classes
    over_all = smoothing * classes / (classes - 1)  # torch gives the true class a share too
    return F.cross_entropy(model(batch.images), batch.labels, label_smoothing=over_all)


def make(job: Job, params: SmoothingParams) -> Work[str]:
    model, loss = initial_model(job, params, "smoothed"), partial(smoothed_loss, params.smoothing)
    return train_and_store(job, model, partial(train_with, job, params, model, loss, NAME), NAME)


register_defence(
    Method(
        name=NAME,
        title="Label smoothing",
        step=Step.HARDEN,
        about="Trains a model on labels that leave a little doubt. It undoes many old attacks; a "
        "fresh attack shows whether it is any harder to fool.",
        params=SmoothingParams,
        sized=SmoothingParams.sized,
        work=partial(defend, making_share=TRAINING_SHARE),
        describe=partial(describe_trained_defence, trainings={NAME: ""}),
        takes=(Takes.MODEL, Takes.EVALUATION, Takes.TRAINING),
        needs=("training",),
        paper='Warde-Farley and Goodfellow, "Adversarial Perturbations of Deep Neural Networks"',
        usual_limit=None,
        rank=72,
    ),
    make,
)
