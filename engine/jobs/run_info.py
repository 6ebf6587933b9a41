"""The stored facts about a run: enough to show it, resume it and repeat it."""

from typing import Any, Literal

from msgspec import Struct

from fissure.engine.data.edits import Edits
from fissure.engine.data.info import Role


class SetRef(Struct, frozen=True):
    """An image set in a project, or some of its rows."""

    key: str
    rows: tuple[int, ...] | None = None

    @classmethod
    def of_stage(cls, run: str, stage: str) -> "SetRef":
        return cls(run_key(run, "stages", stage))

    @property
    def run(self) -> str | None:
        """The run that made it; none for imported images."""
        branch, name, *_ = self.key.split("/")
        return name if branch == "runs" else None


class Inputs(Struct, frozen=True, kw_only=True):
    model: str | None = None
    data: str | None = None
    train_data: str | None = None
    sets: tuple[SetRef, ...] = ()
    limit: int | None = None
    seeds: Role = "evaluation"  # the imported images to work on, if no set is given
    others: tuple[str, ...] = ()  # further models
    rows: tuple[int, ...] | None = None  # of `data`: the evaluation images, in their order
    sample: int | None = None  # asks for so many at random; recorded as `limit` with `shuffle`
    shuffle: int | None = None  # the seed that draws a part of the images; None takes the first

    @property
    def narrowed(self) -> bool:
        """Whether they ask for anything but the imported data as a whole."""
        return bool(self.sets or self.limit or self.rows is not None or self.seeds != "evaluation")

    @property
    def sampled(self) -> bool:
        """Whether the run's limit is the size of a random sample."""
        return self.limit is not None and self.shuffle is not None


class RunInfo(Struct, frozen=True, kw_only=True):
    id: str
    method: str
    params: dict[str, Any]
    asked: dict[str, Any] = {}  # as given, where `params` has what was then chosen; null is "auto"
    seed: int
    inputs: Inputs
    parent: str | None = None
    # Its parts are 3.1, 3.2 and so on, so that the numbers in the window do not jump. Those of a
    # run from the command line or Python take the next whole numbers, which programs rely on.
    numbers_its_parts: bool = False
    largest_shard: int | None = None  # a parent asks for small ones to have its plots fill early
    # Near copies are left out of its training images, and a part of them is a random one. Runs
    # from before these rules go on with the images that they began with.
    fair_training: bool = False
    # By data, as they stood when the run or its parent began. Later edits never reach it.
    edits: dict[str, Edits] = {}
    state: Literal["unfinished", "failed", "complete"] = "unfinished"
    error: str = ""
    seconds: float = 0.0
    created: str = ""
    device: str = ""
    gpu_fault: str = ""  # why it went on with the CPU, though it was given a GPU
    versions: dict[str, str] = {}

    @property
    def complete(self) -> bool:
        return self.state == "complete"

    def edits_to(self, data: str | None) -> Edits:
        return self.edits.get(data or "", Edits())


class Label(Struct, frozen=True):
    """The user's own words on a run or a model."""

    name: str = ""  # in place of the usual one
    note: str = ""


class StageHeader(Struct, frozen=True):
    """A stage is one pass of a run over an image set. Its shards are stored beside this."""

    name: str
    data: str
    bank: str  # of the input: it has the pixels if the shards hold none
    total: int
    shard_size: int
    model: str | None = None  # whose answers its columns are; the run's own by default


def run_key(run: str, *parts: str) -> str:
    return "/".join(("runs", run, *parts))


def id_order(id: str) -> list[tuple[int, str]]:
    """Sorts ids by their numbers, with a run's parts straight after it: 2, 2.1, 2.10, 3, 10."""
    return [(len(number), number) for number in id.split(".")]
