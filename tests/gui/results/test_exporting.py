"""Marks, reports and exports from the window."""

import csv
import json

import h5py
import numpy as np
from PIL import Image
from PySide6.QtCore import Qt
from PySide6.QtWidgets import QWidget

from fissure import resources
from fissure.engine.report.signing import Signing
from fissure.gui.common import dialogs
from fissure.gui.results.charts.cards import ChartCard, FindingCard, HeadlineCard
from fissure.gui.results.signing_dialog import SigningDialog


def test_enter_accepts_a_dialog_under_a_style_sheet(qtbot):
    parent, given = QWidget(styleSheet="QPushButton { padding: 3px }"), []
    qtbot.addWidget(parent)
    dialog = SigningDialog(parent, Signing(author="The tester"), given.append)
    dialog.open()
    qtbot.keyClick(dialog.author, Qt.Key.Key_Return)
    assert [signing.author for signing in given] == ["The tester"]


def test_marks_reports_and_exports(user, digits_file, tmp_path, monkeypatch):
    out = tmp_path / "out"
    out.mkdir()
    monkeypatch.setattr(dialogs, "folder_to_open", lambda *_: out)
    monkeypatch.setattr(
        dialogs, "file_to_write", lambda _p, _t, _s, kinds: out / f"file{next(iter(kinds))}"
    )
    user.set_up(resources.DEMO_MODEL, digits_file)
    user.start("Audit", preset="quick", epsilon="0.3", limit=60)
    user.settle()

    user.click(user.cards(FindingCard)[0])
    user.settle()
    assert 0 < user.gallery.count() < len(user.view.ids)
    before, marked = user.view.result, user.selection.current
    user.choose(user.inspector.details.mark, "Mislabelled")
    user.settle()
    assert user.view.columns["mark"][user.selection.row_of(marked)] == "mislabelled"
    assert user.view.result != before

    user.click(user.space.run_bar.report)
    user.settle()
    signing = user.window.findChild(SigningDialog)
    user.type(signing.author, "The tester")
    user.click(signing.save)
    user.window.exporter.chart(user.cards(ChartCard)[0].block)
    user.settle()
    page = (out / "file.html").read_text(encoding="utf-8")
    assert "digits.npz" in page and "The tester" in page
    user.click(user.space.run_bar.report)
    user.settle()
    signing = user.window.findChildren(SigningDialog)[-1]
    assert signing.author.text() == "The tester" and not signing.dated.isChecked()
    signing.reject()
    assert Image.open(out / "file.png").width > 300

    user.run("Attack", "FGSM", limit=50, epsilon="0.2")
    user.click(next(card for card in user.cards(HeadlineCard) if "Fooled" in card.accessibleName()))
    for action in (one for one in user.space.run_bar.export.menu().actions() if one.isVisible()):
        action.trigger()
        user.settle()
    with (out / "file.csv").open(encoding="utf-8-sig") as file:
        assert [int(row["source"]) for row in csv.DictReader(file)] == user.shown("source").tolist()
    assert len(list(out.glob("Images*/*/*.png"))) == user.gallery.count() < 50
    assert len(np.load(out / "file.npz")["images"]) == 50


def runs_in_the_file_alone(path):
    with h5py.File(path, locking=False) as file:
        return {json.loads(run["info"].attrs["json"])["state"] for run in file["runs"].values()}


def test_save_as_leaves_both_files_whole_and_the_run_goes_on(user, digits_file, tmp_path):
    user.set_up(resources.DEMO_MODEL, digits_file)
    original = user.bench.overview.path
    assert runs_in_the_file_alone(original) == {"complete"}
    user.start("Uncertainty", passes=150, rate=0.3)
    user.wait(lambda: user.bench.overview.run("2"))
    user.bench.save(tmp_path / "copy.h5")
    user.settle()
    assert user.window.windowTitle().startswith("copy")
    assert runs_in_the_file_alone(original) == {"complete", "unfinished"}
    assert runs_in_the_file_alone(tmp_path / "copy.h5") == {"complete"}
