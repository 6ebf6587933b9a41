"""A GPU for computers that have none. The CPU computes, while a GPU's rules are enforced.

    with PretendGpu() as gpu:
        ...run something on gpu.device...
    assert not gpu.faults

A broken rule raises, as it would on a GPU, and is also noted, in case the engine recovers. It sees
what Python asks of torch on this thread: not the inside of a backward pass, or of TorchScript.
"""

import traceback
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

from fissure.engine.models import gpu_layers

NAME = "Pretend GPU"

# The CPU cannot go on until the GPU has given it a value, or the size of a result.
_WAITING = set(
    "item tolist __bool__ __int__ __float__ __index__ __format__ equal allclose nonzero argwhere "
    "masked_select unique unique_consecutive bincount".split()
)
# These take tensors from two devices, and their result lies beside the first.
_LIKE_THE_FIRST = set(
    "copy_ view_as expand_as reshape_as __deepcopy__ is_same_size _foreach_copy_ backward".split()
)
_UNWATCHED = {"__set__", "_parse_to", "device", "_has_compatible_shallow_copy_type", "__hash__"}
_NO_CPU_SCALARS = {"cat", "stack", "clamp", "clamp_", "clamp_min", "clamp_max"}
_REAL_GENERATOR = torch.Generator


def _tensors(value):
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple) and value and not isinstance(value[0], float):
        for part in value:
            yield from _tensors(part)


def _names_a_gpu(value):
    return isinstance(value, str | torch.device) and str(value).startswith(("cuda", "mps"))


def _caller():
    for frame, line in traceback.walk_stack(None):
        if "engine" in (parts := Path(frame.f_code.co_filename).parts) and "tests" not in parts:
            return f"{'/'.join(parts[-2:])}:{line}"
    return "outside the engine"


class _Generator(_REAL_GENERATOR):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.place = torch.device(device)

    @property
    def device(self):
        return self.place


class PretendGpu(TorchFunctionMode):
    """`kind` is "cuda", or "mps", which has more rules. `lacks` names operators that it fails."""

    def __init__(self, kind="cuda", *, memory=2**33, lacks=()):
        super().__init__()
        self.device = torch.device(kind)
        self._indexed = torch.device(kind, 0)
        self._memory, self._lacks = memory, set(lacks)
        self._held = {}  # a weak reference keeps each storage's address from being used again
        self.faults = []
        self.waits = Counter()  # by the engine's line
        self.bytes_sent = 0

    def __enter__(self):
        cuda, state = self.device.type == "cuda", torch.get_rng_state()
        answers = {
            "torch.cuda.is_available": cuda,
            "torch.cuda.device_count": int(cuda),
            "torch.cuda.get_device_name": NAME,
            "torch.cuda.is_current_stream_capturing": False,
            "torch.accelerator.current_accelerator": None,
            "torch.cuda.mem_get_info": (self._memory, self._memory),
            "torch.cuda.memory_reserved": 0,
            "torch.cuda.memory_allocated": 0,
            "torch.backends.mps.is_available": not cuda,
            "torch.mps.recommended_max_memory": 2 * self._memory,
            "torch.mps.current_allocated_memory": 0,
        }
        for kind in ("cuda", "mps"):
            answers |= {f"torch.{kind}.{name}": None for name in ("set_rng_state", "synchronize")}
            answers[f"torch.{kind}.get_rng_state"] = state
        self._patches = ExitStack()
        for name, answer in answers.items():
            self._patches.enter_context(patch(name, lambda *_, answer=answer, **__: answer))
        self._patches.enter_context(patch("torch.Generator", _Generator))
        # What the engine has learnt of one pretended GPU does not hold for the next.
        for known in ("core.devices._faults", "models.probe._faults"):
            self._patches.enter_context(patch(f"fissure.engine.{known}", {}))
        gpu_layers._weights.cache_clear()
        return super().__enter__()

    def __exit__(self, *error):
        self._patches.close()
        return super().__exit__(*error)

    def holds(self, tensor):
        try:
            return tensor.untyped_storage()._cdata in self._held
        except (RuntimeError, NotImplementedError):  # inside vmap, it has no storage of its own
            return True

    def _claim(self, result):
        for tensor in _tensors(result):
            if tensor.dtype == torch.float64 and self.device.type == "mps":
                self._refuse("Apple's GPU has no float64")
            if not self.holds(tensor):
                reference = StorageWeakRef(tensor.untyped_storage())
                self._held[reference.cdata] = reference
        return result

    def _refuse(self, what):
        self.faults.append(f"{what}, at {_caller()}")
        raise RuntimeError(self.faults[-1])

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            return self._attribute(func, args[0])
        if name in _UNWATCHED:
            return func(*args, **kwargs)
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._move(name, args[0], list(args[1:]), kwargs)
        if name == "grad":
            gradients = func(*args, **kwargs)
            self._claim([g for g, x in zip(gradients, args[1], strict=True) if self.holds(x)])
            return gradients
        there = self._runs_there(name, args, kwargs)
        generator = kwargs.get("generator")
        if generator is not None and _names_a_gpu(generator.device) != there:
            self._refuse(f"{name} has a generator of another device")
        if there:
            self._check_operator(name, args)
        result = func(*args, **kwargs)
        if name in ("as_tensor", "asarray"):
            result = result.clone()
        return self._claim(result) if there else result

    def _attribute(self, getter, tensor):
        name = getattr(getter.__self__, "__name__", "")
        if name in ("device", "is_cpu", "is_cuda", "is_mps", "grad") and self.holds(tensor):
            if name == "grad":
                return self._claim(getter(tensor))
            return self._indexed if name == "device" else name == f"is_{self.device.type}"
        return getter(tensor)

    def _move(self, name, tensor, args, kwargs):
        if name in ("cpu", "cuda"):
            args, kwargs = [name], {}
        was = wanted = self.holds(tensor)
        if args and isinstance(args[0], Tensor):
            wanted = self.holds(args[0])
        elif args and isinstance(args[0], str | torch.device) and str(args[0]) != "meta":
            wanted, args[0] = _names_a_gpu(args[0]), "cpu"
        elif kwargs.get("device") is not None:
            wanted, kwargs["device"] = _names_a_gpu(kwargs["device"]), "cpu"
        moved = tensor.to(*args, **kwargs)
        if wanted != was:
            moved = moved.clone()
            if was:
                self.waits[_caller()] += 1
            else:
                self.bytes_sent += moved.nbytes
        return self._claim(moved) if wanted else moved

    def _runs_there(self, name, args, kwargs):
        """Whether the operator runs on the GPU. It refuses tensors that could not meet."""
        if kwargs.get("device") is not None:
            there = _names_a_gpu(kwargs["device"])
            kwargs["device"] = "cpu" if there else kwargs["device"]
            return there
        if name in ("__getitem__", "__setitem__"):
            return self._indexes_there(*args)
        given = list(_tensors((*args, *kwargs.values())))
        places = [self.holds(tensor) for tensor in given]
        if not any(places):
            return False
        if name in _LIKE_THE_FIRST or name.startswith("new_"):
            return places[0]
        strays = [tensor for tensor, there in zip(given, places, strict=True) if not there]
        written = name.endswith("_") and not name.endswith("__") and not places[0]
        if written or any(stray.ndim or name in _NO_CPU_SCALARS for stray in strays):
            self._refuse(f"{name} has tensors on two devices")
        return True

    def _indexes_there(self, tensor, index, value=None):
        there, indices = self.holds(tensor), list(_tensors(index))
        for part in filter(self.holds, indices):
            if not there and part.ndim:
                self._refuse("a tensor on the CPU has an index on the GPU")
            if part.dtype == torch.bool or not part.ndim:
                self.waits[_caller()] += 1
        scattered = isinstance(value, Tensor) and value.ndim and any(i.ndim for i in indices)
        if scattered and self.holds(value) != there:
            self._refuse("an assignment has tensors on two devices")
        return there

    def _check_operator(self, name, args):
        if name in self._lacks:
            self._refuse(f"CUDA error: no kernel image is available for {name}")
        if name in ("numpy", "__array__"):
            self._refuse("NumPy cannot read a GPU's memory")
        if name in _WAITING:
            self.waits[_caller()] += 1
        if self.device.type == "mps" and name.startswith("adaptive_") and "pool2d" in name:
            sizes = args[1] if isinstance(args[1], tuple | list) else (args[1],) * 2
            if any(n and m % n and n % m for m, n in zip(args[0].shape[-2:], sizes, strict=True)):
                self._refuse("Apple's GPU pools only to sizes that divide")
