"""The threat model: how far an image may be changed, and the geometry of that limit."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from fissure.engine.core.devices import is_gpu
from fissure.engine.core.draws import ImageDraws

Norm = Literal["linf", "l2"]

LEVELS = 255
_SLACK = 1e-3  # in grey levels: float32 cannot hold k/255 exactly
_L2_SLACK = 1 + 1e-6


def per_image(values: Tensor | float) -> Tensor | float:
    """One number for each image, shaped to multiply a batch."""
    return values.view(-1, 1, 1, 1) if isinstance(values, Tensor) else values


@dataclass(frozen=True)
class ThreatModel:
    norm: Norm
    asked: float | None  # the ε that was asked for; None for no limit
    quantize: bool = True  # whether images must have 8 bits

    @property
    def epsilon(self) -> float:
        """The limit in force. On the 8-bit grid, an L∞ budget is a whole number of levels."""
        if self.asked is None:
            return math.inf
        if self.whole_levels:
            return math.floor(self.asked * LEVELS + _SLACK) / LEVELS
        return self.asked

    @property
    def whole_levels(self) -> bool:
        """Whether the size of a change goes up in whole grey levels."""
        return self.quantize and self.norm == "linf"

    def widest(self, like: Tensor) -> float:
        """The largest radius worth trying: the limit, or the diameter of all such images."""
        return min(self.epsilon, 1.0 if self.norm == "linf" else math.sqrt(like[0].numel()))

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

    def step(
        self,
        images: Tensor,
        gradient: Tensor,
        step_size: Tensor | float,
        clean: Tensor,
        epsilon: Tensor | None = None,
    ) -> Tensor:
        """Takes one step of projected gradient ascent. `epsilon` may narrow the ball."""
        direction = self.steepest(gradient)
        if isinstance(step_size, Tensor):
            moved = torch.addcmul(images, step_size.view(-1, 1, 1, 1), direction)
        else:
            moved = images.add(direction, alpha=step_size)
        return self.project(moved, clean, epsilon)

    def project(
        self, images: Tensor, clean: Tensor, epsilon: Tensor | float | None = None
    ) -> Tensor:
        """Projects into the ball round `clean`, then into [0,1]. `epsilon` may narrow the ball."""
        radius = self.epsilon if epsilon is None else epsilon
        change = images - clean
        if self.norm == "linf":
            change = change.clamp(-per_image(radius), per_image(radius))  # type: ignore[arg-type]
        else:
            shrink = (radius / self.length(change).clamp_min(1e-12)).clamp_max(1)
            change = change * per_image(shrink)
        return (clean + change).clamp_(0, 1)

    def random_start(
        self, clean: Tensor, random: torch.Generator, epsilon: Tensor | None = None
    ) -> Tensor:
        """Draws a point uniformly from the ball round each image, and clips it to [0,1]."""
        radius = self.epsilon if epsilon is None else epsilon
        return (clean + per_image(radius) * self.noise(clean, random)).clamp_(0, 1)

    def noise(self, like: Tensor, random: torch.Generator) -> Tensor:
        """Draws uniformly from the ball of radius 1."""
        if self.norm == "linf":
            return torch.rand(like.shape, generator=random, device=like.device).mul_(2).sub_(1)
        direction = self.steepest(torch.randn(like.shape, generator=random, device=like.device))
        volume = torch.rand(len(like), generator=random, device=like.device)
        return direction * per_image(volume ** (1 / like[0].numel()))

    def own_noise(self, draws: ImageDraws, shape: torch.Size) -> Tensor:
        """As `noise`, but each image gets the same whichever others are drawn for."""
        cube = draws.uniform(*shape)
        if self.norm == "linf":
            return cube
        radius = draws.uniform().abs() ** (1 / shape.numel())
        return self.steepest(cube.erfinv_()) * per_image(radius)

    def admit(self, images: Tensor, clean: Tensor, epsilon: Tensor | None = None) -> Tensor:
        """The nearest thing to `images` that an attacker is allowed.

        `epsilon` may narrow the ball, but not so far that it holds no 8-bit image.
        """
        images = torch.where(images.isnan(), clean, images.clamp(-1e6, 1e6))
        radius = clean.new_full((len(clean),), self.epsilon)
        if not self.quantize:
            return self.project(
                images, clean, radius if epsilon is None else radius.minimum(epsilon)
            )
        origin = _levels(clean)
        offset = self.length(origin.round() - origin)
        if epsilon is not None:
            radius = radius.minimum(epsilon.maximum(offset / LEVELS))
        inside = self.project(images, clean, radius)
        if self.norm == "linf":
            levels = _linf_grid(inside * LEVELS, origin, radius * LEVELS)
        else:
            levels = _l2_grid(inside * LEVELS, origin, radius * LEVELS, offset)
        # A divisor on the device gets a true division; a plain number may become a reciprocal.
        on_grid = levels / levels.new_full((), LEVELS)
        return torch.where(self._reaches(offset).view(-1, 1, 1, 1), on_grid, inside)

    def reaches_grid(self, clean: Tensor) -> Tensor:
        """Whether any 8-bit image is inside the budget. Originals need not have 8 bits."""
        origin = _levels(clean)
        return self._reaches(self.length(origin.round() - origin))

    def _reaches(self, offset: Tensor) -> Tensor:
        return (offset <= self.epsilon * LEVELS) & (self.epsilon > 0)

    def distance(self, images: Tensor, clean: Tensor) -> Tensor:
        """Measures in grey levels, so that a change of exactly eight of them measures exactly 8."""
        if self.quantize:
            return self.length(_levels(images) - _levels(clean))
        return self.length(images - clean) * LEVELS

    def __str__(self) -> str:
        if self.asked is None:
            return f"{norm_symbol(self.norm)} without a limit"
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


def _linf_grid(wanted: Tensor, clean: Tensor, radius: Tensor) -> Tensor:
    reach = per_image(radius + _SLACK)
    return wanted.round().clamp((clean - reach).ceil(), (clean + reach).floor())


def _l2_grid(wanted: Tensor, clean: Tensor, radius: Tensor, offset: Tensor) -> Tensor:
    """Rounds inside the L2 ball. The original's `offset` from the grid uses up some radius."""
    levels, fits = _l2_rounding(wanted, clean, radius)
    if not is_gpu(fits.device) and fits.all():  # asking a GPU would make the CPU wait
        return levels
    room = (radius.square() - offset.square()).clamp_min(0).sqrt()
    length = (wanted - clean).flatten(1).norm(dim=1).clamp_min(1e-12)
    shortened = clean + (wanted - clean) * per_image((room / length).clamp_max(1))
    return levels.where(fits.view(-1, 1, 1, 1), _l2_rounding(shortened, clean, radius)[0])


def _l2_rounding(wanted: Tensor, clean: Tensor, radius: Tensor) -> tuple[Tensor, Tensor]:
    """Rounds to the nearest level, then mends the length. Also says whether the result fits.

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
    limit = radius[:, None].square() * _L2_SLACK
    deserved = (closeness >= 0.5) | (grown <= (wanted - clean).square().sum(1, keepdim=True))
    moves = torch.zeros_like(upward).scatter_(1, order, deserved & (grown <= limit))
    return torch.where(moves, far, near).view(shape), (squares <= limit)[:, 0]
