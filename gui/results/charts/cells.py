"""Charts made of labelled rectangles, each of which leads to its images."""

from dataclasses import dataclass
from typing import Any

import pyqtgraph as pg
from PySide6.QtCore import QPointF, QRectF, Qt
from PySide6.QtGui import QColor, QKeyEvent, QMouseEvent, QPainter, QPaintEvent, QResizeEvent
from PySide6.QtWidgets import QToolTip, QWidget

from fissure.engine.report.style import bar_decimals, cell_text
from fissure.engine.results.blocks import Bars, Heatmap, Where
from fissure.gui.common.theme import GAP, colours, faded
from fissure.gui.common.widgets import scaled_font, tip
from fissure.gui.state.selection import Selection

_RIGHT = Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter
_CENTRE = Qt.AlignmentFlag.AlignCenter
_WIDEST_NAME, _FEW_ROWS = 110, 6

_MOVES = {Qt.Key.Key_Left: (-1, 0), Qt.Key.Key_Right: (1, 0)}
_MOVES |= {Qt.Key.Key_Up: (0, -1), Qt.Key.Key_Down: (0, 1)}
_CHOOSING = (Qt.Key.Key_Space, Qt.Key.Key_Return, Qt.Key.Key_Enter)


@dataclass(frozen=True)
class ChartCell:
    box: QRectF
    name: str
    detail: str
    images: Where


class _CellChart(QWidget):
    def __init__(self, block: Bars | Heatmap, selection: Selection) -> None:
        super().__init__()
        self._selection = selection
        self.setMouseTracking(True)
        self.setFocusPolicy(Qt.FocusPolicy.TabFocus)
        self.words = f"{block.x_label} {block.y_label}"  # tooltips explain the terms in these
        self._cursor = 0  # the area that the keyboard is on
        self.setFont(scaled_font(self, 0.85))
        self.line = self.fontMetrics().height()
        selection.rows_changed.connect(self.update)
        self.show_block(block)

    def show_block(self, block: Any) -> None:
        raise NotImplementedError

    def areas(self) -> list[ChartCell]:
        raise NotImplementedError

    def _at(self, position: QPointF) -> ChartCell | None:
        return next((area for area in self.areas() if area.box.contains(position)), None)

    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        area = self._at(event.position())
        self.setCursor(Qt.CursorShape.PointingHandCursor if area else Qt.CursorShape.ArrowCursor)
        text = tip(f"{area.name}\n{area.detail}", self.words) if area else tip("", self.words)
        QToolTip.showText(event.globalPosition().toPoint(), text, self)

    def mousePressEvent(self, event: QMouseEvent) -> None:
        if event.button() == Qt.MouseButton.LeftButton and (area := self._at(event.position())):
            self._selection.pick(area.name, area.images)

    def keyPressEvent(self, event: QKeyEvent) -> None:
        areas, key = self.areas(), Qt.Key(event.key())
        if not areas or key not in (*_MOVES, *_CHOOSING):
            return super().keyPressEvent(event)
        here = areas[min(self._cursor, len(areas) - 1)]
        if key in _CHOOSING:
            return self._selection.pick(here.name, here.images)
        (x, y), costs = _MOVES[key], {}
        for place, area in enumerate(areas):
            way = area.box.center() - here.box.center()
            if (ahead := way.x() * x + way.y() * y) > 1:  # straight ahead is nearer than aside
                costs[place] = ahead + 3 * abs(way.x() * y + way.y() * x)
        self._cursor = min(costs, key=costs.__getitem__, default=self._cursor)
        self.update()

    def name_width(self, names: list[str]) -> int:
        widest = max((self.fontMetrics().horizontalAdvance(name) for name in names), default=0)
        return min(widest + 2, _WIDEST_NAME)

    def write(
        self,
        painter: QPainter,
        box: QRectF,
        text: str,
        colour: str,
        align: Qt.AlignmentFlag = _CENTRE,
    ) -> None:
        painter.setPen(QColor(colour))
        shown = self.fontMetrics().elidedText(text, Qt.TextElideMode.ElideRight, int(box.width()))
        painter.drawText(box, align, shown)

    def outline_picked(self, painter: QPainter) -> None:
        for place, area in enumerate(self.areas()):
            if area.name == self._selection.pick_name:
                painter.setPen(pg.mkPen(colours().text, width=2))
                painter.drawRect(area.box)
            elif place == self._cursor and self.hasFocus():
                painter.setPen(pg.mkPen(colours().text, width=2, style=Qt.PenStyle.DotLine))
                painter.drawRect(area.box)


def _bar_text(block: Bars, height: float, signed: bool) -> str:
    sign, unit = "+" if signed and height else "", "%" if block.y_range == (0, 100) else ""
    return f"{height or 0:{sign},.{bar_decimals(block)}f}{unit}"


class BarsChart(_CellChart):
    def show_block(self, block: Bars) -> None:
        self._block = block
        self.setMinimumHeight((len(block.bars) + 1) * (self.line + 2) + 1)
        self.update()

    def areas(self) -> list[ChartCell]:
        block = self._block
        pitch = min((self.height() - self.line - 3) / max(len(block.bars), 1), 3 * self.line)
        return [
            ChartCell(
                QRectF(1, 1 + at * pitch, self.width() - 2, pitch),
                f"{block.x_label}: {bar.name}",
                detail,
                bar.images,
            )
            for at, (bar, detail) in enumerate(zip(block.bars, block.details, strict=True))
        ]

    def paintEvent(self, event: QPaintEvent) -> None:
        block, theme = self._block, colours()
        names = self.name_width([bar.name for bar in block.bars]) + GAP // 2
        room = self.width() - names - GAP - self.fontMetrics().horizontalAdvance("100.00%")
        low, high = block.y_range or (min([0, *block.heights]), max([0, *block.heights]))
        signed = low < 0 and not block.y_range
        if signed:  # with zero in the middle, a loss cannot be read as a gain
            low, high = -max(-low, high), max(-low, high)
        scale = room / (high - low or 1)
        with QPainter(self) as painter:
            bottom = 0.0
            for area, bar, height in zip(self.areas(), block.bars, block.heights, strict=True):
                y, thickness, bottom = area.box.top(), area.box.height(), area.box.bottom()
                self.write(painter, QRectF(0, y, names, thickness), bar.name, theme.text, _RIGHT)
                track = QRectF(names + GAP, y + thickness * 0.18, room, thickness * 0.64)
                painter.fillRect(track, QColor(theme.window))
                figure = QRectF(track.right(), y, self.width() - track.right() - 3, thickness)
                self.write(painter, figure, _bar_text(block, height, signed), theme.muted, _RIGHT)
                track.moveLeft(track.left() + scale * max(min(height, 0) - low, 0))
                track.setWidth(scale * (abs(height) - max(low, 0)))
                painter.fillRect(track, QColor(theme.series([bar.colour_role])[0]))
            if signed:
                painter.fillRect(QRectF(names + GAP + room / 2, 1, 1, bottom), QColor(theme.muted))
            label = QRectF(names + GAP, bottom, room, self.line + 2)
            self.write(painter, label, block.y_label, theme.muted)
            self.outline_picked(painter)


class HeatmapChart(_CellChart):
    def show_block(self, block: Heatmap) -> None:
        self._block = block
        self._values = {(row, column): value for row, column, value in block.cells}
        self._names = self.name_width([group.name for group in block.rows])
        self._footer = self.line
        self._fit()

    def resizeEvent(self, event: QResizeEvent) -> None:
        self._fit()

    def _fit(self) -> None:
        """The columns' names slant only if they have no room side by side."""
        rows, columns = len(self._block.rows), self._block.columns
        widest = self.name_width([group.name for group in columns])
        self._slanted = widest * len(columns) > self._grid().width()
        self._footer = int(widest * 0.72) + self.line if self._slanted else self.line
        padding = 5 if rows > _FEW_ROWS else 12
        title = self.fontMetrics().horizontalAdvance(self._block.y_label) + GAP
        grid = max(rows * (self.line + padding), title)
        self.setMinimumHeight(grid + self._footer + self.line + 4)
        self.update()

    def _grid(self) -> QRectF:
        left = self.line + self._names + GAP
        height = self.height() - self._footer - self.line - 4
        return QRectF(left, 1, self.width() - left - 1, height)

    def box(self, row: int, column: int) -> QRectF:
        grid = self._grid()
        width = grid.width() / len(self._block.columns)
        height = grid.height() / len(self._block.rows)
        return QRectF(grid.left() + column * width, grid.top() + row * height, width, height)

    def areas(self) -> list[ChartCell]:
        block, areas = self._block, []
        for (row, column), value in self._values.items():
            across, down = block.rows[row], block.columns[column]
            name = f"{block.y_label} {across.name}, {block.x_label.lower()} {down.name}"
            images = across.images + down.images
            areas.append(ChartCell(self.box(row, column), name, cell_text(block, value), images))
        return areas

    def paintEvent(self, event: QPaintEvent) -> None:
        block, theme, grid = self._block, colours(), self._grid()
        largest = max(self._values.values(), default=1) or 1
        with QPainter(self) as painter:
            for row, group in enumerate(block.rows):
                for column in range(len(block.columns)):
                    box = self.box(row, column).adjusted(0.5, 0.5, -0.5, -0.5)
                    value = self._values.get((row, column))
                    if value is None:
                        painter.fillRect(box, QColor(theme.window))
                        continue
                    if block.unit == "percent":  # it is the low ones that should catch the eye
                        fill = faded(theme.adversarial, 0.05 + 0.8 * (1 - value / 100))
                        ink = theme.text
                    else:  # on a root scale, a few mistakes show beside a thousand right answers
                        level = (value / largest) ** 0.5
                        fill = faded(theme.accent, 0.15 + 0.85 * level)
                        ink = theme.on_accent if level > 0.6 else theme.text
                    painter.fillRect(box, fill)
                    self.write(painter, box, cell_text(block, value), ink)
                name = QRectF(self.line + GAP // 2, box.top(), self._names, box.height())
                self.write(painter, name, group.name, theme.text, _RIGHT)
            self._write_column_names(painter, grid)
            title = QRectF(grid.left(), self.height() - self.line, grid.width(), self.line)
            self.write(painter, title, block.x_label, theme.muted)
            self.outline_picked(painter)
            painter.rotate(-90)
            title = QRectF(-grid.bottom(), 0, grid.height(), self.line)
            self.write(painter, title, block.y_label, theme.muted)

    def _write_column_names(self, painter: QPainter, grid: QRectF) -> None:
        for column, group in enumerate(self._block.columns):
            box = self.box(0, column)
            painter.save()
            if self._slanted:
                painter.translate(box.center().x(), grid.bottom() + GAP // 2)
                painter.rotate(-45)
                place = QRectF(-_WIDEST_NAME, -self.line / 2, _WIDEST_NAME, self.line)
            else:
                place = QRectF(box.left(), grid.bottom() + 2, box.width(), self.line)
            align = _RIGHT if self._slanted else _CENTRE
            self.write(painter, place, group.name, colours().text, align)
            painter.restore()
