"""Lines, each point of which leads to its images."""

from collections import Counter

import numpy as np
import pyqtgraph as pg
from PySide6.QtCore import Qt

from fissure.engine.results import Curves, Series
from fissure.gui.charts.plot import Plot
from fissure.gui.selection import Selection
from fissure.gui.theme import colours, faded

_DASHES = [(Qt.PenStyle.SolidLine, "━"), (Qt.PenStyle.DashLine, "╍"), (Qt.PenStyle.DotLine, "┉")]
_FEW_POINTS = 12


class CurvesPlot(Plot):
    def __init__(self, block: Curves, selection: Selection) -> None:
        super().__init__(block.x_label, block.y_label)
        self._selection = selection
        self._items: list[pg.GraphicsObject] = []
        self.show_block(block)

    def show_block(self, block: Curves) -> None:
        self._block = block
        for item in self._items:
            self.box.removeItem(item)
        self._items, keys = [], []
        used: Counter[str] = Counter()
        for number, series in enumerate(block.series):
            colour = colours().series(series.shade, used[series.shade])
            used[series.shade] += 1
            style, sign = _DASHES[number % len(_DASHES)]
            self._items += _drawn(series, colour, style)
            keys.append((sign, colour, series.name))
        for item in self._items:
            self.box.addItem(item)
        self._owners = [(s, place) for s in block.series for place in range(len(s.x))]
        self.points = np.array([(s.x[at], s.y[at]) for s, at in self._owners]).reshape(-1, 2)
        if len(self.points):
            low, high = self.points.min(0), self.points.max(0)
            self.ranges = {
                "xRange": (min(low[0], 0), high[0]),
                "yRange": block.y_range or (low[1], high[1]),
            }
        self.show_guides(block.guides)
        self.show_legend(keys)
        self.fit()

    def describe(self, point: int) -> str:
        series, place = self._owners[point]
        band = f" ({series.low[place]:.3g} to {series.high[place]:.3g})" if series.low else ""
        return (
            f"{series.name}\n{self._block.x_label}: {series.x[place]:.4g}\n"
            f"{self._block.y_label}: {series.y[place]:.4g}{band}"
        )

    def choose(self, point: int) -> None:
        series, place = self._owners[point]
        if series.images:
            name = f"{self._block.title}, at {series.x[place]:.3g}"
            self._selection.pick(name, series.images[place])


def _drawn(series: Series, colour: str, style: Qt.PenStyle) -> list[pg.GraphicsObject]:
    x, y = np.array(series.x, float), np.array(series.y, float)
    items = [pg.PlotCurveItem(x, y, pen=pg.mkPen(colour, width=2, style=style), antialias=True)]
    if len(x) <= _FEW_POINTS:
        items.append(pg.ScatterPlotItem(x, y, size=6, pen=None, brush=colour))
    if series.low:
        edges = (pg.PlotCurveItem(x, np.array(edge, float)) for edge in (series.low, series.high))
        items.insert(0, pg.FillBetweenItem(*edges, brush=faded(colour, 0.2)))
    return items
