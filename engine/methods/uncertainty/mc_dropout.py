"""Monte Carlo dropout runs the model many times with dropout on. Its rate is chosen here too.

Gal and Ghahramani (2016), "Dropout as a Bayesian Approximation: Representing Model Uncertainty in
Deep Learning", arXiv:1506.02142.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
from msgspec import Struct
from msgspec.structs import asdict, replace
from torch import Tensor

from fissure.engine.core.draws import ImageDraws
from fissure.engine.core.errors import UserError
from fissure.engine.core.oom import affordable, batch_rows
from fissure.engine.core.progress import Phases, Progress, Steps, Work, holding_at
from fissure.engine.jobs.context import Job
from fissure.engine.methods.uncertainty.insert_dropout import (
    dropout_sites,
    has_own_dropout,
    last_block_sites,
)
from fissure.engine.methods.uncertainty.metrics import DropoutTally
from fissure.engine.methods.uncertainty.quick_layers import WindowedDropout, masks_on, quicken
from fissure.engine.models.batch_axes import BatchAxes
from fissure.engine.models.classifier import Classifier, as_logits
from fissure.engine.models.graph import inserted
from fissure.engine.models.info import ModelInfo
from fissure.engine.models.parts import Parts, is_costly, own_runtime
from fissure.engine.models.pixel_thresholds import through_thresholds
from fissure.engine.results.columns import Columns

Placement = Literal["throughout", "dense", "last-block"]

_CHUNK_VALUES = {"cpu": 2**19, "mps": 2**23, "cuda": 2**25}
_CALIBRATION_IMAGES, _HIGHEST_RATE, _BISECTIONS = 500, 0.9, 8
_CALIBRATION_PASSES = 8  # enough for a mean over many images, though not for any single one
_USUAL_TARGET = 0.07
# The passes of one image may cost as much as so many runs of the whole network.
_AFFORDABLE_RUNS, _FEWEST_PASSES = 5, 20


class DropoutConfig(Struct, frozen=True):
    """Where dropout is, and its rate. Measures under different ones cannot be compared."""

    sites: tuple[int, ...] = ()  # none: the model's own dropout is used
    rule: str = ""
    rate: float | None = None
    target_vro: float | None = None
    reached_vro: float | None = None
    last_block: bool = False  # any dropout that the model has before the first site stays off

    @property
    def question(self) -> dict[str, Any]:
        """Its part in the name of a cached answer, which saved projects fix."""
        return {k: v for k, v in asdict(self).items() if k != "last_block" or v}

    def summary(self) -> dict[str, Any]:
        return {
            "inserted": bool(self.sites),
            "rate": self.rate,
            "placement": self.rule or None,
            "target_vro": self.target_vro,
            "calibration_vro": self.reached_vro,
        }

    def __str__(self) -> str:
        if not self.sites:
            return "The model's own dropout is sampled."
        text = f"Dropout of rate {self.rate:.3g} was inserted {self.rule}"
        if self.target_vro is None:
            return f"{text}."
        reason = "" if self.last_block else "The model has no dropout to speak of. "
        return (
            f"{reason}{text}, which gives calibration images a mean instability (VRO) of "
            f"{self.reached_vro:.3f} (target {self.target_vro:g})."
        )

    def described(self, passes: int) -> str:
        text = f"{self} Each image had {passes} passes."
        if not self.last_block:
            return text
        return (
            f"{text} This is a short cut, in which the backbone runs once for each image. For "
            "dropout in the whole network, set “Placement” to throughout: each pass then costs a "
            "whole run of the model."
        )


class DropoutSampler:
    """Runs a copy of the model with dropout on. The layers before the first one run only once."""

    def __init__(self, model: Classifier, dropouts: DropoutConfig) -> None:
        nodes = inserted(model.graph.nodes(), dropouts.sites, "Dropout", p=dropouts.rate)
        self.model = model.with_nodes(nodes)
        self._runtime = own_runtime(model)
        self._inserted = [site + earlier for earlier, site in enumerate(dropouts.sites)]
        first = next(value for value, node in enumerate(nodes) if node.op == "Dropout")
        first = dropouts.sites[0] if dropouts.last_block else first
        layout = BatchAxes.of(self.model)
        self._start = max(cut for cut in layout.cuts if cut <= first)
        quicken(self.model.graph, layout.axes, keep=self._start)
        self.model = through_thresholds(self.model)

    def set_rate(self, rate: float) -> None:
        """Changes the rate of the inserted dropout."""
        for place in self._inserted:
            layer = self.model.graph.layers[place]
            assert isinstance(layer, WindowedDropout)
            layer.p = rate

    def prefix(self, images: Tensor) -> Tensor:
        """What all the passes of an image share. This and the next two let gradients through."""
        return self.model.graph(self.model.prepare(images), stop=self._start)

    def plain(self, prefix: Tensor) -> Tensor:
        """The logits with dropout off."""
        return as_logits(self.model.graph(prefix, self._start))

    def sampled(self, prefix: Tensor, passes: int, draws: ImageDraws) -> Tensor:
        """The logits with dropout on, shaped (passes, images, classes)."""
        return self._passes(prefix, draws.copies(passes))

    def _passes(self, prefix: Tensor, copies: ImageDraws) -> Tensor:
        passes = len(copies) // len(prefix)
        with masks_on(self.model.graph, copies):
            return self.plain(torch.cat([prefix] * passes)).view(passes, len(prefix), -1)

    @torch.no_grad()
    def begin(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The prefix, and the model's own logits."""
        prefix = self.prefix(images)
        return prefix, self._runtime.logits(images) if self._runtime else self.plain(prefix)

    def measure(self, images: Tensor, passes: int, draws: ImageDraws) -> Steps[Columns]:
        return (yield from self.measure_from(*self.begin(images), passes, draws))

    def measure_from(
        self, prefix: Tensor, logits: Tensor, passes: int, draws: ImageDraws
    ) -> Steps[Columns]:
        tally = DropoutTally(logits)
        yield from self.sample(prefix, passes, draws, tally.add)
        return tally.columns()

    def dissent(self, images: Tensor, passes: int, draws: ImageDraws) -> Steps[Tensor]:
        """How many passes change each answer, which is all of VRO. For any number of images."""
        counts = []
        for rows in batch_rows(len(images), self.model.batch_size):
            prefix, logits = self.begin(images[rows])
            votes: list[Tensor] = []
            vote = partial(_add_votes, votes)
            yield from holding_at(None, self.sample(prefix, passes, draws[rows], vote))
            counts.append((torch.cat(votes) != logits.argmax(1)).sum(0))
        return torch.cat(counts)

    def sample(
        self, prefix: Tensor, passes: int, draws: ImageDraws, add: Callable[[Tensor], None]
    ) -> Steps[None]:
        copies = draws.copies(passes)
        together = affordable(math.ceil(_CHUNK_VALUES[prefix.device.type] / prefix.numel()))
        for rows in batch_rows(len(copies), together * len(prefix)):
            with torch.no_grad():
                add(self._passes(prefix, copies[rows]))
            yield rows.stop / len(copies)


def _add_votes(votes: list[Tensor], logits: Tensor) -> None:
    votes.append(logits.argmax(-1))


def usual_target_vro(model: Classifier) -> float:
    """The benign VRO that Zhang et al. report for the architecture."""
    widths = [len(n.tensors["weight"]) for n in model.graph.nodes() if n.op in ("Conv2d", "Linear")]
    if widths[:-1] == [6, 16, 120, 84]:
        return 0.31
    return 0.34 if "mobilenet" in model.info.architecture else _USUAL_TARGET


def usual_passes(model: ModelInfo) -> int:
    """Those of Zhang et al."""
    return 50 if model.input_shape[0] == 1 else 100


def sized_placement(model: Classifier, own_dropout_serves: bool = True) -> Placement:
    """The last block of a costly model, unless its own dropout is there already."""
    if "layers" not in model.info.capabilities or not is_costly(model):
        return "throughout"
    nodes, start = model.graph.wiring, Parts.of(model).last_block
    only_late = has_own_dropout(nodes) and all(node.op != "Dropout" for node in nodes[:start])
    return "throughout" if only_late and own_dropout_serves else "last-block"


def last_block_share(model: Classifier) -> float:
    """What one pass with dropout at the last block costs, in runs of the whole network."""
    parts = Parts.of(model)
    return parts.share_after(parts.last_block or parts.head)


def sized_passes(model: Classifier, placement: Placement) -> int:
    """Fewer than usual where the last block is a large part of the network."""
    if placement != "last-block" or "layers" not in model.info.capabilities:
        return usual_passes(model.info)
    affordable = 10 * round(_AFFORDABLE_RUNS / max(last_block_share(model), 1e-3) / 10)
    return min(max(affordable, _FEWEST_PASSES), usual_passes(model.info))


def choose_dropout(
    job: Job,
    placement: Placement | None = None,
    rate: float | None = None,
    target_vro: float | None = None,
) -> Work[DropoutConfig]:
    nodes, placement = job.model.graph.nodes(), placement or "throughout"
    if has_own_dropout(nodes) and (placement, rate, target_vro) == ("throughout", None, None):
        return DropoutConfig()
    if last_block := placement == "last-block":
        sites, rule = last_block_sites(Parts.of(job.model))
    else:
        sites, rule = dropout_sites(nodes, dense_only=placement == "dense")
    if not sites:
        raise UserError(
            f"{job.info.name} has no hidden layer that dropout could be put on.",
            "Uncertainty cannot be measured for it; the attacks still work.",
        )
    dropouts = DropoutConfig(tuple(sites), rule, rate, last_block=last_block)
    if rate is not None:
        return dropouts
    target = target_vro or (_USUAL_TARGET if last_block else usual_target_vro(job.model))
    question = ["last-block dropout" if last_block else "dropout", sites, target, job.run.seed]
    calibrating = partial(_calibrate, job, replace(dropouts, rate=0.0, target_vro=target))
    return (yield from job.shared(question, DropoutConfig, calibrating))


def _calibrate(job: Job, dropouts: DropoutConfig) -> Work[DropoutConfig]:
    note, target = "Calibrating dropout", dropouts.target_vro or 0
    calibration, size = job.imported("calibration"), job.model.batch_size
    sampler = DropoutSampler(job.model, dropouts)
    batches: list[tuple[Tensor, Tensor]] = []
    missing = min(_CALIBRATION_IMAGES, 16 * job.model.nominal_batch)  # fewer of costly ones
    for start in range(0, len(calibration), size):
        yield Progress(0, note)
        images, labels = job.tensors(calibration.take(slice(start, start + size)))
        right = images[job.model.logits(images).argmax(1) == labels][:missing]
        if len(right):
            batches.append(sampler.begin(right))
        if not (missing := missing - len(right)):
            break
    if not batches:
        images, _ = job.tensors(calibration.head(job.model.nominal_batch))
        batches = [sampler.begin(part) for part in images.split(size)]
    low, high = 0.0, _HIGHEST_RATE
    tried, phases = [], Phases.equal(_BISECTIONS)
    for step in range(_BISECTIONS):
        sampler.set_rate(rate := (low + high) / 2)
        vro = yield from phases.run(step, _mean_vro(job, sampler, batches), note)
        tried.append(replace(dropouts, rate=rate, reached_vro=vro))
        low, high = (rate, high) if vro < target else (low, rate)
    return min(tried, key=lambda dropouts: abs((dropouts.reached_vro or 0) - target))


def _mean_vro(
    job: Job, sampler: DropoutSampler, batches: list[tuple[Tensor, Tensor]]
) -> Steps[float]:
    # The same random numbers at every rate, so that the VRO rises smoothly with it.
    total, count = 0.0, 0
    for done, (prefix, logits) in enumerate(batches):
        draws = job.draws(range(count, count + len(logits)), "calibration")
        measuring = sampler.measure_from(prefix, logits, _CALIBRATION_PASSES, draws)
        total += (yield from holding_at(done / len(batches), measuring))["vro"].sum()
        count += len(logits)
    return float(total / count)
