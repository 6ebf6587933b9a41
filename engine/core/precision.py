"""Full float32 precision. TF32 keeps ten bits of each value, and bfloat16 seven, so a
counterexample that was found with either may not hold on another computer.

These settings belong to the process, and a model's own code or a caller may change them.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch.backends import cuda, cudnn, mkldnn

# What is set for one operation outranks `torch.backends.fp32_precision`.
_OPERATIONS: tuple[Any, ...] = (
    cuda.matmul,
    *(getattr(cudnn, name) for name in ("conv", "rnn")),
    *(getattr(mkldnn, name) for name in ("matmul", "conv", "rnn")),
)


def use_full_precision() -> None:
    # torch has older and newer switches, and raises an error where they disagree.
    torch.set_float32_matmul_precision("highest")
    cudnn.allow_tf32 = False
    for operation in _OPERATIONS:
        operation.fp32_precision = "ieee"
    cudnn.benchmark, cudnn.deterministic = False, True  # so that a run can be repeated


@contextmanager
def precision_restored() -> Iterator[None]:
    """Gives a calling program its own settings back."""
    with ExitStack() as undo:
        for operation in _OPERATIONS:
            undo.callback(_put_back, operation, operation.fp32_precision)
        for name in ("allow_tf32", "benchmark", "deterministic"):
            with suppress(RuntimeError):  # the caller's switches disagree already
                undo.callback(setattr, cudnn, name, getattr(cudnn, name))
        with suppress(RuntimeError):
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        yield


def _put_back(operation: Any, precision: str) -> None:
    operation.fp32_precision = "none"  # it follows the general setting, as it most likely did
    if operation.fp32_precision != precision:
        operation.fp32_precision = precision
