"""The two ways to change a project file, each of which a kill leaves either undone or done."""

import dataclasses
import os
import shutil
import sys
import uuid
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Self

from fissure.engine.core.errors import UserError, writing
from fissure.engine.core.files import (
    beside,
    draft_of,
    first_bytes,
    rename_over,
    sync_file,
    sync_folder,
    unused_path,
)
from fissure.engine.core.progress import Phases, Progress, Work
from fissure.engine.core.windows import patiently
from fissure.engine.project import journal, layout
from fissure.engine.project.contents import StoredRecord, item_of, stamp_sums
from fissure.engine.project.layout import Header, Revision, Save
from fissure.engine.project.reader import Archive, Segment, Source, is_intact
from fissure.engine.project.writer import Appender, write_archive

_PHASES = {"writing": 3, "checking": 1}
_TOLERATED_WASTE = 2**22  # bytes
_OVERHEAD = 300  # bytes: about what the headers and the index take for a group or an array


def first_save(merged: Mapping[str, int] | None = None) -> Save:
    """Begin a history of its own, which no existing piece continues."""
    return Save(revision=Revision(uuid.uuid4().hex, 0), merged=dict(merged or {}))


def _open_to_change(path: Path, buffering: int = -1) -> BinaryIO:
    return patiently(lambda: path.open("r+b", buffering))


def _read_back(source: Source, segments: list[Segment]) -> Work[None]:
    for done, segment in enumerate(segments):
        yield Progress(done / len(segments), "Saving")
        if not is_intact(source, segment):
            raise OSError("it reads back differently")


def is_current(archive: Archive) -> bool:
    """Say whether the file on disk is still the one that was read or last saved."""
    path, header = archive.source.path, archive.header
    if first_bytes(path, layout.HEADER_BYTES) != header.encoded():
        return False
    return path.stat().st_size >= header.end


def has_other_names(path: Path) -> bool:
    """A backup made of hard links would change with the project, if that were appended to."""
    with writing(path):
        return path.stat().st_nlink > 1


def _put_header(path: Path, header: Header) -> None:
    with writing(path), _open_to_change(path, buffering=0) as file:
        file.write(header.encoded())
        with suppress(OSError):  # the header is written, and the next save will meet the fault
            sync_file(file)


def write_header(archive: Archive, *, behind: bool) -> None:
    """Note in the file whether there is work that it lacks, for any copy of it to say."""
    if not has_other_names(archive.source.path):
        header = dataclasses.replace(archive.header, behind=behind)
        _put_header(archive.source.path, header)
        archive.header = header


@dataclass(frozen=True)
class Appended:
    """A save that is on the disk, after the end that the header still states."""

    archive: Archive
    appender: Appender

    def take_effect(self, *, behind: bool) -> None:
        header = self.appender.header(behind=behind)
        _put_header(self.archive.source.path, header)
        self.archive.header = header
        for segment in self.appender.segments:
            self.archive.extend(segment)


def append(archive: Archive, contents: Mapping[str, StoredRecord], save: Save) -> Work[Appended]:
    """Write what the file lacks of `contents` after its end."""
    path, phases, saved = archive.source.path, Phases(_PHASES), archive.records
    new = {key: record for key, record in contents.items() if saved.get(key) is not record}
    removed = sorted(saved.keys() - contents.keys())
    totals = stamp_sums(contents)
    sums = {item: totals[item] for item in map(item_of, (*new, *removed))}
    save = Save(revision=save.revision, merged=save.merged, removed=removed)
    with writing(path):
        try:
            with _open_to_change(path) as file:
                file.truncate(archive.header.end)  # a kill may have left half a save
                appender = Appender(file, archive, sums)
                yield from phases.run("writing", appender.write(new, save))
                sync_file(file)
            yield from phases.run("checking", _read_back(archive.source, appender.segments))
        except BaseException:
            with suppress(OSError, UserError):
                if is_current(archive):
                    os.truncate(path, archive.header.end)
            raise
    return Appended(archive, appender)


def is_wasteful(archive: Archive) -> bool:
    """Say whether writing the file anew is due: to erase what was deleted, or to halve it."""
    if archive.holds_deleted:
        return True
    records = archive.records.values()
    used = sum(record.size + _OVERHEAD * (2 + len(record.names())) for record in records)
    return archive.header.end > max(2 * used, used + _TOLERATED_WASTE)


@dataclass(frozen=True)
class Draft:
    """A whole new file beside its target. Leaving its `with` block removes it, if it is there."""

    target: Path
    archive: Archive

    def put_in_place(self) -> Archive:
        draft, source = draft_of(self.target), self.archive.source
        with writing(self.target):
            if sys.platform != "win32":  # where it would only make the draft read-only
                with suppress(OSError):  # a private file stays private
                    shutil.copymode(self.target, draft)
            try:
                rename_over(draft, self.target)
            except PermissionError as error:
                raise UserError(
                    f"{self.target.name} could not be replaced. Your work is kept beside it.",
                    "Close any other program that has it open, or clear its read-only setting.",
                ) from error
            sync_folder(self.target.parent)
            source.hold()
        return self.archive

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        _remove([draft_of(self.target)])


def write_draft(
    target: Path, contents: Mapping[str, StoredRecord], save: Save, *, behind: bool = False
) -> Work[Draft]:
    """Every record is checked as it is read, so damage never gets a fresh checksum."""
    path, phases, archive = draft_of(target), Phases(_PHASES), Archive(Source(target, target))
    with writing(target):
        try:
            with path.open("wb") as file:
                sums = stamp_sums(contents)
                work = write_archive(file, archive, contents, sums, save, behind=behind)
                yield from phases.run("writing", work)
                sync_file(file)
            yield from phases.run("checking", _read_back(Source(path, target), archive.segments))
        except BaseException:
            _remove([path])
            raise
    return Draft(target, archive)


def _remove(paths: Iterable[Path]) -> None:
    for path in paths:
        with suppress(OSError):
            path.unlink()


def remove_drafts(path: Path) -> None:
    """Remove what a kill left half written, under this format's names and those of format 1."""
    folded = beside(path, f".{path.name}.folded")
    _remove([draft_of(path), folded, draft_of(folded)])
    _remove(journal.folder_of(path).glob(".*.part"))


def set_pieces_aside(path: Path) -> list[str]:
    """Keep the pieces of an earlier file of that name out of a new one. Return the warning."""
    if not journal.has_pieces(path):
        return []
    folder = journal.folder_of(path)
    with writing(folder):
        aside = unused_path(beside(path, f"{path.name}.conflict"))
        patiently(lambda: folder.rename(aside))
    return [
        f"The folder {folder.name} held unsaved work on an earlier file of that name, which "
        f"conflicts with this one. It is kept as {aside.name}."
    ]
