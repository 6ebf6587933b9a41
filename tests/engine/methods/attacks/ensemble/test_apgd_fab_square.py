"""APGD, FAB and Square against worked examples and problems with a known answer."""

import numpy as np
import pytest
import torch
from scipy.optimize import linprog, minimize

from fissure.engine.methods.attacks import losses
from fissure.engine.methods.attacks.apgd import review_steps
from fissure.engine.methods.attacks.fab import shortest_move
from fissure.engine.methods.attacks.judge import Judge
from fissure.engine.methods.attacks.square.method import square_side
from fissure.engine.methods.attacks.square.moves import L2Moves, LinfMoves
from fissure.engine.methods.attacks.threat_model import ThreatModel
from fissure.engine.results.blocks import Note
from tests.engine.methods.attacks.harness import (
    Case,
    grid_images,
    lengths,
    linear,
    seeded,
    small_case,
)

SHAPE = (3, 6, 6)
FIRST = torch.tensor([0])


def judge_of_class_zero(classes):
    case = small_case(count=1, classes=classes)
    return Judge(case.model, case.images, FIRST, ThreatModel("linf", 0.1))


def test_dlr_losses_match_the_worked_example():
    judge, logits = judge_of_class_zero(4), torch.tensor([[3, 1, 0.5, -1]])
    assert losses.dlr(judge)(FIRST, logits).item() == pytest.approx(-0.8)
    targeted = losses.dlr(judge, torch.tensor([2]))
    assert targeted(FIRST, logits).item() == pytest.approx(-0.769231)


def test_the_margin_stands_in_when_classes_are_too_few():
    assert losses.dlr(judge_of_class_zero(2))(FIRST, torch.tensor([[3.0, 1]])) == -2
    targeted = losses.dlr(judge_of_class_zero(3), torch.tensor([2]))
    assert targeted(FIRST, torch.tensor([[3, 1, 0.5]])) == -2.5


@pytest.mark.parametrize(
    ("classes", "loss", "named"), [(3, "dlr", False), (3, "targeted-dlr", True), (2, "ce", False)]
)
def test_the_fallback_loss_is_named_only_when_it_is_used(classes, loss, named):
    summary = small_case(classes=classes).try_briefly("apgd", loss=loss).summary
    assert ("substitute_loss" in summary) == named


def test_apgd_reviews_its_progress_at_the_published_steps():
    assert list(review_steps(100)) == [22, 41, 57, 70, 80, 87, 93, 99]


def test_squares_shrink_on_the_published_schedule():
    sides = [square_side(step, 32, 32) for step in (0, 10, 11, 51, 201, 4999, 9000)]
    assert sides == [29, 29, 20, 14, 10, 3, 1]
    assert square_side(0, 4, 100) == 4


def test_shortest_move_matches_the_worked_example():
    point = torch.tensor([[0.9, 0.5]])
    move = shortest_move(point, torch.ones(1, 2), point.sum(1) - 1.8, "linf")
    assert move[0].tolist() == pytest.approx([0.1, 0.3])


def test_a_plane_out_of_reach_takes_all_the_room_and_a_flat_value_stays():
    point, slope = torch.tensor([[0.9, 0.5, 0.2]]), torch.tensor([[1.0, -2, 0]])
    for norm in ("linf", "l2"):
        move = shortest_move(point, slope, torch.tensor([-9.0]), norm)
        assert move[0].tolist() == pytest.approx([0.1, -0.5, 0])


@pytest.mark.parametrize("seed", range(4))
def test_shortest_moves_match_a_solver(seed):
    random, size = np.random.default_rng(seed), 12
    point, slope = random.random(size), random.normal(size=size) * 10.0 ** (seed - 2)
    residual = 0.25 * np.abs(slope).sum() * (-1) ** seed
    box = [(-value, 1 - value) for value in point]
    # The last unknown is the bound on the size of all the others.
    bounded = np.hstack([np.vstack([np.eye(size), -np.eye(size)]), -np.ones((2 * size, 1))])
    linf = linprog(
        np.eye(size + 1)[-1],
        bounded,
        np.zeros(2 * size),
        [[*slope, 0]],
        [-residual],
        [*box, (0, 1)],
    )
    on_plane = {"type": "eq", "fun": lambda move: slope @ move / residual + 1}
    l2 = minimize(lambda move: move @ move, np.zeros(size), bounds=box, constraints=on_plane)
    given = [torch.tensor(np.array([value])).float() for value in (point, slope, residual)]
    for norm, expected in (("linf", linf.fun), ("l2", l2.fun**0.5)):
        assert lengths(shortest_move(*given, norm), norm).item() == pytest.approx(expected, 1e-3)


def linear_case(norm):
    """Mid-grey images, so that no pixel's range binds, and their exact distances to a boundary."""
    case = Case(linear(SHAPE, 5), grid_images(24, SHAPE, low=90, high=166))
    logits, weights = case.network(case.images), case.network[1].weight
    gaps = logits.amax(1, keepdim=True) - logits
    slopes = (weights[case.labels, None] - weights).norm(p=1 if norm == "linf" else 2, dim=2)
    return case, (gaps / slopes).nan_to_num(torch.inf).amin(1)


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_fab_lands_just_past_the_boundary_of_a_linear_model(norm):
    case, exact = linear_case(norm)
    outcome = case.run("fab", norm=norm, quantize=False, steps=20)
    ratio = outcome["distance"] / exact
    assert outcome["success"].all()
    assert ratio.min() > 0.999 and ratio.max() < 1.02


def test_fab_finds_the_fewest_whole_grey_levels():
    case, exact = linear_case("linf")
    outcome = case.run("fab", steps=20)
    assert torch.equal((outcome["distance"] * 255).round(), (exact * 255).ceil().double())


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize(
    ("name", "settings", "slack"),
    [
        ("apgd", {"loss": "targeted-dlr", "steps": 30}, 1.1),
        ("fab", {"mode": "fixed", "steps": 20}, 1.02),
        ("square", {"queries": 1500}, 2.5),
        ("worst-case", {"effort": "standard"}, 1.01),
    ],
)
def test_breaks_what_a_linear_model_allows_and_no_more(name, settings, slack, norm):
    case, exact = linear_case(norm)
    epsilon = exact.quantile(0.75).item()
    success = case.run(name, epsilon=epsilon, norm=norm, quantize=False, **settings)["success"]
    within_reach = exact * slack < epsilon
    assert within_reach.sum() > 5 and success[within_reach].all()
    assert not success[exact > epsilon].any()


@pytest.mark.parametrize("shape", [(3, 12, 7), (1, 1, 9), (1, 2, 2)])
@pytest.mark.parametrize(("kind", "norm"), [(LinfMoves, "linf"), (L2Moves, "l2")])
def test_every_square_spends_exactly_the_budget(kind, norm, shape):
    keys = torch.randint(2**31, (5, shape[0], 1, 1), generator=seeded(), dtype=torch.int32)
    clean, moves = torch.full((5, *shape), 0.5), kind(0.25, np.random.default_rng(0), keys)
    images = moves.first(clean)
    for step in range(0, 5000, 100):
        assert lengths(images - clean, norm).tolist() == pytest.approx([0.25] * 5, abs=1e-5)
        images = moves.next(images, clean, square_side(step, *shape[1:]))


def test_an_altered_ensemble_is_not_called_autoattack():
    case = small_case(count=4)
    for settings, published in (({}, True), ({"steps": 5}, False)):
        run = case.start("autoattack", epsilon=0.5, **settings)
        outcome = case.finish(run)
        name = case.project.result(run).sets[0].name
        warned = any(isinstance(b, Note) and "not AutoAttack" in b.text for b in outcome.blocks)
        assert outcome.summary["as_published"] == ("AutoAttack" in name) == published != warned
