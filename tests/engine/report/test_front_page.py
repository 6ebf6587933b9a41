"""The report's first page, and who signs it."""

import shutil
import subprocess
from dataclasses import fields

import numpy as np
import pytest
from PIL import Image

import fissure
from fissure.engine.app.export.report import _section
from fissure.engine.core.progress import finish
from fissure.engine.report.document import IllustratedFinding, Report, Section
from fissure.engine.report.front_page import front_page_of
from fissure.engine.report.pdf import as_pdf
from fissure.engine.report.pictures import picture
from fissure.engine.report.signing import LONGEST_AUTHOR, LONGEST_PURPOSE, Signing
from fissure.engine.results.blocks import NextStep, Scenario, Verdict
from tests.engine.workflows.audit import subjects
from tests.support import demo_network, plain


def section(name):
    """An audit with as much to say as any, in which every sentence holds the name."""
    said = f"The model takes “{name}” for something else in 12 of 100 images, which is too often."
    case = (picture(np.zeros((3, 8, 8), np.float32), name, name),)
    parts = {
        "title": "Audit",
        "about": "",
        "verdict": Verdict("fail", said, scope=said),
        "scenarios": [Scenario(key, f"Question {key}?", "fail", said, True) for key in "abc"],
        "findings": [IllustratedFinding(f"Finding{n}. {said}", [case] * 7) for n in range(5)],
        "steps": [NextStep(f"Step{n}. {said}", said) for n in range(6)],
        "cautions": [said],
        "command_note": "",
    }
    return Section(**{field.name: [] for field in fields(Section)} | parts)


@pytest.mark.skipif(not shutil.which("pdftotext"), reason="needs Poppler to read the PDF")
@pytest.mark.parametrize("name", ["bee", "W" * 100], ids=["short names", "long names"])
def test_the_summary_is_one_page_with_every_part_in_order(name, tmp_path):
    sections = [section(name)]
    signing = Signing("P" * LONGEST_PURPOSE, "A" * LONGEST_AUTHOR, "2030-01-31")
    report = Report(f"Audit of {name}", "", sections, signing, front_page_of(sections))
    (tmp_path / "r.pdf").write_bytes(finish(as_pdf(report)))
    read = subprocess.run(["pdftotext", "-layout", tmp_path / "r.pdf", "-"], capture_output=True)
    first, second, *rest = read.stdout.decode().split("\f")
    downwards = ["Fail", "Question c?", "Finding0", "Finding2", "Step0", "Step3", "Purpose"]
    places = [first.index(words) for words in (*downwards, "31 January 2030", "no certificate")]
    assert places == sorted(places)
    assert first.count("P") >= LONGEST_PURPOSE and first.count("A") >= LONGEST_AUTHOR
    assert second.split()[0] == "Details"
    assert all(
        left not in first and left in "".join([second, *rest]) for left in ("Finding3", "Step5")
    )


def test_signing_is_kept_for_the_project_but_its_date_only_for_the_same_results(command, tmp_path):
    path, page = tmp_path / "p.h5", tmp_path / "r.html"
    images, labels, _ = subjects.problem()
    with fissure.open_project(path) as project:
        data = fissure.load_data(images, labels)
        run = fissure.run("fgsm", subjects.model(), data, project=project, limit=2)
        fissure.run("fgsm", project=project, limit=3, epsilon="2/255")
        run.report(page, purpose="Sorting <b>bees", author="The tester", signed="2030-01-31")

    def shown(*arguments):
        assert command("report", path, *arguments, "--to", page).status == 0
        text = page.read_text(encoding="utf-8")
        return [said in text for said in ("Sorting &lt;b&gt;bees", "The tester", "31 January 2030")]

    assert shown(1) == [True, True, True]
    assert shown(1, 2) == [True, True, False]
    assert "FGSM, ε 2/255 (run 2)" in page.read_text(encoding="utf-8")
    assert shown(1, "--author", "") == [True, False, True]
    assert b"The tester" not in path.read_bytes()
    assert "year, month and day" in command.refused(
        "report", path, "--to", page, "--signed", "1/2/30"
    )


def test_the_first_page_counts_label_edits_and_gives_the_figure_without_them(tmp_path):
    labels = np.arange(40) % 2
    gaps = np.where(np.arange(40) < 4, -6, 30)
    data = fissure.load_data(subjects.images_at(gaps, labels), labels)
    with fissure.open_project(tmp_path / "p.h5") as project:
        fissure.run("accuracy", subjects.model(), data, project=project)
        project.edits().exclude(0, 1, 2)
        run = fissure.run("audit", project=project, preset="quick", conditions="jpeg")
        front = front_page_of([_section(project._project, project._project.run_info(run.id), "")])
    (caution,) = front.cautions
    assert "3 images" in caution and "90% (36 of 40)" in caution
    assert "(36 of 37)" in front.scenarios[0].answer


def test_the_columns_kept_from_a_table_are_no_assumption(tmp_path):
    lines = ["file,label,site,author"]
    for number in range(4):
        Image.new("L", (28, 28), 60 * number).save(tmp_path / f"{number}.png")
        lines.append(f"{number}.png,{number},site {number % 2},someone")
    (tmp_path / "labels.csv").write_text("\n".join(lines))
    run = fissure.run("accuracy", plain(demo_network()), fissure.load_data(tmp_path / "labels.csv"))
    told = _section(run._project, run._project.run_info(run.id), "")
    assert not any("ept from" in text for text in told.assumptions)
    recorded = dict(next(facts.rows for facts in told.facts if facts.heading == "Images"))
    assert "site" in recorded["Further columns"] and "author" in recorded["Further columns"]
