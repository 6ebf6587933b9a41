import onnx
from PIL import Image

from fissure import resources
from fissure.engine.jobs.method import Step
from fissure.gui.common import dialogs
from tests.gui.by_name import by_name, try_method


def test_a_detector_makes_its_own_attacks_and_judges_a_dropped_photo(
    user, digits, digits_file, tmp_path, monkeypatch
):
    user.set_up(resources.DEMO_MODEL, digits_file)
    user.run("Detect", "Feature squeezing", limit=12, knowing_images=2, knowing_steps=3)
    assert user.chart("How the scores are spread") and user.chart("ROC")
    assert set(user.shown("set")) == {"Unchanged", "FGSM", "Confident PGD", "Knowing attacker"}

    monkeypatch.setattr(dialogs, "file_to_write", lambda *_: tmp_path / "guarded.onnx")
    assert user.space.run_bar.export_guard.isVisible()
    user.space.run_bar.export_guard.trigger()
    user.settle()
    assert onnx.load(tmp_path / "guarded.onnx").graph.output[-1].name == "flagged"

    Image.fromarray(digits[0][0]).save(photo := tmp_path / "seven.png")
    user.drop(photo)
    panel = by_name(user)
    assert panel.shown.title == "seven.png"
    try_method(user, panel, Step.DETECT, "Feature squeezing")
    assert panel.shown.closeup[0].value == "Looks normal"
    assert "Case" not in [column.label for column, _ in panel.shown.values]
