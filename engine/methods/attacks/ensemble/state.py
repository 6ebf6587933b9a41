"""The state that several attacks on one batch share: how to query the model, and the best tries."""

from contextlib import closing
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from fissure.engine.core.masks import copy_where
from fissure.engine.core.oom import batch_rows
from fissure.engine.core.progress import Steps
from fissure.engine.methods.attacks.gradient_masking.straight_through import see_through_rounding
from fissure.engine.methods.attacks.gradients import attack_gradient, forward_with_grad
from fissure.engine.methods.attacks.judge import Judge
from fissure.engine.methods.attacks.losses import Loss
from fissure.engine.methods.attacks.sieve import Sieve
from fissure.engine.models.classifier import Classifier

T = TypeVar("T")

QUERY_COST = 0.4  # of a pass without a gradient, as a share of one with
_INSET = 1e-4


class AttackState:
    """Queries the model for attacks. Any number of rows reach it a batch at a time."""

    def __init__(self, judge: Judge) -> None:
        self.judge = judge
        self.sieve = Sieve(judge)
        self.eot_passes = 1  # averaged in each query
        self.straight_through = False
        self.gradient_model: Classifier | None = None  # in place of the judge's BPDA model
        self.inset = False  # gradients are taken just inside [0,1], where sqrt and log have one
        self.clean_logits = judge.clean_logits
        self.best_images = judge.clean.clone()  # the attempts that came closest
        self.best_margins = torch.full_like(judge.clean_logits[:, 0], -torch.inf)  # their margins
        self.best_leads = _leads(judge.clean_logits, judge.labels)  # each class's best lead so far
        self.broken_by = np.full(len(judge.clean), "", dtype=object)

    def standing(self, rows: Tensor | None = None) -> Tensor:
        """The images that are still worth attacking."""
        rows = self.judge.standing(rows)
        return rows if self.judge.threat_model.epsilon > 0 else rows[:0]

    def use_eot(self, passes: int) -> None:
        """If the model is random, every later query averages that many passes."""
        self.eot_passes = passes if self.judge.is_random else 1

    @property
    def _scoring_model(self) -> Classifier:
        return self.judge.model

    def logits(self, images: Tensor) -> Steps[Tensor]:
        total = images.new_zeros(len(images), self.best_leads.shape[1])
        for part in self._batches(len(images)):
            for _ in range(self.eot_passes):
                total[part] += self._scoring_model.logits(images[part])
                yield None
        return total / self.eot_passes

    def gradient(self, rows: Tensor, images: Tensor, loss: Loss) -> Steps[tuple[Tensor, Tensor]]:
        """The logits, and the gradient of the loss."""
        if self.inset:
            images = images.clamp(_INSET, 1 - _INSET)
        total = images.new_zeros(len(images), self.best_leads.shape[1])
        gradient = torch.zeros_like(images)
        for part in self._batches(len(images)):
            for _ in range(self.eot_passes):
                leaf, logits = forward_with_grad(self.judge, images[part], self.gradient_model)
                total[part] += logits.detach()
                if self.straight_through:
                    see_through_rounding(logits)
                values = loss(rows[part], logits) / self.eot_passes
                gradient[part] += attack_gradient(self.judge, rows[part], values, leaf)
                yield None
        return total / self.eot_passes, gradient

    def _batches(self, count: int) -> list[slice]:
        return batch_rows(count, self.judge.model.batch_size)

    def propose(self, rows: Tensor, images: Tensor, logits: Tensor) -> Steps[Tensor]:
        """Records attempts that lie inside the budget, and says which need no more work."""
        logits = yield from self._noted(rows, images, logits)
        done = torch.zeros_like(rows, dtype=torch.bool)
        for part in self._batches(len(rows)):
            done[part] = self.judge.submit_promising(rows[part], images[part], logits[part])
            yield None
        return done

    def sift(
        self, rows: Tensor, images: Tensor, logits: Tensor, among: Tensor | bool = True
    ) -> Steps[Tensor | None]:
        """As `propose`, for each step of a search. It answers as `Sieve.sift` does."""
        logits = yield from self._noted(rows, images, logits)
        return (yield from self.sieve.sift(rows, images, logits, among=among))

    def _noted(self, rows: Tensor, images: Tensor, logits: Tensor) -> Steps[Tensor]:
        """Records the attempts, and gives the logits of the judge's own model for them."""
        self._note(rows, images, logits)
        yield None
        return logits

    def _note(self, rows: Tensor, images: Tensor, logits: Tensor) -> None:
        margin = self.judge.margin(logits, rows)
        closer = margin > self.best_margins[rows]
        copy_where(closer, (self.best_images, images), (self.best_margins, margin), rows=rows)
        self.best_leads[rows] = self.best_leads[rows].fmax(_leads(logits, self.judge.labels[rows]))

    def submit_closest(self) -> Steps[None]:
        """Hands the judge the closest attempt on each image that it has not yet seen broken."""
        rows = self.standing()
        rows = rows[self.best_margins[rows] > -torch.inf]
        for part in self._batches(len(rows)):
            self.judge.submit(rows[part], self.best_images[rows[part]])
            yield None


class SurrogateState(AttackState):
    """Attacks a surrogate, whose scores steer and rank. The real model judges every attempt."""

    def __init__(self, real: AttackState, surrogate: Classifier) -> None:
        super().__init__(real.judge)
        self._real, self._surrogate = real, surrogate
        self.gradient_model, self.eot_passes, self.inset = surrogate, real.eot_passes, real.inset
        self.straight_through, self.sieve = real.straight_through, real.sieve
        self.clean_logits = surrogate.logits(real.judge.clean)
        self.best_leads = _leads(self.clean_logits, real.judge.labels)

    @property
    def _scoring_model(self) -> Classifier:
        return self._surrogate

    def _noted(self, rows: Tensor, images: Tensor, logits: Tensor) -> Steps[Tensor]:
        self._note(rows, images, logits)
        return (yield from self._real._noted(rows, images, (yield from self._real.logits(images))))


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
