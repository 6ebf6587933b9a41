import itertools
from contextlib import closing

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from torch import nn

import fissure
from fissure import UserError, resources
from fissure.engine import catalogue
from fissure.engine.app.setup.request import Request, set_up
from fissure.engine.core.progress import finish
from fissure.engine.data.readers.arrays.images import from_arrays
from fissure.engine.jobs import runner
from fissure.engine.jobs.method import Step
from fissure.engine.jobs.params import build
from fissure.engine.jobs.run_info import Inputs, SetRef
from fissure.engine.methods.attacks.ensemble import schedule
from fissure.engine.methods.training.evaluation import ModelScores
from fissure.engine.project.project import Project
from fissure.engine.results.blocks import Curves, Note, Table, matching
from fissure.engine.results.columns import join_columns
from fissure.engine.results.stats import Rate
from fissure.engine.workflows.robot import method as robot
from fissure.engine.workflows.robot.params import RobotParams, pool_generators
from fissure.engine.workflows.robot.state import LoopState, Retraining
from tests.support import CPU, plain

# Each image has one pixel that tells its class plainly, and many that tell it by less than ε.
# The network leans on the many, so it is always right and never robust, until it is retrained.
EPSILON = 25 / 255
SETTINGS = {"epsilon": EPSILON, "effort": "quick", "attacked": 8, "share": "50%", "rounds": 2}
SETTINGS |= {"learning_rate": 0.1, "batch_size": 32, "generator": "fgsm"}
WEAK = {"learning_rate": 0.002}


def two_class_images(count, seed, purpose):
    labels = np.arange(count) % 2
    signs = (2 * labels - 1)[:, None, None]
    images = 128 + 10 * signs + np.random.default_rng(seed).integers(-6, 7, (count, 4, 6))
    images[:, 0, 0] = 128 + 120 * signs[:, 0, 0]
    return from_arrays(purpose, images.astype(np.uint8), labels, purpose)


@pytest.fixture(scope="module", autouse=True)
def brief_worst_case():
    """A few steps find a linear model's worst case, and every run here needs it several times."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(
            schedule.ROUNDS, "quick", (schedule.EffortRound((schedule.UntargetedPgd(4),), (), ()),)
        )
        yield


@pytest.fixture(scope="module")
def home():
    layer = nn.Linear(24, 2)
    layer.weight.data = torch.tensor([[-1.0], [1.0]]).repeat(1, 24)
    layer.bias.data = -layer.weight.data.sum(1) / 2
    model = plain(nn.Sequential(nn.Flatten(), layer))
    data = two_class_images(120, 0, "evaluation"), two_class_images(96, 1, "training")
    project = Project()
    request = Request(model._file, *data, model._options)
    return project, finish(set_up(project, request, Inputs(), CPU))


def start(home, sets=(), **settings):
    project, inputs = home
    return runner.start(project, "robot", SETTINGS | settings, replace(inputs, sets=sets))


def run(home, sets=(), **settings):
    id = start(home, sets, **settings)
    return id, finish(runner.execute(home[0], id, CPU))


def children(project, run):
    return [info for info in project.runs() if info.parent == run]


def weights(project, model):
    return project.load_model(model).state_dict()


def conclusion(result):
    return next(block for block in result.blocks if isinstance(block, Note))


@pytest.fixture(scope="module")
def compared(home):
    """Two rounds of four trials, each too weak to get anywhere, and what each was trained on."""
    lessons, train = {}, robot.train

    def watched(job, model, images, *recipe, name, **keys):
        lessons[name] = images
        return train(job, model, images, *recipe, name=name, **keys)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(robot, "train", watched)
        return *run(
            home, strategy="be-st,random", share="25%, 0.5", seed_images=48, **WEAK
        ), lessons


def test_it_stops_once_a_fresh_attack_fails(home):
    project, inputs = home
    before = {name: tensor.clone() for name, tensor in weights(project, inputs.model).items()}
    id, result = run(home, rounds=5)
    summary = result.summary
    assert (summary["stopped"], summary["requirement_met"]) == ("requirement", True)
    assert summary["original"]["robust_accuracy"] == 0 and summary["rounds"] < 5
    torch.testing.assert_close(weights(project, inputs.model), before, rtol=0, atol=0)
    # A linear model's worst case has a closed form.
    model = project.load_model(project.model_of_run(id))
    images = project.data_images(inputs.data, inputs.model, "evaluation").head(8)
    margins = model.logits(torch.from_numpy(images.images())).diff()[:, 0].numpy()
    slope = next(w for w in model.parameters() if w.ndim == 2).diff(dim=0).abs().sum().item()
    assert ((2 * images.labels - 1) * margins > 0.9 * EPSILON * slope).all()


def test_each_round_builds_on_the_last(home, compared):
    (project, inputs), (id, result, lessons) = home, compared
    trials = result.summary["trials"]
    assert result.summary["stopped"] == "rounds" and not result.summary["requirement_met"]
    assert [(t["round"], t["pool"], t["cases"]) for t in trials] == [
        (round, 48, cases) for round in (1, 2) for cases in (12, 24, 12, 24)
    ]
    first, second = (c for c in children(project, id) if c.method == "fgsm" and c.inputs.sets)
    assert first.inputs.model == inputs.model == project.model_info(second.inputs.model).parent
    assert project.model_info(project.model_of_run(id)).parent == second.inputs.model
    seeds = [set(project.stage_images(c.inputs.sets[0]).source) for c in (first, second)]
    assert seeds[0] != seeds[1]
    kept = next(trial["cases"] for trial in trials if trial["kept"])
    assert len(lessons["1-random-0.25"]) == 96 + 2 * 12
    assert len(lessons["2-random-0.25"]) == 96 + 2 * (kept + 12)
    assert all((s.labels == s.source % 2).all() for s in lessons.values())


def test_the_evaluation_images_wait_until_everything_is_decided(home, compared):
    runs = children(home[0], compared[0])
    evaluating = [c.inputs.seeds == "evaluation" and not c.inputs.sets for c in runs]
    deciding = [c.method == "select" or c.inputs.seeds == "calibration" for c in runs]
    assert np.flatnonzero(deciding).max() < np.flatnonzero(evaluating).min()
    assert all(t["evaluation"] for t in compared[1].summary["trials"] if t["round"] == 1)


def test_the_comparison_leads_to_its_images(home, compared):
    result = compared[1]
    sets = {shown.name: home[0].stage_images(SetRef(shown.key)) for shown in result.sets}
    columns = join_columns([s.table() | {"set": np.full(len(s), name)} for name, s in sets.items()])
    tables = [block for block in result.blocks if isinstance(block, Table)]
    cells = [cell for table in tables for row in table.rows for cell in row if cell.images]
    for cell in cells:
        count = (
            cell.text.split(" of ")[1].split(";")[0] if "%" in cell.text else cell.text.split()[0]
        )
        assert matching(cell.images, columns).sum() == int(count), cell
    assert len(tables) == 3 and len(cells) > 50
    plots = {block.title: block for block in result.blocks if isinstance(block, Curves)}
    lines = plots["Transfer, by share of cases"].series
    assert [(line.name, line.x) for line in lines] == [
        (n, (0, 25, 50)) for n in ("BE-ST", "random")
    ]
    fol = plots["FOL by round: within the L∞ budget"].series
    assert [sum(line.y) for line in fol] == pytest.approx([100, 100])


def test_stopped_again_and_again_and_placed_by_hand(home):
    project = home[0]
    settings = {"generator": "pgd", "strategy": "km-st", "batch_size": 16} | WEAK
    unbroken, expected = run(home, **settings)
    broken, mid_training = start(home, **settings), 0
    with torch.device("meta"):
        for stops in itertools.count(1):
            with closing(runner.execute(project, broken, CPU)) as work:
                steps = list(itertools.islice(work, 7 * stops))
            mid_training += bool(steps) and steps[-1].note.startswith("Epoch")
            if project.run_info(broken).complete:
                break
    assert mid_training and project.result(broken).blocks == expected.blocks
    made = (weights(project, project.model_of_run(id)) for id in (broken, unbroken))
    torch.testing.assert_close(*made, rtol=0, atol=0)


def course_with(*rounds):
    """Each model as its clean, transfer and fresh accuracy, in percent."""

    def scores(figures):
        return ModelScores(*(Rate(hits, 100, 100) for hits in figures))

    trials = [
        Retraining(number, f"{place}", 0.1, 10, 1, scores(figures))
        for number, models in enumerate(rounds, 1)
        for place, figures in enumerate(models)
    ]
    return LoopState(scores((99, 0, 0)), trials, len(rounds))


@pytest.mark.parametrize(
    ("rounds", "settings", "reason", "final"),
    [
        ([[(99, 95, 0)]], {}, None, (1, "0")),
        ([[(99, 95, 0)]], {"measure": "transfer"}, "requirement", (1, "0")),
        ([[(97, 95, 80)]], {}, "requirement", (1, "0")),
        ([[(96, 95, 90), (98, 50, 10), (98, 90, 5)]], {}, None, (1, "1")),
        ([[(96, 95, 90)]], {}, "accuracy", (1, "0")),
        ([[(98, 90, 30)], [(96, 95, 90)]], {}, "accuracy", (1, "0")),
        ([[(98, 90, 30)], [(98, 95, 20)]], {"rounds": 2}, "rounds", (1, "0")),
        ([[(98, 90, 0)], [(98, 95, 0)]], {"seconds": 60}, "seconds", (2, "0")),
    ],
)
def test_what_is_kept_and_when_it_stops(rounds, settings, reason, final):
    course, params = course_with(*rounds), RobotParams(**settings)
    assert course.reason_to_stop(params, 100) == reason
    assert (course.final(params).round, course.final(params).strategy) == final


@pytest.mark.parametrize(
    ("settings", "reason"),
    [({"requirement": 0}, "requirement"), ({"generator_settings": "epsilon = 0"}, "no-cases")],
)
def test_with_nothing_to_do_it_makes_no_model(home, settings, reason):
    id, result = run(home, **settings)
    assert (result.summary["stopped"], result.summary["rounds"]) == (reason, 0)
    assert home[0].model_made_by(id) is None and "0%" in conclusion(result).text


def test_divergence_is_a_message_and_leaves_the_last_good_weights(home, monkeypatch):
    monkeypatch.setattr("fissure.engine.methods.training.trainer._EXPLODED", 0)
    id = start(home)
    with pytest.raises(UserError, match="diverged"):
        finish(runner.execute(home[0], id, CPU))
    kept = (weights(home[0], model) for model in (home[0].model_of_run(id), home[1].model))
    torch.testing.assert_close(*kept, rtol=0, atol=0)


def test_given_cases_are_the_first_pool_unless_they_are_held_out(home):
    project, inputs = home

    def cases(role):
        given = replace(inputs, seeds=role, limit=10)
        id = runner.start(project, "fgsm", {"epsilon": EPSILON}, given)
        finish(runner.execute(project, id, CPU))
        return project.sets_of(id)

    trials = run(home, cases("training"), **WEAK)[1].summary["trials"]
    assert [trial["pool"] for trial in trials] == [10, 96]
    with pytest.raises(UserError, match="made from evaluation images"):
        start(home, cases("evaluation"))


def test_every_attack_and_generator_is_offered_with_settings_that_it_accepts(home):
    making = [m for m in catalogue.registered() if m.step in (Step.ATTACK, Step.GENERATE)]
    making = [m for m in making if m.step == Step.ATTACK or m.on_one_image]
    names = {m.name for m in making if "quantize" in [field.key for field in m.fields]}
    assert set(pool_generators()) == names
    model = home[0].model_info(home[1].model)
    for norm in ("linf", "l2"):
        given = {"generator": "all", "epsilon": 0.3, "norm": norm}
        given["generator_settings"] = "kuk.epsilon=0.2, quantize=false"
        settings = build(RobotParams, given).settled(model).generators(model)
        assert settings["fol-fuzz"] == {"quantize": "false", "most_seeds": 0}
        assert settings["kuk"]["epsilon"] == "0.2"
        assert (settings["pgd"]["steps"], settings["pgd"]["norm"]) == (10, norm)


@pytest.mark.parametrize(
    "settings",
    [{"share": text} for text in ("", "0", "10", "0,1", "some")]
    + [{"generator_settings": text} for text in ("steps=3", "norm", "pgd.norm=l2", "norm=l7")],
)
def test_bad_settings_are_refused_at_once(home, settings):
    with pytest.raises(UserError, match=r"cannot be|not a setting"):
        start(home, **settings)


def test_fol_fuzz_on_digits_from_the_command_line(command, digits, tmp_path):
    project, report = tmp_path / "p.h5", tmp_path / "report.html"
    for name, rows in (("test", slice(100)), ("train", slice(100, 300))):
        np.savez(tmp_path / f"{name}.npz", images=digits[0][rows], labels=digits[1][rows])
    files = "--data", tmp_path / "test.npz", "--train-data", tmp_path / "train.npz"
    keys = "generator=fol-fuzz,fgsm epsilon=0.5 attacked=4 effort=quick rounds=1 seed_images=30"
    keys += " generator_settings=steps=9"
    settings = [part for key in keys.split() for part in ("--set", key)]
    made = command.json(
        "run", "robot", "--project", project, "--model", resources.DEMO_MODEL, *files, *settings,
        "--report", report,
    )  # fmt: skip
    assert made["summary"]["robust_accuracy"] == 0 and made["summary"]["cases"] > 0
    text = report.read_text(encoding="utf-8")
    assert "Round by round" in text and "length of the gradient" in text
    check = command.json("run", "accuracy", "--project", project, "--model", f"run:{made['run']}")
    assert check["summary"]["accuracy"] > 0.8
    with fissure.open_project(project, read_only=True) as opened:
        assert next(r for r in opened.runs if r.id == made["run"]).summary == made["summary"]
