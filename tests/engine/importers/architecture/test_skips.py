"""Home-made residual networks. Untrained, with their own answers as labels, so that the true
wiring leads by far more than rounding could change."""

import pytest
import torch
from torch import nn
from torch.nn import BatchNorm2d, Conv2d, Flatten, Linear, MaxPool2d, ReLU, Sequential
from torch.nn import functional as F

from fissure.engine.importers.architecture.chain import chain
from fissure.engine.importers.architecture.stored import layers_of
from tests.engine.importers.architecture.support import (
    assert_same_function,
    pixels,
    recovered,
    sample_of,
    settled,
)


@pytest.fixture(scope="module")
def images(digits):
    return F.avg_pool2d(pixels(digits[0][:200]), 2)


class Block(nn.Module):
    def __init__(self, *layers, shortcut=None):
        super().__init__()
        self.body, self.shortcut = Sequential(*layers), shortcut or nn.Identity()

    def forward(self, x):
        return self.body(x) + self.shortcut(x)


def conv(inputs, outputs, stride=1):
    return Conv2d(inputs, outputs, 3, stride, 1), BatchNorm2d(outputs)


def head(inputs):
    return Flatten(), Linear(inputs, 10)


def dense_block():
    return Block(Linear(24, 32), ReLU(), Linear(32, 24))


NETWORKS = {
    "round one convolution, after a pool": lambda: Sequential(
        *(*conv(1, 4), ReLU(), MaxPool2d(2), Block(*conv(4, 4), ReLU()), *head(196))
    ),
    "round two convolutions and their activations": lambda: Sequential(
        *(*conv(1, 4), ReLU(), MaxPool2d(2), Block(*conv(4, 4), ReLU(), *conv(4, 4), ReLU())),
        *head(196),
    ),
    "pre-activation": lambda: Sequential(
        *(Conv2d(1, 4, 3, 1, 1), MaxPool2d(2)),
        Block(BatchNorm2d(4), ReLU(), *conv(4, 4), ReLU(), Conv2d(4, 4, 3, 1, 1)),
        *(BatchNorm2d(4), ReLU(), *head(196)),
    ),
    "through a strided convolution": lambda: Sequential(
        Block(*conv(1, 4, 2), ReLU(), *conv(4, 4), shortcut=Conv2d(1, 4, 1, 2)),
        *(ReLU(), *head(196)),
    ),
    "dense, with no activation after the sum": lambda: Sequential(
        *(Flatten(), Linear(196, 24), ReLU(), dense_block(), dense_block(), Linear(24, 10))
    ),
}


def built(kind):
    torch.manual_seed(0)
    network = NETWORKS[kind]()
    for layer in network.modules():
        if isinstance(layer, Conv2d | Linear):
            nn.init.kaiming_normal_(layer.weight)
    return network


@pytest.mark.parametrize("kind", NETWORKS)
def test_skip_connections_are_found_where_they_are(kind, images):
    network = built(kind)
    sample = settled(network, images)
    candidate = recovered(network.state_dict(), sample)
    assert_same_function(candidate, network, images)
    assert "skip connection" in candidate.assumed["architecture"]
    assert not candidate.warnings


def test_wiring_that_the_images_cannot_settle_is_warned_of(images):
    network = built("dense, with no activation after the sum")
    unlabelled = sample_of(images, [0] * len(images), labelled=False)
    (warning,) = recovered(network.state_dict(), unlabelled).warnings
    assert "skip connections" in warning and "--arch file.py:Class" in warning


def test_a_plain_layer_is_not_taken_for_a_shortcut():
    block = nn.ModuleDict({"a": Conv2d(4, 4, 3), "b": Conv2d(4, 4, 1), "c": Conv2d(4, 8, 1)})
    network = nn.ModuleDict({"stem": Conv2d(1, 4, 3), "skip_block": block})
    stages = chain(layers_of(network.state_dict()))
    assert len(stages) == 4 and not any(stage.shortcut for stage in stages)
