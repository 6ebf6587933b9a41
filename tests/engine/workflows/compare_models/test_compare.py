import numpy as np
import pytest
import torch
from torch import nn

import fissure
from fissure import resources
from fissure.engine.results.blocks import Finding, matching
from fissure.engine.results.paired_difference import PairedChange
from tests.support import demo_network, evaluation_rows, plain

QUICK = {"epsilon": 0.05, "effort": "quick", "attacked": 20}


def biased():
    """The demo's model, with a weakness for one class."""
    network = demo_network()
    network[-1].bias.data[8] += 13
    return network


def test_the_paired_interval_matches_its_formula_and_keeps_its_promise():
    # By hand: 13/102 and 5/102 differ by 0.07843, with a standard error of 0.04086.
    assert PairedChange(12, 4, 100, 100).bounds() == pytest.approx((-0.00166, 0.15852), abs=1e-4)
    draws = np.random.default_rng(0).multinomial(60, [0.08, 0.02, 0.9], 2000)
    bounds = np.array([PairedChange(up, down, 60, 60).bounds() for up, down, _ in draws])
    assert ((bounds[:, 0] <= 0.06) & (bounds[:, 1] >= 0.06)).mean() > 0.94


def test_counts_and_galleries_agree_with_plain_pytorch(digits, digits_file):
    run = fissure.run(
        "compare", plain(demo_network()), digits_file, against=plain(biased()), limit=200, **QUICK
    )
    rows = evaluation_rows(*digits)[:200]
    images = torch.tensor(digits[0][rows, None]) / 255
    before, after = (
        n(images).argmax(1).numpy() == digits[1][rows] for n in (demo_network(), biased())
    )
    summary = run.summary
    assert (summary["original"]["clean_accuracy"], summary["clean_accuracy"]) == (
        before.mean(),
        after.mean(),
    )
    assert summary["clean_regressed"] == (before & ~after).sum() > 5
    assert summary["clean_change_interval"][1] < 0
    assert summary["robust_change"] == pytest.approx(
        summary["robust_accuracy"] - summary["original"]["robust_accuracy"]
    )
    findings = [b for b in run._project.result(run.id).blocks if isinstance(b, Finding)]
    regressed = [matching(f.images, run.columns) for f in findings if "Regressed" in f.text]
    assert [rows.sum() for rows in regressed] == [
        summary["robust_regressed"],
        summary["clean_regressed"],
    ]
    for rows in regressed:
        answers = biased()(torch.tensor(run.images[rows])).argmax(1).numpy()
        assert (answers != run.columns["label"][rows]).all()


def test_a_second_file_on_the_command_line_with_a_report(command, digits_file, tmp_path):
    torch.save(biased().state_dict(), tmp_path / "other.pt")
    settings = [word for pair in QUICK.items() for word in ("--set", "{}={}".format(*pair))]
    start = ("run", "compare", "--project", tmp_path / "p.h5", "--limit", 30, *settings)
    subject = ("--model", resources.DEMO_MODEL, "--data", digits_file)
    assert "second model" in command(*start, *subject).err
    first = command.json(
        *start, "--against", tmp_path / "other.pt", "--report", tmp_path / "r.html"
    )
    page = (tmp_path / "r.html").read_text("utf-8")
    assert "other.pt" in page and "--against project:2" in page
    assert command.json(*start)["summary"] == first["summary"]


def test_models_that_cannot_see_the_same_images_are_refused(digits_file):
    wider = nn.Sequential(nn.Conv2d(3, 1, 1), demo_network())
    with pytest.raises(fissure.UserError, match="same images"):
        fissure.run("compare", plain(demo_network()), digits_file, against=plain(wider), **QUICK)


def test_two_models_are_not_each_scored_against_their_own_answers(digits):
    unlabelled = fissure.load_data(digits[0][:40])
    other = demo_network()
    other[-1].bias.data[8] += 1000
    with pytest.raises(fissure.UserError, match="own answers"):
        fissure.run("compare", plain(demo_network()), unlabelled, against=plain(other), **QUICK)
