"""The settings of `ask`: which image, and the changes to try on it."""

from dataclasses import dataclass, fields, replace
from typing import Annotated, Self

from fissure.engine.core.errors import UserError
from fissure.engine.jobs.params import About, Params
from fissure.engine.methods.ask.cover import Box, parse_box
from fissure.engine.methods.attacks.epsilon import check_epsilon, epsilon_field
from fissure.engine.methods.attacks.threat_model import LEVELS, ThreatModel
from fissure.engine.methods.corruptions.kinds import TITLES
from fissure.engine.methods.corruptions.params import check_kinds
from fissure.engine.models.info import ModelInfo

_NOT_CHANGES = ("photo", "image", "severity")


@dataclass(frozen=True, kw_only=True)
class AskParams(Params):
    photo: Annotated[
        str | None,
        About("Photo", "An image file to ask about. It never joins the project's images."),
    ] = None
    image: Annotated[
        int | None,
        About(
            "Image number",
            "Without a photo: which of the imported images, from 0. Auto is the first seed.",
            low=0,
        ),
    ] = None
    blur: Annotated[
        float, About("Blur", "The σ of a Gaussian blur, in the model's pixels.", low=0, high=200)
    ] = 0
    light: Annotated[
        float,
        About(
            "Light",
            "How much light falls on the scene: 1 is as it was, 0.25 a quarter, 4 four times.",
            low=0.001,
            high=100,
        ),
    ] = 1
    noise: Annotated[
        float, About("Noise", "The σ of added noise, with pixels from 0 to 1.", low=0, high=1)
    ] = 0
    rotation: Annotated[float, About("Rotation", "Degrees, clockwise.", low=-180, high=180)] = 0
    kinds: Annotated[
        tuple[str, ...] | None,
        About(
            "Other damage",
            "Kinds of damage to add, as Corruptions does them. Auto is none.",
            choices=lambda: tuple(TITLES),
            captions=TITLES,
        ),
    ] = None
    severity: Annotated[
        int | None,
        About(
            "Severity",
            "Of the other damage, from 1 (slight) to 5 (harsh). Auto is 3.",
            low=1,
            high=5,
        ),
    ] = None
    cover: Annotated[
        str | None,
        About(
            "Covered part",
            "The left, top, right and bottom of a rectangle, as shares of the image: 0,0,0.5,1 "
            "covers its left half.",
        ),
    ] = None
    epsilon: Annotated[
        float, epsilon_field(auto="The attack comes after all other changes. 0 leaves it out.")
    ] = 0

    def __post_init__(self) -> None:
        check_epsilon(self.epsilon, "linf")
        if self.epsilon and not self.levels:
            raise UserError(
                f"An ε of {self.epsilon:g} is less than one of a pixel's 255 levels.",
                "Give 1/255 or more.",
            )
        if self.photo and self.image is not None:
            raise UserError("Both a photo and an image number were given.", "Give one of the two.")
        if self.cover:
            parse_box(self.cover)

    def settled(self, model: ModelInfo) -> Self:
        check_kinds(self.kinds, model)
        return replace(self, severity=self.damage_severity if self.kinds else None)

    @property
    def damage_severity(self) -> int:
        return self.severity or 3

    @property
    def levels(self) -> int:
        return round(ThreatModel("linf", self.epsilon).epsilon * LEVELS)

    @property
    def box(self) -> Box | None:
        return parse_box(self.cover) if self.cover else None

    @property
    def changes_anything(self) -> bool:
        changes = (field for field in fields(self) if field.name not in _NOT_CHANGES)
        return any(getattr(self, field.name) != field.default for field in changes)
