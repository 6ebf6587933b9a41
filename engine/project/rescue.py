"""Checks a whole project, and saves what is sound of a damaged one."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from fissure.engine.core.errors import DamagedProject, UserError, reading
from fissure.engine.core.files import require_content
from fissure.engine.core.progress import Phases, Progress, Work
from fissure.engine.core.records import Record
from fissure.engine.core.windows import reachable
from fissure.engine.core.wording import counted, listed
from fissure.engine.project import format1, history, journal, migration, recovery, saving
from fissure.engine.project.contents import (
    Contents,
    NewRecord,
    StoredRecord,
    described,
    incomplete_items,
    is_bulk,
    item_of,
    owner_of,
)
from fissure.engine.project.lock import ProjectLock
from fissure.engine.project.opening import (
    copied_too_early,
    made_from_early_copy,
    named,
    open_project,
    repair_lines,
)
from fissure.engine.project.project import Project
from fissure.engine.project.reader import (
    Archive,
    Source,
    is_intact,
    read_archive,
    search_archive,
)
from fissure.engine.project.store import require_writable
from fissure.engine.project.stored_images import files_in, is_sound_photo

_NO_CHECKSUMS = "It is of format 1, which has no checksums, so a changed value would not show."


@dataclass(frozen=True)
class Verified:
    records: int
    remarks: list[str]

    @property
    def text(self) -> str:
        return " ".join(
            [f"No damage was found in {counted(self.records, 'record')}.", *self.remarks]
        )


def _damaged_keys(contents: Mapping[str, StoredRecord], *, checksummed: bool) -> Work[list[str]]:
    damaged = []
    for done, (key, record) in enumerate(contents.items()):
        yield Progress(done / len(contents), "Checking")
        try:
            record.json()
            arrays = {name: record.array(name) for name in record.names()}
        except DamagedProject:
            damaged.append(key)
            continue
        photos = files_in(arrays) if is_bulk(key) and {"files", "offsets"} <= arrays.keys() else []
        if not all(is_sound_photo(photo, checksummed=checksummed) for photo in photos):
            damaged.append(key)
    return sorted(damaged)


def _unreadable(
    path: Path, keys: list[str], contents: Mapping[str, StoredRecord]
) -> DamagedProject:
    names = listed([described(key, contents) for key in keys])
    return DamagedProject(path, f"{names} cannot be read as written")


def check_saved_records(path: Path) -> Work[None]:
    """Check the records of the file alone, one at a time. It may be added to meanwhile."""
    with reading(path, "a Fissure project"):
        if format1.is_unmarked_hdf5(path):  # which has no checksums
            return
        with closing(Source(path, path)) as source:
            source.hold()
            contents = read_archive(source).records
            if damaged := (yield from _damaged_keys(contents, checksummed=True)):
                raise _unreadable(path, damaged, contents)


def verify(path: Path) -> Work[Verified]:
    """Check every byte of a project and its pieces, and raise what is wrong."""
    require_content(path := reachable(path.resolve()))
    with reading(path, "a Fissure project"):
        opened = open_project(path, partial(Source, project=path), thorough=True)
        with closing(opened):
            file, contents = opened.file, opened.replay.contents
            intact = isinstance(file, Archive) and (yield from _all_intact(file))
            if intact and migration.MIGRATED in contents:  # it may have brought damaged photos
                suspects = {key: one for key, one in contents.items() if "/images/" in key}
            else:
                suspects = {} if intact else contents
            damaged = yield from _damaged_keys(suspects, checksummed=isinstance(file, Archive))
            if damaged:
                raise _unreadable(path, damaged, contents)
            past = history.history_of(contents)
    if isinstance(file, Archive) and not intact:
        raise DamagedProject(path, "bytes between its records have changed, though no record has")
    if opened.shortcomings:
        raise UserError(f"{path.name} is not whole.", " ".join(opened.shortcomings))
    remarks = [] if intact else [_NO_CHECKSUMS]
    if lost := {item_of(key) for key, record in contents.items() if record.lost}:
        remarks.append(f"Before it was rescued, it lost parts of: {named(lost)}.")
    if past.lost:
        remarks.append(f"A rescue left out: {named(past.lost)}.")
    if past.lost_unnamed:
        remarks.append("It was rescued from a file of which a part was missing or unreadable.")
    if past.last_run_of_early_copy is not None:
        remarks.append(made_from_early_copy(path))
    return Verified(len(contents), remarks)


def _all_intact(file: Archive) -> Work[bool]:
    for segment in file.segments:
        yield Progress(segment.index.start / file.header.end, "Checking")
        if not is_intact(file.source, segment):
            return False
    return True


@dataclass(frozen=True)
class _Remains:
    replay: journal.Replay
    old_format: bool
    told: list[str]
    too_early: bool = False
    has_gaps: bool = False


@contextmanager
def _remains_of(path: Path) -> Iterator[_Remains]:
    if format1.is_unmarked_hdf5(path):
        with closing(format1.Format1Files(path)) as files:
            replay_on_file = partial(journal.replay_format1, files, path, files.records(path))
            replay, told = replay_on_file(), [_NO_CHECKSUMS]
            if replay.conflict and not (regardless := replay_on_file(trust_clocks=False)).conflict:
                replay = regardless
                told.append(
                    f"It holds the work in {path.name}.pending, though by the clock that began "
                    "before the file was saved. Check that it belongs there."
                )
            yield _Remains(replay, old_format=True, told=told, too_early=not replay.contents)
        return
    with closing(Source(path, path)) as source:
        source.hold()
        told, pieces, has_gaps = [], partial(Source, project=path), False
        try:
            file = read_archive(source)
        except DamagedProject as damage:
            file = search_archive(source)
            if not file.segments:
                raise UserError(
                    f"Nothing in {path.name} is sound.", "Use another copy."
                ) from damage
            has_gaps = True
            told.append(
                f"Whatever lay in a missing part of {path.name} is lost, and may be unnamed."
            )
        replay = journal.replay(file, pieces, thorough=True)
        if replay.conflict and (earlier := journal.replay_on_earlier(file, pieces)):
            replay = earlier
            told.append(f"It is the version that {path.name}.pending continues, with that work.")
        else:
            replay.incomplete |= incomplete_items(file.records, file.sums)
        too_early = file.header.behind and not replay.applied
        yield _Remains(replay, old_format=False, told=told, too_early=too_early, has_gaps=has_gaps)


def _note_history(contents: Contents, remains: _Remains, repair: recovery.Repair) -> None:
    past = history.history_of(contents)
    if repair.dropped or remains.has_gaps:
        lost = tuple(sorted({*past.lost, *repair.dropped}))
        history.note(contents, lost=lost, lost_unnamed=past.lost_unnamed or remains.has_gaps)
    if remains.too_early and not remains.replay.conflict:
        history.note_early_copy(contents)
    if migration.MIGRATED in remains.replay.incomplete:  # so any of them may have been migrated
        contents[migration.MIGRATED] = migration.list_of_unchecked(contents)


def save_sound_part(path: Path, target: Path) -> Work[list[str]]:
    """Write what is sound to a new project, and say what is not in it. `path` stays as it is."""
    require_content(path := reachable(path.resolve()))
    if (target := reachable(target.resolve())) == path:
        raise UserError("The sound part would replace the project.", "Give it another name.")
    require_writable(target)
    phases = Phases({"checking": 1, "writing": 2})
    with reading(path, "a Fissure project"), _remains_of(path) as remains:
        contents, incomplete = remains.replay.contents, remains.replay.incomplete
        checking = _damaged_keys(contents, checksummed=not remains.old_format)
        damaged = yield from phases.run("checking", checking)
        left_out = [described(key, contents) for key in damaged]
        for key in damaged:
            if is_bulk(key):  # the figures that were got with it still hold
                contents[key] = NewRecord(Record(), lost=True)
            else:
                del contents[key]
                incomplete.add(item_of(key))
        repair = recovery.repair(contents, {}, incomplete)
        for key in recovery.half_written(contents):
            del contents[key]
        _note_history(contents, remains, repair)
        lost = {item_of(key) for key in damaged if is_bulk(key)} - repair.dropped
        partly = [owner_of(item, contents) for item in sorted(lost) if f"{item}/info" in contents]
        sound = migration.migrated(contents, path) if remains.old_format else contents
        lock = ProjectLock(target)
        try:
            drafting = saving.write_draft(target, sound, saving.first_save())
            with (yield from phases.run("writing", drafting)) as draft:
                told = saving.set_pieces_aside(target)
                draft.put_in_place().source.close()
        finally:
            lock.release()
    yield from phases.run("writing", _search_duplicates_again(target, incomplete))
    if damaged:
        told.append(f"Damaged, and left out: {listed(left_out)}.")
    if partly:
        told.append(f"Finished runs are kept. For new ones, add {listed(partly)} again.")
    if remains.replay.conflict:
        told.append(
            f"The work in {path.name}.pending is not in it: that needs the version of the file "
            "that it continues."
        )
    elif remains.too_early:
        told.append(copied_too_early(path))
    return [*told, *repair_lines(repair), *remains.told]


def _search_duplicates_again(path: Path, incomplete: set[str]) -> Work[None]:
    """Intervals go by the groups of duplicates, so finished runs need them back."""
    project = Project.open(path)
    assert project.file
    with closing(project.file):
        for data in project.ids("data"):
            if f"data/{data}/duplicates" in incomplete:
                yield from project.find_duplicates(data)
        yield from project.file.save()
