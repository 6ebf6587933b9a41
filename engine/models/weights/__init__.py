"""Reads weights from PyTorch and safetensors files, without running any code from them."""

from fissure.engine.models.weights.reading import (
    is_weights_file,
    pickled_classes,
    read_tensors,
    read_weights,
)

__all__ = ["is_weights_file", "pickled_classes", "read_tensors", "read_weights"]
is_torch_file, read_torch_weights = is_weights_file, read_tensors
