"""The size and kind of images, and how they are brought to another size."""

from typing import Literal

from msgspec import Struct

Shape = tuple[int, int, int]  # channels, height, width
Size = tuple[int, int]  # height, width
Box = tuple[float, float, float, float]  # left, top, width, height
# The last is what cv2.resize and TensorFlow do by default. The others are Pillow's.
Filter = Literal["bilinear", "bicubic", "nearest", "lanczos", "bilinear-no-antialias"]
# "pad" keeps the whole image and its proportions, in the middle. "pad-right" is for lines of text:
# it fills the height, and pads a short line on the right or squeezes a long one.
ResizeMode = Literal["stretch", "crop", "pad", "pad-right"]
# Libraries differ by up to a pixel in where a central crop lies. torchvision rounds the margin of
# the resized image, and transformers rounds it down. Pillow's `ImageOps.fit` and YOLOv5 crop first.
Cropping = Literal["rounded", "rounded-down", "first"]
_LARGEST_SMALL_SIDE = 64


def is_large(side: int) -> bool:
    """Say whether images with this longer side get the defaults for photographs."""
    return side > _LARGEST_SMALL_SIDE


class Framing(Struct, frozen=True):
    """The part of an image that a model is shown."""

    mode: ResizeMode = "stretch"
    crop_fraction: float = 1.0
    fill: tuple[int, ...] = (0,)

    def with_filter(self, interpolation: Filter) -> "Fit":
        return Fit(self.mode, self.crop_fraction, interpolation, self.fill)


class Fit(Struct, frozen=True):
    """How an image of another size is brought to the model's input size."""

    mode: ResizeMode = "stretch"
    crop_fraction: float = 1.0  # the share of the resized image that a central crop keeps
    interpolation: Filter = "bilinear"
    fill: tuple[int, ...] = (0,)  # the padding's grey level or RGB colour, from 0 to 255
    cropping: Cropping = "rounded"

    @property
    def framing(self) -> Framing:
        return Framing(self.mode, self.crop_fraction, self.fill)

    def __str__(self) -> str:
        kept = f", central {self.crop_fraction:.1%} kept"
        if self.mode == "crop":
            return f"resized ({self.interpolation}){kept}"
        kept = kept if self.crop_fraction < 1 else ""
        if self.mode == "stretch":
            return f"stretched ({self.interpolation}){kept}"
        return f"resized ({self.interpolation}){kept}, {padding_text(self.framing)}"


def padding_text(framing: Framing) -> str:
    where = " on the right" if framing.mode == "pad-right" else ""
    levels = ", ".join(map(str, framing.fill))
    colour = f"grey {levels}" if len(framing.fill) == 1 else f"RGB {levels}"
    return f"padded{where} with {colour if any(framing.fill) else 'black'}"


class ImageTraits(Struct, frozen=True):
    grey: bool
    side: int  # the longer one, in pixels
    classes: int | None = None  # that have images; None without labels


def shape_text(shape: Shape) -> str:
    channels, height, width = shape
    kind = {1: "grey", 3: "colour"}.get(channels, f"{channels}-channel")
    return f"{width}×{height} {kind}"
