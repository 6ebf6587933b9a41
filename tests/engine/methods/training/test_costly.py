"""Defaults for a costly model, and what a result says of a ruined one."""

import pytest
import torch

from fissure.engine.core.progress import finish
from fissure.engine.jobs.params import build
from fissure.engine.methods.training import adversarial
from fissure.engine.methods.training.lineage import derived_model
from fissure.engine.methods.training.retrain import retrain
from fissure.engine.models import parts
from fissure.engine.results.blocks import Gist, NextStep, Note
from fissure.engine.workflows.retrain_groups.groups import GroupsParams
from tests.engine.methods.training.bench import BRIEF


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


def test_a_collapsed_model_is_called_ruined_however_hard_it_is_to_fool(bench, monkeypatch):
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
