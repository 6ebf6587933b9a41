"""The allow-list of layers. A network read from any file is built from these and nothing else."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fissure.engine.core.devices import is_gpu
from fissure.engine.models import gpu_layers
from fissure.engine.models.input_transforms.ops import straight_through

UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    name: getattr(torch, name)
    for name in "abs ceil erf exp floor log neg reciprocal round rsqrt sign sqrt square".split()
}
WAVES = ("sin", "cos")
UNARY |= {name: getattr(torch, name) for name in WAVES}
UNARY["trunc"] = lambda x: torch.where(x < 0, x.ceil(), x.floor())  # ONNX has no such operator
ROUNDINGS = ("ceil", "floor", "round", "trunc")
BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    name: getattr(torch, name) for name in "add sub mul div pow matmul maximum minimum".split()
}
COMPARISONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    name: getattr(torch, name) for name in "eq ne gt ge lt le".split()
}
REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    name: getattr(torch, name) for name in "mean sum amax amin".split()
}


_RELU6 = (0, 6)  # bounds that follow weights, and so are met exactly only by chance
_DISTRIBUTIONS = {"normal": torch.randn_like, "uniform": torch.rand_like}


class Dropout(nn.Module):
    """Off until it is given a generator, whatever the mode, so BatchNorm is never disturbed.

    One that its file keeps on is `always` on.
    """

    def __init__(self, p: float, channelwise: bool = False, always: bool = False) -> None:
        super().__init__()
        self.p = p
        self.channelwise = channelwise
        self.always = always
        self.generator: torch.Generator | None = None

    def forward(self, x: Tensor) -> Tensor:
        if not (self.generator or self.always) or self.p == 0:
            return x
        shape = (*x.shape[:2], *[1] * (x.ndim - 2)) if self.channelwise else tuple(x.shape)
        if self.generator is None:
            if not self.channelwise:
                return F.dropout(x, self.p, training=True)
            return x * F.dropout(x.new_ones(shape), self.p, training=True)
        count = math.prod(shape)
        # Drawing random numbers costs as much as a small convolution: cut each one into four.
        bits = torch.empty((count + 3) // 4, dtype=torch.int64, device=x.device)
        noise = bits.random_(-(2**63), None, generator=self.generator).view(torch.int16)[:count]
        if x.ndim == 4 and x.stride(1) == 1:  # the same layout as x, which has channels last
            noise = noise.view(shape[0], *shape[2:], shape[1]).permute(0, 3, 1, 2)
        dropped = min(round(self.p * 2**16), 2**16 - 1)
        kept = (noise.view(shape) >= dropped - 2**15).to(x.dtype)
        return x * kept.mul_(2**16 / (2**16 - dropped))


class Random(nn.Module):
    """Fresh numbers of this shape for each image. Its input gives only the size of the batch."""

    def __init__(
        self, distribution: str, shape: Sequence[int], offset: float, scale: float
    ) -> None:
        super().__init__()
        self.draw = _DISTRIBUTIONS[distribution]
        self.shape = tuple(shape)
        self.offset = offset
        self.scale = scale

    def forward(self, x: Tensor) -> Tensor:
        return self.draw(x.new_zeros((x.shape[0], *self.shape))) * self.scale + self.offset


class Constant(nn.Module):
    value: Tensor

    def __init__(self, shape: Sequence[int], learned: bool = False) -> None:
        super().__init__()
        if learned:
            self.value = nn.Parameter(torch.empty(tuple(shape)))
        else:
            self.register_buffer("value", torch.empty(tuple(shape)))

    def forward(self) -> Tensor:
        return self.value


class Unary(nn.Module):
    """A rounding that is `straight_through` has the gradient of the identity."""

    def __init__(self, function: str, straight_through: bool = False) -> None:
        super().__init__()
        self.function = UNARY[function]
        self.straight_through = straight_through

    def forward(self, x: Tensor) -> Tensor:
        if self.straight_through and x.requires_grad:
            return straight_through(x, self.function(x))
        return self.function(x)


class Hardtanh(nn.Hardtanh):
    """Keeps its slope at the bounds, or a clip to 0..1 would hide every black pixel."""

    def forward(self, input: Tensor) -> Tensor:
        bounds = self.min_val, self.max_val
        if not input.requires_grad or bounds == _RELU6:
            return F.hardtanh(input, *bounds)
        clipped = F.hardtanh(input.detach(), *bounds)
        return torch.where(clipped == input, input, clipped)


class Binary(nn.Module):
    def __init__(self, function: str) -> None:
        super().__init__()
        self.function = BINARY[function]

    def forward(self, left: Tensor, right: Tensor) -> Tensor:
        return self.function(left, right)


class Compare(nn.Module):
    """Truth is 1 and falsehood 0, so that every value in a graph is a float."""

    def __init__(self, function: str) -> None:
        super().__init__()
        self.function = COMPARISONS[function]

    def forward(self, left: Tensor, right: Tensor) -> Tensor:
        return _with_zero_slope(self.function(left, right).to(left.dtype), left, right)


class TopK(nn.Module):
    """The k largest or smallest values along a dimension, or their positions. Argmax has k = 1."""

    def __init__(self, k: int, dim: int, largest: bool, positions: bool) -> None:
        super().__init__()
        self.k = k
        self.dim = dim
        self.largest = largest
        self.positions = positions

    def forward(self, x: Tensor) -> Tensor:
        values, places = x.topk(self.k, self.dim, self.largest)
        if not self.positions:
            return values
        if self.k == 1:  # of equal values, this takes the first
            places = (torch.argmax if self.largest else torch.argmin)(x, self.dim, keepdim=True)
        return _with_zero_slope(places.to(x.dtype), values)


class Mode(nn.Module):
    """The commonest value along a dimension, which is kept. Of equals, it is the smallest."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, x: Tensor) -> Tensor:
        same = x.unsqueeze(self.dim) == x.unsqueeze(self.dim + 1)
        counts = same.to(x.dtype).sum(self.dim)
        rarer = counts < counts.amax(self.dim, keepdim=True)
        return x.masked_fill(rarer, torch.inf).amin(self.dim, keepdim=True)


def _with_zero_slope(result: Tensor, *sources: Tensor) -> Tensor:
    """Stays in autograd's record, so that asking for the gradient gives zero and no error."""
    for source in sources:
        if source.requires_grad:
            return result.where(result.new_ones((), dtype=torch.bool), source)
    return result


class Where(nn.Module):
    def forward(self, condition: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
        return torch.where(condition != 0, chosen, other)


class Reduce(nn.Module):
    def __init__(self, function: str, dims: Sequence[int], keepdim: bool = False) -> None:
        super().__init__()
        self.function = REDUCTIONS[function]
        self.dims = tuple(dims)
        self.keepdim = keepdim

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x, self.dims, self.keepdim)


class Concat(nn.Module):
    """A part with a batch of one, such as a class token, is repeated for every image."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, *parts: Tensor) -> Tensor:
        if self.dim % parts[0].ndim:
            batch = max(part.shape[0] for part in parts)
            parts = tuple(part.expand(batch, *part.shape[1:]) for part in parts)
        return torch.cat(parts, self.dim)


class Reshape(nn.Module):
    """The dimension that grows with the batch is -1."""

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self.shape = tuple(shape)

    def forward(self, x: Tensor) -> Tensor:
        return x.reshape(self.shape)


class Permute(nn.Module):
    def __init__(self, dims: Sequence[int]) -> None:
        super().__init__()
        self.dims = tuple(dims)

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(self.dims)


class Slice(nn.Module):
    """One entry for each leading dimension: a position, or [start, stop, step]."""

    def __init__(self, index: Sequence[Any]) -> None:
        super().__init__()
        self.index = tuple(part if isinstance(part, int) else slice(*part) for part in index)

    def forward(self, x: Tensor) -> Tensor:
        return x[self.index]


class Gather(nn.Module):
    positions: Tensor

    def __init__(self, dim: int, positions: Sequence[int]) -> None:
        super().__init__()
        self.dim = dim
        places = torch.tensor(positions, dtype=torch.long, device="cpu")
        self.register_buffer("positions", places, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return x.index_select(self.dim, self.positions.to(x.device))


class Pad(nn.Module):
    """`pad` is in torch's order: before and after, from the last dimension backwards."""

    def __init__(self, pad: Sequence[int], mode: str = "constant", value: float = 0.0) -> None:
        super().__init__()
        self.pad = tuple(pad)
        self.mode = mode
        self.value = value if mode == "constant" else None

    def forward(self, x: Tensor) -> Tensor:
        if is_gpu(x.device) and self.mode in ("reflect", "replicate") and min(self.pad) >= 0:
            return gpu_layers.padded_by_slices(x, self.pad, self.mode)
        return F.pad(x, self.pad, self.mode, self.value)


def _from_torch(names: str) -> dict[str, type[nn.Module]]:
    return {name: getattr(nn, name) for name in names.split()}


WEIGHTED = _from_torch("Conv2d Linear")
NORMALISATIONS = _from_torch("BatchNorm1d BatchNorm2d LayerNorm GroupNorm LocalResponseNorm")
POOLS = _from_torch("MaxPool2d AvgPool2d") | {
    "AdaptiveAvgPool2d": gpu_layers.AdaptiveAvgPool2d,
    "AdaptiveMaxPool2d": gpu_layers.AdaptiveMaxPool2d,
}
ACTIVATIONS = _from_torch(
    "ReLU ReLU6 LeakyReLU PReLU ELU SELU CELU GELU SiLU Mish Sigmoid Tanh "
    "Hardswish Hardsigmoid Softplus Softsign"
) | {"Hardtanh": Hardtanh}
_OWN = (Dropout, Constant, Unary, Binary, Reduce, Concat, Reshape, Permute, Slice, Gather, Pad)
LAYERS: dict[str, type[nn.Module]] = {
    **WEIGHTED,
    **NORMALISATIONS,
    **POOLS,
    **ACTIVATIONS,
    **_from_torch("Softmax LogSoftmax"),
    "Upsample": gpu_layers.Upsample,
    **{layer.__name__: layer for layer in (*_OWN, Compare, Where, TopK, Mode, Random)},
}
