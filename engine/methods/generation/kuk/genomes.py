"""What an individual of the genetic search is made of, and the image that it stands for.

Genes are shaped (rows, individuals, channels, height, width).
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from fissure.engine.methods.attacks.threat_model import ThreatModel
from fissure.engine.methods.generation.kuk.targets import Targets

_NEVER = 1e-30
_STRENGTH_RANGE = 0.15  # as a logarithm
_BOLDNESS_RANGE = 3.0  # some children stay near their parents, and some go far


@dataclass(frozen=True)
class PixelGenome:
    """The paper's: the genes are the image."""

    threat_model: ThreatModel

    def first(self, clean: Tensor, count: int, random: torch.Generator) -> Tensor:
        """For one seed. Each has its own strength of noise, or all could start misclassified."""
        clean = clean.expand(count, -1, -1, -1)
        strength = self.threat_model.epsilon * uniform(clean[:, :1, :1, :1], random)
        return clean + strength * self.threat_model.noise(clean, random)

    def mutated(self, genes: Tensor, rate: float, random: torch.Generator) -> Tensor:
        """For one population. Each value gains uniform noise with probability `rate`."""
        draws = uniform(genes, random).div_(rate or _NEVER)  # those below 1 are uniform again
        noise = torch.where(draws < 1, 2 * draws - 1, 0)
        return genes.add_(noise, alpha=self.threat_model.epsilon)

    def repaired(self, targets: Targets, genes: Tensor) -> Tensor:
        return targets.projected(genes, self.threat_model.quantize)

    def images(self, targets: Targets, genes: Tensor) -> Tensor:
        return genes


@dataclass(frozen=True)
class GridGenome:
    """The genes are a change on a coarse grid. Each then matters enough to be selected for."""

    threat_model: ThreatModel
    cells: int

    def first(self, clean: Tensor, count: int, random: torch.Generator) -> Tensor:
        channels, height, width = clean.shape
        blank = clean.new_zeros(count, channels, min(self.cells, height), min(self.cells, width))
        strength = self.threat_model.epsilon * uniform(blank[:, :1, :1, :1], random)
        return strength * self.threat_model.noise(blank, random).sign()

    def mutated(self, genes: Tensor, rate: float, random: torch.Generator) -> Tensor:
        """Values flip, and the strength of the whole change varies.

        Added noise would only ever raise that strength, which drives most models to one class.
        """
        each = genes[:, :1, :1, :1]
        boldness = _BOLDNESS_RANGE ** self.threat_model.noise(each, random)
        flipped = torch.where(uniform(genes, random) < rate * boldness, -genes, genes)
        return flipped * (_STRENGTH_RANGE * boldness * self.threat_model.noise(each, random)).exp()

    def repaired(self, targets: Targets, genes: Tensor) -> Tensor:
        return genes.clamp(-self.threat_model.epsilon, self.threat_model.epsilon)

    def images(self, targets: Targets, genes: Tensor) -> Tensor:
        change = F.interpolate(genes.flatten(0, 1), targets.clean.shape[2:], mode="nearest")
        changed = targets.clean[:, None] + change.unflatten(0, genes.shape[:2])
        return targets.projected(changed, self.threat_model.quantize)


Genome = PixelGenome | GridGenome


def uniform(like: Tensor, random: torch.Generator) -> Tensor:
    return torch.rand(like.shape, generator=random, device=like.device)
