"""Gets the image that is asked about: a photo, pasted pixels, or one of the project's."""

from pathlib import Path

import numpy as np

from fissure.engine.core.errors import UserError
from fissure.engine.core.progress import finish
from fissure.engine.data.imageset import ImageSet
from fissure.engine.data.limits import check_pixels
from fissure.engine.data.pixels import as_floats, fitted
from fissure.engine.data.readers.registry import read_loose_images
from fissure.engine.jobs.context import Job
from fissure.engine.methods.ask.params import AskParams
from fissure.engine.methods.ask.state import Identity, Subject

_PASTED = "Pasted picture"


def chosen_subject(job: Job, params: AskParams) -> Subject:
    if params.photo:
        if job.inputs.sets:
            raise UserError("Both a photo and a run's images were given.", "Give one of the two.")
        return photo_subject(job, Path(params.photo))
    images = job.seeds
    if params.image is not None:
        images = images if job.inputs.sets else job.originals_of(images)
        rows = np.flatnonzero(images.source == params.image)
        if not len(rows):
            raise UserError(
                f"{images.name} has no image number {params.image}.",
                f"Its numbers run from {images.source.min()} to {images.source.max()}.",
            )
        images = images.take(rows)
    return Subject(identity_of(job, images), images.head(1).images()[0])


def identity_of(job: Job, images: ImageSet) -> Identity:
    """That of the set's first image."""
    dataset, source = job.dataset_of(images), int(images.source[0])
    name = dataset.file_names[source] if dataset.file_names else f"Image {source}"
    label = int(images.labels[0]) if dataset.info.labelled else None
    return Identity(name, label, images.data, source)


def photo_subject(job: Job, path: Path) -> Subject:
    """The readers and the framing are those of the project's own images."""
    dataset = finish(read_loose_images([path]))
    if depth := dataset.info.depth:
        dataset = dataset.with_depth(depth.beside(job.data.depth))
    pixels = fitted(dataset.read(np.arange(1)), job.info.input_shape, job.info.fit)
    return Subject(Identity(dataset.file_names[0]), as_floats(pixels)[0])


def pasted_subject(job: Job, rgba: np.ndarray) -> Subject:
    check_pixels(_PASTED, *rgba.shape[:2])
    pixels = fitted(rgba[None], job.info.input_shape, job.info.fit)
    return Subject(Identity(_PASTED), as_floats(pixels)[0])
