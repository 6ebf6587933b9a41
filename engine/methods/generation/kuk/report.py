"""The figures and plots of a search for uncommon patterns."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from fissure.engine.core.records import Record
from fissure.engine.jobs.context import Job
from fissure.engine.jobs.run_info import SetRef
from fissure.engine.methods.attacks.report import budget_notes
from fissure.engine.methods.generation.kuk.params import KukParams
from fissure.engine.methods.generation.kuk.targets import PATTERNS
from fissure.engine.methods.generation.seeds import (
    choice_notes,
    passed_over,
    searched_seeds,
    seeds_in_words,
)
from fissure.engine.methods.uncertainty.mc_dropout import DropoutConfig
from fissure.engine.methods.uncertainty.report import MAP_AXES, MAP_GUIDES, MAP_LANDMARKS, heading
from fissure.engine.results.blocks import (
    Block,
    Cell,
    Curves,
    Gist,
    Group,
    Headline,
    NextStep,
    Note,
    Result,
    Scatter,
    Series,
    Table,
    where,
)
from fissure.engine.results.columns import Columns, join_columns
from fissure.engine.results.stats import Rate

# A stage's name is also that of a kept record: how many of the given images it has dealt with.
CASES, MISSED = "cases", "missed"
DROPOUTS, HISTORY = "dropouts", "trail"
BEGAN = "began"  # the seconds that calibration took, which a time limit leaves out

_MEANINGS = {
    "LL": "unsure yet stable",
    "HH": "sure yet unstable",
    "LH": "right, unsure, unstable",
    "HL": "wrong, sure, stable",
}
_X_LABEL, _Y_LABEL = "Confidence (PCS)", "Instability (VRO)"
_NO_ROWS = {"groups": int, "sought": str, "found": bool, "confirmed": bool, "success": bool}


def describe(round_name: str, job: Job, params: KukParams) -> Result:
    dropouts = job.kept_as(DROPOUTS, DropoutConfig)
    if dropouts is None:
        return Result()
    stages = {stage: images for stage in (CASES, MISSED) if (images := job.stage(stage))}
    rows = join_columns(
        [images.table_with_groups() for images in stages.values()]
        or [{name: np.empty(0, kind) for name, kind in _NO_ROWS.items()}]
    )
    given = job.kept_as(CASES, int) or 0
    summary = {"images": given, "seeds": len(rows["groups"]) // len(params.patterns)}
    summary["not_reached"] = len(searched_seeds(job)) - given
    summary["passed_over"] = passed_over(job)
    history = job.live[HISTORY].record() if HISTORY in job.live else job.kept(HISTORY)
    search = tuple(_search_plots(history, round_name)) if history and history.arrays else ()
    blocks: list[Block] = [*_opening(job, params, rows, summary["seeds"])]
    blocks += _headlines(rows, params) if stages else ()
    blocks += search if HISTORY in job.live else ()
    blocks += [_map(), _table(rows, params)] if stages else []
    blocks += () if HISTORY in job.live else search[1:]  # the map has taken over from the dots
    blocks += _endings(job, params, summary, rows) if job.run.complete else ()
    blocks += _notes(job, params, dropouts, given - summary["seeds"])
    return Result(
        summary | _counts(rows) | _details(rows, params, dropouts),
        tuple(blocks),
        tuple(job.shown(s, images, reference=s == MISSED) for s, images in stages.items()),
        closeup=(*([_outcomes(rows)] if given else ()), *search) if len(job.seeds) == 1 else (),
    )


def _rate(rows: Columns, column: str) -> Rate:
    return Rate.of(rows[column], rows["groups"])


def _of_pattern(rows: Columns, pattern: str) -> Columns:
    return {name: values[rows["sought"] == pattern] for name, values in rows.items()}


def _counts(rows: Columns) -> dict[str, Any]:
    found, confirmed = _rate(rows, "found"), _rate(rows, "confirmed")
    return {
        "targets": found.total,
        "found": found.hits,
        "confirmed": confirmed.hits,
        "misclassified": int((rows["confirmed"] & rows["success"]).sum()),
        **found.summary("found_rate"),
        **confirmed.summary("confirmed_rate"),
    }


def _details(rows: Columns, params: KukParams, dropouts: DropoutConfig) -> dict[str, Any]:
    return {
        "patterns": {name: _counts(_of_pattern(rows, name)) for name in params.patterns},
        "effective_epsilon": params.threat_model.epsilon,
        "passes": params.passes,
        "dropout": dropouts.summary(),
    }


def _opening(job: Job, params: KukParams, rows: Columns, seeds: int) -> tuple[Gist, NextStep]:
    cases, sound = rows["confirmed"], rows["confirmed"] & (rows["sought"] == "HL")
    search = "The search" if job.run.complete else "So far, the search"
    tried = seeds_in_words(job, seeds, params.seed_choice)
    if not seeds:
        text = "No image that the model gets right has been searched"
        gist = Gist(f"{text}." if job.run.complete else f"{text} yet.")
    elif sound.any():
        gist = Gist(
            f"{search} turned {sound.sum():,} of the {tried} into wrong answers that look sure and "
            "steady, so that the model gives no warning of them.",
            where(sought="HL", confirmed=True),
        )
    elif cases.any():
        count = "1 image" if cases.sum() == 1 else f"{cases.sum():,} images"
        gist = Gist(
            f"{search} made {count} whose answer is sure but unsteady, or unsure in an unusual "
            f"way, from the {tried}.",
            where(confirmed=True),
        )
    else:
        gist = Gist(f"{search} made no image with an unusual answer from the {tried}.")
    if cases.any():
        return gist, NextStep(
            "See whether the usual defences notice these images. Choose this run under Images.",
            "They rely on a wrong answer being unsure or unsteady.",
            method="defence-matrix",
            button="Test defences",
        )
    return gist, NextStep(
        "Try the strongest attack.",
        "That this search has found nothing does not show that the model is safe.",
        method="worst-case",
        button="Attack the model",
    )


def _headlines(rows: Columns, params: KukParams) -> Iterator[Headline]:
    yield _rate(rows, "confirmed").headline(
        "Confirmed",
        "Targets whose image showed the pattern when it was measured again, with "
        f"{params.confirming_passes:,} fresh dropout passes. Each seed has one target per pattern.",
        where(confirmed=True),
    )
    yield _rate(rows, "found").headline(
        "Found, by the paper's rule",
        f"Targets for which some image showed the pattern once, in {params.passes} passes. Among "
        "many images, one often does so by luck.",
        where(found=True),
    )
    if "HL" in params.patterns:
        yield _rate(_of_pattern(rows, "HL"), "confirmed").headline(
            "Errors that look sound (HL)",
            "Seeds that were turned into a wrong answer which is both confident and stable. "
            "Neither measure gives any warning of these.",
            where(sought="HL", confirmed=True),
        )


def _map() -> Scatter:
    return Scatter(
        "PCS–VRO map",
        f"{MAP_AXES} Ordinary images are right at HL (High confidence, Low instability), and most "
        "attacks are wrong at LH. The confirmed cases are combinations that tests seldom reach.",
        x_column="pcs",
        y_column="vro",
        x_label=_X_LABEL,
        y_label=_Y_LABEL,
        groups=(
            Group("Confirmed, right", where(confirmed=True, success=False), "clean"),
            Group("Confirmed, wrong", where(confirmed=True, success=True), "adversarial"),
            Group("Missed", where(confirmed=False), "clean"),  # the second of a role is orange
        ),
        extent=(0, 1, 0, 1),
        guides=MAP_GUIDES,
        landmarks=MAP_LANDMARKS,
    )


def _table(rows: Columns, params: KukParams) -> Table:
    lines = []
    for pattern in params.patterns:
        own, cases = _of_pattern(rows, pattern), where(sought=pattern, confirmed=True)
        cells = [Cell(f"{pattern}\n{_MEANINGS[pattern]}", where(sought=pattern))]
        for column in ("found", "confirmed"):
            rate, images = _rate(own, column), where(sought=pattern, **{column: True})
            cells.append(Cell(f"{rate.counts()}\n{rate.interval()}", images))
        kept = own["confirmed"]
        cells.append(Cell(f"{own['success'][kept].sum():,}", (*cases, *where(success=True))))
        for column in ("pcs", "vro"):
            cells.append(Cell(f"{own[column][kept].mean():.2f}" if kept.any() else "–", cases))
        lines.append(tuple(cells))
    return Table(
        "Patterns",
        "Found: an image showed the pattern once. Confirmed: it did again, when measured afresh. "
        "The 95% interval is under each count. The last three columns describe the confirmed "
        "cases: how many are answered wrongly, and their mean confidence and instability.",
        ("Pattern", "Found", "Confirmed", "Wrong", heading("pcs"), heading("vro")),
        tuple(lines),
    )


def _search_plots(history: Record, round_name: str) -> Iterator[Curves]:
    dots, lines = [], []
    for pattern in PATTERNS:
        if f"{pattern}-points" in history.arrays:
            pcs, vro = history.arrays[f"{pattern}-points"].T.tolist()
            fitness = history.arrays[f"{pattern}-fitness"].tolist()
            name = f"{pattern}: {_MEANINGS[pattern]}"
            dots.append(Series(name, tuple(pcs), tuple(vro), style="dots"))
            lines.append(Series(name, tuple(range(1, len(fitness) + 1)), tuple(fitness)))
    yield Curves(
        "The search on the map",
        "Each dot is an image on its way to the corner of its name. Its instability is a rough "
        "reading.",
        x_label=_X_LABEL,
        y_label=_Y_LABEL,
        series=tuple(dots),
        y_range=(0, 1),
        guides=MAP_GUIDES,
        x_range=(0, 1),
        landmarks=MAP_LANDMARKS,
    )
    yield Curves(
        "Fitness",
        "The paper's score of the best image, averaged over the latest few seeds. It jumps when "
        "the answer or the confidence is reached; after that it follows the instability.",
        x_label=round_name,
        y_label="Best fitness",
        series=tuple(lines),
    )


def _endings(job: Job, params: KukParams, summary: dict[str, int], rows: Columns) -> Iterator[Note]:
    """What the reader of a finished search would otherwise have to guess."""
    if summary["not_reached"] or job.run.seconds >= deadline(job, params):
        total = summary["images"] + summary["not_reached"]
        text = (
            f"The time ran out after {summary['images']:,} of the {total:,} images. "
            "Targets that were still being searched were judged as they stood."
        )
        yield Note(text, "warning")
    if summary["seeds"] and not rows["confirmed"].any():
        text = (
            "No case was confirmed, so this run has no images to pass on. A larger ε or a longer "
            "search may find some."
        )
        yield Note(text, "warning")


def deadline(job: Job, params: KukParams) -> float:
    """When the search must stop, on the run's clock."""
    allowed = math.inf if params.seconds is None else params.seconds
    return (job.kept_as(BEGAN, float) or 0.0) + allowed


def _notes(job: Job, params: KukParams, dropouts: DropoutConfig, skipped: int) -> Iterator[Note]:
    yield from choice_notes(job, params.seed_choice)
    if params.short_cuts:
        yield Note(" ".join(params.short_cuts))
    yield from budget_notes(params.threat_model)
    if skipped:
        were = "1 image was" if skipped == 1 else f"{skipped:,} images were"
        yield Note(f"{were} left out: a seed must be one that the model gets right.")
    if job.inputs.sets and SetRef(job.seeds.bank.key).run:
        text = (
            "The search began from images that another run had already changed. ε and every "
            "distance are measured from those, and not from the originals."
        )
        yield Note(text, "warning")
    yield Note(str(dropouts))
    if dropouts.target_vro and not job.data.set_aside:
        yield Note(job.data.split_text(), "warning")


def _outcomes(rows: Columns) -> Note:
    """What became of each target of one seed."""
    lines = []
    for pattern in (pattern for pattern in PATTERNS if pattern in rows["sought"]):
        own = {name: values[0] for name, values in _of_pattern(rows, pattern).items()}
        missed = "not confirmed" if own["found"] else "not found"
        outcome = "confirmed" if own["confirmed"] else missed
        place = f"confidence {own['pcs']:.2f}, instability {own['vro']:.2f}"
        lines.append(f"{pattern} {outcome}: {place}")
    return Note("\n".join(lines) or "The model gets this image wrong, so it cannot be a seed.")
