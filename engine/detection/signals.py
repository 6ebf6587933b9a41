"""The four signals of the combined detector, and the detector that joins them."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fissure.engine.columns import Columns, declare_column
from fissure.engine.coverage.neurons import Neurons
from fissure.engine.detection.calibration import threshold_for
from fissure.engine.detection.detector import Detector, odds_against
from fissure.engine.detection.features import FeatureDistance, features_of
from fissure.engine.detection.oddity import Oddity
from fissure.engine.progress import Steps, holding_at
from fissure.engine.uncertainty.sampling import Sampler

SIGNALS = ("lcr", "vro", "squeezing", "feature_distance")

_PASSES_ATTACKED = 4
_TINY = 1e-7  # about the least cross-entropy that single precision can tell from none

declare_column("squeezing", "Squeezing", "How far removing detail moves the probabilities, 0 to 2.")
declare_column(
    "feature_distance",
    "Feature distance",
    "How unlike the neurons' values are to those of benign images with the same answer.",
)


@dataclass(frozen=True)
class Instruments:
    mutation: Detector
    sampler: Sampler
    passes: int
    squeezing: Detector
    neurons: Neurons

    def read(self, images: Tensor, random: torch.Generator) -> Steps[Columns]:
        """The first three signals, and what the fourth is worked out from."""
        mutation = yield from holding_at(0, self.mutation.examine(images, random))
        dissent = yield from holding_at(0.6, self.sampler.dissent(images, self.passes, random))
        squeezing = yield from holding_at(0.9, self.squeezing.examine(images, random))
        with torch.no_grad():
            features, answers = features_of(self.neurons, images)
        return {
            "lcr": mutation["score"],
            "vro": dissent.cpu().numpy() / self.passes,
            "squeezing": squeezing["score"],
            "features": features.cpu().numpy(),
            "answers": answers.cpu().numpy(),
        }

    def smooth(self, images: Tensor, random: torch.Generator) -> Tensor:
        """Stand-ins for the first three that have gradients, and roughly normal spreads."""
        prefix = self.sampler.prefix(images)
        answers = self.sampler.plain(prefix.detach()).argmax(1).repeat(_PASSES_ATTACKED)
        sampled = self.sampler.sampled(prefix, _PASSES_ATTACKED, random).flatten(0, 1)
        dissent = F.logsigmoid(odds_against(sampled, answers)).view(_PASSES_ATTACKED, -1)
        mutation = (self.mutation.suspicion(images, random) + _TINY).log()
        squeezing = self.squeezing.suspicion(images, random)
        return torch.stack([mutation, dissent.logsumexp(0), squeezing], 1)


class CombinedDetector:
    def __init__(self, instruments: Instruments, benign: Columns, false_alarms: float) -> None:
        """`benign` is what the instruments read for benign images, with `smooth` as a column."""
        model = instruments.neurons.model
        self.instruments = instruments
        self._distance = FeatureDistance(
            benign["features"], benign["answers"], model.info.classes, model.device
        )
        signals = _stacked(benign | {"feature_distance": self._distance.held_out})
        self.oddity = Oddity(signals)
        self.threshold = threshold_for(self.oddity(signals), false_alarms)
        usual = [*benign["smooth"].T, np.log1p(self._distance.held_out)]
        self._middle, self._spread, self._form = (
            torch.tensor(values, dtype=torch.float32, device=model.device)
            for values in (
                [np.median(column) for column in usual],
                [column.std() or 1.0 for column in usual],
                self.oddity.form,
            )
        )

    def examine(self, images: Tensor, random: torch.Generator) -> Steps[Columns]:
        found = yield from self.instruments.read(images, random)
        given = (torch.from_numpy(found.pop(n)).to(images.device) for n in ("features", "answers"))
        found["feature_distance"] = self._distance(*given).cpu().numpy()
        score = self.oddity(_stacked(found))
        return {"score": score, "flagged": score > self.threshold, **found}

    def suspicion(self, images: Tensor, random: torch.Generator) -> Tensor:
        """The score's own formula, on the stand-ins."""
        distance = self._distance(*features_of(self.instruments.neurons, images))
        smooth = torch.cat([self.instruments.smooth(images, random), distance.log1p()[:, None]], 1)
        z = (smooth - self._middle) / self._spread
        return (z @ self._form * z).sum(1)


def _stacked(columns: Columns) -> np.ndarray:
    return np.stack([columns[name] for name in SIGNALS], 1).astype(np.float64)
