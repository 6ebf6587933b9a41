"""The `compare-generators` method runs test generators on the same seeds, with the same budget.

It places their findings on the PCS–VRO map of
Zhang, Xie, Ma, Du, Hu, Liu, Zhao and Sun (2020), "Towards Characterizing Adversarial Defects of
Deep Learning Software from the Lens of Uncertainty", arXiv:2004.11573.
"""

from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, Literal, Self

import numpy as np
import torch
from msgspec import Struct, structs

from fissure.engine.core.errors import UserError
from fissure.engine.core.progress import Phases, Steps, Work, with_note
from fissure.engine.core.records import Record
from fissure.engine.data.imageset import ImageSet
from fissure.engine.jobs.children import RunView, child, maker, run_child
from fissure.engine.jobs.context import Batch, Findings, Job, PerImage
from fissure.engine.jobs.method import Method, Step, Takes, method_named, register
from fissure.engine.jobs.params import About, Params, build
from fissure.engine.jobs.run_info import Inputs, SetRef
from fissure.engine.methods.attacks.base import AttackParams, QuantizeKey
from fissure.engine.methods.attacks.epsilon import check_epsilon, epsilon_field
from fissure.engine.methods.attacks.threat_model import LEVELS, ThreatModel
from fissure.engine.methods.generation.fuzzers.params import FuzzParams
from fissure.engine.methods.generation.kuk.params import KukParams
from fissure.engine.methods.generation.seeds import MostSeedsKey
from fissure.engine.methods.uncertainty.mc_dropout import (
    DropoutConfig,
    DropoutSampler,
    choose_dropout,
)
from fissure.engine.methods.uncertainty.method import UncertaintyParams
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.info import ModelInfo
from fissure.engine.models.parts import affordable_count, is_costly
from fissure.engine.workflows.compare_generators.report import (
    BENIGN,
    DROPOUTS,
    GENERATORS,
    GeneratorRun,
    describe,
)

GeneratorName = Literal[
    "fol-fuzz",
    "deephunter",
    "tensorfuzz",
    "deepxplore",
    "dlfuzz",
    "adapt",
    "kuk",
    "kuk-gradient",
    "pgd",
    "bim",
    "fgsm",
    "deepfool",
    "cw",
]
_USUAL = ("fol-fuzz", "deephunter", "tensorfuzz", "deepxplore", "dlfuzz", "adapt", "pgd")
_USUAL_SECONDS = 10.0
_MOST_PLACED = 200  # of each set: a place on the map costs 50 or 100 passes
_TIMED_SHARD = 32  # an attack that runs out of time loses the shard in hand
_KUK_PATTERNS = 4
_COSTLY_STEPS = 6
_RESNET18_SEEDS, _FEWEST_SEEDS, _MOST_SEEDS = 12, 8, 100


@dataclass(frozen=True, kw_only=True)
class _GeneratorKeys(Params):
    """A class of their own puts these before the dropout's keys."""

    generators: Annotated[
        tuple[GeneratorName, ...] | None,
        About(
            "Generators",
            "Those to run; the attacks are there as yardsticks. Auto is the six fuzzers and PGD, "
            "or none if image sets are given.",
        ),
    ] = None
    seconds: Annotated[
        float | None,
        About("Seconds for each", "Auto is 10, or no limit if there are steps.", low=0.1),
    ] = None
    steps: Annotated[
        int | None,
        About(
            "Steps for each seed",
            "How many changed images each generator may try for one seed. Unlike a time limit, "
            "this gives the same result on every run. Auto is 6 if the model is costly.",
            low=1,
            high=10_000,
        ),
    ] = None
    most_seeds: MostSeedsKey = None
    epsilon: Annotated[
        float | None,
        epsilon_field(auto="It holds for all alike. Auto leaves each with its own distance rule."),
    ] = None
    quantize: QuantizeKey = True


@dataclass(frozen=True, kw_only=True)
class ComparisonParams(UncertaintyParams, _GeneratorKeys):
    passes: Annotated[
        int | None,
        About(
            "Passes",
            "Runs with dropout on, for the map. Auto is 50 for grey images, 100 for colour, and "
            "fewer for a costly model.",
            low=1,
            high=10_000,
            advanced=True,
        ),
    ] = None

    def __post_init__(self) -> None:
        check_epsilon(self.epsilon, "linf")

    def sized(self, model: Classifier) -> Self:
        params = super().sized(model)
        if self.seconds or not is_costly(model):
            return params
        seeds = affordable_count(model, _RESNET18_SEEDS, _FEWEST_SEEDS, _MOST_SEEDS)
        most_seeds = seeds if self.most_seeds is None else self.most_seeds
        return replace(params, steps=self.steps or _COSTLY_STEPS, most_seeds=most_seeds)

    def settled(self, model: ModelInfo) -> Self:
        usual = None if self.steps else _USUAL_SECONDS
        return replace(super().settled(model), seconds=self.seconds or usual)


class _FuzzerSummary(Struct):
    seeds: int
    skipped: int
    findings: int


class _KukSummary(Struct):
    seeds: int


def _step_settings(name: str, steps: int) -> dict[str, Any]:
    """The keys that hold a generator to so many changed images for each seed."""
    for_each_target = max(steps // _KUK_PATTERNS, 1)
    if name == "kuk":
        population = int(np.clip(for_each_target // 5, 2, 100))
        return {"population": population, "generations": max(for_each_target // population, 1)}
    if name == "kuk-gradient":
        return {"steps": for_each_target, "attempts": 1}
    if name == "cw":
        return {"steps": max(steps // 5, 1), "rounds": min(steps, 5)}
    return {"steps": steps}


def settings_for(name: str, params: ComparisonParams) -> dict[str, Any]:
    fields = {field.key: field for field in method_named(name).fields}
    shared = ("seconds", "quantize", "passes", "rate", "target_vro", "placement")
    settings = {key: getattr(params, key) for key in shared}
    settings["most_seeds"] = 0  # all get the same ones
    if params.steps:
        settings |= _step_settings(name, params.steps)
    if params.epsilon is not None and ("norm" not in fields or "linf" in fields["norm"].choices):
        settings |= {"epsilon": params.epsilon, "norm": "linf"}
    return {key: value for key, value in settings.items() if key in fields}


def _obstacle(job: Job, name: str) -> UserError | None:
    return method_named(name).obstacle(structs.replace(job.inputs, sets=()), job.info)


def _check(job: Job, params: ComparisonParams) -> None:
    """A generator that was asked for must be able to run. Of the usual ones, any may drop out."""
    for name in params.generators or ():
        if obstacle := _obstacle(job, name):
            raise obstacle


def _generators(job: Job, params: ComparisonParams) -> list[str]:
    if params.generators is not None:
        return list(params.generators)
    return [] if job.inputs.sets else [name for name in _USUAL if not _obstacle(job, name)]


def _run(job: Job, name: str, params: ComparisonParams, inputs: Inputs) -> Work[GeneratorRun]:
    method, settings = method_named(name), settings_for(name, params)
    limit = None if "seconds" in settings else params.seconds  # an attack has no clock of its own
    begun = child(job, name)
    began = job.run.seconds - (begun.run.seconds if begun else 0)
    shard = _TIMED_SHARD if limit else None
    with closing(run_child(job, name, name, settings, inputs, largest_shard=shard)) as steps:
        for progress in steps:
            yield progress
            if limit and job.run.seconds - began > limit:
                break
    made = child(job, name)
    assert made
    seeds, skipped = _seed_counts(made)
    settled = build(method.params, made.run.params)
    return GeneratorRun(
        stage=name,
        title=method.title,
        run=made.run.id,
        method=name,
        images=next(iter(made.outputs), None),
        seeds=seeds,
        skipped=skipped,
        findings=made.summary(_FuzzerSummary).findings if isinstance(settled, FuzzParams) else None,
        seconds=made.run.seconds,
        rule=_distance_rule(settled),
        cut_short=not made.complete,
    )


def _distance_rule(params: Params) -> str:
    if isinstance(params, FuzzParams):
        return params.rule
    if isinstance(params, KukParams):
        return str(params.threat_model)
    assert isinstance(params, AttackParams)
    return str(params.threat_model)


def _given(job: Job, number: int, ref: SetRef) -> GeneratorRun:
    made = maker(job, ref.key)
    assert made
    seeds, skipped = _seed_counts(made) if ref.rows is None else (0, 0)
    return GeneratorRun(
        stage=f"set-{number}",
        title=f"Set {number}: {method_named(made.run.method).title}",
        run=made.run.id,
        method=made.run.method,
        images=ref,
        seeds=seeds,
        skipped=skipped,
        rule=job.image_set(ref).name,
    )


def _seed_counts(made: RunView) -> tuple[int, int]:
    """The seeds that a search reports, and those that it skipped. An attack's set holds its own."""
    params = method_named(made.run.method).params
    if issubclass(params, FuzzParams):
        summary = made.summary(_FuzzerSummary)
        return summary.seeds, summary.skipped
    return made.summary(_KukSummary).seeds if issubclass(params, KukParams) else 0, 0


def _judge(job: Job, originals: ImageSet, batch: Batch) -> Steps[Findings]:
    clean = job.tensors(originals.take(batch.columns["source"]))[0]
    before, after = (job.model.logits(images).argmax(1) for images in (clean, batch.images))
    yield None
    return {
        "clean_prediction": before,
        "prediction": after,
        "success": (before == batch.labels) & (after != batch.labels),
        "distance": ThreatModel("linf", None).distance(batch.images, clean) / LEVELS,
        "l2": ThreatModel("l2", None).distance(batch.images, clean) / LEVELS,
    }


def _place(sampler: DropoutSampler, passes: int, batch: Batch) -> Steps[Findings]:
    """Only the rows that are marked go on the map."""
    marked = batch.columns["on_map"]
    places = {name: np.full(len(marked), np.nan) for name in ("pcs", "vro")}
    places["pattern"] = np.full(len(marked), "", "U6")
    if marked.any():
        rows = torch.from_numpy(np.flatnonzero(marked)).to(batch.images.device)
        measured = yield from sampler.measure(batch.images[rows], passes, batch.draws[rows])
        for name, values in places.items():
            values[marked] = measured[name]
    return places


def _measure(job: Job, stage: str, images: ImageSet, place: PerImage, name: str) -> Work[int]:
    """Judges a set afresh, and stores its findings with their sizes and places on the map.

    Gives the number of its seeds that the model gets right.
    """
    phases, originals = Phases({"judge": 1, "place": 4}), job.originals_of(images)
    flags = {"geometric": images["geometric"]} if "geometric" in images.columns else {}
    bare = replace(images, columns={"source": images.source, **flags})
    judging = job.per_image(f"{stage}-judged", bare, partial(_judge, job, originals))
    judged = yield from phases.run("judge", judging)
    right = judged["clean_prediction"] == judged.labels
    found = judged.take(right if stage == BENIGN else judged["success"])
    firsts = np.sort(np.unique(found.source, return_index=True)[1])
    rows = np.arange(len(found))
    marks = {"on_map": np.isin(rows, firsts[:_MOST_PLACED])}
    marks |= {} if stage == BENIGN else {"first_finding": np.isin(rows, firsts)}
    marked = replace(found, columns=found.columns | marks)
    yield from phases.run("place", job.per_image(stage, marked, place, name=name))
    return len(np.unique(judged.source[right]))


def _run_and_measure(
    job: Job, number: int, running: Work[GeneratorRun] | GeneratorRun, place: PerImage
) -> Work[None]:
    generators = job.kept_as(GENERATORS, list[GeneratorRun]) or []
    phases = Phases({"run": 9, "measure": 1})
    if number == len(generators):
        generator = (
            running
            if isinstance(running, GeneratorRun)
            else (yield from phases.run("run", running))
        )
        generators.append(generator)
        job.keep(GENERATORS, Record(generators))
    generator = generators[number]
    if generator.measured:
        return
    right = 0
    if generator.images and len(images := job.image_set(generator.images)):
        measuring = _measure(job, generator.stage, images, place, generator.title)
        right = yield from phases.run("measure", measuring)
    # An attack's set holds all of its seeds. A fuzzer's holds only those that it broke.
    generators[number] = structs.replace(
        generator, measured=True, seeds=max(generator.seeds, right)
    )
    job.keep(GENERATORS, Record(generators))


def work(job: Job, params: ComparisonParams) -> Work[None]:
    assert params.passes
    inputs = structs.replace(job.inputs, sets=())
    if params.most_seeds and params.most_seeds < len(job.some(inputs.seeds, inputs.limit)):
        inputs = structs.replace(inputs, limit=params.most_seeds)
    if params.seconds and inputs.limit is None and inputs.shuffle is not None:
        # Those that run out of time must have reached a random sample.
        inputs = structs.replace(inputs, limit=len(job.imported(inputs.seeds)))
    names = _generators(job, params)
    phases = Phases({"dropout": 4, "benign": 2, "generators": 94})
    dropouts = job.kept_as(DROPOUTS, DropoutConfig)
    if dropouts is None:
        choosing = choose_dropout(job, params.placement, params.rate, params.target_vro)
        dropouts = yield from phases.run("dropout", choosing)
        job.keep(DROPOUTS, Record(dropouts))
    place = partial(_place, DropoutSampler(job.model, dropouts), params.passes)
    unchanged = job.some("evaluation", inputs.limit or _MOST_PLACED).head(_MOST_PLACED)
    measuring = _measure(job, BENIGN, unchanged, place, "Benign")
    yield from phases.run("benign", measuring, "Benign images")
    pending: list[tuple[str, Work[GeneratorRun] | GeneratorRun]]
    pending = [(method_named(name).title, _run(job, name, params, inputs)) for name in names]
    pending += [("Given sets", _given(job, n, ref)) for n, ref in enumerate(job.inputs.sets, 1)]
    each = Phases.equal(len(pending))
    for number, (title, running) in enumerate(pending):
        steps = each.run(number, _run_and_measure(job, number, running, place))
        yield from phases.run("generators", with_note(steps, title))


register(
    Method(
        name="compare-generators",
        title="Compare generators",
        step=Step.GENERATE,
        about="Gives several generators the same seeds and the same budget, and shows how many "
        "seeds each breaks, with how large a change, and where its findings lie on the PCS–VRO "
        "map.",
        params=ComparisonParams,
        sized=ComparisonParams.sized,
        work=work,
        describe=describe,
        check=_check,
        takes=(Takes.MODEL, Takes.SETS),
        needs=("layers",),
        paper='Zhang, Xie, Ma, Du, Hu, Liu, Zhao and Sun, "Towards Characterizing Adversarial '
        'Defects of Deep Learning Software from the Lens of Uncertainty"',
        usual_limit=100,
        without_sets="No earlier sets",
        rank=40,
    )
)
