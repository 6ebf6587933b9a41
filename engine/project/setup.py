"""Brings a model and images into a project, once they are known to fit each other."""

from dataclasses import dataclass
from pathlib import Path

import torch
from msgspec.structs import replace

from fissure.engine.data.dataset import Dataset
from fissure.engine.data.info import Purpose
from fissure.engine.data.loading import read_data
from fissure.engine.errors import UserError
from fissure.engine.jobs import Method, Takes
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.info import ModelInfo, ModelOptions
from fissure.engine.models.labels import map_classes
from fissure.engine.models.loading import read_model
from fissure.engine.models.preflight import SAMPLE_SIZE, preflight, recheck
from fissure.engine.models.source import ModelFile
from fissure.engine.progress import Progress, Work, within
from fissure.engine.project.project import Project
from fissure.engine.records import Record, read_meta
from fissure.engine.runs import Inputs

_CHOSEN = "chosen"


@dataclass(frozen=True)
class Request:
    """What the user brings. A string is the id of something that the project already holds."""

    model: Path | ModelFile | str | None = None
    data: Path | Dataset | str | None = None
    train_data: Path | Dataset | str | None = None
    options: ModelOptions = ModelOptions()


def first_inputs(project: Project, method: Method | None = None) -> Inputs:
    """The project's first model, with its latest settings, and its first data of each kind."""
    models = project.ids("models") if method is None or Takes.MODEL in method.takes else []
    data = {project.data_info(id).purpose: id for id in reversed(project.ids("data"))}
    return Inputs(
        model=latest_settings(project, models[0]) if models else None,
        data=data.get("evaluation"),
        train_data=data.get("training"),
    )


def latest_settings(project: Project, model: str) -> str:
    for other in project.ids("models"):
        if project.model_info(other).replaces == model:
            model = other
    return model


def chosen_inputs(project: Project) -> Inputs:
    """What the window last worked with."""
    first = first_inputs(project)
    if _CHOSEN not in project.records:
        return first
    chosen = read_meta(project.records, _CHOSEN, Inputs)
    return Inputs(
        model=latest_settings(project, chosen.model) if chosen.model else first.model,
        data=chosen.data or first.data,
        train_data=chosen.train_data or first.train_data,
    )


def choose_inputs(project: Project, inputs: Inputs) -> None:
    project.records.commit({_CHOSEN: Record(inputs)})


def set_up(project: Project, request: Request, base: Inputs, device: torch.device) -> Work[Inputs]:
    """`base`, with whatever `request` brings in its place. A refusal changes nothing."""
    yield Progress(0, "Reading the model")
    model = request.model or base.model
    if isinstance(model, Path):
        model = read_model(model, request.options)
    data = yield from within(_read(project, request.data or base.data, "evaluation"), 0, 0.3)
    train = yield from within(
        _read(project, request.train_data or base.train_data, "training"), 0.3, 0.5
    )
    if data and train and data.info.sha256 == train.info.sha256:
        raise UserError(
            f"{data.info.name} would serve for both training and evaluation.",
            "A model must be scored on images that it has not learnt from: choose two sets.",
        )
    settled = None
    if model and request != Request():
        work = _settle(project, model, data or train, request.options, device)
        settled = yield from within(work, 0.5, 0.8)
        if train:
            settled = _with_training_classes(settled, train, required=bool(request.train_data))
    return Inputs(
        data=(yield from within(_stored(project, data), 0.8, 0.9)),
        train_data=(yield from within(_stored(project, train), 0.9, 1)),
        model=_stored_model(project, settled) if settled else base.model,
    )


def _read(
    project: Project, given: Path | Dataset | str | None, purpose: Purpose
) -> Work[Dataset | None]:
    if isinstance(given, Path):
        yield Progress(0, "Reading images")
        return (yield from read_data(given, purpose))
    if isinstance(given, Dataset):
        info = replace(given.info, purpose=purpose)
        return Dataset(info, given.raw, given.labels, given.file_names)
    return project.dataset(given) if given else None


def _settle(
    project: Project,
    model: ModelFile | str,
    data: Dataset | None,
    options: ModelOptions,
    device: torch.device,
) -> Work[Classifier]:
    if data is None:
        raise UserError(
            "The model cannot be checked without images.", "Add labelled images along with it."
        )
    sample = data.sample(SAMPLE_SIZE)
    if isinstance(model, ModelFile):
        return (yield from preflight(model, sample, options, device))
    stored = project.load_model(model)
    if options.arch and options.arch != stored.info.architecture:
        raise UserError(
            "The architecture of a model in a project cannot be changed.",
            "Add the model's file again, with the architecture that you want.",
        )
    checked = yield from recheck(stored, sample, options, device)
    assumed = {
        k: v for k, v in checked.info.assumed.items() if k != "architecture" or not options.arch
    }
    return Classifier(stored.network, replace(checked.info, assumed=assumed, replaces=model))


def _with_training_classes(model: Classifier, train: Dataset, *, required: bool) -> Classifier:
    try:
        mapping = map_classes(train.info, model.info.classes, model.info.label_map)
    except UserError:
        if required:
            raise
        return model  # training images left from another model are no reason to refuse this one
    return Classifier(model.network, replace(model.info, label_map=mapping))


def _stored(project: Project, dataset: Dataset | None) -> Work[str | None]:
    if dataset is None:
        return None
    for known in project.ids("data"):
        info = project.data_info(known)
        if (info.sha256, info.purpose) == (dataset.info.sha256, dataset.info.purpose):
            return known
    return (yield from project.add_data(dataset))


def _stored_model(project: Project, model: Classifier) -> str:
    def settings(info: ModelInfo) -> ModelInfo:
        return replace(info, replaces=None)

    if model.info.replaces:
        same = [model.info.replaces]
    else:
        same = project.ids("models") if model.info.sha256 else []
    for known in same:
        if settings(project.model_info(known)) == settings(model.info):
            return known
    return project.add_model(model)
