"""A reviewer's word on a case: its label is wrong, or the change has altered what it shows.

"Mislabelled" is a doubt, which changes no label. The review settles it with an edit, and the runs
that have seen that edit no longer see the mark.
"""

from typing import Literal

import numpy as np
from msgspec.structs import replace

from fissure.engine.core.errors import UserError
from fissure.engine.core.records import Record, read_meta
from fissure.engine.core.wording import percent
from fissure.engine.data.imageset import ImageSet
from fissure.engine.jobs.run_info import SetRef
from fissure.engine.jobs.workspace import Workspace
from fissure.engine.results.blocks import Headline
from fissure.engine.results.columns import declare_column
from fissure.engine.results.stats import Rate

Mark = Literal["mislabelled", "changed"]

declare_column("mark", "Mark", "A reviewer's word that it is mislabelled, or changed in meaning.")


def set_mark(
    workspace: Workspace, set_key: str, row: int, images: ImageSet, mark: Mark | None
) -> None:
    """Give one row of `images` a mark, in place of any that it has."""
    if mark == "mislabelled" and images.source[row] in _reviewed(workspace, set_key, images):
        raise UserError(
            "This image's label was settled in a review before this run.",
            "Open the review again to change it.",
        )
    records = {}
    for kind, (key, ids) in _mark_keys(set_key, images).items():
        others = _marked(workspace, key) - {int(ids[row])}
        records[key] = Record(sorted(others | {int(ids[row])} if kind == mark else others))
    workspace.records.commit(records)


def marks_of(workspace: Workspace, set_key: str, images: ImageSet) -> np.ndarray:
    """Each row's mark, or "" where it has none."""
    marks = np.full(len(images), "", dtype="U11")
    for kind, (key, ids) in _mark_keys(set_key, images).items():
        marked = _marked(workspace, key)
        if marked and kind == "mislabelled":
            marked -= _reviewed(workspace, set_key, images)
        marks[np.isin(ids, list(marked))] = kind
    return marks


def marked_as_mislabelled(workspace: Workspace, data: str) -> set[int]:
    return _marked(workspace, f"data/{data}/marks")


def _reviewed(workspace: Workspace, set_key: str, images: ImageSet) -> set[int]:
    edits = workspace.edits_seen_by(SetRef(set_key), images.data)
    return {*edits.corrected, *edits.kept}


def with_unmarked(headline: Headline, unmarked: Rate) -> Headline:
    """The figure over all cases, with the one that leaves the marked ones out."""
    second = f"unmarked: {percent(unmarked.value)} ({unmarked.counts()})"
    return replace(headline, detail=f"{headline.detail} · {second}")


def _mark_keys(set_key: str, images: ImageSet) -> dict[Mark, tuple[str, np.ndarray]]:
    """Where each kind of mark is stored, and the numbers by which rows are known there.

    A wrong label belongs to the source image, and so to every case made from it. A change of
    meaning belongs to the pixels, and follows them into any run that only measures them.
    """
    pixels = set_key if images.bank.key.startswith("data/") else images.bank.key
    return {
        "changed": (f"{pixels}/marks", images.positions),
        "mislabelled": (f"data/{images.data}/marks", images.source),
    }


def _marked(workspace: Workspace, key: str) -> set[int]:
    return read_meta(workspace.records, key, set[int]) if key in workspace.records else set()
