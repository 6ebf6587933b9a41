"""Takes an audit's steps in turn, and settles each scenario as soon as its work is done."""

import math
from contextlib import closing
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from fissure.engine.core.errors import UserError
from fissure.engine.core.progress import Phases, Progress, Work, finish, with_note
from fissure.engine.core.records import Record
from fissure.engine.jobs import runner
from fissure.engine.jobs.children import RunView, child, run_child
from fissure.engine.jobs.context import Job
from fissure.engine.jobs.run_info import Inputs
from fissure.engine.methods.attacks.base import STAGE
from fissure.engine.methods.attacks.report import survivors
from fissure.engine.workflows.audit.conclusion import settled_scenarios
from fissure.engine.workflows.audit.edits import score_excluded
from fissure.engine.workflows.audit.evidence import STOPPED_AT, gather_evidence
from fissure.engine.workflows.audit.params import AuditParams, ScenarioKey
from fissure.engine.workflows.audit.rivals import check_rivals, list_rivals, rivals_tried
from fissure.engine.workflows.audit.scenario import as_read
from fissure.engine.workflows.audit.schedule import (
    ATTACK,
    DATA_CHECK,
    SCREEN,
    SLICES,
    TOP_UP,
    AuditPlan,
    AuditStep,
)
from fissure.engine.workflows.audit.sequential import has_failed, may_stop
from fissure.engine.workflows.audit.verdict import overall_outcome

_LIVE_UPDATES = 4
_RIVALS_NOTE = "Checking whether the guesses in Set up matter"
_ON_THE_IMAGES = (SLICES, DATA_CHECK)


@dataclass(frozen=True)
class _Turn:
    """A stretch of one step, between two shares of its images."""

    step: AuditStep
    start: float = 0.0
    end: float = 1.0


def _turns(plan: AuditPlan, require: tuple[ScenarioKey, ...]) -> list[_Turn]:
    """The steps in working order. One that pauses has two turns, around the step after it."""
    turns: list[_Turn] = []
    waiting: list[_Turn] = []
    steps = plan.steps
    if plan.look_every and SCREEN not in plan.seconds:  # the attack is cheap itself, and so first
        steps.sort(key=lambda step: step.scenario != "ordinary" and step.name != ATTACK)
    if "attacker" not in require:  # these are cheap, and say more to the owner than the attack
        first = ("ordinary", *require)
        steps.sort(key=lambda step: step.scenario not in first and step.name not in _ON_THE_IMAGES)
    for step in steps:
        takers = [other for other in plan.steps if other.input_from == step.name]
        pause = max((plan.count(other) / plan.count(step) for other in takers), default=1.0)
        if step.pauses and pause < 1:
            turns.append(_Turn(step, end=pause))
            waiting.append(_Turn(step, start=pause))
        else:
            turns += [_Turn(step), *waiting]
            waiting = []
    return turns + waiting


def run_steps(job: Job, params: AuditParams, plan: AuditPlan) -> Work[None]:
    turns = _turns(plan, params.require)
    last = {turn.step.scenario: turn for turn in turns}
    phases = _phases(plan, turns)
    for turn in turns:
        step, scenario = turn.step, turn.step.scenario
        if step.name in (ATTACK, TOP_UP) and _attack_is_over(job):
            continue
        try:
            yield from phases.run(turn, _take_turn(job, params, plan, turn), step.progress_note)
        except UserError:
            if not step.may_fail:
                raise
        if step.name in (SCREEN, ATTACK) and plan.look_every:
            _end_attack_if_failed(job, params, plan, step)
        is_over = turn is last[scenario] or (scenario == "attacker" and _attack_is_over(job))
        if scenario and is_over:
            yield from phases.run((turn, "rivals"), _settle(scenario, job, params, plan))
    evidence = gather_evidence(job, params.threat_model, plan)
    settled = settled_scenarios(job, params, plan, evidence)
    outcomes = [settled[key].outcome for key in params.require if key in settled]
    if evidence and overall_outcome(outcomes) == "inconclusive":
        yield from phases.run("listing", with_note(list_rivals(evidence, params), _RIVALS_NOTE))


def _phases(plan: AuditPlan, turns: list[_Turn]) -> Phases:
    """The rivals' time follows the scoring, and the last attack that is expected to run."""
    attacks = [t for t in turns if t.step.name in (SCREEN, ATTACK) and plan.seconds[t.step.name]]
    before_rivals = (attacks or turns)[-1]
    seconds: dict[object, float] = {}
    for turn in turns:
        seconds[turn] = (turn.end - turn.start) * plan.seconds[turn.step.name]
        seconds[turn, "rivals"] = 0
    scored = [turn for turn in turns if turn.step.scenario == "ordinary"][-1]
    seconds[scored, "rivals"] += plan.ordinary_rivals_seconds
    seconds[before_rivals, "rivals"] += max(plan.rivals_seconds - plan.ordinary_rivals_seconds, 0)
    return Phases(seconds | {"listing": 0})


def _settle(scenario: ScenarioKey, job: Job, params: AuditParams, plan: AuditPlan) -> Work[None]:
    if rivals_tried(job, scenario).finished:
        return
    yield from score_excluded(job, plan)
    evidence = gather_evidence(job, params.threat_model, plan)
    assert evidence, "the unchanged images are scored first"
    read = as_read(scenario, job, params, plan, evidence)
    checking = check_rivals(scenario, read.as_read, read.metrics, evidence, params, plan)
    yield from with_note(checking, _RIVALS_NOTE)
    yield Progress(1)  # so that its answer is shown before the next step begins


def _take_turn(job: Job, params: AuditParams, plan: AuditPlan, turn: _Turn) -> Work[None]:
    step, count = turn.step, plan.count(turn.step)
    watched = step.name in (SCREEN, ATTACK) and bool(plan.look_every)
    shard = math.ceil(max(count, job.model.pool_unit) / _LIVE_UPDATES) if step.live else None
    if watched and (step.name == SCREEN or params.preset == "quick"):
        shard = plan.look_every
    if step.live and plan.costly:
        shard = None  # its batches are small already

    def running() -> Work[RunView]:
        settings, inputs = step.settings(params, plan), _inputs(job, plan, step)
        return run_child(job, step.name, step.method, settings, inputs, largest_shard=shard)

    def paused() -> bool:
        begun = child(job, step.name) if turn.end < 1 else None
        return begun is not None and len(begun.stage(STAGE) or ()) >= round(turn.end * count)

    def enough() -> RunView | None:
        begun = child(job, step.name) if watched else None
        if begun is None or begun.complete:
            return None
        required, cheap = params.min_robust_accuracy or 0, step.name == SCREEN
        return begun if may_stop(_stood(begun), count, required, cheap=cheap) else None

    if paused():
        return
    if not enough():
        with closing(running()) as work:
            for progress in work:
                yield Progress(max(progress.fraction - turn.start, 0) / (turn.end - turn.start))
                if progress.fraction >= turn.end - 1 / count and paused():
                    return
                if enough():
                    break
    if stopped := enough():
        runner.narrow(job.workspace, stopped.run.id, len(_stood(stopped)))
        finish(running())


def _inputs(job: Job, plan: AuditPlan, step: AuditStep) -> Inputs:
    if step.whole_data and plan.drawn and plan.scored == plan.drawn.available:
        return replace(job.inputs, rows=None, limit=None)
    count, source = plan.count(step), child(job, step.input_from) if step.input_from else None
    rows = (plan.rare_rows(step) or plan.drawn.rows[:count]) if plan.drawn else None
    sets = (source.stage_ref(STAGE),) if source else ()
    return replace(job.inputs, sets=sets, rows=rows, limit=count)


def _stood(attack: RunView) -> np.ndarray:
    images = attack.stage(STAGE)
    return survivors(images) if images else np.empty(0, bool)


def _attack_is_over(job: Job) -> bool:
    return job.kept_as(STOPPED_AT, int) is not None


def _end_attack_if_failed(job: Job, params: AuditParams, plan: AuditPlan, step: AuditStep) -> None:
    """It goes by that attack's own findings, so that a resumed run decides as an unbroken one."""
    attack = child(job, step.name)
    if attack is None or _attack_is_over(job):
        return
    stood = _stood(attack)
    more_to_do = step.name == SCREEN or len(stood) < plan.sample
    if more_to_do and has_failed(stood, plan.sample, params.min_robust_accuracy or 0):
        # The run that failed the model stands as the audit's attack.
        job.keep_all({STOPPED_AT: Record(len(stood)), f"child-{ATTACK}": Record(attack.run.id)})
