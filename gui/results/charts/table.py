"""A table, each cell of which leads to its images."""

from bisect import bisect_right
from collections.abc import Callable

from PySide6.QtCore import Qt
from PySide6.QtGui import QResizeEvent
from PySide6.QtWidgets import QTableWidget, QTableWidgetItem

from fissure.engine.report.texts import without_flags
from fissure.engine.results.blocks import Table
from fissure.gui.common.widgets import tip
from fissure.gui.state.selection import Selection

_PADDING = 14  # of a cell, left and right together


def shared_out(room: int, least: list[int], wanted: list[int]) -> list[int]:
    """Spare room is split evenly. If there is too little, the widest columns give way first."""
    if (spare := room - sum(wanted)) >= 0:
        return [width + spare // len(wanted) for width in wanted]

    def capped(most: int) -> list[int]:
        return [max(low, min(width, most)) for low, width in zip(least, wanted, strict=True)]

    return capped(bisect_right(range(max(wanted)), room, key=lambda most: sum(capped(most))) - 1)


class TableChart(QTableWidget):
    def __init__(self, block: Table, selection: Selection) -> None:
        super().__init__()
        self._selection = selection
        self.setTextElideMode(Qt.TextElideMode.ElideNone)
        self.setEditTriggers(QTableWidget.EditTrigger.NoEditTriggers)
        self.setSelectionMode(QTableWidget.SelectionMode.SingleSelection)
        self.setVerticalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.setTabKeyNavigation(False)  # Tab leaves it; the arrows move in it
        self.setShowGrid(False)
        self.setAlternatingRowColors(True)
        self.verticalHeader().hide()
        self.horizontalHeader().setDefaultAlignment(Qt.AlignmentFlag.AlignLeft)
        self.cellClicked.connect(self._choose)
        self.cellActivated.connect(self._choose)
        self.show_block(block)

    def show_block(self, block: Table) -> None:
        self._block = block
        self.setColumnCount(len(block.header))
        self.setRowCount(len(block.rows))
        self.setHorizontalHeaderLabels(block.header)
        view = self._selection.view
        helps = {about.label: about.help for about in view.about.values()} if view else {}
        for place, name in enumerate(block.header):
            if heading := self.horizontalHeaderItem(place):
                heading.setToolTip(tip(helps.get(name.replace("\n", " "), ""), name))
        for row, cells in enumerate(block.rows):
            for column, cell in enumerate(cells):
                self.setItem(row, column, item := QTableWidgetItem(without_flags(cell.text)))
                item.setToolTip(tip("", cell.text))
        self._widths = self._widest(str.split), self._widest(str.splitlines)
        self._fit()

    def _widest(self, pieces: Callable[[str], list[str]]) -> list[int]:
        """For each column, the width of its widest piece of text. Headings are never wrapped."""
        advance, widths = self.fontMetrics().horizontalAdvance, []
        for column in range(self.columnCount()):
            texts = (cell.text for row in self._block.rows for cell in row[column : column + 1])
            widest = max((advance(piece) for text in texts for piece in pieces(text)), default=0)
            widths.append(max(widest + _PADDING, self.horizontalHeader().sectionSizeHint(column)))
        return widths

    def resizeEvent(self, event: QResizeEvent) -> None:
        super().resizeEvent(event)
        self._fit()

    def _fit(self) -> None:
        for column, width in enumerate(shared_out(self.viewport().width(), *self._widths)):
            self.setColumnWidth(column, width)
        self.resizeRowsToContents()
        bar = self.horizontalScrollBar().sizeHint().height()
        header = self.horizontalHeader().sizeHint().height()
        self.setFixedHeight(header + self.verticalHeader().length() + bar)

    def _choose(self, row: int, column: int) -> None:
        cells = self._block.rows[row]
        if (images := cells[column].images) is not None:
            name = cells[0].text
            if images != cells[0].images:
                name += ": " + self._block.header[column].replace("\n", " ")
            self._selection.pick(name, images)
