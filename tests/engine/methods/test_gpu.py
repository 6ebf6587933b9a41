"""A GPU's results against the CPU's. FISSURE_TEST_DEVICE=cpu rehearses these without one."""

import os

import numpy as np
import pytest
import torch

from fissure.engine.catalogue import method_named
from fissure.engine.core.devices import choose_device
from fissure.engine.jobs.method import Step
from fissure.engine.jobs.run_info import SetRef
from tests.every_method import METHODS, Everything

pytestmark = pytest.mark.gpu

# Most others draw from generators, of which each kind of device has its own.
DETERMINED = {
    "accuracy": ("prediction", "confidence"),
    "fgsm": ("success", "distance"),
    "bim": ("success", "distance"),
    "pgd": ("success", "distance"),
    "apgd": ("success",),
    "deepfool": ("success", "distance"),
    "prioritise": ("source", "ranking_score"),
    "feature-squeezing": ("score",),
}


@pytest.fixture(scope="module")
def gpu():
    named = os.environ.get("FISSURE_TEST_DEVICE")
    if (device := choose_device(named)).type == "cpu" and not named:
        pytest.skip("needs a GPU")
    return device


@pytest.fixture(scope="module")
def pair(gpu):
    """Two projects, so that neither device takes over the other's calibrations."""
    return Everything(), Everything()


def sets_of(project, run):
    refs = [SetRef(shown.key) for shown in project.result(run).sets]
    return [(project.stage_images(ref), project.stage_model(ref)) for ref in refs]


@pytest.mark.parametrize("name", METHODS)
def test_the_gpu_agrees_with_the_cpu(name, gpu, pair):
    here, there = (everything.project for everything in pair)
    runs = pair[0].run(name), pair[1].run(name, gpu)
    on_cpu, on_gpu = here.result(runs[0]).summary, there.result(runs[1]).summary
    for key in (key for key in on_cpu.keys() & on_gpu.keys() if key.endswith("_interval")):
        if on_cpu[key] and on_gpu[key]:
            assert on_cpu[key][0] <= on_gpu[key][1] and on_gpu[key][0] <= on_cpu[key][1], key
    for column in DETERMINED.get(name, ()):
        expected, found = (
            sets_of(p, run)[-1][0][column] * 1.0 for p, run in zip((here, there), runs, strict=True)
        )
        np.testing.assert_allclose(found, expected, rtol=0.02, atol=1e-4)
    if method_named(name).step in (Step.ATTACK, Step.GENERATE):
        for images, model in sets_of(there, runs[1]):
            if len(claimed := images.take(np.flatnonzero(images.columns.get("success", [])))):
                answers = there.load_model(model).logits(torch.from_numpy(claimed.images()))
                assert (answers.argmax(1).numpy() != claimed.labels).all()
    assert there.run_info(runs[1]).complete


def test_running_out_of_memory_loses_nothing(gpu, pair, monkeypatch):
    """A real failure of the allocator, in any batch of more than two images."""
    from fissure.engine.methods.attacks import fgsm

    def greedy(judge, rows, images):
        batches.append(len(rows))
        if len(rows) > 2:
            torch.empty(2**50, dtype=torch.uint8, device=gpu)
        return loss_gradient(judge, rows, images)

    everything, loss_gradient, batches = pair[1], fgsm.loss_gradient, []
    whole = sets_of(everything.project, everything.run("fgsm", gpu))[0][0]
    monkeypatch.setattr(fgsm, "loss_gradient", greedy)
    halved = sets_of(everything.project, everything.run("fgsm", gpu))[0][0]
    assert batches[0] > 2 >= batches[-1]
    assert halved.source.tolist() == whole.source.tolist()
    assert halved["success"].tolist() == whole["success"].tolist()
