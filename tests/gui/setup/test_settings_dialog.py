import numpy as np
import torch
from PySide6.QtCore import Qt
from PySide6.QtTest import QTest

from fissure.engine.models import pipelines
from fissure.engine.models.info import FREE_SIZE
from fissure.gui.setup.settings_dialog import SettingsDialog
from tests.engine.importers.onnx.support import exported
from tests.engine.importers.preprocessing.test_pipelines import LABELS, brightness, noisy


def test_a_preset_and_an_input_size_settle_every_guess(user, tmp_path):
    free = {"input_names": ["x"], "dynamic_axes": {"x": {2: "height", 3: "width"}}}
    path = exported(brightness(0.0), tmp_path / "m.onnx", torch.zeros(1, 3, 8, 8), **free)
    images = np.stack([noisy(20, 80, 240 * label, n) for n, label in enumerate(LABELS)])
    np.savez(tmp_path / "d.npz", images=images, labels=LABELS)
    user.set_up(path, tmp_path / "d.npz")
    assert {"preprocessing", FREE_SIZE} <= user.space.setup.confirm.keys()

    user.click(user.space.setup.model.edit)
    dialog = user.window.findChild(SettingsDialog)
    QTest.keyClicks(dialog.preset, "PaddleO", Qt.KeyboardModifier.NoModifier)
    assert (dialog.input_size.text(), dialog.fill.text()) == ("192×48", "128")
    user.type(dialog.input_size, "96x16")
    user.click(dialog.apply)
    user.settle()
    model, chosen = user.bench.overview.model, pipelines.PADDLE_OCR
    assert (model.input_shape, model.preset) == ((3, 16, 96), chosen.name)
    assert (model.preprocessing, model.fit) == (chosen.preprocessing, chosen.fit)
    assert not user.space.setup.confirm
    assert user.space.setup.model.facts["Preset"].text() == "PaddleOCR"
