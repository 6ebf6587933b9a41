from itertools import count

import numpy as np
import pytest
import torch
from torch import nn

import fissure
from fissure.engine.methods.training import trainer
from fissure.engine.methods.training.history import ValidationResult, history_of
from fissure.engine.results.blocks import Verdict
from fissure.engine.results.stats import Rate
from fissure.engine.workflows.harden.recipes import selection_score
from fissure.engine.workflows.harden.state import HardenParams
from tests.engine.methods.training.bench import Bench
from tests.support import plain

BRIEF = {"preset": "quick", "epsilon": 0.3, "epochs": 1, "minutes": 1000}


def test_the_best_trial_goes_on_and_the_verdict_is_a_fresh_audits(bench):
    criteria = {"min_clean_accuracy": 0, "min_robust_accuracy": 1}
    with torch.device("meta"):
        run = bench.run("harden", BRIEF | criteria, limit=8)
    summary = bench.summary(run)
    audit = bench.project.run_info(summary["audit"])
    assert audit.inputs.model == summary["model"] == bench.project.model_of_run(run)
    assert bench.project.ids("models") == [bench.inputs.model, summary["model"]]
    for key in ("verdict", "robust_accuracy", "clean_accuracy"):
        assert summary[key] == bench.summary(audit.id)[key]
    best = max(summary["trials"], key=lambda one: one["clean_accuracy"] + 3 * one["probe_accuracy"])
    assert summary["recipe"] == best["recipe"]
    verdict = bench.project.result(run).blocks[0]
    assert isinstance(verdict, Verdict) and verdict.outcome == "fail"
    assert "Training ended early" in verdict.reasons[-1]


def brittle_model():
    """Right on every clean image, but by a faint pixel that an ε of 0.1 flips."""
    network = nn.Sequential(nn.Flatten(), nn.Linear(64, 2))
    with torch.no_grad():
        network[1].weight.zero_()
        network[1].weight[:, 0] = torch.tensor([-0.5, 0.5])
        network[1].bias[:] = torch.tensor([0.25, -0.25])
    return network


def two_signals(count, seed):
    """The class shows faintly in the first pixel, and plainly in which half is the brighter."""
    labels = np.arange(count) % 2
    images = np.random.default_rng(seed).integers(0, 100, (count, 8, 8), np.uint8)
    images[labels == 0, :4] += 150
    images[labels == 1, 4:] += 150
    images[:, 0, 0] = np.where(labels, 135, 120)
    return images, labels


def exact_robust_accuracy(model, images, labels, epsilon):
    """A linear model's worst case moves every pixel by ε against the gradient of its margin."""
    clean = (torch.tensor(images)[:, None] / 255).requires_grad_()
    logits, signs = model(clean), torch.tensor(2 * labels - 1)
    (gradient,) = torch.autograd.grad((signs * logits.diff()[:, 0]).sum(), clean)
    worst = (clean - epsilon * gradient.sign()).clamp(0, 1)
    return (model(worst).argmax(1).numpy() == labels).mean()


def test_hardening_makes_a_brittle_model_robust():
    held_out = two_signals(40, seed=0)
    bench = Bench(plain(brittle_model()), held_out, two_signals(256, seed=1))
    run = bench.run("harden", BRIEF | {"epsilon": 0.1, "epochs": 6}, limit=16)
    summary, original = bench.summary(run), bench.project.load_model(bench.inputs.model)
    assert summary["original"]["clean_accuracy"] == 1
    assert summary["original"]["robust_accuracy"] == 0
    assert exact_robust_accuracy(original, *held_out, 0.1) == 0
    assert summary["robust_accuracy"] >= 0.9 and summary["clean_accuracy"] == 1
    assert exact_robust_accuracy(bench.model(run), *held_out, 0.1) >= 0.9


def test_with_no_images_set_aside_the_evaluation_images_choose_nothing():
    images, labels = two_signals(12, seed=0)
    bench = Bench(plain(brittle_model()), (images, 1 - labels), two_signals(32, seed=1))
    summary = bench.summary(bench.run("harden", BRIEF | {"epsilon": 0.01}, limit=2))
    assert summary["original"]["clean_accuracy"] == 0
    assert max(trial["clean_accuracy"] for trial in summary["trials"]) == 1
    retraining = bench.run("adversarial-training", {"epochs": 3, "attacked": 2, "effort": "quick"})
    history = history_of(bench.job(retraining))
    assert history.best is None and history.checks[0].clean.value == 1
    loop = bench.summary(bench.run("robot", {"epsilon": 0.1, "rounds": 1, "epochs": 1}, limit=2))
    assert loop["trials"][0]["calibration"]["clean_accuracy"] > 0.5


def test_the_clock_ends_the_training_however_often_it_is_stopped(bench, monkeypatch):
    monkeypatch.setattr(trainer, "monotonic", count(step=1000).__next__)
    summary = bench.summary(bench.run_in_fits("harden", BRIEF | {"epochs": 10_000}, limit=4))
    assert 1 < summary["steps"] < 10 and summary["transfer_accuracy"] is not None


def test_meeting_both_criteria_beats_a_larger_sum():
    params = HardenParams(min_clean_accuracy=0.98, min_robust_accuracy=0.8)
    both, lopsided = (
        ValidationResult(1, Rate(clean, 100, 100), Rate(probe, 100, 100))
        for clean, probe in ((98, 85), (95, 90))
    )
    assert selection_score(params, both) > selection_score(params, lopsided)


@pytest.mark.parametrize(
    ("settings", "cause"), [({"minutes": 0}, "0 minutes"), ({"epsilon": 0.001}, "no image change")]
)
def test_what_cannot_work_is_refused_at_once(bench, settings, cause):
    with pytest.raises(fissure.UserError, match=cause):
        bench.start("harden", settings)
