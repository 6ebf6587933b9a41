"""Free memory decides the size of a batch, so it must decide nothing else."""

import pytest
from torch import nn
from torch.nn import functional as F

import fissure
from fissure.engine.models.classifier import Classifier
from tests.engine.core.test_oom import fits_only
from tests.every_method import METHODS, Everything, small_settings
from tests.stored_results import assert_alike, stored
from tests.support import demo_network, plain

# These have no random numbers or samples but those of the methods that they run, and are slow.
_MADE_OF_OTHERS = (
    "audit",
    "compare-versions",
    "harden",
    "plan",
    "reproduce",
    "retrain-groups",
    "robot",
)


@pytest.fixture(scope="module")
def pair():
    """Two projects, so that neither run takes over the other's calibrations."""
    return Everything(), Everything()


@pytest.fixture(autouse=True)
def exact_layers(monkeypatch):
    """Single precision rounds differently in a batch of another size, and training magnifies it."""

    def in_double(layer):
        def run(values, weight, bias=None, *settings, **named):
            bias = None if bias is None else bias.double()
            return layer(values.double(), weight.double(), bias, *settings, **named).to(
                values.dtype
            )

        return run

    for name in ("conv2d", "linear"):
        monkeypatch.setattr(F, name, in_double(getattr(F, name)))


def outcome(everything, name):
    return stored(everything.project, everything.run(name))


@pytest.mark.parametrize("name", [name for name in METHODS if name not in _MADE_OF_OTHERS])
def test_smaller_batches_change_no_result(name, pair, monkeypatch):
    expected = outcome(pair[0], name)
    monkeypatch.setattr(Classifier, "batch_size", 4)
    assert_alike(outcome(pair[1], name), expected)


@pytest.mark.parametrize("name", ["worst-case", "uncertainty", "patch", "kuk", "fol-fuzz"])
def test_running_out_of_memory_changes_no_result(name, pair, monkeypatch):
    expected = outcome(pair[0], name)
    fits_only(monkeypatch, 4)
    assert_alike(outcome(pair[1], name), expected)


class Signs(nn.Module):
    def __init__(self):
        super().__init__()
        self.network = demo_network()

    def forward(self, images):
        return self.network[-1](self.network[:-2](images).sign())


@pytest.mark.parametrize(
    ("name", "size"), [("pgd", "batch_size"), ("feature-squeezing", "pool_unit")]
)
def test_the_gradient_through_a_jump_does_not_depend_on_the_batch(name, size, digits, monkeypatch):
    def attacked():
        data = fissure.load_data(digits[0][:40], digits[1][:40])
        settings = small_settings(name) | ({"knowing_images": 6} if size == "pool_unit" else {})
        run = fissure.run(name, plain(Signs()), data, limit=6, **settings)
        return stored(run._project, run.id)

    expected = attacked()
    monkeypatch.setattr(Classifier, size, 4)
    assert_alike(attacked(), expected)
