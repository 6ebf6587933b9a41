"""A model that puts its tokens first, or folds them into the batch, is the same model."""

import pytest
import torch
from torch import nn

import fissure
from tests.every_method import small_settings
from tests.stored_results import assert_alike, stored
from tests.support import plain


class Tokens(nn.Module):
    def __init__(self, layout):
        super().__init__()
        torch.manual_seed(0)
        self.layout = layout
        self.embed = nn.Conv2d(1, 12, 7, 7)
        self.mix = nn.Sequential(
            nn.Linear(12, 16), nn.ReLU(), nn.Dropout(0.5), nn.Linear(16, 16), nn.ReLU()
        )
        self.head = nn.Linear(16, 10)
        for weights in self.parameters():
            nn.init.normal_(weights, std=0.3 if weights.ndim > 1 else 0.01)

    def forward(self, images):
        tokens = self.embed(images).relu().flatten(2).transpose(1, 2)
        if self.layout == "tokens first":
            return self.head(self.mix(tokens.transpose(0, 1)).mean(0))
        if self.layout == "windows":
            return self.head(self.mix(tokens.reshape(-1, 4, 12)).reshape(-1, 16, 16).mean(1))
        return self.head(self.mix(tokens).mean(1))


@pytest.mark.parametrize("name", ["uncertainty", "coverage", "combined-detect", "kuk-gradient"])
@pytest.mark.parametrize("layout", ["tokens first", "windows"])
def test_the_layout_changes_no_result(layout, name, digits):
    images, found = digits[0][:60], []
    for network in (Tokens("images first").eval(), Tokens(layout).eval()):
        labels = network(torch.tensor(images)[:, None] / 255).argmax(1).numpy()
        data = fissure.load_data(images, labels)
        run = fissure.run(name, plain(network), data, limit=8, **small_settings(name))
        found.append(stored(run._project, run.id))
    assert_alike(*found)
