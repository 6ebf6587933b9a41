import numpy as np
from PIL import Image

from fissure import resources
from tests.gui.by_name import by_name


def test_a_run_shows_its_figures_and_a_dropped_photo_gets_a_verdict(
    user, digits, digits_file, tmp_path
):
    user.set_up(resources.DEMO_MODEL, digits_file)
    user.run("Detect", "Mutation detection", limit=30, count=50, copies=4, knowing_images=0)
    assert user.chart("Label change rates") and user.chart("The effect of ρ")
    caught = user.shown("lcr")[user.shown("verdict") == "adversarial"]
    assert caught.min() > np.median(user.shown("lcr")[user.shown("verdict") != "adversarial"])

    Image.fromarray(digits[0][0]).save(photo := tmp_path / "seven.png")
    user.drop(photo)
    panel = by_name(user)
    assert panel.shown.title == "seven.png"
    verdict, walk = panel.shown.closeup
    assert panel.shown.label is None and panel.closeup.isVisible()
    assert verdict.value == "Undecided" and "of 50 mutants" in walk.caption
    assert [guide.label for guide in walk.guides] == ["adversarial", "normal"]
