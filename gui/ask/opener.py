"""The ways to the screen that asks about one image: menus, the clipboard, drops, other panels."""

from functools import partial
from pathlib import Path

import numpy as np
from PySide6.QtCore import QMimeData, QObject
from PySide6.QtGui import QAction, QGuiApplication, QImage, QKeySequence
from PySide6.QtWidgets import QWidget

from fissure.engine.app.window.ask_views import KeptTry, KnownImage, Origin
from fissure.engine.app.window.views import DroppedFiles
from fissure.engine.jobs.method import Step
from fissure.engine.methods.ask.state import METHOD
from fissure.gui.ask.screen import AskScreen
from fissure.gui.common import dialogs
from fissure.gui.common.widgets import disable
from fissure.gui.results.exporting import Exporter
from fissure.gui.shell.workspace import WorkspacePage
from fissure.gui.state.workbench import Workbench


def local_files(mime: QMimeData) -> list[Path]:
    return [Path(url.toLocalFile()) for url in mime.urls() if url.isLocalFile()]


def _pixels(image: QImage) -> np.ndarray:
    image = image.convertToFormat(QImage.Format.Format_RGBA8888)
    return np.array(image.constBits(), np.uint8).reshape(image.height(), image.width(), 4)


class AskOpener(QObject):
    def __init__(
        self, bench: Workbench, workspace: WorkspacePage, exporter: Exporter, window: QWidget
    ) -> None:
        super().__init__(window)
        self._bench, self._workspace, self._window = bench, workspace, window
        self.ask = QAction("&Ask about one image", self, shortcut=QKeySequence("Ctrl+T"))
        self.choose = QAction("&Choose a photo…", self)
        self.paste = QAction("&Paste a photo", self)
        self.paste.setShortcuts(QKeySequence.StandardKey.Paste)
        self.any = QAction("&Take one of the project's images", self)
        self.actions = (self.ask, self.choose, self.paste, self.any)
        self.ask.triggered.connect(lambda: self.open(None))
        self.choose.triggered.connect(self._choose)
        self.paste.triggered.connect(self._paste)
        self.any.triggered.connect(lambda: self.open(KnownImage()))
        self.screen = AskScreen(bench, self.actions[1:])
        self.screen.setParent(window)
        self.screen.hide()
        self.screen.step_taken.connect(workspace.board.step_taken)
        self.screen.report_wanted.connect(lambda: exporter.report(self._for_the_report()))
        for signal in (self.screen.visibility_changed, workspace.sidebar.ask.clicked):
            signal.connect(self._mark_sidebar)
        bench.ask_wanted.connect(self.open)
        bench.photo_dropped.connect(self.open)
        bench.changed.connect(self._enable)
        self._enable()

    @property
    def _obstacle(self) -> str:
        overview = self._bench.overview
        return overview.obstacles.get(METHOD, "") if overview.model else "Add a model first."

    def _enable(self) -> None:
        help = "What the model answers for one photo, and what turns that answer"
        for control in (self.ask, self.choose, self.any, self._workspace.sidebar.ask):
            disable(control, self._obstacle, help)
        self.screen.report.setVisible(bool(self._for_the_report()))

    def _mark_sidebar(self) -> None:
        self._workspace.sidebar.ask.setChecked(self.screen.isVisible())

    def open(self, origin: Origin | None) -> None:
        """With none given it takes what is selected, or else shows the screen as it was left."""
        if self._bench.activities.locked:
            return self._bench.activities.when_unlocked(partial(self.open, origin))
        if self._obstacle:
            return self._bench.warned.emit([self._obstacle])
        if origin is None and self._workspace.covered_by is not self.screen:
            origin = self._selected()
        self._workspace.cover(self.screen)
        if origin is not None:
            self.screen.open(origin)

    def drop(self, paths: list[Path]) -> None:
        """Elsewhere, several photos become the project's images. On this screen they must not."""
        bench = self._bench

        def take(dropped: DroppedFiles) -> None:
            if len(dropped.pictures) > 1 and dropped == DroppedFiles(pictures=dropped.pictures):
                dropped = DroppedFiles(pictures=dropped.pictures[:1])
                bench.told.emit("This screen takes one photo at a time, and shows the first.")
            bench.bring(dropped)

        if not self.screen.isVisible():
            return bench.drop(paths)
        title = "Looking at the files"
        bench.perform(bench.engine.files, title, lambda s: s.sort_dropped(paths), take)

    def take(self, mime: QMimeData) -> bool:
        """Asks about the picture that was pasted or dropped, if there is one."""
        image = QImage(mime.imageData()) if mime.hasImage() else QImage()
        if not image.isNull():
            self.open(_pixels(image))
        return not image.isNull()

    def _selected(self) -> Origin | None:
        selection, run = self._bench.selection, self._bench.overview.run(self._bench.shown_run)
        if selection.view and selection.current is not None:
            return selection.view.locate(selection.current)
        return KeptTry(run.info.id) if run and run.info.method == METHOD else None

    def _choose(self) -> None:
        if paths := dialogs.files_to_open(self._window, "Choose a photo"):
            self.open(paths[0])

    def _paste(self) -> None:
        """Pasting files is as dropping them."""
        mime = QGuiApplication.clipboard().mimeData()
        if mime and (paths := local_files(mime)):
            self.drop(paths)
        elif not (mime and self.take(mime)):
            self._bench.warned.emit(["There is no picture to paste. Copy one, or its file, first."])

    def _for_the_report(self) -> list[str]:
        """The tries with the chosen model, if there are any, after its latest audit."""
        bench, models = self._bench, self._bench.overview.equivalent_models
        own = [
            r for r in bench.overview.runs if r.info.inputs.model in models and not r.info.parent
        ]
        tries = [run.info.id for run in own if run.info.method == METHOD]
        audits = [run.info.id for run in own if run.verdict and bench.step_of(run) == Step.AUDIT]
        return [*audits[-1:], *tries] if tries else []
