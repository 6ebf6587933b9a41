"""How far an image may be changed, and the geometry of that limit."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

Norm = Literal["linf", "l2"]

LEVELS = 255
_SLACK = 1e-3  # in grey levels: float32 cannot hold k/255 exactly


def per_image(values: Tensor | float) -> Tensor | float:
    """One number for each image, shaped to multiply a batch."""
    return values.view(-1, 1, 1, 1) if isinstance(values, Tensor) else values


@dataclass(frozen=True)
class Budget:
    norm: Norm
    asked: float | None  # None for no limit
    quantize: bool = True

    @property
    def epsilon(self) -> float:
        """The limit in force. On the 8-bit grid, an L∞ budget is a whole number of levels."""
        if self.asked is None:
            return math.inf
        if self.quantize and self.norm == "linf":
            return math.floor(self.asked * LEVELS + _SLACK) / LEVELS
        return self.asked

    def length(self, change: Tensor) -> Tensor:
        flat = change.flatten(1)
        return flat.abs().amax(1) if self.norm == "linf" else flat.norm(dim=1)

    def steepest(self, gradient: Tensor) -> Tensor:
        """The step of length 1 that climbs fastest."""
        if self.norm == "linf":
            return gradient.sign()
        # Scaled first, so that the squares of a tiny gradient do not vanish.
        scaled = gradient / gradient.abs().amax((1, 2, 3), keepdim=True).clamp_min(1e-37)
        return scaled / per_image(self.length(scaled).clamp_min(1))

    def project(
        self, images: Tensor, clean: Tensor, epsilon: Tensor | float | None = None
    ) -> Tensor:
        """Into the ball round `clean`, then into [0,1]. `epsilon` may narrow the ball."""
        radius = self.epsilon if epsilon is None else epsilon
        change = images - clean
        if self.norm == "linf":
            change = change.clamp(-per_image(radius), per_image(radius))  # type: ignore[arg-type]
        else:
            change = change * per_image(
                (radius / self.length(change).clamp_min(1e-12)).clamp_max(1)
            )
        return (clean + change).clamp_(0, 1)

    def noise(self, like: Tensor, random: torch.Generator) -> Tensor:
        """Uniform in the ball of radius 1."""
        if self.norm == "linf":
            return torch.rand(like.shape, generator=random, device=like.device).mul_(2).sub_(1)
        direction = self.steepest(torch.randn(like.shape, generator=random, device=like.device))
        radius = torch.rand(len(like), generator=random, device=like.device) ** (
            1 / like[0].numel()
        )
        return direction * per_image(radius)

    def admit(self, images: Tensor, clean: Tensor, epsilon: Tensor | None = None) -> Tensor:
        """The nearest thing to `images` that an attacker is allowed."""
        radius = clean.new_full((len(clean),), self.epsilon)
        if epsilon is not None:
            radius = torch.minimum(radius, epsilon)
        inside = self.project(
            torch.where(images.isnan(), clean, images.clamp(-1e6, 1e6)), clean, radius
        )
        if not self.quantize:
            return inside
        on_grid = _linf_grid if self.norm == "linf" else _l2_grid
        levels, possible = on_grid(inside * LEVELS, _levels(clean), radius * LEVELS)
        # A divisor on the device gets a true division; a plain number may become a reciprocal.
        return torch.where(possible, levels / levels.new_tensor(LEVELS), inside)

    def distance(self, images: Tensor, clean: Tensor) -> Tensor:
        """In grey levels, where a change of exactly eight of them measures exactly 8."""
        if self.quantize:
            return self.length(_levels(images) - _levels(clean))
        return self.length(images - clean) * LEVELS

    def __str__(self) -> str:
        return f"{norm_symbol(self.norm)} ε = {epsilon_text(self.epsilon, self.norm)}"


def norm_symbol(norm: Norm) -> str:
    return "L∞" if norm == "linf" else "L2"


def epsilon_text(epsilon: float, norm: Norm) -> str:
    levels = epsilon * LEVELS
    if norm == "linf" and abs(levels - round(levels)) < _SLACK and len(f"{epsilon:.6g}") > 5:
        return f"{round(levels)}/255"
    return f"{epsilon:.4g}"


def _levels(images: Tensor) -> Tensor:
    levels = images * LEVELS
    whole = levels.round()
    return torch.where((levels - whole).abs() < 1e-4, whole, levels)


def _linf_grid(wanted: Tensor, clean: Tensor, radius: Tensor) -> tuple[Tensor, Tensor]:
    """The levels, and where there is one inside the budget; an original may lie off the grid."""
    reach = per_image(radius + _SLACK)
    low, high = (clean - reach).ceil(), (clean + reach).floor()
    return wanted.round().clamp(low, high), (low <= high) & per_image(radius > 0)


def _l2_grid(wanted: Tensor, clean: Tensor, radius: Tensor) -> tuple[Tensor, Tensor]:
    """Rounds to the nearest level, then mends the length.

    Each value has a level nearer to the original and one further from it. Values move to the
    further one in the order of how close they are to it, so too long a change sheds its worst
    roundings, and a change that is everywhere under half a level does not vanish.
    """
    shape = wanted.shape
    wanted, clean = wanted.clamp(0, LEVELS).flatten(1), clean.flatten(1)
    below, above = (wanted + 1e-4).floor(), (wanted - 1e-4).ceil()
    upward = (below - clean).abs() <= (above - clean).abs()
    near, far = torch.where(upward, below, above), torch.where(upward, above, below)
    closeness, order = (wanted - near).abs().sort(dim=1, descending=True, stable=True)
    least = (near - clean).square()
    squares = least.sum(1, keepdim=True)
    grown = squares + ((far - clean).square() - least).gather(1, order).cumsum(1)
    limit = radius[:, None].square()
    deserved = (closeness >= 0.5) | (grown <= (wanted - clean).square().sum(1, keepdim=True))
    moves = torch.zeros_like(upward).scatter_(1, order, deserved & (grown <= limit))
    return torch.where(moves, far, near).view(shape), (squares <= limit).view(-1, 1, 1, 1)
