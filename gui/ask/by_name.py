"""Runs any method that takes one image, by the field's own name for it. Nothing is stored."""

from collections.abc import Callable
from functools import partial
from typing import Any

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QPushButton, QWidget

from fissure.engine.app.window.ask_views import LoosePicture
from fissure.engine.app.window.views import Inspection, MethodView
from fissure.engine.core.progress import Progress
from fissure.engine.jobs.method import Step
from fissure.engine.jobs.run_info import SetRef
from fissure.engine.worker import ServiceCall, Task
from fissure.gui.ask.closeup import Closeup
from fissure.gui.common.theme import GAP
from fissure.gui.common.widgets import (
    STRETCH,
    Text,
    button,
    column,
    empty,
    flow,
    holder,
    literal,
    menu_button,
    row,
    scrolled,
    tip,
)
from fissure.gui.inspector.details import Answers, Values
from fissure.gui.state.workbench import Workbench
from fissure.gui.viewer.canvas import Canvas
from fissure.gui.viewer.layers import Layers

_FINDINGS_WIDTH = 340


class ByName(QWidget):
    def __init__(self, bench: Workbench) -> None:
        super().__init__()
        self._bench = bench
        self.shown: Inspection | None = None
        self._image: SetRef | LoosePicture | None = None
        self._task: Task | None = None
        self._offered: list[MethodView] = []
        self._buttons = flow(across=GAP // 2, down=GAP // 2)
        self.buttons: dict[Step, QPushButton] = {}
        self.undo = button("Undo", self._start_again, "quiet", "Back to the image as it was")
        self._busy = Text("", "muted")
        self.pictures, self.answers, self._values = Canvas(), Answers(), Values()
        self.closeup = Closeup(bench.thumbnails)
        self._findings = holder(column(self.answers, self.closeup, self._values))
        beside = scrolled(column(self._findings, STRETCH))
        beside.setFixedWidth(_FINDINGS_WIDTH)
        tools = row(self._buttons, self._busy, self.undo, grow=self._buttons)
        tools.setAlignment(self.undo, Qt.AlignmentFlag.AlignTop)
        body = row(self.pictures, beside, gap=2 * GAP, grow=self.pictures)
        self.setLayout(column(tools, body, margin=GAP, grow=body))
        bench.changed.connect(self._offer_methods)
        self._offer_methods()
        self.show_image(None)

    def show_image(self, image: SetRef | LoosePicture | None) -> None:
        """None ends whatever is being tried."""
        self._image, self.shown = image, None
        if self._task:
            self._task.abandon()
        self.pictures.show_rows(())
        self.pictures.fit()
        self._findings.hide()
        self.undo.hide()
        if isinstance(image, LoosePicture):
            self._ask(lambda s: s.inspection.loose(image), self._ask_shown_detector)
        elif image:
            self._ask(lambda s: s.inspection.stored(image))

    def restyle(self) -> None:
        self.closeup.show_blocks(())  # plots take their colours when they are made
        if self.shown:
            self.closeup.show_blocks(self.shown.closeup)

    def _start_again(self) -> None:
        self.show_image(self._image)

    def _ask(self, call: ServiceCall, then: Callable[[], None] = lambda: None) -> None:
        def arrived(shown: Inspection) -> None:
            self._show(shown)
            then()

        def ended() -> None:
            if self._task is task:
                self._busy.clear()

        def progressed(progress: Progress) -> None:
            self._busy.setText(f"{progress.note or 'Working'}… {progress.fraction:.0%}")
            if isinstance(progress.preview, tuple) and progress.preview:
                self.closeup.show_blocks(progress.preview)

        self._busy.setText("Working…")
        failed = partial(self._bench.fail, partial(self._ask, call, then))
        self._task = task = Task(call, arrived, failed, progressed, ended)
        self._bench.engine.inspection.submit(task, supersedes="by name")

    def _show(self, shown: Inspection) -> None:
        self.shown, layers = shown, Layers.of(shown)
        self.pictures.show_rows(
            [list(filter(None, (layers.original, layers.change, layers.result)))]
        )
        self.answers.show_answers(shown)
        self.closeup.show_blocks(shown.closeup)
        self._values.show_values(shown)
        self._findings.show()

    def _ask_shown_detector(self) -> None:
        for method in self._offered:
            if self._as_in_shown_run(method) is not None:
                self._apply(method)

    def _as_in_shown_run(self, method: MethodView) -> dict[str, Any] | None:
        """A detector's settings, so that its verdict goes with the figures of that run."""
        run, shown = self._bench.overview.run(self._bench.shown_run), self.shown
        if not (run and shown and method.step == Step.DETECT and run.info.complete):
            return None
        same = run.info.method == method.name and run.info.inputs.model == shown.focus.inputs.model
        return run.info.params if same else None

    def _offer_methods(self) -> None:
        catalogue, obstacles = self._bench.catalogue, self._bench.overview.obstacles
        known = catalogue.methods if catalogue else ()
        methods = [m for m in known if m.on_one_image and m.name not in obstacles]
        if methods == self._offered:
            return
        self._offered, self.buttons = methods, {}
        empty(self._buttons)
        for step in dict.fromkeys(method.step for method in methods):
            own = [method for method in methods if method.step == step]
            if len(own) == 1:
                made = button(own[0].title, partial(self._apply, own[0]), help=own[0].about)
            else:
                made, menu = menu_button(step)
                for method in own:
                    action = menu.addAction(literal(method.title), partial(self._apply, method))
                    action.setToolTip(tip(method.about, method.title))
            self.buttons[step] = made
            self._buttons.addWidget(made)

    def _apply(self, method: MethodView) -> None:
        if self.shown:
            focus, settings = self.shown.focus, self._as_in_shown_run(method) or {}
            self._ask(lambda s: s.inspection.apply(focus, method.name, settings), self.undo.show)
