"""What mutation detection is compared with. Each is a `Detector` in its own right."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fissure.engine.core.draws import ImageDraws
from fissure.engine.core.oom import batch_rows
from fissure.engine.core.progress import Phases, Steps, Work
from fissure.engine.jobs.context import Job
from fissure.engine.methods.detection.base import Detector, LeftOut
from fissure.engine.methods.detection.calibration import (
    benign_calibration,
    benign_scores,
    measured,
    threshold_for,
)
from fissure.engine.methods.detection.mutation.kernel_density import (
    FALSE_POSITIVE_RATE,
    refit_density,
)
from fissure.engine.methods.detection.mutation.sprt import ADVERSARIAL, Sprt, normal_rate
from fissure.engine.methods.uncertainty.metrics import pcs
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.gradients import log_odds_loss
from fissure.engine.models.pixel_thresholds import through_thresholds
from fissure.engine.results.columns import Columns, declare_column

USUAL_COPIES = 200
_TARGET_LCR, _BISECTIONS = 0.015, 8
_TUNING_IMAGES, _TUNING_BATCHES, _TUNING_COPIES = 500, 8, 4
_CALIBRATION_COPIES, _COPIES_ATTACKED = 32, 8


@dataclass(frozen=True)
class InputMutation:
    """The model stays as it is, and the image gets uniform noise.

    Wang, Sun, Zhang and Wang (2018), "Detecting Adversarial Samples for Deep Neural Networks
    through Mutation Testing", arXiv:1805.05010.
    """

    model: Classifier
    size: float
    copies: int
    normal: float = 0.5

    def _noisy(self, images: Tensor, copies: ImageDraws) -> Tensor:
        noise = copies.uniform(*images.shape[1:]).view(-1, *images.shape)
        return (images + noise.mul_(self.size)).clamp(0, 1).flatten(0, 1)

    def examine(self, images: Tensor, draws: ImageDraws) -> Steps[Columns]:
        own, changes = self.model.logits(images).argmax(1), []
        copies, together = draws.copies(self.copies), max(self.model.batch_size // len(images), 1)
        for rows in batch_rows(len(copies), together * len(images)):
            noisy = self._noisy(images.detach(), copies[rows])
            changes.append(self.model.logits(noisy).argmax(1).view(-1, len(images)) != own)
            yield rows.start / len(copies)
        changed = torch.cat(changes).T.cpu().numpy()
        test = Sprt.above(min(max(self.normal, 1 / self.copies), 0.9), rho=1)
        return {"score": changed.mean(1), "flagged": test.decide(changed)[0] == ADVERSARIAL}

    def surrogate_score(self, images: Tensor, draws: ImageDraws) -> Tensor:
        own = self.model.logits(images).argmax(1).repeat(_COPIES_ATTACKED)
        noisy = self._noisy(images, draws.copies(_COPIES_ATTACKED))
        odds = log_odds_loss(self.model(noisy), own)
        return torch.nn.functional.softplus(odds).view(-1, len(images)).mean(0)

    def __str__(self) -> str:
        return f"Input mutation makes {self.copies:,} copies with noise of ±{self.size:.2g}."


def fit_input_mutation(job: Job, copies: int = USUAL_COPIES) -> Work[InputMutation]:
    def tune() -> Work[tuple[float, float]]:
        """The noise at which benign images change their label in about 1.5% of the copies."""
        steps = dict.fromkeys(range(_BISECTIONS), _TUNING_COPIES)
        phases = Phases({"benign": 0, **steps, "normal": _CALIBRATION_COPIES})
        images = yield from phases.run("benign", benign_calibration(job, _tuning_images(job)))

        def rates(size: float) -> Steps[np.ndarray]:
            # The same random numbers at every size, so that the rate rises smoothly with it.
            detector = InputMutation(job.model, size, _TUNING_COPIES)
            return (yield from measured(job, images, detector.examine))["score"]

        low, high = 1 / 1024, 1.0
        for step in range(_BISECTIONS):
            size = (low * high) ** 0.5
            found = yield from phases.run(step, rates(size))
            low, high = (size, high) if found.mean() < _TARGET_LCR else (low, size)
        return high, (yield from phases.run("normal", _normal_lcr(job, high, ())))

    size, normal = yield from job.shared(["input noise", job.run.seed], tuple[float, float], tune)
    return InputMutation(through_thresholds(job.model), size, copies, normal)


def refit_input_mutation(
    job: Job, detector: InputMutation, left_out: LeftOut
) -> Work[InputMutation]:
    return replace(detector, normal=(yield from _normal_lcr(job, detector.size, left_out)))


def _tuning_images(job: Job) -> int:
    return min(_TUNING_IMAGES, _TUNING_BATCHES * job.model.nominal_batch)


def _normal_lcr(job: Job, size: float, left_out: LeftOut) -> Work[float]:
    detector = InputMutation(job.model, size, _CALIBRATION_COPIES)
    question = ["input LCR", size, job.run.seed]
    rates = yield from benign_scores(job, detector, question, left_out, _tuning_images(job))
    return normal_rate(rates, rates.size * _CALIBRATION_COPIES)


@dataclass(frozen=True)
class PcsDetector:
    """Plain PCS, which costs one pass: a detector that does no better has not earned its keep."""

    model: Classifier
    threshold: float = np.inf

    def examine(self, images: Tensor, draws: ImageDraws) -> Steps[Columns]:
        yield None
        score = 1 - np.nan_to_num(pcs(self.model.logits(images)))
        return {"score": score, "flagged": score > self.threshold}

    def surrogate_score(self, images: Tensor, draws: ImageDraws) -> Tensor:
        logits = self.model(images)
        return log_odds_loss(logits, logits.argmax(1))

    def __str__(self) -> str:
        return f"PCS flags an image below {1 - self.threshold:.4g}."


def fit_pcs(job: Job) -> Work[PcsDetector]:
    detector = PcsDetector(through_thresholds(job.model))

    def threshold() -> Work[float]:
        return (yield from refit_pcs(job, detector, ())).threshold

    return replace(detector, threshold=(yield from job.shared("PCS threshold", float, threshold)))


def refit_pcs(job: Job, detector: PcsDetector, left_out: LeftOut) -> Work[PcsDetector]:
    scores = yield from benign_scores(job, detector, "PCS scores", left_out)
    return replace(detector, threshold=threshold_for(scores, FALSE_POSITIVE_RATE))


@dataclass(frozen=True)
class Baseline:
    title: str
    column: str  # of a `mutation-detect` run
    refit: Callable[[Job, Any, LeftOut], Work[Detector]]
    sign: int = 1  # -1: the column is 1 less the score, and so low for what is suspicious

    @property
    def flag_column(self) -> str:
        return f"{self.column}_flagged"

    def columns(self, found: Columns) -> Columns:
        score = found["score"] if self.sign > 0 else 1 - found["score"]
        return {self.column: score, self.flag_column: found["flagged"]}


BASELINES = {
    "density": Baseline("Density + uncertainty", "density_uncertainty", refit_density),
    "input_mutation": Baseline("Input mutation", "input_lcr", refit_input_mutation),
    "pcs": Baseline("PCS", "pcs", refit_pcs, sign=-1),
}

declare_column(
    "density_uncertainty",
    "Density + uncertainty",
    "From 0 to 1: high if the image is unlike others of its class, and unstable under dropout.",
)
declare_column("input_lcr", "Input mutation", "The share of noisy copies that change the answer.")
for _baseline in BASELINES.values():
    declare_column(
        _baseline.flag_column,
        f"{_baseline.title} flags it",
        "Whether this baseline calls the image adversarial.",
    )
