"""The tables and plots of a comparison of generators."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec import Struct

from fissure.engine.core.wording import percent
from fissure.engine.data.imageset import ImageSet
from fissure.engine.jobs.children import RunView
from fissure.engine.jobs.context import Job
from fissure.engine.jobs.method import Takes, method_named
from fissure.engine.jobs.run_info import SetRef
from fissure.engine.methods.generation.seeds import searched_seeds
from fissure.engine.methods.uncertainty.mc_dropout import DropoutConfig
from fissure.engine.methods.uncertainty.metrics import PATTERNS
from fissure.engine.methods.uncertainty.report import (
    MAP_AXES,
    MAP_GUIDES,
    MAP_LANDMARKS,
    PATTERN_CAPTION,
    PATTERN_HEADER,
)
from fissure.engine.results.blocks import (
    Bars,
    Block,
    Cell,
    Gist,
    Group,
    Headline,
    NextStep,
    Note,
    Result,
    Scatter,
    Table,
    Where,
    where,
)
from fissure.engine.results.columns import declare_column
from fissure.engine.results.stats import Rate

BENIGN, DROPOUTS, GENERATORS = "benign", "dropouts", "entrants"
_OVERRUN = 1.2  # of the time limit, beyond which the comparison was not quite fair

declare_column("l2", "L2 change", "The length of the whole change, with pixels from 0 to 1.")
declare_column("on_map", "On the map", "Whether its PCS and VRO were measured.")


class GeneratorRun(Struct, frozen=True, kw_only=True):
    """A generator that was run here, or the run that made a given set."""

    stage: str
    title: str
    run: str
    method: str
    images: SetRef | None
    seeds: int
    rule: str
    skipped: int = 0  # seeds that it made no search from
    findings: int | None = None  # where more were counted than were stored
    seconds: float | None = None  # None for a set that an earlier run made
    cut_short: bool = False
    measured: bool = False


@dataclass(frozen=True)
class _GeneratorResult:
    generator: GeneratorRun
    found: ImageSet | None
    seed_groups: np.ndarray

    @property
    def broken(self) -> Rate:
        hits = int(self.found["first_finding"].sum()) if self.found else 0
        return Rate.among(hits, self.generator.seeds, self.seed_groups)

    @property
    def findings(self) -> int:
        return self.generator.findings or len(self.found or ())

    @property
    def images(self) -> Where:
        return where(set=self.generator.title)

    @property
    def firsts(self) -> Where:
        return (*self.images, *where(first_finding=True))

    def median(self, column: str) -> float | None:
        found = self.found
        return float(np.median(found[column][found["first_finding"]])) if found else None

    def summary(self) -> dict[str, Any]:
        generator = self.generator
        return {
            "name": generator.stage,
            "method": generator.method,
            "run": generator.run,
            "seconds": generator.seconds,
            "rule": generator.rule,
            "seeds": self.broken.total,
            "skipped": generator.skipped,
            "seeds_broken": self.broken.hits,
            **self.broken.summary("success_rate"),
            "findings": self.findings,
            "median_linf": self.median("distance"),
            "median_l2": self.median("l2"),
            **_place(self.found),
        }


def _place(images: ImageSet | None) -> dict[str, Any]:
    if not images:
        return {"placed": 0, "mean": None, "variance": None, "patterns": None}
    placed = images.take(images["on_map"])
    return {
        "placed": len(placed),
        "mean": {name: float(placed[name].mean()) for name in ("pcs", "vro")},
        "variance": {name: float(placed[name].var()) for name in ("pcs", "vro")},
        "patterns": {name: int((placed["pattern"] == name).sum()) for name in PATTERNS},
    }


def _seed_groups(job: Job, generator: GeneratorRun) -> np.ndarray:
    """The duplicate groups of the images that a generator started from."""
    made = RunView(job, generator.run)
    whole_run = generator.images is None or generator.images.rows is None
    if whole_run and Takes.SEEDS in method_named(generator.method).takes:
        return made.read(lambda its_job: searched_seeds(its_job).groups)
    assert generator.images
    given = made.stored_set(generator.images)
    return given.groups[np.unique(given.source, return_index=True)[1]]


def describe(job: Job, params: Any) -> Result:
    benign, dropouts = job.stage(BENIGN), job.kept_as(DROPOUTS, DropoutConfig)
    begun = job.kept_as(GENERATORS, list[GeneratorRun]) or []
    generators = [one for one in begun if one.measured]
    if dropouts is None or not generators:
        return Result()
    results = [
        _GeneratorResult(one, job.stage(one.stage), _seed_groups(job, one)) for one in generators
    ]
    sets = {s.generator.stage: s.found for s in results if s.found}
    sets |= {BENIGN: benign} if benign else {}
    summary = {
        "images": sum(len(result.found or ()) for result in results),
        "generators": [result.summary() for result in results],
        "benign": _place(benign),
        "passes": params.passes,
        "dropout": dropouts.summary(),
    }
    blocks: list[Block] = [*_opening(job, results), *_headlines(results), *_notes(results, params)]
    blocks += [_table(results), _bars(results)]
    blocks += [_map(list(sets.values())), _places(list(sets.values()))] if sets else []
    blocks.append(Note(dropouts.described(params.passes)))
    shown = (job.shown(stage, images, reference=stage == BENIGN) for stage, images in sets.items())
    return Result(summary, tuple(blocks), tuple(shown))


def _opening(job: Job, results: list[_GeneratorResult]) -> tuple[Gist, NextStep]:
    best = max(results, key=lambda result: result.broken.hits)
    working = sum(result.broken.hits > 0 for result in results)
    searches = "1 search" if len(results) == 1 else f"{len(results)} searches"
    searches += "" if job.run.complete else " so far"
    step = NextStep(
        "Audit the model, to learn what it can be trusted with.",
        "A search shows which mistakes it can find, and not whether they matter.",
        method="audit",
        button="Audit the model",
    )
    if not any(result.broken.total for result in results):
        return Gist("No image that the model gets right has been searched."), step
    if not working:
        return Gist(f"In {searches}, no changed image got a wrong answer."), step
    text = (
        f"Of {searches}, {working} found wrong answers, and the most successful did so for "
        f"{best.broken.hits:,} of the {best.broken.total:,} images that the model got right."
    )
    return Gist(text, best.firsts), step


def _headlines(results: list[_GeneratorResult]) -> Iterator[Headline]:
    successful = [result for result in results if result.found]
    if not successful:
        yield Headline("Most seeds broken", "none", "No generator found a wrong answer.")
        return
    best = max(successful, key=lambda result: result.broken.hits)
    level = [s for s in successful if s is not best and s.broken.bounds()[1] >= best.broken.value]
    help = "Generators may follow different distance rules: read this beside the size of change."
    detail = f"{best.broken.counts()} · 95% interval {best.broken.interval()}"
    detail += f" · no clear lead over {len(level)} more" if level else ""
    yield Headline("Most seeds broken", best.generator.title, detail, help, best.firsts)
    least = min(successful, key=lambda result: result.median("l2") or 0)
    yield Headline(
        "Smallest changes",
        least.generator.title,
        f"median {least.median('l2'):.3g} in L2, over {least.broken.hits:,} seeds",
        "A generator that breaks only the weakest seeds needs only small changes.",
        least.firsts,
    )


def _budget_notes(own: list[GeneratorRun], params: Any) -> Iterator[Note]:
    limits = [f"{params.seconds:g} seconds"] if params.seconds else []
    limits += [f"{params.steps:,} tries for each seed"] if params.steps else []
    yield Note(f"Each generator was given {' and '.join(limits)}. Some finish sooner.")
    if params.most_seeds:
        yield Note(
            f"At most {params.most_seeds:,} images were searched. For a firmer comparison, raise "
            "“Most seeds” and “Steps for each seed”."
        )
    if late := [generator.title for generator in own if generator.cut_short]:
        yield Note(f"Stopped when the time was up: {', '.join(late)}.", "warning")
    allowed = _OVERRUN * (params.seconds or math.inf)
    if slow := [f"{e.title} ({e.seconds:.1f} s)" for e in own if (e.seconds or 0) > allowed]:
        text = "Took longer than that, as preparing and confirming are not cut short"
        yield Note(f"{text}: {', '.join(slow)}.", "warning")
    if len({generator.seeds for generator in own}) > 1:
        yield Note("Not all got through the same seeds in the time given.", "warning")


def _notes(results: list[_GeneratorResult], params: Any) -> Iterator[Note]:
    own = [result.generator for result in results if result.generator.seconds is not None]
    if own:
        yield from _budget_notes(own, params)
    if len(own) < len(results):
        text = (
            "The given sets were made with budgets and seeds of their own. Where a set is a "
            "selection, only its own seeds are counted."
        )
        yield Note(text, "warning")
    if any(result.generator.method.startswith("kuk") for result in results):
        yield Note(
            "KuK spends most of its budget on odd answers that are right. Only its confirmed "
            "cases that are wrong count here."
        )
    for result in results:
        generator, found = result.generator, result.found
        if generator.skipped:
            yield Note(
                f"{generator.title} did not search {generator.skipped:,} of its "
                f"{generator.seeds:,} seeds. They count as unbroken."
            )
        if found and "geometric" in found.columns and found["geometric"].any():
            text = (
                f"{generator.title}: {percent(round(found['geometric'].mean(), 2))} of the "
                "kept findings were moved or turned. No budget limits that, and some may truly "
                "show another class."
            )
            yield Note(text, "warning", (*result.images, *where(geometric=True)))


def _table(results: list[_GeneratorResult]) -> Table:
    rows = []
    for result in results:
        generator, broken = result.generator, result.broken
        sizes = (result.median(column) for column in ("distance", "l2"))
        rows.append(
            (
                Cell(generator.title, result.images),
                Cell(f"{broken.counts()}\n{broken.interval()}", result.firsts),
                Cell(f"{result.findings:,}", result.images),
                *(Cell("–" if size is None else f"{size:.3g}", result.firsts) for size in sizes),
                Cell("–" if generator.seconds is None else f"{generator.seconds:.1f}"),
                Cell(generator.rule),
            )
        )
    return Table(
        "Side by side",
        "Seeds broken stands above its 95% interval. L∞ and L2 are the median sizes of each broken "
        "seed's first finding, with pixels from 0 to 1.",
        ("Generator", "Seeds broken", "Findings", "L∞", "L2", "Seconds", "Distance rule"),
        tuple(rows),
    )


def _bars(results: list[_GeneratorResult]) -> Bars:
    return Bars(
        "Seeds broken",
        "Each seed counts once, however many findings it gave. A looser distance rule makes a "
        "high share easier to reach.",
        "Generator",
        "Seeds broken (%)",
        tuple(Group(s.generator.title, s.firsts, "adversarial") for s in results),
        tuple(100 * result.broken.value for result in results),
        tuple(str(result.broken) for result in results),
        (0, 100),
    )


def _on_map(images: ImageSet) -> Where:
    return where(set=images.name, on_map=True)


def _map(sets: list[ImageSet]) -> Scatter:
    groups = (
        Group(images.name, _on_map(images), "other" if images["success"].any() else "clean")
        for images in sets
    )
    return Scatter(
        "PCS–VRO map",
        f"One finding for each broken seed. {MAP_AXES} Wrong answers that lie towards HL (High "
        "confidence, Low instability), among the benign images, are the hardest to notice.",
        "pcs",
        "vro",
        "Confidence (PCS)",
        "Instability (VRO)",
        tuple(groups),
        (0, 1, 0, 1),
        MAP_GUIDES,
        MAP_LANDMARKS,
    )


def _places(sets: list[ImageSet]) -> Table:
    rows = []
    for images in sets:
        place, placed = _place(images), _on_map(images)
        cells = [Cell(images.name, placed)]
        for name in ("pcs", "vro"):
            cells.append(Cell(f"{place['mean'][name]:.3f}\n{place['variance'][name]:.3f}", placed))
        for name, count in place["patterns"].items():
            share = Rate.among(count, place["placed"], images.groups[images["on_map"]])
            cells.append(
                Cell(f"{share.counts()}\n{share.interval()}", (*placed, *where(pattern=name)))
            )
        rows.append(tuple(cells))
    return Table(
        "Place on the map",
        PATTERN_CAPTION,
        ("Generator", *PATTERN_HEADER),
        tuple(rows),
    )
