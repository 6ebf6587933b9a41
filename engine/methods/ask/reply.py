"""An answer to one question, in words and pictures, for the window and for a result."""

from dataclasses import dataclass, field

from fissure.engine.methods.ask.state import Neighbour, Question
from fissure.engine.results.blocks import NextStep, Tone

TITLES: dict[Question, str] = {
    "smallest": "How small a change turns the answer?",
    "conditions": "Which poor conditions turn it?",
    "detector": "Would a detector flag it?",
    "similar": "Which known images are most like it?",
}


@dataclass(frozen=True)
class Exhibit:
    """A small picture. It stands for a try with some `settings`, or for a known image."""

    label: str
    detail: str
    thumbnail: bytes
    tone: Tone = "plain"
    settings: dict[str, object] = field(default_factory=dict)
    neighbour: Neighbour | None = None


@dataclass(frozen=True)
class Reply:
    text: str
    detail: str = ""
    tone: Tone = "plain"
    exhibits: tuple[Exhibit, ...] = ()
    settings: dict[str, object] = field(default_factory=dict)  # of a try that shows it
    offer: NextStep | None = None
