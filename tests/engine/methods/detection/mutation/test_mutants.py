import pickle
from typing import get_args

import numpy as np
import pytest
import torch
from torch import nn

from fissure.engine.core.progress import finish
from fissure.engine.methods.detection.mutation.detector import MutationDetector, label_changes
from fissure.engine.methods.detection.mutation.operators import (
    Operator,
    change_of,
    chosen_count,
    draw,
)
from fissure.engine.methods.detection.mutation.pool import MutantPool, PoolRecipe
from fissure.engine.methods.detection.mutation.prefixes import Prefixes
from fissure.engine.methods.detection.mutation.screening import needed, screen
from fissure.engine.methods.detection.mutation.weights import FlatWeights
from fissure.engine.models.graph import GraphBuilder
from fissure.engine.models.network import Network
from tests.engine.methods.attacks.harness import classifier, grid_images, seeded
from tests.engine.methods.detection.mutation.small_models import (
    Residual,
    graph_model,
    randomised,
    whole_copy,
)
from tests.support import demo_network, draws_for

every_operator = pytest.mark.parametrize("operator", get_args(Operator))
SHAPE = (3, 6, 5)


@pytest.fixture(scope="module")
def lenet():
    network = demo_network().requires_grad_(False)
    return network, FlatWeights(graph_model(network, (1, 28, 28), 10))


@pytest.fixture(scope="module")
def residual():
    network = randomised(Residual())
    network.head.bias -= network(grid_images(50, SHAPE)).mean(0)  # so that every class is near
    return network, FlatWeights(graph_model(network, SHAPE, 4))


def pool_of(weights, operator, rate, count=1, exact=False):
    mutants = [draw(weights, operator, rate, np.random.default_rng(n)) for n in range(count)]
    return MutantPool(PoolRecipe(operator, rate, count, exact), weights, mutants)


def layer_pairs(network, twin):
    pairs = zip(network.modules(), twin.modules(), strict=True)
    return [(a, b) for a, b in pairs if isinstance(a, nn.Conv2d | nn.Linear)]


def changed_rows(before, after):
    return (before.weight != after.weight).flatten(1).any(1).nonzero()[:, 0]


def mutated(subject, operator, rate, **more):
    network, weights = subject
    return whole_copy(network, weights, pool_of(weights, operator, rate, **more).change(0))


@pytest.mark.parametrize(("rate", "neurons"), [(0.01, 3), (0.03, 8), (0.05, 12)])
def test_nai_negates_and_ws_shuffles_the_rounded_up_share_of_neurons(lenet, rate, neurons):
    for operator in ("NAI", "WS"):
        pairs = layer_pairs(lenet[0], mutated(lenet, operator, rate))
        assert sum(len(changed_rows(*pair)) for pair in pairs) == neurons
        for before, after in pairs:
            rows, signs = changed_rows(before, after), torch.ones_like(before.bias)
            old, new = before.weight[rows].flatten(1), after.weight[rows].flatten(1)
            if operator == "NAI":
                signs[rows] = -1
                assert torch.equal(new, -old)
            else:
                assert torch.equal(new.sort().values, old.sort().values)
            assert torch.equal(after.bias, signs * before.bias)
    assert chosen_count(0.07, 100) == 7


@pytest.mark.parametrize(("rate", "counts"), [(0.05, [0, 0, 6, 5, 0]), (0.001, None)])
def test_ns_moves_weights_between_neurons_of_a_layer_and_always_changes_some(lenet, rate, counts):
    pairs = layer_pairs(lenet[0], mutated(lenet, "NS", rate))
    found = [len(changed_rows(*pair)) for pair in pairs]
    assert found == counts if counts else sorted(found) == [0, 0, 0, 0, 2]
    for before, after in pairs:
        assert torch.equal(before.weight.unique(dim=0), after.weight.unique(dim=0))
        assert torch.equal(before.bias, after.bias)


def test_gf_replaces_parameters_with_draws_like_their_own_tensor(lenet, residual):
    network, twin = lenet[0], mutated(lenet, "GF", 0.05)
    pairs = list(zip(network.parameters(), twin.parameters(), strict=True))
    assert sum(int((a != b).sum()) for a, b in pairs) == 3086  # of 61,706
    before, after = pairs[4]
    old, new = before[before != after], after[before != after]
    assert 0.9 < new.std() / before.std() < 1.1
    assert abs(np.corrcoef(old, new)[0, 1]) < 0.1  # added noise would keep the old value
    network, twin = residual[0], mutated(residual, "GF", 1)
    assert (twin.norm.weight != network.norm.weight).all()
    assert torch.equal(twin.norm.running_var, network.norm.running_var)


def test_the_same_nai_twice_restores_the_model(lenet):
    network, weights = lenet
    mutant = draw(weights, "NAI", 0.05, np.random.default_rng(0))
    once = whole_copy(network, weights, change_of(weights, "NAI", mutant))
    again = FlatWeights(graph_model(once, (1, 28, 28), 10))
    twice = whole_copy(network, again, change_of(again, "NAI", mutant))
    assert all(map(torch.equal, network.parameters(), twice.parameters()))


def test_exact_mutants_invert_or_switch_what_comes_out_of_a_batch_norm(residual):
    network, given = residual[0], torch.randn(2, 8, 4, 4, generator=seeded())
    plain = network.norm(network.conv(given))
    for exact in (False, True):
        twins = (mutated(residual, operator, 1, exact=exact) for operator in ("NAI", "NS"))
        inverted, switched = (twin.norm(twin.conv(given)) for twin in twins)
        assert torch.allclose(inverted, -plain, atol=1e-5) == exact
        same = torch.allclose(switched.sort(1).values, plain.sort(1).values, atol=1e-5)
        assert same == exact and not torch.allclose(switched, plain)


def test_nai_negates_a_bias_that_an_imported_graph_adds_afterwards():
    graph = GraphBuilder()
    flat = graph.add("Reshape", 0, shape=[-1, 4])
    product = graph.linear(flat, torch.randn(3, 4, generator=seeded()), None)
    total = graph.add("Binary", product, graph.constant(torch.ones(3), "bias"), function="add")
    model = classifier(Network(graph.finish(total)), (1, 2, 2), 3)
    weights, images = FlatWeights(model), grid_images(5, (1, 2, 2))
    with weights.changed(pool_of(weights, "NAI", 1).change(0)):
        assert torch.equal(weights.model(images), -model(images))


@every_operator
@pytest.mark.parametrize("exact", [False, True])
def test_answers_are_those_of_whole_copies_at_any_batch_size(residual, operator, exact):
    network, weights = residual
    pool, images = pool_of(weights, operator, 0.15, 20, exact), grid_images(30, SHAPE)
    own = network(images).argmax(1)
    twins = (whole_copy(network, weights, pool.change(n)) for n in range(len(pool)))
    expected = torch.stack([twin(images).argmax(1) != own for twin in twins], 1).numpy()
    assert expected.any()
    for count in (30, 3, 1):  # for few images, NAI takes a path of its own
        answers, changed = finish(label_changes(pool, images[:count]))
        assert np.array_equal(answers, own[:count]) and np.array_equal(changed, expected[:count])


@pytest.mark.parametrize("exact", [False, True])
def test_nai_skips_a_first_changed_convolution_and_answers_as_whole_copies_do(exact):
    first = (nn.Conv2d(3, 6, 3, padding=1), nn.BatchNorm2d(6), nn.PReLU(6), nn.MaxPool2d(2))
    second = (nn.Conv2d(6, 6, 1), nn.ReLU(), nn.BatchNorm2d(6), nn.Softmax(1))
    network = randomised(nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(36, 4)))
    images = grid_images(30, SHAPE)
    network[-1].bias -= network(images).mean(0)
    weights = FlatWeights(graph_model(network, SHAPE, 4))
    pool = pool_of(weights, "NAI", 0.15, 20, exact)
    changes = [pool.change(n) for n in range(len(pool))]
    expected = [whole_copy(network, weights, change)(images).argmax(1) for change in changes]
    prefixes, passes = Prefixes(weights, images), []
    weights.model.graph.layers[0].register_forward_hook(lambda *_: passes.append(1))
    assert all(map(torch.equal, map(prefixes.answers, changes), expected))
    assert len(passes) == 1


def test_a_pool_that_is_sent_to_another_process_still_mutates(residual):
    pool, images = pool_of(residual[1], "GF", 0.15, 5), grid_images(30, SHAPE)
    here, there = (
        finish(label_changes(p, images))[1] for p in (pool, pickle.loads(pickle.dumps(pool)))
    )
    assert here.any() and np.array_equal(here, there)


def test_nai_is_right_where_a_layer_sees_several_rows_of_each_image():
    network = randomised(nn.Sequential(nn.Linear(5, 3), nn.Flatten(), nn.Linear(54, 4)))
    pool = pool_of(FlatWeights(graph_model(network, SHAPE, 4)), "NAI", 0.1, 20)
    images = grid_images(30, SHAPE)
    few, many = (finish(label_changes(pool, part))[1] for part in (images[:2], images))
    assert few.any() and np.array_equal(few, many[:2])


def test_screening_decides_as_copy_and_evaluate_does_from_fewer_images(lenet, digits):
    network, weights = lenet
    images, labels = torch.tensor(digits[0])[:, None] / 255, torch.tensor(digits[1])
    pool = pool_of(weights, "NAI", 0.05, 30)
    changes = [pool.change(n) for n in range(len(pool))]
    right = int((network(images).argmax(1) == labels).sum())
    twins = (whole_copy(network, weights, change) for change in changes)
    expected = [bool((twin(images).argmax(1) == labels).sum() >= 0.9 * right) for twin in twins]
    order = np.random.default_rng(0).permutation(len(images))
    passed, seen, _ = finish(
        screen(weights, changes, lambda rows: (images[rows], labels[rows]), order, needed(right))
    )
    assert passed.tolist() == expected and 0 < passed.sum() < len(passed)
    assert seen.mean() < len(images) / 2


@every_operator
def test_suspicion_has_the_value_and_gradient_of_whole_copies(residual, operator):
    network, weights = residual
    pool, images = pool_of(weights, operator, 0.15, 5), grid_images(4, SHAPE).requires_grad_()
    own = network(images).argmax(1)
    twins = (whole_copy(network, weights, pool.change(n)) for n in range(5))
    losses = [nn.functional.cross_entropy(t(images), own, reduction="none") for t in twins]
    expected = torch.stack(losses).mean(0)
    found = MutationDetector(pool, None, None).surrogate_score(images, draws_for(images))
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(v.sum(), images)[0] for v in (found, expected))
    )
