"""What Harden is asked, and what it stores on its way."""

from dataclasses import dataclass, fields, replace
from typing import Annotated, Any, Self

from msgspec import Struct

from fissure.engine.core.errors import UserError
from fissure.engine.jobs.children import RunView, child
from fissure.engine.jobs.context import Job
from fissure.engine.jobs.params import About
from fissure.engine.jobs.run_info import Inputs
from fissure.engine.methods.attacks.base import STAGE
from fissure.engine.methods.corruptions.kinds import TITLES
from fissure.engine.methods.corruptions.params import check_kinds
from fissure.engine.methods.training.evaluation import NEW, ModelEvaluation, ModelEvaluationParams
from fissure.engine.methods.training.history import ValidationResult
from fissure.engine.methods.training.params import require_epsilon
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.info import ModelInfo
from fissure.engine.models.parts import is_costly
from fissure.engine.workflows.audit import method as audit
from fissure.engine.workflows.audit import schedule
from fissure.engine.workflows.audit.params import AuditParams

SCHEDULE, TRIALS, FINAL, AUDIT = "schedule", "race", "final", "audit"
WEAKNESSES, WITHHELD = "weaknesses", "withheld"


@dataclass(frozen=True, kw_only=True)
class HardenParams(AuditParams):
    time_budget: Annotated[
        float | None,
        About(
            "Time for the audit (s)", "Of the new model. Auto sets no limit.", low=0, advanced=True
        ),
    ] = None
    stop_early: Annotated[
        bool | None,
        About(
            "Stop the attack early",
            "End the audit's attack once it is sure that the new model fails. Auto does so "
            "unless a small model is hardened against an attacker.",
            advanced=True,
        ),
    ] = None
    kinds: Annotated[
        tuple[str, ...] | None,
        About(
            "Damage that it may train on",
            "Auto takes those of the poor conditions under which the latest audit saw the model "
            "break, and those that harm it on the training images.",
            choices=lambda: tuple(TITLES),
            captions=TITLES,
            applies=("require", "conditions"),
            advanced=True,
        ),
    ] = None
    minutes: Annotated[
        float,
        About(
            "Minutes of training",
            "Training takes this time, and the audit follows. Longer is usually better. Against an "
            "attacker, photos need thousands of training images and hours on a GPU.",
            low=0,
            high=100_000,
        ),
    ] = 10.0
    epochs: Annotated[
        int | None,
        About(
            "Most epochs",
            "Training ends early after so many passes. Auto is 100 against an attacker, and "
            "otherwise 1,000.",
            low=1,
            high=10_000,
            advanced=True,
        ),
    ] = None
    add_layer: Annotated[
        bool,
        About(
            "May add a layer",
            "Against a large ε on grey images, a small layer in front helps. Turn off if the "
            "weights must fit the original's code.",
            applies=("require", "attacker"),
            advanced=True,
        ),
    ] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.minutes:
            raise UserError("Nothing can be learned in 0 minutes.", "Give a longer time.")
        if not {"conditions", "attacker"} & set(self.require):
            raise UserError(
                "There is nothing to harden the model against.",
                "Require poor images or an attacker too (require=ordinary,conditions on the "
                "command line). To learn from more ordinary images, use Retrain.",
            )

    @property
    def against_attacker(self) -> bool:
        return "attacker" in self.require

    @property
    def most_epochs(self) -> int:
        return self.epochs or (100 if self.against_attacker else 1000)

    def sized(self, model: Classifier) -> Self:
        stop_early = True if self.stop_early is None and is_costly(model) else self.stop_early
        return replace(self, stop_early=stop_early)

    def settled(self, model: ModelInfo) -> Self:
        params = super().settled(model)
        if "conditions" in self.require:
            check_kinds(self.kinds or self.conditions, model)
        if not self.against_attacker:
            return replace(params, epochs=self.most_epochs)
        require_epsilon(params.threat_model)
        # Before and after are set side by side on the whole sample.
        return replace(params, epochs=self.most_epochs, stop_early=bool(self.stop_early))

    @property
    def criteria(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(AuditParams)}


class TrialResult(Struct, frozen=True):
    """How a recipe came out of its trial."""

    title: str
    check: ValidationResult
    diverged: bool


class FinalTraining(Struct, frozen=True):
    winner: int
    seconds: float  # that are left for it
    spent: float  # before it began


def trial_name(number: int) -> str:
    return f"trial{number}"


def evaluation_of(job: Job, params: HardenParams) -> ModelEvaluation:
    """An audit that may stop early has no sample on which to set both models side by side."""
    keys = ModelEvaluationParams(
        epsilon=params.epsilon, norm=params.norm, quantize=params.quantize, effort=params.preset
    )
    if params.stop_early:
        return ModelEvaluation(job, keys)
    begun = child(job, AUDIT)
    planned = begun.kept_as(audit.PLAN, schedule.AuditPlan) if begun else None
    return _AuditedEvaluation(job, replace(keys, attacked=planned.sample if planned else None))


def sized_evaluation(job: Job, params: HardenParams) -> ModelEvaluation:
    """The same, fit to be measured. It needs the model, which a report must do without."""
    evaluation = evaluation_of(job, params)
    return replace(evaluation, params=evaluation.params.sized(job.model).settled(job.info))


class _AuditedEvaluation(ModelEvaluation):
    """The new model's fresh attack is the audit's, so that the two cannot disagree."""

    def _inputs(self, model: str | None, most: int | None) -> Inputs:
        """Both are scored on the images that the audit drew, so there is one clean figure."""
        audited = child(self.job, AUDIT)
        scoring = audited.child(schedule.CLEAN) if audited else None
        if most or not scoring or (rows := scoring.run.inputs.rows) is None:
            return super()._inputs(model, most)
        return Inputs(model=model, data=self.job.inputs.data, limit=len(rows), rows=rows)

    def _attacked(self, model: str | None) -> Inputs:
        """The original is attacked on the images that the audit drew for the new model."""
        audited = child(self.job, AUDIT)
        attack = audited.child(schedule.ATTACK) if audited else None
        if not attack or attack.run.inputs.rows is None:
            return super()._attacked(model)
        rows = attack.run.inputs.rows[: self.params.attacked]
        return Inputs(model=model, data=self.job.inputs.data, limit=len(rows), rows=rows)

    def fresh_run(self, name: str) -> RunView | None:
        if name != NEW:
            return super().fresh_run(name)
        audited = child(self.job, AUDIT)
        attack = audited.child(schedule.ATTACK) if audited and audited.complete else None
        if not audited or not attack or not attack.complete:
            return None
        # The audit has a set of its own if another of its steps broke further images.
        return audited if audited.has_stage(STAGE) else attack
