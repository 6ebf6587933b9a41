"""Pictures with one zoom and one pan for all of them, and a wipe between two."""

from dataclasses import replace

from PySide6.QtCore import QEvent, QLineF, QPointF, QRect, QRectF, Qt, Signal
from PySide6.QtGui import QColor, QMouseEvent, QPainter, QPaintEvent, QPen, QWheelEvent

from fissure.gui.common.theme import GAP, colours, icon
from fissure.gui.viewer.layers import Layer
from fissure.gui.viewer.pane import Pane
from fissure.gui.viewer.pictures import MIDDLE, Pictures, Rows

_LARGEST_PIXEL = 72  # points, in the layer with the most pixels
_NOTCH = 1.25
_CLOSE_UP = 4  # the zoom after a double-click
_GRIP = 14  # points on either side of the wipe


class Canvas(Pictures):
    moved = Signal()  # the zoom, or the pixel under the pointer

    def __init__(self) -> None:
        super().__init__()
        self.setAccessibleName("The image, enlarged")
        self.setFocusPolicy(Qt.FocusPolicy.StrongFocus)
        self.setMouseTracking(True)
        self.wipe = 0.5  # the share of the width that shows the first layer
        self._over: Layer | None = None
        self._pointer: QPointF | None = None
        self._grabbed: Pane | None = None
        self._wiping = False

    def show_rows(self, rows: Rows, wipe_to: Layer | None = None) -> None:
        self._over = wipe_to
        super().show_rows(rows)
        self.moved.emit()

    def fit(self) -> None:
        self._look(1, MIDDLE)

    def zoom_by(self, factor: float, at: QPointF | None = None) -> None:
        """What is under that point stays there."""
        if not (panes := self.panes()):
            return
        pane = self._pane_at(at) or panes[0]
        at = pane.box.center() if at is None else at
        most = _LARGEST_PIXEL * self.zoom / min(one.scale for one in panes)
        zoom = max(min(self.zoom * factor, most), 1)
        place, middle = pane.place_at(at), pane.place_at(pane.box.center())
        self._settle(replace(pane, zoom=zoom, centre=place + (middle - place) * self.zoom / zoom))

    def pan_by(self, points: QPointF, pane: Pane | None = None) -> None:
        if pane := pane or next(iter(self.panes()), None):
            pane = replace(pane, zoom=self.zoom, centre=self.centre)
            self._settle(replace(pane, centre=pane.place_at(pane.box.center() - points)))

    def wipe_to(self, share: float) -> None:
        self.wipe = min(max(share, 0), 1)
        self.update()

    def pixel_text(self) -> str:
        """The values under the pointer, in each layer."""
        if (place := self._pointed_at()) is None:
            return ""
        panes = self.panes()
        panes += [replace(panes[0], layer=self._over)] if self._over else []
        told, last = [], None
        for pane in panes:
            if (pixel := pane.pixel_at(place)) is not None:
                values = " ".join(pane.layer.values_at(pixel.x(), pixel.y()))
                where = "" if pixel == last else f" at ({pixel.x()}, {pixel.y()})"
                told.append(f"{pane.layer.title.partition(' ×')[0]}{where}: {values}")
                last = pixel
        return "   ·   ".join(told)

    def _settle(self, wanted: Pane) -> None:
        """Goes as far as that pane can, so that a drag past the edge need not be undone."""
        self._look(wanted.zoom, wanted.place_at(wanted.box.center()))

    def _look(self, zoom: float, centre: QPointF) -> None:
        self.zoom, self.centre = zoom, centre
        self.update()
        self.moved.emit()

    def _pane_at(self, point: QPointF | None) -> Pane | None:
        if point is None:
            return None
        return next((pane for pane in self.panes() if pane.box.contains(point)), None)

    def _pointed_at(self) -> QPointF | None:
        point, pane = self._pointer, self._pane_at(self._pointer)
        if pane and point is not None and pane.visible.contains(point):
            return pane.place_at(point)
        return None

    def _wipe_x(self) -> float:
        visible = self.panes()[0].visible
        return visible.left() + self.wipe * visible.width()

    def _is_on_wipe(self, point: QPointF) -> bool:
        """While there is nothing to pan, the whole picture is its grip."""
        return bool(self._over) and (self.zoom == 1 or abs(point.x() - self._wipe_x()) < _GRIP)

    def paintEvent(self, event: QPaintEvent) -> None:
        place = self._pointed_at()
        with QPainter(self) as painter:
            for pane in self.panes():
                pane.paint(painter, place)
                if self._over:
                    self._paint_wipe(painter, pane, replace(pane, layer=self._over), place)
                else:
                    self._paint_title(painter, pane)

    def _paint_wipe(self, painter: QPainter, pane: Pane, over: Pane, place: QPointF | None) -> None:
        visible, x = pane.visible, self._wipe_x()
        span = visible if visible.width() > pane.box.width() / 2 else pane.box
        half = span.width() / 2 + GAP
        self._paint_title(painter, pane, span.adjusted(0, 0, -half, 0))
        self._paint_title(painter, over, span.adjusted(half, 0, 0, 0), right=True)
        painter.setClipRect(QRectF(QPointF(x, visible.top()), visible.bottomRight()))
        over.paint(painter, place)
        painter.setClipping(False)
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        painter.setPen(QPen(QColor(colours().accent), 2))
        painter.setBrush(QColor(colours().card))
        painter.drawLine(QLineF(x, visible.top(), x, visible.bottom()))
        middle = QPointF(x, visible.center().y())
        painter.drawEllipse(middle, _GRIP, _GRIP)
        arrows = QRect(round(x) - 9, round(middle.y()) - 9, 18, 18)
        icon("arrow-left-right", "accent").paint(painter, arrows)

    def mousePressEvent(self, event: QMouseEvent) -> None:
        self._pointer = event.position()
        self._grabbed, self._wiping = self._pane_at(self._pointer), self._is_on_wipe(self._pointer)
        self.mouseMoveEvent(event)

    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        point, before, shapes = event.position(), self._pointer, Qt.CursorShape
        self._pointer = point
        if self._grabbed and self._wiping:
            visible = self._grabbed.visible
            self.wipe_to((point.x() - visible.left()) / visible.width())
        elif self._grabbed and before is not None:
            self.pan_by(point - before, self._grabbed)
        hand = shapes.ClosedHandCursor if self._grabbed else shapes.OpenHandCursor
        usual = hand if self.zoom > 1 else shapes.CrossCursor
        self.setCursor(shapes.SplitHCursor if self._is_on_wipe(point) else usual)
        self.update()
        self.moved.emit()

    def mouseReleaseEvent(self, event: QMouseEvent) -> None:
        self._grabbed = None
        self.mouseMoveEvent(event)

    def mouseDoubleClickEvent(self, event: QMouseEvent) -> None:
        if self.zoom > 1:
            self.fit()
        else:
            self.zoom_by(_CLOSE_UP, event.position())

    def wheelEvent(self, event: QWheelEvent) -> None:
        self._pointer = event.position()
        self.zoom_by(_NOTCH ** (event.angleDelta().y() / 120), event.position())

    def leaveEvent(self, event: QEvent) -> None:
        self._pointer = None
        self.update()
        self.moved.emit()
