"""What the module of a paper declares, and how its claim is marked."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

from fissure.engine.errors import UserError
from fissure.engine.plans.evidence import Evidence
from fissure.engine.results import Block

Outcome = Literal["held", "partly held", "not held", "not tested"]
RULE = (
    "The claim is held if every check that could be made holds, not held if none does, and "
    "partly held otherwise."
)


class Check(Struct, frozen=True):
    """A part of the paper's main claim. `held` is None until there is evidence."""

    statement: str
    held: bool | None
    evidence: str = ""

    @property
    def outcome(self) -> Outcome:
        return outcome_of([self])


class Departure(Struct, frozen=True):
    what: str
    why: str


Piece = Block | Check | Departure


@dataclass(frozen=True, kw_only=True)
class Paper:
    """Each layout makes one table of the preset from whichever runs are finished."""

    name: str
    citation: str
    claim: str
    layouts: Mapping[str, Callable[[Evidence], Iterable[Piece]]]
    departures: tuple[Departure, ...] = ()


def outcome_of(checks: Iterable[Check]) -> Outcome:
    tested = [check.held for check in checks if check.held is not None]
    if not tested:
        return "not tested"
    return "held" if all(tested) else "partly held" if any(tested) else "not held"


_PAPERS: dict[str, Paper] = {}


def register_paper(paper: Paper) -> Paper:
    _PAPERS[paper.name] = paper
    return paper


def paper_named(name: str) -> Paper:
    if name not in _PAPERS:
        raise UserError(
            f"There is no paper called {name!r}.", f"Choose from: {', '.join(_PAPERS)}."
        )
    return _PAPERS[name]


def registered_papers() -> list[str]:
    return list(_PAPERS)
