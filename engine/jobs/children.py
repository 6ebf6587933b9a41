"""How one method runs another as its child, and reads what other runs have found."""

import math
from collections.abc import Callable, Mapping
from contextlib import closing
from functools import cached_property
from typing import Self, TypeVar

import msgspec

from fissure.engine.core.progress import Work
from fissure.engine.core.records import Record, read_meta
from fissure.engine.data.imageset import ImageSet
from fissure.engine.jobs import runner
from fissure.engine.jobs.context import Job
from fissure.engine.jobs.run_info import Inputs, RunInfo, SetRef, run_key
from fissure.engine.results.blocks import Result

T = TypeVar("T")


class RunView:
    """A read-only view of another run, as it stands."""

    def __init__(self, job: Job, run_id: str) -> None:
        self._job = Job(job.workspace, job.workspace.run_info(run_id), job.device)

    @property
    def run(self) -> RunInfo:
        return self._job.run

    @property
    def complete(self) -> bool:
        return self.run.complete

    @cached_property
    def result(self) -> Result:
        if self.complete:
            return self._job.workspace.result(self.run.id)
        return runner.describe(self._job)

    def afresh(self) -> Self:
        """With its result described again, so that later marks and today's rules count."""
        self.result = runner.describe(self._job)
        return self

    def summary(self, kind: type[T]) -> T:
        """The keys of its summary that the struct `kind` declares. A missing one is an error."""
        return msgspec.convert(msgspec.to_builtins(self.result.summary), kind)

    @property
    def outputs(self) -> list[SetRef]:
        """The image sets that it hands on to other methods."""
        return [SetRef(shown.key) for shown in self.result.sets if not shown.reference]

    def kept_as(self, name: str, kind: type[T]) -> T | None:
        return self._job.kept_as(name, kind)

    def stored_set(self, ref: SetRef) -> ImageSet:
        """A set, labelled for the model that worked on it, which may not be the run's own."""
        return self._job.workspace.stage_images(ref)

    def has_stage(self, name: str) -> bool:
        return self._job.has_stage(name)

    def stage(self, name: str) -> ImageSet | None:
        return self._job.stage(name)

    def stage_ref(self, name: str) -> SetRef:
        return self._job.stage_ref(name)

    def child(self, name: str) -> "RunView | None":
        return child(self._job, name)

    def read(self, reader: Callable[[Job], T]) -> T:
        """What a function of the run's own method makes of its stored findings."""
        return reader(self._job)


def run_child(
    job: Job,
    name: str,
    method: str,
    settings: Mapping[str, object],
    inputs: Inputs,
    *,
    largest_shard: int | None = None,
    seed: int | None = None,
) -> Work[RunView]:
    """Run `method` as the part of `job` called `name`, or finish it if it was begun."""
    run_id = job.kept_as(f"child-{name}", str) or runner.start(
        job.workspace,
        method,
        settings,
        inputs,
        seed=job.run.seed if seed is None else seed,
        link=(job.run.id, name),
        largest_shard=largest_shard,
    )
    with closing(runner.execute(job.workspace, run_id, job.device)) as work:
        for progress in work:
            job.changed = True
            yield progress
    job.changed = True
    return RunView(job, run_id)


def run_shared_child(
    job: Job, name: str, method: str, settings: Mapping[str, object], inputs: Inputs, *, key: str
) -> Work[RunView]:
    """As `run_child`, but the children of one parent make only one run for each `key`."""
    assert job.run.parent
    records, offer = job.workspace.records, run_key(job.run.parent, "kept", key)
    if offer in records and not child(job, name):
        job.keep(f"child-{name}", Record(read_meta(records, offer, str)))
    done = yield from run_child(job, name, method, settings, inputs)
    if offer not in records:
        records.commit({offer: Record(done.run.id)})
    return done


def run_unlinked(
    job: Job, method: str, settings: Mapping[str, object], inputs: Inputs
) -> Work[RunView]:
    """Run `method` from its start, with no record in `job`. It is for `Job.on_scratch_model`."""
    run_id = runner.start(
        job.workspace, method, settings, inputs, seed=job.run.seed, edits=job.run.edits
    )
    yield from runner.execute(job.workspace, run_id, job.device, refresh_gap=math.inf)
    return RunView(job, run_id)


def child(job: Job, name: str) -> RunView | None:
    """The child of that name, if it has begun."""
    run_id = job.kept_as(f"child-{name}", str)
    return RunView(job, run_id) if run_id else None


def finished_runs(job: Job) -> list[RunInfo]:
    """All that the project holds, child runs too, oldest first."""
    return [run for run in job.workspace.runs() if run.complete]


def maker(job: Job, set_key: str) -> RunView | None:
    """The run that made an image set; none for imported images."""
    run_id = SetRef(set_key).run
    return RunView(job, run_id) if run_id else None


def estimate_child(
    job: Job, method: str, settings: Mapping[str, object], inputs: Inputs
) -> float | None:
    """The seconds that such a child would take, if its method can tell."""
    return runner.estimate(job.workspace, method, settings, inputs, job.device)
