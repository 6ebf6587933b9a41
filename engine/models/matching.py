"""Finds the known architectures that a set of weights fits, by structure and not by name."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from fissure.engine.data.dataset import Sample
from fissure.engine.errors import UserError
from fissure.engine.models.architectures import ARCHITECTURES, Architecture
from fissure.engine.models.capture import capture
from fissure.engine.models.graph import Node
from fissure.engine.models.info import ModelOptions, Shape
from fissure.engine.models.source import Candidate
from fissure.engine.params import suggestion

Layers = dict[str, dict[str, Tensor]]  # a layer's name -> its tensors


def matching_architectures(
    file_name: str, tensors: Mapping[str, Tensor], sample: Sample, wanted: str | None
) -> Iterator[Candidate]:
    if wanted and wanted not in ARCHITECTURES:
        raise UserError(
            f"There is no architecture called {wanted!r}.", suggestion(wanted, list(ARCHITECTURES))
        )
    layers = _by_layer(tensors)
    found = False
    for name in [wanted] if wanted else ARCHITECTURES:
        architecture = ARCHITECTURES[name]
        if match := _match(architecture, layers, sample.dataset.info.shape):
            found = True
            sentence = (
                f"The file holds weights only. They fit {architecture.title}, so that "
                "architecture is assumed."
            )
            assumed = {} if wanted else {"architecture": sentence}
            yield Candidate.of_graph(*match, name, assumed=assumed)
    if not found:
        raise UserError(
            f"The weights in {file_name} do not fit {wanted or 'any known architecture'}.",
            "Export the model as ONNX, which carries its architecture.",
        )


def _by_layer(tensors: Mapping[str, Tensor]) -> Layers:
    layers: Layers = {}
    for key, tensor in tensors.items():
        layer, _, part = key.rpartition(".")
        if part != "num_batches_tracked":
            layers.setdefault(layer, {})[part] = tensor
    return layers


def _outline(layers: Layers) -> list[dict[str, tuple[int, ...]]]:
    """Shapes, less the biases: authors differ on whether a layer before BatchNorm has one."""
    return [{k: tuple(t.shape) for k, t in ts.items() if k != "bias"} for ts in layers.values()]


def _match(
    architecture: Architecture, layers: Layers, data_shape: Shape | None
) -> tuple[list[Node], Shape] | None:
    weights = [ts["weight"] for ts in layers.values() if "weight" in ts and ts["weight"].ndim > 1]
    if not weights:
        return None
    usual = architecture.usual_size
    sizes = [*([data_shape[1:]] if data_shape else []), (usual, usual)]
    for height, width in sizes:
        shape = (weights[0].shape[1], height, width)
        try:
            with torch.device("meta"):
                module = architecture.build(shape, len(weights[-1]))
        except RuntimeError:  # the images are too small for this network
            continue
        own = _by_layer(module.state_dict())
        if _outline(own) == _outline(layers):
            names = dict(zip(own, layers, strict=True))
            for name, theirs in names.items():
                _fill(module.get_submodule(name), layers[theirs])
            return [_renamed(node, names) for node in capture(module, shape)], shape
    return None


def _fill(layer: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    layer.register_parameter("bias", nn.Parameter(tensors["bias"]) if "bias" in tensors else None)
    counter = {"num_batches_tracked": torch.tensor(0)} if "running_mean" in tensors else {}
    layer.load_state_dict({**tensors, **counter}, assign=True)


def _renamed(node: Node, names: Mapping[str, str]) -> Node:
    origins = {
        part: f"{names[key.rpartition('.')[0]]}.{part}" for part, key in node.origins.items()
    }
    return replace(node, origins=origins)


def candidates_for_weights(
    name: str,
    tensors: Mapping[str, Tensor],
    sample: Sample,
    options: ModelOptions,
    *,
    keras: bool = False,
    layer_kinds: Sequence[str] = (),
) -> Iterator[Candidate | None]:
    """The likeliest networks for a PyTorch-style state dict. None is a place to stop."""
    return matching_architectures(name, tensors, sample, options.arch)
