"""How a run of `ask` keeps its image, its try and its findings."""

import msgspec
import numpy as np

from fissure.engine.core.records import Record
from fissure.engine.data.pixels import as_floats, compact
from fissure.engine.jobs.context import Job
from fissure.engine.methods.ask.state import SUBJECT, Finding, Identity, Subject, Try


def with_image(meta: Identity | Try, pixels: np.ndarray) -> Record:
    """Only the pixels that the model sees are kept of a photo, so none of its metadata is."""
    return Record(meta, {"images": compact(pixels[None])})


def kept_image(job: Job, name: str) -> np.ndarray:
    record = job.kept(name)
    assert record
    pixels: np.ndarray = as_floats(record.arrays["images"])[0]
    return pixels


def kept_subject(job: Job) -> Subject:
    identity = job.kept_as(SUBJECT, Identity)
    assert identity
    return Subject(identity, kept_image(job, SUBJECT))


def kept_finding(job: Job, name: str) -> Finding | None:
    record = job.kept(name)
    found: Finding | None = msgspec.convert(record.meta, Finding) if record else None
    return found
