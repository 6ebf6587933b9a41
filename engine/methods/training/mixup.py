"""Manifold Mixup trains on blends of two images' hidden activations, and of their labels.

Verma, Lamb, Beckham, Najafi, Mitliagkas, Lopez-Paz and Bengio, "Manifold Mixup: Better
Representations by Interpolating Hidden States" (2019, arXiv:1806.05236).
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional as F

from fissure.engine.data.imageset import ImageSet
from fissure.engine.jobs.context import Job
from fissure.engine.methods.training.trainer import Loss, TrainingBatch, cross_entropy
from fissure.engine.models.batch_axes import BatchAxes
from fissure.engine.models.classifier import Classifier, as_logits
from fissure.engine.models.graph import INPUT
from fissure.engine.models.layers import ACTIVATIONS, POOLS

_HIDDEN_POINTS = 2
_SHRINKING = 0.6  # of a side; a convolution that only trims the border does not end a stage


def mixing_points(model: Classifier) -> list[int]:
    """The input, and the ends of the first two stages. None lies inside a residual block."""
    graph, layout = model.graph, BatchAxes.of(model)
    shapes, whole = layout.shapes, layout.cuts[:-1]
    ends = [
        after if graph.wiring[after - 1].op in POOLS else before
        for before, after in pairwise(value for value in whole if len(shapes[value]) == 4)
        if shapes[after][2] <= _SHRINKING * shapes[before][2]
    ]
    # A network without stages is mixed after its first activations.
    ends = [end for end in dict.fromkeys(ends) if end != INPUT] or [
        value for value in whole[1:] if graph.wiring[value - 1].op in ACTIVATIONS
    ]
    return [INPUT, *ends[:_HIDDEN_POINTS]]


def mixed_loss(
    model: Classifier, images: Tensor, labels: Tensor, point: int, weight: Tensor, order: Tensor
) -> Tensor:
    """Each image is mixed at `point` with the one that `order` puts in its place."""
    hidden = model.graph(model.prepare(images), stop=point)
    logits = as_logits(model.graph(weight * hidden + (1 - weight) * hidden[order], start=point))
    own, other = F.cross_entropy(logits, labels), F.cross_entropy(logits, labels[order])
    return weight * own + (1 - weight) * other


def manifold_mixup(job: Job, points: Sequence[int], cases: ImageSet | None) -> Loss:
    """The plain loss on the batch plus the mixed loss on as many cases; without cases, the
    batch itself is mixed."""

    def mixed(model: Classifier, images: Tensor, labels: Tensor, random: torch.Generator) -> Tensor:
        draws = torch.rand(4, generator=random, device=images.device)
        weight = draws[:3].sort().values[1]  # the middle of three uniform numbers is Beta(2, 2)
        order = torch.randperm(len(images), generator=random, device=images.device)
        return mixed_loss(model, images, labels, points[int(draws[3] * len(points))], weight, order)

    def loss(model: Classifier, batch: TrainingBatch) -> Tensor:
        if cases is None:
            return mixed(model, batch.images, batch.labels, batch.random)
        rows = torch.empty_like(batch.rows).random_(len(cases), generator=batch.random)
        images, labels = job.tensors(cases.take(rows.cpu().numpy()))
        return cross_entropy(model, batch) + mixed(model, images, labels, batch.random)

    return loss
