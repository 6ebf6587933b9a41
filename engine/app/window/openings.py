"""Sees to it that the window opens each result with a sentence, those of older projects too."""

from contextlib import suppress
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from fissure.engine.core.errors import UserError
from fissure.engine.jobs import runner
from fissure.engine.jobs.method import Method
from fissure.engine.jobs.run_info import RunInfo
from fissure.engine.project.project import Project
from fissure.engine.project.store import LostRecord
from fissure.engine.results.blocks import Gist, NextStep, Result, Verdict

_described: WeakKeyDictionary[Project, dict[str, Result]] = WeakKeyDictionary()


def opened_result(project: Project, run: RunInfo, method: Method | None) -> Result:
    """A finished run that was stored without an opening is described afresh. Nothing is stored."""
    result = project.result(run.id)
    if method and run.complete and not any(isinstance(b, Gist | Verdict) for b in result.blocks):
        known = _described.setdefault(project, {})
        if run.id not in known:
            with suppress(UserError, LostRecord):  # a damaged run keeps the figures that it had
                known[run.id] = runner.as_it_stands(project, run.id)
        result = known.get(run.id, result)
    if method and method.is_baseline:  # it stands in Set up, which has its own way on
        return replace(
            result, blocks=tuple(b for b in result.blocks if not isinstance(b, NextStep))
        )
    return result
