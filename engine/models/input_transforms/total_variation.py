"""Total-variation smoothing, with a gradient that needs no record of the solver's steps."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from fissure.engine.models.input_transforms.ops import straight_through

_STEPS = 50  # within about a grey level of the minimum, on average
_DUAL_STEP_SIZE = 1 / 8  # the most that converges, with a step size of 1 for the image
_GRADIENT_STEPS, _GENTLEST_EDGE, _RIDGE = 15, 0.02, 1e-4


def minimise_total_variation(images: Tensor, kept: Tensor, weight: float) -> Tensor:
    """The u that minimises ½ Σ kept (u − image)² + weight · TV(u), for each channel."""
    kept = kept.to(images.dtype)
    smooth = _solved(images.detach(), kept, weight)
    result = straight_through(images, smooth)
    if result.requires_grad:
        result.register_hook(partial(_implicit_gradient, smooth, kept, weight))
    return result


def _slopes(planes: Tensor) -> tuple[Tensor, Tensor]:
    down, across = planes[:, :, 1:] - planes[:, :, :-1], planes[..., 1:] - planes[..., :-1]
    return F.pad(down, (0, 0, 0, 1)), F.pad(across, (0, 1))


def _divergence(down: Tensor, across: Tensor) -> Tensor:
    """The divergence of slopes that are 0 on the far edges."""
    return down + across - F.pad(down[:, :, :-1], (0, 0, 1, 0)) - F.pad(across[..., :-1], (1, 0))


def _solved(images: Tensor, kept: Tensor, weight: float) -> Tensor:
    """Follows Chambolle and Pock, "A First-Order Primal-Dual Algorithm for Convex Problems with
    Applications to Imaging", from an image whose gaps hold the mean of their neighbours."""
    pull = kept * images
    known, count = (F.avg_pool2d(F.pad(part, (1, 1, 1, 1)), 3, 1) for part in (pull, kept))
    mean = pull.sum((2, 3), True) / kept.sum((2, 3), True).clamp_min(1)
    nearby = torch.where(count > 0, known / count.clamp_min(1e-6), mean)
    now = ahead = torch.where(kept > 0, images, nearby)
    down, across, damping = torch.zeros_like(now), torch.zeros_like(now), 1 / (1 + kept)
    for _ in range(_STEPS if weight else 0):
        downward, rightward = _slopes(ahead)
        down.add_(downward, alpha=_DUAL_STEP_SIZE)
        across.add_(rightward, alpha=_DUAL_STEP_SIZE)
        shrink = (down * down).add_(across * across).sqrt_().div_(weight).clamp_min(1)
        then = (
            _divergence(down.div_(shrink), across.div_(shrink)).add_(now).add_(pull).mul_(damping)
        )
        now, ahead = then, (2 * then).sub_(now)
    return now.clamp(0, 1)


def _implicit_gradient(smooth: Tensor, kept: Tensor, weight: float, gradient: Tensor) -> Tensor:
    """With its edges held still, the minimum is linear in the image: conjugate gradients solve that
    system. Attacks get as far with this as with the unrolled solver, and further than with the
    identity."""
    down, across = _slopes(smooth)
    stiffness = weight / (down * down + across * across + _GENTLEST_EDGE**2).sqrt()

    def dot(left: Tensor, right: Tensor) -> Tensor:
        return (left * right).sum((2, 3), True).clamp_min(1e-30)

    size = gradient.detach().abs().amax((2, 3), True).clamp_min(1e-30)
    residual = direction = gradient / size
    solution, error = torch.zeros_like(residual), dot(residual, residual)
    for _ in range(_GRADIENT_STEPS):
        spread = _divergence(*(stiffness * slope for slope in _slopes(direction)))
        image = (kept + _RIDGE) * direction - spread
        step_size = error / dot(direction, image)
        solution, residual = solution + step_size * direction, residual - step_size * image
        before, error = error, dot(residual, residual)
        direction = residual + error / before * direction
    return kept * solution * size
