"""A report as a PDF on A4 pages."""

import io
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from fpdf import FontFace

from fissure.engine.core.progress import Progress, Work
from fissure.engine.report import fonts, plots
from fissure.engine.report.document import (
    CASES_ACROSS,
    COLOURS,
    PICTURE_NOTE,
    Case,
    Facts,
    IllustratedFinding,
    Illustration,
    Plate,
    Plot,
    Report,
    Section,
)
from fissure.engine.report.pdf_front_page import front_page
from fissure.engine.report.pdf_pages import GAP, LEADING, Pages
from fissure.engine.report.style import outcome_word, standing
from fissure.engine.results.blocks import Headline, NextStep, Table, Verdict

_PICTURE = 17.5  # millimetres
_PLATE_ACROSS = 5
_COMMAND_WIDTH = 94  # characters


def _rows(items: Sequence[Any], across: int) -> list[Sequence[Any]]:
    return [items[start : start + across] for start in range(0, len(items), across)]


def as_pdf(report: Report) -> Work[bytes]:
    pages = Pages(report)
    if report.front_page:
        front_page(pages, report, report.front_page)
        pages.add_page()
        pages.start_section("Details")
        pages.paragraph("Details", 19, bold=True)
    else:
        pages.paragraph(report.title, 19, bold=True)
        pages.paragraph(report.byline, 9, "muted")
        if not report.signing.is_blank:
            pages.ln(2)
            _grid(pages, report.signing.rows(), col_widths=(2, 8), first_row_as_headings=False)
    pages.ln(4)
    for number, section in enumerate(report.sections):
        if number:
            pages.add_page()
        if len(report.sections) > 1:
            pages.paragraph(section.title, 16, "clean", bold=True)
            pages.ln(2)
        for _ in _section(pages, section):
            yield Progress(number / len(report.sections))
    return bytes(pages.output())


def _section(pages: Pages, section: Section) -> Iterator[None]:
    if section.verdict:
        _verdict(pages, section.verdict)
    if section.gist:
        pages.paragraph(section.gist, 13, bold=True)
        _steps(pages, section.steps)
        pages.ln(3)
    if section.about:
        pages.paragraph(section.about)
        pages.ln(3)
    for scenario in section.scenarios:
        pages.room_for(20)
        pages.paragraph(scenario.question, 10.5, bold=True)
        outcome = f"{outcome_word(scenario)} ({standing(scenario).lower()})"
        pages.paragraph(outcome, colour=scenario.outcome or "muted", bold=True)
        _bullets(pages, scenario.reasons or [scenario.answer])
        pages.ln(3)
    for row in _rows(section.headlines, 3):
        pages.room_for(40)
        pages.side_by_side([partial(_headline, pages, one) for one in row], 3)
    for text in section.warnings:
        pages.paragraph(f"Warning: {text}", colour="inconclusive")
        pages.ln(1.5)
    if section.findings or section.examples:
        pages.heading("What was found" if section.findings else "Examples", 45)
        pages.paragraph(PICTURE_NOTE, 8, "muted")
        pages.ln(2)
        for finding in section.findings or [IllustratedFinding("", section.examples)]:
            yield None
            _finding(pages, finding)
    if not section.gist:
        _steps(pages, section.steps)
    for plate in section.plates:
        yield None
        _plate(pages, plate)
    if section.plots:
        pages.heading("Plots", 90)
    for row in _rows(section.plots, 2):
        yield None
        pages.room_for(70 + 4 * max(pages.lines_of(plot.caption, 8, 84) for plot in row))
        pages.side_by_side([partial(_plot, pages, plot, section) for plot in row], 2)
    for table in section.tables:
        yield None
        _table(pages, table)
    told = {"What was assumed": section.assumptions, "Notes": [n.text for n in section.notes]}
    for heading, texts in told.items():
        if texts:
            pages.heading(heading)
            _bullets(pages, texts)
    pages.heading("For the record", 40)
    for facts in section.facts:
        _facts(pages, facts)
    _command(pages, section)


def _steps(pages: Pages, steps: Sequence[NextStep]) -> None:
    if steps:
        pages.heading("What to do next")
    for step in steps:
        pages.room_for(15)
        pages.paragraph(step.text, bold=True)
        pages.paragraph(step.evidence, colour="muted")
        pages.ln(1.5)


def _command(pages: Pages, section: Section) -> None:
    """A line that is too long gets smaller type: broken, it would not run."""
    text = _broken(section)
    lines = text.split("\n")
    size = max(8 * min((_COMMAND_WIDTH + 3) / max(*map(len, lines), 1), 1), 4)
    pages.heading("To repeat it", 18 + size * LEADING * len(lines))
    pages.paragraph(section.command_note, 8.5, "muted")
    if section.command:
        pages.ln(1.5)
        pages.set_fill_color(COLOURS["wash"])
        pages.paragraph(text, size, font="code", fill=True, padding=2.5)


def _broken(section: Section) -> str:
    """The command in lines that still run when they are copied from the page."""
    lines = section.command[:1]
    for piece in section.command[1:]:
        if len(lines[-1]) + len(piece) < _COMMAND_WIDTH:
            lines[-1] += f" {piece}"
        else:
            lines.append(piece)
    return f" {section.continuation}\n".join(lines)


def _bullets(pages: Pages, texts: Sequence[str], indent: float = 0) -> None:
    for text in texts:
        pages.room_for(5)
        pages.set_x(pages.l_margin + indent)
        pages.paragraph("•", width=4, new_x="RIGHT", new_y="TOP")
        pages.paragraph(text)
        pages.ln(0.8)


def _verdict(pages: Pages, verdict: Verdict) -> None:
    top, page = pages.y, pages.page
    pages.set_x(pages.l_margin + GAP)
    pages.paragraph(verdict.outcome.capitalize(), 22, verdict.outcome, bold=True)
    pages.paragraph(verdict.sentence, 11.5, bold=True)
    pages.ln(1.5)
    _bullets(pages, verdict.reasons, GAP)
    pages.set_xy(pages.l_margin + GAP, pages.y + 1)
    pages.paragraph(verdict.scope, 8.5, "muted")
    if pages.page == page:
        pages.set_fill_color(COLOURS[verdict.outcome])
        pages.rect(pages.l_margin, top + 1, 1.8, pages.y - top - 1, "F")
    pages.ln(GAP)


def _headline(pages: Pages, headline: Headline, width: float) -> None:
    pages.line(pages.x, pages.y, pages.x + width, pages.y)
    pages.set_xy(pages.x, pages.y + 1.5)
    pages.paragraph(headline.value, 18, bold=True, width=width)
    pages.paragraph(headline.label, 8.5, bold=True, width=width)
    for text in filter(None, (headline.detail, headline.help)):
        pages.paragraph(text, 7.5, "muted", width=width)


def _finding(pages: Pages, finding: IllustratedFinding) -> None:
    captions = (f"{one.caption}\n{one.detail}" for case in finding.cases for one in case)
    heights = (_PICTURE + 6 * LEADING * pages.lines_of(text, 6, _PICTURE) for text in captions)
    height = max(heights, default=0)
    pages.room_for(9.5 * LEADING * pages.lines_of(finding.text, 9.5, pages.epw) + 2 + height)
    if finding.text:
        pages.paragraph(finding.text)
    pages.ln(1.5)
    across = CASES_ACROSS[max(map(len, finding.cases), default=1)]
    for row in _rows(finding.cases, across):
        pages.room_for(height)
        pages.side_by_side([partial(_case, pages, case) for case in row], across)


def _case(pages: Pages, case: Case, width: float) -> None:
    left, top, bottom = pages.x, pages.y, pages.y
    for number, picture in enumerate(case):
        x, scale = left + number * (_PICTURE + 0.75), _PICTURE / max(picture.width, picture.height)
        high = picture.height * scale
        pages.image(io.BytesIO(picture.content), x, top, picture.width * scale, high)
        pages.set_xy(x, top + high + 0.5)
        pages.paragraph(picture.caption, 6, "muted", width=_PICTURE)
        pages.paragraph(picture.detail, 6, width=_PICTURE)
        bottom = max(bottom, pages.y)
    pages.set_y(bottom)


def _plate(pages: Pages, plate: Plate) -> None:
    def paint(picture: Illustration, width: float) -> None:
        left, top = pages.x, pages.y
        pages.image(io.BytesIO(picture.content), left, top, width, width, keep_aspect_ratio=True)
        pages.set_xy(left, top + width + 1)
        pages.paragraph(picture.caption, 8, bold=True, width=width)
        colour = "muted" if picture.tone == "plain" else picture.tone
        pages.paragraph(picture.detail, 7, colour, width=width)

    pages.heading(plate.title, 65)
    pages.paragraph(plate.caption, 8, "muted")
    pages.ln(2)
    side = (pages.epw + GAP) / _PLATE_ACROSS - GAP
    for row in _rows(plate.pictures, _PLATE_ACROSS):
        lines = max(pages.lines_of(f"{one.caption}\n{one.detail}", 8, side) for one in row)
        pages.room_for(side + 8 * LEADING * lines)
        pages.side_by_side([partial(paint, one) for one in row], _PLATE_ACROSS)


def _plot(pages: Pages, plot: Plot, section: Section, width: float) -> None:
    left = pages.x
    pages.paragraph(plot.title, 10, bold=True, width=width)
    height = width * plots.SIZE[1] / plots.SIZE[0]
    png = io.BytesIO(plots.draw(plot, section.columns, "png"))
    pages.image(png, left, pages.y + 1, width, height, alt_text=fonts.drawable(plot.title))
    pages.set_xy(left, pages.y + height + 2)
    pages.paragraph(plot.caption, 8, "muted", width=width)


def _grid(pages: Pages, rows: Sequence[Sequence[str]], **options: Any) -> None:
    pages.set_font("text", size=8 if len(rows[0]) <= 7 else 6)
    pages.set_text_color(COLOURS["text"])
    pages.set_fill_color("#FFFFFF")
    with pages.table(
        borders_layout="HORIZONTAL_LINES",
        line_height=4,
        text_align="LEFT",
        v_align="TOP",
        padding=(1, 2, 1, 0),
        headings_style=FontFace(emphasis="B"),
        **options,
    ) as grid:
        for row in rows:
            grid.row([pages.legible(text[:600]) for text in row])  # a row must fit on a page
    pages.ln(3)


def _table(pages: Pages, table: Table) -> None:
    rows = [table.header, *([cell.text for cell in row] for row in table.rows)]
    pages.heading(table.title, 35)
    pages.paragraph(table.caption, 8, "muted")
    pages.ln(1.5)
    longest = [
        max(len(line) for text in column for line in text.split("\n"))
        for column in zip(*rows, strict=True)
    ]
    _grid(pages, rows, col_widths=[min(length, 36) + 4 for length in longest])


def _facts(pages: Pages, facts: Facts) -> None:
    pages.room_for(25)
    pages.paragraph(facts.heading, 10, bold=True)
    _grid(pages, facts.rows, col_widths=(3, 7), first_row_as_headings=False)
