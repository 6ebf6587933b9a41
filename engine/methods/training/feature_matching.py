"""Teaches a model to see in a damaged image what the original model sees in the clean one.

Features say far more of an image than its label does, so a few hundred photos are enough, and
clean images keep their answers. The idea is that of Zheng, Song, Leung and Goodfellow, "Improving
the Robustness of Deep Neural Networks via Stability Training" (2016, arXiv:1604.04326).
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor
from torch.nn import functional as F

from fissure.engine.core.oom import affordable
from fissure.engine.core.progress import Steps
from fissure.engine.data.shapes import is_large
from fissure.engine.jobs.context import Job
from fissure.engine.methods.corruptions.damage import Chance
from fissure.engine.methods.corruptions.kinds import NAMED, SEVERITIES
from fissure.engine.methods.training.history import ValidationResult
from fissure.engine.methods.training.trainer import Damage, TrainingBatch
from fissure.engine.methods.training.validation import Validation
from fissure.engine.models.classifier import Classifier, as_logits
from fissure.engine.models.parts import Parts
from fissure.engine.results.stats import Rate

_SEVERITY_WEIGHTS = (1, 2, 3, 3, 3)
_TWICE_DAMAGED = 0.15  # of the damaged images, the second time mildly
_SMALLEST_CROP = 0.7  # of the side
_LOGIT_WEIGHT, _LABEL_WEIGHT = 0.5, 0.1


@dataclass(frozen=True)
class RandomDamage:
    """Gives each image a kind of damage, as often as its weight says, at a random severity."""

    weights: Mapping[str, float]
    grey: bool
    spared: float  # the share of the images that stay clean

    def __call__(self, images: Tensor, random: torch.Generator) -> Tensor:
        seed = int(torch.randint(2**62, (), generator=random, device=random.device))
        choices, noise = np.random.default_rng(seed), torch.Generator("cpu").manual_seed(seed)
        kinds, damaged = list(self.weights), images.clone()
        chances, levels = (
            w / w.sum() for w in map(np.array, ([*self.weights.values()], _SEVERITY_WEIGHTS))
        )
        for image in damaged[int(self.spared * len(images)) :, None]:
            severities = [choices.choice(SEVERITIES, p=levels)]
            severities += [1] * (choices.random() < _TWICE_DAMAGED)
            for severity in severities:
                kind = NAMED[kinds[choices.choice(len(kinds), p=chances)]]
                image[:] = kind.apply(image, severity, Chance.drawn(image, [noise], self.grey))
        return damaged


@dataclass(frozen=True)
class FeatureMatching:
    original: Classifier
    damage: Damage | None  # none against an attacker alone
    places: tuple[int, ...]  # values of the graph: the last feature map, and what the head takes
    weak: np.ndarray | None  # for each training image: whether it lies in a weak slice

    @classmethod
    def of(
        cls, original: Classifier, damage: Damage | None, weak: np.ndarray | None = None
    ) -> Self:
        parts, sizes = Parts.of(original), {}
        image = torch.zeros(1, *original.info.input_shape, device=original.device)
        original.graph(image, tap=lambda value, tensor: sizes.update({value: tensor.numel()}))
        if not parts.head:
            return cls(original, damage, (), weak)
        wider = [
            cut for cut in parts.cuts if 0 < cut < parts.head and sizes[cut] > sizes[parts.head]
        ]
        return cls(original, damage, (*wider[-1:], parts.head), weak)

    def damaged(self, images: Tensor, random: torch.Generator) -> Tensor:
        return self.damage(images, random) if self.damage else images

    def loss(self, model: Classifier, batch: TrainingBatch) -> Tensor:
        clean, labelled = batch.images, torch.ones_like(batch.labels, dtype=torch.bool)
        weak = ~labelled
        if self.weak is not None:
            weak = torch.as_tensor(self.weak[batch.rows.cpu().numpy()], device=clean.device)
        if is_large(max(clean.shape[2:])):
            clean, mirrored = _cropped_and_mirrored(clean, ~weak, batch.random)
            labelled = ~mirrored  # a mirror may change the class, as of a sign
        losses, logits = self.losses(
            model, clean, self.damaged(clean, batch.random), batch.labels, labelled
        )
        # In a weak slice the original is no teacher, even where it happens to be right.
        by_label = F.cross_entropy(logits, batch.labels, reduction="none")
        return torch.where(weak, by_label, losses).mean()

    def losses(
        self, model: Classifier, clean: Tensor, damaged: Tensor, labels: Tensor, labelled: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Each image's loss, and the model's logits."""
        with torch.no_grad():
            *wanted, wanted_logits = self._seen(self.original, clean)
        *found, logits = self._seen(model, damaged)
        distances = [_distance(*pair) for pair in zip(found, wanted, strict=True)]
        distances.append(_LOGIT_WEIGHT * _distance(logits, wanted_logits))
        by_label = F.cross_entropy(logits, labels, reduction="none")
        # Where the original is wrong on the clean image, the label teaches and it does not.
        mistaken = labelled & (wanted_logits.argmax(1) != labels)
        matching = torch.stack(distances).sum(0) + _LABEL_WEIGHT * by_label * labelled
        return torch.where(mistaken, 3 * _LABEL_WEIGHT * by_label, matching), logits

    def _seen(self, model: Classifier, images: Tensor) -> list[Tensor]:
        """The values at `places`, and then the logits less their mean."""
        seen: list[Tensor] = []

        def keep(value: int, tensor: Tensor) -> None:
            if value in self.places:
                seen.append(tensor)

        logits = as_logits(model.graph(model.prepare(images), tap=keep))
        return [*seen, logits - logits.mean(1, keepdim=True)]


def _distance(found: Tensor, wanted: Tensor) -> Tensor:
    """Relative to the size of what is wanted, so that no model needs weights of its own."""
    return (found - wanted).square().flatten(1).mean(1) / wanted.square().mean().clamp_min(1e-12)


def _cropped_and_mirrored(
    images: Tensor, may_mirror: Tensor, random: torch.Generator
) -> tuple[Tensor, Tensor]:
    size, across, down, flip = torch.rand(4, len(images), generator=random, device=images.device)
    size, mirrored = _SMALLEST_CROP + (1 - _SMALLEST_CROP) * size, may_mirror & (flip < 0.5)
    across, down = ((2 * place - 1) * (1 - size) for place in (across, down))
    rows = [torch.where(mirrored, -size, size), 0 * size, across, 0 * size, size, down]
    grid = F.affine_grid(torch.stack(rows, 1).view(-1, 2, 3), [*images.shape], align_corners=False)
    return F.grid_sample(images, grid, "bicubic", align_corners=False).clamp(0, 1), mirrored


@dataclass(frozen=True)
class MatchingValidation(Validation):
    """Adds the loss, which tells recipes apart on far fewer images than an accuracy can."""

    matching: FeatureMatching = field(kw_only=True)
    damaged: int = field(kw_only=True)  # images; a small set is gone through several times

    def run(self, job: Job, model: Classifier, epochs: float) -> Steps[ValidationResult]:
        unchanged = yield from super().run(job, model, epochs)
        repeated = self.images.take(np.arange(self.damaged) % len(self.images))
        # The loss is scaled within each batch, so a GPU's free memory must not size them.
        losses, right, size = [], [], affordable(model.nominal_batch // 2)
        for start in range(0, len(repeated), size):
            images, labels = job.tensors(repeated.take(slice(start, start + size)))
            # The damage is the same every time, so that results differ only by the weights.
            damaged = self.matching.damaged(images, job.random("check", start))
            with torch.no_grad():
                loss, logits = self.matching.losses(model, images, damaged, labels, labels >= 0)
            losses.append(loss)
            right.append(logits.argmax(1) == labels)
            yield None
        degraded = Rate.of(torch.cat(right).cpu().numpy(), repeated.groups)
        return replace(unchanged, degraded=degraded, loss=float(torch.cat(losses).mean()))
