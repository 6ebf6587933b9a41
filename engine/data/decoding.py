"""From an image file of any kind to upright eight-bit pixels, by rules that can be stated."""

import io
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
from PIL import ExifTags, Image, JpegImagePlugin

from fissure.engine.core.errors import UserError
from fissure.engine.core.files import first_bytes
from fissure.engine.data import formats, limits
from fissure.engine.data.bit_depth import eight_bits, white_of
from fissure.engine.data.heic import open_heic
from fissure.engine.data.shapes import Shape
from fissure.engine.data.sixteen_bit import (
    DepthEvidence,
    colour_values,
    depth_evidence,
    is_sixteen_bit,
)

# Pillow knows more, but it hands some to other programs and mistakes other files for others.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "JPEG2000", "PPM")
_JPEG = b"\xff\xd8\xff"
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

TURNED = "turned upright by the EXIF orientation"
PALETTE = "palette colours looked up"
OTHER_COLOURS = "CMYK or another colour space made RGB, without a colour profile"
DECLARED_WHITE = "values scaled to 0..255 from the range that the file declares"
FRACTIONS = "floating-point values 0..1 scaled to 0..255"
TRANSPARENT = "transparency filled with white, black or grey, whichever shows the subject"
FIRST_FRAME = "the first of several frames taken"
REDUCED = (
    f"reduced {limits.PHOTO_REDUCTION} times in width and height, for having more than "
    f"{limits.MOST_PIXELS // 10**6} million pixels"
)

# Pillow warns of large images and of odd metadata. We have our own limit, and list what fails.
warnings.filterwarnings("ignore", module=r"PIL\.")


class DoubtfulRule(str):
    """A rule of conversion that the user is warned of, and not merely told."""


@dataclass(frozen=True)
class ImageSummary:
    shape: Shape
    rules: tuple[str, ...]
    levels: DepthEvidence | None  # of a 16-bit file


def _opened(source: Path | IO[bytes]) -> Image.Image:
    Image.init()
    return Image.open(source, formats=[name for name in _FORMATS if name in Image.OPEN])


def is_image(path: Path) -> bool:
    """Say whether this is one picture, even of a format that is only named and not read."""
    try:
        if not path.is_file():
            return False
        head = first_bytes(path, formats.HEAD_BYTES)
        if formats.is_heic(head) or formats.is_dicom(head):
            return True
        if not formats.unread_format(path.name, head):
            _opened(path).close()
    except Image.DecompressionBombError:
        return True
    except Exception:  # Pillow raises many types on what it cannot identify
        return False
    return True


def open_jpeg(content: bytes) -> Image.Image:
    """Open a JPEG of any size. `Image.open` would refuse the largest photos."""
    return JpegImagePlugin.JpegImageFile(io.BytesIO(content))


def _within_limit(content: bytes, name: str, rules: list[str] | None = None) -> Image.Image:
    reduced = False
    if formats.is_heic(content):
        image, reduced = open_heic(content, name)
    elif content.startswith(_JPEG):
        image = open_jpeg(content)
        if reduced := limits.must_reduce_photo(name, image.height, image.width):
            image.draft(None, (image.width // limits.PHOTO_REDUCTION, 1))  # as it is decoded
    else:
        try:
            image = _opened(io.BytesIO(content))
        except Image.DecompressionBombError:
            raise limits.too_many_pixels(name) from None
        limits.check_pixels(name, image.height, image.width)
        if ExifTags.Base.DNGVersion in getattr(image, "tag_v2", ()):
            raise formats.camera_raw(name)
    if reduced and rules is not None:
        rules.append(REDUCED)
    return image


def decode(content: bytes, bits: int | None = None) -> np.ndarray:
    """Decode to upright HWC uint8 with one or three channels. `bits` concerns 16-bit files."""
    image = _within_limit(content, "An image")
    if bits and is_sixteen_bit(image, content):
        return _at_depth(_sixteen_bit_values(image, content, "An image", []), bits, [])
    return _converted(image, "An image", [])


def decode_reduced(content: bytes, side: int) -> np.ndarray:
    """Decode for a preview. A JPEG comes faster and smaller, but at least `side` long."""
    image = _within_limit(content, "An image")
    image.draft(None, (side, 1) if image.width >= image.height else (1, side))
    return _converted(image, "An image", [])


def full_values(content: bytes) -> np.ndarray:
    """Decode as `decode` does, but leave 16-bit values as they were written."""
    image = _within_limit(content, "An image")
    if is_sixteen_bit(image, content):
        return _sixteen_bit_values(image, content, "An image", []).astype(np.uint16)
    return _converted(image, "An image", [])


def stored_size(content: bytes) -> tuple[int, int]:
    """Return the width and height in a file's header, before the image is turned upright."""
    return _within_limit(content, "An image").size


def upright_size(content: bytes) -> tuple[int, int]:
    """Return the height and width that `decode` gives, from the file's header."""
    image = _within_limit(content, "An image")
    turned = _orientation(image) > 4 and image.format != "TIFF"  # whose size is upright already
    return image.size if turned else image.size[::-1]


def orientation_of(content: bytes) -> int:
    """Return the EXIF orientation that `decode` applies to a JPEG, PNG or WebP file."""
    return _orientation(_within_limit(content, "An image"))


def summarise(content: bytes, name: str) -> ImageSummary:
    """Read an image to its end, to learn whether it is whole and what `decode` will do to it."""
    rules: list[str] = []
    image = _within_limit(content, name, rules)
    if is_sixteen_bit(image, content):
        values = _sixteen_bit_values(image, content, name, rules)
        height, width, channels = _at_depth(values, 16, rules).shape
        return ImageSummary(
            (channels, height, width), tuple(rules), depth_evidence(image, content, values)
        )
    width, height = image.size
    image.draft(None, (8, 8))  # a JPEG is read several times faster at an eighth of its size
    drafted = image.size != (width, height)
    pixels = _converted(image, name, rules)
    if not drafted:
        height, width = pixels.shape[:2]
    elif _orientation(image) > 4:
        height, width = width, height
    return ImageSummary((pixels.shape[2], height, width), tuple(rules), None)


def _orientation(image: Image.Image) -> int:
    try:
        value = image.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # damaged metadata is no reason to lose a whole picture
        return 1
    return int(value) if value in _UPRIGHT else 1


def _upright(image: Image.Image, rules: list[str]) -> Image.Image:
    if getattr(image, "is_animated", False):
        rules.append(FIRST_FRAME)
    image.load()  # this turns a TIFF upright, and drops its orientation
    if (orientation := _orientation(image)) == 1:
        return image
    rules.append(TURNED)
    return image.transpose(_UPRIGHT[orientation])


def pixels_of(image: Image.Image, name: str) -> np.ndarray:
    """Convert an image that is open already, as `decode` converts a file."""
    return _converted(image, name, [])


def _sixteen_bit_values(
    image: Image.Image, content: bytes, name: str, rules: list[str]
) -> np.ndarray:
    """Return the values upright and HWC, as they were written."""
    upright = _upright(image, rules)  # which also finds any damage
    if image.mode.startswith("I"):
        return _in_range(np.asarray(upright), name)[..., None]
    values = colour_values(content)  # OpenCV turns a TIFF upright, too
    if (turn := _UPRIGHT.get(_orientation(image))) is None:
        return values
    planes = (Image.fromarray(plane).transpose(turn) for plane in values.transpose(2, 0, 1))
    return np.stack([np.asarray(plane) for plane in planes], -1)


def _at_depth(values: np.ndarray, bits: int, rules: list[str]) -> np.ndarray:
    if values.shape[2] < 4:
        return eight_bits(values, bits)
    colours, alpha = values[..., :3], values[..., 3]
    if np.ptp(alpha):
        rules.append(TRANSPARENT)
    # Opaque may be 65535 even where the colours use fewer bits.
    opacity = eight_bits(alpha, bits if alpha.max() <= white_of(bits) else 16)
    return composite_alpha(np.dstack([eight_bits(colours, bits), opacity]))


def _converted(image: Image.Image, name: str, rules: list[str]) -> np.ndarray:
    image = _upright(image, rules)
    if image.mode == "F" or image.mode.startswith("I"):
        return _full_range(_in_range(np.asarray(image), name), rules)[..., None]
    grey = image.mode in ("1", "L", "LA")
    if image.mode in ("P", "PA"):
        rules.append(PALETTE)
        grey = not np.ptp(np.reshape(image.getpalette() or [], (-1, 3)), axis=1).any()
    elif not grey and not image.mode.startswith("RGB"):
        rules.append(OTHER_COLOURS)
    if not image.has_transparency_data:
        return np.atleast_3d(np.asarray(image.convert("L" if grey else "RGB")))
    pixels = np.asarray(image.convert("RGBA"))
    if pixels[..., 3].min() < 255:
        rules.append(TRANSPARENT)
    return composite_alpha(pixels)[..., : 1 if grey else 3]


def _in_range(values: np.ndarray, name: str) -> np.ndarray:
    low, high = float(values.min()), float(values.max())
    if not (low >= 0 and high <= (255 if values.dtype.kind == "f" else 65535)):
        raise UserError(
            f"The pixels of {name} run from {low:.3g} to {high:.3g}, which is no usual range.",
            "Save it with 8 or 16 bits for each channel.",
        )
    return values


def _full_range(values: np.ndarray, rules: list[str]) -> np.ndarray:
    if values.dtype.kind != "f":
        rules.append(DECLARED_WHITE)  # Pillow has brought that to 65535
        return eight_bits(values, 16)
    if values.max() <= 1:
        rules.append(FRACTIONS)
        values = values * 255
    return np.rint(values).astype(np.uint8)


def composite_alpha(pixels: np.ndarray) -> np.ndarray:
    """Make RGBA into RGB, on a background that hides neither a black subject nor a white one."""
    alpha = pixels[..., 3]
    if alpha.min() == 255 or alpha.max() == 0:  # an empty alpha channel was never meant as one
        return pixels[..., :3]
    image = Image.fromarray(pixels)
    tones = np.bincount(np.asarray(image.convert("L")).ravel(), alpha.ravel(), 256)
    tones = tones / tones.sum()
    hidden = {255: tones[224:].sum(), 0: tones[:32].sum(), 128: 0.0}
    order = (255, 0, 128) if tones @ np.arange(256) < 128 else (0, 255, 128)
    tone = next(tone for tone in order if hidden[tone] <= 0.2)
    background = Image.new("RGB", image.size, (tone, tone, tone))
    background.paste(image, mask=image)
    return np.asarray(background)
