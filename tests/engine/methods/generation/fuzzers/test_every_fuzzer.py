"""What every fuzzer must do, whatever guides it."""

from contextlib import closing
from itertools import islice

import numpy as np
import pytest
import torch
from torch import nn

from fissure import resources
from fissure.engine.jobs import runner
from fissure.engine.jobs.run_info import SetRef
from fissure.engine.methods.generation.fuzzers.findings import UniqueFindings
from fissure.engine.methods.generation.fuzzers.state import Queues
from fissure.engine.models.classifier import Classifier
from fissure.engine.results.blocks import Curves, Note, matching
from tests.engine.methods.attacks.harness import Case, grid_images, linear, small_case
from tests.engine.methods.generation.fuzzers.support import FUZZERS, FuzzerBench, every_fuzzer
from tests.support import CPU, demo_network, demo_project

EFFORT = {name: {"steps": 45} for name in FUZZERS} | {"tensorfuzz": {"steps": 400, "epsilon": 0.5}}
FORMS = [(name, {}) for name in FUZZERS] + [("dlfuzz", {"form": "original"})]
BRIEF = {
    "deephunter": {"mutants": 4, "sections": 20},
    "tensorfuzz": {"mutants": 4, "epsilon": 0.3},
    "adapt": {"population": 4},
}


def notes(outcome):
    return " ".join(block.text for block in outcome.result.blocks if isinstance(block, Note))


@every_fuzzer
def test_findings_are_real_and_keep_to_the_rule(lenet, name):
    outcome = lenet.run(name, findings_per_seed=3, **EFFORT[name])
    images, columns, summary = outcome.images, outcome.columns, outcome.summary
    clean, network = lenet.originals(outcome), demo_network()
    with torch.no_grad():
        saved = (images * 255).round().byte() / 255
        after = torch.cat([network(image[None]) for image in saved]).argmax(1).numpy()
        assert (network(clean).argmax(1).numpy() == columns["label"]).all()
    assert torch.equal(saved, images) and columns["success"].all()
    assert (after == columns["prediction"]).all() and (after != columns["label"]).all()

    change = (images - clean).flatten(1)
    relative = change.norm(dim=1) / clean.flatten(1).norm(dim=1)
    assert np.allclose(columns["relative_distance"], relative, atol=1e-5)
    if name == "tensorfuzz":
        assert np.allclose(columns["distance"], change.abs().amax(1), atol=1e-6)
        assert change.abs().max() <= 0.5
    elif name == "deephunter":
        moved = np.isin(columns["transformation"], ["shift", "scale", "shear", "rotation"])
        assert (columns["geometric"] == moved).all() and "no ε-ball" in notes(outcome)
    else:
        assert np.allclose(columns["distance"], change.norm(dim=1), atol=1e-5)
        assert relative.max() < 0.5

    counts = np.unique(columns["source"], return_counts=True)[1]
    assert summary["seeds_broken"] == len(counts) == columns["first_finding"].sum()
    assert counts.max() <= 3 and summary["findings"] >= summary["kept"] == len(images)
    assert summary["tried"] <= summary["seeds"] * EFFORT[name]["steps"]
    broken, findings, _ = (block for block in outcome.result.blocks if isinstance(block, Curves))
    line = broken.series[0]
    assert [matching(where, columns).sum() for where in line.images] == list(line.y)
    assert findings.series[0].y[-1] == summary["findings"]


@pytest.mark.parametrize(("name", "form"), FORMS)
def test_a_run_stopped_again_and_again_equals_an_unbroken_one(small, name, form, monkeypatch):
    monkeypatch.setattr(Classifier, "pool_unit", 16)  # several groups
    rig, settings = small.using(limit=9), {"steps": 11, **BRIEF.get(name, {}), **form}
    expected = rig.run(name, **settings)
    run, stops = rig.start(name, **settings), 0
    while not rig.project.run_info(run).complete:
        rig.advance(run, 7 + 2 * stops)  # growing, since a turn that is stopped is taken again
        stops += 1
    assert stops > 1 and expected.summary["findings"]
    assert rig.finish(run).same_as(expected)


@pytest.mark.parametrize(("name", "form"), FORMS)
def test_tensors_are_on_the_jobs_device_and_gradients_may_be_off(small, name, form):
    rig, settings = small.using(limit=6), {"steps": 12, **BRIEF.get(name, {}), **form}
    expected = rig.run(name, **settings)
    with torch.device("meta"), torch.no_grad():
        run = rig.start(name, **settings)
        rig.advance(run, 9)
        assert rig.finish(run).same_as(expected)


@every_fuzzer
def test_epsilon_is_a_further_limit(small, name):
    outcome = small.run(name, steps=21, epsilon="16/255", norm="linf")
    assert (outcome.images - small.originals(outcome)).abs().max() <= 16 / 255 + 1e-6
    assert not outcome.columns.get("geometric", np.zeros(1)).any()
    assert small.run(name, steps=3, epsilon=0).summary["findings"] == 0


def test_a_time_limit_ends_the_search_and_says_how_far_it_got(lenet, monkeypatch):
    ticks = iter(range(10**6))
    monkeypatch.setattr("fissure.engine.jobs.runner.time.perf_counter", lambda: next(ticks) / 100)
    outcome = lenet.using(limit=None).run("tensorfuzz", seconds=0.3)
    assert 0 < outcome.summary["seeds"] < outcome.summary["not_reached"]
    assert "The time ran out" in notes(outcome)
    # With time to spare, every seed gets more than its least share.
    outcome = lenet.using(limit=4).run("tensorfuzz", seconds=0.5)
    assert outcome.summary["not_reached"] == 0 and outcome.summary["tried"] > 4 * 200


@pytest.mark.parametrize("name", ["fol-fuzz", "tensorfuzz"])
def test_seeds_that_are_all_wrong_give_a_result(name):
    right = small_case()
    case = Case(right.network, right.images, (right.labels + 1) % 5)
    outcome = FuzzerBench(case.project, case.inputs).run(name, steps=3)
    assert outcome.summary["seeds"] == outcome.summary["kept"] == 0 < outcome.summary["images"]
    assert "nothing to search for" in notes(outcome)


def test_a_gradient_that_is_not_finite_is_reported():
    class Root(nn.Module):
        def forward(self, images):
            return images.sqrt()

    images = grid_images(8, (1, 6, 6))
    images[..., 0] = 0
    case = Case(nn.Sequential(Root(), linear((1, 6, 6), 5)), images)
    outcome = FuzzerBench(case.project, case.inputs).run("fol-fuzz", steps=9)
    assert outcome.summary["bad_gradients"] and outcome.images.isfinite().all()


def test_running_out_of_memory_halves_the_batch():
    class Cramped(nn.Module):
        def forward(self, images):
            if len(images) > 30:
                raise torch.OutOfMemoryError
            return images

    cases = small_case(), Case(nn.Sequential(Cramped(), linear((3, 6, 6), 5)), small_case().images)
    roomy, cramped = (FuzzerBench(c.project, c.inputs).run("tensorfuzz", steps=100) for c in cases)
    assert cramped.summary == roomy.summary and roomy.summary["findings"]


def test_the_same_image_is_one_finding_and_only_the_first_few_are_kept():
    def found(rows, values):
        return {"row": np.array(rows), "images": np.array(values, np.float32)[:, None]}

    unique = UniqueFindings(seeds=2, most=2)
    assert unique.keep_new(found([0, 0, 1], [1, 1, 1]))["row"].tolist() == [0, 1]
    saved, unique = unique.saved(), UniqueFindings(seeds=2, most=2)
    unique.restore(saved)
    later = unique.keep_new(found([0, 0, 0], [1, 2, 3]))
    assert later["images"].tolist() == [[2]] and not later["first_finding"].any()
    assert unique.counts.tolist() == [3, 1]


def test_queues_are_first_in_first_out_and_bounded():
    queues, row = Queues(torch.zeros(2, 1)), torch.tensor([1])
    for value in range(Queues.CAPACITY + 5):
        queues.push(row, torch.tensor([[float(value)]]))
        if value == 3:
            queues.pop(row)
    taken = []
    while queues.size[1]:
        taken.append(int(queues.oldest(row)))
        queues.pop(row)
    assert taken == list(range(1, Queues.CAPACITY + 1))


@pytest.mark.parametrize("name", ["fol-fuzz", "deephunter", "tensorfuzz", "adapt"])
def test_a_checkpoint_survives_closing_the_project(digits_file, lenet, tmp_path, name):
    settings = {"steps": 12, **BRIEF.get(name, {})}
    project, inputs = demo_project(digits_file, tmp_path / "p.h5", limit=12)
    run = FuzzerBench(project, inputs).start(name, **settings)
    with closing(runner.execute(project, run, CPU)) as work:
        searching = (step for step in work if step.note.endswith("found"))
        assert len(list(islice(searching, 7))) == 7
    project.file.close()
    project = type(project).open(tmp_path / "p.h5")
    assert not project.run_info(run).complete
    assert FuzzerBench(project, inputs).finish(run).same_as(lenet.run(name, **settings))
    project.file.close()


def test_a_seed_that_is_too_flat_comes_with_advice(lenet):
    outcome = lenet.using(limit=1).run("fol-fuzz", step_rule="raw")
    assert (outcome.summary["skipped"], outcome.summary["tried"]) == (1, 0)
    assert "no sign of robustness" in outcome.result.closeup[1].text and not outcome.result.sets


def test_one_image_gets_a_closeup(lenet):
    outcome = lenet.using(limit=1).run("dlfuzz", steps=20, form="original")
    assert outcome.summary["seeds_broken"] == 1 and len(outcome.result.closeup) == 2
    again = lenet.using(sets=(SetRef(outcome.result.sets[0].key),)).run("adapt", steps=3)
    assert again.summary["seeds"] == 0 and "already changed" in notes(again)


def test_command_line_from_fuzzing_to_export_and_report(command, digits_file, tmp_path):
    project = ("--project", tmp_path / "p.h5")
    subject = ("--model", resources.DEMO_MODEL, "--data", digits_file, "--limit", 8)
    fuzzed = command.json("run", "deepxplore", *project, *subject, "--set", "steps=15")
    command("export", tmp_path / "p.h5", fuzzed["run"], "--to", tmp_path / "found.npz")
    with np.load(tmp_path / "found.npz") as file:
        assert len(file["images"]) == fuzzed["summary"]["kept"] > 0
        assert {"clean_prediction", "prediction", "success", "distance", "source"} <= set(file)
    settings = ("--set", "generators=fgsm", "--set", "rate=0.3", "--set", "passes=5")
    given = ("--inputs", fuzzed["run"], "--limit", 8, "--report", tmp_path / "r.html")
    compared = command.json("run", "compare-generators", *project, *settings, *given)
    _, earlier = compared["summary"]["generators"]
    for key in ("seeds", "seeds_broken"):
        assert earlier[key] == fuzzed["summary"][key]
    assert "Set 1: DeepXplore" in (tmp_path / "r.html").read_text(encoding="utf-8")
    assert "8/255" in command.refused("run", "tensorfuzz", *project, "--set", "epsilon=8")


@every_fuzzer
def test_the_estimate_is_the_time_limit_or_comes_from_a_trial(small, name):
    def estimate(**settings):
        return runner.estimate(small.project, name, settings, small.inputs, CPU)

    assert estimate(seconds=7) == 7 and estimate() > 0
