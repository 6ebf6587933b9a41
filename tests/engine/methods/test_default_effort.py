"""Defaults keep within 100 passes. They are counted on a tiny network that poses as ResNet-18."""

import pytest
import torch

from fissure.engine.core.progress import finish
from fissure.engine.jobs import runner
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.network import Network
from fissure.engine.models.parts import Parts
from tests.engine.methods.attacks.harness import ATTACKS, CPU, fields, small_case
from tests.engine.methods.photo_models import photo_case

MOST_PASSES, PHOTOS = 100, 200
BACKWARD, LAST_BLOCK = 1.2, 0.13  # of ResNet-18's forward pass
# These go on for as long as an image stands, because their figure must hold.
UNBOUNDED = ("worst-case", "autoattack", "apgd")


def images_through(monkeypatch, kind, share=lambda *_, **__: 1):
    """A list that gets the cost of each call of `kind`, in forward passes of one image."""
    costs, forward = [], kind.forward

    def counted(self, images, *rest, **named):
        backward = BACKWARD * (torch.is_grad_enabled() and images.requires_grad)
        costs.append(len(images) * (1 + backward) * share(*rest, **named))
        return forward(self, images, *rest, **named)

    monkeypatch.setattr(kind, "forward", counted)
    return costs


@pytest.mark.parametrize("name", ATTACKS)
def test_an_attack(name, like_resnet18, monkeypatch):
    """One with a fixed budget meets images that it cannot break, which cost the most."""
    case, stands = small_case(count=60), name not in UNBOUNDED and name != "deepfool"
    if stands:
        case.network[1].bias.data[0] += 1000
        case = type(case)(case.network, case.images)
    costs = images_through(monkeypatch, Classifier)
    for mode in ("fixed",) if name in ("pgd", "bim") else fields(name)["mode"].choices:
        costs.clear()
        outcome = case.run(name, mode=mode, **{} if stands else {"epsilon": 1})
        assert outcome["robust"].all() == stands
        assert 1 < sum(costs) / len(case.images) < MOST_PASSES


@pytest.mark.parametrize("name", ["mutation-detect", "combined-detect", "prioritise-evaluation"])
def test_another_method(name, like_resnet18, monkeypatch):
    case = photo_case("residual", PHOTOS)

    def share(start=0, *_, **__):
        return 0 if start >= head else LAST_BLOCK if start else 1

    head = Parts.of(case.model).head - 2  # only pooling lies between
    costs = images_through(monkeypatch, Network, share)
    finish(runner.execute(case.project, case.start(name), CPU))
    assert 1 < sum(costs) / PHOTOS < MOST_PASSES
