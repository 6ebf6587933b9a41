"""The figures and plots of a fuzzing run."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from fissure.engine.core.wording import percent
from fissure.engine.data.imageset import ImageSet
from fissure.engine.jobs.context import Job
from fissure.engine.jobs.run_info import SetRef
from fissure.engine.methods.attacks.report import budget_notes
from fissure.engine.methods.attacks.threat_model import epsilon_text, norm_symbol
from fissure.engine.methods.generation.fuzzers.counters import (
    CHECKPOINT,
    STAGE,
    FuzzCounters,
    HistoryPoint,
)
from fissure.engine.methods.generation.fuzzers.params import FuzzParams
from fissure.engine.methods.generation.seeds import (
    choice_notes,
    passed_over,
    searched_seeds,
    seeds_in_words,
)
from fissure.engine.results.blocks import (
    Block,
    Condition,
    Curves,
    Gist,
    Headline,
    NextStep,
    Note,
    Result,
    Series,
    Where,
    where,
)
from fissure.engine.results.stats import Rate

_X_LABEL = "Changed images tried"
_GREAT = 0.5  # a relative distance


def describe(job: Job, params: FuzzParams) -> Result:
    counters = job.live.get(CHECKPOINT) or job.kept_as(CHECKPOINT, FuzzCounters)
    if counters is None:
        return Result()
    images, now, guidance = job.stage(STAGE), counters.now, counters.guidance
    broken = Rate.among(now.broken, counters.seeds, searched_seeds(job).groups[: counters.reached])
    summary: dict[str, Any] = {
        "images": counters.reached,
        "seeds": counters.seeds,
        "seeds_broken": now.broken,
        **broken.summary("success_rate"),
        "findings": now.findings,
        "kept": len(images or ()),
        "tried": now.tried,
        "skipped": counters.skipped,
        "not_reached": counters.total - counters.reached,
        "passed_over": passed_over(job),
        "bad_gradients": counters.bad_gradients,
        "rule": params.rule,
        guidance.key: now.value,
        f"seeds_{guidance.key}": now.seeds_value,
        **guidance.summary,
    }
    for column in ("distance", "relative_distance"):
        summary[f"median_{column}"] = float(np.median(images[column])) if images else None
    if images and "geometric" in images.columns:
        summary["geometric"] = int(images["geometric"].sum())
    points = list(dict.fromkeys([*counters.history, now]))
    found, raised = _findings_headline(now, summary["kept"]), _guidance_curves(counters, points)
    blocks: list[Block] = [
        _gist(job, params, counters, summary["median_relative_distance"]),
        _next_step(counters, images),
        broken.headline(
            "Seeds broken",
            "A seed is an image that the search starts from. Of those that the model gets right, "
            "these led to a wrong answer. This says more than the count of findings, since one "
            "weak image can yield hundreds.",
            where(first_finding=True),
        ),
        found,
        *([_distance_headline(summary, params)] if images else []),
        Note(f"Rule for a finding: {params.rule}."),
        *choice_notes(job, params.seed_choice),
        *guidance.notes,
        *budget_notes(params.threat_model),
        *_cautions(job, counters, images),
        _broken_curves(points),
        _findings_curves(points),
        raised,
    ]
    nothing = [Note(_nothing_found(counters))] if counters.over and not now.findings else []
    shown = (job.shown(STAGE, images),) if images else ()
    return Result(summary, tuple(blocks), shown, closeup=(found, *nothing, raised))


def _gist(job: Job, params: FuzzParams, counters: FuzzCounters, change: float | None) -> Gist:
    if not counters.seeds:
        text = "No image that the model gets right has been searched"
        return Gist(f"{text}." if counters.over else f"{text} yet.")
    search = "The search" if counters.over else "So far, the search"
    seeds = seeds_in_words(job, counters.seeds, params.seed_choice)
    outcome = "made the models disagree on" if job.inputs.others else "got a wrong answer from"
    if not counters.now.broken:
        return Gist(f"{search} {outcome} none of the {seeds}.")
    size = "" if change is None else f", with changes of about {100 * change:.2g}%"
    size = ", with large changes" if change and change > _GREAT else size
    text = f"{search} {outcome} {counters.now.broken:,} of the {seeds}{size}."
    return Gist(text, where(first_finding=True))


def _next_step(counters: FuzzCounters, images: ImageSet | None) -> NextStep:
    if not counters.now.broken:
        return NextStep(
            "Try the strongest attack.",
            "That this search has found nothing does not show that the model is safe.",
            method="worst-case",
            button="Attack the model",
        )
    if images and "transformation" in images.columns:
        return NextStep(
            "Measure how often everyday damage, such as blur or poor light, fools the model.",
            "A search shows that such mistakes exist, and not how common they are.",
            method="corruptions",
            button="Test everyday damage",
        )
    return NextStep(
        "Audit the model, to learn what it can be trusted with.",
        "A search shows that such mistakes exist, and not whether they matter where it is used.",
        method="audit",
        button="Audit the model",
    )


def _findings_headline(now: HistoryPoint, stored: int) -> Headline:
    return Headline(
        "Findings",
        f"{now.findings:,}",
        f"in {now.tried:,} tries" + (f" · {stored:,} kept" if stored < now.findings else ""),
        "Different images that passed the judge. Only the first few of each seed are kept.",
        (),
    )


def _distance_headline(summary: dict[str, Any], params: FuzzParams) -> Headline:
    size = epsilon_text(summary["median_distance"], params.norm)
    return Headline(
        "Median size of change",
        f"{size} in {norm_symbol(params.norm)}",
        f"{percent(round(summary['median_relative_distance'], 3))} of the image's own length",
        "With pixels from 0 to 1. Look at the images: a large change can alter what they show.",
        (Condition("distance", "≤", summary["median_distance"]),),
    )


def _nothing_found(counters: FuzzCounters) -> str:
    if counters.seeds == 0:
        return "The model is wrong before any change, so there is nothing to search for."
    if counters.skipped == counters.seeds:
        return f"No search was made: {counters.guidance.why_skipped}"
    return (
        "Nothing was found, so this run has no images to pass on. That is no proof of robustness: "
        "allow more steps, or use an attack, which searches far harder."
    )


def _cautions(job: Job, counters: FuzzCounters, images: ImageSet | None) -> Iterator[Note]:
    over = counters.over
    if over and not counters.now.findings:
        yield Note(_nothing_found(counters), "warning")
    if over and counters.now.tried and counters.now.value == counters.now.seeds_value:
        title = counters.guidance.title
        text = f"{title} never rose above that of the seeds, so it steered nothing."
        yield Note(text, "warning")
    if counters.seeds and (wrong := counters.reached - counters.seeds):
        yield Note(f"Left out, as the model is wrong already: {wrong:,} of the images.")
    if 0 < counters.skipped < counters.seeds:
        yield Note(
            f"Not searched, and counted as unbroken: {counters.skipped:,} of the seeds. For these, "
            f"{counters.guidance.why_skipped}"
        )
    if over and counters.reached < counters.total:
        text = f"The time ran out after {counters.reached:,} of the {counters.total:,} images."
        yield Note(text, "warning")
    if counters.bad_gradients:
        text = f"The gradient was not a finite number for {counters.bad_gradients:,} of the seeds."
        yield Note(text, "warning", where(bad_gradient=True))
    if job.inputs.sets and SetRef(job.seeds.bank.key).run:
        text = (
            "The seeds are images that another run had already changed. Every distance is "
            "measured from those, and not from the originals."
        )
        yield Note(text, "warning")
    if images and "geometric" in images.columns and (moved := int(images["geometric"].sum())):
        text = (
            f"Moved, turned or reshaped: {moved:,} of the {len(images):,} kept findings. They lie "
            "in no ε-ball, and some may truly show another class. Review them."
        )
        yield Note(text, "warning", where(geometric=True))
    if images and (spared := int((~images["success"]).sum())):
        text = f"In {spared:,} of the kept findings this model is right, and another is wrong."
        yield Note(text, "plain", where(success=False))


def _so_far(points: list[HistoryPoint], *conditions: Condition) -> tuple[Where, ...]:
    return tuple((*conditions, Condition("found_after", "≤", point.tried)) for point in points)


def _line(name: str, points: list[HistoryPoint], values: list[float], **look: Any) -> Series:
    return Series(name, tuple(float(point.tried) for point in points), tuple(values), **look)


def _broken_curves(points: list[HistoryPoint]) -> Curves:
    values, images = [float(p.broken) for p in points], _so_far(points, *where(first_finding=True))
    return Curves(
        "Distinct seeds broken",
        "Each seed counts once. Seeds are taken in groups, so the line rises in waves.",
        x_label=_X_LABEL,
        y_label="Seeds",
        series=(_line("Seeds broken", points, values, colour_role="adversarial", images=images),),
    )


def _findings_curves(points: list[HistoryPoint]) -> Curves:
    values = [float(point.findings) for point in points]
    return Curves(
        "Findings",
        "Where this rises and the seeds broken do not, the search is repeating itself.",
        x_label=_X_LABEL,
        y_label="Findings",
        series=(
            _line("Findings", points, values, colour_role="adversarial", images=_so_far(points)),
        ),
    )


def _guidance_curves(counters: FuzzCounters, points: list[HistoryPoint]) -> Curves:
    guidance = counters.guidance
    scale, unit = (100, " (%)") if guidance.key == "coverage" else (1, "")
    reached = [scale * point.value for point in points]
    alone = [scale * point.seeds_value for point in points]
    return Curves(
        guidance.title,
        guidance.caption,
        x_label=_X_LABEL,
        y_label=guidance.title + unit,
        series=(
            _line("With fuzzing", points, reached, colour_role="adversarial"),
            _line("Seeds alone", points, alone, colour_role="clean", style="dashed"),
        ),
    )
