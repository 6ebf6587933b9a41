"""The project file: only appended to, readable by plain h5py, and wary of strangers."""

import errno
import json
import os
import shutil
import threading
from contextlib import closing
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fissure import resources
from fissure.engine.core.errors import UserError
from fissure.engine.core.progress import finish
from fissure.engine.core.records import MemoryRecords, Record, read_record
from fissure.engine.project import journal
from fissure.engine.project.project import Project
from fissure.engine.project.rescue import verify
from fissure.engine.project.store import FileRecords
from tests.formats.format1_writer import Format1Records


def content(records):
    found = {key: read_record(records, key) for branch in "ab" for key in records.under(branch)}
    return {k: (r.meta, {n: a.tolist() for n, a in r.arrays.items()}) for k, r in found.items()}


def as_h5py_reads_it(path):
    found = {}

    def visit(key, item):
        if "json" in item.attrs:
            arrays = {name: array[()].tolist() for name, array in item.items()}
            found[key] = json.loads(item.attrs["json"]), arrays

    with h5py.File(path) as file:
        file.visititems(visit)
    return found


@pytest.fixture
def path(tmp_path):
    records = FileRecords(tmp_path / "p.h5")
    records.commit({"a/1": Record({"n": 1}, {"x": np.arange(3), "names": np.array(["é", "图"])})})
    finish(records.save())
    records.close()
    return tmp_path / "p.h5"


KEYS = st.sampled_from(["a/1", "a/2", "a/10", "b/1/x", "b/1/y", "b/2/x"])
ACTIONS = st.one_of(
    st.tuples(st.just("put"), st.lists(KEYS, min_size=1, max_size=3), st.integers(0, 99)),
    st.tuples(st.just("delete"), st.sampled_from(["a", "a/1", "b/1"])),
    st.tuples(st.sampled_from(["save", "half a save", "write during a save", "reopen", "tidy"])),
)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.lists(ACTIONS, max_size=12))
def test_a_file_holds_what_memory_would_whatever_is_done_to_it(tmp_path_factory, actions):
    path = tmp_path_factory.mktemp("store") / "p.h5"
    stored, expected = FileRecords(path), MemoryRecords()
    finish(stored.save())

    def commit(*change):
        stored.commit(*change)
        expected.commit(*change)

    for action, *arguments in [*actions, ("reopen",)]:
        if action == "put":
            keys, value = arguments
            commit({key: Record(value, {"x": np.full(2, value)}) for key in keys})
        elif action == "delete":
            commit({}, arguments)
        elif action == "reopen":
            stored.close()
            stored = FileRecords(path)
        else:
            saving = stored.save(tidy=action == "tidy")
            next(saving, None)
            if action == "write during a save":
                commit({"a/1": Record("late")}, ["b/2"])
            saving.close() if action == "half a save" else finish(saving)
        assert content(stored) == content(expected)
        assert not stored.warnings
        if not stored.unsaved:
            assert as_h5py_reads_it(path) == content(expected)
    stored.close()
    finish(verify(path))


def test_plain_h5py_reads_it_and_nothing_lies_beside_it(path):
    with h5py.File(path) as file:
        assert json.loads(file["a/1"].attrs["json"]) == {"n": 1}
        assert file["a/1/x"][:].tolist() == [0, 1, 2]
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("dtype", ["?", "u1", "u2", "i4", ">i8", "f2", "f4", "f8"])
@pytest.mark.parametrize("shape", [(), (0, 3), (5,), (2, 3, 4)])
def test_h5py_agrees_on_every_kind_of_array(path, dtype, shape):
    array = np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype)
    text = "ü" * 70_000  # more than an HDF5 attribute holds by itself
    with closing(FileRecords(path)) as records:
        records.commit({"b/é": Record(text, {"x": array.T})})
        finish(records.save())
    with h5py.File(path) as file:
        assert json.loads(file["b/é"].attrs["json"]) == text
        assert file["b/é/x"].dtype == array.dtype and np.array_equal(file["b/é/x"][()], array.T)


@pytest.mark.parametrize(
    "rows", [slice(0), slice(90, 170), slice(None, None, -7), [], [299, 0, 5], [3, 4, 4, 100]]
)
def test_rows_are_those_of_the_array(path, rows):
    array = np.random.default_rng(0).random((300, 777), np.float32)
    rows = rows if isinstance(rows, slice) else np.array(rows, int)
    with closing(FileRecords(path)) as records:
        records.commit({"b/1": Record(arrays={"x": array})})
        assert np.array_equal(records.array("b/1", "x", rows), array[rows])


def test_a_save_adds_only_what_is_new(path):
    growth, held = [], path.read_bytes()
    with closing(FileRecords(path)) as records:
        for number in range(20):
            records.commit({f"b/{number}/x": Record(arrays={"x": np.zeros(100_000, np.uint8)})})
            finish(records.save(tidy=True))
            before, held = held, path.read_bytes()
            assert held[512:].startswith(before[512:])
            growth.append(len(held) - len(before))
    assert max(growth) < 110_000


def test_a_copy_at_any_moment_is_whole_or_says_that_it_is_early(path, tmp_path):
    def copied():
        with closing(
            FileRecords(Path(shutil.copy(path, tmp_path / "c.h5")), read_only=True)
        ) as copy:
            return len(content(copy)), any("too early" in text for text in copy.warnings)

    with closing(FileRecords(path)) as records:
        assert copied() == (1, False)
        records.commit({f"b/{n}": Record(arrays={"x": np.zeros(9000)}) for n in range(4)})
        assert {copied() for _ in records.save()} == {(1, True)}
        assert copied() == (5, False)


def test_what_is_deleted_leaves_no_trace_once_tidied(path):
    with closing(FileRecords(path)) as records:
        records.commit({"b/1": Record("confidential")})
        finish(records.save())
        records.commit({}, delete=["b"])
        finish(records.save(tidy=True))
    assert b"confidential" not in path.read_bytes()


def test_checkpoints_do_not_pile_up(path):
    with closing(FileRecords(path)) as records:
        for number in range(10):
            records.commit({"b/checkpoint": Record(number)})
        assert len(list(journal.folder_of(path).iterdir())) == 2


def test_a_backup_made_of_a_hard_link_stays_as_it_was(path, tmp_path):
    before = path.read_bytes()
    (tmp_path / "backup.h5").hardlink_to(path)
    with closing(FileRecords(path)) as records:
        records.commit({"b/1": Record(1)})
        finish(records.save())
    assert (tmp_path / "backup.h5").read_bytes() == before and path.read_bytes() != before


def test_a_copy_put_over_an_open_project_is_not_written_to(path):
    older = path.read_bytes()
    with closing(FileRecords(path)) as records:
        records.commit({"b/1": Record(1)})
        finish(records.save())
        path.write_bytes(older)
        with pytest.raises(UserError, match="replaced"):
            records.commit({"b/2": Record(2)})
    assert path.read_bytes() == older


def test_committing_changes_only_the_header(path):
    before, records = path.read_bytes(), FileRecords(path)
    records.commit({"a/2": Record(2)})
    records.close()
    assert path.read_bytes()[512:] == before[512:]
    assert "a/2" in FileRecords(path, read_only=True)


def test_a_full_disk_loses_nothing(path, monkeypatch):
    records = FileRecords(path)
    records.commit({"a/2": Record(2)})
    before = content(records)

    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patched:
        patched.setattr(os, "fsync", full)
        with pytest.raises(UserError, match="No space left"):
            records.commit({"a/3": Record(3)})
        with pytest.raises(UserError, match="No space left"):
            finish(records.save())
    assert content(records) == before
    records.close()
    assert content(FileRecords(path, read_only=True)) == before


def test_a_second_writer_is_refused_even_after_a_save(path):
    records = FileRecords(path)
    records.commit({"a/2": Record(2)})
    finish(records.save())
    with pytest.raises(UserError, match="open in another"):
        FileRecords(path)
    records.close()
    FileRecords(path).close()


@pytest.mark.skipif(os.name != "posix", reason="needs flock")
def test_a_folder_without_locks_is_named(path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr("fcntl.flock", unsupported)
    with pytest.raises(UserError, match="does not allow locks"):
        FileRecords(path)


def test_a_project_can_be_closed_by_another_thread(path):
    closer = threading.Thread(target=FileRecords(path).close)
    closer.start()
    closer.join()
    assert list(path.parent.iterdir()) == [path]
    FileRecords(path).close()


def test_entries_of_a_deleted_project_stay_out_of_its_namesake(path):
    records = FileRecords(path)
    records.commit({"a/2": Record(2)})
    records.close()
    path.unlink()
    with closing(FileRecords(path)) as namesake:
        assert content(namesake) == {} and "p.h5.conflict" in namesake.warnings[0]
    assert any(path.with_name("p.h5.conflict").iterdir())


def test_save_as_leaves_both_whole(path, tmp_path):
    records = FileRecords(path)
    records.commit({"a/2": Record(2)})
    before = content(records)
    finish(records.save_as(tmp_path / "copy.h5"))
    records.commit({"a/3": Record(3)})
    assert content(FileRecords(path)) == before
    records.close()
    assert set(content(FileRecords(tmp_path / "copy.h5"))) == {"a/1", "a/2", "a/3"}


def link_outside(file, other):
    file["a/link"] = h5py.ExternalLink(str(other), "a")


def store_outside(file, other):
    file.create_dataset("a/1/y", (4,), "u1", external=[(str(other), 0, 4)])


def virtual(file, other):
    layout = h5py.VirtualLayout((3,), "i8")
    layout[:] = h5py.VirtualSource(str(other), "a/1/x", (3,))
    file.create_virtual_dataset("a/1/y", layout)


def from_the_future(file, _):
    file.attrs["fissure_format"] = 999


def test_a_model_is_not_called_a_damaged_project():
    with pytest.raises(UserError, match=r"lenet5\.pt is not a Fissure project"):
        Project.open(resources.DEMO_MODEL, read_only=True)


def someone_elses(file, _):
    file.attrs.clear()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (link_outside, "outside itself"),
        (store_outside, "outside itself"),
        (virtual, "outside itself"),
        (from_the_future, "newer version"),
        (someone_elses, "not a Fissure project"),
    ],
)
@pytest.mark.parametrize("old", [True, False])
def test_files_that_must_not_be_opened(path, tmp_path, spoil, message, old):
    if old:
        (records := Format1Records(path)).commit({"a/1": Record(1, {"x": np.arange(3)})})
        records.save()
    other = shutil.copy(path, tmp_path / "other.h5")
    with h5py.File(path, "a") as file:
        spoil(file, other)
    before = path.read_bytes()
    with pytest.raises(UserError, match=message if old else "another program or a newer"):
        FileRecords(path)
    assert path.read_bytes() == before


@pytest.mark.parametrize("kept", [0, 4, 600, 2000])
def test_a_truncated_project_is_refused_and_left_alone(path, kept):
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(UserError, match=r"p\.h5"):
        FileRecords(path)
    assert path.stat().st_size == kept


def test_a_reader_outlives_the_entries_that_a_writer_merges(path):
    writer = FileRecords(path)
    for number in range(60):  # more than a reader holds open
        writer.commit({f"b/{number}": Record(number)})
    reader = FileRecords(path, read_only=True)
    finish(writer.save())
    assert content(reader) == content(writer)
    reader.close()
    writer.close()


def test_a_reader_starts_again_if_an_entry_goes_while_it_opens(path, monkeypatch):
    writer, entries = FileRecords(path), journal._numbered
    writer.commit({"b/1": Record("first")})
    writer.commit({"b/1": Record("old")})
    changes = [{"b/1": Record("new")}]

    def overtaken(*arguments):
        listed = entries(*arguments)
        if listed and changes:
            writer.commit(changes.pop())
        return listed

    monkeypatch.setattr(journal, "_numbered", overtaken)
    reader = FileRecords(path, read_only=True)
    assert read_record(reader, "b/1").meta == "new"
    reader.close()
    writer.close()


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
def test_a_private_project_stays_private_when_saved(path):
    path.chmod(0o600)
    records = FileRecords(path)
    records.commit({"b/1": Record(1)})
    finish(records.save())
    records.close()
    assert path.stat().st_mode & 0o777 == 0o600


def test_entries_that_a_killed_save_had_already_merged_are_cleared(path, tmp_path):
    records, pending = FileRecords(path), path.with_name("p.h5.pending")
    records.commit({"b/1": Record(1)})
    shutil.copytree(pending, tmp_path / "kept")
    finish(records.save())
    records.close()
    (tmp_path / "kept").rename(pending)
    records = FileRecords(path)
    assert list(content(records)) == ["a/1", "b/1"] and not pending.exists()
    records.close()
