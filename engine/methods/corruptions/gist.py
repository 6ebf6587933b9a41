"""The sentence that opens the result of `corruptions`, and the step that follows from it."""

from fissure.engine.core.wording import counted, joined, percent
from fissure.engine.jobs.context import Job
from fissure.engine.methods.corruptions.outcomes import Condition
from fissure.engine.methods.corruptions.params import CorruptionsParams
from fissure.engine.methods.corruptions.state import Answers
from fissure.engine.results.blocks import Gist, NextStep

_MOST_NAMED = 3
_STRENGTHS = ("slight", "mild", "moderate", "strong", "harsh")


def opening(
    job: Job, params: CorruptionsParams, answers: Answers, found: list[Condition]
) -> tuple[Gist, NextStep]:
    line, damage = params.line(job.info), f"{_STRENGTHS[params.severity - 1]} damage"
    worst_first = sorted(found, key=lambda one: one.rate.value)
    missed = [one for one in worst_first if one.state == "missed"]
    unsettled = [one for one in worst_first if one.state == "open"]
    worst, kinds = (missed or worst_first)[0], counted(len(found), "kind")
    figure = f"under {worst.kind.noun} it is right on {worst.rate.counts()} images"
    evidence = f"{figure[0].upper()}{figure[1:]}, where {percent(line)} is asked for."
    if answers.clean.value < line:
        text = f"The model is right on only {answers.clean.counts()} images even before any damage."
        step = NextStep(
            "Look for wrong labels first.",
            f"That is below the {percent(line)} that is asked for under damage.",
            method="data-check",
            button="Check the images…",
        )
    elif missed:
        text = f"The model breaks under {len(missed)} of {kinds} of {damage}; at worst, {figure}."
        step = _mend(job, params, missed, evidence)
    elif unsettled:
        text = (
            f"The model is not shown to break under {damage}, but {len(unsettled)} of {kinds} "
            f"{'is' if len(unsettled) == 1 else 'are'} still open; at worst, {figure}."
        )
        settings = _again(params, unsettled) | {"effort": "full"}
        advice = f"Try {_named(unsettled)} on more images."
        step = NextStep(advice, evidence, None, "corruptions", settings, button="Try again…")
    else:
        text = f"The model bears {damage} of every kind that was tried; at worst, {figure}."
        advice = "See whether it also withstands an attacker."
        step = NextStep(advice, evidence, method="worst-case", button="Attack it…")
    return Gist(text, worst.wrong if missed or unsettled else None), step


def _named(found: list[Condition]) -> str:
    nouns = [one.kind.noun for one in found]
    if len(nouns) > _MOST_NAMED + 1:
        nouns[_MOST_NAMED:] = [counted(len(nouns) - _MOST_NAMED, "other kind")]
    return joined(nouns)


def _again(params: CorruptionsParams, found: list[Condition]) -> dict[str, object]:
    kinds = [one.kind.name for one in found]
    return {"kinds": kinds, "severity": params.severity, "min_accuracy": params.min_accuracy}


def _mend(job: Job, params: CorruptionsParams, missed: list[Condition], evidence: str) -> NextStep:
    if "training" not in job.info.capabilities:
        advice = f"Audit it under those of {_named(missed)} that can occur, and tell its maker."
        return NextStep(advice, evidence, method="audit", button="Audit…")
    settings = {
        "require": ["ordinary", "conditions"],
        "kinds": [one.kind.name for one in missed],
        "severity": params.severity,
    }
    advice = f"Harden the model against {_named(missed)}, or keep such images from it."
    return NextStep(advice, evidence, None, "harden", settings, button="Harden…")
