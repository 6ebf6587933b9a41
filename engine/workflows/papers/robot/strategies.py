"""Figure 7: each strategy, with growing shares of each pool."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from fissure.engine.core.wording import percent
from fissure.engine.jobs.method import method_named
from fissure.engine.results.blocks import Cell, Curves, Series, Table
from fissure.engine.results.paired_difference import Correctness, Pair
from fissure.engine.workflows.papers import cells
from fissure.engine.workflows.papers.paper import Departure, LayoutItem
from fissure.engine.workflows.papers.robot import published
from fissure.engine.workflows.papers.robot.retraining import FUZZER_STEPS, retraining_departures
from fissure.engine.workflows.papers.robot.scores import (
    BY_FOL,
    CONTROL,
    accuracy,
    cell,
    check,
    fresh,
)
from fissure.engine.workflows.plans.step_results import StepResults
from fissure.engine.workflows.robot.state import SelectionCounts

ByStrategy = dict[tuple[str, float], Correctness | None]  # by strategy and share


@dataclass(frozen=True)
class _CasePool:
    key: str
    title: str
    cases: dict[float, int | None]  # by share
    transfer: ByStrategy
    fresh: ByStrategy

    @classmethod
    def of(cls, results: StepResults, fuzzer: str | None) -> "_CasePool":
        prefix, each = ("fuzz-", {"fuzzer": fuzzer}) if fuzzer else ("", {})
        shares = sorted(results.values["fuzzer_shares" if fuzzer else "shares"])
        trials = [(name, share) for name in results.values["strategies"] for share in shares]

        def runs(step: str) -> dict[tuple[str, float], Any]:
            return {
                t: results.run(prefix + step, strategy=t[0], share=t[1], **each) for t in trials
            }

        chosen = {share: results.run(f"{prefix}choose", share=share, **each) for share in shares}
        return cls(
            fuzzer or "attacks",
            method_named(fuzzer).title if fuzzer else "FGSM and PGD",
            {
                share: run.summary(SelectionCounts).chosen if run else None
                for share, run in chosen.items()
            },
            {trial: accuracy(run) for trial, run in runs("transfer").items()},
            {trial: fresh(run) for trial, run in runs("retrain").items()},
        )


def _pairs(scores: ByStrategy, name: str, rival: str) -> list[Pair]:
    return [(score, scores.get((rival, s))) for (n, s), score in scores.items() if n == name]


def _curves(pool: _CasePool, strategies: list[str], control: Correctness | None) -> Curves:
    lines = []
    for name in strategies:
        scores = {0.0: control} | {share: pool.transfer[name, share] for share in pool.cases}
        known = {share: score for share, score in scores.items() if score}
        rates = [score.rate for score in known.values()]
        lines.append(
            Series(
                name,
                tuple(100 * share for share in known),
                tuple(100 * rate.value for rate in rates),
                low=tuple(100 * rate.bounds()[0] for rate in rates),
                high=tuple(100 * rate.bounds()[1] for rate in rates),
                images=tuple(score.images for score in known.values()),
            )
        )
    return Curves(
        f"Figure 7: cases from {pool.title}",
        "Transfer, the paper's measure, is not robustness. At 0 is retraining without cases.",
        "Share of the pool (%)",
        "Transfer (%)",
        tuple(lines),
        (0, 100),
    )


def _rows(pool: _CasePool, scores: ByStrategy, strategies: list[str]) -> Iterator[tuple[Cell, ...]]:
    for share, count in pool.cases.items():
        label = percent(share) + ("" if count is None else f"\n{count:,} cases")
        yield (Cell(pool.title), Cell(label), *(cell(scores[name, share]) for name in strategies))


def _more_than_gini(pool: _CasePool) -> Cell:
    pairs = (pair for name in BY_FOL for pair in _pairs(pool.transfer, name, "DeepGini"))
    known = [(one.rate.value, other.rate.value) for one, other in pairs if one and other]
    ours, gini = (sum(pair[side] for pair in known) for side in (0, 1))
    if not gini:
        return Cell("–") if known else cells.NOT_RUN
    return Cell(f"{ours / gini - 1:+.0%}".replace("-", "−"))


def figure_7(results: StepResults) -> Iterator[LayoutItem]:
    strategies = results.values["strategies"]
    pools = [_CasePool.of(results, fuzzer) for fuzzer in (None, *results.values["fuzzers"])]
    control = accuracy(results.run("control-transfer"))
    yield from (_curves(pool, strategies, control) for pool in pools if any(pool.transfer.values()))
    for part, measure, without, caption in (
        ("transfer", "transfer", control, "Accuracy on the cases that fooled the original."),
        ("fresh", "a fresh attack", fresh(results.run("control")), "Each model is attacked anew."),
    ):
        rows = [row for pool in pools for row in _rows(pool, getattr(pool, part), strategies)]
        rows.append((Cell(CONTROL), Cell("0%"), *[cell(without)] * len(strategies)))
        header = ("Pool", "Share", *strategies)
        yield Table(f"Figure 7 in numbers: {measure}", caption, header, tuple(rows))
    yield Table(
        "Figure 7: FOL's transfer, relative to DeepGini's",
        "The mean of BE-ST and KM-ST over the shares. The published figures are means over all "
        "four of the paper's subjects, taken in the order in which its text names the pools.",
        ("Pool", "Ours", "Published"),
        tuple(
            (
                Cell(p.title),
                _more_than_gini(p),
                cells.published(published.MORE_THAN_GINI.get(p.key)),
            )
            for p in pools
        ),
    )
    for statement, some, part, rival in (
        ("With attacks' cases, {} in transfer.", pools[:1], "transfer", "DeepGini"),
        ("With fuzzers' cases, {} in transfer.", pools[1:], "transfer", "DeepGini"),
        ("Over all pools, {} choice in transfer.", pools, "transfer", "random"),
        ("Over all pools, {} under a fresh attack.", pools, "fresh", "DeepGini"),
    ):
        yield check(
            statement.format(f"BE-ST and KM-ST beat {rival}"),
            {n: [two for p in some for two in _pairs(getattr(p, part), n, rival)] for n in BY_FOL},
        )
    yield Departure(
        "At the full size, each fuzzer's pool comes from 1,000 training images.",
        "The paper gives no number, and its code takes so many.",
    )
    yield FUZZER_STEPS
    yield from retraining_departures(results)
