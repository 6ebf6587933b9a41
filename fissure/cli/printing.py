"""Results as text for people and as JSON for programs."""

import json
import sys
import textwrap
from itertools import zip_longest
from typing import Any, TextIO, assert_never

from fissure.cli.terminal import write
from fissure.engine.core.records import to_json
from fissure.engine.jobs.method import Method
from fissure.engine.jobs.run_info import RunInfo
from fissure.engine.report.style import outcome_word, standing
from fissure.engine.results.alarms import alarm_table
from fissure.engine.results.blocks import (
    Bars,
    Curves,
    Finding,
    Gist,
    Headline,
    Heatmap,
    NextStep,
    Note,
    Pictures,
    Result,
    Scatter,
    Scenarios,
    Table,
    Threshold,
    Verdict,
)


def print_json(value: dict[str, Any]) -> None:
    text = json.dumps(json.loads(to_json(value)), indent=2)  # ASCII, and with null for NaN
    write(sys.stdout, f"{text}\n")


def print_lines(lines: list[str], stream: TextIO | None = None) -> None:
    for line in lines:  # a name from a file must not be able to send commands to the terminal
        write(stream or sys.stdout, "".join(c if c.isprintable() else " " for c in line) + "\n")


def duration(seconds: float) -> str:
    """Words a time as roughly as an estimate deserves."""
    if seconds < 5:
        return "a few seconds"
    if seconds < 90:
        return f"about {5 * round(seconds / 5)} seconds"
    if seconds < 90 * 60:
        return f"about {round(seconds / 60)} minutes"
    return f"about {round(seconds / 3600):,} hours"


def run_json(run: RunInfo, result: Result) -> dict[str, Any]:
    return {
        "run": run.id,
        "method": run.method,
        "params": run.params,
        "seconds": run.seconds,
        "summary": result.summary,
        "complete": run.complete,
        "parent": run.parent,
    }


def method_json(method: Method) -> dict[str, Any]:
    params = {
        field.key: {
            "type": field.kind,
            "default": field.default,
            "expects": field.expected(),
            "help": field.about.help,
        }
        for field in method.fields
    }
    return {"name": method.name, "title": method.title, "about": method.about, "params": params}


def method_lines(method: Method) -> list[str]:
    lines = textwrap.wrap(f"{method.name}: {method.about}", 100, subsequent_indent="  ")
    for field in method.fields:
        text = f"{field.key}={field.show(field.default)}  {field.about.help} ({field.expected()})"
        lines += textwrap.wrap(text, 100, initial_indent=" " * 4, subsequent_indent=" " * 8)
    return [*lines, ""]


def run_line(run: RunInfo) -> str:
    state = "" if run.complete else f", {run.state}{run.error and ': '}{run.error}"
    part = f", part of run {run.parent}" if run.parent else ""
    return f"Run {run.id}: {run.method} ({run.seconds:.1f} s{part}{state})"


def result_lines(result: Result, *, brief: bool = False) -> list[str]:
    lines: list[str] = []
    for block in result.blocks:
        if brief and not isinstance(block, Verdict | Gist | Scenarios | Headline):
            continue
        match block:
            case Verdict():
                lines.append(f"{block.outcome.upper()}. {block.sentence}")
                told = () if brief else filter(None, (*block.reasons, block.scope))
                lines += [f"  {reason}" for reason in told]
            case Scenarios():
                for one in block.scenarios:
                    lines.append(f"{one.question} {outcome_word(one)} ({standing(one).lower()}).")
                    lines += [] if brief else [f"  {one.answer}"]
            case NextStep():
                lines.append(f"Next: {block.text} {block.evidence}".rstrip())
            case Pictures():
                details = (
                    (one.label, "; ".join(one.detail.splitlines())) for one in block.pictures
                )
                lines += ["", block.title, *(f"  {label}: {text}" for label, text in details), ""]
            case Threshold():
                lines += ["", block.title, *aligned(alarm_table(block)), ""]
            case Headline():
                detail = f" ({block.detail})" if block.detail else ""
                lines.append(f"{block.label}: {block.value}{detail}")
            case Note(tone="warning"):
                lines.append(f"Warning: {block.text}")
            case Gist() | Note() | Finding():
                lines.append(block.text)
            case Table():
                lines += ["", block.title, *aligned(block), ""]
            case Curves() | Scatter() | Bars() | Heatmap():
                pass  # a terminal shows no plots; `export --chart` writes them
            case _:
                assert_never(block)
    return lines


def _cell_lines(text: str) -> list[str]:
    return [line for part in text.split("\n") for line in textwrap.wrap(part, 60) or [""]]


def aligned(table: Table) -> list[str]:
    texts = [table.header, *([cell.text for cell in row] for row in table.rows)]
    cells = ([_cell_lines(text) for text in row] for row in texts)
    rows = [line for row in cells for line in zip_longest(*row, fillvalue="")]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
