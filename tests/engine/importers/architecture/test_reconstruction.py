import json
from functools import cache

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn import (
    AvgPool2d,
    BatchNorm2d,
    Conv2d,
    Flatten,
    Linear,
    MaxPool2d,
    ReLU,
    Sequential,
    Tanh,
)
from torch.nn import functional as F
from torch.nn.utils import prune

from fissure.engine.core.errors import UserError
from fissure.engine.importers.architecture.infer import candidates_for_weights
from fissure.engine.importers.pytorch.state_dict.reader import read_weights
from fissure.engine.models.info import ModelOptions, Preprocessing
from tests.engine.importers.architecture.support import (
    assert_same_function,
    first,
    pixels,
    recovered,
    sample_of,
    trained,
)
from tests.support import demo_network


@pytest.fixture(scope="module")
def images(digits):
    return pixels(digits[0])


@pytest.fixture(scope="module")
def sample(images, digits):
    return sample_of(images, digits[1])


def lenet(activation, pool):
    return Sequential(
        *(Conv2d(1, 6, 5, padding=2), activation(), pool(2)),
        *(Conv2d(6, 16, 5), activation(), pool(2), Flatten()),
        *(Linear(400, 120), activation(), Linear(120, 84), activation(), Linear(84, 10)),
    )


NETWORKS = {
    "GroupNorm": lambda: Sequential(
        *(Conv2d(1, 8, 5), nn.GroupNorm(4, 8), ReLU(), MaxPool2d(4), Flatten(), Linear(288, 10))
    ),
    "LeNet with tanh and average pooling": lambda: lenet(Tanh, AvgPool2d),
    "strides in place of pools": lambda: Sequential(
        *(Conv2d(1, 6, 4, 2, 1), ReLU(), Conv2d(6, 8, 4, 2, 1), ReLU(), Flatten(), Linear(392, 10))
    ),
    "BatchNorm after the activation, and a global pool": lambda: Sequential(
        *(Conv2d(1, 8, 3), ReLU(), BatchNorm2d(8), MaxPool2d(2)),
        *(Conv2d(8, 16, 3), ReLU(), BatchNorm2d(16), MaxPool2d(2)),
        *(Conv2d(16, 16, 3), ReLU(), BatchNorm2d(16)),
        *(nn.AdaptiveAvgPool2d(1), Flatten(), Linear(16, 10)),
    ),
    "sigmoid MLP": lambda: Sequential(Flatten(), Linear(784, 32), nn.Sigmoid(), Linear(32, 10)),
    "MLP with BatchNorm and PReLU": lambda: Sequential(
        *(Flatten(), Linear(784, 32), nn.BatchNorm1d(32), nn.PReLU(32), Linear(32, 10))
    ),
}


@pytest.mark.parametrize("kind", NETWORKS)
def test_the_true_network_is_found_from_shapes_and_images_alone(kind, sample, images):
    network = trained(NETWORKS[kind])
    tensors = {f"layer{key}": value for key, value in network.state_dict().items()}
    candidate = recovered(tensors, sample)
    assert_same_function(candidate, network, images)
    assert "reconstructed" in candidate.assumed["architecture"]


class Coursework(nn.Module):
    """Declared in another order than it runs in, with a layer that is never used."""

    def __init__(self):
        super().__init__()
        self.out, self.hidden, self.spare = Linear(24, 10), Linear(150, 24), Linear(50, 7)
        self.conv1, self.conv2 = Conv2d(1, 6, 3), Conv2d(6, 6, 3)
        self.bn1, self.bn2 = BatchNorm2d(6), BatchNorm2d(6)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.bn1(self.conv1(x))), 2)
        x = F.max_pool2d(F.relu(self.bn2(self.conv2(x))), 2)
        return self.out(F.relu(self.hidden(x.flatten(1))))


def standardised(images):
    return (images - 0.1307) / 0.3081


@cache
def coursework():
    return trained(Coursework, standardised)


@pytest.mark.parametrize("save", [torch.save, safetensors.torch.save_file])
def test_order_comes_from_the_shapes_and_names_are_kept(save, sample, images, tmp_path):
    tensors = {f"module.{k}": v.contiguous() for k, v in coursework().state_dict().items()}
    save(tensors, tmp_path / "weights")
    candidate = first(read_weights(tmp_path / "weights", ModelOptions()).candidates(sample))
    assert_same_function(candidate, coursework(), standardised(images))
    assert candidate.assumed["architecture"].endswith(
        "28×28 grey input, conv 3×3/6, BatchNorm, ReLU, max-pool 2, conv 3×3/6, BatchNorm, ReLU, "
        "max-pool 2, flatten, dense 24, ReLU, dense 10. The file's other layers fit nowhere, and "
        "were left out: module.spare."
    )
    for node in candidate.network.nodes():
        assert node.origins.keys() == node.tensors.keys()
        for part, origin in node.origins.items():
            assert torch.equal(node.tensors[part], tensors[origin])


def test_classes_in_another_order_than_the_outputs_do_not_mislead(images, digits):
    shuffled = np.random.default_rng(0).permutation(10)[digits[1]]
    sample = sample_of(images, shuffled, names=tuple("abcdefghij"))
    candidate = recovered(coursework().state_dict(), sample)
    assert_same_function(candidate, coursework(), standardised(images))


def test_without_labels_the_usual_form_is_taken_and_that_is_said(images):
    sample = sample_of(images[:64], [0] * 64, labelled=False)
    candidate = recovered(coursework().state_dict(), sample)
    assert_same_function(candidate, coursework(), standardised(images))
    assert "most usual" in candidate.assumed["architecture"]


def test_normalisation_kept_in_the_file_is_used(sample):
    buffers = {"norm.mean": torch.tensor([0.1307]), "norm.std": torch.tensor([0.3081])}
    candidate = recovered(buffers | coursework().state_dict(), sample.head(64))
    assert candidate.preprocessing == Preprocessing(1, (0.1307,), (0.3081,))


def test_a_pickled_module_gives_settings_that_no_search_would_find(sample, images, tmp_path):
    network = trained(
        lambda: Sequential(
            *(Conv2d(1, 4, 3, padding=3, dilation=2), BatchNorm2d(4, eps=0.01)),
            *(nn.LeakyReLU(0.07), AvgPool2d(5, 4, 1), nn.Dropout2d(0.1)),
            *(Flatten(), Linear(196, 16), nn.Softplus(), nn.Dropout(0.3), Linear(16, 10)),
        ),
        steps=100,
    )
    torch.save(network, tmp_path / "whole.pt")
    candidate = first(read_weights(tmp_path / "whole.pt", ModelOptions()).candidates(sample))
    assert_same_function(candidate, network, images)
    dropouts = [node.args for node in candidate.network.nodes() if node.op == "Dropout"]
    assert [(d["p"], d["channelwise"]) for d in dropouts] == [(0.1, True), (0.3, False)]


class AsKeras(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.dense = Conv2d(1, 6, 3, 2), BatchNorm2d(6, 1e-3), Linear(294, 10)

    def forward(self, x):
        x = self.norm(F.relu(self.conv(F.pad(x, (0, 1, 0, 1)))))
        return self.dense(F.max_pool2d(x, 2).permute(0, 2, 3, 1).flatten(1))


@pytest.mark.parametrize("kinds", [(), ("conv", "batchnorm", "maxpool", "flatten", "dense")])
def test_keras_pads_normalises_and_flattens_in_its_own_way(kinds, sample, images):
    network = trained(AsKeras)
    candidate = recovered(network.state_dict(), sample, keras=True, layer_kinds=kinds)
    assert_same_function(candidate, network, images)


def test_tensors_laid_out_as_other_frameworks_have_them(sample, images):
    orders = {4: (0, 2, 3, 1), 2: (1, 0), 1: (0,)}
    tensors = {k: t.permute(orders[t.ndim]) for k, t in demo_network().state_dict().items()}
    assert_same_function(recovered(tensors, sample, "lenet5"), demo_network(), images)


def test_a_pruned_network_is_its_masked_weights(sample, images):
    network = demo_network()
    prune.l1_unstructured(network[7], "weight", 0.5)
    assert_same_function(recovered(network.state_dict(), sample, "lenet5"), network, images)


def test_a_true_lenet_is_named_and_is_assumed_unless_the_user_named_it(sample):
    tensors = demo_network().state_dict()
    found, named = recovered(tensors, sample), recovered(tensors, sample, "lenet5")
    assert found.architecture == named.architecture == "lenet5"
    assert "LeNet-5" in found.assumed["architecture"] and not named.assumed


def test_images_made_to_fool_the_network_do_not_select_another(images, digits):
    network, clean, labels = demo_network(), images[:40], torch.from_numpy(digits[1][:40])
    attacked = clean.clone()
    for _ in range(20):
        loss = F.cross_entropy(network(attacked.requires_grad_()), labels)
        step = attacked.detach() + 0.03 * torch.autograd.grad(loss, attacked)[0].sign()
        attacked = step.clamp(clean - 0.3, clean + 0.3).clamp(0, 1)
    assert (network(attacked).argmax(1) != labels).all()
    candidate = recovered(network.state_dict(), sample_of(attacked, labels.numpy()))
    assert candidate.architecture == "lenet5"


def test_the_search_offers_places_to_stop_and_leaves_the_global_generator_alone(sample):
    tensors = demo_network().state_dict()
    before = torch.get_rng_state()
    with torch.device("meta"):
        steps = list(candidates_for_weights("w", tensors, sample.head(40), ModelOptions()))
    assert steps.count(None) > 20 and steps[-1].architecture == "lenet5"
    assert torch.equal(torch.get_rng_state(), before)


def test_weights_that_fit_nothing_say_what_to_do(sample):
    with pytest.raises(UserError, match=r"--arch file\.py:Class"):
        recovered(Sequential(nn.LSTM(28, 8), Linear(8, 10)).state_dict(), sample)
    with pytest.raises(UserError, match="do not fit nin"):
        recovered(demo_network().state_dict(), sample, "nin")


@pytest.mark.parametrize("name", ["lenet_mnist_model.pth", "mnist_full_model.pth"])
def test_strangers_files_score_what_their_own_code_scores(name, real_data, command):
    folder = real_data / "wild-models"
    models = json.loads((folder / "manifest.json").read_text())["models"]
    expected = next(model["expected_accuracy"] for model in models if model["file"] == name)
    result = command.json("check", "--model", folder / name, "--data", real_data / "mnist")
    assert result["accuracy"] >= expected - 0.005
    assert "reconstructed" in result["assumed"][0]
