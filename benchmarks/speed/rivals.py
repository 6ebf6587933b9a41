"""The peers' attacks behind one signature: (arena, batch size, settings) gives attacked images."""

import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmarks.speed.arena import Arena

_ART_PASSES_PER_STEP = 10  # its C&W searches for a step length in every step


def _batched(arena: Arena, size: int, attack: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    batches = zip(arena.images.split(size), arena.labels.split(size), strict=True)
    return torch.cat([attack(*batch).detach() for batch in batches])


def _torchattacks(arena: Arena, size: int, method: str, given: dict[str, Any]) -> Tensor:
    import torchattacks

    network = arena.network
    if method == "pgd":
        attack = torchattacks.PGD(network, given["epsilon"], given["step_size"], given["steps"])
    elif method == "deepfool":
        attack = torchattacks.DeepFool(network, given["steps"], given["overshoot"])
    else:
        attack = torchattacks.CW(
            network, given["constant"], steps=given["steps"], lr=given["learning_rate"]
        )
    return _batched(arena, size, attack)


def _foolbox(arena: Arena, size: int, method: str, given: dict[str, Any]) -> Tensor:
    import foolbox

    model, attacks = foolbox.PyTorchModel(arena.network, (0, 1), arena.device), foolbox.attacks
    attack: Any
    if method == "pgd":
        attack = attacks.LinfPGD(abs_stepsize=given["step_size"], steps=given["steps"])
    elif method == "deepfool":
        attack = attacks.L2DeepFoolAttack(steps=given["steps"], overshoot=given["overshoot"])
    else:
        attack = attacks.L2CarliniWagnerAttack(
            binary_search_steps=given["rounds"],
            steps=given["steps"],
            stepsize=given["learning_rate"],
            initial_const=given["constant"],
        )
    epsilon = given.get("epsilon")
    return _batched(arena, size, lambda x, y: attack(model, x, y, epsilons=epsilon)[1])


def _art(arena: Arena, size: int, method: str, given: dict[str, Any]) -> Tensor:
    from art.attacks import evasion
    from art.estimators.classification import PyTorchClassifier

    model = PyTorchClassifier(
        arena.network,
        torch.nn.CrossEntropyLoss(),
        tuple(arena.images.shape[1:]),
        arena.network(arena.images[:1]).shape[1],
        clip_values=(0, 1),
        device_type="gpu" if arena.device.type == "cuda" else "cpu",
    )
    common = {"batch_size": size, "verbose": False}
    if method == "pgd":
        attack = evasion.ProjectedGradientDescentPyTorch(
            model,
            eps=given["epsilon"],
            eps_step=given["step_size"],
            max_iter=given["steps"],
            num_random_init=1,
            **common,
        )
    elif method == "deepfool":
        attack = evasion.DeepFool(model, given["steps"], given["overshoot"], **common)
    else:
        attack = evasion.CarliniL2Method(
            model,
            learning_rate=given["learning_rate"],
            binary_search_steps=given["rounds"],
            max_iter=max(given["steps"] // _ART_PASSES_PER_STEP, 1),
            initial_const=given["constant"],
            **common,
        )
    attacked = attack.generate(arena.images.cpu().numpy(), arena.labels.cpu().numpy())
    return torch.from_numpy(attacked).to(arena.device)


_RIVALS = {
    "torchattacks": ("torchattacks", _torchattacks),
    "Foolbox": ("foolbox", _foolbox),
    "ART": ("art", _art),
}
INSTALLED = {
    name: run for name, (module, run) in _RIVALS.items() if importlib.util.find_spec(module)
}
MISSING = [name for name in _RIVALS if name not in INSTALLED]


def bare_passes(arena: Arena, size: int, steps: int) -> Tensor:
    """Forward and input-gradient passes of the plain network, and nothing else."""

    def passes(images: Tensor, labels: Tensor) -> Tensor:
        leaf = images.clone().requires_grad_()
        for _ in range(steps):
            torch.autograd.grad(
                torch.nn.functional.cross_entropy(arena.network(leaf), labels), leaf
            )
        return images

    return _batched(arena, size, passes)
