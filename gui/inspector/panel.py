"""The inspector: a preview of the current image, and what the model makes of it."""

from dataclasses import replace

from PySide6.QtCore import Qt
from PySide6.QtGui import QResizeEvent
from PySide6.QtWidgets import QFrame

from fissure.engine.app.window.views import Inspection
from fissure.gui.common.theme import GAP, icon
from fissure.gui.common.widgets import STRETCH, Elided, button, column, named, row, scrolled, tip
from fissure.gui.inspector.details import Details, headings
from fissure.gui.state.current_image import CurrentImage
from fissure.gui.state.selection import Selection
from fissure.gui.viewer.layers import Layers
from fissure.gui.viewer.opening import OpensViewer
from fissure.gui.viewer.page import ASK, ASK_HELP
from fissure.gui.viewer.pictures import Pictures

_TALLEST = 0.85  # the pictures' height, for each point of their width


class Preview(Pictures):
    """As tall as its pictures need."""

    def __init__(self) -> None:
        super().__init__(text_scale=0.88)

    def show_image(self, shown: Inspection) -> None:
        layers = Layers.of(shown)
        if layers.change and layers.result:
            self.show_rows([[replace(one, note="") for one in (layers.original, layers.result)]])
        else:
            self.show_rows([[replace(layers.photo or layers.original, note="")]])
        self._fit()

    def resizeEvent(self, event: QResizeEvent) -> None:
        self._fit()

    def _fit(self) -> None:
        if self.rows:
            self.setFixedHeight(round(min(self.full_height(self.rows[0]), _TALLEST * self.width())))


class Inspector(QFrame):
    """It takes room only while there is a current image."""

    def __init__(self, selection: Selection, image: CurrentImage) -> None:
        super().__init__()
        self.setObjectName("inspector")
        self._selection, self._image = selection, image
        self.title, self._origin = Elided(bold=True), Elided(role="muted", scale=0.88)
        self.dismiss = named(button("", lambda: selection.set_current(None), "quiet"), "Close")
        self.dismiss.setToolTip(tip("Close the preview"))
        self.pictures = named(Preview(), "The image")
        self.pictures.setCursor(Qt.CursorShape.PointingHandCursor)
        self.pictures.setToolTip(tip("Double-click to enlarge it."))
        OpensViewer(self.pictures, selection)
        self.enlarge = button("Enlarge", selection.enlarge, help="Open the viewer (Space)")
        self.ask = button(ASK, image.ask, help=ASK_HELP)
        self.details = Details(image)
        buttons = row(self.enlarge, self.ask, gap=GAP // 2, grow=self.ask)
        content = column(self.pictures, buttons, self.details, STRETCH)
        content.setContentsMargins(GAP * 3 // 2, 0, 2, GAP)
        self._content = scrolled(content)
        titles = column(self.title, self._origin, gap=0)
        heading = row(titles, self.dismiss, grow=titles)
        heading.setContentsMargins(GAP * 3 // 2, GAP, GAP // 2, 0)
        self.setLayout(column(heading, self._content, grow=self._content))
        image.changed.connect(self._show)
        selection.current_changed.connect(self._show_or_hide)
        self.restyle()
        self._show()

    @property
    def shown(self) -> Inspection | None:
        """None until the current image has arrived."""
        return None if self._image.loading else self._image.shown

    def restyle(self) -> None:
        self.dismiss.setIcon(icon("close"))

    def _show_or_hide(self) -> None:
        self.setVisible(self._selection.current is not None)

    def _show(self) -> None:
        shown = self._image.shown
        name, origin = headings(shown)
        self.title.setText(name)
        self._origin.setText(origin)
        if content := self._content.widget():
            content.setVisible(shown is not None)
        if shown:
            self.pictures.show_image(shown)
            self.details.show_details(shown)
        else:
            self.pictures.show_rows(())
            self.hide()
