"""Two pages for looking things up: what the terms mean, and what the keys and the mouse do."""

import html
from collections.abc import Iterable, Iterator

from PySide6.QtCore import Qt
from PySide6.QtGui import QKeySequence
from PySide6.QtWidgets import QDialog, QMainWindow, QMenu, QTextBrowser

from fissure.engine.results.glossary import TERMS
from fissure.gui.common.theme import GAP
from fissure.gui.common.widgets import STRETCH, button, column, named, row

_GESTURES = {
    "Arrows, Home, End": "Move through the images, the runs or the cells of a chart",
    "Click, or Enter": "On a figure, bar or cell: show its images",
    "Drag a loop": "On a map: show the images inside it",
    "Double-click, or Space": "On an image: enlarge it",
    "Double-click": "On a plot: see all of it again",
    "Ctrl and the wheel": "Zoom a plot, or resize the gallery's images",
    "Middle button": "Move a plot",
    "In the viewer: arrows": "Another image; with Shift, move the picture",
    "In the viewer: wheel, +, −, 0": "Zoom, or see the whole",
    "In the viewer: 1, 2, 3, 4": "Side by side, wipe, blink, whole photo",
    "In the viewer: comma, full stop": "Move the wipe",
    "In the viewer: H, A": "Heat map; ask about this image",
}


def show_terms(window: QMainWindow) -> None:
    _show(window, "What the terms mean", TERMS.items())


def show_keys(window: QMainWindow) -> None:
    _show(window, "Keys and mouse", [*_GESTURES.items(), *_shortcuts(window)])


def _shortcuts(window: QMainWindow) -> Iterator[tuple[str, str]]:
    """Read from the menus, so that the page cannot fall behind them."""
    for menu in window.menuBar().findChildren(QMenu):
        for action in menu.actions():
            if keys := action.shortcut().toString(QKeySequence.SequenceFormat.NativeText):
                yield keys, action.iconText()


def _show(window: QMainWindow, title: str, lines: Iterable[tuple[str, str]]) -> None:
    cells = (
        f"<tr><td style='white-space: pre'><b>{html.escape(name)}</b></td>"
        f"<td>{html.escape(meaning)}</td></tr>"
        for name, meaning in lines
    )
    page = named(QTextBrowser(), title)
    page.setHtml(f"<table cellpadding='4'>{''.join(cells)}</table>")
    dialog = QDialog(window)
    dialog.setWindowTitle(title)
    dialog.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
    dialog.setLayout(column(page, row(STRETCH, button("Close", dialog.accept)), margin=2 * GAP))
    dialog.resize(600, min(560, window.height()))
    dialog.show()
