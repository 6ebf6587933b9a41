"""Brings a model and images into a project, once they are known to fit each other."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from msgspec.structs import replace

from fissure.engine.app.setup import bit_depths
from fissure.engine.app.setup.inherited_edits import inherited_edits
from fissure.engine.app.setup.predicted_labels import predicted_labels
from fissure.engine.core.errors import UserError
from fissure.engine.core.oom import shrinking
from fissure.engine.core.progress import Phases, Progress, Work
from fissure.engine.core.records import Record, read_meta
from fissure.engine.data.dataset import Dataset, DatasetSubset
from fissure.engine.data.info import DataInfo, Purpose
from fissure.engine.data.readers.registry import read_data
from fissure.engine.data.splitting import is_older_split, splitting
from fissure.engine.importers.base import ModelFile
from fissure.engine.importers.candidate import Candidate
from fissure.engine.importers.preprocessing.class_names import names_beside
from fissure.engine.importers.preprocessing.infer import SAMPLE_SIZE, infer_preprocessing, recheck
from fissure.engine.importers.preprocessing.presets import is_partly_stated
from fissure.engine.importers.preprocessing.sanity_checks import leaves_unproven
from fissure.engine.importers.registry import fetch_model
from fissure.engine.jobs.method import Method, Takes
from fissure.engine.jobs.run_info import Inputs
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.info import ModelInfo, ModelOptions
from fissure.engine.models.label_map import is_named, map_classes
from fissure.engine.models.opaque import Opaque
from fissure.engine.models.pipelines import PIPELINES
from fissure.engine.project.project import Project

_CHOSEN = "chosen"
_SET_UP_WEIGHTS = {"read": 6, "read training": 4, "split": 0, "check": 5, "label": 1}
_SET_UP_WEIGHTS |= {"store": 2, "store training": 2}


@dataclass(frozen=True)
class Request:
    """What the user brings. A string is the id of something that the project already holds."""

    model: Path | ModelFile | str | None = None
    data: Path | Dataset | str | None = None
    train_data: Path | Dataset | str | None = None
    options: ModelOptions = ModelOptions()
    split: float | None = None  # this share of the images becomes the training images
    bit_depth: int | None = None  # of 16-bit values, for evaluation and training alike


def first_inputs(project: Project, method: Method | None = None) -> Inputs:
    """The project's first model, with its latest settings, and its first data of each kind.

    Images that have been split give way to their parts.
    """
    models = project.ids("models") if method is None or Takes.MODEL in method.takes else []
    infos = map(project.data_info, reversed(project.ids("data")))
    data = {info.purpose: bit_depths.latest_depth(project, info) for info in infos}
    data |= _parts(project, data.get("evaluation"))
    return Inputs(
        model=latest_settings(project, models[0]) if models else None,
        data=data.get("evaluation"),
        train_data=data.get("training"),
    )


def _parts(project: Project, data: str | None) -> dict[Purpose, str]:
    """The ids of the parts into which these images have been split."""
    if data is None:
        return {}
    whole = project.data_info(data).sha256
    infos = {id: project.data_info(id) for id in project.ids("data")}
    return {info.purpose: id for id, info in infos.items() if info.split_from == whole}


def _split(
    project: Project, request: Request, data: Dataset | None, train: Dataset | None
) -> Work[tuple[Dataset, Dataset]]:
    assert request.split is not None
    if data is None or request.train_data:
        raise UserError(
            "A split takes the training images out of one set of images.",
            "Give those images, and no training images beside them.",
        )
    if train and data.info.split_from and data.info.split_from == train.info.split_from:
        stored = map(project.dataset, project.ids("data"))
        whole = next((d for d in stored if d.info.sha256 == data.info.split_from), None)
        if whole is None:
            return data, train  # the split has been made already
        data = whole.with_depth(whole.info.depth and data.info.depth)
    stored = map(project.dataset, project.ids("data"))
    earlier = {d.info.purpose: d for d in stored if d.info.split_from == data.info.sha256}
    if sum(is_older_split(data, d.info, request.split) for d in earlier.values()) == 2:
        return earlier["evaluation"], earlier["training"]
    parts = yield from splitting(data, request.split)
    if {d.info.sha256 for d in earlier.values()} - {part.info.sha256 for part in parts}:
        raise UserError(
            f"{data.info.name} has been split at another share, and the parts would overlap.",
            "Use the same share, or a new project.",
        )
    return bit_depths.as_last_read(project, parts[0]), bit_depths.as_last_read(project, parts[1])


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
    data, train = chosen.data or first.data, chosen.train_data or first.train_data
    return Inputs(
        model=latest_settings(project, chosen.model) if chosen.model else first.model,
        data=data,
        train_data=None if train in _parts(project, data).values() else train,
    )


def choose_inputs(project: Project, inputs: Inputs) -> None:
    project.records.commit({_CHOSEN: Record(inputs)})


def set_up(project: Project, request: Request, base: Inputs, device: torch.device) -> Work[Inputs]:
    """Returns `base` with whatever `request` brings in its place. A refusal changes nothing."""
    yield Progress(0, "Reading the model")
    model = request.model or base.model
    if isinstance(model, Path):
        model = yield from fetch_model(model, request.options)
    phases = Phases(_SET_UP_WEIGHTS)
    data = yield from phases.run("read", _read(project, request.data or base.data, "evaluation"))
    reading = _read(project, request.train_data or base.train_data, "training")
    train = yield from phases.run("read training", reading)
    if request.split is not None:
        data, train = yield from phases.run("split", _split(project, request, data, train))
    elif data and train and train.info.split_from == data.info.sha256 and not request.train_data:
        train = None  # the whole set has been chosen again, and holds these very images
    if data and train and data.info.sha256 in (train.info.sha256, train.info.split_from):
        raise UserError(
            f"{data.info.name} would serve for both training and evaluation.",
            "A model must be scored on images that it has not learnt from: choose two sets.",
        )
    if train and not train.info.labelled:
        raise UserError(
            f"{train.info.name} has no labels, so nothing can be learnt from it.",
            "Put the training images in one sub-folder for each class, or add a table of labels.",
        )
    if request.bit_depth is not None:
        data, train = bit_depths.with_stated_depth(project, (data, train), request.bit_depth)
    elif any(isinstance(given, Path | Dataset) for given in (request.data, request.train_data)):
        data, train = bit_depths.with_common_depth(project, (data, train))
    settled = None
    if model and request != Request():
        evidence = data if data and (data.info.labelled or not train) else train
        work = shrinking(
            partial(_checked_model, project, model, evidence, request.options, base, device)
        )
        settled = yield from phases.run("check", work)
        if train:
            settled = _with_training_classes(settled, train, required=bool(request.train_data))
    model_id = _known_model(project, settled) if settled else base.model
    labels = None
    if data and _lacks_labels(project, data, model_id) and (settled or model_id):
        labeller = settled or project.load_model(str(model_id))
        labelling = shrinking(partial(predicted_labels, labeller, data, device))
        labels = yield from phases.run("label", labelling)
    inputs = Inputs(
        data=(yield from phases.run("store", _stored(project, data))),
        train_data=(yield from phases.run("store training", _stored(project, train))),
        model=model_id or (project.add_model(settled) if settled else None),
    )
    if labels is not None and inputs.data and inputs.model:
        project.add_predictions(inputs.data, inputs.model, labels)
    return inputs


def _lacks_labels(project: Project, data: Dataset, model: str | None) -> bool:
    if data.info.labelled:
        return False
    known = _known_data(project, data)
    return not (known and model and project.predictions(known, model) is not None)


def _read(
    project: Project, given: Path | Dataset | str | None, purpose: Purpose
) -> Work[Dataset | None]:
    if isinstance(given, Path):
        yield Progress(0, "Reading images")
        given = yield from read_data(given, purpose)
    if isinstance(given, Dataset):
        project.remember_training_split(given)
        info = replace(given.info, purpose=purpose)
        return bit_depths.as_last_read(
            project, Dataset(info, given.raw, given.labels, given.file_names, columns=given.columns)
        )
    return project.dataset(given) if given else None


def _checked_model(
    project: Project,
    model: ModelFile | str,
    data: Dataset | None,
    options: ModelOptions,
    base: Inputs,
    device: torch.device,
) -> Work[Classifier]:
    if data is None:
        raise UserError(
            "The model cannot be checked without images.", "Add labelled images along with it."
        )
    sample = data.sample(SAMPLE_SIZE)
    if isinstance(model, ModelFile):
        if (earlier := _imported_before(project, model, data, options, base)) is None:
            return (yield from infer_preprocessing(model, sample, options, device))
        model = earlier
    stored = project.load_model(model)
    if options.arch and options.arch != stored.info.architecture:
        raise UserError(
            "The architecture of a model in a project cannot be changed.",
            "Add the model's file again, with the architecture that you want.",
        )
    known = _known_data(project, data)
    is_new = known is None or known not in (base.data, base.train_data)
    was_guess = "preprocessing" in stored.info.assumed and _is_unproven(stored.info)
    other_pixels = (
        known is None and data.info.labelled and bit_depths.is_read_anew(project, data.info)
    )
    if is_new and data.info.labelled and was_guess:
        stored = yield from _inferred_again(stored, sample, options, device)
    elif "preprocessing" in stored.info.assumed and (other_pixels or is_partly_stated(options)):
        # What is left to guess depends on what is now known, as it would for the file itself.
        stored = yield from _inferred_again(
            stored, sample, _with_class_order(stored, data, options), device
        )
    checked = yield from recheck(stored, sample, options, device)
    assumed = {
        k: v for k, v in checked.info.assumed.items() if k != "architecture" or not options.arch
    }
    return Classifier(stored.network, replace(checked.info, assumed=assumed, replaces=model))


def _imported_before(
    project: Project, file: ModelFile, data: Dataset, options: ModelOptions, base: Inputs
) -> str | None:
    """The stored model from this very file, with its latest settings, unless a new look is due."""
    if not file.sha256 or replace(options, trust_code=False) != ModelOptions():
        return None
    for known in filter(None, [base.model, *reversed(project.ids("models"))]):
        info = project.model_info(known)
        if info.sha256 == file.sha256 and not info.parent:
            if names_beside(file.path, info.classes, data.info).names not in ((), info.class_names):
                return None
            # A file may leave its input size, or even its architecture, to the images.
            fits = data.info.shape in (None, info.input_shape) and not _is_unproven(info)
            same_images = base.data and _known_data(project, data) == base.data
            return latest_settings(project, known) if fits or same_images else None
    return None


def _is_unproven(model: ModelInfo) -> bool:
    """Whether it was settled on images that said nothing: it failed on them, or had no labels."""
    return not model.label_map or any(map(leaves_unproven, model.warnings))


def _with_class_order(model: Classifier, data: Dataset, options: ModelOptions) -> ModelOptions:
    """Adds the model's class order to the options, unless that was a guess."""
    if "classes" in model.info.assumed or options.class_names or options.class_list:
        return options
    known = {k: v for k, v in model.info.label_map.items() if k in data.info.class_names}
    return replace(options, label_map=known | (options.label_map or {}))


def _inferred_again(
    model: Classifier, sample: DatasetSubset, options: ModelOptions, device: torch.device
) -> Work[Classifier]:
    """Infers the model's preprocessing and classes anew, as if it met these images first."""
    info = model.info
    if options.trust_code and isinstance(model.network, Opaque):
        model.network.trust()
    candidate = Candidate(
        model.network,
        info.input_shape,
        info.architecture,
        info.output,
        fit=info.fit,
        framing_stated=info.framing_stated,
        filter_stated=info.filter_stated,
        likely=tuple(each for each in PIPELINES.values() if each.name == info.preset),
        class_names=info.class_names if is_named(info) else (),
        assumed={k: v for k, v in info.assumed.items() if k not in ("preprocessing", "classes")},
    )
    file = ModelFile(info.name, info.sha256, lambda _: [candidate])
    found = (yield from infer_preprocessing(file, sample, options, device)).info
    info = replace(
        info,
        preprocessing=found.preprocessing,
        unstated=found.unstated,
        fit=found.fit,
        class_names=found.class_names,
        label_map=found.label_map | info.label_map | found.label_map,  # the new names come first
        assumed=found.assumed,
    )
    return Classifier(model.network, info)


def _with_training_classes(model: Classifier, train: Dataset, *, required: bool) -> Classifier:
    try:
        mapping = map_classes(train.info, model.info.classes, model.info.label_map)
    except UserError:
        if required:
            raise
        return model  # training images left from another model are no reason to refuse this one
    return Classifier(model.network, replace(model.info, label_map=mapping))


def _known_data(project: Project, dataset: Dataset) -> str | None:
    def identity(info: DataInfo) -> tuple[object, ...]:
        return info.sha256, info.purpose, info.depth, info.replaces

    wanted = identity(dataset.info)
    return next(
        (id for id in project.ids("data") if identity(project.data_info(id)) == wanted), None
    )


def _stored(project: Project, dataset: Dataset | None) -> Work[str | None]:
    if dataset is None:
        return None
    known = _known_data(project, dataset)
    return known or (yield from project.add_data(dataset, inherited_edits(project, dataset)))


def _known_model(project: Project, model: Classifier) -> str | None:
    def settings(info: ModelInfo) -> ModelInfo:
        return replace(info, replaces=None)

    if model.info.replaces:
        same = [model.info.replaces]
    else:
        same = project.ids("models") if model.info.sha256 else []
    return next(
        (id for id in same if settings(project.model_info(id)) == settings(model.info)), None
    )
