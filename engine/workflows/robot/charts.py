"""RobOT's plots: round by round, strategy against strategy, and the pools' FOL."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from msgspec.structs import replace

from fissure.engine.core.wording import percent
from fissure.engine.methods.selection.select.pool import FOL_KINDS
from fissure.engine.methods.selection.select.report import BINS
from fissure.engine.methods.training.evaluation import ModelScores
from fissure.engine.methods.training.report import CLEAN, FRESH, rate_cell
from fissure.engine.results.blocks import Cell, ColourRole, Curves, Guide, Series, Table, Where
from fissure.engine.results.columns import Columns
from fissure.engine.results.plots import bin_edges, histogram_series
from fissure.engine.workflows.robot.params import RobotParams
from fissure.engine.workflows.robot.state import Retraining

ScoreName = Literal["fresh", "transfer", "clean"]
_SCORES: dict[ScoreName, tuple[str, ColourRole]] = {
    "fresh": (FRESH, "adversarial"),
    "transfer": ("Transfer", "detected"),  # not green, which would read as success
    "clean": (CLEAN, "clean"),
}


@dataclass(frozen=True)
class MeasuredModel:
    """One model's clean, transfer and robust accuracy, and the images behind each."""

    trial: Retraining | None  # None for the original model
    scores: ModelScores
    images: dict[str, Where]
    cases: Where | None = None


def _series(
    name: str, colour_role: ColourRole, part: ScoreName, points: list[tuple[float, MeasuredModel]]
) -> Series:
    known = [(x, rate, m) for x, m in points if (rate := getattr(m.scores, part))]
    return Series(
        name,
        tuple(x for x, _, _ in known),
        tuple(100 * rate.value for _, rate, _ in known),
        colour_role,
        tuple(100 * rate.bounds()[0] for _, rate, _ in known),
        tuple(100 * rate.bounds()[1] for _, rate, _ in known),
        tuple(measured.images[part] for _, _, measured in known),
    )


def by_round(models: Sequence[MeasuredModel], params: RobotParams) -> Curves:
    """`models` are the original, then each round's winner."""
    points = [(float(number), measured) for number, measured in enumerate(models)]
    applies = "the fresh attack" if params.measure == "worst-case" else "transfer"
    return Curves(
        "Round by round",
        f"On the calibration images; round 0 is the original. The requirement is for {applies}. "
        "Transfer only replays old attacks, and is not robustness. Bands are 95% intervals.",
        "Round",
        "Accuracy (%)",
        tuple(
            _series(name, colour_role, part, points)
            for part, (name, colour_role) in _SCORES.items()
        ),
        (0, 100),
        (Guide("y", 100 * params.requirement, "required"),),
        (0, max(len(models) - 1, 1)),
    )


def by_share(models: Sequence[MeasuredModel], part: ScoreName, role: str) -> Curves:
    """`models` are the original, where every line starts, then the first round's trials."""
    lines: dict[str, list[tuple[float, MeasuredModel]]] = {}
    for measured in models:
        if trial := measured.trial:
            lines.setdefault(trial.strategy, [(0, models[0])]).append((100 * trial.share, measured))
    meaning = {
        "fresh": "This is robustness: each model is attacked anew.",
        "transfer": "The paper's measure, which is not robustness.",
    }
    return Curves(
        f"{_SCORES[part][0]}, by share of cases",
        f"{meaning[part]} After one round, on the {role} images. Strategies whose bands overlap "
        "may differ only by chance.",
        "Share of the pool (%)",
        "Accuracy (%)",
        tuple(_series(strategy, "other", part, points) for strategy, points in lines.items()),
        (0, 100),
    )


def trial_table(
    title: str, caption: str, models: Sequence[MeasuredModel], kept: list[Retraining]
) -> Table:
    rows = []
    for measured in models:
        if trial := measured.trial:
            name = f"Round {trial.round}\n{trial.strategy} {percent(trial.share)}"
            if trial in kept:
                name += ", best of its round"
            cases = Cell(f"{trial.cases:,}\nof {trial.pool:,}", measured.cases)
        else:
            name, cases = "Original", Cell("–")
        rates = (rate_cell(getattr(measured.scores, p), measured.images[p]) for p in _SCORES)
        stacked = (replace(cell, text=cell.text.replace(" (", "\n(")) for cell in rates)
        rows.append((Cell(name), cases, *stacked))
    header = ("Model", "New cases", *(name for name, _ in _SCORES.values()))
    return Table(title, caption, header, tuple(rows))


def fol_by_round(pools: dict[int, Columns]) -> list[Curves]:
    """One plot for each kind of FOL, since the two cannot share an axis."""
    plots = []
    for kind, title in FOL_KINDS.items():
        values = {n: pool["fol"][pool["fol_kind"] == kind] for n, pool in pools.items()}
        if not (values := {number: fol for number, fol in values.items() if len(fol)}):
            continue
        edges = bin_edges(np.concatenate(list(values.values())), BINS)
        series = tuple(
            replace(histogram_series(f"Round {number}", fol, edges), style="line")
            for number, fol in values.items()
        )
        caption = (
            "Each round's cases, measured on the model that they fooled. The paper finds that "
            "they move towards 0 as a model gets more robust."
        )
        plots.append(Curves(f"FOL by round: {title}", caption, "FOL", "Share of cases (%)", series))
    return plots
