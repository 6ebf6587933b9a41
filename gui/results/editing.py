"""Renaming, annotating, repeating and deleting what the project holds, with undo."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from msgspec.structs import replace
from PySide6.QtCore import QObject, Qt
from PySide6.QtGui import QAction, QKeySequence
from PySide6.QtWidgets import QWidget

from fissure.engine.app.window.ask_views import KeptTry
from fissure.engine.app.window.views import RunEntry
from fissure.engine.core.errors import UserError
from fissure.engine.jobs.method import Step
from fissure.engine.jobs.run_info import Label, run_key
from fissure.engine.methods.ask.state import METHOD as ASK
from fissure.engine.worker import ServiceCall, Task
from fissure.gui.common import dialogs
from fissure.gui.common.widgets import disable, literal
from fissure.gui.state.workbench import Workbench


@dataclass(frozen=True)
class _UndoStep:
    words: str
    take_back: ServiceCall
    repeat: Callable[[], None]
    restores: str | None = None  # a run to show once it is taken back


class Editor(QObject):
    """`selected` gives the runs that the actions apply to."""

    def __init__(
        self, bench: Workbench, selected: Callable[[], list[str]], parent: QWidget
    ) -> None:
        super().__init__(parent)
        self._bench, self._parent = bench, parent
        self._done: list[_UndoStep] = []
        self._undone: list[_UndoStep] = []
        self._redoing = False
        self._path = bench.overview.path
        self.undo = self._action("&Undo", QKeySequence.StandardKey.Undo, self._undo)
        self.redo = self._action("Red&o", QKeySequence.StandardKey.Redo, self._redo)
        self.again = self._action("Run &again with changes", "Ctrl+R", self._again)
        self.rename = self._action("&Rename…", "F2", partial(self._relabel, "name"))
        self.annotate = self._action("Write a &note…", "", partial(self._relabel, "note"))
        self.delete = self._action(
            "&Delete", QKeySequence.StandardKey.Delete, lambda: self._delete(selected())
        )
        self.delete.setShortcutContext(Qt.ShortcutContext.WidgetShortcut)  # of the list of runs
        self.review = self._action(
            "Review the &images…", "Ctrl+I", lambda: bench.review_wanted.emit(bench.shown_run)
        )
        self.run_actions = [self.again, self.review, self.rename, self.annotate, self.delete]
        bench.changed.connect(self._update)
        self._update()

    def _action(self, text: str, keys: Any, do: Callable[[], None]) -> QAction:
        action = QAction(text, self)
        action.setIconText(action.iconText())  # Help lists it by this, whatever its text becomes
        action.setShortcut(QKeySequence(keys))
        action.triggered.connect(lambda: do())
        return action

    @property
    def _run(self) -> RunEntry | None:
        return self._bench.overview.run(self._bench.shown_run)

    def _update(self) -> None:
        if self._bench.overview.path != self._path:
            self._path, self._done, self._undone = self._bench.overview.path, [], []
        for action, verb, changes, reason in (
            (self.undo, "&Undo", self._done, "Nothing has been renamed, noted or deleted."),
            (self.redo, "Red&o", self._undone, "Nothing has been undone."),
        ):
            action.setText(f"{verb} {literal(changes[-1].words)}" if changes else verb)
            disable(action, "" if changes else reason)
        for action in self.run_actions:
            disable(action, "" if self._run else "Select a run first.")
        run = self._run
        if run and not (run.info.inputs.model and run.info.inputs.data):
            disable(self.review, "Select a run of a model on evaluation images.")
        if run and run.plan_source == "file":
            disable(self.again, "Edit the plan's file, and apply it again from the Papers menu.")
        elif (
            run
            and not run.plan_source
            and run.info.method != ASK
            and self._bench.step_of(run) == Step.SET_UP
        ):
            disable(self.again, "This run has no settings to change.")

    def _again(self) -> None:
        bench, run = self._bench, self._run
        if run is None:
            return
        if run.info.method == ASK:
            return bench.ask_wanted.emit(KeptTry(run.info.id))
        if run.plan_source == "paper":
            return bench.paper_recalled.emit(run.info)
        # What was "auto" stays so, or a step size would not follow a new ε.
        bench.recalled.emit(replace(run.info, params=run.info.params | run.info.asked))
        bench.told.emit(f"The settings of run {run.info.id} are in the form above.")

    def _relabel(self, part: str) -> None:
        if run := self._run:
            self.ask_for_label(run_key(run.info.id), run.label, part)

    def ask_for_label(self, entry: str, old: Label, part: str) -> None:
        def store(text: str) -> None:
            new = replace(old, **{part: text})
            change = _UndoStep(
                f"the {part}", lambda s: s.set_label(entry, old), partial(store, text)
            )
            self._do(lambda s: s.set_label(entry, new), lambda _: change)

        title, question = {
            "name": ("Rename", "A name of your own. Leave it empty for the usual one."),
            "note": ("Note", "It is shown with the results, and goes into reports."),
        }[part]
        dialogs.ask_text(
            self._parent, title, question, getattr(old, part), store, long=part == "note"
        )

    def _delete(self, runs: list[str]) -> None:
        bench = self._bench
        if any(activity.run for activity in bench.activities.all):
            error = UserError("Runs cannot be deleted while one is going.", "Wait, or stop it.")
            return bench.failed.emit(error)

        def deleted(entries: list[str]) -> _UndoStep:
            which = f"run {runs[0]}" if len(runs) == 1 else f"{len(runs)} runs"
            bench.told.emit(f"Deleted {which}. Edit > Undo works until the project is closed.")
            bench.show_nothing()
            repeat = partial(self._delete, runs)
            words = f"deleting {which}"
            return _UndoStep(words, lambda s: s.restore(entries), repeat, runs[0])

        if runs:
            self._do(lambda s: s.delete_runs(runs), deleted)

    def _do(self, call: ServiceCall, remember: Callable[[Any], _UndoStep]) -> None:
        still_undone = self._undone[:-1] if self._redoing else []

        def done(answer: Any) -> None:
            self._done.append(remember(answer))
            self._undone = still_undone
            self._bench.refresh()

        self._bench.engine.files.submit(Task(call, done))

    def _undo(self) -> None:
        def show() -> None:
            if change.restores:
                bench.show_run(change.restores)

        bench = self._bench
        if self._done:
            bench.told.emit("")
            self._undone.append(change := self._done.pop())
            bench.engine.files.submit(Task(change.take_back, lambda _: bench.refresh(show)))

    def _redo(self) -> None:
        if self._undone:
            self._redoing = True
            self._undone[-1].repeat()
            self._redoing = False
