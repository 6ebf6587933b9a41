"""The `prioritise` method puts images in the order in which to label or attack them.

Li et al. (2020), "PEACEPACT: Prioritizing Examples to Accelerate Perturbation-Based Adversary
Generation for DNN Classification Testing".
"""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np

from fissure.engine.core.progress import Phases, Work
from fissure.engine.core.records import Record
from fissure.engine.core.wording import counted
from fissure.engine.data.imageset import ImageSet
from fissure.engine.jobs.context import Job
from fissure.engine.jobs.method import Method, Step, register
from fissure.engine.jobs.params import About
from fissure.engine.methods.coverage.report import curve_places
from fissure.engine.methods.selection.apfd import apfd, apfd_interval, best_apfd, found_curves
from fissure.engine.methods.selection.orderings import (
    ORDERINGS,
    PAPER,
    By,
    OrderingKeys,
    answered,
    has_labels,
    store,
    stored_whole,
    while_scoring,
)
from fissure.engine.results.blocks import (
    Block,
    Condition,
    Curves,
    Finding,
    Gist,
    Guide,
    Headline,
    NextStep,
    Note,
    Result,
    Series,
    where,
)
from fissure.engine.results.columns import declare_column
from fissure.engine.results.stats import Rate

_RANKED = "ranked"
_SHORT_LISTS_DRAWN = 10

declare_column("rank", "Rank", "1 is the image to look at first.")
declare_column("ranking_score", "Ranking score", "The value that gave the image its rank.")


@dataclass(frozen=True, kw_only=True)
class PrioritiseParams(OrderingKeys):
    by: Annotated[
        By,
        About(
            "Rank by",
            "pd, deepgini and pcs put close calls first, and are the quickest. vro puts unstable "
            "answers first, surprise unusual images, and coverage varied ones. zol and fol go by "
            "the loss, and are the only ones that need labels.",
        ),
    ] = "pd"
    first: Annotated[
        int,
        About("Short list", "How many you mean to label or attack. All are ranked anyway.", low=1),
    ] = 100
    calibration: Annotated[
        Literal["include", "exclude"] | None,
        About(
            "Calibration images",
            "Whether to rank the images that are set aside for calibration too, when no limit or "
            "other set is chosen. Auto includes them if there are no labels.",
            advanced=True,
        ),
    ] = None


def _set_aside(job: Job) -> int:
    """The calibration images, in a run that was asked for nothing narrower than the images."""
    return 0 if job.inputs.narrowed else job.data.set_aside


def _candidates(job: Job, params: PrioritiseParams) -> ImageSet:
    """A list for labelling must miss no image. A list for testing must hold none that settings
    are chosen on."""
    wanted = params.calibration == "include" if params.calibration else not job.data.labelled
    return job.included() if wanted and _set_aside(job) else job.seeds


def check(job: Job, params: PrioritiseParams) -> None:
    if obstacle := ORDERINGS[params.by].obstacle(job.info, has_labels(job, job.seeds)):
        raise obstacle


def work(job: Job, params: PrioritiseParams) -> Work[None]:
    ordering, seeds = ORDERINGS[params.by], _candidates(job, params)
    phases = Phases({"answers": 1, "rank": ordering.cost, "store": 0.05})
    images = yield from phases.run("answers", answered(job, seeds), "Reading the model's answers")
    ranking = yield from phases.run("rank", ordering.rank(job, params, images), "Scoring")
    job.keep("notes", Record(ranking.notes))
    columns = {"rank": ranking.ranks, "ranking_score": ranking.score, **ranking.columns}
    name = f"{seeds.name}, by {params.title(params.by)}"
    yield from phases.run("store", store(job, _RANKED, name, images, columns, ranking.order))


def describe(job: Job, params: PrioritiseParams) -> Result:
    images = stored_whole(job, _RANKED)
    if images is None:
        return while_scoring(job)
    ordering, title = ORDERINGS[params.by], params.title(params.by)
    first = min(params.first, len(images))
    short_list = (Condition("rank", "≤", first),)
    summary: dict[str, Any] = {"images": len(images), "by": params.by, "first": first}
    detail = f"by {title}" if params.by == "random" else f"by {title} · {ordering.first} first"
    help = "Give this run to an attack or a generator, with a limit, and it takes the first ones."
    blocks: list[Block] = [
        *_opening(images, first, has_labels(job, images)),
        Headline("Short list", f"{first:,} of {len(images):,}", detail, help, short_list),
        Finding("Start with these.", short_list, order="rank"),
        _score_curve(images, first, title),
    ]
    if has_labels(job, images):
        figures, more = _mistakes(images, first, title)
        summary |= figures
        blocks += more
        if ordering.reads_labels:
            text = f"{title} reads the labels, so it knows the mistakes that it seems to find."
            blocks.append(Note(text, "warning"))
    blocks += job.kept_as("notes", list[Note]) or []
    if count := _set_aside(job):
        blocks.append(_calibration_note(count, len(images) == len(job.included())))
    return Result(summary, tuple(blocks), (job.shown(_RANKED, images),))


def _opening(images: ImageSet, first: int, labelled: bool) -> tuple[Gist, NextStep]:
    text = f"The list of {counted(len(images), 'image')} is in order, with the most urgent first"
    if labelled and (mistakes := int((~images["correct"]).sum())) and first < len(images):
        early = int((~images["correct"][:first]).sum())
        text += f", and its first {first:,} hold {early:,} of the {counted(mistakes, 'mistake')}"
    step = NextStep(
        "Check that this order is the best for your model.",
        "Another way of ranking may come sooner to the weak images.",
        method="prioritise-evaluation",
        button="Compare rankings…",
    )
    return Gist(f"{text}.", (Condition("rank", "≤", first),)), step


def _calibration_note(count: int, ranked: bool) -> Note:
    text = f"The {count:,} images set aside for calibration are "
    if ranked:
        return Note(
            f"{text}ranked too. Settings are chosen on them, so set “Calibration images” to "
            "exclude for a list that will test a detector or a defence."
        )
    return Note(f"{text}not ranked. To rank them, set “Calibration images” to include.")


def _mistakes(images: ImageSet, first: int, title: str) -> tuple[dict[str, Any], list[Block]]:
    wrong, are_wrong = ~images["correct"], where(correct=False)
    early, overall = Rate.of(wrong[:first], images.groups[:first]), Rate.of(wrong, images.groups)
    interval = apfd_interval(wrong, images.groups)
    summary = {
        "mistakes": overall.hits,
        **early.summary("first_error_rate"),
        **overall.summary("error_rate"),
        "apfd": apfd(wrong),
        "apfd_interval": interval and list(interval),
        "best_apfd": best_apfd(wrong),
    }
    blocks: list[Block] = [
        early.headline(
            "Mistakes in the short list",
            "The share of the short list that the model gets wrong.",
            (*are_wrong, Condition("rank", "≤", first)),
        ),
        overall.headline(
            "Mistakes in all the images", "What a random short list would hold.", are_wrong
        ),
    ]
    if overall.hits:
        blocks.append(found_curves("Mistakes", wrong, are_wrong, {title: ("rank", images["rank"])}))
    return summary, blocks


def _score_curve(images: ImageSet, first: int, title: str) -> Curves:
    places = curve_places(min(len(images), _SHORT_LISTS_DRAWN * first)).tolist()
    scores = np.nan_to_num(images["ranking_score"][np.array(places) - 1].astype(float))
    earlier = tuple((Condition("rank", "≤", place),) for place in places)
    return Curves(
        "Score down the list",
        "Where the line is steep, the images stand out from those that follow.",
        x_label="Rank",
        y_label=title,
        series=(Series(title, tuple(places), tuple(scores.tolist()), images=earlier),),
        guides=(Guide("x", first, "short list"),),
    )


register(
    Method(
        name="prioritise",
        title="Rank images",
        step=Step.PRIORITISE,
        about="Answers “which images should I label or attack first?”. Any attack or generator "
        "can then take its images in that order.",
        params=PrioritiseParams,
        sized=PrioritiseParams.sized,
        work=work,
        describe=describe,
        check=check,
        paper=PAPER,
        usual_limit=None,
        rank=10,
    )
)
