"""The `mutants` method builds a pool of model mutants, and shows how many candidates it took.

Wang et al. (2019), "Adversarial Sample Detection for Deep Neural Network through Model Mutation
Testing", arXiv:1812.05793.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Any, Self

import numpy as np

from fissure.engine.core.progress import Phases, Work
from fissure.engine.core.records import Record
from fissure.engine.core.wording import aligned_percent
from fissure.engine.jobs.context import Job
from fissure.engine.jobs.method import Method, Step, Takes, register
from fissure.engine.jobs.params import About, Params
from fissure.engine.methods.detection.mutation.layers import SHORT_CUT, Layers, sized_layers
from fissure.engine.methods.detection.mutation.operators import TITLES, Operator
from fissure.engine.methods.detection.mutation.pool import (
    LOWEST_RATE,
    USUAL_COUNT,
    PoolRecipe,
    PoolWish,
    ScreeningTally,
    advice,
    fill,
    mark_latest,
    model_right,
    suggest_rate,
    tally,
    usual_rate,
)
from fissure.engine.methods.detection.mutation.screening import needed
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.info import ModelInfo
from fissure.engine.results.blocks import (
    Block,
    Curves,
    Gist,
    Guide,
    Headline,
    NextStep,
    Note,
    Result,
)
from fissure.engine.results.plots import histogram_series
from fissure.engine.results.stats import Rate

PAPER = (
    'Wang, Dong, Sun, Wang and Zhang, "Adversarial Sample Detection for Deep Neural Network '
    'through Model Mutation Testing"'
)
OPERATOR = About(
    "Operator",
    "NAI turns neurons upside down, and GF draws some weights afresh; these two detect best. WS "
    "shuffles the weights of neurons, and NS swaps neurons.",
)
RATE = About(
    "Mutation rate",
    "The share of the neurons, or for GF of the weights, that each mutant changes. Auto is 0.05 "
    "for grey images and 0.005 for colour; in a last block, the highest that most mutants survive.",
    low=LOWEST_RATE,
    high=1,
)
COUNT = About(
    "Mutants",
    "More leave fewer images undecided, and take longer. Auto is 500, or fewer where each is "
    "costly.",
    low=1,
    high=100_000,
)
LayersKey = Annotated[
    Layers | None,
    About(
        "Layers",
        "Mutate the whole network, as the paper does, or its last block, which is far quicker. "
        "Auto is all, unless the model is costly.",
        advanced=True,
    ),
]
ExactKey = Annotated[
    bool,
    About(
        "Exact behind BatchNorm",
        "Let NAI and NS invert or swap a neuron together with its BatchNorm. Off is what the "
        "paper's code does.",
        advanced=True,
    ),
]
_BINS = 20


@dataclass(frozen=True, kw_only=True)
class MutantsParams(Params):
    operator: Annotated[Operator, OPERATOR] = "NAI"
    rate: Annotated[float | None, RATE] = None
    count: Annotated[int | None, COUNT] = None
    exact: ExactKey = False
    layers: LayersKey = None

    def sized(self, model: Classifier) -> Self:
        return replace(self, layers=self.layers or sized_layers(model))

    def settled(self, model: ModelInfo) -> Self:
        if self.layers == "last-block":
            return self
        return replace(self, rate=self.rate or usual_rate(model), count=self.count or USUAL_COUNT)


def _recipe(job: Job, params: MutantsParams) -> PoolRecipe | None:
    """A last block's is known only once its rate has been chosen."""
    if params.layers == "last-block":
        return job.kept_as("recipe", PoolRecipe)
    assert params.rate and params.count
    return PoolRecipe(params.operator, params.rate, params.count, params.exact, job.run.seed)


def work(job: Job, params: MutantsParams) -> Work[None]:
    layers = params.layers or "all"
    wish = PoolWish(params.operator, params.rate, params.count, params.exact, layers)
    weights = wish.weights(job)
    if (recipe := _recipe(job, params)) is None:
        recipe = yield from wish.fresh(job, weights)
        job.keep("recipe", Record(recipe))
    phases = Phases({"accuracy": 2, "screen": 98, "suggest": 0})
    job.keep("right", Record((yield from phases.run("accuracy", model_right(job, weights)))))
    if (yield from phases.run("screen", fill(job, weights, recipe))).kept == recipe.count:
        mark_latest(job, recipe)
    else:
        rate = yield from phases.run("suggest", suggest_rate(job, weights, recipe))
        job.keep("suggested", Record(rate))


def describe(job: Job, params: MutantsParams) -> Result:
    recipe, right = _recipe(job, params), job.kept_as("right", int)
    if recipe is None or right is None or not len((made := tally(job, recipe)).passed):
        return Result()
    images, passing = len(job.data.rows("calibration")), Rate.of(made.passed)
    summary: dict[str, Any] = {
        "mutants": made.kept,
        "tried": passing.total,
        **passing.summary("acceptance_rate"),
        "suggested_rate": suggested.meta if (suggested := job.kept("suggested")) else None,
        "images": images,
        "model_accuracy": right / images,
        "least_accuracy": needed(right) / images,
        "images_per_candidate": float(made.seen.mean()),
    }
    blocks: list[Block] = [
        *_opening(made.kept, passing.total, summary["suggested_rate"]),
        Headline(
            "Mutants kept",
            f"{made.kept:,}",
            f"of {recipe.count:,} wanted · {TITLES[recipe.operator]} at rate {recipe.rate:g}",
            "Slightly damaged copies of the model. Mutation detection uses the latest pool.",
        ),
        passing.headline("Candidates that pass", "Those that keep 90% of the model's accuracy."),
        Headline(
            "Accuracy needed",
            aligned_percent(summary["least_accuracy"]),
            f"the model gets {right:,} right · of {images:,} calibration images",
            "Nine tenths of the model's own accuracy.",
        ),
        *_notes(job, summary),
        *([Note(SHORT_CUT)] if recipe.layers != "all" else []),
        _accuracies(made, summary["least_accuracy"]),
    ]
    return Result(summary, tuple(blocks))


def _opening(kept: int, tried: int, suggested_rate: float | None) -> tuple[Gist, NextStep]:
    gist = Gist(
        f"Of {tried:,} slightly damaged copies of the model, {kept:,} are still accurate enough "
        "to help with spotting attacks."
    )
    if suggested_rate:
        text, evidence = "Damage the copies less.", "Too few of them stayed accurate."
        settings = {"rate": suggested_rate}
        return gist, NextStep(text, evidence, None, "mutants", settings, button="Build again…")
    text, evidence = "See how many attacks they catch.", "They disagree more about attacked images."
    return gist, NextStep(text, evidence, method="mutation-detect", button="Test the detector…")


def _notes(job: Job, summary: dict[str, Any]) -> Iterator[Note]:
    if job.kept("suggested"):
        text = f"Too few pass, so the search was given up after {summary['tried']:,} candidates."
        yield Note(f"{text} {advice(summary['suggested_rate'])}", "warning")
    if not summary["model_accuracy"]:
        yield Note("The model gets no calibration image right, so anything passes.", "warning")
    if not job.data.set_aside:
        yield Note(job.data.split_text(), "warning")


def _accuracies(made: ScreeningTally, least: float) -> Curves:
    edges, accuracy = np.linspace(0, 100, _BINS + 1), 100 * made.right / made.seen
    series = (
        histogram_series("Kept", accuracy[made.passed], edges, "clean", in_percent=False),
        histogram_series(
            "Rejected", accuracy[~made.passed], edges, "adversarial", in_percent=False
        ),
    )
    return Curves(
        "Accuracy of the candidates",
        "A good rate leaves many to the right of the dashed line. Each was tested only until its "
        f"side of the line was clear, on {made.seen.mean():,.0f} images on average, so its "
        "accuracy is an estimate.",
        x_label="Accuracy (%)",
        y_label="Candidates",
        series=series,
        guides=(Guide("x", 100 * least, "needed"),),
        x_range=(0, 100),
    )


register(
    Method(
        name="mutants",
        title="Build mutants",
        step=Step.DETECT,
        about="Makes slightly damaged copies of the model for mutation detection, and keeps those "
        "that are still accurate. Use it to try out an operator and a rate.",
        params=MutantsParams,
        sized=MutantsParams.sized,
        work=work,
        describe=describe,
        takes=(Takes.MODEL, Takes.EVALUATION),
        needs=("layers",),
        paper=PAPER,
        rank=21,
    )
)
