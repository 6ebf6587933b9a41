"""Example images: the original, the magnified change and the result."""

import io

import numpy as np
from PIL import Image

from fissure.engine.data.pixels import as_bytes
from fissure.engine.report.document import Picture

_LEAST_SIDE = 168
# Darker, unchanged and brighter: blue and yellow, which colour-blind readers can tell apart.
_DIVERGING = np.array([(58, 144, 254), (238, 237, 236), (168, 144, 8)]) / 255


def picture(image: np.ndarray, caption: str, detail: str = "") -> Picture:
    """Enlarged by whole pixels here, because many viewers would blur a small image."""
    levels = as_bytes(image if len(image) == 3 else image.mean(0, keepdims=True))
    factor = -(-_LEAST_SIDE // max(levels.shape[1:]))
    levels = levels.repeat(factor, 1).repeat(factor, 2)
    file = io.BytesIO()
    Image.fromarray(levels[0] if len(levels) == 1 else levels.transpose(1, 2, 0)).save(file, "PNG")
    return Picture(file.getvalue(), levels.shape[2], levels.shape[1], caption, detail)


def change_picture(original: np.ndarray, changed: np.ndarray) -> Picture:
    change = changed - original
    # A whole number, so that the factor that is printed is the one that was used.
    factor = max(int(1.001 / float(np.abs(change).max())), 1)
    magnified = (factor * change).clip(-1, 1)
    if len(change) == 3:
        shown = (1 + magnified) / 2
    else:
        shown = np.stack([np.interp(magnified.mean(0), (-1, 0, 1), ends) for ends in _DIVERGING.T])
    return picture(shown, "Change", f"×{factor:,}")
