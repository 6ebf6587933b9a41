"""The follow-up paper's groups of cases: made or taken, then cut to one size."""

from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, Literal, Self, get_args

import msgspec
import numpy as np
from msgspec import Struct

from fissure.engine.core.errors import UserError
from fissure.engine.core.progress import Phases, Work
from fissure.engine.core.records import Record
from fissure.engine.data.imageset import ImageSet
from fissure.engine.jobs.children import run_child
from fissure.engine.jobs.context import Job
from fissure.engine.jobs.method import method_named
from fissure.engine.jobs.params import About
from fissure.engine.jobs.run_info import SetRef
from fissure.engine.methods.training.datasets import given_sets, random_subset, usable_for_training
from fissure.engine.methods.training.evaluation import ModelEvaluation, new_errors
from fissure.engine.methods.training.params import TuningParams
from fissure.engine.methods.training.recipes import TrainingRecipe, fine_tuning_recipe
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.info import ModelInfo
from fissure.engine.models.parts import affordable_count, is_costly

Pattern = Literal["LL", "HH", "LH", "HL"]
GroupAttack = Literal["fgsm", "bim", "deepfool", "cw"]
CONTROL = "Clean control"

_SEEDS_PER_CASE = 1.25
_FAIR_SHARE = 0.25  # of the largest group; a smaller one would shrink all the others too far
# C&W's own effort would take longer than all the training. A coarser search finds such cases too.
_EFFORT: dict[str, dict[str, object]] = {
    "cw": {"steps": 100, "rounds": 4, "constant": 1, "learning_rate": 0.05},
    "fgsm": {"scan": "fine"},
}
_EFFORT_IF_COSTLY: dict[str, dict[str, object]] = {
    "cw": {"search": "solved"},
    "bim": {"steps": 2},
}
_TENTH_OF_ADAM = 0.0001
_CASES, _CASES_ON_RESNET18, _FEWEST_CASES = 200, 8, 8


@dataclass(frozen=True, kw_only=True)
class GroupsParams(TuningParams):
    attacked_on_resnet18: ClassVar[int] = 16  # for each of nine models

    groups: Annotated[
        tuple[Literal[Pattern, GroupAttack], ...],
        About("Groups", "The uncertainty patterns and attacks to make, if no image set is chosen."),
    ] = (*get_args(Pattern), *get_args(GroupAttack))
    cases: Annotated[
        int | None,
        About(
            "Cases in a group",
            "All are cut to the size of the smallest. Auto is 200, or fewer for a costly model.",
            low=1,
            high=100_000,
        ),
    ] = None
    transfer_attacks: Annotated[
        tuple[GroupAttack, ...],
        About(
            "Attacks to replay",
            "The calibration rate is measured on their smallest changes that fool the original.",
            advanced=True,
        ),
    ] = ("fgsm", "deepfool", "cw")
    mixup: Annotated[
        bool,
        About(
            "Manifold Mixup", "Turn off to add each group to the training images.", advanced=True
        ),
    ] = True
    short_cuts: Annotated[
        bool | None,
        About(
            "Short cuts",
            "Train only the last block and the head, for one epoch, and search less finely for "
            "the smallest changes. Auto does so for a costly model.",
            advanced=True,
        ),
    ] = None

    def sized(self, model: Classifier) -> Self:
        if not is_costly(model):
            return self
        cases = self.cases or affordable_count(model, _CASES_ON_RESNET18, _FEWEST_CASES, _CASES)
        return replace(super().sized(model), cases=cases, short_cuts=self.short_cuts is not False)

    def settled(self, model: ModelInfo) -> Self:
        params = super().settled(model)
        return replace(params, cases=self.cases or _CASES, short_cuts=bool(self.short_cuts))

    def usual_recipe(self, model: ModelInfo) -> TrainingRecipe:
        usual = msgspec.structs.replace(fine_tuning_recipe(model), decay=())
        if not self.short_cuts:
            rate = min(usual.learning_rate, _TENTH_OF_ADAM)
            return msgspec.structs.replace(usual, learning_rate=rate)
        return msgspec.structs.replace(
            usual,
            learning_rate=_TENTH_OF_ADAM,
            epochs=1,
            from_last_block=True,
            fixed_statistics=True,
        )

    def smallest(self, attack: str) -> dict[str, object]:
        effort = _EFFORT_IF_COSTLY if self.short_cuts else _EFFORT
        return {"mode": "smallest", "quantize": self.quantize, **effort.get(attack, {})}

    def evaluation(self, job: Job) -> ModelEvaluation:
        return ModelEvaluation(
            job, self, attacks={name: self.smallest(name) for name in self.transfer_attacks}
        )


class CaseGroup(Struct, frozen=True):
    title: str
    cases: SetRef
    found: int


class GroupLineup(Struct, frozen=True):
    size: int
    groups: tuple[CaseGroup, ...]  # the control comes first
    too_few: dict[str, int]  # the groups that are left out, and how many cases each had


def group_name(number: int) -> str:
    return f"group{number}"


def line_up(job: Job, params: GroupsParams) -> Work[GroupLineup]:
    assert params.cases
    training = yield from usable_for_training(job, job.imported("training"))
    found = yield from _given(job) if job.inputs.sets else _made(job, params)
    largest = min(max(group.found for group in found), params.cases, len(training))
    if not largest:
        raise UserError(
            "No group has a case to learn from.", "Choose other groups or sets, or more cases."
        )
    fair = [group for group in found if group.found >= _FAIR_SHARE * largest]
    size = min(largest, *(group.found for group in fair))
    if not job.stage("control"):
        job.append("control", random_subset(job, training, size), {}, name=CONTROL)
    control = CaseGroup(CONTROL, job.stage_ref("control"), size)
    cut = (
        CaseGroup(
            group.title, SetRef(group.cases.key, (group.cases.rows or ())[:size]), group.found
        )
        for group in fair
    )
    return GroupLineup(size, (control, *cut), {g.title: g.found for g in found if g not in fair})


def _made(job: Job, params: GroupsParams) -> Work[list[CaseGroup]]:
    assert params.cases
    limit = round(_SEEDS_PER_CASE * params.cases)
    inputs = msgspec.structs.replace(job.inputs, seeds="training", limit=limit)
    if job.run.fair_training:  # the run's own limit counts evaluation images
        inputs = msgspec.structs.replace(inputs, shuffle=job.run.seed)
    groups = []
    phases = Phases(dict.fromkeys(params.groups, 1))
    for name in params.groups:
        method, title, settings = str(name), str(name), params.smallest(name)
        if name in get_args(Pattern):
            method = "kuk-gradient"
            settings = {"pattern": name, "most_seeds": 0, "quantize": params.quantize}
        else:
            title = method_named(name).title
        making = run_child(job, f"group-{name}", method, settings, inputs)
        made = yield from phases.run(name, making, f"Making the {title} group")
        if made.outputs:
            images = job.image_set(made.outputs[0])
            groups.append(_group(title, made.outputs[0], images, (yield from _usable(job, images))))
        else:
            groups.append(CaseGroup(title, SetRef(""), found=0))
        job.keep(f"found-{name}", Record(groups[-1]))
    return groups


def made_so_far(job: Job, params: GroupsParams) -> list[CaseGroup]:
    return [group for name in params.groups if (group := job.kept_as(f"found-{name}", CaseGroup))]


def _given(job: Job) -> Work[list[CaseGroup]]:
    """One group for each set; for a set with uncertainty patterns, one for each pattern."""
    groups: list[CaseGroup] = []
    for ref, images in zip(job.inputs.sets, given_sets(job), strict=True):
        usable = yield from _usable(job, images)
        parts = {images.name: usable}
        if "pattern" in images.columns:
            masks = {name: images["pattern"] == name for name in get_args(Pattern)}
            parts = {name: usable & mask for name, mask in masks.items() if mask.any()} or parts
        for title, mask in parts.items():
            taken = any(group.title == title for group in groups)
            groups.append(
                _group(f"{title} ({len(groups) + 1})" if taken else title, ref, images, mask)
            )
    return groups


def _usable(job: Job, images: ImageSet) -> Work[np.ndarray]:
    """The rows to train on: an attack's successes, or a pattern's cases, fooling or not."""
    allowed = np.isin(images.positions, (yield from usable_for_training(job, images)).positions)
    attacked = {"success", "clean_prediction"} <= set(images.columns)
    return allowed & new_errors(images) if attacked and "pattern" not in images.columns else allowed


def _group(title: str, ref: SetRef, images: ImageSet, mask: np.ndarray) -> CaseGroup:
    rows = (np.arange(len(images)) if ref.rows is None else np.array(ref.rows))[mask]
    return CaseGroup(title, SetRef(ref.key, tuple(rows.tolist())), len(rows))
