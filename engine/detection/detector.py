"""What every detector offers, so that any of them can be scored, combined and attacked."""

from typing import Protocol

import torch
from torch import Tensor

from fissure.engine.columns import Columns
from fissure.engine.progress import Steps


class Detector(Protocol):
    """Fitted to one model, on calibration or training images, and never on evaluation ones."""

    def examine(self, images: Tensor, random: torch.Generator) -> Steps[Columns]:
        """`score`, higher for what looks adversarial, and `flagged`; then any of its own."""

    def suspicion(self, images: Tensor, random: torch.Generator) -> Tensor:
        """One value per image that rises with `score` and has a useful gradient.

        It is for the attacker who knows the defence, and may be a noisy estimate.
        """
