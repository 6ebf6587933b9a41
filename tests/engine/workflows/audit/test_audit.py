import dataclasses
from contextlib import closing

import numpy as np
import pytest
import torch
from msgspec.structs import replace

import fissure
from fissure import resources
from fissure.engine.app.export.report_examples import columns_of
from fissure.engine.core.progress import Progress, finish
from fissure.engine.core.wording import percent
from fissure.engine.jobs import method as jobs
from fissure.engine.jobs import runner
from fissure.engine.jobs.review_marks import marks_of, set_mark
from fissure.engine.jobs.run_info import SetRef
from fissure.engine.models.classifier import Classifier
from fissure.engine.results.blocks import (
    Curves,
    Finding,
    Headline,
    Note,
    Pictures,
    Scatter,
    Scenarios,
    Table,
    Verdict,
    matching,
)
from fissure.engine.workflows.audit import method as audit_module
from fissure.engine.workflows.audit.timing import ModelSpeed
from tests.engine.workflows.audit import subjects
from tests.engine.workflows.audit.subjects import again
from tests.support import CPU

pytestmark = pytest.mark.usefixtures("brief_attack")


@pytest.fixture(scope="module")
def passed():
    return subjects.audit(hidden=True)


@pytest.fixture(scope="module")
def gaps(passed):
    """Of the sample, in the order in which it was drawn. A tenth of the images is set aside."""
    return subjects.problem()[2][passed.columns["source"]]


def swap_method(monkeypatch, name, **changes):
    swapped = dataclasses.replace(jobs.method_named(name), **changes)
    monkeypatch.setitem(jobs._METHODS, name, swapped)


def fake_speed(monkeypatch, seconds):
    def measure_speed(job, threat_model):
        yield Progress(0)
        return ModelSpeed(
            seconds, seconds, correct=1, robust=1, calibration_images=256, gradients=True
        )

    monkeypatch.setattr(audit_module, "measure_speed", measure_speed)


def test_figures_and_curve_equal_the_exact_answer(passed, gaps):
    assert passed.summary["verdict"] == "pass"
    assert passed.summary["images"] == 198
    assert passed.summary["clean_accuracy"] == (gaps >= 0).mean()
    assert passed.summary["robust_accuracy"] == (gaps >= 5).mean()
    (line,) = subjects.blocks(passed, Curves)[0].series
    assert line.y == pytest.approx([100 * (round(255 * x) <= gaps).mean() for x in line.x])
    assert 5 / 255 in line.x


def test_every_figure_and_finding_leads_to_its_images(passed):
    columns = columns_of(passed._project, passed._project.result(passed.id))
    for headline in subjects.blocks(passed, Headline)[:2]:
        assert headline.detail.startswith(f"{matching(headline.images, columns).sum():,} of")
    findings = subjects.blocks(passed, Finding)
    assert len(findings) >= 5
    for finding in findings:
        rows = matching(finding.images, columns)
        assert rows.any(), finding.text
        if not set(columns["set"][rows]) & {"Checked", "Grouped"}:  # these show more than mistakes
            assert (columns["prediction"] != columns["label"])[rows].all(), finding.text
    for scenario in subjects.blocks(passed, Scenarios)[0].scenarios:
        rows = matching(scenario.images, columns)
        assert rows.any() and (columns["prediction"] != columns["label"])[rows].all(), scenario.key
    for picture in subjects.blocks(passed, Pictures)[0].pictures:
        assert matching(picture.shown, columns).any(), picture.label
    assert all(
        matching(g.images, columns).any() for g in subjects.blocks(passed, Scatter)[0].groups
    )


@pytest.mark.parametrize(
    ("settings", "verdict", "said"),
    [
        ({"min_robust_accuracy": 0.95}, "fail", "below the required 95%"),
        ({"min_robust_accuracy": 0.85}, "inconclusive", "more must be collected"),
        ({"preset": "quick"}, "inconclusive", "Run a Standard audit"),
        ({"preset": "quick", "epsilon": 0.3}, "fail", "below the required 50%"),
        ({"epsilon": 0.003}, "inconclusive", "too small"),
        ({"epsilon": 0.003, "norm": "l2"}, "inconclusive", "too small"),
        ({"min_class_robust_accuracy": "0.5; 1=0.99"}, "fail", "for “1”"),
        ({"limit": 1}, "inconclusive", "Raise the number of images"),
    ],
)
def test_verdicts(settings, verdict, said):
    run = subjects.audit(**settings)
    assert run.summary["verdict"] == verdict
    assert said in " ".join(subjects.blocks(run, Verdict)[0].reasons)


@pytest.mark.parametrize(
    ("change", "doubt"),
    [
        ({"assumed": {"architecture": "Guessed."}}, "architecture"),
        ({"capabilities": ()}, "no_gradients"),
        ({"label_map": {"0": 1, "1": 0}}, "near_chance"),
    ],
)
def test_a_doubtful_model_cannot_pass_even_the_lowest_criteria(passed, change, doubt):
    project, info = passed._project.scratch(), passed._project.run_info(passed.id)
    model = project.load_model(info.inputs.model)
    other = project.add_model(Classifier(model.network, replace(model.info, **change)))
    settings = {"epsilon": "5/255", "min_clean_accuracy": 0, "min_robust_accuracy": 0}
    run = runner.start(project, "audit", settings, replace(info.inputs, model=other, limit=30))
    summary = finish(runner.execute(project, run, CPU)).summary
    assert (summary["verdict"], summary["doubts"]) == ("inconclusive", [doubt])
    assert bool(summary["skipped"]) == (doubt == "no_gradients")


def test_self_labelled_images_cannot_pass(passed, monkeypatch):
    data = passed._project.data_info("1")
    monkeypatch.setattr(passed._project, "data_info", lambda _: replace(data, labelled=False))
    summary = runner.as_it_stands(passed._project, passed.id).summary
    assert (summary["verdict"], summary["doubts"]) == ("inconclusive", ["self_labelled"])


def test_unresolved_masking_cannot_pass(monkeypatch):
    describe = jobs.method_named("worst-case").describe

    def misled(job, params):
        result = describe(job, params)
        return replace(result, summary=result.summary | {"unresolved": ["It misleads."]})

    swap_method(monkeypatch, "worst-case", describe=misled)
    summary = subjects.audit().summary
    assert (summary["verdict"], summary["doubts"]) == ("inconclusive", ["masked_gradients"])


def test_what_only_the_curve_found_still_counts_and_is_exported(gaps, monkeypatch):
    work = jobs.method_named("worst-case").work

    def feeble(job, params):
        return work(job, dataclasses.replace(params, epsilon=1 / 255, effort="quick"))

    swap_method(monkeypatch, "worst-case", work=feeble)
    run = subjects.audit()
    assert run.summary["robust_accuracy"] == (gaps >= 5).mean()
    answers = subjects.network()(torch.from_numpy(run.images)).argmax(1).numpy()
    assert np.array_equal(answers == run.columns["label"], gaps >= 5)
    assert np.array_equal(run.columns["success"], gaps < 5)
    assert (
        np.abs(run.images[:, 0] * 255 - subjects.problem()[0][run.columns["source"]]).max() < 5.001
    )


def test_a_part_that_the_model_cannot_do_is_skipped_with_its_reason():
    run = subjects.audit(preset="quick")
    assert not subjects.blocks(run, Scatter)
    assert any("no hidden layer" in note.text for note in subjects.blocks(run, Note))


@pytest.mark.parametrize("preset", ["quick", "standard", "thorough"])
def test_the_curve_and_the_map_fill_in_before_the_long_attack(passed, preset):
    project, run = again(passed, {"preset": preset})
    attacked, mapped, stored = set(), False, None
    with closing(runner.execute(project, run, CPU)) as work:
        for progress in work:
            if progress.note == "Attacking":
                break
            if stored != (stored := len(project.records.under("runs"))):
                result = runner.as_it_stands(project, run)
                kinds = set(map(type, result.blocks))
                assert Verdict not in kinds
                attacked |= {result.summary.get("images_attacked", 0)}
                mapped |= Scatter in kinds and max(attacked) < 198
    assert mapped and len(attacked - {0}) >= 3


def test_an_audit_that_is_stopped_and_resumed_equals_an_unbroken_one(passed):
    project, run = again(passed)
    for note in ("Seeking", "Measuring uncertainty", "Attacking", "Degrading"):
        with closing(runner.execute(project, run, CPU)) as work:
            next(progress for progress in work if progress.note.startswith(note))
        assert project.result(run).summary["verdict"] == "inconclusive"
    assert finish(runner.execute(project, run, CPU)).summary == passed.summary


def test_a_time_budget_buys_fewer_images_and_the_same_attack(passed, gaps, monkeypatch):
    fake_speed(monkeypatch, 0.1)
    project, run = again(passed, {"time_budget": 3000})
    summary = finish(runner.execute(project, run, CPU)).summary
    assert 10 < summary["sample"] == summary["images"] < 100
    assert summary["robust_accuracy"] == (gaps[: summary["sample"]] >= 5).mean()
    assert "The time budget is too short." in summary["skipped"].values()
    parts = {part.method: part for part in project.runs() if part.parent == run}
    assert parts["worst-case"].params["effort"] == "standard"


@pytest.mark.parametrize("when", ["Scoring", "Seeking", "Attacking", "Degrading"])
def test_an_audit_that_runs_out_of_time_cannot_pass(passed, monkeypatch, when):
    fake_speed(monkeypatch, 1e-9)
    step = runner._timed_step

    def slow(job, work):
        progress = step(job, work)
        if progress and progress.note.startswith(when) and job.run.parent is None:
            job.run = replace(job.run, seconds=2000)
        return progress

    monkeypatch.setattr(runner, "_timed_step", slow)
    project, run = again(passed, {"time_budget": 1000, "min_robust_accuracy": 0})
    summary = finish(runner.execute(project, run, CPU)).summary
    assert (summary["verdict"], summary["doubts"]) == ("inconclusive", ["cut_short"])
    assert summary["sample"] == 198


def test_the_estimate_grows_with_the_preset_and_stores_nothing(passed, monkeypatch):
    project, inputs = passed._project, passed._project.run_info(passed.id).inputs
    before = project.records.under("runs"), project.records.under("shared")
    assert runner.estimate(project, "audit", {}, inputs, CPU) > 0
    assert runner.estimate(project, "accuracy", {}, inputs, CPU) is None
    fake_speed(monkeypatch, 0.001)
    presets = ("quick", "standard", "thorough")
    seconds = [runner.estimate(project, "audit", {"preset": p}, inputs, CPU) for p in presets]
    assert seconds[0] < seconds[1] < seconds[2]
    assert before == (project.records.under("runs"), project.records.under("shared"))


def test_marks_show_both_counts_and_never_earn_a_pass(gaps, tmp_path):
    images, labels, _ = subjects.problem()
    settings = {"epsilon": "5/255", "min_robust_accuracy": 0.95}
    with fissure.open_project(tmp_path / "p.h5") as opened:
        data = fissure.load_data(images, labels)
        run = fissure.run("audit", subjects.model(), data, project=opened, **settings)
        project = run._project
        key = project.result(run.id).sets[0].key
        attacked = project.stage_images(SetRef(key))
        for row in np.flatnonzero(gaps < 5):
            set_mark(project, key, row, attacked, "mislabelled" if gaps[row] < 0 else "changed")
        runner.refresh(project, run.id)
    with fissure.open_project(tmp_path / "p.h5") as opened:
        summary = opened.runs[0].summary
    wrong = (gaps < 0).sum()
    assert summary["marked"] == {"mislabelled": wrong, "changed": (gaps < 5).sum() - wrong}
    assert summary["unmarked_clean_accuracy"] == summary["unmarked_robust_accuracy"] == 1
    assert (summary["verdict"], summary["robust_accuracy"]) == ("fail", (gaps >= 5).mean())


def test_a_wrong_label_follows_the_source_and_a_change_follows_the_pixels(passed):
    project = passed._project.scratch()
    keys = {shown.name: shown.key for shown in project.result(passed.id).sets}
    sets = {name: project.stage_images(SetRef(key)) for name, key in keys.items()}

    def marked(name):
        marks = marks_of(project, keys[name], sets[name])
        return {int(sets[name].source[row]): marks[row] for row in np.flatnonzero(marks != "")}

    chosen = sets["Attacked"].take(np.array([9, 4]))
    wrong, changed = chosen.source.tolist()
    set_mark(project, keys["Attacked"], 0, chosen, "mislabelled")
    set_mark(project, keys["Attacked"], 1, chosen, "changed")
    assert (
        marked("Attacked") == marked("Attacked (map)") == {changed: "changed", wrong: "mislabelled"}
    )
    assert marked("Smallest change") == marked("Corrupted") == {wrong: "mislabelled"}
    set_mark(project, keys["Unchanged"], 9, sets["Unchanged"], None)
    assert marked("Attacked") == {changed: "changed"}


def test_the_demo_model_fails_at_a_large_budget(command, digits_file, tmp_path):
    subject = ("--model", resources.DEMO_MODEL, "--data", digits_file, "--limit", 16)
    outcome = command("audit", "--project", tmp_path / "p.h5", *subject, "--set", "epsilon=0.3")
    assert outcome.status == 1
    assert "FAIL" in outcome.out and "No class withstands the attack" in outcome.out
    assert "confirm the architecture" in outcome.out
    assert "This should take" in outcome.err


def test_a_random_model_must_meet_the_criterion_in_a_single_pass():
    class Fickle(torch.nn.Module):
        """Under attack, two times in ten, it leans slightly to the other answer."""

        def __init__(self):
            super().__init__()
            self.network = subjects.network()

        def forward(self, images):
            logits = self.network(images)
            unsure = (logits[:, :1] - logits[:, 1:]).abs() < 4.7  # only under attack
            flips = unsure & (torch.rand(len(logits), 1) < 0.2)
            return torch.where(flips, -0.01 * logits, logits + 0.01 * torch.randn_like(logits))

    torch.manual_seed(0)
    images, labels, gaps = subjects.problem()
    model = fissure.load_model(Fickle(), scale=1, mean=0, std=1)
    data = fissure.load_data(images[gaps >= 40], labels[gaps >= 40])
    run = subjects.audit_of(model, data, epsilon="20/255", min_robust_accuracy=0.85)
    measured = {one["criterion"]: one["measured"] for one in run.summary["criteria"]}
    assert measured["robust_accuracy"] == 1
    assert measured["mean_robust_accuracy"] == pytest.approx(0.8, abs=0.07)
    assert run.summary["verdict"] != "pass"


def test_further_checks_are_listed_and_one_that_fails_spoils_nothing(passed, monkeypatch):
    def refuse(job, params):
        yield Progress(0)
        raise fissure.UserError("No neuron is alive.", "Choose another model.")

    swap_method(monkeypatch, "coverage", work=refuse)
    project, run = again(passed, {"preset": "thorough", "further_checks": True}, limit=60)
    result = finish(runner.execute(project, run, CPU))
    assert result.summary["doubts"] == [] and "coverage" not in result.summary
    (table,) = (b for b in result.blocks if isinstance(b, Table) and b.title == "Further checks")
    alarms = [row[2].text for row in table.rows if row[1].text == "False alarms"]
    assert alarms[0] == percent(result.summary["feature-squeezing"]["false_alarm_rate"])
    assert result.summary["kuk-gradient"]["seeds"] > 20
    assert any("No neuron is alive" in b.text for b in result.blocks if isinstance(b, Note))
