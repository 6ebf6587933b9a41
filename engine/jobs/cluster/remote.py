"""What runs on a cluster's workers. They never see the project."""

import io
import threading
from contextlib import closing
from dataclasses import dataclass, field

import torch
from distributed import Status, Worker, WorkerPlugin, get_worker
from torch import Tensor

from fissure.engine.core.devices import (
    CPU,
    choose_device,
    device_fault,
    device_name,
    keep_freed_memory,
    set_threads,
)
from fissure.engine.core.errors import ClusterError
from fissure.engine.core.version import VERSION
from fissure.engine.jobs.cluster.packing import unpack
from fissure.engine.jobs.sharding import PerImage, Shard, ShardComputer
from fissure.engine.results.columns import Columns


class Broadcast(WorkerPlugin):
    """Bytes that the scheduler hands once to every worker, also to one that joins later."""

    def __init__(self, name: str, content: bytes) -> None:
        self.name, self.content = name, content


@dataclass(frozen=True)
class StageSpec:
    """A stage's work, by the names of its broadcasts."""

    work: str
    tensors: tuple[str, ...]
    version: str = VERSION
    threads: int | None = None  # given only to workers that Fissure started
    device: str | None = None  # likewise, and unless each is to take a GPU of its own


@dataclass
class _WorkerCache:
    """The stage that this process last worked on. Its model is shared, so one shard at a time."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    ready: tuple[str, PerImage, ShardComputer, str] | None = None


_cache = _WorkerCache()


def compute(spec: StageSpec, shard: Shard) -> tuple[Columns, str] | None:
    """The findings, and the device's name. None if the run is stopped or the worker is ending."""
    if spec.version != VERSION:
        raise ClusterError(
            f"A worker has Fissure {VERSION}, and this computer {spec.version}.",
            "Install the same version on both.",
        )
    worker = get_worker()
    if worker.status in (Status.closing, Status.closed):  # it has dropped the broadcasts
        return None
    with _cache.lock:
        if _cache.ready is None or _cache.ready[0] != spec.work:
            _cache.ready = None  # its memory is needed for the next
            _cache.ready = _prepare(worker, spec)
        _, work, computer, device = _cache.ready
        with closing(computer.compute(work, shard)) as steps:
            while spec.work in worker.plugins:
                try:
                    next(steps)
                except StopIteration as end:
                    return end.value, device
    return None


def _prepare(worker: Worker, spec: StageSpec) -> tuple[str, PerImage, ShardComputer, str]:
    def opened(name: str) -> bytes:
        broadcast = worker.plugins[name]
        assert isinstance(broadcast, Broadcast)
        return broadcast.content

    keep_freed_memory()
    if spec.threads:
        set_threads(spec.threads)
    # Workers that share a computer are numbered, and take a GPU each.
    gpus = torch.cuda.device_count()
    numbered = gpus and isinstance(worker.name, int)
    device = choose_device(spec.device or (f"cuda:{worker.name % gpus}" if numbered else None))
    device = CPU if device_fault(device) else device
    tensors: dict[str, Tensor] = {}
    for name in spec.tensors:
        tensors |= torch.load(io.BytesIO(opened(name)), weights_only=True)
    work = unpack(opened(spec.work), tensors, device)
    return spec.work, work, ShardComputer(device), device_name(device)
