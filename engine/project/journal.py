"""The folder NAME.pending: one piece for each commit that the project file does not hold yet."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from fissure.engine.core.errors import DamagedProject
from fissure.engine.core.files import sha256
from fissure.engine.core.records import in_branch
from fissure.engine.core.windows import reachable
from fissure.engine.project import format1, recovery
from fissure.engine.project.contents import Contents, incomplete_items, item_of
from fissure.engine.project.layout import Revision
from fissure.engine.project.reader import Archive, Source, is_intact, read_archive

_PIECE_NAME = re.compile(r"([0-9a-f]{32})\.(\d{9})\.h5")  # its writer, and which commit it is
_LONGEST_NAME = 52  # of a piece, with its separator, while it is a draft


def folder_of(project: Path) -> Path:
    return reachable(project.with_name(f"{project.name}.pending"), room=_LONGEST_NAME)


def piece_path(project: Path, revision: Revision) -> Path:
    return folder_of(project) / f"{revision.writer}.{revision.commits:09d}.h5"


def _numbered(project: Path, name: re.Pattern[str]) -> list[tuple[Revision, Path]]:
    paths = sorted(folder_of(project).glob("*.h5"))
    matches = ((name.fullmatch(path.name), path) for path in paths)
    return [(Revision(match[1], int(match[2])), path) for match, path in matches if match]


def has_pieces(project: Path) -> bool:
    return bool(_numbered(project, _PIECE_NAME) or _numbered(project, format1.PIECE_NAME))


def old_piece_names(paths: Iterable[Path]) -> dict[str, int]:
    """Pieces of format 1 do not name their writer, so a file notes them by their hashes."""
    return {sha256(path)[:32]: 0 for path in paths}


def remove(project: Path, pieces: Iterable[Path]) -> None:
    for piece in pieces:
        with suppress(OSError):
            piece.unlink()
    with suppress(OSError):
        folder_of(project).rmdir()


@dataclass
class Replay:
    """A project's records with its pieces applied, and what was found on the way."""

    contents: Contents
    applied: list[Path] = field(default_factory=list)
    merged: dict[str, int] = field(default_factory=dict)  # for the file to note, once it has them
    spent: list[Path] = field(default_factory=list)  # the file holds these already
    conflict: bool = False
    unreadable: int = 0  # pieces
    incomplete: set[str] = field(default_factory=set)  # items of which a part is missing


def _continues(piece: Archive, file: Revision) -> bool:
    """A piece that was written during a save names the file as it was before that save."""
    base, writer = piece.save.base, piece.save.revision.writer
    if base is None or file.writer != writer:
        return base == file
    return base.writer != writer or base.commits <= file.commits


def _read_piece(source: Source, *, thorough: bool) -> Archive | None:
    with suppress(DamagedProject):
        piece = read_archive(source)
        if not thorough or all(is_intact(source, segment) for segment in piece.segments):
            return piece
    return None


def replay(file: Archive, source_of: Callable[[Path], Source], *, thorough: bool) -> Replay:
    """Apply the pieces that continue this very file. A damaged piece counts as a missing one.

    `thorough` checks all their bytes at once, and not only when they are read.
    """
    project, found = file.source.project, Replay(dict(file.records))
    for _, path in _numbered(project, format1.PIECE_NAME):
        if old_piece_names([path]).keys() <= file.merged.keys():
            found.spent.append(path)
        else:
            found.conflict = True
    by_writer: defaultdict[str, list[tuple[Revision, Path]]] = defaultdict(list)
    for revision, path in _numbered(project, _PIECE_NAME):
        if revision.commits <= file.merged.get(revision.writer, 0):
            found.spent.append(path)
        else:
            by_writer[revision.writer].append((revision, path))
    if found.conflict or len(by_writer) > 1:
        found.conflict = True
        return found
    for writer, listed in by_writer.items():
        read = (_read_piece(source_of(path), thorough=thorough) for _, path in listed)
        pieces = [piece for piece in read if piece]
        if not all(_continues(piece, file.save.revision) for piece in pieces):
            found.conflict = True
            return found
        found.applied, found.merged = [path for _, path in listed], {writer: listed[-1][0].commits}
        for piece in pieces:
            for key in piece.save.removed:
                found.contents.pop(key, None)
            found.contents |= piece.records
        found.incomplete = incomplete_items(found.contents, pieces[-1].sums if pieces else {})
        found.unreadable = len(listed) - len(pieces)
    return found


def replay_on_earlier(file: Archive, source_of: Callable[[Path], Source]) -> Replay | None:
    """Apply conflicting pieces to the earlier save that they continue, if the file still has it."""
    listed = _numbered(file.source.project, _PIECE_NAME)
    piece = _read_piece(source_of(listed[-1][1]), thorough=False) if listed else None
    earlier = Archive(file.source, file.header)
    for segment in file.segments:
        earlier.extend(segment)
        if piece and segment.index.save and earlier.save.revision == piece.save.base:
            found = replay(earlier, source_of, thorough=True)
            return None if found.conflict else found
    return None


def replay_format1(
    files: format1.Format1Files, project: Path, saved: Contents, *, trust_clocks: bool = True
) -> Replay:
    """Pieces of format 1 have only the project's id and a number, so their content must tell."""
    identity, last_merged = files.identity()
    found, pieces = Replay(dict(saved)), _numbered(project, format1.PIECE_NAME)
    if _numbered(project, _PIECE_NAME) or any(piece.writer != identity for piece, _ in pieces):
        return Replay(dict(saved), conflict=True)
    already: Contents = {}  # what the file must hold, if it has merged those pieces
    for piece, path in pieces:
        try:
            records, deleted = files.records(path), files.deleted_by(path)
        except DamagedProject:
            records, deleted = {}, []
            found.unreadable += piece.commits > last_merged
        merged = piece.commits <= last_merged
        (found.spent if merged else found.applied).append(path)
        for contents in (already,) if merged else (already, found.contents):
            for key in [key for key in contents if _is_replaced(key, records, deleted)]:
                del contents[key]
        (already if merged else found.contents).update(records)
    if recovery.contradicts(saved, already, found.contents) or (
        trust_clocks and found.applied and recovery.began_too_soon(saved, found.contents)
    ):
        return Replay(dict(saved), conflict=True)
    touched = {item_of(key) for key, record in found.contents.items() if saved.get(key) != record}
    found.incomplete = recovery.items_with_gaps(found.contents, touched)
    return found


def _is_replaced(key: str, records: Mapping[str, object], deleted: list[str]) -> bool:
    return key in records or any(in_branch(key, branch) for branch in deleted)
