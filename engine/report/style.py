"""The colours, dashes and figures that the window and the reports have in common."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from fissure.engine.results.blocks import Bars, ColourRole, Curves, Heatmap, Scenario
from fissure.engine.results.colours import colour_names

VERDICT_TONES = {"pass": "good", "fail": "bad", "inconclusive": "warning"}


@dataclass(frozen=True)
class Colours:
    window: str
    panel: str
    card: str
    border: str
    text: str
    muted: str
    accent: str
    on_accent: str
    selected: str
    good: str
    warning: str
    bad: str
    # Okabe and Ito's colours, with fixed meanings
    clean: str
    adversarial: str = "#D55E00"
    detected: str = "#CC79A7"
    retrained: str = "#009E73"
    orange: str = "#E69F00"
    sky: str = "#56B4E9"

    def series(self, roles: Sequence[ColourRole]) -> list[str]:
        return [getattr(self, role) for role in colour_names(roles)]


LIGHT = Colours(
    window="#F3F4F6",
    panel="#E9EBEF",
    card="#FFFFFF",
    border="#D3D7DE",
    text="#1B1F27",
    muted="#5C6573",
    accent="#0072B2",
    on_accent="#FFFFFF",
    selected="#D2E5F3",
    good="#00795A",
    warning="#8F6200",
    bad="#B94700",
    clean="#0072B2",
)
DARK = Colours(
    window="#1B1E23",
    panel="#15171B",
    card="#252930",
    border="#3A404A",
    text="#E7E9ED",
    muted="#9BA4B2",
    accent="#56B4E9",
    on_accent="#0C1A24",
    selected="#24445A",
    good="#3CC79E",
    warning="#E6B245",
    bad="#F58A45",
    clean="#3D9BD6",
)


def dash_numbers(plot: Curves) -> list[int]:
    """Numbers each series' dash pattern: 0 is solid and 1 dashed. The rest are the drawer's.

    Dashes tell lines apart without colour, unless the method gives them a meaning.
    """
    styles = [series.style for series in plot.series]
    if "dashed" in styles:
        return [int(style == "dashed") for style in styles]
    return [styles[:place].count("line") for place in range(len(styles))]


def cell_text(plot: Heatmap, value: float) -> str:
    """The figure in a cell. It never rounds to 0% or 100% what is neither."""
    if plot.unit == "count":
        return f"{value:,.0f}"
    return "<1%" if 0 < value < 1 else ">99%" if 99 < value < 100 else f"{value:.0f}%"


def bar_decimals(plot: Bars) -> int:
    """The same for every bar: none for counts, one for percentages, and more for small figures."""
    sizes = [abs(height) for height in plot.heights if math.isfinite(height)]
    if plot.y_range == (0, 100):
        return 1
    if all(size % 1 == 0 for size in sizes):
        return 0
    return max(1 - math.floor(math.log10(max(sizes))), 1)


def x_text(plot: Curves, x: float) -> str:
    return f"{255 * x:.3g}/255" if plot.x_unit == "levels" and x else f"{x:.4g}"


def level_ticks(plot: Curves) -> list[tuple[float, str]]:
    """A handful of places for an axis in 255ths, a power of two apart."""
    places = [x for series in plot.series for x in series.x]
    furthest = 255 * max([*places, *(plot.x_range or ())], default=0)
    step = 2.0 ** math.ceil(math.log2(max(furthest, 0.1) / 5))
    ticks = [step * count / 255 for count in range(int(furthest / step + 1e-6) + 1)]
    return [(tick, x_text(plot, tick)) for tick in ticks]


def outcome_word(scenario: Scenario) -> str:
    return scenario.outcome.capitalize() if scenario.outcome else "Not yet known"


def standing(scenario: Scenario) -> str:
    return "Required" if scenario.required else "Not required"


def shortened(text: str, longest: int) -> str:
    return text if len(text) <= longest else f"{text[: longest - 1]}…"


def first_few(names: Sequence[str], most: int = 12) -> str:
    return ", ".join(names if len(names) <= most else [*names[:most], "…"])
