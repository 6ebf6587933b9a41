"""Chooses an audit's steps, and how many images each one gets."""

from bisect import bisect_right
from dataclasses import replace

from fissure.engine.data.shapes import is_large
from fissure.engine.jobs.context import Job
from fissure.engine.jobs.method import method_named
from fissure.engine.models.parts import is_costly
from fissure.engine.workflows.audit.costs import Costs, images_in_a_look, nominal_speed
from fissure.engine.workflows.audit.params import AuditParams, Preset, ScenarioKey
from fissure.engine.workflows.audit.sample import Population
from fissure.engine.workflows.audit.schedule import (
    ATTACK,
    CLEAN_TOP_UP,
    CURVE,
    ENOUGH_FOR_EXTRAS,
    SCREEN,
    STEPS,
    AuditPlan,
    AuditStep,
)
from fissure.engine.workflows.audit.timing import ModelSpeed

_SAMPLE = {"quick": 250, "standard": 1000, "thorough": 4000}
_SAMPLE_OF_LARGE_IMAGES = {"quick": 32, "standard": 250, "thorough": 1000}
# Quick scores as many as Standard, which is why it may pass a model on ordinary images.
_SCORED = {"quick": 10_000, "standard": 10_000, "thorough": 50_000}
_SCORED_OF_LARGE_IMAGES = {"quick": 2000, "standard": 2000, "thorough": 10_000}
_HEADROOM = 0.6  # the share of a time budget that is planned for, since the estimate is rough
_SMALLEST_SAMPLE = 10
_TOO_COSTLY = "With a model this large that would take long, but it can be run on its own."


def usual_sample(job: Job, preset: Preset) -> int:
    return (_SAMPLE_OF_LARGE_IMAGES if _has_large_input(job) else _SAMPLE)[preset]


def _usually_scored(job: Job, preset: Preset) -> int:
    return (_SCORED_OF_LARGE_IMAGES if _has_large_input(job) else _SCORED)[preset]


def is_reduced(job: Job, preset: Preset, plan: AuditPlan, scenario: ScenarioKey) -> bool:
    """Whether a limit or a time budget gave the scenario fewer images than the preset would."""
    count, usual = plan.sample, usual_sample(job, preset)
    if scenario == "ordinary":
        count, usual = plan.scored, _usually_scored(job, preset)
    return plan.drawn is not None and count < min(usual, plan.drawn.available)


def _has_large_input(job: Job) -> bool:
    return is_large(max(job.info.input_shape[1:]))


def make_plan(
    job: Job, params: AuditParams, speed: ModelSpeed, population: Population
) -> AuditPlan:
    """Only a time budget lets the measured `speed` change what is done."""
    costly = is_costly(job.model)
    stops_early = costly if params.stop_early is None else params.stop_early
    look_every = images_in_a_look(job.model) if stops_early else 0
    costs = Costs(job, params, speed, costly, look_every)
    nominal = replace(costs, speed=nominal_speed(job))
    limit, available = job.inputs.limit, len(population.rows)
    wanted = min(limit or usual_sample(job, params.preset), available)
    most_scored = min(limit or _usually_scored(job, params.preset), available)
    steps, skipped = _possible_steps(job, params, stops_early)

    def plan_for(sample: int) -> AuditPlan:
        scored = most_scored if sample == wanted else sample
        drawn, counts, too_costly = population.sample(sample, scored), dict[str, int](), {}
        for step in steps:
            count = scored if step.all_scored else step.count(sample)
            if step.tops_up:
                count = len(drawn.scored_top_up if step.name == CLEAN_TOP_UP else drawn.top_up)
            elif costly and not (count := _affordable(step, count, nominal)):
                too_costly[step.title] = _TOO_COSTLY
            if count:
                counts[step.name] = min(count, counts.get(step.input_from or "", count))
        return AuditPlan(
            sample,
            {s.name: s.seconds(costs, counts[s.name]) for s in steps if s.name in counts},
            skipped | too_costly,
            drawn=drawn,
            rivals_seconds=costs.rivals(scored, sample),
            ordinary_rivals_seconds=costs.ordinary_rivals(scored),
            counts=counts,
            costly=costly,
            look_every=look_every,
        )

    if params.time_budget is None:
        return plan_for(wanted)
    allowed = _HEADROOM * params.time_budget
    if plan_for(min(wanted, ENOUGH_FOR_EXTRAS)).total_seconds > allowed:
        needed = {"ordinary", *params.require}  # the others start from the scored images
        dropped = [s for s in steps if s.scenario not in needed and not s.raises_doubts]
        skipped |= {step.title: "The time budget is too short." for step in dropped}
        steps = [step for step in steps if step not in dropped]
    # A budget buys fewer images, never a weaker attack.
    sample, least = wanted, min(wanted, _SMALLEST_SAMPLE)
    while sample > least and plan_for(sample).total_seconds > allowed:
        sample = max(int(0.95 * sample), least)
    return plan_for(sample)


def _possible_steps(
    job: Job, params: AuditParams, stops_early: bool
) -> tuple[list[AuditStep], dict[str, str]]:
    """The steps that are asked for and that the model allows, and why it allows no others."""
    steps, skipped = [], {}
    for step in STEPS:
        if params.preset not in step.presets or (step.further_check and not params.further_checks):
            continue
        # A Quick audit's own attack is the cheap one.
        if step.name == SCREEN and (not stops_early or params.preset == "quick"):
            continue
        obstacle = method_named(step.method).obstacle(job.inputs, job.info)
        if obstacle and step.name == ATTACK:
            raise obstacle
        if reason := obstacle.cause if obstacle else step.obstacle(job):
            skipped[step.title] = reason
        else:
            steps.append(step)
    return steps, skipped


def _affordable(step: AuditStep, wanted: int, nominal: Costs) -> int:
    """The images that fit the step's allowance; 0 if it is not worth running with so few."""
    if not step.allowance:
        return wanted
    params = nominal.params
    only_shown = step.name == CURVE and "attacker" not in params.require
    allowance = step.allowance["quick" if only_shown else params.preset]
    fitting = bisect_right(range(1, wanted + 1), allowance, key=lambda n: step.seconds(nominal, n))
    least = min(step.least_images, wanted)
    return max(fitting, least) if fitting >= least or step.scenario else 0
