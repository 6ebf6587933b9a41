"""Harden's recipes, and how it spends its time on them."""

from msgspec import Struct, field
from msgspec.structs import replace

from fissure.engine.data.shapes import is_large
from fissure.engine.methods.attacks.gradient_masking.smooth_backward import has_large_epsilon
from fissure.engine.methods.training.adversarial_losses import (
    FEW_STEPS,
    MATCHING_STEPS,
    OVERSHOOT,
    STEPS,
    AdversarialConfig,
)
from fissure.engine.methods.training.band import Placement, can_hold, suits_band
from fissure.engine.methods.training.band_training import BAND_STEPS
from fissure.engine.methods.training.history import ValidationResult
from fissure.engine.methods.training.outcome import forecast
from fissure.engine.methods.training.recipes import (
    TrainingRecipe,
    adversarial_recipe,
    band_recipe,
    matching_rate,
    matching_recipe,
)
from fissure.engine.methods.training.timing import ATTACK_STEP
from fissure.engine.methods.training.trainer import TIMED_VALIDATIONS
from fissure.engine.methods.training.validation import PROBE_STEPS, accuracy_sum
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.parts import Parts
from fissure.engine.workflows.audit.params import AuditParams
from fissure.engine.workflows.audit.timing import ModelSpeed
from fissure.engine.workflows.harden.state import HardenParams

TRIALS_SHARE = 0.2  # of the time, for all the trials together
_PROBING_SHARE, _SCORING_SHARE = 0.04, 0.02
_FEWEST_CHECKED, _MOST_PROBED = 16, 1000
_TRIAL_RAMP, _TRIAL_STEPS = 0.5, 3
_PASSES_FOR_FULL_STEPS = 40  # over the training images; with less time, more images pay better
_FIRST_LAYER_RATE_SCALE = 5.0
_GENTLE = 0.2  # of the usual learning rate
_SHORTFALL_WEIGHT = 2
_RELATIVE_RATE, _RELATIVE_RATE_IF_LARGE = 0.004, 0.001  # ten times that ruins a ResNet-18
_RATE_OF_ALL_LAYERS = 0.02
_LEFT_AFTER_EARLY = 0.4  # of the network's operations
_FEWEST_COMPARED = 64
_PASSES_PER_COMPARED = 3  # clean, through the original, and damaged
_MOST_FOR_CHECKS = 0.3  # of the time
_MATCHING = "Matching the original's features"


class RecipeCandidate(Struct, frozen=True):
    title: str
    recipe: TrainingRecipe
    config: AdversarialConfig | None = field(name="drill")  # None learns from damage alone

    @property
    def band(self) -> Placement | None:
        return self.config.band if self.config else None

    def on_trial(self, seconds: float, epochs: int) -> "RecipeCandidate":
        """A short version of the training: ε grows to its full size, and the rate decays."""
        if self.config is None or self.band:
            return replace(self, recipe=replace(self.recipe, seconds=seconds, epochs=epochs))
        scale = _FIRST_LAYER_RATE_SCALE if self.config.thresholds else 1.0
        recipe = replace(self.recipe, seconds=seconds, epochs=epochs, first_layer_scale=scale)
        config = replace(self.config, ramp=_TRIAL_RAMP, steps=_TRIAL_STEPS)
        return RecipeCandidate(self.title, recipe, config)


class HardenPlan(Struct, frozen=True):
    """How the time is spent. It is made once from the measured speed, and kept for resuming."""

    candidates: tuple[RecipeCandidate, ...]
    scored: int  # calibration images in a check
    probed: int
    check_seconds: float
    forecast: str = ""  # a warning, if the time and the images will buy little
    hurried: bool = False  # trials and checks would take the time, so there are none


def make_plan(
    model: Classifier, params: HardenParams, seconds: float, speed: ModelSpeed, training_images: int
) -> HardenPlan:
    passes = seconds / speed.attack_step / training_images
    large_epsilon, usual = has_large_epsilon(params.threat_model), adversarial_recipe(model.info)
    # A large ε needs all its steps, or the model learns to withstand short attacks alone.
    pgd = AdversarialConfig(
        steps=STEPS if large_epsilon or passes >= _PASSES_FOR_FULL_STEPS else FEW_STEPS, ramp=0
    )
    gentle = replace(usual, learning_rate=_GENTLE * usual.learning_rate)
    if large_epsilon:
        thresholded = replace(pgd, thresholds=True, overshoot=OVERSHOOT)
        candidates = (
            RecipeCandidate("PGD", usual, pgd),
            RecipeCandidate("PGD with pixel thresholds", usual, thresholded),
            _with_band(model, params)
            or RecipeCandidate(
                "TRADES with pixel thresholds", usual, replace(thresholded, kind="trades")
            ),
        )
    else:
        candidates = (
            RecipeCandidate("PGD", usual, pgd),
            RecipeCandidate("PGD with small updates", gentle, pgd),
            RecipeCandidate("TRADES", usual, replace(pgd, kind="trades")),
        )
    each = seconds / (TIMED_VALIDATIONS + 1 + len(candidates))
    scored = max(int(_SCORING_SHARE * each / speed.forward), _FEWEST_CHECKED)
    probe = PROBE_STEPS * speed.attack_step
    probed = min(max(int(_PROBING_SHARE * each / probe), _FEWEST_CHECKED), _MOST_PROBED, scored)
    steps = min(one.config.steps for one in candidates if one.config)
    epochs = min(passes / (steps + 1 / ATTACK_STEP), params.most_epochs)
    warning = forecast(model.info, training_images, epochs, params.threat_model)
    if warning and is_large(model.info.image_side) and not large_epsilon:
        # With so little, the other recipes ruin a model for photos, and trials cannot tell.
        config = AdversarialConfig(kind="matching", steps=MATCHING_STEPS)
        recipe = replace(matching_recipe(model.info), learning_rate=matching_rate(model))
        matching = RecipeCandidate(_MATCHING, recipe, config)
        return HardenPlan((matching,), scored, 0, 0, warning, hurried=True)
    return HardenPlan(candidates, scored, probed, probed * probe + _SCORING_SHARE * each, warning)


def _with_band(model: Classifier, params: HardenParams) -> RecipeCandidate | None:
    added = params.add_layer and can_hold(model, "added-layer")
    placement: Placement = "added-layer" if added else "first-layer"
    if not suits_band(model, params.threat_model, placement):
        return None
    config = AdversarialConfig(
        steps=BAND_STEPS[placement], overshoot=OVERSHOOT, ramp=0, band=placement
    )
    title = f"PGD behind a band of greys{', in an added layer' * added}"
    return RecipeCandidate(title, band_recipe(model.info), config)


def plan_for_conditions(
    model: Classifier, seconds: float, speed: ModelSpeed, training_images: int
) -> HardenPlan:
    """The candidates differ in the layers that learn, in BatchNorm and in the learning rate."""
    parts = Parts.of(model)
    whole = replace(
        adversarial_recipe(model.info),
        learning_rate=_RELATIVE_RATE,
        trained_up_to=parts.head or None,
        relative_rate=True,
        fixed_statistics=True,
    )
    if is_large(max(model.info.input_shape[1:])):
        # The loss itself crops and mirrors large images.
        whole = replace(whole, learning_rate=_rate_for_photos(model), batch_size=8, augment="none")
    bold = replace(whole, learning_rate=3 * whole.learning_rate)
    recipes = {"All but the head": whole, "All but the head, larger updates": bold}
    early = [cut for cut in parts.cuts if _LEFT_AFTER_EARLY <= parts.share_after(cut) < 1]
    if early and early[-1] < parts.head:
        recipes["The early layers"] = replace(whole, trained_up_to=early[-1])
    if any(node.op.startswith("BatchNorm") for node in model.graph.wiring):
        recipes["All but the head, new BatchNorm statistics"] = replace(
            whole, fixed_statistics=False
        )
    each = seconds / (TIMED_VALIDATIONS + 1 + len(recipes))
    affordable = int(_SCORING_SHARE * each / speed.forward)
    scored = max(min(affordable, training_images // 4, _MOST_PROBED), _FEWEST_COMPARED)
    candidates = tuple(RecipeCandidate(title, recipe, None) for title, recipe in recipes.items())
    if _PASSES_PER_COMPARED * scored * speed.forward > _MOST_FOR_CHECKS * each:
        return HardenPlan(candidates[:1], scored, probed=0, check_seconds=0, hurried=True)
    return HardenPlan(candidates, scored, probed=0, check_seconds=2 * scored * speed.forward)


def _rate_for_photos(model: Classifier) -> float:
    """The changes of all layers add up, so a shallow network bears a larger one in each."""
    layers = sum(node.op in ("Conv2d", "Linear") for node in model.graph.wiring)
    return min(max(_RATE_OF_ALL_LAYERS / max(layers, 1), _RELATIVE_RATE_IF_LARGE), _RELATIVE_RATE)


def selection_score(params: AuditParams, check: ValidationResult) -> float:
    """Both accuracies count, and a point that a criterion still lacks counts three times."""
    assert check.probe
    lacking = (
        max((least or 0) - rate.value, 0)
        for least, rate in (
            (params.min_clean_accuracy, check.clean),
            (params.min_robust_accuracy, check.probe),
        )
    )
    return accuracy_sum(check) - _SHORTFALL_WEIGHT * sum(lacking)
