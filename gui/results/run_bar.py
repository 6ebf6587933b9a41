"""Says which run is shown and how it stands, and offers what can be done with it."""

from PySide6.QtWidgets import QWidget

from fissure.engine.jobs.method import Step
from fissure.engine.jobs.setting_words import settings_in_words
from fissure.gui.common.theme import GAP
from fissure.gui.common.widgets import Elided, Text, button, column, menu_button, restyle, row
from fissure.gui.results.exporting import Exporter
from fissure.gui.state.activities import duration_text
from fissure.gui.state.workbench import Workbench

_STATES = {
    "running": ("Running…", "muted"),
    "waiting": ("Waiting for its turn", "muted"),
    "stopped": ("Stopped before its end: the figures cover only what was done.", "warning"),
}


class RunBar(QWidget):
    def __init__(self, bench: Workbench, exporter: Exporter) -> None:
        super().__init__()
        self._bench = bench
        self._title, self.state = Text(bold=True, wrap=True), Elided(scale=0.85)
        self.resume = button("Resume", self._resume, "primary", "Go on from where it stopped")
        self.use_model = button("Work with the new model", self._use_model)
        self.report = button("Report…", exporter.report, "quiet", "One HTML or PDF file to hand on")
        self.export, menu = menu_button("Export", "quiet")
        menu.addAction("Shown images as PNG files…", exporter.shown_images)
        menu.addAction("Shown images' table as CSV…", exporter.shown_table)
        menu.addAction("Whole run as NumPy arrays…", exporter.arrays)
        self.export_model = menu.addAction(
            "The new model as ONNX or safetensors…", lambda: exporter.model(self._made)
        )
        self.export_guard = menu.addAction("The model with this detector as ONNX…", exporter.guard)
        self.edit, self.edit_menu = menu_button("Edit", "quiet")
        self.edit.setAccessibleName("Repeat, rename or delete this run")
        self.images = button("Images", lambda: None, "quiet", "Show or hide this run's images")
        self.images.setCheckable(True)
        buttons = (self.resume, self.use_model, self.images, self.report, self.export, self.edit)
        words = column(self._title, self.state, gap=0)
        layout = row(words, row(*buttons, gap=GAP // 2), grow=words)
        layout.setContentsMargins(GAP + 2, GAP // 2, GAP, GAP // 2)
        self.setLayout(layout)
        bench.changed.connect(self._update)
        bench.selection.rows_changed.connect(self._update)

    def _update(self) -> None:
        bench = self._bench
        run = bench.overview.run(bench.shown_run)
        self.setVisible(run is not None)
        if run is None:
            return
        info, state = run.info, bench.state_of(run)
        self._title.setText(f"Run {info.id} · {run.name}")
        text, role = _STATES.get(state, (f"Failed: {info.error}", "bad"))
        if state == "complete":
            text, role = f"{run.subject} · {duration_text(info.seconds)} on {info.device}", "muted"
        self.state.setText(text)
        restyle(self.state, "role", role)
        method = bench.catalogue.method(info.method) if bench.catalogue else None
        settings = settings_in_words(method.fields if method else (), info)
        told = (f"{label}: {value}" for label, value in [*settings, ("Seed", info.seed)])
        self.state.explain("\n".join([text, *told]))
        self.resume.setVisible(state in ("stopped", "failed"))
        self.use_model.setVisible(run.model_made not in (None, bench.overview.chosen.model))
        self.export.setVisible(len(bench.selection.rows) > 0 or bool(run.model_made))
        view = bench.selection.view
        folded = view and view.result.sets and (view.has_scenarios or bench.step == Step.SET_UP)
        self.images.setVisible(bool(folded))
        self.export_model.setVisible(bool(run.model_made))
        self.export_guard.setVisible(run.has_guard)
        restyle(self.report, "role", "primary" if info.complete and run.verdict else "quiet")
        self.report.setVisible(state not in ("running", "waiting"))

    def _resume(self) -> None:
        overview = self._bench.overview
        if run := overview.run(self._bench.shown_run):
            parent = overview.run(run.info.parent)
            whole = parent if parent and not parent.info.complete else run
            self._bench.resume(whole.info.id, whole.info.method)

    @property
    def _made(self) -> str | None:
        run = self._bench.overview.run(self._bench.shown_run)
        return run.model_made if run else None

    def _use_model(self) -> None:
        if self._made:
            self._bench.choose(model=self._made)
