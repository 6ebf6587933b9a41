"""Layers in one or two rows, each under its title."""

from collections.abc import Sequence

from PySide6.QtCore import QPointF, QRectF, Qt
from PySide6.QtGui import QColor, QFontMetrics, QPainter, QPaintEvent
from PySide6.QtWidgets import QWidget

from fissure.gui.common.theme import GAP, colours
from fissure.gui.common.widgets import scaled_font
from fissure.gui.viewer.layers import Layer
from fissure.gui.viewer.pane import Pane

MIDDLE = QPointF(0.5, 0.5)
_UPPER_SHARE = 0.6  # the most of the height that the first of two rows takes

Rows = Sequence[Sequence[Layer]]


def _proportions(layer: Layer) -> float:
    """Within limits, so that a panorama leaves room for the picture beside it."""
    return min(max(layer.size.width() / layer.size.height(), 0.5), 2)


class Pictures(QWidget):
    def __init__(self, text_scale: float = 1) -> None:
        super().__init__()
        self.setFont(scaled_font(self, text_scale))
        self.rows: Rows = ()
        self.zoom, self.centre = 1.0, MIDDLE

    def show_rows(self, rows: Rows) -> None:
        self.rows = rows
        self.update()

    @property
    def _title_height(self) -> int:
        return self.fontMetrics().height() + GAP // 2

    def _filling(self, row: Sequence[Layer]) -> float:
        """The height at which a row's pictures together fill the width."""
        return max(self.width() - GAP * (len(row) - 1), 1) / sum(map(_proportions, row))

    def full_height(self, row: Sequence[Layer]) -> float:
        return self._filling(row) + self._title_height

    def panes(self) -> list[Pane]:
        found, top = [], 0.0
        for row in self.rows:
            left, height = 0.0, self.height() - top
            if row is not self.rows[-1]:
                height = min(self.full_height(row), _UPPER_SHARE * height)
            room = max(height - self._title_height, 1)
            for layer in row:
                width = self._filling(row) * _proportions(layer)
                box = QRectF(left, top + self._title_height, width, room)
                found.append(Pane(layer, box, self.zoom, self.centre))
                left += width + GAP
            top += height + GAP
        return found

    def paintEvent(self, event: QPaintEvent) -> None:
        with QPainter(self) as painter:
            for pane in self.panes():
                pane.paint(painter, None)
                self._paint_title(painter, pane)

    def _paint_title(
        self, painter: QPainter, pane: Pane, span: QRectF | None = None, *, right: bool = False
    ) -> None:
        """Over the picture's left edge, or at one end of `span`."""
        layer, theme, bold = pane.layer, colours(), scaled_font(self, 1, bold=True)
        title = QFontMetrics(bold).horizontalAdvance(layer.title) + GAP * 3 // 4
        room = int((span or pane.box).width()) - title
        note = self.fontMetrics().elidedText(layer.note, Qt.TextElideMode.ElideRight, room)
        width = title + self.fontMetrics().horizontalAdvance(note)
        left = min(pane.visible.left(), pane.box.center().x() - width / 2)
        if span:
            left = span.right() - width if right else span.left()
        baseline = pane.visible.top() - GAP // 2 - self.fontMetrics().descent()
        for text, font, colour in ((layer.title, bold, "text"), (note, self.font(), layer.tone)):
            painter.setFont(font)
            painter.setPen(QColor(getattr(theme, colour)))
            painter.drawText(QPointF(left, baseline), text)
            left += title
