"""Finds by trial how a module takes its images, and which of its outputs holds the scores."""

import math
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import redirect_stdout
from typing import Any, Literal

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from fissure.engine.core.errors import HeadNeeded, UserError
from fissure.engine.data.info import DataInfo
from fissure.engine.data.readers.class_lists.reader import read_class_names
from fissure.engine.data.shapes import Shape, shape_text
from fissure.engine.importers.feed import Feed
from fissure.engine.importers.heads import fitting_heads, named_head
from fissure.engine.importers.output_kind import output_kind
from fissure.engine.importers.pytorch.user_code.execution import error_summary
from fissure.engine.importers.pytorch.user_code.placement import kept_on
from fissure.engine.models.info import Layout, ModelOptions
from fissure.engine.models.randomness import noise_images

COMMON_SIZES = (224, 32, 64, 128)
_RARER_SIZES = (28, 256, 299, 96, 48, 150, 180, 160, 100, 112, 192, 200, 227, 240, 384, 512)
_LARGEST_SIDE = 600

InputForm = Literal["image", "row", "plane"]  # a plane is a grey image with no axis for channels


class ProgramFeed(Feed, frozen=True, kw_only=True):
    form: InputForm = "image"
    head: str = ""

    def arranged(self, images: Tensor) -> Tensor:
        """Arranges a copy, since a module may change its input in place."""
        images = self.in_layout(images).clone(memory_format=torch.contiguous_format)
        if self.form == "image":
            return images
        return images.flatten(1) if self.form == "row" else images.squeeze(1)


class FedModule(nn.Module):
    """Takes NCHW, and gives one row of scores for each image."""

    def __init__(self, module: nn.Module, feed: ProgramFeed) -> None:
        super().__init__()
        self.module = module
        self.feed = feed

    def heads(self, images: Tensor) -> dict[str, Tensor]:
        with redirect_stdout(sys.stderr), kept_on(images.device):  # stdout may be carrying JSON
            output = self.module(self.feed.arranged(images))
        return {name: t for name, t in _named(output, "") if _holds_scores(t, len(images))}

    def forward(self, images: Tensor) -> Tensor:
        scores = self.heads(images)[self.feed.head]
        return scores if scores.ndim == 2 else scores.reshape(len(images), -1)

    def in_batches(self, images: Tensor) -> Tensor:
        """Scores any number of images, even if the module's batch is fixed."""
        if self.feed.batch is None:  # counting the images would fix their number in an export
            return self(images)
        parts = [self(batch) for batch in self.feed.batches(images, self.feed.batch)]
        return torch.cat(parts)[: len(images)]


def _named(output: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(output, Tensor):
        yield name, output
        return
    if hasattr(output, "_asdict"):
        output = output._asdict()
    elif isinstance(output, list | tuple):
        output = dict(enumerate(output))
    elif not isinstance(output, Mapping):
        output = {"logits": output.logits} if hasattr(output, "logits") else _fields(output)
    for key, part in output.items():
        yield from _named(part, f"{name}.{key}" if name else str(key))


def _fields(output: object) -> dict[str, Tensor]:
    return {k: v for k, v in getattr(output, "__dict__", {}).items() if isinstance(v, Tensor)}


def _holds_scores(tensor: Tensor, batch: int) -> bool:
    squeezed = batch == 1 and tensor.ndim < 2
    rows = squeezed or (tensor.ndim > 0 and len(tensor) == batch)
    return tensor.is_floating_point() and rows and sum(n > 1 for n in tensor.shape[1:]) <= 1


class FeedFinder:
    def __init__(self, module: nn.Module, name: str, data: DataInfo, options: ModelOptions) -> None:
        if options.layout not in (None, "nchw", "nhwc"):
            raise UserError(f"There is no layout {options.layout!r}.", "Choose nchw or nhwc.")
        self._module, self._name, self._data, self._options = module, name, data, options
        self._declared, self._batches = _declared(module)
        self._failure = ""

    def shapes(self) -> list[Shape]:
        """Lists the input shapes to try, the likeliest first."""
        own = self._data.shape
        sizes = [own[1:]] if own and max(own[1:]) <= _LARGEST_SIDE else []
        sides = [*_hinted_sides(self._module), *COMMON_SIZES, *_RARER_SIZES]
        sizes += [(side, side) for side in sides] + ([own[1:]] if own else [])
        if self._options.size:
            sizes.insert(0, self._options.size)
        channels = [own[0] if own else 3, 1, 3]
        usual = [(count, *size) for size in sizes for count in channels]
        return list(dict.fromkeys(self._declared or usual))

    def feeds(self, shape: Shape) -> list[ProgramFeed]:
        """Finds the ways in which the module runs on that shape. Only colour leaves several."""
        layouts: list[Layout] = [self._options.layout] if self._options.layout else ["nchw", "nhwc"]
        forms: list[InputForm] = ["image", "row", "plane"] if shape[0] == 1 else ["image", "row"]
        found: list[ProgramFeed] = []
        for batch in self._batches:
            for form in forms:
                for layout in layouts:
                    trial = ProgramFeed(shape=shape, layout=layout, form=form, batch=batch)
                    if feed := self._tried(trial):
                        found.append(feed)
                        if shape[0] == 1:
                            break
                if found:
                    return found
        return found

    def refusal(self) -> UserError:
        return UserError(
            f"{self._name} does not run as a classifier on these images, or on any usual size "
            f"({self._failure}).",
            "Check that it takes one batch of images and gives a row of class scores for each.",
        )

    def _tried(self, feed: ProgramFeed) -> ProgramFeed | None:
        images = noise_images(feed.batch or 2, feed.shape)
        try:
            with torch.no_grad(), torch.device("cpu"), warnings.catch_warnings(action="ignore"):
                heads = FedModule(self._module, feed).heads(images)
        except (Exception, SystemExit) as error:
            self._failure = self._failure or f"{shape_text(feed.shape)}: {error_summary(error)}"
            return None
        if not heads:
            self._failure = "it gives no row of scores for each image"
            return None
        rows = {name: scores.reshape(len(images), -1) for name, scores in heads.items()}
        return replace(feed, head=self._head(rows))

    def _head(self, heads: Mapping[str, Tensor]) -> str:
        if list(heads) == [""] and self._options.head in (None, "0"):
            return ""
        if self._options.head is not None:  # the parts of a tuple are named by their positions
            return named_head(self._name, list(heads), self._options.head, by_position=False)
        listed = self._options.class_list and read_class_names(self._options.class_list)
        classes = len(self._options.class_names or listed or self._data.class_names)
        widths = {name: scores.shape[1] for name, scores in heads.items()}
        fitting = fitting_heads(widths, classes) or list(heads)[:1]
        if "logits" in fitting:
            return "logits"
        fitting.sort(key=lambda name: output_kind(heads[name]) != "logits")
        if all(_same_ranking(heads[fitting[0]], heads[name]) for name in fitting[1:]):
            return fitting[0]
        raise HeadNeeded(self._name, fitting)


def _same_ranking(logits: Tensor, other: Tensor) -> bool:
    """Whether `other` is only the same scores again, or their softmax or sigmoid."""
    forms = (logits, logits.softmax(1), logits.log_softmax(1), logits.sigmoid())
    return other.shape == logits.shape and any(
        torch.allclose(f, other, rtol=0, atol=1e-5) for f in forms
    )


def _declared(module: nn.Module) -> tuple[list[Shape], list[int | None]]:
    """An exported program states the size of its input. Others may take one image at a time."""
    nodes = module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ()
    examples = [node.meta.get("val") for node in nodes if node.op == "placeholder"]
    if not examples or not isinstance(examples[0], Tensor) or examples[0].ndim < 2:
        return [], [None, 1]
    batch, *sizes = examples[0].shape
    batches: list[int | None] = [batch] if isinstance(batch, int) else [None]
    if len(sizes) != 3 or not all(isinstance(size, int) for size in sizes):
        return [], batches
    first, second, third = sizes
    return [(first, second, third) if first <= 4 else (third, first, second)], batches


def _hinted_sides(module: nn.Module) -> Iterator[int]:
    config = getattr(module, "pretrained_cfg", None)
    hints = [getattr(module, name, None) for name in ("image_size", "img_size", "input_size")]
    hints += [getattr(getattr(module, "patch_embed", None), "img_size", None)]
    for hint in (*hints, config.get("input_size") if isinstance(config, Mapping) else None):
        side = hint[-1] if isinstance(hint, list | tuple) and hint else hint
        if isinstance(side, int) and 8 <= side <= _LARGEST_SIDE:
            yield side
    first = next((weight for weight in module.parameters() if weight.ndim > 1), None)
    if first is not None and first.ndim == 2:
        for pixels in (first.shape[1], first.shape[1] / 3):
            if math.sqrt(pixels).is_integer() and pixels > 1:
                yield math.isqrt(int(pixels))
