"""Bad files, doubtful files and odd names."""

import sys

import numpy as np
import pytest
import torch
from PIL import Image
from PySide6.QtCore import Qt
from PySide6.QtWidgets import QLabel, QMessageBox

from fissure import resources
from fissure.engine.jobs.method import Step
from fissure.engine.models.info import ModelOptions
from fissure.gui.results.charts.cards import HeadlineCard
from fissure.gui.setup.settings_dialog import SettingsDialog
from tests.gui.by_name import by_name
from tests.support import demo_network


def test_each_bad_file_gets_one_message_and_the_project_carries_on(user, digits_file, tmp_path):
    user.set_up(resources.DEMO_MODEL, digits_file)
    before = user.bench.overview
    contents = {
        "empty.pt": b"",
        "notes.txt": b"Dear Sir or Madam,",
        "cut.pt": resources.DEMO_MODEL.read_bytes()[:50_000],
        "cut.npz": digits_file.read_bytes()[:50_000],
        "cut.h5": before.path.read_bytes()[:300],
        "cut.png": b"\x89PNG\r\n\x1a\n\0\0",
    }
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    np.savez(tmp_path / "others.npz", images=np.zeros((40, 28, 28), np.uint8), labels=np.arange(40))
    for name in (*contents, "others.npz"):
        user.drop(tmp_path / name)
        user.settle(errors=1)
        banner = user.window.banner
        assert banner.isVisible() and name in banner.cause.text() and banner.fix.text()
        assert "went wrong" not in banner.cause.text()
    user.run("Attack", "FGSM", limit=20)
    after = user.bench.overview
    assert (after.chosen, after.models, after.data) == (before.chosen, before.models, before.data)


def test_a_refused_first_file_leaves_no_project_behind(user, tmp_path):
    (tmp_path / "cut.npz").write_bytes(b"PK\x03\x04")
    user.drop(tmp_path / "cut.npz")
    user.settle(errors=1)
    assert user.window.start_page.isVisible()
    assert not list(user.projects_folder.glob("*"))


def test_a_new_model_and_its_images_can_come_one_at_a_time(user, digits, digits_file, tmp_path):
    user.set_up(resources.DEMO_MODEL, digits_file)
    network = demo_network()
    network[-1].weight.data, network[-1].bias.data = network[-1].weight[:3], network[-1].bias[:3]
    torch.save(network.state_dict(), tmp_path / "three.pt")
    few = digits[1] < 3
    np.savez(tmp_path / "three.npz", images=digits[0][few], labels=digits[1][few])
    user.drop(tmp_path / "three.pt")
    user.settle(errors=1)
    user.set_up(tmp_path / "three.npz")
    assert user.bench.overview.model.classes == 3
    assert user.view.result.summary["accuracy"] > 0.95
    user.bench.choose(data="1")
    user.settle()
    assert user.bench.overview.model.classes == 10, "the first images go back to their own model"


def test_a_setting_that_cannot_be_read_says_why(user, digits_file):
    user.set_up(resources.DEMO_MODEL, digits_file)
    user.go_to(Step.ATTACK)
    user.type(user.panel.form.editors["epsilon"], "a lot")
    assert not user.panel.run_button.isEnabled()
    assert "Budget ε" in user.panel.complaint.text()
    user.type(user.panel.form.editors["epsilon"], "8")
    user.click(user.panel.run_button)
    user.settle(errors=1)
    assert "8/255" in user.window.banner.fix.text()


def test_what_was_detected_can_be_corrected_and_confirmed(user, digits, tmp_path):
    np.savez(tmp_path / "digits.npz", images=digits[0], labels=digits[1])
    user.set_up(resources.DEMO_MODEL, tmp_path / "digits.npz")
    right = user.view.columns["correct"]
    user.click(user.space.setup.confirm["architecture"])
    user.settle()
    user.state("preprocessing", "From 0 to 1")
    for topic in ("Architecture", "Preprocessing"):
        assert "assumed" not in user.space.setup.model.facts[topic].text()
    assert len(user.bench.overview.runs) == 1, "confirming is no reason to score the images again"

    user.click(user.space.setup.model.edit)
    dialog = user.window.findChild(SettingsDialog)
    dialog.classes.item(0, 1).setText("1")
    user.click(dialog.apply)
    assert dialog.isVisible() and "label" in dialog.complaint.text()
    dialog.classes.item(1, 1).setText("0")
    user.type(dialog.std, "0")
    user.click(dialog.apply)
    user.settle()
    assert dialog.isVisible() and "std" in dialog.complaint.text()
    user.type(dialog.std, "0.9")
    user.click(dialog.apply)
    user.settle()
    assert user.bench.overview.model.preprocessing.std == (0.9,)
    assert len(user.bench.overview.models) == 1
    assert not user.view.columns["correct"][right & (digits[1] < 2)].any()
    assert user.view.columns["correct"][digits[1] >= 2].mean() > 0.95


@pytest.mark.parametrize("allow", [False, True])
def test_a_program_runs_only_after_consent(user, digits_file, tmp_path, allow):
    ran = tmp_path / "ran"
    (tmp_path / "net.py").write_text(
        f"open({str(ran)!r}, 'w').close()\n"
        "from torch import nn\n"
        "class Net(nn.Sequential):\n"
        "    def __init__(self):\n"
        "        super().__init__(nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2),\n"
        "            nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(),\n"
        "            nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(),\n"
        "            nn.Linear(84, 10))\n"
    )
    user.set_up(resources.DEMO_MODEL, digits_file)
    user.set_up(tmp_path / "net.py")
    question = user.window.findChild(QMessageBox)
    assert "net.py" in question.text() and not ran.exists()
    user.click(next(b for b in question.buttons() if b.text().startswith("Allow") == allow))
    user.settle()
    assert ran.exists() == allow
    assert ("was not run" in user.window.banner.cause.text()) != allow
    assert ("architecture" in user.bench.overview.model.assumed) != allow


def test_one_photo_is_answered_and_not_imported(user, digits, digits_file, tmp_path):
    user.set_up(resources.DEMO_MODEL, digits_file)
    Image.fromarray(digits[0][0]).resize((112, 112)).convert("RGB").save(tmp_path / "photo.jpg")
    user.set_up(tmp_path / "photo.jpg")
    panel = by_name(user)
    assert panel.shown.title == "photo.jpg"
    assert panel.answers.sentence.text() == f"The model says {digits[1][0]}."
    assert len(user.bench.overview.data) == 1
    user.bench.change_settings(ModelOptions(std=(0.5,)))
    user.settle()
    assert not panel.isVisible(), "the answer was another model's"


def test_names_stay_text(user, digits, tmp_path):
    names = [f"<b>{digit}</b> &amp; <img src=x>" for digit in range(10)]
    file = tmp_path / ("a & b.npz" if sys.platform == "win32" else "<h1>a & b.npz")
    np.savez(file, images=digits[0], labels=digits[1], class_names=names)
    user.set_up(resources.DEMO_MODEL, file)
    user.click_thumbnail(0)
    marked = [label for label in user.window.findChildren(QLabel) if "<" in label.text()]
    assert len(marked) >= 3
    assert all(label.textFormat() == Qt.TextFormat.PlainText for label in marked)
    assert user.window.width() == 1366


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_model_with_two_heads_asks_which(user, digits_file, tmp_path):
    class TwoHeads(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.body = demo_network()

        def forward(self, x):
            scores = self.body(x)
            return scores * 0.5, scores * 2

    example, names = (torch.zeros(1, 1, 28, 28),), ["soft", "sharp"]
    torch.onnx.export(TwoHeads(), example, tmp_path / "two.onnx", output_names=names, dynamo=False)
    user.set_up(tmp_path / "two.onnx")
    user.set_up(digits_file)
    question = user.window.findChild(QMessageBox)
    user.click(next(button for button in question.buttons() if button.text() == "sharp"))
    user.settle()
    assert user.bench.overview.model.head == "sharp"
    assert user.view.result.summary["accuracy"] > 0.95


def test_unlabelled_images_are_not_called_right(user, digits, tmp_path):
    for number in range(12):
        Image.fromarray(digits[0][number]).save(tmp_path / f"{number}.png")
    user.set_up(resources.DEMO_MODEL, *tmp_path.glob("*.png"))
    assert [card.value.text() for card in user.cards(HeadlineCard)] == ["unknown"]
    user.go_to(Step.AUDIT)
    assert "no labels" in user.panel.complaint.text() and user.panel.run_button.isEnabled()
    user.run("Audit", preset="quick", epsilon="0.3")
    verdict = user.view.result.blocks[0]
    assert "100%" not in str(verdict) and "no labels" in str(verdict)
    user.run("Attack", "FGSM")
    assert any("no labels" in getattr(block, "text", "") for block in user.view.result.blocks)


def test_a_hurried_user(user, digits_file):
    user.set_up(resources.DEMO_MODEL, digits_file)
    first = user.bench.overview.path
    user.start("Uncertainty", passes=10_000, rate=0.3)
    user.click(user.panel.run_button)
    user.wait(lambda: user.bench.overview.run("2"))
    assert len(user.bench.overview.runs) == 2, "a double click is one wish"
    user.bench.close_project()
    user.drop(resources.DEMO_MODEL, digits_file)
    user.settle()
    assert user.bench.overview.path != first
    assert [run.info.method for run in user.bench.overview.runs] == ["accuracy"]
