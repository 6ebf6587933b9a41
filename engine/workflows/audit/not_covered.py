"""What a pass does not cover, in sentences for its first lines."""

from collections.abc import Iterator, Mapping

from fissure.engine.core.wording import joined
from fissure.engine.jobs.children import child
from fissure.engine.jobs.context import Job
from fissure.engine.methods.corruptions.kinds import NAMED, applicable
from fissure.engine.methods.slices.state import found_slices
from fissure.engine.workflows.audit.answers import SUBJECTS
from fissure.engine.workflows.audit.params import SCENARIOS, AuditParams, ScenarioKey
from fissure.engine.workflows.audit.scenario import ScenarioConclusion
from fissure.engine.workflows.audit.schedule import SLICES

_MOST_NAMED = 3


def not_covered(
    job: Job, params: AuditParams, settled: Mapping[ScenarioKey, ScenarioConclusion]
) -> Iterator[str]:
    if others := [settled[key] for key in SCENARIOS if key not in params.require]:
        yield _other_scenarios(others)
    if "conditions" in params.require:
        yield from _other_conditions(job, params)
    yield from _weak_groups(job, params)


def _other_scenarios(others: list[ScenarioConclusion]) -> str:
    sentence = f"This pass does not cover {joined([SUBJECTS[one.key] for one in others], 'or')}"
    failed = [one.key for one in others if one.outcome == "fail"]
    if len(failed) == len(others):
        return f"{sentence}, where the model fails."
    if not failed:
        return f"{sentence}."
    joint = "under" if failed[0] == "attacker" else "on"
    return f"{sentence}; the model fails {joint} {SUBJECTS[failed[0]]}."


def _other_conditions(job: Job, params: AuditParams) -> Iterator[str]:
    tried, possible = (applicable(kinds, job.info) for kinds in (params.conditions, None))
    if len(tried) < len(possible):
        nouns = [NAMED[kind].noun for kind in tried]
        which = joined(nouns) if len(nouns) <= _MOST_NAMED else str(len(nouns))
        yield f"Of {len(possible)} poor conditions, it covers only {which}."
    if len(tried) < len(params.conditions) < len(NAMED):
        yield "A colour cast was not tried, as the images are grey."
    if params.severity < AuditParams.severity:
        yield f"The damage was milder than is usual: severity {params.severity} of 5."


def _weak_groups(job: Job, params: AuditParams) -> Iterator[str]:
    """The verdict is on the whole, which can hide a site where the model is of no use."""
    run = child(job, SLICES)
    slices = run.read(found_slices) if run else ()
    if low := [one for one in slices if one.right.value < (params.min_clean_accuracy or 0)]:
        others = f" It has {len(low)} such weak groups." if low[1:] else ""
        yield f"It is right on only {low[0].right.counts()} {low[0].phrase}.{others}"
