import pytest

from fissure.engine.models import parts


@pytest.fixture
def all_costly(monkeypatch):
    """Gives the smallest model the defaults of a photo model."""
    monkeypatch.setattr(parts, "_COSTLY_WORK", 0)


@pytest.fixture
def like_resnet18(monkeypatch):
    """Any model gets the defaults of ResNet-18 at 224 pixels."""
    monkeypatch.setattr(parts, "_work_per_image", lambda _: parts._REFERENCE_WORK)
