"""One scenario's verdict in full: the criteria, the doubts, and what the rival readings showed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fissure.engine.core.wording import percent
from fissure.engine.jobs.context import Job
from fissure.engine.models.guesses import LESSER, Guess, guesses_of, unstated_preprocessing
from fissure.engine.results.blocks import Outcome
from fissure.engine.results.stats import Rate
from fissure.engine.workflows.audit.assessment import Metric, criteria_of, weak_class
from fissure.engine.workflows.audit.doubts import MISREAD_IMAGES, doubts_of, how_to_settle
from fissure.engine.workflows.audit.edits import without_edits
from fissure.engine.workflows.audit.evidence import AuditEvidence
from fissure.engine.workflows.audit.measures import metrics_of
from fissure.engine.workflows.audit.params import AuditParams, ScenarioKey
from fissure.engine.workflows.audit.rival_trial import Rival
from fissure.engine.workflows.audit.rivals import Rivals, guesses_at_stake, rivals_tried
from fissure.engine.workflows.audit.schedule import AuditPlan
from fissure.engine.workflows.audit.verdict import Criterion, outcome_of


@dataclass(frozen=True)
class Unedited:
    """A scenario without the reviewer's edits. Unless `exact`, its figures are lower bounds."""

    outcome: Outcome
    criteria: list[Criterion]
    exact: bool


@dataclass(frozen=True, kw_only=True)
class ScenarioConclusion:
    key: ScenarioKey
    metrics: Sequence[Metric] = ()
    criteria: list[Criterion]
    doubts: dict[str, str]
    objections: Sequence[str] = ()  # why the outcome as read cannot stand
    held: Sequence[Guess] = ()  # the guesses under whose rivals it does stand
    questions: Sequence[str] = ()  # for the model's maker
    rivals: Rivals = Rivals()
    unedited: Unedited | None = None

    @property
    def as_read(self) -> Outcome:
        """The outcome before any rival reading counts."""
        return outcome_of(self.criteria, bool(self.doubts.keys() - {"rival_reading"}))

    @property
    def outcome(self) -> Outcome:
        return "inconclusive" if self.objections else self.as_read

    @property
    def edits_decide(self) -> bool:
        return self.unedited is not None and self.unedited.outcome != self.outcome

    def summary(self) -> dict[str, Any]:
        summary = {
            "verdict": self.outcome,
            "criteria": [criterion.summary() for criterion in self.criteria],
            "doubts": list(self.doubts),
            "questions": list(self.questions),
            "rival_readings": [rival_summary(rival, self.key) for rival in self.rivals.tried],
        }
        if self.unedited is None:
            return summary
        criteria = [criterion.summary() for criterion in self.unedited.criteria]
        return summary | {"without_edits": {"verdict": self.unedited.outcome, "criteria": criteria}}


def as_read(
    key: ScenarioKey, job: Job, params: AuditParams, plan: AuditPlan, evidence: AuditEvidence | None
) -> ScenarioConclusion:
    metrics = metrics_of(key, evidence, params, plan)
    clean = evidence.clean_outcomes(plan.scored) if evidence else None
    doubts = doubts_of(key, job, params, plan, clean, metrics)
    return ScenarioConclusion(
        key=key, metrics=metrics, criteria=criteria_of(job, metrics), doubts=doubts
    )


def conclude_scenario(
    key: ScenarioKey, job: Job, params: AuditParams, plan: AuditPlan, evidence: AuditEvidence | None
) -> ScenarioConclusion:
    read, rivals = as_read(key, job, params, plan, evidence), rivals_tried(job, key)
    at_stake, doubts = guesses_at_stake(job, read.as_read), dict(read.doubts)
    checked = rivals.finished and not rivals.declined
    # A run without a drawn sample was saved before rivals were checked, and says so in a caveat.
    unchecked = at_stake if plan.drawn and not checked else []
    if "near_chance" not in doubts:  # the answers bear out the usual order of the classes
        unchecked = [guess for guess in unchecked if not guess.is_usual]
    overturned = {g: r for g in at_stake for r in rivals.differing if r.topic == g.topic}
    objections = [_objection(guess, rival) for guess, rival in overturned.items()]
    if unchecked and not objections:
        objections = [_not_tried(key, unchecked, rivals)]
    if objections:
        doubts["rival_reading"] = " ".join(objections)
    if read.as_read == "fail":
        objections += [doubts[misread] for misread in MISREAD_IMAGES if misread in doubts]
    questions = [
        guess.question
        for guess in [*guesses_of(job.info, job.data), *unstated_preprocessing(job.info)]
        if guess.prevents_pass or guess in overturned or guess in unchecked
    ]
    # For a pass, the rivals of the preprocessing were only scored.
    held = [g for g in at_stake if not g.is_usual and (read.as_read == "fail" or g.topic in LESSER)]
    edited = job.edits and read.metrics
    return ScenarioConclusion(
        key=key,
        metrics=read.metrics,
        criteria=read.criteria,
        doubts=doubts,
        objections=objections,
        held=held if checked and not objections else (),
        questions=questions,
        rivals=rivals,
        unedited=_unedited(read, evidence, plan, objections) if evidence and edited else None,
    )


def _unedited(
    read: ScenarioConclusion, evidence: AuditEvidence, plan: AuditPlan, objections: list[str]
) -> Unedited:
    job, exact = evidence.job, read.key == "ordinary"
    metrics = without_edits(evidence, plan, read.metrics, exact=exact)
    criteria = criteria_of(job, metrics)
    doubted = bool(read.doubts.keys() - {"weak_class"} or weak_class(job, metrics))
    outcome = outcome_of(criteria, doubted)
    if not exact and outcome != "pass":  # a lower bound can show no fail of its own
        outcome = "fail" if read.as_read == "fail" else "inconclusive"
    if objections and outcome == read.as_read:
        outcome = "inconclusive"
    return Unedited(outcome, criteria, exact)


def subjects(guesses: Sequence[Guess]) -> str:
    *first, last = (guess.subject for guess in guesses)
    return f"{', '.join(first)} and {last}" if first else last


def _not_tried(key: ScenarioKey, guesses: Sequence[Guess], rivals: Rivals) -> str:
    confirm = f"confirm in Set up {subjects(guesses)}"
    if rivals.declined:
        return (
            "Other readings would take long to try, and this question does not decide the "
            f"verdict. Require it (require={key} on the command line), or {confirm}."
        )
    return f"The time ran out before other readings were tried. Allow more time, or {confirm}."


def _objection(guess: Guess, rival: Rival) -> str:
    measured = {"unchanged": rival.clean, "degraded": rival.degraded, "under attack": rival.robust}
    figures = " and ".join(f"{_figure(rate)} {how}" for how, rate in measured.items() if rate)
    effect = "fits clearly better" if rival.verdict == "fits better" else "gives another verdict"
    other = rival.name if guess.topic in LESSER else rival.detail
    return (
        f"Fissure had to guess {guess.subject} ({guess.reading}). Another reading ({other}) "
        f"{effect}, with {figures}. {how_to_settle(guess)}"
    )


def _figure(rate: Rate) -> str:
    return f"{percent(rate.value)} ({rate.counts()})"


def rival_summary(rival: Rival, scenario: ScenarioKey | None) -> dict[str, Any]:
    rates = {"clean": rival.clean, "degraded": rival.degraded, "robust": rival.robust}
    return {
        "scenario": scenario,
        "topic": rival.topic,
        "name": rival.name,
        "detail": rival.detail,
        "images": max(rate.total for rate in rates.values() if rate),
        **{f"{name}_accuracy": rate and rate.value for name, rate in rates.items()},
        "verdict": rival.verdict,
    }
