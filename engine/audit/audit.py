"""The `audit` method: other methods as child runs, and a verdict on their results."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, Self

import msgspec

from fissure.engine.attacks import outcome
from fissure.engine.attacks.attack import (
    STAGE,
    EpsilonKey,
    NormKey,
    QuantizeKey,
    check_epsilon,
    usual_epsilon,
)
from fissure.engine.attacks.budget import Budget
from fissure.engine.audit.verdict import Criterion, decide
from fissure.engine.job import Job
from fissure.engine.jobs import Method, Step, Takes, register
from fissure.engine.models.info import ModelInfo
from fissure.engine.params import About, Params
from fissure.engine.progress import Work, within
from fissure.engine.results import Block, Guide, Note, Result, ShownSet, where
from fissure.engine.running import child, run_child
from fissure.engine.runs import SetRef
from fissure.engine.uncertainty.comparison import uncertainty_map
from fissure.engine.uncertainty.placement import dropout_sites
from fissure.engine.uncertainty.uncertainty import measured

_IMAGES = 1000


@dataclass(frozen=True, kw_only=True)
class AuditParams(Params):
    epsilon: EpsilonKey = None
    min_clean_accuracy: Annotated[
        float, About("Least clean accuracy", "The share of images that must be right.", 0, 1)
    ] = 0.9
    min_robust_accuracy: Annotated[
        float, About("Least robust accuracy", "The share that must stay right under attack.", 0, 1)
    ] = 0.5
    norm: NormKey = "linf"
    quantize: QuantizeKey = True

    def settled(self, model: ModelInfo) -> Self:
        check_epsilon(self.epsilon, self.norm)
        return (
            replace(self, epsilon=usual_epsilon(model, self.norm)) if self.epsilon is None else self
        )


def work(job: Job, params: AuditParams) -> Work[None]:
    inputs = msgspec.structs.replace(job.inputs, limit=job.inputs.limit or _IMAGES)
    shared = {"norm": params.norm, "quantize": params.quantize}
    attacking = run_child(job, "fixed", "pgd", shared | {"epsilon": params.epsilon}, inputs)
    fixed = yield from within(attacking, 0, 0.2, "Attacking")
    seeking = run_child(job, "smallest", "deepfool", shared, inputs)
    smallest = yield from within(seeking, 0.2, 0.7, "Seeking the smallest changes")
    if dropout_sites(job.model.graph.nodes())[0]:
        sets = tuple(SetRef(attack.key("stages", STAGE)) for attack in (fixed, smallest))
        inputs = msgspec.structs.replace(inputs, sets=sets)
        yield from within(run_child(job, "uncertainty", "uncertainty", {}, inputs), 0.7, 1)


def describe(job: Job, params: AuditParams) -> Result:
    budget = Budget(params.norm, params.epsilon, params.quantize)
    summary: dict[str, Any] = {"verdict": "inconclusive"}
    blocks: list[Block] = []
    sets: dict[str, ShownSet] = {}
    if (fixed := child(job, "fixed")) and (images := fixed.stage(STAGE)):
        clean, robust = outcome.clean_accuracy(images), outcome.robust_accuracy(images)
        summary |= clean.summary("clean_accuracy") | robust.summary("robust_accuracy")
        summary["images"] = len(images)
        if fixed.run.complete:
            criteria = [
                Criterion("Clean accuracy", clean, params.min_clean_accuracy),
                Criterion(f"Accuracy under attack at {budget}", robust, params.min_robust_accuracy),
            ]
            doubts = [text for topic, text in job.info.assumed.items() if topic == "architecture"]
            blocks.append(verdict := decide(criteria, doubts))
            summary["verdict"] = verdict.outcome
        standing = where(set=images.name, success=False)
        blocks += [
            clean.headline("Clean accuracy", outcome.CLEAN_HELP, where(set=images.name)),
            robust.headline(f"Robust accuracy at {budget}", outcome.ROBUST_HELP, standing),
        ]
        sets[images.name] = fixed.shown(STAGE, images)
    if (smallest := child(job, "smallest")) and (images := smallest.stage(STAGE)):
        guide = Guide("x", budget.epsilon, "audited")
        unlimited = replace(budget, asked=None)
        blocks.append(outcome.accuracy_curve(images, unlimited, where(set=images.name), (guide,)))
        sets[images.name] = smallest.shown(STAGE, images, reference=True)
    if uncertainty := child(job, "uncertainty"):
        found, shown = measured(uncertainty)
        if found:
            blocks.append(uncertainty_map(found[0], found[1:]))
        for number, one in enumerate(shown):
            sets[one.name] = ShownSet(one.name, one.key, reference=number != 1)
    blocks += [Note(text, "warning") for text in job.info.warnings]
    blocks += [*outcome.budget_notes(budget), *map(Note, job.info.assumed.values())]
    return Result(summary, tuple(blocks), tuple(sets.values()))


register(
    Method(
        name="audit",
        title="Audit",
        step=Step.AUDIT,
        about="Attacks the model, measures its uncertainty, and checks it against your criteria.",
        params=AuditParams,
        work=work,
        describe=describe,
        takes=(Takes.MODEL, Takes.EVALUATION),
        needs=("gradients",),
    )
)
