"""What a comparison of versions stores. It keeps its own copy, as an audit may be deleted."""

from typing import Self

from msgspec import Struct, field

from fissure.engine.jobs.children import RunView
from fissure.engine.results.blocks import Outcome, Scenarios
from fissure.engine.results.columns import declare_column
from fissure.engine.workflows.audit.verdict import CriterionState

UNCHANGED, UNCHANGED_NAME = "unchanged", "Unchanged"
DAMAGED, DAMAGED_NAME = "damaged", "Damaged"
PLAN, VERSIONS = "plan", "versions"

declare_column("earlier_answer", "Earlier answer", "What the earlier version answers.")


class Figure(Struct, frozen=True):
    """One of an audit's criteria, as its summary gives it."""

    class_name: str | None = field(name="class")
    condition: str | None
    measured: float
    images: int
    bounds: tuple[float, float]
    state: CriterionState


class ScenarioSummary(Struct, frozen=True):
    verdict: Outcome
    criteria: tuple[Figure, ...]
    doubts: tuple[str, ...] = ()

    @property
    def whole(self) -> list[Figure]:
        """Those that were measured, and are not of one class."""
        return [one for one in self.criteria if one.class_name is None and one.images]


class _AuditSummary(Struct):
    verdict: Outcome
    scenarios: dict[str, ScenarioSummary]


class Version(Struct, frozen=True):
    model: str
    audit: str
    verdict: Outcome
    scenarios: dict[str, ScenarioSummary]
    answers: Scenarios

    @classmethod
    def of(cls, audit: RunView) -> Self:
        found = audit.summary(_AuditSummary)
        answers = next(block for block in audit.result.blocks if isinstance(block, Scenarios))
        return cls(
            str(audit.run.inputs.model), audit.run.id, found.verdict, found.scenarios, answers
        )


class WeakGroup(Struct, frozen=True):
    name: str
    column: str  # of the unchanged images: whether each is in it
    found_in: tuple[str, ...]  # "earlier", "new" or both


class Versions(Struct, frozen=True):
    earlier: Version
    new: Version
    groups: tuple[WeakGroup, ...]
