"""The job that every fuzzer runs in: it shares out the budget, judges, and keeps checkpoints."""

import math
import sys
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

from fissure.engine.core.progress import Phases, Progress, Work
from fissure.engine.core.records import Record
from fissure.engine.jobs.context import Job
from fissure.engine.jobs.method import Method, Step, register
from fissure.engine.methods.accuracy import predict
from fissure.engine.methods.attacks.judge import Judge
from fissure.engine.methods.attacks.timing import trial_seconds
from fissure.engine.methods.generation.fuzzers.base import Fuzzer, Turn
from fissure.engine.methods.generation.fuzzers.counters import (
    CHECKPOINT,
    STAGE,
    FuzzCounters,
    HistoryPoint,
)
from fissure.engine.methods.generation.fuzzers.findings import FuzzJudge, UniqueFindings
from fissure.engine.methods.generation.fuzzers.params import FuzzParams
from fissure.engine.methods.generation.fuzzers.report import describe
from fissure.engine.methods.generation.seeds import choose_seeds, searched_seeds
from fissure.engine.results.columns import Columns, join_columns

# When time is short, some seeds get a fair try, where all of them would get a useless one.
_LEAST_SHARE_OF_USUAL_STEPS = 0.2
_LEAST_SECONDS_BETWEEN_CHECKPOINTS = 1.0
_PASSES_PER_SEED = 8  # to begin a search and judge its findings, whatever the steps

FuzzerFactory = Callable[[Job, Any], Fuzzer]


class FuzzRun:
    """Takes the seeds through a fuzzer, one group after another."""

    def __init__(self, job: Job, params: FuzzParams, fuzzer: Fuzzer, title: str) -> None:
        self.job, self.params, self.fuzzer, self.seeds = job, params, fuzzer, searched_seeds(job)
        self.name = f"{title}, {params.rule}"
        self.counters = job.kept_as(CHECKPOINT, FuzzCounters) or FuzzCounters(
            guidance=fuzzer.guidance,
            total=len(self.seeds),
            group_size=fuzzer.group_size,
            began=job.run.seconds,
        )
        self.unstored: list[Columns] = []
        self.next_checkpoint = 0.0

    def run(self) -> Work[None]:
        counters = self.counters
        while counters.rows or (counters.start < counters.total and self._seconds_left > 0):
            if self._begin_group():
                yield from self._search_group()
            else:
                yield self._progress()
            counters.next_group()
        counters.start = counters.total
        self._store({})

    @property
    def _seconds_left(self) -> float:
        return (self.params.seconds or math.inf) - (self.job.run.seconds - self.counters.began)

    def _begin_group(self) -> bool:
        """Begin the next group, or take up the stored one. False if it has no seed."""
        job, counters, resumed = self.job, self.counters, self.counters.rows is not None
        group = self.seeds.take(slice(counters.start, counters.start + counters.group_size))
        images, labels = job.tensors(group)
        if counters.rows is None:
            judge = Judge(job.model, images, labels, self.params.threat_model)
            counters.rows = judge.seeds.tolist()
            counters.reached += len(group)
            counters.seeds += len(counters.rows)
        if not counters.rows:
            return False
        self.judge = FuzzJudge(job.model, images[counters.rows], labels[counters.rows], self.params)
        self.unique = UniqueFindings(len(counters.rows), self.params.findings_per_seed)
        self.fuzzer.begin(self.judge, job.random("begin", counters.start))
        if resumed and (stored := job.kept(CHECKPOINT)):
            self.fuzzer.restore(stored.arrays, "fuzzer-")
            self.unique.restore(stored.arrays, "harvest-")
            return True
        counters.skipped += int((~self.fuzzer.active).sum())
        if self.params.seconds:
            groups_left = math.ceil((counters.total - counters.start) / counters.group_size)
            counters.group_ends = job.run.seconds + self._seconds_left / groups_left
        counters.record(*self.fuzzer.guidance_value())
        return True

    def _search_group(self) -> Work[None]:
        counters, fuzzer = self.counters, self.fuzzer
        yield from self._pause()
        while fuzzer.active.any() and (most := self._steps_left()):
            random = self.job.random("turn", counters.start, counters.steps)
            with closing(fuzzer.turn(most, random)) as steps:
                while True:
                    try:
                        next(steps)
                    except StopIteration as end:
                        self._collect(end.value)
                        break
                    yield from self._pause()
            self.job.show(CHECKPOINT, counters)
            if self.job.run.seconds >= self.next_checkpoint:
                self._checkpoint()
            yield from self._pause()
        fuzzer.finish_group()
        counters.bad_gradients += int(fuzzer.bad_gradient.sum())

    def _pause(self) -> Work[None]:
        """A place to stop that loses no finished turn."""
        try:
            yield self._progress()
        except GeneratorExit:
            self._checkpoint()
            raise

    def _steps_left(self) -> int:
        params, done = self.params, self.counters.steps
        if done and self._seconds_left <= 0:
            return 0
        if params.steps:
            return params.steps - done
        had_a_try = done >= _LEAST_SHARE_OF_USUAL_STEPS * params.usual_steps
        return 0 if had_a_try and self.job.run.seconds >= self.counters.group_ends else sys.maxsize

    def _collect(self, turn: Turn) -> None:
        counters, counts = self.counters, self.unique.counts
        tried, before = counters.now.tried + turn.tried, counts.clone()
        if len(turn.proposals.rows):
            found = self.unique.keep_new(self.judge.confirm(turn.proposals))
            found["bad_gradient"] = self.fuzzer.bad_gradient.cpu().numpy()[found["row"]]
            found["found_after"] = np.full(len(found["row"]), tried)
            found["row"] = counters.start + np.asarray(counters.rows)[found["row"]]
            if len(found["row"]):
                self.unstored.append(found)
        findings = counters.now.findings + int((counts - before).sum())
        broken = counters.now.broken + int(((counts > 0) & (before == 0)).sum())
        counters.steps += turn.steps
        counters.now = HistoryPoint(tried, findings, broken)
        counters.record(*self.fuzzer.guidance_value())

    def _checkpoint(self) -> None:
        began = time.perf_counter()
        self._store(self.fuzzer.saved("fuzzer-") | self.unique.saved("harvest-"))
        clock, cost = self.job.run.seconds, time.perf_counter() - began
        self.next_checkpoint = clock + max(
            _LEAST_SECONDS_BETWEEN_CHECKPOINTS, 30 * cost, clock / 50
        )

    def _store(self, state: dict[str, np.ndarray]) -> None:
        found = join_columns(self.unstored) or {"row": np.empty(0, np.int64), "images": np.empty(0)}
        keep = {CHECKPOINT: Record(self.counters, state)}
        self.job.append(STAGE, self.seeds, found, name=self.name, keep=keep)
        self.unstored = []

    def _progress(self) -> Progress:
        counters, params = self.counters, self.params
        by_time = 1 - self._seconds_left / params.seconds if params.seconds else 0.0
        in_group = min(counters.group_size, counters.total - counters.start)
        steps_done = counters.steps / params.steps if params.steps else 0
        by_seeds = counters.start + in_group * steps_done
        return Progress(max(by_time, by_seeds / counters.total), f"{counters.now.findings:,} found")


def _work(make: FuzzerFactory, title: str, job: Job, params: FuzzParams) -> Work[None]:
    fuzzer = make(job, params)
    phases = Phases({"seeds": 1, "prepare": 1, "search": 98})
    yield from phases.run("seeds", choose_seeds(job, params.most_seeds, params.seed_choice))
    yield from phases.run("prepare", fuzzer.prepare())
    yield Progress(0.02)  # brings the run's clock up to date
    yield from phases.run("search", FuzzRun(job, params, fuzzer, title).run())


def _estimate(make: FuzzerFactory, job: Job, params: FuzzParams) -> float:
    if params.steps is None:
        return params.seconds or 0.0
    passes = params.steps * make(job, params).passes_per_step
    seeds = job.seeds.head(params.most_seeds or None)
    seconds = (passes + _PASSES_PER_SEED) * trial_seconds(job, partial(predict, job.model), seeds)
    return min(seconds, params.seconds or math.inf)


def register_fuzzer(make: FuzzerFactory, *, title: str, **declaration: Any) -> None:
    """`declaration` holds the rest of the Method: its name, about, params, paper and needs."""
    register(
        Method(
            title=title,
            step=Step.GENERATE,
            work=partial(_work, make, title),
            describe=describe,
            sized=FuzzParams.sized,
            estimate=partial(_estimate, make),
            on_one_image=True,
            usual_limit=100,
            **declaration,
        )
    )
