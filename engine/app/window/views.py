"""What the engine sends to the window: plain data that needs neither torch nor h5py."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from fissure.engine.core.wording import aligned_percent, percent
from fissure.engine.data.info import DataInfo
from fissure.engine.data.shapes import Box
from fissure.engine.jobs.method import Step, Takes
from fissure.engine.jobs.params import Field
from fissure.engine.jobs.run_info import Inputs, Label, RunInfo, SetRef
from fissure.engine.models.guesses import Guess
from fissure.engine.models.info import ModelInfo
from fissure.engine.results.blocks import Block, Headline, Result, Scenarios
from fissure.engine.results.columns import Column, Columns

_ENOUGH_TO_HARDEN = 10_000  # colour images, against an attacker


def too_few_against_attacker(model: ModelInfo | None, training: DataInfo | None) -> bool:
    return bool(model and training and training.count < _ENOUGH_TO_HARDEN and not model.on_grey)


@dataclass(frozen=True)
class MethodView:
    name: str
    title: str
    step: Step
    about: str
    paper: str
    fields: tuple[Field, ...]
    takes: tuple[Takes, ...]
    on_one_image: bool
    usual_limit: int | None
    without_sets: str
    gives_verdict: bool
    is_baseline: bool


@dataclass(frozen=True)
class DeviceOption:
    key: str  # as torch names it
    name: str
    fault: str  # why it cannot be chosen; empty if it can


@dataclass(frozen=True)
class DevicesView:
    options: tuple[DeviceOption, ...]
    chosen: DeviceOption


@dataclass(frozen=True)
class CatalogueView:
    methods: tuple[MethodView, ...]
    architectures: tuple[str, ...]
    standard_sets: dict[str, str]  # name -> title

    def method(self, name: str) -> MethodView | None:
        return next((method for method in self.methods if method.name == name), None)


@dataclass(frozen=True)
class RunEntry:
    """One line in the list of runs."""

    info: RunInfo
    title: str
    subject: str  # its model and images, by name
    sets: dict[str, SetRef]  # by name: those that other methods can take
    model_made: str | None
    label: Label
    plan_source: str | None  # of its method; see `Method`
    verdict: str | None = None  # pass, fail or inconclusive
    has_guard: bool = False  # its detector can be exported with the model
    detail: str = ""  # the settings that tell it from other runs of its method

    @property
    def name(self) -> str:
        return f"{self.title}, {self.detail}" if self.detail and not self.label.name else self.title


@dataclass(frozen=True)
class FileState:
    behind: bool = False  # a copy of the project's file alone would lack something
    read_only: bool = False
    too_early: bool = False  # it is a copy that lacks work of its original
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Overview:
    """The open project, less its images."""

    path: Path | None = None
    chosen: Inputs = Inputs()
    models: dict[str, ModelInfo] = field(default_factory=dict)
    model_labels: dict[str, Label] = field(default_factory=dict)
    data: dict[str, DataInfo] = field(default_factory=dict)
    runs: tuple[RunEntry, ...] = ()
    facts: tuple[tuple[str, str], ...] = ()
    guesses: tuple[Guess, ...] = ()  # that the user could settle
    assumptions: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    samples: dict[str, list[np.ndarray]] = field(default_factory=dict)  # of the chosen data
    obstacles: dict[str, str] = field(default_factory=dict)  # method -> why it cannot run
    automatic: dict[str, dict[str, object]] = field(default_factory=dict)  # what "auto" would be
    suggested: dict[str, dict[str, object]] = field(default_factory=dict)  # settings, by method
    equivalent_models: tuple[str, ...] = ()  # the chosen model, and any that predicts alike
    latest: dict[str, str] = field(default_factory=dict)  # each model, under its latest settings
    can_score: bool = False
    can_audit: bool = False
    counterpart: str | None = None  # the model that it would be compared with
    audited_version: str | None = None  # another model, whose audit could be repeated on this one
    clean_run: str | None = None  # the one that scores the chosen model on the chosen images
    training_part: Path | None = None  # where training images could be had, if none are chosen
    waiting_model: str | None = None  # dropped, but not yet checked against any images

    @property
    def model(self) -> ModelInfo | None:
        return self.models.get(self.chosen.model or "")

    @property
    def can_split(self) -> bool:
        data = self.data.get(self.chosen.data or "")
        return bool(data and data.labelled and not self.chosen.train_data)

    @property
    def subject(self) -> str:
        """The chosen model and images, by name."""
        model, data = self.chosen.model, self.data.get(self.chosen.data or "")
        names = (self.model_name(model) if model else "", data.name if data else "")
        return " on ".join(filter(None, names))

    def model_name(self, id: str) -> str:
        """Some tools give every export the same file name, so namesakes are numbered."""
        names = {key: self.model_labels[key].name or one.name for key, one in self.models.items()}
        has_namesake = list(names.values()).count(names[id]) > 1 and not self.models[id].parent
        return f"{names[id]} (model {id})" if has_namesake else names[id]

    def run(self, id: str | None) -> RunEntry | None:
        return next((run for run in self.runs if run.info.id == id), None)


@dataclass(frozen=True)
class DroppedFiles:
    """Files and folders, sorted by what they are meant as."""

    project: Path | None = None
    model: Path | None = None
    architecture: Path | None = None  # Python source or Keras JSON, for a file of weights
    class_list: Path | None = None
    head: str | None = None  # the user's answer, if the model has several outputs
    data: Path | None = None
    train_data: Path | None = None
    pictures: tuple[Path, ...] = ()


@dataclass(frozen=True)
class ResultView:
    """A run's result, and one table of all the images in its sets."""

    entry: RunEntry
    result: Result
    columns: Columns
    about: dict[str, Column]
    class_names: tuple[str, ...]
    ids: np.ndarray  # of each row: it stays the same while the run grows
    # For each `Threshold` block by its title: the missed and false alarms at each threshold.
    alarms: dict[str, list[tuple[Headline, Headline]]] = field(default_factory=dict)
    # For each set by its number: the names of its imported files, which `source` counts in.
    file_names: dict[int, Sequence[str]] = field(default_factory=dict)
    has_photos: bool = False  # as against images of a few pixels

    @property
    def has_scenarios(self) -> bool:
        return any(isinstance(block, Scenarios) for block in self.result.blocks)

    def locate(self, id: int) -> SetRef:
        key = next(s.key for s in self.result.sets if set_number(s.key) == id >> 32)
        return SetRef(key, (id & 0xFFFFFFFF,))

    def file_name(self, row: int) -> str:
        names = self.file_names.get(int(self.ids[row]) >> 32)
        return names[self.columns["source"][row]] if names else ""


def set_number(key: str) -> int:
    return zlib.crc32(key.encode()) >> 1


def image_ids(key: str, count: int) -> np.ndarray:
    return (set_number(key) << 32) + np.arange(count, dtype=np.int64)


@dataclass(frozen=True)
class ThumbnailRequest:
    key: str  # of the image's set
    row: int
    side: int  # the longer one, at most
    whole: bool  # an unchanged photo is wanted whole, and not as the model sees it


@dataclass(frozen=True)
class WholePhoto:
    """An imported image at its own resolution."""

    levels: tuple[np.ndarray, ...]  # HWC bytes, upright; each is half the size of the one before
    frame: Box  # where the model's input lies in the first


@dataclass(frozen=True)
class InspectedImage:
    """One image, and the model and data that the inspector judges it with."""

    image: SetRef
    inputs: Inputs


@dataclass(frozen=True)
class Inspection:
    focus: InspectedImage
    title: str
    origin: str  # the name of its set
    original: np.ndarray  # HWC float32 in [0,1]
    result: np.ndarray
    label: int | None  # None for a photo whose class nobody has stated
    class_names: tuple[str, ...]
    before: np.ndarray  # class probabilities
    after: np.ndarray
    values: tuple[tuple[Column, str], ...]
    votes: np.ndarray | None
    usual_epsilon: float
    mark: str | None  # "" for none; None if the image is not in the project, and cannot have one
    closeup: tuple[Block, ...] = ()  # of the method that has just been run on it
    photo: WholePhoto | None = None  # unless it is the same as `original`

    @property
    def changed(self) -> bool:
        return not np.array_equal(self.original, self.result)


def value_text(
    value: object, about: Column, class_names: tuple[str, ...], *, aligned: bool = True
) -> str:
    """An `aligned` figure keeps its last zeros, because it stands beside its like."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, int | float):
        if value != value:
            return "–"
        if about.yes_or_no:
            return "yes" if value else "no"
        if about.holds_class and 0 <= value < len(class_names):
            return class_names[int(value)]
        if about.is_share:
            return aligned_percent(value) if aligned else percent(value)
        if float(value).is_integer():
            return f"{value:.0f}"
        return f"{value:#.4g}".removesuffix(".") if aligned else f"{value:.4g}"
    return str(value)
