"""The three columns of an open project: steps, the selected run, and the inspector."""

from functools import partial

from PySide6.QtCore import QByteArray, QEvent, Qt
from PySide6.QtGui import QKeyEvent
from PySide6.QtWidgets import QSplitter, QStackedWidget, QWidget
from shiboken6 import isValid

from fissure.engine.jobs.method import Step
from fissure.engine.results.blocks import NextStep
from fissure.gui.common.page import Page
from fissure.gui.common.widgets import column, holder, row
from fissure.gui.gallery.panel import GalleryPanel
from fissure.gui.inspector.panel import Inspector
from fissure.gui.methods.panel import MethodPanel
from fissure.gui.results.board import ResultBoard
from fissure.gui.results.exporting import Exporter
from fissure.gui.results.placeholder import Placeholder
from fissure.gui.results.run_bar import RunBar
from fissure.gui.setup.adding import AddMenus
from fissure.gui.setup.panel import SetupPanel
from fissure.gui.shell.divider import Divider
from fissure.gui.shell.sidebar import Sidebar
from fissure.gui.state.current_image import CurrentImage
from fissure.gui.state.workbench import Workbench
from fissure.gui.viewer.page import Viewer


def _add_columns(splitter: QSplitter, columns: dict[QWidget, tuple[int, int]]) -> None:
    for panel, (least_width, stretch) in columns.items():
        panel.setMinimumWidth(least_width)
        splitter.addWidget(panel)
        splitter.setStretchFactor(splitter.indexOf(panel), stretch)


class WorkspacePage(QSplitter):
    def __init__(self, bench: Workbench, adder: AddMenus, exporter: Exporter) -> None:
        super().__init__(handleWidth=1, childrenCollapsible=False)
        self._bench = bench
        self.sidebar = Sidebar(bench)
        self.method_panel = MethodPanel(bench)
        self.setup = SetupPanel(bench, adder)
        self.run_bar = RunBar(bench, exporter)
        self.board = ResultBoard(bench.selection, bench.thumbnails, exporter.chart)
        self.gallery = GalleryPanel(bench.selection, bench.thumbnails)
        image = CurrentImage(bench, self)
        self.inspector, self.viewer = Inspector(bench.selection, image), Viewer(bench, image)

        self.placeholder = Placeholder(bench)
        self._results = QStackedWidget()
        self._results.addWidget(self.board)
        self._results.addWidget(self.placeholder)
        beside = row(self.setup, column(self.run_bar, self._results, gap=0), gap=0)
        beside.setStretch(0, 2)
        beside.setStretch(1, 3)
        upper = column(self.method_panel, beside, gap=0, grow=beside)
        self.divider = Divider(holder(upper), self.board.area.verticalScrollBar(), self.gallery)
        self._usual = QSplitter(handleWidth=1, childrenCollapsible=False)
        _add_columns(self._usual, {self.divider: (560, 1), self.inspector: (270, 0)})
        self._pages = QStackedWidget()
        self._pages.addWidget(self._usual)
        self._add_page(self.viewer)
        self._covers: list[tuple[Page, QWidget | None]] = []  # each with what had the keyboard
        _add_columns(self, {self.sidebar: (150, 0), self._pages: (560, 1)})
        self._splitters = (self, self._usual)
        self.reset_layout()
        self._shown_run: str | None = None
        self.run_bar.images.toggled.connect(self._update)
        bench.selection.current_changed.connect(self._open_gallery)
        self.board.step_taken.connect(self._take_step)
        bench.changed.connect(self._update)
        self.method_panel.checked.connect(self._update)
        bench.selection.view_changed.connect(self._update)
        bench.navigated.connect(self._uncover_all)
        bench.selection.enlarge_wanted.connect(lambda: self.cover(self.viewer))

    @property
    def covered_by(self) -> Page | None:
        return self._covers[-1][0] if self._covers else None

    def cover(self, page: Page) -> None:
        """Give a page all but the sidebar, until Esc, Back, or the choice of a step or a run."""
        if self._pages.indexOf(page) < 0:
            self._add_page(page)
        if page is not self.covered_by:
            self._covers = [cover for cover in self._covers if cover[0] is not page]
            self._covers.append((page, self.focusWidget()))
            self._pages.setCurrentWidget(page)
            page.setFocus()

    def _add_page(self, page: Page) -> None:
        self._pages.addWidget(page)
        page.left.connect(self.uncover)

    def uncover(self) -> None:
        """Go back to what the page covered, which may be another page."""
        if self._covers:
            _, focused = self._covers.pop()
            self._pages.setCurrentWidget(self.covered_by or self._usual)
            if focused and isValid(focused) and focused.isVisible():
                focused.setFocus()

    def _uncover_all(self) -> None:
        self._covers.clear()
        self.gallery.expand.setChecked(False)
        self._pages.setCurrentWidget(self._usual)

    def event(self, event: QEvent) -> bool:
        if isinstance(event, QKeyEvent) and event.key() == Qt.Key.Key_Escape and self._covers:
            if event.type() == QEvent.Type.KeyPress:
                self.uncover()
            event.accept()  # which also keeps it from the menu's shortcut
            return True
        return super().event(event)

    def keyPressEvent(self, event: QKeyEvent) -> None:
        """Space, where nothing else has a use for it, enlarges the image in the inspector."""
        is_space = event.key() == Qt.Key.Key_Space and not event.isAutoRepeat()
        if is_space and self.inspector.isVisible():
            self._bench.selection.enlarge()
        else:
            super().keyPressEvent(event)

    def reset_layout(self) -> None:
        for splitter, sizes in zip(self._splitters, ([184, 1181], [900, 280]), strict=True):
            splitter.setSizes(sizes)
        self.divider.dragged_to = 0
        self.divider.start_afresh()

    def saved_layout(self) -> list[QByteArray]:
        return [splitter.saveState() for splitter in self._splitters]

    def restore_layout(self, parts: list[QByteArray]) -> None:
        if len(parts) == len(self._splitters):  # or it is of another arrangement
            for splitter, part in zip(self._splitters, parts, strict=True):
                splitter.restoreState(part)

    def restyle(self) -> None:
        self.sidebar.restyle()
        self.board.rebuild()
        self.gallery.restyle()
        self.inspector.restyle()
        for page in self._pages.findChildren(Page):
            page.restyle()
        self._update()

    def _take_step(self, step: NextStep) -> None:
        bench = self._bench
        run = bench.overview.run(bench.shown_run)
        if run is None:
            return
        if step.review:
            bench.review_wanted.emit(run.info.id)
        elif step.report:
            self.run_bar.report.click()
        elif step.method:
            inputs, made = run.info.inputs, run.model_made
            model, other = (made, inputs.model) if step.on_new_model else (inputs.model, made)
            propose = partial(self.method_panel.propose, step.method, step.settings, other)
            bench.work_with(model, inputs.data, propose)

    def _open_gallery(self) -> None:
        if self._bench.selection.current is not None:
            self.run_bar.images.setChecked(True)
        self.divider.place_again()

    def _update(self) -> None:
        bench, view = self._bench, self._bench.selection.view
        setting_up, run = bench.step == Step.SET_UP, bench.overview.run(bench.shown_run)
        # The cards describe what is chosen now, and must not stand beside another model's score.
        self.setup.setVisible(setting_up and bench.shown_run in (None, bench.overview.clean_run))
        self.method_panel.setVisible(not setting_up)
        imageless = view and not view.result.sets
        if bench.shown_run != self._shown_run:
            self._shown_run = bench.shown_run
            self.run_bar.images.setChecked(False)
            self.divider.start_afresh()
        # Set up and an audit's answers need the whole height, until the reader asks for images.
        tall = setting_up or (view and view.has_scenarios)
        put_away = tall and not self.run_bar.images.isChecked()
        self.gallery.setVisible(run is not None and not imageless and not put_away)
        self._results.setCurrentIndex(0 if view and view.result.blocks else 1)
        self.divider.check()
        panel = self.method_panel
        if run:
            self.placeholder.for_run(run)
        elif setting_up:
            self.placeholder.for_set_up()
        elif panel.method:
            start = panel.run_button
            self.placeholder.for_method(panel.method, start.text(), ready=start.isEnabled())
