"""A grid of labelled pictures, each of which leads to its images."""

from functools import partial

from PySide6.QtCore import Qt
from PySide6.QtGui import QImage, QPainter, QPaintEvent, QResizeEvent
from PySide6.QtWidgets import QGridLayout, QWidget

from fissure.engine.results.blocks import Picture, Pictures, matching
from fissure.gui.common.theme import GAP
from fissure.gui.common.widgets import STRETCH, Card, Text, column, draw_image, restyle
from fissure.gui.state.selection import Selection
from fissure.gui.state.thumbnails import Thumbnails
from fissure.gui.viewer.opening import OpensViewer

_SIDE = 120
_TILE_WIDTH = _SIDE + GAP


class _Photo(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self.image: QImage | None = None
        self.setFixedSize(_SIDE, _SIDE)

    def paintEvent(self, event: QPaintEvent) -> None:
        if self.image is not None:
            with QPainter(self) as painter:
                draw_image(painter, self.rect(), self.image)


class Tile(Card):
    def __init__(self) -> None:
        super().__init__()
        self.setObjectName("tile")
        self.id: int | None = None
        self.own: QImage | None = None  # of a picture that is in no image set
        self.photo = _Photo()
        self.label = Text(scale=0.9, bold=True, wrap=True)
        self._detail = Text(scale=0.85, wrap=True)
        self.setLayout(column(self.photo, self.label, self._detail, STRETCH, gap=1, margin=3))
        self.setFixedWidth(_TILE_WIDTH)
        self.set_clickable(True)

    def show_picture(self, picture: Picture, id: int | None) -> None:
        self.id = id
        self.own = QImage.fromData(picture.thumbnail) if picture.thumbnail else None
        self.set_clickable(not picture.thumbnail)
        self.label.setText(picture.label)
        self._detail.setText(picture.detail)
        restyle(self._detail, "role", "muted" if picture.tone == "plain" else picture.tone)
        self.setAccessibleName(f"{picture.label}: {picture.detail}")


class PicturesCard(Card):
    def __init__(self, selection: Selection, thumbnails: Thumbnails) -> None:
        super().__init__()
        self._selection, self._thumbnails = selection, thumbnails
        self._title = Text(bold=True, wrap=True)
        self._caption = Text(role="muted", scale=0.85, wrap=True)
        self.tiles: list[Tile] = []
        self._arranged = (0, 0)
        self._grid = QGridLayout()
        self._grid.setSpacing(2)
        self._grid.setAlignment(Qt.AlignmentFlag.AlignLeft)
        self.setLayout(column(self._title, self._caption, self._grid, gap=2, margin=GAP))
        self.setMinimumWidth(_TILE_WIDTH + 3 * GAP)  # or its tiles would keep it wide
        thumbnails.arrived.connect(self._draw)

    def show_block(self, block: Pictures) -> None:
        self._block, view = block, self._selection.view
        self._title.setText(block.title)
        self._caption.setText(block.caption)
        while len(self.tiles) > len(block.pictures):
            self.tiles.pop().deleteLater()
        for place in range(len(self.tiles), len(block.pictures)):
            self.tiles.append(Tile())
            self.tiles[place].clicked.connect(partial(self._choose, place))
            OpensViewer(self.tiles[place], self._selection)
        for tile, picture in zip(self.tiles, block.pictures, strict=True):
            ids = (
                view.ids[matching(picture.shown, view.columns)][:1].tolist()
                if view and not picture.thumbnail
                else []
            )
            tile.show_picture(picture, ids[0] if ids else None)
        self._arrange()
        self._draw()

    def resizeEvent(self, event: QResizeEvent) -> None:
        self._arrange()

    def _arrange(self) -> None:
        across = max((self.width() - 2 * GAP) // (_TILE_WIDTH + self._grid.spacing()), 1)
        if (across, len(self.tiles)) != self._arranged:
            self._arranged = across, len(self.tiles)
            for place, tile in enumerate(self.tiles):
                self._grid.removeWidget(tile)
                self._grid.addWidget(tile, *divmod(place, across))

    def _draw(self) -> None:
        view = self._selection.view
        for tile in self.tiles:
            tile.photo.image = tile.own
            if view and tile.id is not None and tile.id in view.ids:
                tile.photo.image = self._thumbnails.get(view, tile.id)
            tile.photo.update()

    def _choose(self, place: int) -> None:
        picture, id = self._block.pictures[place], self.tiles[place].id
        self._selection.pick(picture.label, picture.images, inspect=id is None)
        if id is not None:
            self._selection.set_current(id)
