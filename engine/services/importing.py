"""Makes sense of whatever is dropped on the window, in whatever order it comes."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from fissure.engine.data import loading as data_loading
from fissure.engine.data.dataset import Dataset
from fissure.engine.demo import DEMO
from fissure.engine.errors import ConsentNeeded, UserError
from fissure.engine.files import require_content
from fissure.engine.models import consent
from fissure.engine.models.info import ModelOptions
from fissure.engine.models.labels import read_class_names
from fissure.engine.models.loading import is_model, read_model
from fissure.engine.progress import Work
from fissure.engine.project.hdf5 import is_project
from fissure.engine.project.setup import Request, choose_inputs, chosen_inputs, set_up
from fissure.engine.services.session import Session
from fissure.engine.views import Dropped

_DATA_SUFFIXES = {".npz", ".npy", ".csv", ".tsv", ".xlsx", ".gz", ".zip", ".mat", ".png", ".jpg"}


def sort_dropped(paths: Sequence[Path]) -> Dropped:
    kinds: dict[str, list[Path]] = {}
    for path in paths:
        require_content(path)
        kinds.setdefault(_kind(path), []).append(path)
    if len(kinds.get("project", ())) > 1 or len(kinds.get("model", ())) > 1:
        raise UserError("Several models or projects were dropped together.", "Add one at a time.")
    collections = kinds.get("data", [])
    # The two files of an IDX pair, or an array and its labels, each lead to the other.
    collections = [p for p in collections if "label" not in p.name.lower()] or collections
    training = [p for p in collections if "train" in p.name.lower() and len(collections) > 1]
    evaluation = [path for path in collections if path not in training]
    if len(evaluation) > 1 and set(evaluation) == set(evaluation[0].parent.glob("[!.]*/")):
        evaluation = [evaluation[0].parent]  # the class folders, and not the one round them
    if len(evaluation) > 1 or len(training) > 1:
        raise UserError(
            "Several collections of images were dropped together.", "Add one at a time."
        )

    def first(found: Sequence[Path]) -> Path | None:
        return found[0] if found else None

    return Dropped(
        first(kinds.get("project", ())),
        first(kinds.get("model", ())),
        first(kinds.get("source", ())),
        first(evaluation),
        first(training),
        tuple(kinds.get("picture", ())),
    )


def _kind(path: Path) -> str:
    if is_project(path):
        return "project"
    if path.suffix.lower() == ".py":
        return "source"
    if data_loading.is_image(path):
        return "picture"
    if is_model(path):
        return "model"
    # A damaged file goes to the reader that can best say what is wrong with it.
    meant_as_data = data_loading.is_data(path) or path.suffix.lower() in _DATA_SUFFIXES
    return "data" if meant_as_data else "model"


class Importer:
    def __init__(self, session: Session) -> None:
        self._session = session
        self.forget()

    def forget(self) -> None:
        # A model or images that came alone, and may yet fit whatever is dropped next.
        self._held = Request()
        self._model_path: Path | None = None  # the last one given, for a later architecture

    @property
    def waiting_model(self) -> str | None:
        model = self._held.model
        lacks_data = chosen_inputs(self._session.project).data is None
        return model.name if isinstance(model, Path) and lacks_data else None

    def demo(self) -> Work[None]:
        yield from self._set_up(DEMO, "Demo")

    def grant(self, sha256: str) -> None:
        consent.grant(sha256)

    def class_names(self, path: Path) -> tuple[str, ...]:
        return read_class_names(path)

    def change_settings(self, options: ModelOptions) -> Work[None]:
        model = chosen_inputs(self._session.project).model
        assert model
        info = self._session.project.model_info(model)
        if options.arch in (None, info.architecture):
            yield from self._set_up(Request(options=options), info.name)
        elif self._model_path and self._model_path.name == info.name:
            yield from self._set_up(Request(self._model_path, options=options), info.name)
        else:
            raise UserError(
                "Another architecture needs the model's own file, which the project does not hold.",
                f"Add {info.name} again, and then choose the architecture.",
            )

    def bring(self, dropped: Dropped) -> Work[None]:
        model, options = dropped.model, ModelOptions()
        if dropped.architecture:
            model = model or self._model_path or dropped.architecture
            if model != dropped.architecture:
                options = msgspec.structs.replace(options, arch=str(dropped.architecture))
        self._model_path = model or self._model_path
        data: Path | Dataset | None = dropped.data
        if dropped.pictures and not data:
            data = yield from data_loading.read_loose_images(dropped.pictures)
        yield from self._pair(Request(model, data, dropped.train_data, options))

    def _pair(self, request: Request) -> Work[None]:
        if isinstance(request.model, Path):
            read_model(request.model, request.options)  # a bad file is refused, and not held
            if not (request.data or chosen_inputs(self._session.project).data):
                self._held = request
                return
        held, together = self._held, None
        if held.model and request.data and not request.model:
            together = replace(request, model=held.model, options=held.options)
        elif held.data and request.model and not request.data:
            together = replace(request, data=held.data)
        if together:
            try:
                yield from self._set_up(together, _name(together))
                self._held = Request()
                return
            except UserError as refusal:
                if self.waiting_model or isinstance(refusal, ConsentNeeded):
                    raise
        try:
            yield from self._set_up(request, _name(request))
        except UserError:
            if bool(request.model) != bool(request.data):
                self._held = request
            raise
        if request.model or request.data:
            self._held = Request()

    def _set_up(self, request: Request, name: str) -> Work[None]:
        session = self._session
        fresh = session.project.file is None
        if fresh:
            session.create(name)
        try:
            project = session.project
            inputs = yield from set_up(project, request, chosen_inputs(project), session.device)
            choose_inputs(project, inputs)
        finally:
            if fresh:
                session.discard_if_empty()


def _name(request: Request) -> str:
    paths = (
        part for part in (request.model, request.data, request.train_data) if isinstance(part, Path)
    )
    return next((path.stem for path in paths), "Project")
