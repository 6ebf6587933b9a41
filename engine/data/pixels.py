"""From a stored image, of any kind and size, to the pixels that a model sees."""

import io

import numpy as np
from PIL import Image, ImageOps

from fissure.engine.errors import UserError
from fissure.engine.models.info import Fit, Shape

RawBatch = np.ndarray | list[bytes]  # an NHWC array, or the content of image files

_LUMA = np.array([0.299, 0.587, 0.114], dtype=np.float32)


def as_floats(images: np.ndarray) -> np.ndarray:
    return images.astype(np.float32) / np.float32(255) if images.dtype == np.uint8 else images


def as_bytes(images: np.ndarray) -> np.ndarray:
    return images if images.dtype == np.uint8 else np.rint(images * 255).astype(np.uint8)


def compact(images: np.ndarray) -> np.ndarray:
    """A quarter of the size, where that loses nothing."""
    small = as_bytes(images)
    return small if np.array_equal(as_floats(small), as_floats(images)) else images


def decode(content: bytes) -> np.ndarray:
    """An upright HWC uint8 image with one or three channels."""
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
    if image.mode.startswith("I"):
        return np.rint(np.asarray(image) / 257).clip(0, 255).astype(np.uint8)[..., None]
    return np.atleast_3d(np.asarray(image.convert("L" if image.mode in ("1", "L") else "RGB")))


def fitted(batch: RawBatch, shape: Shape, fit: Fit) -> np.ndarray:
    """NCHW images of the model's size. Eight-bit images stay eight-bit."""
    channels, height, width = shape
    if isinstance(batch, np.ndarray) and batch.shape[1:3] == (height, width):
        images = _with_channels(batch, channels)
    else:
        decoded = (decode(item) if isinstance(item, bytes) else item for item in batch)
        resized = [
            _resized(_with_channels(image, channels), height, width, fit) for image in decoded
        ]
        images = np.stack(resized) if resized else np.empty((0, height, width, channels), np.uint8)
    return np.ascontiguousarray(images.transpose(0, 3, 1, 2))


def _with_channels(images: np.ndarray, channels: int) -> np.ndarray:
    present = images.shape[-1]
    if present == channels:
        return images
    if present == 1:
        return images.repeat(channels, -1)
    if (present, channels) != (3, 1):
        raise UserError(
            f"The model takes images with {channels} channels, and these have {present}.",
            "Choose images of the kind that the model was trained on.",
        )
    grey = (images @ _LUMA)[..., None]
    return np.rint(grey).astype(np.uint8) if images.dtype == np.uint8 else grey.clip(0, 1)


def _resized(image: np.ndarray, height: int, width: int, fit: Fit) -> np.ndarray:
    if image.shape[:2] == (height, width):
        return image
    size = (width, height)
    if fit.mode == "crop":
        wide, high = int(width / fit.crop_fraction), int(height / fit.crop_fraction)
        if image.shape[1] * high >= image.shape[0] * wide:
            size = (high * image.shape[1] // image.shape[0], high)
        else:
            size = (wide, wide * image.shape[0] // image.shape[1])
    method = Image.Resampling[fit.interpolation.upper()]
    planes = [Image.fromarray(plane).resize(size, method) for plane in image.transpose(2, 0, 1)]
    left, top = round((size[0] - width) / 2), round((size[1] - height) / 2)
    result = np.stack([np.asarray(p) for p in planes], -1)[top : top + height, left : left + width]
    return result if result.dtype == np.uint8 else result.clip(0, 1)
