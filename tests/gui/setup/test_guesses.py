import numpy as np
import pytest
import torch
from PySide6.QtCore import Qt
from PySide6.QtWidgets import QApplication

from fissure.engine.jobs.method import Step
from fissure.gui.results.charts.cards import FindingCard
from tests.engine.workflows.audit import subjects


@pytest.fixture
def guessed(user, tmp_path):
    """A model that is right on every image if it gets −1..1, and on one class if it gets 0..1."""
    network, labels = subjects.network().eval(), np.arange(80) % 2
    network[1].bias.data[0] = 2 * 16 * 40 / 255
    torch.onnx.export(network, (torch.zeros(1, 1, 4, 4),), tmp_path / "net.onnx", dynamo=False)
    np.savez(tmp_path / "d.npz", images=subjects.images_at(np.full(80, 30), labels), labels=labels)
    user.set_up(tmp_path / "net.onnx", tmp_path / "d.npz")
    return user


def test_a_reading_is_chosen_among_its_rivals_and_then_an_audit_can_pass(guessed):
    user = guessed
    dialog = user.readings("preprocessing")
    scores = {row.reading.name: row.score.text() for row in dialog.rows}
    assert (scores["From 0 to 1"], scores["From −1 to 1"]) == ("50.0%", "100.0%")
    assert not dialog.use.isEnabled() and not any(row.choice.isChecked() for row in dialog.rows)
    dialog.reject()
    user.state("preprocessing", "From −1 to 1")
    assert not user.space.setup.confirm
    user.run("Audit", epsilon="5/255")
    assert user.view.result.summary["verdict"] == "pass"


def test_someone_who_does_not_know_gets_the_question_and_confirms_nothing(guessed):
    dialog = guessed.readings("preprocessing")
    guessed.click(dialog.unknown)
    guessed.click(dialog.copy)
    letter = QApplication.clipboard().text()
    assert "net.onnx" in letter and "mean and standard deviation" in letter
    dialog.reject()
    guessed.settle()
    assert "preprocessing" in guessed.space.setup.confirm


def test_an_audit_asks_for_the_guess_without_flags_and_a_review_repeats_it_confirmed(guessed):
    user = guessed
    user.run("Audit", preset="quick", require="ordinary")
    first, told = user.view.entry.info, str(user.view.result.blocks)
    assert "Give the answer in Set up, and" in told and "command line" not in told

    user.click(user.cards(FindingCard)[0])
    user.settle()
    user.choose(user.inspector.details.mark, "Mislabelled")
    user.go_to(Step.SET_UP)
    dialog = user.readings("preprocessing")
    user.click(next(row for row in dialog.rows if row.reading.in_use))
    user.click(dialog.use)
    user.settle()
    user.bench.review_wanted.emit(first.id)
    user.settle()
    for key in (Qt.Key.Key_End, Qt.Key.Key_Return):
        user.qtbot.keyClick(user.window.review.dialog, key)
    user.settle()
    assert user.view.entry.info.inputs.model == user.bench.overview.chosen.model
    assert user.view.entry.info.inputs.model != first.inputs.model


def test_a_reading_that_is_applied_late_leaves_the_user_where_they_went(guessed):
    dialog = guessed.readings("preprocessing")
    guessed.click(next(row for row in dialog.rows if row.reading.name == "From −1 to 1"))
    guessed.click(dialog.use)
    guessed.go_to(Step.AUDIT)
    guessed.settle()
    assert guessed.bench.step == Step.AUDIT and not guessed.bench.overview.guesses


def test_set_up_shows_images_from_all_over_the_set(user, tmp_path):
    images = np.repeat(np.uint8([0, 255]), 20 * 16).reshape(40, 4, 4)
    np.savez(tmp_path / "sorted.npz", images=images, labels=np.repeat([0, 1], 20))
    user.set_up(tmp_path / "sorted.npz")
    (samples,) = user.bench.overview.samples.values()
    assert [image.max() for image in samples] == [0] * 6 + [255] * 6
