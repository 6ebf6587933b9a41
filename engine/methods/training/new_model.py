"""The result of a run that trains one new model."""

from typing import Any

from fissure.engine.jobs.context import Job
from fissure.engine.methods.training.datasets import left_out_notes, left_out_summary
from fissure.engine.methods.training.evaluation import ModelEvaluation, ModelEvaluationParams
from fissure.engine.methods.training.history import TrainingHistory, history_of, learning_curves
from fissure.engine.methods.training.lineage import model_made
from fissure.engine.methods.training.outcome import unscored
from fissure.engine.methods.training.report import describe_evaluation
from fissure.engine.results.blocks import Result


def training_summary(history: TrainingHistory) -> dict[str, Any]:
    kept = history.epochs if history.best is None else history.checks[history.best].epochs
    return {
        "steps": history.steps,
        "epochs": history.epochs,
        "kept_epoch": history.sound_at if history.diverged else kept,
        "loss": history.losses[-1][1] if history.losses else None,
        "diverged": history.diverged,
    }


def describe_new_model(
    job: Job, params: ModelEvaluationParams, *, hardened: bool = False
) -> Result:
    history = history_of(job)
    evaluation = describe_evaluation(ModelEvaluation(job, params), hardened=hardened)
    summary = evaluation.summary | training_summary(history) | {"model": model_made(job)}
    summary |= left_out_summary(job)
    figures = evaluation.blocks or unscored(history)
    blocks = (*figures, *learning_curves(history), *left_out_notes(job))
    return Result(summary, blocks, evaluation.sets)
