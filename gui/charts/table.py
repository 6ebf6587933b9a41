"""A table, each cell of which leads to its images."""

from PySide6.QtCore import Qt
from PySide6.QtGui import QResizeEvent
from PySide6.QtWidgets import QTableWidget, QTableWidgetItem

from fissure.engine.results import Table
from fissure.gui.selection import Selection
from fissure.gui.widgets import tip

_NARROWEST = 160


class TableChart(QTableWidget):
    def __init__(self, block: Table, selection: Selection) -> None:
        super().__init__()
        self._selection = selection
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
                heading.setToolTip(tip(helps.get(name, ""), name))
        for row, cells in enumerate(block.rows):
            for column, cell in enumerate(cells):
                self.setItem(row, column, item := QTableWidgetItem(cell.text))
                item.setToolTip(tip("", cell.text))
        self._fit()

    def resizeEvent(self, event: QResizeEvent) -> None:
        super().resizeEvent(event)
        self._fit()

    def _fit(self) -> None:
        """Spare width is shared out. If there is too little, the widest column wraps."""
        self.resizeColumnsToContents()
        widths = [self.columnWidth(column) for column in range(self.columnCount())]
        spare = self.viewport().width() - sum(widths)
        for column, width in enumerate(widths):
            wrapped = max(width + spare, min(width, _NARROWEST)) if width == max(widths) else width
            self.setColumnWidth(column, width + spare // len(widths) if spare > 0 else wrapped)
        self.resizeRowsToContents()
        bar = self.horizontalScrollBar().sizeHint().height()
        header = self.horizontalHeader().sizeHint().height()
        self.setFixedHeight(header + self.verticalHeader().length() + bar)

    def _choose(self, row: int, column: int) -> None:
        cells = self._block.rows[row]
        if (images := cells[column].images) is not None:
            name = (
                cells[0].text
                if images == cells[0].images
                else f"{cells[0].text}: {self._block.header[column]}"
            )
            self._selection.pick(name, images)
