"""The one training loop. It can be stopped after any step, and resumes to the same weights."""

import math
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from msgspec import Struct
from torch import Tensor
from torch.nn import functional as F

from fissure.engine.data.imageset import ImageSet
from fissure.engine.errors import UserError
from fissure.engine.job import Job
from fissure.engine.models.classifier import Classifier
from fissure.engine.progress import Progress, Steps, Work, within
from fissure.engine.records import Record
from fissure.engine.training.augment import augmented
from fissure.engine.training.recipes import Recipe

Loss = Callable[[Classifier, Tensor, Tensor, torch.Generator], Tensor]

_CHECKPOINT_SECONDS = 20
_LOSS_POINTS = 100
_STEEPEST = 2.0
_EXPLODED = 1e6
_HELD_IN_MEMORY = 2**30  # bytes; a larger set is read from the project batch by batch


class History(Struct):
    steps: int = 0
    losses: list[tuple[float, float]] = []  # (epochs done, mean loss since the point before)
    accuracies: list[tuple[int, int, int]] = []  # (epochs done, right, of calibration images)
    loss_sum: float = 0.0  # since the last point


def cross_entropy(model: Classifier, images: Tensor, labels: Tensor, _: torch.Generator) -> Tensor:
    return F.cross_entropy(model(images), labels)


def history_of(job: Job) -> History:
    return job.kept_as("history", History) or History()


def train(
    job: Job,
    model: Classifier,
    images: ImageSet,
    calibration: ImageSet | None,
    recipe: Recipe,
    loss_of: Loss = cross_entropy,
) -> Work[None]:
    """Changes `model`, which must be the job's own."""
    optimiser = _optimiser(model.requires_grad_(), recipe)
    history = _restore(job, model, optimiser)
    images = _in_memory(images)
    size = min(recipe.batch_size, len(images))
    # BatchNorm cannot train on a last batch of one image.
    per_epoch = math.ceil((len(images) - 1) / size) if size > 1 else len(images)
    total = per_epoch * recipe.epochs
    point_every = max(total // _LOSS_POINTS, 1)
    checkpointed, order = time.monotonic(), None
    try:
        while True:
            epoch, position = divmod(history.steps, per_epoch)
            fraction = history.steps / total
            note = f"Epoch {min(epoch + 1, recipe.epochs)} of {recipe.epochs}"
            if calibration and len(history.accuracies) < epoch:
                scoring = _count_right(job, model.eval(), calibration)
                right = yield from within(scoring, fraction, fraction, note)
                history.accuracies.append((epoch, right, len(calibration)))
            if history.steps == total:
                break
            if order is None or position == 0:
                order = np.random.default_rng([job.run.seed, epoch]).permutation(len(images))
            batch, labels = job.tensors(images.take(order[position * size : (position + 1) * size]))
            random = job.random("step", history.steps)
            with model.train().graph.dropout_on(random):
                loss = loss_of(model, augmented(batch, recipe.augment, random), labels, random)
            history.loss_sum += _descend(optimiser, loss, recipe.rate_at(fraction), epoch)
            history.steps += 1
            if history.steps % point_every == 0:
                history.losses.append((history.steps / per_epoch, history.loss_sum / point_every))
                history.loss_sum = 0.0
                job.keep("history", Record(history))
            if time.monotonic() - checkpointed > _CHECKPOINT_SECONDS:
                _checkpoint(job, model, optimiser, history)
                checkpointed = time.monotonic()
            yield Progress(fraction, note)
    except GeneratorExit:
        _checkpoint(job, model, optimiser, history)
        raise
    job.keep("history", Record(history))
    model.eval().requires_grad_(False)


def _descend(optimiser: torch.optim.Optimizer, loss: Tensor, rate: float, epoch: int) -> float:
    if not (value := loss.item()) < _EXPLODED:  # written so, a NaN counts too
        raise UserError(
            f"Training diverged in epoch {epoch + 1}: the loss has exploded.",
            "Train again with a lower learning rate.",
        )
    optimiser.param_groups[0]["lr"] = rate
    optimiser.zero_grad()
    loss.backward()
    if isinstance(optimiser, torch.optim.SGD):
        # Without BatchNorm, one steep early step kills most of a network's ReLUs for good.
        torch.nn.utils.clip_grad_norm_(optimiser.param_groups[0]["params"], _STEEPEST)
    optimiser.step()
    return value


def _optimiser(model: Classifier, recipe: Recipe) -> torch.optim.Optimizer:
    rate, decay = recipe.learning_rate, recipe.weight_decay
    if recipe.optimiser == "adam":
        return torch.optim.Adam(model.parameters(), rate, weight_decay=decay)
    momentum, nesterov = 0.9 * (recipe.optimiser != "sgd"), recipe.optimiser == "nesterov"
    return torch.optim.SGD(
        model.parameters(), rate, momentum, weight_decay=decay, nesterov=nesterov
    )


def _in_memory(images: ImageSet) -> ImageSet:
    if len(images) * math.prod(images.bank.shape) > _HELD_IN_MEMORY:
        return images
    pixels = images.bank.read(images.positions)
    bank = replace(images.bank, read=pixels.__getitem__)
    return replace(images, bank=bank, positions=np.arange(len(images)))


def _count_right(job: Job, model: Classifier, images: ImageSet) -> Steps[int]:
    right = 0
    for start in range(0, len(images), model.batch_size):
        batch, labels = job.tensors(images.take(slice(start, start + model.batch_size)))
        right += int((model.logits(batch).argmax(1) == labels).sum())
        yield None
    return right


def _checkpoint(
    job: Job, model: Classifier, optimiser: torch.optim.Optimizer, history: History
) -> None:
    tensors = {f"model {name}": tensor for name, tensor in model.state_dict().items()}
    for index, state in optimiser.state_dict()["state"].items():
        tensors |= {f"optimiser {index} {name}": tensor for name, tensor in state.items()}
    arrays = {name: tensor.cpu().contiguous().numpy() for name, tensor in tensors.items()}
    job.keep("checkpoint", Record(history, arrays))
    job.keep("history", Record(history))


def _restore(job: Job, model: Classifier, optimiser: torch.optim.Optimizer) -> History:
    checkpoint = job.kept("checkpoint")
    if checkpoint is None:
        return History()
    weights: dict[str, Tensor] = {}
    state: dict[int, dict[str, Tensor]] = {}
    for key, array in checkpoint.arrays.items():
        match key.split():
            case ["model", name]:
                weights[name] = torch.from_numpy(array)
            case ["optimiser", index, name]:
                state.setdefault(int(index), {})[name] = torch.from_numpy(array)
    model.load_state_dict(weights)
    optimiser.load_state_dict(optimiser.state_dict() | {"state": state})
    return job.kept_as("checkpoint", History) or History()
