"""The `combined-detect` method flags an image whose signals are unlike those of benign ones.

It is Fissure's own. `signals` measures them, and `mahalanobis` joins them.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, ClassVar, Self

import numpy as np
import torch
from msgspec import Struct

from fissure.engine.core.draws import ImageDraws
from fissure.engine.core.progress import Phases, Work, within
from fissure.engine.core.records import Record
from fissure.engine.data.imageset import ImageSet
from fissure.engine.jobs.context import Job
from fissure.engine.jobs.params import About
from fissure.engine.methods.coverage.neurons import Neurons
from fissure.engine.methods.detection import charts
from fissure.engine.methods.detection.base import (
    DetectorParams,
    FalseAlarmsKey,
    LeftOut,
    register_detector,
)
from fissure.engine.methods.detection.calibration import batches, benign_calibration, outside
from fissure.engine.methods.detection.evaluation import DetectorEvaluation, evaluate_detector
from fissure.engine.methods.detection.feature_squeezing import SqueezingParams, without_threshold
from fissure.engine.methods.detection.mutation.detector import mutation_detector
from fissure.engine.methods.detection.mutation.layers import SHORT_CUT, sized_layers
from fissure.engine.methods.detection.mutation.mutants import LayersKey
from fissure.engine.methods.detection.mutation.pool import PoolWish
from fissure.engine.methods.detection.report import describe_evaluation, extended
from fissure.engine.methods.detection.signals import SIGNALS, CombinedDetector, SignalReader
from fissure.engine.methods.uncertainty.mc_dropout import DropoutSampler, choose_dropout
from fissure.engine.models.classifier import Classifier
from fissure.engine.results.blocks import Note, Result
from fissure.engine.results.columns import Columns, column_about, join_columns
from fissure.engine.results.stats import auroc

_BENIGN_IMAGES, _BENIGN_BATCHES = 1000, 16  # fewer images where each one is costly
_NOTE = "Measuring benign images"


@dataclass(frozen=True, kw_only=True)
class CombinedParams(DetectorParams):
    false_alarms: FalseAlarmsKey = 0.05
    count: Annotated[
        int | None,
        About(
            "Mutants",
            "How many mutants are asked. Auto follows the project's latest pool, or makes 500.",
            low=1,
            high=100_000,
            advanced=True,
        ),
    ] = None
    passes: Annotated[
        int,
        About("Passes", "Runs of each image with dropout on.", low=1, high=10_000, advanced=True),
    ] = 50
    layers: LayersKey = None

    knowing_images_on_resnet18: ClassVar[int] = 8

    def sized(self, model: Classifier) -> Self:
        return replace(super().sized(model), layers=self.layers or sized_layers(model))


class _BenignSignals(Struct, frozen=True):
    """The signals of one batch of benign images."""

    columns: dict[str, list[Any]]
    features: bytes  # float32: as text they would take five times the room


class _CombinedFit(Struct, frozen=True):
    threshold: float
    images: int
    mutants: int


def fit(job: Job, params: CombinedParams) -> Work[CombinedDetector]:
    return (yield from _fit(job, params))[0]


def _fit(job: Job, params: CombinedParams) -> Work[tuple[CombinedDetector, _CombinedFit]]:
    phases = Phases({"benign": 2, "dropout": 13, "mutants": 50, "signals": 35})
    images = yield from phases.run("benign", _benign_images(job), _NOTE)
    wish = PoolWish(count=params.count, layers=params.layers or "all")
    choosing = choose_dropout(job, "throughout" if wish.layers == "all" else "last-block")
    dropouts = yield from phases.run("dropout", choosing)
    mutation = yield from phases.run("mutants", mutation_detector(job, wish))
    squeezing = without_threshold(job.model, SqueezingParams().settled(job.info))
    sampler = DropoutSampler(job.model, dropouts)
    reader = SignalReader(mutation, sampler, params.passes, squeezing, Neurons(job.model))
    question = [
        "benign signals",
        mutation.pool.recipe.question,
        dropouts.question,
        params.passes,
        job.run.seed,
    ]
    reading = _benign_signals(job, reader, images, question)
    benign = yield from phases.run("signals", reading)
    detector = CombinedDetector(reader, benign, params.false_alarms)
    return detector, _CombinedFit(detector.threshold, len(images), len(mutation.pool))


def refit(
    job: Job, params: CombinedParams, detector: CombinedDetector, left_out: LeftOut
) -> Work[CombinedDetector]:
    images = yield from _benign_images(job)
    kept = outside(images.source, left_out)
    benign = {name: values[kept] for name, values in detector.benign.items()}
    return CombinedDetector(detector.reader, benign, params.false_alarms)


def _benign_images(job: Job) -> Work[ImageSet]:
    return benign_calibration(job, min(_BENIGN_IMAGES, _BENIGN_BATCHES * job.model.nominal_batch))


def _benign_signals(
    job: Job, reader: SignalReader, images: ImageSet, question: list[object]
) -> Work[Columns]:
    """Each batch is cached, so that a stop loses little."""
    parts = []
    for batch, rows in batches(job, images):
        reading = partial(_read, job, reader, batch, job.draws(rows, "benign"))
        storing = job.shared([*question, batch.source], _BenignSignals, reading)
        stored = yield from within(storing, rows.start / len(images), rows.stop / len(images))
        features = np.frombuffer(stored.features, "<f4").reshape(len(batch), -1)
        parts.append({k: np.array(v) for k, v in stored.columns.items()} | {"features": features})
    return join_columns(parts)


def _read(
    job: Job, reader: SignalReader, batch: ImageSet, draws: ImageDraws
) -> Work[_BenignSignals]:
    images, _ = job.tensors(batch)
    found: Columns = yield from within(reader.read(images, draws), 0, 1, _NOTE)
    with torch.no_grad():
        found["smooth"] = reader.smooth(images, draws).nan_to_num(0, 0, 0).cpu().numpy()
    features = found.pop("features").astype("<f4").tobytes()
    return _BenignSignals({name: values.tolist() for name, values in found.items()}, features)


def work(job: Job, params: CombinedParams) -> Work[None]:
    phases = Phases({"fit": 35, "evaluate": 65})
    detector, fitted = yield from phases.run("fit", _fit(job, params))
    job.keep("fitted", Record(fitted))
    yield from phases.run("evaluate", evaluate_detector(job, params, detector, refit))


def describe(job: Job, params: CombinedParams) -> Result:
    fitted, evaluation = job.kept_as("fitted", _CombinedFit), DetectorEvaluation.of(job)
    if fitted is None:
        return Result()
    result = describe_evaluation(
        job, params, evaluation, label="Anomaly score", threshold=fitted.threshold
    )
    text = (
        f"It was fitted on {fitted.images:,} benign calibration images and on no attack, so every "
        f"kind of attack is new to it. It asks {fitted.mutants:,} mutants and {params.passes:,} "
        "passes with dropout."
    )
    if params.layers == "last-block":
        text += f" {SHORT_CUT} The dropout goes where the mutations do."
    if evaluation.unchanged is None or not evaluation.benign or not evaluation.to_catch:
        return extended(result, {}, Note(text))
    alone = {}
    for name, sign in SIGNALS.items():
        benign = sign * evaluation.benign.images[name]
        areas = {part.name: auroc(sign * part.images[name], benign) for part in evaluation.attacks}
        alone[name] = {"auroc": areas, "worst_auroc": min(areas.values(), default=None)}
    signs = {"score": 1, **SIGNALS}
    table = charts.comparison_table(evaluation, signs, "The combined score, and each signal alone")
    notes = Note(text), *_better_signal_notes(result, alone)
    return extended(result, {"alone": alone}, *notes, table)


def _better_signal_notes(result: Result, alone: dict[str, dict[str, Any]]) -> list[Note]:
    """Joining signals is no gain for every model, and the reader should not have to find out."""
    own = result.summary["worst_auroc"]
    if own is None:
        return []
    name = max(alone, key=lambda name: alone[name]["worst_auroc"])
    if (best := alone[name]["worst_auroc"]) < own + 0.01:
        return []
    label = column_about(name).label
    return [Note(f"On these sets, “{label}” alone does better: its worst AUROC is {best:.3f}.")]


register_detector(
    fit,
    refit,
    name="combined-detect",
    title="Combined detection",
    about="Joins mutants, uncertainty, squeezing and the neurons' values. It flags an image "
    "that is shakier than benign ones, and also one that is too good to be true.",
    params=CombinedParams,
    work=work,
    describe=describe,
    needs=("layers",),
    rank=45,
)
