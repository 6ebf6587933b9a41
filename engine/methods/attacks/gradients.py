"""Input gradients for attacks, which also tell the judge when a gradient is useless."""

import torch
from torch import Tensor

from fissure.engine.methods.attacks.judge import Judge
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.gradients import finite, log_odds_loss, raw_gradient


def forward_with_grad(
    judge: Judge, images: Tensor, model: Classifier | None = None
) -> tuple[Tensor, Tensor]:
    """Gives the images as a leaf that gradients can be taken for, and their logits.

    They come from `model`, or else from the judge's `gradient_model`.
    """
    leaf = images.detach().requires_grad_()
    with torch.enable_grad():
        return leaf, (model or judge.gradient_model)(leaf)


def attack_gradient(
    judge: Judge, rows: Tensor, values: Tensor, leaf: Tensor, *, retain_graph: bool = False
) -> Tensor:
    """The input gradient of `values`. The judge notes where it is zero or not finite."""
    gradient = raw_gradient(values, leaf, retain_graph=retain_graph)
    steepest = gradient.abs().amax((1, 2, 3))
    judge.took_gradient.index_fill_(0, rows, True)
    judge.had_slope[rows] |= steepest != 0
    judge.flags["bad_gradient"][rows] |= ~steepest.isfinite()
    return finite(gradient)


def log_odds(judge: Judge, rows: Tensor, logits: Tensor) -> Tensor:
    """The log-odds loss, with the sign that makes it rise towards the judge's goal."""
    loss = log_odds_loss(logits, judge.classes_at_stake(rows))
    return loss if judge.target is None else -loss


def loss_gradient(judge: Judge, rows: Tensor, images: Tensor) -> tuple[Tensor, Tensor]:
    """The logits, and the direction in which cross-entropy moves towards the goal."""
    if len(rows) > (size := judge.model.batch_size):
        parts = zip(rows.split(size), images.split(size), strict=True)
        answers, gradients = zip(*(loss_gradient(judge, *part) for part in parts), strict=True)
        return torch.cat(answers), torch.cat(gradients)
    leaf, logits = forward_with_grad(judge, images)
    return logits.detach(), attack_gradient(judge, rows, log_odds(judge, rows, logits), leaf)
