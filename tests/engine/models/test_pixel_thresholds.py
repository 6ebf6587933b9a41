"""Searches that follow gradients, on a linear model behind a band of greys.

Every pixel is black or white, so the true gradient is zero, and the best attack is known.
"""

import pytest
import torch
from msgspec.structs import replace
from torch import nn

from fissure.engine.core.progress import finish
from fissure.engine.methods.attacks.caveats import THROUGH_THRESHOLDS
from fissure.engine.methods.attacks.threat_model import ThreatModel
from fissure.engine.methods.attacks.transfer import survive_transfer
from fissure.engine.methods.coverage.neurons import Neurons
from fissure.engine.methods.detection.feature_squeezing import SqueezingParams, without_threshold
from fissure.engine.methods.detection.mutation.weights import FlatWeights
from fissure.engine.methods.training.band import can_hold
from fissure.engine.methods.uncertainty.mc_dropout import DropoutConfig, DropoutSampler
from fissure.engine.models.gradients import input_gradient
from fissure.engine.models.pixel_thresholds import thresholds_pixels, through_thresholds
from fissure.engine.results.blocks import Note
from tests.engine.methods.attacks.harness import Case, grid_images, linear
from tests.engine.methods.training.test_losses import graph_of
from tests.support import draws_for

SHAPE, LOW, HIGH, EPSILON = (1, 6, 6), 0.3, 0.7, 92 / 255
HEAD = linear(SHAPE, 2)
IMAGES = grid_images(40, SHAPE).round()
LABELS = HEAD(IMAGES).argmax(1)


def behind_band(between=nn.ReLU):
    first, second = nn.Conv2d(1, 2, 1), nn.Conv2d(2, 1, 1, bias=False)
    first.weight.data.fill_(1)
    first.bias.data = torch.tensor([-LOW, -HIGH])
    second.weight.data = torch.tensor([1.0, -1]).view(1, 2, 1, 1) / (HIGH - LOW)
    model = graph_of(nn.Sequential(first, between(), second, *HEAD), SHAPE, 2)
    model.info = replace(model.info, capabilities=("gradients", "layers"))
    return model


def truly_robust():
    """The score is monotone in each pixel, so the worst image is a corner of the box."""
    weight = HEAD[1].weight
    towards_wrong = (weight[1 - LABELS] - weight[LABELS]).sign().view_as(IMAGES)
    worst = (IMAGES + EPSILON * towards_wrong).clamp(0, 1)
    return HEAD(((worst - LOW) / (HIGH - LOW)).clamp(0, 1)).argmax(1) == LABELS


def attacked(name, **settings):
    case = Case(HEAD, IMAGES)
    case.project.model = behind_band()
    return case.run(name, **settings)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("fgsm", {}),
        ("bim", {}),
        ("pgd", {"steps": 10}),
        ("apgd", {"steps": 10}),
        ("autoattack", {"steps": 5, "queries": 1}),
        ("worst-case", {"effort": "quick"}),
    ],
)
def test_an_attack_breaks_every_image_that_can_be_broken(name, settings):
    outcome = attacked(name, epsilon=EPSILON, **settings)
    robust = truly_robust()
    assert 0.2 < robust.float().mean() < 0.8
    assert outcome["robust"].tolist() == robust.tolist()
    assert Note(THROUGH_THRESHOLDS) in outcome.blocks


def test_the_brief_attack_of_the_audit_does_so_too():
    threat_model, unchanged = ThreatModel("linf", EPSILON), torch.zeros_like(IMAGES)
    stood = finish(survive_transfer(behind_band(), IMAGES, LABELS, unchanged, threat_model))
    assert stood.tolist() == truly_robust().tolist()


def _squeezing(model):
    params = SqueezingParams(squeezers=("bit-depth",)).settled(model.info)
    return lambda images: without_threshold(model, params).surrogate_score(
        images, draws_for(images)
    )


@pytest.mark.parametrize(
    "reader",
    [
        lambda model: lambda images: Neurons(model).read(images).logits[:, 0],
        lambda model: DropoutSampler(model, DropoutConfig((3,), rate=0.5)).prefix,
        lambda model: FlatWeights(model, start=3).features,
        _squeezing,
    ],
    ids=["neurons", "dropout", "mutants", "squeezing"],
)
def test_what_generators_and_detectors_read_has_a_slope_at_every_pixel(reader):
    model, leaf = behind_band(), IMAGES.clone().requires_grad_()
    assert not input_gradient(model(leaf)[:, 0], leaf).any()
    assert input_gradient(reader(model)(leaf), leaf).all()


def test_the_answers_are_exact_and_no_gradient_depends_on_the_batch():
    model, leaf = behind_band(), grid_images(6, SHAPE).requires_grad_()
    view = through_thresholds(model)
    assert torch.equal(view(leaf), model(leaf))
    whole, alone = (
        input_gradient(view(leaf[rows])[:, 0], leaf) for rows in (slice(6), slice(5, 6))
    )
    torch.testing.assert_close(whole[5], alone[5])


def test_a_layer_that_only_rescales_is_left_alone():
    model = behind_band(nn.Identity)
    assert not thresholds_pixels(model)
    assert through_thresholds(model) is model


def test_no_second_band_goes_in_front_of_the_first():
    assert not can_hold(behind_band(), "added-layer")
