"""The missed and false alarms of a `Threshold` block, as figures and as a table."""

from collections.abc import Sequence

from fissure.engine.core.wording import percent
from fissure.engine.results.blocks import Block, Cell, Condition, Headline, Table, Threshold
from fissure.engine.results.stats import Rate

_TABULATED = (0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95)


def alarm_figures(block: Threshold, place: int) -> tuple[Headline, Headline]:
    """At the threshold that has this place in the block's list."""
    threshold, counts = block.thresholds[place], (block.missed[place], block.false_alarms[place])
    missed, false = map(Rate, counts, block.totals, block.independent or block.totals)
    return (
        missed.headline(
            "Missed alarms",
            f"Images of “{block.alarm.name}” that raise no alarm.",
            (*block.alarm.images, Condition(block.column, "<", threshold)),
        ),
        false.headline(
            "False alarms",
            f"Images of “{block.other.name}” that raise it.",
            (*block.other.images, Condition(block.column, "≥", threshold)),
        ),
    )


def alarms_of(blocks: Sequence[Block]) -> dict[str, list[tuple[Headline, Headline]]]:
    """The figures at every threshold, by the title of each such block."""
    return {
        block.title: [alarm_figures(block, place) for place in range(len(block.thresholds))]
        for block in blocks
        if isinstance(block, Threshold)
    }


def alarm_table(block: Threshold) -> Table:
    """A few thresholds, for where nothing can slide."""
    usual, rows = block.place_of(block.chosen), []
    for place in sorted({usual, *map(block.place_of, _TABULATED)}):
        name = percent(block.thresholds[place]) + (" (in use)" if place == usual else "")
        figures = alarm_figures(block, place)
        rows.append((Cell(name), *(Cell(f"{f.value}\n{f.detail}", f.images) for f in figures)))
    header = (f"Alarm for “{block.alarm.name}” from", "Missed alarms", "False alarms")
    return Table(block.title, block.caption, header, tuple(rows))
