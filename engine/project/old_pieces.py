"""Pieces of format 1 do not name their file, so merging them must be possible to undo."""

import hashlib
from pathlib import Path

from fissure.engine.core.errors import writing
from fissure.engine.core.files import replacing, sync_folder
from fissure.engine.core.progress import Work
from fissure.engine.core.windows import unlimited
from fissure.engine.project import journal, migration, saving
from fissure.engine.project.opening import OpenedProject
from fissure.engine.project.reader import Archive


def _may_be_foreign(opened: OpenedProject) -> bool:
    """A file that holds nothing has no other version that pieces could continue unnoticed."""
    return not isinstance(opened.file, Archive) and bool(opened.replay.applied and opened.saved)


def _folder(opened: OpenedProject) -> Path:
    """The name goes by the pieces, so a migration that was killed comes back to the same one."""
    with writing(opened.path):
        hashes = "".join(journal.old_piece_names(opened.replay.applied))
    mark = hashlib.sha256(hashes.encode()).hexdigest()[:6]
    return unlimited(opened.path.with_name(f"{opened.path.name}.unmerged-{mark}"))


def warnings(opened: OpenedProject) -> list[str]:
    if not _may_be_foreign(opened):
        return []
    name = opened.path.name
    return [
        f"{name} takes in unsaved work from {name}.pending. An earlier release left that, and did "
        f"not note which copy of the project it belongs to. So the next save keeps it in "
        f"{_folder(opened).name} too: delete that folder if the latest runs are the right ones."
    ]


def keep_both(opened: OpenedProject) -> Work[None]:
    """Copy the pieces aside, and the file too if they change what it holds."""
    if not _may_be_foreign(opened):
        return
    aside = _folder(opened) / opened.path.name
    with writing(aside.parent):
        journal.folder_of(aside).mkdir(parents=True, exist_ok=True)
        for piece in opened.replay.applied:
            with replacing(journal.folder_of(aside) / piece.name) as copy:
                copy.write(piece.read_bytes())
        for folder in (aside.parent, opened.path.parent):
            sync_folder(folder)
    merged = opened.replay.contents
    if any(merged.get(key) is not record for key, record in opened.saved.items()):
        alone, contents = aside.with_stem(f"{aside.stem} alone"), opened.saved
        drafting = saving.write_draft(
            alone, migration.migrated(contents, opened.path), saving.first_save()
        )
        with (yield from drafting) as draft:
            draft.put_in_place().source.close()
