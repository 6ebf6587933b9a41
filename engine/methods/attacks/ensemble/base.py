"""What the ensembles of attacks share: their job, their progress and the credit for each image."""

import math
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
import torch

from fissure.engine.core.devices import is_gpu
from fissure.engine.core.progress import Steps, Work
from fissure.engine.data.imageset import ImageSet
from fissure.engine.jobs.context import Batch, Findings, Job
from fissure.engine.jobs.method import Method, Step, register
from fissure.engine.methods.attacks.base import STAGE, AttackParams, Report, describe
from fissure.engine.methods.attacks.ensemble.state import AttackState
from fissure.engine.methods.attacks.gradient_masking.detect import (
    GradientMasking,
    check_masking,
)
from fissure.engine.methods.attacks.judge import Judge
from fissure.engine.methods.attacks.timing import StepCounter, trial_seconds
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.info import Capability
from fissure.engine.results.blocks import Cell, Result, Table, where
from fissure.engine.results.columns import declare_column

Attacks = Callable[[AttackState, Any, GradientMasking], Steps[None]]

# A shard pools several batches, so that its survivors still fill one and can be ranked.
_POOLED_BATCHES, _LARGEST_POOL = 4, 512
_GPU_POOL_VALUES, _LARGEST_GPU_POOL = 2**25, 4096

declare_column("broken_by", "Broken by", "The attack that fooled the model on this image.")


class AttackSequence:
    """Runs attacks in turn. Costs are in passes with a gradient, for one surviving image."""

    def __init__(self, state: AttackState, planned: float) -> None:
        self.state = state
        self._to_come = planned
        self._counter = StepCounter()

    def run(self, name: str, cost: float, work: Steps[None], planned: bool = True) -> Steps[None]:
        state, judge = self.state, self.state.judge
        rows = state.standing()
        if not len(rows):
            return
        if planned:
            self._to_come = max(self._to_come - cost, 0)
        had_crossed, done = judge.goal_met(judge.logits[rows], rows), 0.0
        retired = state.sieve.retired
        with closing(work):
            for fraction in work:
                if fraction is None:
                    yield None
                    continue
                left = max(len(rows) - (state.sieve.retired - retired), 1)
                to_come = self._to_come + cost * (1 - fraction)
                yield self._counter.after(left * cost * (fraction - done), left * to_come)
                done = fraction
        crossed = judge.goal_met(judge.logits[rows], rows) & ~had_crossed
        state.broken_by[rows[crossed].cpu().numpy()] = name


def register_ensemble(
    name: str,
    title: str,
    about: str,
    params: type[AttackParams],
    attacks: Attacks,
    report: Report,
    *,
    needs: tuple[Capability, ...] = (),
    paper: str = "",
    rank: int,
) -> None:
    def work(job: Job, settings: Any) -> Work[None]:
        masking = yield from check_masking(job, STAGE)
        yield from job.per_image(
            STAGE,
            job.seeds,
            partial(attack_shard, attacks, job.quick_model, settings, masking),
            name=f"{settings.title}, {settings.threat_model}",
            shard_size=_pool_size(job.model),
            pooled=True,
        )

    def estimate(job: Job, settings: AttackParams) -> float:
        settings = settings.settled(job.info)
        return trial_seconds(
            job, partial(attack_shard, attacks, job.quick_model, settings, GradientMasking())
        )

    register(
        Method(
            name=name,
            title=title,
            step=Step.ATTACK,
            about=about,
            params=params,
            work=work,
            describe=partial(describe, report=partial(_with_broken_by, report), ensemble=True),
            estimate=estimate,
            needs=needs,
            paper=paper,
            on_one_image=True,
            rank=rank,
        )
    )


def _pool_size(model: Classifier) -> int:
    """Images are ranked within a pool, so its size must not follow the free memory."""
    pool = max(min(_POOLED_BATCHES * model.pool_unit, _LARGEST_POOL), model.pool_unit)
    if not is_gpu(model.device):
        return pool
    fitting = _GPU_POOL_VALUES // math.prod(model.info.input_shape)
    return max(pool, min(fitting, _LARGEST_GPU_POOL))


@torch.enable_grad()
def attack_shard(
    attacks: Attacks,
    model: Classifier,
    params: AttackParams,
    masking: GradientMasking,
    batch: Batch,
) -> Steps[Findings]:
    """Calls `attacks` even where there is nothing to attack, so that it can add its columns."""
    judge = Judge(
        model, batch.images, batch.labels, params.threat_model, params.target, batch.draws
    )
    state = AttackState(judge)
    yield from attacks(state, params, masking)
    yield from state.submit_closest()
    findings = judge.findings()
    broken = ((findings["clean_prediction"] == judge.labels) & findings["success"]).tolist()
    # A last attempt may cross the boundary only when it is rounded, or on fresh random passes.
    credit = np.where(state.broken_by == "", "Last attempt", state.broken_by)
    return {**findings, "broken_by": np.where(broken, credit, "").astype(str)}


def _with_broken_by(report: Report, job: Job, params: Any, images: ImageSet) -> Result:
    result = report(job, params, images)
    broken = dict(Counter(filter(None, images["broken_by"].tolist())).most_common())
    rows = tuple(
        (Cell(name), Cell(f"{count:,}", where(broken_by=name))) for name, count in broken.items()
    )
    caption = "Each attack was given only images that the earlier ones had not broken."
    tables = [Table("What broke the images", caption, ("Attack", "Images"), rows)] if rows else []
    return Result(result.summary | {"broken_by": broken}, (*result.blocks, *tables))
