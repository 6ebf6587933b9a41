from PIL import Image

from fissure import resources


def test_it_takes_room_only_while_it_has_an_image(user, digits_file):
    user.set_up(resources.DEMO_MODEL, digits_file)
    whole = user.space.divider.width()
    assert not user.inspector.isVisible()
    user.click_thumbnail(0)
    assert user.inspector.isVisible() and user.space.divider.width() < whole
    user.click(user.inspector.dismiss)
    user.settle()
    assert not user.inspector.isVisible() and user.space.divider.width() == whole
    user.click_thumbnail(0)
    assert user.inspector.isVisible()


def test_it_shows_what_the_labels_table_says_of_the_image(user, digits, tmp_path):
    folder, lines = tmp_path / "scans", ["file,label,site"]
    folder.mkdir()
    for row, (image, label) in enumerate(zip(digits[0][:20], digits[1], strict=False)):
        Image.fromarray(image.squeeze()).save(folder / f"{row:02}.png")
        lines.append(f"{row:02}.png,{label},{('quay', 'yard')[row % 2]}")
    (folder / "labels.csv").write_text("\n".join(lines), encoding="utf-8")
    user.set_up(resources.DEMO_MODEL, folder)
    user.click_thumbnail(1)
    user.settle()
    shown = user.inspector.shown
    values = {column.label: text for column, text in shown.values}
    assert values["Source site"] == ("quay", "yard")[int(shown.title[:2]) % 2]
