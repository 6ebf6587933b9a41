"""What the user has to decide before an audit: the guesses that only they can settle."""

from collections.abc import Callable
from functools import partial

from PySide6.QtWidgets import QPushButton

from fissure.engine.app.window.views import Overview
from fissure.engine.jobs.run_info import Inputs
from fissure.engine.models.guesses import Guess, size_is_guessed
from fissure.engine.models.info import FREE_SIZE, ModelOptions
from fissure.engine.models.pipelines import PIPELINES
from fissure.gui.common.theme import GAP
from fissure.gui.common.widgets import (
    STRETCH,
    Card,
    Text,
    button,
    column,
    empty,
    named,
    restyle,
    row,
)
from fissure.gui.setup.readings_dialog import ReadingsDialog
from fissure.gui.state.workbench import Workbench


class DecisionsCard(Card):
    def __init__(self, bench: Workbench) -> None:
        super().__init__()
        self._bench = bench
        self.heading = Text(scale=1.15, bold=True, wrap=True)
        self._text = Text(role="muted", wrap=True)
        self._questions = column()
        self.confirm: dict[str, QPushButton] = {}
        words = column(self.heading, self._text, gap=2)
        self.setLayout(column(words, self._questions, margin=GAP))

    def show_questions(self, overview: Overview) -> None:
        empty(self._questions)
        self.confirm, model = {}, overview.model
        data = overview.data.get(overview.chosen.data or "")
        self.setVisible(bool(model and data))
        if not (model and data):
            return
        facts = dict(overview.facts)
        if "architecture" in model.assumed:
            state = partial(self._bench.change_settings, ModelOptions(arch=model.architecture))
            help = "Only if you know it to be right, from the model's maker for instance."
            question = "Is the architecture right?"
            self._ask("architecture", question, facts["Architecture"], "Confirm", state, help)
        if size_is_guessed(model, data):
            state = partial(self._bench.change_settings, ModelOptions(size=model.input_shape[1:]))
            help = "Only if you know it to be right. Edit… takes another."
            self._ask(FREE_SIZE, "Is the input size right?", facts["Input"], "Confirm", state, help)
        blocks_pass = bool(self.confirm) or any(guess.prevents_pass for guess in overview.guesses)
        for guess in overview.guesses:
            lesser = blocks_pass and not guess.prevents_pass
            remark = " (needed only if it changes the verdict)" if lesser else ""
            reading = f"For now: {guess.reading}{remark}"
            if guess.topic == "preprocessing" and model.preset in PIPELINES:
                reading = f"For now: as for models from {PIPELINES[model.preset].title}"
            self._ask(guess.topic, guess.heading, reading, "Choose…", partial(self._choose, guess))
        self._introduce(blocks_pass, alone=not (overview.warnings or overview.audited_version))

    def _introduce(self, blocks_pass: bool, *, alone: bool) -> None:
        """Without a question it shows only if it is `alone`, with no warning or offer beside it."""
        count = len(self.confirm)
        heading = f"{count} questions for you" if count > 1 else "One question for you"
        text = "The file does not say, so Fissure has guessed. "
        if blocks_pass:
            text += "An audit can fail the model on a guess, but not pass it."
        elif count:
            text += "An audit is quicker and surer once you have answered."
        else:
            heading, text = "Nothing to decide", "The model and the images are ready for an audit."
            self.setVisible(alone)
        self.heading.setText(heading)
        self._text.setText(text)
        restyle(self, "tone", "warning" if blocks_pass else "" if count else "good")

    def _ask(
        self,
        topic: str,
        question: str,
        reading: str,
        verb: str,
        action: Callable[[], object],
        help: str = "",
    ) -> None:
        self.confirm[topic] = answer = named(button(verb, action, help=help), question)
        words = column(
            Text(question, bold=True, wrap=True),
            Text(reading, "muted", scale=0.85, wrap=True),
            gap=0,
        )
        self._questions.addLayout(row(words, answer, grow=words))

    def _choose(self, guess: Guess) -> None:
        ReadingsDialog(self._bench, guess, self).open()


class ComparisonOffer(Card):
    """Shown for a model that has had no audit, if another one has."""

    def __init__(self, bench: Workbench) -> None:
        super().__init__()
        self._bench = bench
        restyle(self, "tone", "good")
        self.text = Text(role="muted", wrap=True)
        self.accept = button("Repeat the audit and compare", self._compare, "primary")
        heading = Text("Is this version better?", scale=1.15, bold=True, wrap=True)
        self.setLayout(column(heading, self.text, row(self.accept, STRETCH), gap=4, margin=GAP))

    def show_offer(self, overview: Overview) -> None:
        self.setVisible(overview.audited_version is not None)
        if other := overview.audited_version:
            self.text.setText(
                f"You have audited {overview.model_name(other)} on these images. The same audit "
                "on this model shows the two side by side, with what was mended and what regressed."
            )

    def _compare(self) -> None:
        if other := self._bench.overview.audited_version:
            self.hide()  # or a double click would start it twice
            self._bench.start("compare-versions", {}, Inputs(others=(other,)))
