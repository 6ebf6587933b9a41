"""Turns a plan and the user's choices into the list of runs to make, and checks every one."""

import itertools
import math
from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, get_args

from msgspec import Struct
from msgspec.structs import replace

from fissure.engine.core.errors import UserError
from fissure.engine.data.info import Role
from fissure.engine.jobs.method import Takes, method_named
from fissure.engine.jobs.params import About, Field, build
from fissure.engine.jobs.run_info import Inputs, SetRef
from fissure.engine.models.info import ModelInfo
from fissure.engine.results.blocks import Condition, Where
from fissure.engine.workflows.plans.choices import (
    Choices,
    as_text,
    most_alike,
    tables_of,
    values_of,
)
from fissure.engine.workflows.plans.format import (
    SUBJECT,
    Plan,
    PlanStep,
    Scalar,
    SetSelection,
    Value,
    Values,
    known,
    located,
    parse,
)

MOST_RUNS = 2000
_SIGNS: dict[str, Any] = {"!=": "≠", "<=": "≤", ">=": "≥"}
_RESERVED = ("paper", "file", *Choices.__dataclass_fields__)
_ANY_MODEL = ModelInfo(name="", architecture="", input_shape=(1, 1, 1), class_names=())


class SetSource(Struct, frozen=True):
    """Images that a task takes from an earlier one."""

    task: int
    set: str | None = None
    where: Where = ()
    skip: int = 0
    first: int | None = None


class PlannedRun(Struct, frozen=True, kw_only=True):
    """One run of a step. Other tasks are named by their numbers; None is the plan's own model."""

    number: int
    step: str
    each: dict[str, Scalar] = {}
    method: str
    settings: Values = {}
    limit: int | None = None
    sample: int | None = None
    seeds: Role = "evaluation"
    seed: int = 0
    model: int | None = None
    others: tuple[int | None, ...] = ()
    sets: tuple[SetSource, ...] = ()
    cost: float = 1.0
    lacks: str = ""  # a step that it needs, and that has no run under these choices

    @property
    def name(self) -> str:
        words = (v if isinstance(v, str) else f"{k} {as_text(v)}" for k, v in self.each.items())
        return f"{self.step} ({', '.join(words)})" if self.each else self.step

    def matches(self, step: str, each: Mapping[str, object]) -> bool:
        return step == self.step and all(self.each.get(k, v) == v for k, v in each.items())


class PlanSchedule(Struct, frozen=True, kw_only=True):
    """A plan as chosen. It is stored with the run, which then resumes without the file."""

    title: str
    about: str
    size: str
    subject: str | None
    subject_title: str
    own: bool  # the model is not the subject, but only like it
    values: Values
    tables: dict[str, str]  # key -> title
    tasks: tuple[PlannedRun, ...]


def read_plan(path: Path) -> Plan:
    """A plan, every size and subject of which is known to be sound."""
    plan = parse(path)
    with located(path.name):
        if clash := next((name for name in plan.values if name in _RESERVED), None):
            raise UserError(f"{clash!r} is a setting of every plan.", "Rename that value.")
        for subject, size in itertools.product(plan.subjects or [None], reversed(plan.size_names)):
            try:
                _tasks(plan, values_of(plan, Choices(size=size), subject), subject, trained=True)
            except UserError as error:
                if len(plan.subjects) < 2 and size == "full":
                    raise
                case = f"{size}, for {subject}" if subject else size
                raise UserError(error.cause, f"{error.fix} (At the size {case}.)") from error
    return plan


def schedule_of(plan: Plan, choices: Choices, model: ModelInfo | None) -> PlanSchedule:
    """The runs to make. Without a model, the first one trains the subject."""
    subject = choices.subject or (most_alike(plan, model.input_shape) if model else None)
    values = values_of(plan, choices, subject)
    lacks_model = model is None and not (subject and plan.subjects[subject].train is not None)
    if lacks_model and (subject or any(Takes.MODEL in _takes(step) for step in _on_subject(plan))):
        name = plan.subjects[subject].title if subject else plan.title
        raise UserError(f"{name} needs a model.", "Add one first (--model).")
    tables = tables_of(plan, choices, subject)
    tasks = _tasks(plan, values, subject, trained=model is None)
    if len(tables) < len(plan.tables):
        tasks = _needed(tasks, {step for key in tables for step in plan.tables[key].steps})
    if not tasks:
        raise UserError("These choices leave no step to run.", "Choose another subject or table.")
    return PlanSchedule(
        title=plan.title,
        about=plan.about,
        size=choices.size,
        subject=subject,
        subject_title=plan.subjects[subject].title if subject else "",
        own=choices.subject is None,
        values=values,
        tables={key: plan.tables[key].title for key in tables},
        tasks=tuple(tasks),
    )


def _on_subject(plan: Plan) -> Iterator[PlanStep]:
    return (step for step in plan.steps.values() if SUBJECT in (step.model, *step.others))


def _takes(step: PlanStep) -> tuple[Takes, ...]:
    return (Takes.MODEL,) if step.method.startswith("$") else method_named(step.method).takes


def _needed(tasks: list[PlannedRun], steps: set[str]) -> list[PlannedRun]:
    wanted: set[int | None] = {task.number for task in tasks if task.step in {*steps, SUBJECT}}
    for task in reversed(tasks):
        if task.number in wanted:
            wanted |= {task.model, *task.others, *(source.task for source in task.sets)}
    return [task for task in tasks if task.number in wanted]


def _tasks(plan: Plan, values: Values, subject: str | None, *, trained: bool) -> list[PlannedRun]:
    steps = dict(plan.steps)
    if trained and subject and (training := plan.subjects[subject].train) is not None:
        steps = {SUBJECT: PlanStep("train", settings=training, cost=5), **steps}
    tasks: list[PlannedRun] = []
    for name, step in steps.items():
        if step.subjects is None or subject in step.subjects:
            with located(f"[subjects.{subject}]" if name == SUBJECT else f"[steps.{name}]"):
                earlier = list(tasks)
                for each in _repeats(step, values, MOST_RUNS - len(tasks)):
                    task = _task(name, step, each, values | each, earlier)
                    tasks.append(replace(task, number=len(tasks)))
    return tasks


def _substituted(given: Any, values: Mapping[str, Value]) -> Any:
    """Put the plan's value in place of each "$name"."""
    if isinstance(given, list):
        parts = (_substituted(part, values) for part in given)
        return [one for part in parts for one in (part if isinstance(part, list) else [part])]
    if isinstance(given, str) and given.startswith("$"):
        return values[known(given[1:], values, "value")]
    return given


def _number(key: str, given: Any, values: Values, least: int, *, optional: bool = False) -> Any:
    about = About(key, "", low=least, high=2**63 if key == "seed" else 10**12)
    kind: Any = "float" if key == "cost" else "int"
    substituted = _substituted(given, values)
    return Field(key, kind, None, about, optional).parse(substituted)


def _repeats(step: PlanStep, values: Values, room: int) -> list[dict[str, Any]]:
    if not Field("when", "bool", default=True, about=About("", "")).parse(
        _substituted(step.when, values)
    ):
        return []
    lists: list[Any] = []
    for key, given in step.each.items():
        over = _substituted(given, values)
        if not isinstance(over, list) and (type(over) is not int or over < 0):
            raise UserError(f"{key} cannot be {over!r}.", "Give a list, or a number of repeats.")
        if isinstance(over, list) and len(set(over)) < len(over):
            raise UserError(f"{key} has a value twice.", "Give each once.")
        lists.append(over if isinstance(over, list) else range(min(over, MOST_RUNS + 1)))
    if math.prod(map(len, lists)) > room:
        raise UserError(f"The plan would make over {MOST_RUNS:,} runs.", "Repeat less.")
    return [dict(zip(step.each, chosen, strict=True)) for chosen in itertools.product(*lists)]


def _task(
    name: str, step: PlanStep, each: Any, values: Values, earlier: list[PlannedRun]
) -> PlannedRun:
    def runs_of(other: str, only: Values | None = None) -> list[int]:
        picked = {key: _substituted(value, values) for key, value in (only or {}).items()}
        for task in (task for task in earlier if task.step == other):
            for key in picked:
                known(key, task.each, f"repeat of {other}")
        return [task.number for task in earlier if task.matches(other, each | picked)]

    def models_of(other: str) -> list[int | None]:
        return [None] if other == SUBJECT else [*runs_of(other)]

    parts = [SetSelection(part) if isinstance(part, str) else part for part in step.sets]
    sets = [_source(n, part, values) for part in parts for n in runs_of(part.step, part.each)]
    models = models_of(step.model)
    if len(models) > 1:
        raise UserError(f"{step.model} makes several models.", "Repeat this step in the same way.")
    task = PlannedRun(
        number=0,
        step=name,
        each=each,
        method=as_text(_substituted(step.method, values)),
        limit=_number("limit", step.limit, values, 1, optional=True),
        sample=_number("sample", step.sample, values, 1, optional=True),
        seeds=Field("seeds", "choice", None, About("", ""), choices=get_args(Role)).parse(
            _substituted(step.seeds, values)
        ),
        seed=_number("seed", step.seed, values, 0),
        model=models[0] if models else None,
        others=tuple(model for other in step.others for model in models_of(other)),
        sets=tuple(sets),
        cost=_number("cost", step.cost, values, 0),
        lacks=step.model if not models else parts[0].step if parts and not sets else "",
    )
    settings = {key: _substituted(value, values) for key, value in _own(step, task.method)}
    settings = {k: as_text(v) if isinstance(v, list) else v for k, v in settings.items()}
    _check_settings(task.method, *itertools.chain(*settings.items()))
    _check_inputs(task, step)
    return replace(task, settings=settings)


def _own(step: PlanStep, method: str) -> Iterator[tuple[str, Any]]:
    """The settings, less those such as "fgsm.scan" that are for another of the step's methods."""
    for given, value in step.settings.items():
        meant_for, _, key = given.rpartition(".")
        if not meant_for or method_named(meant_for).name == method:
            yield key, value


def _source(task: int, part: SetSelection, values: Values) -> SetSource:
    conditions = []
    for column, sign, given in part.where:
        if isinstance(value := _substituted(given, values), list):
            raise UserError(f"{column} cannot be compared with a list.", "Give one value.")
        conditions.append(Condition(column, _SIGNS.get(sign, sign), value))
    return SetSource(
        task=task,
        set=part.set and as_text(_substituted(part.set, values)),
        where=tuple(conditions),
        skip=_number("skip", part.skip, values, 0),
        first=_number("first", part.first, values, 1, optional=True),
    )


@lru_cache(4096, typed=True)  # a preset has the same few settings for every size and subject
def _check_settings(method: str, *pairs: Any) -> None:
    params = method_named(method).params
    if issubclass(params, Choices):
        raise UserError("A plan cannot run another plan.", "Copy its steps into this one.")
    build(params, dict(zip(pairs[::2], pairs[1::2], strict=True)))


def _check_inputs(task: PlannedRun, step: PlanStep) -> None:
    """Check them as if the model could do everything: what it cannot is only a reason to skip."""
    inputs = Inputs(
        model="model",
        data="data",
        train_data="data",
        sets=(SetRef(""),) * len(task.sets),
        seeds=task.seeds,
        others=("model",) * max(len(task.others), bool(step.others)),
    )
    if obstacle := method_named(task.method).obstacle(inputs, _ANY_MODEL):
        raise obstacle
