"""Several attacks on one judge's images: how they query the model, and how near each has come."""

from contextlib import closing
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from fissure.engine.attacks.ensemble.losses import Loss
from fissure.engine.attacks.ensemble.rounding import see_through_rounding
from fissure.engine.attacks.gradients import gradient_of, tracked
from fissure.engine.attacks.judge import Judge
from fissure.engine.progress import Steps

T = TypeVar("T")

_PROBED_IMAGES, _PROBES = 8, 4
_JITTER = 1e-4  # logits that differ by less than this share between passes are not random
_NOISE_PASSES = 8
_CLEAR_OF_NOISE = 3  # standard deviations
_INSET = 1e-4


class Campaign:
    """Any number of rows may be given at once: they reach the model a batch at a time.

    A random model would be fooled by luck if the judge saw every iterate. Its images are pushed
    well clear of the noise, and go to the judge only once, in `close`.
    """

    def __init__(self, judge: Judge, random: torch.Generator) -> None:
        self.judge = judge
        self.random = random
        self.passes = 1  # averaged in each query
        self.straight_through = False
        self.inset = False  # gradients are taken just inside [0,1], where sqrt and log have one
        self.noise: Tensor | None = None  # of each image's margin, if the model is random
        self.images = judge.clean.clone()  # the attempts that came closest
        self.closest = torch.full_like(judge.clean_logits[:, 0], -torch.inf)  # their margins
        self.reached = _leads(judge.clean_logits, judge.labels)  # each class's best lead so far
        self.broken_by = np.full(len(judge.clean), "", dtype=object)
        self._retired = torch.zeros_like(judge.labels, dtype=torch.bool)

    def standing(self, rows: Tensor | None = None) -> Tensor:
        rows = self.judge.seeds if rows is None else rows
        return rows[~self._retired[rows]]

    def check_randomness(self, passes: int) -> Steps[None]:
        """If the model is random, every later query averages that many passes."""
        judge, model = self.judge, self.judge.model
        some = judge.clean[: min(_PROBED_IMAGES, model.batch_size)]
        first = model.logits(some).nan_to_num()
        for _ in range(_PROBES):
            yield None
            if (model.logits(some).nan_to_num() - first).abs().max() > _JITTER * first.abs().max():
                break
        else:
            return
        rows = torch.arange(len(judge.clean), device=some.device)
        margins = []
        for _ in range(_NOISE_PASSES):
            margins.append(judge.margin((yield from self.logits(judge.clean)), rows))
        self.noise, self.passes = torch.stack(margins).std(0), passes

    def logits(self, images: Tensor) -> Steps[Tensor]:
        model = self.judge.model
        total = images.new_zeros(len(images), self.reached.shape[1])
        for part in self._batches(len(images)):
            for _ in range(self.passes):
                total[part] += model.logits(images[part])
                yield None
        return total / self.passes

    def gradient(self, rows: Tensor, images: Tensor, loss: Loss) -> Steps[tuple[Tensor, Tensor]]:
        """The logits, and the gradient of the loss."""
        if self.inset:
            images = images.clamp(_INSET, 1 - _INSET)
        total = images.new_zeros(len(images), self.reached.shape[1])
        gradient = torch.zeros_like(images)
        for part in self._batches(len(images)):
            for _ in range(self.passes):
                leaf, logits = tracked(self.judge, images[part])
                total[part] += logits.detach()
                if logits.requires_grad:  # a cast to whole numbers cuts the image off
                    if self.straight_through:
                        see_through_rounding(logits)
                    with torch.enable_grad():
                        values = loss(rows[part], logits) / self.passes
                        gradient[part] += gradient_of(self.judge, rows[part], values, leaf)
                yield None
        return total / self.passes, gradient

    def _batches(self, count: int) -> list[slice]:
        size = self.judge.model.batch_size
        return [slice(start, start + size) for start in range(0, count, size)]

    def offer(self, rows: Tensor, images: Tensor, logits: Tensor) -> Tensor:
        """Takes note of attempts that lie inside the budget. Which of them need no more work."""
        judge = self.judge
        margin = judge.margin(logits, rows)
        closer = margin > self.closest[rows]
        self.images[rows[closer]], self.closest[rows[closer]] = images[closer], margin[closer]
        self.reached[rows] = self.reached[rows].fmax(_leads(logits, judge.labels[rows]))
        if self.noise is None:
            done = judge.submit_promising(rows, images, logits)
        else:
            done = margin > _CLEAR_OF_NOISE * self.noise[rows]
        self._retired[rows] |= done
        return done

    def credited(self, name: str, attack: Steps[T]) -> Steps[T]:
        """Runs an attack, and puts its name on the images that it takes across the boundary."""
        retired, crossed = self._retired.clone(), self.closest >= 0
        result = yield from attack
        won = (self._retired & ~retired) | ((self.closest >= 0) & ~crossed)
        self.broken_by[won.cpu().numpy()] = name
        return result

    def close(self) -> Steps[None]:
        """Hands the judge the closest attempt on each image that it has not yet seen broken."""
        rows = self.judge.standing()
        for part in self._batches(len(rows)):
            self.judge.submit(rows[part], self.images[rows[part]])
            yield None


def _leads(logits: Tensor, labels: Tensor) -> Tensor:
    own = labels[:, None]
    return (logits - logits.gather(1, own)).scatter(1, own, -torch.inf)


def between(start: float, end: float, steps: Steps[T]) -> Steps[T]:
    """Reports `steps` as the part of a search that lies between two fractions."""
    with closing(steps):
        while True:
            try:
                fraction = next(steps)
            except StopIteration as stop:
                return stop.value
            yield None if fraction is None else start + (end - start) * fraction
