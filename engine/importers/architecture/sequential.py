"""One way of joining a chain of layers into a network: the choices that weights leave open."""

import math
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from torch import Tensor, nn

from fissure.engine.data.shapes import Shape
from fissure.engine.importers.architecture import stored
from fissure.engine.importers.architecture.chain import ChainStage
from fissure.engine.importers.architecture.clues import Activation, Clues, Window, square
from fissure.engine.importers.translation import output_size, same_padding
from fissure.engine.models.info import Preprocessing

Size = tuple[int, int]
LayerSpec = tuple[Any, ...]  # the kind of a layer, then whatever settles it

RELU, LINEAR = Activation("ReLU"), Activation("Identity")
_OPENING = ("norm", "activation", "slopes")
# Where a skip connection joins the stage that it ends in: the steps that follow the sum.
_AFTER_THE_SUM = {
    "early": ("pool", "dropout", "activation", "slopes"),  # relu(x + f(x)), as in ResNet
    "late": ("pool", "dropout"),  # x + relu(f(x)), as in ResNet-9
    "bare": ("pool", "dropout"),  # x + f(x), with no activation
    "raw": ("pool", "dropout", *_OPENING),  # x + f(relu(norm(x))): pre-activation
}


class Skip(NamedTuple):
    """A skip connection, which is a choice of the last stage that it goes round."""

    span: int  # in stages
    joins: str  # a key of _AFTER_THE_SUM


class StageChoice(NamedTuple):
    padding: int | str = 0  # pixels, or "same"
    stride: int = 1
    window: Window | None = None
    pool: str = "max"
    activation: Activation = RELU
    order: str = "nap"  # of the normalisation, the activation and the pool
    skip: Skip | None = None
    groups: int = 1  # of a GroupNorm

    @property
    def is_bare(self) -> bool:
        return self.skip is not None and self.skip.joins == "bare"


class SequentialPlan(NamedTuple):
    shape: Shape
    choices: tuple[StageChoice, ...]
    summary: str  # how the last feature maps shrink to the dense layer: "", "average" or "max"
    channels_last: bool  # the order in which they are flattened
    preprocessing: Preprocessing = Preprocessing()


class _StageSteps(NamedTuple):
    own: list[LayerSpec]  # up to its layer, or to the sum of its skip connection
    after: list[LayerSpec]


class _Skipped(nn.Module):
    def __init__(self, main: nn.Module, shortcut: nn.Module) -> None:
        super().__init__()
        self.main, self.shortcut = main, shortcut

    def forward(self, x: Tensor) -> Tensor:
        return self.main(x) + self.shortcut(x)


class SequentialBuilder:
    """Turns plans for one chain into layers. Equal steps share one layer."""

    def __init__(self, stages: Sequence[ChainStage], clues: Clues, keras: bool) -> None:
        self.stages = stages
        self.clues = clues
        self.keras = keras
        self.convs = sum(stage.is_conv for stage in stages)
        self._layers: dict[LayerSpec, nn.Module] = {}

    @property
    def area(self) -> int:
        """Gives the number of positions that the last feature maps must have."""
        if self.convs == len(self.stages):
            return 1
        first_dense = self.stages[self.convs]
        return first_dense.layer.inputs // first_dense.channels

    def convolved(self, index: int, choice: StageChoice, size: Size) -> Size:
        axes = zip(size, self._reach(index), self._padding(index, choice, size), strict=True)
        height, width = (output_size(n, reach, choice.stride, pads) for n, reach, pads in axes)
        return height, width

    def sizes(self, plan: SequentialPlan) -> list[Size]:
        """Gives each convolution's input size, then the last output's. Empty if nothing is left."""
        found = [plan.shape[1:]]
        for index, choice in enumerate(plan.choices[: self.convs]):
            found.append(pooled(self.convolved(index, choice, found[-1]), choice.window))
            if min(found[-1]) < 1:
                return []
        return found

    def summaries(self, size: Size) -> list[str]:
        if not self.convs or size[0] * size[1] == self.area:
            return [""]
        side = round(self.area**0.5)
        return ["average", "max"] if side**2 == self.area and side < min(size) else []

    def with_endings(self, plan: SequentialPlan) -> list[SequentialPlan]:
        """Gives the plan with each ending that leaves what the dense layer takes."""
        sizes = self.sizes(plan)
        return [plan._replace(summary=one) for one in self.summaries(sizes[-1])] if sizes else []

    def multiplications(self, plan: SequentialPlan) -> int:
        """Estimates the work for one image."""
        total = sum(stage.layer.weight.numel() for stage in self.stages[self.convs :])
        for index, size in enumerate(self.sizes(plan)[:-1]):
            height, width = self.convolved(index, plan.choices[index], size)
            layer = self.stages[index].layer
            total += height * width * (layer.weight.numel() + 100 * layer.width)  # with traffic
        return total

    def is_wired(self, plan: SequentialPlan) -> bool:
        """Whether each skip connection adds maps of one size, and crosses no other."""
        skips = {index: choice.skip for index, choice in enumerate(plan.choices) if choice.skip}
        sizes = self.sizes(plan) if skips else []
        for last, skip in skips.items():
            first = last + 1 - skip.span
            if any(choice.skip or choice.window for choice in plan.choices[first:last]):
                return False
            if skip.joins == "raw" and skips.get(first - 1, skip).joins != "raw":
                return False  # the block before has used up the activation
            if last < self.convs:
                stride = self._shortcut_stride(plan, last)
                carried = tuple((length - 1) // stride + 1 for length in sizes[first])
                if carried != self.convolved(last, plan.choices[last], sizes[last]):
                    return False
        return True

    def _shortcut_stride(self, plan: SequentialPlan, index: int) -> int:
        block = plan.choices[index + 1 - self.stages[index].span : index + 1]
        return math.prod(choice.stride for choice in block)

    def layers(self, plan: SequentialPlan) -> tuple[nn.Module, ...]:
        return tuple(map(self._shared, self._steps(plan)))

    def in_words(self, plan: SequentialPlan) -> str:
        return ", ".join(self._words(*step) for step in self._steps(plan))

    def _dilation(self, index: int) -> int:
        return square(self.clues.stages[index].settings.get("dilation")) or 1

    def _reach(self, index: int) -> list[int]:
        return [(k - 1) * self._dilation(index) + 1 for k in self.stages[index].layer.kernel]

    def _padding(self, index: int, choice: StageChoice, size: Size) -> list[tuple[int, int]]:
        if isinstance(choice.padding, int):
            return [(choice.padding, choice.padding)] * 2
        pairs = zip(size, self._reach(index), strict=True)
        if self.keras or choice.stride == 1:
            return [same_padding(n, reach, choice.stride) for n, reach in pairs]
        return [((reach - 1) // 2,) * 2 for _, reach in pairs]

    def _steps(self, plan: SequentialPlan) -> list[LayerSpec]:
        sizes = self.sizes(plan)
        stages: list[_StageSteps] = []
        for index, choice in enumerate(plan.choices):
            own = self._weighing(plan, index, sizes)
            stages.append(_StageSteps(list(own), list(self._following(index, choice))))
            if choice.skip:
                stages = _with_skip(stages, choice.skip, self._shortcut(plan, index))
        ending = self._flattening(plan) if self.convs == len(self.stages) else ()
        return [*(step for own, after in stages for step in own + after), *ending]

    def _weighing(self, plan: SequentialPlan, index: int, sizes: list[Size]) -> Iterator[LayerSpec]:
        """Gives the steps of a stage up to its convolution or dense layer."""
        if index == self.convs:
            yield from self._flattening(plan)
        if before := self.stages[index].before:
            yield "norm", index, before, 1
        if index < self.convs:
            yield from self._convolving(index, plan.choices[index], sizes[index])
        else:
            yield "dense", index

    def _shortcut(self, plan: SequentialPlan, index: int) -> tuple[LayerSpec, ...]:
        if not (shortcut := self.stages[index].shortcut):
            return ()
        conv = "shortcut", shortcut.layer, self._shortcut_stride(plan, index)
        norm = "norm", index, shortcut.norm, plan.choices[index].groups
        return (conv, norm) if shortcut.norm else (conv,)

    def _convolving(self, index: int, choice: StageChoice, size: Size) -> Iterator[LayerSpec]:
        (top, bottom), (left, right) = self._padding(index, choice, size)
        if (top, left) != (bottom, right):
            yield "pad", (left, right, top, bottom)
            top = left = 0
        yield "conv", index, choice.stride, (top, left)

    def _flattening(self, plan: SequentialPlan) -> Iterator[LayerSpec]:
        if plan.summary:
            yield "summary", plan.summary, round(self.area**0.5)
        matters = self.area > 1 if self.convs else plan.shape[0] > 1
        yield "flatten", plan.channels_last and matters

    def _following(self, index: int, choice: StageChoice) -> Iterator[LayerSpec]:
        stage = self.stages[index]
        order = choice.order if stage.norm else choice.order.replace("n", "")
        if choice.pool == "max":
            order = order.replace("pa", "ap")  # the same function, near enough, either way
        for letter in order:
            if letter == "n":
                yield "norm", index, stage.norm, choice.groups
            elif letter == "a" and stage.slopes:
                yield "slopes", stage.slopes
            elif letter == "a" and choice.activation != LINEAR and not choice.is_bare:
                yield "activation", choice.activation
            elif letter == "p" and choice.window:
                yield "pool", choice.pool, choice.window
        dropout = self.clues.stages[index].first("dropout")
        if index == len(self.stages) - 2 and not any(c.first("dropout") for c in self.clues.stages):
            # Listed apart from the layers that it serves: this is where it nearly always goes.
            dropout = next((h for h in reversed(self.clues.anywhere) if h.rate), None)
        if dropout and dropout.rate and index < len(self.stages) - 1:
            yield "dropout", dropout.rate, dropout.channelwise and stage.is_conv

    def _shared(self, step: LayerSpec) -> nn.Module:
        if step not in self._layers:
            self._layers[step] = self._layer(*step).eval()
        return self._layers[step]

    def _layer(self, *step: Any) -> nn.Module:
        match step:
            case "skip", *branches:
                return _Skipped(*(nn.Sequential(*map(self._shared, one)) for one in branches))
            case "shortcut", layer, stride:
                padding = tuple(reach // 2 for reach in layer.kernel)
                return stored.as_conv(layer, layer.inputs, stride=stride, padding=padding)
            case "conv", index, stride, padding:
                stage = self.stages[index]
                settings = {"stride": stride, "padding": padding, "dilation": self._dilation(index)}
                return stored.as_conv(stage.layer, stage.channels, **settings)
            case "dense", index:
                return stored.as_dense(self.stages[index].layer)
            case "norm", index, layer, groups:
                eps = self.clues.stages[index].eps or (stored.KERAS_EPS if self.keras else 1e-5)
                spatial = self.stages[index].is_conv
                return stored.as_norm(layer, spatial=spatial, eps=eps, groups=groups)
            case "slopes", layer:
                return stored.filled(nn.PReLU(layer.width, device="cpu"), layer)
            case "activation", (name, slope):
                return nn.LeakyReLU(slope) if name == "LeakyReLU" else getattr(nn, name)()
            case "pool", "max", (size, stride, padding, ceil):
                return nn.MaxPool2d(size, stride, padding, ceil_mode=ceil)
            case "pool", _, (size, stride, padding, ceil):
                return nn.AvgPool2d(size, stride, padding, ceil, count_include_pad=not self.keras)
            case "summary", kind, side:
                return (nn.AdaptiveMaxPool2d if kind == "max" else nn.AdaptiveAvgPool2d)(side)
            case "pad", sides:
                return nn.ZeroPad2d(sides)
            case "dropout", rate, channelwise:
                return nn.Dropout2d(rate) if channelwise else nn.Dropout(rate)
            case "flatten", channels_last:
                return stored.FlattenChannelsLast() if channels_last else nn.Flatten()
            case _:
                raise ValueError(f"unknown step {step[0]!r}")

    def _words(self, *step: Any) -> str:
        match step:
            case "conv", index, stride, padding:
                layer = self.stages[index].layer
                words = f"conv {layer.kernel[0]}×{layer.kernel[1]}/{layer.width}"
                return words + _settings(stride if stride > 1 else 0, max(padding))
            case "dense", index:
                return f"dense {self.stages[index].layer.width}"
            case "skip", *branches:
                main, own = (", ".join(self._words(*s) for s in one) for one in branches)
                return f"a skip connection {f'through ({own}) ' if own else ''}round ({main})"
            case "shortcut", layer, stride:
                words = f"conv {layer.kernel[0]}×{layer.kernel[1]}/{layer.width}"
                return words + _settings(stride if stride > 1 else 0, 0)
            case "norm", _, layer, _ if layer.kind == "batchnorm":
                return "BatchNorm"
            case "norm", index, _, groups:
                return f"GroupNorm {groups}" if self.stages[index].is_conv else "LayerNorm"
            case "slopes", _:
                return "PReLU"
            case "activation", (name, slope):
                return f"{name} {slope:g}" if slope else name
            case "pool", kind, (size, stride, padding, ceil):
                words = f"{kind}-pool {size}{_settings(stride if stride != size else 0, padding)}"
                return f"{words} rounded up" if ceil else words
            case "summary", kind, side:
                return f"global {kind}-pool" if side == 1 else f"{kind}-pool to {side}×{side}"
            case "pad", _:
                return "“same” padding"
            case "dropout", rate, _:
                return f"dropout {rate:g}"
            case "flatten", channels_last:
                return "flatten with channels last" if channels_last else "flatten"
            case _:
                raise ValueError(f"unknown step {step[0]!r}")


def _with_skip(
    stages: list[_StageSteps], skip: Skip, shortcut: tuple[LayerSpec, ...]
) -> list[_StageSteps]:
    """Makes the last few stages into one, which adds their input to their output."""
    earlier, (*inner, last) = stages[: -skip.span], stages[-skip.span :]
    main: list[LayerSpec] = []
    if skip.joins == "raw":
        own, after = earlier[-1]
        main += [step for step in after if step[0] in _OPENING]
        earlier[-1] = _StageSteps(own, [step for step in after if step[0] not in _OPENING])
    closing = list(takewhile(lambda step: step[0] not in _AFTER_THE_SUM[skip.joins], last.after))
    main += [*(step for own, after in inner for step in own + after), *last.own, *closing]
    return [*earlier, _StageSteps([("skip", tuple(main), shortcut)], last.after[len(closing) :])]


def _settings(stride: int, padding: int) -> str:
    return (f" stride {stride}" if stride else "") + (f" padding {padding}" if padding else "")


def pooled(size: Size, window: Window | None) -> Size:
    if window is None or min(size) < 1:
        return size

    def along(length: int) -> int:
        padding = window.padding, window.padding
        if length + sum(padding) < window.size:
            return 0
        return output_size(length, window.size, window.stride, padding, ceil=window.ceil)

    return along(size[0]), along(size[1])
