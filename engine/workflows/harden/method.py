"""The `harden` method trains a copy of the model for a given time, and audits it.

`course` does the training, with the losses of `methods.training.adversarial_losses` against an
attacker and of `methods.training.feature_matching` against poor images. `gate` may withhold the
model, on the evidence of `comparison`.
"""

from msgspec.structs import replace

from fissure.engine.core.progress import Phases, Work
from fissure.engine.core.records import Record
from fissure.engine.jobs.children import estimate_child, run_child
from fissure.engine.jobs.context import Job
from fissure.engine.jobs.method import Method, Step, Takes, register
from fissure.engine.methods.corruptions.kinds import applicable
from fissure.engine.methods.corruptions.schedule import most_images
from fissure.engine.methods.training.checkpoints import drop_checkpoint
from fissure.engine.methods.training.history import TrainingHistory
from fissure.engine.methods.training.lineage import derived_model, train_and_store
from fissure.engine.methods.training.params import NEEDS
from fissure.engine.methods.training.recipes import adversarial_recipe
from fissure.engine.methods.training.timing import TrainingSpeed
from fissure.engine.models.classifier import Classifier
from fissure.engine.workflows.harden.comparison import answers_of, compare
from fissure.engine.workflows.harden.course import run_course
from fissure.engine.workflows.harden.gate import objection
from fissure.engine.workflows.harden.report import describe_hardening
from fissure.engine.workflows.harden.state import (
    AUDIT,
    TRIALS,
    WEAKNESSES,
    WITHHELD,
    HardenParams,
    TrialResult,
    sized_evaluation,
    trial_name,
)
from fissure.engine.workflows.harden.weaknesses import Weaknesses

_MOST_PASSES = 10  # plain steps that an attacked image costs in an epoch, with the trials
_MATCHING_PASSES = 1.6


class _Withheld(Exception):
    """The trained model is no improvement, and is not stored."""


def work(job: Job, params: HardenParams) -> Work[None]:
    against = f"at {params.threat_model}" if params.against_attacker else "for poor images"
    model, made = derived_model(job, f"hardened {against}"), None
    phases = Phases({"train": 85, "audit": 13, "compare": 2})
    if not job.kept_as(WITHHELD, str):
        training = train_and_store(job, model, lambda: _train_and_check(job, params, model))
        try:
            made = yield from phases.run("train", training)
        except _Withheld as reason:
            job.keep(WITHHELD, Record(str(reason)))
            drop_checkpoint(job)
    for number in range(len(job.kept_as(TRIALS, list[TrialResult]) or ())):
        drop_checkpoint(job, trial_name(number))
    if made is None:
        return
    auditing = run_child(job, AUDIT, "audit", params.criteria, replace(job.inputs, model=made))
    yield from phases.run("audit", auditing)
    if params.against_attacker:
        measuring = sized_evaluation(job, params).measure(made, fresh=bool(params.stop_early))
        yield from phases.run("compare", measuring)


def _train_and_check(job: Job, params: HardenParams, model: Classifier) -> Work[TrainingHistory]:
    phases = Phases({"train": 9, "check": int("conditions" in params.require)})
    history = yield from phases.run("train", run_course(job, params, model))
    yield from phases.run("check", compare(job, params, model), "Comparing it with the original")
    weaknesses = job.kept_as(WEAKNESSES, Weaknesses)
    if reason := objection(params, answers_of(job, params), weaknesses.kinds if weaknesses else ()):
        raise _Withheld(reason)
    return history


def estimate(job: Job, params: HardenParams) -> float:
    """The original's audit is timed. The new model's takes longer, as more images survive."""
    recipe = replace(adversarial_recipe(job.info), epochs=params.most_epochs)
    speed = TrainingSpeed.of(job, recipe)
    passes = _MOST_PASSES if params.against_attacker else _MATCHING_PASSES
    training = speed.training(recipe, len(job.imported("training")), passes)
    seconds = min(training, 60 * params.minutes)
    seconds += estimate_child(job, "audit", params.criteria, job.inputs) or 0
    if "conditions" in params.require:
        count, kinds = len(job.some("evaluation", job.inputs.limit)), applicable(None, job.info)
        compared = most_images(job.model, count, params.preset, len(kinds))
        seconds += speed.scoring(min(compared, 2 * count * len(kinds)))
    if params.against_attacker:
        seconds += speed.evaluation(sized_evaluation(job, params).params, 1, robust=True)
    return seconds


register(
    Method(
        name="harden",
        title="Harden",
        step=Step.HARDEN,
        about="Makes a copy of the model that copes better with poor images, or is harder to fool, "
        "in the time that you allow, and audits it against your criteria.",
        params=HardenParams,
        work=work,
        describe=describe_hardening,
        sized=HardenParams.sized,
        estimate=estimate,
        takes=(Takes.MODEL, Takes.EVALUATION, Takes.TRAINING),
        needs=NEEDS,
        rank=0,
        usual_limit=None,
        gives_verdict=True,
    )
)
