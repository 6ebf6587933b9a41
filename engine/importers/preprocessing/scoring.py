"""Tries ways of feeding a network on calibration images, and drops the worse ones early."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor
from torch.nn import functional as F

from fissure.engine.core.progress import Steps
from fissure.engine.data.dataset import DatasetSubset
from fissure.engine.data.shapes import Fit
from fissure.engine.importers.preprocessing import adversarial_data
from fissure.engine.importers.preprocessing.class_order import best_order
from fissure.engine.importers.successive_halving import growing, successive_halving
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.gradients import input_gradient
from fissure.engine.models.info import Preprocessing
from fissure.engine.models.label_map import ClassOrder, ClassOrders, as_outputs
from fissure.engine.models.network import Network
from fissure.engine.models.probe import usable_device

_TRIAL_VALUES = 2**29  # computed by one whole trial: a costly model sees fewer images
_FEWEST_IMAGES = 64
_FINALISTS = 3
_EPSILON_ON_GREY, _EPSILON_ON_COLOUR = 0.3, 8 / 255  # what adversarial training commonly uses
CLEAR_GAP = 7.0  # odds of a thousand to one
HOPELESS_GAP = 20.0
# In nats. The nearest other kind, −1..1 for ImageNet's std, has a fifth of the variance: 0.6.
_DRIFT_BETWEEN_PHOTOS = 0.25
_STATISTICS_VALUES = 2**19
_TEMPERATURES = [1.5**k for k in range(-28, 6)]


class Calibration:
    """A network on its device, with the images as it takes them."""

    def __init__(
        self,
        model: Classifier,
        orders: ClassOrders,
        sample: DatasetSubset,
        device: torch.device,
        hinted: Sequence[Preprocessing] = (),
    ) -> None:
        self.model = model
        self.hinted = hinted  # by its architecture or its exporter
        self.orders = orders
        self.placed = model.placed(usable_device(model, device))
        affordable = _TRIAL_VALUES // self.placed.values_per_image
        self.is_costly = affordable < _FEWEST_IMAGES
        self.sample = sample.head(max(affordable, _FEWEST_IMAGES))
        self._images = np.empty((0, *model.info.input_shape), np.float32)

    def with_fit(self, fit: Fit) -> "Calibration":
        """The same network, not copied, with the images brought to its size in another way."""
        twin = copy.copy(self)
        twin.model = Classifier(self.model.network, replace(self.model.info, fit=fit))
        twin._images = self._images[:0]
        return twin

    def images(self, start: int, stop: int) -> Tensor:
        if stop > len(self._images):
            more = DatasetSubset(self.sample.dataset, self.sample.rows[len(self._images) : stop])
            if len(more):
                read = more.images(self.model.info.input_shape, self.model.info.fit)
                self._images = np.concatenate([self._images, read])
        return torch.from_numpy(self._images[start:stop]).to(self.placed.device)


@dataclass(frozen=True)
class TrialScore:
    losses: np.ndarray  # for each image
    correct: np.ndarray  # empty if there are no labels
    order: ClassOrder | None


class PreprocessingTrial:
    def __init__(self, calibration: Calibration, preprocessing: Preprocessing) -> None:
        self.calibration = calibration
        self.preprocessing = preprocessing
        info = replace(calibration.model.info, preprocessing=preprocessing)
        self.model = Classifier(calibration.placed.network, info).to(calibration.placed.device)
        self.logits = torch.empty(0, info.classes, device="cpu")
        self.score = TrialScore(np.empty(0), np.empty(0, bool), None)

    def extend(self, count: int) -> Steps[None]:
        count, size = min(count, len(self.calibration.sample)), self.calibration.placed.batch_size
        if count <= len(self.logits):
            return
        for start in range(len(self.logits), count, size):
            yield None
            with torch.no_grad():
                logits = self.model(self.calibration.images(start, min(start + size, count)))
            self.logits = torch.cat([self.logits, logits.float().cpu()])
        self.score = self._scored()

    def _scored(self) -> TrialScore:
        logits, data = self.logits.nan_to_num(0, 1e6, -1e6), self.calibration.sample.dataset.info
        if not data.labelled:
            return TrialScore(_unlabelled_losses(logits), np.empty(0, bool), ClassOrder({}))
        labels = self.calibration.sample.labels[: len(logits)]
        order = best_order(self.calibration.orders, data.class_names, labels, logits.numpy())
        if order is None:
            guessing = np.full(len(labels), np.log(logits.shape[1]))
            return TrialScore(guessing, np.zeros(len(labels), bool), None)
        targets = torch.from_numpy(as_outputs(labels, data, order.mapping))
        # At its best temperature, so that a choice earns nothing by merely scaling the logits.
        losses = [F.cross_entropy(logits * t, targets, reduction="none") for t in _TEMPERATURES]
        best = min(losses, key=torch.mean)
        return TrialScore(best.numpy(), (logits.argmax(1) == targets).numpy(), order)

    @property
    def is_hinted(self) -> bool:
        return self.preprocessing in self.calibration.hinted

    @property
    def hint_stands(self) -> bool:
        """A fine-tuned network often keeps the statistics of the images it was pretrained on."""
        return self.is_hinted and (self.batch_norm_drift or 0) < _DRIFT_BETWEEN_PHOTOS

    @property
    def loss(self) -> float:
        return float(self.score.losses.mean())

    def loss_gap(self, other: "PreprocessingTrial") -> float:
        """Gives the difference in negative log-likelihood of the labels, in nats."""
        count = min(len(self.score.losses), len(other.score.losses))
        return float((self.score.losses[:count] - other.score.losses[:count]).sum())

    def recovery(self, count: int) -> Steps[adversarial_data.Recovery | None]:
        """Tries rotated images, with classes as named. Gives None if they cannot be adversarial."""
        calibration, data = self.calibration, self.calibration.sample.dataset.info
        order, size = calibration.orders.first, calibration.placed.batch_size
        own_size = data.shape and data.shape[1:] == self.model.info.input_shape[1:]
        if not (data.labelled and own_size and isinstance(order, ClassOrder)):
            return None
        count = min(count, len(calibration.sample), adversarial_data.MOST_IMAGES)
        yield from self.extend(count)
        targets = torch.from_numpy(
            as_outputs(calibration.sample.labels[:count], data, order.mapping)
        )
        if (self.logits[:count].argmax(1) != targets).sum() < adversarial_data.LEAST_GAIN * count:
            return None
        logits = []
        for images in adversarial_data.rotated(calibration.images(0, count).cpu()).split(size):
            yield None
            with torch.no_grad():
                logits.append(self.model(images.to(calibration.placed.device)).float().cpu())
        return adversarial_data.Recovery.of(self.logits[:count], torch.cat(logits), targets)

    @torch.enable_grad()
    def fgsm_robustness(self) -> float:
        """Measures the share of predictions that survive FGSM at the usual ε."""
        info = self.model.info
        if "gradients" not in info.capabilities:
            return 0.0
        images = self.calibration.images(0, min(self.calibration.placed.nominal_batch, 128)).clone()
        logits = self.model(images.requires_grad_())
        predictions = logits.argmax(1, keepdim=True)
        # A margin, because a confident softmax has no slope left to follow.
        rival = logits.scatter(1, predictions, -torch.inf).amax(1, keepdim=True)
        gradient = input_gradient(rival - logits.gather(1, predictions), images)
        epsilon = _EPSILON_ON_GREY if info.input_shape[0] == 1 else _EPSILON_ON_COLOUR
        with torch.no_grad():
            after = self.model((images + epsilon * gradient.sign()).clamp(0, 1))
        return float((after.argmax(1, keepdim=True) == predictions).float().mean())

    @cached_property
    def batch_norm_drift(self) -> float | None:
        """Measures how far the first BatchNorm's input is from its stored statistics, in nats."""
        network = self.model.network
        if not isinstance(network, Network):
            return None
        wiring = enumerate(network.wiring)
        index = next((i for i, node in wiring if node.op.startswith("BatchNorm")), None)
        if index is None:
            return None
        layer, source = network.layers[index], network.wiring[index].inputs[0]
        state = layer.state_dict()
        if not state["running_mean"].any():  # never trained
            return None
        count = max(_STATISTICS_VALUES // int(np.prod(self.model.info.input_shape)), 16)
        with torch.no_grad():
            values = network(self.model.prepare(self.calibration.images(0, count)), stop=source)
        values = values.transpose(0, 1).flatten(1)
        floor = 1e-3 * state["running_var"].mean() + 1e-12  # a dead channel says nothing
        stored, seen = state["running_var"] + floor, values.var(1, correction=0) + floor
        shift = (values.mean(1) - state["running_mean"]) ** 2
        divergence = shift / (stored * seen).sqrt() + (seen / stored).log() ** 2 / 2
        return float(divergence.mean().nan_to_num(1e9) / 2)


def _unlabelled_losses(logits: Tensor) -> np.ndarray:
    """Stands in for the loss: low when each image has a clear winner, and not all the same one."""
    logits = logits - logits.mean(1, keepdim=True)
    beliefs = (2 * logits / (logits.std() + 1e-12)).softmax(1)
    best = beliefs.argmax(1)
    return (beliefs.mean(0)[best] / beliefs.amax(1)).log1p().numpy()


def race(
    trials: Sequence[PreprocessingTrial], *, head_start: bool = False
) -> Steps[Sequence[PreprocessingTrial]]:
    """Drops the worse trials. The rest keep their order, and have seen every image.

    With `head_start`, the first is to be kept unless another is better by `CLEAR_GAP`.
    """
    most = min(len(trial.calibration.sample) for trial in trials)
    classes = len(trials[0].calibration.sample.dataset.info.class_names)
    start = max(
        most // 8, 8, 3 * classes if trials[0].calibration.orders.open and classes < 20 else 0
    )
    values = max(trial.calibration.placed.values_per_image for trial in trials)
    cheap = 4 * most * values < _TRIAL_VALUES

    if head_start:
        trials = yield from _able_to_win(trials, start)

    def score(
        left: Sequence[PreprocessingTrial], count: int
    ) -> Steps[Sequence[PreprocessingTrial]]:
        for trial in left:
            yield from trial.extend(count)
        if count < most:
            yield count / most
        return left

    def survivors(left: Sequence[PreprocessingTrial], count: int) -> list[PreprocessingTrial]:
        ranked = sorted(left, key=lambda trial: trial.loss)
        close = [trial for trial in ranked if trial.loss_gap(ranked[0]) < HOPELESS_GAP]
        kept = close if cheap else close[: max(len(left) // 2, _FINALISTS)]
        # A few images cannot part near twins, so the likeliest choices need a clear defeat.
        kept += [
            min(close, key=lambda trial: trial.batch_norm_drift or 0),
            min(close, key=left.index),
        ]
        kept += [trial for trial in close if trial.is_hinted]
        return [trial for trial in left if trial in kept]

    counts = [*growing(start, factor=2, below=most), most]
    halving = successive_halving(trials, counts, score=score, survivors=survivors, finalists=1)
    return (yield from halving)


def _able_to_win(
    trials: Sequence[PreprocessingTrial], count: int
) -> Steps[list[PreprocessingTrial]]:
    """Loss only adds up, so a rival's first few images can show that it will not win clearly."""
    first, *rivals = trials
    yield from first.extend(len(first.calibration.sample))
    allowance = first.score.losses.sum() - CLEAR_GAP
    if allowance <= 0:
        return [first]
    for rival in rivals:
        yield from rival.extend(count)
    return [first, *(rival for rival in rivals if rival.score.losses.sum() < allowance)]
