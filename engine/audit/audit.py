"""The `audit` method: other methods as child runs, and a verdict on what they find."""

from contextlib import closing, suppress
from typing import Any

from msgspec.structs import replace

from fissure.engine.attacks.attack import STAGE
from fissure.engine.attacks.outcome import budget_notes
from fissure.engine.audit import figures
from fissure.engine.audit.assessment import (
    caveats,
    criteria_of,
    criteria_table,
    doubts_of,
    more_images,
)
from fissure.engine.audit.criteria import AuditParams
from fissure.engine.audit.evidence import ATTACKED, gather, with_missed_cases
from fissure.engine.audit.findings import findings_of
from fissure.engine.audit.further import further_checks
from fissure.engine.audit.plan import ATTACK, Part, Plan, make_plan
from fissure.engine.audit.trial import run_trial
from fissure.engine.audit.verdict import decide
from fissure.engine.errors import UserError
from fissure.engine.job import Batch, Findings, Job
from fissure.engine.jobs import Method, Step, Takes, register
from fissure.engine.progress import Progress, Steps, Work, finish, within
from fissure.engine.records import Record
from fissure.engine.results import Block, Note, Result
from fissure.engine.running import child, run_child
from fissure.engine.runs import SetRef

PLAN = "plan"
_LIVE_STEPS = 4


def estimate(job: Job, params: AuditParams) -> float:
    plan = make_plan(job, params, finish(run_trial(job, params.budget)))
    seconds = sum(plan.seconds.values())
    return min(seconds, params.time_budget or seconds)


def work(job: Job, params: AuditParams) -> Work[None]:
    plan = job.kept_as(PLAN, Plan)
    if plan is None:
        plan = make_plan(job, params, (yield from run_trial(job, params.budget)))
        job.keep(PLAN, Record(plan))
    with closing(_carry_out(job, params, plan)) as steps:
        for progress in steps if not job.kept_as("cut-short", bool) else ():
            yield progress
            if params.time_budget and job.run.seconds > params.time_budget:
                job.keep("cut-short", Record(True))
                break
    evidence = gather(job, params.budget)
    if evidence and (cases := with_missed_cases(evidence)):
        # In one step, so that a stop cannot leave the set half made.
        finish(job.per_image(STAGE, cases, _as_they_are, name=cases.name))


def _as_they_are(batch: Batch) -> Steps[Findings]:
    yield None
    return {"images": batch.images, **batch.columns}


def _turns(plan: Plan) -> list[tuple[Part, float, float]]:
    """Each turn at a part, with the shares of it that are done before and after."""
    turns: list[tuple[Part, float, float]] = []
    waiting: list[tuple[Part, float, float]] = []
    for part in plan.parts:
        takers = [other for other in plan.parts if other.after == part.name]
        pause = max((other.count(plan.sample) / plan.sample for other in takers), default=1.0)
        if part.yields and pause < 1:
            turns.append((part, 0.0, pause))
            waiting.append((part, pause, 1.0))
        else:
            turns += [(part, 0.0, 1.0), *waiting]
            waiting = []
    return turns + waiting


def _carry_out(job: Job, params: AuditParams, plan: Plan) -> Work[None]:
    total, start = sum(plan.seconds.values()), 0.0
    for part, before, after in _turns(plan):
        end = start + (after - before) * plan.seconds[part.name] / total
        yield from within(
            _take_turn(job, params, plan, part, before, after), start, end, part.doing
        )
        start = end


def _take_turn(
    job: Job, params: AuditParams, plan: Plan, part: Part, before: float, after: float
) -> Work[None]:
    count = part.count(plan.sample)
    given = child(job, part.after) if part.after else None
    sets = (SetRef(given.key("stages", STAGE)),) if given else ()
    inputs = replace(job.inputs, sets=sets, limit=count)
    shard = -(-max(count, job.model.batch_size) // _LIVE_STEPS) if part.live else None

    def paused() -> bool:
        begun = child(job, part.name) if after < 1 else None
        return begun is not None and len(begun.stage(STAGE) or ()) >= round(after * count)

    if paused():
        return
    running = run_child(job, part.name, part.method, part.settings(params), inputs, shard)
    with closing(running), suppress(*[UserError] * part.further):
        for progress in running:
            yield Progress(max(progress.fraction - before, 0) / (after - before))
            if progress.fraction >= after - 1 / count and paused():
                return


def describe(job: Job, params: AuditParams) -> Result:
    summary: dict[str, Any] = {"verdict": "inconclusive"}
    plan = job.kept_as(PLAN, Plan)
    if plan is None:
        return Result(summary)
    budget, evidence = params.budget, gather(job, params.budget)
    summary |= {"sample": plan.sample, "effective_epsilon": budget.epsilon, "skipped": plan.skipped}
    blocks: list[Block] = []
    criteria = criteria_of(evidence, params, plan) if evidence else []
    if job.run.complete:
        doubts = doubts_of(job, params, evidence)
        verdict = decide(criteria, list(doubts.values()), more_images(job, params, plan))
        summary |= {"verdict": verdict.outcome, "doubts": list(doubts)}
        summary["criteria"] = [criterion.summary() for criterion in criteria]
        reasons = (*verdict.reasons, *caveats(job, verdict, doubts, evidence))
        blocks.append(replace(verdict, reasons=reasons, scope=_scope(job, params, plan)))
    if evidence is None:
        return Result(summary, tuple(blocks))
    counted, headlines = figures.headlines(evidence)
    summary |= counted
    blocks += [*headlines, *findings_of(evidence)]
    if evidence.smallest:
        blocks.append(figures.accuracy_curve(evidence, params.min_robust_accuracy or 0))
    plots, sets = figures.map_of(job)
    blocks += plots
    if evidence.attacked:
        blocks.append(figures.by_class(evidence))
    for part in plan.parts:
        if part.adopted and (begun := child(job, part.name)):
            own = figures.adopted(begun)
            summary[part.name] = own.summary
            blocks += own.blocks
            sets += own.sets
    if job.run.complete and criteria:
        blocks.append(criteria_table(criteria))
    told, further = further_checks(job, plan)
    summary |= told
    blocks += [*further, *_notes(job, params, plan)]
    blocks.sort(key=lambda block: isinstance(block, Note))
    return Result(summary, tuple(blocks), (*evidence.sets, *sets))


def _scope(job: Job, params: AuditParams, plan: Plan) -> str:
    return (
        f"A {params.preset.capitalize()} audit of {job.info.name} on {plan.sample:,} images from "
        f"{job.data.name}. {figures.budget_in_words(params.budget)}"
    )


def _notes(job: Job, params: AuditParams, plan: Plan) -> list[Note]:
    notes = [Note(text, "warning") for text in job.info.warnings]
    attack = child(job, ATTACK)
    told = job.workspace.result(attack.run.id).blocks if attack else ()
    notes += [figures.among(note, ATTACKED) for note in told if isinstance(note, Note)]
    notes += budget_notes(params.budget)
    notes += [Note(f"{title} was skipped. {why}") for title, why in plan.skipped.items()]
    return list(dict.fromkeys([*notes, *map(Note, job.info.assumed.values())]))


register(
    Method(
        name="audit",
        title="Audit",
        step=Step.AUDIT,
        about="Attacks and probes the model, and says whether it meets your criteria.",
        params=AuditParams,
        work=work,
        describe=describe,
        estimate=estimate,
        takes=(Takes.MODEL, Takes.EVALUATION),
    )
)
