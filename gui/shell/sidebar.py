"""The steps in working order, and below them what the project holds."""

import re
from typing import NamedTuple

from PySide6.QtCore import (
    QLocale,
    QModelIndex,
    QPersistentModelIndex,
    QPoint,
    QSignalBlocker,
    QSize,
    Qt,
)
from PySide6.QtGui import QColor
from PySide6.QtWidgets import (
    QFrame,
    QListWidget,
    QListWidgetItem,
    QStyledItemDelegate,
    QStyleOptionViewItem,
    QTreeWidget,
    QTreeWidgetItem,
)

from fissure.engine.app.window.views import Overview
from fissure.engine.jobs.method import Step
from fissure.gui.common import theme
from fissure.gui.common.theme import GAP
from fissure.gui.common.widgets import button, column, named, scaled_font, tip
from fissure.gui.methods.tools import STEPS
from fissure.gui.state.workbench import Workbench

_DATA = Qt.ItemDataRole.UserRole
_STATE_ICONS = {
    "complete": ("check", "good"),
    "running": ("play", "accent"),
    "waiting": ("clock-outline", "muted"),
    "stopped": ("pause", "warning"),
    "failed": ("alert-circle-outline", "bad"),
}
# A tick beside a finished audit would read as a pass.
_VERDICT_ICONS = {"fail": ("close", "bad"), "inconclusive": ("help", "warning")}

_BESIDE_TEXT = 32  # pixels of a line that its icon and margins take

_Index = QModelIndex | QPersistentModelIndex
Key = tuple[str, str]  # an entry's kind and id


class TreeLine(NamedTuple):
    text: str
    tooltip: str
    icon: tuple[str, str]  # its name and colour role
    under: Key | None


def _choice(name: str, detail: str, *, in_use: bool, under: Key | None = None) -> TreeLine:
    icon = ("radiobox-marked", "accent") if in_use else ("radiobox-blank", "muted")
    hint = "In use" if in_use else "Click to work with it"
    return TreeLine(name, f"{name}\n{detail}\n{hint}", icon, under)


def _model_lines(overview: Overview) -> dict[Key, TreeLine]:
    """The models that a run made on its way are folded under the one that they came from."""
    chosen, lines = overview.chosen.model, dict[Key, TreeLine]()
    settled_on = {chosen, *(run.model_made for run in overview.runs if not run.info.parent)}
    for id, model in overview.models.items():
        parent, under = overview.models.get(model.parent or ""), None
        if model.parent and not (id in settled_on or model.replaces):
            key = "model", model.parent
            under = (lines[key].under or key) if key in lines else next(iter(lines), None)
        detail = f"{model.architecture}\n{overview.model_labels[id].note}".strip()
        name = overview.model_name(id)
        line = _choice(name, detail, in_use=id == chosen, under=under)
        # In the little room there is, what tells it from its parent.
        own = name.removeprefix(f"{parent.name}, ") if parent else name
        lines["model", id] = line._replace(text=own if own == name or under else f"↳ {own}")
    return lines


class _WholeNames(QStyledItemDelegate):
    """Gives each name as many lines as it needs, and lets a file's name break at its marks."""

    def __init__(self, tree: QTreeWidget) -> None:
        super().__init__(tree)
        self._tree = tree

    def displayText(self, value: object, locale: QLocale | QLocale.Language) -> str:
        return re.sub(r"(?<=[_.-])(?=[^\W\d])", "\N{ZERO WIDTH SPACE}", str(value))

    def sizeHint(self, option: QStyleOptionViewItem, index: _Index) -> QSize:
        usual, depth, above = super().sizeHint(option, index), 0, index.parent()
        while above.isValid():
            depth, above = depth + 1, above.parent()
        room = self._tree.viewport().width() - depth * self._tree.indentation() - _BESIDE_TEXT
        text, metrics = self.displayText(index.data(), QLocale()), self._tree.fontMetrics()
        needed = metrics.boundingRect(0, 0, room, 0, Qt.TextFlag.TextWordWrap, text).height()
        return QSize(1, max(needed + 4, metrics.height() + 4) if depth else usual.height())


class Sidebar(QFrame):
    def __init__(self, bench: Workbench) -> None:
        super().__init__()
        self.setObjectName("sidebar")
        self._bench = bench
        self._shown: object = None
        self._items: dict[Key, QTreeWidgetItem] = {}
        self.steps = named(QListWidget(), "Steps")
        self.steps.setIconSize(QSize(18, 18))
        self.steps.setVerticalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.steps.currentItemChanged.connect(self._step_chosen)
        self.steps.itemClicked.connect(self._step_chosen)
        self.tree = named(QTreeWidget(), "Project")
        self.tree.setHeaderHidden(True)
        self.tree.setIndentation(12)
        self.tree.setWordWrap(True)
        self.tree.setItemDelegate(_WholeNames(self.tree))
        self.tree.header().sectionResized.connect(self.tree.scheduleDelayedItemsLayout)
        self.tree.setExpandsOnDoubleClick(False)
        self.tree.setContextMenuPolicy(Qt.ContextMenuPolicy.CustomContextMenu)
        self.tree.setRootIsDecorated(False)
        self.tree.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.tree.setSelectionMode(QTreeWidget.SelectionMode.ExtendedSelection)
        self.tree.itemClicked.connect(self._item_chosen)
        self.tree.itemActivated.connect(self._item_chosen)
        self.tree.itemSelectionChanged.connect(self._follow_keyboard)
        self.ask = button("Ask about one image", lambda: bench.ask_wanted.emit(None))
        self.ask.setCheckable(True)  # while its screen is shown
        self.ask.toggled.connect(self._update)
        self.setLayout(column(self.steps, self.ask, self.tree, margin=GAP))
        bench.changed.connect(self._update)

    def step_item(self, step: Step) -> QListWidgetItem:
        return self.steps.findItems(STEPS[step].title, Qt.MatchFlag.MatchExactly)[0]

    def run_item(self, run: str) -> QTreeWidgetItem:
        return self._items["run", run]

    def selected_runs(self) -> list[str]:
        return [
            id for (kind, id), item in self._items.items() if kind == "run" and item.isSelected()
        ]

    def entry_at(self, position: QPoint) -> Key | None:
        item = self.tree.itemAt(position)
        return next((key for key, own in self._items.items() if own is item), None)

    def restyle(self) -> None:
        self._shown = None
        self._update()

    def _update(self) -> None:
        with QSignalBlocker(self.steps), QSignalBlocker(self.tree):
            self._show(self._locks(), self._sections())

    def _show(self, locks: dict[Step, str], sections: dict[str, dict[Key, TreeLine]]) -> None:
        bench = self._bench
        if (locks, sections) != self._shown:
            self._shown = locks, sections
            self._fill_steps(locks)
            self._fill_tree(sections)
        if bench.step in locks:
            self.steps.setCurrentItem(self.step_item(bench.step))
            self.step_item(bench.step).setSelected(
                self._shows_a_step() and not self.ask.isChecked()
            )
        item = self._items.get(("run", bench.shown_run or ""))
        if item is None:
            self.tree.clearSelection()
        elif not item.isSelected():
            self.tree.setCurrentItem(item)

    def _shows_a_step(self) -> bool:
        """A plan's run, for one, belongs to none."""
        bench = self._bench
        run = bench.overview.run(bench.shown_run)
        return not (run and bench.catalogue) or bool(bench.catalogue.method(run.info.method))

    def _locks(self) -> dict[Step, str]:
        """Each step that has a method, and what it needs if none of its methods can run."""
        catalogue, obstacles = self._bench.catalogue, self._bench.overview.obstacles
        reasons: dict[Step, list[str]] = {Step.SET_UP: [""]}
        for method in catalogue.methods if catalogue else ():
            reasons.setdefault(method.step, []).append(obstacles.get(method.name, ""))
        return {step: found[0] if all(found) else "" for step, found in reasons.items()}

    def _fill_steps(self, locks: dict[Step, str]) -> None:
        if self.steps.count() != len(locks):
            self.steps.clear()
            self.steps.addItems([STEPS[step].title for step in locks])
            self.steps.setFixedHeight(len(locks) * (self.fontMetrics().height() + 14) + 4)
        for step, reason in locks.items():
            item = self.step_item(step)
            item.setData(_DATA, step.value)
            item.setSizeHint(QSize(1, self.fontMetrics().height() + 14))
            item.setIcon(theme.icon("lock-outline" if reason else STEPS[step].icon))
            item.setForeground(QColor(theme.colours().muted if reason else theme.colours().text))
            item.setToolTip(tip(reason or f"{step}: {STEPS[step].purpose}"))

    def _sections(self) -> dict[str, dict[Key, TreeLine]]:
        overview, chosen = self._bench.overview, self._bench.overview.chosen
        sections = {"Models": _model_lines(overview), "Images": {}, "Runs": {}}
        for id, data in overview.data.items():
            kind = "data" if data.purpose == "evaluation" else "train_data"
            detail = f"{data.count:,} images, for {data.purpose}"
            in_use = id == getattr(chosen, kind)
            name = f"{data.name} ({data.depth.bits} bits)" if data.depth else data.name
            detail += f"; the bit depth is {data.depth.origin}" if data.depth else ""
            sections["Images"][kind, id] = _choice(name, detail, in_use=in_use)
        for run in overview.runs:
            state, text = self._bench.state_of(run), f"{run.info.id}  {run.name}"
            outcome = run.verdict if state == "complete" and run.verdict else state
            icon = _VERDICT_ICONS.get(outcome, _STATE_ICONS[state])
            told = [f"{run.name}: {outcome}", run.subject, run.label.note, *run.sets]
            help = "\n".join(filter(None, told))
            under = ("run", run.info.parent) if run.info.parent else None
            sections["Runs"]["run", run.info.id] = TreeLine(text, help, icon, under)
        return sections

    def _fill_tree(self, sections: dict[str, dict[Key, TreeLine]]) -> None:
        scroll = self.tree.verticalScrollBar().value()
        opened = {key for key, item in self._items.items() if item.isExpanded()}
        self.tree.clear()
        self._items = {}
        for title, lines in sections.items():
            if not lines:
                continue
            heading = QTreeWidgetItem(self.tree, [title.upper()])
            heading.setExpanded(True)
            heading.setFlags(Qt.ItemFlag.ItemIsEnabled)
            heading.setFont(0, scaled_font(self, 0.8, bold=True))
            heading.setForeground(0, QColor(theme.colours().muted))
            heading.setSizeHint(0, QSize(1, self.fontMetrics().height() + GAP + 2))
            heading.setTextAlignment(0, Qt.AlignmentFlag.AlignBottom)
            for key, (text, help, icon, under) in lines.items():
                item = QTreeWidgetItem(self._items.get(under or ("", ""), heading), [text])
                item.setData(0, _DATA, list(key))
                item.setToolTip(0, tip(help))
                item.setIcon(0, theme.icon(*icon))
                self._items[key] = item
        for key in opened & self._items.keys():
            self._items[key].setExpanded(True)
        self.tree.verticalScrollBar().setValue(scroll)

    def _step_chosen(self, item: QListWidgetItem | None) -> None:
        if item:
            self._bench.go_to(Step(item.data(_DATA)))

    def _follow_keyboard(self) -> None:
        """The arrows show runs. A model or images, which take work to change to, need Enter."""
        if len(runs := self.selected_runs()) == 1 and runs[0] != self._bench.shown_run:
            self._bench.show_run(runs[0])

    def _item_chosen(self, item: QTreeWidgetItem) -> None:
        match item.data(0, _DATA):
            case ["run", id] if item.isSelected():
                self._bench.show_run(id)
            case [kind, id] if kind != "run":
                self._bench.choose(**{kind: id})
