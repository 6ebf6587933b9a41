"""A run's images, columns, tables and plots as ordinary files."""

import csv
import io
import itertools
import os
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from fissure.engine.app.export.guarded import export_guarded
from fissure.engine.app.export.model import MODEL_SUFFIXES, export_model, model_for_export
from fissure.engine.core.errors import UserError, writing
from fissure.engine.core.files import replacing, safe_name
from fissure.engine.core.progress import Progress, Work
from fissure.engine.core.windows import reachable
from fissure.engine.data.imageset import ImageSet
from fissure.engine.data.pixels import as_bytes, compact
from fissure.engine.jobs.method import method_named
from fissure.engine.jobs.review_marks import marks_of
from fissure.engine.jobs.run_info import SetRef
from fissure.engine.project.project import Project
from fissure.engine.report.local_paths import without_local_paths
from fissure.engine.report.numbers import numbers_of
from fissure.engine.report.pictures import as_pillow
from fissure.engine.results.blocks import Chart, Table
from fissure.engine.results.columns import Columns, column_about, join_columns

_BATCH_VALUES = 2**22
_INDEX = "images.csv"
_LONGEST_NAME = 245  # bytes, which leaves room for the name of the draft


def check_target(target: Path) -> None:
    """Makes the file's folder, and refuses a place where the file could not be written."""
    with writing(target):
        if target.is_dir():
            raise UserError(f"{target} is a folder.", "Give the name of a file.")
        target.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=target.parent).close()
        if len(os.fsencode(target.name)) > _LONGEST_NAME:
            raise UserError(f"The name {target.name[:40]}… is too long.", "Give a shorter one.")


def export_run(project: Project, run: str, target: Path) -> Work[list[str]]:
    """Returns anything that the user should know about the files."""
    if target.suffix.lower() in MODEL_SUFFIXES and not target.is_dir():
        if target.suffix.lower() == ".onnx" and method_named(project.run_info(run).method).guard:
            check_target(target)
            return (yield from export_guarded(project, run, target))
        model, said = model_for_export(project, run)
        check_target(target)
        return said + (yield from export_model(project, model, target))
    return (yield from export_rows(project, project.sets_of(run), target))


def export_rows(project: Project, refs: Sequence[SetRef], target: Path) -> Work[list[str]]:
    """Exports image sets, or the rows of them that the references name. Returns any warnings."""
    suffix = "" if target.is_dir() else target.suffix.lower()
    if suffix not in (".npz", ".csv", ""):
        raise UserError(
            f"Images cannot be exported as {suffix}.",
            "Give a .npz or .csv file, or a folder; or, for the model, .onnx or .safetensors.",
        )
    refs = [ref for ref in refs if ref.rows != ()]
    if not refs:
        raise UserError("No image is chosen.", "Choose some first.")
    sets = [project.stage_images(ref) for ref in refs]
    columns = table_of(project, sets)
    marks = np.concatenate([marks_of(project, r.key, s) for r, s in zip(refs, sets, strict=True)])
    columns |= {"mark": marks} if (marks != "").any() else {}
    with writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
    if suffix == ".npz":
        yield from _write_npz(target, sets, columns)
        return []
    model = project.model_info(project.stage_model(refs[0]))
    columns = _with_names(project, sets, columns, model.class_names)
    if suffix == ".csv":
        _write_columns(target, columns)
        return []
    return (yield from _write_folder(target, sets, columns))


def export_chart(block: Chart, columns: Columns, target: Path) -> None:
    """A plot as PNG or SVG; a table, or the numbers behind a plot, as CSV."""
    kind = target.suffix.lower().removeprefix(".")
    if isinstance(block, Table) and kind != "csv":
        raise UserError(f"“{block.title}” is a table.", "Give a .csv file.")
    if kind not in ("csv", "png", "svg"):
        raise UserError(f"“{block.title}” is a plot.", "Give a .png, .svg or .csv file.")
    check_target(target)
    block = without_local_paths(block)
    if isinstance(block, Table) or kind == "csv":
        write_csv(target, *numbers_of(block, columns))
        return
    from fissure.engine.report.plots import draw  # Matplotlib takes a second to load

    content = draw(block, columns, "png" if kind == "png" else "svg", titled=True)
    with replacing(target) as file:
        file.write(content)


def export_charts(blocks: Sequence[Chart], columns: Columns, folder: Path) -> Work[None]:
    """Writes each chart in every form that it has, numbered and named by its title."""
    _require_empty(folder)
    for number, block in enumerate(blocks, 1):
        for kind in ("csv",) if isinstance(block, Table) else ("csv", "png", "svg"):
            yield Progress((number - 1) / len(blocks), "Exporting")
            export_chart(block, columns, folder / f"{number} {safe_name(block.title)}.{kind}")


def _require_empty(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} is not an empty folder.", "Choose a new or empty one.")


def _folder_names(classes: Iterable[str]) -> dict[str, str]:
    """Classes must not share a folder, even where the file system ignores case."""
    folders, taken = {}, {_INDEX}
    for name in sorted(set(classes), key=lambda name: (safe_name(name) != name, name)):
        numbered = (f"{safe_name(name)} ({number})" for number in itertools.count(2))
        tries = itertools.chain([safe_name(name)], numbered)
        folders[name] = next(folder for folder in tries if folder.casefold() not in taken)
        taken.add(folders[name].casefold())
    return folders


def table_of(project: Project, sets: Sequence[ImageSet]) -> Columns:
    named = len(sets) > 1
    return join_columns(
        [
            s.table()
            | project.source_columns(s)
            | ({"set": np.full(len(s), s.name)} if named else {})
            for s in sets
        ]
    )


def _with_blanks(sets: Sequence[ImageSet]) -> Columns:
    """The columns that only some sets have, with empty cells and not NaN, so 2 stays 2."""
    uneven = {name for s in sets for name in s.columns if any(name not in t.columns for t in sets)}

    def cells(images: ImageSet, name: str) -> list[object]:
        return images[name].tolist() if name in images.columns else [""] * len(images)

    flat = (name for name in uneven if all(s.columns.get(name, s.labels).ndim == 1 for s in sets))
    return {name: np.array([c for s in sets for c in cells(s, name)], object) for name in flat}


def _with_names(
    project: Project, sets: Sequence[ImageSet], columns: Columns, classes: Sequence[str]
) -> Columns:
    names = np.array(classes)
    columns = columns | _with_blanks(sets)
    added = {
        f"{name}_name": names[values]
        for name, values in columns.items()
        if column_about(name).holds_class and values.dtype.kind in "iu"
    }
    files = [project.dataset(images.data).file_names for images in sets]
    if all(files):
        pairs = zip(files, sets, strict=True)
        added["source_file"] = np.array(
            [own[row] for own, images in pairs for row in images.source]
        )
    return {name: values for name, values in (columns | added).items() if values.ndim == 1}


def _batches(sets: Sequence[ImageSet]) -> Iterator[np.ndarray]:
    for images in sets:
        size = max(_BATCH_VALUES // int(np.prod(images.bank.shape)), 1)
        for start in range(0, len(images), size):
            yield images.take(slice(start, start + size)).images()


def _write_npz(target: Path, sets: Sequence[ImageSet], columns: Columns) -> Work[None]:
    count, done = sum(map(len, sets)), 0
    header = {"descr": "<f4", "fortran_order": False, "shape": (count, *sets[0].bank.shape)}
    with replacing(target) as file, zipfile.ZipFile(file, "w") as archive:
        with archive.open("images.npy", "w", force_zip64=True) as member:
            np.lib.format.write_array_header_1_0(member, header)
            for batch in _batches(sets):
                member.write(batch.astype("<f4").tobytes())
                done += len(batch)
                yield Progress(done / count, "Exporting")
        for name, values in columns.items():
            with archive.open(f"{'labels' if name == 'label' else name}.npy", "w") as member:
                np.lib.format.write_array(member, values, allow_pickle=False)


def write_csv(target: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def inert(value: object) -> object:
        risky = isinstance(value, str) and value.lstrip(" ").startswith(tuple("=+-@\t\r"))
        return f"'{value}" if risky else value

    # Excel reads UTF-8 only after a byte-order mark, which trips other readers: only when needed.
    text = io.StringIO()
    csv.writer(text).writerows([inert(value) for value in row] for row in (header, *rows))
    content = text.getvalue()
    with replacing(target) as file:
        file.write(content.encode("ascii" if content.isascii() else "utf-8-sig", "replace"))


def _write_columns(target: Path, columns: Columns) -> None:
    write_csv(target, list(columns), zip(*(v.tolist() for v in columns.values()), strict=True))


def _write_folder(target: Path, sets: Sequence[ImageSet], columns: Columns) -> Work[list[str]]:
    """One sub-folder for each true class, so that the folder can be imported again."""
    _require_empty(target)
    classes = columns["label_name"].tolist()
    folders = _folder_names(classes)
    paths = [f"{folders[name]}/{row:06d}.png" for row, name in enumerate(classes)]
    done, rounded = 0, False
    for batch in _batches(sets):
        rounded |= compact(batch).dtype != np.uint8
        for image in as_bytes(batch):
            path = reachable(target / paths[done])
            with writing(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                as_pillow(image).save(path)
            done += 1
            yield Progress(done / len(paths), "Exporting")
    _write_columns(target / _INDEX, {"file": np.array(paths), **columns})
    warning = (
        "These images were not on the 8-bit grid, so the PNG files are rounded and some may no "
        "longer fool the model. Export to .npz for the exact values."
    )
    return [warning] if rounded else []
