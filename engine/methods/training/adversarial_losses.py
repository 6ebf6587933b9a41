"""Adversarial training: the attack that makes each batch, and the loss that learns from it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch
from msgspec import Struct, structs
from torch import Tensor
from torch.nn import functional as F

from fissure.engine.core.progress import Steps, Work
from fissure.engine.data.imageset import ImageSet
from fissure.engine.jobs.context import Job
from fissure.engine.methods.attacks.gradient_masking.smooth_backward import attacker_view
from fissure.engine.methods.attacks.threat_model import ThreatModel
from fissure.engine.methods.training.band import Placement
from fissure.engine.methods.training.feature_matching import FeatureMatching
from fissure.engine.methods.training.history import TrainingHistory
from fissure.engine.methods.training.pgd import Objective, training_pgd
from fissure.engine.methods.training.recipes import TrainingRecipe
from fissure.engine.methods.training.thresholds import (
    first_layer_l1,
    keep_single_pixels,
    pair_filters,
)
from fissure.engine.methods.training.trainer import Damage, TrainingBatch, cross_entropy, train
from fissure.engine.methods.training.validation import Validation
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.gradients import log_odds_loss
from fissure.engine.models.parts import Parts
from fissure.engine.models.pixel_thresholds import thresholds_pixels

LossKind = Literal["pgd", "trades", "matching"]

STEPS, FEW_STEPS, MATCHING_STEPS = 7, 3, 2
OVERSHOOT = 1.1  # for a large ε
_FIRST_SHARE = 0.1  # of ε, where the ramp begins
_TRADES_NOISE = 0.001
_FIRST_STEP_SIZE, _LAST_STEP_SIZE = 1.2, 0.35  # in units of ε
_RAMP_STEPS = 3
_SPARED = 0.25  # of a batch, from the attack, where features are matched
_SPARSITY_IN_RAMP, _SPARSITY = 0.8, 0.08


class AdversarialConfig(Struct, frozen=True, kw_only=True):
    kind: LossKind = "pgd"
    steps: int = STEPS
    beta: float = 6.0  # TRADES' weight on the KL divergence
    overshoot: float = 1.0  # the ε that is trained against, over the one that is asked for
    ramp: float = 0.2  # the share of the training over which ε grows to its full size
    thresholds: bool = False  # help the first layer to become a set of pixel thresholds
    band: Placement | None = None  # where fixed thresholds go; `band_training` then trains

    def threat_model_at(self, asked: ThreatModel, done: float) -> ThreatModel:
        grown = min(_FIRST_SHARE + (1 - _FIRST_SHARE) * done / self.ramp, 1) if self.ramp else 1
        return ThreatModel(asked.norm, (asked.asked or 0) * self.overshoot * grown, quantize=False)

    def step_sizes_at(self, done: float) -> Sequence[float]:
        """Steps are long at first, to cross the ball, and then shorter. A small ε needs fewer."""
        steps = min(self.steps, _RAMP_STEPS) if done < self.ramp else self.steps
        if not self.thresholds:
            return [min(2.5 / steps, 1.25)] * steps
        shrinking = (_LAST_STEP_SIZE / _FIRST_STEP_SIZE) ** (1 / max(steps - 1, _RAMP_STEPS))
        return [_FIRST_STEP_SIZE * shrinking**step for step in range(steps)]


def divergence_from(clean_logits: Tensor) -> Objective:
    """KL(p(x) ‖ p(x')) for each image, given the logits of x'."""

    def divergence(logits: Tensor) -> Tensor:
        target = clean_logits.log_softmax(1)
        return F.kl_div(logits.log_softmax(1), target, reduction="none", log_target=True).sum(1)

    return divergence


def trades_loss(model: Classifier, batch: TrainingBatch, beta: float) -> Tensor:
    logits = model(batch.images)
    divergence = divergence_from(logits)(model(batch.attacked)).mean()
    return F.cross_entropy(logits, batch.labels) + beta * divergence


@dataclass(frozen=True)
class AdversarialTraining:
    config: AdversarialConfig
    threat_model: ThreatModel
    view: Classifier  # of the model in training, through which it is attacked
    original_l1: float  # of the original model's first layer

    def attack(self, model: Classifier, batch: TrainingBatch) -> Steps[Tensor]:
        config, clean, random = self.config, batch.images, batch.random
        threat_model = config.threat_model_at(self.threat_model, batch.done)
        objective: Objective
        if config.kind == "trades":
            objective = divergence_from(model.logits(clean))
        else:
            objective = partial(log_odds_loss, classes=batch.labels)
        if config.thresholds:  # near the image, but with some pixels across their threshold
            start = clean.lerp(threat_model.random_start(clean, random), 0.5)
        elif config.kind == "trades":  # the divergence has no gradient at the image itself
            noise = torch.randn(clean.shape, generator=random, device=clean.device)
            start = clean + _TRADES_NOISE * noise
        else:
            start = threat_model.random_start(clean, random)
        step_sizes = config.step_sizes_at(batch.done)
        return training_pgd(self.view, clean, start, objective, threat_model, step_sizes)

    def loss(self, model: Classifier, batch: TrainingBatch) -> Tensor:
        config = self.config
        if config.kind == "trades":
            loss = trades_loss(model, batch, config.beta)
        else:
            loss = cross_entropy(model, batch)
        if not config.thresholds or not self.original_l1:
            return loss
        strength = _SPARSITY_IN_RAMP if batch.done < config.ramp else _SPARSITY
        return loss + strength / self.original_l1 * first_layer_l1(model)

    def after_step(self, model: Classifier, before: float, after: float) -> None:
        if not self.config.thresholds or after < self.config.ramp:
            return
        if keep_single_pixels(model) and before < self.config.ramp:
            pair_filters(model, self.config.threat_model_at(self.threat_model, 1).epsilon)


@dataclass(frozen=True)
class MatchingTraining:
    """Learns to see in an attacked image what the original model sees in the clean one.

    On a few hundred photos, labels alone teach the model to ignore the image.
    """

    pgd: AdversarialTraining
    matching: FeatureMatching

    def attack(self, model: Classifier, batch: TrainingBatch) -> Steps[Tensor]:
        images = self.matching.damaged(batch.images, batch.random)
        spared = int(_SPARED * len(images))
        rest = replace(batch, images=images[spared:], labels=batch.labels[spared:])
        return torch.cat([images[:spared], (yield from self.pgd.attack(model, rest))])

    def loss(self, model: Classifier, batch: TrainingBatch) -> Tensor:
        assert batch.attacked is not None
        labels = batch.labels
        return self.matching.losses(model, batch.images, batch.attacked, labels, labels >= 0)[
            0
        ].mean()


def train_adversarially(
    job: Job,
    model: Classifier,
    images: ImageSet,
    recipe: TrainingRecipe,
    config: AdversarialConfig,
    threat_model: ThreatModel,
    validation: Validation | None = None,
    name: str = "",
    damage: Damage | None = None,
) -> Work[TrainingHistory]:
    view = attacker_view(model, soft=config.thresholds or thresholds_pixels(model))
    training = AdversarialTraining(config, threat_model, view, float(first_layer_l1(job.model)))
    if config.kind == "matching":
        matched = MatchingTraining(training, FeatureMatching.of(job.model, damage))
        return train(
            job,
            model,
            images,
            structs.replace(recipe, trained_up_to=Parts.of(model).head or None),
            matched.loss,
            adversary=matched.attack,
            validation=validation,
            name=name,
        )
    return train(
        job,
        model,
        images,
        recipe,
        training.loss,
        adversary=training.attack,
        after_step=training.after_step,
        validation=validation,
        damage=damage,
        name=name,
    )
