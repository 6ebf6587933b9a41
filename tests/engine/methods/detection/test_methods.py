"""The three methods as jobs, on the demo's LeNet-5."""

import json
from contextlib import closing
from itertools import islice

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from scipy import ndimage
from sklearn.metrics import roc_auc_score
from torch import nn

import fissure
from fissure import resources
from fissure.engine.app.export.report_examples import columns_of
from fissure.engine.core.errors import UserError
from fissure.engine.core.progress import finish
from fissure.engine.jobs import runner
from fissure.engine.jobs.context import Job
from fissure.engine.jobs.run_info import SetRef
from fissure.engine.methods.detection.base import fitted_detector
from fissure.engine.results.blocks import Curves, Headline, Note, matching, where
from tests.engine.methods.attacks.harness import Case, grid_images, linear, seeded, small_case
from tests.support import CPU, demo_network, demo_project, draws_for, evaluation_rows, plain

QUICK = {
    "feature-squeezing": {},
    "binary-classifier": {"trained_on": "deepfool"},
    "combined-detect": {"count": 12, "passes": 10},
}
BRIEFLY = {"knowing_images": 3, "knowing_steps": 3}
every_method = pytest.mark.parametrize("name", QUICK)


def ran(project, name, inputs, **settings):
    run = runner.start(project, name, QUICK.get(name, {}) | settings, inputs)
    return run, finish(runner.execute(project, run, CPU))


@pytest.fixture(scope="module")
def attacked(digits_file):
    """Weak FGSM, which leaves benign rows; DeepFool, at the boundary; and confident PGD."""
    project, inputs = demo_project(digits_file, limit=70)
    attacks = {"fgsm": {}, "deepfool": {}, "pgd": {"epsilon": 0.3, "retire": False, "steps": 20}}
    runs = [ran(project, name, inputs, **settings)[0] for name, settings in attacks.items()]
    return project, replace(inputs, sets=tuple(project.sets_of(run)[0] for run in runs))


@pytest.fixture(scope="module")
def squeezed(attacked):
    project, inputs = attacked
    result = ran(project, "feature-squeezing", inputs, knowing_images=12, knowing_steps=45)[1]
    return result, columns_of(project, result)


def test_the_squeezing_score_is_the_papers(squeezed, digits):
    images = digits[0][evaluation_rows(*digits)[:70], None].astype(np.float32) / 255
    views = (images, images.round(), ndimage.median_filter(images, (1, 1, 2, 2)))
    with torch.no_grad():
        own, *others = (demo_network()(torch.from_numpy(view)).softmax(1) for view in views)
    expected = np.max([(own - other).abs().sum(1).numpy() for other in others], 0)
    columns = squeezed[1]
    assert np.allclose(columns["score"][columns["set"] == "Unchanged"], expected, atol=1e-4)


def test_only_successful_attacks_on_right_seeds_count_as_adversarial(squeezed, attacked):
    (result, columns), (project, inputs) = squeezed, attacked
    benign = columns["score"][matching(where(set="Unchanged", correct=True), columns)]
    for ref, figures in zip(inputs.sets, result.summary["sets"], strict=True):
        made = project.stage_images(ref)
        fooled = made["success"] & (made["clean_prediction"] == made.labels)
        scores = columns["score"][columns["set"] == made.name][fooled]
        truth = np.arange(len(scores) + len(benign)) < len(scores)
        assert figures["adversarial"] == fooled.sum()
        assert figures["benign"] == (made["prediction"] == made.labels).sum()
        assert figures["auroc"] == pytest.approx(roc_auc_score(truth, np.r_[scores, benign]))
        assert figures["detection_rate"] == (scores > result.summary["threshold"]).mean()
    assert result.summary["sets"][0]["benign"] > 30 and result.summary["worst_auroc"] > 0.9


def test_every_number_leads_to_its_images(squeezed):
    result, columns = squeezed
    rates = [b for b in result.blocks if isinstance(b, Headline) and b.value.endswith("%")]
    assert len(rates) == 3
    for rate in rates:
        assert matching(rate.images, columns).sum() == int(rate.detail.split()[0])
    for chart in (block for block in result.blocks if isinstance(block, Curves)):
        for series in chart.series:
            size = matching(series.images[0][:2], columns).sum()
            counts = [matching(conditions, columns).sum() for conditions in series.images]
            assert np.allclose(series.y, 100 * np.array(counts) / size)


def test_the_adaptive_attack_does_what_plain_attacks_cannot(squeezed):
    result, columns = squeezed
    plain_pgd, adaptive = (
        columns["score"][matching(where(set=one["name"], case="adversarial"), columns)]
        for one in (result.summary["sets"][2], result.summary["knowing"])
    )
    assert len(adaptive) >= 10 and (adaptive < 1).mean() > 0.25 + (plain_pgd < 1).mean()


def test_the_binary_classifier_learns_from_calibration_images_and_misses_confidence(attacked):
    project, inputs = attacked
    run, result = ran(project, "binary-classifier", inputs, knowing_images=0, examples=38)
    (child,) = (one for one in project.runs() if one.parent == run)
    taught = project.stage_images(project.sets_of(child.id)[0]).source
    assert set(taught) <= set(project.data_info(inputs.data).rows("calibration"))
    _, boundary, confident = (figures["auroc"] for figures in result.summary["sets"])
    assert boundary > 0.95 and confident < 0.6
    assert any("No attacker who knows" in b.text for b in result.blocks if isinstance(b, Note))


def test_sorting_lets_the_binary_classifier_learn_from_few_examples(attacked):
    project, inputs = attacked
    inputs = replace(inputs, sets=inputs.sets[1:2])
    usual, unsorted = (
        ran(project, "binary-classifier", inputs, knowing_images=0, **settings)[1].summary
        for settings in ({}, {"sort_logits": False})
    )
    assert usual["detection_rate"] - usual["false_alarm_rate"] > 0.9
    assert unsorted["detection_rate"] - unsorted["false_alarm_rate"] < 0.8


def test_combined_detection_catches_what_doubt_alone_misses(attacked):
    project, inputs = attacked
    summary = ran(project, "combined-detect", inputs, knowing_images=0)[1].summary
    assert summary["worst_auroc"] > 0.85 and summary["false_alarm_rate"] < 0.2
    assert all(summary["alone"][name]["worst_auroc"] < 0.6 for name in ("lcr", "vro", "pcs"))


@every_method
def test_one_image_gets_a_verdict_and_any_job_gets_the_same_detector(name, attacked):
    project, inputs = attacked
    one = replace(inputs, sets=(SetRef(inputs.sets[1].key, (0,)),))
    result = ran(project, name, one)[1]
    assert result.closeup[0].value == "Looks adversarial" and len(result.sets) == 1
    other = Job(project, project.run_info(inputs.sets[0].key.split("/")[1]), CPU)
    detector, _ = finish(fitted_detector(other, name, QUICK[name]))
    image = other.tensors(project.stage_images(one.sets[0]))[0]
    found = finish(detector.examine(image, other.draws(range(1), "set-1")))
    assert found["score"][0] == result.summary["score"]
    leaf = image.requires_grad_()
    (slope,) = torch.autograd.grad(detector.surrogate_score(leaf, draws_for(leaf)).sum(), leaf)
    assert slope.isfinite().all() and slope.any()


@every_method
def test_a_stopped_run_equals_an_unbroken_one_and_places_its_tensors(name, digits, tmp_path):
    np.savez(tmp_path / "few.npz", images=digits[0][:100], labels=digits[1][:100])
    project, inputs = demo_project(tmp_path / "few.npz", limit=4)
    scratch = project.scratch()
    expected = ran(scratch, name, inputs, **BRIEFLY)[1]
    run, stops = runner.start(project, name, QUICK[name] | BRIEFLY, inputs), 0
    with torch.device("meta"):
        while not project.run_info(run).complete:
            stops += 1
            with closing(runner.execute(project, run, CPU)) as work:
                list(islice(work, 3**stops))
    assert stops > 2 and project.result(run).summary == expected.summary
    assert [one["name"] for one in expected.summary["sets"]] == ["FGSM", "Confident PGD"]


@every_method
@pytest.mark.parametrize("count", [1, 14])
def test_two_classes_in_colour_and_very_few_images(name, count):
    hidden, last = linear((3, 6, 8), 16), nn.Linear(16, 2)
    last.weight.data, last.bias.data = torch.randn(2, 16, generator=seeded()), torch.zeros(2)
    network = nn.Sequential(*hidden, nn.ReLU(), last)
    images = grid_images(count, (3, 6, 8))
    data = fissure.load_data(images, network(images).argmax(1))
    settings = QUICK[name] | BRIEFLY | {"epsilon": 0.2}
    run = fissure.run(name, plain(network), data, **settings)
    summary, blocks = run.summary, run._project.result(run.id).blocks
    assert ("also set the threshold" in str(blocks)) == (count == 1)
    assert ("cross-validation" in str(blocks)) == ("played no part" in str(blocks)) == (count > 1)
    assert summary["benign"] == count and summary["adversarial"]
    json.dumps(summary, allow_nan=False)


def test_a_model_without_gradients_is_scored_on_its_own_mistakes():
    images = grid_images(20, (1, 6, 6))
    network = linear((1, 6, 6), 3)
    labels = network(images).argmax(1)
    labels[:4] = (labels[:4] + 1) % 3
    case = Case(network, images, labels, capabilities=())
    summary = case.run("feature-squeezing").summary
    assert summary["auroc"] is None and summary["wrongly_labelled"]["adversarial"] == 4
    with pytest.raises(UserError, match="gives no gradients"):
        case.start("binary-classifier")


def test_a_model_that_is_never_right_is_refused():
    case = small_case()
    with pytest.raises(UserError, match="none of the calibration images"):
        Case(case.network, case.images, (case.labels + 1) % 5).run("feature-squeezing")


def test_from_the_command_line(command, digits_file, tmp_path):
    project, report = tmp_path / "p.h5", tmp_path / "report.html"
    given = ("--project", project, "--limit", 20)
    attack = command.json(
        "run", "deepfool", *given, "--model", resources.DEMO_MODEL, "--data", digits_file
    )
    settings = ("--set", "knowing_images=2", "--set", "knowing_steps=3", "--report", report)
    run = command.json("run", "feature-squeezing", *given, "--inputs", attack["run"], *settings)
    assert run["summary"]["auroc"] > 0.9 and "Knowing attacker" in report.read_text("utf-8")
    assert command.json("show", project)["runs"][-1]["summary"] == run["summary"]
    assert command("export", project, run["run"], "--to", tmp_path / "out.npz").status == 0
    with np.load(tmp_path / "out.npz") as exported:
        assert len(exported["score"]) == len(exported["flagged"]) == 20
