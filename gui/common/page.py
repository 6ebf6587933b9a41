"""A page that takes the centre of the window for a while."""

from PySide6.QtCore import Qt, Signal
from PySide6.QtWidgets import QFrame

from fissure.gui.common.theme import icon
from fissure.gui.common.widgets import button


class Page(QFrame):
    """It puts `back` at its top left. `WorkspacePage.cover` shows it."""

    left = Signal()  # it asks to be taken away

    def __init__(self) -> None:
        super().__init__()
        self.setFocusPolicy(Qt.FocusPolicy.ClickFocus)
        self.back = button("Back", self.left.emit, help="Leave this page (Esc)")
        self.back.setIcon(icon("arrow-left"))

    def restyle(self) -> None:
        """The theme has changed."""
        self.back.setIcon(icon("arrow-left"))
