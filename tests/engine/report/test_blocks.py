"""Every kind of block is shown by every output, and an unknown kind is an error."""

import io

import numpy as np
import pytest
from PIL import Image

import fissure
from fissure.cli.printing import result_lines
from fissure.engine.app.export.report import write_report
from fissure.engine.core.progress import finish
from fissure.engine.jobs import runner
from fissure.engine.report.document import Plot, sorted_blocks
from fissure.engine.report.numbers import numbers_of
from fissure.engine.report.pdf_pages import Pages
from fissure.engine.report.plots import draw
from fissure.engine.results.blocks import Gist, NextStep, Note, Result, Verdict, with_one_opening
from tests.engine.report.blocks import BY_WORD, COLUMNS, UnknownBlock
from tests.support import demo_network, plain

PLOTS = {word: block for word, block in BY_WORD.items() if isinstance(block, Plot)}
RESULT = Result(blocks=tuple(BY_WORD.values()))


@pytest.mark.parametrize("plot", PLOTS.values(), ids=lambda plot: type(plot).__name__)
def test_a_plot_has_colour_and_numbers(plot):
    pixels = np.asarray(Image.open(io.BytesIO(draw(plot, COLUMNS, "png"))).convert("RGB"))
    assert (np.ptp(pixels, axis=2) > 60).sum() > 100  # axes and text are grey
    header, rows = numbers_of(plot, COLUMNS)
    assert {len(row) for row in rows} == {len(header)}


def test_both_reports_hold_every_kind(digits, tmp_path, monkeypatch):
    data = fissure.load_data(digits[0][:10], digits[1][:10])
    run = fissure.run("accuracy", plain(demo_network()), data)
    result = Result(blocks=RESULT.blocks, sets=run._project.result(run.id).sets)
    monkeypatch.setattr(runner, "as_it_stands", lambda *_: result)
    written, multi_cell = [], Pages.multi_cell

    def recording(pages, *args, **options):
        written.extend(args)
        return multi_cell(pages, *args, **options)

    monkeypatch.setattr(Pages, "multi_cell", recording)
    for name in ("r.html", "r.pdf"):
        finish(write_report(run._project, [run.id], tmp_path / name))
    page = (tmp_path / "r.html").read_text(encoding="utf-8")
    assert all(word in page and word in written for word in BY_WORD)
    assert page.count("data:image/svg") == len(PLOTS)


def test_a_result_that_takes_over_anothers_blocks_keeps_one_opening():
    own, taken = (Gist("own"), NextStep("own", "")), (Gist("taken"), NextStep("taken", ""))
    note, later, verdict = Note("note"), NextStep("later", ""), Verdict("pass", "")
    assert with_one_opening([note, *own, *taken, note, later]) == (*own, note, note, later)
    assert with_one_opening([verdict, *taken, note, later]) == (verdict, note, later)


def test_the_terminal_prints_all_but_the_plots():
    text = "\n".join(result_lines(RESULT))
    assert {word for word in BY_WORD if word in text} == BY_WORD.keys() - PLOTS.keys()


@pytest.mark.parametrize(
    "show",
    [
        lambda block: draw(block, COLUMNS, "svg"),
        lambda block: numbers_of(block, COLUMNS),
        lambda block: sorted_blocks([block]),
        lambda block: result_lines(Result(blocks=(block,))),
    ],
    ids=["plot", "numbers", "report", "terminal"],
)
def test_an_unknown_kind_is_an_error(show):
    with pytest.raises(AssertionError, match="UnknownBlock"):
        show(UnknownBlock())
