"""The known images that lie nearest to one image, by the model's features."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from fissure.engine.core.errors import UserError
from fissure.engine.core.progress import Phases, Work
from fissure.engine.data.imageset import ImageSet, PixelSource
from fissure.engine.data.random_rows import random_part
from fissure.engine.jobs.context import Job
from fissure.engine.methods.ask.pictures import thumbnail_of
from fissure.engine.methods.ask.state import Neighbour, Similar, Subject
from fissure.engine.methods.ask.subject import identity_of
from fissure.engine.methods.data_check.neighbours import condensed
from fissure.engine.methods.scored_images import Scorer, scored
from fissure.engine.models.parts import affordable_count

_NEIGHBOURS = 5
_NEWLY_SCORED = (500, 200, 20_000)  # images of each kind: on ResNet-18, at least, and at most


def most_like(job: Job, subject: Subject) -> Work[Similar]:
    if "layers" not in job.info.capabilities:
        raise UserError(
            f"{job.info.name} does not show its layers, so what it finds alike cannot be seen.",
            "Another format of the model, such as ONNX, may show them.",
        )
    known = [_without(images, subject) for images in _known_images(job)]
    sets = [images for images in (_affordable(job, images) for images in known) if len(images)]
    if not sets:
        raise UserError("The project has no other image to compare it with.", "Add some.")
    phases, parts = Phases({n: len(images) for n, images in enumerate(sets)} | {"own": 0}), []
    for number, images in enumerate(sets):
        parts.append((yield from phases.run(number, scored(job, images))).features)
    own = yield from phases.run("own", scored(job, _as_set(subject, sets[0])))
    features = condensed(np.concatenate([*parts, own.features]))
    similarity = features[:-1] @ features[-1]
    places = [(images, row) for images in sets for row in range(len(images))]
    neighbours: dict[tuple[str, int], Neighbour] = {}  # by duplicate group: copies count as one
    for place in np.argsort(-similarity, kind="stable"):
        images, row = places[place]
        if (group := (images.data, int(images.groups[row]))) not in neighbours:
            one, training = images.take(slice(row, row + 1)), images.data == job.inputs.train_data
            neighbours[group] = Neighbour(
                identity_of(job, one),
                training,
                float(similarity[place]),
                thumbnail_of(one.images()[0]),
            )
        if len(neighbours) == _NEIGHBOURS:
            break
    return Similar(tuple(neighbours.values()), len(places), sum(map(len, known)))


def _known_images(job: Job) -> list[ImageSet]:
    known = [job.included()]
    if job.inputs.train_data:
        with suppress(UserError):  # they may be left from a model with other classes
            known.append(job.imported("training"))
    return known


def _without(images: ImageSet, subject: Subject) -> ImageSet:
    own = subject.identity
    return images.take(images.source != own.source) if images.data == own.data else images


def _affordable(job: Job, images: ImageSet) -> ImageSet:
    """All that some run has scored already, and a random part of the others."""
    wanted = Scorer(job, images).is_kept()
    most = affordable_count(job.model, *_NEWLY_SCORED)
    whole = job.data_of(images).count  # so that the part is the same whichever image is left out
    return images.take(wanted | np.isin(images.source, random_part(whole, most, "similar")))


def _as_set(subject: Subject, like: ImageSet) -> ImageSet:
    bank = PixelSource("asked about", like.bank.shape, lambda _: subject.pixels[None])
    return replace(like.head(1), bank=bank)
