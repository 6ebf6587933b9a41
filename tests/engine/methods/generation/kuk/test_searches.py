"""Both searches as real jobs. Their claims are checked with plain PyTorch."""

import json
from contextlib import closing

import numpy as np
import pytest
import torch
from torch import nn

import fissure
from fissure import resources
from fissure.engine.core.errors import UserError
from fissure.engine.core.progress import finish
from fissure.engine.importers.pytorch.tracing.trace import capture
from fissure.engine.jobs import runner
from fissure.engine.jobs.run_info import SetRef
from fissure.engine.methods.generation.kuk.genetic import _Evolution
from fissure.engine.methods.uncertainty.insert_dropout import dropout_sites
from fissure.engine.methods.uncertainty.mc_dropout import DropoutConfig, DropoutSampler
from fissure.engine.models.architectures import ARCHITECTURES
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.network import Network
from fissure.engine.results.blocks import Curves, Note
from tests.engine.methods.attacks.harness import Case, classifier, grid_images
from tests.pretend_gpu import PretendGpu
from tests.support import CPU, demo_network, demo_project, draws_for

RATE = 0.387  # gives the demo's model the paper's benign VRO
BRIEF = {
    "kuk": {"population": 8, "generations": 3},
    "kuk-gradient": {"steps": 8, "attempts": 2},
}
both = pytest.mark.parametrize("name", BRIEF)


def brief(name, **more):
    return BRIEF[name] | {"rate": RATE, "passes": 10, "confirm_passes": 40} | more


def notes(result):
    return " ".join(block.text for block in result.blocks if isinstance(block, Note))


def measured_by_pytorch(image, passes=400):
    network = demo_network().requires_grad_(False)
    top = network(image[None])[0].softmax(0).topk(2)
    values = network[:3](image[None]).expand(passes, -1, -1, -1)
    for part in (network[3:6], network[6:9], network[9:11], network[11:]):
        values = part(nn.functional.dropout(values, RATE))
    answer = int(top.indices[0])
    vro = (values.argmax(1) != answer).float().mean()
    return answer, float(top.values[0] - top.values[1]), float(vro)


def assert_cases_are_real(project, run, digits):
    cases = project.stage_images(project.sets_of(run)[0])
    images = torch.from_numpy(cases.images())
    change = (images[:, 0] * 255 - torch.tensor(digits[0][cases.source])).abs().amax((1, 2))
    assert torch.equal((images * 255).round() / 255, images) and change.max() < 76.001
    assert cases["distance"] == pytest.approx(change.numpy() / 255, abs=1e-5)
    assert np.array_equal(cases.labels, digits[1][cases.source])
    torch.manual_seed(0)
    for row, pattern in enumerate(cases["pattern"]):
        answer, pcs, vro = measured_by_pytorch(images[row])
        wrong = answer != cases.labels[row]
        assert (answer, wrong) == (cases["prediction"][row], cases["success"][row])
        assert wrong == {"HL": True, "LH": False}.get(pattern, wrong)
        assert pcs == pytest.approx(cases["pcs"][row], abs=1e-4)
        assert vro == pytest.approx(cases["vro"][row], abs=0.11)
        assert pcs > 0.7 if pattern[0] == "H" else pcs < 0.3
        assert cases["vro"][row] > 0.6 if pattern[1] == "H" else cases["vro"][row] < 0.4
    return cases


def executed(project, inputs, name, settings):
    run = runner.start(project, name, settings, inputs)
    return run, finish(runner.execute(project, run, CPU))


def test_gradient_descent_confirms_all_four_patterns(digits, digits_file):
    project, inputs = demo_project(digits_file, limit=5)
    run, result = executed(project, inputs, "kuk-gradient", {"rate": RATE, "confirm_passes": 400})
    cases, summary = assert_cases_are_real(project, run, digits), result.summary
    assert (summary["seeds"], summary["targets"], summary["confirmed"]) == (5, 20, len(cases))
    for pattern, counts in summary["patterns"].items():
        assert counts["found"] >= counts["confirmed"] == (cases["pattern"] == pattern).sum() >= 4


def test_ll_is_reached_with_dropout_in_the_dense_layers_alone(digits_file):
    project, inputs = demo_project(digits_file, limit=6)
    settings = {"pattern": "LL", "placement": "dense", "rate": 0.62, "step_passes": 16}
    assert executed(project, inputs, "kuk-gradient", settings)[1].summary["confirmed"] >= 4


def test_evolution_raises_fitness_and_confirms_real_cases(digits, digits_file):
    project, inputs = demo_project(digits_file, limit=3)
    settings = {"pattern": "LH", "rate": RATE, "population": 30, "generations": 25, "passes": 20}
    run, result = executed(project, inputs, "kuk", settings | {"confirm_passes": 400})
    assert len(assert_cases_are_real(project, run, digits)) == result.summary["confirmed"] >= 1


def test_the_papers_rule_finds_what_is_not_there(digits_file):
    """One level of change cannot make these seeds unstable, but one pass often says that it has."""
    project, inputs = demo_project(digits_file, limit=2)
    settings = brief("kuk", pattern="HH", epsilon="1/255", passes=1, population=50)
    run, result = executed(project, inputs, "kuk", settings | {"confirm_passes": 100})
    assert (result.summary["found"], result.summary["confirmed"]) == (2, 0)
    (missed,) = result.sets
    assert missed.reference and len(project.stage_images(SetRef(missed.key))) == 2
    with pytest.raises(UserError, match="no images"):
        project.sets_of(run)
    assert "No case was confirmed" in notes(result) and "time ran out" not in notes(result)


@both
def test_only_the_last_measurement_confirms(name, digits_file, monkeypatch):
    """Every count during the search claims that the target is met."""

    def all_dissent(_, images, passes, draws):
        yield
        return torch.full((len(images),), passes)

    def all_least_likely(self, prefix, passes, draws):
        yield
        return -self._sampler.plain(prefix).expand(passes, -1, -1)

    monkeypatch.setattr(DropoutSampler, "dissent", all_dissent)
    monkeypatch.setattr(_Evolution, "_sampled", all_least_likely)
    monkeypatch.setattr("fissure.engine.methods.generation.kuk.gradient._PROMISING", -1)
    project, inputs = demo_project(digits_file, limit=2)
    settings = brief(name, pattern="HH", epsilon="1/255", rate=0.1)
    summary = executed(project, inputs, name, settings)[1].summary
    assert (summary["found"], summary["confirmed"]) == (2, 0)


def test_a_search_that_runs_out_of_time_says_so(digits_file, monkeypatch):
    ticks = iter(range(10**6))
    monkeypatch.setattr("fissure.engine.jobs.runner.time.perf_counter", lambda: next(ticks) / 100)
    project, inputs = demo_project(digits_file, limit=3)
    run = runner.start(project, "kuk", brief("kuk", seconds=0.05), inputs, largest_shard=1)
    result = finish(runner.execute(project, run, CPU))
    assert (result.summary["images"], result.summary["not_reached"]) == (1, 2)
    assert "The time ran out after 1 of the 3" in notes(result)


def stored(project, result):
    sets = (project.stage_images(SetRef(shown.key)) for shown in result.sets)
    return [
        (images.images().tobytes(), images["vro"].tolist(), images.source.tolist())
        for images in sets
    ]


@both
def test_resuming_and_placement_change_nothing(name, digits_file):
    project, inputs = demo_project(digits_file, limit=3)
    whole, broken = (
        runner.start(project, name, brief(name), inputs, largest_shard=1) for _ in range(2)
    )
    expected = finish(runner.execute(project, whole, CPU))
    with closing(runner.execute(project, broken, CPU)) as work:
        assert next(progress for progress in work if progress.fraction > 0.4)
    assert project.result(broken).summary["seeds"] == 1
    with torch.device("meta"), torch.no_grad():
        resumed = finish(runner.execute(project, broken, CPU))
    assert resumed.summary == expected.summary
    assert stored(project, resumed) == stored(project, expected)


@pytest.mark.parametrize(
    ("name", "form"), [("kuk", {"grid": 0}), ("kuk", {"grid": 7}), ("kuk-gradient", {})]
)
def test_a_search_does_not_depend_on_the_batch_size(name, form, digits_file, monkeypatch):
    project, inputs = demo_project(digits_file, limit=2)
    found = []
    for size in (256, 3):
        monkeypatch.setattr(Classifier, "batch_size", size)
        result = executed(project, inputs, name, brief(name, **form))[1]
        found.append(stored(project, result))
    assert found[0] == found[1]


@pytest.mark.parametrize("grid", [0, 7])
def test_a_generation_waits_for_a_gpu_once(grid, digits_file):
    project, inputs = demo_project(digits_file, limit=1)
    waits = []
    for generations in (2, 7):
        settings = brief("kuk", grid=grid, generations=generations, passes=2, epsilon="2/255")
        run = runner.start(project, "kuk", settings, inputs)
        with PretendGpu() as gpu:
            finish(runner.execute(project, run, gpu.device))
        assert not gpu.faults
        waits.append(gpu.waits)
    assert (waits[1] - waits[0]).total() == 5, waits[1] - waits[0]


@both
def test_the_search_is_shown_while_it_runs(name, digits_file):
    project, inputs = demo_project(digits_file, limit=1)
    job = runner.Job(
        project, project.run_info(runner.start(project, name, brief(name), inputs)), CPU
    )
    method = runner.method_named(name)
    views = []
    for _ in method.work(job, runner.build(method.params, job.run.params)):
        plots = [block for block in runner.describe(job).blocks if isinstance(block, Curves)]
        views += [plots] if plots else []
    (first_map, first_fitness), (last_map, last_fitness) = views[0], views[-1]
    assert [series.name[:2] for series in first_map.series] == ["LL", "HH", "LH", "HL"]
    assert first_map.series[0].x != last_map.series[0].x
    assert len(first_fitness.series[0].y) == 1 < len(last_fitness.series[0].y)
    assert runner.describe(job).closeup[1:] == (last_map, last_fitness)


def small_case(labels=None):
    """Two classes from one logit, on colour images that are not square."""
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(96, 8), nn.ReLU()
    network = nn.Sequential(*layers, nn.Linear(8, 1)).eval()
    images = grid_images(3, (3, 6, 8))
    right = (network(images)[:, 0] > 0).long()
    graph = Network(capture(network, (3, 6, 8)))
    return Case(graph, images, right if labels is None else labels(right), ("layers", "gradients"))


@both
def test_awkward_inputs_give_a_result(name):
    def summary(case, **settings):
        found = executed(case.project, case.inputs, name, brief(name, **settings))[1].summary
        return json.loads(json.dumps(found, allow_nan=False))

    assert summary(small_case())["targets"] == 12
    assert summary(small_case(), quantize=False, pattern="HL")["effective_epsilon"] == 0.075
    assert summary(small_case(), seconds=0)["images"] == 0
    all_wrong = summary(small_case(lambda right: 1 - right))
    assert (all_wrong["images"], all_wrong["seeds"], all_wrong["confirmed"]) == (3, 0, 0)
    case = small_case()
    _, result = executed(case.project, case.inputs, name, brief(name, epsilon=0))
    for shown in result.sets:
        unchanged = case.project.stage_images(SetRef(shown.key))
        assert np.array_equal(unchanged.images(), case.images[unchanged.source])


def test_the_samplers_quick_layers_leave_a_residual_network_as_it_is():
    torch.manual_seed(0)
    network, images = ARCHITECTURES["resnet20"].build((3, 8, 8), 4).eval(), torch.rand(2, 3, 8, 8)
    nodes = capture(network, (3, 8, 8))
    model = classifier(Network(nodes), (3, 8, 8), 4)
    sampler = DropoutSampler(model, DropoutConfig(tuple(dropout_sites(nodes)[0]), "", 0.0))
    leaf = images.requires_grad_()
    ours, theirs = sampler.sampled(sampler.prefix(leaf), 3, draws_for(leaf))[2], network(leaf)
    assert torch.allclose(ours, theirs, atol=1e-5)
    slopes = (torch.autograd.grad(logits[:, 0].sum(), leaf)[0] for logits in (ours, theirs))
    assert torch.allclose(*slopes, atol=1e-6)


def test_from_the_command_line_to_an_export_and_a_report(command, digits_file, tmp_path):
    path, cases = tmp_path / "p.h5", tmp_path / "cases.npz"
    run = ("run", "kuk-gradient", "--project", path, "--limit", 3, "--set", "pattern=hl")
    files = ("--model", resources.DEMO_MODEL, "--data", digits_file)
    summary = command.json(*run, *files, "--set", "placement=dense")["summary"]
    assert summary["dropout"]["calibration_vro"] == pytest.approx(0.31, abs=0.02)
    assert command.json("show", path)["runs"][0]["summary"] == summary
    assert command("export", path, 1, "--to", cases).status == 0
    with np.load(cases) as exported:
        assert exported["pattern"].tolist() == ["HL"] * summary["confirmed"] != []
        assert exported["success"].all()
    assert command("report", path, 1, "--to", tmp_path / "r.html").status == 0
    assert "Errors that look sound" in (tmp_path / "r.html").read_text("utf-8")
    assert "255" in command.refused(*run, "--set", "epsilon=8")
    with fissure.open_project(path) as project:
        measured = fissure.run("uncertainty", inputs=project.runs[0], placement="dense")
        assert measured.summary["sets"][1]["mean"]["pcs"] > 0.7
