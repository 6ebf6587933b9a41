"""What a new user does, from the start page to reopening the project."""

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from PySide6.QtCore import Qt

from fissure import resources
from fissure.engine.jobs.method import Step
from fissure.gui.common.widgets import to_image
from fissure.gui.results.charts.cards import HeadlineCard, VerdictCard
from tests.gui import manners
from tests.gui.by_name import by_name, try_method
from tests.support import demo_network


def predictions(images):
    with torch.no_grad():
        return demo_network()(torch.tensor(images)[:, None] / 255).argmax(1).numpy()


@pytest.fixture
def ready(user, digits_file):
    user.set_up(resources.DEMO_MODEL, digits_file)
    return user


def test_the_demo_is_one_click_away_and_fits_a_laptop(user):
    user.click(user.window.start_page.demo)
    user.settle()
    assert user.view.result.summary["images"] == 5000
    assert user.view.result.summary["accuracy"] > 0.985
    assert not user.bench.overview.assumptions
    assert set(user.bench.overview.obstacles) == {"compare", "compare-versions"}  # one model
    for step in Step:
        user.go_to(step)
        user.settle()
        assert user.window.size().toTuple() == (1366, 768)


@pytest.mark.parametrize("order", ["together", "model first", "images first"])
def test_set_up_shows_what_was_understood(user, digits, digits_file, order):
    drops = [[resources.DEMO_MODEL], [digits_file]]
    for paths in {"together": [drops[0] + drops[1]], "model first": drops}.get(order, drops[::-1]):
        user.set_up(*paths)
        assert user.space.setup.isVisible()
    facts = {label: text.text() for label, text in user.space.setup.model.facts.items()}
    assert "LeNet-5" in facts["Architecture"] and "assumed" in facts["Architecture"]
    assert facts["Input"].startswith("28×28 grey")
    assert facts["Preprocessing"].startswith("pixels 0..1")
    right = int((predictions(digits[0]) == digits[1]).sum())
    assert user.cards(HeadlineCard)[0].value.text() == f"{right / 400:.1%}"
    assert user.gallery.count() == 400


def test_a_confusion_cell_leads_to_its_images(ready, digits):
    matrix = ready.chart("Confusion matrix")
    ready.click(matrix, matrix.box(7, 7).center().toPoint())
    ready.settle()
    expected = np.flatnonzero((digits[1] == 7) & (predictions(digits[0]) == 7))
    assert ready.shown("source").tolist() == expected.tolist()
    assert np.array_equal(
        np.rint(ready.inspector.shown.original[..., 0] * 255), digits[0][expected[0]]
    )
    ready.click(ready.gallery.bar.chips()[0])
    assert ready.gallery.count() == 400


def test_an_audit_fills_in_live_stops_and_resumes(ready):
    ready.start("Audit", preset="quick", epsilon="0.3")
    ready.wait(
        lambda: ready.chart("Accuracy against") and len(ready.chart("Accuracy against").points)
    )
    assert ready.bench.activities.all, "the curve appeared only after the audit had ended"
    ready.click(ready.window.status.stop)
    ready.settle()
    assert not ready.view.entry.info.complete
    assert "Stopped" in ready.space.run_bar.state.text()
    kept = ready.view.ids.copy()
    assert len(kept) > 0

    ready.click(ready.space.run_bar.resume)
    ready.settle()
    assert ready.view.entry.info.complete
    assert np.isin(kept, ready.view.ids).all()
    assert ready.cards(VerdictCard)[0].outcome.text() == "Fail"
    assert len(ready.chart("PCS–VRO map").points) > 100


def test_points_lassos_sorting_and_filtering(ready):
    ready.run("Uncertainty", limit=300, passes=20)
    plot, columns = ready.chart("PCS–VRO map"), ready.view.columns
    shown = [words for words, _ in manners.words_and_tooltips(ready.window)]
    assert {"Mutual information (MI)", "Mutual information\n(MI)"} <= set(shown)  # legend, table
    assert not {"PCS", "VRO", "VR", "PE", "MI", "HL"} & set(shown), "letters never stand alone"
    loneliest = int(np.argmin(plot.points[:, 0]))
    ready.click_point(plot, loneliest)
    ready.settle()
    assert ready.inspector.shown.title == f"Image {columns['source'][columns['pcs'].argmin()]}"
    assert len(ready.inspector.shown.votes) == 20

    corners = np.array([(-0.02, 0.425), (1.03, 0.425), (1.03, 1.02), (-0.02, 1.02)])
    ready.drag(plot.canvas.viewport(), plot.on_screen(corners))
    unstable = columns["vro"] > 0.425
    assert 0 < unstable.sum() < 300
    assert ready.shown("source").tolist() == columns["source"][unstable].tolist()

    bar = ready.gallery.bar
    ready.choose(bar.order, "Confidence (PCS)")
    ready.click(bar.direction)
    assert ready.shown("pcs").tolist() == sorted(columns["pcs"][unstable], reverse=True)
    ready.click(bar.filter_button)
    ready.choose(bar.column, "True class")
    ready.choose(bar.operator, "≠")
    ready.type(bar.value.lineEdit(), "9")
    ready.click(bar.apply)
    assert set(ready.shown("source")) == set(columns["source"][unstable & (columns["label"] != 9)])


def test_one_image_is_inspected_while_a_long_job_runs(ready, digits):
    ready.start("Uncertainty", passes=10_000, rate=0.3)
    ready.wait(
        lambda: ready.bench.activities.all and ready.bench.step == Step.UNCERTAINTY and ready.view
    )
    ready.go_to(Step.SET_UP)
    ready.wait(lambda: ready.gallery.count() == 400)
    ready.click_thumbnail(3)
    inspector = ready.inspector
    assert inspector.shown.after.argmax() == digits[1][3]

    assert f"The model says {digits[1][3]}" in inspector.details.answers.sentence.text()
    assert ready.bench.activities.all, "the long job was meant to be still running"
    assert len(ready.bench.overview.runs) == 2, "inspecting an image must not add runs"


def test_methods_run_by_name_on_the_image_that_the_keyboard_chose(ready):
    ready.click_thumbnail(0)
    ready.qtbot.keyClick(ready.gallery.images, Qt.Key.Key_Right)
    panel = by_name(ready)
    assert panel.shown.title == "Image 1"
    try_method(ready, panel, Step.ATTACK, "DeepFool")
    attacked = panel.shown.result
    assert panel.shown.after.argmax() != panel.shown.label
    ready.click(panel.buttons[Step.UNCERTAINTY])
    ready.settle()
    assert np.array_equal(panel.shown.result, attacked)
    assert panel.answers.votes.isVisible() and len(panel.shown.votes) == 50

    ready.click(panel.undo)
    ready.settle()
    assert not panel.shown.changed
    assert len(ready.bench.overview.runs) == 1, "trying an image must not add runs"


def test_everything_is_there_after_closing_and_reopening(ready, open_window):
    ready.run("Attack", "FGSM", limit=100)
    before, path = ready.view, ready.bench.overview.path
    ready.click_thumbnail(5)
    picture = ready.inspector.shown.result
    ready.close()
    assert [file.name for file in path.parent.iterdir()] == [path.name]

    again = open_window()
    again.settle()
    again.click(again.window.start_page.recent[0])
    again.settle()
    assert again.bench.step == Step.ATTACK
    assert again.view.result == before.result
    assert all(np.array_equal(again.view.columns[k], v) for k, v in before.columns.items())
    again.click_thumbnail(5)
    assert np.array_equal(again.inspector.shown.result, picture)
    again.go_to(Step.SET_UP)
    again.settle()
    assert again.gallery.count() == 400


def test_closing_in_the_middle_of_a_job_keeps_it_for_later(ready, open_window):
    ready.start("Uncertainty", passes=10_000, rate=0.3)
    ready.wait(lambda: ready.bench.activities.all and ready.bench.activities.all[0].progress)
    path = ready.bench.overview.path
    ready.close()
    again = open_window()
    again.set_up(path)
    assert again.space.run_bar.resume.isVisible()


def test_a_model_is_trained_and_then_worked_with(user, digits_file):
    user.set_up(digits_file)
    user.go_to(Step.HARDEN)
    assert "needs training images" in user.panel.complaint.text()
    assert not user.panel.run_button.isEnabled()
    user.go_to(Step.SET_UP)
    user.drop(resources.DEMO_TRAIN, on=user.space.setup.training)
    user.settle()
    user.run("Harden", epochs=1)
    assert len(user.chart("Training loss").points) > 50
    user.go_to(Step.SET_UP)
    user.settle()
    assert user.view.result.summary["accuracy"] > 0.9
    assert "trained on" in user.space.setup.model.heading.text()


def test_resnet20_from_the_window(user, real_data, tmp_path):
    with np.load(real_data / "cifar10/test.npz") as file:
        np.savez(tmp_path / "some.npz", images=file["images"][:1000], labels=file["labels"][:1000])
    user.set_up(real_data / "models/resnet20-12fca82f.th", tmp_path / "some.npz")
    # ImageNet's statistics, which it was trained with, and CIFAR's own fit about equally well.
    assert user.cards(HeadlineCard)[0].value.text() in ("92.3%", "91.9%")
    user.run("Attack", "PGD", limit=100, epsilon="8/255")
    assert user.view.result.summary["images"] == 100
    assert user.view.result.summary["robust_accuracy"] < 0.01


def test_a_collection_offers_its_training_part(user, digits, tmp_path):
    (images, labels), path = digits, tmp_path / "both.npz"
    np.savez(path, x_train=images[:30], y_train=labels[:30], x_test=images[30:], y_test=labels[30:])
    user.set_up(path)
    user.click(user.space.setup.take_part)
    user.settle()
    assert [data.count for data in user.bench.overview.data.values()] == [370, 30]
    assert not user.space.setup.take_part.isVisible()


def test_thumbnails_are_upright_as_the_model_sees_them(user, digits, tmp_path):
    turns = Image.Transpose
    stored_as = [None, turns.FLIP_LEFT_RIGHT, turns.ROTATE_180, turns.FLIP_TOP_BOTTOM]
    stored_as += [turns.TRANSPOSE, turns.ROTATE_90, turns.TRANSVERSE, turns.ROTATE_270]
    for orientation, turn in enumerate(stored_as, 1):
        image, exif = Image.fromarray(digits[0][0]), Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        (image if turn is None else image.transpose(turn)).save(
            tmp_path / f"{orientation}.png", exif=exif
        )
    user.set_up(resources.DEMO_MODEL, *tmp_path.glob("*.png"))

    def thumbnails():
        return [user.bench.thumbnails.get(user.view, id) for id in user.view.ids.tolist()]

    user.wait(lambda: None not in thumbnails())
    assert thumbnails() == [to_image(digits[0][0][..., None])] * 8
    assert set(user.shown("prediction")) == {digits[1][0]}


def test_the_photo_demo_suggests_its_own_audit_and_leaves_other_models_the_usual_one(user):
    user.click(user.window.start_page.photo_demo)
    user.settle()
    assert user.space.setup.decisions.heading.text() == "Nothing to decide"
    user.click(user.space.setup.next)
    assert user.panel.form.values()["require"] == ("ordinary", "conditions")
    assert user.panel.more.text() == "More settings" and not user.panel.usual.isVisible()
    form = user.panel.form
    user.bench.close_project()
    user.settle()
    assert "attacker" in form.values()["require"]
