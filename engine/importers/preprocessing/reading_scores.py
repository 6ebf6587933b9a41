"""Tries the readings of one guess side by side, for someone who must say which is the maker's.

The figures are only shown, and choose nothing, so they may come from any of the images.
"""

import dataclasses

import numpy as np
import torch

from fissure.engine.core.progress import Progress, Steps, Work, within
from fissure.engine.data.dataset import Dataset, DatasetSubset
from fissure.engine.data.pixels import as_bytes, as_floats
from fissure.engine.data.random_rows import random_order
from fissure.engine.data.shapes import Fit, is_large
from fissure.engine.importers.preprocessing.readings import Reading, fits_clearly_worse, readings_of
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.guesses import ScoredReading
from fissure.engine.models.info import Topic
from fissure.engine.models.label_map import as_outputs
from fissure.engine.models.probe import usable_device

_ROUNDS = (25, 100, 200)  # images; a reading that is clearly beaten sits out the later rounds
_ROUNDS_OF_SMALL_IMAGES = (100, 1000)
_PICTURES = 3
_NOTE = "Trying each reading"


class _DecodedSample:
    """A random sample, decoded once for each way of resizing."""

    def __init__(self, dataset: Dataset, model: Classifier, count: int) -> None:
        self.rows = random_order(dataset.info.count, "readings")[:count]
        self.dataset, self._shape = dataset, model.info.input_shape
        self._read: dict[Fit, np.ndarray] = {}

    def between(self, start: int, stop: int, fit: Fit) -> np.ndarray:
        read = self._read.get(fit, np.empty((0, *self._shape), np.uint8))
        if len(rows := self.rows[len(read) : stop]):
            more = as_bytes(DatasetSubset(self.dataset, rows).images(self._shape, fit))
            read = self._read[fit] = np.concatenate([read, more])
        return as_floats(read[start:stop])


class _ReadingTrial:
    def __init__(self, reading: Reading, model: Classifier, images: _DecodedSample) -> None:
        self._reading, self._images = reading, images
        self._model = Classifier(model.network, reading.of(model.info)).to(model.device)
        self._batch_size = model.batch_size
        self._in_use = self._model.info == model.info
        self._pictures = _as_seen(self._model, images.between(0, _PICTURES, self._model.info.fit))
        self.predictions = np.empty(0, np.int64)
        self.clearly_worse = False

    def extend(self, count: int) -> Steps[None]:
        count = min(count, len(self._images.rows))
        for start in range(len(self.predictions), count, self._batch_size):
            stop = min(start + self._batch_size, count)
            batch = torch.from_numpy(self._images.between(start, stop, self._model.info.fit))
            with torch.no_grad():
                logits = self._model(batch.to(self._model.device))
            self.predictions = np.append(self.predictions, logits.argmax(1).cpu().numpy())
            yield None

    @property
    def correct(self) -> np.ndarray:
        if not len(self.predictions):
            return np.empty(0, bool)
        dataset = self._images.dataset
        labels = dataset.labels[self._images.rows[: len(self.predictions)]]
        return self.predictions == as_outputs(labels, dataset.info, self._model.info.label_map)

    def scored(self) -> ScoredReading:
        return ScoredReading(
            name=self._reading.name,
            detail=self._reading.detail,
            options=self._reading.options,
            in_use=self._in_use,
            pictures=self._pictures,
            right=int(self.correct.sum()),
            tried=len(self.predictions),
            clearly_worse=self.clearly_worse,
        )


def score_readings(
    topic: Topic, model: Classifier, dataset: Dataset, device: torch.device
) -> Work[list[ScoredReading]]:
    """Each `Progress.preview` is the list as it stands. The order stays the same throughout."""
    yield Progress(0, _NOTE)
    device = usable_device(model, device)
    model = model.placed(device)
    rounds = _ROUNDS if is_large(max(model.info.input_shape[1:])) else _ROUNDS_OF_SMALL_IMAGES
    images = _DecodedSample(dataset, model, rounds[-1])
    answers = None
    if topic == "classes":
        own = _ReadingTrial(readings_of(topic, model.info, dataset, None)[0], model, images)
        yield from within(own.extend(rounds[-1]), 0, 0, _NOTE)
        answers = images.rows, own.predictions
    readings = readings_of(topic, model.info, dataset, answers)
    trials = left = [_ReadingTrial(reading, model, images) for reading in readings]
    done = 0
    for count in rounds if dataset.info.labelled else ():
        for place, trial in enumerate(left):
            fraction = (done + (count - done) * place / len(left)) / rounds[-1]
            for progress in within(trial.extend(count), fraction, fraction, _NOTE):
                yield dataclasses.replace(progress, preview=[one.scored() for one in trials])
        best = max((trial.correct for trial in left), key=np.sum)
        for trial in left:
            trial.clearly_worse = fits_clearly_worse(trial.correct, best)
        left, done = [trial for trial in left if not trial.clearly_worse], count
    return [trial.scored() for trial in trials]


def _as_seen(model: Classifier, images: np.ndarray) -> tuple[np.ndarray, ...]:
    """Draws the network's input as HWC bytes, from its lowest possible value to its highest."""
    given = torch.from_numpy(images).to(model.device)
    with torch.no_grad():
        seen = model.prepare(given)
        low = model.prepare(torch.zeros_like(given)).min()
        high = model.prepare(torch.ones_like(given)).max()
    shown = ((seen - low) / (high - low)).nan_to_num().clamp(0, 1).cpu().numpy()
    return tuple(as_bytes(shown[:, : 3 if shown.shape[1] >= 3 else 1]).transpose(0, 2, 3, 1))
