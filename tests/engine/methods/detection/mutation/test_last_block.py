import pickle

import numpy as np
import pytest
import torch
from torch import nn

from fissure import UserError
from fissure.engine.core.progress import finish
from fissure.engine.methods.detection.mutation.detector import MutationDetector, label_changes
from fissure.engine.methods.detection.mutation.layers import mutable_weights
from fissure.engine.methods.detection.mutation.sprt import ADVERSARIAL, NORMAL, Sprt
from tests.engine.methods.attacks.harness import grid_images
from tests.engine.methods.detection.mutation.small_models import graph_case, graph_model, whole_copy
from tests.engine.methods.detection.mutation.test_methods import notes, run
from tests.engine.methods.detection.mutation.test_mutants import pool_of
from tests.engine.methods.photo_models import (
    CLASSES,
    SHAPE,
    photo_case,
    photo_network,
    quantised_case,
)
from tests.support import draws_for


@pytest.mark.parametrize(
    ("kind", "operator", "exact", "quick"),
    [
        ("residual", "NAI", False, True),
        ("residual", "NAI", True, True),
        ("tokens", "NAI", False, True),
        ("dense", "NAI", False, False),
        ("residual", "GF", False, False),
    ],
)
def test_mutants_of_the_last_block_are_what_whole_copies_are(kind, operator, exact, quick):
    network, images = photo_network(kind), grid_images(20, SHAPE).requires_grad_()
    weights = mutable_weights(graph_model(network, SHAPE, CLASSES), "last-block", operator, exact)
    assert bool(weights.last_layer) == quick
    pool = pool_of(weights, operator, 0.1, 8, exact)
    twins = [whole_copy(network, weights, pool.change(n)) for n in range(len(pool))]
    assert all(torch.equal(twin[:4](images), network[:4](images)) for twin in twins)
    own = network(images).argmax(1)
    expected = torch.stack([twin(images).argmax(1) != own for twin in twins], 1).numpy()
    assert expected.any()
    for one in (pool, pickle.loads(pickle.dumps(pool))):
        assert np.array_equal(finish(label_changes(one, images))[1], expected)
    losses = [nn.functional.cross_entropy(twin(images), own, reduction="none") for twin in twins]
    scores = (
        MutationDetector(pool, None, None).surrogate_score(images, draws_for(images)),
        sum(losses) / 8,
    )
    torch.testing.assert_close(*(torch.autograd.grad(one.sum(), images)[0] for one in scores))


def test_a_costly_model_gets_the_short_cuts_and_is_told(all_costly):
    case, few = photo_case(count=20), {"knowing_images": 2, "knowing_steps": 3, "attack_images": 6}
    result = run(case, "mutation-detect", epsilon=0.2, **few)[1]
    summary = result.summary
    assert (summary["layers"], summary["mutants"]) == ("last-block", 500)
    assert [one["name"] for one in summary["sets"]] == ["FGSM", "Confident PGD", "DeepFool", "C&W"]
    assert max(one["adversarial"] for one in summary["sets"]) == 6
    assert summary["baselines"]["input_mutation"] is None and summary["baselines"]["density"]
    assert "set “Layers” to all" in notes(result) and "at most 6 images" in notes(result)
    assert run(case, "mutants")[1].summary["mutants"] == 500


def test_another_operator_is_taken_where_no_neuron_bears_inverting():
    torch.manual_seed(0)
    network = nn.Sequential(
        nn.Flatten(), nn.Linear(int(np.prod(SHAPE)), 100), nn.ReLU(), nn.Linear(100, CLASSES)
    ).requires_grad_(False)
    network[1].bias[:] = -100  # every neuron is far from firing, and would speak for class 1
    network[3].weight[:], network[3].bias[:] = torch.eye(CLASSES)[:, 1:2], torch.eye(CLASSES)[0]
    case = graph_case(network, grid_images(40, SHAPE))
    few = {"count": 20, "attacks": "fgsm", "baselines": False, "knowing_images": 0}
    assert run(case, "mutation-detect", layers="last-block", **few)[1].summary["operator"] == "GF"
    with pytest.raises(UserError, match="another operator"):
        run(case, "mutation-detect", layers="last-block", operator="NAI", **few)


def test_pools_of_other_layers_are_kept_apart():
    case, asked = photo_case(), {"count": 6, "rate": 0.01}
    run(case, "mutants", layers="last-block", **asked)
    assert run(case, "mutants", **asked)[1] == run(photo_case(), "mutants", **asked)[1]


def test_a_quantised_models_mutants_are_compared_with_its_runtime():
    case = quantised_case()
    weights = mutable_weights(case.model, "last-block", "NAI", False)
    answers, _ = finish(label_changes(pool_of(weights, "NAI", 0.1), case.images))
    assert np.array_equal(answers, case.labels)


def test_whole_counts_decide_as_the_evidence_does():
    test, random = Sprt.above(0.2, 1.5), np.random.default_rng(0)
    changed = random.random((300, 400)) < random.uniform(0.1, 0.5, (300, 1))
    (verdict, used), (low, high) = test.decide(changed), test.deciding_counts(400)
    counts = changed.cumsum(1)[np.arange(300), used - 1]
    assert len(set(verdict)) == 3
    assert np.array_equal(counts >= high[used - 1], verdict == ADVERSARIAL)
    assert np.array_equal(counts <= low[used - 1], verdict == NORMAL)


@pytest.mark.parametrize(
    ("method", "settings", "words"),
    [
        ("combined-detect", {"knowing_images": 1, "knowing_steps": 3}, "set “Layers” to all"),
        ("binary-classifier", {"knowing_images": 0, "trained_on": "deepfool"}, "is costly"),
        ("prioritise-evaluation", {"by": "vro", "trials": 3}, "set “Placement” to throughout"),
        ("defence-matrix", {"defences": "mutation-detect", "knowing_images": 0}, "“Detectors”"),
    ],
)
def test_other_methods_name_their_short_cuts(all_costly, method, settings, words):
    assert words in notes(run(photo_case(count=8), method, **settings)[1])
