"""A recipe's optimiser, and one step of it."""

from typing import Any

import torch

from fissure.engine.core.errors import UserError
from fissure.engine.methods.training.recipes import TrainingRecipe
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.parts import Parts

_MOST_GRADIENT_NORM = 2.0
_LEAST_BIAS = 0.1


def optimiser_for(model: Classifier, recipe: TrainingRecipe) -> torch.optim.Optimizer:
    """It also marks which weights learn."""
    first = Parts.of(model).last_block if recipe.from_last_block else recipe.trained_from
    trained = model.requires_grad_(False).graph.layers[first : recipe.trained_up_to]
    trained.requires_grad_()
    layers = [weights for layer in trained if (weights := list(layer.parameters()))]
    if not layers:
        raise UserError(f"{model.info.name} has no weights to train.", "Choose another model.")
    groups: list[dict[str, Any]] = [
        {"params": layers[0], "lr_scale": recipe.first_layer_scale},
        {"params": [tensor for layer in layers[1:] for tensor in layer], "lr_scale": 1.0},
    ]
    if recipe.relative_rate:
        groups = [{"params": [one], "lr_scale": _size(one)} for layer in layers for one in layer]
    rate, decay = recipe.learning_rate, recipe.weight_decay
    if recipe.optimiser == "adam":
        return torch.optim.Adam(groups, rate, (0.9, recipe.beta2), weight_decay=decay)
    momentum = 0.0 if recipe.optimiser == "sgd" else 0.9
    nesterov = recipe.optimiser == "nesterov"
    return torch.optim.SGD(groups, rate, momentum, weight_decay=decay, nesterov=nesterov)


def _size(weights: torch.Tensor) -> float:
    """Where BatchNorm has been folded in, layers differ in size a hundredfold."""
    size = float(weights.detach().square().mean().sqrt())
    return size if weights.ndim > 1 else max(size, _LEAST_BIAS)


def optimiser_step(optimiser: torch.optim.Optimizer, rate: float) -> None:
    """Updates the weights from the gradients that they hold, at this learning rate."""
    for group in optimiser.param_groups:
        group["lr"] = rate * group["lr_scale"]
    if isinstance(optimiser, torch.optim.SGD):
        # Without BatchNorm, one steep early step kills most of a network's ReLUs for good.
        weights = [tensor for group in optimiser.param_groups for tensor in group["params"]]
        torch.nn.utils.clip_grad_norm_(weights, _MOST_GRADIENT_NORM)
    with torch.device("cpu"):  # where Adam counts its steps
        optimiser.step()
