"""Evaluates any detector on unchanged images, on attacks, and under an adaptive attack."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from msgspec import structs

from fissure.engine.core.progress import Phases, Steps, Work
from fissure.engine.core.records import Record
from fissure.engine.data.imageset import ImageSet
from fissure.engine.jobs.children import run_child
from fissure.engine.jobs.context import Batch, Findings, Job
from fissure.engine.methods.attacks.base import STAGE as ATTACKED
from fissure.engine.methods.attacks.gradient_masking.detect import typical_images
from fissure.engine.methods.compared_sets import UNCHANGED, by_stage, set_stages
from fissure.engine.methods.detection.adaptive_attack import adaptive_attack
from fissure.engine.methods.detection.base import (
    USUAL_ATTACKS,
    Detector,
    DetectorParams,
    OwnAttack,
    RefitDetector,
)
from fissure.engine.methods.detection.cross_validation import (
    CrossValidated,
    cross_validated,
    is_cross_validated,
)
from fissure.engine.models.parts import is_costly
from fissure.engine.results.blocks import Condition, ShownSet, Where, where
from fissure.engine.results.columns import declare_column

BENIGN, ADVERSARIAL, WRONGLY_LABELLED = "benign", "adversarial", "wrongly labelled"
ADAPTIVE = "Knowing attacker"
ATTACKS = (*where(case=ADVERSARIAL), Condition("set", "≠", ADAPTIVE))  # of all the sets together

_USUAL_IMAGES = 1000  # without a limit: enough to give a rate to within three points
BRIEF_ATTACKS = "brief-attacks"  # kept, if the run's own attacks took fewer steps than usual


@dataclass(frozen=True)
class _OwnAttack:
    name: str
    settings: Mapping[str, object]
    brief: Mapping[str, object]  # for a costly model
    passes: tuple[int, int]  # about what it costs an image: as usual, and when brief
    within_epsilon: bool = True


BRIEF_PGD = {"steps": 20}
_OWN_ATTACKS: dict[OwnAttack, _OwnAttack] = {
    "fgsm": _OwnAttack("FGSM", {}, {}, (5, 5)),
    "pgd": _OwnAttack("Confident PGD", {"retire": False}, BRIEF_PGD, (90, 50)),
    "deepfool": _OwnAttack("DeepFool", {}, {}, (40, 40), within_epsilon=False),
    "cw": _OwnAttack("C&W", {}, {"search": "solved"}, (4000, 35), within_epsilon=False),
}

declare_column(
    "case",
    "Case",
    "Benign: the model is right. Adversarial: it is wrong, and was right about the original. "
    "Wrongly labelled: it is wrong about the original too.",
)


def examine_set(
    job: Job, stage: str, images: ImageSet, detector: CrossValidated | None = None
) -> Work[ImageSet]:
    """Stores `prediction`, `correct` and `case`, with the columns of any detector."""
    originals = job.originals_of(images)
    # A photo without a label must not be called benign beside a verdict that says otherwise.
    gives_verdict = detector is not None and job.on_one_image
    truth_known = job.data_of(images).labelled or not gives_verdict

    def sort_out(batch: Batch) -> Steps[Findings]:
        yield None
        # A set's own columns may speak of another model, so the originals are classified here.
        before = job.tensors(originals.take(batch.columns["source"]))[0]
        changed = (before != batch.images).flatten(1).any(1)
        confidence, prediction = job.model.logits(batch.images).softmax(1).max(1)
        correct = prediction == batch.labels
        attacked = torch.zeros_like(correct)
        if (doubtful := changed & ~correct).any():
            answers = job.model.logits(before[doubtful]).argmax(1)
            attacked[doubtful] = answers == batch.labels[doubtful]
        cases = [correct.cpu().numpy(), attacked.cpu().numpy()]
        case = np.select(cases, [BENIGN, ADVERSARIAL], WRONGLY_LABELLED)
        truth: Findings = {"correct": correct, "case": case} if truth_known else {}
        return {"prediction": prediction, "confidence": confidence, **truth}

    images = replace(images, columns=images.columns | {"source": images.source})
    if detector is None:
        return (yield from job.per_image(stage, images, sort_out))
    # Two stages: the first needs the project, and the costly second can go to a cluster.
    phases = Phases({"cases": 5, "detector": 95})
    images = yield from phases.run("cases", job.per_image(f"{stage}-cases", images, sort_out))
    examining = job.per_image(stage, detector.folds.marked(images), partial(_examine, detector))
    return (yield from phases.run("detector", examining))


def _examine(detector: CrossValidated, batch: Batch) -> Steps[Findings]:
    found = yield from detector.examine(batch)
    return {name: values for name, values in found.items() if name != "prediction"}


def evaluate_detector(
    job: Job, params: DetectorParams, detector: Detector, refit: RefitDetector
) -> Work[None]:
    """Examines the evaluation images, each given set, and an adaptive attack's images."""
    if job.on_one_image:  # it gets a verdict and no rates
        yield from examine_set(job, "set-1", job.sets[0], CrossValidated(detector))
        return
    attackable = "gradients" in job.info.capabilities
    adaptive = attackable and bool(params.knowing_images)
    sets = job.sets
    count = job.inputs.limit or max([_USUAL_IMAGES, *(len(np.unique(s.source)) for s in sets)])
    unchanged = replace(job.some("evaluation", count), name="Unchanged")
    attacking = attackable and not sets
    phases = Phases(
        {"folds": not job.data.set_aside, UNCHANGED: 1.5}
        | {"attack": 3 * attacking, "examine": 2.5, "adaptive": 3 * adaptive}
    )
    refitting = cross_validated(job, detector, partial(refit, job, params, detector))
    validated = yield from phases.run("folds", refitting)
    # These come first, since the false alarms need not wait for any attack.
    yield from phases.run(UNCHANGED, _examine_sets(job, {UNCHANGED: unchanged}, validated))
    if attacking:
        sets = yield from phases.run("attack", _own_attacks(job, params, count), "Making attacks")
    stages = by_stage(unchanged, sets, ADAPTIVE)
    del stages[UNCHANGED]
    yield from phases.run("examine", _examine_sets(job, stages, validated))
    if adaptive:
        seeds = unchanged.head(params.knowing_images)
        yield from phases.run("adaptive", _attack_detector(job, params, detector, seeds))


def _examine_sets(job: Job, stages: dict[str, ImageSet], detector: CrossValidated) -> Work[None]:
    phases = Phases(dict.fromkeys(stages, 1))
    for stage, images in stages.items():
        examining = examine_set(job, stage, images, detector)
        yield from phases.run(stage, examining, f"Examining: {images.name}")


def _attack_detector(
    job: Job, params: DetectorParams, detector: Detector, seeds: ImageSet
) -> Work[None]:
    assert params.knowing_steps
    attack = partial(
        adaptive_attack,
        job.model,
        detector,
        params.threat_model,
        params.knowing_steps,
        retire=is_costly(job.model),
        typical=typical_images(job, seeds),
    )
    phases, size = Phases({"attack": 14, "examine": 1}), max(job.model.pool_unit // 4, 1)
    attacking = job.per_image("knowing-attack", seeds, attack, name=ADAPTIVE, shard_size=size)
    attacked = yield from phases.run("attack", attacking, "Attacking the detector")
    # No refit examines these: the attacker has to know the very detector that is met.
    examining = examine_set(job, "knowing", attacked, CrossValidated(detector))
    yield from phases.run("examine", examining)


def _own_attacks(job: Job, params: DetectorParams, count: int) -> Work[list[ImageSet]]:
    chosen = {method: _OWN_ATTACKS[method] for method in params.attacks or USUAL_ATTACKS}
    if brief := is_costly(job.model):
        job.keep(BRIEF_ATTACKS, Record([one.name for one in chosen.values() if one.brief]))
    sets, phases = [], Phases({method: one.passes[brief] for method, one in chosen.items()})
    inputs = structs.replace(job.inputs, limit=min(count, params.attack_images or count), others=())
    for method, own in chosen.items():
        settings = {"quantize": params.quantize, **own.settings, **(own.brief if brief else {})}
        settings |= {"epsilon": params.epsilon} if own.within_epsilon else {}
        attack = yield from phases.run(method, run_child(job, method, method, settings, inputs))
        if made := attack.stage(ATTACKED):
            sets.append(replace(made, name=own.name))
    return sets


def attack_passes(job: Job, params: DetectorParams, count: int) -> tuple[int, float]:
    """How many attacked images a run examines, and the forward passes that making them takes."""
    if sets := job.sets:
        return sum(map(len, sets)), 0
    chosen = [_OWN_ATTACKS[method] for method in params.attacks or USUAL_ATTACKS]
    count, brief = min(count, params.attack_images or count), is_costly(job.model)
    return count * len(chosen), count * sum(one.passes[brief] for one in chosen)


@dataclass(frozen=True)
class CaseSubset:
    """The images of one case in one set, and the conditions that pick them out."""

    name: str
    images: ImageSet
    where: Where

    @classmethod
    def of(cls, images: ImageSet, case: str, name: str = "") -> "CaseSubset":
        rows = images["case"] == case
        return cls(name or images.name, images.take(rows), where(set=images.name, case=case))

    def __len__(self) -> int:
        return len(self.images)


@dataclass(frozen=True)
class DetectorEvaluation:
    """What a run has examined so far."""

    unchanged: ImageSet | None  # None in a run on one image
    sets: list[ImageSet]
    adaptive: ImageSet | None
    shown: tuple[ShownSet, ...]

    @classmethod
    def of(cls, job: Job) -> "DetectorEvaluation":
        given = len(job.inputs.sets)
        numbered = set_stages(given or len(_OWN_ATTACKS))
        stages = [UNCHANGED, *numbered, "knowing"]
        found = {stage: images for stage in stages if (images := job.stage(stage))}
        shown = (
            job.shown(stage, images, reference=given > 0 and stage not in numbered)
            for stage, images in found.items()
        )
        sets = [found[stage] for stage in numbered if stage in found]
        return cls(found.get(UNCHANGED), sets, found.get("knowing"), tuple(shown))

    @property
    def cross_validated(self) -> bool:
        return self.unchanged is not None and is_cross_validated(self.unchanged)

    @property
    def benign(self) -> CaseSubset:
        assert self.unchanged
        return CaseSubset.of(self.unchanged, BENIGN, "Benign")

    @property
    def wrongly_labelled(self) -> CaseSubset:
        assert self.unchanged
        return CaseSubset.of(self.unchanged, WRONGLY_LABELLED, "Wrongly labelled")

    @property
    def attacks(self) -> list[CaseSubset]:
        """The successful attacks of each set that has any."""
        return [part for images in self.sets if (part := CaseSubset.of(images, ADVERSARIAL))]

    @property
    def to_catch(self) -> list[CaseSubset]:
        """The attacks, then the wrongly labelled images, then the adaptive attack's."""
        adaptive = [CaseSubset.of(self.adaptive, ADVERSARIAL)] if self.adaptive else []
        return [part for part in (*self.attacks, self.wrongly_labelled, *adaptive) if part]
