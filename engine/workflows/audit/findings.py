"""What the audit found, as plain mistakes that lead to their pictures."""

from collections import Counter

import numpy as np

from fissure.engine.core.wording import counted, joined, percent
from fissure.engine.methods.attacks.threat_model import LEVELS, ThreatModel
from fissure.engine.results.blocks import Condition, Finding, where
from fissure.engine.results.stats import Rate
from fissure.engine.workflows.audit.assessment import ATTACKED, SMALLEST, UNCHANGED
from fissure.engine.workflows.audit.evidence import AuditEvidence

_CONFIDENT = 0.9
_FRAGILE_SHARE = 0.05
_INVISIBLE_LEVELS = 2
_FEWEST_IN_A_CLASS = 5  # fewer say nothing about it


def clean_findings(evidence: AuditEvidence) -> list[Finding]:
    searches = (_clean_errors, _confident_errors)
    return [finding for search in searches if (finding := search(evidence))]


def attack_findings(evidence: AuditEvidence) -> list[Finding]:
    searches = [_weakest_class, _most_fragile, _attack_errors]
    if not evidence.robust[: evidence.examined].any():  # which the scenario's answer says already
        searches = [_most_fragile, _attack_errors, _weakest_class]
    return [finding for search in searches if (finding := search(evidence))]


def _name(evidence: AuditEvidence, number: int) -> str:
    return f"“{evidence.job.info.class_names[number]}”"


def _times(count: int) -> str:
    return {1: "once", 2: "twice"}.get(count, f"{count:,} times")


def _weakest_class(evidence: AuditEvidence) -> Finding | None:
    if evidence.attacked is None:
        return None
    count = len(evidence.attacked.images)
    labels, robust = evidence.images.labels[:count], evidence.robust[:count]
    if (robust == evidence.images["correct"][:count]).all():
        return None
    fooled = (*where(set=ATTACKED, success=True), Condition("distance", ">", 0))
    if not robust.any():
        text = f"No class withstands the attack: none of the {count:,} images stays right."
        return Finding(text, fooled)
    rates = {number: Rate.of(robust[labels == number]) for number in np.unique(labels).tolist()}
    enough = [number for number, rate in rates.items() if rate.total >= _FEWEST_IN_A_CLASS]
    ranked = sorted(enough, key=lambda number: (rates[number].value, -rates[number].total))
    if len(ranked) < 2 or rates[ranked[0]].value == 1:
        text = f"The attack leaves {Rate.of(robust).counts()} images with the right answer."
        return Finding(text, fooled)
    weakest, *others = ranked
    kept, total = rates[weakest].hits, rates[weakest].total
    text = (
        f"The weakest class is {_name(evidence, weakest)}: under attack, "
        f"{format(kept, ',') if kept else 'none'} of its {total:,} images "
        f"{'keeps' if kept < 2 else 'keep'} the right answer."
    )
    if following := [f"{_name(evidence, n)} ({rates[n].counts()})" for n in others[:-1][:2]]:
        text += f" Next {'come' if len(following) > 1 else 'comes'} {' and '.join(following)}."
    cases = where(set=ATTACKED, success=True, label=weakest)
    return Finding(text, cases, "distance", descending=True)


def _size(size: float, threat_model: ThreatModel) -> str:
    if threat_model.norm == "l2":
        return f"a change of length {size:.3g}"
    return f"a change of {size * LEVELS:.3g} in 255 to each pixel"


def _is_invisible(size: float, threat_model: ThreatModel) -> bool:
    return threat_model.norm == "linf" and round(size * LEVELS) <= _INVISIBLE_LEVELS


def _most_fragile(evidence: AuditEvidence) -> Finding | None:
    if evidence.smallest is None:
        return None
    images = evidence.smallest.images
    sizes = np.sort(images["distance"][images["success"] & (images["distance"] > 0)])
    if not len(sizes):
        return None
    limit = float(sizes[int(_FRAGILE_SHARE * len(sizes))])
    count = int((sizes <= limit).sum())
    subject = f"the {count:,} most fragile images" if count > 1 else "the most fragile image"
    if count > 1 and count == evidence.images["correct"][: len(images)].sum():
        subject = f"all {count:,} of its right answers that were tried"
    unseen = ", too small to see," if _is_invisible(limit, evidence.threat_model) else ""
    change = _size(limit, evidence.threat_model).capitalize()
    text = f"{change}{unseen} fools the model on {subject}."
    if (median := evidence.median_distance) and limit < median:
        text += (
            f" Half of all its right answers are lost to {_size(median, evidence.threat_model)}."
        )
    fragile = (Condition("distance", ">", 0), Condition("distance", "≤", limit))
    return Finding(text, (*where(set=SMALLEST, success=True), *fragile), "distance")


def _commonest(labels: np.ndarray, answers: np.ndarray) -> list[tuple[tuple[int, int], int]]:
    pairs = Counter(zip(labels.tolist(), answers.tolist(), strict=True))
    return [(pair, count) for pair, count in pairs.most_common(3) if count > 1]


def _attack_errors(evidence: AuditEvidence) -> Finding | None:
    # With two classes, every mistake is the other class.
    if evidence.attacked is None or evidence.job.info.classes == 2:
        return None
    images = evidence.attacked.images
    fooled = images.take(images["success"] & (images["distance"] > 0))
    for (label, answer), count in _commonest(fooled.labels, fooled["prediction"]):
        text = (
            f"Under attack, the commonest mistake is to take {_name(evidence, label)} for "
            f"{_name(evidence, answer)}: {count:,} of the {len(fooled):,} successful attacks."
        )
        cases = where(set=ATTACKED, label=label, prediction=answer)
        return Finding(text, (*cases, Condition("distance", ">", 0)), "confidence", descending=True)
    return None


def _wrong_on(evidence: AuditEvidence) -> str:
    return f"The model is wrong on {Rate.of(~evidence.images['correct']).counts()} ordinary images"


def _clean_errors(evidence: AuditEvidence) -> Finding | None:
    wrong = evidence.images.take(~evidence.images["correct"])
    commonest = _commonest(wrong.labels, wrong["prediction"])
    if not commonest:
        return None
    mistakes = [
        f"{_name(evidence, label)} for {_name(evidence, answer)} ({_times(count)})"
        for (label, answer), count in commonest
    ]
    text = f"{_wrong_on(evidence)}. Most often it takes {mistakes[0]}."
    if mistakes[1:] and commonest[0][1] == commonest[1][1]:
        text = f"{_wrong_on(evidence)}. It takes {joined(mistakes)}."
    elif mistakes[1:]:
        text += f" It also takes {' and '.join(mistakes[1:])}."
    label, answer = commonest[0][0]
    cases = where(set=UNCHANGED, label=label, prediction=answer)
    return Finding(text, cases, "confidence", descending=True)


def _confident_errors(evidence: AuditEvidence) -> Finding | None:
    wrong = evidence.images.take(~evidence.images["correct"])
    if not len(wrong):
        return None
    mistakes = where(set=UNCHANGED, correct=False)
    text = f"{_wrong_on(evidence)}, but never with {percent(_CONFIDENT)} confidence or more."
    if count := int((wrong["confidence"] >= _CONFIDENT).sum()):
        text = (
            f"The model is at least {percent(_CONFIDENT)} sure of {count:,} of its "
            f"{counted(len(wrong), 'wrong answer')} on ordinary images."
        )
        if not evidence.job.edits:  # or a reviewer has been through them
            text += " Check that the labels are right."
        mistakes += (Condition("confidence", "≥", _CONFIDENT),)
    return Finding(text, mistakes, "confidence", descending=True)
