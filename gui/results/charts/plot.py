"""What the plots have in common: axes, guides, a legend, and finding the point under the mouse."""

import html
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyqtgraph as pg
from PySide6.QtCore import QEvent, QPointF, Qt, QTimer
from PySide6.QtGui import QCursor, QMouseEvent, QResizeEvent, QWheelEvent
from PySide6.QtWidgets import QToolTip, QWidget

from fissure.engine.report.label_places import clear_place
from fissure.engine.results.blocks import Landmark
from fissure.gui.common.theme import GAP, colours, faded
from fissure.gui.common.widgets import Text, column, empty, flow, holder, row, scaled_font, tip
from fissure.gui.results.charts.guides import PLATE, GuideLines

PLOT_HEIGHT = 165
_REACH = 14  # pixels within which a click finds a point


class Canvas(pg.PlotWidget):
    """The wheel scrolls the page; with Ctrl it zooms. A double click shows everything again."""

    def __init__(self, plot: "InteractivePlot") -> None:
        super().__init__(background=colours().card, enableMenu=False)
        self._plot = plot
        self.setMinimumHeight(PLOT_HEIGHT)
        self.hideButtons()
        self.getPlotItem().layout.setContentsMargins(1, GAP // 2, 1, 1)  # for a tick at the top
        for part in (self, self.viewport()):
            part.setFocusPolicy(Qt.FocusPolicy.NoFocus)

    def sizeHint(self) -> Any:
        return self.minimumSize()

    def wheelEvent(self, event: QWheelEvent) -> None:
        if event.modifiers() & Qt.KeyboardModifier.ControlModifier:
            self._plot.zoomed = True
            super().wheelEvent(event)
        else:
            event.ignore()

    def mousePressEvent(self, event: QMouseEvent) -> None:
        if event.button() == Qt.MouseButton.LeftButton:
            self._plot.pressed(event.position())
        else:
            self._plot.zoomed = True
            super().mousePressEvent(event)

    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        if event.buttons() & Qt.MouseButton.LeftButton:
            self._plot.dragged(event.position())
        elif event.buttons():
            super().mouseMoveEvent(event)
        else:
            self._plot.hovered(event.position())

    def mouseReleaseEvent(self, event: QMouseEvent) -> None:
        if event.button() == Qt.MouseButton.LeftButton:
            self._plot.released(event.position())
        else:
            super().mouseReleaseEvent(event)

    def mouseDoubleClickEvent(self, event: QMouseEvent) -> None:
        self._plot.zoomed = False
        self._plot.fit()

    def leaveEvent(self, event: QEvent) -> None:
        self._plot.hovered(None)


class InteractivePlot(QWidget):
    """Subclasses fill `points`, and say what a point is called and what choosing it does."""

    def __init__(self, x_label: str, y_label: str) -> None:
        super().__init__()
        self.zoomed = False
        self.points = np.empty((0, 2))
        self.ranges: dict[str, tuple[float, float]] = {}
        self.canvas = Canvas(self)
        self.box = self.canvas.getViewBox()
        self._landmarks: dict[Landmark, pg.TextItem] = {}
        self._keys: list[tuple[str, str, str]] = []
        self._legend = flow(across=GAP, down=0)
        self._legend_box = holder(self._legend)
        self.setLayout(column(self.canvas, self._legend_box, gap=0))
        theme, font = colours(), scaled_font(self, 0.85)
        for side, label in (("bottom", x_label), ("left", y_label)):
            axis = self.canvas.getAxis(side)
            axis.setPen(theme.border)
            axis.setTextPen(theme.muted)
            axis.setStyle(tickFont=font, maxTickLevel=0, tickLength=3)
            axis.setTickDensity(1.8)
            axis.enableAutoSIPrefix(False)
            axis.label.setFont(font)
            axis.setLabel(html.escape(label), color=theme.muted)
            axis.setToolTip(tip("", label))
        self.canvas.getAxis("bottom").setHeight(2 * self.fontMetrics().height())
        self.guides = GuideLines(self.box, font)
        self._hover = self.marker(theme.text)
        # Tall enough for the upright label, which would otherwise lose both its ends.
        left, bottom = map(self.canvas.getAxis, ("left", "bottom"))
        needed = left.label.boundingRect().width() + bottom.maximumHeight()
        self.canvas.setMinimumHeight(max(PLOT_HEIGHT, round(needed)))

    def marker(self, colour: str) -> pg.ScatterPlotItem:
        ring = pg.ScatterPlotItem(size=13, pen=pg.mkPen(colour, width=2), brush=None)
        ring.setZValue(10)
        self.box.addItem(ring, ignoreBounds=True)
        return ring

    def fit(self) -> None:
        if not self.zoomed and self.ranges:
            self.box.setRange(**self.ranges, padding=0.04)
            spans = np.ptp([self.ranges["xRange"], self.ranges["yRange"]], axis=1)
            for landmark, text in self._landmarks.items():
                text.setPos(*clear_place(landmark, self.points, spans))

    def show_landmarks(self, landmarks: tuple[Landmark, ...]) -> None:
        for gone in self._landmarks.keys() - set(landmarks):
            self.box.removeItem(self._landmarks.pop(gone))
        for landmark in set(landmarks) - self._landmarks.keys():
            plate = faded(colours().card, PLATE)
            text = pg.TextItem(landmark.text, colours().muted, anchor=(0.5, 0.5), fill=plate)
            text.setFont(scaled_font(self, 1.1 if len(landmark.text) < 4 else 0.85, bold=True))
            text.setZValue(5)
            text.setToolTip(tip("", landmark.text))
            text.setPos(landmark.x, landmark.y)
            self.box.addItem(text, ignoreBounds=True)
            self._landmarks[landmark] = text

    def show_legend(self, keys: list[tuple[str, str, str]]) -> None:
        """Each key is a sign, its colour and a name."""
        if keys != self._keys:
            self._keys = keys
            empty(self._legend)
            for sign, colour, name in keys if len(keys) > 1 else ():
                mark = Text(sign, scale=0.85)
                mark.setStyleSheet(f"color: {colour}")
                self._legend.addWidget(holder(row(mark, Text(name, scale=0.85), gap=3)))
            QTimer.singleShot(0, self, self._fit_legend)

    def resizeEvent(self, event: QResizeEvent) -> None:
        self._fit_legend()

    def _fit_legend(self) -> None:
        """A legend that wraps must make its card taller, but does not ask for that."""
        self._legend_box.setFixedHeight(max(self._legend.heightForWidth(self.width()), 0))

    def on_screen(self, points: np.ndarray) -> np.ndarray:
        """Maps data points to the canvas's own pixels."""
        origin, unit = (
            self.canvas.viewportTransform().map(self.box.mapViewToScene(QPointF(at, at)))
            for at in (0, 1)
        )
        return points * (unit - origin).toTuple() + origin.toTuple()

    def in_data(self, position: QPointF) -> Sequence[float]:
        return self.box.mapSceneToView(self.canvas.mapToScene(position.toPoint())).toTuple()

    def nearest(self, position: QPointF) -> int | None:
        if not len(self.points):
            return None
        gaps = np.hypot(*(self.on_screen(self.points) - position.toTuple()).T)
        best = int(np.argmin(np.nan_to_num(gaps, nan=np.inf)))
        return best if gaps[best] <= _REACH else None

    def hovered(self, position: QPointF | None) -> None:
        point = None if position is None else self.nearest(position)
        self._hover.setData(pos=self.points[[] if point is None else [point]])
        QToolTip.showText(QCursor.pos(), "" if point is None else tip(self.describe(point)), self)

    def pressed(self, position: QPointF) -> None:
        pass

    def dragged(self, position: QPointF) -> None:
        pass

    def released(self, position: QPointF) -> None:
        if (point := self.nearest(position)) is not None:
            self.choose(point)

    def describe(self, point: int) -> str:
        raise NotImplementedError

    def choose(self, point: int) -> None:
        raise NotImplementedError
