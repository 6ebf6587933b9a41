"""A run's result as plain data, which the window and the report draw without knowing the method.

Anything that stands for images carries a `Where`: the conditions on the run's columns that pick
them out. That is how every number leads to its images.
"""

import operator
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from msgspec import Struct, field

from fissure.engine.results.columns import Columns

Tone = Literal["plain", "good", "warning", "bad"]
Outcome = Literal["pass", "fail", "inconclusive"]
Operator = Literal["=", "≠", "<", "≤", ">", "≥"]
ColourRole = Literal["clean", "adversarial", "detected", "retrained", "other"]

OPERATORS = {"=": operator.eq, "≠": operator.ne, "<": operator.lt}
OPERATORS |= {"≤": operator.le, ">": operator.gt, "≥": operator.ge}


class Condition(Struct, frozen=True, array_like=True):
    column: str
    op: Operator
    value: bool | int | float | str


Where = tuple[Condition, ...]


def where(**equal: bool | int | float | str) -> Where:
    return tuple(Condition(column, "=", value) for column, value in equal.items())


def matching(conditions: Where, columns: Columns) -> np.ndarray:
    """A mask of the rows that meet every condition. A row without a value meets none."""
    mask = np.ones(len(columns["source"]), dtype=bool)
    for condition in conditions:
        values = columns.get(condition.column)
        if values is None:
            return np.zeros_like(mask)
        has_value = values == values  # false for NaN alone, in a column of any type
        mask &= OPERATORS[condition.op](values, condition.value) & has_value
    return mask


class Headline(Struct, frozen=True, tag=True):
    """One number that the reader should see first."""

    label: str
    value: str
    detail: str = ""
    help: str = ""
    images: Where | None = None


class Note(Struct, frozen=True, tag=True):
    text: str
    tone: Tone = "plain"
    images: Where | None = None
    prominent: bool = False  # it stands beside the verdict, and on a report's first page


class Finding(Struct, frozen=True, tag=True):
    """A sentence that is shown with the first few of its images, in the order of a column."""

    text: str
    images: Where
    order: str | None = None
    descending: bool = False


class Scenario(Struct, frozen=True):
    """One of an audit's questions, with a verdict of its own. It has none while work goes on."""

    key: str
    question: str
    outcome: Outcome | None
    answer: str  # one or two plain sentences, with the figure
    required: bool  # it decides the overall verdict
    reasons: tuple[str, ...] = ()
    images: Where | None = None  # those that went wrong


class Scenarios(Struct, frozen=True, tag=True):
    scenarios: tuple[Scenario, ...]


class NextStep(Struct, frozen=True, tag=True):
    """Advice, with the figure that it rests on.

    Its `button` opens the form of `method` with `settings`, for the run's model or, with
    `on_new_model`, for the one that the run made. With `review` it opens the review of labels
    instead, and with `report` it saves a report.
    """

    text: str
    evidence: str
    images: Where | None = None
    method: str | None = None
    settings: dict[str, Any] = {}
    review: bool = False
    button: str = ""
    report: bool = False
    on_new_model: bool = False

    @property
    def can_be_taken(self) -> bool:
        return bool(self.method or self.review or self.report)


SAVE_A_REPORT = NextStep("Hand on what was found.", "", button="Save a report…", report=True)


class Gist(Struct, frozen=True, tag=True):
    """What was found, in one sentence without a research term. It opens a result.

    A result that takes over another's blocks may hold several. Only the first is shown, and none
    beside a `Verdict`: see `with_one_opening`.
    """

    text: str
    images: Where | None = None


class Verdict(Struct, frozen=True, tag=True):
    outcome: Outcome
    sentence: str
    reasons: tuple[str, ...] = ()
    scope: str = ""  # what was audited, and what the attacker was allowed


class Cell(Struct, frozen=True, omit_defaults=True):
    text: str
    images: Where | None = None


class Table(Struct, frozen=True, tag=True):
    title: str
    caption: str
    header: tuple[str, ...]
    rows: tuple[tuple[Cell, ...], ...]


class Series(Struct, frozen=True):
    """A line, with an optional band from `low` to `high` and one `Where` per point.

    "dots" are not joined. "bins" is a histogram: `x` holds the middles of equally wide bins.
    """

    name: str
    x: tuple[float, ...]
    y: tuple[float, ...]
    colour_role: ColourRole = field(default="other", name="shade")
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()
    images: tuple[Where, ...] = ()
    style: Literal["line", "dashed", "dots", "bins"] = "line"

    @property
    def bin_width(self) -> float:
        gaps = np.diff(np.unique(self.x))
        return float(gaps.min()) if len(gaps) else 1.0

    def outline(self) -> tuple[np.ndarray, np.ndarray]:
        """The corners of a histogram, from zero back to zero. A bin that is left out is empty."""
        width, first = self.bin_width, min(self.x)
        places = np.rint((np.array(self.x) - first) / width).astype(int)
        heights = np.bincount(places, np.nan_to_num(self.y))
        edges = first + width * (np.arange(len(heights) + 1) - 0.5)
        return edges.repeat(2), np.pad(heights.repeat(2), 1)


class Guide(Struct, frozen=True):
    """A dashed line across a plot, where `axis` has the given value."""

    axis: Literal["x", "y"]
    value: float
    label: str = ""


class Landmark(Struct, frozen=True):
    text: str
    x: float
    y: float


class Curves(Struct, frozen=True, tag=True):
    title: str
    caption: str
    x_label: str
    y_label: str
    series: tuple[Series, ...]
    y_range: tuple[float, float] | None = None
    guides: tuple[Guide, ...] = ()
    x_range: tuple[float, float] | None = None
    landmarks: tuple[Landmark, ...] = ()
    x_unit: Literal["plain", "levels"] = "plain"  # "levels" shows x as so many 255ths


class Group(Struct, frozen=True):
    name: str
    images: Where
    colour_role: ColourRole = field(default="other", name="shade")


class Scatter(Struct, frozen=True, tag=True):
    """One point per image, placed by two of its columns."""

    title: str
    caption: str
    x_column: str
    y_column: str
    x_label: str
    y_label: str
    groups: tuple[Group, ...]
    extent: tuple[float, float, float, float] | None = None  # left, right, bottom, top
    guides: tuple[Guide, ...] = ()
    landmarks: tuple[Landmark, ...] = ()


class Bars(Struct, frozen=True, tag=True):
    title: str
    caption: str
    x_label: str
    y_label: str
    bars: tuple[Group, ...]
    heights: tuple[float, ...]
    details: tuple[str, ...]  # each bar in words, with its count and interval
    y_range: tuple[float, float] | None = None


class Heatmap(Struct, frozen=True, tag=True):
    """A cell's images meet the conditions of both its row and its column."""

    title: str
    caption: str
    x_label: str
    y_label: str
    rows: tuple[Group, ...]
    columns: tuple[Group, ...]
    cells: tuple[tuple[int, int, float], ...]  # row, column, value; the rest are blank
    unit: Literal["count", "percent"] = "count"


class Picture(Struct, frozen=True):
    """The first image that meets `shown`. A click on it leads to `images`."""

    label: str
    detail: str
    shown: Where
    images: Where
    tone: Tone = "plain"
    thumbnail: bytes = b""  # a PNG or a JPEG in place of `shown`, if it is in no image set


class Pictures(Struct, frozen=True, tag=True):
    """A grid of labelled pictures, such as one photo under each kind of damage."""

    title: str
    caption: str
    pictures: tuple[Picture, ...]


class Threshold(Struct, frozen=True, tag=True):
    """Missed and false alarms of a model with two classes, as its threshold moves.

    An image raises the alarm if its value in `column` is at least the threshold. `missed` and
    `false_alarms` hold a count for each of `thresholds`, of which the reader first sees `chosen`.
    """

    title: str
    caption: str
    column: str
    alarm: Group  # the images that should raise it
    other: Group
    thresholds: tuple[float, ...]
    missed: tuple[int, ...]
    false_alarms: tuple[int, ...]
    totals: tuple[int, int]  # of `alarm` and `other`
    chosen: float = 0.5
    independent: tuple[int, int] | None = None  # what the totals are worth, if some are copies

    def place_of(self, threshold: float) -> int:
        """That of the nearest of `thresholds`."""
        return int(np.abs(np.subtract(self.thresholds, threshold)).argmin())


Chart = Curves | Scatter | Bars | Heatmap | Table
Words = Verdict | Gist | Scenarios | Headline | Finding | NextStep | Note
Block = Words | Pictures | Threshold | Chart


def with_one_opening(blocks: Sequence[Block]) -> tuple[Block, ...]:
    """Puts the first gist and its steps in front, and drops every other gist with its steps.

    A gist's steps are the `NextStep`s that directly follow it.
    """
    openings: list[list[Block]] = []
    rest: list[Block] = []
    into = rest
    for block in blocks:
        if isinstance(block, Gist):
            openings.append(into := [])
        elif not isinstance(block, NextStep):
            into = rest
        into.append(block)
    if not openings or any(isinstance(block, Verdict) for block in rest):
        return tuple(rest)
    return (*openings[0], *rest)


class ShownSet(Struct, frozen=True):
    """An image set in a result. A `reference` is there for comparison, and is not exported."""

    name: str
    key: str
    reference: bool = False


class Result(Struct, frozen=True):
    """`summary` is the machine-readable part, and belongs to the command line's contract."""

    summary: dict[str, Any] = {}
    blocks: tuple[Block, ...] = ()
    sets: tuple[ShownSet, ...] = ()
    closeup: tuple[Block, ...] = ()  # what the window shows of a run on one image
