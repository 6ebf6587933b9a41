"""Renaming, repeating and deleting runs, splitting the images, comparing, and the heat map."""

import h5py
from PySide6.QtCore import Qt
from PySide6.QtWidgets import QInputDialog

from fissure import resources
from fissure.engine.jobs.method import Step
from fissure.gui.common import dialogs
from fissure.gui.results.charts.cards import FindingCard


def answer(user, action, text):
    action.trigger()
    dialog = next(d for d in user.window.findChildren(QInputDialog) if d.isVisible())
    dialog.setTextValue(text)
    dialog.accept()
    user.settle()


def runs(user):
    return {run.info.id: run.title for run in user.bench.overview.runs}


def test_rename_repeat_delete_and_undo(user, digits_file):
    user.set_up(resources.DEMO_MODEL, digits_file)
    editor, tree = user.window.editor, user.space.sidebar.tree
    user.run("Attack", "FGSM", limit=12, epsilon="0.2")
    answer(user, editor.rename, "<b>First</b> try")
    answer(user, editor.annotate, "For the vendor")
    assert runs(user)["2"] == "<b>First</b> try"
    assert user.view.result.blocks[0].text == "Your note: For the vendor"

    user.type(user.panel.form.editors["epsilon"], "0.01")
    editor.again.trigger()
    assert user.panel.form.request()[0]["epsilon"] == 0.2
    user.go_to(Step.UNCERTAINTY)
    user.panel.picker.choose(list(user.bench.overview.run("2").sets.values()))
    user.run("Uncertainty", passes=2, rate=0.2)

    user.bench.show_run("2")
    editor.delete.trigger()
    user.settle(errors=1)
    assert "Run 3 works on the images of run 2" in user.window.banner.cause.text()
    box = tree.visualItemRect(user.space.sidebar.run_item("3"))
    user.qtbot.mouseClick(
        tree.viewport(),
        Qt.MouseButton.LeftButton,
        Qt.KeyboardModifier.ControlModifier,
        box.center(),
    )
    every = ["1", "2", "3"]
    for action, left in zip(
        (editor.delete, editor.undo, editor.redo, editor.undo), (["1"], every) * 2, strict=True
    ):
        action.trigger()
        user.settle()
        assert list(runs(user)) == left
        assert user.bench.shown_run == ("2" if left == every else None)
    assert editor.undo.iconText() == "Undo"
    editor.undo.trigger()
    editor.undo.trigger()
    user.settle()
    assert runs(user)["2"] == "FGSM"

    user.bench.show_run("3")
    editor.delete.trigger()
    user.settle()
    user.run("Attack", "FGSM", limit=2)
    path = user.bench.overview.path
    user.close()
    with h5py.File(path) as file:
        assert list(file["runs"]) == ["1", "2", "3", "4"] and list(file["runs/3"]) == ["deleted"]


def test_running_again_leaves_auto_to_follow_the_changes(user, digits_file):
    user.set_up(resources.DEMO_MODEL, digits_file)
    user.run("Attack", "PGD", limit=2, epsilon="0.01")
    user.bench.open(user.bench.overview.path)
    user.settle()
    user.window.editor.again.trigger()
    user.run("Attack", "PGD", epsilon="0.4")
    assert round(user.view.entry.info.params["step_size"], 3) == 0.04


def test_split_retrain_compare_and_export(user, digits_file, tmp_path, monkeypatch):
    user.set_up(resources.DEMO_MODEL, digits_file)
    user.go_to(Step.HARDEN)
    assert "training images" in user.panel.complaint.text()
    user.click(user.space.placeholder.split)
    user.settle()
    overview = user.bench.overview
    counts = [overview.data[id].count for id in (overview.chosen.data, overview.chosen.train_data)]
    assert sum(counts) == 400 and 275 <= counts[1] <= 285

    quick = {"attacked": 8, "effort": "quick", "epsilon": "0.3"}
    user.run("Harden", "Retrain", epochs=1, learning_rate="0.01", **quick)
    made = user.view.entry.model_made
    monkeypatch.setattr(dialogs, "file_to_write", lambda *_: tmp_path / "new.onnx")
    user.space.run_bar.export_model.trigger()
    user.settle()
    assert (tmp_path / "new.onnx").stat().st_size > 240_000

    user.run("Harden", "Compare two models", **quick)
    assert user.view.result.summary["model"] == made
    user.click(user.cards(FindingCard)[-1])
    user.wait(lambda: user.inspector.shown)
    assert user.inspector.shown.after.argmax() == user.shown("prediction")[0]


def test_thumbnails_still_wanted_are_not_asked_of_the_next_project(user, digits_file):
    user.set_up(resources.DEMO_MODEL, digits_file)
    for id in user.view.ids.tolist():
        user.bench.thumbnails.get(user.view, id)
    user.bench.close_project()
    user.bench.show_run("1")
    assert user.bench.shown_run is None
    user.settle()
    assert user.bench.overview.path is None
