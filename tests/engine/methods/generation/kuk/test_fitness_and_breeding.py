"""The fitness functions, the breeding, the confirmation and the quick layers, each on its own."""

import pytest
import torch
from torch import nn

from fissure.engine.core.progress import finish
from fissure.engine.methods.attacks.threat_model import ThreatModel
from fissure.engine.methods.generation.kuk.confirm import Confirmation
from fissure.engine.methods.generation.kuk.genetic import contenders, crossed, winners
from fissure.engine.methods.generation.kuk.genomes import PixelGenome
from fissure.engine.methods.generation.kuk.gradient import wanted_answers
from fissure.engine.methods.generation.kuk.margins import margin_at
from fissure.engine.methods.generation.kuk.params import KukParams
from fissure.engine.methods.generation.kuk.targets import PATTERNS, Targets
from fissure.engine.methods.uncertainty.metrics import pcs
from fissure.engine.models.optimise.halving_pool import HalvingMaxPool
from tests.engine.methods.attacks.harness import seeded
from tests.support import draws_for


def targets(*patterns):
    """Every label is 0."""
    places = torch.tensor([PATTERNS.index(pattern) for pattern in patterns])
    clean = torch.zeros(len(places), 1, 1, 1)
    return Targets.of(clean, torch.zeros_like(places), places, ThreatModel("linf", 0.3))


@pytest.mark.parametrize(
    ("pattern", "population", "expected"),
    [  # each individual as (wrong, PCS, VRO)
        ("LL", [(0, 0.9, 0.1), (1, 0.5, 0.6)], [-0.9, -0.5]),
        ("LL", [(0, 0.9, 0.1), (1, 0.2, 0.6)], [-0.1, 0.4]),
        ("HH", [(0, 0.6, 0.1), (1, 0.2, 0.7)], [0.6, 0.2]),
        ("HH", [(0, 0.9, 0.1), (1, 0.2, 0.7)], [1.1, 0.7]),
        ("HL", [(0, 0.9, 0.1), (0, 0.2, 0.7)], [-0.9, -0.2]),
        # The printed equation would give 0.95, 0.3 and 0.4 here, and favour the right answer.
        ("HL", [(0, 0.9, 0.05), (1, 0.2, 0.7), (1, 0.5, 0.6)], [0.9, 1.2, 1.5]),
        ("HL", [(0, 0.9, 0.05), (1, 0.2, 0.7), (1, 0.8, 0.6)], [0.95, 0.3, 1.4]),
        ("LH", [(0, 0.9, 0.1), (1, 0.2, 0.7)], [0.1, -0.2]),
        ("LH", [(0, 0.9, 0.1), (1, 0.2, 0.7), (0, 0.2, 0.5)], [1.1, 1.7, 2.5]),
    ],
)
def test_each_stage_of_each_fitness_function(pattern, population, expected):
    wrong, confidence, vro = torch.tensor(population).T[:, None]
    base, weight = targets(pattern).fitness(wrong.long(), confidence)
    assert (base + weight * vro)[0].tolist() == pytest.approx(expected, abs=1e-5)


def test_a_vro_on_its_threshold_misses_the_target():
    met = targets("LL", "HH").vro_margin(torch.tensor([[19, 20, 30, 31]] * 2), 50) > 0
    assert met.tolist() == [[True, False, False, False], [False, False, False, True]]


def test_the_vro_that_is_left_unmeasured_could_not_have_changed_a_tournament():
    random = seeded()
    base = torch.randint(3, (20, 30), generator=random).float()
    vro = torch.rand(20, 30, generator=random)
    tournaments = torch.randint(30, (20, 60, 5), generator=random)
    measured = contenders(tournaments, base)
    assert measured.float().mean() < 0.7
    lazy = winners(tournaments, base - vro.masked_fill(~measured, 1))
    assert torch.equal(lazy, winners(tournaments, base - vro))
    best = (base - vro).gather(1, tournaments.flatten(1)).view(20, 60, 5).amax(2)
    assert torch.equal((base - vro).gather(1, lazy), best)


def test_children_inherit_whole_pixels_and_mutate_value_by_value():
    population = torch.arange(2.0).view(2, 1, 1, 1).expand(2, 3, 20, 20)
    children = crossed(population, torch.tensor([0] * 50 + [1] * 50), 0.25, seeded())
    children = PixelGenome(ThreatModel("linf", 0.3, False)).mutated(children, 0.02, seeded(1))
    inherited = children.round()
    assert (inherited == inherited[:, :1]).all()
    assert inherited.mean() == pytest.approx(0.25, abs=0.01)
    assert (children != inherited).float().mean() == pytest.approx(0.02, abs=0.002)
    assert 0.29 < (children - inherited).abs().max() <= 0.3


class CoinSampler:
    """An image's only pixel is its true VRO."""

    def dissent(self, images, passes, draws):
        yield
        return (draws.uniform(passes).abs() < images.view(-1, 1)).sum(1)


def test_confirmation_is_not_worn_down_by_repeated_tries():
    true_vro = torch.tensor([0.45] * 50 + [0.33] * 50).view(-1, 1, 1, 1)
    draws = draws_for(true_vro)
    confirmation = Confirmation(CoinSampler(), targets(*["LL"] * 100), KukParams(), draws)
    for _ in range(20):
        finish(confirmation.check(confirmation.open(), true_vro[confirmation.open()]))
    assert confirmation.open().tolist() == list(range(50))


def test_the_margin_that_gives_a_pcs():
    others = torch.randn(5, 9, generator=seeded())
    own = others.amax(1) + margin_at(torch.tensor(0.3), others)
    assert pcs(torch.cat([own[:, None], others], 1)) == pytest.approx([0.3] * 5, abs=1e-5)


def test_each_attempt_wants_the_next_answer_that_its_pattern_allows():
    logits = torch.tensor([[5.0, 1.0, 2.0]] * 4)
    wanted = [wanted_answers(targets(*PATTERNS), logits, attempt).tolist() for attempt in range(3)]
    assert wanted == [[0, 0, 0, 2], [2, 2, 0, 1], [1, 1, 0, 2]]


@pytest.mark.parametrize("size", [(6, 8), (7, 8)])
@pytest.mark.parametrize("ceil_mode", [False, True])
def test_the_quick_pool_is_the_ordinary_one(size, ceil_mode):
    given = torch.randn(3, 2, *size, generator=seeded())
    expected = nn.MaxPool2d(2, ceil_mode=ceil_mode)(given)
    assert torch.equal(HalvingMaxPool(2, ceil_mode=ceil_mode)(given), expected)
