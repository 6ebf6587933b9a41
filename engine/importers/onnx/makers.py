"""Recognises the tool that made a file, and so how it prepares an image."""

import contextlib
from dataclasses import replace

import msgspec
from onnx import ModelProto

from fissure.engine.core.errors import UserError
from fissure.engine.data.shapes import Fit
from fissure.engine.importers import custom_vision, hints
from fissure.engine.importers.candidate import Candidate
from fissure.engine.importers.onnx.metadata import properties_of
from fissure.engine.importers.properties import Properties
from fissure.engine.models import pipelines
from fissure.engine.models.pipelines import Pipeline

OWN_RESIZING = "fissure.resizing"  # in the metadata of an export
# Quantisers and simplifiers put their own name for the producer's, but keep that of the graph.
_PYTORCH_GRAPHS = ("main_graph", "torch_jit", "torch-jit-export")


def is_from_paddle(model: ModelProto) -> bool:
    return "paddle" in f"{model.producer_name} {model.graph.name}".lower()


def paddle_pipelines(*, for_lines_of_text: bool) -> tuple[Pipeline, ...]:
    both = (pipelines.PADDLE_CLAS, pipelines.PADDLE_OCR)
    return both[::-1] if for_lines_of_text else both


def with_maker(candidate: Candidate, model: ModelProto) -> Candidate:
    """Adds the maker's pipeline if it has only one, and otherwise those that it hints at."""
    metadata, (channels, height, width) = properties_of(model), candidate.input_shape
    if resizing := metadata.text(OWN_RESIZING):
        return replace(candidate, fit=_own_fit(resizing), framing_stated=True, filter_stated=True)
    if "ultralytics" in (metadata.text("author") + metadata.text("description")).lower():
        return candidate.made_with(pipelines.ULTRALYTICS)
    if _is_from_custom_vision(model, metadata):
        return custom_vision.as_onnx_export(candidate, metadata)
    if metadata.text("image.bitmappixelformat") and not candidate.preprocessing:
        usual = metadata.as_windows_feeds_it()
        sentence = f"The file states its channel order, but no range. This is assumed: {usual}."
        assumed = {**candidate.assumed, "preprocessing": sentence}
        return replace(candidate, preprocessing=usual, assumed=assumed)
    if channels != 3:
        return candidate
    if is_from_paddle(model):
        likely = paddle_pipelines(for_lines_of_text=hints.is_elongated((height, width)))[:1]
    elif metadata.text("stride") and metadata.text("names"):
        likely = (pipelines.YOLOV5,)
    elif model.producer_name == "pytorch" or model.graph.name in _PYTORCH_GRAPHS:
        likely = hints.of_pytorch(candidate)
    else:
        likely = ()
    return replace(candidate, likely=likely)


def _own_fit(text: str) -> Fit:
    with contextlib.suppress(msgspec.MsgspecError):
        if 0 < (fit := msgspec.json.decode(text, type=Fit)).crop_fraction <= 1:
            return fit
    raise UserError(
        f"The model's metadata has a {OWN_RESIZING} that cannot be read.",
        "Export the model from Fissure again.",
    )


def _is_from_custom_vision(model: ModelProto, metadata: Properties) -> bool:
    """Older exports do not name it, and are known by the names of their input and outputs."""
    ends = {value.name for value in (*model.graph.input, *model.graph.output)}
    named = model.producer_name == "CustomVision" or custom_vision.names_custom_vision(metadata)
    return named or {"data", "classLabel", "loss"} <= ends
