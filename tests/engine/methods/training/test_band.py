"""The band of greys, against clipping written out in plain PyTorch."""

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load
from torch import nn

import fissure
from fissure import UserError
from fissure.engine.exporters.safetensors import to_safetensors
from fissure.engine.methods.attacks.threat_model import ThreatModel
from fissure.engine.methods.training.adversarial_losses import AdversarialConfig
from fissure.engine.methods.training.band import band_for, banded, can_hold
from fissure.engine.methods.training.band_training import BandTraining
from fissure.engine.models.optimise.network import optimised
from fissure.engine.models.pixel_thresholds import thresholds_pixels
from fissure.engine.results.blocks import Note
from tests.engine.methods.attacks.harness import grid_images, linear, seeded
from tests.engine.methods.training.bench import BRIEF, Bench
from tests.engine.methods.training.test_losses import graph_of
from tests.support import demo_network, plain

LOW, HIGH = band_for(0.3)
PLACEMENTS = ["first-layer", "added-layer"]


def colour_network(pool=nn.MaxPool2d):
    torch.manual_seed(0)
    front = nn.Conv2d(3, 7, 3, padding=1), pool(2), nn.ReLU()
    return nn.Sequential(*front, nn.Conv2d(7, 2, 3, padding=1, bias=False), *linear((2, 4, 4), 10))


def test_an_added_layer_gives_the_original_the_stretched_band():
    network, images = colour_network(), grid_images(4, (3, 8, 8))
    student = banded(graph_of(network, (3, 8, 8)), "added-layer", 0.3, images)
    expected = network(((images - LOW) / (HIGH - LOW)).clamp(0, 1))
    torch.testing.assert_close(student.model(images), expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("build", "shape"), [(demo_network, (1, 28, 28)), (colour_network, (3, 8, 8))]
)
def test_the_first_layer_holds_it_in_the_originals_own_code(build, shape):
    model, images = graph_of(build(), shape), grid_images(4, shape)
    student = banded(model, "first-layer", 0.3, images)
    student.finish(model)
    (network := build()).load_state_dict(load(to_safetensors(model)[0]))
    for given in (images, images.clamp(LOW, HIGH)):
        torch.testing.assert_close(network(given), student.model(images), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("pool", "holds"), [(nn.MaxPool2d, True), (nn.AvgPool2d, False)])
def test_a_first_layer_that_averages_before_its_threshold_cannot_hold_it(pool, holds):
    assert can_hold(graph_of(colour_network(pool), (3, 8, 8)), "first-layer") == holds


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_the_box_holds_whatever_an_attacker_can_do(placement):
    clean, threat_model = grid_images(6, (1, 28, 28)), ThreatModel("linf", 0.3, quantize=False)
    student = banded(graph_of(demo_network()), placement, 0.3, clean)
    training = BandTraining(AdversarialConfig(), threat_model, student.model, student.start)
    low, high = training.box(clean, 0.3)
    changed = (clean + 0.3 * torch.randn(clean.shape, generator=seeded()).sign()).clamp(0, 1)
    reached = student.model.graph(changed, stop=student.start)
    assert (low - 1e-5 <= reached).all() and (reached <= high + 1e-5).all()
    torch.testing.assert_close(*training.box(clean.round(), 0.3))


@pytest.mark.parametrize(("band", "more_layers"), [(None, 0), ("added-layer", 3)])
def test_training_keeps_the_band_and_the_result_says_where_it_is(bench, band, more_layers):
    run = bench.run("adversarial-training", BRIEF | {"epsilon": 0.3, "attacked": 1, "band": band})
    old, new = bench.project.load_model(bench.inputs.model), bench.model(run)
    images = grid_images(4, (1, 28, 28))
    torch.testing.assert_close(new(images), new(images.clamp(LOW, HIGH)), atol=1e-4, rtol=1e-4)
    assert len(new.graph.layers) == len(old.graph.layers) + more_layers
    assert not torch.equal(new.graph.layers[-1].weight, old.graph.layers[-1].weight)
    notes = [b.text for b in bench.project.result(run).blocks if isinstance(b, Note)]
    assert any("larger than the original" in text for text in notes) == bool(more_layers)


def test_the_worst_case_attack_is_not_fooled_by_the_band(digits):
    """The plain gradient is zero outside the band. Inside it, one step shows what can be done."""
    clean, labels = torch.tensor(digits[0][:20]).view(-1, 1, 28, 28) / 255, digits[1][:20]
    model = graph_of(demo_network())
    banded(model, "added-layer", 0.3, clean).finish(model)
    low, high = ((clean + change).clamp(LOW, HIGH) for change in (-0.3, 0.3))
    middle = (((low + high) / 2 - LOW) / (HIGH - LOW)).requires_grad_()
    nn.functional.cross_entropy(demo_network()(middle), torch.tensor(labels).long()).backward()
    standing = model(torch.where(middle.grad > 0, high, low)).argmax(1).numpy() == labels
    network = nn.Sequential(*model.graph.layers[:3], *demo_network())
    settings = {"epsilon": 0.3, "quantize": False, "effort": "quick"}
    run = fissure.run(
        "worst-case", plain(network), fissure.load_data(digits[0][:20], labels), **settings
    )
    assert run.summary["robust_accuracy"] <= standing.mean() < 0.8


def test_a_network_without_convolutions_takes_it_only_in_front(digits):
    parts = ([part[rows] for part in digits] for rows in (slice(12), slice(200, 216)))
    bench = Bench(plain(linear((1, 28, 28), 10)), *parts)
    usual = bench.start("adversarial-training", {"epsilon": 0.3})
    assert bench.project.run_info(usual).params["band"] == "none"
    assert can_hold(bench.job(usual).model, "added-layer")
    with pytest.raises(UserError, match="cannot hold"):
        bench.start("adversarial-training", {"epsilon": 0.3, "band": "first-layer"})


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_the_attacks_recognise_it(placement):
    model = graph_of(demo_network())
    model.info = replace(model.info, capabilities=("gradients", "layers"))
    banded(model, placement, 0.3, grid_images(2, (1, 28, 28))).finish(model)
    assert thresholds_pixels(model)
    assert thresholds_pixels(optimised(model))
