"""What is known about a model, as plain data. The window reads this without importing torch."""

from typing import Literal

from msgspec import Struct

from fissure.engine.models.repair_settings import Repair

Shape = tuple[int, int, int]  # channels, height, width
Capability = Literal["gradients", "layers", "training"]
Output = Literal["logits", "probabilities", "log-probabilities"]
Layout = Literal["nchw", "nhwc"]
Channels = Literal["rgb", "bgr"]


class Preprocessing(Struct, frozen=True):
    """The network gets (pixel * scale - mean) / std, for pixels in [0,1].

    Channels are reordered first, so `mean` and `std` are in the order that the network sees.
    """

    scale: float = 1.0
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    channels: Channels = "rgb"

    def __str__(self) -> str:
        parts = [f"pixels 0..{self.scale:g}"]
        if any(self.mean) or set(self.std) != {1}:
            parts += [f"mean {number_list(self.mean)}", f"std {number_list(self.std)}"]
        return "; ".join(parts + (["BGR order"] if self.channels == "bgr" else []))


def number_list(values: tuple[float, ...]) -> str:
    return ", ".join(f"{value:g}" for value in values)


class Fit(Struct, frozen=True):
    """How an image of another size is brought to the model's input size."""

    mode: Literal["stretch", "crop"] = "stretch"
    crop_fraction: float = 1.0  # the share of the shorter side that a central crop keeps
    interpolation: Literal["bilinear", "bicubic", "nearest"] = "bilinear"

    def __str__(self) -> str:
        if self.mode == "stretch":
            kept = f", central {self.crop_fraction:.1%} kept" * (self.crop_fraction < 1)
            return f"stretched ({self.interpolation}){kept}"
        return f"resized ({self.interpolation}), central {self.crop_fraction:.1%} kept"


class ModelOptions(Struct, frozen=True):
    """What the user has said about a model. Whatever is None gets detected."""

    arch: str | None = None
    scale: float | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    channels: Channels | None = None
    trust_code: bool = False
    layout: Layout | None = None  # of a program's input; a graph states its own
    output: Output | None = None
    head: str | None = None  # which of several outputs holds the class scores
    fit: Fit | None = None
    class_names: tuple[str, ...] | None = None  # one for each output
    label_map: dict[str, int] | None = None


class ModelInfo(Struct, frozen=True, kw_only=True):
    name: str
    architecture: str
    input_shape: Shape
    class_names: tuple[str, ...]  # one for each output
    label_map: dict[str, int] = {}  # a class as the data names it -> the model's output
    preprocessing: Preprocessing = Preprocessing()
    repair: Repair | None = None  # a defence that changes each image before the network sees it
    fit: Fit = Fit()
    output: Output = "logits"  # what the file gave; a Classifier always gives logits
    layout: Layout | None = None  # of a program's input; a Classifier always takes NCHW
    head: str | None = None  # which of the file's outputs is used, if there was a choice
    parameters: int = 0
    capabilities: tuple[Capability, ...] = ("gradients", "layers", "training")
    assumed: dict[str, str] = {}  # topic ("architecture", "preprocessing", ...) -> a sentence
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()  # what was checked at import, and how it came out
    sha256: str | None = None  # of the source file
    parent: str | None = None  # the model that this one was made from
    replaces: str | None = None  # the same network with the settings that it had before

    @property
    def classes(self) -> int:
        return len(self.class_names)


def shape_text(shape: Shape) -> str:
    channels, height, width = shape
    kind = {1: "grey", 3: "colour"}.get(channels, f"{channels}-channel")
    return f"{width}×{height} {kind}"
