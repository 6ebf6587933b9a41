"""The Papers menu: reproducing a paper, and saving and applying plans."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from PySide6.QtCore import QObject
from PySide6.QtWidgets import QMenu

from fissure.engine.jobs.run_info import RunInfo
from fissure.engine.worker import ServiceCall
from fissure.engine.workflows.plans.view import PAPER_TITLES, PlanView
from fissure.gui.common import dialogs
from fissure.gui.common.widgets import disable
from fissure.gui.papers.dialog import PlanDialog

if TYPE_CHECKING:
    from fissure.gui.shell.window import MainWindow


class PapersMenu(QObject):
    def __init__(self, window: MainWindow, menu: QMenu) -> None:
        super().__init__(window)
        self._window, self._bench = window, window.bench
        self._unfinished: set[tuple[Path | None, str]] = set()
        menu.setToolTipsVisible(True)
        for name, title in PAPER_TITLES.items():
            menu.addAction(f"{title}…", partial(self._reproduce, name))
        menu.addSeparator()
        self._save = menu.addAction("&Save runs as a plan…", self._save_plan)
        menu.addAction("&Apply a plan…", self._apply_plan)
        self._bench.changed.connect(self._follow)
        self._bench.paper_recalled.connect(lambda run: self._reproduce(run.params["paper"], run))
        self._follow()

    def _reproduce(self, name: str, earlier: RunInfo | None = None) -> None:
        self._ask(lambda s: s.plans.paper(name), earlier)

    def _apply_plan(self) -> None:
        if paths := dialogs.files_to_open(self._window, "Apply a plan", "Plan (*.toml)"):
            self._ask(lambda s: s.plans.plan(paths[0]))

    def _ask(self, read: ServiceCall, earlier: RunInfo | None = None) -> None:
        def show(view: PlanView) -> None:
            start = partial(self._start, view.method)
            dialog = PlanDialog(view, self._bench.overview, start, self._window)
            if earlier:
                dialog.recall(earlier)
            dialog.open()

        self._bench.perform(self._bench.engine.files, "Reading the plan", read, show)

    def _start(self, method: str, settings: dict[str, object], seed: int, title: str) -> None:
        bench = self._bench

        def shown(run: str) -> None:
            bench.show_run(run)
            bench.resume(run, title)

        def started(run: str) -> None:
            if not bench.activities.locked:  # or it stays in its project, ready to be resumed
                bench.refresh(partial(shown, run))

        bench.perform(
            bench.engine.jobs,
            f"Setting up {title}",
            lambda s: s.plans.start(method, settings, seed, title),
            started,
        )

    def _save_plan(self) -> None:
        exporter = self._window.exporter
        selected = self._window.workspace.sidebar.selected_runs()
        runs = selected if len(selected) > 1 else []  # one is always selected: the one on show
        title = f"Save {'the selected' if runs else 'all'} runs as a plan"
        if target := exporter.ask(title, "plan", {".toml": "Plan"}):
            exporter.write(target, lambda s: s.save_as_plan(runs, target))

    def _follow(self) -> None:
        """A paper ends in a report, however often it was stopped on the way."""
        bench, overview = self._bench, self._bench.overview
        help = "All of them, or those selected on the left if there are several."
        disable(self._save, "" if overview.runs else "There are no runs yet.", help)
        for run in (run.info for run in overview.runs if run.plan_source == "paper"):
            if not run.complete:
                self._unfinished.add((overview.path, run.id))
            elif (overview.path, run.id) in self._unfinished and not bench.activities.locked:
                self._unfinished.remove((overview.path, run.id))
                self._report(run.id)

    def _report(self, run: str) -> None:
        def wrote(target: Path) -> None:
            bench.wrote.emit(f"Wrote {target.name}.", target)

        bench = self._bench
        bench.perform(
            bench.engine.files, "Writing the report", lambda s: s.plans.report(run), wrote
        )
