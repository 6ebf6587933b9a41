"""What all defences that yield a model share: it is made once in a project, and then attacked."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from fissure.engine.core.progress import Phases, Work
from fissure.engine.core.records import Record
from fissure.engine.core.wording import percent
from fissure.engine.jobs.context import Job
from fissure.engine.jobs.method import Method, Takes, method_named, register
from fissure.engine.jobs.params import build
from fissure.engine.methods.training.datasets import held_out_copies
from fissure.engine.methods.training.evaluation import (
    ORIGINAL,
    ModelEvaluation,
    ModelEvaluationParams,
)
from fissure.engine.methods.training.outcome import NOTABLE_LOSS
from fissure.engine.methods.training.report import describe_evaluation
from fissure.engine.results.blocks import Block, Note, Result

# Adds a defended twin of any job's model to the project, and gives its id. What it keeps in the job
# carries the method's name, so that one job can make several.
Make = Callable[[Job, Any], Work[str]]

_MAKERS: dict[str, Make] = {}
_EVALUATION_KEYS = {field.name for field in dataclasses.fields(ModelEvaluationParams)}
_LATER_KEYS = ("layers", "minutes")  # unset, they must not hide the models of older runs


def register_defence(method: Method, make: Make) -> None:
    register(method)
    _MAKERS[method.name] = make


def yields_model(name: str) -> bool:
    return name in _MAKERS


def defended_model(
    job: Job, name: str, settings: Mapping[str, object], *, short_cuts: bool = False
) -> Work[str]:
    """The id of the job's model under that defence. The same settings give the same model, so one
    that the project has already is used again. `short_cuts` sizes the settings for its cost."""
    method = method_named(name)
    params = build(method.params, settings)
    params = (method.sized(params, job.model) if short_cuts and method.sized else params).settled(
        job.info
    )
    left_out = _EVALUATION_KEYS | {key for key in _LATER_KEYS if vars(params).get(key) is None}
    own = {key: value for key, value in vars(params).items() if key not in left_out}
    train_data = job.inputs.train_data if Takes.TRAINING in method.takes else None
    question = ["defended model", name, own, train_data, job.run.seed]
    if train_data and job.run.fair_training:
        question.append("without near copies")  # a model from an older run may have learnt some
        yield from held_out_copies(job, train_data)  # counted even if the model is there already
    return (yield from job.shared(question, str, lambda: _MAKERS[name](job, params)))


def defend(job: Job, params: ModelEvaluationParams, making_share: float) -> Work[None]:
    """The work of a defence's own run: makes the model, and measures it beside the original."""
    phases = Phases({"making": making_share, "evaluation": 1 - making_share})
    making = defended_model(job, job.run.method, vars(params))
    made = yield from phases.run("making", making)
    if job.kept_as("model", str) is None:
        job.keep("model", Record(made))
    yield from phases.run("evaluation", ModelEvaluation(job, params).measure(made))


def describe_defence(job: Job, params: ModelEvaluationParams, remedy: str, *more: Block) -> Result:
    """`remedy` says what to try if the defence costs much accuracy.

    A gist in `more` opens the result until the new model has been scored.
    """
    evaluation = ModelEvaluation(job, params)
    result = describe_evaluation(evaluation)
    new, old = evaluation.scores().clean, evaluation.scores(ORIGINAL).clean
    blocks = [*result.blocks, *more]
    if new and old and old.value - new.value > NOTABLE_LOSS:
        text = f"Clean accuracy falls from {percent(old.value)} to {percent(new.value)}. {remedy}"
        blocks.append(Note(text, "warning"))
    summary = result.summary | {"model": job.kept_as("model", str)}
    return Result(summary, tuple(blocks), result.sets)
