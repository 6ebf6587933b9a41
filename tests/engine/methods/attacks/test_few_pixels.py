"""JSMA and the random patch, whose budget is a count of pixels."""

from itertools import combinations

import pytest
import torch
from torch import nn

from fissure.engine.core.errors import UserError
from fissure.engine.methods.attacks.jsma import best_pairs
from fissure.engine.methods.attacks.patch import PatchParams, patched
from tests.engine.methods.attacks.harness import Case, seeded, small_case
from tests.support import demo_network, draws_for


def test_the_chosen_pair_is_the_best_of_all_pairs():
    gain, rest, chance = torch.randn(3, 60, 1, 2, 3, generator=seeded())
    allowed = chance > -0.5
    chosen = best_pairs(gain, rest, allowed)
    for a, b, usable, mask in zip(
        *(x.flatten(1) for x in (gain, rest, allowed, chosen)), strict=True
    ):
        saliency = {
            (i, j): (a[i] + a[j]) * abs(b[i] + b[j])
            for i, j in combinations(usable.nonzero()[:, 0].tolist(), 2)
            if a[i] + a[j] > 0 > b[i] + b[j]
        }
        assert tuple(mask.nonzero()[:, 0].tolist()) == max(saliency, key=saliency.get, default=())
    assert 0 < chosen.flatten(1).any(1).sum() < 60


@pytest.mark.parametrize("theta", [1, -1])
def test_jsma_saturates_no_more_values_than_gamma_allows(digits, theta):
    case = Case(demo_network(), torch.from_numpy(digits[0][:16])[:, None] / 255)
    outcome = case.run("jsma", theta=theta)
    changed = outcome.images != case.images
    assert torch.equal(changed.sum((1, 2, 3)), outcome["values_changed"])
    assert outcome["values_changed"].max() <= 94
    assert (outcome.images[changed] == (theta > 0)).all()
    assert outcome.summary["robust_accuracy"] < 0.2
    assert "effective_epsilon" not in outcome.summary


def test_a_patch_is_one_colour_on_four_pixels_anywhere():
    images = torch.full((4000, 3, 3, 5), -1.0)
    painted = patched(images, PatchParams(), draws_for(images))
    mask = painted >= 0
    assert (mask.sum((2, 3)) == 4).all()
    colours = painted[mask].view(4000, 3, 4)
    assert (colours == colours[:, :, :1]).all()
    assert colours.mean() == pytest.approx(0.5, abs=0.02)
    places, counts = mask[:, 0].flatten(1).unique(dim=0, return_counts=True)
    assert len(places) == 2 * 4 and counts.min() > 420 and counts.max() < 580


class Corner(nn.Module):
    """Answers 1 when the top left pixel is brighter than a half."""

    def forward(self, images):
        rise = images[:, 0, 0, 0] - 0.5
        return torch.stack([-rise, rise], 1)


@pytest.mark.parametrize(("fill", "chance"), [("random", 1 / 8), ("inverted", 1 / 4)])
def test_trials_are_counted_for_every_image_whether_right_or_wrong(fill, chance):
    labels = torch.arange(96) % 2
    outcome = Case(Corner(), torch.zeros(96, 1, 3, 3), labels).run("patch", fill=fill)
    for half in (labels == 0, labels == 1):
        assert outcome["trial_rate"][half].mean() == pytest.approx(chance, abs=0.02)
        assert outcome["first_trial"][half].float().mean() == pytest.approx(1 / chance, rel=0.4)
    assert outcome["first_trial"].min() == 1
    assert outcome.summary["trial_rate"] == pytest.approx(outcome["trial_rate"].mean())


def test_the_first_trial_is_zero_exactly_where_no_patch_succeeded():
    outcome = small_case(40).run("patch", trials=3)
    assert 0 < outcome["success"].sum() < 40
    assert torch.equal(outcome["first_trial"] > 0, outcome["success"])
    assert torch.equal(outcome["trial_rate"] > 0, outcome["success"])


@pytest.mark.parametrize(
    ("name", "settings", "words"),
    [
        ("jsma", {"mode": "smallest"}, "mode cannot be"),
        ("patch", {"mode": "smallest"}, "mode cannot be"),
        ("cw", {"norm": "linf"}, "norm cannot be"),
        ("patch", {"size": 7}, "does not fit"),
        ("jsma", {"theta": 0}, "nothing changes"),
        ("patch", {"epsilon": 8}, "8/255"),
    ],
)
def test_settings_that_make_no_sense_are_refused(name, settings, words):
    with pytest.raises(UserError, match=words):
        small_case().start(name, **settings)
