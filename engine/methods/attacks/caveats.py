"""How far an attack's figure can be trusted, and how its headline says so."""

from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from fissure.engine.core.wording import percent
from fissure.engine.data.imageset import ImageSet
from fissure.engine.methods.attacks.gradient_masking.detect import GradientMasking
from fissure.engine.results.blocks import Headline, where
from fissure.engine.results.stats import Rate

ROBUST_HELP = (
    "The share of images that the model gets right both before and after the attack. It is an "
    "upper bound on robustness: a stronger attack can only lower it."
)
_UNKNOWN_HELP = (
    "No attack could use the model's gradients. Attacks without them leave many images standing "
    "that can be broken, so their figure cannot be compared with a robust accuracy."
)
RANDOM_DOUBT = (
    "The model's answers vary by chance, and this attack follows the gradient of one pass. The "
    "model may be far less robust than this: run the worst-case attack, which averages over passes."
)
THROUGH_THRESHOLDS = (
    "The model's first layer thresholds the pixels, so most of them have no gradient. The attack "
    "followed a smoothed one, and the model itself judged each image. Tools that follow the plain "
    "gradient will leave more images standing."
)


@dataclass(frozen=True)
class AttackCaveat:
    black_box: str = ""  # the attack's name, if it was asked for and uses no gradients
    doubted: bool = False  # the attack may have been misled
    unknown: bool = False  # only a black-box attack could run, where more was asked for

    @property
    def measure(self) -> str:
        return "Black-box accuracy" if self.unknown else "Robust accuracy"

    @property
    def loose(self) -> bool:
        """Whether a stronger attack may well do far better."""
        return bool(self.black_box or self.doubted or self.unknown)

    def summary(self, robust: Rate) -> dict[str, Any]:
        figures = robust.summary("robust_accuracy")
        if self.unknown:
            return dict.fromkeys(figures) | robust.summary("black_box_accuracy")
        return figures

    def headline(self, robust: Rate, allowance: str) -> Headline:
        label, images = f"Robust accuracy at {allowance}", where(robust=True)
        if self.unknown:
            detail = f"{robust.counts()} ({percent(robust.value)}) withstood a black-box attack"
            return Headline(label, "not known", detail, _UNKNOWN_HELP, images)
        if self.black_box:
            label += f", against {self.black_box} alone"
        plain = robust.headline(label, ROBUST_HELP, images)
        if self.loose:
            return replace(plain, detail=f"{plain.detail} · only a loose upper bound")
        return plain


def had_no_gradients(images: ImageSet) -> bool:
    """Whether every gradient that was taken, on every image that was attacked, was zero."""
    if "no_gradient" not in images.columns:
        return False
    attacked = images["no_gradient"] | (images["distance"] > 0)
    return bool(attacked.any() and images["no_gradient"][attacked].all())


def masking_doubts(masking: GradientMasking) -> list[str]:
    """Warns of masked gradients, for an attack that does not adapt to them."""
    if not masking.found:
        return []
    if masking.unexplained:
        seen = "Its scores change in a way that the gradient does not show."
    else:
        step = "a vote, an argmax or a threshold" if masking.decisions else "a rounding"
        seen = f"It has {step} inside, so this attack followed a smooth stand-in."
    return [
        f"The model hides its gradients. {seen} The model may be far less robust than this: run "
        "the worst-case attack."
    ]
