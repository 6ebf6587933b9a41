"""The public Python API. `fissure` exports its functions."""

import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from datetime import date
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Self, get_args

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor, nn
from torch.utils.data import Dataset as TorchDataset

from fissure.engine import catalogue
from fissure.engine.app.edits import DataEditor
from fissure.engine.app.export.report import write_report
from fissure.engine.app.export.runs import export_run, table_of
from fissure.engine.app.setup.bit_depths import stated
from fissure.engine.app.setup.other_models import with_others
from fissure.engine.app.setup.plan_inputs import set_up_for
from fissure.engine.app.setup.request import Request
from fissure.engine.core.devices import choose_device
from fissure.engine.core.errors import UserError
from fissure.engine.core.precision import precision_restored
from fissure.engine.core.progress import finish
from fissure.engine.data.dataset import Dataset
from fissure.engine.data.edits import Decision
from fissure.engine.data.info import Role
from fissure.engine.data.readers.python_objects import read_object
from fissure.engine.data.readers.registry import read_data
from fissure.engine.data.shapes import Filter
from fissure.engine.importers.base import ModelFile
from fissure.engine.importers.pytorch.user_code.reader import from_module
from fissure.engine.importers.registry import read_model
from fissure.engine.jobs import runner
from fissure.engine.jobs.cluster import connect
from fissure.engine.jobs.params import build, parse_framing, parse_size
from fissure.engine.models.info import Channels, Layout, ModelOptions, Output
from fissure.engine.models.pipelines import with_preset
from fissure.engine.project.project import Project as StoredProject
from fissure.engine.project.rescue import save_sound_part, verify
from fissure.engine.report.signing import Signing
from fissure.engine.workflows.plans.choices import with_values

PathLike = str | os.PathLike[str]
Images = PathLike | np.ndarray | Tensor | TorchDataset | Iterable[Any]
Numbers = float | Sequence[float]


@contextmanager
def _plain_torch() -> Iterator[None]:
    """A caller's inference mode would blind every attack, and autocast would blur the judge."""
    with (
        precision_restored(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
    ):
        yield


class Model:
    """A model that has been read. What it leaves open is settled when it first meets images."""

    def __init__(self, file: ModelFile, options: ModelOptions) -> None:
        self._file = file
        self._options = options


class Data:
    """Labelled images."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset

    def __len__(self) -> int:
        return self._dataset.info.count

    @property
    def class_names(self) -> tuple[str, ...]:
        return self._dataset.info.class_names


class Run:
    """A method's result. It reads from its project, which must still be open."""

    def __init__(self, project: StoredProject, id: str) -> None:
        self._project = project
        self.id = id
        self._load()

    def _load(self) -> None:
        info = self._project.run_info(self.id)
        self.method = info.method
        self.params = info.params
        self.seconds = info.seconds
        self.complete = info.complete
        self.summary = self._project.result(self.id).summary

    @property
    def columns(self) -> dict[str, np.ndarray]:
        sets = [self._project.stage_images(ref) for ref in self._project.sets_of(self.id)]
        return table_of(self._project, sets)

    @property
    def images(self) -> np.ndarray:
        """NCHW float32 in [0,1], one for each row of `columns`."""
        sets = (self._project.stage_images(ref) for ref in self._project.sets_of(self.id))
        return np.concatenate([images.images() for images in sets])

    @_plain_torch()
    def resume(self, device: str | None = None, cluster: str | None = None) -> Self:
        with closing(connect(cluster)) if cluster else nullcontext() as self._project.cluster:
            finish(self._project.save())
            finish(runner.execute(self._project, self.id, choose_device(device)))
            finish(self._project.save())
        self._load()
        return self

    def export(self, to: PathLike) -> None:
        finish(export_run(self._project, self.id, Path(to)))
        if self._project.file:
            self._project.file.require_sound()

    def report(
        self,
        to: PathLike,
        *,
        purpose: str | None = None,
        author: str | None = None,
        signed: str | date | None = None,
    ) -> None:
        """Write a .html or .pdf report. What is not given is as in the project's last report."""
        signing = Signing.read(purpose, author, signed)
        finish(write_report(self._project, [self.id], Path(to), signing))
        if self._project.file:
            self._project.file.require_sound()

    def __repr__(self) -> str:
        return f"<Run {self.id}: {self.method} {self.summary}>"


AnyModel = Model | Run | nn.Module | PathLike


class Edits:
    """Corrections and exclusions, which later runs see. An image is its `source`, or its file."""

    def __init__(self, project: StoredProject, run: str | None) -> None:
        self._project = project
        self._editor = DataEditor.of(project, run)

    def list(self) -> list[dict[str, object]]:
        return self._editor.listing()

    def correct(self, image: int | str, label: int | str) -> None:
        self._decide([image], self._editor.correction(label))

    def exclude(self, *images: int | str) -> None:
        self._decide(images, Decision("excluded"))

    def keep(self, *images: int | str) -> None:
        self._decide(images, Decision("kept"))

    def undo(self, *images: int | str) -> None:
        self._decide(images, None)

    def export(self, to: PathLike) -> None:
        self._editor.export_labels(Path(to))

    def _decide(self, images: Sequence[int | str], decision: Decision | None) -> None:
        self._editor.decide(dict.fromkeys(map(self._editor.source_of, images), decision))
        finish(self._project.save())


class Project:
    """An open project file. Use it in a `with` block, or call `close`."""

    def __init__(self, project: StoredProject) -> None:
        self._project = project

    @property
    def runs(self) -> list[Run]:
        return [Run(self._project, id) for id in self._project.ids("runs")]

    def edits(self, run: Run | None = None) -> Edits:
        """Those of a run's images, or else of the project's first."""
        if run and run._project is not self._project:
            raise UserError("The run belongs to another project.", "Give one of this project's.")
        return Edits(self._project, run.id if run else None)

    def close(self) -> None:
        if file := self._project.file:
            try:
                finish(file.save(tidy=True))
            finally:
                file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@_plain_torch()
def load_model(
    source: PathLike | nn.Module,
    *,
    arch: str | None = None,
    scale: float | None = None,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    channels: Channels | None = None,
    layout: Layout | None = None,
    output: Output | None = None,
    head: str | None = None,
    resize: str | None = None,
    filter: Filter | None = None,
    size: int | str | None = None,
    preset: str | None = None,
    class_names: Sequence[str] | None = None,
    trust_code: bool = False,
) -> Model:
    """Read a model file, or take a module (which is never changed). The rest is detected."""
    for value, kind in ((channels, Channels), (layout, Layout), (output, Output), (filter, Filter)):
        if value not in (None, *get_args(kind)):
            raise UserError(f"{value!r} is not known.", f"Give one of {', '.join(get_args(kind))}.")
    options = ModelOptions(
        arch=arch,
        scale=scale,
        mean=_numbers(mean),
        std=_numbers(std),
        channels=channels,
        layout=layout,
        output=output,
        head=head,
        framing=None if resize is None else parse_framing(str(resize)),
        filter=filter,
        size=None if size is None else parse_size(str(size)),
        preset=preset,
        class_names=None if class_names is None else tuple(map(str, class_names)),
        trust_code=trust_code,
    )
    options = with_preset(options)
    if isinstance(source, nn.Module):
        return Model(from_module(source, options), options)
    return Model(read_model(Path(source), options), options)


def _numbers(given: Numbers | None) -> tuple[float, ...] | None:
    return None if given is None else tuple(np.asarray(given, float).ravel().tolist())


def load_data(
    source: Images,
    labels: Sequence[int] | Sequence[str] | np.ndarray | Tensor | None = None,
    *,
    train: bool = False,
    bit_depth: int | None = None,
) -> Data:
    """Read images from a path, arrays, a list of paths, a torch `Dataset` or a `DataLoader`.

    `train` picks the training part of a collection.
    `bit_depth` says how many bits of 16-bit values are in use. It is inferred if left out.
    """
    if isinstance(source, str | os.PathLike):
        dataset = finish(read_data(Path(source), "training" if train else "evaluation"))
    else:
        dataset = read_object(source, labels)
    return Data(dataset if bit_depth is None else stated([dataset], bit_depth)[0])


def open_project(path: PathLike, *, read_only: bool = False) -> Project:
    """Open a project, or create it if it is missing."""
    project = StoredProject.open(Path(path), read_only=read_only)
    assert project.file
    for text in project.file.warnings:
        warnings.warn(text, stacklevel=2)
    return Project(project)


def verify_project(path: PathLike) -> None:
    """Check every byte of a project, and raise a `UserError` that names any damage."""
    for text in finish(verify(Path(path))).remarks:
        warnings.warn(text, stacklevel=2)


def rescue_project(path: PathLike, to: PathLike) -> list[str]:
    """Save what is sound of a damaged project in a new one, and return what was left out."""
    if Path(to).exists():
        raise UserError(f"{to} exists already.", "Give the new project another name.")
    return finish(save_sound_part(Path(path), Path(to)))


@_plain_torch()
def run(
    method: str,
    model: AnyModel | None = None,
    data: Data | Images | None = None,
    *,
    train_data: Data | Images | None = None,
    split: float | None = None,
    inputs: Run | Sequence[Run] = (),
    seeds: Role = "evaluation",
    against: AnyModel | Sequence[AnyModel] = (),
    project: Project | None = None,
    limit: int | None = None,
    sample: int | None = None,
    seed: int = 0,
    device: str | None = None,
    cluster: str | None = None,
    **settings: Any,
) -> Run:
    """Run a method to its end; `settings` are its keys, as `fissure methods` lists them.

    The run goes into `project`, or that of the runs given, or else into a temporary file. A
    model or data that is left out is the project's first.
    """
    known = catalogue.method_named(method)
    build(known.params, settings := with_values(known, settings))
    seed, limit = _whole("seed", seed, 0), None if limit is None else _whole("limit", limit, 1)
    sample = None if sample is None else _whole("sample", sample, 1)
    inputs = [inputs] if isinstance(inputs, Run) else inputs
    others: list[Any] = list(against) if isinstance(against, list | tuple) else [against]
    if seeds not in get_args(Role):
        raise UserError(f"The seeds cannot be {seeds!r}.", f"Give {' or '.join(get_args(Role))}.")
    earlier = [given for given in (*inputs, model, *others) if isinstance(given, Run)]
    home = project._project if project else earlier[0]._project if earlier else StoredProject()
    if any(other._project is not home for other in earlier):
        raise UserError("The runs belong to different projects.", "Make them in one project.")
    source, options = (None, ModelOptions()) if model is None else _named(home, model)
    request = Request(source, _brought(data), _brought(train_data), options, split)
    place = choose_device(device)
    chosen = finish(set_up_for(home, known, settings, request, place))
    chosen = finish(with_others(home, known, chosen, [_named(home, m) for m in others], place))
    sets = tuple(ref for other in inputs for ref in home.sets_of(other.id))
    chosen = replace(chosen, sets=sets, limit=limit, sample=sample, seeds=seeds)
    return Run(home, runner.start(home, method, settings, chosen, seed)).resume(device, cluster)


def _named(home: StoredProject, model: Any) -> tuple[ModelFile | str, ModelOptions]:
    if isinstance(model, Run):
        return home.model_of_run(model.id), ModelOptions()
    model = model if isinstance(model, Model) else load_model(model)
    return model._file, model._options


def _whole(name: str, given: object, least: int) -> int:
    """A run that was stored with any other kind of number could not be read back."""
    if isinstance(given, Real) and least <= float(given) < 2**63 and float(given).is_integer():
        return int(given) if isinstance(given, Integral) else int(float(given))
    raise UserError(f"The {name} cannot be {given!r}.", f"Give a whole number of {least} or more.")


def _brought(data: Data | Images | None) -> Dataset | Path | None:
    if data is None:
        return None
    if isinstance(data, str | os.PathLike):
        return Path(data)
    return (data if isinstance(data, Data) else load_data(data))._dataset
