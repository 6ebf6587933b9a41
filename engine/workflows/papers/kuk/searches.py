"""Table 5: how many seeds each uncommon pattern is reached from."""

from collections.abc import Iterator

import numpy as np

from fissure.engine.core.wording import aligned_percent
from fissure.engine.methods.generation.kuk.targets import PATTERNS
from fissure.engine.results.blocks import Cell, Table, Where, matching, where
from fissure.engine.results.columns import join_columns
from fissure.engine.results.stats import Rate
from fissure.engine.workflows.papers import cells
from fissure.engine.workflows.papers.kuk import published
from fissure.engine.workflows.papers.paper import ClaimCheck, Departure, LayoutItem
from fissure.engine.workflows.plans.step_results import StepResults, StepRun

_ENOUGH_PATTERNS = 3  # the paper's own LeNet-5 has a single HL case
_SEEDS_TO_FAIL = 20
_RADIUS, _POPULATION, _GENERATIONS = 0.3, 100, 50


class _SearchResults:
    """One row for each target: a seed and a pattern."""

    def __init__(self, run: StepRun | None) -> None:
        self._run = run
        sets = run.sets().values() if run else ()
        self._rows = join_columns([images.table_with_groups() for images in sets])

    def rate(self, conditions: Where) -> Rate:
        """Among the targets of the pattern that the conditions name, or else among all."""
        among = matching(tuple(c for c in conditions if c.column == "sought"), self._rows)
        return Rate.of(matching(conditions, self._rows)[among], self._rows["groups"][among])

    def count(self, conditions: Where) -> Cell:
        if not (self._run and self._rows):
            return cells.NONE if self._run else cells.NOT_RUN
        return self._run.relinked(cells.rate(self.rate(conditions), conditions))

    def means(self, conditions: Where) -> Cell:
        if not (self._rows and (rows := matching(conditions, self._rows)).any()):
            return cells.NONE if self._run else cells.NOT_RUN
        return Cell(" / ".join(f"{np.mean(self._rows[m][rows]):.3f}" for m in ("pcs", "vro")))

    def reaches(self, statement: str, column: str) -> ClaimCheck:
        if not self._rows:
            return ClaimCheck(statement, None)
        rates = {name: self.rate(where(sought=name, **{column: True})) for name in PATTERNS}
        held = sum(rate.hits > 0 for rate in rates.values()) >= _ENOUGH_PATTERNS
        decided = held or min(rate.total for rate in rates.values()) >= _SEEDS_TO_FAIL
        figures = ", ".join(f"{name} {rate.counts()}" for name, rate in rates.items())
        return ClaimCheck(statement, held if decided else None, figures)


def table_5(results: StepResults) -> Iterator[LayoutItem]:
    genetic, gradient = (_SearchResults(results.run(step)) for step in ("genetic", "gradient"))

    def line(title: str, kind: Where, theirs: Rate | None, means: str | None) -> tuple[Cell, ...]:
        found, confirmed = (*kind, *where(found=True)), (*kind, *where(confirmed=True))
        return (
            Cell(title),
            genetic.count(found),
            cells.published(
                f"{aligned_percent(theirs.value)}\n{theirs.counts()}" if theirs else None
            ),
            cells.beside(genetic.means(found), means) if kind else Cell("–"),
            genetic.count(confirmed),
            gradient.count(confirmed),
        )

    figures, rows, seeds = published.TABLE_5.get(results.subject, ()), [], published.SEEDS
    for place, (pattern, wrong) in enumerate(published.KINDS):
        title = f"{pattern}, {'adversarial' if wrong else 'benign'}"
        theirs = Rate(figures[place][0], seeds, seeds) if figures else None
        means = figures[place][1] if figures else None
        rows.append(line(title, where(sought=pattern, success=wrong), theirs, means))
    total = Rate(sum(count for count, _ in figures), len(PATTERNS) * seeds, seeds)
    yield Table(
        "Table 5: uncommon patterns generated",
        "The share of seeds from which the genetic search found the pattern by the paper's rule: "
        "one measurement, which among many images is often lucky. Confirmed cases show it again "
        "in fresh dropout passes, which also give our PCS and VRO. The last column is Fissure's "
        "own search, which is not in the paper.",
        (
            "Pattern",
            "Found",
            "Published",
            "PCS / VRO",
            "Stricter: confirmed",
            "By gradient, confirmed",
        ),
        (*rows, line("All targets", (), total if figures else None, None)),
    )
    yield from search_departures(results)
    enough = "at least three of the four patterns."
    yield genetic.reaches(f"The genetic search finds {enough}", "found")
    yield genetic.reaches(f"Stricter: its cases are confirmed for {enough}", "confirmed")


def search_departures(results: StepResults) -> Iterator[Departure]:
    yield Departure(
        "The search goes on after a first find, until a case is confirmed. Equations 3 and 4 take "
        "their extreme PCS among the images with the wanted answer, and Equation 4 uses VRO.",
        "Otherwise few cases would survive a second measurement. As printed, Equation 3 leads an "
        "HL search back to its seed, and Equation 4 disagrees with its own objective.",
    )
    run = results.run("genetic")
    if run and (radius := run.params["epsilon"]) != _RADIUS:
        yield Departure(
            f"The radius is {radius:g} of a pixel's range.",
            "The paper's 0.3 has no unit. It would ruin a colour image, so we read it as a "
            "distance after standardisation.",
        )
    if run and (run.params["population"], run.params["generations"]) != (_POPULATION, _GENERATIONS):
        yield Departure(
            "The genetic search has a smaller population than the paper's 100, or fewer than its "
            "50 generations.",
            "At this size there is no time for more. It finds fewer cases.",
        )
    if run and (cells_across := run.params.get("grid")):
        yield Departure(
            f"The genetic search changes an image in {cells_across}×{cells_across} blocks, and "
            "compares individuals under the same dropout masks.",
            "A photo has too many pixels for a small population to search one by one.",
        )
    if run and run.params.get("placement") == "last-block":
        yield Departure(
            "The searches' dropout is in the last block only.",
            "In the whole network, each of its passes costs a whole run of the model.",
        )
