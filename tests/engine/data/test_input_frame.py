import numpy as np
import pytest
from PIL import ExifTags, Image

from fissure.engine.data.decoding import decode, decode_reduced, upright_size
from fissure.engine.data.pixels import fitted, input_frame
from fissure.engine.data.shapes import Fit
from tests.engine.data.samples import encoded

FITS = [
    Fit("stretch"),
    Fit("stretch", 0.8),
    Fit("crop"),
    Fit("crop", 0.875),
    Fit("crop", 0.875, cropping="rounded-down"),
    Fit("crop", 0.9, cropping="first"),
    Fit("pad"),
    Fit("pad", 0.8),
    Fit("pad-right"),
]


@pytest.mark.parametrize("fit", FITS, ids=repr)
def test_each_pixel_of_the_input_comes_from_where_the_frame_says(fit):
    for size in [(301, 500), (480, 203), (40, 61), (64, 64)]:
        for shape in [(3, 64, 64), (3, 32, 96)]:
            # Each pixel holds its own place, and a 1 that padding lacks.
            down, across = np.meshgrid(*((np.arange(n) + 0.5) / n for n in size), indexing="ij")
            photo = np.dstack([across, down, np.ones(size)]).astype(np.float32)
            x, y, real = fitted(photo[None], shape, fit)[0]
            left, top, width, height = input_frame(size, shape, fit)
            rows, columns = np.meshgrid(
                *((np.arange(n) + 0.5) / n for n in shape[1:]), indexing="ij"
            )
            said_x, said_y = left + columns * width, top + rows * height
            inside = (said_x > 0) & (said_x < size[1]) & (said_y > 0) & (said_y < size[0])
            assert np.array_equal(inside, real > 0.5)
            # The median, since a filter is one-sided at the photo's edge.
            assert np.median(np.abs(x * size[1] - said_x)[inside]) < 0.1
            assert np.median(np.abs(y * size[0] - said_y)[inside]) < 0.1


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF"])
@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_a_preview_and_the_header_agree_with_the_decoded_photo(kind, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    content = encoded(Image.linear_gradient("L").resize((400, 240)), kind, exif=exif)
    whole, preview = decode(content), decode_reduced(content, 90)
    assert upright_size(content) == whole.shape[:2]
    step = 4 if kind == "JPEG" else 1
    assert np.abs(preview.astype(int) - whole[step // 2 :: step, step // 2 :: step]).max() < 5
