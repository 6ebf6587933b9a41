"""Lays out the blocks of a result. Cards are kept between live updates, so nothing flickers."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from copy import copy
from typing import Any

from PySide6.QtCore import QTimer, Signal
from PySide6.QtGui import QResizeEvent
from PySide6.QtWidgets import QBoxLayout, QWidget

from fissure.engine.report.document import sorted_blocks
from fissure.engine.results.blocks import Bars, Block, Chart, Heatmap, Table
from fissure.gui.common.theme import GAP
from fissure.gui.common.widgets import STRETCH, Text, column, row, scrolled
from fissure.gui.results.charts.cards import AnyCard, ChartCard, card_for
from fissure.gui.state.selection import Selection
from fissure.gui.state.thumbnails import Thumbnails

_CHART_WIDTH, _HEADLINE_WIDTH, _TALLEST_PLOT = 340, 205, 440
_GROWTH, _FEW_LINES = 1000, 3
_FINDING_WIDTH, _CHIEF_FINDINGS = 260, 3

Line = Sequence[Block] | str  # cards side by side, or a heading


def _lines_of(blocks: Sequence[Block], across: int = 1) -> list[Line]:
    across = math.ceil(len(blocks) / math.ceil(len(blocks) / across)) if blocks else 1
    return [blocks[start : start + across] for start in range(0, len(blocks), across)]


def _gains_by_room(chart: Chart) -> bool:
    match chart:
        case Heatmap(rows=lines) | Bars(bars=lines):
            return len(lines) > _FEW_LINES
    return not isinstance(chart, Table)


def _under(heading: str, *parts: list[Line]) -> list[Line]:
    lines = [line for part in parts for line in part]
    return [heading, *lines] if lines else []


def _lines(blocks: Sequence[Block], width: int) -> list[Line]:
    """Arranges blocks in lines. What matters most stands where no scrolling is needed."""
    kinds, pair = sorted_blocks(blocks), min(max(width // _CHART_WIDTH, 1), 2)
    notes = [note for note in kinds.notes if not note.prominent]
    prominent = [note for note in kinds.notes if note.prominent]
    first = _lines_of([*kinds.verdicts, *kinds.gists, *kinds.scenarios, *prominent])
    headlines = _lines_of(kinds.headlines, max(width // _HEADLINE_WIDTH, 1))
    warnings = _lines_of([note for note in notes if note.tone != "plain"])
    remarks = _lines_of([note for note in notes if note.tone == "plain"])
    steps, pictures = _lines_of(kinds.steps), _lines_of(kinds.pictures)
    tables = _lines_of(kinds.tables)
    plots, thresholds = _lines_of(kinds.plots, pair), _lines_of(kinds.thresholds)
    if not kinds.scenarios:
        findings = _lines_of(kinds.findings, pair)
        figures = [*pictures, *plots[:1], *thresholds, *findings, *tables, *plots[1:]]
        return [*first, *steps, *headlines, *warnings, *figures, *remarks]
    across = min(max(width // _FINDING_WIDTH, 1), _CHIEF_FINDINGS)
    chief, others = kinds.findings[:_CHIEF_FINDINGS], kinds.findings[_CHIEF_FINDINGS:]
    return [
        *first,
        *_under("What to do next", steps),
        *_under("What matters most", _lines_of(chief, across)),
        *_under("Warnings", warnings),
        *_under("More findings", _lines_of(others, across), pictures, thresholds),
        *_under("Figures", headlines, tables, plots, remarks),
    ]


class ResultBoard(QWidget):
    step_taken = Signal(object)  # a `NextStep` whose button was pressed

    def __init__(
        self, selection: Selection, thumbnails: Thumbnails, export: Callable[[Chart], None]
    ) -> None:
        super().__init__()
        self._selection, self._thumbnails, self._export = selection, thumbnails, export
        self.cards: dict[tuple[object, ...], AnyCard] = {}
        self._run: str | None = None
        self._blocks: list[Block] = []
        self._arranged: list[list[QWidget]] = []
        self.headings: dict[str, Text] = {}
        self._lines = column()
        page = column(self._lines, STRETCH, gap=0, grow=self._lines)
        self.area = scrolled(page)
        self.area.widget().setContentsMargins(GAP, 0, GAP, GAP)  # type: ignore[union-attr]
        self.setLayout(column(self.area))
        self._chosen: QWidget | None = None
        selection.view_changed.connect(self._show)
        selection.current_changed.connect(self._note_chosen)
        self.area.verticalScrollBar().actionTriggered.connect(self._forget_chosen)

    def rebuild(self) -> None:
        """Plots take their colours when they are made."""
        self._run = None
        self._show()

    def _show(self) -> None:
        view = self._selection.view
        run = view.entry.info.id if view else None
        old, self.cards = self.cards, {}
        seen: Counter[tuple[object, ...]] = Counter()
        # Copies, so that each has an identity of its own even if a result repeats a block.
        self._blocks = [copy(block) for block in view.result.blocks] if view else []
        for block in self._blocks:
            kind = (type(block), *(getattr(block, name, "") for name in ("title", "x_label")))
            seen[kind] += 1
            key = (*kind, seen[kind])
            card: Any = old.pop(key, None) if run == self._run else None
            self.cards[key] = card = card or card_for(
                block, self._selection, self._thumbnails, self._export, self.step_taken.emit
            )
            card.show_block(block)
        for card in old.values():
            card.hide()
            card.deleteLater()
        if run != self._run:
            self.area.verticalScrollBar().setValue(0)
        self._run = run
        self._arrange()

    def _heading(self, text: str) -> Text:
        if text not in self.headings:
            self.headings[text] = Text(text, "muted", bold=True)
            self.headings[text].setParent(self.area.widget())
            self.headings[text].setContentsMargins(2, 2, 0, 0)
        return self.headings[text]

    def _arrange(self) -> None:
        blocks = self._blocks
        card_of = dict(zip(map(id, blocks), self.cards.values(), strict=True))
        lines = _lines(blocks, self.width())
        arranged: list[list[QWidget]] = [
            [self._heading(line)] if isinstance(line, str) else [card_of[id(b)] for b in line]
            for line in lines
        ]
        if arranged == self._arranged:
            return
        for text, heading in self.headings.items():
            heading.setVisible(text in lines)
        earlier, self._arranged = [card for line in self._arranged for card in line], arranged
        while item := self._lines.takeAt(0):
            old = item.layout()
            assert isinstance(old, QBoxLayout)
            # Not takeAt: while its item lives, Qt misses changes of the card's height.
            for card in earlier:
                old.removeWidget(card)
            old.deleteLater()
        for line in arranged:
            layout = row()
            grows = any(isinstance(card, ChartCard) and _gains_by_room(card.block) for card in line)
            self._lines.addLayout(layout, _GROWTH if grows else 0)
            for card in line:
                layout.addWidget(card, 1)
                if grows:
                    card.setMaximumHeight(
                        max(_TALLEST_PLOT, *(c.minimumSizeHint().height() for c in line))
                    )
        # Plots grow first. Room that they cannot use is left empty, and not given to other cards.
        self._lines.addLayout(column(STRETCH), 1)

    def _note_chosen(self) -> None:
        cards = self.cards.values()
        self._chosen = next((card for card in cards if card.underMouse() or card.hasFocus()), None)

    def _forget_chosen(self) -> None:
        self._chosen = None

    def resizeEvent(self, event: QResizeEvent) -> None:
        self._arrange()
        # The gallery that a click on a card brings up must not cover that card.
        QTimer.singleShot(0, self, self._keep_chosen_in_sight)  # once the cards are laid out

    def _keep_chosen_in_sight(self) -> None:
        card = self._chosen
        if card and card in self.cards.values() and card.height() < self.height():
            bar = self.area.verticalScrollBar()
            bottom = card.geometry().bottom() + GAP // 2
            bar.setValue(min(max(bar.value(), bottom - bar.pageStep()), card.y()))
