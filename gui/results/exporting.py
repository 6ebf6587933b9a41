"""Asks where a report, a chart or some images should go, and has the engine write them."""

from pathlib import Path

from PySide6.QtWidgets import QWidget

from fissure.engine.core.files import safe_name, unused_path
from fissure.engine.jobs.run_info import SetRef
from fissure.engine.report.signing import AS_BEFORE, Signing
from fissure.engine.results.blocks import Chart, Table
from fissure.engine.worker import ServiceCall, Task
from fissure.gui.common import dialogs
from fissure.gui.results.signing_dialog import SigningDialog
from fissure.gui.state.workbench import Workbench

_REPORTS = {".html": "Web page", ".pdf": "PDF"}
_MODELS = {".onnx": "ONNX model", ".safetensors": "Weights"}
_CSV = {".csv": "Table"}


class Exporter:
    def __init__(self, bench: Workbench, parent: QWidget) -> None:
        self._bench, self._parent = bench, parent

    def ask(self, title: str, name: str, kinds: dict[str, str]) -> Path | None:
        project = self._bench.overview.path
        assert project
        suggestion = project.with_name(safe_name(f"{project.stem} {name}").replace(".", "_"))
        return dialogs.file_to_write(self._parent, title, suggestion, kinds)

    def write(self, target: Path, call: ServiceCall) -> None:
        def written(warnings: list[str] | None) -> None:
            self._bench.wrote.emit(" ".join([f"Wrote {target.name}.", *(warnings or ())]), target)

        # Not on the jobs' thread, where it would have to wait for a long run.
        self._bench.perform(self._bench.engine.files, f"Writing {target.name}", call, written)

    def report(self, runs: list[str] | None = None) -> None:
        chosen = runs or [run for run in (self._bench.shown_run,) if run]
        if not chosen:
            return

        name = f"run {chosen[0]} report" if len(chosen) == 1 else "report"

        def save(signing: Signing) -> None:
            if target := self.ask("Save a report", name, _REPORTS):
                self.write(target, lambda s: s.write_report(chosen, target, signing))

        def ask(last: Signing) -> None:
            entries = filter(None, map(self._bench.overview.run, chosen))
            if any(entry.verdict for entry in entries) or not last.is_blank:
                SigningDialog(self._parent, last, save).open()
            else:
                save(AS_BEFORE)

        self._bench.engine.files.submit(Task(lambda s: s.last_signing(chosen), ask))

    def chart(self, chart: Chart) -> None:
        view = self._bench.selection.view
        kinds = _CSV if isinstance(chart, Table) else {".png": "Picture", ".svg": "Drawing"}
        if view and (target := self.ask("Save", chart.title, kinds)):
            self.write(target, lambda s: s.export_chart(chart, view.columns, target))

    def arrays(self) -> None:
        run = self._bench.shown_run
        if run and (target := self.ask("Export", f"run {run}", {".npz": "NumPy arrays"})):
            self.write(target, lambda s: s.export_run(run, target))

    def guard(self) -> None:
        run = self._bench.shown_run
        if run and (target := self.ask("Export", "guarded", {".onnx": _MODELS[".onnx"]})):
            self.write(target, lambda s: s.export_run(run, target))

    def model(self, id: str | None) -> None:
        info = self._bench.overview.models.get(id or "")
        if id and info and (target := self.ask("Export the model", info.name, _MODELS)):
            self.write(target, lambda s: s.export_model(id, target))

    def shown_table(self) -> None:
        self._shown(self.ask("Export", f"run {self._bench.shown_run}", _CSV))

    def shown_images(self) -> None:
        folder = dialogs.folder_to_open(self._parent, "Choose where the new folder of images goes")
        self._shown(folder and unused_path(folder / f"Images of run {self._bench.shown_run}"))

    def _shown(self, target: Path | None) -> None:
        selection = self._bench.selection
        if target is None or selection.view is None:
            return
        rows: dict[str, list[int]] = {}
        for id in selection.view.ids[selection.rows].tolist():
            ref = selection.view.locate(id)
            rows.setdefault(ref.key, []).extend(ref.rows or ())
        refs = [SetRef(key, tuple(own)) for key, own in rows.items()]
        self.write(target, lambda s: s.export_rows(refs, target))
