"""One point for each image. Click a point, or draw a loop round several."""

import numpy as np
import pyqtgraph as pg
from PySide6.QtCore import QPointF, Qt, QTimer

from fissure.engine.results.blocks import Scatter, matching
from fissure.gui.common.theme import colours, faded
from fissure.gui.results.charts.plot import InteractivePlot
from fissure.gui.state.selection import Selection

_SYMBOLS = [("o", "●"), ("t1", "▲"), ("s", "■"), ("d", "◆"), ("t", "▼"), ("star", "★")]
_LEAST_LOOP = 6  # pixels; a smaller movement is a click
_MOST_DRAWN = 3000  # points in one layer; all of them can still be clicked and lassoed
_FINEST_GRID = 256


def thinned(points: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Keeps, of many points, one for each cell of a grid over the view, so that outliers stay."""
    if len(points) <= _MOST_DRAWN:
        return points
    places = (points - low) / np.maximum(high - low, 1e-300)
    seen = np.flatnonzero(((places >= 0) & (places < 1)).all(1))
    side = _FINEST_GRID
    while len(seen) > _MOST_DRAWN:
        owners = np.full((side, side), -1)
        owners[tuple((places[seen] * side).astype(int).T)] = seen
        seen, side = owners[owners >= 0], side * 3 // 4
    return points[seen]


def inside(points: np.ndarray, polygon: np.ndarray) -> np.ndarray:
    """Marks the points that lie in the polygon, by the even-odd rule."""
    near = ((points >= polygon.min(0)) & (points <= polygon.max(0))).all(1)
    x, y = points[near].T
    result = np.zeros(len(x), bool)
    for (x0, y0), (x1, y1) in zip(polygon, np.roll(polygon, 1, 0), strict=True):
        if y0 != y1:
            result ^= ((y0 > y) != (y1 > y)) & (x < x0 + (y - y0) * (x1 - x0) / (y1 - y0))
    near[near] = result
    return near


class ScatterPlot(InteractivePlot):
    def __init__(self, block: Scatter, selection: Selection) -> None:
        super().__init__(block.x_label, block.y_label)
        self._selection = selection
        self._layers: list[tuple[pg.ScatterPlotItem, np.ndarray]] = []
        self._settle = QTimer(self, singleShot=True, interval=80)
        self._settle.timeout.connect(self._place_points)
        self.box.sigRangeChanged.connect(lambda: self._settle.start())
        self._loop: list[tuple[float, float]] = []
        self._loop_line = pg.PlotCurveItem(pen=pg.mkPen(colours().text, style=Qt.PenStyle.DashLine))
        self._loop_line.setZValue(10)
        self.box.addItem(self._loop_line, ignoreBounds=True)
        self._current = self.marker(colours().text)
        self.canvas.setCursor(Qt.CursorShape.CrossCursor)
        selection.rows_changed.connect(self._draw)
        selection.current_changed.connect(self._mark_current)
        self.show_block(block)

    def show_block(self, block: Scatter) -> None:
        self._block = block
        self.guides.show(block.guides)
        self.show_landmarks(block.landmarks)
        self._draw()

    def _draw(self) -> None:
        block, view = self._block, self._selection.view
        for item, _ in self._layers:
            self.box.removeItem(item)
        self._layers, self.points, self._rows = [], np.empty((0, 2)), np.empty(0, np.int64)
        self._groups: list[str] = []
        if view is None or not {block.x_column, block.y_column} <= set(view.columns):
            return
        places = np.stack([view.columns[block.x_column], view.columns[block.y_column]], 1) * 1.0
        shown = np.zeros(len(places), bool)
        shown[self._selection.rows] = True
        series_colours = colours().series([group.colour_role for group in block.groups])
        keys = []
        for number, group in enumerate(block.groups):
            rows = np.flatnonzero(matching(group.images, view.columns) & np.isfinite(places).all(1))
            colour = series_colours[number]
            symbol, sign = _SYMBOLS[number % len(_SYMBOLS)]
            layers = (
                (rows[~shown[rows]], colours().border),
                (rows[shown[rows]], faded(colour, 0.65)),
            )
            for depth, (part, fill) in enumerate(layers):
                brush = pg.mkBrush(fill)  # one for all: a brush each is slow
                item = pg.ScatterPlotItem(symbol=symbol, size=6, pen=None, brush=brush)
                item.setZValue(depth)
                self.box.addItem(item)
                self._layers.append((item, places[part]))
            keys.append((sign, colour, group.name))
            self._rows = np.concatenate([self._rows, rows])
            self._groups += [group.name] * len(rows)
        self.points = places[self._rows]
        if block.extent:
            self.ranges = {"xRange": block.extent[:2], "yRange": block.extent[2:]}
        elif len(self.points):
            low, high = self.points.min(0), self.points.max(0)
            self.ranges = {"xRange": (low[0], high[0]), "yRange": (low[1], high[1])}
        self.show_legend(keys)
        self._mark_current()
        self.fit()
        self._place_points()

    def _place_points(self) -> None:
        self._settle.stop()
        low, high = np.array(self.box.viewRange()).T
        for item, places in self._layers:
            item.setData(pos=thinned(places, low, high))

    def _mark_current(self) -> None:
        row = self._selection.row_of(self._selection.current)
        self._current.setData(pos=self.points[self._rows == row])

    def describe(self, point: int) -> str:
        (x, y), block = self.points[point], self._block
        return f"{self._groups[point]}\n{block.x_label}: {x:.3g}\n{block.y_label}: {y:.3g}"

    def choose(self, point: int) -> None:
        if view := self._selection.view:
            self._selection.set_current(int(view.ids[self._rows[point]]))

    def pressed(self, position: QPointF) -> None:
        self._loop = []
        self.dragged(position)

    def dragged(self, position: QPointF) -> None:
        x, y = self.in_data(position)
        self._loop.append((x, y))
        self._loop_line.setData(*np.array([*self._loop, self._loop[0]]).T)

    def released(self, position: QPointF) -> None:
        loop, self._loop = np.array(self._loop).reshape(-1, 2), []
        self._loop_line.setData([], [])
        view = self._selection.view
        if len(loop) < 3 or np.ptp(self.on_screen(loop), axis=0).max() < _LEAST_LOOP:
            super().released(position)
        elif view:
            caught = view.ids[self._rows[inside(self.points, loop)]]
            self._selection.pick(f"Lasso on the {self._block.title}", caught)
