"""Measures how far along an attack is, and estimates how long work will take."""

import statistics
import time
from collections.abc import Callable
from contextlib import closing

import torch

from fissure.engine.core.progress import Progress, Work
from fissure.engine.data.imageset import ImageSet
from fissure.engine.jobs.context import Batch, Job, PerImage

_TRIAL_SECONDS, _LONGEST_TRIAL_SECONDS = 1.0, 4.0
_LEAST_FRACTION = 0.01  # assumed of a trial that ends before it reports any progress


class StepCounter:
    """Counts steps image by image, since a batch gets quicker as its images retire."""

    def __init__(self) -> None:
        self._spent = 0.0

    def after(self, spent: float, to_come: float) -> float:
        """Adds the steps just spent, and gives the fraction of all steps that is done."""
        self._spent += spent
        return self._spent / (self._spent + to_come) if to_come else 1.0


def seconds_per_pass(run: Callable[[], object], *, least: int = 2, most: int = 5) -> Work[float]:
    """Times `run`, which must wait for the device, and repeats it for about a second.

    The first pass also pays for loading kernels, so the result is the median of the others.
    """
    times: list[float] = []
    while len(times) < least or (len(times) < most and sum(times) <= _TRIAL_SECONDS):
        began = time.perf_counter()
        run()
        times.append(time.perf_counter() - began)
        yield Progress(0)
    return statistics.median_low(times[1:])


def trial_seconds(job: Job, work: PerImage, images: ImageSet | None = None) -> float:
    """The time that `work` needs for all the images, judged by how it starts on the first batch."""
    images = job.seeds if images is None else images
    first = images.head(job.model.batch_size)
    if not len(first):
        return 0.0
    batch = Batch(*job.tensors(first), job.draws(range(len(first)), "trial"), first.columns)
    _warm_up(job, batch)
    fraction, began = 0.0, time.perf_counter()
    with closing(work(batch)) as steps:
        for step in steps:
            fraction = max(fraction, step or 0.0)
            spent = time.perf_counter() - began
            if spent > (_TRIAL_SECONDS if fraction else _LONGEST_TRIAL_SECONDS):
                break
        else:
            fraction = 1.0
    spent = time.perf_counter() - began
    return spent / min(fraction or _LEAST_FRACTION, 1.0) * len(images) / len(first)


@torch.enable_grad()
def _warm_up(job: Job, batch: Batch) -> None:
    """A first pass pays for loading kernels, which would be multiplied along with the rest."""
    leaf = batch.images[:1].clone().requires_grad_("gradients" in job.info.capabilities)
    logits = job.model(leaf)
    if leaf.requires_grad and logits.requires_grad:
        torch.autograd.grad(logits.sum(), leaf, allow_unused=True)
