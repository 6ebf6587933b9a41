"""Answers the inspector, with its own copy of the model. Nothing done here reaches the project."""

import dataclasses
import hashlib
from collections.abc import Mapping
from contextlib import closing, suppress

import numpy as np
import torch
from msgspec.structs import replace

from fissure.engine import catalogue
from fissure.engine.app.setup.request import chosen_inputs
from fissure.engine.app.window.ask_views import LoosePicture
from fissure.engine.app.window.browser import about_columns
from fissure.engine.app.window.pictures import whole_photo
from fissure.engine.app.window.session import ProjectSession
from fissure.engine.app.window.views import InspectedImage, Inspection, value_text
from fissure.engine.core.errors import ConsentNeeded
from fissure.engine.core.progress import Work
from fissure.engine.core.records import Record
from fissure.engine.data.dataset import ArrayImages, Dataset
from fissure.engine.data.imageset import ImageSet
from fissure.engine.data.pixels import as_floats, compact, decoded, fitted
from fissure.engine.data.readers.classes import EncodedLabels, make_info
from fissure.engine.importers.preprocessing.reading_scores import score_readings
from fissure.engine.jobs import runner
from fissure.engine.jobs.method import Takes
from fissure.engine.jobs.review_marks import marks_of
from fissure.engine.jobs.run_info import Inputs, SetRef, StageHeader
from fissure.engine.methods.attacks.epsilon import usual_epsilon
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.gradcam import grad_cam
from fissure.engine.models.guesses import ScoredReading
from fissure.engine.models.info import Topic
from fissure.engine.models.probe import usable_device
from fissure.engine.project.project import Project
from fissure.engine.results.blocks import Result

_ORIGINALS = "originals"
_FRAME = 0.03  # seconds between two pictures of a search
_OUTCOMES = ("success", "correct")


def _in_levels(name: str, value: float) -> str:
    """The slider counts in 255ths, so a distance that is a whole number of them says so."""
    whole = name == "distance" and 0 < value < 1 and abs(value * 255 - round(value * 255)) < 1e-4
    return f" ({round(value * 255)}/255)" if whole else ""


class InspectorService:
    def __init__(self, session: ProjectSession) -> None:
        self._session = session
        self._base: Project | None = None
        self._placed: tuple[str, Classifier] | None = None

    @property
    def _project(self) -> Project:
        if self._base is not self._session.project:
            self._base, self._placed = self._session.project, None
            self._scratch = self._base.scratch()
        return self._scratch

    def _model(self, id: str) -> Classifier:
        project = self._project
        if self._placed is None or self._placed[0] != id:
            model = project.load_model(id)
            self._placed = id, model.placed(usable_device(model, self._session.device))
        return self._placed[1]

    def stored(self, image: SetRef) -> Inspection:
        project = self._project
        project.records.commit({}, delete=["runs"])  # only the scratch ones: earlier tries
        used = project.run_info(str(image.run)).inputs
        inputs = Inputs(
            model=project.stage_model(image), data=used.data, train_data=used.train_data
        )
        return self._inspect(InspectedImage(image, inputs), in_project=True)

    def loose(self, picture: LoosePicture) -> Work[Inspection]:
        """It becomes data of the scratch project, labelled by the model's own answer."""
        project, model, pixels = self._project, str(picture.inputs.model), picture.pixels[None]
        classes, digest = EncodedLabels.none(1), hashlib.sha256(pixels.tobytes()).hexdigest()
        info = make_info(picture.name, "evaluation", classes, pixels.shape[1:], digest, (), ())
        images = ArrayImages(compact(pixels).transpose(0, 2, 3, 1))
        data = yield from project.add_data(Dataset(info, images, classes.labels, [picture.name]))
        placed = self._model(model)
        logits = placed.logits(torch.from_numpy(pixels).to(placed.device))
        project.add_predictions(data, model, logits.argmax(1).cpu().numpy())
        image = self._as_set(project.data_images(data, model, None))
        return self._inspect(InspectedImage(image, picture.inputs))

    def apply(
        self, focus: InspectedImage, name: str, settings: Mapping[str, object]
    ) -> Work[Inspection]:
        """A method that makes images starts from the original. Others take the one shown."""
        project, method = self._project, catalogue.method_named(name)
        image = focus.image
        if Takes.SEEDS in method.takes:
            image = self._as_set(self._original(focus))
        run = runner.start(project, name, settings, replace(focus.inputs, sets=(image,)))
        with closing(runner.execute(project, run, self._session.device, _FRAME)) as work:
            for step in work:
                closeup = project.result(run).closeup if step.refreshed else None
                yield dataclasses.replace(step, preview=closeup)
        result = project.result(run)
        inspection = self._inspect(InspectedImage(self._outcome(result) or image, focus.inputs))
        return dataclasses.replace(inspection, closeup=result.closeup)

    def _outcome(self, result: Result) -> SetRef | None:
        """The image that a run on one image has to show: one that fools the model, if any does."""
        for ref in (SetRef(shown.key) for shown in result.sets if not shown.reference):
            if len(made := self._project.stage_images(ref)):
                return SetRef(ref.key, (int(np.argmax(made.columns.get("success", [0]))),))
        return None

    def score_readings(self, topic: Topic) -> Work[list[ScoredReading]]:
        inputs = chosen_inputs(self._project)
        assert inputs.model and inputs.data
        model, dataset = self._model(inputs.model), self._project.dataset(inputs.data)
        return score_readings(topic, model, dataset, self._session.device)

    def grad_cam(self, focus: InspectedImage) -> np.ndarray:
        """A heat map of the original, and one of the image shown."""
        model = self._model(str(focus.inputs.model))
        pixels = np.concatenate([self._original(focus).images(), self._shown(focus).images()])
        return grad_cam(model, torch.from_numpy(pixels).to(model.device)).cpu().numpy()

    def _shown(self, focus: InspectedImage) -> ImageSet:
        assert focus.inputs.model
        return self._project.image_set(focus.image, focus.inputs.model)

    def _original(self, focus: InspectedImage) -> ImageSet:
        assert focus.inputs.model
        shown = self._shown(focus)
        return self._project.data_images(shown.data, focus.inputs.model, None).take(shown.source)

    def _as_set(self, image: ImageSet) -> SetRef:
        """One imported image as a set of its own, which any method can take."""
        key = f"{_ORIGINALS}/{image.bank.key.replace('/', '-')}-{image.source[0]}"
        header = StageHeader("Original", image.data, image.bank.key, 1, 1)
        shard = Record(arrays={"source": image.source, "position": image.positions})
        self._project.records.commit({f"{key}/header": Record(header), f"{key}/shards/0": shard})
        return SetRef(key, (0,))

    def _inspect(self, focus: InspectedImage, *, in_project: bool = False) -> Inspection:
        project, model_id = self._project, focus.inputs.model
        assert model_id
        info, shown = project.model_info(model_id), self._shown(focus)
        dataset, source = project.dataset(shown.data), int(shown.source[0])
        imported = decoded(dataset.read(shown.source)[0])  # once: a large photo takes a while
        pixels = as_floats(fitted(imported[None], info.input_shape, info.fit))
        if shown.bank.key != self._original(focus).bank.key:
            pixels = np.concatenate([pixels, shown.images()])
        probabilities = np.empty((1, 0))
        with suppress(ConsentNeeded):  # browsing a project must not need its program to run
            model = self._model(model_id)
            logits = model.logits(torch.from_numpy(pixels).to(model.device))
            probabilities = logits.softmax(1).nan_to_num().cpu().numpy()
        columns = project.source_columns(shown) | shown.columns
        about = about_columns([columns])
        values = []
        for name, column in columns.items():
            # A long list of things that did not happen would bury those that did.
            always = name in _OUTCOMES or column.dtype.kind in "iuf"
            if column.ndim == 1 and (always or column[0]):
                text = value_text(column[0], about[name], info.class_names)
                values.append((about[name], text + _in_levels(name, column[0])))
        return Inspection(
            focus=focus,
            title=dataset.file_names[source] if dataset.file_names else f"Image {source}",
            origin=shown.name if shown.columns else f"As {info.name} sees it",
            original=pixels[0].transpose(1, 2, 0),
            result=pixels[-1].transpose(1, 2, 0),
            label=int(shown.labels[0]) if dataset.info.labelled else None,
            class_names=info.class_names,
            before=probabilities[0],
            after=probabilities[-1],
            values=tuple(values),
            votes=shown["votes"][0] if "votes" in shown.columns else None,
            usual_epsilon=usual_epsilon(info, "linf"),
            mark=str(marks_of(project, focus.image.key, shown)[0]) if in_project else None,
            photo=whole_photo(imported, info),
        )
