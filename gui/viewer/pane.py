"""One layer in its box on the screen: where its pixels lie, and how they are drawn."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from PySide6.QtCore import QLineF, QPoint, QPointF, QRect, QRectF, Qt
from PySide6.QtGui import QColor, QFont, QImage, QPainter, QPainterPath, QPen, QTransform

from fissure.engine.data.shapes import is_large
from fissure.gui.viewer.layers import Layer

# How many points wide a pixel must be ...
_CRISP = 3  # ... for a photo's pixels to be drawn as squares
_GRID = 24
_ONE_VALUE, _THREE_VALUES = 30, 44
_HEAT_OPACITY = 0.6


def _start(low: float, room: float, length: float, wanted: float) -> float:
    """Centres what fits, and lets no gap open beside what does not."""
    if length <= room:
        return low + (room - length) / 2
    return min(max(wanted, low + room - length), low)


def _part_of(pixels: np.ndarray, part: QRect) -> QImage:
    """It shares the array's memory: a copy of a large photo would make dragging slow."""
    kind = QImage.Format.Format_Grayscale8 if pixels.shape[2] == 1 else QImage.Format.Format_RGB888
    first = part.top() * pixels.strides[0] + part.left() * pixels.shape[2]
    memory = pixels.reshape(-1)[first:].data
    return QImage(memory, part.width(), part.height(), pixels.strides[0], kind)


def outline(painter: QPainter, box: QRectF) -> None:
    """White on black, which shows on any picture."""
    painter.setBrush(Qt.BrushStyle.NoBrush)
    for colour, width in ((QColor(0, 0, 0, 150), 3.5), (QColor("white"), 1.5)):
        painter.setPen(QPen(colour, width, j=Qt.PenJoinStyle.MiterJoin))
        painter.drawRect(box)


@dataclass(frozen=True)
class Pane:
    layer: Layer
    box: QRectF
    zoom: float  # 1 shows the whole layer
    centre: QPointF  # the place that is wanted in the middle, as a share of the model's input

    @cached_property
    def scale(self) -> float:
        """Points on the screen for each pixel."""
        size = self.layer.size
        return self.zoom * min(self.box.width() / size.width(), self.box.height() / size.height())

    @cached_property
    def picture(self) -> QRectF:
        """Where the whole layer lies, in or round the box."""
        box, frame, size = self.box, self.layer.frame, self.layer.size * self.scale
        middle = QTransform.fromScale(frame.width(), frame.height()).map(self.centre)
        wanted = box.center() - (frame.topLeft() + middle) * self.scale
        left = _start(box.left(), box.width(), size.width(), wanted.x())
        top = _start(box.top(), box.height(), size.height(), wanted.y())
        return QRectF(QPointF(left, top), size)

    @property
    def visible(self) -> QRectF:
        return self.picture & self.box

    def on_screen(self, pixels: QRectF) -> QRectF:
        corner = self.picture.topLeft() + pixels.topLeft() * self.scale
        return QRectF(corner, pixels.size() * self.scale)

    def place_at(self, point: QPointF) -> QPointF:
        """From a point on the screen to a share of the model's input."""
        frame = self.on_screen(self.layer.frame)
        offset = point - frame.topLeft()
        return QPointF(offset.x() / frame.width(), offset.y() / frame.height())

    def pixel_at(self, place: QPointF) -> QPoint | None:
        frame, size = self.layer.frame, self.layer.size
        x, y = frame.left() + place.x() * frame.width(), frame.top() + place.y() * frame.height()
        inside = 0 <= x < size.width() and 0 <= y < size.height()
        return QPoint(int(x), int(y)) if inside else None

    def _pixels_in_view(self, pixels: np.ndarray) -> tuple[QRect, QRectF]:
        """The part of a level that is in the box, and where it lies on the screen."""
        height, width, _ = pixels.shape
        to_screen = QTransform.fromTranslate(self.picture.left(), self.picture.top())
        to_screen.scale(self.picture.width() / width, self.picture.height() / height)
        part = to_screen.inverted()[0].mapRect(self.box).toAlignedRect()
        part &= QRect(0, 0, width, height)
        return part, to_screen.mapRect(QRectF(part))

    def paint(self, painter: QPainter, pointed_at: QPointF | None) -> None:
        layer, smoothing = self.layer, QPainter.RenderHint.SmoothPixmapTransform
        painter.save()
        painter.setClipRect(self.visible, Qt.ClipOperation.IntersectClip)
        needed = self.picture.width() * painter.device().devicePixelRatioF()
        sharp = [level for level in layer.levels if level.shape[1] >= needed]
        pixels = sharp[-1] if sharp else layer.levels[0]
        part, target = self._pixels_in_view(pixels)
        is_photo = is_large(max(layer.levels[0].shape[:2]))
        painter.setRenderHint(smoothing, self.scale < (_CRISP if is_photo else 1))
        painter.drawImage(target, _part_of(pixels, part))
        if layer.heat is not None:
            painter.setRenderHint(smoothing)
            painter.setOpacity(_HEAT_OPACITY)
            painter.drawImage(self.on_screen(layer.frame), layer.heat)
            painter.setOpacity(1)
        if self.zoom > 1 and self.scale >= _GRID:
            self._paint_pixels(painter)
        if layer.outlined:
            self._paint_outline(painter)
        pixel = None if pointed_at is None else self.pixel_at(pointed_at)
        if pixel is not None and self.scale >= 2 * _CRISP:
            outline(painter, self.on_screen(QRectF(pixel.x(), pixel.y(), 1, 1)))
        painter.restore()

    def _paint_outline(self, painter: QPainter) -> None:
        seen = self.on_screen(self.layer.frame) & self.picture
        seen &= self.box.adjusted(-9, -9, 9, 9)  # zoomed in, it may be millions of points wide
        unseen = QPainterPath()
        unseen.addRect(self.visible)
        unseen.addRect(seen)
        painter.fillPath(unseen, QColor(0, 0, 0, 90))
        if not seen.isEmpty():
            outline(painter, seen.adjusted(1, 1, -1, -1))

    def _paint_pixels(self, painter: QPainter) -> None:
        """A grid, and each pixel's values where they fit."""
        pixels = self.layer.levels[0]
        part, target = self._pixels_in_view(pixels)
        painter.setPen(QPen(QColor(128, 128, 128, 90), 0))
        for x in target.left() + self.scale * np.arange(part.width()):
            painter.drawLine(QLineF(x, target.top(), x, target.bottom()))
        for y in target.top() + self.scale * np.arange(part.height()):
            painter.drawLine(QLineF(target.left(), y, target.right(), y))
        if self.scale < (_ONE_VALUE if len(self.layer.values_at(0, 0)) == 1 else _THREE_VALUES):
            return
        font = QFont(painter.font())
        font.setPixelSize(min(math.floor(self.scale / 12) + 7, 15))
        painter.setFont(font)
        for y in range(part.top(), part.bottom() + 1):
            for x in range(part.left(), part.right() + 1):
                grey = pixels[y, x, pixels.shape[2] // 2]  # green is most of the brightness
                painter.setPen(QColor("black" if grey > 127 else "white"))
                text = "\n".join(self.layer.values_at(x, y))
                cell = self.on_screen(QRectF(x, y, 1, 1))
                painter.drawText(cell, Qt.AlignmentFlag.AlignCenter, text)
