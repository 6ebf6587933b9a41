"""Where no images are set aside, each is examined by a detector that was fitted without it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from fissure.engine.core.progress import Phases, Steps, Work, holding_at
from fissure.engine.data.imageset import ImageSet
from fissure.engine.jobs.context import Batch, Job
from fissure.engine.methods.detection.base import Detector, LeftOut, Refit
from fissure.engine.methods.detection.calibration import benign_calibration
from fissure.engine.results.columns import Columns, declare_column, join_columns

FOLD = "detector_fold"
MOST_FOLDS = 5
_NOTE = "Fitting without each fold of the images"

declare_column(
    FOLD,
    "Cross-validation fold",
    "The part of the images that its original is in. It was examined by a detector that was fitted "
    "on the other parts. 0 is for an image that no detector was fitted on.",
)


@dataclass(frozen=True)
class Folds:
    """Parts of the images that serve for both calibration and evaluation, numbered from 1."""

    data: str | None = None
    by_source: Mapping[int, int] = field(default_factory=dict)

    @classmethod
    def of(cls, job: Job) -> Work["Folds"]:
        """Copies share a fold, and so does all that is made from an image."""
        if job.data.set_aside or job.on_one_image:
            return cls()
        benign, images = (yield from benign_calibration(job)), job.imported("calibration")
        count = min(len(np.unique(benign.groups)), MOST_FOLDS)
        if count == 1:
            return cls()
        # Dealt in turn, the benign ones first: a detector may learn from the first few alone.
        groups = dict.fromkeys([*benign.groups.tolist(), *images.groups.tolist()])
        dealt = {group: 1 + place % count for place, group in enumerate(groups)}
        folds = (dealt[group] for group in images.groups.tolist())
        return cls(images.data, dict(zip(images.source.tolist(), folds, strict=True)))

    def __len__(self) -> int:
        return max(self.by_source.values(), default=0)

    def members(self, fold: int) -> LeftOut:
        return tuple(source for source, own in self.by_source.items() if own == fold)

    def marked(self, images: ImageSet) -> ImageSet:
        """The images with their folds, in place of any that an earlier run gave them."""
        columns = {name: values for name, values in images.columns.items() if name != FOLD}
        if images.data == self.data:
            columns[FOLD] = np.array([self.by_source.get(s, 0) for s in images.source.tolist()])
        return replace(images, columns=columns)


@dataclass(frozen=True)
class CrossValidated:
    """`detector` is fitted on all calibration images. It is the one to attack and to deploy."""

    detector: Detector
    folds: Folds = field(default_factory=Folds)
    refits: tuple[Detector, ...] = ()

    def examine(self, batch: Batch) -> Steps[Columns]:
        """The batch must come from images that the folds have marked."""
        if FOLD not in batch.columns:
            return (yield from self.detector.examine(batch.images, batch.draws))
        folds, parts = batch.columns[FOLD], []
        for fold in np.unique(folds).tolist():
            detector = self.refits[fold - 1] if fold else self.detector
            rows = torch.from_numpy(np.flatnonzero(folds == fold)).to(batch.images.device)
            examining = detector.examine(batch.images[rows], batch.draws[rows])
            parts.append((yield from holding_at(float((folds < fold).mean()), examining)))
        places = np.argsort(np.argsort(folds, kind="stable"))
        return {name: values[places] for name, values in join_columns(parts).items()}


def cross_validated(job: Job, detector: Detector, refit: Refit) -> Work[CrossValidated]:
    folds = yield from Folds.of(job)
    refits, phases = [], Phases.equal(len(folds))
    for place in range(len(folds)):
        refits.append((yield from phases.run(place, refit(folds.members(place + 1)), _NOTE)))
    return CrossValidated(detector, folds, tuple(refits))


def is_cross_validated(examined: ImageSet) -> bool:
    """A saved run may have examined its first images without folds."""
    return FOLD in examined.columns and bool(np.isfinite(examined[FOLD]).all())
