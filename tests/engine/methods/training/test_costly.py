"""Defaults for a costly model, and what a result says of a ruined one."""

from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from fissure.cli.commands import _forewarning
from fissure.engine.app.export.model import export_model
from fissure.engine.core.progress import finish
from fissure.engine.jobs import runner
from fissure.engine.jobs.params import build
from fissure.engine.methods.defences.pixel_deflection import DeflectionParams
from fissure.engine.methods.training import adversarial, outcome
from fissure.engine.methods.training.evaluation import NEW, ModelScores
from fissure.engine.methods.training.lineage import derived_model
from fissure.engine.methods.training.retrain import retrain
from fissure.engine.models import parts
from fissure.engine.results.blocks import Gist, NextStep, Note
from fissure.engine.results.stats import Rate
from fissure.engine.workflows.audit.timing import ModelSpeed
from fissure.engine.workflows.harden.recipes import make_plan
from fissure.engine.workflows.harden.state import HardenParams
from fissure.engine.workflows.retrain_groups.groups import GroupsParams
from tests.engine.methods.attacks.harness import classifier, linear
from tests.engine.methods.training.bench import BRIEF
from tests.engine.methods.training.test_losses import graph_of
from tests.support import CPU


@pytest.fixture
def as_resnet18(monkeypatch):
    monkeypatch.setattr(parts, "_work_per_image", lambda _: parts._REFERENCE_WORK)


@pytest.mark.parametrize(
    ("method", "key"),
    [
        ("retrain", "attacked"),
        ("adversarial-training", "steps"),
        ("robot", "rounds"),
        ("retrain-groups", "cases"),
    ],
)
def test_a_costly_model_gets_less_unless_the_user_says_otherwise(bench, request, method, key):
    def chosen(**settings):
        return bench.project.run_info(bench.start(method, settings)).params[key]

    usual = chosen()
    request.getfixturevalue("as_resnet18")
    assert chosen() < usual == chosen(**{key: usual})


def test_short_cuts_leave_the_backbone_alone(bench, as_resnet18):
    job = bench.job(bench.start("retrain-groups"))
    params, model = build(GroupsParams, job.run.params), derived_model(job, "test")
    finish(retrain(job, model, params, [], mixup=True))
    pairs = zip(job.model.parameters(), model.parameters(), strict=True)
    assert [not torch.equal(*pair) for pair in pairs if pair[0].ndim > 1] == [0, 0, 0, 1, 1]


def test_a_collapsed_model_is_called_ruined_however_hard_it_is_to_fool(
    bench, monkeypatch, tmp_path
):
    def ruinous(job, model, *given):
        history = yield from learn(job, model, *given)
        model.graph.layers[-1].weight.data.zero_()
        return history

    learn = adversarial.train_adversarially
    monkeypatch.setattr(adversarial, "train_adversarially", ruinous)
    run = bench.run("adversarial-training", BRIEF | {"steps": 1, "attacked": 1})
    gist, step, warning, *_ = bench.project.result(run).blocks
    assert isinstance(gist, Gist) and "ruined" in gist.text
    assert isinstance(step, NextStep) and step.text == "Keep the original."
    assert isinstance(warning, Note) and "Expect little" in warning.text
    made = bench.project.model_of_run(run)
    said = finish(export_model(bench.project, made, tmp_path / "new.safetensors"))
    assert f"Run {run} found that this model is ruined." in said


@pytest.mark.parametrize(
    ("clean", "fresh", "setback"),
    [
        (93, 10, "no-gain"),
        (80, 10, "net-loss"),
        (80, 15, "net-loss"),
        (80, 40, None),
        (93, 11, None),
    ],
)
def test_a_model_that_gained_nothing_or_lost_more_is_no_improvement(clean, fresh, setback):
    def scores(name):
        hits = (clean, fresh) if name == NEW else (94, 10)
        right, robust = (Rate.of(np.arange(100) < count, np.arange(100)) for count in hits)
        return ModelScores(right, None, robust)

    evaluation = SimpleNamespace(scores=scores, clean_run=lambda name: None)
    assert outcome.setback_of(evaluation, NEW) == setback


@pytest.mark.parametrize("method", ["prioritise", "retrain", "distillation", "pixel-deflection"])
def test_a_run_that_is_stopped_early_opens_with_a_sentence(bench, method):
    run = bench.start(method)
    with closing(runner.execute(bench.project, run, CPU, refresh_gap=0)) as work:
        next(progress for progress in work if bench.project.result(run).blocks)
    assert not bench.project.run_info(run).complete
    assert isinstance(bench.project.result(run).blocks[0], Gist)


def test_photos_are_denoised_gently_unless_the_paper_is_followed():
    photos = classifier(nn.Identity(), (3, 96, 96), 2)
    assert DeflectionParams(attacked=1).sized(photos).settled(photos.info).sigma == 0.02
    assert DeflectionParams().settled(photos.info).sigma == 0.04


@pytest.mark.parametrize(
    ("settings", "kind", "levels"),
    [
        ({}, "matching", 1),
        ({"epsilon": 4 / 255}, "matching", 4),
        ({"loss": "pgd"}, "pgd", 4),
        ({"learning_rate": 1e-4}, "pgd", 4),
    ],
)
def test_photos_are_trained_by_matching_at_a_budget_that_they_can_buy(settings, kind, levels):
    photos = classifier(nn.Identity(), (3, 96, 96), 2).info
    params = adversarial.AdversarialParams(**settings).settled(photos)
    assert (params.loss, round(255 * params.epsilon)) == (kind, levels)
    assert params.recipe(photos).relative_rate == (kind == "matching")
    assert params.settled(photos) == params


def test_matching_brings_attacked_scores_nearer_and_leaves_the_head(bench):
    settings = {"loss": "matching", "epsilon": 0.1, "epochs": 2, "learning_rate": 0.02}
    job = bench.job(bench.start("adversarial-training", settings | {"batch_size": 8}))
    params, images = build(adversarial.AdversarialParams, job.run.params), job.imported("training")
    old, new, recipe = job.model, derived_model(job, "test"), params.recipe(job.info)
    given = images, recipe, params.config, params.threat_model
    finish(adversarial.train_adversarially(job, new, *given))
    clean, labels = job.tensors(images)
    leaf = clean.clone().requires_grad_()
    (slope,) = torch.autograd.grad(-old(leaf).gather(1, labels[:, None]).sum(), leaf)
    attacked = (clean + 0.1 * slope.sign()).clamp(0, 1)
    before, after = ((model.logits(attacked) - old.logits(clean)).norm() for model in (old, new))
    assert after < 0.9 * before
    assert torch.equal(new.graph.layers[-1].weight, old.graph.layers[-1].weight)


def test_harden_gives_a_few_photos_to_matching_alone_and_says_what_to_expect():
    photos = graph_of(linear((3, 96, 96), 2), (3, 96, 96), 2)
    speed = ModelSpeed(0.05, 0.1, 1, 0, 20, True)
    plan = make_plan(photos, HardenParams().settled(photos.info), 600, speed, 200)
    assert [one.config.kind for one in plan.candidates] == ["matching"] and "1/255" in plan.forecast


def test_the_command_line_warns_before_it_trains(bench, capsys):
    run = bench.start("adversarial-training")
    work = runner.execute(bench.project, run, CPU, refresh_gap=0)
    with closing(_forewarning(bench.project, run, work)) as steps:
        next(step for step in steps if "Warning: Expect little" in capsys.readouterr().err)
    assert not bench.summary(run)["steps"]


def test_an_original_that_nothing_fools_is_sent_to_a_larger_budget(bench):
    run = bench.run("adversarial-training", BRIEF | {"steps": 1, "attacked": 1, "epsilon": "1/255"})
    _, step, *rest = bench.project.result(run).blocks
    assert step.method == "worst-case" and step.settings["epsilon"] == pytest.approx(4 / 255)
    assert not any("Expect" in block.text for block in rest if isinstance(block, Note))


def test_a_model_that_has_learnt_nothing_is_not_sent_to_an_audit(bench):
    run = bench.run("train", {"epochs": 1, "learning_rate": 0}, limit=2)
    gist, step, *_ = bench.project.result(run).blocks
    assert "commonest class" in gist.text and step.method == "train"
