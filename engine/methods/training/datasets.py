"""The images that a model learns from: what is allowed, and several sets as one."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from fissure.engine.core.errors import UserError
from fissure.engine.core.progress import Steps, Work, within
from fissure.engine.core.records import Record
from fissure.engine.data.imageset import ImageSet, PixelSource, groups_of
from fissure.engine.data.info import SMALLEST_SPLIT, Role
from fissure.engine.data.pixels import as_floats, compact
from fissure.engine.data.random_rows import random_part
from fissure.engine.jobs.context import Job
from fissure.engine.results.blocks import Note

_HELD_IN_MEMORY = 2**30  # bytes; a larger set is read from the project batch by batch
_MEMORY = "memory"
_VALUES_PER_READ = 2**22


def joined(sets: Sequence[ImageSet]) -> ImageSet:
    """Joins the sets end to end, without their columns. No pixels are copied."""
    first = sets[0]
    starts = np.cumsum([0, *map(len, sets)])

    def read(rows: np.ndarray) -> np.ndarray:
        pixels = np.empty((len(rows), *first.bank.shape), np.float32)
        owners = np.searchsorted(starts, rows, "right") - 1
        for owner in np.unique(owners):
            part, own = sets[owner], owners == owner
            pixels[own] = as_floats(part.bank.read(part.positions[rows[own] - starts[owner]]))
        return pixels

    labels = np.concatenate([images.labels for images in sets])
    source = np.concatenate([images.source for images in sets])
    bank = PixelSource("joined", first.bank.shape, read)
    positions, groups = np.arange(starts[-1]), groups_of(sets)
    return ImageSet(first.name, first.data, bank, positions, labels, source, source_groups=groups)


def in_memory(images: ImageSet) -> Steps[ImageSet]:
    """The same images without their columns, quick to read in any order if they fit."""
    images = replace(images, columns={})
    values = len(images) * math.prod(images.bank.shape)
    if values > _HELD_IN_MEMORY or images.bank.key == _MEMORY:
        return images
    pixels = np.zeros((len(images), *images.bank.shape), np.uint8)
    for rows, part in _pieces(images):
        if part.dtype != pixels.dtype == np.uint8:
            if 4 * values > _HELD_IN_MEMORY:
                return images
            pixels = as_floats(pixels)
        pixels[rows] = part if part.dtype == pixels.dtype else as_floats(part)
        yield None
    bank = PixelSource(_MEMORY, images.bank.shape, pixels.__getitem__)
    return replace(images, bank=bank, positions=np.arange(len(images)))


def _pieces(images: ImageSet) -> Iterator[tuple[slice, np.ndarray]]:
    size = max(_VALUES_PER_READ // math.prod(images.bank.shape), 1)
    for start in range(0, len(images), size):
        rows = slice(start, start + size)
        yield rows, compact(images.bank.read(images.positions[rows]))


def given_sets(job: Job) -> list[ImageSet]:
    """Loads the run's sets whole, as its limit counts evaluation images. None may be held out."""
    sets = [job.image_set(ref) for ref in job.inputs.sets]
    for images in sets:
        refuse_held_out(job, images)
    return sets


def check_sets(job: Job, _: object) -> None:
    """The `Method.check` of whatever learns from image sets."""
    given_sets(job)


def refuse_held_out(job: Job, images: ImageSet) -> None:
    """Refuses cases made from held-out images, however much they have been changed."""
    data = job.data_of(images)
    if data.purpose == "training":
        return
    calibrating = np.isin(images.source, data.rows("calibration")) & bool(data.set_aside)
    roles = {"evaluation": ~calibrating, "calibration": calibrating}
    kinds = " and ".join(role for role, rows in roles.items() if rows.any())
    raise UserError(
        f"{images.name} cannot be used for training: it was made from {kinds} images of "
        f"{data.name} ({len(np.unique(images.source)):,} of them, such as number "
        f"{images.source[0]}). The new model would be tested on images that it had learned, and "
        "would look better than it is.",
        "Run that attack or generator again with “Images” set to “Training images” "
        "(--seeds training on the command line).",
    )


def usable_for_training(job: Job, images: ImageSet) -> Work[ImageSet]:
    """Refuses held-out sources, and leaves out copies of held-out images and marked images."""
    refuse_held_out(job, images)
    return (yield from without_copies(job, _unmarked(job, images)))


def training_set(job: Job, most: int | None) -> Work[ImageSet]:
    """The imported training images that are usable, or `most` of them."""
    return random_subset(job, (yield from usable_for_training(job, job.imported("training"))), most)


def random_subset(job: Job, images: ImageSet, most: int | None) -> ImageSet:
    """At most so many training images, drawn by the run's seed."""
    if not job.run.fair_training:
        return images.head(most)
    return images.take(random_part(len(images), most, "training", job.run.seed))


def steering_role(job: Job) -> Role:
    """Nothing is chosen on the images that it is then scored on, unless an older run began to."""
    return "calibration" if job.data.set_aside or not job.run.fair_training else "training"


def steering_images(job: Job) -> ImageSet:
    """The calibration images. Where none are set aside, some training images stand in."""
    if steering_role(job) == "calibration":
        return job.imported("calibration")
    return random_subset(job, job.imported("training"), SMALLEST_SPLIT)


def held_out_copies(job: Job, data: str) -> Work[list[int]]:
    """Gives and counts the rows of training data that copy evaluation or calibration images."""
    held_out = job.inputs.data
    if not held_out:
        return []

    def search() -> Work[list[int]]:
        rows = yield from within(job.find_copies(data, held_out), 0, 0)
        return [*rows.tolist()]

    question = ["copies of held-out images", data]  # as older runs have it stored: exact copies
    copies = (
        yield from search() if job.run.fair_training else job.shared(question, list[int], search)
    )
    if len(copies) > (job.kept_as("copies", int) or 0):
        job.keep("copies", Record(len(copies)))
    return copies


def without_copies(job: Job, images: ImageSet) -> Work[ImageSet]:
    allowed = ~np.isin(images.source, (yield from held_out_copies(job, images.data)))
    if not allowed.any():
        raise UserError(
            f"{images.name} cannot be used for training: every one of its source images is also "
            f"in {job.data.name}, on which the new model is tested.",
            "Give other training images, or split these into a training and an evaluation part.",
        )
    return images.take(allowed)


def _unmarked(job: Job, images: ImageSet) -> ImageSet:
    """Leaves out marked images: either mark says that the label is not what they show."""
    marked = job.marks_of(images.bank.key, images) != ""
    if marked.all():
        raise UserError(
            f"{images.name} cannot be used for training: all its images are marked as mislabelled "
            "or changed in meaning.",
            "Choose other images, or take marks away in the inspector.",
        )
    if marked.any():
        counts = job.kept_as("marked", dict[str, int]) or {}
        job.keep("marked", Record(counts | {images.name: int(marked.sum())}))
    return images.take(~marked)


def left_out_summary(job: Job) -> dict[str, int]:
    return {"copies_left_out": job.kept_as("copies", int) or 0}


def left_out_notes(job: Job) -> list[Note]:
    notes = []
    if count := job.kept_as("copies", int):
        text = (
            "Training images that are copies or near copies of evaluation or calibration images "
            f"({count:,}) were left out, with any cases made from them."
        )
        notes.append(Note(text, "warning"))
    if marked := job.kept_as("marked", dict[str, int]):
        listed = "; ".join(f"{count:,} of {name}" for name, count in marked.items())
        notes.append(Note(f"Left out, as marked mislabelled or changed in meaning: {listed}."))
    return notes
