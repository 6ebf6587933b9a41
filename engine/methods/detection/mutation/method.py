"""The `mutation-detect` method flags an image for which mutants of the model often disagree.

Wang et al. (2019), "Adversarial Sample Detection for Deep Neural Network through Model Mutation
Testing", arXiv:1812.05793.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from msgspec import structs
from torch import Tensor

from fissure.engine.core.draws import ImageDraws
from fissure.engine.core.errors import UserError
from fissure.engine.core.progress import Phases, Steps, Work, holding_at
from fissure.engine.core.records import Record
from fissure.engine.core.wording import percent
from fissure.engine.jobs.context import Job
from fissure.engine.jobs.params import About
from fissure.engine.methods.accuracy import predict
from fissure.engine.methods.attacks.timing import trial_seconds
from fissure.engine.methods.detection.base import (
    Detector,
    DetectorParams,
    LeftOut,
    OwnAttack,
    register_detector,
)
from fissure.engine.methods.detection.cross_validation import MOST_FOLDS
from fissure.engine.methods.detection.evaluation import (
    DetectorEvaluation,
    attack_passes,
    evaluate_detector,
)
from fissure.engine.methods.detection.mutation import report
from fissure.engine.methods.detection.mutation.baselines import (
    BASELINES,
    USUAL_COPIES,
    fit_input_mutation,
    fit_pcs,
)
from fissure.engine.methods.detection.mutation.detector import (
    LcrCalibration,
    MutationDetector,
    label_changes,
    mutation_detector,
    refitted,
)
from fissure.engine.methods.detection.mutation.kernel_density import fit_density
from fissure.engine.methods.detection.mutation.layers import SHORT_CUT, mutant_share, sized_layers
from fissure.engine.methods.detection.mutation.mutants import (
    COUNT,
    OPERATOR,
    PAPER,
    RATE,
    ExactKey,
    LayersKey,
)
from fissure.engine.methods.detection.mutation.operators import TITLES, Operator
from fissure.engine.methods.detection.mutation.pool import PoolWish, tally
from fissure.engine.methods.detection.mutation.sprt import Sprt
from fissure.engine.methods.detection.mutation.sprt_chart import sprt_blocks
from fissure.engine.methods.detection.report import COST, describe_evaluation
from fissure.engine.models.classifier import Classifier
from fissure.engine.results.blocks import Block, Gist, Headline, NextStep, Note, Result
from fissure.engine.results.columns import Columns

_USUAL_IMAGES, _DROPOUT_COST, _ATTACK_STEP_COST = 1000, 25, 25
_LAST_BLOCK_COST, _LAST_BLOCK_STEP_COST = 9, 2  # of the baselines, and of the adaptive attack
# The threshold alone does not flag an image here: the test must also be sure of it.
_HISTOGRAM = (
    "Label change rates",
    "LCR is the share of the mutants that change the answer. Images clearly to the right of the "
    "dashed line are flagged; attacks among the benign ones cannot be caught.",
)
_WORDS = Gist | NextStep | Headline | Note
_LATEST = " If the project has a pool of mutants, auto follows the latest."


@dataclass(frozen=True, kw_only=True)
class MutationParams(DetectorParams):
    operator: Annotated[
        Operator | None, replace(OPERATOR, help=OPERATOR.help + _LATEST, advanced=True)
    ] = None
    rate: Annotated[float | None, replace(RATE, help=RATE.help + _LATEST)] = None
    count: Annotated[int | None, replace(COUNT, help=COUNT.help + _LATEST)] = None
    rho: Annotated[
        float,
        About(
            "Threshold ρ",
            "An image is flagged if the mutants change its answer this many times as often as a "
            "normal image's. Higher gives fewer false alarms, and catches less.",
            low=1,
            high=1000,
        ),
    ] = 1.0
    alpha: Annotated[
        float,
        About(
            "Error α",
            "The chance of saying normal when the LCR is clearly above the threshold. Lower needs "
            "more mutants.",
            low=1e-9,
            high=0.49,
            advanced=True,
        ),
    ] = 0.05
    beta: Annotated[
        float,
        About(
            "Error β",
            "The chance of saying adversarial when the LCR is clearly below the threshold. It is "
            "not the false-alarm rate, which is measured.",
            low=1e-9,
            high=0.49,
            advanced=True,
        ),
    ] = 0.05
    exact: ExactKey = False
    layers: LayersKey = None
    baselines: Annotated[
        bool,
        About(
            "Baselines",
            "Score the same images with three other detectors. Off is quicker.",
            advanced=True,
        ),
    ] = True
    copies: Annotated[
        int | None,
        About(
            "Noisy copies",
            "For the input mutation baseline. Auto is one for each mutant, up to 200, and leaves "
            "that baseline out if only the last block is mutated.",
            low=1,
            high=100_000,
            advanced=True,
        ),
    ] = None

    attacks_if_costly: ClassVar[tuple[OwnAttack, ...]] = ("fgsm", "pgd", "deepfool", "cw")

    def sized(self, model: Classifier) -> Self:
        return replace(super().sized(model), layers=self.layers or sized_layers(model))

    @property
    def wish(self) -> PoolWish:
        return PoolWish(self.operator, self.rate, self.count, self.exact, self.layers or "all")


def fit(job: Job, params: MutationParams) -> Work[MutationDetector]:
    return (yield from mutation_detector(job, params.wish, params.rho, params.alpha, params.beta))


def refit(
    job: Job, params: MutationParams, detector: MutationDetector, left_out: LeftOut
) -> Work[MutationDetector]:
    return refitted(job, detector, left_out)


def _tests(calibration: LcrCalibration, params: MutationParams) -> dict[float, Sprt]:
    return report.tests_by_rho(calibration.normal_lcr, params.rho, params.alpha, params.beta)


@dataclass(frozen=True)
class _WithBaselines:
    own: MutationDetector
    tests: dict[float, Sprt]
    baselines: dict[str, Detector]
    changes: tuple[np.ndarray, np.ndarray] | None  # of the one image, whose test is over already

    def examine(self, images: Tensor, draws: ImageDraws) -> Steps[Columns]:
        testing = holding_at(0, label_changes(self.own.pool, images))
        prediction, changed = self.changes or (yield from testing)
        columns = self.own.columns(prediction, changed)
        columns |= report.rho_columns(self.tests, changed)
        for name, detector in self.baselines.items():
            examining = holding_at(0.6, detector.examine(images, draws))
            columns |= BASELINES[name].columns((yield from examining))
        return columns

    def surrogate_score(self, images: Tensor, draws: ImageDraws) -> Tensor:
        return self.own.surrogate_score(images, draws)


def _refit_with_baselines(
    job: Job, params: MutationParams, whole: _WithBaselines, left_out: LeftOut
) -> Work[_WithBaselines]:
    phases = Phases({"own": 1} | dict.fromkeys(whole.baselines, 1))
    own = yield from phases.run("own", refitted(job, whole.own, left_out))
    factor = own.calibration.normal_lcr / whole.own.calibration.normal_lcr
    tests, baselines = {rho: test.scaled(factor) for rho, test in whole.tests.items()}, {}
    for name, detector in whole.baselines.items():
        refitting = BASELINES[name].refit(job, detector, left_out)
        baselines[name] = yield from phases.run(name, refitting)
    return _WithBaselines(own, tests, baselines, None)


def _copies(params: MutationParams, mutants: int) -> int:
    """Each costs a whole run of the model, so none beside mutants of a last block."""
    return params.copies or (0 if params.layers == "last-block" else min(mutants, USUAL_COPIES))


def _fit_baselines(job: Job, params: MutationParams, copies: int) -> Work[dict[str, Detector]]:
    fittings: dict[str, Work[Detector]] = {
        "density": fit_density(
            job, "last-block" if params.layers == "last-block" else "throughout"
        ),
        "input_mutation": fit_input_mutation(job, copies),
        "pcs": fit_pcs(job),
    }
    fitted, remarks, phases = {}, [], Phases(dict.fromkeys(BASELINES, 1))
    for name, baseline in BASELINES.items():
        if name == "input_mutation" and not copies:
            remarks.append(f"{baseline.title} is slow, and runs only if “Noisy copies” is set.")
            continue
        try:
            fitted[name] = yield from phases.run(name, fittings[name])
            remarks.append(str(fitted[name]))
        except UserError as error:  # such as a model without a hidden layer
            remarks.append(f"{baseline.title} is left out: {error.cause}")
    job.keep("baselines", Record(" ".join(remarks)))
    return fitted


def work(job: Job, params: MutationParams) -> Work[None]:
    phases = Phases({"fit": 25, "verdict": 5, "baselines": 5, "evaluate": 65})
    detector = yield from phases.run("fit", fit(job, params))
    job.keep_all({"calibration": Record(detector.calibration), COST: Record(detector.cost)})
    changes = None
    if job.on_one_image:  # its verdict comes first, and does not wait for the baselines
        image = job.tensors(job.sets[0])[0]
        testing = label_changes(detector.pool, image, partial(job.show, "walk"))
        changes = yield from phases.run("verdict", testing, "Asking the mutants")
        job.keep("walk", Record(arrays={"changed": changes[1][0]}))
    baselines: dict[str, Detector] = {}
    if params.baselines:
        fitting = _fit_baselines(job, params, _copies(params, len(detector.pool)))
        baselines = yield from phases.run("baselines", fitting, "Fitting the baselines")
    together = _WithBaselines(detector, _tests(detector.calibration, params), baselines, changes)
    evaluating = evaluate_detector(job, params, together, _refit_with_baselines)
    yield from phases.run("evaluate", evaluating)


def estimate(job: Job, params: MutationParams) -> float:
    """Counts forward passes. A mutant of all layers counts as half of one, since it skips some."""
    wish, latest = params.wish, params.wish.latest(job)
    weights = wish.weights(job, latest)
    recipe, whole = latest or wish.usual(job, weights), wish.layers == "all"
    unchanged = job.imported("evaluation").head(job.inputs.limit or _USUAL_IMAGES)
    attacked, passes = attack_passes(job, params, len(unchanged))
    mutants = recipe.count * (0.5 if whole else mutant_share(weights))
    for_baselines = _copies(params, recipe.count) + (_DROPOUT_COST if whole else _LAST_BLOCK_COST)
    passes += (len(unchanged) + attacked) * (2 + mutants + params.baselines * for_baselines)
    knowing_steps = min(params.knowing_images or 0, len(unchanged)) * (params.knowing_steps or 0)
    passes += knowing_steps * (_ATTACK_STEP_COST if whole else _LAST_BLOCK_STEP_COST)
    fits = (not tally(job, recipe).finished) + (0 if job.data.set_aside else MOST_FOLDS - 1)
    passes += fits * 2 * mutants * min(len(job.data.rows("calibration")), _USUAL_IMAGES)
    batch = unchanged.head(job.model.batch_size)
    return passes * trial_seconds(job, partial(predict, job.model), batch) / len(batch)


def describe(job: Job, params: MutationParams) -> Result:
    calibration = job.kept_as("calibration", LcrCalibration)
    if calibration is None:
        return Result()
    recipe, tests, evaluation = (
        calibration.recipe,
        _tests(calibration, params),
        DetectorEvaluation.of(job),
    )
    test = tests[params.rho]
    result = describe_evaluation(
        job,
        params,
        evaluation,
        label="Label change rate (LCR)",
        threshold=test.threshold,
        histogram_words=_HISTOGRAM,
    )
    summary: dict[str, Any] = result.summary | {
        "operator": recipe.operator,
        "rate": recipe.rate,
        "mutants": recipe.count,
        "layers": recipe.layers,
        "normal_lcr": calibration.normal_lcr,
    }
    notes = list(_notes(job, calibration, test))
    if job.on_one_image:
        kept = job.kept("walk")
        changed = kept.arrays["changed"] if kept else job.live.get("walk")
        closeup = () if changed is None else sprt_blocks(test, changed, recipe.count)
        for images in evaluation.sets:
            summary |= {key: images[key][0].item() for key in ("verdict", "lcr", "mutants_used")}
        opening = (block for block in result.blocks if isinstance(block, Gist | NextStep))
        return Result(summary, (*opening, *closeup, *notes), evaluation.shown, closeup=closeup)
    if evaluation.unchanged is None or not evaluation.benign:
        return structs.replace(result, summary=summary)
    parts = [evaluation.benign, *evaluation.to_catch]
    summary["verdicts"] = [report.verdict_summary(part) for part in parts]
    summary["by_rho"] = report.rho_summary(evaluation, list(tests))
    summary["baselines"] = report.baseline_summary(evaluation)
    words: list[Block] = [b for b in result.blocks if isinstance(b, _WORDS)]
    drawn = [block for block in result.blocks if block not in words]
    own: list[Block] = [report.rho_curves(evaluation, list(tests)), report.verdict_table(parts)]
    compared = [report.baseline_table(evaluation)] if params.baselines else []
    return Result(summary, (*words, *notes, *drawn, *compared, *own), result.sets)


def _notes(job: Job, calibration: LcrCalibration, test: Sprt) -> Iterator[Note]:
    recipe = calibration.recipe
    for fewest, verdict in zip(test.fewest, ("normal", "adversarial"), strict=True):
        if fewest > recipe.count:
            text = (
                f"It takes at least {fewest:,} mutants to call an image {verdict}, and there are "
                f"{recipe.count:,}. Such images stay undecided: raise “Mutants”."
            )
            yield Note(text, "warning")
    if recipe.layers != "all":
        yield Note(SHORT_CUT)
    yield Note(
        f"{recipe.count:,} mutants were made by {TITLES[recipe.operator]} at rate {recipe.rate:g}. "
        f"They change the answer for {calibration.images:,} benign calibration images "
        f"{percent(calibration.mean_lcr)} of the time, which sets the threshold at "
        f"{percent(test.threshold)}. " + (job.kept_as("baselines", str) or "")
    )


register_detector(
    fit,
    refit,
    name="mutation-detect",
    title="Mutation detection",
    about="Asks slightly damaged copies of the model, one by one, until it is clear whether "
    "they disagree with it more often than for normal images.",
    params=MutationParams,
    work=work,
    describe=describe,
    estimate=estimate,
    exports=True,
    needs=("layers",),
    paper=PAPER,
    rank=20,
)
