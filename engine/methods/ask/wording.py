"""Puts what was found about one image into plain words."""

import math
from collections import Counter

from fissure.engine.core.wording import counted, how_sure, joined, quoted
from fissure.engine.methods.ask.reply import Exhibit, Reply
from fissure.engine.methods.ask.state import (
    Answer,
    Conditions,
    Finding,
    Neighbour,
    Screening,
    Similar,
    SmallestChange,
    Unanswered,
)
from fissure.engine.methods.attacks.epsilon import UNSEEN_LEVELS
from fissure.engine.methods.corruptions.kinds import NAMED, SEVERITIES
from fissure.engine.models.info import ModelInfo
from fissure.engine.results.blocks import NextStep, Tone

_FAINT_LEVELS = 16
_MILD = 3  # the severity that an audit judges
_MOST_NAMED = 3


def sure(answer: Answer) -> str:
    return how_sure(answer.confidence)


def called(answer: Answer, model: ModelInfo) -> str:
    return quoted(model.class_names[answer.prediction])


def answer_reply(before: Answer, after: Answer, label: int | None, model: ModelInfo) -> Reply:
    """What the model says of a try, beside what it said of the image as it came."""
    told: list[str] = []
    tone: Tone = "plain"
    if after.prediction != before.prediction:
        told, tone = [f"The answer has turned: it was {called(before, model)}."], "bad"
    elif after != before:
        told = [f"The answer holds. It was {sure(before)} before."]
    if label is not None:
        right, name = after.prediction == label, quoted(model.class_names[label])
        told.append(
            "That agrees with its label." if right and not told else f"Its label is {name}."
        )
        tone = "good" if right else "bad"
    return Reply(f"The model says {called(after, model)}, {sure(after)}.", " ".join(told), tone)


def reply_to(finding: Finding, answer: Answer, model: ModelInfo) -> Reply:
    match finding:
        case SmallestChange():
            return _smallest(finding, model)
        case Conditions():
            return _conditions(finding, model)
        case Screening():
            return _screening(finding)
        case Similar():
            return _similar(finding, answer, model)
        case Unanswered():
            return Reply("This cannot be asked here.", finding.reason)


def visibility(levels: int) -> str:
    if levels <= UNSEEN_LEVELS:
        return "a change too small to see"
    return "a faint change" if levels <= _FAINT_LEVELS else "a visible change"


def _smallest(found: SmallestChange, model: ModelInfo) -> Reply:
    weak = "The model can only be probed by trial and error, so an" if found.by_trial else "An"
    if found.levels is None or found.answer is None:
        return Reply(
            f"A quick search found no change of up to {found.most} of 255 levels that turns it.",
            f"That does not make it safe. {weak} attacker with more time may find one.",
        )
    detail = f"No pixel moves by more than {found.levels} of its 255 levels."
    if found.levels > 1:
        detail += f" {weak} attacker with more time may need less."
    return Reply(
        f"{visibility(found.levels).capitalize()} turns it to {called(found.answer, model)}.",
        detail,
        "bad" if found.levels <= _FAINT_LEVELS else "warning",
        settings={"epsilon": found.levels / 255},
    )


def _conditions(found: Conditions, model: ModelInfo) -> Reply:
    total, side = len(found.kinds), min(model.input_shape[1:])
    if not found.turns:
        tried = joined([NAMED[kind].noun for kind in found.kinds])
        return Reply(
            f"None of {total} kinds turns it, even when harsh.", f"Tried: {tried}.", "good"
        )
    exhibits = tuple(
        Exhibit(
            NAMED[turn.kind].title,
            f"{NAMED[turn.kind].text(turn.severity, side)}\n"
            f"Severity {turn.severity} of {len(SEVERITIES)}\nSeen as {called(turn.answer, model)}",
            turn.thumbnail,
            settings={"kinds": (turn.kind,), "severity": turn.severity},
        )
        for turn in found.turns
    )
    nouns = [NAMED[turn.kind].noun for turn in found.turns]
    first = joined(nouns[:_MOST_NAMED])
    verb = "turns" if len(nouns) == 1 else "turn"
    joint = ":" if len(nouns) <= _MOST_NAMED else ", first of all"
    return Reply(
        f"{len(nouns)} of {total} kinds {verb} it{joint} {first}.",
        "Each picture shows the mildest of five severities that does.",
        "bad" if found.turns[0].severity <= _MILD else "warning",
        exhibits,
    )


def _screening(found: Screening) -> Reply:
    verdict = "flags it as attacked" if found.flagged else "does not flag it"
    tone: Tone = "bad" if found.flagged else "plain"
    if found.run:
        detail = "Its false alarms were not measured."
        if found.false_alarms is not None and found.interval:
            low, high = (f"{100 * end:.1f}" for end in found.interval)
            alarms = round(found.false_alarms * found.benign)
            detail = f"It also flagged {alarms:,} of {counted(found.benign, 'harmless image')}"
            detail += f" ({low}–{high}%)."
        return Reply(f"{found.detector} (run {found.run}) {verdict}.", detail, tone)
    assert found.false_alarms is not None
    evidence = "What it catches is unknown: no detector has been tested on this model."
    return Reply(
        f"A quick detector {verdict}.",
        f"Set on {found.benign:,} calibration images, it flags about "
        f"{math.ceil(100 * found.false_alarms)}% of harmless ones too. {evidence}",
        tone,
        offer=NextStep(
            "Put a detector to the test.",
            evidence,
            method="feature-squeezing",
            button="Test a detector…",
        ),
    )


def _similar(found: Similar, answer: Answer, model: ModelInfo) -> Reply:
    def exhibit(one: Neighbour) -> Exhibit:
        label, name = one.identity.label, one.identity.name.rpartition("/")[2]
        return Exhibit(
            "No label" if label is None else model.class_names[label],
            f"{'Training' if one.training else 'Evaluation'}\n{name}",
            one.thumbnail,
            neighbour=one,
        )

    among = f"all {found.known:,}"
    if found.compared < found.known:
        among = f"{found.compared:,} of the {found.known:,}"
    detail = f"As the model sees them, among {among} known images. The most alike comes first."
    exhibits, count = tuple(map(exhibit, found.neighbours)), len(found.neighbours)
    labels = Counter(one.identity.label for one in found.neighbours)
    [(commonest, votes)] = labels.most_common(1)
    if commonest is None:
        return Reply("These look most alike to the model.", detail, exhibits=exhibits)
    name = quoted(model.class_names[commonest])
    share = f"The {count}" if votes == count > 1 else f"{votes} of the {count}"
    text = f"{share} most alike {'is' if votes == 1 else 'are'} labelled {name}"
    if labels[answer.prediction] == votes:
        return Reply(f"{text}.", detail, exhibits=exhibits)
    return Reply(f"{text}, which is not the model's answer.", detail, "warning", exhibits)
