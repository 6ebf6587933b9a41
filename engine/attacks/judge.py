"""Attacks propose; the judge decides. It alone enforces the budget and declares a success."""

import torch
from torch import Tensor

from fissure.engine.attacks.budget import LEVELS, Budget
from fissure.engine.columns import declare_column
from fissure.engine.job import Findings
from fissure.engine.models.classifier import Classifier

# Logits move by about a millionth with the batch size and the device. A win by less may not
# survive being checked elsewhere, so it counts, but the attack goes on looking for a better one.
_FIRM_MARGIN = 2e-5
_FAILED, _NARROW, _FIRM = 0, 1, 2

declare_column(
    "clean_prediction", "Prediction before", "The answer for the unchanged image.", holds_class=True
)
declare_column("success", "Fooled", "Whether the attack reached its goal on this image.")
declare_column("distance", "Size of change", "How far it is from the original, in the run's norm.")
declare_column("bad_gradient", "Bad gradient", "Whether a gradient was not a finite number.")


class Judge:
    """Keeps the best attempt on each image of a batch. `rows` always index that batch."""

    def __init__(
        self,
        model: Classifier,
        clean: Tensor,
        labels: Tensor,
        budget: Budget,
        target: int | None = None,
    ) -> None:
        self.model = model
        self.clean = clean
        self.labels = labels
        self.budget = budget
        self.target = target
        self.clean_logits = model.logits(clean)
        self.images = clean.clone()
        self.logits = self.clean_logits.clone()
        self.flags = {"bad_gradient": torch.zeros_like(labels, dtype=torch.bool)}
        self._distance = clean.new_zeros(len(clean))
        met = self.goal_met(self.logits, torch.arange(len(clean), device=clean.device))
        self._grade = met * _FIRM
        # An image that the model already gets wrong is not robust, and needs no attack.
        self.seeds = ((self.logits.argmax(1) == labels) & ~met).nonzero()[:, 0]

    def standing(self, rows: Tensor | None = None) -> Tensor:
        """Those of `rows` (by default, of all the seeds) that are not yet firmly broken."""
        rows = self.seeds if rows is None else rows
        return rows[self._grade[rows] < _FIRM]

    def nearest(self, rows: Tensor) -> Tensor:
        """The distance of the nearest firm success so far; infinite if there is none."""
        return torch.where(self._grade[rows] == _FIRM, self._distance[rows] / LEVELS, torch.inf)

    def goal_met(self, logits: Tensor, rows: Tensor) -> Tensor:
        predictions = logits.argmax(1)
        met = (
            predictions != self.labels[rows] if self.target is None else predictions == self.target
        )
        return met & ~logits.isnan().any(1)

    def split(self, logits: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The logit of the class at stake (true, or target), and the logits with it masked out."""
        classes = self.labels[rows] if self.target is None else torch.full_like(rows, self.target)
        own = logits.gather(1, classes[:, None])[:, 0]
        return own, logits.scatter(1, classes[:, None], -torch.inf)

    def margin(self, logits: Tensor, rows: Tensor) -> Tensor:
        """Positive where the goal is met."""
        own, others = self.split(logits, rows)
        return others.amax(1) - own if self.target is None else own - others.amax(1)

    def submit(self, rows: Tensor, proposed: Tensor, epsilon: Tensor | None = None) -> Tensor:
        """Which of the proposals, once made lawful, firmly meet the goal.

        A success replaces a further one; a failure replaces only a failure.
        """
        if not len(rows):
            return torch.zeros_like(rows, dtype=torch.bool)
        clean, budget = self.clean[rows], self.budget
        images = budget.admit(proposed.detach(), clean, epsilon)
        logits = self.model.logits(images)
        met = self.goal_met(logits, rows)
        firm = met & (self.margin(logits, rows) > _FIRM_MARGIN * logits.abs().amax(1))
        grade, distance = met.long() + firm, budget.distance(images, clean)
        held, held_distance = self._grade[rows], self._distance[rows]
        nearer = (distance < held_distance) | (
            (distance == held_distance) & (_l2(images - clean) < _l2(self.images[rows] - clean))
        )
        better = (grade > held) | ((grade == held) & ((grade == _FAILED) | nearer))
        kept = rows[better]
        self.images[kept], self.logits[kept] = images[better], logits[better]
        self._grade[kept], self._distance[kept] = grade[better], distance[better]
        return firm

    def submit_promising(
        self, rows: Tensor, images: Tensor, logits: Tensor, epsilon: Tensor | None = None
    ) -> Tensor:
        """For inner loops, which have `logits` already: submit only what looks like a success."""
        promising = self.goal_met(logits, rows)
        firm = torch.zeros_like(promising)
        if promising.any():
            radius = None if epsilon is None else epsilon[promising]
            firm[promising] = self.submit(rows[promising], images[promising], radius)
        return firm

    def findings(self) -> Findings:
        confidence, prediction = self.logits.softmax(1).amax(1), self.logits.argmax(1)
        distance = self._distance.cpu().double() / LEVELS
        return {
            "images": self.images,
            "clean_prediction": self.clean_logits.argmax(1),
            "prediction": prediction,
            "confidence": confidence,
            "success": self._grade >= _NARROW,
            "distance": distance.clamp_max(self.budget.epsilon),  # beyond it by rounding at most
            **self.flags,
        }


def _l2(change: Tensor) -> Tensor:
    return change.flatten(1).norm(dim=1)
