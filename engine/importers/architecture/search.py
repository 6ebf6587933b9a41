"""Reconstructs a sequential network: the usual forms first, then one change at a time."""

from collections.abc import Generator, Iterable, Iterator
from itertools import chain, product

from fissure.engine.data.shapes import Fit
from fissure.engine.importers.architecture.clues import Activation
from fissure.engine.importers.architecture.layouts import input_shapes, layouts
from fissure.engine.importers.architecture.priors import GEOMETRY, STYLE, Priors
from fissure.engine.importers.architecture.scoring import (
    Hypothesis,
    HypothesisScore,
    Scorer,
    winner,
)
from fissure.engine.importers.architecture.sequential import (
    SequentialBuilder,
    SequentialPlan,
    StageChoice,
)
from fissure.engine.importers.architecture.skips import SkipMoves
from fissure.engine.models.info import Preprocessing

# Work is counted in multiplications, not seconds, so that every computer finds the same network.
_WHOLE_SAMPLE = 2e10
_FIRST_ROUND = 6e10
_WHOLE_SEARCH = 1e12
_SMALL_NETWORK = 4e6
_MOST_ROUNDS = 10
_MOST_LAYOUTS = 48
_MOST_RIVALS = 32
_RIVALS_START = 32  # images
_CLEAR_LEAD = 3.0  # in loss with the prior, beyond the luck of the sample: 20 times as likely


class SequentialSearch:
    def __init__(self, builder: SequentialBuilder, scorer: Scorer) -> None:
        self.builder = builder
        self.plans: dict[Hypothesis, SequentialPlan] = {}
        self._scorer = scorer
        self._priors = Priors(builder)
        self._skips = SkipMoves(builder, self._priors)
        self._shapes = input_shapes(builder, scorer.sample.dataset.info.shape)
        self._layouts: list[SequentialPlan] = []
        self._preprocessings: dict[int, list[Preprocessing]] = {}  # by the number of channels
        self._settled: set[tuple[int, ...]] = set()

    def run(self) -> Generator[None, None, HypothesisScore | None]:
        """Returns the best reconstruction, or None if no image size suits the layers."""
        found = yield from layouts(self.builder, self._priors, self._shapes)
        found = list(filter(self.builder.is_wired, found))
        self._layouts = found[:_MOST_LAYOUTS]
        if not found:
            return None
        work = self.builder.multiplications(found[0])
        rows = self._scorer.first(max(int(_WHOLE_SAMPLE / work), 64))
        start = min(max(len(rows) // 16, 16), 64 if work < _SMALL_NETWORK else 32)
        most = min(max(int(_FIRST_ROUND / work / start), 32), 256)
        # Skip connections have places of their own, or likelier plans would crowd them out.
        seeds = self._hypotheses(self._seeds(), most)
        seeds += self._hypotheses(self._residual_seeds(), most // 2)
        finalists = yield from self._scorer.race(seeds, rows, start)
        best = winner(finalists)
        rounds = int(_WHOLE_SEARCH / work / (most * start + 4 * len(rows)))
        for _ in range(min(max(rounds, 2), _MOST_ROUNDS)):
            # One that fell in an early round may only have been unlucky, and can run again.
            self._settled |= {score.hypothesis.path for score in finalists}
            doubtful = not self._scorer.convinces(best)
            plans = [*self._neighbours(self.plans[best.hypothesis], doubtful)]
            for plan in (self.plans[score.hypothesis] for score in finalists):
                plans += [plan._replace(preprocessing=kind) for kind in self._usual(plan)]
            rewired = self._hypotheses(self._skips.rewired(self.plans[best.hypothesis]), most // 2)
            others = [*self._hypotheses(plans, most), *rewired]
            if not others:
                break
            order = rows if doubtful else best.least_sure
            finalists = yield from self._scorer.race(others, order, start)
            better = [s for s in (f.reordered(order) for f in finalists) if s.beats(best)]
            if not better:
                break
            best = winner(better)
        usual = [found[0]._replace(preprocessing=kind) for kind in self._usual(found[0])[:2]]
        self._settled.clear()
        return (yield from self._scorer.unless_attacked(best, self._hypotheses(usual, len(usual))))

    def rival(self, best: HypothesisScore) -> Generator[None, None, HypothesisScore | None]:
        """Finds other skip connections that fit about as well as `best`, with other answers."""
        self._settled = {best.hypothesis.path}
        others = self._hypotheses(self._skips.rewired(self.plans[best.hypothesis]), _MOST_RIVALS)
        if not others:
            return None
        rows = self._scorer.first(len(best.losses))
        finalists = yield from self._scorer.race(others, rows, _RIVALS_START)
        close = (s for s in finalists if s.total < best.total + _CLEAR_LEAD + best.luck(s))
        return next((score for score in close if score.disagreements(best)), None)

    def _hypotheses(self, plans: Iterable[SequentialPlan], most: int) -> list[Hypothesis]:
        """Takes the likeliest of the plans that are new."""
        wired = filter(self.builder.is_wired, dict.fromkeys(plans))
        costs = {plan: self._prior(plan) for plan in wired}
        hypotheses: list[Hypothesis] = []
        seen = set(self._settled)
        for plan in sorted(costs, key=costs.__getitem__):
            if len(hypotheses) == most:
                break
            layers = self.builder.layers(plan)
            hypothesis = Hypothesis(layers, plan.shape, Fit(), plan.preprocessing, costs[plan])
            if hypothesis.path not in seen:
                seen.add(hypothesis.path)
                self.plans[hypothesis] = plan
                hypotheses.append(hypothesis)
        return hypotheses

    def _prior(self, plan: SequentialPlan) -> float:
        unusual = 0.3 * self._usual(plan).index(plan.preprocessing)
        return self._priors.of_plan(plan) + self._shapes[plan.shape] + unusual

    def _usual(self, plan: SequentialPlan) -> list[Preprocessing]:
        channels = plan.shape[0]
        if channels not in self._preprocessings:
            self._preprocessings[channels] = self._scorer.preprocessings(plan.shape, Fit())
        return self._preprocessings[channels]

    def _seeds(self) -> Iterator[SequentialPlan]:
        changed = self._priors.changed
        every = range(len(self.builder.stages))
        for place, layout in enumerate(self._layouts):
            usual = self._usual(layout)
            yield from (layout._replace(preprocessing=p) for p in usual[: None if place < 3 else 2])
            if place < 3:
                # Changes that wreck a network, so that no small step would lead towards them.
                styles = [layout._replace(channels_last=not layout.channels_last)]
                styles += [changed(layout, every, "order", order) for order in ("anp", "apn")]
                for name, pool in product(("Tanh", "Sigmoid"), ("max", "average")):
                    styled = changed(layout, every, "activation", Activation(name))
                    styles.append(changed(styled, every, "pool", pool))
                for style, preprocessing in product(styles, usual[:2]):
                    yield style._replace(preprocessing=preprocessing)

    def _residual_seeds(self) -> Iterator[SequentialPlan]:
        for plan in chain.from_iterable(map(self._skips.repeated, self._layouts)):
            yield from (plan._replace(preprocessing=kind) for kind in self._usual(plan)[:2])

    def _neighbours(self, plan: SequentialPlan, doubtful: bool) -> Iterator[SequentialPlan]:
        changed = self._priors.changed
        yield from (plan._replace(preprocessing=other) for other in self._usual(plan))
        yield plan._replace(channels_last=not plan.channels_last)
        convs, count = self.builder.convs, len(plan.choices)
        groups = [range(count), range(convs), range(convs, count), *([i] for i in range(count))]
        for group, field in product(groups, STYLE):
            values = dict.fromkeys(v for i in group for v in self._priors.options[i][field])
            yield from (changed(plan, group, field, value) for value in values)
        # An odd activation may only be making up for a wrong layout.
        uniform = changed(plan, range(count - 1), "activation", plan.choices[0].activation)
        bases = [plan, uniform]
        if doubtful:  # and so may the preprocessing
            bases += [uniform._replace(preprocessing=other) for other in self._usual(plan)[:2]]
        for reshaped in chain.from_iterable(map(self._reshaped, dict.fromkeys(bases))):
            yield from self.builder.with_endings(reshaped)

    def _reshaped(self, plan: SequentialPlan) -> Iterator[SequentialPlan]:
        """Varies the paddings, strides and pools. Not all of these fit the dense layer."""
        changed = self._priors.changed
        yield plan
        for layout in self._layouts:
            if layout.shape[0] == plan.shape[0]:
                pairs = zip(layout.choices, plan.choices, strict=True)
                choices = tuple(StageChoice._make(new[:3] + old[3:]) for new, old in pairs)
                yield plan._replace(shape=layout.shape, choices=choices)
        convs = range(self.builder.convs)
        for index, choice in zip(convs, plan.choices, strict=False):
            for field in GEOMETRY:
                for value in self._priors.options[index][field]:
                    yield changed(plan, [index], field, value)
            if choice.window:
                without = changed(plan, [index], "window", None)
                for other in convs[max(index - 1, 0) : index + 2]:
                    yield changed(without, [other], "window", choice.window)
                    yield changed(without, [other], "stride", choice.window.stride)
        pooling = [index for index in convs if plan.choices[index].window]
        for group in (pooling, convs, convs[1:]):
            strided = changed(changed(plan, group, "window", None), group, "stride", 2)
            yield from (strided, changed(strided, convs, "padding", "same"))
        for group, field in ((convs, "padding"), (pooling, "window")):
            for value in self._priors.options[0][field]:
                yield changed(plan, group, field, value)
