"""Lines, each point of which leads to its images."""

import numpy as np
import pyqtgraph as pg
from PySide6.QtCore import Qt

from fissure.engine.report.style import dash_numbers, level_ticks, x_text
from fissure.engine.results.blocks import Curves, Series
from fissure.gui.common.theme import colours, faded
from fissure.gui.results.charts.plot import InteractivePlot
from fissure.gui.state.selection import Selection

_DASHES = [(Qt.PenStyle.SolidLine, "━"), (Qt.PenStyle.DashLine, "╍"), (Qt.PenStyle.DotLine, "┉")]
_SIGNS = {"dots": "●", "bins": "■"}
_FEW_POINTS = 12


class CurvesPlot(InteractivePlot):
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
        series_colours = colours().series([series.colour_role for series in block.series])
        for series, colour, dash in zip(
            block.series, series_colours, dash_numbers(block), strict=True
        ):
            style, sign = _DASHES[dash % len(_DASHES)]
            self._items += _drawn(series, colour, style)
            if series.name:
                keys.append((_SIGNS.get(series.style, sign), colour, series.name))
        for item in self._items:
            self.box.addItem(item)
        self._owners = [(s, place) for s in block.series for place in range(len(s.x))]
        self.points = np.array([(s.x[at], s.y[at]) for s, at in self._owners]).reshape(-1, 2)
        self.ranges = _ranges(block, self.points)
        left, right = self.ranges["xRange"]
        counted = len(self.points) and (self.points[:, 0] % 1 == 0).all() and 1 < right - left < 9
        # There is no round 0.4.
        self.canvas.getAxis("bottom").setTickSpacing(levels=[(1, 0)] if counted else None)
        if block.x_unit == "levels":
            self.canvas.getAxis("bottom").setTicks([level_ticks(block)])
        self.guides.show(block.guides)
        self.show_landmarks(block.landmarks)
        self.show_legend(keys)
        self.fit()

    def describe(self, point: int) -> str:
        series, place = self._owners[point]
        band = f" ({series.low[place]:.3g} to {series.high[place]:.3g})" if series.low else ""
        return (
            f"{series.name}\n{self._block.x_label}: {x_text(self._block, series.x[place])}\n"
            f"{self._block.y_label}: {series.y[place]:.4g}{band}"
        )

    def choose(self, point: int) -> None:
        series, place = self._owners[point]
        if series.images:
            name = f"{self._block.title}, at {x_text(self._block, series.x[place])}"
            self._selection.pick(name, series.images[place])


def _ranges(block: Curves, points: np.ndarray) -> dict[str, tuple[float, float]]:
    corners = [points[np.isfinite(points).all(1)]]
    for series in (s for s in block.series if s.style == "bins" and s.x):
        half = series.bin_width / 2
        corners.append(np.array([(min(series.x) - half, 0), (max(series.x) + half, 0)]))
    reach = np.concatenate(corners)
    low, high = (reach.min(0), reach.max(0)) if len(reach) else ((0, 0), (1, 1))
    joined = any(series.style in ("line", "dashed") for series in block.series)
    xs, ys = [low[0], high[0], *([0] if joined else [])], [low[1], high[1]]
    for guide in block.guides:
        if np.isfinite(guide.value):
            (xs if guide.axis == "x" else ys).append(guide.value)
    return {
        "xRange": block.x_range or (min(xs), max(xs)),
        "yRange": block.y_range or (min(ys), max(ys)),
    }


def _drawn(series: Series, colour: str, style: Qt.PenStyle) -> list[pg.GraphicsObject]:
    x, y = np.array(series.x, float), np.array(series.y, float)
    if not len(x):
        return []
    if series.style == "dots":
        return [pg.ScatterPlotItem(x, y, size=6, pen=None, brush=faded(colour, 0.65))]
    if series.style == "bins":
        # Outlines, so that histograms which overlap can all be read.
        look = {"pen": pg.mkPen(colour, width=1.5), "brush": faded(colour, 0.2), "fillLevel": 0}
        return [pg.PlotCurveItem(*series.outline(), **look)]
    pen = pg.mkPen(colour, width=2, style=style)
    items = [pg.PlotCurveItem(x, y, pen=pen, antialias=True, connect="finite")]
    if len(x) <= _FEW_POINTS and series.style == "line":
        items.append(pg.ScatterPlotItem(x, y, size=6, pen=None, brush=colour))
    if series.low:
        edges = (pg.PlotCurveItem(x, np.array(edge, float)) for edge in (series.low, series.high))
        items.insert(0, pg.FillBetweenItem(*edges, brush=faded(colour, 0.2)))
    return items
