"""Signs that the numbers measured on a model will not mean what they seem to."""

import torch

from fissure.engine.core.errors import UserError
from fissure.engine.data.shapes import shape_text
from fissure.engine.importers.preprocessing.adversarial_data import Recovery
from fissure.engine.importers.preprocessing.class_order import reordered
from fissure.engine.importers.preprocessing.presets import PLAIN
from fissure.engine.importers.preprocessing.scoring import PreprocessingTrial
from fissure.engine.models.label_map import as_outputs
from fissure.engine.results.stats import Rate

_GUESSING = "The model does little better than guessing"
_REORDERED = "The classes may be in another order than the model's outputs"
_NOT_FINITE = "The model's scores are not always numbers"
_FOOLED = "These images seem made to fool the model"
_NEGATIVES = "The images may be negatives of what the model expects"
_MOSTLY_WRONG = "The model is wrong on most of these images"
_CLEAR_GAIN = 0.4  # in accuracy
_CLASSES_LISTED = 3


def of_network(trial: PreprocessingTrial) -> tuple[str, ...]:
    """Warns of randomness, and of dependence on the other images of a batch."""
    images = trial.calibration.images(0, 2 if trial.calibration.is_costly else 4)
    with torch.no_grad():
        together, again = trial.model(images), trial.model(images)
        if _differ(together, again, 1e-5):
            return (
                "The model is random: it scores the same image differently each time, so its "
                "results vary from run to run.",
            )
        try:
            depends = _differ(together[-1:], trial.model(images[-1:]), 5e-3)
        except UserError:  # it cannot even run on one image
            depends = True
    if depends:
        return (
            "The model's scores for an image depend on the other images in its batch, so a "
            "counterexample may not hold when it is tried alone.",
        )
    return ()


def of_fooling(recovery: Recovery | None) -> tuple[str, ...]:
    if recovery is None:
        return ()
    before, after = (Rate.of(right).counts() for right in (recovery.before, recovery.after))
    return (
        f"{_FOOLED}: it gets {before} right, and {after} once they are turned a little. Only "
        "ordinary images can verify what is assumed about the model.",
    )


def _differ(first: torch.Tensor, second: torch.Tensor, tolerance: float) -> bool:
    first, second = first.nan_to_num(0, 0, 0), second.nan_to_num(0, 0, 0)
    return bool((first - second).abs().max() > tolerance * first.abs().max() + 1e-6)


def is_about_images(warning: str) -> bool:
    """Such a warning is worked out again whenever the images or the settings change."""
    return warning.startswith(
        (_GUESSING, _MOSTLY_WRONG, _REORDERED, _NOT_FINITE, _FOOLED, _NEGATIVES)
    )


def leaves_unproven(warning: str) -> bool:
    """Whether it says that the images told little about how the model should be fed."""
    return warning.startswith((_GUESSING, _FOOLED, _NEGATIVES))


def queries_class_order(warning: str) -> bool:
    return warning.startswith((_GUESSING, _REORDERED))


def near_chance(trial: PreprocessingTrial) -> bool:
    chance, correct = 1 / trial.model.info.classes, trial.score.correct
    return bool(len(correct) and correct.mean() <= chance + 0.2 * (1 - chance))


def on_images(trial: PreprocessingTrial, *, user_chose: bool) -> tuple[str, ...]:
    info, data = trial.model.info, trial.calibration.sample.dataset.info
    found = _other_order(trial) + _as_negatives(trial)
    if broken := int((trial.logits.isnan() | trial.logits.isposinf()).any(1).sum()):
        found += (
            f"{_NOT_FINITE}: they are NaN or infinite on {broken:,} of {len(trial.logits):,} "
            "calibration images.",
        )
    accuracy = Rate.of(trial.score.correct)
    advice = (
        f"it is right on {accuracy.counts()} calibration images. Check the preprocessing and the "
        "classes, and that these are the images it was made for."
    )
    if not near_chance(trial):
        mostly_wrong = 2 * trial.score.correct.sum() < accuracy.total
        return (f"{_MOSTLY_WRONG}: {advice}", *found) if mostly_wrong else found
    explained = found or user_chose or accuracy.total < 20
    if data.shape and data.shape != info.input_shape and not explained:
        raise UserError(
            f"{info.name} takes {shape_text(info.input_shape)} images, and {data.name} holds "
            f"{shape_text(data.shape)} ones. Converted, only {accuracy.counts()} come out right.",
            "Choose the images that this model was made for.",
        )
    return (f"{_GUESSING}: {advice}", *found)


def _as_negatives(trial: PreprocessingTrial) -> tuple[str, ...]:
    """People write in black on white, and the usual sets of digits are white on black."""
    calibration, order = trial.calibration, trial.score.order
    before = trial.score.correct[: min(calibration.placed.nominal_batch, 64)]
    grey = trial.model.info.input_shape[0] == 1
    if order is None or not grey or len(before) < 10 or before.mean() > 1 - _CLEAR_GAIN:
        return ()
    labels = calibration.sample.labels[: len(before)]
    targets = as_outputs(labels, calibration.sample.dataset.info, order.mapping)
    negatives = 1 - calibration.images(0, len(before))
    # A preprocessing that was inferred from negatives may suit the true images badly.
    models = (trial.model, PreprocessingTrial(calibration, PLAIN).model)
    with torch.no_grad():
        answers = [model(negatives).argmax(1).cpu().numpy() for model in models]
    after = max((predictions == targets for predictions in answers), key=sum)
    if after.mean() - before.mean() < _CLEAR_GAIN:
        return ()
    return (
        f"{_NEGATIVES}: it gets {Rate.of(before).counts()} right, and {Rate.of(after).counts()} "
        "with black and white swapped. If so, invert the images.",
    )


def _other_order(trial: PreprocessingTrial) -> tuple[str, ...]:
    """An order that was stated is kept, since the fault may be the model's; but it is queried."""
    sample, order = trial.calibration.sample, trial.score.order
    if order is None or not sample.dataset.info.labelled:
        return ()
    names, labels = sample.dataset.info.class_names, sample.labels[: len(trial.logits)]
    logits = trial.logits.nan_to_num(0, 1e6, -1e6).numpy()
    other = reordered(order, names, names, labels, logits, order.mapping)
    if other is None:
        return ()
    moved = [name for name in names if other.mapping[name] != order.mapping[name]]
    listed = "; ".join(
        f"{name!r} as output {other.mapping[name]}, not {order.mapping[name]}"
        for name in moved[:_CLASSES_LISTED]
    )
    more = f"; and {len(moved) - _CLASSES_LISTED} more" if len(moved) > _CLASSES_LISTED else ""
    return (f"{_REORDERED}: it sees {listed}{more}. If so, correct the class mapping.",)
