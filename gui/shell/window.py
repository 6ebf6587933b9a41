"""The main window. It assembles the panels, takes drops, and closes in good order."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from PySide6.QtCore import QMargins, QSize, Qt, QTimer
from PySide6.QtGui import (
    QCloseEvent,
    QDragEnterEvent,
    QDragLeaveEvent,
    QDropEvent,
    QGuiApplication,
    QIcon,
)
from PySide6.QtWidgets import QMainWindow, QStackedWidget

from fissure import resources
from fissure.engine.app.window.views import DroppedFiles
from fissure.engine.core.errors import ConsentNeeded, DamagedProject, UserError
from fissure.engine.core.files import unused_path
from fissure.engine.worker import Task
from fissure.gui.ask.opener import AskOpener, local_files
from fissure.gui.common import dialogs, theme
from fissure.gui.common.widgets import column, holder, restyle
from fissure.gui.results.editing import Editor
from fissure.gui.results.exporting import Exporter
from fissure.gui.review.opener import ReviewOpener
from fissure.gui.setup.adding import AddMenus
from fissure.gui.shell.banner import Banner
from fissure.gui.shell.menus import add_menus
from fissure.gui.shell.start_page import StartPage
from fissure.gui.shell.status_bar import StatusBar
from fissure.gui.shell.workspace import WorkspacePage
from fissure.gui.state.preferences import Preferences
from fissure.gui.state.workbench import Workbench

_NOT_SAVED = "The project could not be saved."

_FRAME = QMargins(8, 32, 8, 8)  # room for the title bar, whose size is not known until it is shown


class MainWindow(QMainWindow):
    def __init__(self) -> None:
        super().__init__()
        self.setAcceptDrops(True)
        self.setWindowIcon(QIcon(str(resources.ICON)))
        self.preferences = Preferences()
        theme.apply(self.preferences.theme)
        self.bench = bench = Workbench(self)
        self.adder, self.exporter = AddMenus(bench, self), Exporter(bench, self)
        self.status = StatusBar(bench)
        self.start_page = StartPage(bench, self.adder, self.preferences)
        self.workspace = WorkspacePage(bench, self.adder, self.exporter)
        self.editor = Editor(bench, self.workspace.sidebar.selected_runs, self)
        ask_for_audit = partial(self.workspace.method_panel.propose, "audit", {})
        self.review = ReviewOpener(bench, ask_for_audit, self)
        self.ask = AskOpener(bench, self.workspace, self.exporter, self)
        self.workspace.run_bar.edit_menu.addActions(self.editor.run_actions)
        self.workspace.restore_layout(self.preferences.layout)
        self._pages = QStackedWidget()
        self._pages.addWidget(self.start_page)
        self._pages.addWidget(self.workspace)
        content = column(self._pages, gap=0, grow=self._pages)
        self.setCentralWidget(holder(content))
        self.banner = Banner(content, self.status)
        self.setStatusBar(self.status)
        add_menus(self)
        self._path: Path | None = None
        self._closing = self._closed = self._save_failed = False
        bench.changed.connect(self._follow_project)
        bench.failed.connect(self.banner.show_error)
        bench.told.connect(self.banner.tell)
        bench.wrote.connect(self.banner.tell)
        bench.warned.connect(self.banner.warn)
        self.banner.rescue_wanted.connect(self._rescue)
        bench.consent_needed.connect(self._ask_consent)
        bench.head_needed.connect(lambda request: dialogs.ask_head(self, request, bench.use_head))
        QGuiApplication.styleHints().colorSchemeChanged.connect(self._restyle)
        self.setWindowTitle("Fissure")
        self._take_place()

    def _take_place(self) -> None:
        """As it was left, but within the screen. Qt's own check leaves no room for the frame."""
        remembered = self.restoreGeometry(self.preferences.geometry)
        room = self.screen().availableGeometry().marginsRemoved(_FRAME)
        if not remembered:
            return self.resize(room.size().boundedTo(QSize(1500, 940)))
        state, place = self.windowState(), self.geometry()
        place.setSize(place.size().boundedTo(room.size()))
        place.moveLeft(max(room.left(), min(place.left(), room.right() + 1 - place.width())))
        place.moveTop(max(room.top(), min(place.top(), room.bottom() + 1 - place.height())))
        self.setGeometry(place)
        self.setWindowState(state)  # which a new geometry would end

    @property
    def has_work(self) -> bool:
        return bool(self.bench.overview.path or self.bench.overview.waiting_model)

    def set_theme(self, choice: str) -> None:
        self.preferences.theme = choice
        self._restyle()

    def _restyle(self) -> None:
        theme.apply(self.preferences.theme)
        self.workspace.restyle()

    def _follow_project(self) -> None:
        overview = self.bench.overview
        self._pages.setCurrentWidget(self.workspace if self.has_work else self.start_page)
        for part in (self._pages, self.menuBar()):
            part.setEnabled(not self.bench.activities.locked)
        if overview.path != self._path:
            self._path = overview.path
            self.setWindowTitle(f"{overview.path.stem} – Fissure" if overview.path else "Fissure")
            if overview.path:
                self.preferences.remember(overview.path)

    def _rescue(self, damaged: Path) -> None:
        suggestion = unused_path(damaged.with_stem(f"{damaged.stem} rescued"))
        if target := dialogs.file_to_write(
            self, "Save what is sound", suggestion, {".h5": "Project"}
        ):
            self.bench.rescue(damaged, target)

    def _ask_consent(self, request: ConsentNeeded, again: Callable[[], None]) -> None:
        task = Task(lambda s: s.grant_consent(request.sha256), lambda _: again())
        dialogs.ask_consent(
            self,
            request,
            lambda: self.bench.engine.files.submit(task),
            lambda: self.banner.tell(f"{request.name} was not run, and nothing was added."),
        )

    def dragEnterEvent(self, event: QDragEnterEvent) -> None:
        if local_files(event.mimeData()) or event.mimeData().hasImage():
            event.acceptProposedAction()
            restyle(self.start_page.target, "active", True)

    def dragLeaveEvent(self, event: QDragLeaveEvent) -> None:
        restyle(self.start_page.target, "active", False)

    def dropEvent(self, event: QDropEvent) -> None:
        restyle(self.start_page.target, "active", False)
        paths = local_files(event.mimeData())
        event.setDropAction(Qt.DropAction.CopyAction)  # after a move, the source would delete them
        event.accept()
        card = self.workspace.setup.training
        if not paths:  # a picture dragged out of a browser, say
            self.ask.take(event.mimeData())
        elif card.visibleRegion().contains(card.mapFrom(self, event.position().toPoint())):
            self.bench.bring(DroppedFiles(train_data=paths[0]))
        else:
            self.ask.drop(paths)

    def closeEvent(self, event: QCloseEvent) -> None:
        """Stop what runs, save with progress on show, and only then really close."""
        if self._closed or self._save_failed or not (self._path or self.bench.activities.all):
            self.preferences.geometry = self.saveGeometry()
            self.preferences.layout = self.workspace.saved_layout()
            self.bench.engine.shut_down()
            return event.accept()
        event.ignore()
        if not self._closing:
            self._closing = True
            self.bench.activities.when_unlocked(self._save_and_close)

    def _save_and_close(self) -> None:
        def close() -> None:
            self._closing = False
            if self._save_failed:
                self.bench.activities.unlock()
            else:
                self._closed = True
                self.close()

        def failed(error: Exception) -> None:
            self._save_failed = True
            if isinstance(error, DamagedProject):
                return self.banner.show_error(error)
            cause = error.cause if isinstance(error, UserError) else _NOT_SAVED
            fix = "Your work is safe in a folder beside the project. Use Save as, or close again."
            self.banner.show_error(UserError(cause, fix))

        # Stop skips the saving, which is safe; so the window closes however the task ends.
        task = Task(
            lambda s: s.session.save_for_good(),
            failed=failed,
            ended=lambda: QTimer.singleShot(0, self, close),
        )
        self.bench.activities.add_alone("Saving", task)
