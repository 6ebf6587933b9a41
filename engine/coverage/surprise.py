"""Kim, Feldt and Yoo, "Guiding Deep Learning System Testing using Surprise Adequacy"."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy.special import logsumexp

from fissure.engine.columns import Columns, declare_column

DSA_RANGE = (0.0, 2.0)
_LEAST_VARIANCE, _MOST_UNITS = 1e-5, 300
_RIDGE = 1e-6  # of each unit's variance, so that duplicate units leave the kernel invertible
_LEAST_GAP = 1e-6
_BLOCK = 2**22  # distances held at once
_KERNELS_KEPT = 128

declare_column("lsa", "Surprise (LSA)", "How unlikely it is among the usual images of its class.")
declare_column(
    "dsa",
    "Surprise (DSA)",
    "Its distance from the nearest usual image of its class, over that image's from other classes.",
)
declare_column("unseen_class", "Unseen class", "No reference image was given the same answer.")


@dataclass(frozen=True)
class _Kernel:
    """A class's Gaussian kernel density, in coordinates where the kernel is round."""

    units: np.ndarray
    whitening: np.ndarray
    points: np.ndarray
    log_scale: float

    def surprise(self, vectors: np.ndarray) -> np.ndarray:
        parts = _blocks(vectors[:, self.units] @ self.whitening, len(self.points))
        lengths = np.square(self.points).sum(1)
        sums = [logsumexp(_squares(part, self.points, lengths) / -2, axis=1) for part in parts]
        return self.log_scale - np.concatenate(sums)


class Surprise:
    """Made from the reference images' last hidden layer, and the answers that they were given."""

    def __init__(self, vectors: np.ndarray, classes: np.ndarray) -> None:
        order = np.argsort(classes, kind="stable")
        self._classes, self._vectors = classes[order], vectors[order].astype(np.float64)
        self._centre = self._vectors.mean(0)
        self._vectors -= self._centre  # squared distances lose digits far from the origin
        self._lengths = np.square(self._vectors).sum(1)
        names, starts, counts = np.unique(self._classes, return_index=True, return_counts=True)
        self._rows = {
            int(name): slice(start, start + count)
            for name, start, count in zip(names, starts, counts, strict=True)
        }
        within = sum(self._vectors[r].var(0) * (r.stop - r.start) for r in self._rows.values())
        # The overall variance counts as one more image, for when every class has only one.
        self._usual_variance = (within + self._vectors.var(0)) / (len(classes) - len(names) + 1)
        self._gaps = np.full(len(classes), np.nan)
        self._kernel = lru_cache(_KERNELS_KEPT)(self._fit_kernel)

    def measure(self, vectors: np.ndarray, answers: np.ndarray) -> Columns:
        """An answer that no reference image has is compared with the nearest one's class."""
        vectors, classes = vectors.astype(np.float64) - self._centre, answers.copy()
        unseen = ~np.isin(answers, list(self._rows))
        if unseen.any():
            classes[unseen] = self._classes[self._nearest(vectors[unseen], slice(0, None))]
        lsa, dsa = np.empty((2, len(vectors)))
        for name in np.unique(classes).tolist():
            own = classes == name
            lsa[own] = self._kernel(name).surprise(vectors[own])
            nearest = self._nearest(vectors[own], self._rows[name])
            distance = np.linalg.norm(vectors[own] - self._vectors[nearest], axis=1)
            dsa[own] = distance / self._gap(nearest, self._rows[name])
        return {"lsa": lsa, "dsa": dsa, "unseen_class": unseen}

    def _nearest(self, vectors: np.ndarray, among: slice, but: slice = slice(0)) -> np.ndarray:
        points, lengths = self._vectors[among], self._lengths[among].copy()
        lengths[but] = np.inf
        parts = _blocks(vectors, len(points))
        return among.start + np.concatenate([_squares(p, points, lengths).argmin(1) for p in parts])

    def _gap(self, rows: np.ndarray, own: slice) -> np.ndarray:
        """How far each of these reference images is from any of another class."""
        if len(self._rows) == 1:
            return np.ones(len(rows))
        if len(new := np.unique(rows[np.isnan(self._gaps[rows])])):
            rivals = self._nearest(self._vectors[new], slice(0, None), but=own)
            self._gaps[new] = np.linalg.norm(self._vectors[new] - self._vectors[rivals], axis=1)
        return self._gaps[rows].clip(_LEAST_GAP)

    def _fit_kernel(self, name: int) -> _Kernel:
        points = self._vectors[self._rows[name]]
        count, centred = len(points), points - points.mean(0)
        # A covariance needs more images than units. Those that a small class lacks are made up
        # by the variance within all classes.
        living = min(int((self._usual_variance >= _LEAST_VARIANCE).sum()), _MOST_UNITS)
        lacking = max(2 * living - count, 0)
        weight, borrowed = max(count - 1 + lacking, 1), lacking * self._usual_variance
        variance = (np.square(centred).sum(0) + borrowed) / weight
        units = np.argsort(-variance, kind="stable")[:_MOST_UNITS]
        units = units[variance[units] >= _LEAST_VARIANCE]
        covariance = centred[:, units].T @ centred[:, units] / weight
        np.fill_diagonal(covariance, variance[units] * (1 + _RIDGE))
        root = np.linalg.cholesky(covariance * count ** (-2 / (len(units) + 4)))  # Scott's rule
        whitening = np.linalg.inv(root).T
        volume = np.log(root.diagonal()).sum() + len(units) / 2 * math.log(2 * math.pi)
        return _Kernel(units, whitening, points[:, units] @ whitening, volume + math.log(count))


def _blocks(vectors: np.ndarray, against: int) -> list[np.ndarray]:
    size = max(_BLOCK // against, 1)
    return [vectors[start : start + size] for start in range(0, len(vectors), size)]


def _squares(vectors: np.ndarray, points: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Squared distances, given the points' squared lengths."""
    squares = (-2 * vectors) @ points.T
    squares += lengths
    squares += np.square(vectors).sum(1, keepdims=True)
    return squares


def new_buckets(values: np.ndarray, span: tuple[float, float], buckets: int) -> np.ndarray:
    """Whether each value is the first in its bucket. One outside the span is in none."""
    place = np.floor((values - span[0]) / (span[1] - span[0]) * buckets)
    inside = np.flatnonzero((place >= 0) & (place < buckets))
    first = np.zeros(len(values), bool)
    first[inside[np.unique(place[inside], return_index=True)[1]]] = True
    return first
