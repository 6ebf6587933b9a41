"""From a stored image, of any kind and size, to the pixels that a model sees."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np
from PIL import Image

from fissure.engine.core.errors import UserError
from fissure.engine.data.bit_depth import eight_bits
from fissure.engine.data.decoding import composite_alpha, decode
from fissure.engine.data.limits import MOST_PIXELS
from fissure.engine.data.shapes import Box, Fit, Shape, Size

RawBatch = np.ndarray | list[bytes]  # an NHWC array, or the content of image files

_LUMA = np.array([19595, 38470, 7471], dtype=np.uint32)  # ITU-R 601 in 65,536ths, as in Pillow


@dataclass(frozen=True)
class SixteenBitFile:
    """An image file of a collection that has a bit depth. It is decoded only when it is needed."""

    content: bytes
    bits: int


Batch = RawBatch | list[SixteenBitFile]  # with its depth applied: any array is uint8 or float32


def at_depth(batch: RawBatch, bits: int) -> Batch:
    if isinstance(batch, np.ndarray):
        return eight_bits(batch, bits)
    return [SixteenBitFile(content, bits) for content in batch]


def decoded(image: np.ndarray | bytes | SixteenBitFile) -> np.ndarray:
    """Return one item of a batch, as an HWC array."""
    if isinstance(image, SixteenBitFile):
        return decode(image.content, image.bits)
    return decode(image) if isinstance(image, bytes) else image


def as_floats(images: np.ndarray) -> np.ndarray:
    return images.astype(np.float32) / np.float32(255) if images.dtype == np.uint8 else images


def as_bytes(images: np.ndarray) -> np.ndarray:
    return images if images.dtype == np.uint8 else np.rint(images * 255).astype(np.uint8)


def compact(images: np.ndarray) -> np.ndarray:
    """Convert float images to uint8, where that loses nothing."""
    small = as_bytes(images)
    return small if np.array_equal(as_floats(small), as_floats(images)) else images


def fitted(batch: Batch, shape: Shape, fit: Fit) -> np.ndarray:
    """Resize, crop or pad a batch to the model's size, as NCHW. Eight-bit images stay eight-bit."""
    channels, height, width = shape
    if isinstance(batch, np.ndarray) and batch.shape[1:3] == (height, width):
        images = _with_channels(batch, channels)
    else:
        resized = [
            _resized(_with_channels(decoded(item), channels), height, width, fit) for item in batch
        ]
        images = np.stack(resized) if resized else np.empty((0, height, width, channels), np.uint8)
    return np.ascontiguousarray(images.transpose(0, 3, 1, 2))


def input_frame(size: Size, shape: Shape, fit: Fit) -> Box:
    """Say where the result of `fitted` lies in an image of that size. Padding lies outside it."""
    (image_height, image_width), (_, height, width) = size, shape
    if size == (height, width):
        return 0, 0, width, height
    if (fit.mode, fit.cropping) == ("crop", "first"):
        across, down = _middle(image_width, image_height, width, height, fit)
        return (image_width - across) / 2, (image_height - down) / 2, across, down
    wide, high = _size_before_crop(image_width, image_height, width, height, fit)
    left, top = _margin(wide, width, fit), _margin(high, height, fit)
    if wide < width:
        left = 0 if fit.mode == "pad-right" else -((width - wide) // 2)
    if high < height:
        top = -((height - high) // 2)
    across, down = image_width / wide, image_height / high
    return left * across, top * down, width * across, height * down


def _with_channels(images: np.ndarray, channels: int) -> np.ndarray:
    present = images.shape[-1]
    if present == channels:
        return images
    if present == 1:
        return images.repeat(channels, -1)
    if present == 4 and channels in (1, 3):
        each = as_bytes(images).reshape(-1, *images.shape[-3:])
        opaque = np.array([composite_alpha(image) for image in each], np.uint8)
        return _with_channels(opaque.reshape(*images.shape[:-1], 3), channels)
    if (present, channels) != (3, 1):
        raise UserError(
            f"The model takes images with {channels} channels, and these have {present}.",
            "Choose images of the kind that the model was trained on.",
        )
    if images.dtype == np.uint8:
        return ((images @ _LUMA + 0x8000) >> 16).astype(np.uint8)[..., None]
    return (images @ (_LUMA / 65536).astype(np.float32)).clip(0, 1)[..., None]


def _resized(image: np.ndarray, height: int, width: int, fit: Fit) -> np.ndarray:
    # Left alone, so that an exported counterexample is still one when it is opened again.
    if image.shape[:2] == (height, width):
        return image
    if (fit.mode, fit.cropping) == ("crop", "first"):
        return _by_layers(image, lambda layer: _middle_resized(layer, width, height, fit))
    wide, high = _size_before_crop(image.shape[1], image.shape[0], width, height, fit)
    kept = _cropped(image, (wide, high), (min(wide, width), min(high, height)), fit)
    return kept if kept.shape[:2] == (height, width) else _padded(kept, height, width, fit)


def _padded(image: np.ndarray, height: int, width: int, fit: Fit) -> np.ndarray:
    high, wide, channels = image.shape
    colour = _with_channels(np.array(fit.fill, np.uint8), channels)
    canvas = np.empty((height, width, channels), image.dtype)
    canvas[:] = colour if image.dtype == np.uint8 else as_floats(colour)
    top, left = (height - high) // 2, 0 if fit.mode == "pad-right" else (width - wide) // 2
    canvas[top : top + high, left : left + wide] = image
    return canvas


def _cropped(
    image: np.ndarray, resized_to: tuple[int, int], kept: tuple[int, int], fit: Fit
) -> np.ndarray:
    """Resize an image, and keep its middle. Both sizes are a width and a height."""
    (wide, high), (width, height) = resized_to, kept
    left, top = _margin(wide, width, fit), _margin(high, height, fit)
    antialias = fit.interpolation != "bilinear-no-antialias"
    method = Image.Resampling[fit.interpolation.upper() if antialias else "BILINEAR"]

    def cropped(layer: np.ndarray) -> np.ndarray:
        if wide * high <= MOST_PIXELS and not antialias:
            return cv2.resize(layer, (wide, high))[top : top + height, left : left + width]
        whole = Image.fromarray(layer)
        if wide * high <= MOST_PIXELS:
            resized = whole.resize((wide, high), method)
            return np.asarray(resized.crop((left, top, left + width, top + height)))
        scale = whole.width / wide  # a thin strip, enlarged whole, would fill the memory
        right, bottom = min((left + width) * scale, whole.width), (top + height) * scale
        box = (left * scale, top * scale, right, min(bottom, whole.height))
        return np.asarray(whole.resize((width, height), method, box))

    return _by_layers(image, cropped)


def _margin(whole: int, kept: int, fit: Fit) -> int:
    return (whole - kept) // 2 if fit.cropping == "rounded-down" else round((whole - kept) / 2)


def _middle(wide: int, high: int, width: int, height: int, fit: Fit) -> tuple[float, float]:
    """The width and height of what is cut out of an image, where that comes before resizing."""
    scale = fit.crop_fraction * min(wide / width, high / height)
    return min(width * scale, wide), min(height * scale, high)


def _middle_resized(layer: np.ndarray, width: int, height: int, fit: Fit) -> np.ndarray:
    """Cut out the middle of an image, and resize that."""
    high, wide = layer.shape[:2]
    across, down = _middle(wide, high, width, height, fit)
    if fit.interpolation == "bilinear-no-antialias":
        across, down = max(round(across), 1), max(round(down), 1)
        x, y = (wide - across) // 2, (high - down) // 2
        return cv2.resize(layer[y : y + down, x : x + across], (width, height))
    left, top = (wide - across) / 2, (high - down) / 2
    method, box = Image.Resampling[fit.interpolation.upper()], (left, top, wide - left, high - top)
    return np.asarray(Image.fromarray(layer).resize((width, height), method, box))


def _by_layers(image: np.ndarray, change: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Pillow takes eight-bit colour whole, and anything else a channel at a time."""
    if image.dtype == np.uint8 and image.shape[2] == 3:
        return change(image)
    result = np.stack([change(plane) for plane in image.transpose(2, 0, 1)], -1)
    return result if result.dtype == np.uint8 else result.clip(0, 1)


def _size_before_crop(
    image_width: int, image_height: int, width: int, height: int, fit: Fit
) -> tuple[int, int]:
    """Rounded as torchvision and timm round it."""
    # The margin keeps a fraction such as 224/232 from coming back as 231.
    wide, high = (math.floor(side / fit.crop_fraction + 1e-9) for side in (width, height))
    if fit.mode == "stretch":
        return wide, high
    if fit.mode == "pad-right":
        return min(math.ceil(high * image_width / image_height), wide), high
    if fit.mode == "pad":
        ratio = max(image_width / wide, image_height / high)
        return max(round(image_width / ratio), 1), max(round(image_height / ratio), 1)
    if wide != high:
        ratio = min(image_width / wide, image_height / high)
        return round(image_width / ratio), round(image_height / ratio)
    shorter = min(image_width, image_height)
    return wide * image_width // shorter, high * image_height // shorter
