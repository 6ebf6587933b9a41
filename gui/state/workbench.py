"""The state that all panels share, and the user's actions on it. Panels never call each other."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from PySide6.QtCore import QObject, Signal

from fissure.engine.app.window.views import (
    CatalogueView,
    DroppedFiles,
    FileState,
    Overview,
    ResultView,
    RunEntry,
)
from fissure.engine.core.errors import ConsentNeeded, HeadNeeded, UserError
from fissure.engine.core.progress import Progress
from fissure.engine.jobs.method import Step
from fissure.engine.jobs.run_info import Inputs
from fissure.engine.models.info import ModelOptions
from fissure.engine.worker import Engine, ServiceCall, Task, WorkerThread
from fissure.gui.state.activities import Activities
from fissure.gui.state.damage_check import check_in_background
from fissure.gui.state.keeper import FileKeeper
from fissure.gui.state.selection import Selection
from fissure.gui.state.thumbnails import Thumbnails

_SWITCHING = "Switching"


class Workbench(QObject):
    changed = Signal()  # the catalogue, the overview, the step or the shown run
    navigated = Signal()  # a step or a run was chosen, even the one that was shown
    failed = Signal(object)  # an exception
    told = Signal(str)  # good news; an empty text takes the last message away
    warned = Signal(list)  # sentences on the project's file, the chief one first
    wrote = Signal(str, object)  # the news, and the file that it is about
    consent_needed = Signal(object, object)  # the error, and what to do again once it is given
    head_needed = Signal(object)
    photo_dropped = Signal(object)
    ask_wanted = Signal(object)  # a stored image's SetRef, a photo's path, or None to pick one
    recalled = Signal(object)  # a run whose settings are wanted in the form again
    paper_recalled = Signal(object)  # the same for a paper's run, which has a dialog
    review_wanted = Signal(str)  # a run whose doubtful images are to be gone through

    def __init__(self, parent: QObject) -> None:
        super().__init__(parent)
        self.engine = Engine(self)
        self.activities = Activities(self.engine, self)
        self.keeper = FileKeeper(self.engine.saving, self.activities, self)
        self.selection = Selection(self)
        self.thumbnails = Thumbnails(self.engine.files, self)
        self.catalogue: CatalogueView | None = None
        self.overview = Overview()
        self.step = Step.SET_UP
        self.shown_run: str | None = None
        self.cluster = ""  # the address that runs are sent to
        self.device = ""  # the one that they compute on otherwise
        self._swapping = False  # the overview is still that of the project that is going
        self._brought = DroppedFiles()
        self.activities.changed.connect(self.changed)
        self.failed.connect(self.keeper.note_error)
        for worker in self.engine.workers:
            worker.unhandled.connect(self.failed)
        self.engine.files.submit(Task(lambda s: s.browser.catalogue(), self._loaded))

    def _loaded(self, catalogue: CatalogueView) -> None:
        self.catalogue = catalogue
        self.changed.emit()

    def step_of(self, run: RunEntry) -> Step:
        method = self.catalogue.method(run.info.method) if self.catalogue else None
        return method.step if method else Step.SET_UP

    def state_of(self, run: RunEntry) -> str:
        """One of complete, running, waiting, stopped and failed."""
        if run.info.complete:
            return "complete"
        activity = self.activities.of_run(run.info.id) or self.activities.of_run(run.info.parent)
        if activity:
            return "running" if activity is self.activities.all[0] else "waiting"
        return "failed" if run.info.state == "failed" else "stopped"

    def refresh(self, then: Callable[[], None] = lambda: None) -> None:
        def show(answer: tuple[Overview, FileState]) -> None:
            self.overview, file = answer
            then()
            self.keeper.note(file)
            self.changed.emit()
            if file.warnings:
                self.warned.emit(list(file.warnings))

        def failed(error: Exception) -> None:
            if self._swapping:  # a project that cannot be shown is closed again
                release = Task(lambda s: s.session.release(), lambda _: self.refresh(then))
                self.engine.files.submit(release)
            self.failed.emit(error)

        task = Task(lambda s: (s.browser.overview(), s.session.file_state()), show, failed)
        self.engine.files.submit(task)
        self._load_view()

    def _load_view(self) -> None:
        def show(view: ResultView) -> None:
            if view.entry.info.id == self.shown_run:
                self.selection.show(view)

        if run := self.shown_run:
            self.engine.files.submit(Task(lambda s: s.browser.run_view(run), show))

    def _own_runs(self) -> list[RunEntry]:
        """The runs on the chosen model and images, without child runs."""
        overview = self.overview
        return [
            run
            for run in overview.runs
            if not run.info.parent and run.info.inputs.model in (None, *overview.equivalent_models)
            if run.info.inputs.data == overview.chosen.data
        ]

    def go_to(self, step: Step) -> None:
        """Show a step with its latest run."""
        runs = [run.info.id for run in self._own_runs() if self.step_of(run) == step]
        latest = runs[-1] if runs else None
        self._show(step, self.overview.clean_run if step == Step.SET_UP else latest)

    def show_run(self, id: str) -> None:
        if run := self.overview.run(id):
            self._show(self.step_of(run), id)

    def show_nothing(self) -> None:
        self._show(self.step, None)

    def _show(self, step: Step, run: str | None) -> None:
        if run != self.shown_run and not self._swapping:
            self.shown_run = run
            self.selection.show(None)
            self._load_view()
        self.step = step
        self.navigated.emit()
        self.changed.emit()

    def perform(
        self,
        worker: WorkerThread,
        title: str,
        call: ServiceCall,
        done: Callable[[Any], None] | None = None,
    ) -> None:
        """A task that shows in the status bar, and is tried again if it needed consent."""
        self.told.emit("")
        again = partial(self.perform, worker, title, call, done)
        self.activities.add(worker, title, Task(call, done, partial(self.fail, again)))

    def fail(self, again: Callable[[], None], error: Exception) -> None:
        if isinstance(error, ConsentNeeded):
            self.consent_needed.emit(error, again)
        elif isinstance(error, HeadNeeded):
            self.head_needed.emit(error)
        else:
            self.failed.emit(error)

    def start(
        self, method: str, settings: Mapping[str, object], given: Inputs, seed: int = 0
    ) -> None:
        def started(run: str) -> None:
            if not self.activities.locked:  # or it stays in its project, ready to be resumed
                self.keeper.save()
                self.resume(run, method)
                self.refresh(partial(self.show_run, run))

        self.told.emit("")
        self.engine.files.submit(
            Task(lambda s: s.session.start(method, settings, given, seed), started)
        )

    def resume(self, run: str, method: str) -> None:
        def progressed(progress: Progress) -> None:
            # Not while the last refresh is still on its way, or they would pile up.
            if progress.refreshed and len(self.engine.files.tasks) < 2:
                self.refresh()

        def ended() -> None:
            self.keeper.save()
            self.refresh()

        if self.activities.of_run(run) or self.activities.locked:
            return
        known = self.catalogue.method(method) if self.catalogue else None
        failed = partial(self.fail, partial(self.resume, run, method))
        task = Task(lambda s: s.session.execute(run), None, failed, progressed, ended)
        self.activities.add(self.engine.jobs, known.title if known else method, task, run)

    def compute_on(self, address: str) -> None:
        def connected(_: None) -> None:
            self.cluster = address
            self.changed.emit()

        title = "Connecting to the cluster" if address else "Leaving the cluster"
        self.perform(self.engine.jobs, title, lambda s: s.session.compute_on(address), connected)

    def score(self) -> None:
        """Show the clean accuracy of the chosen model, and measure it if that has not been done."""
        if self.activities.locked:
            return
        self.go_to(Step.SET_UP)
        if self.catalogue and self.overview.can_score and self.overview.clean_run is None:
            baseline = next(method for method in self.catalogue.methods if method.is_baseline)
            self.start(baseline.name, {}, Inputs())

    def change_set_up(
        self, title: str, call: ServiceCall, then: Callable[[], None] | None = None
    ) -> None:
        """Unless something else is to follow, Set up then shows the effect."""
        if self.activities.locked:
            return self.activities.when_unlocked(partial(self.change_set_up, title, call, then))
        ahead = [activity.title for activity in self.activities.all if activity.run]
        self.perform(self.engine.jobs, title, call, lambda _: self.refresh(then or self.score))
        if ahead:
            self.told.emit(f"“{title}” waits until {ahead[-1]} has finished, or is stopped.")

    def change_settings(
        self,
        options: ModelOptions,
        applied: Callable[[], None] = lambda: None,
        refused: Callable[[UserError], None] | None = None,
    ) -> None:
        asked_at = self.step

        def show_effect() -> None:
            if self.step == asked_at:  # they may have waited for a run, while the user went on
                self.score()

        def done(_: None) -> None:
            applied()
            self.refresh(show_effect)

        def failed(error: Exception) -> None:
            if refused and type(error) is UserError:
                return refused(error)
            self.fail(partial(self.change_settings, options, applied, refused), error)

        task = Task(lambda s: s.setup.change_settings(options), done, failed)
        self.activities.add(self.engine.jobs, "Applying the settings", task)

    def choose(self, **ids: str) -> None:
        for activity in self.activities.all:
            if activity.title == _SWITCHING:  # only the last choice counts
                activity.task.stop()
        if any(getattr(self.overview.chosen, kind) != id for kind, id in ids.items()):
            self.change_set_up(_SWITCHING, lambda s: s.setup.choose(**ids))
        else:
            self.go_to(Step.SET_UP)

    def work_with(self, model: str | None, data: str | None, then: Callable[[], None]) -> None:
        """Goes on once these are chosen, as they were for an earlier run. None leaves one as is."""
        overview = self.overview
        wanted = {"model": overview.latest.get(model or ""), "data": data}
        ids = {k: id for k, id in wanted.items() if id and id != getattr(overview.chosen, k)}
        if not ids:
            return then()

        def switched() -> None:
            self.changed.emit()  # forms must know of the switch before they are filled in
            then()
            self.told.emit(f"You are now working with {self.overview.subject}.")

        self.change_set_up(_SWITCHING, lambda s: s.setup.choose(**ids), switched)

    def drop(self, paths: Sequence[Path]) -> None:
        self.perform(
            self.engine.files, "Looking at the files", lambda s: s.sort_dropped(paths), self.bring
        )

    def bring_model(self, paths: Sequence[Path]) -> None:
        self.perform(
            self.engine.files, "Looking at the files", lambda s: s.sort_as_model(paths), self.bring
        )

    def bring(self, dropped: DroppedFiles) -> None:
        one_photo = dropped.pictures and dropped == DroppedFiles(pictures=dropped.pictures[:1])
        if self.activities.locked:
            self.activities.when_unlocked(partial(self.bring, dropped))
        elif dropped.project:
            self.open(dropped.project, partial(self.bring, replace(dropped, project=None)))
        elif self.overview.model and one_photo:
            self.photo_dropped.emit(dropped.pictures[0])
        elif dropped != DroppedFiles():
            self._brought = dropped
            self.change_set_up("Setting up", lambda s: s.setup.bring(dropped))

    def use_head(self, head: str) -> None:
        self.bring(replace(self._brought, head=head))

    def try_demo(self, *, photos: bool) -> None:
        self.close_project(
            partial(
                self.change_set_up, "Setting up the demo", lambda s: s.setup.demo(photos=photos)
            )
        )

    def open(self, path: Path, then: Callable[[], None] = lambda: None) -> None:
        self._swap(f"Opening {path.name}", lambda s: s.open_project(path), then, path)

    def close_project(self, then: Callable[[], None] = lambda: None) -> None:
        self._swap("Saving", lambda s: s.close_project(), then)

    def _swap(
        self, title: str, call: ServiceCall, then: Callable[[], None], opening: Path | None = None
    ) -> None:
        if self.activities.locked:
            return self.activities.when_unlocked(partial(self._swap, title, call, then, opening))
        succeeded = False

        def done(_: None) -> None:
            nonlocal succeeded
            succeeded = True

        def arrived() -> None:
            self._swapping = False
            self.go_to(Step.SET_UP)
            for run in self._own_runs()[-1:]:
                self.show_run(run.info.id)
            self.activities.unlock()
            if succeeded:
                then()
            if opening and self.overview.path == opening.resolve():  # even if only for reading
                check_in_background(self.engine, self.activities, opening, self.failed.emit)

        self._show(self.step, None)  # nothing may ask the next project for this one's images
        self._swapping = True
        if opening:
            self.keeper.forget_damage(opening.resolve())
        self.thumbnails.clear()
        self.told.emit("")
        self.activities.add_alone(title, Task(call, done, ended=lambda: self.refresh(arrived)))

    def save(self, path: Path | None = None) -> None:
        """A copy is made while nothing runs. What was running then goes on in the copy."""
        interrupted = [run for run in self.overview.runs if self.activities.of_run(run.info.id)]

        def saved(_: None) -> None:
            self.refresh(lambda: self.told.emit(f"Saved as {self.overview.path}."))

        def go_on() -> None:
            self.activities.unlock()
            for run in interrupted:
                self.resume(run.info.id, run.info.method)

        if path:
            task = Task(lambda s: s.session.save(path), saved, ended=go_on)
            self.activities.add_alone("Saving", task)
        else:
            self.perform(self.engine.saving, "Saving", lambda s: s.session.save(), saved)

    def verify(self) -> None:
        if path := self.overview.path:
            self.perform(
                self.engine.saving,
                "Checking",
                lambda s: s.verify(path),
                lambda found: self.told.emit(found.text),
            )

    def rescue(self, damaged: Path, target: Path) -> None:
        """Save what is sound of a project under another name, and go on in that."""

        def saved(losses: list[str]) -> None:
            news = f"What is sound of {damaged.name} is saved as {target.name}."
            self.open(target, lambda: self.warned.emit([news, *(losses or ["Nothing is lost."])]))

        title = "Saving what is sound"
        self.perform(self.engine.saving, title, lambda s: s.save_sound_part(damaged, target), saved)
