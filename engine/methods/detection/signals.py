"""The signals of the combined detector, and the detector that joins them."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fissure.engine.core.draws import ImageDraws
from fissure.engine.core.progress import Steps, holding_at
from fissure.engine.methods.coverage.neurons import Neurons
from fissure.engine.methods.detection.base import Detector
from fissure.engine.methods.detection.calibration import threshold_for
from fissure.engine.methods.detection.features import FeatureDistance, features_of
from fissure.engine.methods.detection.mahalanobis import MahalanobisScore, held_out_scores
from fissure.engine.methods.uncertainty.mc_dropout import DropoutSampler
from fissure.engine.methods.uncertainty.metrics import pcs
from fissure.engine.models.gradients import log_odds_loss
from fissure.engine.results.columns import Columns, declare_column

# Each with the sign that makes it high for a shaky image.
SIGNALS = {"lcr": 1, "vro": 1, "pcs": -1, "squeezing": 1, "feature_distance": 1}
# The first three all sense nearness to the boundary, and together weigh as much as squeezing.
_WEIGHTS = (1, 1, 1, 3, 2)

_PASSES_ATTACKED = 4
_TINY = 1e-7  # about the least cross-entropy that single precision can tell from none

declare_column("squeezing", "Squeezing", "How far removing detail moves the probabilities, 0 to 2.")
declare_column(
    "feature_distance",
    "Feature distance",
    "How unlike the neurons' values are to those of benign images with the same answer.",
)


@dataclass(frozen=True)
class SignalReader:
    mutation: Detector
    sampler: DropoutSampler
    passes: int
    squeezing: Detector
    neurons: Neurons

    def read(self, images: Tensor, draws: ImageDraws) -> Steps[Columns]:
        """All signals but the last, and what that one is worked out from."""
        mutation = yield from holding_at(0, self.mutation.examine(images, draws))
        dissent = yield from holding_at(0.6, self.sampler.dissent(images, self.passes, draws))
        squeezing = yield from holding_at(0.9, self.squeezing.examine(images, draws))
        with torch.no_grad():
            features, logits = features_of(self.neurons, images)
        return {
            "lcr": mutation["score"],
            "vro": dissent.cpu().numpy() / self.passes,
            "pcs": np.nan_to_num(pcs(logits)),
            "squeezing": squeezing["score"],
            "features": features.cpu().numpy(),
            "answers": logits.argmax(1).cpu().numpy(),
        }

    def smooth(self, images: Tensor, draws: ImageDraws) -> Tensor:
        """Stand-ins for all signals but the last, with gradients and roughly normal spreads."""
        prefix = self.sampler.prefix(images)
        logits = self.sampler.plain(prefix)
        answers = logits.argmax(1)
        sampled = self.sampler.sampled(prefix, _PASSES_ATTACKED, draws).flatten(0, 1)
        doubts = log_odds_loss(sampled, answers.repeat(_PASSES_ATTACKED))
        dissent = F.logsigmoid(doubts).view(_PASSES_ATTACKED, -1).logsumexp(0)
        mutation = (self.mutation.surrogate_score(images, draws) + _TINY).log()
        squeezing = self.squeezing.surrogate_score(images, draws)
        return torch.stack([mutation, dissent, log_odds_loss(logits, answers), squeezing], 1)


class CombinedDetector:
    def __init__(self, reader: SignalReader, benign: Columns, false_alarms: float) -> None:
        """`benign` holds the signals of benign images, with `smooth` as a further column."""
        model = reader.neurons.model
        self.reader, self.benign = reader, benign
        self._distance = FeatureDistance(*_features(benign, model.device))
        distances = self._distance.held_out().cpu().numpy()
        signals = _stacked(benign | {"feature_distance": distances})
        self.mahalanobis = MahalanobisScore(signals, _WEIGHTS)
        self.threshold = threshold_for(held_out_scores(signals, _WEIGHTS), false_alarms)
        usual = [*benign["smooth"].T, distances]
        self._middle, self._spread, self._form = (
            torch.tensor(values, dtype=torch.float32, device=model.device)
            for values in (
                [np.median(column) for column in usual],
                [column.std() or 1.0 for column in usual],
                self.mahalanobis.form,
            )
        )

    def examine(self, images: Tensor, draws: ImageDraws) -> Steps[Columns]:
        found = yield from self.reader.read(images, draws)
        found["feature_distance"] = self._distance(*_features(found, images.device)).cpu().numpy()
        score = self.mahalanobis(_stacked(found))
        return {"score": score, "flagged": score > self.threshold} | {n: found[n] for n in SIGNALS}

    def surrogate_score(self, images: Tensor, draws: ImageDraws) -> Tensor:
        """The score's own formula, on the stand-ins."""
        features, logits = features_of(self.reader.neurons, images)
        distance = self._distance(features, logits.argmax(1))
        smooth = torch.cat([self.reader.smooth(images, draws), distance[:, None]], 1)
        z = (smooth - self._middle) / self._spread
        return (z @ self._form * z).sum(1)


def _features(columns: Columns, device: torch.device) -> list[Tensor]:
    return [torch.from_numpy(columns[name]).to(device) for name in ("features", "answers")]


def _stacked(columns: Columns) -> np.ndarray:
    return np.stack([sign * columns[name] for name, sign in SIGNALS.items()], 1).astype(np.float64)
