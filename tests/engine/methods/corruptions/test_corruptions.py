import numpy as np
import pytest
import torch

import fissure
from fissure.engine.app.export.report_examples import columns_of
from fissure.engine.catalogue import method_named
from fissure.engine.core.errors import UserError
from fissure.engine.core.progress import finish
from fissure.engine.data.readers.arrays.images import from_arrays
from fissure.engine.jobs import runner
from fissure.engine.jobs.params import build
from fissure.engine.methods.corruptions import schedule
from fissure.engine.results.blocks import (
    Gist,
    Headline,
    Heatmap,
    NextStep,
    Note,
    Pictures,
    matching,
)
from tests.engine.workflows.audit import subjects
from tests.support import CPU, demo_network, demo_project

SOME = "noise,contrast,shift,occlusion"


@pytest.fixture(scope="module")
def subject(digits):
    model = fissure.load_model(demo_network(), scale=1, mean=0, std=1)
    return model, fissure.load_data(digits[0][:20], digits[1][:20])


def test_each_cell_is_the_accuracy_on_the_images_that_it_leads_to(subject):
    run = fissure.run("corruptions", *subject)
    images, columns = run.images, run.columns
    assert len(images) == 20 * 65
    assert np.array_equal(np.rint(images * 255) / np.float32(255), images)
    right = demo_network()(torch.from_numpy(images)).argmax(1).numpy() == columns["label"]
    (grid,) = subjects.blocks(run, Heatmap)
    assert len(grid.cells) == 65 and not right.all()
    for row, column, value in grid.cells:
        chosen = matching((*grid.rows[row].images, *grid.columns[column].images), columns)
        assert columns["source"][chosen].tolist() == list(range(20))
        assert value == pytest.approx(100 * right[chosen].mean())
    assert any("does not apply to grey" in note.text for note in subjects.blocks(run, Note))


def test_an_images_damage_depends_on_neither_its_shard_nor_the_other_kinds(subject):
    whole = fissure.run("corruptions", *subject, kinds=SOME, keep=20)
    part = fissure.run("corruptions", *subject, kinds="noise", keep=3)
    assert (len(part.images), part.summary["images"]) == (15, 20)
    assert part.summary["cells"] == whole.summary["cells"][:5]
    assert np.array_equal(part.images, whole.images[whole.columns["corruption"] == "noise"][:15])


def test_too_few_images_to_tell_do_not_read_as_failures(subject):
    run = fissure.run("corruptions", *subject, kinds="contrast", severity=1, limit=3)
    assert subjects.blocks(run, Headline)[0].value == "Not settled"


def test_a_colour_cast_alone_is_refused_for_grey_images(subject):
    with pytest.raises(UserError, match="does not apply to grey"):
        fissure.run("corruptions", *subject, kinds="colour-cast")


def test_a_sample_finds_the_levels_of_the_whole_grid_and_resumes(digits, monkeypatch):
    monkeypatch.setitem(schedule._OPERATIONS, "standard", 1.4e10)  # as if the model were large
    project, inputs = demo_project(from_arrays("d", digits[0][:200], digits[1][:200], "evaluation"))
    settings = {"kinds": SOME, "min_accuracy": 0.9, "severity": 4}
    full, unbroken, stopped = (
        runner.start(project, "corruptions", settings | {"effort": effort}, inputs)
        for effort in ("full", "standard", "standard")
    )
    work = runner.execute(project, stopped, CPU)
    next(step for step in work if step.fraction > 0.3)
    work.close()
    whole, sampled, resumed = (
        finish(runner.execute(project, run, CPU)) for run in (full, unbroken, stopped)
    )
    assert resumed.summary == sampled.summary
    assert sum(cell["images"] for cell in sampled.summary["cells"]) < 0.45 * 200 * 20
    states = [one["state"] for one in sampled.summary["conditions"]]
    assert {"met", "missed"} <= set(states)
    for exact, found in zip(*(one.summary["conditions"] for one in (whole, sampled)), strict=True):
        earliest, latest = found["breaks_between"]
        assert (earliest or 6) <= (exact["breaks_at"] or 6) <= (latest or 6)
        assert found["state"] == exact["state"]
        assert found["state"] == "missed" or found["accuracy"] == exact["accuracy"]

    columns = columns_of(project, sampled)
    (block,) = (one for one in sampled.blocks if isinstance(one, Pictures))
    assert [matching(one.shown, columns).sum() for one in block.pictures] == [1] * 5
    failing = matching(block.pictures[1].images, columns)
    assert failing.sum() > 5 and (columns["prediction"] != columns["label"])[failing].all()


@pytest.mark.parametrize(
    ("settings", "words", "method"),
    [
        ({"kinds": "contrast,shift", "severity": 5}, "breaks under", "harden"),
        ({"kinds": "noise", "severity": 1, "min_accuracy": 0.5}, "bears slight", "worst-case"),
        ({"kinds": "noise", "severity": 1, "min_accuracy": 0.9}, "still open", "corruptions"),
    ],
)
def test_it_opens_with_what_was_found_and_a_step_that_fits(subject, settings, words, method):
    run = fissure.run("corruptions", *subject, levels=False, **settings)
    (gist,), (step,) = subjects.blocks(run, Gist), subjects.blocks(run, NextStep)
    worst = min(run.summary["conditions"], key=lambda one: one["accuracy"])
    assert words in gist.text and f"right on {round(20 * worst['accuracy'])} of 20" in gist.text
    assert step.method == method and build(method_named(method).params, step.settings)
