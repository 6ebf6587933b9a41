"""The rules that every screen keeps. Each function names whatever on show breaks one."""

import html
import re

import pyqtgraph as pg
from PySide6.QtCore import QAbstractTableModel, Qt
from PySide6.QtGui import QAccessible
from PySide6.QtWidgets import (
    QAbstractButton,
    QAbstractItemView,
    QComboBox,
    QHeaderView,
    QLabel,
    QLineEdit,
    QMenu,
    QSlider,
    QTableWidget,
    QTreeView,
    QWidget,
)

from fissure.engine.results.glossary import TERMS
from fissure.gui.common.widgets import Card, Elided
from fissure.gui.results.charts.cards import ChartCard
from fissure.gui.results.placeholder import Placeholder
from tests.support import is_sentence

CONTROLS = (QAbstractButton, QAbstractItemView, QComboBox, QLineEdit, QSlider)
TOOLTIP = Qt.ItemDataRole.ToolTipRole
FOR_TERMINALS = re.compile(r"(?<![\w-])--[a-z]|`fissure |command line")


def on_show(window, kinds=QWidget):
    return [w for w in window.findChildren(QWidget) if isinstance(w, kinds) and w.isVisible()]


def controls(window):
    return [
        widget
        for widget in on_show(window)
        if isinstance(widget, CONTROLS) or widget.focusPolicy() & Qt.FocusPolicy.TabFocus
        if not isinstance(widget, QHeaderView) and not isinstance(widget.parent(), CONTROLS)
    ]


def spoken_name(widget):
    if isinstance(widget, QComboBox):  # on Linux, Qt gives its value as its name
        return widget.accessibleName()
    return QAccessible.queryAccessibleInterface(widget).text(QAccessible.Text.Name)


def tooltip(widget):
    """As Qt finds it: the widget's own, or that of the nearest one round it."""
    while widget.parentWidget() and not widget.toolTip():
        widget = widget.parentWidget()
    return widget.toolTip()


def menu_items(window):
    """Each with the tooltip that its menu would show."""
    for menu in window.findChildren(QMenu):
        menu.aboutToShow.emit()
        for action in menu.actions():
            own = menu.toolTipsVisible() and action.toolTip() != action.iconText()
            if action.text() and action.isVisible():
                yield action, action.toolTip() if own else ""


def nameless(window):
    return [repr(c) for c in controls(window) if not re.search(r"\w", spoken_name(c))]


def reasonless(window):
    widgets = [spoken_name(c) for c in controls(window) if not (c.isEnabled() or c.toolTip())]
    return widgets + [a.text() for a, tip in menu_items(window) if not (a.isEnabled() or tip)]


def _cells(model, parent=None):
    above = [parent] if parent else []
    for row in range(model.rowCount(*above)):
        for column in range(model.columnCount(*above)):
            index = model.index(row, column, *above)
            yield index.data() or "", index.data(TOOLTIP) or ""
            if not isinstance(model, QAbstractTableModel) and model.hasChildren(index):
                yield from _cells(model, index)


def words_and_tooltips(window):
    for widget in on_show(window):
        if isinstance(widget, QLabel | QAbstractButton):
            yield widget.text(), tooltip(widget)
        if isinstance(widget, QComboBox):
            yield widget.currentText(), tooltip(widget)
        if isinstance(widget, QComboBox | QTreeView | QTableWidget):
            yield from _cells(widget.model())
        if isinstance(widget, QTableWidget):
            headings = map(widget.horizontalHeaderItem, range(widget.columnCount()))
            yield from ((heading.text(), heading.toolTip()) for heading in headings)
        if isinstance(widget, pg.PlotWidget):
            axes = map(widget.getAxis, ("left", "bottom"))
            yield from ((axis.labelText, axis.toolTip()) for axis in axes)
    yield from ((action.text(), tip) for action, tip in menu_items(window))


def unexplained(window):
    """Terms in tooltips count too: an explanation must not need another."""
    return [
        f"{term} in {words!r}"
        for words, tip in words_and_tooltips(window)
        for term in set(re.findall(r"\w+", f"{words} {tip}")) & TERMS.keys()
        if TERMS[term] not in html.unescape(tip)
    ]


def for_terminals(window):
    texts = (text for pair in words_and_tooltips(window) for text in pair)
    return [text for text in texts if FOR_TERMINALS.search(text)]


def uncaptioned(window):
    cards = on_show(window, ChartCard)
    return [card.block.title for card in cards if not is_sentence(card.caption.text())]


def dead_ends(window):
    blank = [p.heading.text() for p in on_show(window, Placeholder) if not p.next_step.text()]
    cards = on_show(window, Card)
    return blank + [repr(c) for c in cards if not any(t.text() for t in on_show(c, QLabel))]


def cut_short(window):
    """Text that has too little room, and does not say so with dots and a tooltip."""
    return [
        widget.text()
        for widget in on_show(window, QLabel | QAbstractButton)
        if widget.text() and not (isinstance(widget, QLabel) and widget.wordWrap())
        if widget.width() + 1 < widget.sizeHint().width()
        if not (isinstance(widget, Elided) and widget.toolTip())
    ]


def faults(window):
    rules = (nameless, reasonless, unexplained, for_terminals, uncaptioned, dead_ends, cut_short)
    return {f"{rule.__name__}: {fault}" for rule in rules for fault in rule(window)}
