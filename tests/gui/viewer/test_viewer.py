import numpy as np
import pytest
from PIL import Image, ImageOps
from PySide6.QtCore import QPoint, QPointF, QRectF, Qt
from PySide6.QtTest import QTest

from fissure.engine.jobs.method import Step
from fissure.gui.common.widgets import ImageStrip
from fissure.gui.results.charts.cards import FindingCard
from fissure.gui.results.charts.picture_grid import PicturesCard
from fissure.gui.viewer.page import Mode
from tests.gui import manners
from tests.gui.driver import LEFT, NO_KEY

Key = Qt.Key


def press(user, *keys):
    for key in keys:
        QTest.keyClick(user.window.focusWidget(), key)
        user.settle()


def double_click(user, widget, at):
    """Through the window, which decides afresh where each click lands, as it does in use."""
    QTest.mouseDClick(user.window.windowHandle(), LEFT, NO_KEY, widget.mapTo(user.window, at))
    user.settle()


def grey_at(canvas, pane, x, y):
    """What is drawn near the corner of that pixel, where no figure stands."""
    point = pane.on_screen(QRectF(x + 0.15, y + 0.15, 1, 1)).topLeft()
    return canvas.grab().toImage().pixelColor(point.toPoint()).green()


def titles(canvas):
    return [pane.layer.title for pane in canvas.panes()]


def test_a_photo_is_shown_whole_and_upright_and_the_arrows_follow_the_selection(
    photographer, photos
):
    user, viewer, images = photographer, photographer.space.viewer, photographer.gallery.images
    user.click(user.gallery.bar.direction)
    user.selection.pick("Some", user.view.ids[::2], inspect=False)
    user.settle()
    chosen = user.view.ids[::2][::-1].tolist()
    # The first click brings up the inspector over this very tile.
    last = images.indexAt(QPoint(images.viewport().width() - 60, 40))
    double_click(user, images.viewport(), images.visualRect(last).center())
    assert user.space.covered_by is viewer and user.selection.current == chosen[last.row()]

    shown, (whole, seen) = user.inspector.shown, viewer.canvas.panes()
    upright = np.asarray(ImageOps.exif_transpose(Image.open(photos / shown.title)))
    assert np.array_equal(whole.layer.levels[0][..., 0], upright)
    assert whole.layer.frame == QRectF(70, 0, 280, 280) and seen.layer.size.width() == 28
    assert shown.title.endswith(viewer.title.text())
    assert not viewer.modes[Mode.WIPE].isEnabled() and not manners.faults(user.window)

    press(user, Key.Key_Right)
    assert user.selection.current == chosen[last.row() + 1]
    press(user, Key.Key_End, Key.Key_Right)
    assert user.selection.current == chosen[-1] and viewer.place.text() == "20 of 20"
    press(user, Key.Key_Escape)
    assert user.gallery.isVisible() and user.gallery.count() == 20, "Esc did two things at once"
    press(user, Key.Key_Space)
    assert viewer.isVisible()
    user.go_to(user.bench.step)
    assert not viewer.isVisible()


def test_one_zoom_a_wipe_a_blink_and_the_heat_map(photographer):
    user, viewer = photographer, photographer.space.viewer
    canvas = viewer.canvas
    user.run("Attack", "FGSM", limit=6, epsilon="0.3")
    user.click_thumbnail(int(user.shown("distance").argmax()))
    press(user, Key.Key_Space)
    shown = user.inspector.shown
    before, after = (
        np.rint(one[..., 0] * 255).astype(int) for one in (shown.original, shown.result)
    )
    changes = np.abs(after - before)[10:18, 10:18]
    y, x = (int(n) + 10 for n in np.unravel_index(changes.argmax(), changes.shape))
    assert before[y, x] != after[y, x]
    assert titles(canvas) == ["Original", "Change ×3", "Result", "Whole photo"]

    at = canvas.panes()[0].on_screen(QRectF(x, y, 1, 1)).center().toPoint()
    user.wheel(canvas, at, 7)
    original, _, result, photo = canvas.panes()
    assert original.scale == result.scale > 40
    assert original.pixel_at(original.place_at(QPointF(at))) == QPoint(x, y)
    assert grey_at(canvas, original, x, y) == before[y, x]
    assert grey_at(canvas, result, x, y) == after[y, x]
    assert f"at ({x}, {y}): {before[y, x]} " in viewer.readout.text()
    assert f"Result: {after[y, x]} " in viewer.readout.text()
    in_photo = photo.pixel_at(original.place_at(QPointF(at)))
    assert ((in_photo.x() - 70) // 10, in_photo.y() // 10) == (x, y)
    user.drag(canvas, [(100, 100), (130, 100)])
    assert canvas.panes()[2].picture.left() == pytest.approx(result.picture.left() + 30)

    user.click(viewer.fit)
    user.click(viewer.modes[Mode.WIPE])
    (pane,) = canvas.panes()
    for end, expected in ((pane.visible.left(), after), (pane.visible.right(), before)):
        user.drag(canvas, [(pane.visible.center().x(), 60), (end, 60)])
        assert grey_at(canvas, pane, x, y) == expected[y, x]
    press(user, Key.Key_3)
    first = titles(canvas)
    user.wait(lambda: {*first, *titles(canvas)} == {"Original", "Result"})

    press(user, Key.Key_1, Key.Key_H, Key.Key_Home)
    heat = canvas.panes()[0].layer.heat
    press(user, Key.Key_Right)
    assert heat is not None and canvas.panes()[0].layer.heat not in (None, heat)
    press(user, Key.Key_H)
    assert canvas.panes()[0].layer.heat is None

    asked = []
    user.bench.ask_wanted.connect(asked.append)
    user.click(viewer.ask)
    assert asked == [user.view.locate(user.selection.current)] and not viewer.isVisible()
    press(user, Key.Key_Escape)
    assert viewer.isVisible()


def test_the_pictures_on_cards_open_it_too(photographer):
    user, viewer = photographer, photographer.space.viewer
    user.run("Prioritise", "Rank images", by="DeepGini")
    strip = user.cards(FindingCard)[0].findChild(ImageStrip)
    user.space.board.area.ensureWidgetVisible(strip)
    double_click(user, strip, QPoint(strip.height() * 3 // 2, strip.height() // 2))
    assert viewer.canvas.panes() and user.shown("rank")[user.selection.place] == 2

    press(user, Key.Key_Space)
    double_click(user, user.inspector.pictures, QPoint(50, 50))
    assert viewer.isVisible()

    user.go_to(Step.SET_UP)
    user.settle()
    tile = user.cards(PicturesCard)[0].tiles[0]
    tile.setFocus()
    press(user, Key.Key_Space)
    assert viewer.isVisible() and user.selection.current == tile.id
