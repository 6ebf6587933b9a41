"""Stands where results will be, and names the step that brings them."""

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QPushButton, QWidget

from fissure.engine.app.window.views import MethodView, RunEntry
from fissure.engine.jobs.method import Step, Takes
from fissure.gui.common.theme import GAP, icon
from fissure.gui.common.widgets import STRETCH, Text, button, column, holder, row
from fissure.gui.methods.tools import QUESTIONS, STEPS
from fissure.gui.setup.adding import split_button
from fissure.gui.state.workbench import Workbench

_WIDEST, _ICON = 460, 44


class Placeholder(QWidget):
    def __init__(self, bench: Workbench) -> None:
        super().__init__()
        self._bench = bench
        self._icon = Text()
        self.heading = Text(scale=1.15, bold=True, wrap=True)
        self.next_step = Text("", "muted", wrap=True)
        for text in (self._icon, self.heading, self.next_step):
            text.setAlignment(Qt.AlignmentFlag.AlignCenter)
        self.score = button("Score the images", bench.score, "primary")
        self.split = split_button(bench)
        self.set_up = button("Go to Set up", lambda: bench.go_to(Step.SET_UP))
        self._buttons = (self.score, self.split, self.set_up)
        buttons = row(STRETCH, *self._buttons, STRETCH)
        words = holder(column(self._icon, self.heading, self.next_step))
        words.setMaximumWidth(_WIDEST)
        middle = row(STRETCH, words, STRETCH, gap=0)
        middle.setStretch(1, _WIDEST)
        self.setLayout(column(STRETCH, middle, buttons, STRETCH, gap=2 * GAP, margin=2 * GAP))

    def _say(self, heading: str, next_step: str, *buttons: QPushButton) -> None:
        self._icon.setPixmap(icon(STEPS[self._bench.step].icon).pixmap(_ICON))
        self.heading.setText(heading)
        self.next_step.setText(next_step)
        for own in self._buttons:
            own.setVisible(own in buttons)

    def for_run(self, run: RunEntry) -> None:
        state = self._bench.state_of(run)
        if self._bench.selection.view is None:
            self._say(run.title, "Its results are being read.")
        elif state == "running":
            self._say(f"{run.title} is running", "The progress is at the foot of the window.")
        elif state == "waiting":
            self._say(f"{run.title} is waiting", "It starts when the runs before it have ended.")
        elif state == "failed":
            self._say(run.info.error, "Change the settings and run it again, or press Resume.")
        elif state == "stopped":
            self._say("It stopped before its first result", "Press Resume to go on with it.")
        else:
            self._say("This run found nothing to show", "Change the settings, and run it again.")

    def for_set_up(self) -> None:
        overview, heading = self._bench.overview, "Clean accuracy appears here"
        if self._bench.activities.all:
            self._say(heading, "Wait a moment. The progress is at the foot of the window.")
        elif overview.can_score:
            self._say(heading, "Score the images, to see that they fit the model.", self.score)
        else:
            has_model = overview.model or overview.waiting_model
            self._say(heading, f"Add {'labelled images' if has_model else 'a model'} on the left.")

    def for_method(self, method: MethodView, action: str, *, ready: bool) -> None:
        """`action` is the text of the button that runs it."""
        overview, heading = self._bench.overview, STEPS[method.step].purpose
        if not method.gives_verdict:
            heading = QUESTIONS.get(method.name, heading)
        if ready:
            several = len(overview.models) > 1 and Takes.MODEL in method.takes
            subject = f"\nYou are working with {overview.subject}." if several else ""
            self._say(heading, f"Press {action}. Results fill in here as it goes.{subject}")
        elif method.name not in overview.obstacles:
            self._say(heading, f"Correct the setting that is marked above, and press {action}.")
        elif Takes.TRAINING in method.takes and overview.can_split:
            reason = "A model must learn from other images than it is scored on."
            advice = "Add training images under Set up, or split the ones that you have."
            self._say(heading, f"{reason} {advice}", self.split, self.set_up)
        else:
            self._say(heading, overview.obstacles[method.name], self.set_up)
