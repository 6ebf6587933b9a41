"""The `plan` method runs the steps of the user's own plan file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from msgspec.structs import replace

from fissure.engine.core.errors import UserError
from fissure.engine.core.wording import counted
from fissure.engine.jobs.context import Job
from fissure.engine.jobs.method import Method, Takes, register
from fissure.engine.jobs.params import About
from fissure.engine.results.blocks import (
    SAVE_A_REPORT,
    Bars,
    Block,
    Cell,
    Curves,
    Gist,
    Headline,
    Heatmap,
    Note,
    Result,
    Scatter,
    Table,
    Verdict,
)
from fissure.engine.workflows.plans import execute, report
from fissure.engine.workflows.plans.choices import Choices
from fissure.engine.workflows.plans.format import Plan
from fissure.engine.workflows.plans.schedule import read_plan
from fissure.engine.workflows.plans.step_results import StepResults, StepRun

_MOST_PLOTS = 12
_WORST_FIRST = ("fail", "inconclusive", "pass")


@dataclass(frozen=True, kw_only=True)
class PlanParams(Choices):
    file: Annotated[str | None, About("Plan", "The plan's .toml file.")] = None

    def plan(self) -> Plan:
        if self.file is None:
            raise UserError("No plan is named.", "Give its file.")
        return read_plan(Path(self.file))


def describe(job: Job, _: PlanParams) -> Result:
    results = StepResults(job)
    runs = [run for task in results.schedule.tasks if (run := results.finished(task))]
    summary, verdict = report.steps_summary(results), _verdict(results, runs)
    blocks: list[Block] = [report.steps_headline(results), *report.skip_notes(results)]
    if verdict:
        summary["verdict"] = verdict.outcome
    if job.run.complete:
        blocks[:0] = [verdict or _gist(results, runs), SAVE_A_REPORT]
    else:
        blocks.insert(0, _gist(results, runs))
    rows = tuple(
        tuple(Cell(text, one.images) for text in (run.name, one.label, one.value, one.detail))
        for run in runs
        for one in (run.relinked(b) for b in run.result.blocks if isinstance(b, Headline))
    )
    if rows:
        caption = results.schedule.about or "The main figures of each step."
        blocks.append(
            Table(results.schedule.title, caption, ("Step", "Figure", "Value", "Detail"), rows)
        )
    for run in runs[:_MOST_PLOTS]:
        plots = (b for b in run.result.blocks if isinstance(b, Curves | Scatter | Bars | Heatmap))
        if plot := next(plots, None):
            blocks.append(replace(run.relinked(plot), title=f"{run.name}: {plot.title}"))
    warned: dict[str, str] = {}
    for run in runs:
        for note in run.result.blocks:
            if isinstance(note, Note) and note.tone in ("warning", "bad"):
                warned.setdefault(note.text, run.name)
    blocks += [Note(f"{name}: {text}", "warning") for text, name in warned.items()]
    return Result(summary, tuple(blocks), tuple(results.shown.values()))


def _gist(results: StepResults, runs: list[StepRun]) -> Gist:
    steps = counted(len(results.schedule.tasks), "step")
    return Gist(f"The plan has done {len(runs):,} of its {steps}, and their main figures follow.")


def _verdict(results: StepResults, runs: list[StepRun]) -> Verdict | None:
    """The worst of its audits. One that has not finished keeps the plan from passing."""
    verdicts = [
        Verdict("inconclusive", f"The audit {task.name} was not completed.")
        for task in results.schedule.tasks
        if task.method == "audit" and not results.finished(task)
    ]
    verdicts += [
        replace(verdict, sentence=f"{run.name}: {verdict.sentence}")
        for run in runs
        for verdict in run.result.blocks
        if isinstance(verdict, Verdict)
    ]
    return min(verdicts, key=lambda one: _WORST_FIRST.index(one.outcome), default=None)


register(
    Method(
        name="plan",
        title="Plan",
        step=None,
        about="Runs the steps of a plan, one after another.",
        params=PlanParams,
        begin=execute.begin,
        work=execute.work,
        describe=describe,
        takes=(Takes.MODEL_IF_ANY, Takes.EVALUATION),
        usual_limit=None,
        plan_source="file",
    )
)
