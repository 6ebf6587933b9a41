"""The defence matrix as a heat map, tables and a summary."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec import Struct, structs

from fissure.engine.core.wording import aligned_percent, counted, percent
from fissure.engine.data.imageset import ImageSet, groups_of
from fissure.engine.jobs.children import child
from fissure.engine.jobs.context import Job
from fissure.engine.jobs.method import method_named
from fissure.engine.methods.attacks.base import STAGE as ATTACKED
from fissure.engine.methods.detection.base import AdaptiveParams
from fissure.engine.methods.detection.cross_validation import is_cross_validated
from fissure.engine.methods.detection.evaluation import ADAPTIVE
from fissure.engine.methods.detection.report import CROSS_VALIDATED, NO_GUARANTEE
from fissure.engine.methods.training.datasets import left_out_notes, left_out_summary
from fissure.engine.results.blocks import (
    Block,
    Cell,
    Gist,
    Group,
    Headline,
    Heatmap,
    NextStep,
    Note,
    Result,
    Table,
    Where,
    where,
)
from fissure.engine.results.stats import Rate
from fissure.engine.workflows.defence_matrix.columns import CONFIDENT, MatrixColumn, SetFamily
from fissure.engine.workflows.defence_matrix.rows import UNDEFENDED, MatrixRow
from fissure.engine.workflows.gradient_masking import masking_warnings

PLAN = "plan"
_USABLE = 0.8  # the share of benign images below which the opening names what a defence costs
_HARDEN = NextStep(
    "If someone could tamper with the model's images, train it against that.",
    "Defences that only filter or flag images seldom stop an attacker who knows of them.",
    method="harden",
    settings={"require": ["ordinary", "attacker"]},
    button="Harden…",
)


class MatrixLayout(Struct, frozen=True):
    """The rows and columns that the run settled on, stored before any cell is."""

    rows: list[MatrixRow]
    columns: list[MatrixColumn]
    left_out: dict[str, str]  # a defence's name -> the reason
    notes: list[str]


def column_stage(number: int) -> str:
    return f"column-{number + 1}"


@dataclass(frozen=True)
class MeanRate:
    """The mean of several rates, between the means of their 95% bounds."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, rates: list[Rate]) -> "MeanRate":
        return cls(*np.mean([(rate.value, *rate.bounds()) for rate in rates], 0).tolist())

    def interval(self) -> str:
        return f"{100 * self.low:.1f}–{100 * self.high:.1f}%"

    def summary(self) -> dict[str, Any]:
        return {"handled_rate": self.value, "handled_rate_interval": [self.low, self.high]}


@dataclass(frozen=True)
class _ImageGroup:
    """Images that a defence is scored on together, and the conditions that pick them out."""

    name: str
    images: Where
    sets: Callable[[MatrixRow], list[ImageSet]]

    def rate(self, row: MatrixRow) -> Rate | None:
        """The share that the defence handles rightly."""
        if not (sets := self.sets(row)):
            return None
        return Rate.of(~np.concatenate([images[row.missed] for images in sets]), groups_of(sets))

    def missed(self, row: MatrixRow) -> Where:
        return (*self.images, *where(**{row.missed: True}))

    def cell(self, row: MatrixRow, gap: str = "\n") -> Cell:
        """`gap` comes between the share and its count."""
        rate = self.rate(row)
        if rate is None:
            return Cell("–")
        return Cell(
            f"{aligned_percent(rate.value)}{gap}{rate.counts()}\n{rate.interval()}",
            self.missed(row),
        )


class _StoredMatrix:
    """The matrix, as far as it is stored."""

    def __init__(self, job: Job, params: AdaptiveParams, plan: MatrixLayout) -> None:
        self.rows = plan.rows
        self.defences = [row for row in plan.rows if row.key != UNDEFENDED]
        stages = [column_stage(number) for number in range(len(plan.columns))]
        stages += [row.adaptive_stage for row in plan.rows]
        self.stored = {stage: images for stage in stages if (images := job.stage(stage))}
        self._sets = [(c, self.stored.get(column_stage(n))) for n, c in enumerate(plan.columns)]
        self.adaptive = _ImageGroup(ADAPTIVE, where(knowing=True), self._adaptive_sets)
        self.adaptive_parts = [self.adaptive] if params.knowing_images else []
        self.columns = [
            self._part(column.name, where(set=column.name), column.__eq__)
            for column in plan.columns
        ]
        self.benign = self.pooled("Benign", "benign", benign=True)
        self.attacks = self.pooled("Ordinary attacks", "attack", benign=False)
        self.confident = self.pooled(CONFIDENT, "confident", benign=False)
        self.uncommon = self._part(
            "Uncommon", where(family="uncommon"), lambda column: column.family == "uncommon"
        )

    def _adaptive_sets(self, row: MatrixRow) -> list[ImageSet]:
        return [self.stored[row.adaptive_stage]] if row.adaptive_stage in self.stored else []

    def _part(
        self, name: str, images: Where, wanted: Callable[[MatrixColumn], bool]
    ) -> _ImageGroup:
        sets = [stored for column, stored in self._sets if stored and wanted(column)]
        return _ImageGroup(name, images, lambda _: sets)

    def pooled(self, name: str, family: SetFamily, benign: bool) -> _ImageGroup:
        images = where(family=family, correct=benign)
        return self._part(name, images, lambda c: (c.family, c.benign) == (family, benign))

    def common(self, row: MatrixRow) -> MeanRate | None:
        """The paper's measure, which gives benign images and attacks the same weight."""
        rates = [rate for part in (self.benign, self.attacks) if (rate := part.rate(row))]
        return MeanRate.of(rates) if len(rates) == 2 else None


def describe(job: Job, params: AdaptiveParams) -> Result:
    plan = job.kept_as(PLAN, MatrixLayout)
    if plan is None:
        return _while_preparing(job)
    matrix = _StoredMatrix(job, params, plan)
    blocks: list[Block] = [
        *_opening(matrix),
        *_headlines(matrix, params),
        _heat_map(matrix, params),
    ]
    blocks += [*_common_and_uncommon(matrix), *_counts(matrix), *_notes(job, plan, matrix)]
    blocks += left_out_notes(job)
    summary = {
        "images": sum(map(len, matrix.stored.values())),
        "effective_epsilon": params.threat_model.epsilon,
        "sets": [structs.asdict(column) for column in plan.columns],
        "defences": {row.key: _figures(matrix, row) for row in plan.rows},
        "left_out": plan.left_out,
        **left_out_summary(job),
    }
    shown = tuple(job.shown(stage, images) for stage, images in matrix.stored.items())
    return Result(summary, tuple(blocks), shown)


def _while_preparing(job: Job) -> Result:
    """What the defences are up against, which is known long before they are ready."""
    pgd = child(job, "pgd")
    if pgd is None or (images := pgd.stage(ATTACKED)) is None:
        return Result()
    fooled = Rate.of(images["success"], images.groups)
    gist = Gist(
        f"With no defence, an attack fools the model on {fooled.hits:,} of "
        f"{counted(fooled.total, 'image')}, and the defences have not been tried yet."
    )
    headline = fooled.headline("Fooled with no defence", f"By {CONFIDENT}.", None)
    return Result({}, (gist, _HARDEN, headline))


def _opening(matrix: _StoredMatrix) -> list[Block]:
    """It goes by the hardest test that any defence has met."""
    tests = (
        (matrix.adaptive, "an attacker who knew of it"),
        (matrix.confident, "an attacker who took no notice of it"),
        (matrix.attacks, "an attacker who took no notice of it"),
    )
    for part, attacker in tests:
        if scored := [(rate, row) for row in matrix.defences if (rate := part.rate(row))]:
            rate, row = max(scored, key=lambda pair: pair[0].value)
            text = (
                f"The best of {counted(len(scored), 'defence')} stopped {attacker} on "
                f"{rate.hits:,} of {counted(rate.total, 'image')}, {_but(matrix, row)}."
            )
            if not rate.hits:
                text = f"No defence that was tried stopped {attacker}."
            return [Gist(text, part.missed(row)), _HARDEN]
    return [Gist("No defence has been tried against an attack that fools the model."), _HARDEN]


def _but(matrix: _StoredMatrix, row: MatrixRow) -> str:
    """A defence that refuses everything stops every attack."""
    benign = matrix.benign.rate(row)
    if benign and benign.value < _USABLE:
        return f"but it also fails on {benign.total - benign.hits:,} of {benign.total:,} good ones"
    return "though a stronger attack may get through"


def _figures(matrix: _StoredMatrix, row: MatrixRow) -> dict[str, Any]:
    def of(part: _ImageGroup) -> dict[str, Any] | None:
        if (rate := part.rate(row)) is None:
            return None
        return {"images": rate.total, "handled": rate.hits, **rate.summary("handled_rate")}

    common = matrix.common(row)
    return {
        "kind": row.kind,
        "model": row.model,
        "sets": {part.name: of(part) for part in matrix.columns},
        "benign": of(matrix.benign),
        "attacks": of(matrix.attacks),
        "confident_pgd": of(matrix.confident),
        "knowing": of(matrix.adaptive),
        "common": common.summary() if common else None,
        "uncommon": of(matrix.uncommon),
    }


def _headlines(matrix: _StoredMatrix, params: AdaptiveParams) -> Iterator[Headline]:
    questions = (
        (
            matrix.adaptive,
            "Best against a knowing attacker",
            f"The share of images on which someone who knows the defence, and may change them by "
            f"{params.threat_model}, cannot get a wrong answer through. "
            "This is the figure to go by. A "
            "stronger attack can only lower it.",
        ),
        (
            matrix.confident,
            "Best against confident PGD",
            "The share that is stopped of attacks that leave the model sure of a wrong answer.",
        ),
        (
            matrix.attacks,
            "Best against ordinary attacks",
            "The share that is stopped of attacks made without regard to any defence. It is the "
            "papers' measure, and flatters.",
        ),
    )
    for part, label, help in questions:
        scored = [(rate, row) for row in matrix.defences if (rate := part.rate(row))]
        if scored:
            rate, row = max(scored, key=lambda pair: pair[0].value)
            if rate.hits and (benign := matrix.benign.rate(row)):
                help += f" {row.title} handles {percent(benign.value)} of benign images rightly."
            headline = rate.headline(label, help, part.missed(row))
            who = row.title if rate.hits else "No defence holds"
            yield structs.replace(headline, detail=f"{who} · {headline.detail}")


def _heat_map(matrix: _StoredMatrix, params: AdaptiveParams) -> Heatmap:
    parts = [*matrix.columns, *matrix.adaptive_parts]
    hardest = (
        " The last column is the hardest test: each defence attacked by someone who knows it, "
        f"within {params.threat_model}. Even 100% there is no guarantee."
    )
    return Heatmap(
        "Images handled rightly",
        "A detector should pass benign images and flag the rest; a defended model should answer "
        "the true class. Each cell leads to the images that were missed."
        + (hardest if matrix.adaptive_parts else ""),
        "Images",
        "Defence",
        tuple(Group(row.title, where(**{row.missed: True})) for row in matrix.rows),
        tuple(Group(part.name, part.images) for part in parts),
        tuple(
            (down, across, 100 * rate.value)
            for down, row in enumerate(matrix.rows)
            for across, part in enumerate(parts)
            if (rate := part.rate(row))
        ),
        unit="percent",
    )


def _common_and_uncommon(matrix: _StoredMatrix) -> Iterator[Table]:
    if not any(matrix.uncommon.rate(row) for row in matrix.defences):
        return

    def common(row: MatrixRow) -> Cell:
        mean = matrix.common(row)
        if mean is None:
            return Cell("–")
        return Cell(f"{aligned_percent(mean.value)}\nmean of two\n{mean.interval()}")

    benign, adversarial = (matrix.pooled("", "uncommon", case) for case in (True, False))
    parts = (matrix.uncommon, matrix.benign, matrix.attacks, benign, adversarial)
    yield Table(
        "Common against uncommon images",
        "The first two columns are the paper's measure, which counts benign and adversarial images "
        "together. The other four count them apart: a low uncommon figure may mean false alarms "
        "rather than missed attacks.",
        (
            *("Defence", "Common", "Uncommon", "Common,\nbenign", "Common,\nadversarial"),
            *("Uncommon,\nbenign", "Uncommon,\nadversarial"),
        ),
        tuple(
            (Cell(row.title), common(row), *(part.cell(row) for part in parts))
            for row in matrix.defences
        ),
    )


def _counts(matrix: _StoredMatrix) -> Iterator[Table]:
    caption = "The share handled rightly, its count and its 95% interval."
    for kind, title in (("detector", "Detectors"), ("model", "Models")):
        if rows := [row for row in matrix.rows if row.kind == kind]:
            lines = tuple(
                (Cell(part.name), *(part.cell(row, ": ") for row in rows))
                for part in (*matrix.columns, *matrix.adaptive_parts)
            )
            yield Table(f"{title}, in counts", caption, ("Images", *(r.title for r in rows)), lines)


def _notes(job: Job, plan: MatrixLayout, matrix: _StoredMatrix) -> Iterator[Note]:
    for name, reason in plan.left_out.items():
        yield Note(f"{method_named(name).title} was left out. {reason}", "warning")
    yield from (Note(text, "warning") for text in plan.notes)
    benign = next(iter(matrix.stored.values()), None)
    if cross_validated := benign is not None and is_cross_validated(benign):
        yield Note(CROSS_VALIDATED)
    only_detectors = all(row.kind == "detector" for row in matrix.defences)
    if not job.data.set_aside and not (cross_validated and only_detectors):
        yield Note(job.data.split_text(), "warning")
    for row in plan.rows:
        doubts = masking_warnings(child(job, row.adaptive_stage))
        yield from (Note(f"{row.title}: {text}", "warning") for text in doubts)
    if any((rate := matrix.adaptive.rate(row)) and rate.hits for row in matrix.defences):
        yield Note(NO_GUARANTEE)
    made = (
        "were made against the undefended model, and count only images that fooled it or, where "
        "they are called benign, that it gets right."
    )
    if matrix.adaptive_parts:
        yield Note(
            f"All but the last column {made} The last counts every image that was attacked, so an "
            "attack that fails counts for the defence."
        )
    else:
        yield Note(f"All the columns {made} No attacker who knows a defence was tried.", "warning")
    if not any(column.family == "uncommon" for column in plan.columns):
        yield Note("To compare common with uncommon images, add a set made by KuK under Generate.")
