"""The result of `ask`."""

from typing import Any

import msgspec

from fissure.engine.core.wording import joined, quoted
from fissure.engine.jobs.context import Job
from fissure.engine.methods.ask import wording
from fissure.engine.methods.ask.changes import change_words
from fissure.engine.methods.ask.params import AskParams
from fissure.engine.methods.ask.pictures import magnified_change, thumbnail_of
from fissure.engine.methods.ask.records import kept_finding, kept_image, kept_subject
from fissure.engine.methods.ask.reply import TITLES, Reply
from fissure.engine.methods.ask.state import (
    ON_THE_TRY,
    TRY,
    Conditions,
    Finding,
    Screening,
    Similar,
    SmallestChange,
    Subject,
    Try,
    Unanswered,
)
from fissure.engine.results.blocks import (
    Block,
    Cell,
    Gist,
    NextStep,
    Picture,
    Pictures,
    Result,
    Table,
    Tone,
)


def describe(job: Job, params: AskParams) -> Result:
    tried = job.kept_as(TRY, Try)
    if tried is None:
        return Result()
    subject = kept_subject(job)
    found = {key: one for key in (*TITLES, ON_THE_TRY) if (one := kept_finding(job, key))}
    replies = {key: wording.reply_to(one, tried.before, job.info) for key, one in found.items()}
    blocks: list[Block] = [
        _gist(job, params, subject, tried, found.get("smallest")),
        _next_step(found.get("conditions")),
        _try_pictures(job, params, subject, tried),
    ]
    blocks += [_table(replies)] if replies else []
    for key, title in TITLES.items():
        if key in replies and (exhibits := replies[key].exhibits):
            pictures = tuple(_picture(one.label, one.detail, one.thumbnail) for one in exhibits)
            blocks.append(Pictures(title, f"{replies[key].text} {replies[key].detail}", pictures))
    return Result(_summary(job, subject, tried, found), tuple(blocks))


def _gist(
    job: Job, params: AskParams, subject: Subject, tried: Try, smallest: Finding | None
) -> Gist:
    name, info = quoted(subject.identity.name), job.info
    before, after = (wording.called(answer, info) for answer in (tried.before, tried.after))
    if changes := joined(change_words(params, info)):
        holds = tried.before.prediction == tried.after.prediction
        outcome = f"stays {after}" if holds else f"turns from {before} to {after}"
        return Gist(f"With {changes}, the model's answer for {name} {outcome}.")
    text = f"For {name} the model answers {before}, {wording.sure(tried.before)}"
    if isinstance(smallest, SmallestChange) and smallest.levels:
        text += f", and {wording.visibility(smallest.levels)} turns that answer"
    return Gist(f"{text}.")


def _next_step(conditions: Finding | None) -> NextStep:
    evidence = "One image says little about the model as a whole."
    if isinstance(conditions, Conditions) and conditions.turns:
        return NextStep(
            "Try the conditions that turn this image on all the others.",
            evidence,
            method="corruptions",
            settings={"kinds": [turn.kind for turn in conditions.turns]},
            button="Try all the images…",
        )
    return NextStep("Audit the model on all the images.", evidence, method="audit", button="Audit…")


def _picture(label: str, detail: str, file: bytes, tone: Tone = "plain") -> Picture:
    return Picture(label, detail, (), (), tone, file)


def _try_pictures(job: Job, params: AskParams, subject: Subject, tried: Try) -> Pictures:
    info, label = job.info, subject.identity.label
    first, last = (
        wording.answer_reply(tried.before, answer, label, info)
        for answer in (tried.before, tried.after)
    )
    pictures = [_picture("As it came", first.text, thumbnail_of(subject.pixels), first.tone)]
    caption = f"{quoted(subject.identity.name)}, as {info.name} sees it."
    if changes := joined(change_words(params, info)):
        pixels = kept_image(job, TRY)
        change, factor = magnified_change(subject.pixels, pixels)
        if factor > 1:  # or it is plain to see without help
            pictures.append(_picture("Change", f"×{factor:,}", thumbnail_of(change)))
        pictures.append(_picture("The try", last.text, thumbnail_of(pixels), last.tone))
        caption += f" The try has {changes}."
    return Pictures("The image", f"{caption} {last.detail}".strip(), tuple(pictures))


def _table(replies: dict[str, Reply]) -> Table:
    titles = dict[str, str](TITLES.items()) | {ON_THE_TRY: "Would a detector flag the try?"}
    return Table(
        "Questions and answers",
        "These are about the image as it came, unless they name the try.",
        ("Question", "Answer"),
        tuple(
            (Cell(titles[key]), Cell(one.text if key == ON_THE_TRY else f"{one.text} {one.detail}"))
            for key, one in replies.items()
        ),
    )


def _summary(job: Job, subject: Subject, tried: Try, found: dict[str, Finding]) -> dict[str, Any]:
    names, label = job.info.class_names, subject.identity.label
    smallest, conditions, detector, similar = map(found.get, TITLES)
    on_try = found.get(ON_THE_TRY)
    summary: dict[str, Any] = {
        "name": subject.identity.name,
        "label": None if label is None else names[label],
        "prediction": names[tried.before.prediction],
        "confidence": tried.before.confidence,
        "try_prediction": names[tried.after.prediction],
        "try_confidence": tried.after.confidence,
        "try_flagged": on_try.flagged if isinstance(on_try, Screening) else None,
        **dict.fromkeys(("smallest_change", "conditions", "detector", "similar")),
        "unanswered": {key: f.reason for key, f in found.items() if isinstance(f, Unanswered)},
    }
    if isinstance(smallest, SmallestChange) and smallest.levels:
        summary["smallest_change"] = smallest.levels / 255
    if isinstance(conditions, Conditions):
        turned = {turn.kind: turn.severity for turn in conditions.turns}
        summary["conditions"] = {kind: turned.get(kind) for kind in conditions.kinds}
    if isinstance(detector, Screening):
        summary["detector"] = msgspec.structs.asdict(detector)
    if isinstance(similar, Similar):
        summary["similar"] = [
            {
                "name": one.identity.name,
                "image": one.identity.source,
                "training": one.training,
                "similarity": one.similarity,
            }
            for one in similar.neighbours
        ]
    return summary
