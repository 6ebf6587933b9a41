"""What mutation detection adds to the figures of any detector: verdicts, ρ and baselines."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from fissure.engine.core.wording import aligned_percent
from fissure.engine.data.imageset import groups_of
from fissure.engine.methods.detection import charts
from fissure.engine.methods.detection.charts import flagged_rate, joined
from fissure.engine.methods.detection.evaluation import (
    ADAPTIVE,
    ATTACKS,
    CaseSubset,
    DetectorEvaluation,
)
from fissure.engine.methods.detection.mutation.baselines import BASELINES, Baseline
from fissure.engine.methods.detection.mutation.sprt import ADVERSARIAL, NORMAL, UNDECIDED, Sprt
from fissure.engine.methods.detection.report import rate_summary
from fissure.engine.results.blocks import Cell, ColourRole, Condition, Curves, Series, Table, where
from fissure.engine.results.columns import Columns, declare_column
from fissure.engine.results.stats import Rate, auroc

_RHOS = (1, 1.5, 2, 3, 4, 6, 8)
_VERDICTS = (ADVERSARIAL, NORMAL, UNDECIDED)

declare_column(
    "highest_rho", "Flagged up to ρ", "The highest ρ tried at which it is flagged; 0 for none."
)
declare_column("mutants_by_rho", "Mutants by ρ", "How many mutants the test needs at each ρ tried.")


def tests_by_rho(normal: float, rho: float, alpha: float, beta: float) -> dict[float, Sprt]:
    tests = {float(r): Sprt.above(normal, r, alpha, beta) for r in sorted({*_RHOS, rho})}
    return {r: test for r, test in tests.items() if test.possible}


def rho_columns(tests: dict[float, Sprt], changed: np.ndarray) -> Columns:
    """One number gives every verdict: what is flagged at some ρ is flagged at every lower one."""
    decided = {rho: test.decide(changed) for rho, test in tests.items()}
    flags = [np.where(verdict == ADVERSARIAL, rho, 0.0) for rho, (verdict, _) in decided.items()]
    used = np.stack([used for _, used in decided.values()], 1)
    return {"highest_rho": np.asarray(np.max(flags, 0)), "mutants_by_rho": used.astype(np.int32)}


def verdict_summary(part: CaseSubset) -> dict[str, Any]:
    images = part.images
    return {
        "name": part.name,
        **{verdict: int((images["verdict"] == verdict).sum()) for verdict in _VERDICTS},
        "mean_lcr": float(images["lcr"].mean()),
        "mean_mutants_used": float(images["mutants_used"].mean()),
    }


def verdict_table(parts: Sequence[CaseSubset]) -> Table:
    rows = []
    for part in parts:
        found = verdict_summary(part)
        counts = (Cell(f"{found[v]:,}", (*part.where, *where(verdict=v))) for v in _VERDICTS)
        means = (aligned_percent(found["mean_lcr"]), f"{found['mean_mutants_used']:,.0f}")
        rows.append((Cell(part.name, part.where), *counts, *(Cell(m, part.where) for m in means)))
    return Table(
        "Verdicts",
        "Undecided images, for which the mutants ran out, are not flagged. The last two columns "
        "are means.",
        ("Set", *(verdict.capitalize() for verdict in _VERDICTS), "LCR", "Mutants used"),
        tuple(rows),
    )


def flagged_at(parts: Sequence[CaseSubset], rho: float) -> Rate:
    return Rate.of(joined(parts, "highest_rho") >= rho, groups_of(part.images for part in parts))


def _mean_used(parts: Sequence[CaseSubset], place: int) -> float | None:
    return float(joined(parts, "mutants_by_rho")[:, place].mean()) if parts else None


def rho_summary(evaluation: DetectorEvaluation, rhos: Sequence[float]) -> list[dict[str, Any]]:
    return [
        {
            "rho": rho,
            **rate_summary(flagged_at(evaluation.attacks, rho), "detection_rate"),
            **rate_summary(flagged_at([evaluation.benign], rho), "false_alarm_rate"),
            "mutants_per_attack": _mean_used(evaluation.attacks, place),
            "mutants_per_benign": _mean_used([evaluation.benign], place),
        }
        for place, rho in enumerate(rhos)
    ]


def rho_curves(evaluation: DetectorEvaluation, rhos: Sequence[float]) -> Curves:
    series: list[Series] = []
    for part in (evaluation.benign, *evaluation.to_catch):
        rates = [flagged_at([part], rho) for rho in rhos]
        low, high = (100 * np.array([rate.bounds() for rate in rates])).T.tolist()
        benign = not series
        colour_role: ColourRole = (
            "clean" if benign else "detected" if part.name == ADAPTIVE else "other"
        )
        images = tuple((*part.where, Condition("highest_rho", "≥", rho)) for rho in rhos)
        # More bands than these would hide one another.
        if not benign and len(evaluation.to_catch) > 1:
            low = high = []
        flagged = tuple(100 * rate.value for rate in rates)
        series.append(
            Series(part.name, tuple(rhos), flagged, colour_role, tuple(low), tuple(high), images)
        )
    return Curves(
        "The effect of ρ",
        "A higher ρ raises fewer false alarms on benign images, and catches fewer attacks. Choose "
        "it on calibration images, or the figures will flatter.",
        x_label="ρ",
        y_label="Flagged (%)",
        series=tuple(series),
        y_range=(0, 100),
    )


def _present(evaluation: DetectorEvaluation) -> dict[str, Baseline]:
    return {
        name: b for name, b in BASELINES.items() if b.column in evaluation.benign.images.columns
    }


def baseline_summary(evaluation: DetectorEvaluation) -> dict[str, Any]:
    summary: dict[str, Any] = dict.fromkeys(BASELINES)
    benign, attacks = evaluation.benign, evaluation.attacks
    for name, baseline in _present(evaluation).items():
        column, sign, flags = baseline.column, baseline.sign, baseline.flag_column
        value, interval = charts.area(attacks, benign, column, sign) if attacks else (None, None)
        summary[name] = {
            "auroc": value,
            "auroc_interval": interval,
            **rate_summary(flagged_rate(attacks, flags), "detection_rate"),
            **rate_summary(flagged_rate([benign], flags), "false_alarm_rate"),
            "sets": [
                {
                    "name": p.name,
                    "auroc": auroc(sign * p.images[column], sign * benign.images[column]),
                }
                for p in evaluation.to_catch
            ],
        }
    return summary


def baseline_table(evaluation: DetectorEvaluation) -> Table:
    baselines = _present(evaluation).values()
    signs = {"lcr": 1} | {baseline.column: baseline.sign for baseline in baselines}
    table = charts.comparison_table(evaluation, signs, "Mutants against the baselines")
    flags = ["flagged", *(baseline.flag_column for baseline in baselines)]
    groups = [
        ("Attacks caught", evaluation.attacks, ATTACKS),
        ("False alarms", [evaluation.benign], evaluation.benign.where),
    ]
    rates = (
        (
            Cell(name, images),
            *(
                flagged_rate(parts, flag).cell((*images, Condition(flag, "=", True)))
                for flag in flags
            ),
        )
        for name, parts, images in groups
        if parts
    )
    caption = f"{table.caption} The rates at the foot are at each detector's own threshold."
    return replace(table, rows=(*table.rows, *rates), caption=caption)
