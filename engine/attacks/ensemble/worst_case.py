"""The worst-case evaluation: cheap attacks first, the rest where they may still succeed."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Annotated

import torch

from fissure.engine.attacks import attack
from fissure.engine.attacks.ensemble import joint, keys
from fissure.engine.attacks.ensemble.campaign import Campaign, between
from fissure.engine.attacks.ensemble.masking import SIGNS, Watch
from fissure.engine.attacks.ensemble.plan import ROUNDS, Effort, Stage
from fissure.engine.data.imageset import ImageSet
from fissure.engine.job import Job
from fissure.engine.jobs import Method, Step, register
from fissure.engine.params import About
from fissure.engine.progress import Steps
from fissure.engine.results import Block, Cell, Note, Result, Table, where

_PASSES = 8  # of a random model, in each step


@dataclass(frozen=True, kw_only=True)
class WorstCaseParams(keys.FixedBudgetParams):
    effort: Annotated[
        Effort,
        About(
            "Effort",
            "quick gives a first answer. standard comes close to AutoAttack in a fraction of its "
            "time. thorough gives every surviving image the full attacks.",
        ),
    ] = "standard"


def worst_case(campaign: Campaign, params: WorstCaseParams) -> Steps[None]:
    judge, watch = campaign.judge, Watch(campaign)
    if not len(judge.seeds) or judge.budget.epsilon == 0:
        return
    rounds = ROUNDS[params.effort]
    white_box = "gradients" in judge.model.info.capabilities
    aimed = torch.zeros_like(campaign.reached)
    total = sum(s.cost for r in rounds for s in (*r.gradients, *r.squares, *r.more_squares))
    spent = 0.0

    def run(stages: Iterable[Stage], wanted: bool) -> Steps[None]:
        nonlocal spent
        for stage in stages:
            before, spent = spent, spent + stage.cost
            if wanted and len(campaign.standing()):
                work = campaign.credited(stage.name, stage.run(campaign, aimed))
                yield from between(before / total, spent / total, work)

    yield from watch.check_outputs(_PASSES)
    if white_box:
        yield from watch.check_gradients()
    for number, this in enumerate(rounds):
        yield from run(this.gradients, white_box)
        if white_box and number == 0:
            yield from watch.check_without_limit()
        for squares in (this.squares, this.more_squares):
            tried = campaign.standing()
            called_for = watch.gradients_mislead or not white_box
            yield from run(squares, white_box if squares is this.squares else called_for)
            if white_box:
                watch.check_black_box(tried)
    watch.conclude()


def describe(job: Job, params: WorstCaseParams) -> Result:
    result, images = attack.describe(job, params), job.stage(attack.STAGE)
    if images is None:
        return result
    summary, blocks = joint.account(images)
    white_box = "gradients" in job.info.capabilities
    summary["masked_gradients"] = [sign.key for sign in SIGNS if images[sign.column].any()]
    summary["used_gradients"] = white_box
    summary["unresolved"] = doubts = _doubts(images, white_box)
    checks = [*(Note(text, "warning") for text in doubts), *_checks(images, white_box)]
    return Result(result.summary | summary, (*result.blocks, *checks, *blocks), result.sets)


def _doubts(images: ImageSet, white_box: bool) -> list[str]:
    """Why the robust accuracy may be far too high."""
    if not white_box:
        return [
            "The model gives no gradients, so only Square could attack it. An attacker who has "
            "gradients may break more images."
        ]
    if count := int((images["in_doubt"] & ~images["success"]).sum()):
        return [
            "The model's gradients mislead attacks in a way that could not be overcome. An attack "
            f"made for this model may break more of the images that stood ({count:,} are in doubt)."
        ]
    return []


def _checks(images: ImageSet, white_box: bool) -> list[Block]:
    rows = tuple(
        (Cell(sign.seen), Cell(f"{count:,}", where(**{sign.column: True})), Cell(sign.remedy))
        for sign in SIGNS
        if (count := int(images[sign.column].sum()))
    )
    blocks: list[Block] = []
    if white_box and not rows and (images["distance"] > 0).any():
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


register(
    Method(
        name="worst-case",
        title="Worst case",
        step=Step.ATTACK,
        about="Several attacks in turn, which check themselves and adapt to the model. Use it for "
        "a figure that you must defend.",
        params=WorstCaseParams,
        work=partial(joint.run_jointly, worst_case, "Worst case"),
        describe=describe,
        on_one_image=True,
        rank=5,
    )
)
