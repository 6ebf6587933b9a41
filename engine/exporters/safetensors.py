"""A model's weights, named and arranged as in the file that it came from."""

from collections.abc import Mapping

import msgspec
import torch
from safetensors.torch import save
from torch import Tensor

from fissure.engine.importers.tensor_layout import as_in_file
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.graph import Node


def to_safetensors(model: Classifier, labels: Mapping[str, str] = {}) -> tuple[bytes, list[str]]:
    """Returns the file's content, and what the user should know about it."""
    nodes = model.graph.nodes()
    tensors: dict[str, Tensor] = {}
    nameless = []
    for number, node in enumerate(nodes, 1):
        for part, held in node.tensors.items():
            if node.op == "Constant" and not node.args.get("learned"):
                continue
            way = node.arrangements.get(part)
            name, tensor = node.origins.get(part), as_in_file(held, way) if way else held
            # A weight that two layers shared may have been trained apart.
            if name is None or (name in tensors and not torch.equal(tensors[name], tensor)):
                if _changes_nothing(node, part):
                    continue
                name, tensor = f"layer{number}.{part}", held
                nameless.append(name)
            tensors[name] = tensor.clone(memory_format=torch.contiguous_format)
    facts = {"class_names": model.info.class_names, "preprocessing": model.info.preprocessing}
    metadata = {key: msgspec.json.encode(value).decode() for key, value in facts.items()}
    warning = (
        f"{len(nameless):,} of {len(tensors):,} tensors have no counterpart in the model's first "
        f"file, and are named by their layer, such as {''.join(nameless[:1])}. Code that loads "
        "the weights by name will miss them: ONNX holds the whole model."
    )
    return save(tensors, {"format": "pt", **metadata, **labels}), [warning] if nameless else []


def _changes_nothing(node: Node, part: str) -> bool:
    """Whether it is the neutral scale or shift that was supplied for a BatchNorm with none."""
    neutral = {"weight": 1, "bias": 0}.get(part) if node.op.startswith("BatchNorm") else None
    return neutral is not None and bool((node.tensors[part] == neutral).all())
