"""The `feature-squeezing` method flags an image whose answer changes once its detail is gone.

Xu, Evans and Qi (2018), "Feature Squeezing: Detecting Adversarial Examples in Deep Neural
Networks", arXiv:1704.01155.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Literal, Self, get_args

import numpy as np
import torch
from torch import Tensor

from fissure.engine.core.draws import ImageDraws
from fissure.engine.core.progress import Phases, Steps, Work, with_note
from fissure.engine.core.records import Record
from fissure.engine.data.shapes import is_large
from fissure.engine.jobs.context import Job
from fissure.engine.jobs.params import About
from fissure.engine.methods.detection.base import (
    DetectorParams,
    FalseAlarmsKey,
    LeftOut,
    register_detector,
)
from fissure.engine.methods.detection.calibration import benign_scores, threshold_for
from fissure.engine.methods.detection.evaluation import DetectorEvaluation, evaluate_detector
from fissure.engine.methods.detection.non_local_means import NonLocalMeans
from fissure.engine.methods.detection.report import COST, describe_evaluation, extended
from fissure.engine.methods.detection.squeezers import Squeezer, median_2x2
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.gradients import log_odds_loss
from fissure.engine.models.guard import Guard
from fissure.engine.models.info import ModelInfo
from fissure.engine.models.input_transforms.ops import reduce_bits, straight_through
from fissure.engine.models.pixel_thresholds import through_thresholds
from fissure.engine.results.blocks import Note, Result
from fissure.engine.results.columns import Columns, declare_column

SqueezerName = Literal["bit-depth", "median", "non-local-means"]
# The threshold is one calibration image's score, which another batch or runtime must not round up.
_ROUNDING = 1e-3

declare_column(
    "squeezer", "Squeezer", "The way of removing detail that moved the probabilities furthest."
)


@dataclass(frozen=True, kw_only=True)
class SqueezingParams(DetectorParams):
    false_alarms: FalseAlarmsKey = 0.05
    squeezers: Annotated[
        tuple[SqueezerName, ...] | None,
        About(
            "Squeezers",
            "The ways of removing detail, each tried alone. Auto is bit depth and median, and "
            "for colour images non-local means too.",
            advanced=True,
        ),
    ] = None
    bits: Annotated[
        int | None,
        About(
            "Bits",
            "The bit depth that is kept. Auto is 1 for small grey images, and otherwise 5.",
            low=1,
            high=7,
            advanced=True,
        ),
    ] = None

    def settled(self, model: ModelInfo) -> Self:
        channels, *sides = model.input_shape
        usual = ("bit-depth", "median") if channels == 1 else get_args(SqueezerName)
        return replace(
            super().settled(model),
            squeezers=self.squeezers or usual,
            bits=self.bits or (1 if channels == 1 and not is_large(max(sides)) else 5),
        )


@dataclass(frozen=True)
class FeatureSqueezing:
    model: Classifier
    squeezers: dict[str, Squeezer]
    threshold: float = np.inf

    def examine(self, images: Tensor, draws: ImageDraws) -> Steps[Columns]:
        # In double precision: for most benign images the difference is under a millionth.
        plain = self.model.logits(images).cpu().double().softmax(1)
        moves = []
        for done, squeezer in enumerate(self.squeezers.values()):
            yield done / len(self.squeezers)
            squeezed = self.model.logits(squeezer(images)).cpu().double().softmax(1)
            moves.append((plain - squeezed).abs().sum(1).nan_to_num(2).numpy())
        score = np.max(moves, 0)
        furthest = np.array(list(self.squeezers))[np.argmax(moves, 0)]
        flagged = score > self.threshold * (1 + _ROUNDING)
        return {"score": score, "flagged": flagged, "squeezer": furthest}

    def surrogate_score(self, images: Tensor, draws: ImageDraws) -> Tensor:
        """The log-odds against the answer, in whichever view of the image doubts it most.

        The score is flat wherever the model is sure, and this is not. Both are low when every
        view is sure of the same class.
        """
        logits = self.model(images)
        answer = logits.argmax(1)
        doubts = [log_odds_loss(logits, answer)]
        for squeezer in self.squeezers.values():
            squeezed = squeezer(images)
            if squeezer is not median_2x2:  # which alone has a gradient of its own
                squeezed = straight_through(images, squeezed)
            doubts.append(log_odds_loss(self.model(squeezed), answer))
        return torch.stack(doubts).logsumexp(0)

    @property
    def cost(self) -> float:
        return 1.0 + len(self.squeezers)

    def guard(self) -> Guard:
        def run(images: Tensor) -> tuple[Tensor, ...]:
            views = [
                squeezer.traceable(images)
                if isinstance(squeezer, NonLocalMeans)
                else squeezer(images)
                for squeezer in self.squeezers.values()
            ]
            # One batch of all the views, so that the file holds the network once.
            logits = self.model.traceable(torch.cat([images, *views]))
            logits = logits.reshape(1 + len(views), images.shape[0], -1)
            probabilities = logits.double().softmax(2)
            score = (probabilities[1:] - probabilities[:1]).abs().sum(2).amax(0)
            score = torch.where(score <= 2, score, 2.0)  # not a number
            return logits[0], score.float(), score > self.threshold * (1 + _ROUNDING)

        return Guard(run, self.examine, self.threshold, self.cost)


def without_threshold(model: Classifier, params: SqueezingParams) -> FeatureSqueezing:
    assert params.squeezers and params.bits
    search, strength = (11, 4) if is_large(max(model.info.input_shape[1:])) else (13, 2)
    known: dict[str, Squeezer] = {
        "bit-depth": partial(reduce_bits, bits=params.bits),
        "median": median_2x2,
        "non-local-means": NonLocalMeans(search, strength),
    }
    squeezers: dict[str, Squeezer] = {name: known[name] for name in params.squeezers}
    return FeatureSqueezing(through_thresholds(model), squeezers)


def fit(job: Job, params: SqueezingParams) -> Work[FeatureSqueezing]:
    fitting = refit(job, params, without_threshold(job.model, params), ())
    return (yield from with_note(fitting, "Setting the threshold"))


def refit(
    job: Job, params: SqueezingParams, detector: FeatureSqueezing, left_out: LeftOut
) -> Work[FeatureSqueezing]:
    question = ["feature-squeezing", params.squeezers, params.bits]
    scores = yield from benign_scores(job, detector, question, left_out)
    return replace(detector, threshold=threshold_for(scores, params.false_alarms))


def work(job: Job, params: SqueezingParams) -> Work[None]:
    phases = Phases({"fit": 15, "evaluate": 85})
    detector = yield from phases.run("fit", fit(job, params))
    job.keep_all({"threshold": Record(detector.threshold), COST: Record(detector.cost)})
    yield from phases.run("evaluate", evaluate_detector(job, params, detector, refit))


def describe(job: Job, params: SqueezingParams) -> Result:
    threshold = job.kept_as("threshold", float)
    if threshold is None:
        return Result()
    assert params.squeezers
    label = "Change in probabilities"
    result = describe_evaluation(
        job, params, DetectorEvaluation.of(job), label=label, threshold=threshold
    )
    words = {"bit-depth": f"{params.bits}-bit depth", "median": "2×2 median"}
    used = ", ".join(words.get(name, "non-local means") for name in params.squeezers)
    text = f"Squeezers: {used}. An image is flagged if one moves its probabilities by more than "
    text += f"{threshold:.3g}, out of a possible 2."
    if "non-local-means" in params.squeezers:
        text += (
            " In an exported file, non-local means takes far longer than most networks do, on top "
            "of their operations: leave it out of “Squeezers” where time matters."
        )
    return extended(result, {}, Note(text))


register_detector(
    fit,
    refit,
    name="feature-squeezing",
    title="Feature squeezing",
    about="Removes fine detail from each image, and flags it if the model's answer moves. "
    "Attacks often live in that detail.",
    params=SqueezingParams,
    work=work,
    describe=describe,
    exports=True,
    paper='Xu, Evans and Qi, "Feature Squeezing: Detecting Adversarial Examples in Deep '
    'Neural Networks"',
    rank=30,
)
