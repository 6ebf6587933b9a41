"""Tables 6 and 7: the defences on common and on uncommon images."""

from collections.abc import Iterator

from msgspec import Struct

from fissure.engine.core.wording import aligned_percent, percent
from fissure.engine.jobs.method import method_named
from fissure.engine.results.blocks import Cell, Note, Table, Where, matching, where
from fissure.engine.results.columns import join_columns
from fissure.engine.results.stats import Rate
from fissure.engine.workflows.defence_matrix.report import (
    PLAN,
    MatrixLayout,
    MeanRate,
    column_stage,
)
from fissure.engine.workflows.defence_matrix.rows import MatrixRow
from fissure.engine.workflows.papers import cells
from fissure.engine.workflows.papers.kuk import published
from fissure.engine.workflows.papers.kuk.measures import scan_departures
from fissure.engine.workflows.papers.kuk.searches import search_departures
from fissure.engine.workflows.papers.paper import ClaimCheck, Departure, LayoutItem
from fissure.engine.workflows.plans.step_results import StepResults, StepRun

_BENIGN, _ATTACKS = where(family="benign"), where(family="attack")
_UNCOMMON = where(family="uncommon")
_FAR = 0.1  # the paper's means fall by more than this


class _MatrixSummary(Struct):
    effective_epsilon: float


class _FinishedMatrix:
    def __init__(self, run: StepRun) -> None:
        plan = run.kept_as(PLAN, MatrixLayout)
        assert plan
        self.run, self.left_out = run, plan.left_out
        self.rows = {row.key: row for row in plan.rows}
        stages = (run.stage(column_stage(number)) for number in range(len(plan.columns)))
        self._columns = join_columns([images.table_with_groups() for images in stages if images])

    def rate(self, row: MatrixRow, images: Where) -> Rate:
        among = matching(images, self._columns)
        return Rate.of(~self._columns[row.missed][among], self._columns["groups"][among])

    def cell(self, row: MatrixRow, images: Where) -> Cell:
        missed = (*images, *where(**{row.missed: True}))
        cell: Cell = self.run.relinked(cells.rate(self.rate(row, images), missed))
        return cell

    def common(self, row: MatrixRow) -> Cell:
        if (mean := self.mean([row], _BENIGN, _ATTACKS)) is None:
            return cells.NONE
        benign, attacks = (self.rate(row, part).total for part in (_BENIGN, _ATTACKS))
        return Cell(f"{aligned_percent(mean.value)}\n{benign:,} + {attacks:,}; {mean.interval()}")

    def adaptive(self, row: MatrixRow) -> Cell:
        if not self.run.has_set(row.adaptive_stage):
            return cells.NOT_RUN
        images = self.run.set(row.adaptive_stage)
        missed = self.run.images(where(**{row.missed: True}), row.adaptive_stage)
        return cells.rate(Rate.of(~images[row.missed], images.groups), missed)

    def mean(self, rows: list[MatrixRow], *parts: Where) -> MeanRate | None:
        """The mean rate, in which each defence and each part has the same weight."""
        rates = [self.rate(row, part) for row in rows for part in parts]
        return MeanRate.of(rates) if rates and all(rate.total for rate in rates) else None


def table_6(results: StepResults) -> Iterator[LayoutItem]:
    return _tables(results, "Table 6")


def table_7(results: StepResults) -> Iterator[LayoutItem]:
    return _tables(results, "Table 7")


def _tables(results: StepResults, name: str) -> Iterator[LayoutItem]:
    run = results.run("defences")
    matrix = _FinishedMatrix(run) if run else None
    defences = results.values["defences"]
    rows = [matrix.rows[key] for key in defences if key in matrix.rows] if matrix else []
    figures = published.TABLES_6_AND_7.get(results.subject, {})

    def uncommon(row: MatrixRow | None, step: str) -> Cell:
        if not (matrix and row and (search := results.run(step))):
            return cells.NOT_RUN
        number = matrix.run.input_number(search)
        return matrix.cell(row, (*_UNCOMMON, *where(input_set=number))) if number else cells.NONE

    def line(key: str) -> tuple[Cell, ...]:
        row = matrix.rows.get(key) if matrix else None
        theirs = [percent(rate) if key in figures else None for rate in figures.get(key, (0, 0))]
        return (
            Cell(method_named(key).title),
            *(matrix.common(row) if matrix and row else cells.NOT_RUN, cells.published(theirs[0])),
            *(uncommon(row, "genetic"), cells.published(theirs[1]), uncommon(row, "gradient")),
        )

    yield Table(
        f"{name}: defences on common and uncommon images",
        "The share handled rightly: a detector should flag an image if, and only if, the model is "
        "wrong; any other defence should answer the true class. Common is the mean of the rates "
        "on benign images and on the paper's attacks. Uncommon images are the confirmed cases of "
        "the genetic search; the last column has those of Fissure's gradient search.",
        ("Defence", "Common", "Published", "Uncommon", "Published", "Uncommon, by gradient"),
        tuple(map(line, defences)),
    )
    if matrix:
        yield _stricter(matrix, rows, name)
        for key, reason in matrix.left_out.items():
            yield Note(f"{method_named(key).title} was left out. {reason}", "warning")
    yield from _departures(results)
    yield from scan_departures(results)
    yield from search_departures(results)
    for step, whose in (("genetic", "KuK's"), ("gradient", "the gradient search's")):
        number = run.input_number(results.run(step)) if run else None
        cases = (*_UNCOMMON, *where(input_set=number or -1))
        yield _falls(
            f"On average, the defences handle {whose} uncommon images worse than common ones, and "
            "the 95% intervals are apart.",
            matrix.mean(rows, _BENIGN, _ATTACKS) if matrix else None,
            matrix.mean(rows, cases) if matrix else None,
        )
        yield _falls(
            f"Stricter: the same holds of {whose} adversarial images alone, so it is not only "
            "false alarms.",
            matrix.mean(rows, _ATTACKS) if matrix else None,
            matrix.mean(rows, (*cases, *where(correct=False))) if matrix else None,
        )


def _stricter(matrix: _FinishedMatrix, rows: list[MatrixRow], name: str) -> Table:
    parts = {
        "Benign": _BENIGN,
        "Attacks": _ATTACKS,
        "Uncommon, benign": (*_UNCOMMON, *where(correct=True)),
        "Uncommon, adversarial": (*_UNCOMMON, *where(correct=False)),
        "Confident PGD": where(family="confident"),
    }
    epsilon = matrix.run.summary(_MatrixSummary).effective_epsilon
    return Table(
        f"{name}, stricter: benign and adversarial images apart, and harder attacks",
        "The share handled rightly, with the cases of both searches together. A low figure for "
        f"benign images means false alarms. The last two attacks have an L∞ ε of {epsilon:.3g}; "
        "the attacker who knows the defence gives the figure to go by, and it is an upper bound.",
        ("Defence", *parts, "Knowing attacker"),
        tuple(
            (Cell(row.title), *(matrix.cell(row, p) for p in parts.values()), matrix.adaptive(row))
            for row in rows
        ),
    )


def _falls(statement: str, common: MeanRate | None, uncommon: MeanRate | None) -> ClaimCheck:
    if not (common and uncommon):
        return ClaimCheck(statement, None)
    held = None
    if uncommon.high < common.low:
        held = True
    elif uncommon.low > common.value - _FAR:  # it is surely not far lower
        held = False
    before, after = (f"{percent(mean.value)} ({mean.interval()})" for mean in (common, uncommon))
    return ClaimCheck(statement, held, f"common {before}; uncommon {after}")


def _departures(results: StepResults) -> Iterator[Departure]:
    yield Departure(
        "Each defence has the settings of its own paper or code, and is fitted on calibration or "
        "training images.",
        "The paper leaves its settings to a web page that we could not get.",
    )
    yield Departure(
        "Uncommon images are those whose pattern was confirmed.",
        "The paper takes all that were found, of which many lose the pattern when measured again.",
    )
    yield Departure(
        "The common attacks are the first ones of each kind, so the kinds share their seeds.",
        "The paper gives only their number.",
    )
    if "binary-classifier" in results.values["defences"]:
        yield Departure(
            "The binary classifier reads the logits in sorted order.",
            "It learns from calibration images alone, which are too few for unsorted logits.",
        )
    trains = {"distillation", "label-smoothing"} & set(results.values["defences"])
    if trains and results.values["defence_start"] == "model":
        yield Departure(
            "Distillation and label smoothing go on from the model's own weights.",
            "Training new ones takes too long at this size. Attacks carry over more easily to a "
            "model that is so like the original.",
        )
