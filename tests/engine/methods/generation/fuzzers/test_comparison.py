import numpy as np
import pytest
import torch

from fissure.engine.app.export.report_examples import columns_of
from fissure.engine.core.errors import UserError
from fissure.engine.importers.pytorch.tracing.trace import capture
from fissure.engine.jobs.method import method_named
from fissure.engine.jobs.params import build
from fissure.engine.jobs.run_info import SetRef
from fissure.engine.methods.generation.fuzzers.fol_fuzz import FolFuzzParams
from fissure.engine.models.network import Network
from fissure.engine.results.blocks import Bars, Scatter, matching
from fissure.engine.workflows.compare_generators.method import ComparisonParams, settings_for
from tests.engine.methods.attacks.harness import Case, grid_images
from tests.engine.methods.generation.fuzzers.support import FuzzerBench, small_network
from tests.support import demo_network

QUICK = {"rate": 0.3, "passes": 10}


def test_each_generator_does_as_it_would_alone_and_is_measured_alike(lenet):
    settings = {"steps": 12, "epsilon": 0.2}
    compared = lenet.run("compare-generators", generators="deepxplore,pgd", **settings, **QUICK)
    fuzzer, attack = compared.summary["generators"]
    alone = lenet.run("deepxplore", norm="linf", **settings)
    for key in ("seeds", "seeds_broken", "findings"):
        assert fuzzer[key] == alone.summary[key] > 0
    assert attack["success_rate"] == lenet.run("pgd", **settings).summary["success_rate"]

    first = alone.columns["first_finding"]
    change = (alone.images - lenet.originals(alone))[first].flatten(1)
    assert fuzzer["median_l2"] == pytest.approx(np.median(change.norm(dim=1)), abs=1e-5)
    assert max(fuzzer["median_linf"], attack["median_linf"]) <= 0.2 + 1e-6
    with torch.no_grad():
        top = demo_network()(alone.images[first]).softmax(1).topk(2).values
    assert fuzzer["mean"]["pcs"] == pytest.approx(float((top[:, 0] - top[:, 1]).mean()), abs=1e-4)
    assert attack["mean"]["vro"] > compared.summary["benign"]["mean"]["vro"]

    columns, counts = columns_of(lenet.project, compared.result), [fuzzer, attack]
    bars, points = (b for b in compared.result.blocks if isinstance(b, Bars | Scatter))
    for groups in (bars.bars, points.groups[:2]):
        led_to = [matching(group.images, columns).sum() for group in groups]
        assert led_to == [each["seeds_broken"] for each in counts]


def test_every_generator_takes_the_shared_budget():
    params = ComparisonParams(steps=400, epsilon=0.1, passes=5)
    offered = method_named("compare-generators").fields[0].choices
    built = {name: build(method_named(name).params, settings_for(name, params)) for name in offered}
    assert 4 * built["kuk"].population * built["kuk"].generations == 400
    assert built["cw"].steps * built["cw"].rounds == built["adapt"].steps == 400
    assert {name for name, made in built.items() if made.epsilon != 0.1} == {"cw"}


def test_a_stopped_comparison_resumes_on_the_jobs_device(small):
    settings = {"generators": "tensorfuzz,kuk-gradient,fgsm", "steps": 8, "epsilon": 0.2, **QUICK}
    rig = small.using(limit=3)
    expected = rig.run("compare-generators", **settings).summary
    with torch.device("meta"):
        run = rig.start("compare-generators", **settings)
        for yields in (4, 9, 14):
            rig.advance(run, yields)
        resumed = rig.finish(run).summary
    for entry in (*expected["generators"], *resumed["generators"]):
        del entry["seconds"], entry["run"]
    assert resumed == expected and len(expected["generators"]) == 3


def test_an_attack_is_stopped_when_its_time_is_up(lenet, monkeypatch):
    ticks = iter(range(10**6))
    monkeypatch.setattr("fissure.engine.jobs.runner.time.perf_counter", lambda: next(ticks) / 100)
    outcome = lenet.run("compare-generators", generators="cw", seconds=0.2, **QUICK)
    assert outcome.summary["generators"][0]["seeds"] == 0
    assert any("time was up" in getattr(block, "text", "") for block in outcome.result.blocks)


def test_skipped_seeds_and_time_over_the_limit_are_owned_up_to(lenet, monkeypatch):
    ticks = iter(range(10**6))
    monkeypatch.setattr("fissure.engine.jobs.runner.time.perf_counter", lambda: next(ticks) / 100)
    monkeypatch.setattr(FolFuzzParams, "preferring_normalised", lambda params: params)
    settings = {"generators": "fol-fuzz,kuk", "seconds": 0.1, "steps": 40, **QUICK}
    outcome = lenet.using(limit=2).run("compare-generators", **settings)
    fol_fuzz, kuk = outcome.summary["generators"]
    assert (fol_fuzz["skipped"], kuk["skipped"], kuk["seeds"]) == (2, 0, 2)
    said = " ".join(getattr(block, "text", "") for block in outcome.result.blocks)
    assert "FOL-Fuzz did not search 2 of its 2" in said and "not cut short: KuK (" in said


def test_a_generator_that_cannot_run_is_refused_before_a_run_is_recorded():
    images = grid_images(4, (3, 6, 6))
    graph = Network(capture(small_network(images), (3, 6, 6)))
    case = Case(graph, images, capabilities=("layers",))
    with pytest.raises(UserError, match="gradient"):
        FuzzerBench(case.project, case.inputs).start("compare-generators", generators="adapt")


def test_given_sets_alone_run_no_generator(lenet):
    attacked = lenet.run("fgsm", epsilon=0.15)
    rig = lenet.using(sets=(SetRef(attacked.result.sets[0].key),))
    (entry,) = rig.run("compare-generators", **QUICK).summary["generators"]
    assert 0 < entry["success_rate"] == attacked.summary["success_rate"] < 1
