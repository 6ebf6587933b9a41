"""The viewer: the current image, large, with what the model makes of it."""

import re
from collections.abc import Callable
from enum import StrEnum
from functools import partial

import numpy as np
from PySide6.QtCore import QPointF, Qt, QTimer
from PySide6.QtGui import QHideEvent, QKeyEvent, QShowEvent
from PySide6.QtWidgets import QFrame, QPushButton

from fissure.engine.worker import Task
from fissure.gui.common.page import Page
from fissure.gui.common.theme import GAP, icon
from fissure.gui.common.widgets import (
    STRETCH,
    Elided,
    Text,
    button,
    column,
    disable,
    holder,
    named,
    row,
    scrolled,
)
from fissure.gui.inspector.details import Details, headings
from fissure.gui.state.current_image import CurrentImage
from fissure.gui.state.workbench import Workbench
from fissure.gui.viewer.canvas import Canvas
from fissure.gui.viewer.layers import Layers

Key = Qt.Key

ASK, ASK_HELP = "Ask about this image", "Try blur, light, noise and attacks on it"
_BLINK_MILLISECONDS = 500
_ZOOM_STEP, _PAN_STEP, _WIPE_STEP = 2**0.5, 60, 0.05
_DETAILS_WIDTH = 272
_NAME_PART = re.compile(r"[^_]{0,21}_|.{1,22}")
_PANS: dict[int, tuple[int, int]] = {
    Key.Key_Left: (1, 0),
    Key.Key_Right: (-1, 0),
    Key.Key_Up: (0, 1),
    Key.Key_Down: (0, -1),
}
_HINT = "Scroll to zoom, drag to move, and press ← or → for another image."
_HEAT_HINT = "Yellow speaks most for the model's answer, and purple least."


class Mode(StrEnum):
    SIDE_BY_SIDE = "Side by side"
    WIPE = "Wipe"
    BLINK = "Blink"
    PHOTO = "Whole photo"


_MODE_HELP = {
    Mode.SIDE_BY_SIDE: "All the pictures at once (1)",
    Mode.WIPE: "Drag a line between the original and the result (2)",
    Mode.BLINK: "Show the original and the result in turn (3)",
    Mode.PHOTO: "The photo at its own size, with the part that the model sees outlined (4)",
}


def _obstacle(mode: Mode, layers: Layers) -> str:
    if mode in (Mode.WIPE, Mode.BLINK) and layers.result is None:
        return "This image is unchanged, so there is nothing to compare it with."
    if mode == Mode.PHOTO and layers.photo is None:
        return "The model is given this image whole, at its own size."
    return ""


class Viewer(Page):
    def __init__(self, bench: Workbench, image: CurrentImage) -> None:
        super().__init__()
        self._bench, self._selection, self._image = bench, bench.selection, image
        self._wanted = Mode.SIDE_BY_SIDE  # kept through images that do not allow it
        self._layers: Layers | None = None
        self._heat_task: Task | None = None
        self._result_showing = False
        self._blink = QTimer(self, interval=_BLINK_MILLISECONDS)
        self._blink.timeout.connect(self._show_other)
        self._icons: dict[QPushButton, str] = {}
        self.canvas = Canvas()
        self.readout = Elided(role="muted", scale=0.9)
        self.title, self._origin = (
            Text(bold=True, wrap=True),
            Text("", "muted", wrap=True),
        )
        self.ask = button(ASK, image.ask, "primary", f"{ASK_HELP} (A)")
        self.details = Details(image, classes=6)

        titles = column(self.title, self._origin, gap=2)
        facts = column(titles, self.ask, self.details, STRETCH, gap=GAP * 3 // 2)
        facts.setContentsMargins(GAP * 3 // 2, GAP * 3 // 2, 2, GAP)
        beside = holder(column(scrolled(facts)), "inspector")
        beside.setFixedWidth(_DETAILS_WIDTH)
        stage = column(self.canvas, self.readout, gap=GAP // 2, margin=GAP, grow=self.canvas)
        body = row(stage, beside, gap=0, grow=stage)
        self.setLayout(column(self._toolbar(), body, gap=0, grow=body))
        self.setFocusProxy(self.canvas)
        self.restyle()
        self.canvas.moved.connect(self._show_readout)
        image.changed.connect(self._show)
        for signal in (self._selection.current_changed, self._selection.rows_changed):
            signal.connect(self._show_place)

    def _icon_button(self, name: str, action: Callable[[], None], words: str) -> QPushButton:
        made = named(button("", action, "quiet", words), words)
        self._icons[made] = name
        return made

    def _toolbar(self) -> QFrame:
        self.previous = self._icon_button("chevron-left", partial(self._step, -1), "Previous image")
        self.next = self._icon_button("chevron-right", partial(self._step, 1), "Next image")
        self.place = Text()
        self.modes = {mode: button(mode, partial(self.choose, mode)) for mode in Mode}
        self.heat = button(
            "Heat map", self._show_heat, help="Show where the model looks, by Grad-CAM (H)"
        )
        for toggle in (*self.modes.values(), self.heat):
            toggle.setCheckable(True)
        zoom = self.canvas.zoom_by
        self.zoom_out = self._icon_button("minus", partial(zoom, 1 / _ZOOM_STEP), "Zoom out (−)")
        self.zoom_in = self._icon_button("plus", partial(zoom, _ZOOM_STEP), "Zoom in (+)")
        self.fit = button("Fit", self.canvas.fit, "quiet", "See the whole again (0)")
        groups = (
            row(self.previous, self.place, self.next, gap=0),
            STRETCH,
            row(*self.modes.values(), gap=2),
            self.heat,
            STRETCH,
            row(self.zoom_out, self.fit, self.zoom_in, gap=0),
        )
        return holder(row(self.back, *groups, margin=GAP - 2), "toolbar")

    def restyle(self) -> None:
        super().restyle()
        for made, name in self._icons.items():
            made.setIcon(icon(name, "accent"))

    @property
    def mode(self) -> Mode:
        possible = self._layers and not _obstacle(self._wanted, self._layers)
        return self._wanted if possible else Mode.SIDE_BY_SIDE

    def choose(self, mode: Mode) -> None:
        if self._layers and not _obstacle(mode, self._layers):
            self._wanted = mode
        self._arrange()

    def showEvent(self, event: QShowEvent) -> None:
        if event.spontaneous():  # the window is back from being minimised
            return self._arrange()
        self._show()
        self._show_place()

    def hideEvent(self, event: QHideEvent) -> None:
        self._blink.stop()
        if not event.spontaneous():  # a large photo is not to be held on to
            self._layers = None
            self.canvas.show_rows(())

    def _show(self) -> None:
        if not self.isVisible():
            return
        shown = self._image.shown
        if shown is None and not self._image.loading:
            return QTimer.singleShot(0, self, self._leave)
        self.details.setVisible(shown is not None)
        self.ask.setVisible(shown is not None)
        name, origin = headings(shown)
        # Zero-width spaces let a long name wrap.
        self.title.setText("\u200b".join(_NAME_PART.findall(name)))
        self._origin.setText(origin)
        if shown:
            self.details.show_details(shown)
        self.canvas.fit()
        self._show_heat()

    def _leave(self) -> None:
        if self.isVisible():
            self.left.emit()

    def _show_heat(self) -> None:
        """Shows the image at once, and lays the heat map over it when that arrives."""

        def arrived(heat: np.ndarray) -> None:
            if self._layers:
                self._layers = self._layers.under_heat(heat)
                self._arrange()

        def refused(error: Exception) -> None:
            self.heat.setChecked(False)
            self._show_readout()
            self._bench.fail(self.heat.click, error)

        if self._heat_task:
            self._heat_task.abandon()
        shown = self._image.shown
        self._layers = Layers.of(shown) if shown else None
        self._arrange()
        if shown and self.heat.isChecked():
            task = Task(lambda s: s.inspection.grad_cam(shown.focus), arrived, refused)
            self._heat_task = self._bench.engine.inspection.submit(task)

    def _arrange(self) -> None:
        layers, mode = self._layers, self.mode
        for one, toggle in self.modes.items():
            toggle.setChecked(one == mode)
            disable(toggle, _obstacle(one, layers) if layers else "", _MODE_HELP[one])
        if mode != Mode.BLINK:
            self._blink.stop()
        elif not self._blink.isActive():
            self._blink.start()
        if layers is None:
            return self.canvas.show_rows(())
        original, change, result, photo = (
            layers.original,
            layers.change,
            layers.result,
            layers.photo,
        )
        if mode == Mode.WIPE:
            self.canvas.show_rows([[original]], wipe_to=result)
        elif mode == Mode.BLINK and result:
            self.canvas.show_rows([[result if self._result_showing else original]])
        elif mode == Mode.PHOTO and photo:
            self.canvas.show_rows([[photo]])
        elif change and result:
            self.canvas.show_rows([[original, change, result], *([[photo]] if photo else [])])
        else:
            self.canvas.show_rows([[photo, original] if photo else [original]])

    def _show_other(self) -> None:
        self._result_showing = not self._result_showing
        self._arrange()

    def _show_readout(self) -> None:
        hint = _HEAT_HINT if self.heat.isChecked() else _HINT
        waiting = self._image.loading or self._layers is None
        self.readout.setText("Working…" if waiting else self.canvas.pixel_text() or hint)

    def _show_place(self) -> None:
        if not self.isVisible():
            return
        place, count = self._selection.place, len(self._selection.rows)
        self.place.setText(f"{'–' if place is None else f'{place + 1:,}'} of {count:,}")
        is_last = not count or place == count - 1
        disable(self.previous, "" if place else "This is the first image.", "Previous image (←)")
        disable(self.next, "This is the last image." if is_last else "", "Next image (→)")
        self._show_readout()

    def _step(self, by: int) -> None:
        place = self._selection.place
        self._go_to(0 if place is None else place + by)

    def _go_to(self, place: int) -> None:
        if 0 <= place < len(self._selection.rows) and place != self._selection.place:
            self._selection.move_to(place)

    def keyPressEvent(self, event: QKeyEvent) -> None:
        canvas, held = self.canvas, event.modifiers()
        if held & (Qt.KeyboardModifier.ControlModifier | Qt.KeyboardModifier.AltModifier):
            return super().keyPressEvent(event)
        if held & Qt.KeyboardModifier.ShiftModifier and event.key() in _PANS:
            return canvas.pan_by(QPointF(*_PANS[event.key()]) * _PAN_STEP)
        # A key that is held waits for each image, or none would ever be seen.
        if event.isAutoRepeat() and (self._image.loading or event.key() == Key.Key_Space):
            return None
        if action := self._keys().get(event.key()):
            action()
        else:
            super().keyPressEvent(event)

    def _keys(self) -> dict[int, Callable[[], object]]:
        canvas = self.canvas
        return {
            **dict.fromkeys((Key.Key_Left, Key.Key_Up), partial(self._step, -1)),
            **dict.fromkeys((Key.Key_Right, Key.Key_Down), partial(self._step, 1)),
            Key.Key_Home: partial(self._go_to, 0),
            Key.Key_End: partial(self._go_to, len(self._selection.rows) - 1),
            **dict.fromkeys((Key.Key_Plus, Key.Key_Equal), self.zoom_in.click),
            Key.Key_Minus: self.zoom_out.click,
            Key.Key_0: canvas.fit,
            **{Key.Key_1 + n: partial(self.choose, mode) for n, mode in enumerate(Mode)},
            Key.Key_Comma: partial(canvas.wipe_to, canvas.wipe - _WIPE_STEP),
            Key.Key_Period: partial(canvas.wipe_to, canvas.wipe + _WIPE_STEP),
            Key.Key_H: self.heat.click,
            Key.Key_A: self.ask.click,
            Key.Key_Space: self.left.emit,
        }
