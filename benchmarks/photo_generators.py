"""What the test generators must achieve on the ants and bees, for `benchmarks.photo_methods`."""

from collections.abc import Callable
from functools import partial
from typing import Any

Summary = dict[str, Any]
Quality = tuple[str, bool]  # in words, and whether it meets its aim


def patterns(least: int, summary: Summary) -> Quality:
    counts = {name: one["confirmed"] for name, one in summary["patterns"].items()}
    listed = ", ".join(f"{name} {count}" for name, count in counts.items())
    text = f"Confirmed from the {summary['seeds']} least sure seeds: {listed}"
    return text, sum(map(bool, counts.values())) >= least


def seeds_broken(least_share: float, summary: Summary, seeds: str = "random seeds") -> Quality:
    low, high = summary["success_rate_interval"]
    text = (
        f"Breaks {summary['seeds_broken']} of {summary['seeds']} {seeds} ({low:.2f}–{high:.2f}), "
        f"by a median relative change of {summary['median_relative_distance'] or 0:.2g}"
    )
    return text, summary["seeds_broken"] > 0 and summary["success_rate"] >= least_share


def comparison(summary: Summary) -> Quality:
    each = summary["generators"]
    listed = ", ".join(f"`{one['method']}` {one['seeds_broken']}" for one in each)
    return f"Seeds broken of {each[0]['seeds']}: {listed}", True


GENERATORS: dict[str, Callable[[Summary], Quality]] = {
    "kuk": partial(patterns, 2),
    "kuk-gradient": partial(patterns, 4),
    "fol-fuzz": partial(seeds_broken, 0.5),
    "deephunter": partial(seeds_broken, 0),
    "tensorfuzz": partial(seeds_broken, 0, seeds="least sure seeds"),
    **dict.fromkeys(("deepxplore", "dlfuzz", "adapt"), partial(seeds_broken, 0)),
    "compare-generators": comparison,
}
