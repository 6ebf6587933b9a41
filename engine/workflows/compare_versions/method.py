"""The `compare-versions` method repeats an audit on another model, and pairs the two."""

from dataclasses import dataclass, replace
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Struct

from fissure.engine.core.errors import UserError
from fissure.engine.core.progress import Phases, Steps, Work
from fissure.engine.core.records import Record, to_json
from fissure.engine.core.version import VERSION
from fissure.engine.data.imageset import ImageSet
from fissure.engine.jobs.children import RunView, child, estimate_child, finished_runs, run_child
from fissure.engine.jobs.context import Batch, Findings, Job
from fissure.engine.jobs.method import Method, Step, Takes, register
from fissure.engine.jobs.params import About, Params
from fissure.engine.jobs.run_info import Inputs, RunInfo
from fissure.engine.methods import accuracy
from fissure.engine.methods.corruptions.scoring import Scorer, with_cells, with_keys
from fissure.engine.methods.corruptions.state import Answers, Cell, answers_of
from fissure.engine.methods.slices.state import found_slices, members
from fissure.engine.models.parts import is_costly
from fissure.engine.workflows.audit.schedule import CLEAN, CONDITIONS, SLICES
from fissure.engine.workflows.compare_versions import state
from fissure.engine.workflows.compare_versions.report import describe
from fissure.engine.workflows.compare_versions.state import Version, Versions, WeakGroup

_MOST_PICTURES = 6  # of each kind of damage, for mended and for regressed


@dataclass(frozen=True, kw_only=True)
class CompareVersionsParams(Params):
    audit: Annotated[
        str | None,
        About(
            "Audit to repeat",
            "The number of the run whose settings both versions are judged by. Auto is the latest "
            "audit of the earlier version, or else of the new one, or else the usual audit.",
            advanced=True,
        ),
    ] = None


class _Plan(Struct, frozen=True):
    """The audit that both get. It is chosen at the start, so a later one cannot change it."""

    settings: dict[str, Any]
    inputs: Inputs
    seed: int

    def on(self, model: str) -> Inputs:
        return msgspec.structs.replace(self.inputs, model=model)


def _first_import(job: Job, model: str) -> int:
    while earlier := job.model_info(model).replaces:  # the same weights, with other settings
        model = earlier
    return int(model)


def _earlier_and_new(job: Job) -> list[str]:
    """In the order in which they came into the project."""
    models = (str(job.inputs.model), *job.inputs.others)
    return sorted(models, key=lambda model: (_first_import(job, model), int(model)))


def _audits(job: Job) -> list[RunInfo]:
    runs = finished_runs(job)
    return [run for run in runs if run.method == "audit" and run.inputs.data == job.inputs.data]


def _to_repeat(job: Job, params: CompareVersionsParams) -> RunInfo | None:
    audits = _audits(job)
    if params.audit is None:
        audits.sort(key=lambda run: not run.parent)  # the user's own go before parts of runs
        latest = {_first_import(job, str(run.inputs.model)): run for run in audits}
        own = (latest.get(_first_import(job, model)) for model in _earlier_and_new(job))
        return next(filter(None, own), None)
    if named := next((run for run in audits if run.id == params.audit), None):
        return named
    raise UserError(
        f"Run {params.audit} is not a finished audit of {job.data.name}.",
        "Name one that is, or leave the choice to Fissure.",
    )


def _plan(job: Job, params: CompareVersionsParams) -> _Plan:
    own, repeated = msgspec.structs.replace(job.inputs, others=()), _to_repeat(job, params)
    if repeated is None:
        return _Plan({}, own, job.run.seed)
    same = msgspec.structs.replace(repeated.inputs, train_data=own.train_data)
    return _Plan(repeated.params, own if own.narrowed else same, repeated.seed)


def check(job: Job, params: CompareVersionsParams) -> None:
    if job.inputs.others[0] == job.inputs.model:
        raise UserError(f"{job.info.name} would be compared with itself.", "Choose another model.")
    if not job.data.labelled:
        raise UserError(
            f"{job.data.name} has no labels, so neither version could be shown to be better.",
            "Compare them on labelled images.",
        )


def _made_before(job: Job, plan: _Plan, model: str) -> RunInfo | None:
    def in_effect(settings: dict[str, Any]) -> dict[str, Any]:
        """Harden spells out whether its audit stops early, where an audit itself leaves it open."""
        if settings.get("stop_early") is None:
            return settings | {"stop_early": costly}
        return settings

    costly = is_costly(job.load_model(model))
    wanted = to_json([in_effect(plan.settings), plan.on(model), plan.seed, job.run.edits, VERSION])
    for run in _audits(job):
        release = run.versions.get("fissure")
        if to_json([in_effect(run.params), run.inputs, run.seed, run.edits, release]) == wanted:
            return run
    return None


def _audit(job: Job, plan: _Plan, name: str, model: str) -> Work[RunView]:
    if not child(job, name) and (made := _made_before(job, plan, model)):
        return RunView(job, made.id)
    return (yield from run_child(job, name, "audit", plan.settings, plan.on(model), seed=plan.seed))


def estimate(job: Job, params: CompareVersionsParams) -> float:
    plan = _plan(job, params)
    lacking = [model for model in _earlier_and_new(job) if not _made_before(job, plan, model)]
    return sum(estimate_child(job, "audit", plan.settings, plan.on(m)) or 0 for m in lacking)


def work(job: Job, params: CompareVersionsParams) -> Work[None]:
    plan, (first, second) = job.kept_as(state.PLAN, _Plan), _earlier_and_new(job)
    assert plan
    phases = Phases({"earlier": 0 if _made_before(job, plan, first) else 20, "new": 20, "pair": 1})
    earlier = yield from phases.run("earlier", _audit(job, plan, "earlier", first))
    # With the earlier one's settled settings, so that no "auto" is chosen differently.
    plan = msgspec.structs.replace(plan, settings=earlier.run.params)
    new = yield from phases.run("new", _audit(job, plan, "new", second))
    yield from phases.run("pair", _store_damaged(job.on_model(second), earlier, new))
    if not job.has_stage(state.UNCHANGED):
        _store_unchanged(job.on_model(second), earlier, new)


def _scored(audit: RunView) -> ImageSet:
    run = audit.child(CLEAN)
    if run is None or (images := run.stage(accuracy.STAGE)) is None:
        raise UserError(
            "An audit ran out of time before it had scored an image.", "Audit with more time."
        )
    return images


def _store_unchanged(job: Job, earlier: RunView, new: RunView) -> None:
    """Images are paired by source, so the versions may differ in input size and class order."""
    before, after = _scored(earlier), _scored(new)
    _, first, second = np.intersect1d(before.source, after.source, return_indices=True)
    before, after = before.take(first), after.take(second)
    names = np.array(job.model_info(str(earlier.run.inputs.model)).class_names)
    columns = {
        "correct_before": before["correct"],
        "earlier_answer": names[before["prediction"]],
    }
    groups: list[WeakGroup] = []
    for version, audit in (("earlier", earlier), ("new", new)):
        for name, sources in _weak_groups(audit).items():
            inside = np.isin(after.source, sources)
            same = [np.array_equal(inside, columns[group.column]) for group in groups]
            if any(same):
                known = groups[same.index(True)]
                found_in = tuple(dict.fromkeys((*known.found_in, version)))
                groups[same.index(True)] = WeakGroup(known.name, known.column, found_in)
            elif inside.any():
                groups.append(WeakGroup(name, f"weak_group_{len(groups) + 1}", (version,)))
                columns[groups[-1].column] = inside
    versions = Record(Versions(Version.of(earlier), Version.of(new), tuple(groups)))
    job.append(
        state.UNCHANGED, after, columns, name=state.UNCHANGED_NAME, keep={state.VERSIONS: versions}
    )


def _weak_groups(audit: RunView) -> dict[str, np.ndarray]:
    def sources(job: Job) -> dict[str, np.ndarray]:
        return {one.name: members(job, one).source for one in found_slices(job)}

    run = audit.child(SLICES)
    return run.read(sources) if run and run.complete else {}


def _store_damaged(job: Job, earlier: RunView, new: RunView) -> Work[None]:
    """Makes again some of the damaged images on which the versions differ."""
    runs = [audit.child(CONDITIONS) for audit in (earlier, new)]
    before, after = (run.read(answers_of) if run else None for run in runs)
    if not (before and after):
        return
    kinds = [kind for kind in after.plan.kinds if kind in before.plan.kinds]
    cells = [(kind, new.run.params["severity"]) for kind in kinds]
    if differing := [(*one, cell) for cell in cells for one in _differing(before, after, cell)]:
        sources, was_right, cells_of = zip(*differing, strict=True)
        images = with_cells(with_keys(job.imported(None).take(np.array(sources))), cells_of)
        images = replace(images, columns=images.columns | {"correct_before": np.array(was_right)})
        scorer = _PairedScorer(job.quick_model, new.run.seed, job.info.on_grey)
        yield from job.per_image(state.DAMAGED, images, scorer.examples, name=state.DAMAGED_NAME)


def _differing(before: Answers, after: Answers, cell: Cell) -> list[tuple[int, bool]]:
    """Some sources that only one version gets right in the cell, and whether it is the earlier."""
    tried = (answers.source[: answers.count(cell)] for answers in (before, after))
    sources, first, second = np.intersect1d(next(tried), next(tried), return_indices=True)
    was, now = before.right[cell][first], after.right[cell][second]
    return [
        (int(source), was_right)
        for was_right in (False, True)
        for source in sources[(was == was_right) & (now != was_right)][:_MOST_PICTURES]
    ]


class _PairedScorer(Scorer):
    def examples(self, batch: Batch) -> Steps[Findings]:
        found = yield from super().examples(batch)
        return {**found, "correct_before": batch.columns["correct_before"]}


register(
    Method(
        name="compare-versions",
        title="Compare two versions",
        step=Step.AUDIT,
        about="Repeats an audit on a second model, and sets the two side by side: the verdicts, "
        "the classes, the weak groups, and the images that were mended or that regressed.",
        params=CompareVersionsParams,
        work=work,
        describe=describe,
        check=check,
        begin=lambda job, params: {state.PLAN: Record(_plan(job, params))},
        estimate=estimate,
        takes=(Takes.MODEL, Takes.SECOND_MODEL, Takes.EVALUATION),
        usual_limit=None,
        rank=80,
    )
)
