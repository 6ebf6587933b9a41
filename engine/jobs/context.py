"""What a running method gets: its inputs, and a way to keep its findings."""

import hashlib
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from fissure.engine.core.devices import keep_freed_memory, keyed_generator, keyed_seed
from fissure.engine.core.draws import ImageDraws
from fissure.engine.core.progress import Progress, Work, within
from fissure.engine.core.records import Record, read_meta, read_record, to_json
from fissure.engine.data.dataset import Dataset
from fissure.engine.data.edits import Edits
from fissure.engine.data.imageset import ImageSet
from fissure.engine.data.info import DataInfo, Role
from fissure.engine.data.random_rows import random_order, random_part
from fissure.engine.jobs.device_images import DeviceImages, labels_on
from fissure.engine.jobs.review_marks import marks_of
from fissure.engine.jobs.run_info import Inputs, RunInfo, SetRef, StageHeader, run_key
from fissure.engine.jobs.sharding import (
    Batch,
    Conveyor,
    Findings,
    PerImage,
    Shard,
    ShardComputer,
    compacted,
    stored_form,
)
from fissure.engine.jobs.workspace import Workspace
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.info import ModelInfo
from fissure.engine.models.optimise.network import optimised
from fissure.engine.results.blocks import ShownSet
from fissure.engine.results.columns import Columns

__all__ = ["Batch", "Findings", "Job", "PerImage"]

T = TypeVar("T")


class Job:
    """One run of a method on one device: its models, its images, and its stored findings."""

    def __init__(self, workspace: Workspace, run: RunInfo, device: torch.device) -> None:
        self.workspace = workspace
        self.run = run
        self.device = device
        self._whole = self  # in a view from `on_model`, the job that it is a view of
        self._changed = False
        self.live: dict[str, Any] = {}  # what `show` was given; empty once the run has stopped
        self._computer = ShardComputer(device)
        self._device_images = DeviceImages(device)
        keep_freed_memory()

    def on_model(self, model: str) -> "Job":
        """The same run, working with another of the project's models."""
        view = Job(
            self.workspace, replace(self.run, inputs=replace(self.inputs, model=model)), self.device
        )
        view._whole, view.live = self._whole, self.live
        return view

    def on_scratch_model(self, info: ModelInfo) -> "Job":
        """The same run and weights under other settings, in a copy of the project that is lost."""
        scratch, network = (
            self.workspace.scratch(),
            self.workspace.load_model(self._model_id).network,
        )
        model = Classifier(network, replace(info, replaces=self._model_id))
        model_id = scratch.add_model(model, lambda _: {})
        if self.inputs.data and not self.data.labelled:
            scratch.add_predictions(self.inputs.data, model_id, self.imported(None).labels)
        return Job(scratch, self.run, self.device).on_model(model_id)

    @property
    def changed(self) -> bool:
        """Whether something has been stored since the result was last described."""
        return self._whole._changed

    @changed.setter
    def changed(self, changed: bool) -> None:
        self._whole._changed = changed

    @property
    def inputs(self) -> Inputs:
        return self.run.inputs

    @property
    def on_one_image(self) -> bool:
        """Whether one image was picked out, as under Methods by name."""
        return [len(ref.rows or ()) for ref in self.inputs.sets] == [1]

    @cached_property
    def info(self) -> ModelInfo:
        return self.workspace.model_on(self._model_id, self.inputs.data)

    @cached_property
    def model(self) -> Classifier:
        """This job's own copy, on its device."""
        return self.load_model(self._model_id)

    @cached_property
    def quick_model(self) -> Classifier:
        """The model with its graph optimised: the same logits and gradients, but other layers."""
        return optimised(self.model)

    @cached_property
    def others(self) -> list[Classifier]:
        return [self.load_model(model) for model in self.inputs.others]

    @property
    def _model_id(self) -> str:
        assert self.inputs.model, "the method does not declare that it takes a model"
        return self.inputs.model

    @property
    def data(self) -> DataInfo:
        assert self.inputs.data, "the method does not declare that it takes images"
        return self.workspace.data_info(self.inputs.data)

    @property
    def edits(self) -> Edits:
        """The corrections and exclusions that this run sees in its evaluation data."""
        return self.run.edits_to(self.inputs.data)

    def data_of(self, images: ImageSet) -> DataInfo:
        """The imported data that these images are, or were made from."""
        return self.workspace.data_info(images.data)

    def originals_of(self, images: ImageSet) -> ImageSet:
        """All of that data, so that the column `source` indexes it."""
        return self.data_images(images.data, self._model_id, None)

    def dataset_of(self, images: ImageSet) -> Dataset:
        """That data as it was imported, before it was resized for the model."""
        return self.workspace.dataset(images.data)

    def marks_of(self, set_key: str, images: ImageSet) -> np.ndarray:
        """The reviewer's mark on each row of a stored set, or "" where there is none."""
        return marks_of(self.workspace, set_key, images)

    def image_set(self, ref: SetRef) -> ImageSet:
        """Cases made from an image before it was corrected or excluded are left out."""
        images = self.workspace.image_set(ref, self._model_id, self.run)
        made_under = self.workspace.edits_seen_by(ref, images.data)
        outdated = self.run.edits_to(images.data).changed_since(made_under)
        if not outdated or self.on_one_image:
            return images
        return images.take(~np.isin(images.source, outdated))

    def model_info(self, model: str) -> ModelInfo:
        return self.workspace.model_info(model)

    def load_model(self, model: str) -> Classifier:
        """A copy of any of the project's models, on this job's device."""
        return self.workspace.load_model(model).placed(self.device)

    def add_model(self, model: Classifier, *, kept_as: str | None = None) -> str:
        """Store a new model and give its id, which the same commit keeps under a name."""
        key = self.key("kept", kept_as) if kept_as else None
        return self.workspace.add_model(model, lambda made: {key: Record(made)} if key else {})

    def data_info(self, data: str) -> DataInfo:
        return self.workspace.data_info(data)

    def data_images(self, data: str, model: str | ModelInfo, role: Role | None) -> ImageSet:
        """Imported images for any model. One that is not in the project yet gives its info."""
        return self.workspace.data_images(data, model, role, self.run.edits_to(data))

    def find_copies(self, data: str, among: str) -> Work[np.ndarray]:
        """The rows of `data` that are copies or near copies of an image in `among`."""
        return self.workspace.find_copies(data, among)

    def imported(self, role: Role | None) -> ImageSet:
        """The imported images with that role, as edited.

        None gives all of the evaluation data, even what is excluded, so that `source` indexes it.
        """
        data = self.inputs.train_data if role == "training" else self.inputs.data
        assert data, "the method does not declare that it takes these images"
        if role == "evaluation" and self.inputs.rows is not None:
            whole = self.data_images(data, self._model_id, None)
            return whole.take(np.array(self.inputs.rows, np.int64))
        return self.data_images(data, self._model_id, role)

    def included(self) -> ImageSet:
        """The evaluation and calibration images that have not been excluded."""
        return self.edits.without_excluded(self.imported(None))

    def as_imported(self) -> ImageSet:
        """All of the evaluation data, without any edit. `source` indexes it."""
        return self.workspace.data_images(self.imported(None).data, self._model_id, None)

    def some(self, role: Role, count: int | None) -> ImageSet:
        """At most so many of those images: a random sample, unless the run asks for the first.

        Any first part of a sample is a sample too.
        """
        images, seed = self.imported(role), self.inputs.shuffle
        drawn = role == "calibration" or (role == "evaluation" and self.inputs.rows is not None)
        if count is None or seed is None or drawn:
            return images.head(count)
        return images.take(random_order(len(images), "sample", seed)[:count])

    @property
    def sets(self) -> list[ImageSet]:
        sets = map(self.image_set, self.inputs.sets)
        limit, seed = self.inputs.limit, self.inputs.shuffle
        if limit is None or seed is None or self.inputs.rows is not None:
            return [images.head(limit) for images in sets]
        return [images.take(random_part(len(images), limit, "sample", seed)) for images in sets]

    @property
    def seeds(self) -> ImageSet:
        if self.inputs.sets:
            return self.sets[0]
        count = self.inputs.limit
        if count is None and self.run.params.get("seconds"):  # the clock will choose how many
            count = len(self.imported(self.inputs.seeds))
        return self.some(self.inputs.seeds, count)

    def unchanged_beside(self, sets: list[ImageSet]) -> ImageSet:
        """As many evaluation images as the largest of the run's sets has.

        They are chosen as the first set's seeds were, so that an attack meets its own originals.
        """
        inputs = self.inputs
        if not sets:
            return self.some("evaluation", inputs.limit)
        maker = inputs.sets[0].run
        if maker and not inputs.sampled and run_key(maker, "info") in self.workspace.records:
            made = self.workspace.run_info(maker).inputs
            rows = made.rows if inputs.rows is None and made.data == inputs.data else inputs.rows
            inputs = replace(inputs, rows=rows, shuffle=made.shuffle if made.sampled else None)
        view = Job(self.workspace, replace(self.run, inputs=inputs), self.device)
        return view.some("evaluation", max(map(len, sets)))

    def random(self, *key: object) -> torch.Generator:
        """For work that is not split into batches. Any that is takes `draws`."""
        return keyed_generator(self.device, self.run.seed, *key)

    def draws(self, images: range, *key: object) -> ImageDraws:
        return ImageDraws(keyed_seed(self.run.seed, *key), images, self.device)

    def tensors(self, images: ImageSet) -> tuple[Tensor, Tensor]:
        return self._device_images.pixels(images), labels_on(images, self.device)

    def key(self, *parts: str) -> str:
        return run_key(self.run.id, *parts)

    def show(self, name: str, value: object) -> None:
        """Hand `describe` a search's passing state, through `live`. Nothing is stored."""
        self.live[name] = value
        self.changed = True

    def keep(self, name: str, record: Record) -> None:
        """Store a checkpoint or a finding, in place of any earlier one of that name."""
        self.keep_all({name: record})

    def keep_all(self, records: Mapping[str, Record]) -> None:
        """Store several by their names in one commit, so that a crash cannot part them."""
        self.workspace.records.commit({self.key("kept", n): one for n, one in records.items()})
        self.changed = True

    def kept(self, name: str) -> Record | None:
        key = self.key("kept", name)
        return read_record(self.workspace.records, key) if key in self.workspace.records else None

    def kept_as(self, name: str, kind: type[T]) -> T | None:
        """Read only the JSON part of a kept record, which is quick even for a checkpoint."""
        key = self.key("kept", name)
        records = self.workspace.records
        return read_meta(records, key, kind) if key in records else None

    def shared(self, question: Any, kind: type[T], work: Callable[[], Work[T]]) -> Work[T]:
        """The answer to a costly `question` about this model and data, worked out only once."""
        subject = [self.inputs.model, self.inputs.data, question]
        key = f"shared/{self.edits.tag}" + hashlib.sha256(to_json(subject)).hexdigest()[:16]
        if key not in self.workspace.records:
            self.workspace.records.commit({key: Record((yield from work()))})
        return read_meta(self.workspace.records, key, kind)

    def per_image(
        self,
        stage: str,
        images: ImageSet,
        work: PerImage,
        *,
        name: str = "",
        shard_size: int | None = None,
        pooled: bool = False,
    ) -> Work[ImageSet]:
        """Apply `work` to each shard of `images` that is not stored yet, and store it.

        If the images of a shard are `pooled`, `work` must split them into batches itself.
        """
        records, header_key = self.workspace.records, self.key("stages", stage, "header")
        if header_key not in records:
            size = shard_size or self.model.batch_size
            size = min(size, self.run.largest_shard or size)
            header = StageHeader(
                name=name or images.name,
                data=images.data,
                bank=images.bank.key,
                total=len(images),
                shard_size=size,
                model=self.inputs.model,
            )
            records.commit({header_key: Record(header)})
        header = read_meta(records, header_key, StageHeader)
        images = images.head(header.total)
        total, size = len(images), header.shard_size

        def key(start: int) -> str:
            return self.key("stages", stage, "shards", f"{start:09d}")

        def store(shard: Shard, found: Columns) -> float:
            record = Record({"inputs": len(shard.images)}, compacted(found))
            records.commit({key(shard.start): record})
            self.changed = True
            return min(shard.start + size, total) / total

        starts = [start for start in range(0, total, size) if key(start) not in records]
        shards = (
            Shard(images.take(slice(start, start + size)), self.run.seed, stage, start, pooled)
            for start in starts
        )
        cluster = self.workspace.cluster if starts else None
        if not (cluster and (yield from cluster.spread(work, self.device, shards, store))):
            note = "On this computer, as this part cannot be sent to the cluster" if cluster else ""
            with Conveyor(self.device) as conveyor:
                for shard in conveyor.read_ahead(shards):
                    first, last = shard.start / total, min(shard.start + size, total) / total
                    found = yield from within(self._computer.find(work, shard), first, last, note)
                    conveyor.store(partial(store, shard, found))
                    yield Progress(last, note)
        return self.image_set(self.stage_ref(stage))

    def append(
        self,
        stage: str,
        given: ImageSet,
        findings: Findings,
        *,
        name: str,
        keep: Mapping[str, Record] | None = None,
    ) -> None:
        """For sequential jobs: add rows to a stage, and `keep` a checkpoint in the same commit."""
        records = {self.key("kept", kept): record for kept, record in (keep or {}).items()}
        found = stored_form(given, findings)
        if len(found["source"]):
            found = compacted(found)
            number = len(self.workspace.records.under(self.key("stages", stage, "shards")))
            records[self.key("stages", stage, "shards", f"{number:09d}")] = Record({}, found)
            if not number:
                header = StageHeader(
                    name, given.data, given.bank.key, total=0, shard_size=0, model=self.inputs.model
                )
                records[self.key("stages", stage, "header")] = Record(header)
        self.workspace.records.commit(records)
        self.changed = True

    def stage(self, stage: str) -> ImageSet | None:
        """The rows of a stage that are stored so far, if there are any."""
        return self.image_set(self.stage_ref(stage)) if self.has_stage(stage) else None

    def has_stage(self, stage: str) -> bool:
        return bool(self.workspace.records.under(self.key("stages", stage, "shards")))

    def stage_ref(self, stage: str) -> SetRef:
        return SetRef.of_stage(self.run.id, stage)

    def shown(self, stage: str, images: ImageSet, *, reference: bool = False) -> ShownSet:
        return ShownSet(images.name, self.stage_ref(stage).key, reference)
