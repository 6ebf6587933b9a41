"""The menu bar."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from PySide6.QtCore import QPoint, Qt
from PySide6.QtGui import QAction, QActionGroup, QKeySequence
from PySide6.QtWidgets import QMenu, QMessageBox

from fissure.engine.core.version import VERSION
from fissure.engine.jobs.method import Step
from fissure.gui.common import dialogs
from fissure.gui.common.widgets import disable, literal
from fissure.gui.methods.tools import STEPS
from fissure.gui.papers.menu import PapersMenu
from fissure.gui.shell import help
from fissure.gui.shell.finder import Finder

if TYPE_CHECKING:
    from fissure.gui.shell.window import MainWindow

Keys = QKeySequence.StandardKey


def add_menus(window: MainWindow) -> None:
    _file_menu(window, window.menuBar().addMenu("&File"))
    _edit_menu(window, window.menuBar().addMenu("&Edit"))
    _view_menu(window, window.menuBar().addMenu("&View"))
    window.menuBar().addMenu("&Ask").addActions(window.ask.actions)
    PapersMenu(window, window.menuBar().addMenu("&Papers"))
    _help_menu(window, window.menuBar().addMenu("&Help"))
    for menu in window.menuBar().findChildren(QMenu):
        menu.setToolTipsVisible(True)


def _help_menu(window: MainWindow, menu: QMenu) -> None:
    menu.addAction("What the &terms mean", QKeySequence("F1"), partial(help.show_terms, window))
    menu.addAction("&Keys and mouse", partial(help.show_keys, window))
    menu.addSeparator()
    menu.addAction("Try the &photo demo", lambda: window.bench.try_demo(photos=True))
    menu.addAction("Try the &digits demo", lambda: window.bench.try_demo(photos=False))
    about = (
        f"Fissure {VERSION}\n\nFinds where an image classifier breaks.\n\n"
        "The demo's digits are from the MNIST database, by Yann LeCun, Corinna Cortes and "
        "Christopher Burges (CC BY-SA 3.0)."
    )
    menu.addAction("&About Fissure", lambda: QMessageBox.about(window, "About Fissure", about))


def _file_menu(window: MainWindow, menu: QMenu) -> None:
    bench = window.bench

    def fill_recent() -> None:
        recent.clear()
        for path in window.preferences.recent():
            recent.addAction(literal(str(path)), partial(bench.open, path))
        if recent.isEmpty():
            disable(recent.addAction("None yet"), "Projects are listed here once you have one.")

    def save_as() -> None:
        path = bench.overview.path
        if path and (target := dialogs.file_to_write(window, "Save as", path, {".h5": "Project"})):
            bench.save(target)

    menu.addAction("&New project", QKeySequence(Keys.New), lambda: bench.close_project())
    menu.addAction("&Open…", QKeySequence(Keys.Open), window.adder.project)
    recent = menu.addMenu("Open &recent")
    recent.aboutToShow.connect(fill_recent)
    menu.addSeparator()
    window.adder.fill_model_menu(menu.addMenu("Add a &model"))
    window.adder.fill_images_menu(menu.addMenu("Add &images"), training=False)
    window.adder.fill_images_menu(menu.addMenu("Add &training images"), training=True)
    menu.addSeparator()
    save = menu.addAction("&Save", QKeySequence(Keys.Save), lambda: bench.save())
    copy = menu.addAction("Save &as…", QKeySequence("Ctrl+Shift+S"), save_as)
    verify = menu.addAction("Chec&k for damage", bench.verify)
    selected = window.workspace.sidebar.selected_runs
    report = menu.addAction(
        "Re&port on the selected runs…", lambda: window.exporter.report(selected())
    )
    export = menu.addAction(
        "&Export the model…", lambda: window.exporter.model(bench.overview.chosen.model)
    )
    menu.addSeparator()
    menu.addAction("&Quit", QKeySequence("Ctrl+Q"), window.close).setMenuRole(
        QAction.MenuRole.QuitRole
    )

    def enable() -> None:
        for action in (save, copy, verify):
            disable(action, "" if bench.overview.path else "Add a model or images first.")
        disable(export, "" if bench.overview.model else "Add a model first.")
        disable(report, "" if bench.shown_run else "Select a run first.")

    bench.changed.connect(enable)
    enable()


def _edit_menu(window: MainWindow, menu: QMenu) -> None:
    bench, editor, sidebar = window.bench, window.editor, window.workspace.sidebar

    def for_entry(position: QPoint) -> None:
        context = QMenu(sidebar, toolTipsVisible=True)
        context.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        match sidebar.entry_at(position):
            case ("run", id):
                bench.show_run(id)
                context.addActions(editor.run_actions)
            case ("model", id):
                ask = partial(editor.ask_for_label, f"models/{id}", bench.overview.model_labels[id])
                context.addAction("Rename…", partial(ask, "name"))
                context.addAction("Write a note…", partial(ask, "note"))
                context.addAction("Export…", partial(window.exporter.model, id))
            case _:
                return context.deleteLater()
        context.popup(sidebar.tree.viewport().mapToGlobal(position))

    def enable() -> None:
        disable(stop, "" if bench.activities.all else "Nothing is running.")

    menu.addActions([editor.undo, editor.redo])
    menu.addSeparator()
    menu.addActions(editor.run_actions)
    menu.addSeparator()
    stop = menu.addAction("&Stop", QKeySequence("Ctrl+."), bench.activities.stop_current)
    bench.changed.connect(enable)
    enable()
    menu.addAction("Compute on a &cluster…", window.status.ask_for_cluster)
    sidebar.tree.addAction(editor.delete)
    sidebar.tree.customContextMenuRequested.connect(for_entry)


def _view_menu(window: MainWindow, menu: QMenu) -> None:
    bench, space = window.bench, window.workspace

    def enable() -> None:
        for action in steps:
            disable(action, "" if window.has_work else "Add a model or images first.")
        imageless = "" if len(bench.selection.rows) else "Select a run that has images first."
        for action in (browse, enlarge):
            disable(action, imageless)
        disable(widen, "" if bench.selection.narrowed else "All the images are shown.")

    menu.addAction(
        "&Find a tool, run or command…", QKeySequence("Ctrl+K"), lambda: Finder(window).open()
    )
    menu.addSeparator()
    steps = [
        menu.addAction(
            STEPS[step].title, QKeySequence(f"Ctrl+{number}"), partial(bench.go_to, step)
        )
        for number, step in enumerate(Step, 1)
    ]
    menu.addSeparator()
    browse = menu.addAction("&Browse the images", QKeySequence("Ctrl+G"), space.gallery.browse)
    enlarge = menu.addAction("&Enlarge the image", lambda: bench.selection.enlarge())
    widen = menu.addAction("Show &all the images", QKeySequence("Esc"), bench.selection.widen)
    for signal in (bench.changed, bench.selection.rows_changed):
        signal.connect(enable)
    enable()
    menu.addSeparator()
    menu.addAction("&Reset the layout", space.reset_layout)
    group = QActionGroup(menu)
    for choice, text in (("system", "&Follow the system"), ("light", "&Light"), ("dark", "&Dark")):
        action = group.addAction(menu.addAction(text, partial(window.set_theme, choice)))
        action.setCheckable(True)
        action.setChecked(choice == window.preferences.theme)
