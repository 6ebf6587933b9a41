import shutil

import numpy as np
import pytest
from PIL import ExifTags, Image

import fissure
from fissure import resources


@pytest.fixture(scope="session")
def photos(digits, tmp_path_factory):
    """Digits in the middle of wide JPEGs, which are stored on their side as a phone does."""
    folder = tmp_path_factory.mktemp("photos")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    for number, (image, label) in enumerate(zip(digits[0][:40], digits[1], strict=False)):
        wide = Image.fromarray(np.pad(image.squeeze(), ((0, 0), (7, 7)))).resize((420, 280))
        label = (label + (number == 7)) % 10  # so that the model surely gets one wrong
        path = folder / str(label) / f"shot-{number:02}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        wide.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif)
    return folder


@pytest.fixture(scope="session")
def project_of_photos(photos, tmp_path_factory):
    path = tmp_path_factory.mktemp("project") / "photos.h5"
    model = fissure.load_model(
        resources.DEMO_MODEL, scale=1, mean=0, std=1, resize="crop:1", size=28
    )
    with fissure.open_project(path) as project:
        fissure.run("accuracy", model, photos, project=project)
    return path


@pytest.fixture
def photographer(user, project_of_photos, tmp_path):
    """Has those photos in the gallery, and a model that sees their middle."""
    user.set_up(shutil.copy(project_of_photos, tmp_path))
    user.window.activateWindow()
    user.click(user.space.run_bar.images)
    user.settle()
    return user
