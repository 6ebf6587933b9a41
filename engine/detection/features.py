"""How far an image's neuron values lie from those of benign images with the same answer."""

import numpy as np
import torch
from torch import Tensor

from fissure.engine.coverage.neurons import Neurons

_MOST_NEURONS = 256  # a thousand images cannot tell how more than these vary together
_FOLDS = 5
_LEAST_SPREAD = 0.05  # of the mean spread, for neurons that hardly ever fire
_RIDGE = 3e-4  # small: attacks show most in the directions in which benign images do not vary


def features_of(neurons: Neurons, images: Tensor) -> tuple[Tensor, Tensor]:
    """The values of neurons from all over the network, and the model's answers."""
    reading = neurons.read(images)
    picked = np.linspace(0, neurons.count - 1, min(neurons.count, _MOST_NEURONS)).round()
    values = reading.values[:, torch.from_numpy(picked).long().to(images.device)]
    return values.nan_to_num(0, 0, 0), reading.logits.argmax(1)


class FeatureDistance:
    """The Mahalanobis distance from the mean of the class, with one covariance for all classes.

    An image lies much nearer to a fit that it took part in. So there are several fits, each
    without a fifth of the images, and `held_out` has each image's distance under the fit that
    left it out: that is how far fresh benign images will lie.
    """

    def __init__(
        self, values: np.ndarray, answers: np.ndarray, classes: int, device: torch.device
    ) -> None:
        values, folds = values.astype(np.float64), np.arange(len(values)) % _FOLDS
        self.held_out = np.empty(len(values))
        self._fits = []
        for fold in np.unique(folds):
            out = folds == fold
            kept = out if out.all() else ~out
            means, whitening = _fit(values[kept], answers[kept], classes)
            offsets = (values[out] - means[answers[out]]) @ whitening
            self.held_out[out] = np.linalg.norm(offsets, axis=1)
            self._fits.append([torch.from_numpy(a).float().to(device) for a in (means, whitening)])

    def __call__(self, values: Tensor, answers: Tensor) -> Tensor:
        offsets = [(values - means[answers]) @ whitening for means, whitening in self._fits]
        return torch.stack(offsets).norm(dim=2).mean(0)


def _fit(values: np.ndarray, answers: np.ndarray, classes: int) -> tuple[np.ndarray, np.ndarray]:
    # Each class is given one average image more, so that a class without any has a mean too.
    totals = np.tile(values.mean(0), (classes, 1))
    np.add.at(totals, answers, values)
    means = totals / (np.bincount(answers, minlength=classes) + 1)[:, None]
    spread = values.std(0)
    spread += _LEAST_SPREAD * spread.mean() or 1.0
    residuals = (values - means[answers]) / spread
    covariance = residuals.T @ residuals / len(values)
    covariance += (_RIDGE * covariance.diagonal().mean() or 1.0) * np.eye(len(covariance))
    return means, np.linalg.inv(np.linalg.cholesky(covariance)).T / spread[:, None]
