"""Harden's result: the audit's verdict, the new model's accuracies, and the recipes tried."""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict, replace

from fissure.engine.jobs.children import child
from fissure.engine.jobs.context import Job
from fissure.engine.methods.training.band import band_note
from fissure.engine.methods.training.datasets import left_out_notes, left_out_summary
from fissure.engine.methods.training.evaluation import ModelEvaluation
from fissure.engine.methods.training.history import TrainingHistory, history_of, learning_curves
from fissure.engine.methods.training.lineage import model_made
from fissure.engine.methods.training.new_model import training_summary
from fissure.engine.methods.training.outcome import (
    SETBACKS,
    comparing_step,
    gain_may_be_chance,
    is_refuted,
)
from fissure.engine.methods.training.report import describe_evaluation, rate_cell
from fissure.engine.results.blocks import Block, Cell, Gist, NextStep, Note, Result, Table, Verdict
from fissure.engine.workflows.harden.damage_report import describe_damage
from fissure.engine.workflows.harden.recipes import HardenPlan
from fissure.engine.workflows.harden.state import (
    AUDIT,
    FINAL,
    SCHEDULE,
    TRIALS,
    WITHHELD,
    FinalTraining,
    HardenParams,
    TrialResult,
    evaluation_of,
    trial_name,
)

_WITHHELD = "Hardening did not improve the model, so no new one was made. Keep the original."
_HURRIED = "There was too little time or data to try several recipes, so all went to the usual one."
_CHANGES = {
    "clean_accuracy": "on unchanged images",
    "degraded_accuracy": "under the damage that it trained on",
    "robust_accuracy": "under attack",
}


class _AuditSummary(Struct):
    verdict: str
    criteria: list[dict[str, Any]]
    doubts: list[str]


def describe_hardening(job: Job, params: HardenParams) -> Result:
    plan, final = job.kept_as(SCHEDULE, HardenPlan), job.kept_as(FINAL, FinalTraining)
    trials, history = job.kept_as(TRIALS, list[TrialResult]) or [], history_of(job)
    evaluation = _before_and_after(job, params)
    summary: dict[str, Any] = {"verdict": "inconclusive", "model": model_made(job)}
    summary |= evaluation.summary | training_summary(history) | left_out_summary(job)
    summary["recipe"] = plan.candidates[final.winner].title if plan and final else None
    summary["training_seconds"] = final.spent + history.seconds if final else None
    summary["trials"] = [_trial_summary(result) for result in trials]
    summary["withheld"] = withheld = job.kept_as(WITHHELD, str)
    summary["forecast"] = plan.forecast or None if plan else None
    band = plan.candidates[final.winner].band if plan and final and not withheld else None
    summary["added_layer"] = band == "added-layer"
    blocks: list[Block] = []
    if withheld:
        summary |= {"verdict": "fail", "criteria": [], "doubts": []}
        blocks += [Verdict("fail", _WITHHELD, (withheld,)), _trying_again(job, params)]
    elif (audit := child(job, AUDIT)) and audit.complete:
        audited = audit.afresh().summary(_AuditSummary)
        summary |= asdict(audited) | {"audit": audit.run.id}
        verdict = next(block for block in audit.result.blocks if isinstance(block, Verdict))
        hopeless = summary["setback"] and summary["forecast"]  # more minutes would not mend that
        reasons = (
            *_no_gain(summary),
            *_changes(summary, evaluation_of(job, params)),
            *verdict.reasons,
            *(() if hopeless else _advice(audited, history, params)),
        )
        sentence = verdict.sentence.replace("he model", "he hardened model", 1)
        blocks.append(replace(verdict, sentence=sentence, reasons=reasons))
        comparing = comparing_step(evaluation_of(job, params))
        comparing = replace(comparing, method="compare-versions", settings={})
        blocks.append(_trying_again(job, params) if any(_no_gain(summary)) else comparing)
        blocks.append(Note(f"The whole audit of the hardened model is run {audit.run.id}."))
    elif plan:
        blocks.append(Gist(_progress(plan, len(trials), history)))
    if band and params.epsilon:
        blocks.append(Note(band_note(band, params.epsilon)))
    refuted = summary["verdict"] == "pass" or is_refuted(evaluation_of(job, params))
    if plan and plan.forecast and not refuted:
        blocks.append(Note(plan.forecast, "warning"))
    blocks += [*evaluation.blocks, *learning_curves(history)]
    if plan and plan.hurried:
        blocks.append(Note(_HURRIED))
    elif plan and len(trials) < len(plan.candidates):
        trial = history_of(job, trial_name(len(trials)))
        blocks += learning_curves(trial, f": trying {plan.candidates[len(trials)].title}")
    if trials:
        blocks.append(_trials_table(trials, final))
    return Result(summary, (*blocks, *left_out_notes(job)), evaluation.sets)


def _before_and_after(job: Job, params: HardenParams) -> Result:
    """The summary has the attack's keys in any case, as null where nothing was measured."""
    attacked = describe_evaluation(evaluation_of(job, params), hardened=True)
    degraded = describe_damage(job, params)
    summary = _merged(attacked.summary, degraded.summary)
    summary["original"] = _merged(
        attacked.summary["original"], degraded.summary.get("original", {})
    )
    if not params.against_attacker:
        return replace(degraded, summary=summary)
    return Result(summary, (*attacked.blocks, *degraded.blocks), (*attacked.sets, *degraded.sets))


def _merged(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    return first | {key: value for key, value in second.items() if first.get(key) is None}


def _progress(plan: HardenPlan, tried: int, history: TrainingHistory) -> str:
    """For a run that has no verdict yet, whether it goes on or was stopped."""
    if tried < len(plan.candidates) and not plan.hurried:
        return f"Training is at recipe {tried + 1} of {len(plan.candidates)}; the best will go on."
    if history.diverged:
        return "Training went out of control, so the new model was not audited."
    if not history.finished:
        return f"Training is {history.done:.0%} done, and the new model has yet to be tested."
    return "The new model has been trained, and has no verdict until its audit ends."


def _trying_again(job: Job, params: HardenParams) -> NextStep:
    settings = job.run.params | job.run.asked
    if params.against_attacker:
        text = "Keep the original, or harden it against poor images alone, which asks far less."
        evidence = "Against an attacker it takes thousands of training images, and much time."
        settings |= {"require": ["ordinary", "conditions"]}
    else:
        text = "Add training images, or allow more time, and harden it again."
        evidence = f"This run had {params.minutes:g} min."
        settings |= {"minutes": 3 * params.minutes}
    return NextStep(text, evidence, method="harden", settings=settings, button="Harden again…")


def _changes(summary: dict[str, Any], evaluation: ModelEvaluation) -> Iterator[str]:
    """How far the model has come. It gives no rates, as the audit may have drawn other images."""
    changes = [
        f"{100 * (after - before):+.1f} points {where}".replace("-", "−")
        for key, where in _CHANGES.items()
        if (after := summary.get(key)) is not None
        if (before := summary["original"].get(key)) is not None
    ]
    unsure = summary.get("degraded_gain_interval", [1])[0] <= 0
    if changes:
        doubt = " The change under damage may be chance." if unsure else ""
        doubt += " The gain under attack may be chance." if gain_may_be_chance(evaluation) else ""
        yield f"Beside the original: {', '.join(changes)}.{doubt}"


def _no_gain(summary: dict[str, Any]) -> Iterator[str]:
    """Robustness is known only once the model has been stored and attacked."""
    if setback := summary["setback"]:
        yield f"It is no improvement against an attacker: it {SETBACKS[setback]}."


def _trial_summary(result: TrialResult) -> dict[str, Any]:
    return {
        "recipe": result.title,
        "clean_accuracy": result.check.clean.value,
        "probe_accuracy": result.check.probe.value if result.check.probe else None,
        "degraded_accuracy": result.check.degraded.value if result.check.degraded else None,
        "diverged": result.diverged,
    }


def _advice(
    audited: _AuditSummary, history: TrainingHistory, params: HardenParams
) -> Iterator[str]:
    missed = [criterion for criterion in audited.criteria if criterion["state"] == "missed"]
    if not missed:
        return
    if not params.against_attacker or all(criterion.get("condition") for criterion in missed):
        yield "More minutes may help, and so may training images taken in such conditions."
    elif history.epochs >= params.most_epochs:
        yield (
            f"Training ended early, after pass {params.most_epochs:,} over the training images. "
            "More images, a larger model or a smaller ε may help."
        )
    else:
        yield (
            f"The time allowed {history.epochs:.2g} passes over the training images. Try more "
            "minutes; if that does not help, the model may be too small for this ε."
        )


def _trials_table(trials: list[TrialResult], final: FinalTraining | None) -> Table:
    def outcome(number: int, result: TrialResult) -> str:
        if final and number == final.winner:
            return "Chosen"
        return "Diverged" if result.diverged else ""

    rows = tuple(
        (
            Cell(result.title),
            rate_cell(result.check.clean),
            rate_cell(result.check.probe or result.check.degraded),
            *([] if result.check.loss is None else [Cell(f"{result.check.loss:.3g}")]),
            Cell(outcome(number, result)),
        )
        for number, result in enumerate(trials)
    )
    caption = (
        f"Each recipe had the same short time, and was scored on {trials[0].check.role} images. "
        "The best went on for the rest of the time. "
    )
    if trials[0].check.probe:
        columns, basis = ["Probe"], "The probe is a short attack, which flatters every model."
    else:
        columns = ["Damaged", "Loss"]
        basis = "The best has the lowest loss, which tells them apart better than a few counts can."
    return Table(
        "Recipes tried", caption + basis, ("Recipe", "Clean accuracy", *columns, "Outcome"), rows
    )
