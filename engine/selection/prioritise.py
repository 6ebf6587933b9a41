"""The `prioritise` method: puts images in the order in which to label or attack them."""

from dataclasses import dataclass
from typing import Annotated, Any, Self

import numpy as np

import fissure.engine.selection.evaluation  # noqa: F401 (registers the method)
from fissure.engine.columns import declare_column
from fissure.engine.coverage.figures import curve_places
from fissure.engine.data.imageset import ImageSet
from fissure.engine.job import Job
from fissure.engine.jobs import Method, Step, register
from fissure.engine.models.info import ModelInfo
from fissure.engine.params import About
from fissure.engine.progress import Work, within
from fissure.engine.records import Record
from fissure.engine.results import (
    Block,
    Condition,
    Curves,
    Finding,
    Guide,
    Headline,
    Note,
    Result,
    Series,
    where,
)
from fissure.engine.selection.faults import apfd, apfd_interval, best_apfd, found_curves
from fissure.engine.selection.orderings import (
    ORDERINGS,
    PAPER,
    By,
    OrderingKeys,
    answered,
    has_labels,
    store,
    while_scoring,
)
from fissure.engine.stats import Rate

_RANKED = "ranked"
_SHORT_LISTS_DRAWN = 10

declare_column("rank", "Rank", "1 is the image to look at first.")
declare_column("score", "Score", "What the run ranks by. A detector's is higher for a suspect.")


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

    def settled(self, model: ModelInfo) -> Self:
        if obstacle := ORDERINGS[self.by].obstacle(model):
            raise obstacle
        return super().settled(model)


def work(job: Job, params: PrioritiseParams) -> Work[None]:
    ordering, seeds = ORDERINGS[params.by], job.seeds
    if obstacle := ordering.obstacle(job.info, has_labels(job, seeds)):
        raise obstacle
    middle = 0.98 / (1 + ordering.cost)
    images = yield from within(answered(job, seeds), 0, middle, "Reading the model's answers")
    ranking = yield from within(ordering.rank(job, params, images), middle, 0.98, "Scoring")
    job.keep("notes", Record(ranking.notes))
    columns = {"rank": ranking.ranks, "score": ranking.score, **ranking.columns}
    name = f"{seeds.name}, by {params.title(params.by)}"
    yield from within(store(job, _RANKED, name, images, columns, ranking.order), 0.98, 1)


def describe(job: Job, params: PrioritiseParams) -> Result:
    images = job.stage(_RANKED)
    if images is None:
        return while_scoring(job)
    ordering, title = ORDERINGS[params.by], params.title(params.by)
    first = min(params.first, len(images))
    short_list = (Condition("rank", "≤", first),)
    summary: dict[str, Any] = {"images": len(images), "by": params.by, "first": first}
    detail = f"by {title}" + f" · {ordering.first} first" * (params.by != "random")
    help = "Give this run to an attack or a generator, with a limit, and it takes the first ones."
    blocks: list[Block] = [
        Headline("Short list", f"{first:,} of {len(images):,}", detail, help, short_list),
        Finding("Start with these.", short_list, "rank"),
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
    whole = not (job.inputs.sets or job.inputs.limit) and job.inputs.seeds == "evaluation"
    if whole and (left_out := job.data.set_aside):
        blocks.append(Note(f"The {left_out:,} images set aside for calibration are not ranked."))
    return Result(summary, tuple(blocks), (job.shown(_RANKED, images),))


def _mistakes(images: ImageSet, first: int, title: str) -> tuple[dict[str, Any], list[Block]]:
    wrong, are_wrong = ~images["correct"], where(correct=False)
    early, overall = Rate.of(wrong[:first], images.source[:first]), Rate.of(wrong, images.source)
    interval = apfd_interval(wrong, images.source)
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
    scores = np.nan_to_num(images["score"][np.array(places) - 1].astype(float))
    earlier = tuple((Condition("rank", "≤", place),) for place in places)
    return Curves(
        "Score down the list",
        "Where the line is steep, the images stand out from those that follow.",
        "Rank",
        title,
        (Series(title, tuple(places), tuple(scores.tolist()), images=earlier),),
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
        work=work,
        describe=describe,
        paper=PAPER,
        usual_limit=None,
        rank=10,
    )
)
