"""A plot's dashed lines, whose labels stay inside it and off each other at any size or zoom."""

from itertools import product

import pyqtgraph as pg
from PySide6.QtCore import QPointF, QRectF, QSizeF, Qt
from PySide6.QtGui import QFont

from fissure.engine.results.blocks import Guide
from fissure.gui.common.theme import colours, faded

PLATE = 0.85  # the opacity of what lies behind a label, where points cannot be avoided


def _places(guide: Guide, line: QPointF, size: QSizeF, room: QRectF) -> list[QRectF]:
    """Either side of either end of the line, the preferred place first. All are in pixels."""
    width, height = size.width() + 1, size.height() + 1  # with a pixel to spare
    if guide.axis == "x":
        ends, sides = (room.top() + 1, room.bottom() - height), (line.x() + 1, line.x() - width)
        return [QRectF(QPointF(x, y), size) for y, x in product(ends, sides)]
    ends, sides = (room.right() - width, room.left() + 1), (line.y() - height, line.y() + 1)
    return [QRectF(QPointF(x, y), size) for x, y in product(ends, sides)]


class GuideLines:
    def __init__(self, box: pg.ViewBox, font: QFont) -> None:
        self._box, self._font = box, font
        self._guides: tuple[Guide, ...] = ()
        self._lines: list[pg.InfiniteLine] = []
        self.labels: dict[Guide, pg.TextItem] = {}
        box.sigTransformChanged.connect(self._place_labels)

    def show(self, guides: tuple[Guide, ...]) -> None:
        if guides == self._guides:
            return
        for item in (*self._lines, *self.labels.values()):
            self._box.removeItem(item)
        self._guides, self._lines, self.labels = guides, [], {}
        pen = pg.mkPen(faded(colours().muted, 0.6), style=Qt.PenStyle.DashLine)
        # A level line has the first choice, so that no other label is taken for its own.
        for guide in sorted(guides, key=lambda guide: guide.axis == "x"):
            line = pg.InfiniteLine(guide.value, 90 if guide.axis == "x" else 0, pen)
            line.setZValue(5 if guide.label else 0)
            self._box.addItem(line, ignoreBounds=True)
            self._lines.append(line)
            if guide.label:
                label = pg.TextItem(guide.label, colours().muted, fill=faded(colours().card, PLATE))
                label.setFont(self._font)
                label.setZValue(6)
                self._box.addItem(label, ignoreBounds=True)
                self.labels[guide] = label
        self._place_labels()

    def _place_labels(self) -> None:
        room, taken = self._box.rect(), list[QRectF]()
        for guide, label in self.labels.items():
            line = self._box.mapFromView(QPointF(guide.value, guide.value))
            places = _places(guide, line, label.textItem.boundingRect().size(), room)
            inside = list(filter(room.contains, places))
            label.setVisible(bool(inside))  # a zoom may have left the line out of sight
            if inside:
                taken.append(min(inside, key=lambda place: sum(map(place.intersects, taken))))
                label.setPos(self._box.mapToView(taken[-1].topLeft()))
