"""Table V: retraining with all that FOL-Fuzz or ADAPT finds within a budget."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from msgspec import Struct

from fissure.engine.jobs.method import method_named
from fissure.engine.results.blocks import Cell, Condition, Note, Table, Where, matching
from fissure.engine.results.paired_difference import Correctness
from fissure.engine.workflows.papers import cells
from fissure.engine.workflows.papers.paper import Departure, LayoutItem
from fissure.engine.workflows.papers.robot import published
from fissure.engine.workflows.papers.robot.retraining import FUZZER_STEPS, retraining_departures
from fissure.engine.workflows.papers.robot.scores import CONTROL, accuracy, cell, check, fresh
from fissure.engine.workflows.plans.step_results import StepResults, StepRun


class _FuzzingEffort(Struct):
    tried: int


@dataclass(frozen=True)
class _FuzzerBudget:
    """One fuzzer with one budget."""

    fuzzer: str
    search: StepRun | None
    most_tries: int | None  # the search went on for the larger budgets
    transfer: Correctness | None
    fresh: Correctness | None

    @classmethod
    def of(cls, results: StepResults, fuzzer: str, **budget: int) -> "_FuzzerBudget":
        return cls(
            fuzzer,
            results.run(fuzzer, **budget),
            budget.get("tries"),
            accuracy(results.run(f"{fuzzer}-transfer", **budget)),
            fresh(results.run(f"{fuzzer}-retrain", **budget)),
        )

    @property
    def tried(self) -> int:
        assert self.search
        return self.search.summary(_FuzzingEffort).tried

    @property
    def ran_dry(self) -> bool:
        return self.search is not None and self.tried < (self.most_tries or 0)

    def tries(self) -> Cell:
        if not self.search:
            return cells.NOT_RUN
        return Cell(f"{min(self.tried, self.most_tries or np.inf):,}")

    def cases(self) -> Cell:
        if not self.search or not self.search.has_set():
            return cells.NONE if self.search else cells.NOT_RUN
        early: Where = (Condition("found_after", "≤", self.most_tries),) if self.most_tries else ()
        found = self.search.set()
        source = found.source[matching(early, found.table())]
        text = f"{len(source):,}\nfrom {len(np.unique(source)):,} seeds"
        return Cell(text, self.search.images(early))


def _row(results: StepResults, entry: _FuzzerBudget, minutes: float) -> tuple[Cell, ...]:
    figures = published.FUZZED[results.subject, entry.fuzzer]
    theirs = dict(zip(published.MINUTES, figures, strict=True)).get(minutes)
    return (
        Cell(f"{minutes:.3g} min"),
        Cell(method_named(entry.fuzzer).title),
        entry.tries(),
        cells.beside(entry.cases(), f"{theirs[0]:,}" if theirs else None),
        cells.beside(cell(entry.transfer), f"{theirs[1]}%" if theirs else None),
        cell(entry.fresh),
    )


def table_5(results: StepResults) -> Iterator[LayoutItem]:
    values, rows, contests = results.values, [], []
    seconds = published.SECONDS_PER_SEED.get(results.subject, published.USUAL_SECONDS_PER_SEED)
    for tries, seeds in zip(values["fol_tries"], values["adapt_seeds"], strict=False):
        ours = _FuzzerBudget.of(results, "fol-fuzz", tries=tries)
        contests.append((ours, _FuzzerBudget.of(results, "adapt", seeds=seeds)))
        rows += [_row(results, entry, seeds * seconds / 60) for entry in contests[-1]]
    control = cell(accuracy(results.run("control-transfer"))), cell(fresh(results.run("control")))
    rows.append((Cell("–"), Cell(CONTROL), Cell("–"), Cell("0"), *control))
    yield Table(
        "Table V: FOL-Fuzz against ADAPT",
        "Each model has learned all that one fuzzer found. The minutes are those that the paper "
        "would give ADAPT for as many seeds. The original's transfer is 0%.",
        ("Budget", "Fuzzer", "Images tried", "Cases", "Transfer", "Fresh attack"),
        tuple(rows),
    )
    if any(fol.ran_dry for fol, _ in contests):
        yield Note(
            "Where FOL-Fuzz ran out of seeds before its budget, that pair is left out of the "
            "checks. Raise fol_images, or give more training images.",
            "warning",
        )
    fair = [(fol, adapt) for fol, adapt in contests if not fol.ran_dry]
    yield check(
        "FOL-Fuzz's cases give more transfer than ADAPT's.",
        {"Over the budgets": [(fol.transfer, adapt.transfer) for fol, adapt in fair]},
    )
    yield check(
        "Under a fresh attack too, FOL-Fuzz's cases do more than ADAPT's.",
        {"Over the budgets": [(fol.fresh, adapt.fresh) for fol, adapt in fair]},
    )
    yield Departure(
        "In Table V, ADAPT gets the seeds that the paper's minutes allow it, and FOL-Fuzz gets as "
        "many changed images as ADAPT tries.",
        "Both are batched here, so the same minutes would be a far larger experiment.",
    )
    yield from _fol_fuzz_departures(contests[0][0].search if contests else None)
    yield FUZZER_STEPS
    yield from retraining_departures(results)


def _fol_fuzz_departures(search: StepRun | None) -> Iterator[Departure]:
    if search and search.params.get("counted") == "code":
        yield Departure(
            "FOL-Fuzz keeps every wrong answer on its way, however far from the seed.",
            "The authors' code does. The paper keeps only near ones that raise the FOL.",
        )
    if search and search.params.get("step_rule") == "normalised":
        yield Departure(
            "FOL-Fuzz's steps all have the same length.",
            "That is its default, and this run did not ask for the paper's raw steps.",
        )
