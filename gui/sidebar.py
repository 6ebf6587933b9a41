"""The steps in working order, and below them what the project holds."""

from PySide6.QtCore import QPoint, QSize, Qt
from PySide6.QtGui import QColor
from PySide6.QtWidgets import QFrame, QListWidget, QListWidgetItem, QTreeWidget, QTreeWidgetItem

from fissure.engine.jobs import Step
from fissure.engine.models.info import ModelInfo
from fissure.engine.views import Overview
from fissure.gui import theme
from fissure.gui.theme import GAP
from fissure.gui.widgets import column, named, scaled_font, tip
from fissure.gui.workbench import Workbench

_DATA = Qt.ItemDataRole.UserRole
_STEP_ICONS = {
    Step.SET_UP: "tray-arrow-down",
    Step.AUDIT: "clipboard-check-outline",
    Step.ATTACK: "flash-outline",
    Step.UNCERTAINTY: "scatter-plot-outline",
    Step.GENERATE: "dna",
    Step.PRIORITISE: "sort-descending",
    Step.DETECT: "radar",
    Step.HARDEN: "shield-outline",
}
_STATE_ICONS = {
    "complete": ("check", "good"),
    "running": ("play", "accent"),
    "waiting": ("clock-outline", "muted"),
    "stopped": ("pause", "warning"),
    "failed": ("alert-circle-outline", "bad"),
}

# What a line of the tree says: its text, tooltip, icon with colour role, and parent run.
Line = tuple[str, str, tuple[str, str], str | None]


def _as_offspring(line: Line, model: ModelInfo, overview: Overview) -> Line:
    """In the little room there is, what tells it from its parent."""
    parent = overview.models.get(model.parent or "")
    own = line[0].removeprefix(f"{parent.name}, ") if parent else line[0]
    return (f"↳ {own}" if own != line[0] else own, *line[1:])


class Sidebar(QFrame):
    def __init__(self, bench: Workbench) -> None:
        super().__init__()
        self.setObjectName("sidebar")
        self._bench = bench
        self._shown: object = None
        self._items: dict[tuple[str, str], QTreeWidgetItem] = {}
        self.steps = named(QListWidget(), "Steps")
        self.steps.setIconSize(QSize(18, 18))
        self.steps.setVerticalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.steps.currentItemChanged.connect(self._step_chosen)
        self.steps.itemClicked.connect(self._step_chosen)
        self.tree = named(QTreeWidget(), "Project")
        self.tree.setHeaderHidden(True)
        self.tree.setIndentation(12)
        self.tree.setExpandsOnDoubleClick(False)
        self.tree.setContextMenuPolicy(Qt.ContextMenuPolicy.CustomContextMenu)
        self.tree.setRootIsDecorated(False)
        self.tree.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.tree.setSelectionMode(QTreeWidget.SelectionMode.ExtendedSelection)
        self.tree.itemClicked.connect(self._item_chosen)
        self.tree.itemActivated.connect(self._item_chosen)
        self.setLayout(column(self.steps, self.tree, margin=GAP))
        bench.changed.connect(self._update)

    def step_item(self, step: Step) -> QListWidgetItem:
        return self.steps.findItems(step, Qt.MatchFlag.MatchExactly)[0]

    def run_item(self, run: str) -> QTreeWidgetItem:
        return self._items["run", run]

    def selected_runs(self) -> list[str]:
        return [
            id for (kind, id), item in self._items.items() if kind == "run" and item.isSelected()
        ]

    def entry_at(self, position: QPoint) -> tuple[str, str] | None:
        """Its kind and its id."""
        item = self.tree.itemAt(position)
        return next((key for key, own in self._items.items() if own is item), None)

    def restyle(self) -> None:
        self._shown = None
        self._update()

    def _update(self) -> None:
        bench = self._bench
        locks, sections = self._locks(), self._sections()
        self.steps.blockSignals(True)
        if (locks, sections) != self._shown:
            self._shown = locks, sections
            self._fill_steps(locks)
            self._fill_tree(sections)
        if bench.step in locks:
            self.steps.setCurrentItem(self.step_item(bench.step))
        self.steps.blockSignals(False)
        item = self._items.get(("run", bench.shown_run or ""))
        if item is None:
            self.tree.clearSelection()
        elif not item.isSelected():
            self.tree.setCurrentItem(item)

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
            self.steps.addItems(list(locks))
            self.steps.setFixedHeight(len(locks) * (self.fontMetrics().height() + 14) + 4)
        for step, reason in locks.items():
            item = self.step_item(step)
            item.setSizeHint(QSize(1, self.fontMetrics().height() + 14))
            item.setIcon(theme.icon("lock-outline" if reason else _STEP_ICONS[step]))
            item.setForeground(QColor(theme.colours().muted if reason else theme.colours().text))
            item.setToolTip(tip(reason))

    def _sections(self) -> dict[str, dict[tuple[str, str], Line]]:
        overview, chosen = self._bench.overview, self._bench.overview.chosen

        def choice(name: str, detail: str, in_use: bool) -> Line:
            icon = ("radiobox-marked", "accent") if in_use else ("radiobox-blank", "muted")
            return (
                name,
                f"{name}\n{detail}\n{'In use' if in_use else 'Click to work with it'}",
                icon,
                None,
            )

        sections: dict[str, dict[tuple[str, str], Line]] = {"Models": {}, "Images": {}, "Runs": {}}
        # A run that tries many models lists only the one that it settles on.
        listed = {chosen.model, *(run.model_made for run in overview.runs if not run.info.parent)}
        for id, model in overview.models.items():
            if id in listed or not model.parent or model.replaces:
                detail = f"{model.architecture}\n{overview.model_labels[id].note}".strip()
                line = choice(overview.model_name(id), detail, id == chosen.model)
                sections["Models"]["model", id] = _as_offspring(line, model, overview)
        for id, data in overview.data.items():
            kind = "data" if data.purpose == "evaluation" else "train_data"
            detail = f"{data.count:,} images, for {data.purpose}"
            sections["Images"][kind, id] = choice(data.name, detail, id == getattr(chosen, kind))
        for run in overview.runs:
            state, text = self._bench.state_of(run), f"{run.info.id}  {run.title}"
            help = "\n".join([f"{run.title}: {state}", run.subject, *run.sets])
            sections["Runs"]["run", run.info.id] = text, help, _STATE_ICONS[state], run.info.parent
        return sections

    def _fill_tree(self, sections: dict[str, dict[tuple[str, str], Line]]) -> None:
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
            for key, (text, help, icon, parent) in lines.items():
                item = QTreeWidgetItem(self._items.get(("run", parent or ""), heading), [text])
                item.setData(0, _DATA, list(key))
                item.setToolTip(0, tip(help))
                item.setIcon(0, theme.icon(*icon))
                self._items[key] = item
        for key in opened & self._items.keys():
            self._items[key].setExpanded(True)
        self.tree.verticalScrollBar().setValue(scroll)

    def _step_chosen(self, item: QListWidgetItem | None) -> None:
        if item:
            self._bench.go_to(Step(item.text()))

    def _item_chosen(self, item: QTreeWidgetItem) -> None:
        match item.data(0, _DATA):
            case ["run", id] if item.isSelected():
                self._bench.show_run(id)
            case [kind, id] if kind != "run":
                self._bench.choose(**{kind: id})
