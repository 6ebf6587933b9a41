"""One message at a time, across the top. It never blocks the window."""

import traceback

from PySide6.QtCore import Qt
from PySide6.QtGui import QGuiApplication
from PySide6.QtWidgets import QWidget

from fissure.engine.errors import UserError, first_line
from fissure.gui.theme import GAP
from fissure.gui.widgets import Text, button, column, holder, restyle, row


class Banner(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self.cause, self.fix = Text(bold=True, wrap=True), Text(wrap=True)
        for text in (self.cause, self.fix):
            text.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
        self._details = ""
        self._copy = button(
            "Copy details", lambda: QGuiApplication.clipboard().setText(self._details)
        )
        layout = row(
            column(self.cause, self.fix, gap=2),
            self._copy,
            button("Dismiss", self.hide),
            margin=GAP,
        )
        layout.setStretch(0, 1)
        self._frame = holder(layout, "banner")
        self.setLayout(column(self._frame, margin=GAP // 2))
        self.hide()

    def tell(self, text: str) -> None:
        self._show(text, "", "good")

    def show_error(self, error: BaseException) -> None:
        if isinstance(error, UserError):
            self._show(error.cause, error.fix, "bad")
        else:
            self._show(
                f"Something went wrong in Fissure: {first_line(error)}.",
                "Your project is unharmed. Please copy the details, and report them.",
                "bad",
                "".join(traceback.format_exception(error)),
            )

    def _show(self, cause: str, fix: str, tone: str, details: str = "") -> None:
        self.cause.setText(cause)
        self.fix.setText(fix)
        self.fix.setVisible(bool(fix))
        self._details = details
        self._copy.setVisible(bool(details))
        restyle(self._frame, "tone", tone)
        self.setVisible(bool(cause))
