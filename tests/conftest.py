import os
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch

from fissure import resources
from tests.support import Command

# Test workers run side by side, and torch crawls when its threads outnumber the cores.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # for the tests that import ONNX Runtime themselves

DATA = Path(os.environ.get("FISSURE_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))


@pytest.fixture(autouse=True)
def private_folders(tmp_path_factory, monkeypatch):
    """No test reads or writes the user's projects, settings, consents or downloads."""
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("FISSURE_PROJECTS", str(home / "projects"))
    monkeypatch.setenv("FISSURE_HOME", str(home / "fissure"))


@pytest.fixture(scope="session")
def real_data():
    if not (DATA / "mnist").is_dir():
        pytest.skip("needs the real data sets and models: set FISSURE_TEST_DATA to their folder")
    return DATA


@pytest.fixture(scope="session")
def digits():
    """400 of the demo's MNIST test images, as N×28×28 bytes, and their labels."""
    with np.load(resources.DEMO_TEST) as file:
        return file["images"][:400], file["labels"][:400].astype(np.int64)


@pytest.fixture(scope="session")
def digits_file(digits, tmp_path_factory):
    path = tmp_path_factory.mktemp("digits") / "digits.npz"
    np.savez(path, images=digits[0], labels=digits[1])
    return path


@pytest.fixture
def links(tmp_path_factory):
    """Windows lets few users make symbolic links, and Wine only pretends to."""
    link = tmp_path_factory.mktemp("links") / "link"
    with suppress(OSError):
        link.symlink_to(link.parent)
    if not link.is_symlink():
        pytest.skip("needs symbolic links")


@pytest.fixture
def command(capsys):
    return Command(capsys)
