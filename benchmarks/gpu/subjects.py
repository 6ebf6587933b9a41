"""Three models with images, from nothing but the repository.

The ResNets have random weights, which cost what trained ones do, under a last layer that is fitted
to the demo's digits on coloured grounds. Each image is labelled with the model's own answer.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.models import resnet50

from benchmarks import subjects
from benchmarks.speed.arena import Arena
from fissure import resources

_FITTING_BATCH, _RIDGE, _SPREAD = 32, 0.1, 3.0  # the last is that of the logits
_TINY_IMAGES, _TINY_SIDE = 4, 32
_TINY_EPSILON = 0.5  # which breaks every image at once


@dataclass(frozen=True)
class Model:
    title: str
    build: Callable[[], nn.Module]
    side: int | None  # None for the trained model, which takes the digits as they are
    batch_sizes: tuple[int, ...]
    images: int
    ensemble_images: int  # pyautoattack spends some 10,000 passes on each that stands
    mutation_rate: float


def _lenet5() -> nn.Module:
    return subjects.lenet5(list(torch.load(resources.DEMO_MODEL).values()))


def _resnet50() -> nn.Module:
    return resnet50(num_classes=10)


MODELS = {
    "lenet5": Model("LeNet-5", _lenet5, None, (1024, 4096), 4096, 1024, 0.05),
    "resnet20": Model("ResNet-20", subjects.ResNet20, 32, (256, 1024), 2048, 256, 0.005),
    "resnet50": Model("ResNet-50, 224 px", _resnet50, 224, (16, 32, 64), 128, 16, 0.005),
}


class Subject:
    """`share` scales the images for a smaller card. `tiny` is only enough to show that it runs."""

    def __init__(self, model: Model, device: torch.device, share: float, tiny: bool) -> None:
        if tiny:
            title, side = model.title.partition(",")[0], model.side and _TINY_SIDE
            sizes = {"images": _TINY_IMAGES, "ensemble_images": _TINY_IMAGES}
            model, share = replace(model, title=title, side=side, batch_sizes=(4,), **sizes), 1
        self.model, self.device, self.tiny, self._share = model, device, tiny, share

    def scaled(self, count: int) -> int:
        return max(round(count * self._share), 2)

    @cached_property
    def arena(self) -> Arena:
        model, count = self.model, self.scaled(self.model.images)
        with np.load(resources.DEMO_TEST) as file:
            digits = torch.tensor(file["images"][:count])[:, None] / 255
            classes = torch.tensor(file["labels"][:count]).long()
        torch.manual_seed(0)
        network = model.build().requires_grad_(False).to(self.device)
        images = (_coloured(digits, model.side) if model.side else digits).to(self.device)
        if model.side:
            _fit(network, images, classes)
        sizes = tuple(map(self.scaled, model.batch_sizes))
        arena = Arena(model.title, network, images, images.new_empty(0), sizes)
        return replace(arena, labels=arena.answers(images)).head(count)

    @cached_property
    def epsilon(self) -> float:
        """The change that breaks half of the first images."""
        if self.tiny:
            return _TINY_EPSILON
        search = self.arena.head(32).ours("fmn", quantize=False, steps=20)
        return float(f"{search().summary['median_distance']:.2g}")


def _coloured(digits: Tensor, side: int) -> Tensor:
    ground = F.interpolate(torch.rand(len(digits), 3, 4, 4), side, mode="bilinear")
    ink = F.interpolate(digits, side, mode="bilinear")
    return (ground.lerp(1 - ground, ink) * 255).round() / 255


@torch.no_grad()
def _fit(network: nn.Module, images: Tensor, classes: Tensor) -> None:
    """Gives BatchNorm these images' statistics, and fits the last layer by ridge regression."""
    for name, layer in network.named_modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
            if name.endswith(("bn2", "bn3")):  # or the least change would flip every answer
                layer.weight.fill_(0.3)
    network.train()(images[:_FITTING_BATCH])
    *_, last = (layer for layer in network.eval().modules() if isinstance(layer, nn.Linear))
    parts: list[Tensor] = []
    with last.register_forward_pre_hook(lambda _, given: parts.append(given[0].cpu())):
        for batch in images.split(_FITTING_BATCH):
            network(batch)
    mean = torch.cat(parts).mean(0)
    features = torch.cat(parts) - mean
    products = features.T @ features
    ridge = _RIDGE * products.diagonal().mean() * torch.eye(len(mean))
    weight = torch.linalg.solve(products + ridge, features.T @ F.one_hot(classes, 10).float()).T
    weight *= _SPREAD / (features @ weight.T).std()
    last.weight.copy_(weight)
    last.bias.copy_(-weight @ mean)
