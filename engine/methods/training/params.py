"""The settings that the methods which train a model share."""

from dataclasses import dataclass, replace
from typing import Annotated, Literal, Self

import msgspec

from fissure.engine.core.errors import UserError
from fissure.engine.data.imageset import ImageSet
from fissure.engine.jobs.context import Job
from fissure.engine.jobs.params import About
from fissure.engine.methods.attacks.threat_model import ThreatModel
from fissure.engine.methods.training.datasets import steering_images, steering_role
from fissure.engine.methods.training.evaluation import ModelEvaluationParams
from fissure.engine.methods.training.recipes import Augment, TrainingRecipe, fine_tuning_recipe
from fissure.engine.methods.training.validation import (
    Validation,
    accuracy_sum,
    usual_probed,
)
from fissure.engine.models.info import Capability, ModelInfo

NEEDS: tuple[Capability, ...] = ("training", "layers", "gradients")
_AUTO = "Auto suits the model and its images."
_RECIPE_KEYS = ("epochs", "learning_rate", "batch_size", "augment")

EpochsKey = Annotated[
    int | None, About("Epochs", f"Passes over the training images. {_AUTO}", low=1, high=10_000)
]
LearningRateKey = Annotated[
    float | None,
    About("Learning rate", f"The size of each update. {_AUTO}", low=0, high=100, advanced=True),
]
BatchSizeKey = Annotated[
    int | None,
    About("Batch size", f"Images in each update. {_AUTO}", low=2, high=65_536, advanced=True),
]
AugmentKey = Annotated[
    Augment | None,
    About("Augmentation", f"Random changes to training images. {_AUTO}", advanced=True),
]
TrainingImagesKey = Annotated[
    int | None,
    About("Training images", "Train on only so many. Auto is all.", low=2, advanced=True),
]
RepeatsKey = Annotated[
    int | None,
    About(
        "Repeats",
        "How often each case is shown in an epoch. Auto follows the schedule.",
        low=1,
        high=100,
        advanced=True,
    ),
]


def require_epsilon(threat_model: ThreatModel) -> None:
    if not threat_model.epsilon:
        raise UserError(
            f"An ε of {threat_model.asked:g} lets no image change, so there is nothing to "
            "train against.",
            "Give a larger ε; 8-bit images need 1/255 or more.",
        )


@dataclass(frozen=True, kw_only=True)
class TuningParams(ModelEvaluationParams):
    epochs: EpochsKey = None
    learning_rate: LearningRateKey = None
    batch_size: BatchSizeKey = None
    augment: AugmentKey = None
    training_images: TrainingImagesKey = None
    keep: Annotated[
        Literal["best", "last"],
        About(
            "Epoch to keep",
            "best is the one whose clean accuracy and probe add up to most on the calibration "
            "images. Where too few images were given to set any aside, it is the last.",
            advanced=True,
        ),
    ] = "best"

    def usual_recipe(self, model: ModelInfo) -> TrainingRecipe:
        return fine_tuning_recipe(model)

    def recipe(self, model: ModelInfo) -> TrainingRecipe:
        given = {key: value for key in _RECIPE_KEYS if (value := getattr(self, key)) is not None}
        return msgspec.structs.replace(self.usual_recipe(model), **given)

    def settled(self, model: ModelInfo) -> Self:
        if self.learning_rate == 0:
            raise UserError("With a learning rate of 0, the model learns nothing.", "Leave it out.")
        recipe = self.recipe(model)
        return replace(super().settled(model), **{k: getattr(recipe, k) for k in _RECIPE_KEYS})

    def training_count(self, job: Job) -> int:
        return len(job.imported("training").head(self.training_images))

    def validation(self, job: Job, trained: ImageSet) -> Validation:
        score = (
            accuracy_sum if self.keep == "best" and steering_role(job) == "calibration" else None
        )
        probed = usual_probed(len(trained))
        return Validation(steering_images(job), self.threat_model, probed, score=score)
