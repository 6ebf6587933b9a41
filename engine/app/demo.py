"""The bundled models and images."""

from fissure import resources
from fissure.engine.app.setup.request import Request
from fissure.engine.data.shapes import Framing
from fissure.engine.models.info import ModelOptions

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
