"""The operations of input transformations. Each treats every image of a batch on its own."""

import io

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

_UNUSED_LEVELS = 3  # the coarsest wavelet levels hold the picture, and hardly any noise
_TO_YCBCR = ((0.299, 0.587, 0.114), (-0.168736, -0.331264, 0.5), (0.5, -0.418688, -0.081312))
_TO_RGB = ((1, 0, 1.402), (1, -0.344136, -0.714136), (1, 1.772, 0))


def straight_through(images: Tensor, changed: Tensor) -> Tensor:
    """Gives exactly `changed`, with the gradient of the identity: the simplest BPDA.

    Athalye, Carlini and Wagner, "Obfuscated Gradients Give a False Sense of Security" (2018).
    """
    return changed.detach() + (images - images.detach())


def as_levels(images: Tensor) -> np.ndarray:
    """The bytes that a saved PNG would hold."""
    levels = (images.detach().clamp(0, 1) * 255).round()
    return levels.to(torch.uint8).contiguous().cpu().numpy()


def reduce_bits(images: Tensor, bits: int) -> Tensor:
    top = 2**bits - 1
    return (images * top).round() / top


def jpeg(images: Tensor, quality: int) -> Tensor:
    """Saves each image as JPEG and reads it back."""

    def recoded(pixels: np.ndarray) -> np.ndarray:
        file = io.BytesIO()
        Image.fromarray(pixels).save(file, "JPEG", quality=quality)
        return np.asarray(Image.open(file))

    levels = as_levels(images)
    decoded = np.empty_like(levels)
    for image, result in zip(levels, decoded, strict=True):
        if len(image) == 3:
            result[:] = recoded(image.transpose(1, 2, 0)).transpose(2, 0, 1)
        else:
            result[:] = [recoded(plane) for plane in image]
    return torch.from_numpy(decoded).to(images.device) / 255


def cropped(images: Tensor, size: tuple[int, int], corners: Tensor) -> Tensor:
    """A part of each image, enlarged to fill it. `corners` holds each part's top and left."""
    rows, columns = (
        corners[:, axis, None] + torch.arange(length, device=images.device)
        for axis, length in enumerate(size)
    )
    channels, height, width = map(int, images.shape[1:])
    places = (rows[:, :, None] * width + columns[:, None, :]).flatten(1)
    part = images.flatten(2).gather(2, places[:, None].expand(-1, channels, -1))
    return F.interpolate(part.reshape(-1, channels, *size), (height, width), mode="bilinear")


def deflected(images: Tensor, window: int, chances: Tensor) -> Tensor:
    """Overwrites values, one after another, each with a neighbour's from the same channel.

    `chances` holds numbers in [0,1), shaped (images, deflections, 5): the channel, row and column
    of the value, then the row and column of the neighbour.
    """
    targets, sources = (places.numpy() for places in _deflections(images, window, chances))
    # Following where each value comes from leaves one gather, which has an exact gradient.
    origin, every = np.tile(np.arange(images[0].numel()), (len(images), 1)), np.arange(len(images))
    for target, source in zip(targets.T, sources.T, strict=True):
        origin[every, target] = origin[every, source]
    index = torch.from_numpy(origin).to(images.device)
    return images.flatten(1).gather(1, index).view(images.shape)


def traceable_deflected(images: Tensor, window: int, chances: Tensor) -> Tensor:
    """The same without a loop over the deflections: each looks back to the one that fed it."""
    if not (count := int(chances.shape[1])):
        return images
    targets, sources = _deflections(images, window, chances)
    turns = torch.arange(count, device="cpu").float()
    feeds = (sources[:, :, None] == targets[:, None]) & (turns < turns[:, None])
    fed_by = torch.where(feeds, turns, -1.0).amax(2)
    first = torch.where(fed_by < 0, turns, fed_by).long()
    for _ in range(count.bit_length()):
        first = first.gather(1, first)
    last = torch.where(targets[:, :, None] == targets[:, None], turns, -1.0).amax(2).long()
    values = images.flatten(1).gather(1, sources.gather(1, first.gather(1, last)))
    return images.flatten(1).scatter(1, targets, values).reshape(-1, *map(int, images.shape[1:]))


def _deflections(images: Tensor, window: int, chances: Tensor) -> tuple[Tensor, Tensor]:
    """The place of each value that is overwritten, and that of its neighbour."""
    channels, height, width = map(int, images.shape[1:])
    target = source = (chances[..., 0] * channels).long()
    for axis, side in ((1, height), (2, width)):
        line = (chances[..., axis] * side).long()
        first, beyond = (line - window).clamp(min=0), (line + window + 1).clamp(max=side)
        neighbour = first + (chances[..., axis + 2] * (beyond - first)).long()
        target, source = target * side + line, source * side + neighbour
    return target, source


def wavelet_denoised(images: Tensor, sigma: float) -> Tensor:
    """BayesShrink on Haar wavelets, in YCbCr for colour images.

    Chang, Yu and Vetterli, "Adaptive Wavelet Thresholding for Image Denoising and Compression".
    """
    if not sigma:
        return images
    colour = int(images.shape[1]) == 3
    levels = max(min(map(int, images.shape[2:])).bit_length() - 1 - _UNUSED_LEVELS, 1)
    result = _shrunk(_mixed(images, _TO_YCBCR) if colour else images, sigma, levels)
    result = _mixed(result, _TO_RGB) if colour else result
    return straight_through(result, result.clamp(0, 1))


def _mixed(images: Tensor, matrix: tuple[tuple[float, ...], ...]) -> Tensor:
    return (images.new_tensor(matrix)[:, :, None, None] * images[:, None]).sum(2)


def _haar(a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> tuple[Tensor, ...]:
    """The Haar transform of the four values of a 2×2 block. It is its own inverse."""
    top, bottom, top_slope, bottom_slope = a + b, c + d, a - b, c - d
    bands = (top + bottom, top_slope + bottom_slope, top - bottom, top_slope - bottom_slope)
    return tuple(band / 2 for band in bands)


def _shrunk(planes: Tensor, sigma: float, levels: int) -> Tensor:
    if not levels:
        return planes
    height, width = map(int, planes.shape[2:])
    even = F.pad(planes, (0, width % 2, 0, height % 2), mode="replicate")
    mean, *details = _haar(*(even[:, :, row::2, column::2] for row in (0, 1) for column in (0, 1)))
    bands = [_shrunk(mean, sigma, levels - 1)]
    for band in details:
        signal = (band.detach().square().mean((2, 3), True) - sigma**2).clamp_min(1e-12).sqrt()
        threshold = sigma**2 / signal
        bands.append(band - band.clamp(-threshold, threshold))
    blocks = torch.stack(_haar(*bands), 2).flatten(1, 2)
    return F.pixel_shuffle(blocks, 2)[:, :, :height, :width]
