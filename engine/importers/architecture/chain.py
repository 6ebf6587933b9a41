"""Puts layers in the order in which each one's output fits the next one's input."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

from fissure.engine.importers.architecture.stored import LayerWeights, of_kind

MOST_STAGES = 40
_MOST_TRIES = 2000
_MOST_CHANNELS = 4
# By the layer's own name, or its Sequential's: a whole block may be called "residual" too.
_NAMED_SHORTCUT = re.compile(r"(short|skip|downsample|identity)[^.]*[.\d]*$", re.IGNORECASE)

_Shortcuts = dict[LayerWeights, list[LayerWeights]]  # each with the block that it goes round


@dataclass(eq=False)
class ChainStage:
    """A convolution or dense layer, with the small layers that belong to it."""

    layer: LayerWeights
    channels: int  # that come in
    before: LayerWeights | None = None  # a normalisation of the image, or of the flattened features
    norm: LayerWeights | None = None
    slopes: LayerWeights | None = None  # of a PReLU
    shortcut: "ChainStage | None" = None  # a convolution on a skip connection that ends here
    span: int = 0  # the stages that this shortcut goes round

    @property
    def is_conv(self) -> bool:
        return self.layer.kind == "conv"

    @property
    def stored(self) -> list[LayerWeights]:
        own = [part for part in (self.before, self.layer, self.norm, self.slopes) if part]
        return own + (self.shortcut.stored if self.shortcut else [])


def chain(layers: Sequence[LayerWeights]) -> list[ChainStage]:
    """Orders the layers as one sequence, shortcuts and a layer or two aside, or gives none."""
    main = of_kind(layers, "conv") + of_kind(layers, "dense")
    if not main or len(main) > MOST_STAGES or of_kind(layers, "other"):
        return []
    if (shortcuts := _shortcuts(main)) and (stages := _joined(main, layers, shortcuts)):
        return stages
    for unused in range(3 if len(main) <= 12 else 1):
        for kept in combinations(main, len(main) - min(unused, len(main) - 1)):
            if stages := _joined(list(kept), layers, {}):
                return stages
    return []


def _joined(
    main: list[LayerWeights], layers: Sequence[LayerWeights], shortcuts: _Shortcuts
) -> list[ChainStage]:
    if not (ordered := _ordered([layer for layer in main if layer not in shortcuts])):
        return []
    inputs = [ordered[0].inputs, *(layer.width for layer in ordered)]
    stages = [ChainStage(*pair) for pair in zip(ordered, inputs, strict=False)]
    beside = [ChainStage(layer, layer.inputs) for layer in shortcuts]
    for shortcut, block in zip(beside, shortcuts.values(), strict=True):
        first = ordered.index(block[0])
        if ordered[first : first + len(block)] != block or inputs[first] != shortcut.channels:
            return []
        last = stages[first + len(block) - 1]
        last.shortcut, last.span = shortcut, len(block)
    owners = sorted(stages + beside, key=lambda s: main.index(s.layer)) if beside else stages
    attached = _attach_norms(owners, layers) and _attach_slopes(stages, layers)
    return stages if attached and not any(shortcut.before for shortcut in beside) else []


def _shortcuts(main: list[LayerWeights]) -> _Shortcuts:
    """Finds each convolution that takes and gives the same as a block beside it in the file."""
    convs = of_kind(main, "conv")
    found: _Shortcuts = {}
    for layer in sorted(convs, key=_signs_of_shortcut)[::-1]:  # of equals, the later one
        if _signs_of_shortcut(layer) < 2 or not all(side % 2 for side in layer.kernel):
            continue
        place = convs.index(layer)
        taken = {conv for shortcut, block in found.items() for conv in (shortcut, *block)}
        for span in (2, 3, 1):
            for block in (convs[:place][-span:], convs[place + 1 :][:span]):
                if (
                    len(block) == span
                    and not taken & {layer, *block}
                    and (block[0].inputs, block[-1].width) == (layer.inputs, layer.width)
                    and all(map(_may_follow, block, block[1:]))
                ):
                    found.setdefault(layer, block)
    return found


def _signs_of_shortcut(layer: LayerWeights) -> int:
    named = bool(_NAMED_SHORTCUT.search(layer.name))
    return named + (layer.kernel == (1, 1)) + (layer.inputs != layer.width)


def _ordered(layers: list[LayerWeights]) -> list[LayerWeights]:
    """Keeps the file's order if it fits, or else finds the fitting one that departs latest."""
    if all(map(_may_follow, [None, *layers], layers)):
        return layers
    waiting: list[list[LayerWeights]] = [[]]
    for _ in range(_MOST_TRIES):
        if not waiting:
            break
        start = waiting.pop()
        rest = [layer for layer in layers if layer not in start]
        if not rest:
            return start
        last = start[-1] if start else None
        for layer in reversed(of_kind(rest, "conv") or rest):
            grouped = last and layer.kind == "conv" and layer.inputs not in (1, last.width)
            if _may_follow(last, layer) and not grouped:
                waiting.append([*start, layer])
    return []


def _may_follow(last: LayerWeights | None, layer: LayerWeights) -> bool:
    if last is None:
        return layer.kind == "dense" or layer.inputs <= _MOST_CHANNELS
    if layer.kind == "conv":
        groups, left = divmod(last.width, layer.inputs)
        depthwise = layer.inputs == 1 and layer.width % groups == 0
        return last.kind == "conv" and not left and (groups == 1 or depthwise)
    return layer.inputs % last.width == 0 if last.kind == "conv" else layer.inputs == last.width


def _attach_norms(stages: list[ChainStage], layers: Sequence[LayerWeights]) -> bool:
    norms = of_kind(layers, "batchnorm", "layernorm")
    for width in dict.fromkeys(norm.width for norm in norms):
        group = [norm for norm in norms if norm.width == width]
        owners = [stage for stage in stages if stage.layer.width == width]
        if len(group) > len(owners):
            takers = [stage for stage in stages if stage.layer.inputs == width]
            if not takers or len(group) > len(owners) + 1:
                return False
            takers[0].before = group.pop(0)
        for norm, stage in zip(group, _owners(group, owners, layers), strict=True):
            stage.norm = norm
    return True


def _attach_slopes(stages: list[ChainStage], layers: Sequence[LayerWeights]) -> bool:
    slopes, hidden = of_kind(layers, "slopes"), stages[:-1]
    if len(slopes) > len(hidden):
        return False
    if len(slopes) == 1 and slopes[0].width == 1:
        slopes *= len(hidden)
    for layer, stage in zip(slopes, _owners(slopes, hidden, layers), strict=True):
        if layer.width not in (1, stage.layer.width):
            return False
        stage.slopes = layer
    return True


def _owners(
    small: list[LayerWeights], stages: list[ChainStage], layers: Sequence[LayerWeights]
) -> list[ChainStage]:
    """Finds a stage for each small layer: the one before it in the file, or with its number."""
    if len(small) == len(stages):
        return stages
    place = {layer: position for position, layer in enumerate(layers)}
    main = of_kind(layers, "conv", "dense")
    preceding = [[None, *(m for m in main if place[m] < place[s])][-1] for s in small]
    by_place = [stage for stage in stages if stage.layer in preceding]
    numbers = [_numbers(layer) for layer in small]
    by_number = [stage for stage in stages if _numbers(stage.layer) in numbers]
    return next(found for found in (by_place, by_number, stages) if len(found) >= len(small))[
        : len(small)
    ]


def _numbers(layer: LayerWeights) -> list[str]:
    return re.findall(r"\d+", layer.name)
