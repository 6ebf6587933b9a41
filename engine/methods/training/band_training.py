"""Adversarial training behind a band of greys, which `band` puts in the network.

Each value that leaves the band's layers rises with its pixels, so the darkest and the brightest
image within ε give a box round all that an attacker can do to them. The training attack searches
that box, and so meets no threshold that hides its gradient. Few values have room to move, so
few steps are needed.
"""

from dataclasses import dataclass

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.nn import functional as F

from fissure.engine.core.progress import Steps, Work
from fissure.engine.data.imageset import ImageSet
from fissure.engine.jobs.context import Job
from fissure.engine.methods.attacks.gradient_masking.smooth_backward import attacker_view
from fissure.engine.methods.attacks.threat_model import ThreatModel
from fissure.engine.methods.training.adversarial_losses import AdversarialConfig
from fissure.engine.methods.training.band import Placement, banded
from fissure.engine.methods.training.history import TrainingHistory
from fissure.engine.methods.training.recipes import TrainingRecipe
from fissure.engine.methods.training.trainer import Damage, Diverged, TrainingBatch, train
from fissure.engine.methods.training.validation import Validation
from fissure.engine.models.classifier import Classifier, as_logits
from fissure.engine.models.gradients import input_gradient, log_odds_loss

# After a first layer, the box is wider than an attacker's reach, which makes up for a short search.
# After an added one it is exact, and the model would learn to withstand one step alone.
BAND_STEPS: dict[Placement, int] = {"first-layer": 1, "added-layer": 3}
_ONE_STEP_UNTIL = 0.25  # of the training
_STEP_SIZE = 0.5  # of the box's width, so that the first reaches a corner
_SAMPLE_VALUES = 2**17


@dataclass(frozen=True)
class BandTraining:
    config: AdversarialConfig
    threat_model: ThreatModel
    view: Classifier  # of the model in training
    start: int  # the value that leaves the band's layers

    @torch.no_grad()
    def box(self, images: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
        ends = torch.cat([images - epsilon, images + epsilon]).clamp_(0, 1)
        darkest, brightest = self.view.graph(self.view.prepare(ends), stop=self.start).chunk(2)
        return torch.minimum(darkest, brightest), torch.maximum(darkest, brightest)

    def attack(self, _: Classifier, batch: TrainingBatch) -> Steps[Tensor]:
        """Gives values at `start`, and not images."""
        epsilon = self.config.threat_model_at(self.threat_model, batch.done).epsilon
        low, high = self.box(batch.images, epsilon)
        values, width = (low + high) / 2, high - low
        for _step in range(1 if batch.done < _ONE_STEP_UNTIL else self.config.steps):
            with torch.enable_grad():
                leaf = values.detach().requires_grad_()
                loss = log_odds_loss(self._logits(leaf), batch.labels)
                direction = input_gradient(loss, leaf).sign_()
            values = values.addcmul(direction, width, value=_STEP_SIZE).clamp_(low, high)
            yield None
        return values

    def loss(self, model: Classifier, batch: TrainingBatch) -> Tensor:
        assert batch.attacked is not None
        return F.cross_entropy(self._logits(batch.attacked), batch.labels)

    def _logits(self, values: Tensor) -> Tensor:
        return as_logits(self.view.graph(values, start=self.start))


def train_behind_band(
    job: Job,
    model: Classifier,
    images: ImageSet,
    recipe: TrainingRecipe,
    config: AdversarialConfig,
    threat_model: ThreatModel,
    validation: Validation | None = None,
    name: str = "",
    damage: Damage | None = None,
) -> Work[TrainingHistory]:
    """Starts from the job's model, and at the end gives `model` the new layers."""
    assert config.band and threat_model.asked
    count = max(_SAMPLE_VALUES // torch.Size(job.info.input_shape).numel(), 1)
    sample, _ = job.tensors(images.head(count))
    student = banded(job.model, config.band, threat_model.asked, sample)
    view = attacker_view(student.model, soft=False)
    training = BandTraining(config, threat_model, view, student.start)
    try:
        history = yield from train(
            job,
            student.model,
            images,
            replace(recipe, trained_from=student.start),
            training.loss,
            adversary=training.attack,
            validation=validation,
            damage=damage,
            name=name,
        )
    except Diverged:
        student.finish(model)
        raise
    student.finish(model)
    return history
