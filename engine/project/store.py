"""Records in a project file. docs/reference/project-file.md says how it is kept safe.

Each commit is a piece: a small file, renamed into the folder `NAME.pending`. A save appends to the
project file what it lacks, and then switches its header over to that.
"""

import errno
import io
import os
import threading
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np

from fissure.engine.core.errors import (
    DamagedProject,
    ProjectConflict,
    UserError,
    reading,
    writing,
)
from fissure.engine.core.files import replacing, require_content, require_valid_name, sync_folder
from fissure.engine.core.progress import Work, finish
from fissure.engine.core.records import Record, in_branch
from fissure.engine.core.windows import reachable
from fissure.engine.project import history, journal, migration, old_pieces, recovery, saving
from fissure.engine.project.contents import (
    Contents,
    NewRecord,
    StoredRecord,
    item_of,
    owner_of,
    stamp_sums,
)
from fissure.engine.project.layout import Revision, Save
from fissure.engine.project.location import ProjectLocation, moved
from fissure.engine.project.lock import ProjectLock
from fissure.engine.project.opening import OpenedProject, open_project
from fissure.engine.project.privacy import without_local_paths
from fissure.engine.project.reader import Archive, CheckedRecord, DamagedRecord, Source
from fissure.engine.project.writer import write_archive

T = TypeVar("T")


class LostRecord(UserError):
    """Weights or images were asked for that a rescue could not save."""


def require_writable(path: Path) -> None:
    """Check before writing, since a rename would replace even a read-only file."""
    require_valid_name(path)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        if not os.access(path.parent, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    if path.exists() and not os.access(path, os.W_OK):
        raise UserError(f"{path.name} is read-only.", "Allow writing, or use a copy.")


class FileRecords:
    """The `Records` of one project file and its pieces."""

    def __init__(self, path: Path, *, read_only: bool = False) -> None:
        """Open the project. Unless `read_only`, it is locked, and created if it is missing."""
        self.path = path = reachable(path.resolve())
        self.damage: DamagedProject | None = None  # the first that a read has met
        self._state_lock = threading.RLock()
        self._save_lock = threading.Lock()
        self._project_lock: ProjectLock | None = None
        self._location: ProjectLocation | None = None  # None when read-only
        self._opened: OpenedProject | None = None
        if path.is_dir():
            raise UserError(f"{path} is a folder.", "Give a project file, such as project.h5.")
        try:
            self.warnings = self._open_for_reading() if read_only else self._open_for_writing()
        except BaseException:
            self.close()
            raise

    def _open_for_reading(self) -> list[str]:
        require_content(self.path)
        with reading(self.path, "a Fissure project"):
            self._adopt(open_project(self.path, self._piece_source, thorough=not self.read_only))
        return self.opened.warnings

    def _open_for_writing(self) -> list[str]:
        path = self.path
        require_writable(path)
        self._project_lock = ProjectLock(path)
        saving.remove_drafts(path)
        if not path.exists():
            set_aside = saving.set_pieces_aside(path)
            self._adopt_file(finish(saving.write_draft(path, {}, saving.first_save(), behind=True)))
            return set_aside
        warnings = self._open_for_reading()
        if self.opened.replay.conflict:
            raise ProjectConflict(path)
        self._watch_location(path)
        journal.remove(path, self.opened.replay.spent)  # a kill may have come just after a save
        for key in recovery.half_written(self._contents):
            del self._contents[key]
        return [*warnings, *old_pieces.warnings(self.opened)]

    def _adopt(self, opened: OpenedProject) -> None:
        if self._opened:
            self._opened.close()
        self._opened, self._contents = opened, opened.replay.contents
        self._revision = Revision(uuid.uuid4().hex, 0)
        self._sums: Counter[str] | None = None  # of the stamps; None until the first commit
        self._unsaved_items: set[str] = set()
        self._pieces: dict[Path, int] = {}  # this writer's, with the number of each
        self._replaceable: dict[Path, int] = {}  # how many of its records are still current

    def _adopt_file(self, draft: saving.Draft) -> None:
        """Put a new file in place, and go on in it with no pieces."""
        archive = draft.put_in_place()
        self.path = path = archive.source.path
        replay = journal.Replay(dict(archive.records))
        saved: Contents = dict(archive.records)
        self._adopt(OpenedProject(path, archive, saved, replay, lacks_its_pieces=False))
        self._watch_location(path)

    @property
    def opened(self) -> OpenedProject:
        assert self._opened
        return self._opened

    @property
    def _archive(self) -> Archive:
        assert isinstance(self.opened.file, Archive), "format 1 is migrated before any write"
        return self.opened.file

    @property
    def checksummed(self) -> bool:
        return isinstance(self.opened.file, Archive)

    @property
    def read_only(self) -> bool:
        return self._project_lock is None

    @property
    def unsaved(self) -> bool:
        """Whether the project file lacks something that is in its pieces."""
        return not self.read_only and bool(self._pieces or self.opened.replay.applied)

    @property
    def too_early(self) -> bool:
        with self._state_lock:
            return self.opened.too_early

    @property
    def is_empty(self) -> bool:
        with self._state_lock:
            return self._contents.keys() <= {history.HISTORY}

    @property
    def is_usable(self) -> bool:
        """Whether a writer's file is still in its place, and no damage has been met."""
        try:
            with self._state_lock:
                self._require_unmoved()
        except UserError:
            return False
        return self.damage is None

    def _watch_location(self, path: Path | None) -> None:
        if self._location:
            self._location.close()
        self._location = None
        if path:
            with writing(path):
                self._location = ProjectLocation(path)

    def _require_unmoved(self) -> None:
        """A copy that is put over the project keeps the file's identity, but not its header."""
        assert self._location
        with writing(self.path):
            self._location.require_unmoved()
            if self.checksummed and not saving.is_current(self._archive):
                raise moved(self.path)

    def _piece_source(self, path: Path) -> Source:
        return Source(path, self.path, partial(self._open_piece, path))

    def _open_piece(self, path: Path) -> io.FileIO:
        return self._location.open(path) if self._location else io.FileIO(path)

    def under(self, branch: str) -> list[str]:
        with self._state_lock:
            return sorted(key for key in self._contents if in_branch(key, branch))

    def __contains__(self, key: str) -> bool:
        with self._state_lock:
            return key in self._contents

    def lost_items(self) -> set[str]:
        """Name the models and data of which a rescue could not save all."""
        with self._state_lock:
            return {item_of(key) for key, record in self._contents.items() if record.lost}

    def json(self, key: str) -> bytes:
        return self._read(key, lambda record: record.json())

    def names(self, key: str) -> list[str]:
        return self._read(key, lambda record: record.names())

    def array(self, key: str, name: str, rows: slice | np.ndarray | None = None) -> np.ndarray:
        return self._read(key, lambda record: record.array(name, rows))

    def _read(self, key: str, read: Callable[[StoredRecord], T]) -> T:
        with self._state_lock:
            record = self._contents[key]
            if record.lost:
                raise LostRecord(
                    f"The record {key} of {self.path.name} was lost to damage.",
                    f"Add {owner_of(key, self._contents)} again, and repeat the run.",
                )
            with self._noting_damage(), reading(self.path, "a Fissure project"):
                try:
                    return read(record)
                except DamagedProject as damage:  # format 1 does not say which record it was
                    if isinstance(damage, DamagedRecord):
                        raise
                    fault = f"{damage.fault}, in {owner_of(key, self._contents)}"
                    raise DamagedProject(damage.path, fault) from damage
                except FileNotFoundError as error:
                    if not self.read_only:
                        fault = f"the piece with its record {key} is gone"
                        raise DamagedProject(self.path, fault) from error
                    self._open_for_reading()  # its writer has replaced or saved that piece
                    return read(self._contents[key])

    @contextmanager
    def _noting_damage(self) -> Iterator[None]:
        try:
            with self._naming_damage():
                yield
        except DamagedProject as damage:
            self.damage = self.damage or damage
            raise

    @contextmanager
    def _naming_damage(self) -> Iterator[None]:
        try:
            yield
        except DamagedRecord as damage:
            raise damage.in_users_words(self._contents) from damage

    def require_sound(self) -> None:
        """Raise any damage that was met, even if the code that met it went on without."""
        if self.damage:
            raise DamagedProject(self.damage.path, self.damage.fault)

    def commit(self, records: Mapping[str, Record], delete: Iterable[str] = ()) -> None:
        if self.read_only:
            raise UserError(
                f"{self.path.name} is open for reading only.", "Save it under another name."
            )
        self.require_sound()
        self._take_over()
        with self._state_lock:
            self._require_unmoved()
            assert self._sums is not None
            gone = {key for branch in delete for key in self.under(branch)}
            new = {key: NewRecord(without_local_paths(key, one)) for key, one in records.items()}
            old = {key: self._contents[key] for key in (*gone, *new) if key in self._contents}
            change = stamp_sums(new)
            change.subtract(stamp_sums(old))
            items = self._unsaved_items | change.keys()
            piece = self._write_piece(
                new,
                {item: self._sums[item] + change[item] for item in items},
                removed=sorted(gone - new.keys()),
            )
            self._sums.update(change)
            self._unsaved_items = items
            for key in gone:
                del self._contents[key]
            self._contents |= piece.records
            # The piece that first stored a key stays, so that no run depends on its last one alone.
            if not gone and new.keys() == old.keys():
                self._replaceable[piece.source.path] = len(new)
            self._discard_replaced(old.values())
            if not self._archive.header.behind:
                saving.write_header(self._archive, behind=True)

    def _write_piece(
        self, records: Mapping[str, StoredRecord], sums: Mapping[str, int], removed: list[str]
    ) -> Archive:
        revision = Revision(self._revision.writer, self._revision.commits + 1)
        path, buffer = journal.piece_path(self.path, revision), io.BytesIO()
        piece = Archive(self._piece_source(path))
        save = Save(revision=revision, base=self._archive.save.revision, removed=removed)
        finish(write_archive(buffer, piece, records, sums, save))
        if not path.parent.is_dir():
            with writing(path.parent):
                path.parent.mkdir()
                sync_folder(self.path.parent)
        with replacing(path) as file:
            file.write(buffer.getbuffer())
        self._revision, self._pieces[path] = revision, revision.commits
        return piece

    def _discard_replaced(self, replaced: Iterable[StoredRecord]) -> None:
        """Keep the folder small while a run stores one checkpoint after another."""
        for record in replaced:
            if isinstance(record, CheckedRecord) and record.source.path in self._replaceable:
                path = record.source.path
                self._replaceable[path] -= 1
                if not self._replaceable[path] and not self._save_lock.locked():
                    del self._replaceable[path], self._pieces[path]
                    with suppress(OSError):
                        path.unlink()

    def _take_over(self) -> None:
        """Before the first commit, save what an earlier writer left. Format 1 is migrated here.

        The pieces in the folder are thus always those of one writer.
        """
        with self._state_lock:
            if self._sums is not None:
                return
            self._require_unmoved()
            replay = self.opened.replay
            if self.opened.lacks_its_pieces and self._contents:
                history.note_early_copy(self._contents)
            if not self.checksummed:
                finish(old_pieces.keep_both(self.opened))
                with writing(self.path):
                    merged = journal.old_piece_names(replay.applied)
                contents = migration.migrated(self._contents, self.path)
                draft = finish(saving.write_draft(self.path, contents, saving.first_save(merged)))
                self._replace_file(draft, self._adopt_file)
            elif replay.applied or self._contents != self._archive.records:
                finish(self._append(replay.merged))
            journal.remove(self.path, replay.applied)
            replay.applied = []
            self._sums = stamp_sums(self._contents)

    def save(self, *, tidy: bool = False) -> Work[None]:
        """Bring the project file up to date, in a time that goes by what is new.

        `tidy` also frees the space of what is deleted or replaced, if that is due, by writing the
        file anew. Stopping midway loses nothing.
        """
        if self.read_only or not (self.checksummed or self.unsaved):
            return
        with self._noting_damage():
            yield from self._save(tidy=tidy and not self.damage)

    def _save(self, *, tidy: bool) -> Work[None]:
        if self.unsaved or self._contents != self._archive.records:
            self._take_over()
        with self._save_lock:
            if self._pieces:
                yield from self._append({})
            with self._state_lock:
                has_reason = self._pieces or self.opened.lacks_its_pieces
                if self._archive.header.behind and not has_reason:
                    self._require_unmoved()
                    saving.write_header(self._archive, behind=False)
            if tidy and self._sums is not None and saving.is_wasteful(self._archive):
                yield from self._compact()

    def _append(self, merged: Mapping[str, int]) -> Work[None]:
        with self._state_lock:
            self._require_unmoved()
            archive, revision, contents = self._archive, self._revision, dict(self._contents)
        save = Save(revision=revision, merged={**merged, revision.writer: revision.commits})
        if saving.has_other_names(self.path):
            return (yield from self._rewrite(contents, save))
        appended = yield from saving.append(archive, contents, save)
        with self._state_lock:
            self._require_unmoved()
            appended.take_effect(behind=self._revision != revision)
            self._note_saved(contents, revision)

    def _compact(self) -> Work[None]:
        """The file is up to date without this, so a full disk is no reason to fail."""
        try:
            yield from self._rewrite(dict(self._archive.records), self._archive.save)
        except UserError as error:
            if not isinstance(error.__cause__, OSError):
                raise

    def _rewrite(self, contents: Contents, save: Save) -> Work[None]:
        def go_on_in(draft: saving.Draft) -> None:
            self.opened.file = draft.put_in_place()
            self._watch_location(self.path)

        save = Save(revision=save.revision, merged=self._archive.merged | save.merged)
        draft = yield from saving.write_draft(self.path, contents, save)
        with self._state_lock:
            self._replace_file(draft, go_on_in)
            self._note_saved(contents, save.revision)
            if self._pieces:
                saving.write_header(self._archive, behind=True)

    def _replace_file(self, draft: saving.Draft, go_on_in: Callable[[saving.Draft], None]) -> None:
        with draft:
            self._require_unmoved()
            self.opened.close()  # Windows cannot replace a file that is open
            go_on_in(draft)

    def _note_saved(self, contents: Contents, revision: Revision) -> None:
        """Read from the file what it now holds, and remove the pieces that held it."""
        for key, record in contents.items():
            if self._contents.get(key) is record:
                self._contents[key] = self._archive.records[key]
        self.opened.lacks_its_pieces = False
        if revision.writer == self._revision.writer:
            spent = [path for path, number in self._pieces.items() if number <= revision.commits]
            for path in spent:
                del self._pieces[path]
                self._replaceable.pop(path, None)
            journal.remove(self.path, spent)
        if not self._pieces:
            self._unsaved_items = set()

    def save_as(self, path: Path) -> Work[None]:
        """Go on in a copy of the project. Nothing may be committed meanwhile."""
        path = reachable(path.resolve())
        if path == self.path:
            if not self.read_only:
                self._require_unmoved()
            return (yield from self.save())
        require_writable(path)
        lock = ProjectLock(path)
        try:
            with self._save_lock, self._naming_damage():
                unused = set(recovery.half_written(self._contents))
                contents = {key: one for key, one in self._contents.items() if key not in unused}
                if self.opened.lacks_its_pieces:
                    history.note_early_copy(contents)
                if not self.checksummed:
                    contents = migration.migrated(contents, self.path)
                with (yield from saving.write_draft(path, contents, saving.first_save())) as draft:
                    warnings = saving.set_pieces_aside(path)
                    with self._state_lock:
                        self._adopt_file(draft)
        except BaseException:
            lock.release()
            raise
        if self._project_lock:
            self._project_lock.release()
        self._project_lock, self.warnings, self.damage = lock, warnings, None

    def close(self) -> None:
        """Close without saving. The next opening picks the pieces up."""
        with self._state_lock:
            if self._opened:
                self._opened.close()
            self._watch_location(None)
            if self._project_lock:
                self._project_lock.release()
                self._project_lock = None
