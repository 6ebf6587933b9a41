"""Opens the review of a run, and does what follows it."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from msgspec.structs import replace
from PySide6.QtCore import QObject
from PySide6.QtWidgets import QWidget

from fissure.engine.app.window.review_views import ReviewView
from fissure.engine.jobs.run_info import RunInfo
from fissure.engine.worker import Task
from fissure.gui.common import dialogs
from fissure.gui.common.widgets import disable
from fissure.gui.review.dialog import ReviewDialog
from fissure.gui.state.workbench import Workbench


class ReviewOpener(QObject):
    """`ask_for_audit` shows the audit's form, for when there is no audit to repeat."""

    def __init__(
        self, bench: Workbench, ask_for_audit: Callable[[], None], parent: QWidget
    ) -> None:
        super().__init__(parent)
        self._bench, self._ask_for_audit, self._parent = bench, ask_for_audit, parent
        self.dialog: ReviewDialog | None = None
        bench.review_wanted.connect(self._load)

    def _load(self, run: str) -> None:
        self._bench.told.emit("")
        self._bench.engine.files.submit(Task(lambda s: s.review_of(run), self._open))

    def _open(self, view: ReviewView) -> None:
        bench = self._bench
        if self.dialog or bench.activities.locked:
            return
        audit = self._audit_to_repeat(view.run)
        then = partial(self._audit, audit), partial(self._export, view.run.id)
        self.dialog = dialog = ReviewDialog(bench, view, self._parent, *then)
        if audit is None:
            dialog.audit.setText("Audit…")
        inputs, overview = view.run.inputs, bench.overview
        if inputs.data != overview.chosen.data or inputs.model not in overview.equivalent_models:
            disable(dialog.audit, "Choose this run's model and images under Set up first.")
        dialog.finished.connect(self._closed)
        dialog.open()

    def _audit_to_repeat(self, reviewed: RunInfo) -> RunInfo | None:
        """The reviewed run if it is an audit, or else the last audit of its model and images."""
        subject = reviewed.inputs.model, reviewed.inputs.data
        audits = [
            run.info
            for run in self._bench.overview.runs
            if run.verdict and not run.plan_source and not run.info.parent
            if (run.info.inputs.model, run.info.inputs.data) == subject
        ]
        return next(
            (one for one in audits if one.id == reviewed.id), audits[-1] if audits else None
        )

    def _closed(self) -> None:
        def stored(_: None) -> None:
            dialog.deleteLater()
            self._bench.keeper.save()
            self._bench.refresh()

        assert self.dialog
        dialog, self.dialog = self.dialog, None
        dialog.session.refused.connect(self._bench.failed)
        # Behind the decisions and photos that are still on their way, which need the dialog.
        self._bench.engine.files.submit(Task(lambda s: None, stored))

    def _audit(self, run: RunInfo | None) -> None:
        assert self.dialog
        self.dialog.accept()
        if run is None:
            return self._ask_for_audit()
        # The chosen model computes the same, but its guesses may have been confirmed since.
        inputs = replace(run.inputs, model=self._bench.overview.chosen.model)
        self._bench.start(run.method, run.params | run.asked, inputs, run.seed)

    def _export(self, run: str) -> None:
        bench, dialog = self._bench, self.dialog
        assert dialog
        folder = bench.overview.path.parent if bench.overview.path else Path()
        suggestion = folder / "corrected labels.csv"
        if target := dialogs.file_to_write(
            dialog, "Export the labels", suggestion, {".csv": "Table"}
        ):

            def wrote() -> None:
                dialog.tell(f"Wrote {target.name}.", "good")
                bench.wrote.emit(f"Wrote {target.name}.", target)

            task = Task(lambda s: s.export_labels(run, target), lambda _: wrote(), dialog.refuse)
            bench.engine.files.submit(task)
