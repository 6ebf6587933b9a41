"""What the window gives to, and gets from, the service that is asked about one image."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fissure.engine.jobs.run_info import Inputs, SetRef
from fissure.engine.methods.ask.reply import Reply
from fissure.engine.methods.ask.state import Question, Subject, Try


@dataclass(frozen=True)
class KeptTry:
    run: str


@dataclass(frozen=True)
class KnownImage:
    """One of the imported images; a random one if it has no `source`."""

    source: int | None = None
    training: bool = False
    inputs: Inputs | None = None  # those that are chosen, if none are given


@dataclass(frozen=True, eq=False)
class LoosePicture:
    """Pixels that are in no image set, for a method that is run on them by name."""

    name: str
    pixels: np.ndarray  # CHW floats, as the model takes them
    inputs: Inputs


# An array is a pasted picture, as HWC bytes in RGBA.
Origin = Path | np.ndarray | SetRef | KnownImage | KeptTry
Settings = dict[str, object]


@dataclass(frozen=True, eq=False)
class TryView:
    """A picture with the model's answer for it, and the settings that both belong to."""

    settings: Settings
    changes: str  # in words; empty if there are none
    pixels: np.ndarray  # CHW floats
    picture: np.ndarray  # HWC bytes, as is `change`
    change: np.ndarray
    factor: int  # by which `change` is magnified
    answers: Try
    reply: Reply
    before: np.ndarray  # the probability of each class; 0 for an unlikely one
    after: np.ndarray


@dataclass(frozen=True, eq=False)
class AskedImage:
    subject: Subject
    inputs: Inputs
    named_by: Settings  # the setting by which a run would name it
    settings: Settings  # of the try to begin with
    seen_as: str
    class_names: tuple[str, ...]
    questions: tuple[Question, ...]
    kinds: dict[str, str]  # the titles of the kinds of damage that apply, by name
    most_blur: float
    most_levels: int
    unchanged: TryView
