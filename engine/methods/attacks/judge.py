"""Attacks propose, and the judge alone enforces the threat model and declares a success."""

import math
from functools import cached_property

import torch
from torch import Tensor

from fissure.engine.core.draws import ImageDraws
from fissure.engine.core.masks import copy_where
from fissure.engine.jobs.context import Findings
from fissure.engine.methods.attacks.eot import consensus, is_random
from fissure.engine.methods.attacks.gradient_masking.bpda import with_bpda
from fissure.engine.methods.attacks.threat_model import LEVELS, ThreatModel
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.pixel_thresholds import through_thresholds
from fissure.engine.models.runtime_backed import RuntimeBacked
from fissure.engine.results.columns import declare_column

# Logits move by about a millionth with the batch size and the device. A win by less may not
# survive being checked elsewhere, so it counts, but the attack goes on looking for a better one.
_FIRM_MARGIN = 2e-5
_FIRM_SHARE = 0.9  # of the passes of a model with randomness
_NEAR_MISS = 1.0  # in logits: a quantised model may round such an image either way
_FAILED, _NARROW, _FIRM = 0, 1, 2

declare_column(
    "clean_prediction", "Prediction before", "The answer for the unchanged image.", holds_class=True
)
declare_column("success", "Fooled", "Whether the attack reached its goal on this image.")
declare_column("distance", "Size of change", "How far it is from the original, in the run's norm.")
declare_column("bad_gradient", "Bad gradient", "Whether a gradient was not a finite number.")
declare_column("no_gradient", "No gradient", "Whether every gradient that was taken was zero.")
declare_column("robust", "Robust", "Whether the model is right both before and after the attack.")
declare_column("off_grid", "Not 8-bit", "No 8-bit image is within the budget of the original.")
declare_column("pass_accuracy", "Right in passes", "The share of fresh passes that were right.")


class Judge:
    """Keeps the best attempt on each image of a batch. `rows` always index that batch."""

    def __init__(
        self,
        model: Classifier,
        clean: Tensor,
        labels: Tensor,
        threat_model: ThreatModel,
        target: int | None = None,
        draws: ImageDraws | None = None,
        typical: Tensor | None = None,
    ) -> None:
        """`typical` images set BPDA's widths, in place of whichever are in the batch."""
        self.model = model
        self.clean = clean
        self.labels = labels
        self.threat_model = threat_model
        self.target = target
        self.draws = ImageDraws(0, range(len(clean)), clean.device) if draws is None else draws
        self._typical = clean if typical is None else typical
        self.is_random = is_random(model, clean)
        self.clean_logits, self._clean_votes = self.answers(clean)
        self.images = clean.clone()
        self.logits = self.clean_logits.clone()
        self.submissions = torch.zeros_like(labels)
        # Whether a gradient has been taken for the image, and whether any was more than zero.
        self.took_gradient = torch.zeros_like(labels, dtype=torch.bool)
        self.had_slope = torch.zeros_like(self.took_gradient)
        # Further columns of the findings. An attack may add its own.
        self.flags = {"bad_gradient": torch.zeros_like(labels, dtype=torch.bool)}
        limited = 0 < threat_model.epsilon < math.inf
        if limited and threat_model.quantize and threat_model.norm == "l2":
            self.flags["off_grid"] = ~threat_model.reaches_grid(clean)
        self._distance = clean.new_zeros(len(clean))
        every = torch.arange(len(clean), device=clean.device)
        met, right = self.goal_met(self.logits, every), self.logits.argmax(1) == labels
        self._grade = torch.where(met & ~right, _FIRM, _FAILED)
        # An image that the model already gets wrong is not robust, and needs no attack.
        self.seeds = (right & ~met).nonzero()[:, 0]

    @cached_property
    def bpda_model(self) -> Classifier:
        """The model with a smooth backward pass at any jump in it."""
        return with_bpda(self.model, self._typical)

    @cached_property
    def gradient_model(self) -> Classifier:
        """The model that gradients are taken through: its pixel thresholds pass them too."""
        view = through_thresholds(self.model)
        return self.bpda_model if view is self.model else with_bpda(view, self._typical)

    def answers(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The logits that a ruling rests on, and the answer of each pass behind them."""
        if self.is_random:
            return consensus(self.model, images)
        logits = self.model.logits(images)
        return logits, logits.argmax(1, keepdim=True)

    def noise(self, rows: Tensor) -> Tensor:
        return self.threat_model.own_noise(self.draws[rows], self.clean.shape[1:])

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

    def classes_at_stake(self, rows: Tensor) -> Tensor:
        """The true class of each image, or the target of a targeted attack."""
        return self.labels[rows] if self.target is None else torch.full_like(rows, self.target)

    def split(self, logits: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The logit of the class at stake, and the logits with it masked out."""
        classes = self.classes_at_stake(rows)
        own = logits.gather(1, classes[:, None])[:, 0]
        return own, logits.scatter(1, classes[:, None], -torch.inf)

    def margin(self, logits: Tensor, rows: Tensor) -> Tensor:
        """The margin of the logits, which is positive where the goal is met."""
        own, others = self.split(logits, rows)
        return others.amax(1) - own if self.target is None else own - others.amax(1)

    def submit(
        self,
        rows: Tensor,
        proposed: Tensor,
        epsilon: Tensor | None = None,
        *,
        overwrite: bool = False,
    ) -> Tensor:
        """Which of the proposals, once the threat model has admitted them, firmly meet the goal.

        A success replaces a further one; a failure replaces only a failure. With `overwrite`,
        a success replaces a nearer one too.
        """
        if not len(rows):
            return torch.zeros_like(rows, dtype=torch.bool)
        clean, threat_model = self.clean[rows], self.threat_model
        images = threat_model.admit(proposed.detach(), clean, epsilon)
        logits, votes = self.answers(images)
        self.submissions[rows] += 1
        met = self.goal_met(logits, rows)
        firm = met & self._beyond_doubt(rows, logits, votes)
        grade, distance = met.long() + firm, threat_model.distance(images, clean)
        held, held_distance = self._grade[rows], self._distance[rows]
        nearer = (distance < held_distance) | (
            (distance == held_distance) & (_l2(images - clean) < _l2(self.images[rows] - clean))
        )
        # Under randomness a narrow win is half luck, and the nearest of them is the luckiest.
        latest = grade <= (_NARROW if self.is_random else _FAILED)
        better = (grade > held) | ((grade == held) & (latest | nearer | overwrite))
        better &= ~logits.isnan().any(1)
        kept = (self.images, self.logits, self._grade, self._distance)
        copy_where(better, *zip(kept, (images, logits, grade, distance), strict=True), rows=rows)
        return firm

    def _beyond_doubt(self, rows: Tensor, logits: Tensor, votes: Tensor) -> Tensor:
        if self.is_random:
            wins = votes != self.labels[rows, None] if self.target is None else votes == self.target
            return wins.sum(1) >= round(_FIRM_SHARE * votes.shape[1])
        return self.clear_win(rows, logits)

    def clear_win(self, rows: Tensor, logits: Tensor) -> Tensor:
        """Whether these logits meet the goal by more than rounding could undo."""
        # The clean logits give the scale too, as a single logit is near zero at the boundary.
        scale = torch.cat([logits, self.clean_logits[rows]], 1).nan_to_num(0, 0, 0).abs().amax(1)
        return self.margin(logits, rows) > _FIRM_MARGIN * scale

    def promising(self, rows: Tensor, logits: Tensor) -> Tensor:
        """Which of these logits look like a success."""
        promising = self.goal_met(logits, rows)
        if isinstance(self.model.network, RuntimeBacked):
            promising |= self.margin(logits, rows) > -_NEAR_MISS
        return promising

    def submit_promising(self, rows: Tensor, images: Tensor, logits: Tensor) -> Tensor:
        """Submits only what looks like a success, for inner loops that have `logits` already."""
        firm = torch.zeros_like(rows, dtype=torch.bool)
        if len(chosen := self.promising(rows, logits).nonzero()[:, 0]):
            firm[chosen] = self.submit(rows[chosen], images[chosen])
        return firm

    def findings(self) -> Findings:
        logits, success, chance = self.logits, self._grade >= _NARROW, {}
        if self.is_random:
            # The passes that chose an image were the lucky ones among many, so they do not count.
            logits, votes = self.clean_logits.clone(), self._clean_votes.clone()
            changed = (self._distance > 0).nonzero()[:, 0]
            if len(changed):
                logits[changed], votes[changed] = self.answers(self.images[changed])
                success[changed] = self.goal_met(logits[changed], changed)
            chance = {"pass_accuracy": (votes == self.labels[:, None]).float().mean(1)}
        before, after = self.clean_logits.argmax(1), logits.argmax(1)
        # A distance can exceed ε by rounding at most.
        distance = (self._distance.cpu().double() / LEVELS).clamp_max(self.threat_model.epsilon)
        return {
            "images": self.images,
            "clean_prediction": before,
            "prediction": after,
            "confidence": logits.softmax(1).amax(1),
            "success": success,
            "robust": (before == self.labels) & (after == self.labels),
            "distance": distance,
            "no_gradient": self.took_gradient & ~self.had_slope,
            **chance,
            **self.flags,
        }


def _l2(change: Tensor) -> Tensor:
    return change.flatten(1).norm(dim=1)
