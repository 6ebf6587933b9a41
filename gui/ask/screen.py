"""The screen that asks about one image: its picture and sliders, and the answers beside them."""

from collections.abc import Sequence

from PySide6.QtCore import Qt, QTimer, Signal
from PySide6.QtGui import QAction, QHideEvent, QShowEvent
from PySide6.QtWidgets import QLayout, QStackedWidget, QWidget

from fissure.engine.app.window.ask_views import KnownImage, LoosePicture, Origin, Settings, TryView
from fissure.engine.jobs.run_info import SetRef
from fissure.engine.methods.ask.cover import box_text, parse_box
from fissure.engine.methods.ask.reply import TITLES
from fissure.engine.methods.ask.state import Neighbour, Question
from fissure.gui.ask.by_name import ByName
from fissure.gui.ask.cards import AnswerCard, QuestionCard
from fissure.gui.ask.inquiry import Inquiry
from fissure.gui.ask.sliders import Sliders
from fissure.gui.ask.stage import Stage
from fissure.gui.common.page import Page
from fissure.gui.common.theme import GAP
from fissure.gui.common.widgets import (
    STRETCH,
    Elided,
    Text,
    button,
    column,
    disable,
    holder,
    menu_button,
    row,
    scrolled,
)
from fissure.gui.state.workbench import Workbench

_GRACE = 150  # ms: an answer that follows the slider this closely is not faded in between
_HEADING = "Ask about one image"
_KEEPING = "Store the picture, the sliders and the answers in the project, as a run."


class AskScreen(Page):
    step_taken = Signal(object)
    report_wanted = Signal()
    visibility_changed = Signal()

    def __init__(self, bench: Workbench, sources: Sequence[QAction]) -> None:
        """`sources` are the ways to bring an image."""
        super().__init__()
        self.inquiry = inquiry = Inquiry(bench, self)
        self.title, self._seen_as = Elided(scale=1.15, bold=True), Elided("", "muted", scale=0.88)
        self.another, menu = menu_button("Another image")
        menu.addActions(sources)
        self.keep = button("Keep this try", inquiry.keep, "primary")
        self.report = button(
            "Report…",
            self.report_wanted.emit,
            help="The latest audit, with the tries that you kept",
        )
        self.methods = button(
            "Methods by name", self._switch, help="Run any attack, generator or detector on it"
        )
        self.methods.setCheckable(True)
        self.by_name = ByName(bench)
        self._stored: SetRef | None = None  # the image, if it was picked from a run
        titles = column(self.title, self._seen_as, gap=0)
        actions = (self.methods, self.another, self.report, self.keep)
        header = row(self.back, titles, *actions, grow=titles, margin=GAP)

        self._hint = Text(role="muted", wrap=True)
        self._pages = QStackedWidget()
        self._empty = self._invitation(sources)
        self._pages.addWidget(self._empty)
        body = row(self._picture_side(), self._answer_side(), gap=2 * GAP)
        body.setContentsMargins(2 * GAP, GAP * 3 // 2, GAP // 2, GAP)
        body.setStretch(0, 11)
        body.setStretch(1, 10)
        self._body = holder(body)
        self._pages.addWidget(self._body)
        self._pages.addWidget(self.by_name)
        self.setLayout(column(holder(header, "toolbar"), self._pages, gap=0, grow=self._pages))

        self._drawn: TryView | None = None
        self._fade = QTimer(self, singleShot=True, interval=_GRACE)
        self._fade.timeout.connect(lambda: self.answer.set_faded(True))
        inquiry.opened.connect(self._show_image)
        inquiry.tried.connect(self._show_try)
        inquiry.refused.connect(
            lambda: self.set_try(inquiry.shown.settings if inquiry.shown else {})
        )
        inquiry.replied.connect(self._show_reply)
        inquiry.progressed.connect(lambda key, done: self.cards[key].show_progress(done))
        self._show_image()

    def _invitation(self, sources: Sequence[QAction]) -> QWidget:
        heading = Text("Drop a photo here", scale=1.5, bold=True)
        self.sources = [button(one.text().replace("&", ""), one.trigger) for one in sources]
        for text in (heading, self._hint):
            text.setAlignment(Qt.AlignmentFlag.AlignCenter)
        lines = (STRETCH, heading, self._hint, row(STRETCH, *self.sources, STRETCH), STRETCH)
        return holder(column(holder(column(*lines, gap=2 * GAP), "drop"), margin=4 * GAP))

    def _picture_side(self) -> QLayout:
        self.stage, self.sliders = Stage(), Sliders()
        self.stage.covered.connect(self._want)
        self.sliders.moved.connect(self._want)
        self.status = Elided("", "muted", scale=0.88)
        self.uncover = button("Uncover", self.stage.uncover, "quiet")
        self.reset = button("Undo all changes", lambda: self.set_try({}), "quiet")
        under = row(self.status, self.uncover, self.reset, gap=0, grow=self.status)
        controls = holder(column(self.sliders, under, gap=0), "card")
        controls.setContentsMargins(GAP * 3 // 2, GAP, GAP // 2, GAP // 2)
        return column(self.stage, controls, gap=GAP * 3 // 2, grow=self.stage)

    def _answer_side(self) -> QLayout:
        self.answer = AnswerCard()
        self.cards = {question: QuestionCard(title) for question, title in TITLES.items()}
        for card in self.cards.values():
            card.try_wanted.connect(self.set_try)
            card.neighbour_wanted.connect(self._open_neighbour)
            card.step_taken.connect(self.step_taken)
        cards = column(*self.cards.values(), gap=GAP * 3 // 4)
        cards.addStretch(1)
        questions = scrolled(cards)
        heading = Text("About the image as it came", bold=True)
        answer = column(self.answer)
        answer.setContentsMargins(0, 0, questions.verticalScrollBar().sizeHint().width(), 0)
        return column(answer, heading, questions, gap=GAP * 3 // 4, grow=questions)

    def open(self, origin: Origin) -> None:
        self._stored = origin if isinstance(origin, SetRef) else None
        self.inquiry.open(origin)

    def restyle(self) -> None:
        super().restyle()
        self.by_name.restyle()

    def _switch(self) -> None:
        """Shows the page that is due, and lets only that one compute."""
        asked, shown = self.inquiry.asked, self.inquiry.shown
        image: SetRef | LoosePicture | None = None
        if asked and shown and self.methods.isChecked() and self.isVisible():
            picture = LoosePicture(asked.subject.identity.name, shown.pixels, asked.inputs)
            image = picture if shown.changes else self._stored or picture
        self.methods.setChecked(image is not None)
        self._pages.setCurrentWidget(
            self.by_name if image else self._body if asked else self._empty
        )
        self.keep.setVisible(asked is not None and image is None)
        self.inquiry.set_active(self.isVisible() and image is None)
        self.by_name.show_image(image)

    def set_try(self, settings: Settings) -> None:
        cover = settings.get("cover")
        self.sliders.show_settings(settings)
        self.stage.show_cover(parse_box(str(cover)) if cover else None)
        self._want()

    def _want(self) -> None:
        box = self.stage.box
        self.inquiry.want(self.sliders.settings() | ({"cover": box_text(box)} if box else {}))

    def _open_neighbour(self, neighbour: Neighbour) -> None:
        if asked := self.inquiry.asked:
            self.open(KnownImage(neighbour.identity.source, neighbour.training, asked.inputs))

    def _show_image(self) -> None:
        asked = self.inquiry.asked
        self._switch()
        self.title.setText(asked.subject.identity.name if asked else _HEADING)
        self._seen_as.setText(asked.seen_as if asked else "")
        for part in (self._seen_as, self.another, self.methods):
            part.setVisible(asked is not None)
        self._hint.setText(
            "Reading the image…"
            if self.inquiry.opening
            else "See what the model answers for it, and what turns that answer.\n"
            "The photo does not join the project's images."
        )
        if asked:
            self.sliders.fit(asked)
            self.set_try(asked.settings)
            for question in self.cards:
                self._show_reply(question)

    def _show_try(self) -> None:
        inquiry = self.inquiry
        asked, shown, behind = inquiry.asked, inquiry.shown, inquiry.behind
        if not (asked and shown):
            return
        if shown is not self._drawn or not behind:
            self._drawn = shown
            self._fade.stop()
            self.answer.set_faded(False)
            self.stage.show_try(asked.unchanged, shown)
            self.answer.show_try(shown, asked.class_names, inquiry.verdict)
        if behind and not self._fade.isActive():
            self._fade.start()
        self.status.setText("Updating…" if behind else "Drag on the picture to cover a part.")
        disable(self.uncover, "" if self.stage.cover else "Nothing is covered.")
        disable(self.reset, "" if inquiry.wanted else "Nothing has been changed.")
        kept = None if behind else inquiry.kept_as
        self.keep.setText(f"Kept as run {kept}" if kept else "Keep this try")
        disable(self.keep, "It is in the list of runs." if kept else "", _KEEPING)

    def _show_reply(self, question: Question) -> None:
        self.cards[question].show_reply(self.inquiry.replies.get(question))

    def showEvent(self, event: QShowEvent) -> None:
        if not event.spontaneous():  # as it is when the window is restored
            self._switch()
            self.visibility_changed.emit()

    def hideEvent(self, event: QHideEvent) -> None:
        if not event.spontaneous():
            self._switch()
            self.visibility_changed.emit()
