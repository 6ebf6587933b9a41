"""The settings of the genetic search: the paper's, or those that suit a costly model."""

from dataclasses import dataclass, replace
from typing import Annotated, Self

from fissure.engine.jobs.params import About
from fissure.engine.methods.generation.kuk.params import KukParams
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.info import ModelInfo

_COSTLY_GRID = 8


@dataclass(frozen=True, kw_only=True)
class GeneticParams(KukParams):
    generations: Annotated[
        int | None,
        About(
            "Generations",
            "More find more, and take longer. Auto is 50, or 16 on a grid.",
            low=1,
            high=10_000,
        ),
    ] = None
    population: Annotated[
        int | None,
        About(
            "Population",
            "Images that evolve for each target. Auto is 100, or 8 on a grid.",
            low=2,
            high=1000,
            advanced=True,
        ),
    ] = None
    grid: Annotated[
        int | None,
        About(
            "Grid",
            "Change the image in blocks, so many along each side. 0 gives each pixel its own "
            "genes, as the paper does. Auto is 0, or 8 if the model is costly.",
            low=0,
            high=4096,
            advanced=True,
        ),
    ] = None
    crossover_rate: Annotated[
        float,
        About(
            "Crossover rate",
            "The share of a child's pixels that come from its second parent.",
            low=0,
            high=1,
            advanced=True,
        ),
    ] = 0.5
    mutation_rate: Annotated[
        float | None,
        About(
            "Mutation rate",
            "The share of a child's values that get noise. Auto is 0.005, or 0.05 on a grid.",
            low=0,
            high=1,
            advanced=True,
        ),
    ] = None

    def for_costly(self, model: Classifier) -> Self:
        return replace(
            super().for_costly(model), grid=_COSTLY_GRID if self.grid is None else self.grid
        )

    def settled(self, model: ModelInfo) -> Self:
        generations, population, rate = (16, 8, 0.05) if self.grid else (50, 100, 0.005)
        return replace(
            super().settled(model),
            grid=self.grid or 0,
            generations=self.generations or generations,
            population=self.population or population,
            mutation_rate=rate if self.mutation_rate is None else self.mutation_rate,
        )

    @property
    def short_cuts(self) -> list[str]:
        grid = (
            f"A population of {self.population} changes each image in {self.grid}×{self.grid} "
            "blocks. For the paper's search, pixel by pixel, set “Grid” to 0: it takes hundreds of "
            "times as long."
        )
        return super().short_cuts + [grid] * bool(self.grid)
