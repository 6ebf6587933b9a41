"""How unusual each choice is, in the units of the loss: a cost of 3 is 20 times less likely."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations
from typing import Any

from fissure.engine.importers.architecture.clues import POOLS, Activation, Window, square
from fissure.engine.importers.architecture.sequential import (
    LINEAR,
    RELU,
    SequentialBuilder,
    SequentialPlan,
    Skip,
    StageChoice,
)

CONTRADICTION = 8.0  # of what the file itself says
GEOMETRY = ("padding", "stride", "window")
STYLE = ("pool", "activation", "order", "groups")

_REPEATED = 0.2  # the share of its cost that a choice pays again in a later layer
_SWITCH = {
    "padding": 1,
    "window": 2,
    "pool": 2,
    "activation": 2.5,
    "order": 2,
    "skip": 2,
    "groups": 1,
}
_WINDOWS = {
    Window(2, 2): 0.0,
    Window(3, 2): 3.0,
    Window(3, 2, 1): 3.0,
    Window(2, 2, ceil=True): 3.0,
    Window(3, 3): 3.0,
    Window(3, 2, ceil=True): 4.0,
    Window(4, 4): 4.0,
    Window(2, 1): 4.5,
    Window(2, 2, 1): 4.5,
}
_ACTIVATIONS = {
    RELU: 0.0,
    LINEAR: 2.0,
    Activation("Tanh"): 3.0,
    Activation("Sigmoid"): 3.5,
    Activation("LeakyReLU", 0.01): 4.0,
    Activation("ELU"): 4.0,
    Activation("GELU"): 4.0,
    Activation("SiLU"): 4.5,
    Activation("LeakyReLU", 0.1): 4.5,
    Activation("LeakyReLU", 0.2): 5.0,
    Activation("LeakyReLU", 0.3): 5.5,
    Activation("SELU"): 5.5,
    Activation("ReLU6"): 5.5,
}
_ORDERS = {"nap": 0.0, "anp": 2.0, "apn": 2.5, "npa": 2.5, "pna": 3.5}
_SPANS = {2: 2.0, 3: 2.5, 1: 4.0}
_JOINS = {"early": 0.0, "late": 0.5, "bare": 0.5, "raw": 1.0}
_NAMED_RESIDUAL = re.compile("res|skip", re.IGNORECASE)

Costs = dict[Any, tuple[float, float]]  # a value -> its cost by custom, and by the file's clues


class Priors:
    def __init__(self, builder: SequentialBuilder) -> None:
        self._builder = builder
        self.options: list[dict[str, Costs]] = [
            {
                "padding": self._paddings(index),
                "stride": self._strides(index),
                "window": self._windows(index),
                "pool": self._pools(index),
                "activation": self._activations(index),
                "order": self._orders(index),
                "skip": self._skips(index),
                "groups": self._groups(index),
            }
            for index in range(len(builder.stages))
        ]

    def likeliest(self, index: int) -> StageChoice:
        options = self.options[index]
        return StageChoice(*(_cheapest(options[field]) for field in StageChoice._fields))

    def changed(
        self, plan: SequentialPlan, stages: Iterable[int], field: str, value: Any
    ) -> SequentialPlan:
        """Gives the value to those of the stages that can have it."""
        choices = list(plan.choices)
        for index in stages:
            if value in self.options[index][field]:
                choices[index] = choices[index]._replace(**{field: value})
        return plan._replace(choices=tuple(choices))

    def of_value(self, field: str, value: Any, earlier: Sequence[StageChoice]) -> float:
        """Gives a value's cost in the stage after `earlier`."""
        used = [
            getattr(choice, field)
            for index, choice in enumerate(earlier)
            if self._matters(index, field, choice)
        ]
        return self._of_value_after(used, len(earlier), field, value)

    def _of_value_after(self, used: Sequence[Any], index: int, field: str, value: Any) -> float:
        """Authors tend to repeat themselves, so a value costs less if it was `used` before."""
        options = self.options[index][field]
        custom, clued = options[value]
        if len(options) == 1 or value is None:
            return clued
        switch = _SWITCH.get(field, 0) if used and used[-1] != value else 0
        return clued + switch + custom * (_REPEATED if value in used else 1)

    def of_shrinking(self, stride: int, window: Window | None, index: int) -> float:
        """A stride takes the place of a pool: few layers have both."""
        if stride == 1 or len(self.options[index]["stride"]) == 1:
            return 0
        return 1.5 if window else -min(self.options[index]["window"].get(None, (0, 0))[1], 0.7)

    def of_ending(self, summary: str, channels_last: bool) -> float:
        builder = self._builder
        cost = 0.0 if channels_last == builder.keras else 5.0
        roles = {hint.role for hint in builder.clues.anywhere}
        if "globalmax" in roles:
            return cost + {"": 4, "average": 3, "max": 0}[summary]
        if "globalpool" in roles:
            return cost + {"": 2, "average": 0, "max": 2}[summary]
        adaptive = 8 if summary and builder.area > 1 else 0  # a pool to several positions
        return cost + adaptive + {"": 0, "average": 0.5, "max": 3}[summary]

    def of_plan(self, plan: SequentialPlan) -> float:
        cost = self.of_ending(plan.summary, plan.channels_last)
        cost += sum(self.of_shrinking(c.stride, c.window, i) for i, c in enumerate(plan.choices))
        for field in StageChoice._fields:
            used: list[Any] = []
            for index, choice in enumerate(plan.choices):
                value, matters = getattr(choice, field), self._matters(index, field, choice)
                if matters or field == "window":
                    cost += self._of_value_after(used, index, field, value)
                if matters:
                    used.append(value)
        return cost

    def _matters(self, index: int, field: str, choice: StageChoice) -> bool:
        if field in ("window", "pool") and choice.window is None:
            return False
        if (field == "skip" and not choice.skip) or (field == "activation" and choice.is_bare):
            return False
        if field == "order" and not self._builder.stages[index].norm:
            return choice.window is not None and choice.pool != "max"
        return len(self.options[index][field]) > 1

    def _paddings(self, index: int) -> Costs:
        stage = self._builder.stages[index]
        given = self._builder.clues.stages[index].settings.get("padding")
        if not stage.is_conv or given == "valid":
            return _plain({0: 0})
        if given is not None:
            return _plain({"same" if square(given) is None else square(given): 0})
        reach = max(stage.layer.kernel)
        costs: dict[Any, float] = {0: 0} if reach == 1 else {"same": 0, 0: 0.5}
        if self._has_shortcut(index):
            return _plain({next(iter(costs)): 0})
        if not self._builder.keras:
            costs |= {p: 3 + p for p in (1, 2) if p <= reach and 2 * p + 1 != reach}
        return _plain(costs)

    def _strides(self, index: int) -> Costs:
        stage = self._builder.stages[index]
        given = square(self._builder.clues.stages[index].settings.get("stride"))
        if given or not stage.is_conv:
            return _plain({given or 1: 0})
        reach = max(stage.layer.kernel)
        if self._has_shortcut(index):
            return _plain({1: 0, 2: 0.5 if reach > 1 and not stage.shortcut else 3})
        usual = {1: 0, 2: 2.2 if reach > 1 else 6, 3: 7, 4: 3 if reach > 7 else 8}
        return _plain({stride: cost for stride, cost in usual.items() if stride <= max(reach, 2)})

    def _windows(self, index: int) -> Costs:
        builder = self._builder
        if index >= builder.convs or (
            self._has_shortcut(index) and not builder.stages[index].shortcut
        ):
            return _plain({None: 0})
        seen = {hint.window: 0.0 for hint in builder.clues.anywhere if hint.window}
        windows = {window: cost + (4 if seen else 0) for window, cost in _WINDOWS.items()} | seen
        hint = builder.clues.stages[index].first(*POOLS)
        if hint and hint.window:
            return _plain({hint.window: 0})
        without, with_pool = self._pooling(index)
        return {None: (0, without), **{w: (cost, with_pool) for w, cost in windows.items()}}

    def _pooling(self, index: int) -> tuple[float, float]:
        """Gives the cost of no pool after this convolution, and of one."""
        builder = self._builder
        clues = builder.clues.stages[index]
        if clues.first(*POOLS):
            return CONTRADICTION, 0
        if clues.after is not None:
            free = sum(hint.role == "unknown" for hint in clues.after)
            if free >= 2:
                return 1.5, 0
            if not clues.complete:
                return 0, 1
            return 0, CONTRADICTION if clues.named and clues.after else 3
        following = builder.stages[index + 1 : builder.convs][:1]
        if following and following[0].layer.width == builder.stages[index].layer.width:
            return 0, 1
        return 0.7, 0

    def _pools(self, index: int) -> Costs:
        clues = self._builder.clues
        if index >= self._builder.convs:
            return _plain({"max": 0})
        if clues.stages[index].first("avgpool"):
            return {"average": (0, 0), "max": (0, CONTRADICTION)}
        if clues.stages[index].first("maxpool"):
            return {"max": (0, 0), "average": (3, CONTRADICTION)}
        seen = any(hint.role == "avgpool" for hint in clues.anywhere)
        return {"max": (0, 0), "average": (0 if seen else 3, 0)}

    def _activations(self, index: int) -> Costs:
        builder = self._builder
        stage = builder.stages[index]
        if index == len(builder.stages) - 1:
            return _plain(
                {LINEAR: 0, RELU: 2} if stage.is_conv and not stage.slopes else {LINEAR: 0}
            )
        hint = builder.clues.stages[index].first("activation")
        if stage.slopes or (hint and hint.activation and hint.activation.name != "PReLU"):
            return _plain({hint.activation if hint and hint.activation else RELU: 0})
        seen = {hint.activation: 0.0 for hint in builder.clues.anywhere if hint.activation}
        seen.pop(Activation("PReLU"), None)
        return _plain(
            {kind: cost + (1 if seen else 0) for kind, cost in _ACTIVATIONS.items()} | seen
        )

    def _orders(self, index: int) -> Costs:
        builder = self._builder
        clues = builder.clues.stages[index]
        letters = {"norm": "n", "activation": "a", **dict.fromkeys(POOLS, "p")}
        listed = [letters.get(hint.role, "?") for hint in clues.after or ()]
        costs = {}
        for order, cost in _ORDERS.items():
            wrong = sum(
                order.index(first) > order.index(second)
                for first, second in combinations(listed, 2)
                if "?" not in (first, second)
            )
            if "n" in listed and not clues.named:
                wrong += (listed[0] == "n") != (order[0] == "n")
            if builder.keras and not clues.named and order == "nap":
                cost += 2  # a Keras layer's own activation comes before its BatchNorm
            costs[order] = (cost, 5.0 * wrong)
        return costs

    def _skips(self, index: int) -> Costs:
        builder = self._builder
        stage = builder.stages[index]
        if stage.shortcut:
            return _plain(
                {Skip(stage.span, joins): _JOINS[joins] for joins in ("early", "late", "bare")}
            )
        costs: Costs = {None: (0, 0)}
        for span, cost in _SPANS.items() if index < len(builder.stages) - 1 else ():
            first = index + 1 - span
            if first < 1 or any(map(self._has_shortcut, range(first, index + 1))):
                continue
            start = builder.stages[first]
            if (
                start.channels != stage.layer.width
                or builder.stages[first - 1].is_conv != stage.is_conv
            ):
                continue
            # A Sequential that goes on past either end has no place for the sum.
            ends = builder.clues.stages[first - 1], builder.clues.stages[index]
            unbroken = not builder.keras and any(e.complete and e.after is not None for e in ends)
            custom = cost / 2 if _NAMED_RESIDUAL.search(stage.layer.name) else cost
            for joins, more in _JOINS.items():
                costs[Skip(span, joins)] = (custom + more, CONTRADICTION / 2 * unbroken)
        return costs

    def _has_shortcut(self, index: int) -> bool:
        """Whether the stage is in a block that a convolution goes round."""
        return any(stage.span > ahead for ahead, stage in enumerate(self._builder.stages[index:]))

    def _groups(self, index: int) -> Costs:
        stage = self._builder.stages[index]
        if not (stage.is_conv and stage.norm and stage.norm.kind == "layernorm"):
            return _plain({1: 0})
        usual = (8, 4, 32, 16, 2, 1, stage.norm.width)
        return _plain({n: usual.index(n) / 5 for n in usual if stage.norm.width % n == 0})


def _plain(costs: Mapping[Any, float]) -> Costs:
    return {value: (cost, 0.0) for value, cost in costs.items()}


def _cheapest(costs: Costs) -> Any:
    return min(costs, key=lambda value: sum(costs[value]))
