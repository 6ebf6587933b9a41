"""A table that names image files and gives each a label."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from fissure.engine.core.errors import UserError
from fissure.engine.core.progress import Phases, Progress, Work
from fissure.engine.core.windows import unlimited
from fissure.engine.core.wording import counted, listed, printable, quoted
from fissure.engine.data.info import Purpose
from fissure.engine.data.readers.class_lists.reader import classes_beside
from fissure.engine.data.readers.classes import (
    EncodedLabels,
    encode_texts,
    normalised_label,
    parse_integer,
)
from fissure.engine.data.readers.image_files import ImageFiles
from fissure.engine.data.readers.listing import Folder, walk
from fissure.engine.data.readers.source_columns import source_columns
from fissure.engine.data.readers.split_names import (
    Split,
    choose_split,
    split_of,
    split_warnings,
    words,
)
from fissure.engine.data.readers.tables.cells import (
    TABLE_SUFFIXES,
    TableRow,
    encoding_warnings,
    first_rows,
    is_image_name,
    is_table,
    read_rows,
)
from fissure.engine.data.readers.tables.find_files import FileIndex, file_at, path_components
from fissure.engine.data.readers.tables.json_labels import JSON_SUFFIXES, is_json, json_labels
from fissure.engine.data.readers.tables.label_columns import (
    LabelColumn,
    choose_labels,
    label_rank,
    names_file_column,
)

LABEL_SUFFIXES = (*TABLE_SUFFIXES, *JSON_SUFFIXES)
_SAMPLE_ROWS = 200


@dataclass(frozen=True)
class _LabelledFile:
    line: int
    written: str
    label: str
    split: Split | None
    row: TableRow


def _first_rows(path: Path, count: int = 30) -> list[TableRow]:
    """Return nothing for a file that is no table."""
    if not is_json(path):
        return first_rows(path, count) if is_table(path) else []
    try:
        found = json_labels(path)
    except UserError:  # reading it will say what is wrong
        return []
    return found.rows[:count] if found else []


def names_images(path: Path, index: FileIndex | None = None) -> bool:
    """Say whether a table names image files. Without an index, bare ids go by the headings."""
    rows = _first_rows(path)
    if _file_column(rows, is_image_name) is not None:
        return True
    if index is None:
        return any(map(_is_full_header, rows))
    column = _file_column(rows, index.knows)
    known = 0 if column is None else sum(index.knows(row.cell(column)) for row in rows)
    return 2 * known >= len(rows) > 0 and (any(map(_is_full_header, rows)) or known == len(rows))


def numbers_classes(path: Path) -> bool:
    """Say whether it reads "0 cat", "1 dog", which could pass for the labels of 0.jpg and 1.jpg."""
    rows = _first_rows(path)
    counted = all(row.cell(0) == str(number) for number, row in enumerate(rows))
    return counted and len({tuple(row.cells[1:]) for row in rows}) == len(rows) > 1


def _is_full_header(row: TableRow) -> bool:
    return any(map(names_file_column, row.cells)) and len(row.cells) > 1


def _file_column(rows: Sequence[TableRow], is_file: Callable[[str], bool]) -> int | None:
    """Find the column that names the most files; of equals, the one with the fuller paths."""
    sample = rows[:_SAMPLE_ROWS]
    found = {(p, cell) for row in sample for p, cell in enumerate(row.cells) if is_file(cell)}
    counts = Counter(place for place, _ in found)

    def rank(place: int) -> tuple[int, bool, bool, bool, int]:
        cells = [row.cell(place) for row in sample]
        headed = any(names_file_column(cell) for cell in cells[:10] if not is_file(cell))
        local = not any("://" in cell for cell in cells)
        return counts[place], local, headed, any(len(path_components(c)) > 1 for c in cells), -place

    return max(counts, key=rank, default=None)


def _header_and_body(
    table: str, rows: list[TableRow], column: int, is_file: Callable[[str], bool]
) -> tuple[dict[int, str], list[TableRow]]:
    """Titles and export details above the header are passed over."""

    def is_data(row: TableRow) -> bool:
        return is_file(row.cell(column))

    start = next(place for place, row in enumerate(rows) if is_data(row))
    above = [
        place for place in range(start) if len(rows[place].cells) >= len(rows[start].cells) - 1
    ]
    plain = [
        p for p in above if any(names_file_column(c) or label_rank(c) > 1 for c in rows[p].cells)
    ]
    wide = [p for p in above if len(rows[p].cells) >= len(rows[start].cells)]
    both = [place for place in plain if place in wide]
    if not (both or wide):
        return {}, rows[start:]
    header = rows[(both or wide)[-1]]
    body = [row for row in rows if row.line > header.line and row.cells != header.cells]
    for row in body:
        if len(row.cells) > len(header.cells) and is_data(row):
            raise UserError(
                f"Line {row.line} of {table} has {len(row.cells)} values, and its header has "
                f"{len(header.cells)}.",
                "Give every column a heading, and put quotation marks round a value that holds "
                "the separator.",
            )
    return {place: cell for place, cell in enumerate(header.cells) if cell}, body


def _split_column(rows: Sequence[TableRow], headings: dict[int, str], files: int) -> int | None:
    for place in range(max(map(len, (row.cells for row in rows)))):
        values = {row.cell(place) for row in rows} - {""}
        plain = place != files and label_rank(headings.get(place, "")) < 2
        if plain and values and all(len(words(v)) <= 2 and split_of(v) for v in values):
            return place
    return None


def table_splits(path: Path) -> list[str]:
    """Return the cells of a table that could name a part."""
    rows = _first_rows(path, 200_000)
    cells = {cell for row in rows for cell in row.cells}
    folders = {"/".join(path_components(cell)[:-1]) for cell in cells if is_image_name(cell)}
    return [*folders, *(cell for cell in cells if len(cell) < 12 and not is_image_name(cell))]


def read_label_table(
    path: Path, name: str, purpose: Purpose, folder: Folder | None = None
) -> Work[ImageFiles]:
    """`folder` is the one that the user chose, if it was not the table itself."""
    path = path if folder else unlimited(path)  # its images may lie deep below it
    root = folder.path if folder else path.parent
    phases = Phases({"read": 1, "locate": 1})
    stated: Mapping[int, str] = {}
    if not is_json(path):
        rows = yield from phases.run("read", read_rows(path))
    elif found := json_labels(path):
        rows, stated = found.rows, found.classes
    else:
        raise UserError(
            f"{path.name} does not give image files their labels.",
            "Choose the folder of images, or a file with a label for each image.",
        )
    if len(rows) < 2 and _file_column(rows, is_image_name) is None:
        raise UserError(
            f"{path.name} is not a table of labels or of pixels: it has no rows below its "
            "first line.",
            "Choose a folder of images, or a table with a row for each image.",
        )
    index = FileIndex(folder) if folder else None
    is_file: Callable[[str], bool] = is_image_name
    if _file_column(rows, is_file) is None:
        index = index or FileIndex((yield from walk(root)))
        is_file = index.knows
    column = _file_column(rows, is_file)
    if column is None:
        raise UserError(
            f"No column of {path.name} names image files that lie in its folder.",
            "List each image's file name and its label, and keep the table beside the images.",
        )
    headings, body = _header_and_body(path.name, rows, column, is_file)
    nameless = [str(row.line) for row in body if not row.cell(column)]
    body = [
        r for r in body if r.cell(column) and (is_file(r.cell(column)) or r.cells[0][:1] != "#")
    ]
    split_column = _split_column(body, headings, column)
    labels = _labels(path.name, headings, body, (column, split_column))
    texts = labels.texts if labels else [""] * len(body)
    entries = [
        _LabelledFile(
            row.line,
            row.cell(column),
            text,
            None if split_column is None else split_of(row.cell(split_column)),
            row,
        )
        for row, text in zip(body, texts, strict=True)
    ]
    warnings = [f"Lines of {path.name} that name no file: {listed(nameless)}."] if nameless else []
    warnings += encoding_warnings(path)
    entries = _of_the_split(path.name, entries, purpose, warnings)
    if blank := [entry.written for entry in entries if labels and not entry.label]:
        warnings.append(f"Skipped for want of a label: {_file_names(blank)}.")
    entries = [entry for entry in entries if entry.label or not labels]
    located = yield from phases.run("locate", _locate_files(path, root, entries, index, warnings))
    if labels is None:
        classes, notes = EncodedLabels.none(len(located)), []
    else:
        spelt = _unify_spelling([entry.label for entry in located.values()], warnings)
        beside = classes_beside([path.parent, root], spelt, but=path)
        warnings += beside.warnings
        classes = encode_texts(path.name, spelt, {**(stated or beside.names), **labels.names})
        notes = [
            f"The labels come from {printable(f'{path.name}: {labels.origin}')}.",
            *beside.notes,
        ]
    used = {column, split_column, *(labels.places if labels else ())}
    further = [
        (heading, [entry.row.cell(place) for entry in located.values()])
        for place, heading in headings.items()
        if place not in used
    ]
    columns, kept = source_columns(path.name, further)
    return ImageFiles(
        name,
        root,
        list(located),
        classes,
        notes=(*notes, *kept),
        warnings=tuple(warnings),
        columns=columns,
    )


def _file_names(paths: list[str]) -> str:
    """Warnings are stored and reported, so they leave out the folders of the user's computer."""
    return listed("".join(path_components(path)[-1:]) for path in paths)


def _labels(
    table: str, headings: dict[int, str], body: list[TableRow], taken: tuple[int | None, ...]
) -> LabelColumn | None:
    places = [p for p in range(max(len(row.cells) for row in body)) if p not in taken]
    columns = {place: [row.cell(place) for row in body] for place in places}
    others = {p: c for p, c in columns.items() if not all(map(is_image_name, c))}
    return choose_labels(table, headings, others)


def _of_the_split(
    table: str, entries: list[_LabelledFile], purpose: Purpose, warnings: list[str]
) -> list[_LabelledFile]:
    def folder_split(entry: _LabelledFile) -> Split | None:
        components = [
            component
            for component in path_components(entry.written)[:-1][-2:]
            if component != entry.label
        ]
        return next(filter(None, (split_of(s) for s in components if len(words(s)) <= 2)), None)

    def split(entry: _LabelledFile) -> Split | None:
        return entry.split if by_column else folder_split(entry)

    by_column = any(entry.split for entry in entries)
    labelled = [entry for entry in entries if entry.label] or entries
    splits = {split(entry) for entry in labelled}
    if len(splits) == 1 or (not by_column and None in splits):
        only = splits.pop() if len(splits) == 1 else None
        warnings += split_warnings(table, only, purpose)
        return [entry for entry in entries if only is None or split(entry) == only]
    _, chosen = choose_split(table, labelled, split, purpose)
    warnings += split_warnings(table, chosen, purpose)
    return [entry for entry in entries if split(entry) == chosen]


def _locate_files(
    table: Path,
    root: Path,
    entries: list[_LabelledFile],
    index: FileIndex | None,
    warnings: list[str],
) -> Work[dict[Path, _LabelledFile]]:
    found: dict[Path, _LabelledFile] = {}
    listings: dict[Path, set[str]] = {}
    missing, repeats = [], 0
    for done, entry in enumerate(entries):
        if done % 2000 == 0:
            yield Progress(done / len(entries), "Looking for images")
        if ".." in path_components(entry.written):
            raise UserError(
                f"Line {entry.line} of {table.name} leads out of its folder: "
                f"{quoted(entry.written)}.",
                "Put the table in a folder that holds all the images, and give paths from there.",
            )
        path = file_at(root, entry.written, listings)
        if path is None:
            index = index or FileIndex((yield from walk(root)))
            path = _disambiguate(table, root, entry, index.matches(entry.written))
        if path is None:
            missing.append(entry.written)
        elif path not in found:
            found[path] = entry
        elif normalised_label(found[path].label) == normalised_label(entry.label):
            repeats += 1
        else:
            raise UserError(
                f"Lines {found[path].line} and {entry.line} of {table.name} give "
                f"{quoted(entry.written)} different labels.",
                "Give each image one label.",
            )
    if not found:
        fix = "Put the table beside the images, or in a folder above them."
        raise UserError(
            f"None of the images that {table.name} names lie in its folder: {listed(missing[:3])}.",
            " ".join((fix, *encoding_warnings(table))),
        )
    if missing:
        warnings.append(f"Listed in {table.name}, but not found: {_file_names(missing)}.")
    if repeats:
        warnings.append(f"{table.name} repeats {counted(repeats, 'line')}; each image counts once.")
    return found


def _disambiguate(table: Path, root: Path, entry: _LabelledFile, paths: list[Path]) -> Path | None:
    """Namesakes are told apart by the folder of their part, or of their class."""
    split = entry.split or split_of(table.stem)
    if split:
        splits = {p: split_of(str(p.parent.relative_to(root))) for p in paths}
        paths = [p for p in paths if splits[p] == split] or paths
    paths = [path for path in paths if path.parent.name == entry.label] or paths
    if len(paths) > 1:
        raise UserError(
            f"Line {entry.line} of {table.name} could mean several files: "
            f"{listed(path.relative_to(root).as_posix() for path in paths[:3])}.",
            "Give each image's folder along with its name.",
        )
    return paths[0] if paths else None


def _unify_spelling(labels: list[str], warnings: list[str]) -> list[str]:
    """Spell each class as it is most often written."""
    uses = Counter(labels)
    usual: dict[str, str] = {}
    for label in sorted(uses, key=lambda t: (-uses[t], len(t.encode()), t.isupper())):
        usual.setdefault(normalised_label(label), label)
    spelt = {label: usual[normalised_label(label)] for label in uses}
    if changes := [f"{a} as {b}" for a, b in spelt.items() if a != b and parse_integer(a) is None]:
        warnings.append(f"Labels that are spelt almost alike are one class: {listed(changes)}.")
    return [spelt[label] for label in labels]
