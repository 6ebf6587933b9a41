"""Detects gradient masking: whether, and how, a model hides its decision from the gradient."""

import numpy as np
import torch
from msgspec import Struct
from msgspec.structs import replace
from torch import Tensor, nn

from fissure.engine.core.progress import Steps, Work, within
from fissure.engine.core.records import Record
from fissure.engine.data.imageset import ImageSet
from fissure.engine.jobs.context import Job
from fissure.engine.methods.attacks.gradient_masking.bpda import BpdaNetwork, graph_of
from fissure.engine.methods.attacks.gradient_masking.finite_differences import (
    same_draws,
    unexplained,
)
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.jumps import has_waves, is_rounding, jumps
from fissure.engine.models.pixel_thresholds import thresholds_pixels
from fissure.engine.models.runtime_backed import RuntimeBacked

_RECORD = "hiding"  # its name in saved projects
_LINES, _FEW_LINES = 6, 2  # each costs about as much as 20 steps of PGD on one image
_MOST_DRIFT = 0.5  # of a stand-in's scores from the model's, as a share of their size


class GradientMasking(Struct, frozen=True):
    rounding: bool = False  # the graph rounds values or takes their sign
    decisions: bool = False  # it has a vote, an argmax or a threshold
    unexplained: bool = False  # the scores change in a way that no gradient at hand follows
    pixel_thresholds: bool = False  # attacks take a smoothed gradient through them

    @property
    def found(self) -> bool:
        return self.rounding or self.decisions or self.unexplained


def stored_masking(job: Job) -> GradientMasking:
    return job.kept_as(_RECORD, GradientMasking) or GradientMasking()


def check_masking(job: Job, stage: str, *, briefly: bool = False) -> Work[GradientMasking]:
    """Examines the model before `stage` is attacked, and keeps the finding with the run.

    With `briefly`, a graph without jumps gets no check by finite differences.
    """
    seeds, stored = job.seeds, job.kept_as(_RECORD, GradientMasking)
    if stored or "gradients" not in job.info.capabilities or not len(seeds):
        return stored or GradientMasking()
    graph, thresholds = graph_of(job.model), thresholds_pixels(job.model)
    if briefly and graph and not jumps(graph) and not thresholds:
        return GradientMasking()
    lines = _FEW_LINES if graph else _LINES  # without one, finite differences are all there is
    spaced = np.unique(np.linspace(0, len(seeds) - 1, 2 * lines).astype(np.int64))
    images, random = job.tensors(seeds.take(spaced))[0], job.random(_RECORD)
    masking = yield from within(detect_masking(job.model, images, lines, random), 0, 0)
    if masking.found and job.stage(stage) is not None:  # some images were attacked without BPDA
        masking = replace(masking, unexplained=True)
    masking = replace(masking, pixel_thresholds=thresholds)
    job.keep(_RECORD, Record(masking))
    return masking


def typical_images(job: Job, seeds: ImageSet) -> Tensor | None:
    """Those that set BPDA's widths for every batch. None for a model without jumps."""
    graph = graph_of(job.model)
    return job.tensors(seeds.head(job.model.nominal_batch))[0] if graph and jumps(graph) else None


def detect_masking(
    model: Classifier, images: Tensor, lines: int, random: torch.Generator
) -> Steps[GradientMasking]:
    """The graph shows most jumps. With those smoothed, finite differences show the rest."""
    model = model.with_network(model.network)
    model.info = replace(model.info, repair=None)  # an input transformation has its own BPDA
    bpda = BpdaNetwork.of(model, images, smooth=True)
    graph = graph_of(model)
    # A dequantised graph has no jumps: it is already its runtime, with the rounding left out.
    dequantised = graph if isinstance(model.network, RuntimeBacked) else None
    stand_in = bpda or dequantised
    smoothed = model.with_network(stand_in) if stand_in else model
    rest = yield from unexplained(smoothed, images, lines, random)
    misleads = rest.too_much or bool(graph and has_waves(graph))
    if bpda is None:
        strays = bool(dequantised) and _any_drifts(model, [smoothed.network], images)
        return GradientMasking(rounding=bool(dequantised), unexplained=misleads or strays)
    rounds = [is_rounding(bpda.network.wiring[value - 1]) for value in bpda.steps]
    return GradientMasking(
        rounding=any(rounds),
        decisions=not all(rounds),
        unexplained=misleads or not bpda.complete or _drifts(model, bpda, images),
    )


def _drifts(model: Classifier, bpda: BpdaNetwork, images: Tensor) -> bool:
    """Whether what BPDA follows is too unlike the model to speak for it.

    Smoothing wipes out a sawtooth or a shuffled table, and leaves a slope that finite differences
    bear out but that says nothing about the model.
    """
    stand_ins: list[nn.Module] = [] if bpda.network is model.network else [bpda.network]
    if bpda.complete:
        stand_ins.append(bpda.only_levels_smoothed())
    return _any_drifts(model, stand_ins, images)


def _any_drifts(model: Classifier, stand_ins: list[nn.Module], images: Tensor) -> bool:
    real = _scores(model, images)
    drifts = (_scores(model.with_network(each), images) - real for each in stand_ins)
    return not all(drift.norm() <= _MOST_DRIFT * real.norm() for drift in drifts)


def _scores(model: Classifier, images: Tensor) -> Tensor:
    with same_draws(images.device):
        logits = model.logits(images)
    return logits.log_softmax(1)
