"""Helpers that many tests share."""

import json
from dataclasses import dataclass

import torch
from torch import nn

from fissure import resources
from fissure.cli import main


def demo_network():
    """The demo's LeNet-5 as plain PyTorch, built without any of Fissure's code."""
    network = nn.Sequential(
        *(nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
    )
    network.load_state_dict(torch.load(resources.DEMO_MODEL))
    return network.eval()


@dataclass
class Outcome:
    status: int
    out: str
    err: str


class Command:
    """Runs `fissure …` in this process."""

    def __init__(self, capsys):
        self._capsys = capsys

    def __call__(self, *arguments):
        self._capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return Outcome(status, *self._capsys.readouterr())

    def json(self, *arguments, status=0):
        outcome = self(*arguments, "--json")
        assert outcome.status == status, outcome.err
        return json.loads(outcome.out)

    def refused(self, *arguments):
        """The one message that bad input must get."""
        outcome = self(*arguments)
        assert outcome.status == 2, outcome.err
        assert outcome.out == ""
        assert len(outcome.err.splitlines()) == 1, outcome.err
        return outcome.err
