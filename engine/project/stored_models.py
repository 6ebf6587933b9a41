"""A network as records: its graph as JSON, and its tensors as arrays."""

from typing import Any

import torch
from msgspec import Struct
from torch import nn

from fissure.engine.errors import UserError, first_line
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.graph import Node
from fissure.engine.models.network import Network
from fissure.engine.records import Record, Records, read_meta

_PIECE_BYTES = 2**24  # h5py has one lock for the whole process, so no write may be long


class _StoredNode(Struct, omit_defaults=True):
    op: str
    inputs: tuple[int, ...]
    args: dict[str, Any] = {}
    origins: dict[str, str] = {}


def network_records(key: str, model: Classifier) -> dict[str, Record]:
    nodes = model.graph.nodes()
    graph = [_StoredNode(n.op, n.inputs, dict(n.args), dict(n.origins)) for n in nodes]
    records = {f"{key}/graph": Record(graph)}
    arrays: dict[str, Any] = {}
    size = _PIECE_BYTES
    for value, node in enumerate(nodes, 1):
        for name, tensor in node.tensors.items():
            if size >= _PIECE_BYTES:
                arrays, size = {}, 0
                records[f"{key}/tensors/{len(records):04d}"] = Record(arrays=arrays)
            arrays[f"{value}.{name}"] = tensor.cpu().contiguous().numpy()
            size += tensor.nbytes
    return records


def read_network(records: Records, key: str) -> nn.Module:
    try:
        graph = read_meta(records, f"{key}/graph", list[_StoredNode])
        tensors: list[dict[str, torch.Tensor]] = [{} for _ in graph]
        for piece in records.under(f"{key}/tensors"):
            for name in records.names(piece):
                value, _, part = name.partition(".")
                tensors[int(value) - 1][part] = torch.from_numpy(records.array(piece, name))
        stored = zip(graph, tensors, strict=True)
        return Network([Node(n.op, n.inputs, n.args, own, n.origins) for n, own in stored])
    except (LookupError, ValueError, TypeError, RuntimeError) as error:
        raise UserError(
            f"The model in this project is damaged ({first_line(error)}).",
            "Add it again from its own file.",
        ) from error
