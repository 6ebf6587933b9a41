"""The ways in which a reconstruction's skip connections are placed and moved."""

from collections.abc import Iterator
from itertools import product

from fissure.engine.importers.architecture.priors import Priors
from fissure.engine.importers.architecture.sequential import SequentialBuilder, SequentialPlan, Skip

_SIDES = ("before", "after")  # of a block: where a pool that is in it or beside it goes


class SkipMoves:
    """Proposes plans. Not all of them can be built: see `SequentialBuilder.is_wired`."""

    def __init__(self, builder: SequentialBuilder, priors: Priors) -> None:
        self._builder = builder
        self._priors = priors

    def repeated(self, layout: SequentialPlan) -> Iterator[SequentialPlan]:
        """Puts one kind of skip connection wherever it fits, since authors repeat their blocks."""
        options = self._priors.options
        kinds = dict.fromkeys(skip for stage in options for skip in stage["skip"] if skip)
        for skip, side in product(kinds, _SIDES):
            plan, free = layout, 0
            for index in range(len(options)):
                if skip in options[index]["skip"] and index + 1 - skip.span >= free:
                    plan, free = self._with_block(plan, index, skip, side), index + 1
            if plan != layout:
                yield from self._builder.with_endings(plan)

    def rewired(self, plan: SequentialPlan) -> Iterator[SequentialPlan]:
        """Adds, changes or removes one skip connection, or moves a pool to its other end."""
        for index, options in enumerate(self._priors.options):
            if plan.choices[index].skip:
                yield self._priors.changed(plan, [index], "skip", None)
            for skip, side in product(filter(None, options["skip"]), _SIDES):
                yield from self._builder.with_endings(self._with_block(plan, index, skip, side))

    def _with_block(self, plan: SequentialPlan, last: int, skip: Skip, side: str) -> SequentialPlan:
        """Ends a skip connection at `last`, and clears whatever is in its way."""
        changed = self._priors.changed
        first = last + 1 - skip.span
        block = range(first, last + 1)
        crossing = [
            end
            for end, choice in enumerate(plan.choices)
            if choice.skip and first <= end < last + choice.skip.span
        ]
        plan = changed(changed(plan, crossing, "skip", None), [last], "skip", skip)
        plan = changed(plan, block, "padding", "same")
        if not self._builder.stages[last].shortcut:
            plan = changed(plan, block, "stride", 1)
        places = range(max(first - 1, 0), last + 1)
        windows = [plan.choices[place].window for place in places if plan.choices[place].window]
        ends = [places[0], last] if len(windows) > 1 or side == "before" else [last]
        plan = changed(plan, places, "window", None)
        for end, window in zip(ends, windows, strict=False):
            plan = changed(plan, [end], "window", window)
        return plan
