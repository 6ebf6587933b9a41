"""Reads a project of any format with its pieces, and says what the user should know of them."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from fissure.engine.core.errors import ProjectConflict, UserError
from fissure.engine.core.wording import listed
from fissure.engine.project import format1, history, journal, recovery
from fissure.engine.project.contents import Contents
from fissure.engine.project.reader import Archive, Source, read_archive

_ATTEMPTS = 20
_NOUNS = {"runs": "run", "models": "model", "data": "images"}


@dataclass
class OpenedProject:
    path: Path
    file: Archive | format1.Format1Files
    saved: Contents  # what the file alone holds
    replay: journal.Replay
    lacks_its_pieces: bool  # the file was copied while there was work in them
    repair: recovery.Repair = field(default_factory=recovery.Repair)

    @property
    def too_early(self) -> bool:
        """Whether it is a copy that was taken too early, or has only been made from one."""
        return self.lacks_its_pieces or history.is_still_early_copy(self.replay.contents)

    @property
    def faults(self) -> list[str]:
        """Say what is wrong with the pieces."""
        if self.replay.conflict:
            return [str(ProjectConflict(self.path))]
        if self.replay.incomplete or self.replay.unreadable:
            where = f"A piece of {self.path.name}.pending" if self.replay.applied else "A record"
            missing = f"{where} is missing or damaged."
            return [" ".join([missing, *repair_lines(self.repair)])]
        return []

    @property
    def shortcomings(self) -> list[str]:
        """Say why this file, with its pieces, is not whole."""
        return [*self.faults, copied_too_early(self.path)] if self.lacks_its_pieces else self.faults

    @property
    def warnings(self) -> list[str]:
        if self.too_early and not self.lacks_its_pieces:
            return [*self.faults, made_from_early_copy(self.path)]
        return self.shortcomings

    def close(self) -> None:
        (self.file.source if isinstance(self.file, Archive) else self.file).close()


def copied_too_early(path: Path) -> str:
    return (
        f"{path.name} was copied too early. It lacks work that was still in a .pending "
        "folder beside it. Copy it again once Fissure has saved it, or with that folder."
    )


def made_from_early_copy(path: Path) -> str:
    return (
        f"{path.name} comes from a copy that was taken too early. It lacks work that the original "
        "was still saving."
    )


def named(items: Iterable[str]) -> str:
    """Turn items such as "runs/3" into the user's words."""
    parts = (item.partition("/") for item in sorted(items, key=lambda item: (len(item), item)))
    return listed(f"{_NOUNS[branch]} {name}" for branch, _, name in parts)


def repair_lines(repair: recovery.Repair) -> list[str]:
    lines = []
    if repair.unfinished:
        lines.append(f"Unfinished again, until resumed: {named(repair.unfinished)}.")
    if repair.dropped:
        lines.append(f"Lost: {named(repair.dropped)}.")
    if repair.reviews:
        lines.append(
            f"The latest label edits may be lost, so review again: {named(repair.reviews)}."
        )
    return lines


def open_project(
    path: Path, source_of: Callable[[Path], Source], *, thorough: bool
) -> OpenedProject:
    """A reader has no lock, so it starts again if a writer changes what it is reading."""
    for _ in range(_ATTEMPTS):
        before = _state_of(path)
        try:
            opened = _read(path, source_of, thorough=thorough)
        except FileNotFoundError:
            continue
        if not opened.shortcomings or _state_of(path) == before:
            return opened
        opened.close()
    return _read(path, source_of, thorough=thorough)


def _state_of(path: Path) -> object:
    return path.stat().st_mtime_ns, path.stat().st_size, {*journal.folder_of(path).glob("*.h5")}


def _read(path: Path, source_of: Callable[[Path], Source], *, thorough: bool) -> OpenedProject:
    with ExitStack() as on_failure:
        if format1.is_unmarked_hdf5(path):
            files = format1.Format1Files(path)
            on_failure.callback(files.close)
            saved = files.records(path)
            replay = journal.replay_format1(files, path, saved)
            opened = OpenedProject(path, files, saved, replay, not replay.contents)
        # Under a project's name, a file without its header may still hold work to rescue.
        elif path.suffix.lower() != ".h5" and not format1.is_project(path):
            raise UserError(
                f"{path.name} is not a Fissure project.",
                "If it holds a model or images, add it to a project as such.",
            )
        else:
            source = Source(path, path)
            source.hold()
            on_failure.callback(source.close)
            archive = read_archive(source)
            replay = journal.replay(archive, source_of, thorough=thorough)
            lacks_pieces = archive.header.behind and not replay.applied
            opened = OpenedProject(path, archive, dict(archive.records), replay, lacks_pieces)
        if replay.incomplete or replay.unreadable:
            opened.repair = recovery.repair(replay.contents, opened.saved, replay.incomplete)
        on_failure.pop_all()
        return opened
