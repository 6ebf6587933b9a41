"""The substitute attack runs FGSM on an imitation of the model, which is only asked for labels.

Papernot, McDaniel, Goodfellow, Jha, Celik and Swami, "Practical Black-Box Attacks against Machine
Learning" (2017, arXiv:1602.02697).
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import Annotated, Self

import torch
from torch import Tensor

from fissure.engine.core.errors import UserError
from fissure.engine.core.progress import Phases, Steps, Work, finish
from fissure.engine.data.imageset import ImageSet
from fissure.engine.jobs.context import Batch, Findings, Job
from fissure.engine.jobs.method import Method, Step, register
from fissure.engine.jobs.params import About
from fissure.engine.methods.attacks.base import describe, run_stage
from fissure.engine.methods.attacks.fgsm import OneStepParams, step_along
from fissure.engine.methods.attacks.gradients import attack_gradient, log_odds
from fissure.engine.methods.attacks.judge import Judge
from fissure.engine.methods.attacks.substitute.training import (
    SubstituteConfig,
    SubstituteNetwork,
    fit,
    held_out,
    stored_state,
    train_substitute,
)
from fissure.engine.methods.attacks.timing import seconds_per_pass, trial_seconds
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.info import ModelInfo
from fissure.engine.results.blocks import Block, Headline, Note, Result, where
from fissure.engine.results.columns import declare_column
from fissure.engine.results.stats import Rate

_TITLE = "Substitute"
_MOST_BYTES = 2**30  # of the images that the substitute learns from
_PHASES = Phases({"training": 9, "attack": 1})
_POOR_AGREEMENT = 0.5
_TRIAL_BATCHES = 6

declare_column(
    "agrees", "Substitute agrees", "Whether it gives the model's answer for the original."
)
declare_column("queries", "Queries", "How many times the model was asked about this image.")


@dataclass(frozen=True, kw_only=True)
class SubstituteParams(OneStepParams):
    held_out: Annotated[
        int,
        About("Starting images", "The most calibration images to start from.", low=1, high=2000),
    ] = 200
    rounds: Annotated[
        int | None,
        About(
            "Rounds", "Each doubles the queries. Auto is 6 for grey images, else 4.", low=1, high=12
        ),
    ] = None
    epochs: Annotated[
        int, About("Epochs", "Of training, in each round.", low=1, high=1000, advanced=True)
    ] = 10
    spread: Annotated[
        float | None,
        About(
            "Spread λ",
            "How far each new query lies from an old one. Auto is 0.1 for grey images, else 0.015.",
            low=1 / 255,
            high=1,
            advanced=True,
        ),
    ] = None

    def settled(self, model: ModelInfo) -> Self:
        grey = model.input_shape[0] == 1
        at_first = self.held_out * math.prod(model.input_shape)
        most = (_MOST_BYTES // at_first).bit_length()
        rounds = self.rounds or max(min(6 if grey else 4, most), 1)
        if rounds > most:
            raise UserError(
                f"The substitute's {self.held_out << (rounds - 1):,} images would take more than "
                "1 GB of memory.",
                "Lower the rounds or the images held out.",
            )
        spread = self.spread or (0.1 if grey else 0.015)
        return replace(super().settled(model), rounds=rounds, spread=spread)

    @property
    def config(self) -> SubstituteConfig:
        assert self.rounds and self.spread
        return SubstituteConfig(
            held_out=self.held_out, rounds=self.rounds, epochs=self.epochs, spread=self.spread
        )


def work(job: Job, params: SubstituteParams) -> Work[None]:
    substitute = None
    if params.threat_model.epsilon > 0:
        training = train_substitute(job, params.config)
        substitute = yield from _PHASES.run("training", training, "Training the substitute")
    attacking = run_stage(job, _TITLE, params, partial(_transfer, job.model, substitute, params))
    yield from _PHASES.run("attack", attacking, "Attacking")


@torch.enable_grad()
def _transfer(
    model: Classifier, substitute: SubstituteNetwork | None, params: SubstituteParams, batch: Batch
) -> Steps[Findings]:
    judge = Judge(model, batch.images, batch.labels, params.threat_model, params.target)
    if substitute is None:
        return judge.findings()
    agrees = substitute(batch.images).argmax(1) == judge.clean_logits.argmax(1)
    if len(judge.seeds):
        yield from step_along(judge, _gradient(judge, substitute), params)
    return {**judge.findings(), "agrees": agrees, "queries": judge.submissions}


def _gradient(judge: Judge, substitute: SubstituteNetwork) -> Tensor:
    rows = judge.seeds
    leaf = judge.clean[rows].requires_grad_()
    return attack_gradient(judge, rows, log_odds(judge, rows, substitute(leaf)), leaf)


def _report(job: Job, params: SubstituteParams, images: ImageSet) -> Result:
    if "agrees" not in images.columns:
        return Result({"queries": 0, "training_queries": 0, "agreement": None})
    agreement = Rate.of(images["agrees"], images.groups)
    training = stored_state(job).queries
    queries = training + int(images["queries"].sum())
    blocks: list[Block] = [
        agreement.headline(
            "Substitute's agreement",
            "How often the substitute gives the model's answer for the unchanged images.",
            where(agrees=True),
        ),
        Headline(
            "Queries",
            f"{queries:,}",
            f"{training:,} of them to train the substitute",
            "How many times the model was asked for a label.",
        ),
    ]
    if agreement.value < _POOR_AGREEMENT:
        text = "The substitute imitates the model poorly, so surviving this attack says little."
        blocks.append(Note(text, "warning"))
    if not job.data.set_aside:
        blocks.append(Note("The images are too few to split: the substitute learnt on these same."))
    summary = {"queries": queries, "training_queries": training, **agreement.summary("agreement")}
    return Result(summary, tuple(blocks))


def estimate(job: Job, params: SubstituteParams) -> float:
    params = params.settled(job.info)
    if params.threat_model.epsilon == 0:
        return trial_seconds(job, partial(_transfer, job.model, None, params))
    config, random = params.config, job.random("trial")
    substitute, images = SubstituteNetwork(job.info, random), held_out(job, config)
    labels = torch.zeros(len(images), dtype=torch.long, device="cpu")
    batches, sizes = fit(substitute, images, labels, _TRIAL_BATCHES, random), list[int]()
    per_batch = finish(seconds_per_pass(lambda: sizes.append(next(batches)), most=_TRIAL_BATCHES))
    training = per_batch / fmean(sizes) * config.image_passes(len(images))
    sample = job.tensors(job.seeds.head(job.model.batch_size))[0]
    per_pass = finish(seconds_per_pass(lambda: job.model.logits(sample).cpu(), most=2))
    querying = per_pass / len(sample) * (len(images) << (config.rounds - 1))
    attacking = trial_seconds(job, partial(_transfer, job.model, substitute, params))
    return training + querying + attacking


register(
    Method(
        name="substitute",
        title=_TITLE,
        step=Step.ATTACK,
        about="Trains an imitation on the model's answers, and attacks that. An outsider's attack.",
        params=SubstituteParams,
        sized=SubstituteParams.sized,
        work=work,
        describe=partial(describe, report=_report, black_box=_TITLE),
        estimate=estimate,
        paper='Papernot, McDaniel, Goodfellow, Jha, Celik and Swami, "Practical Black-Box Attacks '
        'against Machine Learning"',
        rank=60,
    )
)
