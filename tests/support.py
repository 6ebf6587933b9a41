"""Helpers that many tests share."""

import json
from dataclasses import dataclass

import numpy as np
import torch
from msgspec.structs import replace
from torch import nn

import fissure
from fissure import resources
from fissure.cli import main
from fissure.engine import catalogue  # noqa: F401 (registers the methods)
from fissure.engine.app.demo import DEMO
from fissure.engine.app.setup.request import Request, set_up
from fissure.engine.core.draws import ImageDraws
from fissure.engine.core.progress import finish
from fissure.engine.data.readers.arrays.images import from_arrays
from fissure.engine.jobs.run_info import Inputs
from fissure.engine.project.project import Project

CPU = torch.device("cpu")


def demo_network():
    """The demo's LeNet-5 as plain PyTorch, built without any of Fissure's code."""
    network = nn.Sequential(
        *(nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
    )
    network.load_state_dict(torch.load(resources.DEMO_MODEL))
    return network.eval()


def evaluation_rows(images, labels):
    """Those that are not set aside for calibration, if the images hold no copies."""
    return np.asarray(from_arrays("images", images, labels, "evaluation").info.rows("evaluation"))


def draws_for(images, seed=0):
    return ImageDraws(seed, range(len(images)), CPU)


def is_sentence(text):
    return len(text.split()) >= 4 and text.rstrip("”)").endswith((".", "?"))


def plain(module):
    """A module that takes pixels in [0,1], with nothing left to detect."""
    return fissure.load_model(module, scale=1, mean=0, std=1, channels="rgb")


def demo_project(data, path=None, *, train_data=None, limit=None, subject=DEMO):
    """A project with the demo's model and the given images, and the inputs that name them."""
    project = Project.open(path) if path else Project()
    request = Request(subject.model, data, train_data, subject.options)
    return project, replace(finish(set_up(project, request, Inputs(), CPU)), limit=limit)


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
