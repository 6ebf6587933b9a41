"""Set up: what the user must decide, then the model and the two sets of images."""

from PySide6.QtWidgets import QPushButton, QWidget

from fissure.engine.app.window.views import DroppedFiles, Overview
from fissure.engine.data.shapes import shape_text
from fissure.engine.jobs.method import Step
from fissure.gui.common.theme import GAP
from fissure.gui.common.widgets import (
    STRETCH,
    Card,
    ImageStrip,
    Text,
    button,
    column,
    empty,
    restyle,
    row,
    scrolled,
    to_image,
)
from fissure.gui.setup.adding import AddMenus, split_button
from fissure.gui.setup.decisions import ComparisonOffer, DecisionsCard
from fissure.gui.setup.depth_choice import DepthChoice
from fissure.gui.setup.model_card import ModelCard
from fissure.gui.state.workbench import Workbench


class _ImagesCard(Card):
    def __init__(self, bench: Workbench, title: str, invitation: str, add: QPushButton) -> None:
        super().__init__()
        self._title, self._invitation, self._add = title, invitation, add
        self.heading, self.text = Text(bold=True, wrap=True), Text(role="muted", wrap=True)
        self._strip = ImageStrip(40)
        self.bit_depth = DepthChoice(bench, title)
        top = row(self.heading, add, grow=self.heading)
        self.lines = column(top, self._strip, self.text, self.bit_depth, gap=GAP // 2, margin=GAP)
        self.setLayout(self.lines)

    def show_data(self, overview: Overview, id: str | None) -> None:
        data = overview.data.get(id or "")
        self.heading.setText(f"{self._title}: {data.name}" if data else self._title)
        self._add.setText("Change" if data else "Add")
        self._add.setAccessibleName(f"{self._add.text()} {self._title.lower()}")
        self._strip.setVisible(data is not None)
        self._strip.show_images([to_image(image) for image in overview.samples.get(id or "", ())])
        self.bit_depth.show_depth(data.depth if data else None)
        if data is None:
            self.text.setText(self._invitation)
        else:
            size = shape_text(data.shape) if data.shape else "Mixed sizes"
            classes = f"{len(data.class_names):,} classes" if data.labelled else "no labels"
            split = "" if data.split_text() in overview.warnings else f" {data.split_text()}"
            self.text.setText(f"{size}, {classes}.{split}")


class SetupPanel(QWidget):
    def __init__(self, bench: Workbench, adder: AddMenus) -> None:
        super().__init__()
        self._bench = bench
        self._shown: object = None
        self.offer, self.decisions = ComparisonOffer(bench), DecisionsCard(bench)
        self.model = ModelCard(bench, adder)
        self.images = _ImagesCard(
            bench,
            "Images",
            "Drop labelled images anywhere on this window: a folder for each class, for instance.",
            adder.images_button("Add", "quiet"),
        )
        self.training = _ImagesCard(
            bench,
            "Training images",
            "Needed only to train or harden a model. Drop them on this card.",
            adder.images_button("Add", "quiet", training=True),
        )
        self.take_part = button("Use the training part of the same collection", self._take_part)
        self.split = split_button(bench)
        self.training.lines.addLayout(row(column(self.take_part, self.split), STRETCH))
        self._warnings, self._assumptions = column(), column()
        self.next = button("Go on to the audit", lambda: bench.go_to(Step.AUDIT), "primary")
        cards = column(
            self._warnings,
            self.decisions,
            self.offer,
            self.model,
            self.images,
            self.training,
            self._assumptions,
            STRETCH,
        )
        cards.setContentsMargins(GAP, GAP, 0, 0)
        footer = row(self.next, STRETCH)
        footer.setContentsMargins(GAP, 0, 0, GAP)
        self.setLayout(column(scrolled(cards), footer))
        bench.changed.connect(self._update)

    @property
    def confirm(self) -> dict[str, QPushButton]:
        """The button that answers each open question, by topic."""
        return self.decisions.confirm

    def _update(self) -> None:
        overview = self._bench.overview
        self.take_part.setVisible(overview.training_part is not None)
        self.split.setVisible(overview.can_split)
        self.offer.show_offer(overview)
        model = overview.model
        name = overview.model_name(str(overview.chosen.model)) if model else overview.waiting_model
        offered = overview.audited_version
        state = (overview.path, overview.chosen, name, overview.facts, overview.guesses, offered)
        if state == self._shown:
            return
        self._shown = state
        self.next.setVisible(model is not None and overview.can_audit)
        restyle(self.next, "role", "" if offered else "primary")
        self.images.show_data(overview, overview.chosen.data)
        self.training.show_data(overview, overview.chosen.train_data)
        self.model.show_model(overview, name)
        self.decisions.show_questions(overview)
        self._show_doubts(overview)

    def _show_doubts(self, overview: Overview) -> None:
        empty(self._warnings)
        empty(self._assumptions)
        for text in overview.warnings:
            card = Card()
            restyle(card, "tone", "warning")
            card.setLayout(column(Text(text, wrap=True), margin=GAP))
            self._warnings.addWidget(card)
        if overview.assumptions:
            texts = [Text(text, wrap=True) for text in overview.assumptions]
            card, heading = Card(), Text("What Fissure assumed", bold=True)
            card.setLayout(column(heading, *texts, gap=GAP // 2, margin=GAP))
            self._assumptions.addWidget(card)

    def _take_part(self) -> None:
        self._bench.bring(DroppedFiles(train_data=self._bench.overview.training_part))
