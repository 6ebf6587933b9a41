"""Choosing a tool by its question, finding anything by name, and the short way to a report."""

import numpy as np
import pytest
from PySide6.QtCore import QEvent, QObject, Qt, QUrl
from PySide6.QtGui import QDesktopServices
from PySide6.QtWidgets import QWidget

from fissure import resources
from fissure.engine import catalogue
from fissure.engine.jobs.method import Step
from fissure.gui.common import dialogs
from fissure.gui.methods.tools import STEPS, TOOLS, rough_time
from fissure.gui.results.signing_dialog import SigningDialog
from fissure.gui.shell.finder import Finder
from tests.gui import manners
from tests.plain_words import research_terms


@pytest.fixture
def few_digits(digits, tmp_path):
    np.savez(tmp_path / "few.npz", images=digits[0][:12], labels=digits[1][:12])
    return tmp_path / "few.npz"


def test_every_step_has_tools_of_its_own_in_plain_words():
    assert {Step.SET_UP, *TOOLS} == set(STEPS) == set(Step)
    for step, tools in TOOLS.items():
        for tool in tools:
            assert catalogue.method_named(tool.method).step == step
            assert tool.question.endswith("?") and not research_terms(tool.question + tool.needs)


def test_times_are_told_roughly():
    told = [rough_time(seconds) for seconds in (0.1, 65, 4000, 1e9)]
    assert told == ["a few seconds", "about a minute", "about an hour", "many hours"]


def test_a_step_opens_on_cards_and_the_rest_are_one_click_further(user, few_digits):
    user.set_up(resources.DEMO_MODEL, few_digits)
    user.go_to(Step.ATTACK)
    tools = user.panel.tools
    assert [card.badge.isVisible() for card in tools.cards] == [True, False, False]
    assert user.panel.method.name == "worst-case"
    user.wait(lambda: all(card.time.text().startswith("Takes") for card in tools.cards))
    user.click(tools.cards[1])
    assert user.panel.method.name == "corruptions"

    user.click(tools.more)
    assert user.panel.methods.view().isVisible()
    user.run("Attack", "FGSM")
    assert not tools.isVisible()
    user.click(user.panel.all_tools)
    assert tools.isVisible() and tools.more.property("tone") == "chosen"

    user.go_to(Step.HARDEN)
    assert "Cannot run" in tools.cards[0].time.text() and not tools.cards[0].badge.isVisible()
    assert "training images" in user.panel.complaint.text()


def test_ctrl_k_finds_a_method_a_run_and_a_command(user, few_digits):
    user.set_up(resources.DEMO_MODEL, few_digits)

    def find(words, *keys):
        user.window.activateWindow()
        user.wait(user.window.isActiveWindow)
        user.qtbot.keyClick(user.window, Qt.Key.Key_K, Qt.KeyboardModifier.ControlModifier)
        finder = next(one for one in user.window.findChildren(Finder) if one.isVisible())
        user.qtbot.keyClicks(finder.query, words)
        assert not manners.faults(finder)
        for key in (*keys, Qt.Key.Key_Return):
            user.qtbot.keyClick(finder.query, key)
        return finder

    find("pgd")
    assert (user.bench.step, user.panel.method.name) == (Step.ATTACK, "pgd")
    second = find("pgd", Qt.Key.Key_Down).shown[1]
    assert user.panel.method.title == second.title != "PGD"
    find("C&W")
    assert user.panel.method.name == "cw"
    assert "prioritise" in find("DeepGini").shown[0].other_names
    find("labels sound")
    assert user.panel.method.name == "data-check"
    find("run 1")
    assert user.bench.shown_run == "1"
    find("dark")
    assert user.window.preferences.theme == "dark"
    assert find("stop").about.text() == "Nothing is running."


class Clicks(QObject):
    count = 0

    def eventFilter(self, watched, event):
        # A press that a widget passes on to its parent is no longer spontaneous.
        is_press = event.type() == QEvent.Type.MouseButtonPress and event.spontaneous()
        self.count += is_press and isinstance(watched, QWidget)
        return False


def test_from_the_drop_to_a_saved_report_in_six_clicks(user, few_digits, qapp, monkeypatch):
    report, opened, clicks = few_digits.with_name("report.html"), [], Clicks()

    def save_as_suggested(*_):
        clicks.count += 1
        return report

    def click(widget):
        qapp.installEventFilter(clicks)
        user.click(widget)
        qapp.removeEventFilter(clicks)
        user.settle()

    monkeypatch.setattr(dialogs, "file_to_write", save_as_suggested)
    monkeypatch.setattr(QDesktopServices, "openUrl", opened.append)
    user.set_up(resources.DEMO_MODEL, few_digits)
    click(user.space.setup.next)
    user.panel.form.fill({"preset": "quick", "epsilon": 0.3, "further_checks": False})  # for speed
    click(user.panel.run_button)
    click(user.space.run_bar.report)
    click(user.window.findChild(SigningDialog).save)
    assert "Robustness audit" in report.read_text(encoding="utf-8")
    assert 5 <= clicks.count <= 6

    user.click(user.window.banner.folder)
    assert opened == [QUrl.fromLocalFile(report.parent)]

    user.run("Attack", "FGSM")
    runs = [run.info for run in user.bench.overview.runs]
    assert [run.id for run in runs if not run.parent] == ["1", "2", "3"]
    assert [run.id for run in runs if run.parent == "2"][:2] == ["2.1", "2.2"]
    assert user.space.sidebar.steps.selectedItems() == [user.space.sidebar.step_item(Step.ATTACK)]
