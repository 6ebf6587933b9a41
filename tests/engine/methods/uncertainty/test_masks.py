"""The quick dropout masks behave as freshly drawn ones do."""

import numpy as np
import pytest
import torch

from fissure.engine.methods.uncertainty.quick_layers import masks_on, quicken
from fissure.engine.models.graph import Node
from fissure.engine.models.network import Network
from tests.engine.methods.attacks.harness import seeded
from tests.support import draws_for


def dropped(values, layers=1, seed=0, **settings):
    network = Network([Node("Dropout", (used,), settings) for used in range(layers)])
    quicken(network, [0] * (layers + 1), keep=0)
    with masks_on(network, draws_for(values, seed)):
        return network(values)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_masks_keep_the_mean_and_are_unrelated(layout):
    given = torch.rand(100, 6, 14, 15, generator=seeded()).add(1)
    masks = dropped(given.contiguous(memory_format=layout), p=0.3) / given
    assert torch.equal(masks, dropped(given, p=0.3) / given)
    assert masks[masks > 0].numpy() == pytest.approx(1 / 0.7, abs=1e-4)
    assert (masks == 0).float().mean() == pytest.approx(0.3, abs=0.01)
    correlations = np.corrcoef(masks.flatten(1))[np.triu_indices(100, 1)]
    assert np.median(abs(correlations)) == pytest.approx(0.6745 / 1260**0.5, rel=0.1)


def test_layers_of_one_width_have_unrelated_masks():
    kept = dropped(torch.ones(500, 200), layers=3, p=0.5) > 0
    assert kept.float().mean() == pytest.approx(1 / 8, abs=0.005)


def test_a_channel_is_dropped_whole():
    kept = (dropped(torch.ones(500, 20, 3, 4), p=0.25, channelwise=True) > 0).sum((2, 3))
    assert kept.unique().tolist() == [0, 12]
    assert (kept == 0).float().mean() == pytest.approx(0.25, abs=0.02)


def test_votes_vary_as_those_of_independent_masks_do():
    margin = torch.randn(120, generator=seeded(1))
    margin = margin - margin.mean() + 0.02  # about four votes in ten dissent
    dissent = dropped(margin.expand(100_000, -1), p=0.4).sum(1) < 0
    shares = dissent.view(400, 250).float().mean(1)
    fresh = torch.rand(20_000, 120, generator=seeded(2)) >= 0.4
    assert abs(shares.mean() - ((fresh * margin).sum(1) < 0).float().mean()) < 0.015
    assert 0.8 < shares.var() / (shares.mean() * (1 - shares.mean()) / 250) < 1.3
