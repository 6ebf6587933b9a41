"""Adversarial training learns from images that are attacked anew at every step.

Madry, Makelov, Schmidt, Tsipras and Vladu, "Towards Deep Learning Models Resistant to Adversarial
Attacks" (2018, arXiv:1706.06083). Zhang, Yu, Jiao, Xing, El Ghaoui and Jordan, "Theoretically
Principled Trade-off between Robustness and Accuracy" (2019, arXiv:1901.08573).
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Literal, Self

from fissure.engine.core.errors import UserError
from fissure.engine.core.progress import Phases, Work
from fissure.engine.core.records import Record
from fissure.engine.data.shapes import is_large
from fissure.engine.jobs.context import Job
from fissure.engine.jobs.method import Method, Step, Takes, register
from fissure.engine.jobs.params import About
from fissure.engine.methods.attacks.epsilon import epsilon_field, usual_epsilon
from fissure.engine.methods.attacks.gradient_masking.smooth_backward import has_large_epsilon
from fissure.engine.methods.attacks.threat_model import LEVELS, ThreatModel
from fissure.engine.methods.training.adversarial_losses import (
    FEW_STEPS,
    MATCHING_STEPS,
    OVERSHOOT,
    STEPS,
    AdversarialConfig,
    LossKind,
    train_adversarially,
)
from fissure.engine.methods.training.band import Placement, band_note, can_hold, suits_band
from fissure.engine.methods.training.band_training import BAND_STEPS, train_behind_band
from fissure.engine.methods.training.datasets import training_set
from fissure.engine.methods.training.evaluation import ModelEvaluation
from fissure.engine.methods.training.lineage import derived_model, train_and_store
from fissure.engine.methods.training.new_model import describe_new_model
from fissure.engine.methods.training.outcome import forecast, is_refuted
from fissure.engine.methods.training.params import NEEDS, TuningParams, require_epsilon
from fissure.engine.methods.training.recipes import (
    TrainingRecipe,
    adversarial_recipe,
    band_recipe,
    matching_rate,
    matching_recipe,
)
from fissure.engine.methods.training.timing import ATTACK_STEP, TrainingSpeed
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.info import ModelInfo
from fissure.engine.models.parts import is_costly
from fissure.engine.results.blocks import Note, Result

_PHASES = Phases({"training": 9, "evaluation": 1})
_RAMP = 0.2
_FORECAST = "forecast"
_ONE_LEVEL = 1 / LEVELS  # a few hundred photos buy something at this budget, and nothing at four
_TRAINED = {"pgd": "PGD-trained", "trades": "TRADES-trained", "matching": "attack-trained"}
_PASSES = {"pgd": 1, "trades": 2, "matching": 1.25}  # of an image, beside the attack's
_ALL_GREY = 0.5  # an L∞ budget that reaches mid-grey from black and from white


@dataclass(frozen=True, kw_only=True)
class AdversarialParams(TuningParams):
    epsilon: Annotated[
        float | None,
        epsilon_field(
            auto="Auto is the usual budget for such images, or 1/255 where the kind is matching."
        ),
    ] = None
    loss: Annotated[
        LossKind | None,
        About(
            "Kind",
            "pgd learns from attacked images alone. trades learns from clean ones, and learns to "
            "answer the same under attack; it tends to keep more clean accuracy. matching learns "
            "to see in an attacked image what the original sees in the clean one, and needs far "
            "fewer images. Auto is matching for photos, and otherwise pgd.",
        ),
    ] = None
    steps: Annotated[
        int | None,
        About(
            "Attack steps",
            "For each batch. More is stronger and slower. Auto is 7, 3 for a costly model, 2 for "
            "matching, and 1 or 3 with a band of greys.",
            low=1,
            high=1000,
            advanced=True,
        ),
    ] = None
    beta: Annotated[
        float | None,
        About(
            "TRADES' β",
            "More favours robustness over clean accuracy. Auto is 1 for grey images, 6 for colour.",
            low=0,
            high=1000,
            advanced=True,
        ),
    ] = None
    ramp: Annotated[
        float | None,
        About(
            "Ramp",
            "The share of the training over which ε grows. Auto is 20%, or none with a band of "
            "greys.",
            low=0,
            high=1,
            advanced=True,
        ),
    ] = None
    overshoot: Annotated[
        float | None,
        About(
            "Overshoot",
            "Train against this multiple of ε. Auto is 1.1 for an ε of 0.15 or more, else 1.",
            low=1,
            high=4,
            advanced=True,
        ),
    ] = None
    thresholds: Annotated[
        bool | None,
        About(
            "Pixel thresholds",
            "Help the first layer to ignore faint pixels. Auto does so for an ε of 0.15 or more.",
            advanced=True,
        ),
    ] = None
    band: Annotated[
        Literal[Placement, "none"] | None,
        About(
            "Band of greys",
            "Fixed pixel thresholds, which hide all but the middle greys from the network. They "
            "take the place of the first layer's filters, or go in a layer added in front, which "
            "does better and changes the architecture. Auto takes the first layer, if it can hold "
            "them, for pgd on grey images at an ε of 0.15 or more.",
            advanced=True,
        ),
    ] = None

    @property
    def placement(self) -> Placement | None:
        return None if self.band == "none" else self.band

    def usual_recipe(self, model: ModelInfo) -> TrainingRecipe:
        if self.kind_for(model) == "matching":
            return matching_recipe(model)
        return band_recipe(model) if self.placement else adversarial_recipe(model)

    def kind_for(self, model: ModelInfo) -> LossKind:
        """A given learning rate is for pgd: that of matching is a share of each layer's weights."""
        for_pgd = self.learning_rate is not None or self.thresholds or self.placement
        photos = is_large(model.image_side) and not has_large_epsilon(self.threat_model)
        return self.loss or ("matching" if photos and not for_pgd else "pgd")

    def sized(self, model: Classifier) -> Self:
        if self.placement and not can_hold(model, self.placement):
            raise UserError(
                f"{model.info.name} cannot hold a band of greys there.",
                "Leave “Band of greys” on Auto.",
            )
        kind = self.kind_for(model.info)
        wanted = kind == "pgd" and self.thresholds is not False
        usual = wanted and suits_band(model, self.threat_model, "first-layer")
        params = replace(super().sized(model), band=self.band or ("first-layer" if usual else None))
        if kind == "matching":
            rate = matching_rate(model) if self.learning_rate is None else self.learning_rate
            return replace(params, loss=kind, learning_rate=rate)
        few = is_costly(model) and not params.placement
        return replace(params, steps=self.steps or (FEW_STEPS if few else None))

    def settled(self, model: ModelInfo) -> Self:
        kind, epsilon = self.kind_for(model), self.epsilon
        if (kind, epsilon, self.norm) == ("matching", None, "linf"):
            epsilon = _ONE_LEVEL
        params = TuningParams.settled(replace(self, loss=kind, epsilon=epsilon), model)
        require_epsilon(params.threat_model)
        large, grey = has_large_epsilon(params.threat_model), model.input_shape[0] == 1
        ramp = (0.0 if self.placement else _RAMP) if self.ramp is None else self.ramp
        if self.placement and (kind != "pgd" or self.norm != "linf"):
            raise UserError(
                "A band of greys works only with the kind pgd and the norm linf.",
                "Leave “Band of greys” on Auto.",
            )
        if self.thresholds and not ramp and not self.placement:
            raise UserError(
                "Pixel thresholds are learned while ε grows.", "Give a ramp of more than 0."
            )
        if kind == "matching" and self.thresholds:
            raise UserError("Matching learns no pixel thresholds.", "Choose the kind pgd.")
        if self.loss == "trades" and self.beta == 0:
            raise UserError(
                "With a beta of 0, TRADES takes no notice of the attack.", "Leave beta out."
            )
        epsilon = params.threat_model.epsilon if params.threat_model.norm == "linf" else 0
        if epsilon < _ALL_GREY <= epsilon * (self.overshoot or 1):
            raise UserError(
                f"An overshoot of {self.overshoot:g} lets the attack turn every image plain grey, "
                "and then there is nothing to learn from.",
                f"Give less than {_ALL_GREY / epsilon:.3g}, or leave overshoot out.",
            )
        steps = MATCHING_STEPS if kind == "matching" else STEPS
        learnt = large and ramp > 0 and kind != "matching"
        return replace(
            params,
            steps=self.steps or (BAND_STEPS[self.placement] if self.placement else steps),
            ramp=ramp,
            band=self.band or "none",
            beta=(1.0 if grey else 6.0) if self.beta is None else self.beta,
            overshoot=self.overshoot or (OVERSHOOT if large else 1.0),
            thresholds=learnt if self.thresholds is None else self.thresholds,
        )

    @property
    def config(self) -> AdversarialConfig:
        assert self.loss
        keys = ("steps", "beta", "ramp", "overshoot", "thresholds")
        given = {key: getattr(self, key) for key in keys}
        return AdversarialConfig(kind=self.loss, band=self.placement, **given)


def work(job: Job, params: AdversarialParams) -> Work[None]:
    images = yield from training_set(job, params.training_images)
    model = derived_model(job, f"{_TRAINED[params.config.kind]} at {params.threat_model}")
    recipe, validation = params.recipe(job.info), params.validation(job, images)
    if warning := forecast(job.info, len(images), recipe.epochs, params.threat_model):
        job.keep(_FORECAST, Record(warning))
    training = partial(
        train_behind_band if params.placement else train_adversarially,
        job,
        model,
        images,
        recipe,
        params.config,
        params.threat_model,
        validation,
    )
    made = yield from _PHASES.run("training", train_and_store(job, model, training))
    yield from _PHASES.run("evaluation", ModelEvaluation(job, params).measure(made))


def estimate(job: Job, params: AdversarialParams) -> float:
    recipe = params.recipe(job.info)
    speed = TrainingSpeed.of(job, recipe)
    passes = _PASSES[params.config.kind] + ATTACK_STEP * params.config.steps
    training = speed.training(recipe, params.training_count(job), passes)
    return training + speed.evaluation(params, 1, robust=True)


def describe(job: Job, params: AdversarialParams) -> Result:
    result, warning = describe_new_model(job, params, hardened=True), job.kept_as(_FORECAST, str)
    refuted = is_refuted(ModelEvaluation(job, params))
    notes = [Note(warning, "warning")] if warning and not refuted else []
    usual = ThreatModel(params.norm, usual_epsilon(job.info, params.norm))
    if "epsilon" in job.run.asked and params.threat_model.epsilon < usual.epsilon:
        text = (
            f"These figures are for the least change that an image can hold, {params.threat_model}."
            f" They say nothing of an audit's usual {usual}, which takes thousands of training "
            "images. To train for that, set “Budget ε”."
        )
        notes.insert(0, Note(text, "warning"))
    if params.placement and params.epsilon:
        notes.append(Note(band_note(params.placement, params.epsilon)))
    return Result(result.summary | {"forecast": warning}, (*notes, *result.blocks), result.sets)


register(
    Method(
        name="adversarial-training",
        title="Adversarial training",
        step=Step.HARDEN,
        about="Trains a copy of the model on images that are attacked anew at every step. Slow, "
        "and the yardstick for every other defence.",
        params=AdversarialParams,
        work=work,
        describe=describe,
        sized=AdversarialParams.sized,
        estimate=estimate,
        takes=(Takes.MODEL, Takes.EVALUATION, Takes.TRAINING),
        needs=NEEDS,
        paper='Madry, Makelov, Schmidt, Tsipras and Vladu, "Towards Deep Learning Models Resistant '
        'to Adversarial Attacks"; Zhang, Yu, Jiao, Xing, El Ghaoui and Jordan, "Theoretically '
        'Principled Trade-off between Robustness and Accuracy"',
        rank=10,
        usual_limit=None,
    )
)
