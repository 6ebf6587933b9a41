"""Small image files, which a result carries for pictures that are in no image set."""

import io

import numpy as np
from PIL import Image

from fissure.engine.data.pixels import as_bytes
from fissure.engine.data.shapes import is_large
from fissure.engine.results.difference_image import magnified

_LONGEST_SIDE = 320


def displayable(pixels: np.ndarray) -> np.ndarray:
    """Turns CHW floats into HWC bytes, with one channel or three."""
    shown = pixels if len(pixels) == 3 else pixels.mean(0, keepdims=True)
    return np.ascontiguousarray(as_bytes(shown).transpose(1, 2, 0))


def thumbnail_of(pixels: np.ndarray) -> bytes:
    """A photo becomes a JPEG, which keeps the result small. Small images keep every pixel."""
    levels, file = displayable(pixels), io.BytesIO()
    image = Image.fromarray(levels[..., 0] if levels.shape[2] == 1 else levels)
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    image.save(file, "jpeg" if is_large(max(image.size)) else "png", quality=92, subsampling=0)
    return file.getvalue()


def magnified_change(before: np.ndarray, after: np.ndarray) -> tuple[np.ndarray, int]:
    """The change as a CHW picture, and the factor by which it is magnified."""
    shown, factor = magnified((after - before).transpose(1, 2, 0))
    return shown.transpose(2, 0, 1), factor
