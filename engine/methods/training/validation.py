"""Validation on the calibration images while a model trains: clean, and under a short attack."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from torch import Tensor

from fissure.engine.core.draws import ImageDraws
from fissure.engine.core.oom import BatchLimit
from fissure.engine.core.progress import Steps
from fissure.engine.data.imageset import ImageSet
from fissure.engine.jobs.context import Job
from fissure.engine.methods.attacks.gradient_masking.smooth_backward import (
    attacker_view,
    has_large_epsilon,
)
from fissure.engine.methods.attacks.threat_model import ThreatModel
from fissure.engine.methods.training.history import ValidationResult
from fissure.engine.methods.training.pgd import training_pgd
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.gradients import log_odds_loss
from fissure.engine.models.pixel_thresholds import thresholds_pixels
from fissure.engine.results.stats import Rate

# The probe is a short PGD. These are its step sizes, in units of ε; broken images are dropped after
# each leg.
_PROBE_LEGS = ((1.0, 1.0), (0.75,) * 3, (0.5,) * 5, (0.25,) * 5, (0.1,) * 5)
PROBE_STEPS = sum(map(len, _PROBE_LEGS))
_TRAINED_PER_PROBED, _FEWEST_PROBED, _MOST_PROBED = 60, 32, 1000


def accuracy_sum(result: ValidationResult) -> float:
    """Scores a result so that every accuracy that was measured counts alike."""
    return sum(rate.value for rate in (result.clean, result.probe, result.transfer) if rate)


def usual_probed(trained: int) -> int:
    """Gives so many images that a probe costs a fraction of an epoch over `trained` images."""
    return min(max(trained // _TRAINED_PER_PROBED, _FEWEST_PROBED), _MOST_PROBED)


@dataclass(frozen=True)
class Validation:
    images: ImageSet  # the calibration images
    threat_model: ThreatModel | None = None  # of the probe; there is no probe without one
    probed: int = 200  # how many of the images it attacks
    cases: ImageSet | None = None  # fixed adversarial cases, made from calibration images
    # The weights with the highest score are kept; without a score, the last ones.
    score: Callable[[ValidationResult], float] | None = None

    def run(self, job: Job, model: Classifier, epochs: float) -> Steps[ValidationResult]:
        clean = yield from _accuracy(job, model, self.images, None)
        probe = transfer = None
        if self.threat_model:
            probed = self.images.head(self.probed)
            probe = yield from _accuracy(job, model, probed, self.threat_model)
        if self.cases:
            transfer = yield from _accuracy(job, model, self.cases, None)
        on_training = job.data_of(self.images).purpose == "training"
        return ValidationResult(epochs, clean, probe, transfer, on_training=on_training)


def _accuracy(
    job: Job, model: Classifier, images: ImageSet, threat_model: ThreatModel | None
) -> Steps[Rate]:
    def of_rows(rows: slice) -> Steps[np.ndarray]:
        clean, labels = job.tensors(images.take(rows))
        right = model.logits(clean).argmax(1) == labels
        yield None
        if threat_model:
            # The starts are the same every time, so that results differ only by the weights.
            draws = job.draws(range(rows.start, rows.stop), "probe")
            yield from _probe(model, clean, labels, right, threat_model, draws)
        return right.cpu().numpy()

    outcomes = yield from BatchLimit(model.batch_size).each(len(images), of_rows)
    return Rate.of(np.concatenate(outcomes), images.groups)


def _probe(
    model: Classifier,
    clean: Tensor,
    labels: Tensor,
    right: Tensor,
    threat_model: ThreatModel,
    draws: ImageDraws,
) -> Steps[None]:
    """Clears `right` for the images that it breaks."""
    noise = threat_model.own_noise(draws, clean.shape[1:])
    images = (clean + threat_model.epsilon * noise).clamp_(0, 1)
    soft = attacker_view(model, soft=has_large_epsilon(threat_model) or thresholds_pixels(model))
    exact = attacker_view(model, soft=False)
    for step_sizes in _PROBE_LEGS:
        view = exact if step_sizes is _PROBE_LEGS[-1] else soft
        if not len(rows := right.nonzero()[:, 0]):
            return
        objective = partial(log_odds_loss, classes=labels[rows])
        moved = yield from training_pgd(
            view, clean[rows], images[rows], objective, threat_model, step_sizes
        )
        images[rows], right[rows] = moved, model.logits(moved).argmax(1) == labels[rows]
