"""Starts, drives and resumes runs. The window, the command line and the API all come here."""

import dataclasses
import itertools
import platform
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from datetime import UTC, datetime
from functools import partial

import numpy as np
import torch
from msgspec.structs import replace

from fissure.engine.core.devices import CPU, device_fault, device_name, taking_turns, turn_on
from fissure.engine.core.errors import UserError, first_line
from fissure.engine.core.oom import shrinking
from fissure.engine.core.precision import use_full_precision
from fissure.engine.core.progress import Progress, Work, within
from fissure.engine.core.records import Record
from fissure.engine.core.version import VERSION
from fissure.engine.data.edits import Edits
from fissure.engine.jobs.context import Job
from fissure.engine.jobs.method import Method, method_named
from fissure.engine.jobs.params import Params, build
from fissure.engine.jobs.run_info import Inputs, RunInfo, run_key
from fissure.engine.jobs.workspace import Workspace
from fissure.engine.models.probe import model_fault
from fissure.engine.results.blocks import Block, Gist, Note, Result, with_one_opening

_LEAST_REFRESH_GAP = 0.4  # seconds between live results; longer if describing is slow


def start(
    workspace: Workspace,
    name: str,
    settings: Mapping[str, object],
    inputs: Inputs,
    seed: int = 0,
    link: tuple[str, str] | None = None,
    largest_shard: int | None = None,
    edits: dict[str, Edits] | None = None,
    numbers_its_parts: bool = False,
    kept: Mapping[str, Record] | None = None,  # in place of what the method's `begin` would make
) -> str:
    """Check and record a new run. `link` is a parent run, and its name for this child.

    Unless `edits` are given, it sees those that its parent sees, or else the project's.
    """
    if edits is None:
        edits = workspace.run_info(link[0]).edits if link else workspace.all_edits()
    parent = link[0] if link else None
    is_numbered_part = bool(parent and workspace.run_info(parent).numbers_its_parts)
    method = method_named(name)
    params, inputs = checked(workspace, method, settings, _with_sampling(inputs, seed))
    asked, settled = dataclasses.asdict(build(method.params, settings)), dataclasses.asdict(params)
    run = RunInfo(
        id="unrecorded",
        method=name,
        params=settled,
        asked={key: value for key, value in asked.items() if value != settled[key]},
        seed=seed,
        inputs=inputs,
        parent=parent,
        numbers_its_parts=numbers_its_parts or is_numbered_part,
        largest_shard=largest_shard,
        fair_training=True,
        edits=edits,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        versions={
            "fissure": VERSION,
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "numpy": np.__version__,
        },
    )
    unrecorded = Job(workspace, run, CPU)
    if edits and inputs.model and not all(len(unrecorded.image_set(s)) for s in inputs.sets):
        raise UserError(
            "One of the chosen sets was made only from images that have since been edited.",
            "Make that set again, or choose another.",
        )
    if method.check:
        method.check(unrecorded, params)
    kept = kept or (method.begin(unrecorded, params) if method.begin else {})
    run = replace(
        run, id=_part_id(workspace, parent) if is_numbered_part else workspace.new_id("runs")
    )
    records = {run_key(run.id, "info"): Record(run)}
    records |= {run_key(run.id, "kept", name): record for name, record in kept.items()}
    if link:
        records[run_key(link[0], "kept", f"child-{link[1]}")] = Record(run.id)
    workspace.records.commit(records)
    return run.id


def _part_id(workspace: Workspace, parent: str | None) -> str:
    used = {key.split("/")[1] for key in workspace.records.under("runs")}
    return next(id for number in itertools.count(1) if (id := f"{parent}.{number}") not in used)


def _with_sampling(inputs: Inputs, seed: int) -> Inputs:
    """Fill in `shuffle`: a limit means the first images, and the seed draws any other part."""
    if inputs.sample and inputs.limit:
        raise UserError(
            "A limit takes the first images, and a sample takes random ones.",
            "Give one of the two.",
        )
    if inputs.sample:
        return replace(inputs, sample=None, limit=inputs.sample, shuffle=seed)
    return inputs if inputs.limit or inputs.shuffle is not None else replace(inputs, shuffle=seed)


def checked(
    workspace: Workspace, method: Method, settings: Mapping[str, object], inputs: Inputs
) -> tuple[Params, Inputs]:
    params = build(method.params, settings)
    if not method.takes_model:
        inputs = replace(inputs, model=None)
    model = workspace.model_on(inputs.model, inputs.data) if inputs.model else None
    if obstacle := method.obstacle(inputs, model):
        raise obstacle
    for ref in inputs.sets:
        if inputs.model and not len(workspace.image_set(ref, inputs.model)):
            raise UserError("One of the chosen image sets is empty.", "Choose another.")
    if inputs.model and method.sized:
        params = method.sized(params, workspace.load_model(inputs.model))
    return params.settled(model) if model else params, inputs


def estimate(
    workspace: Workspace,
    method: str,
    settings: Mapping[str, object],
    inputs: Inputs,
    device: torch.device,
) -> float | None:
    """The seconds that a run would take, if its method can tell. Nothing is stored."""
    chosen = method_named(method)
    params, inputs = checked(workspace, chosen, settings, _with_sampling(inputs, 0))
    if chosen.estimate is None:
        return None
    run = RunInfo(
        id="estimate",
        method=method,
        params=dataclasses.asdict(params),
        seed=0,
        inputs=inputs,
        edits=workspace.all_edits(),
    )
    with turn_on(device):
        device = CPU if _gpu_fault(workspace, inputs, device) else device
        return chosen.estimate(Job(workspace, run, device), params)


def _gpu_fault(workspace: Workspace, inputs: Inputs, device: torch.device) -> str:
    """Why a run on these inputs cannot use `device`; empty if it can."""
    if device.type == "cpu":
        return ""
    models = (workspace.load_model(model) for model in (inputs.model, *inputs.others) if model)
    faults = (model_fault(model, device) for model in models)
    return device_fault(device) or next(filter(None, faults), "")


def execute(
    workspace: Workspace, run_id: str, device: torch.device, refresh_gap: float = _LEAST_REFRESH_GAP
) -> Work[Result]:
    """Do what is left of a run. Closing the generator stops it, and keeps what is done."""
    attempt = partial(_attempt, workspace, run_id, device, refresh_gap)
    if workspace.run_info(run_id).parent:
        return (yield from attempt())
    return (yield from taking_turns(shrinking(attempt), device))


def _attempt(
    workspace: Workspace, run_id: str, device: torch.device, refresh_gap: float
) -> Work[Result]:
    run = workspace.run_info(run_id)
    if run.complete:
        return workspace.result(run_id)
    if workspace.cluster and run.parent is None:
        workspace.cluster.devices.clear()
    method = method_named(run.method)
    params = build(method.params, run.params)
    use_full_precision()
    fault = _gpu_fault(workspace, run.inputs, device)
    device = CPU if fault else device
    run = replace(run, state="unfinished", error="", device=device_name(device), gpu_fault=fault)
    job = Job(workspace, run, device)
    next_refresh = 0.0
    try:
        with closing(_work(job, method, params)) as work:
            while (progress := _timed_step(job, work)) is not None:
                began = time.monotonic()
                refresh = job.changed and run.parent is None and began >= next_refresh
                if refresh:
                    _store(job, method, params, live=True)
                    next_refresh = began + max(refresh_gap, 10 * (time.monotonic() - began))
                yield Progress(progress.fraction, progress.note, refresh)
    except BaseException as error:
        if isinstance(error, Exception):
            message = str(error) if isinstance(error, UserError) else first_line(error)
            job.run = replace(job.run, state="failed", error=message)
        # The first error is the one to report, and the shards are safe without this.
        with suppress(Exception):
            _store(job, method, params)
        raise
    job.run = replace(job.run, state="complete")
    return _store(job, method, params)


def _work(job: Job, method: Method, params: Params) -> Work[None]:
    """Intervals go by duplicate group, so the images that it starts from are searched first."""
    inputs = job.inputs
    data = inputs.train_data if inputs.seeds == "training" else inputs.data
    if data and not job.on_one_image:
        yield from within(job.workspace.find_duplicates(data), 0, 0)
    yield from method.work(job, params)


def _timed_step(job: Job, work: Work[None]) -> Progress | None:
    began = time.perf_counter()
    try:
        return next(work, None)
    finally:
        job.run = replace(job.run, seconds=job.run.seconds + time.perf_counter() - began)


def _store(job: Job, method: Method, params: Params, *, live: bool = False) -> Result:
    if not live:
        job.live.clear()
    if (cluster := job.workspace.cluster) and cluster.devices:
        job.run = replace(job.run, device=f"a cluster ({', '.join(sorted(cluster.devices))})")
    result = _described(job, method, params)
    job.workspace.records.commit(
        {job.key("info"): Record(job.run), job.key("result"): Record(result)}
    )
    job.changed = False
    return result


def describe(job: Job) -> Result:
    """The result of a job as it stands."""
    method = method_named(job.run.method)
    return _described(job, method, build(method.params, job.run.params))


def _described(job: Job, method: Method, params: Params) -> Result:
    result = _with_edits(job, method.describe(job, params))
    blocks = _without_labels(job, method, with_one_opening(result.blocks))
    if job.run.gpu_fault and not job.run.parent:
        text = f"The CPU was used in place of the GPU, because {job.run.gpu_fault}."
        blocks = (*blocks, Note(f"{text} That is slower, but the results are as sound."))
    return replace(result, blocks=blocks)


def _without_labels(job: Job, method: Method, blocks: tuple[Block, ...]) -> tuple[Block, ...]:
    """An opening sentence is often all that is read, so it says itself what "right" means."""
    data = job.inputs.data if job.inputs.seeds != "training" else None
    if method.explains_missing_labels or job.run.parent or not data or job.data.labelled:
        return blocks
    aside = " (the images have no labels, so the model's own answers count as right)."
    return tuple(
        replace(one, text=one.text.removesuffix(".") + aside) if isinstance(one, Gist) else one
        for one in blocks
    )


def _with_edits(job: Job, result: Result) -> Result:
    """No figure on edited images goes without saying so. A method may say it in its own way."""
    if not job.edits or job.run.parent or "edits" in result.summary:
        return result
    note = Note(f"{job.edits.sentence()} These figures are for the images as edited.")
    summary = result.summary | {"edits": job.edits.summary()}
    return replace(result, summary=summary, blocks=(*result.blocks, note))


def as_it_stands(workspace: Workspace, run_id: str) -> Result:
    """Describe a run afresh, storing nothing."""
    return describe(Job(workspace, workspace.run_info(run_id), CPU))


def refresh(workspace: Workspace, run_id: str) -> Result:
    """Describe a run again and store that, as is needed after a case has been marked."""
    result = as_it_stands(workspace, run_id)
    workspace.records.commit({run_key(run_id, "result"): Record(result)})
    return result


def narrow(workspace: Workspace, run_id: str, count: int) -> None:
    """Make an unfinished run one on only the first so many of its rows."""
    run = workspace.run_info(run_id)
    assert run.inputs.rows is not None and not run.complete
    inputs = replace(run.inputs, rows=run.inputs.rows[:count], limit=count)
    workspace.records.commit({run_key(run_id, "info"): Record(replace(run, inputs=inputs))})
