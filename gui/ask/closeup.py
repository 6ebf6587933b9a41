"""What a method has to say about the one image that it was run on, as it goes."""

from typing import Any

from PySide6.QtWidgets import QWidget

from fissure.engine.results.blocks import Block
from fissure.gui.common.theme import GAP
from fissure.gui.common.widgets import column, empty
from fissure.gui.results.charts.cards import AnyCard, card_for
from fissure.gui.state.selection import Selection
from fissure.gui.state.thumbnails import Thumbnails


class Closeup(QWidget):
    def __init__(self, thumbnails: Thumbnails) -> None:
        super().__init__()
        self._thumbnails = thumbnails
        self._selection = Selection(self)  # its own: these blocks stand for no stored images
        self._kinds: list[object] = []
        self.cards: list[AnyCard] = []
        self._lines = column(gap=GAP // 2)
        self.setLayout(self._lines)
        self.hide()

    def show_blocks(self, blocks: tuple[Block, ...]) -> None:
        kinds: list[object] = [(type(block), getattr(block, "title", "")) for block in blocks]
        if kinds != self._kinds:
            empty(self._lines)
            self._kinds = kinds
            self.cards = [card_for(b, self._selection, self._thumbnails, None) for b in blocks]
            for made in self.cards:
                self._lines.addWidget(made)
        card: Any
        for card, block in zip(self.cards, blocks, strict=True):
            card.show_block(block)
        self.setVisible(bool(blocks))
