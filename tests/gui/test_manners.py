"""Names, reasons, tooltips and captions on every screen; and the keyboard."""

from PySide6.QtCore import Qt
from PySide6.QtGui import QAction
from PySide6.QtWidgets import QTextBrowser

from fissure import resources
from fissure.engine.jobs.method import Step
from fissure.engine.results.blocks import Gist, Verdict
from tests.formats.contents import PROJECTS, unpacked
from tests.gui import manners


def action(user, text):
    actions = user.window.findChildren(QAction)
    return next(action for action in actions if action.text().replace("&", "") == text)


def test_before_there_is_a_run(user, digits_file):
    user.settle()
    found = manners.faults(user.window)
    for dropped in (resources.DEMO_MODEL, digits_file):
        user.set_up(dropped)
        for step in Step:
            user.go_to(step)
            user.settle()
            found |= manners.faults(user.window)
    assert not found, "\n".join(sorted(found))


def test_with_a_run_of_every_method(user, tmp_path):
    user.set_up(unpacked(PROJECTS[0], tmp_path))  # the first release saved one of each
    runs = {run.info.method: run.info.id for run in user.bench.overview.runs if not run.info.parent}
    found = set()
    for run in runs.values():
        user.bench.show_run(run)
        user.settle()
        assert user.view.entry.info.id == run
        opens = any(isinstance(block, Gist | Verdict) for block in user.view.result.blocks[:2])
        assert opens or not user.view.entry.info.complete, user.view.entry.title
        is_plan = user.view.entry.plan_source is not None
        assert bool(user.space.sidebar.steps.selectedItems()) != is_plan
        found |= manners.faults(user.window)
    assert len(runs) >= 50
    assert not found, "\n".join(sorted(found))


def test_the_inspector_explains_its_values(user, digits_file):
    user.set_up(resources.DEMO_MODEL, digits_file)
    user.run("Audit", preset="quick", epsilon="0.3", limit=4, further_checks="no")
    user.click_thumbnail(0)
    user.settle()
    assert "PGD" in dict(user.inspector.shown.values).values()
    assert not manners.faults(user.window)


def test_browsing_with_the_keyboard(user, digits_file):
    user.set_up(resources.DEMO_MODEL, digits_file)
    action(user, "Browse the images").trigger()
    user.qtbot.keyClick(user.gallery.images, Qt.Key.Key_Right)
    user.settle()
    assert user.selection.current == user.view.ids[user.selection.rows[1]]

    everything = user.gallery.count()
    matrix = user.chart("Confusion")
    for key in (Qt.Key.Key_Down, Qt.Key.Key_Right, Qt.Key.Key_Space):
        user.qtbot.keyClick(matrix, key)
    assert 0 < user.gallery.count() < everything and len(set(user.shown("label"))) == 1
    action(user, "Show all the images").trigger()
    assert user.gallery.count() == everything


def test_the_help_pages(user):
    for name, words in (("What the terms mean", "Label change rate"), ("Keys and mouse", "Ctrl+G")):
        action(user, name).trigger()
        assert words in user.window.findChildren(QTextBrowser)[-1].toPlainText()
