"""Finds the weights in a PyTorch file, without running any code from it."""

import zipfile
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from fissure.engine.errors import UserError, reading
from fissure.engine.files import first_bytes

_USUAL_KEYS = ("state_dict", "model_state_dict", "model", "net", "network", "weights")


def is_torch_file(path: Path) -> bool:
    if zipfile.is_zipfile(path):
        with reading(path, "an archive"), zipfile.ZipFile(path) as archive:
            return any(name.endswith("data.pkl") for name in archive.namelist())
    return first_bytes(path, 1) == b"\x80"  # a pickle, as PyTorch wrote before 1.6


def read_torch_weights(path: Path) -> dict[str, Tensor]:
    with reading(path, "PyTorch weights"):
        content = torch.load(path, map_location="cpu", weights_only=True)
    tensors = _state_dict(content)
    if not tensors:
        raise UserError(f"{path.name} holds no weights.", "Choose a state dict or a checkpoint.")
    return tensors


def _state_dict(content: object) -> dict[str, Tensor]:
    if not isinstance(content, Mapping):
        return {}
    for key in (*_USUAL_KEYS, *content):
        if "optim" not in str(key) and (inner := _state_dict(content.get(key))):
            return inner
    tensors = {k: v for k, v in content.items() if isinstance(k, str) and isinstance(v, Tensor)}
    return tensors if any(tensor.ndim > 1 for tensor in tensors.values()) else {}
