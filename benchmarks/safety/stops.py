"""Ctrl-C at a random moment of each method, with its usual settings.

The time is the processor's, so that a busy machine does not count against the method.
"""

import random
import signal
import statistics
import time
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.safety import projects
from benchmarks.safety.kills import prepare_every_method, record_run
from benchmarks.safety.processes import Child, Fault, apart, command
from fissure.cli.status import Status
from tests.every_method import METHODS, small_settings

LONGEST = 2.0  # seconds
_MOMENTS = (0.1, 1.5)
_NO_USUAL_VALUE = ("file",)


def _resume(path: Path) -> tuple[int, str, float]:
    return *command("resume", path), time.process_time()


def _shards(path: Path) -> set[str]:
    with projects.opened(path, read_only=True) as project:
        return {key for key in project.records.under("runs") if "/shards/" in key}


def _kept(path: Path, stored: set[str]) -> None:
    assert [file.name for file in path.parent.iterdir()] == [path.name], "it was not saved"
    assert stored <= _shards(path), "what was done is gone"
    projects.finished_runs(path)


def _stop(path: Path, moment: float) -> float | None:
    """The time from Ctrl-C until the project is saved. None if the run had ended before."""
    child = Child(_resume, path)
    while child.cpu_seconds() < moment:
        if child.ends_within(0.01):
            status, said, _ = child.answer()
            if status in (Status.BAD_INPUT, Status.INTERNAL_ERROR):
                raise Fault(said)
            return None
    child.facts.suspend()
    asked, stored = child.cpu_seconds(), apart(_shards, path)
    child.facts.send_signal(signal.SIGINT)
    child.facts.resume()
    status, said, ended = child.answer()
    if status != Status.INTERRUPTED:
        raise Fault(f"Status {status}: {said}")
    if not apart(projects.unfinished_runs, path):  # it stopped the saving, which may be skipped
        return None
    apart(_kept, path, stored)
    return ended - asked


def check(folder: Path, options: Namespace) -> Iterator[str]:
    names = options.only or (["worst-case"] if options.short else METHODS)
    size = {"images": 60 if options.short else 600, "limit": None}
    inputs = apart(partial(prepare_every_method, folder / "p.h5", names, **size))
    chance, times = random.Random(options.seed), {}
    for name in names:
        settings = {k: v for k, v in small_settings(name).items() if k in _NO_USUAL_VALUE}
        moment, taken = 0.3 if options.short else chance.uniform(*_MOMENTS), None
        try:
            while taken is None:
                path = projects.copy_of(folder / "p.h5", folder / "work")
                apart(record_run, path, name, settings, inputs[name])
                taken, moment = _stop(path, moment), moment / 4
        except Fault as fault:
            yield f"{name}: {fault}"
            continue
        times[name] = taken
        if taken > LONGEST and not options.short:
            yield f"{name} took {taken:.1f} s to stop"
    slowest = sorted(times, key=times.__getitem__, reverse=True)[:5]
    print(f"{len(times)} methods stopped, in a median {statistics.median(times.values()):.2f} s")
    print("The slowest:", ", ".join(f"{name} {times[name]:.2f} s" for name in slowest))
