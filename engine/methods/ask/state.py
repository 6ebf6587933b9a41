"""What is found out about one image. It is plain data, which a run keeps and the window shows."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from msgspec import Struct

METHOD = "ask"
# Kept records, beside one for each question.
SUBJECT, TRY, ON_THE_TRY = "subject", "try", "detector-on-try"

Question = Literal["smallest", "conditions", "detector", "similar"]


class Identity(Struct, frozen=True):
    name: str  # of its file, without the folder
    label: int | None = None  # None if nobody has stated its class
    data: str | None = None  # None for a photo from outside the project
    source: int | None = None


@dataclass(frozen=True)
class Subject:
    """The image that is asked about, as the model sees it."""

    identity: Identity
    pixels: np.ndarray  # CHW float32 in [0,1]


class Answer(Struct, frozen=True):
    """The model's likeliest classes, the likeliest first."""

    classes: tuple[int, ...]
    shares: tuple[float, ...]

    @property
    def prediction(self) -> int:
        return self.classes[0]

    @property
    def confidence(self) -> float:
        return self.shares[0]


class Try(Struct, frozen=True):
    """The answers for the image as it came, and with the changes."""

    before: Answer
    after: Answer


class Unanswered(Struct, frozen=True, tag=True):
    reason: str


class SmallestChange(Struct, frozen=True, tag=True):
    levels: int | None  # of 255; None if nothing up to `most` turned the answer
    most: int
    answer: Answer | None
    by_trial: bool  # the model gives no gradients


class Turn(Struct, frozen=True):
    """The lowest severity of one kind of damage that changes the answer."""

    kind: str
    severity: int
    answer: Answer
    thumbnail: bytes


class Conditions(Struct, frozen=True, tag=True):
    kinds: tuple[str, ...]  # all that were tried
    turns: tuple[Turn, ...]


class Screening(Struct, frozen=True, tag=True):
    """A detector's word. Without a `run` it is the quick one, and `false_alarms` a bound."""

    flagged: bool
    detector: str
    run: str | None
    false_alarms: float | None
    interval: tuple[float, float] | None
    benign: int  # the images that the rate rests on


class Neighbour(Struct, frozen=True):
    identity: Identity
    training: bool
    similarity: float  # the cosine
    thumbnail: bytes


class Similar(Struct, frozen=True, tag=True):
    neighbours: tuple[Neighbour, ...]
    compared: int
    known: int


Finding = SmallestChange | Conditions | Screening | Similar | Unanswered
