"""Makes the pictures that the window shows: thumbnails, and whole photos."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np

from fissure.engine.app.window.views import ThumbnailRequest, WholePhoto
from fissure.engine.core.devices import free_cores
from fissure.engine.data.decoding import composite_alpha, decode_reduced, upright_size
from fissure.engine.data.pixels import SixteenBitFile, as_bytes, decoded, fitted, input_frame
from fissure.engine.jobs.run_info import SetRef
from fissure.engine.models.info import ModelInfo
from fissure.engine.project.project import Project

_TURN_SECONDS = 0.05
_MOST_DECODERS = 4
_SMALLEST_LEVEL = 128

Imported = np.ndarray | bytes | SixteenBitFile


def shrunk(pixels: np.ndarray, side: int, proportions: float | None = None) -> np.ndarray:
    """Bring HWC pixels to bytes with at most that longer side, and that width for each height."""
    pixels = _drawable(pixels)
    height, width, _ = pixels.shape
    longer, ratio = min(side, max(height, width)), proportions or width / height
    wide, high = (max(round(longer * min(share, 1)), 1) for share in (ratio, 1 / ratio))
    if (high, wide) == (height, width):
        return pixels
    return np.atleast_3d(cv2.resize(pixels, (wide, high), interpolation=cv2.INTER_AREA))


def _drawable(pixels: np.ndarray) -> np.ndarray:
    pixels = as_bytes(pixels)
    return np.ascontiguousarray(composite_alpha(pixels) if pixels.shape[2] == 4 else pixels)


def whole_photo(pixels: np.ndarray, model: ModelInfo) -> WholePhoto | None:
    """None if the model is given these HWC pixels as they are."""
    height, width, channels = pixels.shape
    if (height, width) == model.input_shape[1:] and channels <= model.input_shape[0]:
        return None
    levels = [_drawable(pixels)]
    while (side := max(levels[-1].shape[:2])) > _SMALLEST_LEVEL:
        levels.append(shrunk(levels[-1], side // 2))
    return WholePhoto(tuple(levels), input_frame((height, width), model.input_shape, model.fit))


def thumbnails(project: Project, requests: Sequence[ThumbnailRequest]) -> list[np.ndarray | None]:
    """Answer requests of one set. After a moment the rest get None, so other tasks have a turn."""
    ref = SetRef(requests[0].key, tuple(request.row for request in requests))
    deadline = time.monotonic() + _TURN_SECONDS
    images, model_id = project.stage_images(ref), project.stage_model(ref)
    dataset, model = project.dataset(images.data), project.model_info(model_id)
    unchanged = images.bank.key == project.data_images(images.data, model_id, None).bank.key

    def made(place: int) -> np.ndarray:
        image, request = images.take(slice(place, place + 1)), requests[place]
        if unchanged:
            return _of_imported(dataset.read(image.source)[0], model, request)
        proportions = None
        if model.fit.mode == "stretch":
            height, width = _size_of(dataset.read(image.source)[0])
            proportions = width / height
        return shrunk(image.images()[0].transpose(1, 2, 0), request.side, proportions)

    def in_time(place: int) -> np.ndarray | None:
        return made(place) if place == 0 or time.monotonic() < deadline else None

    # Only decoding is worth the threads.
    decodes = unchanged and dataset.file_names
    with ThreadPoolExecutor(min(free_cores(), _MOST_DECODERS)) as pool:
        places = range(len(requests))
        return list(pool.map(in_time, places) if decodes else map(in_time, places))


def _size_of(image: Imported) -> tuple[int, ...]:
    if isinstance(image, np.ndarray):
        return image.shape[:2]
    return upright_size(image if isinstance(image, bytes) else image.content)


def _of_imported(image: Imported, model: ModelInfo, request: ThumbnailRequest) -> np.ndarray:
    side = request.side
    needed = side if request.whole else 2 * side  # a crop is enlarged
    pixels = decode_reduced(image, needed) if isinstance(image, bytes) else decoded(image)
    if request.whole:
        return shrunk(pixels, side)
    height, width, _ = pixels.shape
    seen = fitted(pixels[None], model.input_shape, model.fit)[0].transpose(1, 2, 0)
    return shrunk(seen, side, width / height if model.fit.mode == "stretch" else None)
