from PySide6.QtCore import QPoint, Qt

from fissure.engine.results.blocks import where
from fissure.gui.common.widgets import Card
from fissure.gui.state import thumbnails


def tile(user):
    images = user.gallery.images
    return images.visualRect(images.model().index(0, 0))


def test_photos_keep_their_proportions_and_names_and_their_size_is_remembered(
    photographer, open_window
):
    user, view = photographer, photographer.view
    user.wait(lambda: not user.bench.thumbnails.busy)
    picture = user.bench.thumbnails.get(view, int(view.ids[0]), 1, whole=True)
    assert picture.width() == 1.5 * picture.height() and picture.height() >= 128
    label, name = (text for text, _ in user.gallery.tiles.lines(view, 0))
    assert label.startswith(str(view.columns["label"][0])) and name.startswith("shot-")

    usual = tile(user).height()
    user.qtbot.keyClick(user.gallery.slider, Qt.Key.Key_End)
    user.settle()
    assert usual < tile(user).height() <= user.gallery.images.viewport().height()
    user.click(user.gallery.expand)
    user.settle()
    assert not user.space.board.isVisible() and tile(user).height() > 2 * usual
    path, chosen = user.bench.overview.path, user.gallery.slider.value()
    user.close()

    again = open_window()
    again.set_up(path)
    assert again.gallery.slider.value() == chosen


def test_only_what_is_in_sight_is_fetched_and_only_so_much_is_kept(photographer, monkeypatch):
    user, kept = photographer, photographer.bench.thumbnails
    user.wait(lambda: not kept.busy)
    images, bar = user.gallery.images, user.gallery.images.verticalScrollBar()
    monkeypatch.setattr(thumbnails, "_KEPT_BYTES", most := 2 * kept.kept_bytes)
    for value in (*range(0, bar.maximum(), tile(user).height()), bar.maximum()):
        bar.setValue(value)
        images.viewport().repaint()
        user.wait(lambda: not kept.busy)
    assert most / 2 < kept.kept_bytes <= most
    first, last = (kept.get(user.view, int(id), 1, whole=True) for id in user.view.ids[[0, -1]])
    assert first is None and last is not None


def test_the_gallery_cuts_no_card(photographer):
    user = photographer
    user.run("Uncertainty", passes=5, rate=0.3)
    area, more, hid_some = user.space.board.area, user.space.divider.more, False
    cards = [card for card in area.findChildren(Card) if card.isVisible()]

    def is_cut(card):
        return 0 < area.height() - card.mapTo(area, QPoint()).y() < card.height()

    for height in range(900, 600, -60):
        user.window.resize(1366, height)
        user.settle()
        assert not any(map(is_cut, cards)), height
        assert more.isVisible() == any(card.visibleRegion().isEmpty() for card in cards)
        hid_some |= more.isVisible()
    assert hid_some
    user.click(more)
    assert area.verticalScrollBar().value() > 0
    user.click_thumbnail(0)
    user.settle()
    assert not any(map(is_cut, cards))


def test_a_long_reason_for_a_choice_of_images_keeps_its_start_and_its_cross(photographer):
    user = photographer
    user.selection.pick("The model is wrong " + "on these images " * 9, where(correct=False))
    user.settle()
    (chip,) = user.gallery.bar.chips()
    assert chip.text().startswith("The model") and chip.text().endswith("×")
    assert chip.fontMetrics().horizontalAdvance(chip.text()) < chip.width()
    assert chip.visibleRegion().boundingRect().width() == chip.width()
