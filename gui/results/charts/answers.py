"""The cards that answer a model's owner: what was found, and what to do next."""

from collections.abc import Callable
from itertools import pairwise

from PySide6.QtCore import Qt
from PySide6.QtGui import QResizeEvent
from PySide6.QtWidgets import QBoxLayout, QWidget

from fissure.engine.report.style import VERDICT_TONES, outcome_word, standing
from fissure.engine.results.blocks import Gist, NextStep, Scenario, Scenarios
from fissure.gui.common.theme import GAP
from fissure.gui.common.widgets import STRETCH, Card, Text, button, column, literal, restyle, row
from fissure.gui.state.selection import Selection

_NARROWEST = 190  # of a scenario's card

TakeStep = Callable[[NextStep], None]


class GistCard(Card):
    def __init__(self, selection: Selection) -> None:
        super().__init__()
        self._selection = selection
        self.text = Text(scale=1.3, bold=True, wrap=True)
        self.setLayout(row(self.text))
        self.setContentsMargins(GAP * 3 // 2, GAP, GAP, GAP)
        self.setProperty("tone", "gist")
        self.clicked.connect(self._choose)

    def show_block(self, block: Gist) -> None:
        self._block = block
        self.text.setText(block.text)
        self.setAccessibleName(block.text)
        self.set_clickable(block.images is not None)

    def _choose(self) -> None:
        if self._block.images is not None:
            self._selection.pick(self._block.text, self._block.images)


class ScenarioCard(Card):
    def __init__(self, selection: Selection) -> None:
        super().__init__()
        self._selection = selection
        self.question, self.answer = Text(bold=True, wrap=True), Text(wrap=True)
        self.outcome = Text(scale=1.25, bold=True)
        self.standing = Text(role="muted", scale=0.85, wrap=True)
        self.standing.setAlignment(Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter)
        verdict = row(self.outcome, self.standing, grow=self.standing)
        self.setLayout(column(verdict, self.question, self.answer, STRETCH, gap=2, margin=GAP))
        self.clicked.connect(self._choose)

    def show_scenario(self, scenario: Scenario) -> None:
        self._scenario = scenario
        tone = VERDICT_TONES.get(scenario.outcome or "", "muted")
        self.question.setText(scenario.question)
        self.outcome.setText(outcome_word(scenario))
        self.standing.setText(standing(scenario))
        self.answer.setText(scenario.answer)
        self.answer.explain("\n".join(scenario.reasons))
        restyle(self.outcome, "role", tone)
        restyle(self, "tone", tone if scenario.required else "plain")
        self.setAccessibleName(f"{scenario.question} {outcome_word(scenario)}. {scenario.answer}")
        self.set_clickable(scenario.images is not None)

    def _choose(self) -> None:
        if self._scenario.images is not None:
            self._selection.pick(self._scenario.question, self._scenario.images)


class ScenariosCard(QWidget):
    """Side by side where they fit, and otherwise one below the other."""

    def __init__(self, selection: Selection) -> None:
        super().__init__()
        self._selection = selection
        self.cards: dict[str, ScenarioCard] = {}
        self._line = row()
        self.setLayout(self._line)

    def show_block(self, block: Scenarios) -> None:
        for key in self.cards.keys() - {scenario.key for scenario in block.scenarios}:
            self.cards.pop(key).deleteLater()
        for place, scenario in enumerate(block.scenarios):
            if scenario.key not in self.cards:
                self.cards[scenario.key] = ScenarioCard(self._selection)
                self._line.insertWidget(place, self.cards[scenario.key], 1)
            self.cards[scenario.key].show_scenario(scenario)

    def resizeEvent(self, event: QResizeEvent) -> None:
        ways = QBoxLayout.Direction
        fits = self.width() >= _NARROWEST * len(self.cards)
        self._line.setDirection(ways.LeftToRight if fits else ways.TopToBottom)


class NextStepCard(Card):
    def __init__(self, selection: Selection, take: TakeStep | None) -> None:
        super().__init__()
        self._selection, self._take = selection, take
        self.text = Text(bold=True, wrap=True)
        self._evidence = Text(role="muted", scale=0.9, wrap=True)
        self.images = button("Show the images", self._choose, "quiet")
        self.action = button("", lambda: take and take(self._block))
        words = column(self.text, self._evidence, gap=0)
        self.setLayout(row(words, self.images, self.action, grow=words))
        self.setContentsMargins(GAP, GAP // 2, GAP, GAP // 2)

    def show_block(self, block: NextStep) -> None:
        self._block = block
        self.text.setText(block.text)
        self._evidence.setText(block.evidence)
        self._evidence.setVisible(bool(block.evidence))
        self.images.setVisible(block.images is not None and not (block.review and self._take))
        self.action.setText(literal(block.button or "Open…"))
        view = self._selection.view
        opening = view.result.blocks[:3] if view else ()
        leads = any(isinstance(a, Gist) and b == block for a, b in pairwise(opening))
        restyle(self.action, "role", "primary" if leads else "")
        self.action.setVisible(bool(self._take and block.can_be_taken))
        self.setAccessibleName(f"{block.text} {block.evidence}")

    def _choose(self) -> None:
        if self._block.images is not None:
            self._selection.pick(self._block.text, self._block.images)
