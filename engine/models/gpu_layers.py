"""Layers that take another way on a GPU, to the same values.

Apple's GPU cannot pool to a size that does not divide its input. CUDA adds up the gradients of
adaptive pooling, of interpolation and of padding in no fixed order, so a run could not be repeated.
"""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fissure.engine.core.devices import is_gpu


class AdaptiveAvgPool2d(nn.AdaptiveAvgPool2d):
    def forward(self, input: Tensor) -> Tensor:
        if not is_gpu(input.device):
            return super().forward(input)
        sizes = _output_sizes(input, self.output_size)
        if sizes == (1, 1):
            return input.mean((-2, -1), keepdim=True)
        return input if sizes == input.shape[-2:] else _resampled(input, sizes, mode="area")


class AdaptiveMaxPool2d(nn.AdaptiveMaxPool2d):
    def forward(self, input: Tensor) -> Any:
        if not is_gpu(input.device):
            return super().forward(input)
        height, width = _output_sizes(input, self.output_size)
        return _window_maxima(_window_maxima(input, -1, width), -2, height)


class Upsample(nn.Upsample):
    def forward(self, input: Tensor) -> Tensor:
        if not is_gpu(input.device) or self.mode not in ("bilinear", "bicubic"):
            return super().forward(input)
        return _resampled(
            input,
            _pair(self.size),
            _pair(self.scale_factor),
            mode=self.mode,
            align_corners=self.align_corners,
            recompute_scale_factor=self.recompute_scale_factor,
        )


def padded_by_slices(x: Tensor, pad: tuple[int, ...], mode: str) -> Tensor:
    """As `F.pad` in the mode "reflect" or "replicate"."""
    for number, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True)):
        dim = -1 - number
        if mode == "reflect":
            edges = [x.narrow(dim, 1, before).flip(dim), x.narrow(dim, -1 - after, after).flip(dim)]
            x = torch.cat([edges[0], x, edges[1]], dim)
        else:
            x = torch.cat(
                [*[x.narrow(dim, 0, 1)] * before, x, *[x.narrow(dim, -1, 1)] * after], dim
            )
    return x


def _pair(setting: Any) -> tuple[Any, ...]:
    return tuple(setting) if isinstance(setting, tuple | list) else (setting, setting)


def _output_sizes(x: Tensor, wanted: Any) -> tuple[int, ...]:
    return tuple(size or own for size, own in zip(_pair(wanted), x.shape[-2:], strict=True))


def _window_maxima(x: Tensor, dim: int, count: int) -> Tensor:
    length = x.shape[dim]
    windows = ((n * length // count, -(-(n + 1) * length // count)) for n in range(count))
    return torch.stack([x.narrow(dim, a, b - a).max(dim).values for a, b in windows], dim)


def _resampled(
    x: Tensor, sizes: tuple[Any, ...], scales: tuple[Any, ...] = (None, None), **settings: Any
) -> Tensor:
    """Resampling is linear, and treats each axis alone: it is two products of matrices."""
    down, across = (
        _weights(length, size, scale, x.device, x.dtype, **settings)
        for length, size, scale in zip(x.shape[-2:], sizes, scales, strict=True)
    )
    return down @ x @ across.T


@lru_cache(maxsize=256)
def _weights(
    length: int,
    size: int | None,
    scale: float | None,
    device: torch.device,
    dtype: torch.dtype,
    **settings: Any,
) -> Tensor:
    """What the CPU's own operator makes of each single row."""
    rows = torch.eye(length, device="cpu").view(length, 1, length, 1)
    made = F.interpolate(rows, size and (size, 1), scale and (scale, 1.0), **settings)
    return made[:, 0, :, 0].T.contiguous().to(device, dtype)
