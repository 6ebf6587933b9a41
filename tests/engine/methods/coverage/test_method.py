import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from torch import nn

from fissure import resources
from fissure.engine.core.errors import UserError
from fissure.engine.methods.coverage import method as coverage
from tests.engine.methods.attacks.harness import grid_images, small_case
from tests.engine.methods.coverage.support import Bench, graph_case, hooked, training_digits
from tests.support import demo_network


@pytest.fixture(scope="module")
def bench(digits_file):
    return Bench(digits_file)


@pytest.fixture(scope="module")
def whole(bench):
    return bench.run("coverage", sections=10)


@torch.no_grad()
def plainly(pixels):
    logits, maps = hooked(demo_network(), torch.tensor(pixels[:, None] / 255).float())
    means = torch.cat([m.reshape(*m.shape[:2], -1).mean(2) for m in maps], 1)
    return means.numpy(), maps[-1].numpy(), logits.argmax(1).numpy()


def test_the_figures_are_those_of_plain_pytorch_on_the_training_images(whole, digits):
    usual, usual_hidden, usual_answers = plainly(training_digits(600)[0])
    values, hidden, answers = plainly(digits[0][whole["source"]])
    above, below = (values > usual.max(0)).any(0), (values < usual.min(0)).any(0)
    assert whole.summary["snac"] == above.mean() > 0
    assert whole.summary["nbc"] == (above.sum() + below.sum()) / 452
    assert whole.summary["reference"] == {"role": "training", "images": 600}
    own = usual_hidden[usual_answers == answers[0]]
    nearest = own[[cdist(hidden[:1], own).argmin()]]
    gap = cdist(nearest, usual_hidden[usual_answers != answers[0]]).min()
    assert whole["dsa"][0] == pytest.approx(cdist(hidden[:1], own).min() / gap, rel=1e-4)


def test_growth_ends_at_the_summary_and_passes_through_that_of_fewer_images(bench, whole):
    fewer = bench.run("coverage", limit=90, sections=10)
    for line in whole.block("Growth").series:
        name = line.name.lower()
        assert line.y[-1] == pytest.approx(100 * whole.summary[name])
        assert line.y[line.x.index(90)] == pytest.approx(100 * fewer.summary[name])
        assert whole.count(line.images[line.x.index(90)]) == 90


def test_attacked_images_are_more_surprising_and_cover_something_new(bench):
    attack = bench.run("fgsm", limit=60, epsilon=0.3)
    run = bench.run("coverage", attack, attack)
    unchanged, attacked, again = run.summary["sets"]
    assert unchanged["images"] == attacked["images"] == 60 and run.summary["nc"] == attacked["nc"]
    assert attacked["dsa"] > 1.5 * unchanged["dsa"] and attacked["lsa"] > unchanged["lsa"]
    assert 0 < attacked["beyond_unchanged"]["kmnc"] < attacked["covered"]["kmnc"]
    assert not any(unchanged["beyond_unchanged"].values())
    assert again == attacked | {"name": attacked["name"] + " (2)"}
    assert np.array_equal(run.images.images(), attack.images.images())


def test_a_resumed_run_equals_an_unbroken_one_and_makes_no_stray_tensor(digits_file, whole):
    fresh = Bench(digits_file)
    with torch.device("meta"):
        fresh.run("coverage", stop_every=1, sections=10).assert_equals(whole)


def test_a_stopped_run_describes_what_it_has(monkeypatch):
    monkeypatch.setattr(coverage, "_CHECKPOINT_IMAGES", 1)
    network = nn.Sequential(nn.Flatten(), nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 2))
    case = graph_case(network, grid_images(700, (1, 2, 3)))
    run = case.start("coverage")
    case.advance(run, 13)
    assert 0 < case.project.result(run).summary["images"] < 630


@pytest.mark.parametrize("count", [1, 60, 120])
def test_without_training_images_it_says_what_it_used(count):
    torch.manual_seed(1)  # with 0, the neurons are dead on most images, and DSA is rightly 0
    network = nn.Sequential(nn.Conv2d(1, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(6, 1))
    images = grid_images(count, (1, 2, 3))
    network[-1].bias.data -= network(images).mean().item()  # DSA needs answers of both classes
    case = graph_case(network, images, torch.arange(count) % 2)
    outcome = case.run("coverage")
    (warning,) = (b.text for b in outcome.blocks if "no training images" in getattr(b, "text", ""))
    assert ("also the evaluation images" in warning) == (count < 100)
    assert outcome.summary["reference"] == {
        "role": "calibration",
        "images": 12 if count > 100 else count,
    }
    assert outcome["lsa"].isfinite().all() and (outcome.summary["dsa"] > 0) == (count > 1)


def test_lsas_range_holds_most_images_even_with_a_dozen_to_calibrate_on(digits, tmp_path):
    np.savez(tmp_path / "few.npz", images=digits[0][:120], labels=digits[1][:120])
    run = Bench(tmp_path / "few.npz", training=0).run("coverage", sections=1)
    low, high = run.summary["lsa_range"]
    assert ((low <= run["lsa"]) & (run["lsa"] < high)).mean() > 0.8


def test_a_convolutional_network_that_never_reaches_the_threshold_is_told_the_remedy():
    network = nn.Sequential(nn.Conv2d(1, 2, 1, bias=False), nn.ReLU(), nn.Conv2d(2, 2, 8))
    network[0].weight.data = torch.tensor([1, 0.5]).view(2, 1, 1, 1)
    case = graph_case(network.append(nn.Flatten()), grid_images(4, (1, 8, 8)))
    for scaling, share in (("map", 0), ("means", 0.5)):
        outcome = case.run("coverage", scaling=scaling)
        assert outcome.summary["nc"] == share
        assert any("NC scaling" in getattr(b, "text", "") for b in outcome.blocks) == (not share)


def test_a_model_that_hides_its_layers_is_refused():
    with pytest.raises(UserError, match="does not show its layers"):
        small_case().start("coverage")


def test_from_the_command_line(command, digits_file, tmp_path):
    project, report = tmp_path / "p.h5", tmp_path / "r.html"
    given = ("--project", project, "--model", resources.DEMO_MODEL, "--data", digits_file)
    given += ("--arch", "lenet5", "--scale", 1, "--mean", 0, "--std", 1, "--limit", 30)
    run = command.json("run", "coverage", *given, "--set", "top=3", "--report", report)
    assert run["summary"]["covered"]["tknc"] >= 12 and "Neurons switched on" in report.read_text(
        "utf-8"
    )
    assert command.json("show", project)["runs"][-1]["summary"] == run["summary"]
    command("export", project, run["run"], "--to", tmp_path / "x.npz")
    with np.load(tmp_path / "x.npz") as file:
        assert file["nc_new"].sum() == run["summary"]["covered"]["nc"]
