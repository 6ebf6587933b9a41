"""What the model makes of the selection's current image. The inspector and the viewer share it."""

from dataclasses import replace
from typing import TYPE_CHECKING

from PySide6.QtCore import QObject, Signal

from fissure.engine.app.window.views import Inspection
from fissure.engine.worker import Task
from fissure.gui.state.workbench import Workbench

if TYPE_CHECKING:
    from fissure.engine.jobs.review_marks import Mark


class CurrentImage(QObject):
    changed = Signal()  # another one has arrived, or there is none any more
    marked = Signal()

    def __init__(self, bench: Workbench, parent: QObject) -> None:
        super().__init__(parent)
        self._bench = bench
        self.shown: Inspection | None = None  # stays until the next arrives, so nothing flickers
        self._task: Task | None = None
        bench.selection.current_changed.connect(self._fetch)

    @property
    def loading(self) -> bool:
        return self._task is not None

    def _fetch(self) -> None:
        def failed(error: Exception) -> None:
            self._show(None)
            self._bench.fail(self._fetch, error)

        def ended() -> None:
            if self._task is task:
                self._task = None

        view, id = self._bench.selection.view, self._bench.selection.current
        if self._task:
            self._task.abandon()
        if view is None or id is None:
            self._task = None
            return self._show(None)
        image = view.locate(id)
        task = Task(lambda s: s.inspection.stored(image), self._show, failed, ended=ended)
        self._task = self._bench.engine.inspection.submit(task)

    def _show(self, shown: Inspection | None) -> None:
        self.shown = shown
        self.changed.emit()

    def ask(self) -> None:
        if self.shown:
            self._bench.ask_wanted.emit(self.shown.focus.image)

    def mark(self, mark: "Mark | None") -> None:
        bench = self._bench
        if self.shown and (run := bench.shown_run):
            image, self.shown = self.shown.focus.image, replace(self.shown, mark=mark or "")
            task = Task(lambda s: s.browser.mark(run, image, mark), lambda _: bench.refresh())
            bench.engine.files.submit(task)
            self.marked.emit()
