"""Finds any method, run or command by a few words."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from PySide6.QtCore import Qt
from PySide6.QtGui import QAction, QColor, QKeyEvent, QKeySequence, QTextDocumentFragment
from PySide6.QtWidgets import QDialog, QHeaderView, QLineEdit, QMenu, QTreeWidget, QTreeWidgetItem

from fissure.engine.jobs.method import Step
from fissure.gui.common.theme import GAP, colours, icon
from fissure.gui.common.widgets import Text, column, named, tip
from fissure.gui.methods.tools import QUESTIONS, STEPS

if TYPE_CHECKING:
    from fissure.gui.shell.window import MainWindow

_MOVES = (Qt.Key.Key_Up, Qt.Key.Key_Down, Qt.Key.Key_PageUp, Qt.Key.Key_PageDown)
_MOST_SHOWN = 100


class Entry(NamedTuple):
    title: str
    place: str  # where it is found otherwise
    icon: str
    about: str
    take: Callable[[], object] | None  # None while it cannot be used
    other_names: str = ""
    choices: str = ""  # of its settings, which is where some methods of the field are


def matches(entries: Sequence[Entry], query: str) -> list[Entry]:
    """Those that hold every word. The closer the title is to the query, the earlier."""
    words = query.casefold().replace("&", "").split()  # "C&W" is "cw"
    phrase = " ".join(words)

    def holds(*texts: str) -> bool:
        return all(word in " ".join(texts).casefold().replace("&", "") for word in words)

    def distance(entry: Entry) -> tuple[bool, ...]:
        title = entry.title.casefold()
        in_names = holds(title, entry.other_names)
        in_words = holds(title, entry.other_names, entry.place, entry.about)
        nearness = title == phrase, title.startswith(phrase), holds(title), in_names, in_words
        return tuple(not near for near in nearness)

    found = (e for e in entries if holds(e.title, e.place, e.about, e.other_names, e.choices))
    return sorted(found, key=distance)


def _methods(window: MainWindow) -> Iterator[Entry]:
    catalogue = window.bench.catalogue
    for method in catalogue.methods if catalogue and window.has_work else ():
        step = STEPS[method.step]
        about = f"{QUESTIONS.get(method.name, '')} {method.about}".strip()
        take = partial(window.workspace.method_panel.open, method.name)
        names = f"{method.name} {method.step} {method.paper}"
        choices = " ".join(choice for field in method.fields for choice in field.choices)
        yield Entry(method.title, step.title, step.icon, about, take, names, choices)


def _runs(window: MainWindow) -> Iterator[Entry]:
    bench = window.bench
    latest_first = bench.overview.runs[::-1]
    for run in sorted(latest_first, key=lambda run: bool(run.info.parent)):
        title, take = f"Run {run.info.id}: {run.name}", partial(bench.show_run, run.info.id)
        state = (run.info.complete and run.verdict) or bench.state_of(run)
        yield Entry(title, state.capitalize(), "history", f"{run.subject}\n{run.label.note}", take)


def _commands(menu: QMenu, place: str) -> Iterator[Entry]:
    menu.aboutToShow.emit()  # some fill themselves only then
    for action in menu.actions():
        if isinstance(inner := action.menu(), QMenu):
            yield from _commands(inner, f"{place} > {action.iconText()}")
        elif action.text() and action.isVisible():
            keys = action.shortcut().toString(QKeySequence.SequenceFormat.NativeText)
            step = next((step for step in Step if STEPS[step].title == action.text()), "")
            take, why_not = (action.trigger, "") if action.isEnabled() else (None, _reason(action))
            yield Entry(action.iconText(), keys or place, "menu", why_not, take, f"{place} {step}")


def _reason(action: QAction) -> str:
    return QTextDocumentFragment.fromHtml(action.toolTip()).toPlainText()


def _entries(window: MainWindow) -> list[Entry]:
    menus = window.menuBar().findChildren(QMenu, options=Qt.FindChildOption.FindDirectChildrenOnly)
    commands = [one for menu in menus for one in _commands(menu, menu.menuAction().iconText())]
    return [*_methods(window), *_runs(window), *commands]


class Finder(QDialog):
    def __init__(self, window: MainWindow) -> None:
        super().__init__(window)
        self.setWindowTitle("Find")
        self.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        self._entries = _entries(window)
        self.shown: list[Entry] = []
        self.query = named(QLineEdit(placeholderText="A tool, a run or a command"), "Find")
        self.list = named(QTreeWidget(columnCount=2), "What was found")
        self.list.setHeaderHidden(True)
        self.list.setObjectName("found")
        self.list.setRootIsDecorated(False)
        self.list.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        header = self.list.header()
        header.setStretchLastSection(False)
        header.setSectionResizeMode(0, QHeaderView.ResizeMode.Stretch)
        header.setSectionResizeMode(1, QHeaderView.ResizeMode.ResizeToContents)
        self.about = Text(role="muted", scale=0.9, wrap=True)
        self.about.setAlignment(Qt.AlignmentFlag.AlignTop)
        self.about.setMinimumHeight(3 * self.about.fontMetrics().lineSpacing())
        self.setLayout(column(self.query, self.list, self.about, margin=2 * GAP, grow=self.list))
        self.resize(620, min(460, window.height()))
        self.query.textChanged.connect(self._fill)
        self.query.returnPressed.connect(self._take)
        self.list.itemClicked.connect(self._take)
        self.list.currentItemChanged.connect(self._explain)
        self._fill()

    @property
    def _current(self) -> Entry | None:
        place = self.list.currentIndex().row()
        return self.shown[place] if 0 <= place < len(self.shown) else None

    def _fill(self) -> None:
        self.shown = matches(self._entries, self.query.text())[:_MOST_SHOWN]
        self.list.clear()
        for entry in self.shown:
            item = QTreeWidgetItem(self.list, [entry.title, entry.place])
            item.setIcon(0, icon(entry.icon))
            item.setToolTip(0, tip(entry.about, entry.title))
            for place in (1,) if entry.take else (0, 1):
                item.setForeground(place, QColor(colours().muted))
        self.list.setCurrentIndex(self.list.model().index(0, 0))
        self._explain()

    def _explain(self) -> None:
        entry = self._current
        self.about.setText(entry.about if entry else "Nothing has those words. Try fewer.")

    def _take(self) -> None:
        if (entry := self._current) and entry.take:
            self.accept()
            entry.take()

    def keyPressEvent(self, event: QKeyEvent) -> None:
        if event.key() in _MOVES:
            self.list.keyPressEvent(event)
        else:
            super().keyPressEvent(event)
