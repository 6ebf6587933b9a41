"""Plans run ordinary methods, and give what those give when they are run by hand."""

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from scipy import stats

from fissure.engine.app.export.plan import save_as_plan
from fissure.engine.app.export.report_examples import ShownImages
from fissure.engine.catalogue import method_named
from fissure.engine.core.errors import UserError
from fissure.engine.core.progress import finish
from fissure.engine.core.windows import IS_WINDOWS
from fissure.engine.jobs import runner
from fissure.engine.jobs.context import Job
from fissure.engine.jobs.run_info import SetRef
from fissure.engine.models.classifier import Classifier
from fissure.engine.results.blocks import Table, matching
from fissure.engine.workflows.papers import cells
from fissure.engine.workflows.papers.paper import ClaimCheck, outcome_of, paper_named
from fissure.engine.workflows.papers.reproduce import PAPERS, preset
from fissure.engine.workflows.plans.choices import Choices, with_values
from fissure.engine.workflows.plans.schedule import read_plan, schedule_of
from fissure.engine.workflows.plans.step_results import StepResults
from fissure.engine.workflows.plans.view import PAPER_TITLES
from tests.engine.workflows.papers.support import digits
from tests.support import CPU, demo_network, demo_project

PLAN = """
format = 1
title = "Attacks and doubt"
samples = ["images"]

[values]
images = 20
attacks = ["fgsm", "patch"]
epsilon = 0.1

[sizes.quick]
images = 10

[subjects.digits]
title = "Digits"
data = "mnist"
train = { epochs = 1, training_images = 20 }

[subjects.photos]
title = "Photos"
data = "cifar10"
values = { epsilon = "8/255" }
sizes.quick = { images = 4 }

[steps.clean]
method = "accuracy"
limit = "$images"

[steps.attack]
method = "fgsm"
settings = { epsilon = "$epsilon" }
limit = "$images"

[steps.doubt]
each = { repeat = 2 }
method = "uncertainty"
settings = { passes = 3, rate = 0.4 }
sets = [{ step = "attack", where = [["success", "=", true]], skip = 1 }]
seed = "$repeat"

[tables.1]
title = "Clean"
steps = ["clean"]

[tables.2]
title = "Doubt"
steps = ["doubt"]
"""


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "plan.toml").write_text(PLAN, "utf-8")
    return path


@pytest.fixture
def demo():
    return demo_project(digits("evaluation", 40), train_data=digits("training", 40))


def start(project, inputs, file, **settings):
    settings = with_values(method_named("plan"), {"file": file, **settings})
    return runner.start(project, "plan", settings, inputs)


def finished(project, run):
    finish(runner.execute(project, run, CPU))
    return StepResults(Job(project, project.run_info(run), CPU))


def by_hand(project, method, inputs, seed=0, **settings):
    run = runner.start(project, method, settings, inputs, seed)
    finish(runner.execute(project, run, CPU))
    return run


def test_steps_equal_the_same_runs_made_by_hand(demo, file):
    project, inputs = demo
    evidence = finished(project, start(project, inputs, file))
    (cases,) = project.sets_of(by_hand(project, "fgsm", replace(inputs, limit=20), epsilon=0.1))
    images = project.stage_images(cases)
    fooled = demo_network()(torch.tensor(images.images())).argmax(1).numpy() != images.labels
    part = SetRef(cases.key, tuple(np.flatnonzero(fooled)[1:].tolist()))
    assert 2 < len(part.rows) < 19
    own = by_hand(project, "uncertainty", replace(inputs, sets=(part,)), 1, passes=3, rate=0.4)
    assert evidence.run("doubt", repeat=1).result.summary == project.result(own).summary
    assert evidence.run("doubt", repeat=0).result.summary != project.result(own).summary

    result = project.result(evidence.job.run.id)
    table = next(block for block in result.blocks if isinstance(block, Table))
    columns = ShownImages(project, result.sets).columns
    behind = {
        row[1].text: sorted(columns["source"][matching(row[2].images, columns)])
        for row in table.rows
        if row[0].text == "attack" and row[2].images
    }
    assert behind["Robust accuracy at L∞ ε = 25/255"] == sorted(images.source[~fooled])


def test_it_resumes_without_its_file_and_repeats_nothing(demo, file):
    project, inputs = demo
    run = start(project, inputs, file)
    work = runner.execute(project, run, CPU)
    next(progress for progress in work if progress.note.endswith("doubt (repeat 0)"))
    work.close()
    states = [step["state"] for step in project.result(run).summary["steps"]]
    assert states == ["complete", "complete", "unfinished", "unfinished"]
    file.unlink()
    finished(project, run)
    assert [info.complete for info in project.runs()] == [True] * 5


def test_what_the_model_cannot_do_is_skipped_with_its_reason(demo, file):
    project, inputs = demo
    model = project.load_model(inputs.model)
    blind = project.add_model(Classifier(model.network, replace(model.info, capabilities=())))
    inputs = replace(inputs, model=blind)
    evidence = finished(project, start(project, inputs, file))
    assert evidence.run("clean").result.summary["images"] == 20
    reasons = {task.step: evidence.skipped(task) for task in evidence.schedule.tasks}
    assert "gives no gradients" in reasons["attack"]
    assert "needs images from attack" in reasons["doubt"]
    with pytest.raises(UserError, match=r"No step .* gives no gradients"):
        finished(project, start(project, inputs, file, tables="2"))


def test_a_subject_is_trained_first(demo, file):
    project, inputs = demo
    run = start(project, replace(inputs, model=None), file, subject="digits", tables="1")
    evidence = finished(project, run)
    assert evidence.run("clean").run.inputs.model == evidence.run("subject").model_made != "1"


@pytest.mark.parametrize(
    ("shape", "choices", "limit", "epsilon"),
    [
        ((1, 28, 28), {}, 20, 0.1),
        ((1, 28, 28), {"size": "quick", "scale": 0.25}, 3, 0.1),
        ((3, 40, 40), {"size": "quick"}, 4, "8/255"),
        ((1, 28, 28), {"subject": "photos", "values": "images=7; epsilon=0,1", "scale": 2}, 7, 0.1),
    ],
)
def test_choices(demo, file, shape, choices, limit, epsilon):
    model = replace(demo[0].model_info("1"), input_shape=shape)
    tasks = schedule_of(read_plan(file), Choices(tables="2", **choices), model).tasks
    assert [task.name for task in tasks] == ["attack", "doubt (repeat 0)", "doubt (repeat 1)"]
    assert (tasks[0].limit, tasks[0].settings) == (limit, {"epsilon": epsilon})


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("format = 1", "format = 2", "newer Fissure"),
        ("format = 1", "", "does not say that it is a plan"),
        ("[steps.clean]", "[steps.clean", r"not valid TOML.*line"),
        ('"accuracy"', '"acuracy"', r"\[steps.clean\].*Did you mean accuracy"),
        ('"accuracy"', '"plan"', "cannot run another plan"),
        ("passes = 3", "pases = 3", "Did you mean passes"),
        ("seed =", "sead =", r"\[steps.doubt\].*Did you mean seed"),
        ('"$epsilon"', '"$eps"', "no value called 'eps'"),
        ("images = 4", "images = 0", "limit cannot be 0.*size quick, for photos"),
        ("images = 10", "imgaes = 10", r"\[sizes.quick\].*Did you mean images"),
        ('step = "attack"', 'step = "doubt"', "no earlier step called 'doubt'"),
        ("repeat = 2", "repeat = 99999999999999999999999", "over 2,000 runs"),
        ("repeat = 2", "repeat = 2.5", "a number of repeats"),
        ('"cifar10"', '"../secrets"', r"\[subjects.photos\].*data"),
        ("epsilon = 0.1", "epsilon = nan", "epsilon cannot be nan"),
        ('"uncertainty"\nsettings = { passes = 3, rate = 0.4 }', '"audit"', "takes no image set"),
    ],
)
def test_a_faulty_plan_is_refused_before_anything_runs(demo, file, old, new, message):
    file.write_text(PLAN.replace(old, new), "utf-8")
    with pytest.raises(UserError, match=f"plan.toml.*{message}"):
        start(*demo, file, tables="1")
    assert demo[0].runs() == []


def test_a_plan_saved_on_windows(file):
    plain = read_plan(file)
    file.write_text(PLAN, "utf-8-sig", newline="\r\n")
    assert read_plan(file) == plain


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_a_plan_in_another_encoding_is_refused_with_the_fix(file, encoding):
    file.write_text(PLAN.replace("Digits", "Écritures"), encoding)
    with pytest.raises(UserError, match="Save the plan as UTF-8"):
        read_plan(file)


def test_saved_runs_are_repeated_on_another_model(demo, tmp_path):
    project, inputs = demo
    attack = by_hand(project, "fgsm", replace(inputs, limit=8), 3, epsilon="51/255")
    (cases,) = project.sets_of(attack)
    trained = by_hand(project, "train", inputs, epochs=1)
    on_new = replace(inputs, model=project.model_of_run(trained), sets=(cases,))
    scored = by_hand(project, "accuracy", on_new)
    picked = by_hand(project, "accuracy", replace(inputs, sets=(SetRef(cases.key, (1, 2)),)))
    target = tmp_path / ("my best ε.toml" if IS_WINDOWS else 'my "best" ε.toml')
    (warning,) = save_as_plan(project, [scored, picked], target)
    assert warning.startswith(f"Run {picked} is left out")
    assert read_plan(target).title == target.stem

    second = project.add_model(project.load_model(inputs.model))
    evidence = finished(project, start(project, replace(inputs, model=second), target))
    assert evidence.run(f"fgsm-{attack}").run.inputs.model == second
    for run in map(project.run_info, (attack, trained, scored)):
        again = evidence.run(f"{run.method}-{run.id}")
        assert (again.params, again.result.summary) == (run.params, project.result(run.id).summary)


def test_a_run_on_the_images_of_a_numbered_part_can_be_saved(demo, tmp_path):
    project, inputs = demo
    few = replace(inputs, limit=2)
    whole = runner.start(project, "accuracy", {}, few, numbers_its_parts=True)
    part = runner.start(project, "fgsm", {}, few, link=(whole, "attack"))
    finish(runner.execute(project, part, CPU))
    scored = by_hand(project, "accuracy", replace(inputs, sets=project.sets_of(part)))
    assert part == f"{whole}.1" and not save_as_plan(project, [scored], tmp_path / "p.toml")
    assert [step.method for step in read_plan(tmp_path / "p.toml").steps.values()] == [
        "fgsm",
        "accuracy",
    ]


def test_every_preset_is_sound_and_has_its_layouts():
    assert tuple(PAPER_TITLES) == PAPERS
    for paper in PAPERS:
        assert set(preset(paper).tables) == set(paper_named(paper).layouts)
        assert set(preset(paper).size_names) == {"tiny", "quick", "full"}


def test_the_mark_of_a_claim():
    marks = {(): "not tested", (None,): "not tested", (True,): "held", (True, None): "partly held"}
    marks |= {(True, False): "partly held", (False, None): "not held"}
    assert {held: outcome_of(ClaimCheck("", one) for one in held) for held in marks} == marks
    assert outcome_of([ClaimCheck("", True)], every_table=False) == "partly held"


def test_the_interval_of_a_mean_is_students_and_copies_do_not_narrow_it():
    values = np.random.default_rng(0).random(9)
    low, high = stats.ttest_1samp(values, 0).confidence_interval()
    margin = f"±{(high - low) / 2:.3f}"
    assert cells.mean(values).text == f"{values.mean():.3f}\nn = 9; {margin}"
    assert cells.mean(values.repeat(3), groups=np.arange(9).repeat(3)).text.endswith(margin)
