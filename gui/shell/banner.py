"""One message at a time, which never covers anything.

A line of good news stands in the status bar, where it moves nothing either. Anything else gets
room of its own above that, and stays until the user has done something.
"""

import traceback
from pathlib import Path

from PySide6.QtCore import Qt, QTimer, QUrl, Signal
from PySide6.QtGui import QDesktopServices, QGuiApplication
from PySide6.QtWidgets import QBoxLayout, QFrame

from fissure.engine.core.errors import DamagedProject, ProjectConflict, UserError, first_line
from fissure.gui.common.theme import GAP
from fissure.gui.common.widgets import Text, button, column, restyle, row, tip
from fissure.gui.shell.status_bar import StatusBar

_SAVE_SOUND, _SAVE_UNSAVED = "Save what is sound…", "Save that work…"
_IN_CONFLICT = (
    "The folder holds unsaved work on another version of this project. Nothing is lost, but this "
    "version is read-only for now. Put the other one back, or use Save as to go on with this one."
)
_GOOD_NEWS_MS = 12_000


def _open(path: Path) -> None:
    QDesktopServices.openUrl(QUrl.fromLocalFile(path))


class Banner(QFrame):
    rescue_wanted = Signal(object)  # the path of a project that is damaged, or in conflict

    def __init__(self, page: QBoxLayout, status: StatusBar) -> None:
        """It joins the end of `page`, or else the status bar."""
        super().__init__()
        self.setObjectName("banner")
        self._page, self._status = page, status
        status.room_changed.connect(self._give_way)
        self.cause, self.fix = Text(bold=True, wrap=True), Text(wrap=True)
        for text in (self.cause, self.fix):
            text.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
        self._details, self._written, self._damaged = "", Path(), Path()
        self._warnings: list[str] = []  # those on show
        self._copy = button(
            "Copy details", lambda: QGuiApplication.clipboard().setText(self._details)
        )
        self._open = button("Open", lambda: _open(self._written))
        self.folder = button("Open its folder", lambda: _open(self._written.parent))
        self.rescue = button(_SAVE_SOUND, lambda: self.rescue_wanted.emit(self._damaged))
        self.dismiss = button("Dismiss", self.hide)
        self._buttons = (self._copy, self._open, self.folder, self.rescue, self.dismiss)
        words = column(self.cause, self.fix, gap=2)
        self._row = row(words, *self._buttons, grow=words)
        self.setLayout(self._row)
        self._fade = QTimer(self, singleShot=True, interval=_GOOD_NEWS_MS)
        self._fade.timeout.connect(self.hide)
        page.addWidget(self)
        self.hide()

    def tell(self, text: str, written: Path | None = None) -> None:
        self._written = written or Path()
        self.folder.setToolTip(tip(str(self._written.parent)))
        self._show(text, "", "good", offers_file=written is not None)

    def warn(self, texts: list[str]) -> None:
        """Warnings add up, so that those of opening a rescued project do not hide its losses."""
        shown = self._warnings if self.isVisible() else []
        texts = list(dict.fromkeys([*shown, *texts]))
        chief, stop, rest = " ".join(texts).partition(". ")
        self._show(chief + stop.strip(), rest, "warning")
        self._warnings = texts

    def show_error(self, error: BaseException) -> None:
        if isinstance(error, DamagedProject):
            self._damaged = error.path
            fix = "Use another copy, or save what is sound in a new project."
            self._show(error.cause, fix, "bad", rescue=_SAVE_SOUND)
        elif isinstance(error, ProjectConflict):
            self._damaged = error.path
            self._show(error.cause, _IN_CONFLICT, "bad", rescue=_SAVE_UNSAVED)
        elif isinstance(error, UserError):
            self._show(error.cause, error.fix, "bad")
        else:
            self._show(
                f"Something went wrong in Fissure: {first_line(error)}.",
                "Your project is unharmed. Please copy the details, and report them.",
                "bad",
                "".join(traceback.format_exception(error)),
            )

    def _show(
        self,
        cause: str,
        fix: str,
        tone: str,
        details: str = "",
        *,
        offers_file: bool = False,
        rescue: str = "",
    ) -> None:
        self.cause.setWordWrap(True)
        self.cause.setText(cause)
        self.fix.setText(fix)
        self.fix.setVisible(bool(fix))
        self._details, self._warnings = details, []
        self._copy.setVisible(bool(details))
        self._open.setVisible(offers_file)
        self.folder.setVisible(offers_file and not self._written.is_dir())
        self.rescue.setText(rescue)
        self.rescue.setVisible(bool(rescue))
        restyle(self, "tone", tone)
        self.hide()
        self._arrange(slim=True)
        slim = tone == "good" and self._fits
        self._arrange(slim=slim)
        self.setVisible(bool(cause))
        self._fade.stop()
        if slim and not offers_file:  # an offer waits for its answer
            self._fade.start()

    @property
    def _fits(self) -> bool:
        return self._row.sizeHint().width() <= self._status.room_for_news

    def _give_way(self) -> None:
        """Progress and Stop come first in the status bar."""
        if self.isVisible() and self.property("slim") and not self._fits:
            self._arrange(slim=False)
            self.show()

    def _arrange(self, *, slim: bool) -> None:
        restyle(self, "slim", slim)
        self.cause.setWordWrap(not slim)
        for control in self._buttons:
            restyle(control, "role", "quiet" if slim else "")
            control.updateGeometry()
        margins = (GAP, 0, 0, 0) if slim else (GAP * 3 // 2, GAP, GAP, GAP)
        self._row.setContentsMargins(*margins)
        self._page.removeWidget(self)
        self._status.news.removeWidget(self)
        (self._status.news if slim else self._page).addWidget(self)
