"""Keeps a program's tensors on the device of its images, whichever devices its code names."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fissure.engine.core.devices import gpus, is_gpu

_COPIES = ("to", "cuda", "cpu", "type_as", "copy_")  # which take tensors from two devices


def kept_on(device: torch.device) -> AbstractContextManager[object]:
    """Without a GPU there is only one device, and nothing needs watching."""
    return _KeptOn(device) if is_gpu(device) or gpus() else nullcontext()


class _KeptOn(TorchFunctionMode):
    """Any GPU that the program names means `home`, and tensors that meet are brought together.

    What it sends to the CPU does go there, since NumPy may be waiting for it.
    """

    def __init__(self, home: torch.device) -> None:
        super().__init__()
        self._home = home

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name == "cuda":
            return args[0].to(self._home)
        if "device" in kwargs:
            kwargs["device"] = self._in_place_of(kwargs["device"])
        if name == "to" and len(args) > 1:
            args = (args[0], self._in_place_of(args[1]), *args[2:])
        if name not in _COPIES:
            tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
            if len({tensor.device for tensor in tensors}) > 1:
                # A tensor that is written to must stay where it is, or the change would be lost.
                writes = name == "__setitem__" or (name.endswith("_") and name[0] != "_")
                written = kwargs.get("out", args[0] if writes else None)
                place = written.device if isinstance(written, Tensor) else self._home
                args, kwargs = tree_map_only(Tensor, lambda t: t.to(place), (args, kwargs))
        return func(*args, **kwargs)

    def _in_place_of(self, given: object) -> object:
        numbered = isinstance(given, int) and not isinstance(given, bool)
        named = isinstance(given, str | torch.device) and is_gpu(torch.device(given))
        return self._home if numbered or named else given
