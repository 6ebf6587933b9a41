"""One shard of a per-image job: the unit that is stored, resumed, and sent to other machines."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol, Self

import numpy as np
import torch
from torch import Tensor

from fissure.engine.core.devices import is_gpu, keyed_seed
from fissure.engine.core.draws import ImageDraws
from fissure.engine.core.oom import BatchLimit, shrinking
from fissure.engine.core.progress import Steps, Work
from fissure.engine.data.imageset import ImageSet
from fissure.engine.data.pixels import compact
from fissure.engine.jobs.device_images import labels_on, pixels_on, read_pixels
from fissure.engine.results.columns import Columns


@dataclass(frozen=True)
class Batch:
    images: Tensor
    labels: Tensor
    draws: ImageDraws  # keyed by seed, stage and image: the same after a resume
    columns: Columns


# Columns, one row for each image. "images" holds new pixels. A method that makes fewer or more
# rows than it was given says in "row" which image of the batch each came from.
Findings = Mapping[str, Tensor | np.ndarray]
PerImage = Callable[[Batch], Steps[Findings]]


@dataclass(frozen=True)
class Shard:
    images: ImageSet
    seed: int
    stage: str
    start: int  # its first row in the stage
    is_pool: bool = False  # its images affect each other's results
    pixels: np.ndarray | None = None  # if they have been read already


class Cluster(Protocol):
    """Other processes that can compute shards."""

    devices: set[str]  # the names of those that have computed some

    def spread(
        self,
        work: PerImage,
        device: torch.device,
        shards: Iterator[Shard],
        store: Callable[[Shard, Columns], float],
    ) -> Work[bool]:
        """Stores each shard's findings, in order. `store` gives the fraction that is done.

        False, with nothing done, if `work` cannot leave this process.
        """


class ShardComputer:
    """Computes shards on one device, in smaller batches once memory has run out."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._limit = BatchLimit(2**30)

    def compute(self, work: PerImage, shard: Shard) -> Steps[Columns]:
        return compacted((yield from self.find(work, shard)))

    def find(self, work: PerImage, shard: Shard) -> Steps[Columns]:
        """As `compute`, but new images are left as floats."""
        device, key = self._device, (shard.seed, shard.stage)

        def find_rows(rows: slice) -> Steps[Columns]:
            part, start = shard.images.take(rows), shard.start + rows.start
            pixels = read_pixels(part) if shard.pixels is None else shard.pixels[rows]
            batch = Batch(
                pixels_on(pixels, device),
                labels_on(part, device),
                ImageDraws(keyed_seed(*key), range(start, start + len(part)), device),
                part.columns,
            )
            return stored_form(part, (yield from work(batch)))

        def find_pool(rows: slice) -> Steps[Columns]:
            """Its passes shrink first. It is split only if not even one image fits beside it."""
            return shrinking(partial(find_rows, rows))

        find = find_pool if shard.is_pool else find_rows
        parts = yield from self._limit.each(len(shard.images), find)
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


class Conveyor:
    """Reads the next shard and stores the last one while a GPU computes. A CPU has no core to
    spare, so there each is done in its turn. Leaving waits until all that was found is stored."""

    def __init__(self, device: torch.device) -> None:
        self._threads = ThreadPoolExecutor(2, "conveyor") if is_gpu(device) else None
        self._storing: Future[object] | None = None

    def read_ahead(self, shards: Iterator[Shard]) -> Iterator[Shard]:
        if self._threads is None:
            yield from shards
            return
        reading = None
        for shard in shards:
            ready = reading and reading.result()
            reading = self._threads.submit(_with_pixels, shard)
            if ready:
                yield ready
        if reading:
            yield reading.result()

    def store(self, commit: Callable[[], object]) -> None:
        if self._threads is None:
            commit()
            return
        self._wait()  # so shards are stored in order, and none after one that failed
        self._storing = self._threads.submit(commit)

    def _wait(self) -> None:
        storing, self._storing = self._storing, None
        if storing:
            storing.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._threads:
            self._threads.shutdown()
            self._wait()


def _with_pixels(shard: Shard) -> Shard:
    return replace(shard, pixels=read_pixels(shard.images))


def compacted(found: Columns) -> Columns:
    if "images" not in found or found["images"].dtype == np.uint8:
        return found
    return found | {"images": compact(found["images"])}


def stored_form(given: ImageSet, findings: Findings) -> Columns:
    found = {
        k: v.detach().cpu().numpy() if isinstance(v, Tensor) else v for k, v in findings.items()
    }
    given = given.take(found.pop("row", np.arange(len(given))))
    identity = {"label": given.labels, "source": given.source}
    if "images" in found:
        return identity | found
    # The images are unchanged, so what was known about them still holds.
    return identity | {"position": given.positions} | given.columns | found
