"""The `retrain-groups` method retrains once for each group of cases, and once for a control.

Zhang (2020), "Uncertainty-Guided Testing and Robustness Enhancement for Deep Learning Systems",
ICSE Companion.
"""

from contextlib import suppress
from functools import partial

from fissure.engine.core.progress import Phases, Work
from fissure.engine.core.records import Record
from fissure.engine.jobs.context import Job
from fissure.engine.jobs.method import Method, Step, Takes, register
from fissure.engine.methods.training.datasets import check_sets
from fissure.engine.methods.training.history import TrainingHistory, history_of
from fissure.engine.methods.training.lineage import derived_model, model_made, train_and_store
from fissure.engine.methods.training.params import NEEDS
from fissure.engine.methods.training.retrain import retrain
from fissure.engine.methods.training.timing import TrainingSpeed
from fissure.engine.methods.training.trainer import Diverged
from fissure.engine.methods.training.validation import accuracy_sum
from fissure.engine.workflows.retrain_groups.groups import (
    CaseGroup,
    GroupLineup,
    GroupsParams,
    group_name,
    line_up,
)
from fissure.engine.workflows.retrain_groups.report import describe

_MAKING = 0.15  # of the run
_LAST_BLOCK_STEP = 0.4  # of a step that trains every layer


def work(job: Job, params: GroupsParams) -> Work[None]:
    phases = Phases({"original": 0, "cases": _MAKING, "retrain": 1 - _MAKING})
    yield from phases.run("original", params.evaluation(job).score_original())
    lineup = job.kept_as("lineup", GroupLineup)
    if lineup is None:
        lineup = yield from phases.run("cases", line_up(job, params))
        job.keep("lineup", Record(lineup))
    yield from phases.run("retrain", _retrain_each(job, params, lineup))
    names = map(group_name, range(len(lineup.groups)))
    best = max(names, key=lambda name: _validation_score(history_of(job, name)))
    job.keep("model", Record(model_made(job, best)))


def _retrain_each(job: Job, params: GroupsParams, lineup: GroupLineup) -> Work[None]:
    phases = Phases.equal(len(lineup.groups))
    for number, group in enumerate(lineup.groups):
        yield from phases.run(number, _retrain(job, params, group, group_name(number)))


def _retrain(job: Job, params: GroupsParams, group: CaseGroup, name: str) -> Work[None]:
    phases = Phases({"train": 9, "measure": 1})
    model, cases = derived_model(job, f"retrained with {group.title}"), job.image_set(group.cases)
    training = partial(retrain, job, model, params, [cases], mixup=params.mixup, name=name)
    with suppress(Diverged):  # its row says so, and the other groups go on
        yield from phases.run("train", train_and_store(job, model, training, name))
    measuring = params.evaluation(job).measure(str(model_made(job, name)), name)
    yield from phases.run("measure", measuring)


def estimate(job: Job, params: GroupsParams) -> float:
    recipe, models = params.recipe(job.info), 1 + len(job.inputs.sets or params.groups)
    speed = TrainingSpeed.of(job, recipe)
    passes = (2 if params.mixup else 1) * (_LAST_BLOCK_STEP if params.short_cuts else 1)
    each = speed.training(recipe, params.training_count(job), passes)
    return (models * each + speed.evaluation(params, models)) / (1 - _MAKING)


def _validation_score(history: TrainingHistory) -> float:
    kept = -1 if history.best is None else history.best
    return -1 if history.diverged else accuracy_sum(history.checks[kept])


register(
    Method(
        name="retrain-groups",
        title="Retrain by group",
        step=Step.HARDEN,
        about="Retrains once for each kind of case, and once with clean images, to see which "
        "kind helps most.",
        params=GroupsParams,
        work=work,
        describe=describe,
        sized=GroupsParams.sized,
        estimate=estimate,
        check=check_sets,
        takes=(Takes.MODEL, Takes.SETS, Takes.TRAINING),
        needs=NEEDS,
        paper='Zhang, "Uncertainty-Guided Testing and Robustness Enhancement for Deep Learning '
        'Systems"',
        rank=40,
        usual_limit=None,
        without_sets="The groups below, made now",
    )
)
