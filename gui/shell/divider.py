"""Shares the centre's height between a run's cards and its images."""

from PySide6.QtCore import QPoint, Qt, QTimer
from PySide6.QtGui import QResizeEvent
from PySide6.QtWidgets import QScrollArea, QScrollBar, QSplitter, QWidget

from fissure.gui.common.theme import GAP
from fissure.gui.common.widgets import Card, button, column, holder
from fissure.gui.gallery.panel import GalleryPanel

_SHRINK = 32  # points by which the gallery's one row may fall short, to let a card fit
_WORTH_MOVING = 6 * GAP
_LEAST_SHARE, _MOST_SHARE = 0.25, 0.7  # of the height


def _spans(within: QWidget) -> list[tuple[int, int]]:
    """The top and the bottom of each card."""
    cards = [card for card in within.findChildren(Card) if card.isVisible()]
    return [(top := card.mapTo(within, QPoint()).y(), top + card.height()) for card in cards]


def _spare_height(area: QScrollArea) -> int:
    content = area.widget()
    parts = content.findChildren(QWidget) if content else []
    bottoms = (p.mapTo(area, p.rect().bottomLeft()).y() for p in parts if p.isVisible())
    return area.viewport().height() - max(bottoms, default=0) - 2 * GAP


class Divider(QSplitter):
    """The gallery begins between two cards, never across one, and takes what they leave empty."""

    def __init__(self, cards: QWidget, scroll_bar: QScrollBar, gallery: GalleryPanel) -> None:
        super().__init__(Qt.Orientation.Vertical, handleWidth=1, childrenCollapsible=False)
        self._cards, self._scroll_bar, self._gallery = cards, scroll_bar, gallery
        self.dragged_to = 0  # the gallery's height, if the user has set it
        self._reading = False  # the user has scrolled since the last choice of a run or an image
        self.more = button("More results  ↓", self._scroll_down, "quiet")
        self.more.setStyleSheet("padding: 1px")
        self.more.hide()
        self._upper = holder(column(cards, self.more, gap=0, grow=cards))
        self.addWidget(self._upper)
        self.addWidget(gallery)
        self.setStretchFactor(0, 1)
        self._timer = QTimer(self, singleShot=True, interval=0)  # once the cards are laid out
        self._timer.timeout.connect(self._place)
        self.splitterMoved.connect(self._note_drag)
        gallery.row_height_changed.connect(self.start_afresh)
        gallery.expand.toggled.connect(self._upper.setHidden)
        gallery.expand.toggled.connect(self.start_afresh)
        scroll_bar.rangeChanged.connect(self.check)
        scroll_bar.valueChanged.connect(self.check)
        scroll_bar.actionTriggered.connect(self._give_way)

    def check(self) -> None:
        self._timer.start()

    def place_again(self) -> None:
        self._reading = False
        self.check()

    def start_afresh(self) -> None:
        self.more.hide()
        self._give_gallery(self._usual)
        self.place_again()

    def resizeEvent(self, event: QResizeEvent) -> None:
        super().resizeEvent(event)
        if event.size().height() != event.oldSize().height():
            self.start_afresh()
        self.check()

    @property
    def _usual(self) -> int:
        wanted = max(self._gallery.height_for_one_row, _LEAST_SHARE * self.height())
        return self.dragged_to or round(min(wanted, _MOST_SHARE * self.height()))

    def _give_gallery(self, height: int) -> None:
        self.setSizes([self.height() - height - self.handleWidth(), height])

    def _note_drag(self) -> None:
        self.dragged_to = self._gallery.height()
        self.more.hide()

    def _scroll_down(self) -> None:
        unseen = self._scroll_bar.value() + self._scroll_bar.pageStep()
        self._give_way()
        self._scroll_bar.setSliderPosition(unseen)  # which counts as the reader's own scrolling

    def _give_way(self) -> None:
        """Whoever scrolls wants the cards, so they get back the room that the gallery took."""
        self._reading = True
        self.more.hide()
        if self._gallery.height() > self._usual:
            self._give_gallery(self._usual)

    def _place(self) -> None:
        both = self._gallery.isVisible() and self._cards.isVisible()
        spans = _spans(self._cards)
        if self.dragged_to or self._reading or not (both and spans):
            return self.more.hide()
        if self._scroll_bar.maximum():
            return self._end_between(spans)
        self.more.hide()
        areas = [area for area in self._cards.findChildren(QScrollArea) if area.isVisible()]
        if (spare := min(map(_spare_height, areas), default=0)) > _WORTH_MOVING:
            self._give_gallery(self._gallery.height() + spare)

    def _end_between(self, spans: list[tuple[int, int]]) -> None:
        """Shows as many whole cards as leave the gallery one row."""
        least = min(self._gallery.height_for_one_row, self._usual) - _SHRINK
        whole = self._cards.height() + self._scroll_bar.maximum()  # that the cards need
        if (left := self.height() - whole - self.handleWidth()) >= least:
            self.more.hide()
            return self._give_gallery(min(left, self._usual))
        room = self.height() - self.handleWidth() - self.more.sizeHint().height()
        lowest = max(self._cards.minimumSizeHint().height(), _LEAST_SHARE * self.height())
        gaps = [
            y
            for y in (bottom + GAP // 2 for _, bottom in spans)
            if lowest <= y <= room - least
            if not any(top < y < bottom for top, bottom in spans)
        ]
        gaps = [y for y in gaps if y <= room - least - _SHRINK] or gaps
        self.more.setVisible(bool(gaps) and any(top >= max(gaps) for top, _ in spans))
        self._give_gallery(room - max(gaps) if gaps else self._usual)
