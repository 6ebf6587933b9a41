"""The kinds of corruption, and how strong each severity is."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from torch import Tensor

from fissure.engine.methods.corruptions import damage
from fissure.engine.methods.corruptions.damage import Chance
from fissure.engine.models.info import ModelInfo

SEVERITIES = (1, 2, 3, 4, 5)
_SMALL_SIDE = 32


@dataclass(frozen=True)
class Corruption:
    """`amounts` are for a side of 32 pixels, and grow with the side to the power of `growth`."""

    name: str
    title: str
    change: Callable[[Tensor, float, Chance], Tensor]
    amounts: tuple[float, ...]
    wording: str
    growth: float = 0.0
    needs_colour: bool = False

    @property
    def noun(self) -> str:
        """The title, for the middle of a sentence."""
        return self.title if self.title.isupper() else self.title.lower()

    def amount(self, severity: int, side: int) -> float:
        return self.amounts[severity - 1] * max(side / _SMALL_SIDE, 1) ** self.growth

    def text(self, severity: int, side: int) -> str:
        return self.wording.format(self.amount(severity, side))

    def apply(self, images: Tensor, severity: int, chance: Chance) -> Tensor:
        """The corrupted images, with the pixels that an 8-bit file would give."""
        amount = self.amount(severity, min(images.shape[2:]))
        return on_the_grid(self.change(images, amount, chance))


def on_the_grid(images: Tensor) -> Tensor:
    # A divisor on the device gets a true division.
    return (images.clamp(0, 1) * 255).round() / images.new_tensor(255)


# Stored runs number their cells in this order.
CORRUPTIONS = (
    Corruption("noise", "Noise", damage.noise, (0.04, 0.08, 0.12, 0.18, 0.26), "σ = {:.0%}"),
    Corruption("blur", "Blur", damage.blur, (0.5, 0.75, 1, 1.25, 1.5), "σ = {:.2g} px", 0.7),
    Corruption("brightness", "Brightness", damage.brightness, (0.1, 0.2, 0.3, 0.4, 0.5), "+{:.0%}"),
    Corruption("contrast", "Contrast", damage.contrast, (0.6, 0.45, 0.3, 0.2, 0.1), "{:.0%} left"),
    Corruption("jpeg", "JPEG", damage.jpeg, (50, 30, 20, 12, 7), "quality {:.0f}"),
    Corruption(
        "pixelation", "Pixelation", damage.pixelation, (1.25, 1.5, 2, 2.5, 3), "{:.2g} px", 0.4
    ),
    Corruption("rotation", "Rotation", damage.rotation, (3, 6, 10, 15, 20), "{:.0f}°"),
    Corruption("shift", "Shift", damage.shift, (1, 2, 3, 4, 5), "{:.0f} px", 1),
    Corruption(
        "low-light",
        "Low light",
        damage.low_light,
        (0.25, 0.12, 0.06, 0.03, 0.01),
        "{:.0%} of the light",
    ),
    Corruption(
        "over-exposure",
        "Over-exposure",
        damage.over_exposure,
        (1.5, 2.5, 4, 6, 10),
        "{:g} times the light",
    ),
    Corruption(
        "colour-cast",
        "Colour cast",
        damage.colour_cast,
        (0.1, 0.2, 0.3, 0.45, 0.6),
        "{:.0%} tint",
        needs_colour=True,
    ),
    Corruption("motion-blur", "Motion blur", damage.motion_blur, (2, 3, 4, 6, 8), "{:.0f} px", 0.7),
    Corruption(
        "occlusion", "Occlusion", damage.occlusion, (0.02, 0.05, 0.08, 0.14, 0.22), "{:.0%} hidden"
    ),
    Corruption("zoom", "Zoom", damage.zoom, (0.08, 0.15, 0.22, 0.33, 0.45), "{:.0%} larger", 0.4),
)
NAMED = {kind.name: kind for kind in CORRUPTIONS}
TITLES = {kind.name: kind.title for kind in CORRUPTIONS}


def applicable(names: Iterable[str] | None, model: ModelInfo) -> tuple[str, ...]:
    """Those of the kinds, or of all for None, that can be done to the model's images."""
    in_colour = model.input_shape[0] == 3 and not model.on_grey
    return tuple(name for name in names or NAMED if in_colour or not NAMED[name].needs_colour)
