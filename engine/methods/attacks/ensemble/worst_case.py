"""The worst-case evaluation is an adaptive attack: it checks for masked gradients as it goes.

Cheap attacks come first, and the rest only where they may still succeed. The checks follow Carlini
and others, "On Evaluating Adversarial Robustness" (2019, arXiv:1902.06705).
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor

from fissure.engine.core.progress import Steps
from fissure.engine.data.imageset import ImageSet
from fissure.engine.jobs.context import Job
from fissure.engine.jobs.params import About
from fissure.engine.methods.attacks.ensemble import schedule
from fissure.engine.methods.attacks.ensemble.base import AttackSequence, register_ensemble
from fissure.engine.methods.attacks.ensemble.params import FixedBudgetParams
from fissure.engine.methods.attacks.ensemble.state import AttackState
from fissure.engine.methods.attacks.gradient_masking.detect import GradientMasking, stored_masking
from fissure.engine.methods.attacks.gradient_masking.signs import (
    DECISIONS,
    MEMBERS,
    SIGNS,
    THE_MEMBERS,
    UNEXPLAINED,
    GradientMode,
    MaskingMonitor,
    MaskingSign,
    more_than_luck,
)
from fissure.engine.results.blocks import Block, Cell, Note, Result, Table, where

_EOT_PASSES = 8  # of a random model, in each step


@dataclass(frozen=True, kw_only=True)
class WorstCaseParams(FixedBudgetParams):
    effort: Annotated[
        schedule.Effort,
        About(
            "Effort",
            "quick gives a first answer. standard comes close to AutoAttack in a fraction of its "
            "time. thorough gives every surviving image the full attacks.",
        ),
    ] = "standard"
    title = "Worst case"


def worst_case(
    state: AttackState, params: WorstCaseParams, masking: GradientMasking
) -> Steps[None]:
    monitor = MaskingMonitor(state, masking)
    if not len(state.standing()):
        return
    white_box = "gradients" in state.judge.model.info.capabilities
    sequence = AttackSequence(state, schedule.survivor_cost(params.effort, white_box))
    # For each state, the longest run that each image has had towards each class.
    targeted_steps = defaultdict[AttackState, Tensor](lambda: torch.zeros_like(state.best_leads))
    surrogates: list[tuple[str, AttackState]] = []

    def run(
        attacks: schedule.Schedule, planned: bool = True, target: AttackState = state, on: str = ""
    ) -> Steps[None]:
        for attack in attacks:
            name = f"{attack.name} on {on}" if on else attack.name
            for repeat in range(attack.most_runs):
                before, work = len(state.standing()), attack.run(target, targeted_steps[target])
                yield from sequence.run(name, attack.cost, work, planned and not repeat)
                if len(state.standing()) == before:
                    break

    def run_in_mode(attacks: schedule.Schedule, mode: GradientMode) -> Steps[None]:
        monitor.use(mode)
        targeted_steps[state].zero_()
        yield from run(attacks, planned=False)
        monitor.use(monitor.modes[0])

    def run_round(effort_round: schedule.EffortRound, first: bool) -> Steps[None]:
        if len(monitor.modes) > 1:
            targeted_steps[state].zero_()
        yield from run(effort_round.gradients)
        if first and len(state.standing()):
            surrogates.extend(monitor.surrogates())
        for name, surrogate in surrogates:
            yield from run(effort_round.gradients, planned=False, target=surrogate, on=name)
        for mode in monitor.modes[1:]:
            yield from run_in_mode(effort_round.gradients, mode)
        if first:
            yield from monitor.check_without_limit()
        if monitor.softened:
            yield from run_in_mode(effort_round.gradients, GradientMode(monitor.softened))
        monitor.before_squares()
        yield from run(effort_round.squares)
        monitor.check_black_box()
        if monitor.gradients_mislead:
            yield from run(effort_round.wider, planned=False)
        if monitor.gradients_mislead or monitor.square_gains:
            yield from run(effort_round.deeper, planned=False)
        monitor.check_black_box()

    monitor.check_outputs(_EOT_PASSES)
    if white_box:
        yield from monitor.check_gradients()
    for number, effort_round in enumerate(schedule.ROUNDS[params.effort]):
        if white_box:
            yield from run_round(effort_round, first=number == 0)
        else:
            yield from run(effort_round.planned(gradients=False))
        yield from state.submit_closest()  # as a lower effort would at this point
    monitor.conclude()


def report(job: Job, params: WorstCaseParams, images: ImageSet) -> Result:
    white_box = "gradients" in job.info.capabilities
    masking = stored_masking(job)
    doubts, signs = _doubts(images, white_box), _signs(images, masking)
    summary = {
        "masked_gradients": [sign.key for sign in signs],
        "used_gradients": white_box,
        "unresolved": doubts,
    }
    return Result(
        summary, tuple(_checks(images, signs, white_box and not masking.pixel_thresholds))
    )


def _signs(images: ImageSet, masking: GradientMasking) -> dict[MaskingSign, Cell]:
    """The signs that were seen, each with its images."""
    won = sum(name.endswith(THE_MEMBERS) for name in images["broken_by"])
    of_model = {
        DECISIONS: masking.decisions,
        UNEXPLAINED: masking.unexplained,
        MEMBERS: not masking.found and more_than_luck(won, won + int(images["robust"].sum())),
    }
    seen = {}
    for sign in SIGNS:
        if sign.column and (count := int(images[sign.column].sum())):
            seen[sign] = Cell(f"{count:,}", where(**{sign.column: True}))
        elif of_model.get(sign):
            seen[sign] = Cell(f"{len(images):,}", ())
    return seen


def _doubts(images: ImageSet, white_box: bool) -> list[str]:
    """Why the robust accuracy may be far too high."""
    if not white_box:
        return [
            "The model gives no gradients, so only Square could attack it. An attacker who has "
            "gradients may break far more images."
        ]
    if count := int((images["in_doubt"] & ~images["success"]).sum()):
        return [
            "The model's gradients mislead attacks in a way that could not be overcome. An attack "
            f"made for this model may break more of the images that stood ({count:,} are in doubt)."
        ]
    return []


def _checks(images: ImageSet, signs: dict[MaskingSign, Cell], plain_gradients: bool) -> list[Block]:
    rows = tuple((Cell(sign.seen), count, Cell(sign.remedy)) for sign, count in signs.items())
    blocks: list[Block] = []
    if plain_gradients and not rows and (images["distance"] > 0).any():
        blocks.append(Note("There was no sign that the model hides its gradients from attacks."))
    if rows:
        text = (
            "The model shows signs of hiding its gradients, so simple attacks may make it look "
            "more robust than it is. The attacks were adapted to that."
        )
        blocks.append(Note(text, "warning"))
        caption = "Each sign can make a model look more robust than it is."
        header = ("What was seen", "Images", "What was done")
        blocks.append(Table("Signs of masked gradients", caption, header, rows))
    return blocks


register_ensemble(
    "worst-case",
    "Worst case",
    "Several attacks in turn, which check themselves and adapt to the model. Use it for a figure "
    "that you must defend.",
    WorstCaseParams,
    worst_case,
    report,
    rank=5,
)
