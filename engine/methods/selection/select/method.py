"""The `select` method chooses the test cases that are worth retraining with.

Wang et al. (2021), "RobOT: Robustness-Oriented Testing for Deep Learning Systems",
arXiv:2102.05913.
"""

from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, Self

import numpy as np

from fissure.engine.core.errors import UserError
from fissure.engine.core.progress import Phases, Steps, Work
from fissure.engine.core.records import Record
from fissure.engine.core.wording import counted, percent
from fissure.engine.data.imageset import ImageSet
from fissure.engine.jobs.children import maker
from fissure.engine.jobs.context import Job
from fissure.engine.jobs.method import Method, Step, Takes, register
from fissure.engine.jobs.params import About, Params
from fissure.engine.jobs.run_info import SetRef
from fissure.engine.methods.selection.select import report
from fissure.engine.methods.selection.select.pool import FOL_KINDS, measure_pool
from fissure.engine.methods.selection.select.strategies import Strategy, choose, edges_of
from fissure.engine.models.info import ModelInfo
from fissure.engine.results.blocks import (
    Block,
    Condition,
    Gist,
    Headline,
    NextStep,
    Note,
    Result,
    ShownSet,
    Where,
    where,
)
from fissure.engine.results.columns import Columns
from fissure.engine.results.plots import bin_counts

CHOSEN = "chosen"
PAPER = (
    'Wang, Chen, Sun, Ma, Wang, Sun and Cheng, "RobOT: Robustness-Oriented Testing for Deep '
    'Learning Systems"'
)
STRATEGY_HELP = (
    "BE-ST takes the cases with the lowest and the highest FOL, which says how much further the "
    "loss could rise. KM-ST spreads them over the range of FOL. DeepGini takes those on which the "
    "model hesitates most. random is the baseline."
)
SectionsKey = Annotated[
    int,
    About(
        "Sections",
        "Into how many equal parts KM-ST cuts the range of FOL.",
        low=1,
        high=100,
        advanced=True,
    ),
]
_USUAL_SHARE = 0.1


@dataclass(frozen=True, kw_only=True)
class SelectParams(Params):
    strategy: Annotated[Strategy, About("Strategy", STRATEGY_HELP)] = "BE-ST"
    share: Annotated[
        float | None,
        About(
            "Share", "The part of the pool to choose, as 10% or 0.1. Auto is 10%.", low=0, high=1
        ),
    ] = None
    count: Annotated[
        int | None, About("Or a number", "How many cases to choose, in place of a share.", low=1)
    ] = None
    among: Annotated[
        Literal["errors", "all"] | None,
        About(
            "Choose among",
            "errors are the cases that the model gets wrong, from originals that it got right. "
            "Auto is errors for the images of attacks and generators, and all for others.",
            advanced=True,
        ),
    ] = None
    sections: SectionsKey = 4

    def __post_init__(self) -> None:
        if self.share is not None and self.count is not None:
            raise UserError("Both a share and a number of cases are given.", "Leave one out.")
        if self.share == 0:
            raise UserError("A share of 0 chooses nothing.", "Give more, such as 10%.")

    def settled(self, model: ModelInfo) -> Self:
        return self if self.count or self.share else replace(self, share=_USUAL_SHARE)

    def wanted(self, pool: int) -> int:
        return min(self.count or max(round(pool * (self.share or _USUAL_SHARE)), 1), pool)


def _given(job: Job) -> list[ImageSet]:
    sets = job.sets or [job.seeds]
    if len({images.data for images in sets}) > 1:
        raise UserError(
            "The image sets were made from different imported images.",
            "Choose sets that all come from the training images, or all from the others.",
        )
    names = [images.name for images in sets]
    return [
        replace(images, name=f"{images.name} ({number})")
        if names.count(images.name) > 1
        else images
        for number, images in enumerate(sets, 1)
    ]


def _measured_elsewhere(job: Job) -> bool:
    """Whether the inputs are another selection's whole pool, for the same model."""

    def measured(ref: SetRef) -> bool:
        made_by = maker(job, ref.key)
        run = made_by.run if made_by else None
        same = run and (run.method, run.inputs.model) == ("select", job.inputs.model)
        return bool(same) and ref.rows is None and not ref.key.endswith(CHOSEN)

    return bool(job.inputs.sets) and not job.inputs.limit and all(map(measured, job.inputs.sets))


def pool_refs(job: Job) -> tuple[SetRef, ...]:
    """The sets measured so far. Given to another selection, they are not measured again."""
    if _measured_elsewhere(job):
        return job.inputs.sets
    stages = (f"pool-{number}" for number in range(max(len(job.inputs.sets), 1)))
    return tuple(SetRef.of_stage(job.run.id, s) for s in stages if job.stage(s) is not None)


def pool_of(job: Job) -> tuple[list[ImageSet], Where]:
    """The cases to choose from, set by set, and the conditions that they meet."""
    sets = [job.image_set(ref) for ref in pool_refs(job)]
    among = job.run.params["among"]
    if among == "errors" or (among is None and all("success" in s.columns for s in sets)):
        return [images.take(images["new_error"]) for images in sets], where(new_error=True)
    return sets, ()


def shared_columns(sets: list[ImageSet]) -> Columns:
    """Joins the columns that every set has."""
    return {
        name: np.concatenate([images[name] for images in sets])
        for name, values in sets[0].columns.items()
        if all(name in s.columns and s[name].shape[1:] == values.shape[1:] for s in sets)
    }


def work(job: Job, params: SelectParams) -> Work[None]:
    given = _given(job)
    sizes = dict(enumerate(map(len, given)))
    phases = Phases({**sizes, "store": 0.1 * sum(sizes.values())})
    if not _measured_elsewhere(job):
        for number, images in enumerate(given):
            measuring = measure_pool(job, f"pool-{number}", images)
            yield from phases.run(number, measuring, "Measuring FOL")
    yield from phases.run("store", _store_chosen(job, params), "Storing the chosen")


def _store_chosen(job: Job, params: SelectParams) -> Steps[None]:
    sets, _ = pool_of(job)
    pool, starts = shared_columns(sets), np.cumsum([0, *map(len, sets)])
    random = np.random.default_rng([job.run.seed, job.random("choice").initial_seed()])
    marks = np.concatenate([job.marks_of(images.bank.key, images) for images in sets])
    if marked := int((marks != "").sum()):
        job.keep("marked", Record(marked))
    fit = np.flatnonzero(marks == "")
    choices = {column: values[fit] for column, values in pool.items()}
    rows = fit[choose(params.strategy, choices, params.wanted(len(fit)), params.sections, random)]
    name = f"{params.strategy}, {len(rows):,} of {starts[-1]:,} cases"
    done = len(job.stage(CHOSEN) or ())
    while done < len(rows):
        number = int(np.searchsorted(starts, rows[done], "right")) - 1
        batch = rows[done : done + 4 * job.model.nominal_batch]
        batch = batch[batch < starts[number + 1]]
        part = sets[number].take(batch - starts[number])
        findings = {column: values[batch] for column, values in pool.items()}
        job.append(CHOSEN, part, findings | {"images": part.images()}, name=name)
        done += len(batch)
        yield done / len(rows)


def describe(job: Job, params: SelectParams) -> Result:
    sets, conditions = pool_of(job)
    if not sets:
        return Result()
    pool, chosen = shared_columns(sets), job.stage(CHOSEN)
    size, count = len(pool["fol"]), len(chosen or ())
    shown = [
        ShownSet(s.name, ref.key, reference=True)
        for s, ref in zip(sets, pool_refs(job), strict=True)
    ]
    of_chosen = where(set=chosen.name if chosen else "")
    of_pool = (Condition("set", "≠", of_chosen[0].value), *conditions)
    summary: dict[str, Any] = {"strategy": params.strategy, "pool": size, "chosen": count}
    summary |= {"share": count / max(size, 1), "fol": {}}
    charts: list[Block] = []
    for kind in (kind for kind in FOL_KINDS if kind in pool["fol_kind"]):
        values = pool["fol"][pool["fol_kind"] == kind]
        picked = chosen["fol"][chosen["fol_kind"] == kind] if chosen else values[:0]
        wheres = (*of_pool, *where(fol_kind=kind)), (*of_chosen, *where(fol_kind=kind))
        summary["fol"][kind] = _fol_summary(values, picked, params.sections)
        sections = params.sections if params.strategy == "KM-ST" else 1
        charts.append(report.histogram(kind, values, picked, wheres, sections))
        if sections > 1:
            charts.append(report.section_table(kind, values, picked, wheres, sections))
    originals = len(np.unique(chosen.source)) if chosen else 0
    headlines = (
        Headline(
            "Chosen",
            f"{count:,}",
            f"{percent(summary['share'])} of the pool, from {originals:,} originals",
            "They are a new image set, which retraining can take.",
            of_chosen,
        ),
        Headline(
            "Pool",
            f"{size:,}",
            "cases that fool the model" if conditions else "images, right or wrong",
            "The cases that there were to choose from.",
            of_pool,
        ),
    )
    notes = _notes(job, params, sets[0], summary)
    shown[:0] = [job.shown(CHOSEN, chosen)] if chosen else []
    return Result(
        summary,
        (*_opening(job, sets[0], count, size, of_chosen), *headlines, *notes, *charts),
        tuple(shown),
    )


def _opening(
    job: Job, pool: ImageSet, count: int, size: int, chosen: Where
) -> tuple[Gist, NextStep]:
    text = f"Out of {counted(size, 'image')}, {count:,} made the list to train the model on."
    if not (count or job.run.complete):
        text = "No image has been chosen to train the model on yet."
    if job.data_of(pool).purpose == "training":
        advice = "Train the model on them.", "They come from the training images, so it may."
        return Gist(text, chosen), NextStep(*advice, method="retrain", button="Retrain…")
    advice = (
        "To train on such images, let RobOT make and choose them from the training images.",
        "These come from the images that the model is tested on, so it must not learn them.",
    )
    return Gist(text, chosen), NextStep(*advice, method="robot", button="Open RobOT…")


def _fol_summary(pool: np.ndarray, chosen: np.ndarray, sections: int) -> dict[str, Any]:
    edges = edges_of(pool, sections)
    return {
        "median": float(np.median(pool)),
        "edges": edges.tolist(),
        "pool": bin_counts(pool, edges),
        "chosen": bin_counts(chosen, edges),
    }


def _notes(job: Job, params: SelectParams, pool: ImageSet, summary: dict[str, Any]) -> list[Note]:
    notes = []
    if job.run.complete and not summary["pool"]:
        text = "No case fools the model, so none was chosen. Set “Choose among” to all."
        notes.append(Note(text, "warning"))
    elif job.run.complete and (params.count or 0) > summary["pool"]:
        notes.append(Note(f"The pool has fewer than {params.count:,} cases, so all were taken."))
    if marked := job.kept_as("marked", int):
        text = f"Cases marked as mislabelled or changed in meaning ({marked:,}) were passed over."
        notes.append(Note(text))
    if len(summary["fol"]) > 1 and params.strategy in ("BE-ST", "KM-ST"):
        text = (
            "Only some cases have an L∞ budget, so there are two kinds of FOL, which cannot be "
            "compared. Each kind was ranked alone, and gave the same share of its cases."
        )
        notes.append(Note(text))
    if job.data_of(pool).purpose != "training":
        text = (
            "These cases do not come from the training images, so retraining will refuse them. "
            "To make cases for retraining, run the attack or generator on the training images."
        )
        notes.append(Note(text, "warning"))
    return notes


register(
    Method(
        name="select",
        title="Select cases",
        step=Step.PRIORITISE,
        about="Chooses the cases that are worth retraining with, from the images of any attacks "
        "or generators.",
        params=SelectParams,
        work=work,
        describe=describe,
        check=lambda job, _: _given(job),
        takes=(Takes.MODEL, Takes.SEEDS, Takes.SETS),
        needs=("gradients",),
        paper=PAPER,
        rank=60,
        usual_limit=None,
    )
)
