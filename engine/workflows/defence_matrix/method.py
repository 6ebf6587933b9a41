"""The `defence-matrix` method scores each defence on each image set, and under an adaptive attack.

It extends the fourth research question of
Zhang, Xie, Ma, Du, Hu, Liu, Zhao and Sun (2020), "Towards Characterizing Adversarial Defects of
Deep Learning Software from the Lens of Uncertainty", arXiv:2004.11573.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, ClassVar, Literal, Self, get_args

import numpy as np
from msgspec import structs

from fissure.engine.core.errors import UserError, is_transient
from fissure.engine.core.progress import Phases, Steps, Work, holding_at
from fissure.engine.core.records import Record
from fissure.engine.jobs.context import Batch, Findings, Job
from fissure.engine.jobs.method import Method, Step, Takes, method_named, register
from fissure.engine.jobs.params import About
from fissure.engine.methods.attacks.ensemble.schedule import Effort
from fissure.engine.methods.defences.base import defended_model, yields_model
from fissure.engine.methods.defences.input_transformation import Transformation
from fissure.engine.methods.detection.base import AdaptiveParams, fitted_detector
from fissure.engine.methods.detection.cross_validation import Folds, cross_validated
from fissure.engine.methods.detection.evaluation import BRIEF_PGD
from fissure.engine.methods.training.params import TrainingImagesKey
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.info import ModelInfo
from fissure.engine.models.parts import affordable_count, is_costly
from fissure.engine.results.columns import declare_column
from fissure.engine.workflows.defence_matrix.columns import ColumnSets, MatrixColumn, sort_sets
from fissure.engine.workflows.defence_matrix.report import (
    PLAN,
    MatrixLayout,
    column_stage,
    describe,
)
from fissure.engine.workflows.defence_matrix.rows import (
    UNDEFENDED,
    MatrixRow,
    ScoredDefence,
    ScoredDetector,
    ScoredModel,
)

Defence = Literal[
    "mutation-detect",
    "binary-classifier",
    "feature-squeezing",
    "combined-detect",
    "distillation",
    "label-smoothing",
    "input-transformation",
    "pixel-deflection",
]
DEFENCES: tuple[Defence, ...] = get_args(Defence)

_COPIED_COLUMNS = (
    "clean_prediction",
    "distance",
    "pcs",
    "vro",
    "pattern",
)  # of a set's own columns
_QUICK = (
    "The defences have the settings that suit the model's cost, such as mutating or training the "
    "last block only. For the papers' settings, set “Detectors” to full."
)
_USUAL_IMAGES, _ON_RESNET18 = 500, 32
_PASSED_ON = ("quantize", "transformation", "epochs", "start", "training_images", "examples")

declare_column(
    "family", "Kind of set", "Benign, an ordinary attack, an uncommon pattern, and so on."
)
declare_column("input_set", "Input set", "Which of the chosen sets it comes from; 0 for none.")
for _name in (UNDEFENDED, *DEFENCES):
    declare_column(
        MatrixRow(_name, "", "model").missed,
        "Missed with no defence" if _name == UNDEFENDED else f"Missed by {_name}",
        "A detector flagged a right answer or passed a wrong one; a model answered wrongly.",
    )


@dataclass(frozen=True, kw_only=True)
class MatrixParams(AdaptiveParams):
    defences: Annotated[
        tuple[Defence, ...],
        About(
            "Defences",
            "Each has its usual settings. Distillation and label smoothing train a model first, "
            "which needs training images and takes the longest.",
        ),
    ] = DEFENCES
    images: Annotated[
        int | None,
        About(
            "Benign images",
            "How many evaluation images make the benign column. Auto is 500, or fewer for a costly "
            "model.",
            low=1,
            advanced=True,
        ),
    ] = None
    confident_images: Annotated[
        int | None,
        About(
            "Confident PGD's images",
            "How many of the benign images are attacked by confident PGD. Auto is all of them, "
            "or half for a costly model.",
            low=1,
            advanced=True,
        ),
    ] = None
    knowing_images: Annotated[
        int | None,
        About(
            "Knowing attacker's images",
            "How many of those are attacked, once for each defence, by someone who knows it. It "
            "is the hardest test, and the slowest; 0 leaves it out. Auto is 50, or fewer for a "
            "costly model.",
            low=0,
            advanced=True,
        ),
    ] = None
    effort: Annotated[
        Effort,
        About("Attack effort", "Of the worst-case attack on each defended model.", advanced=True),
    ] = "standard"
    transformation: Annotated[
        Transformation,
        About("Transformation", "The one that input-transformation uses.", advanced=True),
    ] = "jpeg"
    epochs: Annotated[
        int | None,
        About(
            "Epochs",
            "Of the defences that train. Auto suits the model.",
            low=1,
            high=10_000,
            advanced=True,
        ),
    ] = None
    start: Annotated[
        Literal["scratch", "model"] | None,
        About(
            "Start from",
            "For the defences that train: new weights, or the model's own. Auto is scratch for "
            "small grey images.",
            advanced=True,
        ),
    ] = None
    training_images: TrainingImagesKey = None
    mutants: Annotated[
        int | None,
        About(
            "Mutants",
            "For mutation-detect. Auto is as many as the project's latest pool has, or else 500.",
            low=1,
            high=100_000,
            advanced=True,
        ),
    ] = None
    examples: Annotated[
        int | None,
        About(
            "Examples",
            "How many benign images the binary classifier learns from, and how many attacks. Auto "
            "is 1,000, or fewer for a large model.",
            low=2,
            advanced=True,
        ),
    ] = None

    detectors: Annotated[
        Literal["full", "quick"] | None,
        About(
            "Detectors",
            "full gives them, and the defences that train, the papers' settings; quick, those that "
            "suit the model's cost. Auto is full, unless the model is costly.",
            advanced=True,
        ),
    ] = None

    knowing_images_on_resnet18: ClassVar[int] = 8

    def sized(self, model: Classifier) -> Self:
        if not is_costly(model):
            return replace(self, detectors=self.detectors or "full")
        params = replace(super().sized(model), detectors=self.detectors or "quick")
        images = self.images or affordable_count(model, _ON_RESNET18, _ON_RESNET18, _USUAL_IMAGES)
        half = max(images // 2, params.knowing_images or 1)
        return replace(params, images=images, confident_images=self.confident_images or half)

    def settled(self, model: ModelInfo) -> Self:
        """A detector's attacker starts from confident PGD, and every row gets the same seeds."""
        params, images = super().settled(model), self.images or _USUAL_IMAGES
        confident = min(self.confident_images or images, images)
        knowing = min(params.knowing_images or 0, confident)
        return replace(params, images=images, confident_images=confident, knowing_images=knowing)

    def passed_on(self, defence: Method) -> dict[str, object]:
        """Those of the defence's own settings that the matrix has a say in."""
        shared = {key: getattr(self, key) for key in _PASSED_ON} | {"count": self.mutants}
        return {field.key: shared[field.key] for field in defence.fields if field.key in shared}


def _scored_model(
    job: Job, params: MatrixParams, key: str, title: str, model: str
) -> ScoredDefence:
    placed = job.load_model(model)
    return ScoredModel(job, params, MatrixRow(key, title, "model", model), placed, params.effort)


def _prepare_defence(job: Job, params: MatrixParams, name: str) -> Work[ScoredDefence]:
    method = method_named(name)
    if obstacle := method.obstacle(structs.replace(job.inputs, sets=(), others=()), job.info):
        raise obstacle
    quick = params.detectors == "quick"
    if not yields_model(name):
        phases = Phases({"fit": 2, "folds": not job.data.set_aside})
        fitting = fitted_detector(job, name, params.passed_on(method), short_cuts=quick)
        detector, refit = yield from phases.run("fit", fitting)
        validated = yield from phases.run("folds", cross_validated(job, detector, refit))
        return ScoredDetector(job, params, MatrixRow(name, method.title, "detector"), validated)
    model = yield from defended_model(job, name, params.passed_on(method), short_cuts=quick)
    return _scored_model(job, params, name, method.title, model)


def check(job: Job, params: MatrixParams) -> None:
    own = job.info
    for model in job.inputs.others:
        info = job.model_info(model)
        same_outputs = all(
            info.label_map.get(c) == own.label_map.get(c) for c in job.data.class_names
        )
        if info.input_shape != own.input_shape or not same_outputs:
            raise UserError(
                f"{info.name} does not take the same images and classes as {own.name}.",
                "Choose models that were made from it.",
            )


def _other_models(job: Job, params: MatrixParams) -> Iterator[ScoredDefence]:
    for model in dict.fromkeys(job.inputs.others):
        name = job.model_info(model).name.removeprefix(f"{job.info.name}, ")
        yield _scored_model(job, params, f"model-{model}", f"Model {model}: {name}", model)


def _find_misses(
    job: Job, defences: list[ScoredDefence], column: MatrixColumn, batch: Batch
) -> Steps[Findings]:
    confidence, prediction = job.model.logits(batch.images).softmax(1).max(1)
    right = batch.labels.new_full((len(prediction),), column.benign).bool()
    found = {"prediction": prediction, "confidence": confidence, "correct": right}
    for done, defence in enumerate(defences):
        missing = defence.misses(batch, right)
        found[defence.row.missed] = yield from holding_at(done / len(defences), missing)
    kind = {"family": column.family, "input_set": column.input_set}
    return {**found, **{name: np.full(len(right), value) for name, value in kind.items()}}


def work(job: Job, params: MatrixParams) -> Work[None]:
    assert params.images
    phases = Phases({"sort": 5, "prepare": 45, "score": 20, "attack": 30})
    sorting = sort_sets(job, params, params.images, params.confident_images or params.images)
    columns, notes = yield from phases.run("sort", sorting)
    defences, left_out = yield from phases.run("prepare", _prepare_defences(job, params))
    if params.detectors == "quick":
        notes = [*notes, _QUICK]
    if is_costly(job.model):
        notes = [*notes, _size_note(params)]
    rows = [defence.row for defence in defences]
    job.keep(PLAN, Record(MatrixLayout(rows, [column for column, _ in columns], left_out, notes)))
    yield from phases.run("score", _score_columns(job, defences, columns))
    if params.knowing_images and any(column.family == "benign" for column, _ in columns):
        yield from phases.run("attack", _attack_each(defences))


def _size_note(params: MatrixParams) -> str:
    return (
        f"The model is costly, so confident PGD took {BRIEF_PGD['steps']} steps, and the knowing "
        f"attacker had {params.knowing_images:,} images and {params.knowing_steps:,} steps against "
        "each detector. A longer attack may do better: for one, and for narrower intervals, raise "
        "“Benign images” and the knowing attacker's settings."
    )


def _prepare_defences(
    job: Job, params: MatrixParams
) -> Work[tuple[list[ScoredDefence], dict[str, str]]]:
    """The defences that can be used, and why each of the others cannot."""
    assert job.inputs.model
    defences = [_scored_model(job, params, UNDEFENDED, "No defence", job.inputs.model)]
    left_out: dict[str, str] = {}
    methods = [method_named(name) for name in params.defences]
    phases = Phases({one.name: 5 if Takes.TRAINING in one.takes else 1 for one in methods})
    for method in methods:
        try:
            preparing = _prepare_defence(job, params, method.name)
            defences.append((yield from phases.run(method.name, preparing, method.title)))
        except UserError as error:
            if is_transient(error):
                raise
            left_out[method.name] = str(error)
    defences += _other_models(job, params)
    if len(defences) == 1:
        raise UserError(
            "None of the chosen defences can be used.", " ".join(dict.fromkeys(left_out.values()))
        )
    return defences, left_out


def _score_columns(job: Job, defences: list[ScoredDefence], columns: ColumnSets) -> Work[None]:
    phases = Phases({column: len(images) for column, images in columns})
    detectors = [one.validated for one in defences if isinstance(one, ScoredDetector)]
    folds = detectors[0].folds if detectors else Folds()
    for number, (column, images) in enumerate(columns):
        copied = {name: images[name] for name in _COPIED_COLUMNS if name in images.columns}
        find = partial(_find_misses, job, defences, column)
        marked = folds.marked(replace(images, columns=copied))
        scoring = job.per_image(column_stage(number), marked, find)
        yield from phases.run(column, scoring, f"Testing on: {column.name}")


def _attack_each(defences: list[ScoredDefence]) -> Work[None]:
    phases = Phases.equal(len(defences))
    for number, one in enumerate(defences):
        yield from phases.run(number, one.run_adaptive_attack(), f"Attacking: {one.row.title}")


register(
    Method(
        name="defence-matrix",
        title="Defence matrix",
        step=Step.DETECT,
        about="Tests every chosen defence on benign images, on the chosen sets, on confident PGD, "
        "and against an attacker who knows it.",
        params=MatrixParams,
        sized=MatrixParams.sized,
        work=work,
        describe=describe,
        check=check,
        takes=(Takes.MODEL, Takes.SETS, Takes.OTHER_MODELS),
        needs=("gradients",),
        paper='Zhang, Xie, Ma, Du, Hu, Liu, Zhao and Sun, "Towards Characterizing Adversarial '
        'Defects of Deep Learning Software from the Lens of Uncertainty"',
        usual_limit=None,
        without_sets="FGSM and PGD, made now",
        rank=80,
    )
)
