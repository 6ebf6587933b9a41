"""One set of labelled images as two: some to train on, and the rest to be scored on."""

import hashlib
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from fissure.engine.data.dataset import Dataset, RawImages
from fissure.engine.data.info import Purpose
from fissure.engine.data.pixels import RawBatch
from fissure.engine.errors import UserError


@dataclass(frozen=True)
class _Part:
    whole: RawImages
    rows: np.ndarray

    def read(self, rows: np.ndarray) -> RawBatch:
        return self.whole.read(self.rows[rows])


def split(whole: Dataset, share: float) -> tuple[Dataset, Dataset]:
    """For evaluation, and for training. The last `share` of each class is for training."""
    info = whole.info
    if not 0 < share < 1:
        raise UserError(f"A share of {share:g} leaves one part empty.", "Give one such as 0.7.")
    if not info.labelled:
        raise UserError(
            f"{info.name} has no labels, so nothing can be learnt from it.",
            "Put the images in one sub-folder for each class, or add a table of labels.",
        )
    training = np.zeros(info.count, bool)
    for label in np.unique(whole.labels):
        rows = np.flatnonzero(whole.labels == label)
        training[rows[max(round(len(rows) * (1 - share)), 1) :]] = True
    if not training.any():
        raise UserError(f"{info.name} has too few images to split.", "Add more of each class.")

    def part(purpose: Purpose, rows: np.ndarray) -> Dataset:
        facts = replace(
            info,
            name=f"{info.name} ({purpose} part)",
            purpose=purpose,
            count=len(rows),
            sha256=hashlib.sha256(info.sha256.encode() + rows.astype("<i8").tobytes()).hexdigest(),
            split_from=info.sha256,
        )
        names = [whole.file_names[row] for row in rows] if whole.file_names else ()
        return Dataset(facts, _Part(whole.raw, rows), whole.labels[rows], names)

    return part("evaluation", np.flatnonzero(~training)), part("training", np.flatnonzero(training))
