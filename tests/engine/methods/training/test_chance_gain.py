from types import SimpleNamespace

import numpy as np
import pytest

from fissure.engine.data.imageset import ImageSet, PixelSource
from fissure.engine.methods.training.evaluation import NEW, ORIGINAL
from fissure.engine.methods.training.outcome import gain_may_be_chance


def attacked(standing, source):
    bank = PixelSource("none", (1, 1, 1), np.zeros((20, 1, 1, 1), np.uint8).__getitem__)
    columns = {"robust": source < standing}
    images = ImageSet("attacked", "1", bank, source, np.zeros(20, int), source, columns=columns)
    return SimpleNamespace(stage=lambda _: images)


@pytest.mark.parametrize(("after", "chance"), [(3, False), (5, False), (7, True), (13, False)])
def test_a_gain_of_a_few_images_under_attack_may_be_chance(after, chance):
    """By the sign test, 2 mended and none broken is chance (p = 0.5), and 8 is not (0.008)."""
    source = np.arange(20)
    runs = {ORIGINAL: attacked(5, source), NEW: attacked(after, source[::-1])}
    assert gain_may_be_chance(SimpleNamespace(fresh_run=runs.get)) == chance
