"""The three columns of an open project: steps, the selected run, and the inspector."""

from PySide6.QtCore import QByteArray, Qt
from PySide6.QtWidgets import QSplitter, QStackedWidget

from fissure.engine.jobs import Step, Takes
from fissure.gui.adding import Adder, split_button
from fissure.gui.exporting import Exporter
from fissure.gui.gallery import Gallery
from fissure.gui.inspector.panel import Inspector
from fissure.gui.method_panel import MethodPanel
from fissure.gui.result_board import ResultBoard
from fissure.gui.run_bar import RunBar
from fissure.gui.setup.panel import SetupPanel
from fissure.gui.sidebar import Sidebar
from fissure.gui.theme import GAP
from fissure.gui.widgets import STRETCH, Text, button, column, holder, row
from fissure.gui.workbench import Workbench


class Workspace(QSplitter):
    def __init__(self, bench: Workbench, adder: Adder, exporter: Exporter) -> None:
        super().__init__(handleWidth=1, childrenCollapsible=False)
        self._bench = bench
        self.sidebar = Sidebar(bench)
        self.method_panel = MethodPanel(bench)
        self.setup = SetupPanel(bench, adder)
        self.run_bar = RunBar(bench, exporter)
        self.board = ResultBoard(bench.selection, bench.thumbnails, exporter.chart)
        self.gallery = Gallery(bench.selection, bench.thumbnails)
        self.inspector = Inspector(bench)

        self._hint = Text("", "muted", wrap=True)
        self._hint.setAlignment(Qt.AlignmentFlag.AlignCenter)
        self.score = button("Score the images", bench.score)
        self.split = split_button(bench)
        self._results = QStackedWidget()
        self._results.addWidget(self.board)
        self._results.addWidget(
            holder(
                column(
                    STRETCH,
                    self._hint,
                    row(STRETCH, self.score, self.split, STRETCH),
                    STRETCH,
                    margin=4 * GAP,
                )
            )
        )
        beside = row(self.setup, column(self.run_bar, self._results, gap=0), gap=0)
        beside.setStretch(0, 10)
        beside.setStretch(1, 11)
        upper = column(self.method_panel, beside, gap=0)
        upper.setStretch(1, 1)
        centre = QSplitter(Qt.Orientation.Vertical, handleWidth=1, childrenCollapsible=False)
        centre.addWidget(holder(upper))
        centre.addWidget(self.gallery)
        centre.setSizes([528, 190])
        for place, (panel, least) in enumerate(
            ((self.sidebar, 150), (centre, 560), (self.inspector, 270))
        ):
            panel.setMinimumWidth(least)
            self.addWidget(panel)
            self.setStretchFactor(place, (0, 4, 1)[place])
        self.setSizes([184, 880, 300])
        self._splitters = (self, centre)
        bench.changed.connect(self._update)
        self.method_panel.methods.activated.connect(self._update)
        bench.selection.view_changed.connect(self._update)

    def saved_layout(self) -> list[QByteArray]:
        return [splitter.saveState() for splitter in self._splitters]

    def restore_layout(self, parts: list[QByteArray]) -> None:
        for splitter, part in zip(self._splitters, parts, strict=False):
            splitter.restoreState(part)

    def restyle(self) -> None:
        self.sidebar.restyle()
        self.board.rebuild()

    def _update(self) -> None:
        bench, view = self._bench, self._bench.selection.view
        setting_up, run = bench.step == Step.SET_UP, bench.overview.run(bench.shown_run)
        # The cards describe what is chosen now, and must not stand beside another model's score.
        self.setup.setVisible(setting_up and bench.shown_run in (None, bench.overview.clean_run))
        self.method_panel.setVisible(not setting_up)
        imageless = run and run.info.complete and view and not view.result.sets
        self.gallery.setVisible(run is not None and not imageless)
        self._results.setCurrentIndex(0 if view and view.result.blocks else 1)
        ready = setting_up and run is None and "accuracy" not in bench.overview.obstacles
        self.score.setVisible(ready and not bench.activities.all)
        method = None if setting_up else self.method_panel.method
        lacks_training = method and Takes.TRAINING in method.takes and bench.overview.can_split
        self.split.setVisible(bool(lacks_training) and run is None)
        if run is not None:
            going = bench.state_of(run) in ("running", "waiting")
            hint = (
                ""
                if view is None
                else "The first results will appear in a moment."
                if going
                else "This run has no results."
            )
        elif setting_up:
            hint = "Clean accuracy and the confusion matrix appear here"
            hint += "." if ready else ", once there are a model and images."
        elif self.method_panel.run_button.isEnabled():
            hint = f"{method.about}\n\n" if method else ""
            hint += f"Press {self.method_panel.run_button.text()}. "
            hint += "Results fill in here as it goes, and you can stop at any time."
        elif lacks_training:
            hint = (
                "A model must learn from other images than it is scored on. Add training images "
                "under Set up, or split the ones that you have."
            )
        else:
            hint = "Add what is missing under Set up."
        self._hint.setText(hint)
