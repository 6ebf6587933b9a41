"""Picks a report's example images from the sets that a result shows."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fissure.engine.data.decoding import decode
from fissure.engine.data.imageset import ImageSet
from fissure.engine.data.pixels import as_floats
from fissure.engine.jobs.review_marks import marks_of
from fissure.engine.jobs.run_info import SetRef
from fissure.engine.project.project import Project
from fissure.engine.project.store import LostRecord
from fissure.engine.report.document import CASES_ACROSS, Case, Plate
from fissure.engine.report.pictures import change_picture, picture
from fissure.engine.report.style import shortened
from fissure.engine.results.blocks import (
    Condition,
    Finding,
    Pictures,
    Result,
    ShownSet,
    matching,
    where,
)
from fissure.engine.results.columns import Columns, join_columns

_LONGEST_NAME = 28
_BLANK = np.full((1, 1, 1), 0.95, np.float32)  # stands for a picture that is missing


class ShownImages:
    """The sets of a result as one table, in which its conditions pick rows."""

    def __init__(self, project: Project, shown: Sequence[ShownSet]) -> None:
        self._project = project
        self._shown = shown
        self._seen: list[int] = []
        self.lost_pictures = False  # whether a case was left out because its images are lost
        self.sets = [replace(project.stage_images(SetRef(s.key)), name=s.name) for s in shown]
        self._starts = np.cumsum([0, *map(len, self.sets)])
        self.tables = [
            {name: values for name, values in images.table().items() if values.ndim == 1}
            | project.source_columns(images)
            | {"set": np.full(len(images), one.name), "mark": marks_of(project, one.key, images)}
            for one, images in zip(shown, self.sets, strict=True)
        ]
        self.columns: Columns = join_columns(self.tables)

    def cases_of(self, finding: Finding, rows_wanted: int = 1) -> list[Case]:
        if not self.sets:
            return []
        rows = np.flatnonzero(matching(finding.images, self.columns))
        ranks = np.zeros_like(rows)
        if finding.order in self.columns:
            ranks = np.unique(self.columns[finding.order][rows], return_inverse=True)[1]
        # Among equals, prefer an image that the reader has not seen yet.
        seen = np.isin(self.columns["source"][rows], self._seen)
        rows = rows[np.lexsort((seen, -ranks if finding.descending else ranks))]
        cases = []
        for row in rows[: rows_wanted * CASES_ACROSS[1]]:
            try:
                cases.append((row, self._case(row)))
            except LostRecord:
                self.lost_pictures = True
        changed = [(row, case) for row, case in cases if len(case) > 1]
        longest = max((len(case) for _, case in cases), default=1)
        chosen = (changed or cases)[: rows_wanted * CASES_ACROSS[longest]]
        self._seen += [self.columns["source"][row] for row, _ in chosen]
        return [case for _, case in chosen]

    def examples(self) -> list[Case]:
        """The cases that fool the model if there are any; otherwise its mistakes, or the first."""
        own = [one.name for one in self._shown if not one.reference]
        fooled = (*where(success=True), Condition("distance", ">", 0))
        for conditions in (fooled, where(correct=False), ()):
            for name in own:
                if cases := self.cases_of(Finding("", (*where(set=name), *conditions)), 2):
                    return cases
        return []

    def plate(self, block: Pictures) -> Plate:
        pictures = []
        for wanted in block.pictures:
            rows = np.flatnonzero(matching(wanted.shown, self.columns) if self.sets else [])
            try:
                pixels = self._located(rows[0])[1].images()[0] if len(rows) else _BLANK
            except LostRecord:
                pixels, self.lost_pictures = _BLANK, True
            if wanted.thumbnail:
                pixels = as_floats(decode(wanted.thumbnail)).transpose(2, 0, 1)
            pictures.append(replace(picture(pixels, wanted.label, wanted.detail), tone=wanted.tone))
        return Plate(block.title, block.caption, pictures)

    def _located(self, row: int) -> tuple[int, ImageSet]:
        """The number of a row's set, and the row as a set of its own."""
        number = int(np.searchsorted(self._starts, row, "right")) - 1
        return number, self.sets[number].take(np.array([row - self._starts[number]]))

    def _case(self, row: int) -> Case:
        number, one = self._located(row)
        model = self._project.stage_model(SetRef(self._shown[number].key))
        names = self._project.model_info(model).class_names

        def called(column: str) -> str:
            return f"“{shortened(names[int(one[column][0])], _LONGEST_NAME)}”"

        answer = f"Seen as {called('prediction')}" if "prediction" in one.columns else ""
        if answer and "confidence" in one.columns and np.isfinite(one["confidence"][0]):
            answer += f"\n{int(100 * one['confidence'][0])}% sure"
        if mark := self.columns["mark"][row]:
            answer += f"\nMarked as {mark}"
        image = one.images()[0]
        original = self._project.data_images(one.data, model, None).take(one.source).images()[0]
        if np.array_equal(image, original):
            return (picture(image, f"Labelled {called('label')}", answer),)
        before = picture(original, "Original", f"Labelled {called('label')}")
        if "corruption" in one.columns:  # plain to see without help
            return before, picture(image, "Damaged", answer)
        return before, change_picture(original, image), picture(image, "Result", answer)


def columns_of(project: Project, result: Result) -> Columns:
    return ShownImages(project, result.sets).columns
