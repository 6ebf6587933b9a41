"""The bundled models and images."""

from functools import cache

from fissure import resources
from fissure.engine.app.setup.request import Request
from fissure.engine.core.files import sha256
from fissure.engine.data.shapes import Framing
from fissure.engine.models.info import ModelInfo, ModelOptions

# We trained these models, so nothing about them has to be assumed.
DEMO = Request(
    resources.DEMO_MODEL,
    resources.DEMO_TEST,
    resources.DEMO_TRAIN,
    ModelOptions(arch="lenet5", scale=1, mean=(0,), std=(1,), channels="rgb"),
)
PHOTO_DEMO = Request(
    resources.GEARS_MODEL,
    resources.GEARS_TEST,
    resources.GEARS_TRAIN,
    ModelOptions(
        scale=1, mean=(0,), std=(1,), channels="rgb", framing=Framing("crop"), filter="bilinear"
    ),
)
# What can go wrong with a fixed camera over a belt, where nobody is trying to cheat
_GEARS_AUDIT = {
    "require": ("ordinary", "conditions"),
    "conditions": ("noise", "jpeg", "colour-cast"),
    "further_checks": False,
}
_GEARS_SETTINGS = {"audit": _GEARS_AUDIT, "harden": _GEARS_AUDIT | {"minutes": 3}}


@cache
def _gears_hash() -> str:
    return sha256(resources.GEARS_MODEL)


def suggested_settings(model: ModelInfo | None) -> dict[str, dict[str, object]]:
    """By method, what its form opens with for the photo demo. Other models get the usual."""
    return _GEARS_SETTINGS if model and model.sha256 == _gears_hash() else {}
