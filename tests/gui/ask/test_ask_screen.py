import shutil
import threading

import numpy as np
import pytest
import torch
from PIL import Image
from PySide6.QtCore import QMimeData, QPoint, QRect, Qt, QUrl
from PySide6.QtGui import QGuiApplication

from fissure import resources
from fissure.engine.app.window.ask import AskService
from fissure.engine.core.progress import Progress
from fissure.engine.methods.ask.asker import Asker
from fissure.engine.models.info import ModelOptions
from fissure.engine.results.blocks import Gist
from fissure.engine.worker import Task
from fissure.gui.common import dialogs
from fissure.gui.common.widgets import to_image
from tests.gui import manners
from tests.support import demo_network

CONTROL = Qt.KeyboardModifier.ControlModifier


@pytest.fixture
def ready(user, digits, tmp_path):
    np.savez(tmp_path / "digits.npz", images=digits[0][:120], labels=digits[1][:120])
    user.set_up(resources.DEMO_MODEL, tmp_path / "digits.npz")
    user.ask = user.window.ask.screen
    return user


@pytest.fixture
def photo(digits, tmp_path):
    Image.fromarray(digits[0][0]).resize((112, 112)).convert("RGB").save(tmp_path / "digit.jpg")
    return tmp_path / "digit.jpg"


def on_show(screen):
    """The picture as it is drawn, and what plain PyTorch answers for it."""
    picture = screen.stage.picture
    pixels = np.array(picture.constBits(), np.uint8).reshape(picture.height(), -1)[:, :28]
    return pixels, int(
        demo_network()(torch.from_numpy(pixels[None, None] / np.float32(255))).argmax()
    )


def on_screen(widget):
    return QRect(widget.mapToGlobal(QPoint()), widget.size())


def slide(user, key, *shares):
    slider = user.ask.sliders.of[key]
    user.drag(slider, [(share * slider.width(), slider.height() / 2) for share in shares])


def caught_up(user):
    user.wait(lambda: user.ask.inquiry.shown and not user.ask.inquiry.behind)


def test_a_dropped_photo_is_asked_about_tried_kept_and_reported(
    ready, photo, tmp_path, monkeypatch
):
    screen = ready.ask
    ready.set_up(photo)
    ready.wait(lambda: all(card.reply for card in screen.cards.values()))
    assert screen.isVisible() and screen.title.text() == "digit.jpg"
    assert not manners.faults(ready.window)
    plain, before = on_show(screen)
    assert screen.answer.answer.text().startswith(f"The model says “{before}”")

    ready.click(screen.cards["smallest"].action)
    caught_up(ready)
    attacked, answer = on_show(screen)
    assert 0 < np.abs(attacked - plain.astype(int)).max() <= screen.sliders.of["epsilon"].value()
    assert answer != before and f"“{answer}”" in screen.answer.answer.text()
    ready.wait(lambda: "quick detector" in screen.answer.verdict.text())
    ready.click(screen.methods)  # which take the try, and not the photo as it came
    ready.wait(lambda: screen.by_name.shown)
    assert np.array_equal(np.rint(255 * screen.by_name.shown.result[..., 0]), attacked)
    ready.click(screen.methods)

    ready.click(screen.reset)
    frame = screen.stage.frame()
    ready.drag(screen.stage, [(frame.left() + 1, frame.top() + 1), frame.center().toTuple()])
    slide(ready, "light", 0.9)
    ready.click(screen.keep)  # before the picture has caught up
    ready.wait(lambda: screen.keep.text() == "Kept as run 2")
    ready.settle()
    covered = on_show(screen)[0]
    assert np.ptp(covered[:14, :14]) == 0 < np.ptp(plain[:14, :14])
    assert len(ready.bench.overview.data) == 1
    monkeypatch.setattr(dialogs, "file_to_write", lambda *_: tmp_path / "report.html")
    banner, sliders = ready.window.banner, on_screen(screen.sliders)
    ready.click(screen.report)
    ready.settle()
    assert "25% covered" in (tmp_path / "report.html").read_text("utf-8")
    assert banner.isVisible() and banner.cause.text() == "Wrote report.html."
    assert on_screen(screen.sliders) == sliders, "good news moves nothing"
    assert not on_screen(banner).intersects(on_screen(screen))
    assert not manners.faults(ready.window)
    QGuiApplication.clipboard().clear()
    ready.window.ask.paste.trigger()
    ready.settle()
    assert banner.isVisible() and "no picture" in banner.cause.text()
    assert not on_screen(banner).intersects(on_screen(screen))
    ready.click(banner.dismiss)
    ready.settle()
    assert on_screen(screen.sliders) == sliders

    path = ready.bench.overview.path
    ready.bench.close_project()
    ready.settle()
    assert screen.inquiry.asked is None
    ready.set_up(path)
    gist = ready.view.result.blocks[0]
    assert isinstance(gist, Gist) and "times the light" in gist.text
    ready.click(ready.space.sidebar.ask)
    caught_up(ready)
    assert np.array_equal(on_show(screen)[0], covered)


def test_sliders_go_ahead_of_questions_and_runs_and_never_show_another_position(
    ready, photo, monkeypatch
):
    def endless(*_):
        while True:
            yield Progress(0)
            threading.Event().wait(0.002)

    def held(self, asked, settings):
        tries.append(settings)
        gate.wait()
        return change(self, asked, settings)

    screen, tries, gate, change = ready.ask, [], threading.Event(), AskService.change
    monkeypatch.setattr(Asker, "find", endless)
    monkeypatch.setattr(AskService, "change", held)
    ready.bench.engine.jobs.submit(Task(endless))
    ready.drop(photo)
    caught_up(ready)
    try:
        slide(ready, "blur", 0.3)
        ready.wait(lambda: tries)
        slide(ready, "blur", 0.5, 0.6, 0.7, 0.8, 0.95)
        assert screen.answer.changes.text() == "As it came" and screen.status.text() == "Updating…"
        ready.wait(lambda: screen.answer.faded)
    finally:
        gate.set()
    caught_up(ready)
    blur = screen.sliders.of["blur"].value() / 10
    assert [one["blur"] for one in tries[1:]] == [blur], "positions that were passed are skipped"
    assert screen.answer.changes.text() == f"With a blur of {blur:g} px" and not screen.answer.faded
    assert f"“{on_show(screen)[1]}”" in screen.answer.answer.text()
    assert not any(card.reply for card in screen.cards.values())
    ready.qtbot.keyClick(screen, Qt.Key.Key_Escape)
    ready.wait(lambda: not ready.bench.engine.inspection.tasks)
    ready.bench.engine.jobs.stop_all()


def test_images_come_from_the_clipboard_the_gallery_and_the_answers(ready, digits, photo):
    def press(key):
        ready.window.activateWindow()
        ready.wait(ready.window.isActiveWindow)
        ready.qtbot.keyClick(ready.window, key, CONTROL)
        ready.settle()

    screen, clipboard = ready.ask, QGuiApplication.clipboard()
    clipboard.setImage(to_image(digits[0][1][..., None]))
    press(Qt.Key.Key_V)
    assert screen.title.text() == "Pasted picture"
    assert np.array_equal(on_show(screen)[0], digits[0][1])
    ready.wait(lambda: screen.cards["similar"].tiles)
    ready.click(screen.cards["similar"].tiles[0])
    ready.wait(lambda: screen.title.text() == "Image 1")
    assert screen.answer.detail.text() == "That agrees with its label."

    mime = QMimeData()
    files = (photo, shutil.copy(photo, photo.with_name("other.jpg")))
    mime.setUrls([QUrl.fromLocalFile(str(file)) for file in files])
    clipboard.setMimeData(mime)
    press(Qt.Key.Key_V)
    clipboard.clear()
    assert screen.title.text() == "digit.jpg" and len(ready.bench.overview.data) == 1

    ready.click(screen.back)
    ready.click_thumbnail(8)
    press(Qt.Key.Key_T)
    source = ready.shown("source")[8]
    assert np.array_equal(on_show(screen)[0], digits[0][source])
    ready.wait(lambda: screen.cards["conditions"].tiles)
    before = on_show(screen)[1]
    ready.click(screen.cards["conditions"].tiles[0])
    caught_up(ready)
    assert on_show(screen)[1] != before

    ready.bench.change_settings(ModelOptions(std=(0.5,)))
    ready.settle()
    assert screen.inquiry.asked is None, "the answers were another model's"
