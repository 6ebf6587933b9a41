"""The figures by which orders are compared. Every order meets the same table of patch trials."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec import Struct

from fissure.engine.columns import Columns
from fissure.engine.data.imageset import ImageSet
from fissure.engine.progress import Steps
from fissure.engine.selection.decay import Fit, fit_decay
from fissure.engine.selection.faults import (
    Interval,
    apfd,
    apfd_interval,
    best_apfd,
    f_measures,
    inc,
)

UNITS = ("inputs", "patches")
_BOOTSTRAP_DRAWS = 200


@dataclass(frozen=True)
class Protocol:
    trials: int
    candidates: int
    repeats: int
    seed: int


class Standing(Struct, frozen=True):
    """One order's figures: APFD by kind of fault, the others by unit."""

    apfd: dict[str, float | None]
    apfd_interval: dict[str, Interval | None]
    f_measure: dict[str, float | None]
    inc: dict[str, float | None]
    inc_interval: dict[str, Interval | None]


class Assessment(Struct, frozen=True):
    """It is also the method's summary."""

    images: int
    trials: int
    candidates: int
    lists: int  # those in which a patch succeeded
    faults: dict[str, int]
    best_apfd: dict[str, float | None]
    fit: Fit | None
    orderings: dict[str, Standing]


def assess(
    images: ImageSet,
    patches: Columns,
    ranks: dict[str, np.ndarray],
    labelled: bool,
    protocol: Protocol,
) -> Steps[Assessment]:
    """`ranks` must end with random order."""
    first_trial, every = patches["first_trial"], np.ones(len(images), bool)
    kinds = {"vulnerable": (first_trial > 0, every)}  # the faults, and the images that count
    if labelled:  # the paper also counts a patch that changes an answer which was wrong already
        right = images["correct"]
        kinds |= {"broken": (first_trial > 0, right), "mistakes": (~right, every)}
    table, random = np.stack(list(ranks.values()))[:-1], np.random.default_rng(protocol.seed)
    lists = _lists(np.arange(len(images)), protocol, random)
    efforts = f_measures(table, first_trial, protocol.trials, lists)
    bounds = yield from _inc_bounds(table, first_trial, images.source, protocol, random)
    standings = {}
    for row, (by, places) in enumerate(ranks.items()):
        order, areas, intervals = np.argsort(places), {}, {}
        for kind, (faulty, counted) in kinds.items():
            yield row / len(ranks)
            rows = order[counted[order]]
            areas[kind] = apfd(faulty[rows])
            intervals[kind] = apfd_interval(faulty[rows], images.source[rows])
        blank = dict.fromkeys(UNITS)
        standings[by] = Standing(
            areas,
            intervals,
            blank if efforts is None else _by_unit(efforts[row]),
            blank if efforts is None else _by_unit(inc(efforts[row], efforts[-1])),
            blank if bounds is None else _by_unit(bounds[row]),
        )
    return Assessment(
        len(images),
        protocol.trials,
        lists.shape[1],
        int((first_trial[lists] > 0).any(1).sum()),
        {kind: int(faulty[counted].sum()) for kind, (faulty, counted) in kinds.items()},
        {kind: best_apfd(faulty[counted]) for kind, (faulty, counted) in kinds.items()},
        fit_decay(images["pd"], patches["eff"]),
        standings,
    )


def _by_unit(values: np.ndarray) -> dict[str, Any]:
    return dict(zip(UNITS, values.tolist(), strict=True))


def _lists(rows: np.ndarray, protocol: Protocol, random: np.random.Generator) -> np.ndarray:
    """With no images to spare, every repeat would be the same list."""
    if len(rows) <= protocol.candidates:
        return rows[None]
    draws = (random.choice(rows, protocol.candidates, False) for _ in range(protocol.repeats))
    return np.stack(list(draws))


def _inc_bounds(
    ranks: np.ndarray,
    first_trial: np.ndarray,
    source: np.ndarray,
    protocol: Protocol,
    random: np.random.Generator,
) -> Steps[np.ndarray | None]:
    """Orders by units by the two ends of a 95% bootstrap interval over source images."""
    sources, cluster = np.unique(source, return_inverse=True)
    savings = []
    for _ in range(_BOOTSTRAP_DRAWS):
        yield None
        times = np.bincount(random.integers(len(sources), size=len(sources)), None, len(sources))
        lists = _lists(np.repeat(np.arange(len(source)), times[cluster]), protocol, random)
        if (efforts := f_measures(ranks, first_trial, protocol.trials, lists)) is not None:
            savings.append(inc(efforts, efforts[-1]))
    return np.moveaxis(np.percentile(savings, [2.5, 97.5], axis=0), 0, 2) if savings else None
