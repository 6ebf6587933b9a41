import numpy as np
import pytest
import torch
from msgspec.structs import replace
from torch import nn

from fissure import UserError
from fissure.engine.core.progress import finish
from fissure.engine.jobs.params import build
from fissure.engine.methods.slices.state import found_slices
from fissure.engine.methods.training.feature_matching import RandomDamage
from fissure.engine.methods.training.history import ValidationResult
from fissure.engine.results.blocks import Note, Verdict
from fissure.engine.results.stats import Rate
from fissure.engine.workflows.harden import recipes, weaknesses
from fissure.engine.workflows.harden.course import _Course, run_course
from fissure.engine.workflows.harden.report import describe_hardening
from fissure.engine.workflows.harden.state import HardenParams
from fissure.engine.workflows.harden.weaknesses import Weaknesses, find_weaknesses
from tests.engine.methods.training.bench import Bench
from tests.support import demo_network, plain

POOR = {"require": "ordinary,conditions", "preset": "quick", "minutes": 1000, "epochs": 6}
POOR |= {"conditions": "contrast", "severity": 5}


def test_it_mends_the_damage_that_it_trains_on_and_keeps_the_head(digits):
    bench = Bench.of_digits(digits, slice(30), slice(200, 296))
    run = bench.run("harden", POOR | {"epochs": 12})
    summary = bench.summary(run)
    old, new = bench.project.load_model(bench.inputs.model), bench.model(run)
    clean, labels = torch.tensor(digits[0][300:]).view(-1, 1, 28, 28) / 255, digits[1][300:]
    faded = clean.lerp(clean.mean((2, 3), keepdim=True), 0.9)
    before, after, kept = (
        (model.logits(images).argmax(1).numpy() == labels).mean()
        for model, images in ((old, faded), (new, faded), (new, clean))
    )
    assert after > before + 0.15 and kept > 0.95
    assert torch.equal(old.graph.layers[-1].weight, new.graph.layers[-1].weight)
    assert summary["degraded_accuracy"] > summary["original"]["degraded_accuracy"] + 0.15
    gain = f"+{100 * summary['degraded_gain']:.1f} points under the damage"
    assert gain in bench.project.result(run).blocks[0].reasons[0]
    trained = [one["corruption"] for one in summary["conditions"] if one["trained"]]
    assert trained == ["contrast"] and len(summary["conditions"]) == 13
    assert summary["verdict"] == bench.summary(summary["audit"])["verdict"]


@pytest.mark.parametrize("require", ["conditions", "attacker"])
def test_a_ruined_model_is_not_handed_over(digits, monkeypatch, require):
    def ruinous(self, model, *_, **__):
        history = yield from learn(self, model, *_, **__)
        model.graph.layers[-1].weight.data.zero_()
        return history

    learn = _Course.train
    monkeypatch.setattr(_Course, "train", ruinous)
    bench = Bench.of_digits(digits, slice(12), slice(200, 208))
    run = bench.run("harden", POOR | {"require": require, "epochs": 1, "epsilon": 0.05})
    result = bench.project.result(run)
    assert bench.project.ids("models") == [bench.inputs.model] and result.summary["model"] is None
    assert isinstance(result.blocks[0], Verdict) and "collapsed" in result.blocks[0].reasons[0]
    warned = any("Expect little" in b.text for b in result.blocks if isinstance(b, Note))
    assert warned == (require == "attacker")


def test_a_recipe_that_always_names_one_class_does_not_win():
    params = HardenParams(min_clean_accuracy=0.8, min_robust_accuracy=0.4)
    calibration = type("Images", (), {"labels": np.arange(100) % 2})
    course = _Course(None, params, None, None, calibration, 0.94, None)
    constant, useful = (
        ValidationResult(1, Rate(clean, 100, 100), Rate(probe, 100, 100))
        for clean, probe in ((50, 50), (85, 5))
    )
    assert recipes.selection_score(params, constant) > recipes.selection_score(params, useful)
    assert course.score(constant) < course.score(useful)


def test_batch_norm_keeps_its_statistics_unless_that_recipe_wins(digits):
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 2, 7, 3), nn.BatchNorm2d(2), nn.ReLU(), nn.Flatten(), nn.Linear(128, 10)
    parts = ([part[rows] for part in digits] for rows in (slice(12), slice(200, 216)))
    bench = Bench(plain(nn.Sequential(*layers).eval()), *parts)
    job = bench.job(bench.start("harden", POOR))
    plan = recipes.plan_for_conditions(job.model, 60, type("Speed", (), {"forward": 1e-4}), 16)
    images = job.imported("training")
    course = _Course(
        job, HardenParams(), plan, images, images, 0, RandomDamage({"noise": 1}, True, 0)
    )
    moved = {}
    for number, candidate in enumerate(plan.candidates):
        model, brief = job.load_model(job.inputs.model), candidate.on_trial(60, 1)
        finish(course.train(model, brief, name=str(number)))
        moved[candidate.title] = bool(model.graph.layers[1].running_mean.any())
    assert moved == {title: "BatchNorm" in title for title in moved} and any(moved.values())


def test_a_short_time_goes_to_training_and_not_to_trials(digits, monkeypatch):
    monkeypatch.setattr(recipes, "_MOST_FOR_CHECKS", 0)
    bench = Bench.of_digits(digits, slice(12), slice(200, 216))
    job = bench.job(run := bench.start("harden", POOR | {"epochs": 3}))
    params = build(HardenParams, job.run.params)
    history = finish(run_course(job, params, job.load_model(job.inputs.model)))
    summary = describe_hardening(bench.job(run), params).summary
    assert (history.epochs, history.checks, summary["trials"]) == (3, [], [])
    assert summary["recipe"] == "All but the head"


def test_earlier_runs_name_the_kinds_and_the_weak_slice(digits, monkeypatch):
    images = digits[0][:300].copy()
    images[::4] //= 40
    bench = Bench(
        plain(demo_network()), (images[:220], digits[1][:220]), (images[220:], digits[1][220:300])
    )
    earlier = bench.run("slices"), bench.run("corruptions", {"kinds": "jpeg", "min_accuracy": 1})
    job = bench.job(bench.start("harden", {"require": "conditions"}))
    params = build(HardenParams, job.run.params)
    found = finish(find_weaknesses(job, params, job.imported("training")))
    assert found.runs == earlier and "rotation" not in found.kinds
    assert {"jpeg", "brightness"} <= set(found.kinds)  # by the run, and by the training images
    worst = job.imported("training").take(np.array(next(iter(found.slices.values()))))
    assert len(worst) >= 10 and (worst.source % 4 == 0).mean() > 0.8
    repeated, weak = Weaknesses({}, slices={"a": (1, 2), "b": (2,)}).emphasised(worst)
    assert len(repeated) == len(worst) + 4
    assert sorted(repeated.source[weak]) == sorted([*worst.source[1:3]] * 3)

    def as_cluster(job):  # which has no rule, so that only its looks can place other images
        return [replace(found_slices(job)[0], kind="cluster", rule=(), column="")]

    monkeypatch.setattr(weaknesses, "found_slices", as_cluster)
    (rows,) = finish(find_weaknesses(job, params, job.imported("training"))).slices.values()
    assert len(rows) >= 10 and (np.array(rows) % 4 == 0).mean() > 0.8


def test_ordinary_images_alone_give_nothing_to_harden_against():
    with pytest.raises(UserError, match="nothing to harden"):
        HardenParams(require=("ordinary",))
