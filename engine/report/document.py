"""What a report says, as plain data that the HTML and the PDF both lay out."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import NamedTuple, assert_never

from fissure.engine.report.signing import AS_BEFORE, Signing
from fissure.engine.report.style import LIGHT, VERDICT_TONES
from fissure.engine.results.blocks import (
    Bars,
    Block,
    Curves,
    Finding,
    Gist,
    Headline,
    Heatmap,
    NextStep,
    Note,
    Pictures,
    Scatter,
    Scenario,
    Scenarios,
    Table,
    Threshold,
    Tone,
    Verdict,
)
from fissure.engine.results.columns import Columns

Plot = Curves | Scatter | Bars | Heatmap

# Reports are always on white. A verdict's outcome names its colour too.
COLOURS = asdict(LIGHT) | {"rule": LIGHT.border, "wash": LIGHT.window}
COLOURS |= {outcome: COLOURS[tone] for outcome, tone in VERDICT_TONES.items()}


class BlocksByKind(NamedTuple):
    verdicts: list[Verdict]
    gists: list[Gist]
    headlines: list[Headline]
    findings: list[Finding]
    notes: list[Note]
    plots: list[Plot]
    tables: list[Table]
    scenarios: list[Scenarios]
    steps: list[NextStep]
    pictures: list[Pictures]
    thresholds: list[Threshold]


def sorted_blocks(blocks: Sequence[Block]) -> BlocksByKind:
    """Sorts blocks for a layout. A kind that has no place in it is an error, never left out."""
    found = BlocksByKind(*([] for _ in BlocksByKind._fields))
    for block in blocks:
        match block:
            case Verdict():
                found.verdicts.append(block)
            case Gist():
                found.gists.append(block)
            case Headline():
                found.headlines.append(block)
            case Finding():
                found.findings.append(block)
            case Note():
                found.notes.append(block)
            case Curves() | Scatter() | Bars() | Heatmap():
                found.plots.append(block)
            case Table():
                found.tables.append(block)
            case Scenarios():
                found.scenarios.append(block)
            case NextStep():
                found.steps.append(block)
            case Pictures():
                found.pictures.append(block)
            case Threshold():
                found.thresholds.append(block)
            case _:
                assert_never(block)
    return found


@dataclass(frozen=True)
class Illustration:
    content: bytes
    format: str  # "png" or "jpeg"
    width: int
    height: int
    caption: str
    detail: str = ""
    tone: Tone = "plain"


# An image alone; the original and the result; or those with the change between them.
Case = tuple[Illustration, ...]
CASES_ACROSS = {1: 7, 2: 4, 3: 3}  # how many of each length make a row


@dataclass(frozen=True)
class IllustratedFinding:
    text: str
    cases: list[Case]


@dataclass(frozen=True)
class Plate:
    """A `Pictures` block, with its pixels."""

    title: str
    caption: str
    pictures: list[Illustration]


@dataclass(frozen=True)
class Facts:
    heading: str
    rows: list[tuple[str, str]]


@dataclass(frozen=True, kw_only=True)
class Section:
    """One run."""

    title: str
    about: str
    verdict: Verdict | None
    gist: str
    scenarios: list[Scenario]
    steps: list[NextStep]
    plates: list[Plate]
    headlines: list[Headline]
    findings: list[IllustratedFinding]
    examples: list[Case]  # for a run that has no findings
    plots: list[Plot]
    tables: list[Table]
    columns: Columns
    warnings: list[str]
    cautions: list[str]  # the warnings and notes without which its verdict would mislead
    assumptions: list[str]
    notes: list[Note]
    facts: list[Facts]
    command: list[str]  # in pieces, between which a line may break
    continuation: str  # what the shell needs at the end of a broken line
    command_note: str


@dataclass(frozen=True)
class FrontPage:
    """An audit on one page, for whoever must decide."""

    verdict: Verdict | None
    scenarios: list[Scenario]
    cautions: list[str]
    findings: list[IllustratedFinding]
    steps: list[NextStep]
    pointer: str  # to the details


@dataclass(frozen=True)
class Report:
    title: str
    byline: str
    sections: list[Section]
    signing: Signing = AS_BEFORE
    front_page: FrontPage | None = None


PICTURE_NOTE = (
    "Images are shown as the model sees them. An attacker's change is magnified by the factor "
    "under it. For grey images, yellow is where they became brighter and blue darker."
)
