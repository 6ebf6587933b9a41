"""Labelled images as they were imported, before any model has had a say in their size."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import msgspec
import numpy as np

from fissure.engine.data.info import DataInfo
from fissure.engine.data.pixels import RawBatch, as_floats, fitted
from fissure.engine.data.wording import printable
from fissure.engine.models.info import Fit, Shape


class RawImages(Protocol):
    def read(self, rows: np.ndarray) -> RawBatch: ...


@dataclass(frozen=True)
class ArrayImages:
    array: np.ndarray  # NHWC: uint8, or float32 in [0,1]

    def read(self, rows: np.ndarray) -> RawBatch:
        return np.asarray(self.array[rows])


@dataclass(frozen=True)
class Dataset:
    info: DataInfo
    raw: RawImages
    labels: np.ndarray  # positions in info.class_names; meaningless unless info.labelled
    file_names: Sequence[str] = ()

    def sample(self, most: int) -> "Sample":
        """Images that settings may be chosen on."""
        return Sample(self, np.asarray(self.info.rows("calibration")[:most]))

    def remarked(self, notes: Sequence[str], warnings: Sequence[str]) -> "Dataset":
        info = msgspec.structs.replace(
            self.info,
            notes=(*map(printable, notes), *self.info.notes),
            warnings=(*map(printable, warnings), *self.info.warnings),
        )
        return replace(self, info=info)


@dataclass(frozen=True)
class Sample:
    dataset: Dataset
    rows: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def labels(self) -> np.ndarray:
        return self.dataset.labels[self.rows]

    def head(self, count: int) -> "Sample":
        return Sample(self.dataset, self.rows[:count])

    def images(self, shape: Shape, fit: Fit) -> np.ndarray:
        return as_floats(fitted(self.dataset.raw.read(self.rows), shape, fit))
