"""The images of the selected run."""

from PySide6.QtCore import QModelIndex, QSignalBlocker, Qt, Signal
from PySide6.QtGui import QMouseEvent, QResizeEvent, QWheelEvent
from PySide6.QtWidgets import QFrame, QListView, QSlider

from fissure.gui.common.theme import GAP, icon
from fissure.gui.common.widgets import Text, button, column, named, tip
from fissure.gui.gallery.filters import FilterBar
from fissure.gui.gallery.tiles import GalleryModel, TileDelegate
from fissure.gui.state.preferences import Preferences
from fissure.gui.state.selection import Selection
from fissure.gui.state.thumbnails import Thumbnails
from fissure.gui.viewer.opening import OpensViewer

# Heights of a tile's picture, in points
_SMALLEST, _LARGEST, _STEP = 48, 320, 8
_USUAL = {"photos": 128, "small": 64}


class _ImageList(QListView):
    resized = Signal()
    zoomed = Signal(int)  # by so many notches of the wheel

    def __init__(self) -> None:
        super().__init__()
        self.setAccessibleName("Images")
        self.setFlow(QListView.Flow.LeftToRight)
        self.setWrapping(True)
        self.setEditTriggers(QListView.EditTrigger.NoEditTriggers)
        self.setUniformItemSizes(True)
        self.setVerticalScrollMode(QListView.ScrollMode.ScrollPerPixel)
        self.setVerticalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOn)
        self.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)

    def resizeEvent(self, event: QResizeEvent) -> None:
        super().resizeEvent(event)
        self.resized.emit()

    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        """A press brings up the inspector, which moves another tile under the held button."""

    def wheelEvent(self, event: QWheelEvent) -> None:
        if event.modifiers() & Qt.KeyboardModifier.ControlModifier:
            self.zoomed.emit(event.angleDelta().y())
        else:
            super().wheelEvent(event)


class GalleryPanel(QFrame):
    row_height_changed = Signal()

    def __init__(self, selection: Selection, thumbnails: Thumbnails) -> None:
        super().__init__()
        self.setObjectName("gallery")
        self._selection, self._preferences = selection, Preferences()
        self.slider = named(QSlider(Qt.Orientation.Horizontal), "Size of the images")
        self.slider.setToolTip(tip("The size of the images (Ctrl and the wheel)"))
        self.slider.setRange(_SMALLEST, _LARGEST)
        self.slider.setSingleStep(_STEP)
        self.slider.setPageStep(4 * _STEP)
        self.slider.setFixedWidth(11 * GAP)
        self.expand = button(
            "", lambda: None, "quiet", "Give the images the whole height, or take it back"
        )
        named(self.expand, "Expand the images").setCheckable(True)
        self.expand.toggled.connect(self.restyle)
        self.restyle()
        self.bar = FilterBar(selection, self.slider, self.expand)
        self.images = images = _ImageList()
        self._rows = GalleryModel(images)
        self.tiles = TileDelegate(images, self._rows, selection, thumbnails)
        self._tile = self.tiles.fit(_SMALLEST, 1)
        self._row_height = 0
        images.setModel(self._rows)
        images.setItemDelegate(self.tiles)
        self._nothing = Text("", "muted", wrap=True)
        self._nothing.setAlignment(Qt.AlignmentFlag.AlignCenter)
        layout = column(self.bar, images, self._nothing, gap=GAP // 2)
        layout.setContentsMargins(GAP, GAP // 2, 0, 0)
        layout.setStretch(1, 1)
        layout.setStretch(2, 1)
        self.setLayout(layout)

        OpensViewer(images, selection)  # which has the keys, and its viewport the mouse
        OpensViewer(images.viewport(), selection, lambda at: images.indexAt(at).isValid())
        images.selectionModel().currentChanged.connect(self._moved_to)
        for chosen in (images.pressed, images.activated):
            chosen.connect(self._choose)
        images.resized.connect(self._fit_tiles)
        images.zoomed.connect(
            lambda turn: self.slider.setValue(self.slider.value() + round(turn / 120 * 2 * _STEP))
        )
        self.slider.valueChanged.connect(self._resize_tiles)
        selection.rows_changed.connect(self._show_rows)
        selection.current_changed.connect(self._show_current)
        thumbnails.arrived.connect(images.viewport().repaint)  # at once, to ask for the next ones
        self._show_rows()

    def restyle(self) -> None:
        name = "arrow-collapse-down" if self.expand.isChecked() else "arrow-expand-up"
        self.expand.setIcon(icon(name, "accent"))

    def count(self) -> int:
        return self._rows.rowCount()

    @property
    def height_for_one_row(self) -> int:
        return self.bar.sizeHint().height() + self._row_height + GAP

    @property
    def _kind(self) -> str:
        return "photos" if self._rows.view and self._rows.view.has_photos else "small"

    def _resize_tiles(self, height: int) -> None:
        self._preferences.set_tile_height(self._kind, height)
        self._fit_tiles()

    def _fit_tiles(self) -> None:
        """Keeps the current image in sight if it was, and otherwise the first that is."""
        images, port, wanted = self.images, self.images.viewport().rect(), self.slider.value()
        current = self._rows.index_of(self._selection.current)
        follow = current.isValid() and images.visualRect(current).intersects(port)
        kept = current if follow else images.indexAt(port.topLeft())
        room = port.width() - 1  # Qt wraps a tile that touches the edge
        tile = self.tiles.fit(wanted, room)
        before, self._row_height = self._row_height, tile.height()
        if tile.height() > port.height():  # smaller pictures are better than names out of sight
            tile = self.tiles.fit(max(wanted + port.height() - tile.height(), _SMALLEST), room)
        if tile != self._tile:
            self._tile = tile
            images.doItemsLayout()
            hints = QListView.ScrollHint
            images.scrollTo(kept, hints.EnsureVisible if follow else hints.PositionAtTop)
        images.verticalScrollBar().setSingleStep(tile.height() // 3)  # a row for each notch
        if before != self._row_height:
            self.row_height_changed.emit()

    def _choose(self, index: QModelIndex) -> None:
        if index.isValid() and self._rows.id_at(index) != self._selection.current:
            self._selection.set_current(self._rows.id_at(index))

    def _moved_to(self, index: QModelIndex) -> None:
        # Qt also makes the first image current when the list merely gains the focus.
        if self.images.selectionModel().isSelected(index):
            self._choose(index)

    def _show_rows(self) -> None:
        view = self._selection.view
        if self._rows.show(view, self._selection.rows):
            self.images.scrollToTop()
        if view:
            with QSignalBlocker(self.slider):
                self.slider.setValue(
                    self._preferences.tile_height(self._kind) or _USUAL[self._kind]
                )
            self._fit_tiles()
        self.images.doItemsLayout()
        self.images.setVisible(self.count() > 0)
        self._nothing.setVisible(self.count() == 0)
        if view is not None and len(view.ids):
            self._nothing.setText("No image meets these conditions. Remove one, or press Esc.")
        elif view is not None and view.entry.info.complete:
            self._nothing.setText("This run kept no images. Try other settings, or more images.")
        else:
            self._nothing.setText("Images appear here as the run goes on. Resume it if it stops.")

    def browse(self) -> None:
        """Take the keyboard, and inspect the first image unless one is chosen."""
        place = self._selection.place
        if place is None or not self.isVisible():  # choosing one brings the gallery up
            self._selection.move_to(place or 0)
        self.images.setFocus()

    def _show_current(self) -> None:
        index = self._rows.index_of(self._selection.current)
        if index.isValid():
            self.images.setCurrentIndex(index)
        else:
            self.images.clearSelection()
        self.images.viewport().update()
