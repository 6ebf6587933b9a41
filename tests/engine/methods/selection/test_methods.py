import json

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from PIL import Image
from torch import nn

from fissure import resources
from fissure.engine.core.errors import UserError
from fissure.engine.methods.selection import orderings
from fissure.engine.methods.selection.orderings import ORDERINGS
from tests.engine.methods.attacks.harness import Case, grid_images, small_case
from tests.engine.methods.coverage.support import Bench
from tests.support import demo_network, evaluation_rows

QUICK = {"passes": 5, "rate": 0.3}
DEMO = ("--model", resources.DEMO_MODEL, "--arch", "lenet5", "--scale", 1, "--mean", 0, "--std", 1)


@pytest.fixture(scope="module")
def bench(digits_file):
    return Bench(digits_file, training=300)


@pytest.fixture(scope="module")
def compared(bench):
    return bench.run("prioritise-evaluation", trials=6, size=8, **QUICK)


@pytest.mark.parametrize("by", ORDERINGS)
def test_the_set_is_the_input_in_the_order_that_the_evaluation_scores(by, bench, compared, digits):
    with torch.device("meta"):
        run = bench.run("prioritise", by=by, **QUICK)
    assert run["rank"].tolist() == list(range(1, 361))
    assert np.array_equal(compared["source"][np.argsort(compared[f"rank_{by}"])], run["source"])
    assert np.array_equal((run.images.images()[:, 0] * 255).round(), digits[0][run["source"]])
    assert (np.diff(run["ranking_score"]) * (1 if by in ("pd", "pcs") else -1) >= 0).all()
    assert run.summary["apfd"] == compared.summary["orderings"][by]["apfd"]["mistakes"]
    assert run.count(run.block("Mistakes in the short").images) == (~run["correct"][:100]).sum()
    assert by in ("coverage", "random") or run.summary["apfd"] > 0.8


def test_zol_and_fol_are_the_loss_and_the_length_of_its_gradient(bench):
    zol, fol = (bench.run("prioritise", by=by, limit=40) for by in ("zol", "fol"))
    leaf = torch.tensor(fol.images.images(), requires_grad=True)
    logits = demo_network()(leaf).double()
    loss = nn.functional.cross_entropy(logits, torch.tensor(fol["label"]), reduction="none")
    slope = torch.autograd.grad(loss.sum(), leaf)[0].flatten(1).norm(dim=1)
    np.testing.assert_allclose(fol["ranking_score"], slope, rtol=1e-3)
    np.testing.assert_allclose(zol["ranking_score"], np.sort(loss.detach())[::-1], rtol=1e-3)


@pytest.mark.parametrize("by", ["pd", "deepgini", "pcs"])
def test_images_too_confident_to_tell_apart_go_by_their_logits(by):
    layer = nn.Linear(1, 2, bias=False).requires_grad_(False)
    layer.weight.copy_(torch.tensor([[0.0], [200.0]]))
    images = torch.tensor([255, 26, 200, 25, 200, 100]).view(-1, 1, 1, 1) / 255
    outcome = Case(nn.Sequential(nn.Flatten(), layer), images).run("prioritise", by=by)
    assert outcome["source"].tolist() == [3, 1, 5, 2, 4, 0]


def test_an_attack_takes_the_first_seeds_and_fools_more_of_them(bench):
    ranked = bench.run("prioritise")
    first, usual = (bench.run("fgsm", *given, limit=40, epsilon=0.05) for given in ([ranked], []))
    assert np.array_equal(first["source"], ranked["source"][:40])
    assert first["success"].sum() > usual["success"].sum() + 10
    assert not first.says("already changed")
    again = bench.run("prioritise", first, by="fol")
    assert set(again["fol_kind"]) == {"linf"} and "distance" in again.images.columns
    rows = [first["source"].tolist().index(source) for source in again["source"]]
    assert np.array_equal(again.images.images(), first.images.images()[rows])


def test_the_greedy_order_covers_sooner_than_the_sorted_one(bench, monkeypatch):
    def covered(**settings):
        ranked = bench.run("prioritise", by="coverage", limit=100, threshold=0.5, **settings)
        return ranked, bench.run("coverage", ranked, limit=10, threshold=0.5, scaling="means")

    (greedy, by_greedy), (plain, by_plain) = covered(), covered(coverage="ctm")
    assert np.array_equal(greedy["ranking_score"][:10], by_greedy["nc_new"])
    assert np.array_equal(plain["ranking_score"][:10], by_plain["active_neurons"])
    assert by_greedy.summary["nc"] > by_plain.summary["nc"]
    monkeypatch.setattr(orderings, "_MOST_ITEMS", 10_000)
    assert bench.run("prioritise", by="coverage", criterion="kmnc", limit=100).says("neuron in 3")


def test_a_resumed_run_equals_an_unbroken_one(bench, monkeypatch):
    monkeypatch.setattr(orderings, "_STORED_ROWS", 16)
    for method, stop, settings in (
        ("prioritise", 1, {"by": "vro"}),
        ("prioritise-evaluation", 40, {"trials": 2, "size": 12, "candidates": 20}),
    ):
        whole = bench.run(method, limit=40, **settings, **QUICK)
        with torch.device("meta"):
            bench.run(method, limit=40, stop_every=stop, **settings, **QUICK).assert_equals(whole)


def test_reference_images_are_ranked_by_their_surprise_among_the_others(bench, monkeypatch):
    monkeypatch.setattr(bench, "inputs", replace(bench.inputs, seeds="training"))
    ranked = bench.run("prioritise", by="surprise")
    assert ranked["dsa"].min() > 0
    assert bench.run("prioritise", by="coverage", criterion="nbc").says("300 of these very images")
    monkeypatch.undo()
    measured = bench.run("coverage", ranked, sections=1)
    np.testing.assert_allclose(measured["dsa"], ranked["dsa"], rtol=1e-4)


@pytest.mark.parametrize(
    ("labelled", "settings", "count"),
    [
        (True, {}, 90),
        (True, {"calibration": "include"}, 100),
        (False, {"by": "surprise"}, 100),
        (False, {"calibration": "exclude"}, 90),
        (False, {"limit": 95}, 90),
    ],
)
def test_a_list_for_labelling_misses_no_image(labelled, settings, count, digits, tmp_path):
    for number, (pixels, label) in enumerate(zip(digits[0][:100], digits[1], strict=False)):
        (folder := tmp_path / (str(label) * labelled)).mkdir(exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{number:02d}.png")
    run = Bench(tmp_path, training=0).run("prioritise", **settings)
    assert len(set(run["source"])) == run.summary["images"] == count
    assert run.says("are ranked too") == (count == 100) and run["ranking_score"].min() > 0
    assert ("correct" in run.images.columns) == labelled


def test_a_detectors_score_survives_ranking(bench):
    attack = bench.run("fgsm", limit=10)
    detected = bench.run("feature-squeezing", attack, limit=10, knowing_images=0)
    ranked = bench.run("prioritise", detected)
    assert np.array_equal(ranked["score"][np.argsort(ranked["source"])], detected["score"])


@pytest.mark.parametrize("yields", [2, 4])
def test_a_stopped_run_hands_on_no_part_of_a_list(yields, monkeypatch):
    monkeypatch.setattr(orderings, "_STORED_ROWS", 4)
    case = small_case()
    case.advance(run := case.start("prioritise"), yields)
    assert case.project.result(run).sets
    with pytest.raises(UserError, match="resume"):
        case.project.sets_of(run)


def test_the_evaluation_agrees_with_the_patch_attack_and_its_own_curves(bench, compared):
    patched, summary = bench.run("patch", trials=6, size=8), compared.summary
    patched = patched.images.take(np.searchsorted(patched["source"], compared["source"]))
    np.testing.assert_allclose(compared["eff"], np.sort(patched["trial_rate"])[::-1], rtol=1e-6)
    in_order = patched["first_trial"][np.argsort(compared["pd"])]
    place, standing = int(np.flatnonzero(in_order)[0]), summary["orderings"]["pd"]
    assert standing["f_measure"] == {"inputs": place + 1, "patches": 6 * place + in_order[place]}
    assert summary["faults"]["vulnerable"] == np.count_nonzero(in_order)
    assert summary["faults"]["broken"] == (patched["success"] & compared["correct"]).sum()
    assert standing["apfd_interval"]["vulnerable"][0] > 0.5 and summary["fit"]["spearman"] < -0.3
    for line in compared.block("Vulnerable images found").series[:-1]:
        found = compared.count(line.images[30]) / summary["faults"]["vulnerable"]
        assert line.y[30] == pytest.approx(100 * found)


def test_the_intervals_surround_the_figures(compared):
    summary, random = compared.summary, compared.summary["orderings"]["random"]
    for fit in ("fit", "pcs_fit"):
        for key in ("a", "b", "pearson", "spearman"):
            low, high = summary[f"{fit}_interval"][key]
            assert low < summary[fit][key] < high
    for unit, (low, high) in random["f_measure_interval"].items():
        assert low < random["f_measure"][unit] < high < 2 * low


@pytest.mark.parametrize("count", [1, 12])
@pytest.mark.parametrize("wrong", [False, True])
def test_odd_sets_and_a_model_that_hides_its_layers(count, wrong):
    plain = small_case(count, (3, 4, 6), 2)
    case = Case(plain.network, plain.images, (plain.labels + wrong) % 2, capabilities=())
    assert case.run("prioritise").summary["error_rate"] == wrong
    outcome = case.run("prioritise-evaluation", trials=3)
    json.dumps(outcome.summary, allow_nan=False)
    assert list(outcome.summary["orderings"]) == ["pd", "deepgini", "pcs", "zol", "random"]
    assert sum("is left out" in getattr(block, "text", "") for block in outcome.blocks) == 4
    with pytest.raises(UserError, match="needs the model's layers"):
        case.start("prioritise", by="surprise")
    with pytest.raises(UserError, match="does not fit"):
        case.start("prioritise-evaluation", size=5)


def test_when_no_patch_works_it_says_so():
    layer = nn.Linear(9, 2)
    layer.bias.data = torch.tensor([50.0, 0])
    case = Case(nn.Sequential(nn.Flatten(), layer), grid_images(5, (1, 3, 3)))
    outcome = case.run("prioritise-evaluation", by="pd", trials=2)
    assert outcome.summary["orderings"]["pd"]["inc"] == {"inputs": None, "patches": None}
    assert any("none in 5" in getattr(block, "text", "") for block in outcome.blocks)


def test_a_folder_without_labels_from_the_command_line(command, digits, bench, tmp_path):
    (folder := tmp_path / "scans").mkdir()
    for row in evaluation_rows(*digits)[:30]:
        Image.fromarray(digits[0][row]).save(folder / f"{row:02d}.png")
    project, report = ("--project", tmp_path / "p.h5"), tmp_path / "r.html"
    run = command.json("run", "prioritise", *project, *DEMO, "--data", folder)
    assert run["summary"] == {"images": 30, "by": "pd", "first": 30}
    command("export", project[1], run["run"], "--to", tmp_path / "list.csv")
    first = bench.run("prioritise", limit=30)["source"][0]
    assert f"{first:02d}.png" in (tmp_path / "list.csv").read_text().splitlines()[1]
    assert "needs labels" in command("run", "prioritise", *project, "--set", "by=zol").err
    settings = ("--set", "by=pd,surprise,fol", "--set", "trials=3", "--set", "size=12")
    settings += ("--inputs", run["run"], "--limit", 10, "--report", report)
    summary = command.json("run", "prioritise-evaluation", *project, *settings)["summary"]
    assert list(summary["orderings"]) == ["pd", "surprise", "random"]
    assert list(summary["faults"]) == ["vulnerable"] and "FOL is left out" in report.read_text(
        "utf-8"
    )
    assert summary in [shown["summary"] for shown in command.json("show", project[1])["runs"]]
