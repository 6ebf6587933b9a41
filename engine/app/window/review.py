"""Gathers the images that a reviewer should see, and stores what is decided about them."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from PIL import Image

from fissure.engine.app.edits import DataEditor
from fissure.engine.app.window.review_views import Photo, ReviewItem, ReviewView
from fissure.engine.core.errors import UserError
from fissure.engine.core.wording import how_sure
from fissure.engine.data.edits import Decision
from fissure.engine.data.imageset import ImageSet
from fissure.engine.data.pixels import as_bytes, decoded, fitted
from fissure.engine.data.shapes import Fit
from fissure.engine.jobs.review_marks import marked_as_mislabelled
from fissure.engine.jobs.run_info import RunInfo, SetRef
from fissure.engine.methods.data_check.method import DATA_CHECK
from fissure.engine.methods.data_check.state import STAGE, faults
from fissure.engine.project.project import Project

_LONGEST_SIDE = 1400
_MARKED = "A reviewer has marked it as mislabelled."
_EARLIER = "It has been reviewed before."
_REASONS = {
    "conflicting": "The same picture is here under another label, so one of them is wrong.",
    "doubtful_labels": "The model and the images most like it cast doubt on its label.",
    "blank": "The picture is blank, or nearly so.",
    "odd": "The picture is very unlike the others.",
    "in_training": "The model was trained on this picture, so a right answer proves little.",
    "duplicates": "It is a copy of another image, so the picture is here more than once.",
}
_DESPITE_THE_MODEL = "The model agrees with its label, but the images most like it have another."
_BATCHES = {"blank": "blank pictures", "in_training": "training images", "duplicates": "copies"}


def review_of(project: Project, run: str) -> ReviewView:
    """`run` is a data check, or has one as a part. Marked and reviewed images are listed too."""
    info = project.run_info(run)
    editor = DataEditor(project, info.inputs)
    decisions = editor.edits.decisions()
    items = _Items(project, info, editor)
    marked = marked_as_mislabelled(project, editor.data)
    sources = dict.fromkeys([*sorted(marked - decisions.keys()), *items.doubtful(), *decisions])
    if not sources:
        raise UserError(
            f"Run {run} has no image to review.",
            "Run a data check under Audit, or mark an image as mislabelled in the inspector.",
        )
    classes = {name: editor.shown_name(name) for name in editor.dataset.info.class_names}
    listed = tuple(items.item(source, marked=source in marked) for source in sources)
    return ReviewView(info, classes, listed, decisions)


def decide(project: Project, run: str, decisions: Mapping[int, Decision | None]) -> None:
    DataEditor.of(project, run).decide(decisions)


def export_labels(project: Project, run: str, target: Path) -> None:
    DataEditor.of(project, run).export_labels(target)


def review_photo(project: Project, photo: Photo) -> np.ndarray:
    """The whole picture as it was imported, in HWC bytes: the model may see only its middle."""
    pixels = as_bytes(decoded(project.dataset(photo.data).read(np.array([photo.source]))[0]))
    height, width, _ = pixels.shape
    rgb = fitted(pixels[None], (3, height, width), Fit())[0].transpose(1, 2, 0)
    image = Image.fromarray(np.ascontiguousarray(rgb))
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    return np.asarray(image)


def _checked_by(project: Project, run: RunInfo) -> ImageSet | None:
    for one in project.runs():
        if one.method == DATA_CHECK.name and run.id in (one.id, one.parent) and one.complete:
            return project.stage_images(SetRef.of_stage(one.id, STAGE))
    return None


class _Items:
    def __init__(self, project: Project, run: RunInfo, editor: DataEditor) -> None:
        assert run.inputs.model
        self._project, self._run, self._editor = project, run, editor
        self._model = project.model_info(run.inputs.model)
        self._corrected = editor.edits.corrected
        checked = _checked_by(project, run)
        self._columns = checked.table() if checked else {}
        self._faults = faults(self._columns) if checked else {}
        self._rows = {
            int(source): row for row, source in enumerate(self._columns.get("source", ()))
        }
        outputs = self._model.label_map
        self._class_of = {outputs[name]: name for name in editor.dataset.info.class_names}

    def doubtful(self) -> Iterator[int]:
        """Labels come first, as they change the figures most. An image may come more than once."""
        columns, kinds = self._columns, dict(self._faults)
        if kinds:
            kinds["conflicting"] = kinds["conflicting"] | kinds.pop("doubtful_labels")
        for kind, has_it in kinds.items():
            rows = np.flatnonzero(has_it & columns["to_review"])
            doubt = columns["oddness" if kind == "odd" else "label_doubt"][rows]
            yield from columns["source"][rows[np.argsort(-doubt, kind="stable")]].tolist()

    def item(self, source: int, *, marked: bool) -> ReviewItem:
        photo, label = self._photo(self._editor.data, source), self._editor.imported_label(source)
        reasons, row = (_MARKED,) * marked, self._rows.get(source)
        if row is None:
            return ReviewItem(photo, label, None, "", reasons or (_EARLIER,), None, "")
        found = {name: values[row].item() for name, values in self._columns.items()}
        kinds = [kind for kind, has_it in self._faults.items() if has_it[row]]
        told = dict(_REASONS)
        if found["prediction"] == found["label"]:
            told["doubtful_labels"] = _DESPITE_THE_MODEL
        suggested = self._class_of.get(found["suggested"])
        sure = min(found["confidence"], 0.99)
        return ReviewItem(
            photo=photo,
            label=label,
            suggested=None if suggested == label else suggested,
            answer=f"{self._model.class_names[found['prediction']]} ({how_sure(sure)})",
            reasons=(*reasons, *(told[kind] for kind in kinds)) or (_EARLIER,),
            twin=self._twin(found["twin"], found["training_twin"]),
            batch=_BATCHES.get(kinds[0], "") if kinds else "",
        )

    def _twin(self, twin: int, training_twin: int) -> Photo | None:
        editor, train_data = self._editor, self._run.inputs.train_data
        if twin >= 0:
            label = self._corrected.get(twin) or editor.imported_label(twin)
            labelled = f", labelled {editor.shown_name(label)}" if label else ""
            return self._photo(editor.data, twin, f"Its twin{labelled}: ")
        if training_twin >= 0 and train_data in self._project.ids("data"):
            return self._photo(str(train_data), training_twin, "Among the training images: ")
        return None

    def _photo(self, data: str, source: int, before: str = "") -> Photo:
        files = self._project.dataset(data).file_names
        return Photo(data, source, before + (files[source] if files else f"Image {source}"))
