"""Windows' rules for files. Where they can be pretended, they are tested on every system."""

import io
import json
import os
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fissure.cli.terminal import prepare
from fissure.engine.core import files, windows
from fissure.engine.core.errors import UserError
from fissure.engine.core.files import replacing, safe_name
from fissure.engine.core.local_paths import without_paths
from fissure.engine.core.progress import finish
from fissure.engine.core.records import Record
from fissure.engine.data.readers.archives import member_names
from fissure.engine.data.readers.registry import read_data
from fissure.engine.data.readers.tables.find_files import file_at
from fissure.engine.project.store import FileRecords

only_on_windows = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows' own paths")


@pytest.fixture
def on_windows(monkeypatch):
    monkeypatch.setattr(windows, "IS_WINDOWS", True)
    monkeypatch.setattr(windows, "_PAUSES", (0, 0, 0))


@pytest.fixture
def path_limit(monkeypatch):
    """Wine has none, and Windows can be told to have none. This is what users have."""

    def limited(function):
        def call(path, *others, **options):
            for one in (path, *others):
                text = str(one) if isinstance(one, str | Path) else ""
                if len(text) >= 260 and not text.startswith("\\\\?\\"):
                    raise FileNotFoundError(2, "The system cannot find the path specified", text)
            return function(path, *others, **options)

        return call

    for name in ("stat", "lstat", "listdir", "scandir", "mkdir", "replace", "unlink", "open"):
        monkeypatch.setattr(os, name, limited(getattr(os, name)))
    monkeypatch.setattr(io, "open", limited(io.open))


def held_open(monkeypatch, times):
    """Pretend that another program has each file open for the first few attempts."""
    refusals, replace = iter(range(times)), os.replace

    def blocked(*paths):
        if next(refusals, None) is not None:
            raise PermissionError(13, "Access is denied")
        replace(*paths)

    monkeypatch.setattr(os, "replace", blocked)


def test_a_virus_scanners_look_does_not_fail_a_save(on_windows, monkeypatch, tmp_path):
    held_open(monkeypatch, 2)
    records = FileRecords(tmp_path / "p.h5")
    held_open(monkeypatch, 2)
    records.commit({"note": Record("kept")})
    records.close()
    records = FileRecords(tmp_path / "p.h5", read_only=True)
    assert records.json("note") == b'"kept"'
    records.close()


def test_a_file_that_stays_open_is_kept_and_the_cause_is_named(on_windows, monkeypatch, tmp_path):
    (table := tmp_path / "rows.csv").write_bytes(b"old")
    held_open(monkeypatch, 100)
    with pytest.raises(UserError, match="program that has it open"), replacing(table) as file:
        file.write(b"new")
    assert [*tmp_path.iterdir()] == [table] and table.read_bytes() == b"old"


@pytest.mark.parametrize("name", ["nul.html", "COM1", "con .h5", "lpt².csv", "at 12:30.h5", "a?"])
def test_names_that_windows_forbids(name, on_windows, tmp_path):
    with pytest.raises(UserError, match="Windows does not allow"), replacing(tmp_path / name):
        pass
    assert not [*tmp_path.iterdir()]
    with replacing(tmp_path / safe_name(name)) as file:
        file.write(b"x")
    assert [path.name for path in tmp_path.iterdir()] == [safe_name(name)]


@pytest.mark.parametrize("name", ["console.h5", "com10", ".hidden", "猫 1.png", "a.nul"])
def test_names_that_it_allows(name):
    assert windows.valid_name(name) == name


def test_a_long_name_in_an_archive_keeps_its_ending(on_windows, tmp_path):
    names = [f"aux/{'猫' * 60}{number}.png" for number in (1, 2)]
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for name in names:
            archive.writestr(name, b"")
    assert member_names(tmp_path / "a.zip") == [f"_{name}" for name in names]


@pytest.mark.parametrize(
    ("plain", "prefixed"),
    [
        (r"C:\Users\Ann\My work\a.h5", r"\\?\C:\Users\Ann\My work\a.h5"),
        (r"\\server\share\Ann\a.h5", r"\\?\UNC\server\share\Ann\a.h5"),
    ],
)
def test_the_prefix_of_a_long_path_is_neither_shown_nor_a_way_to_leak(plain, prefixed):
    assert windows.with_prefix(plain) == windows.with_prefix(prefixed) == prefixed
    assert UserError(f"{prefixed} is gone.", "Find it.").cause == f"{plain} is gone."
    assert windows.without_prefixes(json.dumps(prefixed)) == json.dumps(plain)
    assert without_paths(f"Could not read {prefixed}.") == "Could not read a.h5."


@only_on_windows
@pytest.mark.parametrize("length", [215, 255])  # Wine cannot resolve a longer one
def test_a_project_with_a_long_path(length, tmp_path, path_limit):
    path = tmp_path / ("й" * 100) / ("深" * 5)
    path = path / ("x" * (length - len(str(path)) - 6)) / "p.h5"
    windows.unlimited(path.parent).mkdir(parents=True)
    records = FileRecords(path)
    records.commit({"note": Record("kept")})
    records.close()
    records = FileRecords(path)
    finish(records.save())
    assert records.json("note") == b'"kept"' and not records.unsaved
    records.close()
    assert [one.name for one in windows.unlimited(path.parent).iterdir()] == ["p.h5"]


@only_on_windows
@pytest.mark.parametrize("form", ["folder", "table", "zip"])
def test_no_image_is_lost_for_its_long_path(form, tmp_path, path_limit):
    names = [f"{label}/{stem}.png" for label in ("cat", "dog") for stem in ("a", "b" * 240)]
    root = windows.unlimited(tmp_path / "set")
    with zipfile.ZipFile(tmp_path / "set.zip", "w") as archive:
        for shade, name in enumerate(names):
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.full((8, 8), 50 * shade, np.uint8)).save(root / name)
            archive.write(root / name, name)
    if form == "table":
        rows = ["file,label", *(f"{name},{name[:3]}" for name in names)]
        (root / "labels.csv").write_text("\n".join(rows))
    chosen = {"folder": "set", "table": "set/labels.csv", "zip": "set.zip"}[form]
    assert sorted(finish(read_data(tmp_path / chosen, "evaluation")).file_names) == names


def test_a_pipe_gets_names_in_any_script(on_windows, monkeypatch):
    monkeypatch.delenv("PYTHONIOENCODING", raising=False)
    pipe = io.TextIOWrapper(io.BytesIO(), "cp1252")
    prepare(pipe)
    print("ε 猫", end="", file=pipe, flush=True)
    assert pipe.buffer.getvalue().decode() == "ε 猫"


def test_a_mac_is_asked_to_flush_its_drive(monkeypatch, tmp_path):
    fcntl, asked = pytest.importorskip("fcntl"), []

    def unsupported(_, request):
        asked.append(request)
        raise OSError

    monkeypatch.setattr(files.sys, "platform", "darwin")
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(os, "fsync", lambda _: asked.append("fsync"))
    with (tmp_path / "a").open("wb") as file:
        for answer in (lambda _, request: asked.append(request), unsupported):
            monkeypatch.setattr(fcntl, "fcntl", answer)
            files.sync_file(file)
    assert asked == [51, 51, "fsync"]


def test_a_table_gets_a_files_own_name_where_case_does_not_count(monkeypatch, tmp_path):
    (tmp_path / "cat.png").touch()
    monkeypatch.setattr(os.path, "isfile", lambda path: path.name.lower() == "cat.png")
    assert file_at(tmp_path, "cat.png", {}) == tmp_path / "cat.png"
    assert file_at(tmp_path, "CAT.PNG", {}) is None  # and so is sought among the real names
