"""Tries a model on a GPU before any work is trusted to it."""

from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from fissure.engine.core.devices import CPU, device_fault, is_out_of_memory
from fissure.engine.core.errors import first_line
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.gradients import raw_gradient
from fissure.engine.models.jumps import jumps
from fissure.engine.models.randomness import has_random_layers, noise_images

_AGREEMENT = 0.01  # of the largest logit: far more than rounding, and less than a faulty kernel
_faults: WeakKeyDictionary[nn.Module, dict[str, str]] = WeakKeyDictionary()


def usable_device(model: Classifier, device: torch.device) -> torch.device:
    """`device` if the model runs there, and else the CPU."""
    return CPU if model_fault(model, device) else device


def model_fault(model: Classifier, device: torch.device) -> str:
    """Why the model cannot run on `device`; empty if it can. A lack of memory may pass."""
    if device.type == "cpu":
        return ""
    if fault := device_fault(device):
        return fault
    known = _faults.setdefault(model.network, {})
    if str(device) not in known:
        images = noise_images(2, model.info.input_shape)
        try:
            expected = _expected(model.placed(CPU), images)
        except Exception:  # not the GPU's fault, and the work itself will report it
            return ""
        try:
            found = _both_ways(model.placed(device), images)
        except Exception as error:
            if is_out_of_memory(error):
                return f"it has too little free memory for {model.info.name}"
            cause = first_line(error.__cause__ or error)
            known[str(device)] = f"{model.info.name} stops with an error there: {cause}"
        else:
            differs = expected is not None and _differ(found, expected)
            known[str(device)] = f"{model.info.name} gives other scores there" if differs else ""
    return known[str(device)]


def _expected(model: Classifier, images: Tensor) -> Tensor | None:
    """The CPU's logits. None where chance or a jump could part two sound devices."""
    logits = model.logits(images)
    if "layers" in model.info.capabilities:
        graph = model.graph
        if has_random_layers(graph.wiring) or jumps(graph):
            return None
        if model.network is graph and not model.info.repair:
            return logits
    return logits if logits.equal(model.logits(images)) else None


@torch.enable_grad()
def _both_ways(model: Classifier, images: Tensor) -> Tensor:
    """One pass forward and one backward. Reading them makes the GPU report what went wrong."""
    leaf = images.to(model.device).requires_grad_("gradients" in model.info.capabilities)
    logits = model(leaf)
    if leaf.requires_grad:
        raw_gradient(logits.amax(1), leaf).cpu()
    return logits.detach().cpu()


def _differ(found: Tensor, expected: Tensor) -> bool:
    allowed = _AGREEMENT * float(expected.nan_to_num(0, 0, 0).abs().max())
    return not torch.allclose(found, expected, rtol=0, atol=allowed + 1e-5, equal_nan=True)
