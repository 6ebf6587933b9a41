"""The model in one plain line, with its technical facts one click further."""

from PySide6.QtCore import Qt

from fissure.engine.app.window.views import Overview
from fissure.engine.data.shapes import shape_text
from fissure.engine.report.style import first_few
from fissure.gui.common.theme import GAP
from fissure.gui.common.widgets import (
    STRETCH,
    Card,
    Text,
    button,
    column,
    empty,
    holder,
    label_grid,
    row,
)
from fissure.gui.setup.adding import AddMenus
from fissure.gui.setup.settings_dialog import SettingsDialog
from fissure.gui.state.workbench import Workbench


class ModelCard(Card):
    def __init__(self, bench: Workbench, adder: AddMenus) -> None:
        super().__init__()
        self.heading, self.text = Text(bold=True, wrap=True), Text(role="muted", wrap=True)
        self._add = adder.model_button("Add", "quiet")
        self.details = button("Details", self._unfold, "quiet", "What was read from the file")
        self.details.setCheckable(True)
        self.edit = button(
            "Edit…",
            lambda: SettingsDialog(bench, self).open(),
            "quiet",
            "Change the preprocessing, size or classes",
        )
        self.facts: dict[str, Text] = {}
        self._grid = label_grid(down=2)
        self._facts = holder(self._grid)
        self._actions = holder(row(self.details, self.edit, STRETCH, gap=0))
        top = row(self.heading, self._add, grow=self.heading)
        parts = (top, self.text, self._actions, self._facts)
        self.setLayout(column(*parts, gap=GAP // 2, margin=GAP))

    def show_model(self, overview: Overview, name: str | None) -> None:
        model = overview.model
        self.heading.setText(f"Model: {name}" if name else "Model")
        self._add.setText("Change" if name else "Add")
        self._add.setAccessibleName(f"{self._add.text()} model")
        self._actions.setVisible(model is not None)
        if model:
            self.text.setText(
                f"It sorts {shape_text(model.input_shape)} images into {model.classes:,} classes: "
                f"{first_few(model.class_names)}."
            )
        elif name:
            self.text.setText(
                "The file has been read. Add images, and Fissure will work out the rest."
            )
        else:
            self.text.setText(
                "Drop a model file anywhere on this window. Or add training images, and train one."
            )
        empty(self._grid)
        self.facts = {}
        for line, (label, value) in enumerate(overview.facts[1:]):
            role = "warning" if value.endswith("(assumed)") else ""
            self.facts[label] = Text(value, role, wrap=True)
            self._grid.addWidget(Text(label, "muted"), line, 0, Qt.AlignmentFlag.AlignTop)
            self._grid.addWidget(self.facts[label], line, 1)
        self._unfold()

    def _unfold(self) -> None:
        self._facts.setVisible(self.details.isChecked() and bool(self.facts))
        self.details.setText("Hide the details" if self.details.isChecked() else "Details")
