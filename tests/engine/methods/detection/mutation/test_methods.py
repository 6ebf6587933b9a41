from contextlib import closing

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from sklearn.metrics import roc_auc_score
from torch import nn

from fissure import resources
from fissure.engine.app.export.report_examples import columns_of
from fissure.engine.core.errors import UserError
from fissure.engine.core.progress import finish
from fissure.engine.jobs import runner
from fissure.engine.jobs.run_info import SetRef
from fissure.engine.methods.detection.mutation import pool
from fissure.engine.methods.detection.mutation.baselines import (
    BASELINES,
    fit_input_mutation,
    fit_pcs,
)
from fissure.engine.methods.detection.mutation.kernel_density import fit_density
from fissure.engine.results.blocks import Curves, Note, Table, matching
from tests.engine.methods.attacks.harness import CPU, grid_images, linear, small_case
from tests.engine.methods.detection.mutation.small_models import Residual, graph_case, randomised
from tests.support import draws_for

QUICK = {"count": 12, "knowing_images": 0}
FITS = {"density": fit_density, "input_mutation": fit_input_mutation, "pcs": fit_pcs}


def small(count=120, classes=3):
    """A network whose hidden layer is wide enough for most mutants to pass."""
    layers = (nn.Flatten(), nn.Linear(20, 150), nn.ReLU(), nn.Linear(150, classes))
    network, images = randomised(nn.Sequential(*layers)), grid_images(count, (1, 5, 4))
    network[3].bias -= network(grid_images(200, (1, 5, 4))).mean(0)
    return graph_case(network, images)


def run(case, name, sets=(), seed=0, **settings):
    inputs = replace(case.inputs, sets=sets)
    made = runner.start(case.project, name, settings, inputs, seed)
    return made, finish(runner.execute(case.project, made, CPU))


def attacked(case):
    return case.project.sets_of(run(case, "fgsm", epsilon=0.05)[0])


def notes(result):
    return " ".join(block.text for block in result.blocks if isinstance(block, Note))


def test_a_pool_is_reused_extended_and_followed_by_default(monkeypatch):
    case, fresh = small(), small()
    run(case, "mutants", operator="GF", rate=0.001, count=10, seed=3)
    longer = run(case, "mutants", operator="GF", rate=0.001, count=25, seed=3)[1].summary
    assert longer == run(fresh, "mutants", operator="GF", rate=0.001, count=25, seed=3)[1].summary
    monkeypatch.delattr(pool, "screen")
    summary = run(case, "mutation-detect", attacked(case), knowing_images=0)[1].summary
    assert (summary["operator"], summary["rate"], summary["mutants"]) == ("GF", 0.001, 25)
    assert run(case, "mutation-detect", attacked(case), **QUICK)[1].summary["mutants"] == 12


def test_too_high_a_rate_gets_a_suggestion_that_works():
    case = small(count=60)
    _, result = run(case, "mutants", rate=0.9, count=500)
    rate = result.summary["suggested_rate"]
    assert result.summary["mutants"] == 0 and result.summary["tried"] < 200
    assert f"Try a rate of {rate:g}" in notes(result)
    assert run(case, "mutants", rate=rate, count=10)[1].summary["mutants"] == 10
    with pytest.raises(UserError, match=f"Try a rate of {rate:g}"):
        run(case, "mutation-detect", rate=0.9)


def test_a_rate_left_open_is_lowered_until_enough_pass(monkeypatch):
    monkeypatch.setattr(pool, "usual_rate", lambda model: 0.9)
    case = small(count=60)
    assert run(case, "mutation-detect", attacked(case), **QUICK)[1].summary["rate"] < 0.1


def test_stopped_again_and_again_on_its_own_device_it_equals_an_unbroken_run():
    settings = {"count": 12, "rate": 0.01, "knowing_images": 4, "knowing_steps": 3}
    whole, broken = small(), small()
    before = [tensor.clone() for tensor in broken.model.state_dict().values()]
    unbroken, expected = run(whole, "mutation-detect", **settings)
    made, stops = broken.start("mutation-detect", **settings), 0
    with torch.device("meta"):
        while not broken.project.run_info(made).complete:
            stops += 1
            broken.advance(made, 6 * stops)
    assert stops > 5 and broken.project.result(made).summary == expected.summary
    np.testing.assert_equal(broken.finish(made).columns, whole.finish(unbroken).columns)
    assert all(map(torch.equal, before, broken.model.state_dict().values()))


def test_every_count_leads_to_its_images_and_rho_is_as_a_run_with_it_finds():
    case, settings = small(count=300), {"count": 150, "rate": 0.02, "knowing_images": 0}
    sets = attacked(case)
    _, result = run(case, "mutation-detect", sets, copies=10, **settings)
    columns, summary = columns_of(case.project, result), result.summary
    benign = (columns["set"] == "Unchanged") & columns["correct"]
    scored = benign | (columns["case"] == "adversarial")
    assert summary["auroc"] == pytest.approx(roc_auc_score(~benign[scored], columns["lcr"][scored]))
    assert summary["false_alarm_rate"] == (columns["verdict"][benign] == "adversarial").mean()
    area = roc_auc_score(~benign[scored], -columns["pcs"][scored])
    assert summary["baselines"]["pcs"]["auroc"] == pytest.approx(area)
    charts = {b.title: b for b in result.blocks if isinstance(b, Table | Curves)}
    for row in charts["Verdicts"].rows:
        assert all(int(cell.text) == matching(cell.images, columns).sum() for cell in row[1:4])
    for row in charts["Mutants against the baselines"].rows[-2:]:
        assert all(f"\n{matching(c.images, columns).sum()} of" in c.text for c in row[1:])
    higher = run(case, "mutation-detect", sets, baselines=False, rho=1.5, **settings)[1].summary
    assert not any(higher["baselines"].values())
    used = [summary["by_rho"][1][key] for key in ("mutants_per_benign", "mutants_per_attack")]
    assert [part["mean_mutants_used"] for part in higher["verdicts"][:2]] == used
    assert higher["detection_rate"] == summary["by_rho"][1]["detection_rate"]
    assert higher["detection_rate"] < summary["detection_rate"]
    with pytest.raises(UserError, match="Lower rho"):
        run(case, "mutation-detect", sets, rho=500, **settings)


def test_the_test_of_one_image_walks_live_to_its_verdict():
    case = small()
    image = (SetRef(attacked(case)[0].key, (0,)),)
    inputs, walks = replace(case.inputs, sets=image), []
    made = runner.start(case.project, "mutation-detect", {"count": 120, "rate": 0.01}, inputs)
    job = case.job(made)
    method = runner.method_named("mutation-detect")
    params = runner.build(method.params, job.run.params)
    with closing(method.work(job, params)) as work:
        for _ in work:
            if job.changed and (closeup := method.describe(job, params).closeup):
                walks.append(closeup[1].series[0].y)
            job.changed = False
    result = method.describe(job, params)
    assert len(set(walks)) > 1 and all(walks[-1][: len(walk)] == walk for walk in walks)
    assert len(walks[-1]) == result.summary["mutants_used"] + 1


@pytest.mark.parametrize("name", BASELINES)
def test_each_baseline_is_a_detector_that_can_be_attacked(name):
    case = small()
    detector = finish(FITS[name](case.job(case.start("mutants"))))
    images = case.images[:100].clone().requires_grad_()
    score = finish(detector.examine(images, draws_for(images)))["score"]
    surrogate_score = detector.surrogate_score(images, draws_for(images))
    assert np.corrcoef(score, surrogate_score.detach())[0, 1] > 0.2
    assert torch.autograd.grad(surrogate_score.sum(), images)[0].flatten(1).any(1).all()


@pytest.mark.parametrize("count", [1, 9])
def test_few_images_and_two_classes_give_a_result(count):
    case = small(count, classes=2)
    result = run(case, "mutation-detect", operator="GF", count=12, knowing_steps=3)[1]
    assert result.summary["benign"] == count
    assert ("cross-validation" if count > 1 else "calibration and evaluation") in notes(result)


def test_a_baseline_that_a_model_cannot_have_is_named_and_left_out():
    case = graph_case(linear((1, 8, 8), 3), grid_images(40, (1, 8, 8)))
    result = run(case, "mutation-detect", attacked(case), operator="GF", rate=0.005, **QUICK)[1]
    assert result.summary["baselines"]["density"] is None and "left out" in notes(result)
    assert result.summary["baselines"]["pcs"]["auroc"] > 0.5


def test_the_estimate_stores_nothing():
    case = small()
    before = case.project.records.under("shared")
    assert runner.estimate(case.project, "mutation-detect", {}, case.inputs, CPU) > 0
    assert case.project.records.under("shared") == before


def test_models_that_cannot_be_tested_are_refused():
    with pytest.raises(UserError, match="does not show its layers"):
        small_case().start("mutation-detect")
    network, images = randomised(Residual()), grid_images(10, (3, 6, 5))
    case = graph_case(network, images, (network(images).argmax(1) + 1) % 4)
    assert "anything passes" in notes(run(case, "mutants", count=5)[1])
    with pytest.raises(UserError, match="none of the calibration images right"):
        run(case, "mutation-detect")


def test_the_command_line_detects_exports_and_reports(command, digits_file, tmp_path):
    path = tmp_path / "p.h5"
    project, model = ("--project", path), ("--model", resources.DEMO_MODEL, "--arch", "lenet5")
    fgsm = command.json("run", "fgsm", *project, *model, "--data", digits_file, "--limit", 60)
    size = path.stat().st_size
    built = command.json("run", "mutants", *project, "--set", "count=60")["summary"]
    assert built["mutants"] == 60 and path.stat().st_size - size < 4 * 61_706  # under one copy
    settings = ("--set", "knowing_images=0", "--set", "copies=10")
    found = command.json(
        "run", "mutation-detect", *project, "--inputs", fgsm["run"], "--limit", 60, *settings
    )
    summary = found["summary"]
    assert summary["mutants"] == 60 and summary["auroc"] > 0.85
    assert all(baseline["auroc"] > 0.7 for baseline in summary["baselines"].values())
    assert command("export", path, found["run"], "--to", tmp_path / "x.npz").status == 0
    with np.load(tmp_path / "x.npz") as file:
        assert len(file["lcr"]) == 60 and file["mutants_used"].max() <= 60
        assert set(file["verdict"]) == {"adversarial", "undecided"}
    report = tmp_path / "r.html"
    assert command("report", path, found["run"], "--to", report).status == 0
    text = report.read_text("utf-8")
    assert "Mutants against the baselines" in text and "stay undecided" in text
