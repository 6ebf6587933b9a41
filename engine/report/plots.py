"""Draws a result's plots on white, with Matplotlib and without a window."""

import io
import threading
import warnings
from collections.abc import Callable
from typing import Any, Literal, assert_never

import matplotlib
import msgspec
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from fissure.engine.report.document import COLOURS, Plot
from fissure.engine.report.fonts import FAMILY, drawable, fallbacks_for
from fissure.engine.report.label_places import clear_place
from fissure.engine.report.style import (
    LIGHT,
    bar_decimals,
    cell_text,
    dash_numbers,
    level_ticks,
    shortened,
)
from fissure.engine.results.blocks import (
    Bars,
    Curves,
    Guide,
    Heatmap,
    Landmark,
    Scatter,
    Series,
    matching,
)
from fissure.engine.results.columns import Columns

SIZE = (5.4, 3.7)  # inches
_PLATE = {"facecolor": "white", "edgecolor": "none", "alpha": 0.85, "pad": 1}  # behind a label
_LONGEST_NAME = 22
_MOST_VECTOR_POINTS = 2000
_MARKERS, _DASHES = "o^sDvP", ("-", "--", "-.", ":")
_STYLE = {
    "font.size": 10,
    "text.parse_math": False,  # a dollar sign in a name is a dollar sign
    "svg.fonttype": "none",
    "svg.hashsalt": "fissure",
    "text.color": COLOURS["text"],
    "axes.labelcolor": COLOURS["text"],
    "axes.edgecolor": COLOURS["rule"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": COLOURS["wash"],
    "xtick.color": COLOURS["muted"],
    "ytick.color": COLOURS["muted"],
    "legend.frameon": False,
    "legend.fontsize": 9,
}
_settings_lock = threading.Lock()  # Matplotlib's settings belong to the whole process

Legible = Callable[[str], str]


def draw(
    plot: Plot, columns: Columns, kind: Literal["png", "svg"], *, titled: bool = False
) -> bytes:
    fallbacks = fallbacks_for(msgspec.json.encode(plot).decode())
    text = fallbacks.legible if kind == "png" else drawable  # a browser has fonts of its own
    style: Any = {k: v for k, v in matplotlib.rcParamsDefault.items() if k != "backend"} | _STYLE
    style["font.family"] = [FAMILY, *fallbacks.files, "sans-serif"]
    style["font.sans-serif"] = [FAMILY, "Verdana"]
    file = io.BytesIO()
    with _settings_lock, matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = Figure(SIZE, dpi=220, layout="constrained")
        axes = figure.subplots()
        axes.set(xlabel=text(plot.x_label), ylabel=text(plot.y_label))
        if titled:
            figure.suptitle(text(plot.title), wrap=True)
        match plot:
            case Curves():
                _curves(axes, plot, text)
            case Scatter():
                _scatter(axes, plot, columns, text)
            case Bars():
                _bars(axes, plot, text)
            case Heatmap():
                _heatmap(axes, plot, text)
            case _:
                assert_never(plot)
        canvas = FigureCanvasAgg(figure) if kind == "png" else FigureCanvasSVG(figure)
        canvas.print_figure(file, format=kind, metadata={"Date": None} if kind == "svg" else None)
    return file.getvalue()


def _short(name: str, longest: int = _LONGEST_NAME) -> str:
    return shortened(name.replace("\n", " "), longest)


def _legend(axes: Axes, handles: list[Any], names: list[str], text: Legible) -> None:
    if len(handles) > 1:
        labels = [text(_short(name, 40)) for name in names]
        across = min(max(60 // (max(map(len, labels)) + 5), 1), len(labels))
        legend = axes.figure.legend(
            handles, ["-"] * len(labels), loc="outside lower center", ncols=across
        )
        # Set afterwards, because Matplotlib treats a leading underscore as "leave me out".
        for entry, label in zip(legend.get_texts(), labels, strict=True):
            entry.set_text(label)


def _guides(axes: Axes, guides: tuple[Guide, ...], text: Legible) -> None:
    for guide in guides:
        line = axes.axvline if guide.axis == "x" else axes.axhline
        line(guide.value, color=COLOURS["muted"], linestyle=(0, (4, 3)), linewidth=0.8)
        upright, (bottom, top) = guide.axis == "x", axes.get_ylim()
        # Above the plot stand the labels of the upright lines.
        hangs = not upright and top - guide.value < 0.08 * (top - bottom)
        axes.annotate(
            text(guide.label),
            (guide.value, 1) if upright else (1, guide.value),
            xytext=(0, -3 if hangs else 3),
            xycoords=("data", "axes fraction") if upright else ("axes fraction", "data"),
            textcoords="offset points",
            ha="center" if upright else "right",
            va="top" if hangs else "baseline",
            color=COLOURS["muted"],
            fontsize=9,
            bbox=_PLATE if guide.label else None,
        )


def _curves(axes: Axes, plot: Curves, text: Legible) -> None:
    places = {x for series in plot.series for x in series.x}
    counted = len(places) > 2 and all(x % 1 == 0 for x in places)
    # Values of ε are long, and would run into each other.
    axes.locator_params("x", nbins=5, integer=counted)
    if plot.x_unit == "levels":
        axes.set_xticks(*zip(*level_ticks(plot), strict=True))
    lines: list[object] = []
    colours = LIGHT.series([series.colour_role for series in plot.series])
    for number, (series, dash) in enumerate(zip(plot.series, dash_numbers(plot), strict=True)):
        drawn = _series(axes, series, colours[number], _DASHES[dash % len(_DASHES)], number)
        if series.name:
            lines.append(drawn)
    axes.margins(x=0.02)
    for limits, set_limits in ((plot.x_range, axes.set_xlim), (plot.y_range, axes.set_ylim)):
        if limits and (room := 0.02 * (limits[1] - limits[0])):
            set_limits(limits[0] - room, limits[1] + room)
    axes.grid(axis="y")
    _guides(axes, plot.guides, text)
    _landmarks(axes, plot.landmarks, text)
    _legend(axes, lines, [series.name for series in plot.series if series.name], text)


def _series(axes: Axes, series: Series, colour: str, dash: str, number: int) -> object:
    marker: Any = _MARKERS[number % len(_MARKERS)]
    if series.style == "bins":
        look: dict[str, Any] = {"facecolor": (colour, 0.2), "edgecolor": colour, "linewidth": 1.2}
        return axes.fill(*(series.outline() if series.x else ([0], [0])), **look)[0]
    if series.style == "dots":
        return _dots(axes, series.x, series.y, colour, number)
    if series.low:
        axes.fill_between(series.x, series.low, series.high, color=colour, alpha=0.15, lw=0)
    marker = marker if len(series.x) <= 15 and series.style == "line" else ""
    return axes.plot(series.x, series.y, color=colour, ls=dash, marker=marker, ms=4, lw=2)[0]


def _dots(axes: Axes, x: Any, y: Any, colour: str, number: int) -> object:
    marker: Any = _MARKERS[number % len(_MARKERS)]
    many = len(x) > _MOST_VECTOR_POINTS
    return axes.scatter(x, y, s=14, c=colour, marker=marker, alpha=0.6, lw=0, rasterized=many)


def _landmarks(axes: Axes, landmarks: tuple[Landmark, ...], text: Legible) -> None:
    points = np.concatenate([np.empty((0, 2)), *(dots.get_offsets() for dots in axes.collections)])
    spans = np.ptp([axes.get_xlim(), axes.get_ylim()], axis=1)
    for mark in landmarks:
        size = 13 if len(mark.text) < 4 else 9
        place = {"ha": "center", "va": "center", "fontsize": size}
        x, y = clear_place(mark, points, spans)
        axes.text(x, y, text(mark.text), place, color=COLOURS["muted"], bbox=_PLATE)


def _scatter(axes: Axes, plot: Scatter, columns: Columns, text: Legible) -> None:
    drawn, names = [], []
    colours = LIGHT.series([group.colour_role for group in plot.groups])
    placed = plot.x_column in columns and plot.y_column in columns
    for number, (group, colour) in enumerate(zip(plot.groups, colours, strict=True)):
        if placed and (rows := matching(group.images, columns)).any():
            x, y = columns[plot.x_column][rows], columns[plot.y_column][rows]
            drawn.append(_dots(axes, x, y, colour, number))
            names.append(f"{group.name} ({len(x):,})")
    if plot.extent:
        left, right, bottom, top = plot.extent
        wide, high = 0.02 * (right - left), 0.02 * (top - bottom)
        axes.set(xlim=(left - wide, right + wide), ylim=(bottom - high, top + high))
    _landmarks(axes, plot.landmarks, text)
    _guides(axes, plot.guides, text)
    _legend(axes, drawn, names, text)


def _name_ticks(axes: Axes, names: list[str], text: Legible) -> None:
    labels = [text(_short(name)) for name in names]
    if len(labels) * max(map(len, labels), default=0) > 45:
        axes.set_xticks(range(len(labels)), labels, rotation=45, ha="right", fontsize=8)
        for label in axes.get_xticklabels():
            label.set_rotation_mode("anchor")
    else:
        axes.set_xticks(range(len(labels)), labels)
    axes.tick_params(length=0)


def _bars(axes: Axes, plot: Bars, text: Legible) -> None:
    colours = [LIGHT.series([bar.colour_role])[0] for bar in plot.bars]
    heights = np.array(plot.heights, dtype=float)
    bars = axes.bar(range(len(heights)), heights, 0.7, color=colours)
    axes.bar_label(bars, fmt=f"{{:,.{bar_decimals(plot)}f}}", fontsize=8, padding=2)
    _name_ticks(axes, [bar.name for bar in plot.bars], text)
    if plot.y_range:
        axes.set_ylim(*plot.y_range)
    if (heights < 0).any():
        axes.axhline(0, color=COLOURS["muted"], linewidth=0.8)
    axes.grid(axis="y")


def _heatmap(axes: Axes, plot: Heatmap, text: Legible) -> None:
    values = np.full((len(plot.rows), len(plot.columns)), np.nan)
    for row, column, value in plot.cells:
        values[row, column] = value
    scale = Normalize(0, 100 if plot.unit == "percent" else np.nanmax(values, initial=1))
    edges = (np.arange(count + 1) - 0.5 for count in values.shape[::-1])
    colours = matplotlib.colormaps["cividis"].with_extremes(bad=COLOURS["wash"])
    axes.pcolormesh(*edges, values, cmap=colours, norm=scale, edgecolors="white", linewidth=0.8)
    size = 9 if max(values.shape) <= 10 else 6
    for row, column, value in plot.cells:
        shown = cell_text(plot, value)
        ink = "white" if scale(value) < 0.55 else COLOURS["text"]
        axes.text(column, row, shown, ha="center", va="center", color=ink, fontsize=size)
    _name_ticks(axes, [column.name for column in plot.columns], text)
    names = [text(_short(row.name)) for row in plot.rows]
    axes.set_yticks(range(len(names)), names, fontsize=size + 1)
    axes.invert_yaxis()
    axes.spines[:].set_visible(False)
