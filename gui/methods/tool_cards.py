"""The cards that a step opens on: what each tool answers, what it needs, and how long it takes."""

from collections.abc import Sequence
from functools import partial

from PySide6.QtCore import Qt, Signal
from PySide6.QtWidgets import QWidget

from fissure.engine.app.window.views import MethodView
from fissure.engine.core.wording import counted
from fissure.engine.worker import Task
from fissure.gui.common.theme import GAP
from fissure.gui.common.widgets import STRETCH, Card, Text, column, restyle, row
from fissure.gui.methods.tools import TOOLS, Pace, Tool, rough_seconds, rough_time
from fissure.gui.state.workbench import Workbench

_MOST_NAMED, _WIDEST = 5, 420


class ToolCard(Card):
    def __init__(self) -> None:
        super().__init__()
        self.method = ""
        self._title = Text(role="muted", scale=0.85, wrap=True)
        self.badge = Text("Recommended", "accent", scale=0.85, bold=True)
        self.question = Text(scale=1.1, bold=True, wrap=True)
        self.needs = Text(role="muted", scale=0.9, wrap=True)
        self.time = Text(role="muted", scale=0.9, wrap=True)
        facts = column(self.needs, self.time, gap=1)
        top = row(self._title, self.badge, grow=self._title)
        self.setLayout(column(top, self.question, STRETCH, facts, gap=GAP // 2))
        self.setContentsMargins(GAP * 3 // 2, GAP, GAP * 3 // 2, GAP)
        self.setMaximumWidth(_WIDEST)
        self.set_clickable(True)

    def show_tool(self, tool: Tool, method: MethodView, obstacle: str, time: str) -> None:
        self.method = method.name
        self._title.setText(method.title)
        self.question.setText(tool.question)
        self.question.explain(method.about)
        self.needs.setText(f"Needs {tool.needs}")
        self.needs.explain(obstacle)
        self.time.setText("Cannot run on this project yet" if obstacle else time)
        self.time.explain(obstacle)
        restyle(self.time, "role", "warning" if obstacle else "muted")
        self.setAccessibleName(f"{tool.question} {method.title}. {self.time.text()}")


class MoreCard(Card):
    def __init__(self) -> None:
        super().__init__()
        self._count = Text(role="accent", bold=True, wrap=True)
        self._names = Text(role="muted", scale=0.85, wrap=True)
        self._names.setAlignment(Qt.AlignmentFlag.AlignTop)
        self.setLayout(column(self._count, self._names, gap=2, grow=self._names))
        self.setContentsMargins(GAP * 3 // 2, GAP, GAP, GAP)
        self.set_clickable(True)

    def show_methods(self, methods: Sequence[MethodView]) -> None:
        names = ", ".join(method.title for method in methods[:_MOST_NAMED])
        self._count.setText(f"{counted(len(methods), 'more tool')}…")
        self._names.setText(f"{names}…" if len(methods) > _MOST_NAMED else names)
        self.setAccessibleName(self._count.text())
        self.setVisible(bool(methods))


class ToolCards(QWidget):
    chosen = Signal(str)  # a method's name

    def __init__(self, bench: Workbench) -> None:
        super().__init__()
        self._bench = bench
        self._methods: dict[str, MethodView] = {}
        self._current = ""
        self._pace: Pace | None = None
        self._timed: object = None  # the model and images that the pace and the estimates are for
        self._estimates: dict[str, float] = {}
        self._cards = [ToolCard() for _ in range(max(map(len, TOOLS.values())))]
        self.more = MoreCard()
        layout = row()
        for card in self._cards:
            layout.addWidget(card, 30)
            card.clicked.connect(partial(self._choose, card))
        layout.addWidget(self.more, 18)
        layout.addStretch(0)
        layout.setContentsMargins(0, 0, 0, GAP)
        self.setLayout(layout)

    @property
    def cards(self) -> list[ToolCard]:
        return [card for card in self._cards if not card.isHidden()]

    def recommended(self) -> str | None:
        """The step's first tool that can run."""
        obstacles = self._bench.overview.obstacles
        tools = TOOLS.get(self._bench.step, ())
        return next((tool.method for tool in tools if tool.method not in obstacles), None)

    def show_methods(self, methods: Sequence[MethodView], current: str) -> None:
        self._methods, self._current = {method.name: method for method in methods}, current
        self._draw()

    def note_estimate(self, method: str, seconds: float) -> None:
        """A method's own trial is better than a rough count."""
        self._estimates[method] = seconds
        self._draw()

    def measure(self) -> None:
        """Times the model, unless that has been done. Nothing else may be running."""
        if self._timed == self._subject() or not self._bench.overview.model:
            return

        def done(pace: tuple[float, bool]) -> None:
            self._pace = Pace(*pace)
            self._draw()

        self._timed, self._pace, self._estimates = self._subject(), None, {}
        task = Task(lambda s: s.measure_pace(), done, lambda _: None)  # a run would report it
        self._bench.engine.jobs.submit(task, supersedes="pace")

    def _subject(self) -> object:
        bench = self._bench
        return bench.overview.path, bench.overview.chosen, bench.device

    def _draw(self) -> None:
        tools = [tool for tool in TOOLS.get(self._bench.step, ()) if tool.method in self._methods]
        for place, card in enumerate(self._cards):
            card.setVisible(place < len(tools))
        for tool, card in zip(tools, self._cards, strict=False):
            obstacle = self._bench.overview.obstacles.get(tool.method, "")
            card.show_tool(tool, self._methods[tool.method], obstacle, self._time(tool))
            card.badge.setVisible(tool.method == self.recommended())
            restyle(card, "tone", "chosen" if tool.method == self._current else "plain")
        on_cards = {tool.method for tool in tools}
        self.more.show_methods([m for name, m in self._methods.items() if name not in on_cards])
        restyle(self.more, "tone", "plain" if self._current in on_cards else "chosen")

    def _time(self, tool: Tool) -> str:
        seconds = self._estimates.get(tool.method)
        if self._timed != self._subject():
            seconds = None
        elif seconds is None and self._pace:
            method, overview = self._methods[tool.method], self._bench.overview
            seconds = rough_seconds(tool, method, overview, self._pace)
        if seconds is not None:
            return f"Takes {rough_time(seconds)}"
        return "Choose it to see how long it takes" if tool.on_costly is None else " "

    def _choose(self, card: ToolCard) -> None:
        self.chosen.emit(card.method)
