"""Every format is set up and attacked on a pretended GPU, and answers as it does on the CPU."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import fissure
from fissure.engine.importers.registry import FORMATS
from fissure.engine.importers.tflite import runtime
from tests.engine.importers.onnx import support as onnx
from tests.engine.importers.tflite.support import LiteWriter, quantised_net
from tests.engine.importers.ultralytics import support as ultralytics
from tests.pretend_gpu import PretendGpu

KERAS_FILES = Path(__file__).parent / "keras" / "releases"

# Each line of `forward` is a way in which real programs tie themselves to one device.
PROGRAM = """
import torch
from torch import nn

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = nn.Linear(48, 3)
        self.mean = torch.full((3, 1, 1), 0.5)
        self.gain = torch.full((48,), 2.0).to(DEVICE)

    def forward(self, x):
        x = (x.to(DEVICE) - self.mean).flatten(1) * self.gain
        scores = torch.zeros(len(x), 3)
        scores.add_(self.dense(x + torch.ones(48)))
        return scores BRANCH

torch.manual_seed(0)
model = Net()
"""


def small_network():
    torch.manual_seed(0)
    layers = (nn.Conv2d(3, 4, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(36, 3))
    return nn.Sequential(*layers).eval()


def onnx_graph(folder):
    body = "p = GlobalAveragePool(x) f = Flatten(p) g = Gather<axis=1>(f, order) y = MatMul(g, w)"
    return onnx.saved(onnx.model(body, w=(3, 3), order=[2, 0, 1]), folder), (8, 8)


def onnx_runtime(folder):
    body = "s = Asinh(x) f = Flatten(s) y = MatMul(f, w)"
    return onnx.saved(onnx.model(body, w=(192, 3)), folder), (8, 8)


def quantised_tflite(folder):
    return quantised_net().save(folder / "model.tflite"), (9, 8)


def keras_file(folder):
    return KERAS_FILES / "2-sequential.keras", (11, 10)


def tfjs(folder):
    from tests.engine.importers.keras.support import keras
    from tests.engine.importers.keras.test_tfjs import written

    layers = [keras.Input((4, 4, 3)), keras.layers.Flatten(), keras.layers.Dense(3)]
    return written(keras.Sequential(layers), folder), (4, 4)


def timm_folder(folder):
    import timm

    torch.manual_seed(0)
    save_file(
        timm.create_model("test_resnet", num_classes=3).state_dict(), folder / "model.safetensors"
    )
    stated = {"input_size": [3, 32, 32], "mean": [0.5] * 3, "std": [0.5] * 3}
    config = {"architecture": "test_resnet", "num_classes": 3, "pretrained_cfg": stated}
    (folder / "config.json").write_text(json.dumps(config))
    return folder, (32, 32)


def transformers_folder(folder):
    from tests.engine.importers.transformers.support import SIDE, tiny

    tiny("vit", names="012").save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps({"size": SIDE}))
    return folder, (SIDE, SIDE)


def yolo(folder):
    network = ultralytics.classifier(names=dict(enumerate("012")))
    return ultralytics.save(folder / "best.pt", network), (32, 32)


def weights(folder):
    save_file(small_network().state_dict(), folder / "model.safetensors")
    return folder / "model.safetensors", (8, 8)


def program(branch):
    def write(folder):
        (folder / "model.py").write_text(PROGRAM.replace("BRANCH", branch))
        return folder / "model.py", (4, 4)

    return write


class MakesTensors(nn.Module):
    def forward(self, x):
        return (x + torch.ones(8, device="cpu")).cumsum(3).mean((2, 3))  # no layer is a cumsum


def exported(folder):
    torch.export.save(
        torch.export.export(MakesTensors(), (torch.rand(2, 3, 8, 8),)), folder / "model.pt2"
    )
    return folder / "model.pt2", (8, 8)


def teachable_machine(folder):
    net = LiteWriter()
    net.scores(0, classes=3)
    net.save(folder / "model_unquant.tflite")
    (folder / "labels.txt").write_text("0 0\n1 1\n2 2\n")
    return shutil.make_archive(str(folder), "zip", folder), (9, 8)


MAKERS = {
    "ONNX": onnx_graph,
    "ONNX, in its runtime": onnx_runtime,
    "TFLite": quantised_tflite,
    "Keras": keras_file,
    "timm": timm_folder,
    "Hugging Face": transformers_folder,
    "Ultralytics": yolo,
    "PyTorch": program(""),
    "PyTorch, run as a program": program("if x.max() < 1e9 else -scores"),
    "PyTorch, exported": exported,
    "safetensors": weights,
    "TF.js": tfjs,
    "Teachable Machine": teachable_machine,
}


def test_no_format_is_left_out():
    assert {model_format.title for model_format in FORMATS} <= set(MAKERS)


@pytest.mark.parametrize("name", MAKERS)
def test_it_answers_as_on_the_cpu(name, tmp_path, monkeypatch):
    monkeypatch.setattr(runtime, "_try_in_another_process", lambda *_: None)
    (tmp_path / "model").mkdir()
    path, size = MAKERS[name](tmp_path / "model")
    images = np.random.default_rng(0).integers(0, 256, (6, *size, 3), dtype=np.uint8)
    data = fissure.load_data(images, np.arange(6) % 3)

    def attack(device):
        model = fissure.load_model(path, scale=1, mean=0, std=1, channels="rgb", trust_code=True)
        if name == "ONNX, in its runtime":  # which gives no gradients
            return fissure.run("square", model, data, device=device, queries=1)
        return fissure.run("pgd", model, data, device=device, steps=2)

    # Apple's has the more rules, but it is CUDA that programs ask for.
    with PretendGpu("cuda" if name.startswith("PyTorch") else "mps") as gpu:
        run = attack(gpu.device.type)
        found = run.columns
    assert not gpu.faults and gpu.waits and run._project.run_info(run.id).device != "CPU"
    expected = attack("cpu").columns
    assert found["clean_prediction"].tolist() == expected["clean_prediction"].tolist()
    np.testing.assert_allclose(found["confidence"], expected["confidence"], atol=0.01)
