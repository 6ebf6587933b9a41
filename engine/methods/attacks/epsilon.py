"""The `epsilon` setting that every method with a threat model has: its field, default and check."""

from fissure.engine.core.errors import UserError
from fissure.engine.data.shapes import is_large
from fissure.engine.jobs.params import About
from fissure.engine.methods.attacks.threat_model import Norm
from fissure.engine.models.info import ModelInfo

# Methods that need their attacks to succeed, such as detectors, give digits more than an audit.
GENEROUS_ON_DIGITS = 0.3
UNSEEN_LEVELS = 4  # the most that a pixel moves in a change that is called too small to see


def epsilon_field(*, auto: str, advanced: bool = False) -> About:
    """`auto` is a sentence that says what leaving it out means for this method."""
    return About(
        "Budget ε",
        "How much an image may change, with pixels running from 0 to 1. Under linf, 8/255 lets "
        f"each pixel move by 8 of its 255 levels. {auto}",
        low=0,
        advanced=advanced,
    )


def usual_epsilon(model: ModelInfo, norm: Norm, *, linf_on_digits: float = 0.1) -> float:
    """The budget that the literature uses for such images. Digits are any small grey ones."""
    # A length is summed over the pixels that the model takes, however few the images had.
    side = model.image_side if norm == "linf" else max(model.input_shape[1:])
    if is_large(side):
        return 4 / 255 if norm == "linf" else 3.0
    if model.on_grey:
        return linf_on_digits if norm == "linf" else 2.0
    return 8 / 255 if norm == "linf" else 0.5


def check_epsilon(epsilon: float | None, norm: Norm) -> None:
    if epsilon is not None and norm == "linf" and epsilon > 1:
        raise UserError(
            f"An ε of {epsilon:g} is more than the whole range of a pixel, which is 1.",
            f"For {epsilon:g} grey levels, write {epsilon:g}/255.",
        )
