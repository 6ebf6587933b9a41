"""A brief trial of the model, from which an audit's time is estimated."""

import time
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from fissure.engine.core.oom import affordable
from fissure.engine.core.progress import Progress, Work
from fissure.engine.jobs.context import Job
from fissure.engine.methods.attacks.ensemble.state import QUERY_COST
from fissure.engine.methods.attacks.threat_model import ThreatModel
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.gradients import input_gradient

MOST_CALIBRATION_IMAGES = 500
_LEAST_IMAGES = 8
_STEPS, _LEAST_STEPS, _TIMED_STEPS = 10, 3, 2
_MOST_SECONDS = 1.0  # seconds, after which the least number of steps will do
_NOTE = "Estimating the time"


@dataclass(frozen=True)
class ModelSpeed:
    forward: float  # seconds for one image
    attack_step: float  # seconds for one image's gradient and projection
    correct: float  # the share of images that are right unchanged
    robust: float  # the share that a brief attack does not break
    calibration_images: int  # the images on which a dropout rate would be chosen
    gradients: bool
    read: float = 0.0  # seconds to decode and resize one image


def measure_speed(job: Job, threat_model: ThreatModel) -> Work[ModelSpeed]:
    """Time a brief attack on calibration images, so that the sample cannot choose its own size."""
    yield Progress(0, _NOTE)
    model = job.quick_model
    calibration = job.imported("calibration")
    began = time.perf_counter()
    # An attack's batches shrink as images are broken, and a small batch costs more per image.
    size = max(model.batch_size // 4, affordable(_LEAST_IMAGES))
    clean, labels = job.tensors(calibration.head(size))
    count, read = len(clean), time.perf_counter() - began
    forwards = []
    for _ in range(2):  # the first pass also pays for setting up
        began = time.perf_counter()
        right = (model.logits(clean).argmax(1) == labels).cpu()
        forwards.append(time.perf_counter() - began)
        yield Progress(0, _NOTE)
    images, robust = clean.clone(), right.clone()
    gradients: list[float] = []
    for step in range(_STEPS if "gradients" in job.info.capabilities else 0):
        # Once the time is known, only the images that still stand have more to tell.
        rows = torch.arange(count, device="cpu") if step < _TIMED_STEPS else robust.nonzero()[:, 0]
        if not len(rows):
            break
        began = time.perf_counter()
        gradient, predictions = _gradient(model, images[rows], labels[rows])
        step_size = threat_model.epsilon * 0.5 ** (step / 4)
        moved = images[rows] + step_size * threat_model.steepest(gradient)
        images[rows] = threat_model.admit(moved, clean[rows])
        robust[rows] &= (predictions == labels[rows]).cpu()
        gradients.append(time.perf_counter() - began)
        yield Progress(0, _NOTE)
        if step >= _LEAST_STEPS and sum(gradients) > _MOST_SECONDS:
            break
    # Half an image is added to the count, because a small trial that leaves none robust does not
    # show that none will.
    forward = min(forwards)
    return ModelSpeed(
        forward=forward / count,
        attack_step=min(gradients[:_TIMED_STEPS], default=forward / QUERY_COST) / count,
        correct=(int(right.sum()) + 0.5) / (count + 0.5),
        robust=(int(robust.sum()) + 0.5) / (count + 0.5),
        calibration_images=min(len(calibration), 16 * model.nominal_batch, MOST_CALIBRATION_IMAGES),
        gradients=bool(gradients),
        read=read / count,
    )


def _gradient(model: Classifier, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    with torch.enable_grad():
        images = images.detach().requires_grad_()
        logits = model(images)
        return input_gradient(F.cross_entropy(logits, labels), images), logits.argmax(1)
