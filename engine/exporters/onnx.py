"""A model as ONNX that takes NCHW floats in [0,1], at any batch size, and returns logits."""

import io
import json
import warnings
from collections.abc import Callable, Mapping, Sequence

import msgspec
import numpy as np
import onnx
import torch
from msgspec.structs import replace
from torch import Tensor, nn

from fissure.engine.core.errors import UserError, first_line
from fissure.engine.core.progress import Steps
from fissure.engine.core.version import VERSION
from fissure.engine.importers.onnx.annotations import clear_annotations
from fissure.engine.importers.onnx.feeds import OnnxFeed
from fissure.engine.importers.onnx.makers import OWN_RESIZING
from fissure.engine.importers.onnx.randomness import pinned_model
from fissure.engine.importers.onnx.session import OrtError, OrtSession
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.input_transforms.apply import chances_of, logits_by_chances
from fissure.engine.models.input_transforms.settings import Crops, InputTransform
from fissure.engine.models.network import Network
from fissure.engine.models.randomness import has_random_layers, pinned

INPUT, OUTPUT = "images", "logits"
_OPSET = 18
_HIGHEST_CHANCE = 1 - 2**-16  # a runtime may round a draw up to 1
TOLERANCE = 1e-3  # of the largest logit
_OTHER_WAY = "Export its weights as .safetensors instead."


class _Function(nn.Module):
    def __init__(self, model: Classifier, function: Callable[..., object]) -> None:
        super().__init__()
        self.model = model  # a TorchScript network can be traced only as a part of the module
        self._function = function

    def forward(self, *inputs: Tensor) -> object:
        return self._function(*inputs)


def to_onnx(model: Classifier, images: Tensor, facts: Mapping[str, str] = {}) -> Steps[bytes]:
    """Returns the file's content, once ONNX Runtime has scored `images` as the model does.

    Random layers and repairs stay random in the file, and are pinned on both sides for that check.
    """
    random = isinstance(model.network, Network) and has_random_layers(model.network.wiring)
    steady = model.with_nodes(pinned(model.graph.nodes())) if random else model
    expected = steady.logits(images).numpy()
    yield 0.2
    example = torch.zeros(2, *model.info.input_shape, device="cpu")
    if (repair := model.info.repair) and repair.random:
        document, checked = _with_random_repair(model, repair, example, images)
    else:
        document = checked = traced(model, model.traceable, {INPUT: example}, (OUTPUT,))
    document.graph.output[0].type.tensor_type.shape.dim[1].dim_value = model.info.classes
    content = labelled(document, model, dict(facts)).SerializeToString()
    yield 0.6
    _check(pinned_model(checked).SerializeToString(), model, images.numpy(), expected)
    return content


def _with_random_repair(
    model: Classifier, repair: InputTransform, example: Tensor, images: Tensor
) -> tuple[onnx.ModelProto, onnx.ModelProto]:
    """The file, which draws afresh, and a twin that gives each of `images` Fissure's draws."""
    draws = repair.count if isinstance(repair, Crops) else 1
    known = chances_of(repair, images, draws).unflatten(0, (draws, len(images)))
    bare = model.with_network(model.network)
    bare.info = replace(model.info, repair=None)

    def afresh(given: Tensor) -> Tensor:
        shape = (draws, given.shape[0], *known.shape[2:])
        chances = torch.rand(shape, device="cpu").clamp(max=_HIGHEST_CHANCE).double()
        return logits_by_chances(repair, bare, given, chances)

    def as_known(given: Tensor) -> Tensor:
        rows = (given[:, None] - images).abs().flatten(2).sum(2).argmin(1)
        return logits_by_chances(repair, bare, given, known.index_select(1, rows))

    file, twin = (traced(bare, one, {INPUT: example}, (OUTPUT,)) for one in (afresh, as_known))
    return file, twin


def labelled(
    document: onnx.ModelProto, model: Classifier, facts: dict[str, str]
) -> onnx.ModelProto:
    """Says what the file takes and gives, and nothing of the computer that it was made on."""
    clear_annotations(document)
    document.producer_name, document.producer_version = "Fissure", VERSION
    info = model.info
    own = {"class_names": json.dumps(info.class_names)}
    if info.framing_stated and info.filter_stated:  # a guess must not come back as a fact
        own[OWN_RESIZING] = msgspec.json.encode(info.fit).decode()
    onnx.helper.set_model_props(
        document, own | {"Image.NominalPixelRange": "Normalized_0_1"} | facts
    )
    return document


def traced(
    model: Classifier,
    function: Callable[..., object],
    inputs: Mapping[str, Tensor],
    outputs: Sequence[str],
    batched: Mapping[str, int] | None = None,
) -> onnx.ModelProto:
    """Traces a function of the model. `batched` gives the batch axes, which are else the first."""
    file = io.BytesIO()
    batched = batched or dict.fromkeys([*inputs, *outputs], 0)
    # The tracing exporter is 30 times quicker than the default one, and needs no source files,
    # which a frozen app lacks. Its warnings about tracing are answered by the check afterwards.
    with warnings.catch_warnings(action="ignore"):
        try:
            torch.onnx.export(
                _Function(model, function).eval(),
                tuple(inputs.values()),
                file,  # type: ignore[arg-type]
                input_names=list(inputs),
                output_names=list(outputs),
                dynamic_axes={name: {axis: "batch"} for name, axis in batched.items()},
                opset_version=_OPSET,
                dynamo=False,
            )
        except RuntimeError as error:
            cause = f"{model.info.name} cannot be written as ONNX ({first_line(error)})."
            raise UserError(cause, _OTHER_WAY) from error
    return onnx.load_from_string(file.getvalue())


def _check(content: bytes, model: Classifier, images: np.ndarray, expected: np.ndarray) -> None:
    shape = model.info.input_shape
    feed = OnnxFeed(name=INPUT, shape=shape, dims=(1, *shape))
    try:
        session = OrtSession(content)
        found = [
            session.rows(feed, images[:1], OUTPUT),
            session.rows(feed, images, OUTPUT, at_once=7),
        ]
    except OrtError as refusal:
        cause = f"ONNX Runtime cannot run {model.info.name}, so nothing was written: {refusal}."
        raise UserError(cause, _OTHER_WAY) from refusal
    allowed = TOLERANCE * max(float(np.abs(expected).max()), 1)
    for logits in found:
        wanted = expected[: len(logits)]
        if logits.shape != wanted.shape or not np.allclose(logits, wanted, rtol=0, atol=allowed):
            raise UserError(
                f"As ONNX, {model.info.name} gives other scores, so nothing was written.",
                _OTHER_WAY,
            )
