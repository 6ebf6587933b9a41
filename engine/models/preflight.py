"""Settles what a file leaves open, by trying the usual choices on calibration images."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from msgspec.structs import replace
from torch.nn import functional as F

from fissure.engine.data.dataset import Sample
from fissure.engine.errors import UserError, first_line
from fissure.engine.models.classifier import Classifier, as_logits
from fissure.engine.models.info import ModelInfo, ModelOptions, Preprocessing, shape_text
from fissure.engine.models.labels import as_outputs, map_classes, output_names
from fissure.engine.models.source import Candidate, ModelFile
from fissure.engine.progress import Progress, Work
from fissure.engine.stats import Rate

SAMPLE_SIZE = 1000
_SAMPLE_VALUES = 2**22  # fewer images when they are large
_USUAL: dict[int, list[tuple[tuple[float, ...], tuple[float, ...]]]] = {
    1: [((0.1307,), (0.3081,)), ((0.286,), (0.353,))],
    3: [
        ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ((0.4914, 0.4822, 0.4465), (0.247, 0.2435, 0.2616)),
        ((0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.201)),
    ],
}


@dataclass(frozen=True)
class _Trial:
    model: Classifier
    losses: np.ndarray
    correct: np.ndarray


def preflight(
    file: ModelFile, sample: Sample, options: ModelOptions, device: torch.device
) -> Work[Classifier]:
    trials = []
    for candidate in file.candidates(sample):
        if candidate is None:
            yield Progress(0, "Working out the architecture")
            continue
        info = _described(file, candidate, sample)
        choices = list(_preprocessings(candidate, options))
        for done, preprocessing in enumerate(choices):
            yield Progress(done / len(choices), "Working out the preprocessing")
            assumed = dict(info.assumed)
            if len(choices) > 1:
                assumed["preprocessing"] = (
                    f"The file does not state its preprocessing. Of {len(choices)} usual kinds, "
                    f"this one fits the calibration images: {preprocessing}."
                )
            settled = replace(info, preprocessing=preprocessing, assumed=assumed)
            trials.append(_try(Classifier(candidate.network, settled), sample, device))
    best = min(trials, key=lambda trial: trial.losses.mean())
    chosen = next(trial for trial in trials if not _clearly_worse(trial, best))
    warnings = (*chosen.model.info.warnings, *_near_chance(chosen, sample))
    return Classifier(chosen.model.network, replace(chosen.model.info, warnings=warnings))


def recheck(
    model: Classifier, sample: Sample, options: ModelOptions, device: torch.device
) -> Work[Classifier]:
    """A settled model, made ready for other images or with the settings that the user now gives."""
    yield Progress(0, "Checking that the model fits the images")
    info = model.info
    assumed = dict(info.assumed)
    preprocessing = _overridden(info.preprocessing, options, info.input_shape[0])
    if preprocessing != info.preprocessing:
        assumed.pop("preprocessing", None)
    mapping = map_classes(sample.dataset.info, info.classes, info.label_map)
    info = replace(info, label_map=mapping, preprocessing=preprocessing, assumed=assumed)
    trial = _try(Classifier(model.network, info), sample, device)
    kept = tuple(warning for warning in info.warnings if not warning.startswith(_GUESSING))
    return Classifier(model.network, replace(info, warnings=kept + _near_chance(trial, sample)))


def _described(file: ModelFile, candidate: Candidate, sample: Sample) -> ModelInfo:
    try:
        with torch.no_grad():
            blank = torch.zeros(2, *candidate.input_shape, device="cpu")
            outputs = as_logits(candidate.network(blank)).shape[1]
    except RuntimeError as error:
        raise UserError(
            f"{file.name} does not run on {shape_text(candidate.input_shape)} images "
            f"({first_line(error)}).",
            "Choose the images that this model was made for.",
        ) from error
    mapping = map_classes(sample.dataset.info, outputs, {})
    return ModelInfo(
        name=file.name,
        architecture=candidate.architecture,
        input_shape=candidate.input_shape,
        class_names=candidate.class_names or output_names(outputs, mapping),
        label_map=mapping,
        fit=candidate.fit,
        output=candidate.output,
        parameters=sum(parameter.numel() for parameter in candidate.network.parameters()),
        assumed=dict(candidate.assumed),
        warnings=candidate.warnings,
        notes=candidate.notes,
        sha256=file.sha256,
    )


def _preprocessings(candidate: Candidate, options: ModelOptions) -> Iterator[Preprocessing]:
    channels = candidate.input_shape[0]
    usual = [Preprocessing(), *(Preprocessing(1, *pair) for pair in _USUAL.get(channels, []))]
    usual += [Preprocessing(1, (0.5,), (0.5,)), Preprocessing(1, (0.5,)), Preprocessing(255)]
    if options.mean or options.std or options.scale:
        usual = [Preprocessing()]
    found = [candidate.preprocessing] if candidate.preprocessing else usual
    yield from dict.fromkeys(_overridden(choice, options, channels) for choice in found)


def _overridden(base: Preprocessing, options: ModelOptions, channels: int) -> Preprocessing:
    for name, values in (("mean", options.mean), ("std", options.std)):
        if values and len(values) not in (1, channels):
            raise UserError(
                f"The {name} has {len(values)} values, and the model has {channels} channels.",
                "Give one value, or one for each channel.",
            )
    if options.std and min(options.std) <= 0:
        raise UserError("A std of zero or less cannot be divided by.", "Give positive values.")
    return Preprocessing(
        options.scale or base.scale,
        options.mean or base.mean,
        options.std or base.std,
        options.channels or base.channels,
    )


def _try(model: Classifier, sample: Sample, device: torch.device) -> _Trial:
    info = model.info
    sample = sample.head(max(_SAMPLE_VALUES // int(np.prod(info.input_shape)), 32))
    images = torch.from_numpy(sample.images(info.input_shape, info.fit)).to(device)
    labels = torch.from_numpy(as_outputs(sample.labels, sample.dataset.info, info.label_map))
    logits = model.placed(device).logits(images).cpu().nan_to_num(0, 0, 0)
    # At its best temperature, so that a choice earns nothing by merely scaling the logits.
    losses = [F.cross_entropy(logits * 1.5**k, labels, reduction="none") for k in range(-20, 8)]
    return _Trial(model, min(losses, key=torch.mean).numpy(), (logits.argmax(1) == labels).numpy())


def _clearly_worse(trial: _Trial, best: _Trial) -> bool:
    count = min(len(trial.losses), len(best.losses))
    gaps = trial.losses[:count] - best.losses[:count]
    return bool(gaps.mean() > 2 * gaps.std() / np.sqrt(count) + 1e-4)


_GUESSING = "The model does little better than guessing"


def _near_chance(trial: _Trial, sample: Sample) -> tuple[str, ...]:
    info, data = trial.model.info, sample.dataset.info
    accuracy, chance = Rate.of(trial.correct), 1 / info.classes
    if accuracy.value > chance + 0.2 * (1 - chance):
        return ()
    if data.shape and data.shape != info.input_shape and accuracy.total >= 20:
        raise UserError(
            f"{info.name} takes {shape_text(info.input_shape)} images, and {data.name} holds "
            f"{shape_text(data.shape)} ones. Converted, only {accuracy.counts()} come out right.",
            "Choose the images that this model was made for.",
        )
    return (
        f"{_GUESSING}: it is right on {accuracy.counts()} calibration images. Check the "
        "preprocessing and the classes, and that these are the images it was made for.",
    )
