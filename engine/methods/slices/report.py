"""The slices in words, pictures and a table."""

from collections.abc import Iterator
from typing import Any

from fissure.engine.core.wording import counted, listed, percent, quoted
from fissure.engine.jobs.context import Job
from fissure.engine.methods.slices.params import SlicesParams
from fissure.engine.methods.slices.search import MOST_SLICES
from fissure.engine.methods.slices.state import OUTCOME, STAGE, Outcome, Slice
from fissure.engine.results.blocks import (
    Block,
    Cell,
    Finding,
    Gist,
    Headline,
    NextStep,
    Note,
    Result,
    Table,
    where,
)
from fissure.engine.results.stats import Rate

_FOUND_BY = {"column": "in one of your columns", "property": "that differ in a measured property"}


def describe(job: Job, params: SlicesParams) -> Result:
    outcome, images = job.kept_as(OUTCOME, Outcome), job.stage(STAGE)
    if outcome is None or images is None:
        return Result()
    names, slices = job.info.class_names, outcome.slices
    accuracy = Rate.of(images["correct"], images.groups)
    summary = {
        "images": len(images),
        **accuracy.summary("accuracy"),
        "slices": [_summary(one, names) for one in slices],
        "groups_tried": outcome.tried,
        "columns": list(outcome.columns),
    }
    blocks: list[Block] = [
        _gist(outcome),
        _next_step(job, slices),
        Headline(
            "Weak groups",
            str(len(slices)) if slices else "None found",
            f"{counted(outcome.tried, 'group')} tried",
            "Groups of images (slices) on which the model does worse than chance can explain.",
        ),
        accuracy.headline("Accuracy", "On all the images searched.", where(correct=True)),
        *(Finding(_sentence(one, names), one.images, order="correct") for one in slices),
        *_notes(outcome, params),
    ]
    if slices:
        blocks.append(_table(slices))
    return Result(summary, tuple(blocks), (job.shown(STAGE, images),))


def _gist(outcome: Outcome) -> Gist:
    if not outcome.tried:
        return Gist("The images are too few or too alike to show where the model is weak.")
    if not outcome.slices:
        return Gist("No group of images was found on which the model does clearly worse.")
    worst, count = outcome.slices[0], len(outcome.slices)
    others = f"{count} groups of images, above all on " if count > 1 else ""
    return Gist(
        f"The model does clearly worse on {others}{worst.phrase}, where it is right on only "
        f"{worst.right.counts()}.",
        worst.images,
    )


def _next_step(job: Job, slices: tuple[Slice, ...]) -> NextStep:
    if not slices:
        text = "See whether it also copes with blur, noise and poor light."
        return NextStep(text, "", method="corruptions", button="Try poor images…")
    text = "Check the labels, then collect more such images to train on."
    why = "Wrong labels in a group look just like a weakness of the model."
    return NextStep(text, why, slices[0].images, "data-check", button="Check the data…")


def _summary(one: Slice, names: tuple[str, ...]) -> dict[str, Any]:
    return {
        "name": one.name,
        "images": one.right.total,
        **one.right.summary("accuracy"),
        "rest_images": one.rest.total,
        **one.rest.summary("rest_accuracy"),
        "kind": one.kind,
        "class": None if one.label is None else names[one.label],
        "p_value": one.p_value,
    }


def _sentence(one: Slice, names: tuple[str, ...]) -> str:
    others = "images" if one.label is None else f"images of {quoted(names[one.label])}"
    text = (
        f"The model is right on only {_roughly(one.right)} of {one.phrase} "
        f"({one.right.counts()}), against {_roughly(one.rest)} of the other {others}."
    )
    if one.aliases:
        text += f" They are largely the same as the {' and the '.join(one.aliases)}."
    if one.mistaken_label is not None:
        text += f" Most of the mistakes are on images of {quoted(names[one.mistaken_label])}."
    return text


def _roughly(rate: Rate) -> str:
    return f"{rate.value:.0%}" if 0.01 <= rate.value <= 0.99 else percent(rate.value)


def _table(slices: tuple[Slice, ...]) -> Table:
    return Table(
        "Where the model does worse",
        "Worst first, with 95% intervals. A group of one class is set against the rest of that "
        "class. These groups were picked for being bad, so new images may do a little better.",
        ("Group", "Accuracy", "Accuracy on the rest", "Mistakes"),
        tuple(
            (
                Cell(one.name, one.images),
                one.right.cell(one.images),
                one.rest.cell(
                    where(**{one.member_column: False})
                    + (() if one.label is None else where(label=one.label))
                ),
                Cell(f"{one.right.total - one.right.hits:,}", one.mistakes),
            )
            for one in slices
        ),
    )


def _notes(outcome: Outcome, params: SlicesParams) -> Iterator[Note]:
    if not outcome.tried:
        yield Note("These images are too few or too alike to be parted into groups.", "warning")
        return
    if not outcome.slices:
        yield Note(
            " ".join(["No group of images does clearly worse than the rest.", *_reach(outcome)])
        )
    if len(outcome.slices) == MOST_SLICES:
        yield Note(f"The search ends at {MOST_SLICES} groups, so there may be more.")
    ways = [f"your columns ({listed(outcome.columns)})"] if outcome.columns else []
    ways += [f"measured properties ({listed(outcome.properties)})"] if outcome.properties else []
    ways += ["what looks alike to the model"] if outcome.clustered else []
    told = [
        f"Images were grouped by {'; by '.join(ways)}. If no group is weak, the chance that "
        f"one is reported is at most {percent(params.significance)}."
    ]
    told += [f"The column {quoted(name)} {why}." for name, why in outcome.passed_over.items()]
    if not outcome.columns:
        told.append("To search by site, camera or day, add such columns to a table of labels.")
    yield Note(" ".join(told))


def _reach(outcome: Outcome) -> Iterator[str]:
    for one in outcome.reach:
        group = f"A group of {one.images} images {_FOUND_BY[one.kind]}"
        if one.accuracy is None:
            yield f"{group} could not have stood out, however bad."
        else:
            yield f"{group} would have stood out at about {one.accuracy:.0%} accuracy or less."
    yield "Smaller or milder weaknesses take more images to find."
