"""Runs either search: it takes the seeds in batches, confirms each target, and stores it."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from fissure.engine.core.oom import BatchLimit
from fissure.engine.core.progress import Phases, Progress, Steps, Work, finish, within
from fissure.engine.core.records import Record
from fissure.engine.data.imageset import ImageSet
from fissure.engine.jobs.context import Job
from fissure.engine.jobs.method import Method, Step, register
from fissure.engine.methods.attacks.timing import trial_seconds
from fissure.engine.methods.generation.kuk.confirm import Confirmation
from fissure.engine.methods.generation.kuk.live_charts import SearchHistory, SearchState
from fissure.engine.methods.generation.kuk.params import KukParams
from fissure.engine.methods.generation.kuk.report import (
    BEGAN,
    CASES,
    DROPOUTS,
    HISTORY,
    MISSED,
    deadline,
    describe,
)
from fissure.engine.methods.generation.kuk.targets import PATTERNS, Targets
from fissure.engine.methods.generation.seeds import choose_seeds, searched_seeds
from fissure.engine.methods.uncertainty.mc_dropout import (
    DropoutConfig,
    DropoutSampler,
    choose_dropout,
    last_block_share,
)
from fissure.engine.methods.uncertainty.method import PAPER
from fissure.engine.results.columns import Columns, join_columns

_SEARCHING = 0.95  # the share of a batch's work that comes before the last measurement
_LEAST_SHARE = 1e-3

OnRound = Callable[[SearchState], None]


@dataclass(frozen=True, kw_only=True)
class KukSearch:
    """What sets one of the two searches apart."""

    title: str
    run: Callable[[Confirmation, Any, OnRound], Steps[None]]
    batch_share: Callable[[Any], int]  # one target takes the room of this many images in a batch
    usual_passes: Callable[[Any], int]  # what one target costs, roughly, in dropout passes
    usual_runs: Callable[[Any], int]  # and in runs of the backbone
    round_name: str


def register_search(search: KukSearch, **declaration: Any) -> None:
    """`declaration` holds the rest of the Method: its name, about, params, needs and so on."""
    register(
        Method(
            title=search.title,
            step=Step.GENERATE,
            work=partial(_work, search),
            describe=partial(describe, search.round_name),
            sized=KukParams.sized,
            estimate=partial(_estimate, search),
            paper=PAPER,
            on_one_image=True,
            **declaration,
        )
    )


def _estimate(search: KukSearch, job: Job, params: KukParams) -> float:
    """A pass takes as long at any rate, so none is calibrated."""
    sampler = DropoutSampler(job.model, finish(choose_dropout(job, params.placement, rate=0.5)))
    passes = len(params.patterns) * (search.usual_passes(params) + 2 * params.confirming_passes)
    if params.placement == "last-block":
        runs = len(params.patterns) * search.usual_runs(params)
        passes += round(runs / max(last_block_share(job.model), _LEAST_SHARE))
    seconds = trial_seconds(
        job,
        lambda batch: sampler.measure(batch.images, passes, batch.draws),
        job.seeds.head(params.most_seeds or None),
    )
    return seconds if params.seconds is None else min(seconds, params.seconds)


def _work(search: KukSearch, job: Job, params: KukParams) -> Work[None]:
    phases = Phases({"seeds": 1, "dropout": 3, "search": 96})
    yield from phases.run("seeds", choose_seeds(job, params.most_seeds, params.seed_choice))
    dropouts = job.kept_as(DROPOUTS, DropoutConfig)
    if dropouts is None:
        choosing = choose_dropout(job, params.placement, params.rate, params.target_vro)
        dropouts = yield from phases.run("dropout", choosing)
        job.keep(BEGAN, Record(job.run.seconds))
        job.keep(DROPOUTS, Record(dropouts))
    searching = _SearchRun(search, job, params, DropoutSampler(job.model, dropouts)).run()
    yield from phases.run("search", searching, "Searching")


class _SearchRun:
    def __init__(
        self, search: KukSearch, job: Job, params: KukParams, sampler: DropoutSampler
    ) -> None:
        self._search, self._job, self._params, self._sampler = search, job, params, sampler
        self._targets = BatchLimit(max(job.model.pool_unit // search.batch_share(params), 1))
        self._deadline = deadline(job, params)

    @property
    def _out_of_time(self) -> bool:
        return self._job.run.seconds >= self._deadline

    def run(self) -> Work[None]:
        job, seeds = self._job, searched_seeds(self._job)
        size = max(self._targets.size // len(self._params.patterns), 1)
        size = min(size, job.run.largest_shard or size)
        for start in range(job.kept_as(CASES, int) or 0, len(seeds), size):
            if self._out_of_time:
                return
            shard = seeds.take(slice(start, start + size))
            end = start + len(shard)
            findings = yield from within(
                self._shard(shard, start), start / len(seeds), end / len(seeds)
            )
            self._store(shard, findings, end)
            yield Progress(end / len(seeds))

    def _shard(self, shard: ImageSet, start: int) -> Work[Columns]:
        """One row for each pattern of each seed that the model gets right."""
        job, params = self._job, self._params
        images, labels = job.tensors(shard)
        right = (job.model.logits(images).argmax(1) == labels).nonzero()[:, 0]
        if not len(right):
            return {"row": np.empty(0, int), "confirmed": np.empty(0, bool)}
        rows = right.repeat_interleave(len(params.patterns))
        patterns = rows.new_tensor([PATTERNS.index(name) for name in params.patterns] * len(right))

        def search(part: slice) -> Work[Columns]:
            seeds = rows[part]
            targets = Targets.of(images[seeds], labels[seeds], patterns[part], params.threat_model)
            keys = zip((start + seeds).tolist(), patterns[part].tolist(), strict=True)
            streams = [partial(job.random, "target", *key) for key in keys]
            numbers = range(start * len(PATTERNS), (start + len(shard)) * len(PATTERNS))
            draws = job.draws(numbers, "search")[seeds * len(PATTERNS) + patterns[part]]
            confirmation = Confirmation(self._sampler, targets, params, draws, streams)
            searching = self._search_targets(confirmation)
            found = yield from within(searching, part.start / len(rows), part.stop / len(rows))
            return found | {"row": seeds.cpu().numpy()}

        return join_columns((yield from self._targets.each(len(rows), search)))

    def _search_targets(self, confirmation: Confirmation) -> Steps[Columns]:
        history = SearchHistory(confirmation.targets)

        def watch(state: SearchState) -> None:
            history.add(state)
            self._job.show(HISTORY, history)

        if self._params.threat_model.epsilon > 0:
            with closing(self._search.run(confirmation, self._params, watch)) as steps:
                for fraction in steps:
                    yield fraction and fraction * _SEARCHING
                    if self._out_of_time:
                        break
        return (yield from confirmation.findings(self._job.model))

    def _store(self, shard: ImageSet, findings: Columns, done: int) -> None:
        """Each stage notes how far it has got, so a crash between the two repeats nothing."""
        job, confirmed = self._job, findings["confirmed"]
        history = {HISTORY: job.live[HISTORY].record()} if HISTORY in job.live else {}
        names = {
            MISSED: "Missed targets",
            CASES: f"{self._search.title}, {self._params.threat_model}",
        }
        for stage, rows in ((MISSED, ~confirmed), (CASES, confirmed)):
            if (job.kept_as(stage, int) or 0) < done:
                part = {column: values[rows] for column, values in findings.items()}
                keep = {stage: Record(done), **history}
                job.append(stage, shard, part, name=names[stage], keep=keep)
