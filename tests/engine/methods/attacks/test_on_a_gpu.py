"""How often attacks wait for a GPU, and that neither it nor its memory changes what they find."""

import pytest
import torch
from scipy import stats

from fissure.engine.core.progress import finish
from fissure.engine.jobs import runner
from fissure.engine.methods.attacks.judge import Judge
from fissure.engine.methods.attacks.threat_model import ThreatModel
from fissure.engine.models.classifier import Classifier
from tests.engine.methods.attacks.harness import lengths, small_case
from tests.pretend_gpu import NAME, PretendGpu

EPSILON = {"linf": 0.04, "l2": 0.35}  # each breaks about half, a few in every step


def on_gpu(case, name, memory=2**33, **settings):
    run = case.start(name, **settings)
    with PretendGpu(memory=memory) as gpu:
        finish(runner.execute(case.project, run, gpu.device))
    assert not gpu.faults and case.project.run_info(run).device == NAME
    return case.finish(run), gpu.waits


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize(
    ("name", "key", "count", "most"),
    [("pgd", "steps", 20, 20), ("apgd", "steps", 20, 20), ("square", "queries", 100, 10)],
)
def test_a_step_waits_at_most_once(name, key, count, most, norm):
    """Beyond what a run of one step needs to probe, begin and hand back its columns."""
    case, settings = small_case(40), {"norm": norm, "epsilon": EPSILON[norm]}
    _, fixed = on_gpu(case, name, **settings, **{key: 1})
    outcome, waits = on_gpu(case, name, **settings, **{key: 1 + count})
    assert 3 < outcome["success"].sum() < 37
    assert 0 < (waits - fixed).total() <= most, waits - fixed
    assert fixed.total() < 25, fixed


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("pgd", {"steps": 8}),
        ("pgd", {"steps": 8, "retire": False}),
        ("pgd", {"steps": 4, "mode": "smallest"}),
        ("apgd", {"steps": 8, "loss": "targeted-dlr", "targets": 2}),
    ],
)
def test_a_gpu_that_retires_images_a_step_late_keeps_the_same_ones(name, settings):
    case = small_case(20)
    found, _ = on_gpu(case, name, epsilon=0.04, **settings)
    assert torch.equal(found.images, case.run(name, epsilon=0.04, **settings).images)


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("name", ["pgd", "apgd", "square"])
def test_the_size_of_the_batch_changes_nothing(name, norm, monkeypatch):
    case, settings = small_case(11), {"norm": norm, "epsilon": EPSILON[norm]}
    whole = case.try_briefly(name, **settings)
    monkeypatch.setattr(Classifier, "batch_size", 4)
    assert torch.equal(case.try_briefly(name, **settings).images, whole.images)


@pytest.mark.parametrize(
    ("name", "settings"), [("pgd", {"steps": 8}), ("worst-case", {"effort": "quick"})]
)
def test_free_memory_sizes_the_passes_and_survivors_refill_them(name, settings):
    case, sizes = small_case(32), []
    roomy, _ = on_gpu(case, name, epsilon=0.04, **settings)
    case.network.register_forward_pre_hook(
        lambda _, given: sizes.append(len(given[0])) if given[0].requires_grad else None
    )
    for_eight = 8 * 10 * case.model.values_per_image
    cramped, _ = on_gpu(case, name, for_eight, epsilon=0.04, **settings)
    assert torch.equal(cramped.images, roomy.images)
    assert sizes.count(8) > 8
    if name == "pgd":  # only the last pass of a step may be short
        assert max(sizes) == 8
        steps = sizes[sizes.index(8) :]
        assert sum(size < 8 for size in steps) <= settings["steps"]


def test_l2_starts_fill_the_ball_evenly():
    case = small_case(2000, (1, 1, 3))
    judge = Judge(case.model, case.images, case.labels, ThreatModel("l2", 1))
    noise = judge.noise(torch.arange(2000))
    assert stats.kstest(lengths(noise, "l2") ** 3, "uniform").pvalue > 0.001
    # By Archimedes, each height on a sphere is as likely as any other.
    heights = noise[:, 0, 0, 0] / lengths(noise, "l2")
    assert stats.kstest(heights, stats.uniform(-1, 2).cdf).pvalue > 0.001
