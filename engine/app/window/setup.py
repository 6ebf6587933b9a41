"""Brings models and images into the open project, in whatever order they come."""

from dataclasses import replace
from pathlib import Path

from msgspec.structs import asdict
from msgspec.structs import replace as replace_fields

from fissure.engine.app.demo import DEMO, PHOTO_DEMO
from fissure.engine.app.setup.request import (
    Request,
    choose_inputs,
    chosen_inputs,
    latest_settings,
    set_up,
)
from fissure.engine.app.window.dropped_files import skipped_model_warning, with_model_among_images
from fissure.engine.app.window.session import ProjectSession
from fissure.engine.app.window.views import DroppedFiles
from fissure.engine.core.errors import ConsentNeeded, HeadNeeded, UserError
from fissure.engine.core.progress import Work
from fissure.engine.data.dataset import Dataset
from fissure.engine.data.readers.registry import has_training_split, read_loose_images
from fissure.engine.importers.registry import fetch_model
from fissure.engine.models.info import ModelOptions


class SetupService:
    def __init__(self, session: ProjectSession) -> None:
        self._session = session
        self.forget()

    def forget(self) -> None:
        # A model or images that came alone, and may yet fit whatever is dropped next.
        self._held = Request()
        self._last_model = Request()  # for reading its file again with another architecture
        self.training_part: Path | None = None  # the last images given, if they have one
        self.skipped_model: str | None = None  # a warning, if one lay among those images

    @property
    def waiting_model(self) -> str | None:
        model = self._held.model
        lacks_data = chosen_inputs(self._session.project).data is None
        return model.name if isinstance(model, Path) and lacks_data else None

    def demo(self, *, photos: bool) -> Work[None]:
        yield from self._set_up(*((PHOTO_DEMO, "Gears demo") if photos else (DEMO, "Demo")))

    def choose(self, **ids: str) -> Work[None]:
        """Work from now on with another of the project's models, or other images."""
        request = Request(ids.get("model"), ids.get("data"), ids.get("train_data"))
        project = self._session.project
        try:
            yield from self._set_up(request, "")
        except UserError:  # it does not fit what is chosen now: go back to its last partner
            earlier = [
                Request(latest_settings(project, run.inputs.model), run.inputs.data)
                for run in project.runs()
                if run.inputs.model and run.inputs.data
            ]
            own = [r for r in earlier if request.model == r.model or request.data == r.data]
            if not own:
                raise
            yield from self._set_up(own[-1], "")

    def split(self, share: float) -> Work[None]:
        yield from self._set_up(Request(split=share), "")

    def state_depth(self, bits: int) -> Work[None]:
        yield from self._set_up(Request(bit_depth=bits), "")

    def change_settings(self, options: ModelOptions) -> Work[None]:
        model = chosen_inputs(self._session.project).model
        assert model
        info, source = self._session.project.model_info(model), self._last_model
        same_size = options.size in (None, info.input_shape[1:])
        if options.arch in (None, info.architecture) and options.output is None and same_size:
            yield from self._set_up(Request(options=options), info.name)
        elif isinstance(source.model, Path) and source.model.name == info.name:
            given = {k: v for k, v in asdict(options).items() if v not in (None, False)}
            request = replace(source, options=replace_fields(source.options, **given))
            yield from self._set_up(request, info.name)
        else:
            raise UserError(
                "That change needs the model's own file, which the project does not hold.",
                f"Add {info.name} again, and then make the change.",
            )

    def bring(self, dropped: DroppedFiles) -> Work[None]:
        if not (self._held.model or chosen_inputs(self._session.project).model):
            dropped = with_model_among_images(dropped)
        model, options = dropped.model, ModelOptions(head=dropped.head)
        if dropped.head and not model:  # the question came up when images met a waiting model
            self._held = replace(
                self._held, options=replace_fields(self._held.options, head=dropped.head)
            )
        if dropped.architecture:
            earlier = self._last_model.model
            model = model or (earlier if isinstance(earlier, Path) else dropped.architecture)
            if model != dropped.architecture:
                options = replace_fields(options, arch=str(dropped.architecture))
        if dropped.class_list:
            if not (model or chosen_inputs(self._session.project).model):
                raise UserError(
                    f"{dropped.class_list.name} seems to name a model's classes.",
                    "Add the model and its images first.",
                )
            options = replace_fields(options, class_list=dropped.class_list)
        data: Path | Dataset | None = dropped.data
        if dropped.pictures and not data:
            data = yield from read_loose_images(dropped.pictures)
        yield from self._pair(Request(model, data, dropped.train_data, options))
        if dropped.data and not model:
            project = self._session.project
            chosen = chosen_inputs(project).model
            in_use = project.model_info(chosen).name if chosen else None
            self.skipped_model = skipped_model_warning(dropped.data, in_use)
        if dropped.data:
            self.training_part = dropped.data if has_training_split(dropped.data) else None

    def _pair(self, request: Request) -> Work[None]:
        if isinstance(request.model, Path):
            yield from fetch_model(request.model, request.options)  # a bad file is not held
            self._last_model = Request(request.model, options=request.options)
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
                if self.waiting_model or isinstance(refusal, ConsentNeeded | HeadNeeded):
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
        with self._session.project_with_file(name) as project:
            base, device = chosen_inputs(project), self._session.device
            choose_inputs(project, (yield from set_up(project, request, base, device)))
        if request.model or request.data:
            self.skipped_model = None


def _name(request: Request) -> str:
    paths = (
        part for part in (request.model, request.data, request.train_data) if isinstance(part, Path)
    )
    # Not the model's own name: a Keras model ends in .h5 too.
    return next((f"{path.stem} project" for path in paths), "Project")
