"""Two linear models, whose answers on every image are known beforehand."""

import numpy as np
import pytest
import torch

import fissure
from fissure.engine.app.export.report_examples import columns_of
from fissure.engine.app.window.editing import delete_runs, purge
from fissure.engine.jobs import runner
from fissure.engine.project.project import Project
from fissure.engine.results.blocks import Finding, Gist, Headline, matching
from tests.engine.workflows.audit import subjects
from tests.support import evaluation_rows

STATED = ("--scale", 1, "--mean", 0, "--std", 1)
AUDIT = ("preset=quick", "require=ordinary", "conditions=noise", "min_clean_accuracy=0.9")
SHIFT = 10  # levels, by which the earlier version's boundary lies inside class 0


def write_model(path, *, shift=0):
    network = subjects.network().eval()
    network[1].bias.data[1] = 2 * 16 * shift / 255
    torch.onnx.export(network, (torch.zeros(1, 1, 4, 4),), path, dynamo=False)
    return path


@pytest.fixture
def audited(command, tmp_path):
    images, labels, _ = subjects.problem(400)
    np.savez(tmp_path / "d.npz", images=images, labels=labels)
    model, project = write_model(tmp_path / "v1.onnx", shift=SHIFT), tmp_path / "p.h5"
    given = ("--project", project, "--model", model, "--data", tmp_path / "d.npz", *STATED)
    command.json("run", "audit", *given, *(x for one in AUDIT for x in ("--set", one)), status=1)
    return project


def compare(command, project, model, *more):
    return command.json("run", "compare-versions", "--project", project, "--against", model, *more)


def expected():
    images, labels, gaps = subjects.problem(400)
    rows = evaluation_rows(images, labels)
    now = gaps >= 0
    was = np.where(labels == 0, gaps >= SHIFT, gaps >= -SHIFT)
    return set(rows[(now & ~was)[rows]]), set(rows[(was & ~now)[rows]])


def test_the_audit_is_repeated_on_the_new_version_alone_and_images_are_paired(
    command, audited, tmp_path
):
    found = compare(command, audited, write_model(tmp_path / "v2.onnx"))
    summary, (mended, regressed) = found["summary"], expected()
    assert (summary["mended"], summary["regressed"]) == (len(mended), len(regressed))
    assert mended and regressed
    assert [one["mended"] for one in summary["by_class"]] == [len(mended), 0]
    assert summary["earlier"]["audit"] == "1"

    project = Project.open(audited)
    first, second = (project.run_info(summary[side]["audit"]) for side in ("earlier", "new"))
    assert (second.params, second.seed) == (first.params, first.seed)
    delete_runs(project, ["1"])
    purge(project)
    result = runner.as_it_stands(project, str(found["run"]))
    assert "more often than the earlier one" in result.blocks[0].text
    assert isinstance(result.blocks[0], Gist)
    columns = columns_of(project, result)
    shown = {
        block.text.partition(":")[0]: set(columns["source"][matching(block.images, columns)])
        for block in result.blocks
        if isinstance(block, Finding)
    }
    assert (shown["Mended"], shown["Regressed"]) == (mended, regressed)
    project.records.close()


def test_the_order_of_the_versions_is_that_of_their_import(command, audited, tmp_path):
    second = write_model(tmp_path / "v2.onnx")
    summary = compare(command, audited, "project:1", "--model", second, *STATED)["summary"]
    assert summary["mended"] == len(expected()[0]) and summary["earlier"]["model"] == "1"


def test_only_a_finished_audit_can_be_repeated(command, audited, tmp_path):
    second = write_model(tmp_path / "v2.onnx")
    given = ("--project", audited, "--against", second, "--set", "audit=2")
    assert "not a finished audit" in command.refused("run", "compare-versions", *given)


def test_too_few_images_and_a_brief_attack_are_not_read_as_findings(tmp_path):
    earlier, new = subjects.model(), subjects.model(hidden=True)
    settings = {"preset": "quick", "conditions": "noise", "further_checks": False}
    data = fissure.load_data(*subjects.problem(60)[:2])
    with fissure.open_project(tmp_path / "p.h5") as project:
        fissure.run("audit", earlier, data, project=project, epsilon="5/255", **settings)
        run = fissure.run("compare-versions", against=new, project=project)
        (gist,), headlines = subjects.blocks(run, Gist), subjects.blocks(run, Headline)
    assert "is not shown to be right more or less often" in gist.text
    assert [one.detail.count("at most") for one in headlines] == [0, 0, 2]
