"""The numbers behind a table or a plot, as rows for a spreadsheet."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import assert_never

from fissure.engine.results.blocks import Bars, Chart, Curves, Heatmap, Scatter, Table, matching
from fissure.engine.results.columns import Columns

Rows = list[Sequence[object]]


def numbers_of(chart: Chart, columns: Columns) -> tuple[Sequence[str], Rows]:
    """Returns a header and its rows."""
    match chart:
        case Table():
            texts = [[cell.text.replace("\n", "; ") for cell in row] for row in chart.rows]
            return [name.replace("\n", " ") for name in chart.header], list(texts)
        case Curves():
            rows: Rows = [
                (one.name, *point)
                for one in chart.series
                for point in zip_longest(one.x, one.y, one.low, one.high, fillvalue="")
            ]
            return ("Series", chart.x_label, chart.y_label, "Low", "High"), rows
        case Bars():
            names = (bar.name for bar in chart.bars)
            rows = list(zip(names, chart.heights, chart.details, strict=True))
            return (chart.x_label, chart.y_label, "Detail"), rows
        case Heatmap():
            rows = [(chart.rows[r].name, chart.columns[c].name, v) for r, c, v in chart.cells]
            return (chart.y_label, chart.x_label, chart.unit.capitalize()), rows
        case Scatter():
            wanted = ("source", chart.x_column, chart.y_column)
            rows = []
            for group in chart.groups if set(wanted) <= set(columns) else ():
                chosen = matching(group.images, columns)
                values = (columns[name][chosen].tolist() for name in wanted)
                rows += [(group.name, *point) for point in zip(*values, strict=True)]
            return ("Group", "Image number", chart.x_label, chart.y_label), rows
        case _:
            assert_never(chart)
