"""The `binary-classifier` method trains a small network to tell attacks by the model's logits.

Gong, Wang and Ku (2017), "Adversarial and Clean Data Are Not Twins", arXiv:1704.04960.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Literal, Self

import numpy as np
import torch
from msgspec import Struct, structs
from torch import Tensor

from fissure.engine.core.draws import ImageDraws
from fissure.engine.core.errors import UserError
from fissure.engine.core.progress import Phases, Progress, Steps, Work
from fissure.engine.core.records import Record
from fissure.engine.data.imageset import ImageSet
from fissure.engine.jobs.children import run_child
from fissure.engine.jobs.context import Job
from fissure.engine.jobs.method import method_named
from fissure.engine.jobs.params import About
from fissure.engine.methods.attacks.base import STAGE as ATTACKED
from fissure.engine.methods.detection.base import DetectorParams, LeftOut, register_detector
from fissure.engine.methods.detection.calibration import benign_calibration, measured, outside
from fissure.engine.methods.detection.evaluation import DetectorEvaluation, evaluate_detector
from fissure.engine.methods.detection.report import describe_evaluation, extended
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.parts import affordable_count, is_costly
from fissure.engine.models.pixel_thresholds import through_thresholds
from fissure.engine.results.blocks import Note, Result
from fissure.engine.results.columns import Columns

_WIDTHS, _EPOCHS, _BATCH, _THRESHOLD = (64, 64), 20, 32, 0.5
_USUAL_EXAMPLES, _EXAMPLES_ON_RESNET18, _FEWEST_EXAMPLES = 1000, 24, 12
_NOTE = "Training the detector"


@dataclass(frozen=True, kw_only=True)
class BinaryParams(DetectorParams):
    trained_on: Annotated[
        tuple[Literal["fgsm", "bim", "deepfool", "cw", "pgd"], ...],
        About(
            "Attacks to learn from",
            "They are made from calibration images. pgd takes every step, so that the model is "
            "wrong with confidence; the others seek the smallest change, as in the paper.",
        ),
    ] = ("fgsm", "bim", "deepfool")
    examples: Annotated[
        int | None,
        About(
            "Examples",
            "How many benign images it learns from, and how many attacks. Auto is 1,000, or fewer "
            "for a large model.",
            low=2,
            advanced=True,
        ),
    ] = None
    sort_logits: Annotated[
        bool,
        About(
            "Sort the logits",
            "Sorted, they teach about every class at once. Unsorted, it needs far more examples.",
            advanced=True,
        ),
    ] = True

    def sized(self, model: Classifier) -> Self:
        if not is_costly(model):
            return self
        count = affordable_count(model, _EXAMPLES_ON_RESNET18, _FEWEST_EXAMPLES, _USUAL_EXAMPLES)
        return replace(super().sized(model), examples=self.examples or count)


class Examples(Struct, frozen=True):
    benign: int
    adversarial: int


class _TrainedNetwork(Struct, frozen=True):
    """Dense layers with ReLU between them, each as its weights (inputs by outputs) and biases."""

    layers: list[tuple[list[list[float]], list[float]]]
    examples: Examples


class BinaryClassifier:
    def __init__(self, model: Classifier, learnt: _TrainedNetwork, *, sort: bool) -> None:
        self.model, self.examples, self._sort = model, learnt.examples, sort
        self._layers = [
            [torch.tensor(values, device=model.device) for values in layer]
            for layer in learnt.layers
        ]

    def log_odds(self, logits: Tensor) -> Tensor:
        values = _features(logits, self._sort)
        for depth, (weights, biases) in enumerate(self._layers):
            values = (values.relu() if depth else values) @ weights + biases
        return values[:, 0]

    def examine(self, images: Tensor, draws: ImageDraws) -> Steps[Columns]:
        yield None
        score = self.log_odds(self.model.logits(images)).cpu().double().sigmoid().numpy()
        return {"score": score, "flagged": score > _THRESHOLD}

    def surrogate_score(self, images: Tensor, draws: ImageDraws) -> Tensor:
        return self.log_odds(self.model(images))


def _features(logits: Tensor, sort: bool) -> Tensor:
    logits = logits.nan_to_num(0, 0, 0)
    return logits.sort(1).values if sort else logits


def fit(job: Job, params: BinaryParams) -> Work[BinaryClassifier]:
    learnt = yield from _learnt(job, params, ())
    return BinaryClassifier(through_thresholds(job.model), learnt, sort=params.sort_logits)


def refit(
    job: Job, params: BinaryParams, detector: BinaryClassifier, left_out: LeftOut
) -> Work[BinaryClassifier]:
    learnt = yield from _learnt(job, params, left_out)
    return BinaryClassifier(detector.model, learnt, sort=params.sort_logits)


def _learnt(job: Job, params: BinaryParams, left_out: LeftOut) -> Work[_TrainedNetwork]:
    count = params.examples or min(_USUAL_EXAMPLES, 16 * job.model.nominal_batch)
    question = ["binary-classifier", params.trained_on, count, params.sort_logits]
    question += [params.epsilon if "pgd" in params.trained_on else None, params.quantize]
    learning = partial(_learn, job, params, count, left_out)
    return job.shared([*question, job.run.seed, *left_out], _TrainedNetwork, learning)


def _learn(job: Job, params: BinaryParams, count: int, left_out: LeftOut) -> Work[_TrainedNetwork]:
    def read(images: Tensor, _: ImageDraws) -> Steps[Columns]:
        yield None
        features = _features(job.model.logits(images), params.sort_logits)
        return {"features": features.cpu().numpy()}

    kinds = params.trained_on
    phases = Phases(
        {"benign": 2} | dict.fromkeys(kinds, 78 / len(kinds)) | {"read": 0, "train": 20}
    )
    sets = [(yield from phases.run("benign", benign_calibration(job, count), _NOTE))]
    for kind in kinds:
        attacking = _successes(job, params, kind, math.ceil(count / len(kinds)))
        if made := (yield from phases.run(kind, attacking, "Making attacks")):
            sets.append(made)
    if len(sets) == 1:
        raise UserError(
            "No attack on the calibration images succeeded, so there is nothing to learn from.",
            "Choose other attacks to learn from, or add more images.",
        )
    features = []
    for images in sets:
        found = yield from phases.run("read", measured(job, images, read), _NOTE)
        features.append(found["features"].astype(np.float64))
    benign = features[0][outside(sets[0].source, left_out)]
    attacked = np.concatenate([images.source for images in sets[1:]])
    attacks = np.concatenate(features[1:])[outside(attacked, left_out)]
    training = _train(benign, attacks, job.run.seed)
    return (yield from phases.run("train", training, _NOTE))


def _successes(job: Job, params: BinaryParams, kind: str, count: int) -> Work[ImageSet | None]:
    settings: dict[str, object] = {"mode": "smallest"}
    if kind == "pgd":
        settings = {"epsilon": params.epsilon, "retire": False}
    inputs = structs.replace(job.inputs, sets=(), others=(), seeds="calibration", limit=count)
    settings["quantize"] = params.quantize
    made = (yield from run_child(job, f"binary-{kind}", kind, settings, inputs)).stage(ATTACKED)
    return made and made.take(made["success"] & (made["clean_prediction"] == made.labels))


def _train(benign: np.ndarray, adversarial: np.ndarray, seed: int) -> Work[_TrainedNetwork]:
    from sklearn.neural_network import MLPClassifier  # a second to import

    # Examples are repeated, so that the sides match and an epoch has enough steps.
    size = max(len(benign), len(adversarial), _USUAL_EXAMPLES)
    features = np.concatenate([side[np.arange(size) % len(side)] for side in (benign, adversarial)])
    mean, spread = features.mean(0), features.std() or 1.0
    network = MLPClassifier(
        _WIDTHS, batch_size=_BATCH, random_state=np.random.RandomState(seed % 2**32)
    )
    standard, attacked = (features - mean) / spread, np.arange(2 * size) >= size
    for epoch in range(_EPOCHS):
        network.partial_fit(standard, attacked, classes=[False, True])
        yield Progress((epoch + 1) / _EPOCHS)
    weights, biases = list(network.coefs_), list(network.intercepts_)
    weights[0] = weights[0] / spread  # the first layer takes over the standardising
    biases[0] = biases[0] - mean @ weights[0]
    layers = [(w.tolist(), b.tolist()) for w, b in zip(weights, biases, strict=True)]
    return _TrainedNetwork(layers, Examples(len(benign), len(adversarial)))


def work(job: Job, params: BinaryParams) -> Work[None]:
    phases = Phases({"fit": 3, "evaluate": 2})
    detector = yield from phases.run("fit", fit(job, params))
    job.keep("examples", Record(detector.examples))
    yield from phases.run("evaluate", evaluate_detector(job, params, detector, refit))


def describe(job: Job, params: BinaryParams) -> Result:
    examples = job.kept_as("examples", Examples)
    if examples is None:
        return Result()
    label = "Chance of an attack"
    result = describe_evaluation(
        job, params, DetectorEvaluation.of(job), label=label, threshold=_THRESHOLD
    )
    kinds = ", ".join(method_named(kind).title for kind in params.trained_on)
    text = (
        f"It learnt from {examples.benign:,} benign calibration images and "
        f"{examples.adversarial:,} attacks on such images ({kinds}). Attacks of those kinds are "
        "the easiest for it to catch. “Examples” sets how many it learns from."
    )
    return extended(result, {"examples": structs.asdict(examples)}, Note(text))


register_detector(
    fit,
    refit,
    name="binary-classifier",
    title="Binary classifier",
    about="Trains a small network to tell attacks from benign images by the model's class "
    "scores (logits) alone.",
    params=BinaryParams,
    work=work,
    describe=describe,
    needs=("gradients",),
    paper='Gong, Wang and Ku, "Adversarial and Clean Data Are Not Twins"',
    rank=40,
)
