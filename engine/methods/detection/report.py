"""A detector's result: detection rate, false positive rate, AUROC, or one image's verdict."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from msgspec.structs import replace

from fissure.engine.data.imageset import ImageSet
from fissure.engine.jobs.context import Job
from fissure.engine.methods.detection import charts
from fissure.engine.methods.detection.base import DetectorParams
from fissure.engine.methods.detection.charts import evasion_rate, flagged_rate
from fissure.engine.methods.detection.evaluation import (
    ADAPTIVE,
    ADVERSARIAL,
    ATTACKS,
    BENIGN,
    BRIEF_ATTACKS,
    CaseSubset,
    DetectorEvaluation,
)
from fissure.engine.methods.detection.gist import opening, verdict_opening
from fissure.engine.methods.training.datasets import left_out_notes, left_out_summary
from fissure.engine.results.blocks import Block, Headline, Note, Result, where
from fissure.engine.results.stats import Rate

COST = "cost"  # kept by a detector that can be exported: its operations, by those of the model
CROSS_VALIDATED = (
    "The images are too few to set any aside, so each was examined by a detector that was fitted "
    "without it (cross-validation), with a threshold of its own. The detector to use is fitted on "
    "them all, and is the one that any knowing attacker meets."
)
NO_GUARANTEE = (
    "Stopping the knowing attacker is no guarantee. It is one general attack at one budget: a "
    "longer or tailor-made one may do better, and a defence that rounds pixels can hold at one ε "
    "and fall at a larger one."
)


def describe_evaluation(
    job: Job,
    params: DetectorParams,
    evaluation: DetectorEvaluation,
    *,
    label: str = "Score",
    threshold: float | None = None,
    histogram_words: tuple[str, str] | None = None,
) -> Result:
    """`label` names the score, and `histogram_words` replace its histogram's title and caption.

    Add a method's own keys and blocks with `extended`.
    """
    if job.on_one_image:
        return _verdict(job, evaluation, label, threshold)
    if evaluation.unchanged is None:
        return Result()
    benign, attacks = evaluation.benign, evaluation.attacks
    examined = evaluation.sets if job.inputs.sets else [evaluation.unchanged, *evaluation.sets]
    summary: dict[str, Any] = {"images": sum(map(len, examined)), "threshold": threshold}
    summary |= {"benign": len(benign), **rate_summary(flagged_rate([benign]), "false_alarm_rate")}
    summary |= _figures(attacks, benign)
    summary["sets"] = [_set_figures(images, benign) for images in evaluation.sets]
    areas = [one["auroc"] for one in summary["sets"] if one["auroc"] is not None]
    summary["worst_auroc"] = min(areas, default=None)
    summary["wrongly_labelled"] = _figures([evaluation.wrongly_labelled], benign)
    summary["cost"] = job.kept_as(COST, float)
    summary["knowing"] = None
    if evaluation.adaptive:
        summary["knowing"] = _set_figures(evaluation.adaptive, benign)
        summary["knowing"] |= rate_summary(evasion_rate(evaluation.adaptive), "evasion_rate")
    if not benign:
        text = "The model gets no evaluation image right, so there is nothing to compare with."
        return Result(summary, (Note(text, "warning"),), evaluation.shown)
    blocks: list[Block] = [*opening(evaluation), *_headlines(job, evaluation, params, summary)]
    blocks += _cautions(job, evaluation)
    blocks += _size_and_cost(job, params, summary["cost"])
    histogram = charts.histogram(evaluation, label, threshold)
    if histogram_words:
        histogram = replace(histogram, title=histogram_words[0], caption=histogram_words[1])
    blocks += [charts.results_table(evaluation), histogram]
    blocks += [charts.roc(evaluation)] if evaluation.to_catch else []
    blocks += left_out_notes(job)
    return Result(summary | left_out_summary(job), tuple(blocks), evaluation.shown)


def extended(result: Result, summary: dict[str, Any], *blocks: Block) -> Result:
    return replace(result, summary=result.summary | summary, blocks=(*result.blocks, *blocks))


def rate_summary(rate: Rate, key: str) -> dict[str, Any]:
    return rate.summary(key) if rate.total else {key: None, f"{key}_interval": None}


def _figures(parts: list[CaseSubset], benign: CaseSubset) -> dict[str, Any]:
    caught = flagged_rate(parts)
    value, interval = charts.area(parts, benign) if caught.total and benign else (None, None)
    figures = {"adversarial": caught.total, "auroc": value, "auroc_interval": interval}
    return figures | rate_summary(caught, "detection_rate")


def _set_figures(images: ImageSet, benign: CaseSubset) -> dict[str, Any]:
    harmless = CaseSubset.of(images, BENIGN)
    return {
        "name": images.name,
        **_figures([CaseSubset.of(images, ADVERSARIAL)], benign),
        "benign": len(harmless),
        **rate_summary(flagged_rate([harmless]), "false_alarm_rate"),
    }


def _headlines(
    job: Job, evaluation: DetectorEvaluation, params: DetectorParams, summary: dict[str, Any]
) -> Iterator[Headline]:
    if evaluation.attacks:
        yield flagged_rate(evaluation.attacks).headline(
            "Attacks caught",
            "Of the attacks that fooled the model. They were made without regard to the detector.",
            (*ATTACKS, *where(flagged=True)),
        )
    judged_on = (
        "images that played no part in setting the threshold that judged them."
        if job.data.set_aside or evaluation.cross_validated
        else "the images that also set the threshold. On new ones, it may be higher."
    )
    yield flagged_rate([evaluation.benign]).headline(
        "False alarms",
        f"The share of benign images that are flagged, measured on {judged_on}",
        (*evaluation.benign.where, *where(flagged=True)),
    )
    if evaluation.attacks:
        worst = next(one for one in summary["sets"] if one["auroc"] == summary["worst_auroc"])
        low, high = worst["auroc_interval"]
        several, interval = len(evaluation.attacks) > 1, f"95% interval {low:.2f}–{high:.2f}"
        yield Headline(
            "Worst AUROC (0.5 is chance)" if several else "AUROC",
            f"{worst['auroc']:.3f}",
            f"{worst['name']} · {interval}" if several else interval,
            "The chance that an attack scores higher than a benign image. 1 is perfect, and 0.5 "
            "is a coin toss. The knowing attacker is counted apart.",
            where(set=worst["name"], case=ADVERSARIAL),
        )
    if evaluation.adaptive and (evaded := evasion_rate(evaluation.adaptive)).total:
        yield evaded.headline(
            "Knowing attacker gets through",
            "Someone who knows the detector fools the model unflagged, within "
            f"{params.threat_model}. A stronger attack can only raise this, and so can a larger "
            "budget.",
            where(set=ADAPTIVE, case=ADVERSARIAL, flagged=False),
        )


def _cautions(job: Job, evaluation: DetectorEvaluation) -> Iterator[Note]:
    if evaluation.cross_validated:
        yield Note(CROSS_VALIDATED)
    elif not job.data.set_aside:
        yield Note(job.data.split_text(), "warning")
    calibration = np.asarray(job.data.rows("calibration"))
    for images in evaluation.sets:
        if not (images["case"] == ADVERSARIAL).any():
            yield Note(f"{images.name} holds no successful attack, so it has no AUROC.")
        seen = images.data == job.inputs.data and np.isin(images.source, calibration).any()
        if (seen and job.data.set_aside) or images.data == job.inputs.train_data:
            text = (
                f"{images.name} comes from images that detectors are fitted on, so its figures "
                "may look better than they are."
            )
            yield Note(text, "warning", where(set=images.name))
    if job.run.complete and not evaluation.adaptive:
        text = "No attacker who knows the detector was tried. Expect one to do far better."
        yield Note(text, "warning")
    elif evaluation.adaptive and (evaded := evasion_rate(evaluation.adaptive)).hits < evaded.total:
        yield Note(NO_GUARANTEE)


def _size_and_cost(job: Job, params: DetectorParams, cost: float | None) -> Iterator[Note]:
    if (brief := job.kept_as(BRIEF_ATTACKS, list[str])) is not None and params.attack_images:
        text = (
            f"The model is costly, so each attack was made on at most {params.attack_images} images"
        )
        text += f", and {' and '.join(brief)} took fewer steps than usual." if brief else "."
        if params.knowing_images:
            text += (
                f" The knowing attacker had {params.knowing_steps:,} steps on "
                f"{params.knowing_images:,} images."
            )
        yield Note(
            f"{text} For more, raise “Images attacked” and the knowing attacker's settings, or "
            "give this method the runs of full attacks."
        )
    if cost is not None:
        yield Note(
            "Exported as ONNX, this run gives the model with the detector and its threshold "
            f"inside. That takes {cost:,.2f} times the operations of the model's own layers."
        )


def _verdict(
    job: Job, evaluation: DetectorEvaluation, label: str, threshold: float | None
) -> Result:
    if not evaluation.sets:
        return Result()
    score, flagged = float(evaluation.sets[0]["score"][0]), bool(evaluation.sets[0]["flagged"][0])
    verdict = Headline(
        "Verdict",
        "Looks adversarial" if flagged else "Looks normal",
        f"{label} {score:.3g}" + ("" if threshold is None else f" · flagged above {threshold:.3g}"),
        "Some benign images are flagged too, and an attacker who knows the detector can pass it.",
    )
    summary = {"images": 1, "score": score, "flagged": flagged, "threshold": threshold}
    blocks = (*verdict_opening(job.run.method, flagged), verdict)
    return Result(summary, blocks, evaluation.shown, closeup=(verdict,))
