"""Compares many possible networks on the calibration images, cheaply.

The evidence is the loss, and how far the values that reach each BatchNorm stray from the
statistics that it stored in training. Networks that begin alike share that part of the work.
"""

import math
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from fissure.engine.core.errors import UserError
from fissure.engine.data import imagenet
from fissure.engine.data.dataset import DatasetSubset
from fissure.engine.data.shapes import Fit, Shape, is_large
from fissure.engine.importers.preprocessing import adversarial_data, presets
from fissure.engine.importers.successive_halving import growing, successive_halving
from fissure.engine.models.classifier import Classifier, as_logits
from fissure.engine.models.info import ModelInfo, ModelOptions, Preprocessing
from fissure.engine.models.label_map import as_outputs, map_classes

_BATCH_PIXELS = 2**16
_BEYOND_DOUBT = 0.9  # accuracy
_MOST_SUSPECTS = 4
_DRIFT_WEIGHT = 10.0
_LOG_TEMPERATURES = [0.4 * step for step in range(-20, 8)]

Norms = (nn.BatchNorm1d, nn.BatchNorm2d)


@dataclass(frozen=True, eq=False)
class Hypothesis:
    layers: tuple[nn.Module, ...]
    shape: Shape
    fit: Fit
    preprocessing: Preprocessing
    prior: float

    @property
    def path(self) -> tuple[int, ...]:
        return (hash((self.shape, self.fit, self.preprocessing)), *map(id, self.layers))


@dataclass(frozen=True, eq=False)
class HypothesisScore:
    hypothesis: Hypothesis
    logits: Tensor
    losses: Tensor
    accuracy: float
    loss: float  # all the evidence of the images: lower is better
    total: float  # with the prior
    fooled: bool = False  # the images were made against this very network

    @property
    def least_sure(self) -> Tensor:
        """Orders the images by margin: the narrowest best tell this network from its twins."""
        top = self.logits.topk(2).values
        return (top[:, 0] - top[:, 1]).argsort(stable=True)

    def reordered(self, rows: Tensor) -> "HypothesisScore":
        """Puts the images back in the sample's order, after a race on `rows`."""
        order = rows.argsort()
        return replace(self, logits=self.logits[order], losses=self.losses[order])

    def disagreements(self, other: "HypothesisScore") -> int:
        return int((self.logits.argmax(1) != other.logits.argmax(1)).sum())

    def luck(self, other: "HypothesisScore") -> float:
        """Gives the standard error of the difference between the two losses."""
        return float((self.losses - other.losses).square().sum().sqrt())

    def beats(self, other: "HypothesisScore") -> bool:
        """A less usual network must win by more than the luck of the sample."""
        luck = self.luck(other)
        stranger = self.hypothesis.prior - other.hypothesis.prior
        return self.total + luck * min(max(stranger / 3, -1.5), 1.5) < other.total - 1e-3


def winner(finalists: Sequence[HypothesisScore]) -> HypothesisScore:
    best, *others = sorted(finalists, key=lambda score: score.hypothesis.prior)
    for other in others:
        best = other if other.beats(best) else best
    return best


class Scorer:
    def __init__(self, sample: DatasetSubset, options: ModelOptions, outputs: int) -> None:
        self.sample = sample
        self.options = options
        self.classes = max(outputs, 2)
        data = sample.dataset.info
        self.labelled = data.labelled
        # Names say nothing of which output each class is, unless they are ImageNet's.
        named = not (data.numbered or all(name.isdecimal() for name in data.class_names))
        self._any_order = named and not options.label_map and outputs not in imagenet.SIZES
        labels = sample.labels
        if self.labelled and not self._any_order:
            try:
                mapping = map_classes(data, self.classes, options.label_map or {})
                labels = as_outputs(labels, data, mapping)
            except UserError:
                self._any_order = True
        if self.labelled and len(set(labels.tolist())) > self.classes:
            map_classes(data, self.classes, {})  # which refuses them, before any work is done
        self._labels = torch.from_numpy(labels.astype("int64"))
        self._images: dict[tuple[Shape, Fit], dict[int, Tensor]] = {}
        self._suspects: dict[
            Hypothesis, tuple[float, float]
        ] = {}  # each with its accuracy and prior

    def first(self, count: int) -> Tensor:
        return torch.arange(min(count, len(self.sample)), device="cpu")

    def convinces(self, score: HypothesisScore) -> bool:
        return not self.labelled or score.accuracy > (1 + 1 / self.classes) / 2

    def unless_attacked(
        self, best: HypothesisScore, usual: Sequence[Hypothesis]
    ) -> Generator[None, None, HypothesisScore]:
        """Keeps `best`, unless the images are adversarial for a `usual` network or one that raced.

        Any other would only seem to withstand them. Such a network recovers when the images are
        turned, or does far worse than guessing. A wrong network does neither.
        """
        if not self.labelled or not usual:
            return best
        rows = self.first(len(best.losses))
        suspects = sorted(self._suspects, key=self._suspects.__getitem__)[:_MOST_SUSPECTS]
        scores = yield from self.scores(list(dict.fromkeys([*usual, *suspects])), rows)
        scores.sort(key=lambda score: (self._as_named(score.logits, rows), score.hypothesis.prior))
        for score in scores:
            if (yield from self._recovers(score, best.accuracy)):
                return replace(score, fooled=True)
        enough = len(rows) >= 2 * self.classes  # for guessing to get some right
        worst = min((s for s in scores if s.hypothesis in usual), key=lambda score: score.accuracy)
        hopeless = enough and worst.accuracy <= 0.25 / self.classes
        return worst if hopeless and best.accuracy < _BEYOND_DOUBT else best

    def _as_named(self, logits: Tensor, rows: Tensor) -> int:
        """Counts the right answers, with the classes in the order of their names."""
        return int((logits.argmax(1) == self._labels[rows]).sum())

    def _recovers(
        self, score: HypothesisScore, rival_accuracy: float
    ) -> Generator[None, None, bool]:
        hypothesis, data = score.hypothesis, self.sample.dataset.info.shape
        if data is None or data[1:] != hypothesis.shape[1:]:
            return False
        rows = self.first(min(len(score.losses), adversarial_data.MOST_IMAGES))
        images = adversarial_data.rotated(self.images(hypothesis.shape, hypothesis.fit, rows))
        network, logits = nn.Sequential(*hypothesis.layers), []
        for batch in images.split(max(_BATCH_PIXELS // (data[1] * data[2]), 8)):
            yield None
            logits.append(as_logits(_run_with_drift(network, _prepared(batch, hypothesis))[0]))
        both = score.logits[rows], torch.cat(logits)
        as_named = adversarial_data.Recovery.of(*both, self._labels[rows])
        before, after = ((each.argmax(1) == self._targets(each, rows)).numpy() for each in both)
        in_any_order = adversarial_data.Recovery(before, after)
        return any(each.shows_fooling(rival_accuracy) for each in (as_named, in_any_order))

    def _targets(self, logits: Tensor, rows: Tensor) -> Tensor:
        labels = self._labels[rows]
        return _best_outputs(logits, labels) if self._any_order else labels

    def preprocessings(self, shape: Shape, fit: Fit) -> list[Preprocessing]:
        """Lists the usual kinds that agree with what the user has said, the commonest first."""
        presets.check_options(self.options, shape[0])
        images = self.images(shape, fit, self.first(16 if is_large(shape[1]) else 256))
        usual = presets.usual(images.numpy(), self.classes)
        return presets.allowed(usual, self.options)

    def images(self, shape: Shape, fit: Fit, rows: Tensor) -> Tensor:
        known = self._images.setdefault((shape, fit), {})
        if missing := sorted(set(rows.tolist()) - known.keys()):
            part = DatasetSubset(self.sample.dataset, self.sample.rows[missing])
            read = torch.from_numpy(part.images(shape, self.options.fit(fit)))
            known.update(zip(missing, read, strict=True))
        return torch.stack([known[row] for row in rows.tolist()])

    def race(
        self, hypotheses: Sequence[Hypothesis], rows: Tensor, start: int
    ) -> Generator[None, None, list[HypothesisScore]]:
        """Tries them on `start` images, then on more: returns the finalists, best first."""

        def ranked(
            left: Sequence[Hypothesis], count: int
        ) -> Generator[None, None, list[HypothesisScore]]:
            scores = yield from self.scores(left, rows[:count], (count / len(rows)) ** 0.5)
            return sorted(scores, key=lambda score: score.total)

        def survivors(scores: list[HypothesisScore], count: int) -> list[Hypothesis]:
            kept = max(2, min(math.ceil(len(scores) / 4), len(rows) // count))
            # Twins that compute the same thing would take each other's places.
            distinct = {round(score.loss, 3): score for score in reversed(scores)}
            scores = sorted(distinct.values(), key=lambda score: score.total)
            plainest = min(scores[: 3 * kept], key=lambda score: score.hypothesis.prior)
            return list(dict.fromkeys(score.hypothesis for score in (*scores[:kept], plainest)))

        counts = [*growing(start, factor=4, below=len(rows) // 2 + 1), len(rows)]
        return successive_halving(
            hypotheses, counts, score=ranked, survivors=survivors, finalists=3
        )

    def scores(
        self, hypotheses: Sequence[Hypothesis], rows: Tensor, prior_weight: float = 1.0
    ) -> Generator[None, None, list[HypothesisScore]]:
        pixels = max(hypothesis.shape[1] * hypothesis.shape[2] for hypothesis in hypotheses)
        logits: dict[Hypothesis, list[Tensor]] = {hypothesis: [] for hypothesis in hypotheses}
        drifts = dict.fromkeys(hypotheses, 0.0)
        for batch in rows.tensor_split(math.ceil(len(rows) / max(_BATCH_PIXELS // pixels, 8))):
            done: list[tuple[int, Tensor, float]] = []  # along the last hypothesis's path
            for hypothesis in sorted(hypotheses, key=lambda hypothesis: hypothesis.path):
                yield None
                self._run(hypothesis, batch, done)
                logits[hypothesis].append(as_logits(done[-1][1]).nan_to_num(0, 0, 0))
                drifts[hypothesis] += done[-1][2] * len(batch) / len(rows)
        return [
            self._score(
                hypothesis, torch.cat(logits[hypothesis]), rows, drifts[hypothesis], prior_weight
            )
            for hypothesis in hypotheses
        ]

    def _run(
        self, hypothesis: Hypothesis, rows: Tensor, done: list[tuple[int, Tensor, float]]
    ) -> None:
        path = hypothesis.path
        shared = 0
        while shared < min(len(done), len(path)) and done[shared][0] == path[shared]:
            shared += 1
        del done[shared:]
        if not done:
            images = self.images(hypothesis.shape, hypothesis.fit, rows)
            prepared = _prepared(images, hypothesis).contiguous(memory_format=torch.channels_last)
            done.append((path[0], prepared, 0.0))
        for layer in hypothesis.layers[len(done) - 1 :]:
            output, drift = _run_with_drift(layer, done[-1][1])
            done.append((id(layer), output, done[-1][2] + drift))

    def _score(
        self,
        hypothesis: Hypothesis,
        logits: Tensor,
        rows: Tensor,
        drift: float,
        prior_weight: float,
    ) -> HypothesisScore:
        losses, accuracy = torch.zeros(len(rows), device="cpu"), 0.0
        loss = _DRIFT_WEIGHT * drift
        if self.labelled:
            labels = self._targets(logits, rows)
            # Scaling the logits earns nothing, and needing to scale them far costs a little.
            logs = torch.tensor(_LOG_TEMPERATURES, device="cpu")
            scaled = (logits * logs.exp().view(-1, 1, 1)).log_softmax(2)
            all_losses = -scaled[:, torch.arange(len(rows), device="cpu"), labels]
            totals = all_losses.sum(1) + prior_weight * (2 * logs.abs() - 1).clamp(0, 4)
            totals = totals.nan_to_num(math.inf)
            losses, loss = all_losses[totals.argmin()], loss + float(totals.min())
            accuracy = float((logits.argmax(1) == labels).float().mean())
            if adversarial_data.is_narrowly_wrong(logits, self._labels[rows]):
                self._suspects[hypothesis] = (
                    self._as_named(logits, rows) / len(rows),
                    hypothesis.prior,
                )
        total = loss + prior_weight * hypothesis.prior
        return HypothesisScore(hypothesis, logits, losses, accuracy, loss, total)


def _prepared(images: Tensor, hypothesis: Hypothesis) -> Tensor:
    info = ModelInfo(
        name="",
        architecture="",
        input_shape=hypothesis.shape,
        class_names=(),
        preprocessing=hypothesis.preprocessing,
    )
    return Classifier(nn.Identity(), info).prepare(images)


@torch.no_grad()
def _run_with_drift(layer: nn.Module, x: Tensor) -> tuple[Tensor, float]:
    drifts: list[float] = []
    hooks = [
        norm.register_forward_pre_hook(lambda norm, args: drifts.append(_drift(norm, args[0])))
        for norm in layer.modules()
        if isinstance(norm, Norms) and norm.running_var is not None
    ]
    try:
        return layer(x), sum(drifts)
    finally:
        for hook in hooks:
            hook.remove()


def _drift(norm: nn.Module, x: Tensor) -> float:
    values = x.movedim(1, -1).reshape(-1, x.shape[1])
    centred = values - norm.get_buffer("running_mean")
    spread = norm.get_buffer("running_var") + 1e-5
    shift = centred.mean(0).square() / spread
    ratio = (centred.square_().mean(0) / spread - shift).clamp_min(0).add(0.05).div(1.05).log()
    # Dropout in training makes the stored variance larger than any that is seen now.
    stray = shift + ratio.square() * torch.where(ratio < 0, 0.1, 0.5)
    return math.log1p(10 * float(stray.log1p().nan_to_num(20, 20).mean()))


def _best_outputs(logits: Tensor, labels: Tensor) -> Tensor:
    from scipy.optimize import linear_sum_assignment

    present, positions = labels.unique(return_inverse=True)
    if len(present) > logits.shape[1]:
        return labels.clamp_max(logits.shape[1] - 1)  # these images are refused later
    votes = torch.zeros(len(present), logits.shape[1], device="cpu")
    votes.index_add_(0, positions, logits.softmax(1).nan_to_num())
    _, outputs = linear_sum_assignment(votes.numpy(), maximize=True)
    return torch.from_numpy(outputs)[positions]
