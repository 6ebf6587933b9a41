import numpy as np

from fissure.engine.jobs.method import Step
from tests.engine.importers.onnx import support as onnx


def test_harden_shows_a_verdict_the_three_numbers_and_a_new_model(user, digits, tmp_path):
    user.set_up_for_training(tmp_path, digits, evaluation=10, training=32)
    user.run("Harden", "Harden", preset="quick", epsilon=0.3, epochs=1, min_robust_accuracy="100%")
    summary = user.view.result.summary
    assert summary["verdict"] == "fail"
    assert "hardened" in user.bench.overview.models[summary["model"]].name
    assert user.chart("Training loss") and user.chart("Accuracy in training")
    assert {"New model: fresh attack", "New model: clean"} <= set(user.view.columns["set"])


def test_with_few_colour_images_harden_opens_against_poor_images(user, tmp_path):
    rng = np.random.default_rng(0)
    for name in ("first", "second"):
        images = rng.integers(0, 256, (4, 8, 8, 3), np.uint8)
        np.savez(tmp_path / f"{name}.npz", images=images, labels=np.arange(4) % 3)
    user.set_up(tmp_path / "first.npz")
    user.drop(tmp_path / "second.npz", on=user.space.setup.training)
    user.settle()
    user.set_up(onnx.saved(onnx.model("f = Flatten(x) y = MatMul(f, w)", w=(192, 3)), tmp_path))
    user.go_to(Step.HARDEN)
    user.choose(user.panel.methods, "Harden")
    assert user.panel.form.values()["require"] == ("ordinary", "conditions")
