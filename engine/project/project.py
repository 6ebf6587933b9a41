"""A project: models, imported images and runs, kept as records."""

import threading
from collections.abc import Callable
from pathlib import Path

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from fissure.engine.core.errors import DamagedProject, UserError
from fissure.engine.core.progress import Phases, Progress, Work
from fissure.engine.core.records import MemoryRecords, Record, Records, read_meta, read_record
from fissure.engine.data.dataset import Dataset
from fissure.engine.data.duplicates.fingerprints import Fingerprints
from fissure.engine.data.duplicates.search import (
    FingerprintedImages,
    copies_among,
    duplicate_groups,
)
from fissure.engine.data.edits import Edits
from fissure.engine.data.imageset import ImageSet, PixelSource
from fissure.engine.data.info import DataInfo, Role
from fissure.engine.data.pixels import as_floats, fitted
from fissure.engine.data.readers.classes import calibration_rows
from fissure.engine.data.shapes import ImageTraits, shape_text
from fissure.engine.data.traits import traits_of
from fissure.engine.jobs.run_info import RunInfo, SetRef, StageHeader, id_order, run_key
from fissure.engine.jobs.sharding import Cluster
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.info import ModelInfo
from fissure.engine.models.label_map import as_outputs
from fissure.engine.project.contents import DELETED, item_of
from fissure.engine.project.migration import MIGRATED
from fissure.engine.project.store import FileRecords
from fissure.engine.project.stored_images import StoredImages, gather, image_chunks, is_sound_photo
from fissure.engine.project.stored_models import network_records, read_network
from fissure.engine.project.temporary import TemporaryRecords
from fissure.engine.results.blocks import Result
from fissure.engine.results.columns import SOURCE_PREFIX, Columns

_NO_EDITS = Edits()


class _StoredModel(Struct):
    info: ModelInfo
    network: str  # models that differ only in their settings share one


class Project:
    """Models, data and runs are never changed once they are complete, so they cache safely."""

    def __init__(self, records: Records | None = None, base: "Project | None" = None) -> None:
        self.records: Records = TemporaryRecords() if records is None else records
        self.cluster: Cluster | None = None  # where its runs' shards are computed
        self._base = base  # of a scratch view
        self._id_prefix: str = f"{base._id_prefix}scratch-" if base else ""
        self._last_ids: dict[str, int] = {}
        self._id_lock = threading.Lock()
        self._model_infos: dict[str, _StoredModel] = {}
        self._finished: dict[str, RunInfo] = {}
        self._datasets: dict[str, Dataset] = {}
        self._groups: dict[str, np.ndarray] = {}
        self._traits: dict[str, ImageTraits] = {}
        self._training_splits: dict[str, Callable[[], Work[Dataset | None]]] = (
            base._training_splits if base else {}
        )
        self._shards: dict[str, tuple[Columns, bool]] = {}
        self._last_table: tuple[tuple[str, ...], Columns] | None = None
        self._last_model: tuple[str, Classifier] | None = None

    @classmethod
    def open(cls, path: Path, *, read_only: bool = False) -> "Project":
        return cls(FileRecords(path, read_only=read_only))

    @property
    def file(self) -> FileRecords | None:
        return self.records if isinstance(self.records, FileRecords) else None

    def save(self) -> Work[None]:
        """Bring the project's file up to date, if it has one."""
        if self.file:
            yield from self.file.save()

    def scratch(self) -> "Project":
        """Return a view in which runs can be made and then forgotten."""
        return Project(MemoryRecords(self.records), base=self)

    def ids(self, branch: str) -> list[str]:
        """List the ids of the "models", "data" or "runs" that can be used, oldest first."""
        lost = self._lost_items()
        complete = [
            id
            for id in self._used_ids(branch)
            if f"{branch}/{id}/info" in self.records
            and f"{branch}/{id}/{DELETED}" not in self.records
            and not (lost and self._bulk_item(branch, id) in lost)
        ]
        return sorted(complete, key=id_order)

    def _lost_items(self) -> set[str]:
        if self._base:
            return self._base._lost_items()
        return self.file.lost_items() if self.file else set()

    def _bulk_item(self, branch: str, id: str) -> str:
        """Name the entry that holds this one's network or images, which several may share."""
        if branch == "models":
            return item_of(self._stored_model(id).network)
        if branch == "data" and not self.records.under(f"data/{id}/images"):
            info = read_meta(self.records, f"data/{id}/info", DataInfo)
            return self._bulk_item(branch, info.replaces) if info.replaces else f"data/{id}"
        return f"{branch}/{id}"

    def always_checked(self, branch: str, id: str) -> bool:
        """Say whether a model or data has had checksums ever since it was hashed and imported."""
        if self.file and not self.file.checksummed:
            return False
        migrated = read_meta(self.records, MIGRATED, list[str]) if MIGRATED in self.records else []
        return self._bulk_item(branch, id) not in migrated

    def _used_ids(self, branch: str) -> set[str]:
        """Half-written and deleted entries count too, so that no new one mixes with them."""
        below = (key.removeprefix(f"{branch}/") for key in self.records.under(branch))
        return {rest.partition("/")[0] for rest in below}

    def new_id(self, branch: str) -> str:
        with self._id_lock:
            highest = max((int(id) for id in self._used_ids(branch) if id.isdecimal()), default=0)
            self._last_ids[branch] = max(highest, self._last_ids.get(branch, 0)) + 1
            return f"{self._id_prefix}{self._last_ids[branch]}"

    def add_model(
        self, model: Classifier, also: Callable[[str], dict[str, Record]] = lambda _: {}
    ) -> str:
        """Store a model and return its id. `also` makes records for the same commit from it."""
        new = self.new_id("models")
        if same := model.info.replaces or (model.info.repair and model.info.parent):
            network = self._stored_model(same).network
        else:
            network = f"models/{new}/network"
            for key, record in network_records(network, model).items():
                self.records.commit({key: record})
        entry = Record(_StoredModel(model.info, network))
        self.records.commit({f"models/{new}/info": entry, **also(new)})
        return new

    def _stored_model(self, model: str) -> _StoredModel:
        if model not in self._model_infos:
            self._model_infos[model] = read_meta(self.records, f"models/{model}/info", _StoredModel)
        return self._model_infos[model]

    def model_info(self, model: str) -> ModelInfo:
        return self._stored_model(model).info

    def model_on(self, model: str, data: str | None) -> ModelInfo:
        """Return the model's info with the traits of those images, which decide its defaults."""
        return replace(self.model_info(model), images=self._traits_of(data) if data else None)

    def _traits_of(self, data: str) -> ImageTraits:
        if self._base and f"data/{data}/info" in self._base.records:
            return self._base._traits_of(data)
        if data not in self._traits:
            self._traits[data] = traits_of(self.dataset(data))
        return self._traits[data]

    def load_model(self, model: str) -> Classifier:
        """Return the model, which is shared between callers: compute on a copy."""
        last = self._last_model
        if last is None or last[0] != model:
            stored = self._stored_model(model)
            network = read_network(self.records, stored.network)
            last = self._last_model = model, Classifier(network, stored.info)
        return last[1]

    def add_data(self, dataset: Dataset, edits: Edits = _NO_EDITS) -> Work[str]:
        new, info = self.new_id("data"), dataset.info
        phases = Phases({"fingerprints": 4, "duplicates": 1, "copy": 5})
        fingerprints = yield from phases.run("fingerprints", dataset.fingerprinted())
        found = {f"data/{new}/fingerprints": Record(arrays=vars(fingerprints))}
        if info.purpose == "evaluation":  # those of training images are seldom needed
            search = duplicate_groups(dataset.collection(fingerprints))
            groups = yield from phases.run("duplicates", search)
            found[f"data/{new}/duplicates"] = Record(arrays={"group": groups})
            info = replace(info, calibration=calibration_rows(dataset.labels, groups))
        if info.replaces:  # the same images, so they keep their roles
            info = replace(info, calibration=self.data_info(info.replaces).calibration)
        # Data with a bit depth holds the values as they came, which serve at any other depth.
        if not (info.replaces and self.data_info(info.replaces).depth):
            yield from phases.run("copy", self._copy_images(new, dataset))
        calibration = np.zeros(info.count, bool)
        calibration[info.rows("calibration")] = bool(info.set_aside)
        arrays = {"label": dataset.labels, "calibration": calibration, **dataset.columns}
        if dataset.file_names:
            arrays["file"] = np.array(dataset.file_names)
        if edits != _NO_EDITS:
            found[f"data/{new}/edits"] = Record(edits)
        self.records.commit({f"data/{new}/info": Record(info, arrays), **found})
        return new

    def _copy_images(self, data: str, dataset: Dataset) -> Work[None]:
        try:
            for start, key, chunk in image_chunks(f"data/{data}/images", dataset):
                self.records.commit({key: chunk})
                yield Progress(start / dataset.info.count, "Copying images into the project")
        except (GeneratorExit, KeyboardInterrupt):
            self.records.commit({}, delete=[f"data/{data}"])
            raise

    def dataset(self, data: str) -> Dataset:
        if data not in self._datasets:
            key = f"data/{data}/info"
            named = "file" in self.records.names(key)
            info = read_meta(self.records, key, DataInfo)
            chunks = self.records.under(f"data/{data}/images")
            self._datasets[data] = Dataset(
                info,
                self.dataset(info.replaces).raw
                if info.replaces and not chunks
                else StoredImages(self.records, chunks, self._require_sound_photo),
                self.records.array(key, "label"),
                self.records.array(key, "file").tolist() if named else (),
                columns={
                    name: self.records.array(key, name)
                    for name in self.records.names(key)
                    if name.startswith(SOURCE_PREFIX)
                },
            )
        return self._datasets[data]

    def _require_sound_photo(self, key: str, row: int, content: bytes) -> None:
        if self._base and key in self._base.records:
            self._base._require_sound_photo(key, row, content)
        elif self.file and not is_sound_photo(content, checksummed=self.file.checksummed):
            fault = f"photo {row + 1} of its record {key} cannot be decoded"
            raise DamagedProject(self.file.path, fault)

    def source_columns(self, images: ImageSet) -> Columns:
        """Return what came with each row's source image, such as its day."""
        return self.dataset(images.data).columns_of(images.source)

    def data_info(self, data: str) -> DataInfo:
        return self.dataset(data).info

    def _edits_key(self, data: str) -> str:
        """The same images at another bit depth share their edits."""
        key = f"data/{data}/info"
        earlier = read_meta(self.records, key, DataInfo).replaces if key in self.records else None
        return self._edits_key(earlier) if earlier else f"data/{data}/edits"

    def edits(self, data: str) -> Edits:
        """Return the edits that a new run on this data would see."""
        key = self._edits_key(data)
        return read_meta(self.records, key, Edits) if key in self.records else Edits()

    def set_edits(self, data: str, edits: Edits) -> None:
        self.records.commit({self._edits_key(data): Record(edits)})

    def all_edits(self) -> dict[str, Edits]:
        every = {data: self.edits(data) for data in self.ids("data")}
        return {data: edits for data, edits in every.items() if edits != Edits()}

    def edits_seen_by(self, ref: SetRef, data: str) -> Edits:
        """Return the edits under which a set was made."""
        recorded = ref.run and run_key(ref.run, "info") in self.records
        return self.run_info(ref.run).edits_to(data) if ref.run and recorded else Edits()

    def fingerprinted(self, data: str) -> Work[FingerprintedImages]:
        return self.dataset(data).collection((yield from self._fingerprints(data)))

    def _fingerprints(self, data: str) -> Work[Fingerprints]:
        """Data that an earlier release imported has none until they are first needed."""
        if (key := f"data/{data}/fingerprints") not in self.records:
            fingerprints = yield from self.dataset(data).fingerprinted()
            self.records.commit({key: Record(arrays=vars(fingerprints))})
        return Fingerprints(**read_record(self.records, key).arrays)

    def find_duplicates(self, data: str) -> Work[np.ndarray]:
        """Return the duplicate group of each row. The search is made once, and stored."""
        if (key := f"data/{data}/duplicates") not in self.records:
            phases = Phases({"fingerprints": 7, "search": 3})
            fingerprints = yield from phases.run("fingerprints", self._fingerprints(data))
            search = duplicate_groups(self.dataset(data).collection(fingerprints))
            groups = yield from phases.run("search", search)
            self.records.commit({key: Record(arrays={"group": groups})})
        return self._stored_groups(data)

    def _stored_groups(self, data: str) -> np.ndarray:
        if data not in self._groups:
            self._groups[data] = self.records.array(f"data/{data}/duplicates", "group")
        return self._groups[data]

    def _groups_of(self, data: str, rows: np.ndarray) -> np.ndarray | None:
        searched = f"data/{data}/duplicates" in self.records
        return self._stored_groups(data)[rows] if searched else None

    def find_copies(self, data: str, among: str) -> Work[np.ndarray]:
        """Return the rows of `data` that have a copy among the other images, and store them."""
        if (key := f"data/{data}/copies/{among}") not in self.records:
            phases = Phases({"own": 7, "others": 7, "search": 6})
            fingerprints = yield from phases.run("own", self._fingerprints(data))
            others = yield from phases.run("others", self._fingerprints(among))
            own, known = self.dataset(data), self.dataset(among)
            search = copies_among(own.collection(fingerprints), known.collection(others))
            copied = yield from phases.run("search", search)
            self.records.commit({key: Record(arrays={"row": np.flatnonzero(copied)})})
        return self.records.array(key, "row")

    def remember_training_split(self, dataset: Dataset) -> None:
        """Keep the way to its collection's training split, for as long as the project is open."""
        if dataset.read_training_split:
            self._training_splits[dataset.info.sha256] = dataset.read_training_split

    def find_copies_in_training_split(self, data: str) -> Work[np.ndarray | None]:
        """Like `find_copies`, among the collection's own training split, of which nothing is kept.

        Return None if that split is out of reach and has never been compared.
        """
        key, own = f"data/{data}/copies/training-split", self.dataset(data)
        read = self._training_splits.get(own.info.sha256)
        phases = Phases({"read": 8, "own": 1, "others": 7, "search": 4})
        if read and (split := (yield from phases.run("read", read()))):
            split = split.with_depth(split.info.depth and split.info.depth.beside(own.info.depth))
            fingerprints = yield from phases.run("own", self._fingerprints(data))
            others = yield from phases.run("others", split.fingerprinted())
            search = copies_among(own.collection(fingerprints), split.collection(others))
            copied = yield from phases.run("search", search)
            self.records.commit({key: Record(arrays={"row": np.flatnonzero(copied)})})
            if self._base is None:  # a scratch view forgets what it stores
                del self._training_splits[own.info.sha256]
        return self.records.array(key, "row") if key in self.records else None

    def data_images(
        self, data: str, model: str | ModelInfo, role: Role | None, edits: Edits = _NO_EDITS
    ) -> ImageSet:
        """Return imported images as a model sees them. A model not yet stored gives its info.

        Without a role even the excluded ones are there, so that `source` indexes them.
        """
        dataset = self.dataset(data)
        info = self.model_info(model) if isinstance(model, str) else model
        bank = PixelSource(
            f"data/{data}@{model if isinstance(model, str) else ''}",
            info.input_shape,
            lambda rows: fitted(dataset.read(rows), info.input_shape, info.fit),
        )
        rows = dataset.info.rows(role)
        if isinstance(rows, range):  # NumPy would read it number by number
            rows = np.arange(rows.start, rows.stop)
        labels = self._labels(data, model, edits)[rows]
        groups = self._groups_of(data, rows)
        images = ImageSet(dataset.info.name, data, bank, rows, labels, rows, source_groups=groups)
        return edits.without_excluded(images) if role else images

    def add_predictions(self, data: str, model: str, labels: np.ndarray) -> None:
        self.records.commit({f"data/{data}/predictions/{model}": Record(arrays={"label": labels})})

    def predictions(self, data: str, model: str | ModelInfo) -> np.ndarray | None:
        """Return the pseudo-labels of unlabelled images. A derived model keeps its parent's."""
        if isinstance(model, str):
            if (key := f"data/{data}/predictions/{model}") in self.records:
                return self.records.array(key, "label")
            model = self.model_info(model)
        if model.replaces:
            old = self.model_info(model.replaces)
            same = (old.preprocessing, old.fit) == (model.preprocessing, model.fit)
            return self.predictions(data, model.replaces) if same else None
        return self.predictions(data, model.parent) if model.parent else None

    def _labels(self, data: str, model: str | ModelInfo, edits: Edits) -> np.ndarray:
        dataset = self.dataset(data)
        info = self.model_info(model) if isinstance(model, str) else model
        if not dataset.info.labelled:
            if (labels := self.predictions(data, model)) is None:
                raise UserError(
                    f"{dataset.info.name} has no labels, and {info.name} has not predicted any.",
                    "Choose labelled images, or set the model up with these first.",
                )
            return labels
        if not set(dataset.info.class_names) <= set(info.label_map):
            raise UserError(
                f"The classes of {dataset.info.name} are not known to {info.name}.",
                "Set the model up with those images first.",
            )
        labels = edits.labels(dataset.labels, dataset.info.class_names)
        return as_outputs(labels, dataset.info, info.label_map)

    def image_set(self, ref: SetRef, model: str, run: RunInfo | None = None) -> ImageSet:
        """Return a stage of a run, as far as it is stored, labelled by the outputs of `model`.

        Labels are corrected as its own run saw them, or as the `run` that takes it up does.
        """
        header = read_meta(self.records, f"{ref.key}/header", StageHeader)
        shards = tuple(self.records.under(f"{ref.key}/shards"))
        # The gallery and the inspector ask for a few rows of one large set again and again.
        columns = dict(
            (self._concatenated if ref.rows is None else self._concatenated_once)(shards)
        )
        source = columns.pop("source", np.empty(0, np.int64))
        columns.pop("label", None)
        positions = columns.pop("position", np.arange(len(source)))
        bank = self._bank(ref.key if shards and self._shard(shards[0])[1] else header.bank)
        info = self.model_info(model)
        if bank.shape != info.input_shape:
            raise UserError(
                f"{header.name} holds {shape_text(bank.shape)} images, and {info.name} takes "
                f"{shape_text(info.input_shape)} ones.",
                "Choose a set that was made for a model with the same input.",
            )
        edits = run.edits_to(header.data) if run else self.edits_seen_by(ref, header.data)
        labels = self._labels(header.data, model, edits)[source]
        groups = self._groups_of(header.data, source)
        images = ImageSet(
            header.name, header.data, bank, positions, labels, source, columns, groups
        )
        return images if ref.rows is None else images.take(np.asarray(ref.rows, dtype=np.int64))

    def _concatenated(self, shards: tuple[str, ...]) -> Columns:
        parts = [self._shard(key)[0] for key in shards]
        names = parts[0] if parts else ()
        return {name: np.concatenate([part[name] for part in parts]) for name in names}

    def _concatenated_once(self, shards: tuple[str, ...]) -> Columns:
        last = self._last_table
        if last is None or last[0] != shards:
            last = self._last_table = shards, self._concatenated(shards)
        return last[1]

    def _shard(self, key: str) -> tuple[Columns, bool]:
        """Return a shard's columns, and whether it holds pixels."""
        if self._base and key in self._base.records:  # which has usually read it already
            return self._base._shard(key)
        if key not in self._shards:
            names = self.records.names(key)
            columns = {name: self.records.array(key, name) for name in names if name != "images"}
            self._shards[key] = columns, "images" in names
        return self._shards[key]

    def _bank(self, key: str) -> PixelSource:
        if key.startswith("data/"):
            data, _, model = key.removeprefix("data/").partition("@")
            return self.data_images(data, model, None).bank
        keys = self.records.under(f"{key}/shards")
        starts = np.cumsum([0, *(len(self._shard(shard)[0]["source"]) for shard in keys)])[:-1]

        def read(chunk: int, rows: np.ndarray) -> np.ndarray:
            return as_floats(self.records.array(keys[chunk], "images", rows))

        shape = self.records.array(keys[0], "images", slice(0)).shape[1:]
        return PixelSource(key, shape, lambda rows: np.stack(gather(starts, rows, read)))

    def run_info(self, run: str) -> RunInfo:
        if run_key(run, "info") not in self.records:
            known = ", ".join(self.ids("runs"))
            raise UserError(
                f"The project has no run {run!r}.",
                f"Its runs are: {known}." if known else "It has no runs yet.",
            )
        info = self._finished.get(run) or read_meta(self.records, run_key(run, "info"), RunInfo)
        if info.complete:
            self._finished[run] = info
        return info

    def runs(self) -> list[RunInfo]:
        return [self.run_info(run) for run in self.ids("runs")]

    def result(self, run: str) -> Result:
        key = run_key(self.run_info(run).id, "result")
        return read_meta(self.records, key, Result) if key in self.records else Result()

    def model_made_by(self, run: str) -> str | None:
        key = run_key(self.run_info(run).id, "kept", "model")
        return read_meta(self.records, key, str) if key in self.records else None

    def model_of_run(self, run: str) -> str:
        if model := self.model_made_by(run):
            return model
        raise UserError(f"Run {run} has not made a model.", "Choose a finished training run.")

    def sets_of(self, run: str) -> tuple[SetRef, ...]:
        """Return the image sets that a run hands on to other methods."""
        refs = tuple(SetRef(shown.key) for shown in self.result(run).sets if not shown.reference)
        if not refs and self.run_info(run).complete:
            raise UserError(f"Run {run} has no images: it found or made none.", "Choose another.")
        if not refs:
            raise UserError(f"Run {run} has no images.", "Choose another run, or resume this one.")
        return refs

    def stage_model(self, ref: SetRef) -> str:
        header = read_meta(self.records, f"{ref.key}/header", StageHeader)
        assert ref.run, "only runs have stages"
        model = header.model or self.run_info(ref.run).inputs.model
        assert model, "only runs that have a model make stages"
        return model

    def stage_images(self, ref: SetRef) -> ImageSet:
        """Return a stage as its own run's model sees it."""
        return self.image_set(ref, self.stage_model(ref))
