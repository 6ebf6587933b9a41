"""Choosing a device, going on without one that fails, and sharing it between threads."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import fissure
from fissure import resources
from fissure.engine.app.window.device_choice import DeviceChoice
from fissure.engine.app.window.session import ProjectSession
from fissure.engine.core import devices
from fissure.engine.core.errors import UserError
from fissure.engine.core.precision import precision_restored
from fissure.engine.core.progress import finish
from fissure.engine.jobs import runner
from fissure.engine.models.network import Network
from fissure.engine.models.probe import model_fault
from tests.engine.methods.attacks.harness import classifier, small_case
from tests.pretend_gpu import NAME, PretendGpu

MPS = torch.device("mps")


@pytest.mark.parametrize(
    ("lacks", "reason"),
    [("conv2d", "was not made for that card"), ("linear", "stops with an error there")],
)
def test_the_cpu_takes_over_and_says_why(lacks, reason, command, digits_file, tmp_path):
    words = ("run", "fgsm", "--model", resources.DEMO_MODEL, "--data", digits_file, "--limit", 8)
    with PretendGpu(lacks=[lacks]):
        outcome = command(*words, "--project", tmp_path / "p.h5")
    assert outcome.status == 0
    printed = " ".join(outcome.out.split())
    assert "The CPU was used in place of the GPU" in printed and reason in printed
    assert "of 8" in printed


class Faulty(nn.Module):
    def __init__(self, on_gpu):
        super().__init__()
        self.on_gpu = on_gpu

    def forward(self, images):
        scores = images.flatten(1)[:, :2]
        return scores if images.device.type == "cpu" else self.on_gpu(scores)


def raising(error):
    def fail(_):
        raise error

    return fail


def no_backward(scores):
    if scores.requires_grad:
        scores.register_hook(raising(NotImplementedError("no such kernel")))
    return scores


@pytest.mark.parametrize(
    ("on_gpu", "fault"),
    [
        (lambda scores: scores * 1.0001, ""),
        (lambda scores: scores * 2, "model gives other scores there"),
        (no_backward, "model stops with an error there: no such kernel"),
    ],
)
def test_a_model_is_tried_forward_and_backward(on_gpu, fault):
    with PretendGpu() as gpu:
        assert model_fault(classifier(Faulty(on_gpu), (1, 2, 2), 2), gpu.device) == fault


def test_a_gpu_that_was_full_is_tried_again():
    model = classifier(Faulty(raising(torch.OutOfMemoryError())), (1, 2, 2), 2)
    with PretendGpu() as gpu:
        assert "free memory" in model_fault(model, gpu.device)
        model.network.on_gpu = lambda scores: scores
        assert model_fault(model, gpu.device) == ""


@pytest.mark.parametrize(
    "mistake",
    [
        lambda there: there + torch.ones(2),
        lambda there: torch.ones(2)[there.long()],
        lambda there: there.numpy(),
        lambda there: there.double(),
        lambda there: torch.rand(2, device=there.device, generator=torch.Generator()),
    ],
)
def test_the_pretended_gpu_refuses_what_a_real_one_would(mistake):
    with PretendGpu("mps") as gpu, pytest.raises(RuntimeError):
        mistake(torch.ones(2).to(gpu.device) * 1)
    assert len(gpu.faults) == 1


def test_only_a_device_that_is_there_can_be_named():
    with PretendGpu():
        assert devices.choose_device().type == devices.choose_device("cuda:0").type == "cuda"
        for name in ("cuda:1", "mps", "meta"):
            with pytest.raises(UserError, match="not available"):
                devices.choose_device(name)


@pytest.mark.parametrize(
    "message",
    [
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "MPS backend out of memory (MPS allocated: 9.00 GB)",
    ],
)
def test_each_library_has_its_own_words_for_a_lack_of_memory(message):
    assert devices.is_out_of_memory(RuntimeError(message))
    assert not devices.is_out_of_memory(RuntimeError("cuDNN error: CUDNN_STATUS_BAD_PARAM"))


def test_a_run_has_full_precision_and_the_caller_gets_its_own_back(monkeypatch, digits_file):
    cudnn, forward, seen = torch.backends.cudnn, Network.forward, set()

    def settings():
        operations = (cudnn.conv, torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)
        return (*(one.fp32_precision for one in operations), cudnn.benchmark)

    def watched(self, images, *rest, **more):
        seen.update([settings()] if images.requires_grad else [])
        return forward(self, images, *rest, **more)

    monkeypatch.setattr(Network, "forward", watched)
    before = settings()
    with precision_restored():
        cudnn.benchmark = True
        torch.set_float32_matmul_precision("high")
        fissure.run("fgsm", resources.DEMO_MODEL, digits_file, limit=4)
        assert seen == {("ieee", "ieee", "ieee", False)}
        assert settings()[1:] == ("tf32", "tf32", True)
        assert torch.get_float32_matmul_precision() == "high"
    assert settings() == before


def test_apples_gpu_is_held_for_each_step_of_a_run_and_free_between():
    def is_free():
        with ThreadPoolExecutor(1) as other:
            return other.submit(try_turn).result()

    def try_turn():
        if free := devices.turn_on(MPS).acquire(blocking=False):
            devices.turn_on(MPS).release()
        return free

    case, within, between = small_case(), set(), set()
    run = case.start("pgd", steps=2)
    case.network.register_forward_hook(lambda *_: within.add(is_free()))
    with PretendGpu("mps"):
        finish(runner.execute(case.project, run, MPS), lambda _: between.add(is_free()))
    assert (within, between) == ({False}, {True})
    assert ProjectSession(MPS).device == devices.CPU  # which the window's other threads get


def test_the_windows_choice_is_remembered_and_a_broken_gpu_is_explained():
    with PretendGpu():
        assert DeviceChoice().view().chosen.name == NAME
        DeviceChoice().choose("cpu")
        assert DeviceChoice().device == devices.CPU
        DeviceChoice().choose("cuda:0")
    with PretendGpu(lacks=["conv2d"]):
        view = DeviceChoice().view()
    assert view.chosen.name == "CPU" and "not made for that card" in view.options[0].fault
