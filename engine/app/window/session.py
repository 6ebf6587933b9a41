"""The open project, and the runs that are made in it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from msgspec.structs import replace

from fissure.engine import catalogue
from fissure.engine.app.setup.request import chosen_inputs
from fissure.engine.app.window.device_choice import DeviceChoice
from fissure.engine.app.window.editing import purge
from fissure.engine.app.window.views import FileState
from fissure.engine.core.devices import CPU
from fissure.engine.core.errors import DamagedProject, ProjectConflict, UserError
from fissure.engine.core.files import require_content, safe_name, unused_path
from fissure.engine.core.paths import projects_folder
from fissure.engine.core.progress import Work, finish
from fissure.engine.jobs import runner
from fissure.engine.jobs.cluster import connect
from fissure.engine.jobs.run_info import Inputs
from fissure.engine.project.project import Project
from fissure.engine.results.blocks import Result

if TYPE_CHECKING:
    from fissure.engine.jobs.cluster.client import DaskCluster


class ProjectSession:
    """The project may be swapped only while nothing is being computed."""

    def __init__(self, device: torch.device | None = None) -> None:
        self.devices = DeviceChoice(device)
        self.project = Project()  # empty and in memory, until there is something to keep
        self._cluster: DaskCluster | None = None

    @property
    def device(self) -> torch.device:
        """For work outside a run, on any thread. Apple's GPU takes only one, so runs keep it."""
        chosen = self.devices.device
        return CPU if chosen.type == "mps" else chosen

    def open(self, path: Path) -> Work[UserError | None]:
        """Returns the reason, if the project could be opened only for reading."""
        require_content(path)
        if (file := self.project.file) and file.path == path.resolve() and not file.read_only:
            if file.is_usable:
                return None
            self.release()  # another copy may have been put in its place
        try:  # first, so that a refusal leaves the present one open
            opened, hindrance = Project.open(path), None
        except UserError as refusal:
            opened = Project.open(path, read_only=True)
            fix = "It is open for reading only: use Save as to work on it."
            hindrance = UserError(refusal.cause, fix)
            if isinstance(refusal, ProjectConflict):
                assert opened.file
                hindrance, opened.file.warnings = refusal, []  # which would say the same
        try:
            for model in opened.ids("models"):
                opened.model_info(model)
            opened.runs()
            yield from self.close()
        except BaseException as error:
            assert opened.file
            opened.file.close()
            if isinstance(error, ValueError | LookupError):
                raise DamagedProject(path, "a record makes no sense") from error
            raise
        self.project = opened
        return hindrance

    @contextmanager
    def project_with_file(self, name: str) -> Iterator[Project]:
        """Gives the project a file if it has none, and removes that again if nothing is stored."""
        if self.project.file:
            yield self.project
            return
        self.project = Project.open(unused_path(projects_folder() / f"{safe_name(name)}.h5"))
        try:
            yield self.project
        finally:
            file = self.project.file
            if file and file.is_empty:
                with suppress(UserError):
                    finish(file.save())  # which removes the pieces of an import that was stopped
                self.release()
                file.path.unlink(missing_ok=True)

    def save(self, path: Path | None = None) -> Work[None]:
        file = self.project.file
        if file and path:
            with suppress(UserError):  # a full or vanished disk is the reason to save elsewhere
                yield from self.keep_current()
        if file:
            yield from file.save_as(path or file.path)

    def file_state(self) -> FileState:
        """Each warning is given only once."""
        if not (file := self.project.file):
            return FileState()
        warnings, file.warnings = file.warnings, []
        return FileState(
            behind=file.unsaved,
            read_only=file.read_only,
            too_early=file.too_early,
            warnings=tuple(warnings),
        )

    def keep_current(self) -> Work[bool]:
        """Saves, and says whether the file is behind again. Looking never migrates a project."""
        if (file := self.project.file) and file.checksummed:
            yield from file.save()
        return bool(file and file.unsaved)

    def save_for_good(self) -> Work[None]:
        """Saves and purges. After this, no deletion can be undone."""
        file = self.project.file
        if file and file.damage:  # which has been reported, and must not keep the user here
            with suppress(DamagedProject):
                yield from file.save()
        elif file and not file.read_only:
            purge(self.project)
            yield from file.save(tidy=True)

    def close(self) -> Work[None]:
        yield from self.save_for_good()
        self.release()

    def release(self) -> None:
        """Closes without saving. What is not yet in the file stays beside it until next time."""
        project, self.project = self.project, Project()
        if project.file:
            project.file.close()

    def _inputs(self, given: Inputs) -> Inputs:
        chosen = chosen_inputs(self.project)
        return replace(given, model=chosen.model, data=chosen.data, train_data=chosen.train_data)

    def start(self, method: str, settings: Mapping[str, object], given: Inputs, seed: int) -> str:
        name = catalogue.method_named(method).name
        return runner.start(
            self.project, name, settings, self._inputs(given), seed, numbers_its_parts=True
        )

    def estimate(self, method: str, settings: Mapping[str, object], given: Inputs) -> float | None:
        inputs, device = self._inputs(given), self.devices.device
        return runner.estimate(self.project.scratch(), method, settings, inputs, device)

    def execute(self, run: str) -> Work[Result]:
        self.project.cluster = self._cluster
        return runner.execute(self.project, run, self.devices.device)

    def compute_on(self, address: str) -> None:
        """Sends runs to a cluster, or with no address keeps them here. Failing changes nothing."""
        earlier, self._cluster = self._cluster, connect(address) if address else None
        if earlier:
            earlier.close()
