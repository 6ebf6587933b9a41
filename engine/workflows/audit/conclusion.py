"""The overall verdict, which follows from those of the scenarios that are required."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from fissure.engine.core.wording import aligned_percent, counted, joined, percent, quoted
from fissure.engine.jobs.context import Job
from fissure.engine.results.blocks import Cell, Note, Outcome, Scenario, Table, Verdict
from fissure.engine.results.stats import Rate
from fissure.engine.workflows.audit.answers import SUBJECTS, answered, unsettled
from fissure.engine.workflows.audit.doubts import caveats, more_images, small_epsilon_warning
from fissure.engine.workflows.audit.evidence import AuditEvidence
from fissure.engine.workflows.audit.not_covered import not_covered
from fissure.engine.workflows.audit.params import SCENARIOS, AuditParams, ScenarioKey
from fissure.engine.workflows.audit.report import threat_model_in_words
from fissure.engine.workflows.audit.rival_trial import Rival
from fissure.engine.workflows.audit.rivals import rivals_tried
from fissure.engine.workflows.audit.scenario import (
    ScenarioConclusion,
    conclude_scenario,
    rival_summary,
    subjects,
)
from fissure.engine.workflows.audit.schedule import AuditPlan
from fissure.engine.workflows.audit.verdict import Criterion, decide, overall_outcome

_UNDER_RIVAL = {
    "same": "The same",
    "differs": "Another",
    "fits worse": "Ruled out: it fits clearly worse",
    "fits better": "In doubt: it fits clearly better",
    "not tried": "Audited only if you choose it",
}
_FAULTS = {
    "ordinary": "is not right often enough on ordinary images",
    "conditions": "breaks on poor images",
    "attacker": "can be fooled on purpose",
}
_ABOUT_EFFORT = ("quick", "cut_short")  # these doubts are told first

Settled = Mapping[ScenarioKey, ScenarioConclusion]


@dataclass(frozen=True)
class AuditConclusion:
    """`criteria`, `doubts` and `questions` are those of the required scenarios."""

    verdict: Verdict
    settled: Settled
    criteria: list[Criterion]
    doubts: dict[str, str]
    questions: list[str]  # for the model's maker
    rivals: list[tuple[ScenarioKey | None, Rival]]  # None, if it was only listed

    def summary(self, required: Sequence[ScenarioKey]) -> dict[str, Any]:
        rivals = ((key, rival) for key, rival in self.rivals if key in (None, *required))
        return {
            "verdict": self.verdict.outcome,
            "doubts": list(self.doubts),
            "criteria": [criterion.summary() for criterion in self.criteria],
            "questions": self.questions,
            "rival_readings": [rival_summary(rival, key) for key, rival in rivals],
        }


def settled_scenarios(
    job: Job, params: AuditParams, plan: AuditPlan, evidence: AuditEvidence | None
) -> Settled:
    """Those whose work is done, which is all of them once the audit has ended."""
    keys = (key for key in SCENARIOS if job.run.complete or rivals_tried(job, key).finished)
    return {key: conclude_scenario(key, job, params, plan, evidence) for key in keys}


def scenario_blocks(
    job: Job, params: AuditParams, plan: AuditPlan, settled: Settled
) -> tuple[Scenario, ...]:
    return tuple(
        answered(settled[key], params, more_images(job, params, plan, [key]))
        if key in settled
        else unsettled(key, params)
        for key in SCENARIOS
    )


def conclude(job: Job, params: AuditParams, plan: AuditPlan, settled: Settled) -> AuditConclusion:
    required = [settled[key] for key in params.require]
    doubts: dict[str, str] = {}
    for one in required:
        doubts |= {key: text for key, text in one.doubts.items() if key not in doubts}
    doubts = dict(sorted(doubts.items(), key=lambda item: item[0] not in _ABOUT_EFFORT))
    still_open = [one.key for one in required if any(c.state == "open" for c in one.criteria)]
    verdict = _verdict(required, doubts, more_images(job, params, plan, still_open))
    first_lines = [
        _lead(verdict, settled, params),
        *(not_covered(job, params, settled) if verdict.outcome == "pass" else ()),
        _if_edits_decide(job, verdict.outcome, required),
        small_epsilon_warning(job, params.threat_model) if "attacker" in params.require else "",
    ]
    labels = [metric.outcomes.labels for one in required for metric in one.metrics]
    verdict = replace(
        verdict,
        sentence=" ".join(filter(None, first_lines)),
        reasons=(*verdict.reasons, *caveats(job, params, plan, verdict, doubts, labels)),
        scope=_scope(job, params, plan, settled),
    )
    rivals: list[tuple[ScenarioKey | None, Rival]] = [
        (key, rival) for key, one in settled.items() for rival in one.rivals.tried
    ]
    return AuditConclusion(
        verdict,
        settled,
        [criterion for one in required for criterion in one.criteria],
        doubts,
        list(dict.fromkeys(question for one in required for question in one.questions)),
        [*rivals, *((None, rival) for rival in rivals_tried(job, None).tried)],
    )


def _verdict(required: list[ScenarioConclusion], doubts: dict[str, str], advice: str) -> Verdict:
    outcome = overall_outcome([one.outcome for one in required])
    # A fail that rests on a guess must not be given as a reason for one that does not.
    counting = [one for one in required if outcome != "fail" or not one.objections]
    criteria = [criterion for one in counting for criterion in one.criteria]
    as_read = [text for key, text in doubts.items() if key != "rival_reading"]
    as_read += [
        f"Nothing was measured for {SUBJECTS[one.key]}."
        for one in required
        if not one.criteria and not one.doubts
    ]
    verdict = decide(criteria, as_read, advice)
    if outcome != "inconclusive":
        deciding = [one for one in required if one.outcome == outcome]
        return replace(verdict, reasons=(*verdict.reasons, *_held(outcome, deciding)))
    objections = dict.fromkeys(text for one in required for text in one.objections)
    sentence = verdict.sentence
    if verdict.outcome != "inconclusive":
        does = "miss" if verdict.outcome == "fail" else "meet"
        sentence = f"The model seems to {does} the criteria, but that rests on a guess."
    return Verdict(outcome, sentence, (*verdict.reasons, *objections))


def _lead(verdict: Verdict, settled: Settled, params: AuditParams) -> str:
    required = [settled[key] for key in params.require]
    passed = [SUBJECTS[one.key] for one in required if one.outcome == "pass"]
    if verdict.outcome == "pass":
        tried = ", against the attacks that were tried" * ("attacker" in params.require)
        return f"The model meets the criteria for {joined(passed)}{tried}."
    failed = [one for one in required if one.outcome == "fail"]
    sentence = verdict.sentence
    if any(c.state == "missed" and not c.class_name for one in failed for c in one.criteria):
        faults = joined([_FAULTS[one.key] for one in failed])
        sentence = f"The model does not meet the criteria: it {faults}."
    return f"{sentence} It meets the criteria for {joined(passed)}." if passed else sentence


def outcome_without_edits(required: Sequence[ScenarioConclusion]) -> Outcome:
    return overall_outcome([(one.unedited or one).outcome for one in required])


def _if_edits_decide(job: Job, outcome: Outcome, required: list[ScenarioConclusion]) -> str:
    without = outcome_without_edits(required)
    if without == outcome:
        return ""
    would = {"pass": "would pass", "fail": "would fail", "inconclusive": "would be inconclusive"}
    exact = (one.unedited.exact for one in required if one.unedited and one.edits_decide)
    unsure = without == "inconclusive" and not any(exact)
    effect = "might not pass" if unsure else would[without]
    return f"{job.edits.sentence()} Without those edits the audit {effect}."


def edits_note(job: Job, settled: Settled) -> Note:
    """Each scenario's figure without the edits. For poor conditions it is the lowest."""
    figures = []
    for unedited in (one.unedited for one in settled.values() if one.unedited):
        whole = (criterion for criterion in unedited.criteria if criterion.class_name is None)
        lowest = min(whole, key=lambda criterion: criterion.measured.value)
        rate, bound = lowest.measured, "" if unedited.exact else "at least "
        if bound and not rate.hits:  # "at least 0%" says nothing
            continue
        name = lowest.name[0].lower() + lowest.name[1:]
        figures.append(f"{name} is {bound}{percent(rate.value)} ({rate.counts()})")
    text = f"{job.edits.sentence()} The figures are for the images as edited."
    without = f" Without the edits, {joined(figures)}." if figures else ""
    return Note(text + without, prominent=True)


def _held(outcome: Outcome, deciding: Sequence[ScenarioConclusion]) -> list[str]:
    guessed = list(dict.fromkeys(guess for one in deciding for guess in one.held))
    if not guessed:
        return []
    rivals = (rival for one in deciding for rival in one.rivals.tried)
    tried = len({(rival.name, rival.detail) for rival in rivals if rival.verdict != "not tried"})
    which = "that fits about as well" if outcome == "fail" else "that is in common use"
    return [
        f"Fissure had to guess {subjects(guessed)}. The verdict is the same under each other "
        f"reading {which} ({tried:,} were tried)."
    ]


def _scope(job: Job, params: AuditParams, plan: AuditPlan, settled: Settled) -> str:
    images = counted(plan.scored, "image")
    if plan.drawn and plan.scored < plan.drawn.available:
        images += " drawn at random"
    added = len(plan.drawn.scored_top_up) if plan.drawn else 0
    more = f", and {added:,} more for the rarer classes" if added else ""
    sentences = [
        f"A {params.preset.capitalize()} audit of “{job.info.name}” on {images} from "
        f"{quoted(job.data.name)}{more}."
    ]
    if attacked := [metric.outcomes for metric in settled["attacker"].metrics]:
        if attacked[0].stopped_early:
            count = attacked[0].sample
            sentences.append(f"The attack stopped after {count:,} of them, which had settled it.")
        elif plan.sample < plan.scored:
            sentences.append(f"{plan.sample:,} of them were attacked.")
        sentences.append(threat_model_in_words(params.threat_model))
    if kinds := len(settled["conditions"].metrics):
        sentences.append(
            f"Poor images were judged at severity {params.severity} of 5, under "
            f"{counted(kinds, 'condition')}."
        )
    return " ".join(sentences)


def rivals_table(rivals: Sequence[tuple[ScenarioKey | None, Rival]]) -> Table:
    def figure(rate: Rate | None) -> str:
        return f"{aligned_percent(rate.value)}\n{rate.counts()}" if rate else "–"

    rows = (
        (
            f"{rival.name}\n{rival.detail}".strip(),
            SUBJECTS[key].capitalize() if key else "–",
            figure(rival.clean),
            figure(rival.robust or rival.degraded),
            _UNDER_RIVAL[rival.verdict],
        )
        for key, rival in rivals
    )
    return Table(
        "Rival readings",
        "Other ways in which the model's maker may have meant it to be used, each changed alone. "
        "Each got only as many of the sample's images as it took to see its verdict. To see one's "
        "images, choose it in Set up and audit again.",
        ("Reading", "Tried for", "Unchanged", "Attacked or degraded", "Verdict"),
        tuple(tuple(map(Cell, row)) for row in rows),
    )
