"""Pixel deflection overwrites a few pixels with their neighbours, then denoises with wavelets.

Prakash, Moran, Garber, DiLillo and Storer, "Deflecting Adversarial Attacks with Pixel Deflection"
(2018, arXiv:1801.08926).
"""

from dataclasses import dataclass, replace
from typing import Annotated, Self

from fissure.engine.jobs.params import About
from fissure.engine.jobs.run_info import RunInfo
from fissure.engine.methods.defences.transform_base import (
    InputTransformParams,
    is_small,
    register_transform,
)
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.info import ModelInfo
from fissure.engine.models.input_transforms.settings import (
    MOST_DEFLECTIONS,
    WIDEST_WINDOW,
    Deflection,
)
from fissure.engine.results.blocks import Note

_SIGMA, _SIGMA_ON_PHOTOS = 0.04, 0.02


@dataclass(frozen=True, kw_only=True)
class DeflectionParams(InputTransformParams):
    deflections: Annotated[
        int | None,
        About(
            "Deflections",
            "How many values are overwritten. Auto is 200, or 20 for small images.",
            low=0,
            high=MOST_DEFLECTIONS,
        ),
    ] = None
    window: Annotated[
        int | None,
        About(
            "Window",
            "How many pixels away the neighbour may be. Auto is 10, or 2 for small images.",
            low=1,
            high=WIDEST_WINDOW,
            advanced=True,
        ),
    ] = None
    sigma: Annotated[
        float | None,
        About(
            "Noise σ",
            "The size of the noise that is removed afterwards; 0 for none. Auto is the paper's "
            "0.04 for small images, and 0.02 for photos, which the paper's leaves blocky.",
            low=0,
            high=1,
            advanced=True,
        ),
    ] = None

    def sized(self, model: Classifier) -> Self:
        gentle = self.sigma is None and not is_small(model.info)
        return replace(super().sized(model), sigma=_SIGMA_ON_PHOTOS if gentle else self.sigma)

    def settled(self, model: ModelInfo) -> Self:
        deflections, window = (20, 2) if is_small(model) else (200, 10)
        return replace(
            super().settled(model),
            deflections=deflections if self.deflections is None else self.deflections,
            window=self.window or window,
            sigma=_SIGMA if self.sigma is None else self.sigma,
        )

    def departures(self, run: RunInfo) -> list[Note]:
        if "sigma" not in run.asked or self.sigma == _SIGMA:
            return []
        text = (
            f"Less noise is removed than in the paper, whose “Noise σ” of {_SIGMA:g} turns fine "
            "detail into blocks, and can cost a model for photos much accuracy."
        )
        return [Note(text)]

    def transform(self, seed: int) -> Deflection:
        assert self.deflections is not None and self.window and self.sigma is not None
        return Deflection(self.deflections, self.window, self.sigma, seed)


register_transform(
    "pixel-deflection",
    "Pixel deflection",
    "Makes a model that overwrites a few random pixels with their neighbours and then removes "
    "noise, with no training. A fresh attack shows whether it stops anyone who knows about it.",
    DeflectionParams,
    paper='Prakash, Moran, Garber, DiLillo and Storer, "Deflecting Adversarial Attacks with Pixel '
    'Deflection"',
    rank=76,
)
