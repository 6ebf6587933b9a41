import base64
import csv
import hashlib
import io
import json
import re
import shlex
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

import fissure
from fissure import resources
from fissure.engine.app.export.command_line import quoted
from fissure.engine.app.export.runs import export_rows
from fissure.engine.core.progress import finish
from fissure.engine.jobs.run_info import SetRef
from fissure.engine.report.fonts import fallbacks_for
from fissure.engine.report.pictures import change_picture
from tests.engine.workflows.audit import subjects

CLASSES = ["=1+1 <b>$x^$ {nb}", "图片 Prüfung **é**"]
PLOTS, TABLES = 7, 2  # of the audit
DATA = "it's {{7+7}} & co"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text, self.commands = [], [], "", []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data
        if self.tags[-1:] == ["code"] and data.strip():
            self.commands.append(data)

    def files(self, kind):
        found = (link for link in self.links if link.startswith(f"data:image/{kind}"))
        return [base64.b64decode(link.partition(",")[2]) for link in found]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """An audit (run 1) with awkward names, and its model's twin attacked by FGSM."""
    folder = tmp_path_factory.mktemp("report")
    images, labels, _ = subjects.problem()
    np.savez(folder / f"{DATA}.npz", images=images, labels=labels, class_names=CLASSES)
    path = folder / "my $HOME's 图片.h5"
    model = subjects.model(hidden=True)
    with fissure.open_project(path) as opened:
        settings = {"epsilon": "5/255", "min_class_clean_accuracy": f"{CLASSES[1]}=0.5"}
        data = folder / f"{DATA}.npz"
        fissure.run("audit", model, data, project=opened, seed=3, time_budget=9000, **settings)
        attack = fissure.run("fgsm", subjects.model(True), project=opened, epsilon=0.1, limit=20)
        fissure.run("accuracy", inputs=[attack])
    return path


def test_the_page_stands_alone_and_names_stay_text(command, project, tmp_path):
    assert command("report", project, 1, "--to", tmp_path / "r.html").status == 0
    page = Page(tmp_path / "r.html")
    assert all(link.startswith("data:image/") for link in page.links)
    assert not {"b", "script", "link"} & set(page.tags)
    for text in (*CLASSES, DATA, "Pass", f"fissure {fissure.__version__}", "everyday damage"):
        assert text in page.text
    drawn = ["".join(ElementTree.fromstring(svg).itertext()) for svg in page.files("svg")]
    assert len(drawn) == PLOTS and all(name in drawn[2] for name in CLASSES)
    pixels = np.asarray(Image.open(io.BytesIO(page.files("png")[0])))
    original = pixels[::42, ::42]
    assert np.array_equal(pixels, original.repeat(42, 0).repeat(42, 1))
    assert any(np.array_equal(original, image) for image in subjects.problem()[0])


def test_the_printed_commands_repeat_the_runs(command, project, tmp_path, monkeypatch):
    copy = shutil.copy(project, tmp_path)
    monkeypatch.chdir(tmp_path)
    before = [run for run in command.json("show", copy)["runs"] if not run["parent"]]
    command.json("report", copy, "--to", tmp_path / "r.html")
    lines = Page(tmp_path / "r.html").commands
    for run, line in zip(before, lines, strict=True):
        words = shlex.split(line)
        if sys.platform == "win32":  # PowerShell doubles a quote inside quotes
            words = [
                a.replace("''", "'") or b for a, b in re.findall(r"'((?:''|[^'])*)'|(\S+)", line)
            ]
        else:
            shell = subprocess.run(["sh", "-c", f"printf '%s\\n' {line}"], capture_output=True)
            assert shell.stdout.decode().splitlines() == words
        assert words[0] == "fissure"
        assert command.json(*words[1:])["summary"] == run["summary"]


def test_quotes_for_powershell():
    assert quoted("C:\\a\\p.h5", "win32") == "C:\\a\\p.h5"
    assert quoted("it's $x", "win32") == "'it''s $x'"


@pytest.mark.skipif(not shutil.which("pdftotext"), reason="needs Poppler to read the PDF")
def test_the_pdf_says_the_same(command, project, tmp_path):
    assert command("report", project, "--to", tmp_path / "r.PDF").status == 0
    read = subprocess.run(["pdftotext", "-raw", tmp_path / "r.PDF", "-"], capture_output=True)
    text = "".join(read.stdout.decode().split())
    legible = fallbacks_for(CLASSES[1]).legible(CLASSES[1])
    for said in ("Pass", CLASSES[0], legible, DATA, "fissure audit --project", "ε = 5/255"):
        assert "".join(said.split()) in text


def test_a_character_that_no_font_has_is_spelt_out():
    assert fallbacks_for("a\U000e0fff").legible("a\U000e0fff\x1b") == "a[U+E0FFF]\ufffd"


def test_the_printed_magnification_is_the_one_used():
    original = np.full((3, 1, 2), 100 / 255, np.float32)
    shown = change_picture(original, original + np.array([4, -1], np.float32) / 255)
    pixels = np.asarray(Image.open(io.BytesIO(shown.content)))
    assert shown.detail == "×63"
    assert pixels[0, [0, -1], 0] == pytest.approx([(255 + 63 * 4) / 2, (255 - 63) / 2], abs=0.51)


def test_tables_and_plots_export(command, project, tmp_path):
    assert command("export", project, 1, "--chart", "all", "--to", tmp_path / "all").status == 0
    assert len(list((tmp_path / "all").iterdir())) == 3 * PLOTS + TABLES
    with next((tmp_path / "all").glob("3 *.csv")).open(encoding="utf-8-sig") as file:
        rows = list(csv.reader(file))
    with fissure.open_project(project, read_only=True) as opened:
        sample = opened.runs[0].columns["source"]
    _, labels, gaps = (values[sample] for values in subjects.problem())
    assert [row[0] for row in rows[1:]] == [f"'{CLASSES[0]}", CLASSES[1]]
    assert float(rows[2][1]) == pytest.approx(100 * (gaps[labels == 1] >= 5).mean())
    assert command("export", project, 1, "--chart", "vro", "--to", tmp_path / "m.png").status == 0
    assert Image.open(tmp_path / "m.png").format == "PNG"
    for which, said in (("accuracy", "Choose from"), ("criteria", "is a table"), ("99", "Choose")):
        assert said in command.refused("export", project, 1, "--chart", which, "--to", "x.png")


def test_chosen_rows_export_and_classes_keep_their_own_folders(tmp_path):
    images, labels, _ = subjects.problem()
    np.savez(tmp_path / "d.npz", images=images, labels=labels, class_names=["../A", "..\\a"])
    run = fissure.run("fgsm", subjects.model(), tmp_path / "d.npz", limit=6)
    project = run._project
    chosen = SetRef(project.sets_of(run.id)[0].key, (5, 2))
    finish(export_rows(project, [chosen], tmp_path / "out"))
    files = sorted(tmp_path.rglob("*.png"), key=lambda file: file.name)
    assert [file.parent.relative_to(tmp_path / "out").name for file in files] == ["_a (2)", "_A"]
    for file, row in zip(files, (5, 2), strict=True):
        assert np.array_equal(Image.open(file), np.rint(run.images[row, 0] * 255))


@pytest.mark.parametrize(
    "name", ["r.docx", "folder.html", "file/r.html", "p.html", "x" * 300 + ".pdf"]
)
def test_a_bad_report_path_is_refused_before_any_work(command, digits_file, tmp_path, name):
    (tmp_path / "folder.html").mkdir()
    (tmp_path / "file").touch()
    subject = ("--model", resources.DEMO_MODEL, "--data", digits_file)
    command.refused(
        "audit", "--project", tmp_path / "p.html", *subject, "--report", tmp_path / name
    )
    assert not (tmp_path / "p.html").exists()


def test_the_demo_writes_a_project_and_a_report(command, tmp_path):
    outcome = command("demo", "--out", tmp_path, "--limit", 16, "--json")
    told = json.loads(outcome.out)
    assert (outcome.status, told["summary"]["verdict"]) == (0, "fail")
    assert (tmp_path / "demo.h5").samefile(told["project"])
    assert (tmp_path / "demo.html").samefile(told["report"])
    digest = hashlib.sha256(resources.DEMO_MODEL.read_bytes()).hexdigest()
    assert digest in Page(tmp_path / "demo.html").text
