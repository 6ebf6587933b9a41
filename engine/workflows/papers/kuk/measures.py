"""Tables 3 and 4: the uncertainty of benign images, of attacks and of fuzzers' findings."""

from collections.abc import Iterator
from dataclasses import dataclass

from fissure.engine.core.wording import percent
from fissure.engine.data.imageset import ImageSet
from fissure.engine.methods.uncertainty.mc_dropout import DropoutConfig
from fissure.engine.methods.uncertainty.report import SIGNS
from fissure.engine.results.blocks import Cell, Note, Table, Where, matching, where
from fissure.engine.results.stats import Rate, auroc
from fissure.engine.workflows.papers import cells
from fissure.engine.workflows.papers.kuk import published
from fissure.engine.workflows.papers.paper import (
    ClaimCheck,
    Departure,
    LayoutItem,
    above_half,
    all_hold,
)
from fissure.engine.workflows.plans.step_results import StepResults, StepRun

_FOOLED = where(correct=False, right_before=True)
_CW_DEFAULTS = {"steps": 1000, "rounds": 5, "constant": 0.01, "learning_rate": 0.005}


@dataclass(frozen=True)
class _ImageRow:
    key: str  # among the published figures
    title: str
    images: ImageSet | None  # None unless there are some
    where: Where = ()
    absence: Cell = cells.NOT_RUN

    def share(self, pattern: str) -> Rate:
        assert self.images
        return Rate.of(self.images["pattern"] == pattern, self.images.groups)

    def area(self, benign: "_ImageRow", measure: str) -> float:
        assert self.images and benign.images
        return auroc(*(SIGNS[measure] * side[measure] for side in (self.images, benign.images)))


def _measured(key: str, title: str, run: StepRun, stage: str, wanted: Where) -> _ImageRow:
    images = run.set(stage)
    images = images.take(matching(wanted, images.table()))
    return _ImageRow(key, title, images or None, run.images(wanted, stage), cells.NONE)


def _benign(results: StepResults) -> _ImageRow:
    if run := results.run("uncertainty"):
        return _measured("benign", "Benign", run, "unchanged", where(correct=True))
    return _ImageRow("benign", "Benign", None)


def _row(key: str, title: str, measuring: StepRun | None, maker: StepRun | None) -> _ImageRow:
    if measuring and (number := measuring.input_number(maker)):
        return _measured(key, title, measuring, f"set-{number}", _FOOLED)
    found_nothing = maker and not maker.has_set()
    return _ImageRow(key, title, None, absence=cells.NONE if found_nothing else cells.NOT_RUN)


def _attacks(results: StepResults) -> list[_ImageRow]:
    makers = (
        ("bim", "BIM", results.run("attack", attack="bim")),
        ("cw", "C&W", results.run("cw")),
        ("deepfool", "DeepFool", results.run("deepfool")),
        ("fgsm", "FGSM", results.run("attack", attack="fgsm")),
    )
    return [_row(key, title, results.run("uncertainty"), run) for key, title, run in makers]


def _confident(results: StepResults) -> _ImageRow:
    title = "Stricter: confident PGD"
    return _row("pgd", title, results.run("uncertainty"), results.run("confident"))


def _fuzzers(results: StepResults) -> list[_ImageRow]:
    makers = (
        ("kmnc", "DeepHunter, KMNC", results.run("deephunter", criterion="kmnc")),
        ("nc", "DeepHunter, NC", results.run("deephunter", criterion="nc")),
        ("tensorfuzz", "TensorFuzz", results.run("tensorfuzz")),
    )
    return [_row(key, title, results.run("fuzzed-uncertainty"), run) for key, title, run in makers]


def table_3(results: StepResults) -> Iterator[LayoutItem]:
    benign, attacks, confident = _benign(results), _attacks(results), _confident(results)
    figures = published.TABLE_3.get(results.subject, {})

    def line(row: _ImageRow) -> Iterator[Cell]:
        yield Cell(row.title, row.where or None)
        for place, (measure, sign) in enumerate(SIGNS.items()):
            cell = row.absence
            if row.images and benign.images:
                scores = sign * row.images[measure], sign * benign.images[measure]
                groups = row.images.groups, benign.images.groups
                cell = cells.auroc(*scores, *groups, row.where, percent=True)
            yield cells.beside(
                cell, f"{figures[row.key][place]:.2f}%" if row.key in figures else None
            )

    yield Table(
        "Table 3: AUROC of each measure",
        "Under each figure: the numbers of successful attacks and of benign images, and the 95% "
        "interval. The paper's four attacks stop just past the decision boundary. Confident PGD "
        "goes on for all its 40 steps; below 50%, its errors look sounder than right answers.",
        ("Attack", *(measure.upper() for measure in SIGNS)),
        tuple(tuple(line(row)) for row in (*attacks, confident)),
    )
    yield from _remarks(results)
    scored = [row for row in attacks if row.images and benign.images]
    areas = {row.title: {m: row.area(benign, m) for m in SIGNS} for row in scored}
    # The sort is stable, so in a tie PCS and VRO stay ahead.
    leaders = {t: sorted(own, key=own.__getitem__, reverse=True)[:2] for t, own in areas.items()}
    yield ClaimCheck(
        "PCS and VRO are the two best measures on each of the paper's attacks.",
        all(set(two) == {"pcs", "vro"} for two in leaders.values()) if areas else None,
        "; ".join(
            f"{title}: " + ", ".join(f"{m.upper()} {percent(areas[title][m])}" for m in two)
            for title, two in leaders.items()
        ),
    )


def _mean_and_variance(row: _ImageRow, measure: str) -> Cell:
    if not row.images:
        return row.absence
    values = row.images[measure]
    cell = cells.mean(values, images=row.where, groups=row.images.groups)
    mean, _, rest = cell.text.partition("\n")
    variance = f"{values.var():.3f}" if values.var() >= 0.001 else f"{values.var():.1g}"
    return Cell(f"{mean} / {variance}\n{rest}", cell.images)


def table_4(results: StepResults) -> Iterator[LayoutItem]:
    benign, attacks, confident = _benign(results), _attacks(results), _confident(results)
    figures = published.TABLE_4.get(results.subject, {})

    def line(row: _ImageRow) -> Iterator[Cell]:
        yield Cell(row.title, row.where or None)
        for measure, theirs in zip(("pcs", "vro"), figures.get(row.key, (None, None)), strict=True):
            yield from (_mean_and_variance(row, measure), cells.published(theirs))
        for pattern in ("HL", "LH"):
            within = (*row.where, *where(pattern=pattern))
            yield cells.rate(row.share(pattern), within) if row.images else row.absence

    yield Table(
        "Table 4: PCS and VRO",
        "Mean / variance, above the count and the mean's 95% margin. The paper calls benign images "
        "HL (confident and stable) and attacks LH (unsure and unstable) by their means; the last "
        "two columns count the images that meet its thresholds.",
        ("Images", "PCS", "Published", "VRO", "Published", "In HL", "In LH"),
        tuple(tuple(line(row)) for row in (benign, *attacks, *_fuzzers(results), confident)),
    )
    yield from _remarks(results)
    yield Departure(
        "Each fuzzer's iterations are shared equally among its seeds, and each seed has its own "
        "queue.",
        "In one shared queue a few seeds starve the rest.",
    )
    yield Departure(
        "TensorFuzz stays within ε of its seed, and seeks wrong answers.",
        "The paper names its default setting, which seeks NaN and sets no limit.",
    )
    yield _mostly("Most benign images are HL.", [benign], "HL")
    yield _mostly("Most images from each of the paper's attacks are LH.", attacks, "LH")
    yield _mostly("Stricter: most images from confident PGD are LH too.", [confident], "LH")


def _mostly(statement: str, rows: list[_ImageRow], pattern: str) -> ClaimCheck:
    shares = {row.title: row.share(pattern) for row in rows if row.images}
    held = all_hold(above_half(share.bounds()) for share in shares.values())
    named = (f"{title} {share}" if len(rows) > 1 else str(share) for title, share in shares.items())
    return ClaimCheck(statement, held, "; ".join(named))


def _remarks(results: StepResults) -> Iterator[LayoutItem]:
    if (run := results.run("uncertainty")) and (used := run.kept_as("dropouts", DropoutConfig)):
        yield Note(f"{used} Each image had {run.params['passes']} passes.")
    yield Departure(
        "The four attacks are Fissure's own, set to seek the smallest change, unrounded.",
        "The paper runs Foolbox with its defaults, which at that time did the same.",
    )
    yield from scan_departures(results)
    if (cw := results.run("cw")) and any(cw.params[k] != v for k, v in _CW_DEFAULTS.items()):
        yield Departure(
            "C&W takes fewer and longer steps than Foolbox's 5 rounds of 1,000.",
            "It would take longer than the other attacks together. Its images end a little "
            "further past the boundary.",
        )


def scan_departures(results: StepResults) -> Iterator[Departure]:
    if (fgsm := results.run("attack", attack="fgsm")) and fgsm.params.get("scan") == "coarse":
        yield Departure(
            "FGSM seeks its smallest step in ever longer strides.",
            "On a costly model, trying every length in turn takes too long.",
        )
