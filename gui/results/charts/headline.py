"""The card of one figure."""

from PySide6.QtGui import QResizeEvent
from PySide6.QtWidgets import QBoxLayout

from fissure.engine.results.blocks import Headline
from fissure.gui.common.theme import GAP
from fissure.gui.common.widgets import STRETCH, Card, Text, column, row, tip
from fissure.gui.state.selection import Selection


class HeadlineCard(Card):
    def __init__(self, selection: Selection) -> None:
        super().__init__()
        self.value = Text(scale=1.5, bold=True)
        self._label, self._detail = Text(wrap=True), Text(role="muted", scale=0.85)
        self._detail.setMinimumWidth(1)
        self.value.setMinimumWidth(1)
        self._block = Headline("", "")
        self._figures = row(self.value, self._detail, grow=self._detail)
        self.setLayout(column(self._label, self._figures, STRETCH, gap=2))
        self.setContentsMargins(GAP, GAP // 2, GAP, GAP // 2)
        self._selection = selection
        self.clicked.connect(self._choose)

    def show_block(self, block: Headline) -> None:
        self._block = block
        self.value.setText(block.value)
        self._label.setText(block.label)
        help = f"{block.label}: {block.value}\n{block.detail}\n\n{block.help}".strip()
        self.setToolTip(tip(help))
        for text in (self._label, self.value, self._detail):
            text.explain(help)
        self.setAccessibleName(f"{block.label}: {block.value}")
        self.set_clickable(block.images is not None)
        self._arrange()

    def resizeEvent(self, event: QResizeEvent) -> None:
        self._arrange()

    def _arrange(self) -> None:
        """The detail stands beside the figure if it fits there, and otherwise below it."""
        metrics, lines = self._detail.fontMetrics(), self._block.detail.split(" · ")
        wanted = max(map(metrics.horizontalAdvance, lines)) + self.value.sizeHint().width()
        beside = wanted + 3 * GAP + 2 * self.frameWidth() + 2 <= self.width()
        self._detail.setWordWrap(not beside)
        self._detail.setText(("\n" if beside else " · ").join(lines))
        ways = QBoxLayout.Direction
        self._figures.setDirection(ways.LeftToRight if beside else ways.TopToBottom)
        self._figures.setSpacing(GAP if beside else 0)

    def _choose(self) -> None:
        if self._block.images is not None:
            self._selection.pick(self._block.label, self._block.images)
