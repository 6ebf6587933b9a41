"""Images are read and stored beside a GPU's computing, and stay on it."""

import threading
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch

from fissure.engine.core.progress import finish
from fissure.engine.data.imageset import ImageSet, PixelSource
from fissure.engine.jobs.context import Job
from fissure.engine.jobs.device_images import DeviceImages
from tests.engine.methods.attacks.harness import small_case
from tests.pretend_gpu import PretendGpu

PIXELS = np.arange(256, dtype=np.uint8).reshape(16, 1, 4, 4)
PATIENCE = 30


def images_of(read):
    rows = np.arange(16)
    return ImageSet("images", "1", PixelSource("memory", (1, 4, 4), read), rows, rows, rows)


@pytest.mark.parametrize(("memory", "reads"), [(2**20, 7), (0, 10)])
def test_an_image_travels_once_if_there_is_room(memory, reads):
    read = []
    images = images_of(lambda rows: read.extend(rows) or PIXELS[rows])
    with PretendGpu(memory=memory) as gpu:
        held = DeviceImages(gpu.device)
        for rows in ([3, 1], [1, 15, 15, 0], [9, 3, 8, 7]):
            found = held.pixels(images.take(np.array(rows))).cpu()
            assert torch.equal(found, torch.from_numpy(PIXELS[rows]) / 255)
    assert len(read) == reads and gpu.bytes_sent == 16 * reads


def stage_on(gpu, work, read=lambda bank, rows: bank.read(rows)):
    case = small_case(9)
    job = Job(case.project, case.project.run_info(case.start("fgsm")), gpu.device)
    bank = job.seeds.bank
    images = replace(job.seeds, bank=replace(bank, read=lambda rows: read(bank, rows)))
    return job, job.per_image("stage", images, work, shard_size=3)


def brightness(batch):
    yield None
    return {"brightness": batch.images.mean((1, 2, 3))}


def test_the_next_shard_is_read_and_the_last_stored_while_one_is_computed(monkeypatch):
    """All three must be at work at once to pass the barrier."""
    together = threading.Barrier(3, timeout=PATIENCE)

    def read(bank, rows):
        if rows[0] == 6:
            together.wait()
        return bank.read(rows)

    def work(batch):
        if next(shards) == 1:
            together.wait()
        return (yield from brightness(batch))

    def commit(records):
        if any(key.endswith("shards/000000000") for key in records):
            together.wait()
        stored(records)

    shards = iter(range(3))
    with PretendGpu() as gpu:
        job, stage = stage_on(gpu, work, read)
        stored = job.workspace.records.commit
        monkeypatch.setattr(job.workspace.records, "commit", commit)
        found = finish(stage)
    np.testing.assert_allclose(found["brightness"], job.seeds.images().mean((1, 2, 3)), 1e-5)


def test_stopping_keeps_what_was_computed_and_a_failure_to_store_is_raised(monkeypatch):
    with PretendGpu() as gpu:
        job, stage = stage_on(gpu, brightness)
        with closing(stage):
            next(step for step in stage if step.fraction > 0.3)
        assert len(job.stage("stage")) == 3
        job, stage = stage_on(gpu, brightness)
        next(stage)
        monkeypatch.setattr(job.workspace.records, "commit", lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            finish(stage)
