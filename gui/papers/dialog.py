"""Asks on what, at which size and for which tables a paper or a plan is to be run."""

from collections.abc import Callable

from PySide6.QtCore import Qt
from PySide6.QtWidgets import (
    QCheckBox,
    QComboBox,
    QDialog,
    QFormLayout,
    QLayout,
    QLineEdit,
    QWidget,
)

from fissure.engine.app.window.views import Overview
from fissure.engine.jobs.params import parse_number
from fissure.engine.jobs.run_info import RunInfo
from fissure.engine.report.style import first_few
from fissure.engine.workflows.plans.view import PlanView
from fissure.gui.common import dialogs
from fissure.gui.common.theme import GAP
from fissure.gui.common.widgets import Text, button, column, disable, holder, literal, named, tip

Start = Callable[[dict[str, object], int, str], None]  # the settings, the seed and a title

_WIDTH = 560
_SIZES = {
    "quick": "Quick: minutes on the digits demo",
    "full": "Full: the paper's sample sizes, which may take hours",
    "tiny": "Tiny: only shows that the steps work",
}


class PlanDialog(QDialog):
    def __init__(self, view: PlanView, overview: Overview, start: Start, parent: QWidget) -> None:
        super().__init__(parent)
        self.setWindowTitle("Reproduce a paper" if view.citation else "Apply a plan")
        self.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        self._view, self._overview, self._start = view, overview, start
        self.subject, self.sizes = self._subjects(), self._sizes()
        self.share, self.seed = QLineEdit("100%"), QLineEdit("0")
        self.tables = {key: QCheckBox(literal(one.title)) for key, one in view.tables.items()}
        self._likeness = Text("", "muted", wrap=True)
        self.complaint = Text("", "bad", wrap=True)
        self.run_button = button("Run", self._run, "primary")
        buttons = dialogs.button_box(self, self.run_button)
        parts = (self._heading(), self._form(), self._likeness, self.complaint, buttons)
        self.setLayout(layout := column(*parts, gap=2 * GAP, margin=2 * GAP))
        layout.setSizeConstraint(QLayout.SizeConstraint.SetFixedSize)
        for box in self.tables.values():
            box.setChecked(True)
            box.toggled.connect(self._check)
        self.subject.currentIndexChanged.connect(self._check)
        self.share.textChanged.connect(self._check)
        self.seed.textChanged.connect(self._check)
        self._check()

    def recall(self, run: RunInfo) -> None:
        """Fills the dialog as it was when that run was started."""
        for box, key in ((self.subject, "subject"), (self.sizes, "size")):
            box.setCurrentIndex(max(box.findData(run.params[key]), 0))
        self.share.setText(f"{100 * run.params['scale']:g}%")
        self.seed.setText(str(run.seed))
        wanted = run.params["tables"]
        for key, tick in self.tables.items():
            tick.setChecked(not wanted or key in wanted.split(","))

    def _heading(self) -> QWidget:
        view = self._view
        claim = f"Its claim: {view.claim}" if view.claim else f"Its steps: {first_few(view.steps)}."
        lines = [Text(view.title, scale=1.25, bold=True, wrap=True)]
        lines += [Text(text, "muted", wrap=True) for text in [view.citation or view.about] if text]
        made = holder(column(*lines, Text(claim, wrap=True), gap=GAP // 2))
        made.setFixedWidth(_WIDTH)
        return made

    def _form(self) -> QFormLayout:
        view, form = self._view, QFormLayout()
        form.setVerticalSpacing(GAP)
        tables = holder(column(*self.tables.values(), gap=GAP // 2))
        rows = (
            ("Model", self.subject, True, "Your own, or a subject, which is trained first."),
            ("Size", self.sizes, len(view.sizes) > 1, "How much work each step does."),
            ("Samples", self.share, view.scalable, "A share of that size's sample sizes."),
            ("Seed", self.seed, True, "Of all randomness."),
            ("Tables", tables, bool(view.tables), "Only the steps that these need are run."),
        )
        for label, editor, offered, help in rows:
            editor.setToolTip(tip(help))
            form.addRow(label, named(editor, label))
            form.setRowVisible(editor, offered)
        for editor in (self.share, self.seed):
            editor.setMaximumWidth(96)
        return form

    def _subjects(self) -> QComboBox:
        box, overview = QComboBox(), self._overview
        box.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
        if overview.chosen.model:
            box.addItem(overview.model_name(overview.chosen.model), None)
        else:
            box.addItem("The demo's LeNet-5" if self._has_demo else "None", None)
        for key, subject in self._view.subjects.items():
            if subject.obtainable:
                box.addItem(f"Train {subject.title}", key)
        return box

    @property
    def _has_demo(self) -> bool:
        overview = self._overview
        return bool(self._view.citation) and not (overview.chosen.data or overview.waiting_model)

    def _sizes(self) -> QComboBox:
        box, view = QComboBox(), self._view
        sizes = _SIZES if view.citation else {size: size for size in ("full", *view.sizes)}
        for size, text in sizes.items():
            box.addItem(text, size)
        return box

    def _check(self) -> None:
        view, chosen = self._view, self.subject.currentData()
        subject = chosen or view.alike
        for key, box in self.tables.items():
            only = view.tables[key].subjects
            titles = " or ".join(view.subjects[one].title for one in only or ())
            disable(box, "" if only is None or subject in only else f"Only for {titles}.")
        told = ""
        if chosen:
            told = "Its images are downloaded if need be. Training may take hours without a GPU."
        elif subject:
            what = "The settings and published figures" if view.citation else "The settings"
            title = view.subjects[subject].title
            told = f"{what} are those of {title}, the subject most like this model."
        problem = self._problem()
        for label, text in ((self._likeness, told), (self.complaint, problem)):
            label.setText(text)
            label.setVisible(bool(text))
        disable(self.run_button, problem)

    def _problem(self) -> str:
        share, seed = parse_number(self.share.text()), self.seed.text().strip()
        if not (self.subject.currentData() or self._overview.model or self._has_demo):
            return "There is no model to run it on. Add a model and images under Set up."
        if share is None or not 0.0001 <= share <= 1:
            return "Give the samples as a share of up to 100%, such as 25%."
        if not seed.isdecimal() or len(seed) > 18:
            return "Give a whole number as the seed."
        return "Tick at least one table." if self.tables and not self._ticked() else ""

    def _ticked(self) -> list[str]:
        return [key for key, box in self.tables.items() if box.isChecked() and box.isEnabled()]

    def _run(self) -> None:
        view, size = self._view, self.sizes.currentData()
        settings: dict[str, object] = {
            **view.settings,
            "size": size,
            "subject": self.subject.currentData(),
            "scale": self.share.text(),
            "tables": ",".join(self._ticked()) or None,
        }
        name = view.title.partition(":")[0]
        self._start(
            settings, int(self.seed.text()), f"{name}, {size}" if len(view.sizes) > 1 else name
        )
        self.accept()
