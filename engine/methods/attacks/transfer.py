"""A very brief attack that starts from changes which fooled a similar model."""

import torch
from torch import Tensor

from fissure.engine.core.progress import Steps
from fissure.engine.methods.attacks.threat_model import ThreatModel
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.gradients import input_gradient, log_odds_loss
from fissure.engine.models.pixel_thresholds import through_thresholds

_STEP_SIZES = (1.5, 1.0, 0.5, 0.5, 0.25, 0.25)  # times ε


def survive_transfer(
    model: Classifier, clean: Tensor, labels: Tensor, change: Tensor, threat_model: ThreatModel
) -> Steps[Tensor]:
    """Which images a model without randomness keeps right. It is only ever an upper bound.

    It keeps no cases, and so spares the judge's passes: an image that falls at once costs one.
    """
    model = through_thresholds(model)
    images, stands = clean + change, torch.ones_like(labels, dtype=torch.bool)
    for rows in torch.arange(len(clean), device=clean.device).split(model.batch_size):
        for size in (*_STEP_SIZES, None):
            yield None
            images[rows] = threat_model.admit(images[rows], clean[rows])
            logits = model.logits(images[rows])
            stands[rows] = (logits.argmax(1) == labels[rows]) | logits.isnan().any(1)
            rows = rows[stands[rows]]
            if size is None or not len(rows):
                break
            with torch.enable_grad():
                leaf = images[rows].requires_grad_()
                gradient = input_gradient(log_odds_loss(model(leaf), labels[rows]), leaf)
            step_size = size * threat_model.epsilon
            images[rows] = threat_model.step(images[rows], gradient, step_size, clean[rows])
    return stands
