"""The words and figures beside an image: its name, the model's answers, and its columns."""

from typing import Any

import numpy as np
from PySide6.QtWidgets import QComboBox, QWidget

from fissure.engine.app.window.views import Inspection
from fissure.gui.common.theme import GAP
from fissure.gui.common.widgets import (
    STRETCH,
    Text,
    column,
    empty,
    holder,
    label_grid,
    named,
    restyle,
    row,
    tip,
)
from fissure.gui.inspector.class_bars import ClassBars
from fissure.gui.state.current_image import CurrentImage

_MARKS: dict[Any, str] = {
    None: "Not marked",
    "mislabelled": "Mislabelled",
    "changed": "Changed in meaning",
}


def headings(shown: Inspection | None) -> tuple[str, str]:
    """The file's own name; and its folder and set."""
    if shown is None:
        return "", ""
    folder, _, name = shown.title.rpartition("/")
    return name, f"{shown.origin} · {folder}/" if folder else shown.origin


class Answers(QWidget):
    """One sentence, the probabilities, and the dropout votes if there are any."""

    def __init__(self, classes: int = 4) -> None:
        super().__init__()
        self.sentence = Text(bold=True, wrap=True)
        self.probabilities, self.votes = ClassBars(lines=classes), ClassBars(lines=3)
        self.setLayout(column(self.sentence, self.probabilities, self.votes, gap=GAP // 2))

    def show_answers(self, shown: Inspection) -> None:
        names, known = shown.class_names, len(shown.after) > 0
        self.votes.setVisible(shown.votes is not None)
        if shown.votes is not None:
            shares = np.bincount(shown.votes, minlength=len(names)) / len(shown.votes)
            title = f"Votes of {len(shown.votes)} dropout passes"
            self.votes.show_shares(names, [(title, "detected", shares)])
        self.probabilities.setVisible(known)
        truth = "" if shown.label is None else f"Labelled {names[shown.label]}. "
        if not known:
            self.sentence.setText(
                f"{truth}The model is a program that has not been allowed to run."
            )
            return restyle(self.sentence, "role", "muted")
        before, after = int(shown.before.argmax()), int(shown.after.argmax())
        instead = f", no longer {names[before]}" if before not in (after, shown.label) else ""
        self.sentence.setText(f"{truth}The model says {names[after]}{instead}.")
        right = after == (before if shown.label is None else shown.label)
        tone = "bad" if not right else "" if shown.label is None else "good"
        restyle(self.sentence, "role", tone)
        series = [("Probability", "clean", shown.before)]
        if shown.changed:
            series = [("Before", "clean", shown.before), ("After", "adversarial", shown.after)]
        self.probabilities.show_shares(names, series)


class Values(QWidget):
    """An image's columns."""

    def __init__(self) -> None:
        super().__init__()
        self._grid = label_grid(down=1)
        self._grid.setContentsMargins(0, 0, 0, 0)
        self._grid.setColumnMinimumWidth(1, self.fontMetrics().horizontalAdvance("-0.000e-000"))
        self._grid.setColumnStretch(0, 1)
        self.setLayout(self._grid)

    def show_values(self, shown: Inspection) -> None:
        empty(self._grid)
        for line, (about, value) in enumerate(shown.values):
            texts = Text(about.label, "muted", wrap=True), Text(value, wrap=True)
            for place, text in enumerate(texts):
                text.setToolTip(tip(about.help, f"{about.label} {value}" if place else about.label))
                self._grid.addWidget(text, line, place)


class Details(QWidget):
    """All of that for the current image, and the reviewer's mark."""

    def __init__(self, image: CurrentImage, classes: int = 4) -> None:
        super().__init__()
        self._image = image
        self.answers, self._values = Answers(classes), Values()
        self.mark = named(QComboBox(), "Your review")
        self.mark.addItems(list(_MARKS.values()))
        self.mark.setToolTip(tip("Your mark is stored, and the audit then shows both counts."))
        self.mark.activated.connect(lambda place: image.mark(list(_MARKS)[place]))
        review = holder(row(Text("Your review", "muted"), self.mark, STRETCH))
        self.setLayout(column(self.answers, review, self._values))
        image.marked.connect(self._show_mark)

    def show_details(self, shown: Inspection) -> None:
        self.answers.show_answers(shown)
        self._values.show_values(shown)
        self._show_mark()

    def _show_mark(self) -> None:
        if shown := self._image.shown:
            self.mark.setCurrentText(_MARKS[shown.mark or None])
