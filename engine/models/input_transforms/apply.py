"""Runs an input transformation in front of a network, with BPDA and EOT built in for attacks.

A random one draws its numbers from the bytes of the image itself. So a defended model is a plain
function of a saved PNG, whatever the batch, the order or the device, and the judge's word holds.
Gradients are averaged over further draws, so that an attack does not chase the luck of one.
"""

import hashlib
import math
from collections.abc import Callable
from typing import assert_never

import numpy as np
import torch
from torch import Tensor

from fissure.engine.models.input_transforms import ops
from fissure.engine.models.input_transforms.jpeg import traceable_jpeg
from fissure.engine.models.input_transforms.settings import (
    BitDepthReduction,
    Crops,
    Deflection,
    InputTransform,
    Jpeg,
    TotalVariation,
)
from fissure.engine.models.input_transforms.total_variation import minimise_total_variation


def transformed(transform: InputTransform, images: Tensor, draws: int = 1) -> Tensor:
    """Transforms the batch once for each draw. A draw does not depend on how many are made."""
    copies = images if draws == 1 else images.repeat(draws, 1, 1, 1)
    return _by_chances(transform, copies, chances_of(transform, images, draws))


def _by_chances(transform: InputTransform, images: Tensor, chances: Tensor) -> Tensor:
    """While it is traced for export, no step may leave the tensors."""
    tracing, sides = torch.jit.is_tracing(), [int(side) for side in images.shape[2:]]
    match transform:
        case Jpeg():
            recode = traceable_jpeg if tracing else ops.jpeg
            return ops.straight_through(images, recode(images, transform.quality))
        case BitDepthReduction():
            return ops.straight_through(images, ops.reduce_bits(images, transform.bits))
        case Crops():
            size = np.maximum(np.rint(np.multiply(sides, transform.side)).astype(np.int64), 1)
            corners = (chances * torch.from_numpy(sides - size + 1.0)).long()
            return ops.cropped(images, tuple(size.tolist()), corners.to(images.device))
        case TotalVariation():
            kept = (chances >= transform.drop).to(images.device)
            return minimise_total_variation(images, kept, transform.weight)
        case Deflection():
            deflect = ops.traceable_deflected if tracing else ops.deflected
            return ops.wavelet_denoised(deflect(images, transform.window, chances), transform.sigma)
        case _:
            assert_never(transform)


def defended_logits(
    transform: InputTransform, logits_of: Callable[[Tensor], Tensor], images: Tensor
) -> Tensor:
    def of_draws(draws: int) -> Tensor:
        return logits_of(transformed(transform, images, draws)).unflatten(0, (draws, len(images)))

    if isinstance(transform, Crops):
        return _mean_answer(of_draws(transform.count))
    if not (transform.random and images.requires_grad and torch.is_grad_enabled()):
        return of_draws(1)[0]
    logits = of_draws(transform.passes)
    return ops.straight_through(logits.mean(0), logits[0])


def logits_by_chances(
    transform: InputTransform,
    logits_of: Callable[[Tensor], Tensor],
    images: Tensor,
    chances: Tensor,
) -> Tensor:
    """A random defence's answer, for tracing. `chances` is shaped (draws, images, ...)."""
    draws = int(chances.shape[0])
    logits = logits_of(_by_chances(transform, images.repeat(draws, 1, 1, 1), chances.flatten(0, 1)))
    if isinstance(transform, Crops):
        return _mean_answer(logits.reshape(draws, -1, int(logits.shape[1])))
    return logits


def _mean_answer(logits: Tensor) -> Tensor:
    return logits.log_softmax(2).logsumexp(0) - math.log(int(logits.shape[0]))


def chances_of(transform: InputTransform, images: Tensor, draws: int) -> Tensor:
    """The numbers that each draw of each image needs, uniform in [0,1) and on the CPU.

    A hash gives the stream, because a library's generator may change between versions.
    """
    match transform:
        case Crops():
            shape: tuple[int, ...] = (2,)
        case TotalVariation():
            shape = images.shape[1:]
        case Deflection():
            shape = (transform.count, 5)
        case _:
            return torch.empty(0, device="cpu")
    seed = transform.seed
    keys = [hashlib.sha256(image.tobytes()).digest() for image in ops.as_levels(images)]
    stream = b"".join(
        hashlib.shake_128(f"{seed} {draw} ".encode() + key).digest(2 * math.prod(shape))
        for draw in range(draws)
        for key in keys
    )
    return torch.from_numpy(np.frombuffer(stream, "<u2").reshape(draws * len(keys), *shape) / 2**16)
