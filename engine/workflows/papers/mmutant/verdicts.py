"""Figure 4 and Table VI: the sequential test's verdicts, and what they cost."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from msgspec import Struct

from fissure.engine.core.wording import percent
from fissure.engine.methods.detection.mutation.detector import LcrCalibration
from fissure.engine.methods.detection.mutation.pool import USUAL_COUNT, seconds_per_mutant
from fissure.engine.methods.detection.mutation.sprt import UNDECIDED
from fissure.engine.results.blocks import Cell, Condition, Curves, Series, Table
from fissure.engine.results.stats import Rate, effective_count
from fissure.engine.workflows.papers import cells
from fissure.engine.workflows.papers.mmutant.pools import (
    OPERATORS,
    PAPERS_SETS,
    STRICTER_SETS,
    TITLES,
    PoolResults,
    ScoredSet,
    pool_results,
)
from fissure.engine.workflows.papers.mmutant.published import PaperFigures
from fissure.engine.workflows.papers.paper import (
    ClaimCheck,
    Departure,
    LayoutItem,
    above_half,
    all_hold,
)
from fissure.engine.workflows.plans.step_results import StepResults

_LEAST_CAUGHT, _LEAST_PASSED = 0.85, 0.7
_LONGEST_VERDICT = 0.1  # seconds
_WHOLE_POOL = f" A pool of under {USUAL_COUNT} mutants cuts the test short, and does not count."
_EVERY_MUTANT = Departure(
    "The test looks after every mutant. An image for which the pool runs out is undecided: it "
    "counts as passed, and as having used the whole pool.",
    "The paper's algorithm looks only after a change, and its code answers normal when the pool "
    "runs out.",
)


class _RhoSummary(Struct):
    rho: float


class _DetectionSummary(Struct):
    by_rho: list[_RhoSummary]


@dataclass(frozen=True)
class _Sprt:
    """The sequential probability ratio test, with one pool at one ρ."""

    pool: PoolResults
    rho: float

    @property
    def name(self) -> str:
        return f"{self.pool.operator}, ρ = {self.rho:g}"

    @cached_property
    def _rhos(self) -> list[float]:
        run = self.pool.run
        return [tried.rho for tried in run.summary(_DetectionSummary).by_rho] if run else []

    @property
    def done(self) -> bool:
        """A ρ that would put the threshold above 1 is not tried."""
        return bool(self.attacks) and self.rho in self._rhos

    @property
    def attacks(self) -> list[ScoredSet]:
        return list(self.pool.among(PAPERS_SETS).values())

    @property
    def normal(self) -> ScoredSet:
        return self.pool.samples["normal"]

    @property
    def passed(self) -> Rate:
        return Rate.of(self.normal["highest_rho"] < self.rho, self.normal.images.groups)

    def caught(self, sample: ScoredSet) -> Rate:
        return Rate.of(sample["highest_rho"] >= self.rho, sample.images.groups)

    def used(self, sample: ScoredSet) -> np.ndarray:
        return sample["mutants_by_rho"][:, self._rhos.index(self.rho)]

    # As in the paper, each set has the same weight whatever its size.
    @property
    def mean_caught(self) -> float:
        return float(np.mean([self.caught(sample).value for sample in self.attacks]))

    @property
    def mean_used(self) -> float:
        return float(np.mean([self.used(sample).mean() for sample in self.attacks]))

    def passed_cell(self) -> Cell:
        return cells.rate(self.passed, self.normal.where(Condition("highest_rho", "<", self.rho)))

    def caught_cell(self, kind: str) -> Cell:
        if not (sample := self.pool.samples.get(kind)):
            return self.pool.blank
        flagged = sample.where(Condition("highest_rho", "≥", self.rho))
        return cells.rate(self.caught(sample), flagged)

    def mean_caught_cell(self) -> Cell:
        # The sets share their seeds, so their errors are not taken to cancel.
        low, high = 100 * np.mean([self.caught(sample).bounds() for sample in self.attacks], 0)
        return Cell(f"{100 * self.mean_caught:.1f}%\n{self._count}; {low:.1f}–{high:.1f}%")

    def mean_used_cell(self) -> Cell:
        errors = [
            self.used(s).std() / effective_count(s.images.groups) ** 0.5 for s in self.attacks
        ]
        margin = 1.96 * np.mean(errors)
        return Cell(f"{self.mean_used:.1f}\n{self._count}; ±{margin:.1f}")

    @property
    def _count(self) -> str:
        return f"n = {sum(map(len, self.attacks)):,}"


def _rows(
    tests: Sequence[_Sprt],
    width: int,
    figures: Callable[[_Sprt], Sequence[Cell]],
) -> tuple[tuple[Cell, ...], ...]:
    return tuple(
        (Cell(test.name), *(figures(test) if test.done else [cells.NOT_RUN] * width))
        for test in tests
    )


def figure_4(results: StepResults) -> Iterator[LayoutItem]:
    published = PaperFigures(results)
    pools = [pool_results(results, name) for name in OPERATORS]
    tests = [_Sprt(pool, rho) for pool in pools for rho in sorted(results.values["rhos"])]

    def overall(test: _Sprt) -> list[Cell]:
        ours = test.passed_cell(), test.mean_caught_cell(), test.mean_used_cell()
        paired = map(cells.beside, ours, published.detection(test.pool.operator, test.rho))
        return [*paired, *map(test.caught_cell, STRICTER_SETS)]

    def by_set(test: _Sprt) -> Iterator[Cell]:
        for kind in PAPERS_SETS:
            cell, sample = test.caught_cell(kind), test.pool.samples.get(kind)
            used = f" with {test.used(sample).mean():.0f} mutants" if sample else ""
            yield Cell(cell.text.replace("\n", f"{used}\n"), cell.images)

    stricter = (f"{title} caught" for title in STRICTER_SETS.values())
    header = ("Normal passed", "Attacks caught", "Mutants used", *stricter)
    yield Table(
        "Figure 4: detection accuracy, and the mutants that it takes",
        f"With {results.values['mutants']:,} mutants at rate {results.values['rate']:g}, and 95% "
        "intervals. Attacks caught and mutants used are means of the paper's sets; the last two "
        "columns are the stricter measures.",
        ("Test", *header),
        _rows(tests, len(header), overall),
    )
    yield Table(
        "Figure 4, set by set",
        "The share that is caught, and the mean number of mutants that a verdict takes.",
        ("Test", *PAPERS_SETS.values()),
        _rows(tests, len(PAPERS_SETS), lambda test: list(by_set(test))),
    )
    yield from _curves([test for test in tests if test.done])
    yield from published.departures()
    yield _EVERY_MUTANT
    yield from _accuracy_checks(_Sprt(pools[0], 1), results.values["mutants"] >= USUAL_COUNT)


def _curves(tests: Sequence[_Sprt]) -> Iterator[Curves]:
    def lines(x: Callable[[_Sprt], float], y: Callable[[_Sprt], float]) -> tuple[Series, ...]:
        own = {name: [test for test in tests if test.pool.operator == name] for name in OPERATORS}
        return tuple(Series(n, tuple(map(x, t)), tuple(map(y, t))) for n, t in own.items() if t)

    if tests:
        yield Curves(
            "Figure 4: attacks caught against false alarms",
            "Each point is one ρ. The lowest ρ is on the right.",
            "Normal images flagged (%)",
            "The paper's sets caught (%)",
            lines(lambda test: 100 - 100 * test.passed.value, lambda test: 100 * test.mean_caught),
        )
        yield Curves(
            "Figure 4: mutants needed",
            "The mean of the paper's sets.",
            "ρ",
            "Mutants used",
            lines(lambda test: test.rho, lambda test: test.mean_used),
        )


def _accuracy_checks(test: _Sprt, whole_pool: bool) -> Iterator[ClaimCheck]:
    usual = (
        f"NAI at ρ = 1 catches {percent(_LEAST_CAUGHT)} of the paper's sets and passes "
        f"{percent(_LEAST_PASSED)} of normal images, a little under the paper's figures for "
        f"CIFAR-10.{_WHOLE_POOL}"
    )
    stricter = f"It catches more than half of each stricter attack.{_WHOLE_POOL}"
    if not test.done:
        yield from (ClaimCheck(rule, None, "") for rule in (usual, stricter))
        return
    met = test.mean_caught >= _LEAST_CAUGHT and test.passed.value >= _LEAST_PASSED
    found = f"It catches {100 * test.mean_caught:.1f}% and passes {test.passed}."
    yield ClaimCheck(usual, met if whole_pool else None, found)
    caught = {kind: test.caught(s) for kind, s in test.pool.among(STRICTER_SETS).items()}
    yield ClaimCheck(
        stricter,
        all_hold(above_half(rate.bounds()) for rate in caught.values()) if whole_pool else None,
        " ".join(f"{TITLES[kind]}: {rate}." for kind, rate in caught.items()),
    )


def _costs(test: _Sprt) -> tuple[float, float]:
    """The seconds for one mutant's answer, and for making one accurate mutant."""
    run = test.pool.run
    calibration = run.kept_as("calibration", LcrCalibration) if run else None
    assert run and calibration
    making = run.read(lambda job: seconds_per_mutant(job, calibration.recipe))
    return calibration.seconds_per_answer, making


def _milliseconds(seconds: float) -> Cell:
    return Cell(f"{np.format_float_positional(1000 * seconds, 2, fractional=False, trim='-')} ms")


def table_6(results: StepResults) -> Iterator[LayoutItem]:
    published = PaperFigures(results)
    tests = [_Sprt(pool_results(results, name), 1) for name in OPERATORS]

    def normal_seconds(test: _Sprt) -> float:
        return float(test.used(test.normal).mean()) * _costs(test)[0]

    def figures(test: _Sprt) -> list[Cell]:
        normal, ours = test.normal, (*map(_milliseconds, _costs(test)), test.mean_used_cell())
        groups = normal.images.groups
        undecided = normal.where(Condition("verdict", "=", UNDECIDED))
        return [
            *map(cells.beside, ours, published.costs(test.pool.operator)),
            cells.mean(test.used(normal), digits=1, images=normal.where(), groups=groups),
            cells.rate(Rate.of(normal["verdict"] == UNDECIDED, groups), undecided),
            _milliseconds(normal_seconds(test)),
        ]

    header: tuple[str, ...] = ("One answer", "Making a mutant", "Mutants for an attack")
    header += ("Mutants for a normal image", "Normal undecided", "Time for a normal image")
    yield Table(
        "Table VI: the cost of detection",
        "The paper's c_f, c_g and n, then the stricter measure: a deployed detector sees mostly "
        "normal images. Times are per image of a batch; on a CPU they add up all its cores.",
        ("Test", *header),
        _rows(tests, len(header), figures),
    )
    yield from published.departures()
    yield _EVERY_MUTANT
    yield Departure(
        "A mutant starts from its first changed layer, and a candidate sees only as many images "
        "as settle whether it is accurate. The times are from another machine, too.",
        "The paper's code runs the whole model, and screens on all 10,000 test images.",
    )
    yield Departure(
        "n is the mean of the paper's sets at ρ = 1.",
        "The paper does not say which images its n is for, and it differs from Figure 4's.",
    )
    slowest = max((normal_seconds(test) for test in tests if test.done), default=None)
    whole = results.values["mutants"] >= USUAL_COUNT and all(test.done for test in tests)
    yield ClaimCheck(
        f"With the pool at hand, a normal image takes under {_LONGEST_VERDICT:g} s with every "
        f"operator.{_WHOLE_POOL}",
        slowest < _LONGEST_VERDICT if slowest is not None and whole else None,
        "" if slowest is None else f"The slowest takes {_milliseconds(slowest).text}.",
    )
