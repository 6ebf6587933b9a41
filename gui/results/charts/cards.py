"""The card round each block of a result."""

from collections.abc import Callable
from typing import Any, assert_never

import numpy as np
from PySide6.QtCore import Qt

from fissure.engine.report.style import VERDICT_TONES
from fissure.engine.results.blocks import (
    Bars,
    Block,
    Chart,
    Curves,
    Finding,
    Gist,
    Headline,
    Heatmap,
    NextStep,
    Note,
    Pictures,
    Scatter,
    Scenarios,
    Table,
    Threshold,
    Verdict,
    matching,
)
from fissure.gui.common.theme import GAP
from fissure.gui.common.widgets import (
    Card,
    ImageStrip,
    Text,
    button,
    column,
    restyle,
    row,
)
from fissure.gui.results.charts.answers import GistCard, NextStepCard, ScenariosCard, TakeStep
from fissure.gui.results.charts.cells import BarsChart, HeatmapChart
from fissure.gui.results.charts.curves import CurvesPlot
from fissure.gui.results.charts.headline import HeadlineCard
from fissure.gui.results.charts.picture_grid import PicturesCard
from fissure.gui.results.charts.scatter import ScatterPlot
from fissure.gui.results.charts.table import TableChart
from fissure.gui.results.charts.threshold import ThresholdCard
from fissure.gui.state.selection import Selection, ordered
from fissure.gui.state.thumbnails import Thumbnails
from fissure.gui.viewer.opening import OpensViewer

_CHARTS: dict[type, Any] = {
    Curves: CurvesPlot,
    Scatter: ScatterPlot,
    Bars: BarsChart,
    Heatmap: HeatmapChart,
    Table: TableChart,
}
_PHOTO_SIDE, _SMALL_SIDE = 86, 60  # of a finding's pictures
_PICTURES = 8

Export = Callable[[Chart], None]


class VerdictCard(Card):
    """Above scenarios, which say the same more briefly, its reasons are folded away."""

    def __init__(self, selection: Selection) -> None:
        super().__init__()
        self._selection = selection
        self.why = button("Reasons", self._fold, "quiet", "Show or hide the criteria and doubts")
        self.why.setCheckable(True)
        self.outcome = Text(scale=1.6, bold=True)
        self._sentence = Text(bold=True, wrap=True)
        self._reasons = Text(wrap=True)
        self._reasons.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
        self._scope = Text(role="muted", scale=0.85, wrap=True)
        words = column(self._sentence, self._reasons, self._scope, gap=2)
        layout = row(self.outcome, words, self.why, gap=2 * GAP, grow=words)
        layout.setAlignment(self.why, Qt.AlignmentFlag.AlignTop)  # so it stays under the mouse
        layout.setContentsMargins(GAP * 3 // 2, GAP - 2, GAP, GAP - 2)
        self.setLayout(layout)

    def show_block(self, block: Verdict) -> None:
        self.outcome.setText(block.outcome.capitalize())
        restyle(self.outcome, "role", VERDICT_TONES[block.outcome])
        restyle(self, "tone", VERDICT_TONES[block.outcome])
        self._sentence.setText(block.sentence)
        self._reasons.setText("\n".join(f"• {reason}" for reason in block.reasons))
        self._scope.setText(block.scope)
        self._fold()

    def _fold(self) -> None:
        view = self._selection.view
        folds = bool(view and view.has_scenarios)
        self.why.setVisible(folds)
        for text in (self._reasons, self._scope):
            text.setVisible(self.why.isChecked() or not folds)


class NoteCard(Card):
    def __init__(self, selection: Selection) -> None:
        super().__init__()
        self._text = Text(wrap=True)
        self.setLayout(row(self._text, margin=GAP - 2))
        self._selection = selection
        self.clicked.connect(self._choose)

    def show_block(self, block: Note) -> None:
        self._block = block
        self._text.setText(block.text)
        self.setAccessibleName(block.text)
        restyle(self, "tone", block.tone)
        self.set_clickable(block.images is not None)

    def _choose(self) -> None:
        if self._block.images is not None:
            self._selection.pick(self._block.text, self._block.images)


class FindingCard(Card):
    def __init__(self, selection: Selection, thumbnails: Thumbnails) -> None:
        super().__init__()
        self._selection, self._thumbnails = selection, thumbnails
        photos = selection.view and selection.view.has_photos
        self._text = Text(wrap=True)
        self._strip = ImageStrip(_PHOTO_SIDE if photos else _SMALL_SIDE)
        self._text.setAlignment(Qt.AlignmentFlag.AlignTop)
        self._ids: list[int] = []
        self.setLayout(column(self._text, self._strip, margin=GAP))
        self.set_clickable(True)
        self.clicked.connect(self._choose)
        self._strip.picked.connect(self._choose)
        OpensViewer(self._strip, selection)
        OpensViewer(self, selection, lambda _: False)  # Space, but no double-click on its words
        thumbnails.arrived.connect(self._draw)

    def show_block(self, block: Finding) -> None:
        self._block, view = block, self._selection.view
        assert view
        self._text.setText(block.text)
        self.setAccessibleName(block.text)
        rows = np.flatnonzero(matching(block.images, view.columns))
        first = ordered(view, rows, block.order, block.descending)[:_PICTURES]
        self._ids = view.ids[first].tolist()
        self._strip.setVisible(bool(self._ids))
        self._draw()

    def _draw(self) -> None:
        view = self._selection.view
        if view and np.isin(self._ids, view.ids).all():
            self._strip.show_images([self._thumbnails.get(view, id) for id in self._ids])

    def _choose(self, place: int = 0) -> None:
        self._selection.set_order(self._block.order, self._block.descending)
        self._selection.pick(self._block.text, self._block.images, inspect=False)
        if self._ids:
            self._selection.set_current(self._ids[place])


class ChartCard(Card):
    def __init__(self, block: Chart, selection: Selection, export: Export | None) -> None:
        super().__init__()
        self.block = block
        self.chart = _CHARTS[type(block)](block, selection)
        self.chart.setAccessibleName(block.title)
        self.caption = Text(role="muted", scale=0.85, wrap=True)
        title = Text(block.title, bold=True, wrap=True)
        heading = row(title, grow=title)
        if export:
            save = button("Save…", lambda: export(self.block), "quiet", "Save this as a file")
            save.setAccessibleName(f"Save {block.title}")
            save.setStyleSheet("padding: 0 4px")
            heading.addWidget(save)
        self.setLayout(
            column(heading, self.chart, self.caption, gap=2, margin=GAP, grow=self.chart)
        )

    def show_block(self, block: Chart) -> None:
        hint = " Click a point, or draw round several." if isinstance(block, Scatter) else ""
        self.caption.setText(block.caption + hint)
        self.chart.setAccessibleDescription(block.caption)
        if block != self.block:
            self.block = block
            self.chart.show_block(block)


AnyCard = (
    VerdictCard
    | GistCard
    | HeadlineCard
    | NoteCard
    | FindingCard
    | ChartCard
    | ScenariosCard
    | NextStepCard
    | PicturesCard
    | ThresholdCard
)


def card_for(
    block: Block,
    selection: Selection,
    thumbnails: Thumbnails,
    export: Export | None,
    take_step: TakeStep | None = None,
) -> AnyCard:
    match block:
        case Verdict():
            return VerdictCard(selection)
        case Gist():
            return GistCard(selection)
        case Scenarios():
            return ScenariosCard(selection)
        case NextStep():
            return NextStepCard(selection, take_step)
        case Pictures():
            return PicturesCard(selection, thumbnails)
        case Threshold():
            return ThresholdCard(selection)
        case Headline():
            return HeadlineCard(selection)
        case Note():
            return NoteCard(selection)
        case Finding():
            return FindingCard(selection, thumbnails)
        case Curves() | Scatter() | Bars() | Heatmap() | Table():
            return ChartCard(block, selection, export)
        case _:
            assert_never(block)
