"""The `reproduce` method runs a paper's preset plan, and lays it out as the paper's tables."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from msgspec.structs import replace

from fissure import resources
from fissure.engine.jobs.context import Job
from fissure.engine.jobs.method import Method, Takes, register
from fissure.engine.jobs.params import About
from fissure.engine.results.blocks import Block, Cell, Gist, Headline, NextStep, Note, Result, Table
from fissure.engine.workflows.papers.paper import (
    RULE,
    ClaimCheck,
    Departure,
    Paper,
    outcome_of,
    paper_named,
    tally,
)
from fissure.engine.workflows.plans import execute, report
from fissure.engine.workflows.plans.choices import Choices, as_text, tables_of
from fissure.engine.workflows.plans.format import Plan
from fissure.engine.workflows.plans.schedule import read_plan
from fissure.engine.workflows.plans.step_results import StepResults

PaperName = Literal["kuk", "kuk-follow-up", "peacepact", "robot", "mmutant"]
PAPERS: tuple[str, ...] = get_args(PaperName)


def preset_path(paper: str) -> Path:
    return resources.FOLDER / "papers" / f"{paper}.toml"


@cache
def preset(paper: str) -> Plan:
    return read_plan(preset_path(paper))


@dataclass(frozen=True, kw_only=True)
class ReproduceParams(Choices):
    paper: Annotated[PaperName, About("Paper", "Whose tables to make.")] = "kuk"
    size: Annotated[
        Literal["tiny", "quick", "full"],
        About(
            "Size",
            "quick takes minutes on the digits demo, and full has the paper's sample sizes. tiny "
            "only shows that the steps work.",
        ),
    ] = "quick"

    def plan(self) -> Plan:
        paper_named(self.paper)
        return preset(self.paper)


@dataclass(frozen=True)
class LaidOutTable:
    """One table of a paper, with what bears on it."""

    blocks: list[Block]
    checks: list[ClaimCheck]
    departures: list[Departure]


def lay_out(paper: Paper, key: str, results: StepResults) -> LaidOutTable:
    laid = LaidOutTable(blocks=[], checks=[], departures=[])
    for item in paper.layouts[key](results):
        if isinstance(item, ClaimCheck):  # a comparison in NumPy gives no bool that JSON can store
            laid.checks.append(item if item.held is None else replace(item, held=bool(item.held)))
        elif isinstance(item, Departure):
            laid.departures.append(item)
        else:
            laid.blocks.append(item)
    return laid


def describe(job: Job, params: ReproduceParams) -> Result:
    results, paper = StepResults(job), paper_named(params.paper)
    keys = [key for key in results.schedule.tables if key in paper.layouts]
    laid = {key: lay_out(paper, key, results) for key in keys}
    checks = list(dict.fromkeys(check for one in laid.values() for check in one.checks))
    departures = [*paper.departures, *(d for one in laid.values() for d in one.departures)]
    departures = list(dict.fromkeys(departures))
    every_table = keys == tables_of(params.plan(), Choices(), results.subject)
    outcome, detail = outcome_of(checks, every_table=every_table), tally(checks)
    if params.size == "tiny":
        outcome, detail = "not tested", ""
    if detail and not (every_table and job.run.complete):
        detail += " so far" if every_table else " in the chosen tables"
    claim = Headline("The main claim", outcome.capitalize(), detail, paper.claim)
    blocks: list[Block] = [*_opening(job, params, checks, every_table), claim]
    blocks += [report.steps_headline(results), *report.skip_notes(results)]
    if params.size == "tiny":
        blocks.append(Note("At the tiny size, the figures say nothing of the paper.", "warning"))
    if checks:
        rows = ((check.statement, check.outcome, check.evidence) for check in checks)
        header = ("Check", "Outcome", "Evidence")
        blocks.append(_table("The claim, check by check", f"{paper.claim} {RULE}", header, rows))
    blocks += [block for one in laid.values() for block in one.blocks]
    if departures:
        pairs = ((one.what, one.why) for one in departures)
        caption = f"The paper is {paper.citation.rstrip('.')}."
        blocks.append(_table("Departures from the paper", caption, ("What", "Why"), pairs))
    blocks += map(Note, _scope(results))
    summary: dict[str, Any] = {
        "paper": paper.name,
        "claim": outcome,
        "checks": checks,
        "tables": {key: _as_text(one.blocks) for key, one in laid.items()},
        "departures": departures,
    }
    summary |= report.steps_summary(results)
    return Result(summary, tuple(blocks), tuple(results.shown.values()))


def _opening(
    job: Job, params: ReproduceParams, checks: list[ClaimCheck], every_table: bool
) -> tuple[Gist, NextStep]:
    held, failed = (sum(check.held is kind for check in checks) for kind in (True, False))
    if params.size == "tiny":
        text = "This trial is too small to say whether the paper's claim holds."
    elif not held + failed:
        text = "No part of the paper's claim has been decided"
        text += "." if job.run.complete else " yet."
    else:
        scope = "" if every_table else " in the chosen tables"
        text = (
            f"Of the {len(checks)} checks of the paper's claim{scope}, {held} held on this model "
            f"and {failed} did not"
        )
        left = len(checks) - held - failed
        text += f", with {left} {'' if job.run.complete else 'still '}undecided." if left else "."
    step = NextStep(
        "Audit the model, to learn what it can be trusted with.",
        "A paper's tables test its methods, and not whether this model is fit for use.",
        method="audit",
        button="Audit the model",
    )
    return Gist(text), step


def _table(title: str, caption: str, header: tuple[str, ...], rows: Iterable[Any]) -> Table:
    return Table(title, caption, header, tuple(tuple(map(Cell, row)) for row in rows))


def _as_text(blocks: list[Block]) -> list[dict[str, Any]]:
    return [
        {"title": b.title, "header": b.header, "rows": [[c.text for c in row] for row in b.rows]}
        for b in blocks
        if isinstance(b, Table)
    ]


def _scope(results: StepResults) -> list[str]:
    subject, model = results.subject_title, results.model
    measured = f"Our figures are of {model.name if model else 'a model that is being trained'}"
    published = f"The settings and the published figures are those of the paper's {subject}"
    if results.own:
        published += ", the subject most like this model"
    values = ", ".join(f"{name}={as_text(value)}" for name, value in results.values.items())
    return [
        f"{measured}, scored on {results.job.data.name}. {published}.",
        "Below a figure stand its counts and its 95% interval.",
        f"Values: {values}.",
    ]


register(
    Method(
        name="reproduce",
        title="Reproduce a paper",
        step=None,
        about="Runs a paper's experiments, and sets our figures beside the published ones.",
        params=ReproduceParams,
        begin=execute.begin,
        work=execute.work,
        describe=describe,
        takes=(Takes.MODEL_IF_ANY, Takes.EVALUATION),
        usual_limit=None,
        plan_source="paper",
    )
)
