"""The `uncertainty` method compares image sets with benign images under Monte Carlo dropout.

Zhang et al. (2020), "Towards Characterizing Adversarial Defects of Deep Learning Software from the
Lens of Uncertainty", arXiv:2004.11573.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Self

from fissure.engine.core.progress import Phases, Steps, Work
from fissure.engine.core.records import Record
from fissure.engine.data.imageset import ImageSet
from fissure.engine.jobs.context import Batch, Findings, Job
from fissure.engine.jobs.method import Method, Step, Takes, register
from fissure.engine.jobs.params import About, Params
from fissure.engine.methods.compared_sets import by_stage, stored_stages
from fissure.engine.methods.uncertainty.mc_dropout import (
    DropoutConfig,
    DropoutSampler,
    Placement,
    choose_dropout,
    sized_passes,
    sized_placement,
    usual_passes,
)
from fissure.engine.methods.uncertainty.report import compare, opening
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.info import ModelInfo
from fissure.engine.results.blocks import Note, Result, ShownSet
from fissure.engine.results.columns import declare_column

PAPER = (
    'Zhang, Xie, Ma, Du, Hu, Liu, Zhao and Sun, "Towards Characterizing Adversarial Defects of '
    'Deep Learning Software from the Lens of Uncertainty"'
)

declare_column("right_before", "Right before", "Whether the answer for the original was right.")

PlacementKey = Annotated[
    Placement | None,
    About(
        "Placement",
        "Insert dropout throughout, in the dense layers only, or at the last block and the head, "
        "which is far quicker. Auto is throughout, unless the model is costly.",
        advanced=True,
    ),
]


@dataclass(frozen=True, kw_only=True)
class UncertaintyParams(Params):
    passes: Annotated[
        int | None,
        About(
            "Passes",
            "Runs of each image with dropout on. Auto is 50 for grey images, 100 for colour, and "
            "fewer for a costly model with a large last block.",
            low=1,
            high=10_000,
        ),
    ] = None
    rate: Annotated[
        float | None,
        About(
            "Dropout rate",
            "Insert dropout of this rate. Auto uses the model's own dropout, or calibrates a rate.",
            low=0,
            high=0.95,
            advanced=True,
        ),
    ] = None
    target_vro: Annotated[
        float | None,
        About(
            "Target VRO",
            "The mean VRO of benign images that the rate is calibrated to. Auto is 0.31 for "
            "LeNet-5, 0.34 for MobileNet and 0.07 for other models, and for any last block.",
            low=0.001,
            high=0.9,
            advanced=True,
        ),
    ] = None
    placement: PlacementKey = None

    def sized(self, model: Classifier) -> Self:
        own_dropout_serves = self.rate is None and self.target_vro is None
        placement = self.placement or sized_placement(model, own_dropout_serves)
        passes = self.passes or sized_passes(model, placement)
        return replace(self, placement=placement, passes=passes)

    def settled(self, model: ModelInfo) -> Self:
        passes = self.passes or usual_passes(model)
        return replace(self, passes=passes, placement=self.placement or "throughout")


def _measure(sampler: DropoutSampler, passes: int, batch: Batch) -> Steps[Findings]:
    columns = yield from sampler.measure(batch.images, passes, batch.draws)
    labels = batch.labels.cpu().numpy()
    if "clean_prediction" in batch.columns:
        columns["right_before"] = batch.columns["clean_prediction"] == labels
    return columns | {"correct": columns["prediction"] == labels}


def work(job: Job, params: UncertaintyParams) -> Work[None]:
    assert params.passes
    sets = job.sets
    stages = by_stage(replace(job.unchanged_beside(sets), name="Unchanged"), sets)
    phases = Phases({"dropout": 0.2 * len(stages)} | dict.fromkeys(stages, 1))
    dropouts = job.kept_as("dropouts", DropoutConfig)
    if dropouts is None:
        choosing = choose_dropout(job, params.placement, params.rate, params.target_vro)
        dropouts = yield from phases.run("dropout", choosing)
        job.keep("dropouts", Record(dropouts))
    measure = partial(_measure, DropoutSampler(job.model, dropouts), params.passes)
    for stage, images in stages.items():
        yield from phases.run(stage, job.per_image(stage, images, measure), "Sampling dropout")


def measured(job: Job) -> tuple[list[ImageSet], tuple[ShownSet, ...]]:
    """The sets measured so far, the unchanged images first."""
    found, shown = stored_stages(job)
    return list(found.values()), shown


def describe(job: Job, params: UncertaintyParams) -> Result:
    sets, shown = measured(job)
    dropouts = job.kept_as("dropouts", DropoutConfig)
    if not sets or dropouts is None:
        return Result()
    summary, blocks = compare(sets[0], sets[1:])
    summary |= {
        "images": sum(map(len, sets[1:] if job.inputs.sets else sets)),
        "passes": params.passes,
        "dropout": dropouts.summary(),
    }
    assert params.passes
    notes = [Note(dropouts.described(params.passes))]
    if dropouts.target_vro and not job.data.set_aside:
        notes.append(Note(job.data.split_text(), "warning"))
    return Result(summary, (*opening(sets[0], sets[1:]), *blocks, *notes), shown)


register(
    Method(
        name="uncertainty",
        title="Uncertainty",
        step=Step.UNCERTAINTY,
        about="Runs each image many times with dropout, to see how confident (PCS) and how stable "
        "(VRO) the answer is. Given attacked images, it shows how well that tells them apart.",
        params=UncertaintyParams,
        sized=UncertaintyParams.sized,
        work=work,
        describe=describe,
        takes=(Takes.MODEL, Takes.SETS),
        needs=("layers",),
        paper=PAPER,
        on_one_image=True,
    )
)
