"""Random numbers that belong to an image."""

import numpy as np
import pytest
import torch
from scipy import stats

from fissure.engine.core.devices import CPU
from fissure.engine.core.draws import ImageDraws


def test_draws_are_uniform_and_unrelated():
    draws, other_seed = (ImageDraws(seed, range(20), CPU) for seed in (5, 6))
    sources = (draws, draws, other_seed, draws.apart("a"), draws.apart("b"), draws.copies(2))
    values = torch.cat([source.uniform(5000) for source in sources])
    assert stats.kstest(values.flatten(), stats.uniform(-1, 2).cdf).pvalue > 0.001
    assert np.abs(np.corrcoef(values) - np.eye(140)).max() < 6 / 5000**0.5
    assert abs(np.corrcoef(values[:, 1:].flatten(), values[:, :-1].flatten())[0, 1]) < 0.005


def test_whole_numbers_are_equally_likely():
    counts = ImageDraws(0, range(7000), CPU).below(7).bincount()
    assert len(counts) == 7 and stats.chisquare(counts).pvalue > 0.001


@pytest.mark.parametrize(
    "draw",
    [
        lambda draws: draws.integers(3),
        lambda draws: draws.apart("key").integers(3),
        lambda draws: draws.copies(4).integers().view(4, -1).T,
    ],
)
def test_an_image_draws_the_same_alone_in_a_batch_and_through_a_view(draw):
    whole, viewed, alone = (
        ImageDraws(1, images, CPU) for images in (range(9), range(9), range(6, 7))
    )
    for _ in range(2):
        expected = draw(whole)[6:7]
        assert torch.equal(draw(viewed[4:][torch.tensor([2])]), expected)
        assert torch.equal(draw(alone), expected)
