"""Choosing a device and its threads, and seeding random generators."""

import hashlib
import os
import threading
from collections.abc import Generator
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import TypeVar

import torch
from torch.nn import functional as F

from fissure.engine.core.errors import UserError, first_line

Step = TypeVar("Step")
T = TypeVar("T")

CPU = torch.device("cpu")
_OUT_OF_MEMORY = (
    *("out of memory", "can't allocate memory", "not enough memory"),
    *("ALLOC_FAILED", "ALLOCATION_FAILED"),  # cuBLAS and cuDNN 8; cuDNN 9 and cuRAND
    "Invalid buffer size",  # Apple's GPU
)
_mps_turn = threading.RLock()
_faults: dict[torch.device, str] = {}


def gpus() -> list[torch.device]:
    """Those that torch claims to have. `device_fault` says whether one works."""
    if torch.cuda.is_available():
        return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return [torch.device("mps")] if torch.backends.mps.is_available() else []


def is_gpu(device: torch.device) -> bool:
    return device.type in ("cuda", "mps")


def choose_device(name: str | None = None) -> torch.device:
    """A device that this computer has. A run goes on with the CPU if it turns out not to work."""
    kinds = [gpu.type for gpu in gpus()] if name != "cpu" else []
    if name in (None, "auto"):
        return torch.device(kinds[0]) if kinds else CPU
    try:
        device = torch.device(str(name))
    except RuntimeError:
        reason = "there is no such kind"
    else:
        if device.type == "cpu" or (device.index or 0) < kinds.count(device.type):
            return device
        reason = "PyTorch finds none" if is_gpu(device) else "not a kind that Fissure computes on"
    raise UserError(
        f"The device {name!r} is not available ({reason}).",
        "Use cpu, cuda, cuda:N or mps, or leave the choice to Fissure.",
    )


def device_fault(device: torch.device) -> str:
    """Why nothing can be computed on `device`; empty if it works.

    A card that is too old for this build of torch holds tensors, and fails only to run a kernel.
    """
    if device.type == "cpu":
        return ""
    if device not in _faults:
        try:
            with turn_on(device), torch.enable_grad():
                image = torch.ones(1, 1, 4, 4, device=device, requires_grad=True)
                made = F.conv2d(image, image.new_ones(1, 1, 2, 2))
                torch.autograd.grad((made @ made).sum(), image)[0].cpu()
            _faults[device] = ""
        except Exception as error:
            if is_out_of_memory(error):  # which may pass
                return "it has no memory free"
            old = "no kernel image" in str(error)
            _faults[device] = (
                "this build of PyTorch was not made for that card"
                if old
                else f"it fails the simplest sum: {first_line(error)}"
            )
    return _faults[device]


def device_name(device: torch.device) -> str:
    if device.type != "cuda":
        return "Apple GPU" if device.type == "mps" else "CPU"
    try:
        return torch.cuda.get_device_name(device)
    except RuntimeError:  # its driver is at fault
        return "NVIDIA GPU"


def free_memory(device: torch.device) -> int:
    """The bytes of a GPU that new tensors can take, counting those that torch holds in reserve."""
    if device.type == "mps":  # the rest of the computer shares it, so half is left alone
        share = torch.mps.recommended_max_memory() // 2
        return max(share - torch.mps.current_allocated_memory(), 0)
    spare = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + spare


def turn_on(device: torch.device) -> AbstractContextManager[object]:
    """Must be held while computing: two threads on Apple's GPU at once crash the process."""
    return _mps_turn if device.type == "mps" else nullcontext()


def taking_turns(work: Generator[Step, None, T], device: torch.device) -> Generator[Step, None, T]:
    """Does each step of `work` in a turn of its own, so that other threads get theirs between."""
    try:
        while True:
            with turn_on(device):
                try:
                    step = next(work)
                except StopIteration as end:
                    return end.value
            yield step
    finally:
        with turn_on(device):
            work.close()


def set_threads(count: int) -> None:
    torch.set_num_threads(count)


def free_cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


@cache
def keep_freed_memory() -> None:
    """glibc hands back to the system whatever is larger than the largest block yet freed.

    Faulting those pages in again on every pass can double its time, so free one large block.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")


def leave_a_core_free() -> None:
    """Torch slows several times over when its threads outnumber the free cores."""
    cores = free_cores()
    set_threads(min(torch.get_num_threads(), cores - 1 if cores > 2 else cores))


def keyed_seed(*key: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:7])


def keyed_generator(device: torch.device, *key: object) -> torch.Generator:
    """Return a generator seeded by `key`. Threads share torch's global one, so nothing uses it."""
    return torch.Generator(device).manual_seed(keyed_seed(*key))


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in _OUT_OF_MEMORY)
