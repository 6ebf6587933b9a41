"""The `prioritise-evaluation` method finds which order comes soonest to the vulnerable images.

Li et al. (2020), "PEACEPACT: Prioritizing Examples to Accelerate Perturbation-Based Adversary
Generation for DNN Classification Testing".
"""

from dataclasses import dataclass, replace
from typing import Annotated, Literal, Self, get_args

import msgspec
import numpy as np

from fissure.engine.core.errors import UserError
from fissure.engine.core.progress import Phases, Work
from fissure.engine.core.records import Record, to_json
from fissure.engine.jobs.children import child, estimate_child, run_child
from fissure.engine.jobs.context import Job
from fissure.engine.jobs.method import Method, Step, register
from fissure.engine.jobs.params import About, build
from fissure.engine.methods.attacks.base import STAGE, QuantizeKey
from fissure.engine.methods.attacks.patch import (
    PAPERS_SIZE,
    PAPERS_TRIALS,
    PatchParams,
    SizeKey,
    TrialsKey,
)
from fissure.engine.methods.selection.evaluation.measures import Assessment, PatchProtocol, assess
from fissure.engine.methods.selection.evaluation.report import figures, opening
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
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.info import ModelInfo
from fissure.engine.results.blocks import Note, Result
from fissure.engine.results.columns import Columns, declare_column
from fissure.engine.results.stats import Rate

_EVALUATED = "evaluated"


declare_column("eff", "Eff", "The share of random patches that changed the answer.")
for _by, _ordering in ORDERINGS.items():
    declare_column(f"rank_{_by}", f"Rank by {_ordering.title}", "1 is the image that comes first.")


@dataclass(frozen=True, kw_only=True)
class EvaluationParams(OrderingKeys):
    by: Annotated[
        tuple[By, ...],
        About("Orders", "Those to compare. Random order is always among them."),
    ] = get_args(By)
    trials: TrialsKey = None
    size: SizeKey = None
    fill: Annotated[
        Literal["random", "inverted"],
        About("Fill", "One random colour, or the negative of what is there.", advanced=True),
    ] = "random"
    quantize: QuantizeKey = True
    candidates: Annotated[
        int,
        About(
            "Candidates",
            "The images in each list of the F-measure.",
            low=1,
            high=10_000,
            advanced=True,
        ),
    ] = 1000
    repeats: Annotated[
        int,
        About(
            "Repeats",
            "The lists over which the F-measure is averaged.",
            low=1,
            high=100,
            advanced=True,
        ),
    ] = 10

    @property
    def patch(self) -> dict[str, object]:
        return {key: getattr(self, key) for key in ("trials", "size", "fill", "quantize")}

    @property
    def orders(self) -> list[str]:
        return [by for by in ORDERINGS if by in (*self.by, "random")]

    def sized(self, model: Classifier) -> Self:
        patch = build(PatchParams, self.patch).sized(model).settled(model.info)
        return replace(super().sized(model), trials=patch.trials, size=patch.size)

    def settled(self, model: ModelInfo) -> Self:
        build(PatchParams, self.patch).settled(model)
        return super().settled(model)


def work(job: Job, params: EvaluationParams) -> Work[None]:
    assert params.trials
    seeds = job.seeds
    labelled = has_labels(job, seeds)
    costs = {"answers": 1, "patches": params.trials} | {
        by: ORDERINGS[by].cost for by in params.orders
    }
    phases = Phases(costs | {"compare": 0.04 * sum(costs.values()), "store": 1})
    images = yield from phases.run("answers", answered(job, seeds), "Reading the model's answers")
    patching = run_child(job, "patch", "patch", params.patch, job.inputs)
    patched = (yield from phases.run("patches", patching, "Trying patches")).stage(STAGE)
    assert patched
    hits = (patched["trial_rate"].astype(float) * params.trials).round()
    columns: Columns = {"eff": hits / params.trials, "first_trial": patched["first_trial"]}
    ranks, notes = {}, list[Note]()
    for by in params.orders:
        ordering = ORDERINGS[by]
        try:
            if obstacle := ordering.obstacle(job.info, labelled):
                raise obstacle
            scoring = ordering.rank(job, params, images)
            ranking = yield from phases.run(by, scoring, f"Ranking by {ordering.title}")
        except UserError as error:
            notes.append(Note(f"{ordering.title} is left out. {error.cause}"))
            continue
        ranks[by] = ranking.ranks
        columns |= ranking.columns | {f"rank_{by}": ranks[by]}
        if ranking.notes:
            text = " ".join(note.text for note in ranking.notes)
            warns = any(note.tone == "warning" for note in ranking.notes)
            notes.append(Note(f"{params.title(by)}: {text}", "warning" if warns else "plain"))
    protocol = PatchProtocol(
        params.trials, params.candidates, params.repeats, job.random("lists").initial_seed()
    )
    assessing = assess(images, columns, ranks, labelled, protocol)
    job.keep("assessment", Record((yield from phases.run("compare", assessing, "Comparing"))))
    job.keep("notes", Record(notes))
    order, name = np.argsort(-hits, kind="stable"), f"{seeds.name}, most vulnerable first"
    yield from phases.run("store", store(job, _EVALUATED, name, images, columns, order))


def _while_comparing(job: Job, params: EvaluationParams) -> Result:
    result, patching = while_scoring(job), child(job, "patch")
    if patching is None or (patched := patching.stage(STAGE)) is None:
        return result
    assert params.trials
    vulnerable = Rate.of(patched["first_trial"] > 0, patched.groups)
    blocks = opening(vulnerable, params.trials, f"{params.size}×{params.size}", None)
    return Result({}, (*blocks, *result.blocks), result.sets)


def describe(job: Job, params: EvaluationParams) -> Result:
    images, assessment = stored_whole(job, _EVALUATED), job.kept_as("assessment", Assessment)
    if images is None or assessment is None:
        return _while_comparing(job, params)
    titles = {by: params.title(by) for by in assessment.orderings}
    blocks = figures(images, assessment, titles, f"{params.size}×{params.size}")
    notes = job.kept_as("notes", list[Note]) or []
    if (params.trials, params.size) != (PAPERS_TRIALS, PAPERS_SIZE):
        text = (
            f"Each image met {params.trials:,} patches of {params.size}×{params.size} pixels, "
            "where the paper tries 100 of 2×2. “Trials” and “Patch size” change that."
        )
        notes.append(Note(text))
    summary = msgspec.json.decode(to_json(assessment))
    return Result(summary, (*blocks, *notes), (job.shown(_EVALUATED, images),))


def estimate(job: Job, params: EvaluationParams) -> float:
    """Scales up the time of the patches, which cost one pass over the images for each trial."""
    assert params.trials
    seconds = estimate_child(job, "patch", params.patch, job.inputs) or 0
    return seconds * (1 + sum(ORDERINGS[by].cost for by in params.orders) / params.trials)


register(
    Method(
        name="prioritise-evaluation",
        title="Compare rankings",
        step=Step.PRIORITISE,
        about="Paints tiny random patches on every image to find the vulnerable ones, and "
        "shows which way of ranking comes soonest to them, and to the model's mistakes.",
        params=EvaluationParams,
        sized=EvaluationParams.sized,
        work=work,
        describe=describe,
        estimate=estimate,
        paper=PAPER,
        usual_limit=1000,
        rank=20,
    )
)
