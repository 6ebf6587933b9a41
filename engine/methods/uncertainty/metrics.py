"""The uncertainty measures: PCS, VRO, variation ratio, predictive entropy, mutual information."""

import numpy as np
import torch
from torch import Tensor

from fissure.engine.results.columns import Columns, declare_column

LOW_PCS, HIGH_PCS = 0.3, 0.7
LOW_VRO_TENTHS, HIGH_VRO_TENTHS = 4, 6
PATTERNS = ("HL", "LH", "HH", "LL", "middle")

declare_column(
    "pcs", "Confidence (PCS)", "The top probability less the second. Near 0 is a close call."
)
declare_column("vro", "Instability (VRO)", "The share of dropout passes that change the answer.")
declare_column(
    "vr",
    "Variation ratio (VR)",
    "The share of dropout passes that differ from their commonest answer.",
)
declare_column(
    "pe", "Predictive entropy (PE)", "How spread out the mean dropout probabilities are."
)
declare_column("mi", "Mutual information (MI)", "How much the dropout passes disagree.")
declare_column("votes", "Dropout votes", "The answer of each dropout pass.")
declare_column("pattern", "Pattern", "High or low confidence, then high or low instability.")


def pcs(logits: Tensor) -> np.ndarray:
    """The prediction confidence score: the top probability less the second."""
    top = logits.cpu().double().softmax(1).topk(2).values
    return (top[:, 0] - top[:, 1]).numpy()


def _entropy(probabilities: Tensor) -> Tensor:
    return -torch.special.xlogy(probabilities, probabilities).sum(-1)


class DropoutTally:
    """Running totals over dropout passes, so that their probabilities need not be kept."""

    def __init__(self, logits: Tensor) -> None:
        """`logits` come from one pass with dropout off."""
        self._logits = logits
        self._votes: list[Tensor] = []
        self._probabilities = torch.zeros_like(logits)
        self._entropy = logits.new_zeros(len(logits))

    def add(self, logits: Tensor) -> None:
        """`logits` are shaped (passes, images, classes)."""
        probabilities = logits.softmax(-1)
        self._votes.append(logits.argmax(-1))
        self._probabilities += probabilities.sum(0)
        self._entropy += _entropy(probabilities).sum(0)

    def columns(self) -> Columns:
        votes, prediction = torch.cat(self._votes).T.cpu(), self._logits.argmax(1).cpu()
        passes = votes.shape[1]
        dissent = (votes != prediction[:, None]).sum(1).numpy()
        commonest = (votes == votes.mode(1, keepdim=True).values).sum(1).numpy()
        entropy = _entropy(self._probabilities.cpu().double() / passes).numpy()
        confidence = pcs(self._logits)
        return {
            "prediction": prediction.numpy(),
            "pcs": confidence,
            "vro": dissent / passes,
            "vr": (passes - commonest) / passes,
            "pe": entropy,
            "mi": (entropy - self._entropy.cpu().numpy() / passes).clip(0),
            "pattern": patterns(confidence, dissent, passes),
            "votes": votes.numpy().astype(np.min_scalar_type(self._logits.shape[1])),
        }


def patterns(confidence: np.ndarray, dissent: np.ndarray, passes: int) -> np.ndarray:
    """VRO is compared in whole counts: in floating point, 1 - 30/50 is below 0.4."""
    low, high = confidence < LOW_PCS, confidence > HIGH_PCS
    stable, unstable = (
        10 * dissent < LOW_VRO_TENTHS * passes,
        10 * dissent > HIGH_VRO_TENTHS * passes,
    )
    cases = [high & stable, low & unstable, high & unstable, low & stable]
    return np.select(cases, PATTERNS[:4], PATTERNS[4])
