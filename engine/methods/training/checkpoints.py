"""Checkpoints hold the whole state of a training, under its name."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fissure.engine.core.records import Record
from fissure.engine.jobs.context import Job
from fissure.engine.methods.training.history import TrainingHistory, record_name
from fissure.engine.models.classifier import Classifier

Weights = dict[str, Tensor]


def weights_of(model: Classifier) -> Weights:
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


@dataclass
class TrainingState:
    job: Job
    name: str
    model: Classifier
    optimiser: torch.optim.Optimizer
    history: TrainingHistory
    sound: Weights  # the last that gave a sound loss
    best: Weights  # empty unless validation has chosen some

    def publish(self) -> None:
        self.job.keep(record_name("history", self.name), Record(self.history))

    def save(self) -> None:
        groups = {"model": self.model.state_dict()}
        if not self.history.finished:
            groups |= {"sound": self.sound, "best": self.best}
            moments = self.optimiser.state_dict()["state"]
            groups |= {f"optimiser {index}": tensors for index, tensors in moments.items()}
        arrays = {
            f"{group} {name}": tensor.cpu().contiguous().numpy()
            for group, tensors in groups.items()
            for name, tensor in tensors.items()
        }
        records = {"checkpoint": Record(self.history, arrays), "history": Record(self.history)}
        self.job.keep_all({record_name(kind, self.name): one for kind, one in records.items()})

    def restore(self) -> None:
        name = record_name("checkpoint", self.name)
        checkpoint = self.job.kept(name)
        if checkpoint is None or not checkpoint.arrays:
            return
        groups: dict[str, Weights] = {}
        for key, array in checkpoint.arrays.items():
            group, _, tensor = key.rpartition(" ")
            groups.setdefault(group, {})[tensor] = torch.from_numpy(array)
        self.model.load_state_dict(groups.pop("model"))
        self.sound, self.best = groups.pop("sound", self.sound), groups.pop("best", {})
        moments = {int(group.split()[1]): tensors for group, tensors in groups.items()}
        self.optimiser.load_state_dict(self.optimiser.state_dict() | {"state": moments})
        # Laid out unlike its weights, a moment would take other kernels, which round differently.
        for weights, own in self.optimiser.state.items():
            own |= {k: torch.empty_like(weights).copy_(v) for k, v in own.items() if k != "step"}
        self.history = self.job.kept_as(name, TrainingHistory) or TrainingHistory()


def drop_checkpoint(job: Job, name: str = "") -> None:
    """Frees a checkpoint once its model is stored. The history stays."""
    job.keep(record_name("checkpoint", name), Record())
