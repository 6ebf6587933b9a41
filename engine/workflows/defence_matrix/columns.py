"""The columns of the defence matrix: image sets, sorted by what a defence should do with them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

import numpy as np
from msgspec import Struct, structs

from fissure.engine.core.progress import Phases, Work
from fissure.engine.data.imageset import ImageSet
from fissure.engine.jobs.children import maker, run_child
from fissure.engine.jobs.context import Job
from fissure.engine.jobs.method import Method, Step, method_named
from fissure.engine.jobs.run_info import Inputs, SetRef
from fissure.engine.methods.attacks.base import STAGE as ATTACKED
from fissure.engine.methods.detection.base import AdaptiveParams
from fissure.engine.methods.detection.evaluation import (
    ADAPTIVE,
    ADVERSARIAL,
    BENIGN,
    BRIEF_PGD,
    examine_set,
)
from fissure.engine.methods.generation.kuk.targets import PATTERNS
from fissure.engine.models.parts import is_costly

# "attack" is an attack made without regard to any defence: with "benign", the paper's common data.
SetFamily = Literal["benign", "wrongly labelled", "attack", "uncommon", "other", "confident"]

CONFIDENT = "Confident PGD"
UNCHANGED = "sorted-unchanged"

_SCANNED = 20  # evaluation images for each one wanted: a good model gets few of them wrong


class MatrixColumn(Struct, frozen=True):
    name: str
    family: SetFamily
    benign: bool  # the undefended model gets every image right; otherwise, none
    input_set: int = 0  # which of the run's inputs it comes from, counting from 1; 0 for none


ColumnSets = list[tuple[MatrixColumn, ImageSet]]


def sort_sets(
    job: Job, params: AdaptiveParams, count: int, confident: int
) -> Work[tuple[ColumnSets, list[str]]]:
    """The columns that have images, the benign ones first, and what the reader should be told."""
    scanned = _SCANNED * count
    evaluation = job.some("evaluation", job.inputs.limit or scanned).head(scanned)
    phases = Phases({"unchanged": 1, "given": 0, "fgsm": 2, "pgd": 2})
    unchanged = yield from phases.run("unchanged", examine_set(job, UNCHANGED, evaluation))
    right = unchanged["correct"]
    found: ColumnSets = [
        (MatrixColumn("Benign", "benign", benign=True), unchanged.take(right).head(count)),
        (
            MatrixColumn("Wrongly labelled", "wrongly labelled", benign=False),
            unchanged.take(~right).head(count),
        ),
    ]
    notes: list[str] = []
    sets = job.sets
    for number, (given, name) in enumerate(zip(sets, _names(job, sets), strict=True), 1):
        sorting = examine_set(job, f"sorted-{number}", given)
        images = yield from phases.run("given", sorting, f"Sorting: {name}")
        searches = sum(map(_has_patterns, sets))
        split = _split(images, name, _method_of(job, given), name if searches > 1 else "KuK")
        parts = [(structs.replace(c, input_set=number), rows) for c, rows in split if len(rows)]
        found += parts
        notes += _warnings_on(job, given, bool(parts))
    brief = BRIEF_PGD if is_costly(job.model) else {}
    own: list[tuple[MatrixColumn, str, dict[str, object]]] = [
        (MatrixColumn(CONFIDENT, "confident", benign=False), "pgd", {"retire": False, **brief})
    ]
    if not any(column.family == "attack" for column, _ in found):
        own.insert(0, (MatrixColumn("FGSM", "attack", benign=False), "fgsm", {}))
    for column, method, settings in own if right.any() else ():
        settings |= {"epsilon": params.epsilon, "quantize": params.quantize}
        seeds = seed_inputs(job, confident if column.family == "confident" else count)
        attacking = run_child(job, method, method, settings, seeds)
        made = (yield from phases.run(method, attacking, f"Making {column.name}")).stage(ATTACKED)
        assert made
        found.append((column, made.take(made["success"])))
        if not made["success"].any():
            notes.append(
                f"{column.name} fooled the model on no image within {params.threat_model}."
            )
    found = [
        (column, images) for column, images in found if len(images) or column.family == "confident"
    ]
    return sorted(_with_unique_names(found), key=lambda part: not part[0].benign), notes


def seed_inputs(job: Job, count: int, model: str | None = None) -> Inputs:
    """The inputs of an attack on the first images that the undefended model gets right."""
    unchanged = job.stage(UNCHANGED)
    assert unchanged
    rows = tuple(np.flatnonzero(unchanged["correct"])[:count].tolist())
    seeds = SetRef(job.stage_ref(UNCHANGED).key, rows)
    return Inputs(model=model or job.inputs.model, data=job.inputs.data, sets=(seeds,))


def _method_of(job: Job, images: ImageSet) -> Method | None:
    """The method that made the pixels, whatever they have passed through since."""
    made = maker(job, images.bank.key)
    return method_named(made.run.method) if made else None


def _names(job: Job, sets: list[ImageSet]) -> list[str]:
    """The method's title, unless it takes the set's longer name to tell two apart."""
    methods = [_method_of(job, images) for images in sets]
    return [
        method.title if method and methods.count(method) == 1 else images.name
        for method, images in zip(methods, sets, strict=True)
    ]


def _has_patterns(images: ImageSet) -> bool:
    return "sought" in images.columns and "confirmed" in images.columns


def _split(
    images: ImageSet, name: str, method: Method | None, search: str
) -> Iterator[tuple[MatrixColumn, ImageSet]]:
    benign, fooled = images["case"] == BENIGN, images["case"] == ADVERSARIAL
    if _has_patterns(images):
        for pattern in PATTERNS:
            rows = images["confirmed"].astype(bool) & (images["sought"] == pattern)
            yield (
                MatrixColumn(f"{search} {pattern}, benign", "uncommon", benign=True),
                images.take(rows & benign),
            )
            yield (
                MatrixColumn(f"{search} {pattern}", "uncommon", benign=False),
                images.take(rows & fooled),
            )
    elif method and method.step == Step.ATTACK and "success" in images.columns:
        yield (
            MatrixColumn(name, "attack", benign=False),
            images.take(fooled),
        )  # a failed attempt tests nothing
    else:
        yield MatrixColumn(f"{name}, benign", "other", benign=True), images.take(benign)
        yield MatrixColumn(name, "other", benign=False), images.take(fooled if method else ~benign)


def _with_unique_names(found: ColumnSets) -> Iterator[tuple[MatrixColumn, ImageSet]]:
    names = {ADAPTIVE}
    for column, images in found:
        name, number = column.name, 1
        while name in names:
            number += 1
            name = f"{column.name} ({number})"
        names.add(name)
        yield structs.replace(column, name=name), replace(images, name=name)


def _warnings_on(job: Job, images: ImageSet, counted: bool) -> Iterator[str]:
    if not counted:
        yield f"{images.name} has no column: it holds no successful attack or confirmed pattern."
        return
    data = job.data_of(images)
    calibrating = data.set_aside and np.isin(images.source, data.rows("calibration")).any()
    if data.purpose == "training" or calibrating:
        yield (
            f"{images.name} comes from images that defences are fitted on, so they may look "
            "better on it than they are."
        )
