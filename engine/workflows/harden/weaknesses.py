"""What to train against: the kinds of damage that harm the model, and its weak slices."""

import numpy as np
import torch
from msgspec import Struct

from fissure.engine.core.progress import Steps, Work, within
from fissure.engine.data.imageset import ImageSet
from fissure.engine.data.random_rows import random_part
from fissure.engine.jobs.children import RunView
from fissure.engine.jobs.context import Job
from fissure.engine.jobs.run_info import id_order, run_key
from fissure.engine.methods.corruptions.damage import Chance
from fissure.engine.methods.corruptions.kinds import NAMED, applicable
from fissure.engine.methods.corruptions.outcomes import conditions_of
from fissure.engine.methods.corruptions.schedule import most_images
from fissure.engine.methods.scored_images import scored
from fissure.engine.methods.slices.properties import measured
from fissure.engine.methods.slices.rules import searched_columns
from fissure.engine.methods.slices.state import STAGE as SEARCHED
from fissure.engine.methods.slices.state import Slice, found_slices
from fissure.engine.project.contents import DELETED
from fissure.engine.results.blocks import matching
from fissure.engine.workflows.harden.state import HardenParams

_PROBED_SEVERITY, _FEWEST_PROBED, _MOST_PROBED = 4, 6, 256
_HARMFUL = 0.05  # a fall in the mean probability of the right class
_FEWEST_KINDS = 3
_NEIGHBOURS = 5
_MOST_PLACED = 2000  # training images, that are looked at for whether they lie in a slice
_SLICE_REPEATS = 2


class Weaknesses(Struct, frozen=True):
    kinds: dict[str, float]  # the weight of each kind that is trained on
    runs: tuple[str, ...] = ()  # that were consulted
    slices: dict[str, tuple[int, ...]] = {}  # by name, the rows of the training images in it

    def emphasised(self, images: ImageSet) -> tuple[ImageSet, np.ndarray]:
        """The training images with those of the weak slices several times over, and which are."""
        weak = np.unique(np.array([row for rows in self.slices.values() for row in rows], np.int64))
        rows = np.concatenate([np.arange(len(images)), np.tile(weak, _SLICE_REPEATS)])
        return images.take(rows), np.isin(rows, weak)


def find_weaknesses(
    job: Job, params: HardenParams, images: ImageSet, passes: float = np.inf
) -> Work[Weaknesses]:
    """The time allows `passes` images through the network, to see what harms the model."""
    parts = _latest_runs(job)
    names = applicable(params.kinds or params.conditions, job.info)
    most = int(np.clip(passes / (len(names) + 1), _FEWEST_PROBED, _MOST_PROBED))
    harms = yield from within(
        _harms(job, images, names, most), 0, 1, "Finding what harms the model"
    )
    chosen = set(names)
    if not params.kinds:
        found = parts["corruptions"].read(conditions_of) if "corruptions" in parts else []
        chosen = {one.kind.name for one in found if one.breaks_at}
        chosen |= {name for name in names if harms[name] >= _HARMFUL}
        chosen |= set(sorted(names, key=harms.__getitem__)[-_FEWEST_KINDS:])
    weights = {name: max(harms[name], _HARMFUL) for name in names if name in chosen}
    slices = (yield from _slice_rows(job, parts["slices"], images)) if "slices" in parts else {}
    runs = sorted({part.run.parent or part.run.id for part in parts.values()})
    return Weaknesses(weights, tuple(runs), slices)


def _latest_runs(job: Job) -> dict[str, RunView]:
    """Of each method, the last finished run on this model and data, alone or in an audit.

    Where one audit has several, the first is the one on its whole sample.
    """
    records, subject = job.workspace.records, (job.inputs.model, job.inputs.data)
    ids = {key.split("/")[1] for key in records.under("runs")}
    runs = [job.workspace.run_info(run) for run in ids if run_key(run, "info") in records]
    usable = [
        run
        for run in runs
        if run.complete
        and run.method in ("corruptions", "slices")
        and (run.inputs.model, run.inputs.data) == subject
        and not run.inputs.sets
        and run_key(run.parent or run.id, DELETED) not in records
    ]
    usable.sort(key=lambda run: id_order(run.id), reverse=True)
    usable.sort(key=lambda run: id_order(run.parent or run.id))
    return {run.method: RunView(job, run.id) for run in usable}


def _harms(
    job: Job, images: ImageSet, names: tuple[str, ...], most: int
) -> Steps[dict[str, float]]:
    """How far each kind lowers the probability of the right class, on some training images."""
    model = job.quick_model
    count = min(most_images(job.model, len(images), "quick", len(NAMED)) // (2 * len(NAMED)), most)
    some = images.take(random_part(len(images), max(count, 1), "harm", job.run.seed))
    clean, labels = job.tensors(some)
    noise = torch.Generator("cpu").manual_seed(job.run.seed)
    chance = Chance.drawn(clean, [noise] * len(clean), job.info.on_grey)

    def belief(pixels: torch.Tensor) -> float:
        return float(model.logits(pixels).softmax(1).gather(1, labels[:, None]).mean())

    before, harms = belief(clean), dict[str, float]()
    for name in names:
        yield len(harms) / len(names)
        harms[name] = before - belief(NAMED[name].apply(clean, _PROBED_SEVERITY, chance))
    return harms


def _slice_rows(job: Job, run: RunView, images: ImageSet) -> Work[dict[str, tuple[int, ...]]]:
    if not (slices := run.read(found_slices)):
        return {}
    rows = random_part(len(images), _MOST_PLACED, "slices", job.run.seed)
    some, parts = images.take(rows), []
    for start in range(0, len(some), size := job.model.batch_size):
        parts.append(measured(job.tensors(some.take(slice(start, start + size)))[0]))
    columns = {name: torch.cat([one[name] for one in parts]).cpu().numpy() for name in parts[0]}
    columns |= searched_columns(job.dataset_of(some).columns_of(some.source)) | some.table()
    found = {}
    for one in slices:
        inside = matching(one.rule, columns)
        if one.kind == "cluster":
            inside = yield from _resembling(job, run, one, some)
        if one.label is not None:
            inside &= some.labels == one.label
        found[one.name] = tuple(rows[inside].tolist())
    return found


def _resembling(job: Job, run: RunView, one: Slice, images: ImageSet) -> Work[np.ndarray]:
    """The images of which most of the nearest audited ones, by features, lie in the slice."""
    from sklearn.neighbors import KNeighborsClassifier  # a second to import

    searched = run.stage(SEARCHED)
    assert searched
    known, asked = (yield from scored(job, searched)), (yield from scored(job, images))
    vote = KNeighborsClassifier(_NEIGHBOURS, metric="cosine")
    return vote.fit(known.features, matching(one.images, searched.table())).predict(asked.features)
