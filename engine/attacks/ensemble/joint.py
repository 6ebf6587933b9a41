"""What the two methods that join several attacks share: their job, columns and account."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from fissure.engine.attacks.attack import STAGE, AttackParams
from fissure.engine.attacks.ensemble.campaign import Campaign
from fissure.engine.attacks.judge import Judge
from fissure.engine.columns import declare_column
from fissure.engine.data.imageset import ImageSet
from fissure.engine.job import Batch, Findings, Job
from fissure.engine.models.classifier import Classifier
from fissure.engine.progress import Steps, Work
from fissure.engine.results import Block, Cell, Headline, Table, where
from fissure.engine.stats import percent

Attacks = Callable[[Campaign, Any], Steps[None]]

_POOLED_BATCHES = 2  # in a shard, so that its survivors still fill a batch
_FRESH_PASSES = 20

declare_column("broken_by", "Broken by", "The attack that fooled the model on this image.")
declare_column(
    "fresh_accuracy", "Right on fresh passes", "How often a random model gets the result right."
)


def run_jointly(attacks: Attacks, title: str, job: Job, params: AttackParams) -> Work[None]:
    work = partial(attack_pool, attacks, job.model, params)
    name, size = f"{title}, {params.budget}", _POOLED_BATCHES * job.model.batch_size
    yield from job.per_image(STAGE, job.seeds, work, name=name, shard_size=size)


def attack_pool(
    attacks: Attacks, model: Classifier, params: AttackParams, batch: Batch
) -> Steps[Findings]:
    judge = Judge(model, batch.images, batch.labels, params.budget, params.target)
    campaign = Campaign(judge, batch.random)
    yield from attacks(campaign, params)
    yield from campaign.close()
    findings = judge.findings()
    broken = torch.zeros_like(judge.labels, dtype=torch.bool)
    broken[judge.seeds] = torch.as_tensor(findings["success"], device=broken.device)[judge.seeds]
    credit = np.where(campaign.broken_by == "", "Chance", campaign.broken_by)
    return {
        **findings,
        "broken_by": np.where(broken.cpu().numpy(), credit, "").astype(str),
        "fresh_accuracy": (yield from _fresh_accuracy(campaign)),
    }


def _fresh_accuracy(campaign: Campaign) -> Steps[torch.Tensor]:
    """NaN for a model that is not random."""
    judge = campaign.judge
    right = torch.zeros_like(campaign.closest)
    if campaign.noise is None:
        return right + torch.nan
    campaign.passes = 1
    for _ in range(_FRESH_PASSES):
        right += (yield from campaign.logits(judge.images)).argmax(1) == judge.labels
    return right * (judge.clean_logits.argmax(1) == judge.labels) / _FRESH_PASSES


def account(images: ImageSet) -> tuple[dict[str, Any], list[Block]]:
    """Which attack broke how many images, and how a random model does on average."""
    names, counts = np.unique(images["broken_by"][images["broken_by"] != ""], return_counts=True)
    broken = dict(sorted(zip(names.tolist(), counts.tolist(), strict=True), key=lambda x: -x[1]))
    summary: dict[str, Any] = {"broken_by": broken}
    blocks: list[Block] = []
    fresh = images["fresh_accuracy"]
    if not np.isnan(fresh).all():
        judged = (images["clean_prediction"] == images.labels) & ~images["success"]
        mean = summary["mean_robust_accuracy"] = float(
            np.where(np.isnan(fresh), judged, fresh).mean()
        )
        detail = f"{len(images):,} images, {_FRESH_PASSES} fresh passes each"
        help = "The model is random, so the same attacked image may fool it only some of the time."
        blocks.append(Headline("Mean accuracy under attack", percent(mean), detail, help))
    if broken:
        rows = tuple(
            (Cell(name), Cell(f"{count:,}", where(broken_by=name)))
            for name, count in broken.items()
        )
        caption = "Each attack was given only images that the earlier ones had not broken."
        blocks.append(Table("What broke the images", caption, ("Attack", "Images"), rows))
    return summary, blocks
