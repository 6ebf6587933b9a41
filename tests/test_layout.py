"""The package as it is installed and imported."""

import subprocess
import sys
import tomllib
from fnmatch import fnmatch
from pathlib import Path

import pytest

import fissure
from fissure import resources

ROOT = Path(__file__).parents[1]


def loaded_by(statement):
    probe = f"import sys; {statement}; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", probe], cwd=ROOT, text=True).split())


def test_the_wheel_leaves_no_resource_out():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["setuptools"]
    patterns = settings["package-data"]["fissure.resources"]
    for path in resources.FOLDER.rglob("*"):
        name = path.relative_to(resources.FOLDER).as_posix()
        if path.is_file() and "__pycache__" not in name:
            assert any(fnmatch(name, p) and name.count("/") == p.count("/") for p in patterns), name


def test_the_engine_and_the_command_line_need_no_qt():
    assert "PySide6" not in loaded_by(
        "import fissure.api, fissure.cli.commands, fissure.engine.app.window.services"
    )


def test_the_window_does_not_wait_for_torch():
    pytest.importorskip("PySide6")
    assert not {"torch", "engine", "gui"} & loaded_by("import fissure.cli, fissure.gui.launch")


def test_on_windows_the_font_library_is_loaded_before_any_worker_starts():
    pytest.importorskip("PySide6")
    assert "matplotlib.ft2font" in loaded_by(
        "from fissure.engine import worker; worker.IS_WINDOWS = True; "
        "worker.WorkerThread.start = lambda _: sys.modules['matplotlib.ft2font']; worker.Engine()"
    )


def test_the_public_names():
    public = {
        "load_model",
        "load_data",
        "run",
        "open_project",
        "verify_project",
        "rescue_project",
        "UserError",
        "__version__",
    }
    assert set(fissure.__all__) == public
    assert all(getattr(fissure, name) for name in public)


def test_the_demos_are_small():
    assert sum(path.stat().st_size for path in resources.DEMO_MODEL.parent.iterdir()) < 10_000_000


def test_the_digits_model_is_good(command, real_data):
    found = command.json("check", "--model", resources.DEMO_MODEL, "--data", real_data / "mnist")
    assert found["images"] == 10_000 and found["accuracy"] >= 0.988
