"""Benign calibration images, and the threshold that gives a chosen false positive rate."""

import math
from collections.abc import Callable, Iterator

import numpy as np
from torch import Tensor

from fissure.engine.core.draws import ImageDraws
from fissure.engine.core.errors import UserError
from fissure.engine.core.oom import batch_rows
from fissure.engine.core.progress import Phases, Progress, Steps, Work, holding_at
from fissure.engine.data.imageset import ImageSet
from fissure.engine.jobs.context import Job
from fissure.engine.methods.detection.base import Detector, LeftOut
from fissure.engine.results.columns import Columns, join_columns


def batches(job: Job, images: ImageSet) -> Iterator[tuple[ImageSet, range]]:
    """Each batch, with its rows among the images."""
    for rows in batch_rows(len(images), job.model.batch_size):
        yield images.take(rows), range(rows.start, rows.stop)


def benign_calibration(job: Job, most: int = 1000) -> Work[ImageSet]:
    """The first calibration images that the model gets right, and one of each set of copies.

    Copies are more like each other than new images will be, so they would set thresholds too low.
    """
    images, size = job.imported("calibration"), job.model.batch_size

    def find() -> Work[list[int]]:
        rows: dict[int, int] = {}  # by duplicate group
        for start in range(0, len(images), size):
            pixels, labels = job.tensors(images.take(slice(start, start + size)))
            right = (job.model.logits(pixels).argmax(1) == labels).cpu().numpy()
            for row in (start + np.flatnonzero(right)).tolist():
                rows.setdefault(int(images.groups[row]), row)
            yield Progress(len(rows) / most)
            if len(rows) >= most:
                break
        return list(rows.values())

    rows = yield from job.shared(["benign calibration images", most], list[int], find)
    if not rows:
        raise UserError(
            f"{job.info.name} gets none of the calibration images right, so a detector cannot "
            "learn what benign ones look like.",
            "Check the labels and the model's preprocessing, or add more images.",
        )
    return images.take(np.array(rows[:most]))


def measured(
    job: Job, images: ImageSet, measure: Callable[[Tensor, ImageDraws], Steps[Columns]]
) -> Steps[Columns]:
    """The columns of all the images, batch by batch, with the same draws on every call."""
    parts = []
    for batch, rows in batches(job, images):
        measuring = measure(job.tensors(batch)[0], job.draws(rows, "benign"))
        parts.append((yield from holding_at(rows.start / len(images), measuring)))
    return join_columns(parts)


def outside(sources: np.ndarray, left_out: LeftOut) -> np.ndarray:
    """Which of these images a fit may see: all, if none would remain."""
    kept = ~np.isin(sources, left_out)
    return kept if kept.any() else ~kept


def benign_scores(
    job: Job, detector: Detector, question: object, left_out: LeftOut = (), most: int = 1000
) -> Work[np.ndarray]:
    """They are worked out once in a project, for each `question`."""
    phases = Phases({"find": 1, "score": 4})
    images = yield from phases.run("find", benign_calibration(job, most))

    def score() -> Work[list[float]]:
        found = yield from phases.run("score", measured(job, images, detector.examine))
        scores: list[float] = found["score"].tolist()
        return scores

    scores = np.array((yield from job.shared(question, list[float], score)))
    return np.asarray(scores[outside(images.source, left_out)])


def threshold_for(scores: np.ndarray, false_positive_rate: float) -> float:
    """The score that a fresh benign image exceeds with at most that chance, given enough scores."""
    rank = math.ceil((len(scores) + 1) * (1 - false_positive_rate) - 1e-9)
    return float(np.sort(scores)[min(rank, len(scores)) - 1])
