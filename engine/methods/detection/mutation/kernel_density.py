"""This baseline flags an image by its kernel density and its Bayesian uncertainty.

Feinman et al. (2017), "Detecting Adversarial Samples from Artifacts", arXiv:1703.00410.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from msgspec import Struct, structs
from scipy import special
from torch import Tensor

from fissure.engine.core.draws import ImageDraws
from fissure.engine.core.oom import batch_rows
from fissure.engine.core.progress import Phases, Steps, Work, holding_at
from fissure.engine.data.imageset import ImageSet
from fissure.engine.jobs.cache import CacheEntry
from fissure.engine.jobs.context import Batch, Job
from fissure.engine.methods.attacks.base import attack_batch
from fissure.engine.methods.attacks.fgsm import OneStepParams, fgsm
from fissure.engine.methods.coverage.neurons import Neurons
from fissure.engine.methods.coverage.profile import ReferenceImages, read_batches, reference_images
from fissure.engine.methods.detection.base import LeftOut, testing_epsilon
from fissure.engine.methods.detection.calibration import (
    benign_calibration,
    measured,
    outside,
    threshold_for,
)
from fissure.engine.methods.training.datasets import held_out_copies
from fissure.engine.methods.uncertainty.mc_dropout import (
    DropoutConfig,
    DropoutSampler,
    Placement,
    choose_dropout,
)
from fissure.engine.results.columns import Columns, join_columns

FALSE_POSITIVE_RATE = 0.05
_PASSES, _PASSES_ATTACKED = 50, 8
_MOST_VECTORS, _MOST_VALUES = 5000, 2**21
_FITTED_IMAGES, _FITTED_BATCHES = 400, 4


class DensityFit(Struct, frozen=True):
    dropouts: DropoutConfig
    reference: ReferenceImages
    bandwidth: float
    slopes: tuple[float, float] = (0.0, 0.0)  # of the log-odds, by density and by uncertainty
    intercept: float = 0.0
    threshold: float = 0.5


def bayesian_uncertainty(probabilities: Tensor) -> Tensor:
    """The variance over passes, averaged over classes. Shaped (passes, images, classes)."""
    return probabilities.var(0, correction=0).mean(-1)


def _squared_distances(hidden: Tensor, vectors: Tensor) -> Tensor:
    squares = hidden.square().sum(1, keepdim=True) + vectors.square().sum(1)
    return (squares - 2 * hidden @ vectors.T).clamp_min(0)


def log_density(
    hidden: Tensor, answers: Tensor, vectors: Tensor, classes: Tensor, bandwidth: float
) -> Tensor:
    """The density among the vectors of the answered class; among all, if that class has none."""
    members = answers[:, None] == classes
    members |= ~members.any(1, keepdim=True)
    kernels = -_squared_distances(hidden, vectors) / (2 * bandwidth**2)
    return kernels.masked_fill(~members, -torch.inf).logsumexp(1) - members.sum(1).log()


def likeliest_bandwidth(hidden: Tensor, answers: Tensor, vectors: Tensor, classes: Tensor) -> float:
    """Maximises the likelihood of held-out vectors. The paper's values suit only its networks."""
    spread = float(vectors.var(0, correction=0).mean().sqrt()) or 1.0
    tried = (spread * np.geomspace(0.02, 2, 21)).tolist()
    likelihoods = [
        float(log_density(hidden, answers, vectors, classes, b).mean())
        - hidden.shape[1] * np.log(b)
        for b in tried
    ]
    return float(tried[np.argmax(likelihoods)])


@dataclass(frozen=True)
class DensityDetector:
    neurons: Neurons
    sampler: DropoutSampler
    vectors: Tensor
    classes: Tensor
    fitted: DensityFit

    def _density(self, images: Tensor) -> Tensor:
        activations = self.neurons.read(images)
        answers, bandwidth = activations.logits.argmax(1), self.fitted.bandwidth
        return log_density(activations.hidden, answers, self.vectors, self.classes, bandwidth)

    def measure(self, images: Tensor, draws: ImageDraws) -> Steps[Columns]:
        parts = []
        for rows in batch_rows(len(images), self.neurons.model.batch_size):
            batch, logits = images[rows].detach(), list[Tensor]()
            prefix = self.sampler.prefix(batch)
            sampling = self.sampler.sample(prefix, _PASSES, draws[rows], logits.append)
            yield from holding_at(rows.start / len(images), sampling)
            both = (self._density(batch), bayesian_uncertainty(torch.cat(logits).softmax(2)))
            parts.append(torch.stack(both, 1).nan_to_num(0, 0, 0))
        return {"features": torch.cat(parts).cpu().double().numpy()}

    def score(self, features: np.ndarray) -> np.ndarray:
        return np.asarray(special.expit(features @ self.fitted.slopes + self.fitted.intercept))

    def examine(self, images: Tensor, draws: ImageDraws) -> Steps[Columns]:
        score = self.score((yield from self.measure(images, draws))["features"])
        return {"score": score, "flagged": score > self.fitted.threshold}

    def surrogate_score(self, images: Tensor, draws: ImageDraws) -> Tensor:
        logits = self.sampler.sampled(self.sampler.prefix(images), _PASSES_ATTACKED, draws)
        uncertainty = bayesian_uncertainty(logits.softmax(2))
        return self.fitted.slopes[0] * self._density(images) + self.fitted.slopes[1] * uncertainty

    def __str__(self) -> str:
        return (
            f"Density + uncertainty compares each image with {self.fitted.reference.images:,} "
            f"{self.fitted.reference.role} images, and was fitted on FGSM attacks on other "
            f"calibration images. {self.fitted.dropouts}"
        )


def fit_density(job: Job, placement: Placement = "throughout") -> Work[DensityDetector]:
    inputs = job.inputs
    name = f"density-{inputs.model}-{inputs.data}-{inputs.train_data}-{job.run.seed}"
    name += "" if placement == "throughout" else f"-{placement}"
    copies: list[int] = []
    if inputs.train_data and job.run.fair_training:
        name += "-without-copies"
        copies = yield from held_out_copies(job, inputs.train_data)
    cached = CacheEntry(job, name)
    if not cached.exists:
        made = yield from _fit(job, copies, placement)
        arrays = {"vectors": made.vectors.cpu().numpy(), "classes": made.classes.cpu().numpy()}
        cached.store(made.fitted, arrays)
    fitted = cached.meta(DensityFit)
    vectors = torch.from_numpy(cached.array("vectors")).to(job.device)
    classes = torch.from_numpy(cached.array("classes")).to(job.device)
    sampler = DropoutSampler(job.model, fitted.dropouts)
    return DensityDetector(Neurons(job.model), sampler, vectors, classes, fitted)


def refit_density(job: Job, detector: DensityDetector, left_out: LeftOut) -> Work[DensityDetector]:
    """The dropout and the bandwidth stay as they are."""
    benign, reference = (yield from benign_calibration(job)), detector.fitted.reference
    if reference.role == "calibration":  # the vectors are those of the last benign images
        kept = torch.from_numpy(outside(benign.source[-reference.images :], left_out))
        kept = kept.to(job.device)
        detector = replace(detector, vectors=detector.vectors[kept], classes=detector.classes[kept])
    held_out = _held_out(job, benign)
    held_out = held_out.take(outside(held_out.source, left_out))

    def regression() -> Work[DensityFit]:
        return (yield from _regression(job, detector, held_out)).fitted

    question = ["density regression", job.inputs.train_data, detector.fitted, left_out]
    return replace(detector, fitted=(yield from job.shared(question, DensityFit, regression)))


def _held_out(job: Job, benign: ImageSet) -> ImageSet:
    """The images for the bandwidth and the regression, which the density does not hold."""
    most = min(_FITTED_IMAGES, _FITTED_BATCHES * job.model.nominal_batch)
    return benign.head(min(most, (len(benign) + 1) // 2))


def _fit(job: Job, copies: list[int], placement: Placement) -> Work[DensityDetector]:
    phases = Phases({"dropout": 3, "benign": 0, "vectors": 1, "regression": 6})
    dropouts = yield from phases.run("dropout", choose_dropout(job, placement))
    neurons = Neurons(job.model)
    benign = yield from phases.run("benign", benign_calibration(job))
    held_out = _held_out(job, benign)
    first = neurons.read_all(job.tensors(held_out)[0])
    most = max(min(_MOST_VECTORS, _MOST_VALUES // first.hidden.shape[1]), 1)
    known, reference = reference_images(job, most, copies)
    if reference.role == "calibration" and len(benign) > 1:
        known = benign.take(slice(len(held_out), None))
        reference = ReferenceImages(
            "calibration", len(known), reference.available, reference.held_out
        )
    vectors = yield from phases.run("vectors", _hidden_vectors(job, neurons, known))
    classes = torch.from_numpy(known.labels.copy()).to(job.device)
    bandwidth = likeliest_bandwidth(first.hidden, first.logits.argmax(1), vectors, classes)
    sampler, fitted = (
        DropoutSampler(job.model, dropouts),
        DensityFit(dropouts, reference, bandwidth),
    )
    detector = DensityDetector(neurons, sampler, vectors, classes, fitted)
    return (yield from phases.run("regression", _regression(job, detector, held_out)))


def _hidden_vectors(job: Job, neurons: Neurons, images: ImageSet) -> Steps[Tensor]:
    parts = []
    for activations, done in read_batches(job, neurons, images):
        parts.append(activations.hidden.nan_to_num())
        yield done
    return torch.cat(parts)


def _regression(job: Job, detector: DensityDetector, benign: ImageSet) -> Work[DensityDetector]:
    """Fits a logistic regression that tells attacks from clean and equally noisy images."""
    phases = Phases({"clean": 3, "others": 7})
    clean = (yield from phases.run("clean", measured(job, benign, detector.measure)))["features"]
    others = yield from phases.run("others", _attacked_and_noisy(job, detector, benign))
    features = np.concatenate([clean, others["features"]])
    wrong = np.concatenate([np.zeros(len(clean), bool), others["wrong"]])
    mean, deviation = features.mean(0), features.std(0) + 1e-12
    slopes, intercept = np.array([-1.0, 1.0]), 0.0  # if no attack succeeded to learn from
    if wrong.any():
        from sklearn.linear_model import LogisticRegression  # a second to import

        learnt = LogisticRegression().fit((features - mean) / deviation, wrong)
        slopes, intercept = learnt.coef_[0], learnt.intercept_[0]
    first, second = (slopes / deviation).tolist()
    intercept = float(intercept - (slopes * mean / deviation).sum())
    fitted = structs.replace(detector.fitted, slopes=(first, second), intercept=intercept)
    threshold = threshold_for(replace(detector, fitted=fitted).score(clean), FALSE_POSITIVE_RATE)
    return replace(detector, fitted=structs.replace(fitted, threshold=threshold))


def _attacked_and_noisy(job: Job, detector: DensityDetector, benign: ImageSet) -> Steps[Columns]:
    """Half of the images get half the usual budget, so that narrow attacks are learnt too."""
    parts = []
    for half, share in enumerate((1.0, 0.5)[: len(benign)]):
        images, labels = job.tensors(benign.take(slice(half, None, 2)))
        epsilon = share * testing_epsilon(job.info)
        draws = job.draws(range(len(images)), "density", half)
        params, batch = OneStepParams(epsilon=epsilon), Batch(images, labels, draws, {})
        attacking = attack_batch(fgsm, job.model, params, batch)
        found = yield from holding_at(half / 2, attacking)
        attacked = torch.as_tensor(found["images"], device=job.device)
        signs = draws.uniform(*images.shape[1:]).sign()
        both = torch.cat([attacked, (images + epsilon * signs).clamp(0, 1)])
        wrong = job.model.logits(both).argmax(1) != labels.repeat(2)
        kept = torch.cat([wrong[: len(images)], ~wrong[len(images) :]])
        measuring = detector.measure(both, draws.copies(2))
        features = (yield from holding_at(half / 2, measuring))["features"]
        parts.append({"features": features[kept.cpu().numpy()], "wrong": wrong[kept].cpu().numpy()})
    return join_columns(parts)
