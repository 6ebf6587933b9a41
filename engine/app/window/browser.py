"""Reads the project for the window: its overview, results and thumbnails."""

import dataclasses
from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np
from msgspec.structs import replace

from fissure.engine import catalogue
from fissure.engine.app.demo import suggested_settings
from fissure.engine.app.export.report_examples import ShownImages
from fissure.engine.app.setup import descriptions
from fissure.engine.app.setup.input_warnings import set_warnings
from fissure.engine.app.setup.other_models import audited_version, counterpart, with_counterpart
from fissure.engine.app.setup.request import chosen_inputs, latest_settings
from fissure.engine.app.window import pictures
from fissure.engine.app.window.automatic import automatic_settings
from fissure.engine.app.window.editing import label_of
from fissure.engine.app.window.openings import opened_result
from fissure.engine.app.window.session import ProjectSession
from fissure.engine.app.window.setup import SetupService
from fissure.engine.app.window.views import (
    CatalogueView,
    MethodView,
    Overview,
    ResultView,
    RunEntry,
    ThumbnailRequest,
    image_ids,
    set_number,
    too_few_against_attacker,
)
from fissure.engine.data.pixels import fitted
from fissure.engine.data.readers.downloads import STANDARD_SETS
from fissure.engine.data.shapes import Fit, is_large
from fissure.engine.jobs import runner
from fissure.engine.jobs.method import Method
from fissure.engine.jobs.review_marks import Mark, set_mark
from fissure.engine.jobs.run_info import Inputs, Label, RunInfo, SetRef, run_key
from fissure.engine.jobs.setting_words import differences
from fissure.engine.models.architectures import ARCHITECTURES
from fissure.engine.models.info import ModelInfo
from fissure.engine.project.project import Project
from fissure.engine.report.texts import without_flags
from fissure.engine.results.alarms import alarms_of
from fissure.engine.results.blocks import Chart, Note
from fissure.engine.results.columns import Column, Columns, column_about
from fissure.engine.results.empty_charts import without_empty_charts

_SAMPLES, _THUMBNAIL_SIDE = 12, 128

_Samples = tuple[object, list[np.ndarray]]  # what they depend on, and the pictures

_AGAINST_POOR_IMAGES: dict[str, dict[str, object]] = {
    "harden": {"require": ("ordinary", "conditions")}
}


def about_columns(tables: Sequence[Columns]) -> dict[str, Column]:
    return {
        name: dataclasses.replace(column_about(name), yes_or_no=values.dtype == bool)
        for table in tables
        for name, values in table.items()
    }


def _equivalent_models(models: dict[str, ModelInfo], chosen: str | None) -> tuple[str, ...]:
    """The model, and its earlier settings that computed the same: confirming changes nothing."""

    def behaviour(id: str) -> object:
        info = models[id]
        return info.preprocessing, info.fit, info.label_map, info.class_names

    found = []
    earlier = chosen
    while chosen and earlier:
        if behaviour(earlier) == behaviour(chosen):
            found.append(earlier)
        earlier = models[earlier].replaces
    return tuple(found)


def _method_of(run: RunInfo) -> Method | None:
    """A project from a later release may hold runs of methods that this one lacks."""
    return next((method for method in catalogue.registered() if method.name == run.method), None)


class ProjectBrowser:
    def __init__(self, session: ProjectSession, setup: SetupService) -> None:
        self._session = session
        self._setup = setup
        self._finished: WeakKeyDictionary[Project, dict[str, RunEntry]] = WeakKeyDictionary()
        self._sampled: WeakKeyDictionary[Project, dict[str, _Samples]] = WeakKeyDictionary()

    @property
    def _project(self) -> Project:
        return self._session.project

    def catalogue(self) -> CatalogueView:
        wanted = [field.name for field in dataclasses.fields(MethodView)]
        methods = tuple(
            MethodView(**{name: getattr(method, name) for name in wanted})
            for method in catalogue.registered()
            if method.step
        )
        return CatalogueView(methods, tuple(ARCHITECTURES), dict(STANDARD_SETS))

    def overview(self) -> Overview:
        project = self._project
        chosen, runs = chosen_inputs(project), project.runs()
        model = project.model_on(chosen.model, chosen.data) if chosen.model else None
        models = {id: project.model_info(id) for id in project.ids("models")}
        outdated = {info.replaces for info in models.values()}
        methods, automatic = catalogue.registered(), automatic_settings(project, chosen)
        equivalent_models = _equivalent_models(models, chosen.model)
        obstacles = {
            method.name: str(why)
            for method in methods
            if (why := method.obstacle(with_counterpart(project, method, chosen), model))
        }
        runnable = [method for method in methods if method.name not in obstacles]
        baselines = {method.name for method in methods if method.is_baseline}
        scoring = [
            run.id
            for run in runs
            if run.method in baselines and run.inputs.model in equivalent_models
            if (run.inputs.data, run.inputs.sets, run.inputs.limit) == (chosen.data, (), None)
        ]
        skipped = [self._setup.skipped_model] if self._setup.skipped_model else []
        details = differences(runs, {method.name: method.fields for method in methods})
        training = project.data_info(chosen.train_data) if chosen.train_data else None
        suggested = _AGAINST_POOR_IMAGES if too_few_against_attacker(model, training) else {}
        return Overview(
            path=project.file.path if project.file else None,
            chosen=chosen,
            models={id: info for id, info in models.items() if id not in outdated},
            model_labels={id: label_of(project, f"models/{id}") for id in models},
            data={id: project.data_info(id) for id in project.ids("data")},
            runs=tuple(dataclasses.replace(self._entry(r), detail=details[r.id]) for r in runs),
            facts=tuple(descriptions.model_facts(model)) if model else (),
            guesses=tuple(descriptions.open_guesses(project, chosen)),
            assumptions=tuple(descriptions.assumptions(project, chosen)),
            warnings=(*skipped, *descriptions.warnings(project, chosen)),
            samples={
                id: self._samples(id, chosen) for id in (chosen.data, chosen.train_data) if id
            },
            obstacles=obstacles,
            can_score=any(method.is_baseline for method in runnable),
            can_audit=any(method.is_audit for method in runnable),
            counterpart=counterpart(project, chosen.model),
            audited_version=audited_version(project, chosen),
            automatic=automatic,
            suggested=suggested | suggested_settings(model),
            equivalent_models=equivalent_models,
            latest={id: latest_settings(project, id) for id in models},
            clean_run=scoring[-1] if scoring else None,
            training_part=None if chosen.train_data else self._setup.training_part,
            waiting_model=self._setup.waiting_model,
        )

    def _samples(self, data: str, chosen: Inputs) -> list[np.ndarray]:
        dataset = self._project.dataset(data)
        shape, fit = dataset.info.shape or (3, _THUMBNAIL_SIDE, _THUMBNAIL_SIDE), Fit("crop")
        if chosen.model and data == chosen.data:
            model = self._project.model_info(chosen.model)
            shape, fit = model.input_shape, model.fit
        kept, question = self._sampled.setdefault(self._project, {}), (dataset.info, shape, fit)
        if data not in kept or kept[data][0] != question:  # a running job asks again and again
            # From all over the set: its first images are often of one class or one place.
            count = dataset.info.count
            rows = np.linspace(0, count, min(_SAMPLES, count), endpoint=False).astype(int)
            seen = fitted(dataset.read(rows), shape, fit).transpose(0, 2, 3, 1)
            kept[data] = question, [pictures.shrunk(image, _THUMBNAIL_SIDE) for image in seen]
        return kept[data][1]

    def _entry(self, run: RunInfo) -> RunEntry:
        """Kept once the run is finished: a project may hold hundreds, and is listed often."""
        entries = self._finished.setdefault(self._project, {})
        label = label_of(self._project, run_key(run.id))
        if run.id in entries and entries[run.id].label == label:
            return entries[run.id]
        entry = self._read_entry(run, label)
        if run.complete:
            entries[run.id] = entry
        return entry

    def _read_entry(self, run: RunInfo, label: Label) -> RunEntry:
        method = _method_of(run)
        result = self._project.result(run.id)
        sets = {s.name: SetRef(s.key) for s in result.sets if not s.reference}
        title = label.name or (method.title if method else run.method)
        project, data = self._project, run.inputs.data or run.inputs.train_data
        names = [project.model_info(run.inputs.model).name] if run.inputs.model else []
        names += [project.data_info(data).name] if data else []
        return RunEntry(
            info=run,
            title=title,
            subject=" on ".join(names),
            sets=sets,
            model_made=project.model_made_by(run.id),
            label=label,
            plan_source=method.plan_source if method else None,
            verdict=result.summary.get("verdict"),
            has_guard=bool(run.complete and method and method.guard),
        )

    def run_view(self, run: str) -> ResultView:
        project = self._project
        entry = self._entry(project.run_info(run))
        result = opened_result(project, entry.info, _method_of(entry.info))
        own = (
            [Note(f"Your note: {entry.label.note}", "good", prominent=True)]
            if entry.label.note
            else []
        )
        told = [
            block if isinstance(block, Chart) else without_flags(block)
            for block in (*result.blocks, *self._cautions(entry.info))
        ]
        result = replace(result, blocks=(*own, *told))
        alarms = alarms_of(result.blocks)
        if not result.sets:
            none = {"source": np.empty(0, np.int64)}
            return ResultView(
                entry, result, none, about_columns([none]), (), none["source"], alarms
            )
        shown = ShownImages(project, result.sets)
        if entry.info.complete:  # until then, an empty chart may yet fill
            blocks = tuple(without_empty_charts(result.blocks, shown.columns))
            result = replace(result, blocks=blocks)
        marked = (shown.columns["mark"] != "").any()
        columns = {name: v for name, v in shown.columns.items() if name != "mark" or marked}
        ids = [image_ids(s.key, len(v)) for s, v in zip(result.sets, shown.sets, strict=True)]
        names = project.model_info(project.stage_model(SetRef(result.sets[0].key))).class_names
        about = about_columns(shown.tables)
        data = [project.dataset(images.data) for images in shown.sets]
        files = {set_number(s.key): d.file_names for s, d in zip(result.sets, data, strict=True)}
        shape = data[0].info.shape  # images of several sizes have none
        has_photos = shape is None or is_large(max(shape[1:]))
        return ResultView(
            entry, result, columns, about, names, np.concatenate(ids), alarms, files, has_photos
        )

    def _cautions(self, run: RunInfo) -> list[Note]:
        """What changes the meaning of a run's figures, whatever its method."""
        texts = set_warnings(self._project, run.inputs)
        unlabelled = run.inputs.data and not self._project.data_info(run.inputs.data).labelled
        method = _method_of(run)
        if unlabelled and not (method and method.explains_missing_labels):
            texts.append("The images have no labels: the model's own answers count as right.")
        return [Note(text, "warning") for text in texts]

    def thumbnails(self, requests: Sequence[ThumbnailRequest]) -> list[np.ndarray | None]:
        return pictures.thumbnails(self._project, requests)

    def mark(self, run: str, image: SetRef, mark: Mark | None) -> None:
        project = self._project
        set_mark(project, image.key, 0, project.stage_images(image), mark)
        for info in project.runs():
            # A run that is still going describes itself; refreshing it here would race with that.
            if info.complete and (info.id == run or "verdict" in project.result(info.id).summary):
                runner.refresh(project, info.id)
