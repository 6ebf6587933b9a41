"""Renaming, annotating, repeating and deleting what the project holds, with undo."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace
from PySide6.QtCore import QObject, Qt
from PySide6.QtGui import QAction, QKeySequence
from PySide6.QtWidgets import QWidget

from fissure.engine.errors import UserError
from fissure.engine.jobs import Step
from fissure.engine.runs import Label, run_key
from fissure.engine.views import RunEntry
from fissure.engine.worker import Task
from fissure.gui import dialogs
from fissure.gui.widgets import literal
from fissure.gui.workbench import Workbench

if TYPE_CHECKING:
    from fissure.gui.workbench import Call


class Editor(QObject):
    """`selected` gives the runs that the actions apply to."""

    def __init__(
        self, bench: Workbench, selected: Callable[[], list[str]], parent: QWidget
    ) -> None:
        super().__init__(parent)
        self._bench, self._selected, self._parent = bench, selected, parent
        self._history: list[tuple[str, Call]] = []  # what was done, and what takes it back
        self._path = bench.overview.path
        self.undo = self._action("&Undo", QKeySequence.StandardKey.Undo, self._undo)
        self.again = self._action("Run &again with changes", "Ctrl+R", self._again)
        self.rename = self._action("&Rename…", "F2", partial(self._relabel, "name"))
        self.annotate = self._action("Write a &note…", "", partial(self._relabel, "note"))
        self.delete = self._action("&Delete", QKeySequence.StandardKey.Delete, self._delete)
        self.delete.setShortcutContext(Qt.ShortcutContext.WidgetShortcut)  # of the list of runs
        self.run_actions = [self.again, self.rename, self.annotate, self.delete]
        bench.changed.connect(self._update)
        self._update()

    def _action(self, text: str, keys: Any, do: Callable[[], None]) -> QAction:
        action = QAction(text, self)
        action.setShortcut(QKeySequence(keys))
        action.triggered.connect(lambda: do())
        return action

    @property
    def _run(self) -> RunEntry | None:
        return self._bench.overview.run(self._bench.shown_run)

    def _update(self) -> None:
        if self._bench.overview.path != self._path:
            self._path, self._history = self._bench.overview.path, []
        self.undo.setEnabled(bool(self._history))
        self.undo.setText("&Undo" + (literal(f" {self._history[-1][0]}") if self._history else ""))
        for action in self.run_actions:
            action.setEnabled(self._run is not None)
            action.setToolTip("" if self._run else "Select a run first.")
        self.again.setEnabled(bool(self._run and self._bench.step_of(self._run) != Step.SET_UP))

    def _again(self) -> None:
        if run := self._run:
            self._bench.recalled.emit(run.info)
            self._bench.told.emit(f"The settings of run {run.info.id} are in the form above.")

    def _relabel(self, part: str) -> None:
        if run := self._run:
            self.ask_for_label(run_key(run.info.id), run.label, part)

    def ask_for_label(self, entry: str, old: Label, part: str) -> None:
        def store(text: str) -> None:
            new = replace(old, **{part: text})
            self._do(
                lambda s: s.keeper.set_label(entry, new),
                lambda _: (f"the {part}", lambda s: s.keeper.set_label(entry, old)),
            )

        title, question = {
            "name": ("Rename", "A name of your own. Leave it empty for the usual one."),
            "note": ("Note", "It is shown with the results, and goes into reports."),
        }[part]
        dialogs.ask_text(
            self._parent, title, question, getattr(old, part), store, long=part == "note"
        )

    def _delete(self) -> None:
        bench, runs = self._bench, self._selected()
        if any(activity.run for activity in bench.activities.all):
            error = UserError("Runs cannot be deleted while one is going.", "Wait, or stop it.")
            return bench.failed.emit(error)

        def deleted(entries: list[str]) -> tuple[str, Call]:
            which = f"run {runs[0]}" if len(runs) == 1 else f"{len(runs)} runs"
            bench.told.emit(f"Deleted {which}. Edit > Undo works until the project is closed.")
            bench.show_nothing()
            return f"deleting {which}", lambda s: s.keeper.restore(entries)

        if runs:
            self._do(lambda s: s.keeper.delete_runs(runs), deleted)

    def _do(self, call: Call, remember: Callable[[Any], tuple[str, Call]]) -> None:
        def done(answer: Any) -> None:
            self._history.append(remember(answer))
            self._bench.refresh()

        self._bench.engine.files.submit(Task(call, done))

    def _undo(self) -> None:
        if self._history:
            self._bench.told.emit("")
            back = Task(self._history.pop()[1], lambda _: self._bench.refresh())
            self._bench.engine.files.submit(back)
