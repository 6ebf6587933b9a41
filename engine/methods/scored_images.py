"""The model's answers and features for imported images, computed once for every later run."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fissure.engine.core.oom import batch_rows
from fissure.engine.core.progress import Steps, Work, holding_at, within
from fissure.engine.data.imageset import ImageSet
from fissure.engine.jobs.cache import CacheEntry
from fissure.engine.jobs.context import Job
from fissure.engine.models.parts import Parts, logits_and_features
from fissure.engine.models.randomness import has_random_layers

MOST_FEATURES = 512
_LEAST_IN_A_RECORD = 32  # each is a write to the disk, and the most that Stop can lose
_PROBE_IMAGES, _PROBE_PASSES = 4, 3
_ROUNDING = 1e-5  # of the largest logit

_Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Scored:
    """One row for each image that was asked about. The logits are exact.

    The features are what the last layer takes, or the logits if the layers are hidden. They serve
    to compare images: each has three digits, and any beyond `MOST_FEATURES` are folded in.
    """

    logits: np.ndarray
    features: np.ndarray


def scored(job: Job, images: ImageSet) -> Work[Scored]:
    """Imported images that any run has scored with this model are only looked up."""
    return within(Scorer(job, images).rows(np.arange(len(images))), 0, 1)


class Scorer:
    """Scores a set part by part, for a caller that need not hold all of it.

    Nothing is kept of changed images, or of a random model, whose every run must draw afresh.
    """

    def __init__(self, job: Job, images: ImageSet) -> None:
        self._job, self._images = job, images
        model = job.inputs.model
        self._imported = images.bank.key == f"data/{images.data}@{model}"
        name = f"scored-{model}-{images.data}-{job.device.type}"
        self._cache = CacheEntry(job, name, pixels_only=True)
        self._entries: list[CacheEntry] = []
        self._places: dict[int, tuple[int, int]] = {}  # position -> entry, and row in it
        for entry in self._cache.children() if self._imported else ():
            self._note(entry, entry.array("source"))

    @cached_property
    def part_size(self) -> int:
        return max(self._job.model.batch_size, _LEAST_IN_A_RECORD)

    def is_kept(self) -> np.ndarray:
        """For each image, whether it would only be looked up."""
        return np.isin(self._images.positions, list(self._places))

    def rows(self, rows: np.ndarray, pixels: Tensor | None = None) -> Steps[Scored]:
        """`pixels` are those of the rows, if the caller has read them already."""
        positions = self._images.positions[rows]
        places = np.array([self._places.get(p, (-1, -1)) for p in positions.tolist()], np.int64)
        entries, offsets = places.reshape(-1, 2).T
        found = Scored(*np.empty((2, 0, self._job.info.classes), np.float32))

        def fill(at: np.ndarray, arrays: _Arrays) -> None:
            nonlocal found
            part = arrays["logits"], arrays["features"] * arrays["scale"]
            if not len(found.logits):
                found = Scored(*(np.empty((len(rows), one.shape[1]), np.float32) for one in part))
            found.logits[at], found.features[at] = part

        for number in np.unique(entries[entries >= 0]).tolist():
            at, entry = np.flatnonzero(entries == number), self._entries[number]
            fill(at, {n: entry.array(n)[offsets[at]] for n in ("logits", "features", "scale")})
            yield None
        new = np.flatnonzero(entries < 0)
        for first in range(0, len(new), self.part_size) if len(new) else ():
            at = new[first : first + self.part_size]
            scoring = self._score(
                self._images.take(rows[at]), None if pixels is None else pixels[at]
            )
            fill(at, (yield from holding_at(first / len(new), scoring)))
        return found

    def _score(self, images: ImageSet, pixels: Tensor | None) -> Steps[_Arrays]:
        model, parts = self._job.model, []
        for rows in batch_rows(len(images), model.batch_size):
            yield None
            batch = self._job.tensors(images.take(rows))[0] if pixels is None else pixels[rows]
            parts.append(_packed(*logits_and_features(model, batch, self._head)))
        arrays = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        if self._imported and not self._is_random:
            # Named by its images, so that two runs at once cannot store others under one name.
            entry = self._cache.child(hashlib.sha256(images.positions.tobytes()).hexdigest()[:16])
            entry.store(arrays={"source": images.positions, **arrays})
            self._note(entry, images.positions)
        return arrays

    def _note(self, entry: CacheEntry, positions: np.ndarray) -> None:
        number = len(self._entries)
        self._entries.append(entry)
        for row, position in enumerate(positions.tolist()):
            self._places.setdefault(position, (number, row))

    @cached_property
    def _head(self) -> int | None:
        return Parts.of(self._job.model).head if "layers" in self._job.info.capabilities else None

    @cached_property
    def _is_random(self) -> bool:
        model = self._job.model
        if "layers" in model.info.capabilities:
            return has_random_layers(model.graph.wiring)
        probe, _ = self._job.tensors(self._images.head(_PROBE_IMAGES))
        logits = torch.stack([model.logits(probe) for _ in range(_PROBE_PASSES)]).nan_to_num(
            0, 0, 0
        )
        return bool((logits - logits[0]).abs().max() > _ROUNDING * logits.abs().max())


def _packed(logits: Tensor, features: Tensor) -> _Arrays:
    values = _folded(features.float().nan_to_num(0, 0, 0).cpu().numpy())
    scale = np.abs(values).max(1, keepdims=True).clip(min=np.finfo(np.float32).tiny)
    halved = (values / scale).astype(np.float16)
    return {"logits": logits.float().cpu().numpy(), "features": halved, "scale": scale}


def _folded(features: np.ndarray) -> np.ndarray:
    """A count sketch: sums under fixed random signs, which keep distances to a few per cent."""
    count, width = features.shape
    if width <= MOST_FEATURES:
        return features
    bits = np.frombuffer(hashlib.shake_128(b"signs").digest(width), np.uint8) & 1
    signed = np.pad(np.where(bits, features, -features), ((0, 0), (0, -width % MOST_FEATURES)))
    return signed.reshape(count, -1, MOST_FEATURES).sum(1)
