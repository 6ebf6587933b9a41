"""A few classes, each with a bar for its share in one or two distributions."""

from collections.abc import Sequence

import numpy as np
from PySide6.QtCore import QRectF, Qt
from PySide6.QtGui import QColor, QPainter, QPaintEvent
from PySide6.QtWidgets import QWidget

from fissure.gui.common.theme import GAP, colours
from fissure.gui.common.widgets import scaled_font

_LEFT = Qt.AlignmentFlag.AlignLeft | Qt.AlignmentFlag.AlignVCenter
_RIGHT = Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter


def _rounded(share: float) -> str:
    return ">99%" if 0.995 <= share < 1 else f"{share:.0%}"


class ClassBars(QWidget):
    def __init__(self, lines: int) -> None:
        super().__init__()
        self.setFont(scaled_font(self, 0.88))
        self._most = lines
        self._line = self.fontMetrics().height() + 2
        self.classes: list[int] = []
        self.series: Sequence[tuple[str, str, np.ndarray]] = ()

    def show_shares(
        self, names: Sequence[str], series: Sequence[tuple[str, str, np.ndarray]]
    ) -> None:
        """Each series is a title, a colour role, and a share for each class."""
        self._names, self.series = names, series
        highest = np.max([shares for _, _, shares in series], axis=0)
        self.classes = np.argsort(-highest, kind="stable")[: self._most].tolist()
        self.setFixedHeight((len(self.classes) + 1) * self._line)
        self.update()

    def paintEvent(self, event: QPaintEvent) -> None:
        theme, metrics = colours(), self.fontMetrics()
        widest = max((metrics.horizontalAdvance(self._names[c]) for c in self.classes), default=0)
        names = max(min(widest + 2, self.width() // 3), 2 * GAP)
        figure = metrics.horizontalAdvance(">99%") + GAP // 2
        with QPainter(self) as painter:
            for line, number in enumerate(self.classes, 1):
                painter.setPen(theme.text)
                name = metrics.elidedText(self._names[number], Qt.TextElideMode.ElideRight, names)
                painter.drawText(QRectF(0, line * self._line, names, self._line), _LEFT, name)
            for place, (title, role, shares) in enumerate(self.series):
                width = (self.width() - names) / len(self.series) - GAP
                left = names + GAP + place * (width + GAP)
                painter.setPen(theme.muted)
                painter.drawText(QRectF(left, 0, width, self._line), _LEFT, title)
                for line, number in enumerate(self.classes, 1):
                    cell = QRectF(left, line * self._line, width, self._line)
                    painter.drawText(cell, _RIGHT, _rounded(shares[number]))
                    bar = cell.adjusted(0, 4, -figure, -4)
                    painter.fillRect(bar, QColor(theme.window))
                    bar.setWidth(bar.width() * float(shares[number]))
                    painter.fillRect(bar, QColor(getattr(theme, role)))
