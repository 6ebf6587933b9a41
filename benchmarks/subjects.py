"""The benchmarks' models and images, built with plain PyTorch so that rivals owe nothing to us."""

import gzip
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional as F

DATA = Path(os.environ.get("FISSURE_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def none_set_aside() -> Any:
    """A context or decorator. Rivals get the first images, so Fissure must skip none of those."""
    return patch("fissure.engine.data.info.SMALLEST_SPLIT", math.inf)


def mnist(count: int) -> tuple[Tensor, Tensor]:
    images = gzip.decompress((DATA / "mnist/t10k-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((DATA / "mnist/t10k-labels-idx1-ubyte.gz").read_bytes())
    pixels = np.frombuffer(images, np.uint8, offset=16).reshape(-1, 1, 28, 28)[:count]
    targets = np.frombuffer(labels, np.uint8, offset=8)[:count]
    return torch.tensor(pixels) / 255, torch.tensor(targets).long()


def cifar10(count: int) -> tuple[Tensor, Tensor]:
    with np.load(DATA / "cifar10/test.npz") as file:
        pixels, labels = file["images"][:count], file["labels"][:count]
    return torch.tensor(pixels).permute(0, 3, 1, 2).contiguous() / 255, torch.tensor(labels)


def _filled(network: nn.Module, tensors: list[Tensor]) -> nn.Module:
    network.load_state_dict(dict(zip(network.state_dict(), tensors, strict=True)))
    return network.eval().requires_grad_(False)


def lenet5(tensors: list[Tensor]) -> nn.Module:
    network = nn.Sequential(
        *(nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
    )
    return _filled(network, tensors)


def robust_lenet5() -> nn.Module:
    stored = onnx.load(DATA / "models/robust-lenet5.onnx").graph.initializer
    return lenet5([torch.tensor(onnx.numpy_helper.to_array(t)) for t in stored])


def advertorch_lenet() -> nn.Module:
    network = nn.Sequential(
        *(nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(3136, 200), nn.ReLU(), nn.Linear(200, 10)),
    )
    stored = torch.load(DATA / "wild-models/mnist_lenet5_advtrained.pt", map_location="cpu")
    return _filled(network, list(stored.values()))


class _Block(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.extra = (width - inputs) // 2
        self.conv1 = nn.Conv2d(inputs, width, 3, 2 if self.extra else 1, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(width)

    def forward(self, x: Tensor) -> Tensor:
        change = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x)))))
        if self.extra:
            x = F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self.extra, self.extra))
        return F.relu(change + x)


class ResNet20(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 16, 3, 1, 1, bias=False), nn.BatchNorm2d(16)
        self.layer1, self.layer2, self.layer3 = (
            nn.Sequential(_Block(inputs, width), _Block(width, width), _Block(width, width))
            for inputs, width in ((16, 16), (16, 32), (32, 64))
        )
        self.linear = nn.Linear(64, 10)
        for name, values in (("mean", IMAGENET_MEAN), ("std", IMAGENET_STD)):
            self.register_buffer(name, torch.tensor(values).view(3, 1, 1), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        x = F.relu(self.bn1(self.conv1((x - self.mean) / self.std)))
        return self.linear(self.layer3(self.layer2(self.layer1(x))).mean((2, 3)))


def resnet20() -> nn.Module:
    stored = torch.load(DATA / "models/resnet20-12fca82f.th", map_location="cpu")["state_dict"]
    network = ResNet20()
    network.load_state_dict({k.removeprefix("module."): v for k, v in stored.items()})
    return network.eval().requires_grad_(False)


@dataclass(frozen=True)
class Subject:
    """A model as a rival gets it (`network`, `images`) and as Fissure does (the two paths)."""

    network: Callable[[], nn.Module]
    images: Callable[[int], tuple[Tensor, Tensor]]
    model_path: Path
    data_path: Path
    mean: tuple[float, ...] = (0.0,)  # of the pixels, from 0 to 1, that the model's file takes
    std: tuple[float, ...] = (1.0,)


SUBJECTS = {
    "robust-lenet5": Subject(
        robust_lenet5, mnist, DATA / "models/robust-lenet5.onnx", DATA / "mnist"
    ),
    "advertorch-lenet": Subject(
        advertorch_lenet, mnist, DATA / "wild-models/mnist_lenet5_advtrained.pt", DATA / "mnist"
    ),
    "resnet20": Subject(
        resnet20,
        cifar10,
        DATA / "models/resnet20-12fca82f.th",
        DATA / "cifar10/test.npz",
        IMAGENET_MEAN,
        IMAGENET_STD,
    ),
}
