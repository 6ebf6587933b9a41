"""The cards that hold the model's answer, and the answer to each question."""

from functools import partial

from PySide6.QtCore import Qt, Signal
from PySide6.QtGui import QImage, QPainter, QPaintEvent
from PySide6.QtWidgets import QGraphicsOpacityEffect, QProgressBar, QWidget

from fissure.engine.app.window.ask_views import TryView
from fissure.engine.methods.ask.reply import Exhibit, Reply
from fissure.gui.common.theme import GAP
from fissure.gui.common.widgets import (
    Card,
    Elided,
    Text,
    button,
    column,
    draw_image,
    empty,
    flow,
    holder,
    literal,
    named,
    restyle,
    row,
    tip,
)
from fissure.gui.inspector.class_bars import ClassBars

_SIDE = 76  # of a small picture
_FADED = 0.35


def _show_tone(text: Text, reply: Reply) -> None:
    restyle(text, "role", "" if reply.tone == "plain" else reply.tone)


class AnswerCard(Card):
    """It names the changes that it belongs to, and fades while the sliders are elsewhere."""

    def __init__(self) -> None:
        super().__init__()
        self.changes = Text(role="muted", scale=0.9, wrap=True)
        self.answer = Text(scale=1.4, bold=True, wrap=True)
        self.detail, self.verdict = Elided(), Elided()
        self.bars = ClassBars(lines=3)
        lines = (self.changes, self.answer, self.detail, self.bars, self.verdict)
        self.setLayout(column(*lines, gap=2, margin=GAP * 3 // 2))
        self._fading = QGraphicsOpacityEffect(self, opacity=_FADED)
        self._fading.setEnabled(False)
        self.setGraphicsEffect(self._fading)

    @property
    def faded(self) -> bool:
        return self._fading.isEnabled()

    def set_faded(self, faded: bool) -> None:
        self._fading.setEnabled(faded)

    def show_try(self, shown: TryView, names: tuple[str, ...], verdict: Reply | None) -> None:
        self.changes.setText(f"With {shown.changes}" if shown.changes else "As it came")
        self.answer.setText(shown.reply.text)
        _show_tone(self.answer, shown.reply)
        self.detail.setText(shown.reply.detail)
        series = [("Probability", "clean", shown.before)]
        if shown.changes:
            series = [("As it came", "clean", shown.before), ("Now", "adversarial", shown.after)]
        self.bars.show_shares(names, series)
        waiting = "Asking a detector…" if shown.changes else "Move a slider to try a change."
        self.verdict.setText(verdict.text if verdict else waiting)
        self.verdict.explain(verdict.detail if verdict else "")
        restyle(self.verdict, "role", "bad" if verdict and verdict.tone == "bad" else "muted")


class _Picture(QWidget):
    def __init__(self, file: bytes) -> None:
        super().__init__()
        self._image = QImage.fromData(file)
        self.setFixedSize(_SIDE, _SIDE)

    def paintEvent(self, event: QPaintEvent) -> None:
        with QPainter(self) as painter:
            draw_image(painter, self.rect(), self._image)


class Tile(Card):
    def __init__(self, exhibit: Exhibit) -> None:
        super().__init__()
        self.exhibit = exhibit
        self.setObjectName("tile")
        self.setAccessibleName(f"{exhibit.label}: {exhibit.detail}")
        click = "Click to ask about it." if exhibit.neighbour else "Click to try it."
        self.setToolTip(tip(f"{exhibit.label}\n{exhibit.detail}\n{click}"))
        label = Text(exhibit.label, scale=0.8, bold=True, wrap=True)
        detail = Text(exhibit.detail.partition("\n")[0], "muted", scale=0.8, wrap=True)
        for text in (label, detail):
            text.explain(f"{exhibit.label}\n{exhibit.detail}\n{click}")
        self.setLayout(column(_Picture(exhibit.thumbnail), label, detail, gap=0, margin=2))
        self.setFixedWidth(_SIDE + 6)
        self.setFixedHeight(self.heightForWidth(self.width()))
        self.set_clickable(True)


class QuestionCard(Card):
    try_wanted = Signal(object)  # settings
    neighbour_wanted = Signal(object)
    step_taken = Signal(object)

    def __init__(self, title: str) -> None:
        super().__init__()
        self.reply: Reply | None = None
        self.text, self.detail = (
            Text(bold=True, wrap=True),
            Text("", "muted", scale=0.88, wrap=True),
        )
        self.action = button("", self._act, "quiet")
        self._progress = named(QProgressBar(textVisible=False, maximum=100), title)
        self._progress.setFixedWidth(10 * GAP)
        self.tiles: list[Tile] = []
        self._flow = flow(across=2, down=2)
        self._strip = holder(self._flow)
        words = column(Text(title, "muted", scale=0.9), self.text, gap=1)
        top = row(words, self._progress, self.action, grow=words)
        top.setAlignment(self.action, Qt.AlignmentFlag.AlignTop)
        self.setLayout(column(top, self.detail, self._strip, gap=2))
        self.layout().setContentsMargins(GAP * 3 // 2, GAP, GAP, GAP)  # type: ignore[union-attr]

    def show_progress(self, fraction: float) -> None:
        self.text.setText("Finding out…")
        self._progress.setValue(round(100 * fraction))
        self._progress.show()

    def show_reply(self, reply: Reply | None) -> None:
        """Without one, it waits for its turn."""
        self.reply, reply = reply, reply or Reply("Waiting…")
        self.text.setText(reply.text)
        _show_tone(self.text, reply)
        if self.reply is None:
            restyle(self.text, "role", "muted")
        self.detail.setText(reply.detail)
        self.detail.setVisible(bool(reply.detail))
        self._progress.hide()
        self.action.setText(literal(reply.offer.button if reply.offer else "Show me"))
        self.action.setVisible(bool(reply.offer or reply.settings))
        empty(self._flow)
        self.tiles = [Tile(exhibit) for exhibit in reply.exhibits]
        for tile in self.tiles:
            tile.clicked.connect(partial(self._choose, tile.exhibit))
            self._flow.addWidget(tile)
        self._strip.setVisible(bool(self.tiles))

    def _act(self) -> None:
        if self.reply and self.reply.offer:
            self.step_taken.emit(self.reply.offer)
        elif self.reply:
            self.try_wanted.emit(self.reply.settings)

    def _choose(self, exhibit: Exhibit) -> None:
        if exhibit.neighbour:
            self.neighbour_wanted.emit(exhibit.neighbour)
        else:
            self.try_wanted.emit(exhibit.settings)
