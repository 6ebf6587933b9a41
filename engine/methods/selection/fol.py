"""RobOT's two measures of a test case: zero-order loss (ZOL) and first-order loss (FOL)."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fissure.engine.models.gradients import log_odds_loss, raw_gradient


def logits_loss_and_gradient(
    model: nn.Module, images: Tensor, labels: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Each image's logits, its own cross-entropy and the gradient of that, whatever the batch."""
    leaf = images.detach().requires_grad_()
    with torch.enable_grad():
        logits = model(leaf)
        loss = precise_cross_entropy(logits, labels)
        return logits.detach(), loss.detach(), raw_gradient(loss, leaf)


def precise_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    if logits.device.type == "mps":  # the same value, with no 1 − p for float32 to round away
        return F.softplus(log_odds_loss(logits, labels))
    return F.cross_entropy(widened(logits), labels, reduction="none")


def widened(logits: Tensor) -> Tensor:
    """In float32 the gradient of a confident, right answer rounds to nothing. MPS has no more."""
    return logits if logits.device.type == "mps" else logits.double()


def measurable(gradient: Tensor) -> Tensor:
    """Leaves infinite slopes out of FOL, where one would swamp the range of a whole pool."""
    return gradient.nan_to_num(nan=0, posinf=0, neginf=0)


def fol_linf(gradient: Tensor, change: Tensor, epsilon: float | Tensor) -> Tensor:
    """The paper's Eq. 6, for a case that lies `change` away from its seed, within ε."""
    return epsilon * gradient.abs().flatten(1).sum(1) - (change * gradient).flatten(1).sum(1)


def fol_l2(gradient: Tensor) -> Tensor:
    """The paper's Eq. 7 without its constant factor ε, as in the authors' code."""
    return gradient.flatten(1).norm(dim=1)
