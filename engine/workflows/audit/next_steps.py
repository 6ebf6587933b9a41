"""What the model's owner can do about an audit's result. Each step names the figure behind it."""

from collections.abc import Iterator, Mapping
from enum import IntEnum
from typing import Any

import numpy as np
from msgspec.structs import replace

from fissure.engine.core.wording import counted, joined, percent, quoted
from fissure.engine.jobs.children import child
from fissure.engine.jobs.context import Job
from fissure.engine.methods.corruptions.kinds import NAMED
from fissure.engine.methods.data_check.summary import DataCheckSummary
from fissure.engine.methods.slices.dates import ISO_DAY
from fissure.engine.methods.slices.state import Slice, found_slices
from fissure.engine.results.blocks import Finding, NextStep, Result, where
from fissure.engine.results.stats import Rate
from fissure.engine.workflows.audit.assessment import ATTACKED, UNCHANGED
from fissure.engine.workflows.audit.conclusion import AuditConclusion
from fissure.engine.workflows.audit.params import AuditParams
from fissure.engine.workflows.audit.scenario import ScenarioConclusion
from fissure.engine.workflows.audit.schedule import DATA_CHECK, SLICES, AuditPlan
from fissure.engine.workflows.audit.verdict import Criterion


class Urgency(IntEnum):
    SUSPECT = 0  # the figures may say nothing about the model
    FAILS = 1  # a required question
    UNSETTLED = 2  # a required question
    WEAKNESS = 3  # on ordinary images, though the verdict may hide it
    MISTAKES = 4  # on ordinary images, within what is allowed
    ACCIDENT = 5  # poor images, though not required: they happen unasked
    TAMPERING = 6  # an attacker, though not required
    IMAGES = 7  # faults in them
    ROUTINE = 8


Steps = Iterator[tuple[Urgency, NextStep]]

_MOST_SLICES, _MOST_CONDITIONS, _MOST_QUESTIONS = 2, 3, 2
_SET_UP: dict[str, Any] = {"method": "accuracy", "button": "Go to Set up"}
_GUESSES = ("preprocessing", "class_order", "rival_reading", "architecture", "input_size")
_SUSPECT = ("class_level", "near_chance", "self_labelled", "in_training")
_NEW_IMAGES = "Audit the model on images that it has never seen."
_FOR_DOUBT = {
    "near_chance": NextStep(
        "Check in Set up how the images are prepared, and which output is which class.",
        "The model does little better than guessing, which usually means a wrong set-up.",
        **_SET_UP,
    ),
    "self_labelled": NextStep(
        "Have people label the images, and audit again.",
        "Without labels, nobody can tell whether the model's answers are right.",
    ),
    "in_training": NextStep(_NEW_IMAGES, "It was trained on every one of these."),
    "training_part": NextStep(_NEW_IMAGES, "These are the training part of their collection."),
    "copies": NextStep(
        "Exclude the copies among the images, and audit again.",
        "Without them, the criteria would not be met.",
        review=True,
        button="Review the images…",
    ),
    "one_class": NextStep(
        "Add images of the other classes, and audit again.",
        "These are all of one class, so a model that always gave that answer would score 100%.",
    ),
    "bit_depth": NextStep(
        "Find out the images' bit depth, and enter it in Set up.",
        "It had to be guessed, and a wrong one makes every image too dark or too bright.",
        **_SET_UP,
    ),
    "no_gradients": NextStep(
        "Ask the model's maker for it in another form, such as ONNX with standard layers.",
        "The strongest attacks cannot run on this file, so it cannot pass against an attacker.",
    ),
}
# For these, the audit is run again with other settings.
_FOR_EFFORT: dict[str, tuple[str, str, dict[str, Any]]] = {
    "quick": (
        "Run a Standard audit.",
        "A Quick one cannot pass a model on poor images or against an attacker.",
        {"preset": "standard"},
    ),
    "cut_short": (
        "Audit again without a time budget.",
        "The time ran out before the work was done.",
        {"time_budget": None},
    ),
    "suspect_class": (
        "Audit again without a limit on the images or the time.",
        "One class does badly on the few images that were tried.",
        {"limit": None, "time_budget": None},
    ),
    "no_budget": (
        "Audit again with a larger budget for the attacker.",
        "This one was too small to let any image change.",
        {"epsilon": None},
    ),
    "masked_gradients": (
        "Have a specialist attack the model, or at least run a Thorough audit.",
        "The model misleads the usual attacks, so it may be weaker than it looks.",
        {"preset": "thorough"},
    ),
}


def urgency_of(found: ScenarioConclusion, params: AuditParams) -> Urgency:
    if found.key in params.require and found.outcome != "pass":
        return Urgency.FAILS if found.outcome == "fail" else Urgency.UNSETTLED
    if found.key == "ordinary":
        return Urgency.WEAKNESS if found.outcome == "fail" else Urgency.MISTAKES
    if found.outcome == "pass":
        return Urgency.ROUTINE
    return Urgency.ACCIDENT if found.key == "conditions" else Urgency.TAMPERING


def next_steps(
    job: Job,
    params: AuditParams,
    plan: AuditPlan,
    conclusion: AuditConclusion,
    topics: Mapping[str, Result],
) -> Steps:
    yield from _settle_doubts(job, params, conclusion)
    if "near_chance" in conclusion.doubts:  # nothing else can be concluded
        return
    mends = {"ordinary": _train_further, "conditions": _mend_conditions, "attacker": _mend_attack}
    for key, found in conclusion.settled.items():
        urgency = urgency_of(found, params)
        if found.as_read == "fail":
            # After the maker's answer, if the fail rests on a guess.
            yield urgency, mends[key](job, params, found)
        elif key in params.require and (step := _get_more_images(job, plan, found)):
            yield urgency, step
        elif key == "conditions" and (step := _look_into_conditions(found)):
            yield max(urgency, Urgency.WEAKNESS), step
    yield from _collect_slices(job, topics[SLICES])
    yield from _review(job, conclusion, topics[DATA_CHECK])
    if conclusion.verdict.outcome == "pass":
        text = "Audit again whenever the model or the kind of images changes."
        yield Urgency.ROUTINE, NextStep(text, "This pass holds only for images like those tested.")


def _figure(rate: Rate, of: str = "") -> str:
    share = percent(round(rate.value, 2) if 0.01 <= rate.value <= 0.99 else rate.value)
    return f"{share}{of and f' of {of}'} ({rate.counts()})"


def _settings(job: Job, **changes: Any) -> dict[str, Any]:
    """The audit's own, as they were given."""
    settings = job.run.params | job.run.asked | changes
    return {key: value for key, value in settings.items() if value is not None}


def _audit_again(job: Job, text: str, evidence: str, **changes: Any) -> NextStep:
    return NextStep(text, evidence, None, "audit", _settings(job, **changes), button="Audit again…")


def _settle_doubts(job: Job, params: AuditParams, conclusion: AuditConclusion) -> Steps:
    """Doubts prevent only a pass, so most can wait unless they leave a question open."""
    fails, doubts = conclusion.verdict.outcome == "fail", conclusion.doubts
    left_open = any(conclusion.settled[key].outcome == "inconclusive" for key in params.require)
    urgency = Urgency.UNSETTLED if left_open else Urgency.IMAGES
    if doubts.keys() & _GUESSES:
        yield urgency, _ask_the_maker(conclusion)
    for key, sentence in doubts.items():
        if key in _FOR_EFFORT:
            text, evidence, changes = _FOR_EFFORT[key]
            if not fails:
                yield urgency, _audit_again(job, text, evidence, **changes)
        elif key == "weak_class":
            if not fails:
                yield urgency, NextStep("Settle whether a small class does well enough.", sentence)
        elif key not in _GUESSES:
            step = _FOR_DOUBT.get(key, NextStep("Settle what prevents a pass.", sentence))
            yield Urgency.SUSPECT if key in _SUSPECT else urgency, step


def _ask_the_maker(conclusion: AuditConclusion) -> NextStep:
    asked = {
        "architecture": "Which architecture does the model have?",
        "input_size": "For which size of image was it made?",
    }
    questions = [text for key, text in asked.items() if key in conclusion.doubts]
    questions += conclusion.questions
    evidence = ["Fissure had to guess, and no pass can rest on a guess."]
    evidence += [f"“{question}”" for question in questions[:_MOST_QUESTIONS]]
    text = "Ask the model's maker how it takes its images, and enter the answer in Set up."
    return NextStep(text, " ".join(evidence), **_SET_UP)


def _worst(found: ScenarioConclusion, state: str) -> list[Criterion]:
    """The criteria in that state: those on the whole before those on a class, the worst first."""
    own = (one for one in found.criteria if one.state == state)
    return sorted(own, key=lambda c: (c.class_name is not None, c.measured.value - c.required))


def _images_of(criterion: Criterion) -> str:
    return f"images of {quoted(criterion.class_name)}" if criterion.class_name else "images"


def _get_more_images(job: Job, plan: AuditPlan, found: ScenarioConclusion) -> NextStep | None:
    unsettled = [one for one in _worst(found, "open") if not one.upper_bound_only]
    if not unsettled or "quick" in found.doubts:
        return None
    criterion = unsettled[0]
    needed, rate, images = criterion.images_needed(), criterion.measured, _images_of(criterion)
    if not rate.total:
        return NextStep(f"Add {images}, and audit again.", "That class has a criterion of its own.")
    evidence = (
        f"{criterion.name} is {percent(rate.value)} ({rate.counts()}): too few images to be sure "
        f"about the required {percent(criterion.required)}."
    )
    if needed is None:
        return NextStep("Improve the model: no number of images would settle this.", evidence)
    if not criterion.class_name and plan.drawn and rate.total < needed <= plan.drawn.available:
        return _audit_again(job, f"Audit again on {needed:,} images.", evidence, limit=needed)
    more = max(needed - rate.total, 1)
    if plan.drawn and not criterion.class_name:
        more = max(needed - plan.drawn.available, 1)
    return NextStep(f"Collect about {more:,} more labelled {images}, and audit again.", evidence)


def _train_further(job: Job, params: AuditParams, found: ScenarioConclusion) -> NextStep:
    outcomes, missed = found.metrics[0].outcomes, _worst(found, "missed")[0]
    errors = np.bincount(outcomes.labels, outcomes.right == 0)
    names = job.info.class_names
    label = names.index(missed.class_name) if missed.class_name else int(errors.argmax())
    rate = outcomes.rate_among(outcomes.labels == label)
    return NextStep(
        f"Have the model trained on more images, above all of {quoted(names[label])}.",
        f"It is right on {_figure(rate, 'those')}, where a pass needs {percent(missed.required)}.",
        where(set=UNCHANGED, label=label, correct=False),
    )


def _hardening(job: Job, params: AuditParams, key: str) -> dict[str, Any]:
    """The fields of a step that opens Harden, if the model can be trained."""
    if "training" not in job.info.capabilities:
        return {}
    require = list(params.require if key in params.require else ("ordinary", key))
    settings = _settings(job, require=require, preset=None, time_budget=None)
    return {"method": "harden", "settings": settings, "button": "Harden…"}


def _conditions(criteria: list[Criterion], joint: str) -> str:
    nouns = list(dict.fromkeys(NAMED[one.condition].noun for one in criteria if one.condition))
    if others := len(nouns[_MOST_CONDITIONS:]):
        nouns[_MOST_CONDITIONS:] = [counted(others, "other condition")]
    return joined(nouns, joint)


def _under_condition(worst: Criterion) -> str:
    figure = _figure(worst.measured, f"the {_images_of(worst)}")
    return f"Under {_conditions([worst], '')} it is right on {figure}."


def _mend_conditions(job: Job, params: AuditParams, found: ScenarioConclusion) -> NextStep:
    missed, harden = _worst(found, "missed"), _hardening(job, params, found.key)
    mend = "Harden the model" if harden else "Ask the maker to train the model"
    text = f"{mend} against {_conditions(missed, 'and')}, or keep such images from it."
    return NextStep(text, _under_condition(missed[0]), missed[0].images, **harden)


def _look_into_conditions(found: ScenarioConclusion) -> NextStep | None:
    """For those that look harmful, on too few images to be sure."""
    low = [c for c in _worst(found, "open") if c.measured.total and c.measured.value < c.required]
    if not low:
        return None
    text = f"Check whether {_conditions(low, 'or')} can occur where the model is used."
    evidence = f"{_under_condition(low[0])} That looks too low, but is not yet certain."
    return NextStep(text, evidence, low[0].images)


def _mend_attack(job: Job, params: AuditParams, found: ScenarioConclusion) -> NextStep:
    worst, harden = _worst(found, "missed")[0], _hardening(job, params, found.key)
    rate = worst.measured
    evidence = (
        f"Under attack it was wrong on {rate.total - rate.hits:,} of {rate.total:,} "
        f"{_images_of(worst)}. That is usual for a model that was not trained against attacks."
    )
    fooled = (*(worst.images or where(set=ATTACKED)), *where(robust=False))
    if found.key not in params.require:
        return NextStep("Use it only where nobody gains from fooling it.", evidence, fooled)
    mend = "Harden the model" if harden else "Ask the maker to harden the model"
    text = f"{mend}, or make sure that nobody can tamper with its images."
    return NextStep(text, evidence, fooled, **harden)


def _collect_slices(job: Job, topic: Result) -> Steps:
    run = child(job, SLICES)
    shown = [block for block in topic.blocks if isinstance(block, Finding)][:_MOST_SLICES]
    slices, names = run.read(found_slices) if run else (), job.info.class_names
    for place, (one, finding) in enumerate(zip(slices, shown, strict=False)):
        step = NextStep(
            f"{_collect(one, names)}. Until then, have a person check such images.",
            f"The model is right on {_figure(one.right, 'them')}, and on "
            f"{_figure(one.rest, f'the other {_of_class(one.label, names)}')}.",
            finding.images,
        )
        yield Urgency.ACCIDENT if place else Urgency.WEAKNESS, step


def _collect(one: Slice, names: tuple[str, ...]) -> str:
    # Nobody can collect more images of a day that is past, or of a blank cell.
    values = [str(part.value) for part in one.rule if part.column == one.column]
    if any(not value or ISO_DAY.fullmatch(value) for value in values):
        text = f"Find out what sets the {one.phrase} apart, and train on more like them"
    else:
        text = f"Collect more {one.phrase} to train on"
    if one.mistaken_label is None:
        return text
    return f"{text}, above all of {quoted(names[one.mistaken_label])}"


def _of_class(label: int | None, names: tuple[str, ...]) -> str:
    return "images" if label is None else f"images of {quoted(names[label])}"


def _review(job: Job, conclusion: AuditConclusion, topic: Result) -> Steps:
    """Wrong labels count as the model's mistakes, so they matter more if those decide."""
    run = child(job, DATA_CHECK)
    own = next((block for block in topic.blocks if isinstance(block, NextStep)), None)
    if run is None or own is None or "copies" in conclusion.doubts:
        return
    found = run.summary(DataCheckSummary)
    faults = {
        "doubtful label": found.doubtful_labels,
        "conflicting label": found.conflicting,
        "repeated picture": found.duplicates,
        "training image": found.in_training,
        "blank picture": found.blank,
        "odd picture": found.odd,
    }
    named = [counted(count, noun) for noun, count in faults.items() if count]
    seen = " Those that a reviewer has kept need no second look." if job.edits.kept else ""
    step = replace(
        own,
        text=f"Review {counted(found.to_review, 'doubtful image')}, and audit again.",
        evidence=f"Among {found.images:,} images, the check found {joined(named)}.{seen}",
    )
    unmet = any(one.state != "met" for one in conclusion.settled["ordinary"].criteria)
    decides = found.doubtful_labels and unmet
    yield Urgency.WEAKNESS if decides else Urgency.IMAGES, step
