"""JPEG's round trip in tensors, which ONNX can hold. It gives libjpeg's pixels exactly.

Every value is a whole number in double precision, and each rounding is that library's own.
"""

import io

import numpy as np
import torch
from PIL import Image
from torch import Tensor

_BLOCK = 8
# The left half of the integer DCT, in which 2¹³ stands for 1. The right half mirrors it.
_HALF_DCT = np.array(
    [
        (8192, 8192, 8192, 8192),
        (11363, 9633, 6437, 2260),
        (10703, 4433, -4433, -10703),
        (9633, -2259, -11362, -6436),
        (8192, -8192, -8192, 8192),
        (6437, -11362, 2261, 9633),
        (4433, -10704, 10704, -4433),
        (2260, -6436, 9633, -11363),
    ],
    np.float64,
)
_DCT = np.hstack([_HALF_DCT, _HALF_DCT[:, ::-1] * (-1) ** np.arange(_BLOCK)[:, None]])


def traceable_jpeg(images: Tensor, quality: int) -> Tensor:
    levels = (images.clamp(0, 1) * 255).round().double()
    for_light, for_colour = _quantisation_tables(quality)
    channels, height, width = map(int, levels.shape[1:])
    if channels != 3:
        return _recoded(levels, for_light).float() / 255
    red, green, blue = levels.split(1, 1)
    light = _descaled(19595 * red + 38470 * green + 7471 * blue, 16)
    blueness = -11059 * red - 21709 * green + 32768 * blue
    redness = 32768 * red - 27439 * green - 5329 * blue
    colour = 128 + _descaled(torch.cat([blueness, redness], 1) - 1, 16)
    colour = _recoded(_halved(colour), for_colour)[..., : (width + 1) // 2]
    blueness, redness = (_doubled(colour)[..., :height, :width] - 128).split(1, 1)
    tints = torch.cat([91881 * redness, -22554 * blueness - 46802 * redness, 116130 * blueness], 1)
    return (_recoded(light, for_light) + _descaled(tints, 16)).float().clamp(0, 255) / 255


def _quantisation_tables(quality: int) -> list[Tensor]:
    file = io.BytesIO()
    Image.new("RGB", (1, 1)).save(file, "JPEG", quality=quality)
    tables = Image.open(file).quantization  # type: ignore[attr-defined]
    return [torch.from_numpy(np.array(tables[n], np.float64).reshape(_BLOCK, -1)) for n in (0, 1)]


def _descaled(values: Tensor, bits: int) -> Tensor:
    return ((values + 2 ** (bits - 1)) / 2**bits).floor()


def _picked(planes: Tensor, axis: int, lines: np.ndarray) -> Tensor:
    """Those rows or columns. One beyond the edge repeats the edge."""
    return planes.index_select(axis, torch.from_numpy(lines.clip(0, int(planes.shape[axis]) - 1)))


def _padded(planes: Tensor, rows: int, columns: int) -> Tensor:
    """To a multiple of so many rows and columns."""
    for axis, multiple in ((2, rows), (3, columns)):
        if missing := -(side := int(planes.shape[axis])) % multiple:
            planes = _picked(planes, axis, np.arange(side + missing))
    return planes


def _recoded(planes: Tensor, table: Tensor) -> Tensor:
    padded, dct = _padded(planes, _BLOCK, _BLOCK), torch.from_numpy(_DCT)
    channels, height, width = map(int, padded.shape[1:])
    shape = (-1, height // _BLOCK, _BLOCK, width // _BLOCK, _BLOCK)
    blocks = padded.reshape(shape).transpose(2, 3) - 128
    waves = _descaled(dct @ _descaled(blocks @ dct.T, 11), 15)
    waves = waves.sign() * ((waves.abs() + 4 * table) / (8 * table)).floor() * table
    blocks = _descaled(_descaled(dct.T @ waves, 11) @ dct, 18) + 128
    restored = blocks.transpose(2, 3).reshape(-1, channels, height, width).float().clamp(0, 255)
    return restored.double()[..., : int(planes.shape[2]), : int(planes.shape[3])]


def _halved(planes: Tensor) -> Tensor:
    planes = _padded(planes, 2, 2 * _BLOCK)
    rows = planes[:, :, ::2] + planes[:, :, 1::2]
    bias = torch.from_numpy(1.0 + np.arange(int(planes.shape[3]) // 2) % 2)
    return ((rows[..., ::2] + rows[..., 1::2] + bias) / 4).floor()


def _doubled(planes: Tensor) -> Tensor:
    """Each value is three parts the nearest and one part the next, unless there are too few."""
    smooth = int(planes.shape[3]) > 2
    for axis in (2, 3):
        lines = np.arange(2 * int(planes.shape[axis]))
        nearest, following = lines // 2, lines // 2 + smooth * (2 * (lines % 2) - 1)
        planes = 3 * _picked(planes, axis, nearest) + _picked(planes, axis, following)
    return ((planes + torch.from_numpy(8.0 - lines % 2)) / 16).floor()
