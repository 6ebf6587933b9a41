import time
from contextlib import closing
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import torch

import fissure
from fissure import resources
from fissure.engine.core.progress import finish
from fissure.engine.core.wording import aligned_percent
from fissure.engine.jobs import runner
from fissure.engine.jobs.review_marks import set_mark
from fissure.engine.jobs.run_info import SetRef
from fissure.engine.methods.training.datasets import left_out_notes, usable_for_training
from fissure.engine.methods.training.evaluation import ModelScores
from fissure.engine.methods.training.lineage import derived_model
from fissure.engine.methods.training.report import transfer_warning
from fissure.engine.methods.training.retrain import RetrainParams, retrain
from fissure.engine.models.architectures import ARCHITECTURES
from fissure.engine.results.blocks import Headline, Note, Table, matching
from fissure.engine.results.stats import Rate
from tests.engine.methods.training.bench import BRIEF, Bench, accuracy, assert_same_weights
from tests.support import CPU, demo_network, plain

WIDE = BRIEF | {"epsilon": 0.3}
SHAPE = (3, 12, 16)


def test_the_three_numbers_are_what_the_new_model_scores_on_the_images_they_lead_to(digits):
    bench = Bench.of_digits(digits, slice(20), slice(200, 400))
    settings = WIDE | {"attacked": 20, "epochs": 4, "keep": "last"}
    run = bench.run("retrain", settings, sets=[bench.cases()])
    result, model = bench.project.result(run), bench.model(run)
    sets = [(one.name, bench.project.stage_images(SetRef(one.key))) for one in result.sets]
    original = bench.project.load_model(bench.inputs.model)
    headlines = [block for block in result.blocks if isinstance(block, Headline)]
    keys = ("robust_accuracy", "clean_accuracy", "transfer_accuracy")
    for headline, key in zip(headlines, keys, strict=True):
        named = {"source": np.arange(len(sets)), "set": np.array([name for name, _ in sets])}
        own = [sets[place][1] for place in np.flatnonzero(matching(headline.images, named))]
        right = sum(accuracy(model, images) * len(images) for images in own)
        assert right / sum(map(len, own)) == pytest.approx(result.summary[key])
    assert [accuracy(original, images) for images in own] == [0, 0]
    assert result.summary["transfer_accuracy"] > 0.2 > result.summary["robust_accuracy"]
    assert any("Do not read" in block.text for block in result.blocks if isinstance(block, Note))
    assert (model.info.parent, result.summary["cases"]) == (bench.inputs.model, 200)
    assert all(map(torch.equal, original.parameters(), demo_network().parameters()))


@pytest.mark.parametrize(
    ("settings", "images"),
    [({}, 48 + 16), ({"schedule": "short"}, 48 + 32), ({"repeats": 3}, 48 + 48)],
)
def test_the_schedule_says_how_often_each_case_is_shown(digits, settings, images):
    bench = Bench.of_digits(digits)
    run = bench.run("retrain", WIDE | {"attacked": 1} | settings, sets=[bench.cases(limit=16)])
    assert (bench.summary(run)["steps"], bench.summary(run)["cases"]) == (images // 16, 16)


def test_transfer_is_not_warned_of_where_it_agrees_with_the_fresh_attack():
    assert not transfer_warning(ModelScores(None, Rate(95, 100, 100), Rate(90, 100, 100)))


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("retrain", {"mixup": True}),
        ("adversarial-training", {"steps": 2}),
        ("adversarial-training", {"steps": 2, "loss": "trades", "norm": "l2", "epsilon": 5}),
    ],
)
def test_stops_change_nothing_and_no_tensor_is_made_without_a_device(bench, method, settings):
    sets = [bench.cases()] if method == "retrain" else []
    settings = WIDE | {"epochs": 2, "attacked": 2} | settings
    with torch.device("meta"):
        unbroken = bench.run(method, settings, sets=sets)
    broken = bench.run_in_fits(method, settings, sets=sets)
    assert_same_weights(bench.model(broken), bench.model(unbroken))
    assert bench.project.result(broken).blocks == bench.project.result(unbroken).blocks


@pytest.mark.parametrize("method", ["retrain", "retrain-groups"])
@pytest.mark.parametrize("seeds", ["evaluation", "calibration"])
def test_cases_from_held_out_images_are_refused_through_any_number_of_runs(digits, method, seeds):
    bench = Bench.of_digits(digits, slice(100))
    scored_again = bench.run("accuracy", sets=[bench.cases(seeds, limit=3)])
    with pytest.raises(fissure.UserError, match=f"from {seeds} images.*--seeds training"):
        bench.start(method, BRIEF, sets=[scored_again])
    assert bench.project.ids("runs")[-1] == scored_again


def test_marked_images_are_not_learned_from(bench):
    (ref,) = bench.project.sets_of(bench.cases())
    job, cases = bench.job(), bench.project.stage_images(ref)
    set_mark(bench.project, ref.key, 1, cases, "changed")
    set_mark(bench.project, ref.key, 2, cases, "mislabelled")
    for images, marked in ((cases, {1, 2}), (job.imported("training"), {2})):
        assert set(images.source) - set(finish(usable_for_training(job, images)).source) == marked
    assert "2 of FGSM" in left_out_notes(job)[0].text


@pytest.mark.parametrize(
    ("method", "longer"),
    [
        ("retrain", {"mixup": True, "epochs": 100}),
        ("retrain-groups", {"epochs": 100}),
        ("adversarial-training", {"steps": 500}),
        ("robot", {"rounds": 50, "strategy": "all"}),
        ("harden", {"epochs": 1000}),
    ],
)
def test_the_estimate_grows_with_the_work(bench, monkeypatch, method, longer):
    monkeypatch.setattr(time, "perf_counter", count(step=2).__next__)
    settings = {"epochs": 1} | ({"minutes": 10_000} if method == "harden" else {})
    settings |= {"generator": "fgsm", "rounds": 1} if method == "robot" else {}
    short, long = (
        runner.estimate(bench.project, method, settings | more, bench.inputs, CPU)
        for more in ({}, longer)
    )
    assert 0 < short < long / 2 and not bench.project.ids("runs")


def test_copies_of_evaluation_images_are_left_out_with_their_cases(digits):
    bench = Bench.of_digits(digits, slice(12), slice(8, 40))
    run = bench.run("retrain", WIDE | {"batch_size": 2}, sets=[bench.cases()], limit=5)
    assert (bench.summary(run)["cases"], bench.summary(run)["steps"]) == (28, 28)
    assert "calibration images (4) were left out" in str(bench.project.result(run).blocks)
    with pytest.raises(fissure.UserError, match="every one of its source images"):
        Bench.of_digits(digits, slice(12), slice(8)).run("retrain", BRIEF)


def test_a_diverged_run_fails_and_leaves_one_sound_model_however_often_it_is_resumed(bench):
    run = bench.start("retrain", BRIEF | {"learning_rate": 100})
    for _ in range(2):
        with pytest.raises(fissure.UserError, match="last good weights"):
            bench.finish(run)
    assert len(bench.project.ids("models")) == 2 and bench.summary(run)["diverged"]
    assert accuracy(bench.model(run), bench.job(run).seeds) > 0.9


def noise(shape, count, seed):
    channels, height, width = shape
    pixels = np.random.default_rng(seed).integers(256, size=(count, height, width, channels))
    return pixels.astype(np.uint8), np.arange(count) % 2


def imported(kind, folder):
    if kind == "keras":
        releases = Path(__file__).parents[2] / "importers" / "keras" / "releases"
        return fissure.load_model(releases / "2-sequential.h5", scale=1, mean=0, std=1)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        module = (
            ARCHITECTURES["resnet20" if kind == "resnet20" else "lenet5"].build(SHAPE, 2).eval()
        )
    if kind == "resnet20":
        return plain(module)
    torch.onnx.export(module, torch.zeros(1, *SHAPE), folder / "m.onnx", dynamo=False)
    return fissure.load_model(folder / "m.onnx", scale=1, mean=0, std=1)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("kind", ["resnet20", "onnx", "keras"])
def test_every_weight_of_an_imported_graph_learns(kind, tmp_path):
    shape = (3, 12, 11) if kind == "keras" else SHAPE
    bench = Bench(imported(kind, tmp_path), noise(shape, 2, 0), noise(shape, 8, 1))
    job, params = bench.job(), RetrainParams(epochs=1, epsilon=1)
    finish(retrain(job, model := derived_model(job, "test"), params, [], mixup=True))
    pairs = zip(job.model.parameters(), model.parameters(), strict=True)
    assert not any(torch.equal(old, new) for old, new in pairs if old.ndim > 1)


def test_adversarial_training_withstands_what_plain_training_does_not():
    """One pixel tells the class for sure. So do all the others together, by less than ε."""

    def images(count, seed):
        labels = np.arange(count) % 2
        pixels = np.random.default_rng(seed).integers(120, 126, (count, 8, 8, 1))
        pixels += 10 * labels[:, None, None, None]
        pixels[:, 0, 0, 0] = 255 * labels
        return pixels.astype(np.uint8), labels

    network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 2))
    network[1].weight.data = torch.tensor([[-0.5], [0.5]]).repeat(1, 64)
    network[1].bias.data = torch.tensor([16.0, -16.0])
    bench = Bench(plain(network), images(10, 0), images(640, 1))
    settings = BRIEF | {"epochs": 8, "batch_size": 32, "learning_rate": 0.1, "epsilon": 0.1}
    runs = [("retrain", {}), *(("adversarial-training", {"loss": x}) for x in ("pgd", "trades"))]
    found = [bench.summary(bench.run(method, settings | more)) for method, more in runs]
    assert [summary["robust_accuracy"] for summary in found] == [0, 1, 1]


def test_groups_have_one_size_a_control_and_a_model_each(bench):
    sets = [bench.cases(limit=10), bench.cases(limit=20), bench.cases(epsilon=0.004, limit=5)]
    settings = WIDE | {"transfer_attacks": "deepfool"}
    run = bench.run_in_fits("retrain-groups", settings, sets=sets)
    summary, seeds = bench.summary(run), bench.job(run).imported("evaluation")
    fooled = bench.project.stage_images(bench.project.sets_of(sets[0])[0])["success"]
    assert summary["cases"] == fooled.sum() and list(summary["too_few"].values()) == [0]
    assert len({group["group"] for group in summary["groups"]}) == 3
    assert summary["groups"][0]["group"] == "Clean control"
    assert summary["model"] in {group["model"] for group in summary["groups"]}
    for group in summary["groups"]:
        now = accuracy(bench.project.load_model(group["model"]), seeds)
        assert group["accuracy_gain"] == pytest.approx(now - summary["original"]["clean_accuracy"])
        assert group["calibration_rate"] == group["calibration_rates"]["deepfool"]


def test_groups_are_made_from_training_seeds(bench):
    settings = WIDE | {"groups": "LH,deepfool", "cases": 2, "transfer_attacks": "deepfool"}
    summary = bench.summary(bench.run("retrain-groups", settings))
    titles = {group["group"] for group in summary["groups"]} | set(summary["too_few"])
    assert titles == {"Clean control", "LH", "DeepFool"}
    made = [run for run in bench.project.runs() if run.method == "kuk-gradient"]
    assert [run.inputs.seeds for run in made] == ["training"]


def test_figures_are_shown_while_the_groups_are_made(bench):
    settings = WIDE | {"groups": "deepfool,cw", "cases": 4, "transfer_attacks": "deepfool"}
    run, shown = bench.start("retrain-groups", settings), {}
    with closing(runner.execute(bench.project, run, CPU)) as work:
        while Table not in shown:
            next(work)
            shown = {type(one): one for one in runner.as_it_stands(bench.project, run).blocks}
    job = bench.job(run)
    assert bench.project.ids("models") == [bench.inputs.model]
    assert shown[Headline].value == aligned_percent(accuracy(job.model, job.imported("evaluation")))
    (made,) = (one.id for one in bench.project.runs() if one.method == "deepfool")
    cases = bench.project.stage_images(bench.project.sets_of(made)[0])
    fooled = round((1 - accuracy(job.model, cases)) * len(cases))
    fooled -= (cases["clean_prediction"] != cases.labels).sum()
    assert [[cell.text for cell in row] for row in shown[Table].rows] == [["DeepFool", str(fooled)]]


def test_the_command_line_retrains_reopens_and_reports(command, digits, tmp_path):
    for name, rows in (("test", slice(8)), ("train", slice(200, 232))):
        np.savez(tmp_path / name, images=digits[0][rows], labels=digits[1][rows])
    project = ("--project", tmp_path / "p.h5")
    files = ("--data", tmp_path / "test.npz", "--train-data", tmp_path / "train.npz")
    cases = command.json(
        "run", "fgsm", *project, "--model", resources.DEMO_MODEL, *files, "--seeds", "training"
    )
    settings = [word for key, value in WIDE.items() for word in ("--set", f"{key}={value}")]
    made = command.json("run", "retrain", *project, "--inputs", cases["run"], *settings)
    scored = command.json("run", "accuracy", *project, "--model", f"run:{made['run']}")
    assert scored["summary"]["accuracy"] == made["summary"]["clean_accuracy"]
    assert command("report", project[1], made["run"], "--to", tmp_path / "r.html").status == 0
    assert "Transfer only, not robustness" in (tmp_path / "r.html").read_text(encoding="utf-8")
