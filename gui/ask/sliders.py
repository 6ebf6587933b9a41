"""The sliders that change the picture."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from PySide6.QtCore import QSignalBlocker, Qt, Signal
from PySide6.QtGui import QMouseEvent
from PySide6.QtWidgets import QComboBox, QGridLayout, QSlider, QStyle, QWidget

from fissure.engine.app.window.ask_views import AskedImage, Settings
from fissure.gui.common.theme import GAP
from fissure.gui.common.widgets import Text, named, restyle, tip

_HANDLE = 14  # its width in the style sheet
_TICKS_PER_STOP = 4


@dataclass(frozen=True)
class _Scale:
    """How a slider's ticks stand for a setting. At tick 0 nothing is changed."""

    title: str
    help: str
    ticks: Callable[[AskedImage], tuple[int, int]]
    value: Callable[[int], float]
    tick: Callable[[float], float]
    text: Callable[[float], str]


_SCALES = {
    "blur": _Scale(
        "Blur",
        "As if the photo were out of focus.",
        lambda asked: (0, round(10 * asked.most_blur)),
        lambda tick: tick / 10,
        lambda value: 10 * value,
        "{:.1f} px".format,
    ),
    "light": _Scale(
        "Light",
        "Less light brings a sensor's grain with it, and more washes the photo out.",
        lambda _: (-7 * _TICKS_PER_STOP, 4 * _TICKS_PER_STOP),
        lambda tick: float(f"{2 ** (tick / _TICKS_PER_STOP):.2g}"),
        lambda value: _TICKS_PER_STOP * math.log2(value),
        lambda value: f"{100 * value:.3g}%" if value <= 1 else f"×{value:g}",
    ),
    "noise": _Scale(
        "Noise",
        "Random grain on every pixel.",
        lambda _: (0, 50),
        lambda tick: tick / 100,
        lambda value: 100 * value,
        "{:.0%}".format,
    ),
    "rotation": _Scale(
        "Rotation",
        "Clockwise. The outermost pixels fill the corners.",
        lambda _: (-180, 180),
        float,
        float,
        "{:.0f}°".format,
    ),
    "epsilon": _Scale(
        "Attack ε",
        "An attacker looks for the change within ε that turns the model's answer.",
        lambda asked: (0, asked.most_levels),
        lambda tick: tick / 255,
        lambda value: 255 * value,
        lambda value: f"{255 * value:.0f}/255",
    ),
    "severity": _Scale(
        "Severity",
        "Of the kind of damage beside it.",
        lambda _: (0, 5),
        int,
        float,
        lambda value: f"{value:.0f} of 5",
    ),
}


class _Slider(QSlider):
    """As in a photo editor: it jumps to a click, and a double click puts it back."""

    def mousePressEvent(self, event: QMouseEvent) -> None:
        if event.button() == Qt.MouseButton.LeftButton:
            span, at = self.width() - _HANDLE, round(event.position().x() - _HANDLE / 2)
            handle = QStyle.sliderPositionFromValue(
                self.minimum(), self.maximum(), self.value(), span
            )
            if abs(at - handle) > _HANDLE / 2:
                self.setSliderDown(True)
                self.mouseMoveEvent(event)
                return
        super().mousePressEvent(event)

    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        if self.isSliderDown():
            span, at = self.width() - _HANDLE, round(event.position().x() - _HANDLE / 2)
            self.setValue(QStyle.sliderValueFromPosition(self.minimum(), self.maximum(), at, span))

    def mouseReleaseEvent(self, event: QMouseEvent) -> None:
        super().mouseReleaseEvent(event)
        self.setSliderDown(False)

    def mouseDoubleClickEvent(self, event: QMouseEvent) -> None:
        self.setValue(0)


class Sliders(QWidget):
    moved = Signal()

    def __init__(self) -> None:
        super().__init__()
        self.kind = named(QComboBox(), "Other damage")
        self.kind.setToolTip(tip("Any kind of damage that Corruptions and the audit try."))
        self.kind.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToContents)
        self.kind.activated.connect(self._kind_chosen)
        self.of: dict[str, QSlider] = {}
        self._values: dict[str, Text] = {}
        grid = QGridLayout(self)
        grid.setContentsMargins(0, 0, 0, 0)
        grid.setHorizontalSpacing(GAP)
        grid.setVerticalSpacing(0)
        for place, (key, scale) in enumerate(_SCALES.items()):
            slider = self.of[key] = named(_Slider(Qt.Orientation.Horizontal), scale.title)
            slider.setToolTip(tip(f"{scale.help} Double-click to put it back.", scale.title))
            slider.setMinimumHeight(self.kind.sizeHint().height() + 2)
            slider.valueChanged.connect(self._moved)
            value = self._values[key] = Text()
            value.setFixedWidth(self.fontMetrics().horizontalAdvance("100/255") + GAP)
            side, line = divmod(place, 3)
            grid.addWidget(self.kind if key == "severity" else Text(scale.title), line, 3 * side)
            grid.addWidget(slider, line, 3 * side + 1)
            grid.addWidget(value, line, 3 * side + 2)
            grid.setColumnStretch(3 * side + 1, 1)

    def fit(self, asked: AskedImage) -> None:
        self.kind.clear()
        for name, title in asked.kinds.items():
            self.kind.addItem(title, name)
        self.kind.setCurrentIndex(self.kind.findData("jpeg"))  # one that has no slider of its own
        self.kind.setMaxVisibleItems(len(asked.kinds))
        for key, slider in self.of.items():
            low, high = _SCALES[key].ticks(asked)
            with QSignalBlocker(slider):
                slider.setRange(low, high)
            slider.setPageStep(max((high - low) // 12, 1))
            restyle(slider, "centred", low < 0)

    def settings(self) -> Settings:
        """Those of the sliders that have been moved."""
        ticks = {key: slider.value() for key, slider in self.of.items() if slider.value()}
        settings: Settings = {key: _SCALES[key].value(tick) for key, tick in ticks.items()}
        return settings | ({"kinds": (self.kind.currentData(),)} if "severity" in ticks else {})

    def show_settings(self, settings: dict[str, Any]) -> None:
        """Sets every slider, as nearly as it can, and tells nobody."""
        if kinds := settings.get("kinds"):
            self.kind.setCurrentIndex(max(self.kind.findData(kinds[0]), 0))
        for key, slider in self.of.items():
            given = key in settings and (kinds or key != "severity")
            with QSignalBlocker(slider):
                slider.setValue(round(_SCALES[key].tick(settings[key])) if given else 0)
        self._show_values()

    def _kind_chosen(self) -> None:
        severity = self.of["severity"]
        with QSignalBlocker(severity):
            severity.setValue(severity.value() or 3)
        self._moved()

    def _moved(self) -> None:
        self._show_values()
        self.moved.emit()

    def _show_values(self) -> None:
        for key, slider in self.of.items():
            scale, text = _SCALES[key], self._values[key]
            text.setText(scale.text(scale.value(slider.value())))
            restyle(text, "role", "" if slider.value() else "muted")
