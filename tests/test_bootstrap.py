"""The first start, against pretended computers and package indexes on this one."""

import ast
import os
import platform
import socket
import sys
import threading
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

import bootstrap
from scripts.first_start import computer, failures, torch_builds
from scripts.first_start.computer import Python

BACKEND = """
import shutil

def build_editable(folder, *_):
    shutil.copy("app-1-py3-none-any.whl", folder)
    return "app-1-py3-none-any.whl"
"""
PYPROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'


def add_wheel(folder, name, version, needs=()):
    folder.mkdir(parents=True, exist_ok=True)
    info = f"{name}-{version}.dist-info"
    facts = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    files = {
        f"{name}/__init__.py": "",
        f"{name}/part.py": "",
        f"{info}/METADATA": "\n".join([*facts, *(f"Requires-Dist: {one}" for one in needs)]),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any",
        f"{info}/RECORD": "",
    }
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        for path, text in files.items():
            wheel.writestr(path, text)


@pytest.fixture(autouse=True)
def no_network(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("PIP_", "FISSURE_TORCH"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("FISSURE_TORCH_INDEX", (tmp_path / "nowhere").as_uri())
    monkeypatch.setenv("PIP_INDEX_URL", (tmp_path / "nowhere").as_uri())
    monkeypatch.setenv("PIP_FIND_LINKS", (tmp_path / "pypi").as_uri())
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_DISABLE_PIP_VERSION_CHECK", "1")
    monkeypatch.setenv("PIP_NO_CACHE_DIR", "1")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")


@pytest.fixture
def torch_index(monkeypatch, tmp_path):
    for build in ("cpu", "cu126"):
        for name in torch_builds.PACKAGES:
            add_wheel(tmp_path / "whl" / build / name, name, f"1.0+{build}")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path / "whl")
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("FISSURE_TORCH_INDEX", f"http://127.0.0.1:{server.server_port}")
        yield
        server.shutdown()


@pytest.fixture
def checkout(monkeypatch, tmp_path):
    """One that needs only four empty packages, on a computer where PyPI's torch is for CUDA."""
    root = tmp_path / "my checkout 图片"
    needs = ("torch", "torchvision", "PySide6", "msgspec")
    add_wheel(root, "app", "1", needs)
    for name in needs:
        add_wheel(tmp_path / "pypi", name, "1.0")
    (root / "backend.py").write_text(BACKEND)
    (root / "pyproject.toml").write_text(PYPROJECT)
    (root / "constraints.txt").write_text("torch==1.0\ntorchvision==1.0\n")
    python = bootstrap.PYTHON.relative_to(bootstrap.ROOT)
    for name, path in (("ROOT", "."), ("ENVIRONMENT", ".venv"), ("PYTHON", python)):
        monkeypatch.setattr(bootstrap, name, root / path)
    monkeypatch.setattr(torch_builds, "on_pypi", lambda: "cu130")
    for name in ("system_fault", "runtime_fault"):
        monkeypatch.setattr(computer, name, lambda _: "")
    monkeypatch.setattr(computer, "space_fault", lambda *_, **__: "")
    monkeypatch.setenv("FISSURE_TORCH", "cpu")
    return root


@pytest.fixture
def installs(checkout, monkeypatch):
    """What pip would be asked for, in an environment that has everything."""
    asked = []
    for name in (*bootstrap.ESSENTIAL, "torch-1.0.dist-info", "torchvision-1.0.dist-info"):
        (checkout / ".venv" / name).mkdir(parents=True)
    for name in ("site_packages", "usable_environment"):
        monkeypatch.setattr(bootstrap, name, lambda: checkout / ".venv")
    monkeypatch.setattr(bootstrap, "succeeds", lambda *_, **__: True)
    monkeypatch.setattr(bootstrap, "pip_install", lambda *words: asked.append(words[-1]) or "")

    def run(for_tests=False):
        asked.clear()
        bootstrap.install_python_packages(for_tests)
        return asked.copy()

    return run


def test_a_half_made_environment_is_mended_with_the_small_build(
    checkout, torch_index, capfd, monkeypatch
):
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")  # as on Windows, outside a console
    bootstrap.PYTHON.parent.mkdir(parents=True)  # as a stop in `venv` leaves it
    site = bootstrap.usable_environment()
    # pip was killed while it unpacked this, and would now take it for installed.
    with zipfile.ZipFile(checkout.parent / "pypi/msgspec-1.0-py3-none-any.whl") as wheel:
        wheel.extractall(site, [name for name in wheel.namelist() if "part" not in name])
    bootstrap.install_python_packages(for_tests=False)
    said = capfd.readouterr().err
    assert "installed again: msgspec" in said and said.count("Making an environment") == 1
    assert (site / "msgspec/part.py").is_file()
    assert torch_builds.installed(site, torch_builds.pins(checkout / "constraints.txt")) == "cpu"
    bootstrap.install_python_packages(for_tests=False)
    assert capfd.readouterr().err == ""


def test_packages_are_installed_only_when_something_has_changed(installs, checkout):
    asked = [installs(for_tests) for for_tests in (False, False, True, True, False)]
    assert asked == [["."], [], [".[dev]"], [], []]
    (checkout / "pyproject.toml").write_text("")
    assert installs() == [".[dev]"]
    (checkout / ".venv/PySide6").rmdir()
    assert installs() == [".[dev]"]


def test_without_pytorchs_index_the_usual_build_is_taken(installs, checkout, capsys):
    (checkout / ".venv/torch-1.0.dist-info").rmdir()
    assert installs() == ["."]
    assert "The usual build is taken instead" in capsys.readouterr().err


def test_a_download_of_the_small_build_that_fails_is_not_the_end(
    installs, checkout, torch_index, monkeypatch
):
    (checkout / ".venv/torch-1.0.dist-info").rmdir()
    asked = []

    def pip_install(*words):
        asked.append(words[-1])
        return "The network failed." if "--index-url" in words else ""

    monkeypatch.setattr(bootstrap, "pip_install", pip_install)
    installs()
    assert asked == ["torchvision==1.0+cpu", "."]


def test_a_card_gets_its_build_once_that_can_be_had(installs, monkeypatch, request, capsys):
    monkeypatch.setattr(torch_builds, "on_pypi", lambda: "cpu")  # as on Windows
    monkeypatch.setenv("FISSURE_TORCH", "cu126")
    assert (installs(), installs()) == (["."], [])
    assert capsys.readouterr().err.count("will use the CPU, and not the NVIDIA card") == 2
    request.getfixturevalue("torch_index")
    assert installs()[0] == "torchvision==1.0+cu126"


def test_a_full_disk_is_no_reason_for_the_large_build(installs, checkout, torch_index, monkeypatch):
    (checkout / ".venv/torch-1.0.dist-info").rmdir()
    monkeypatch.setattr(bootstrap, "pip_install", lambda *_: failures.cause(1, "[Errno 28]"))
    monkeypatch.setattr(bootstrap, "say", lambda text: "instead" in text and pytest.fail(text))
    with pytest.raises(SystemExit, match="disk is full"):
        installs()


def test_a_stop_while_torch_is_replaced_is_noticed(installs, checkout, torch_index, monkeypatch):
    installs()
    monkeypatch.setenv("FISSURE_TORCH", "cu126")
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(bootstrap, "pip_install", lambda *_: sys.exit())
        installs()
    monkeypatch.setattr(sys, "prefix", str(checkout / ".venv"))
    with pytest.raises(SystemExit, match="not finished"):
        bootstrap.enter_environment()
    monkeypatch.setenv("FISSURE_TORCH", "cpu")
    assert installs() == ["."]
    bootstrap.enter_environment()


def test_help_downloads_nothing(checkout, capsys):
    with pytest.raises(SystemExit):
        bootstrap.main(["--help"])
    assert "python bootstrap.py" in capsys.readouterr().out and not bootstrap.ENVIRONMENT.exists()


def test_an_old_python_can_read_enough_to_say_that_it_is_old():
    ast.parse((bootstrap.ROOT / "bootstrap.py").read_bytes(), feature_version=(3, 7))
    for module in (bootstrap.ROOT / "scripts/first_start").glob("*.py"):
        ast.parse(module.read_bytes(), feature_version=(3, 8))


def test_an_index_must_list_that_very_build(torch_index):
    assert torch_builds.is_offered("cpu", "1.0")
    assert not torch_builds.is_offered("cpu", "1.1")
    assert not torch_builds.is_offered("cu130", "1.0")


def test_an_index_that_refuses_or_hangs_is_given_up(monkeypatch):
    monkeypatch.setattr(torch_builds, "PATIENCE", 0.1)
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        monkeypatch.setenv("FISSURE_TORCH_INDEX", f"http://127.0.0.1:{server.getsockname()[1]}")
        assert not torch_builds.is_offered("cpu", "1.0")
        server.listen()
        assert not torch_builds.is_offered("cpu", "1.0")
    over = threading.Event()

    def never_resolves(*_):
        over.wait()
        raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", never_resolves)
    assert not torch_builds.is_offered("cpu", "1.0")
    over.set()


@pytest.mark.parametrize(
    ("cards", "build", "remark"),
    [
        ("", "cpu", ""),
        ("8.6, 581.15", "cu130", ""),
        ("6.1, 581.15\r\n12.0, 581.15", "cu130", ""),
        ("8.9, 552.22", "cu126", ""),
        ("6.1, 580.65.06", "cu126", ""),
        ("12.0, 572.83", "cpu", "driver is too old"),
        ("8.6, 512.15", "cpu", "driver is too old"),
        ("3.5, 474.82", "cpu", "no longer supports"),
    ],
)
def test_the_build_goes_by_card_and_driver(cards, build, remark, monkeypatch):
    monkeypatch.setattr(torch_builds, "answer_of", lambda *_: cards)
    chosen, said = torch_builds.wanted()
    assert chosen == build and remark in said and bool(said) == bool(remark)


@pytest.mark.parametrize(
    ("cards", "present", "build"),
    [
        ("8.6, 581.15", "cu126", "cu126"),  # the driver was updated
        ("8.6, 581.15\n12.0, 581.15", "cu126", "cu130"),
        ("8.6, 581.15", "cpu", "cu130"),
        ("", "cu130", "cu130"),
    ],
)
def test_a_build_that_does_as_well_stays(cards, present, build, monkeypatch):
    monkeypatch.setattr(torch_builds, "answer_of", lambda *_: cards)
    assert torch_builds.wanted(present) == (build, "")


def test_the_cards_of_each_build_are_those_that_torch_names():
    import torch

    for build, (oldest, newest, _) in torch_builds.CUDA.items():
        codes = torch.cuda.PYTORCH_RELEASES_CODE_CC[f"{build[2:4]}.{build[4]}"]["x86_64"]
        assert oldest == min(codes) / 10 and newest >= max(codes) / 10


@pytest.mark.parametrize(
    ("python", "told"),
    [
        (Python("3.10.9", "CPython", "linux-x86_64"), "is version 3.10.9"),
        (Python("3.15.0", "CPython", "win-amd64"), "is version 3.15.0"),
        (Python("3.14.1", "CPython", "win-amd64"), "torchvision refuses"),
        (Python("3.11.0rc1", "CPython", "linux-x86_64"), "is a preview"),
        (Python("3.14.2", "free-threaded", "linux-x86_64"), "free-threaded"),
        (Python("3.12.1", "CPython", "win32"), "built for win32"),
        (Python("3.12.1", "CPython", "macosx-x86_64"), "built for macosx-x86_64"),
    ],
)
def test_an_unsuitable_python_is_named_unless_another_will_do(python, told, monkeypatch):
    monkeypatch.setattr(computer, "python_at", lambda *_: python)
    with pytest.raises(SystemExit, match=told):
        computer.suitable_python()
    good = Python("3.13.0", "CPython", "macosx-arm64")
    others = ("-3.13", "python3.13")
    monkeypatch.setattr(computer, "python_at", lambda *c: good if c[-1] in others else python)
    assert computer.suitable_python()[-1] in others


@pytest.mark.parametrize(
    ("system", "facts", "told"),
    [
        ("Darwin", {"hw.optional.arm64": "1", "-productVersion": "14.0"}, ""),
        ("Darwin", {"hw.optional.arm64": "1", "-productVersion": "13.7.1"}, "macOS 14 or later"),
        ("Darwin", {"-productVersion": "15.1"}, "Intel"),
        ("Linux", {"libc": ("glibc", "2.34")}, ""),
        ("Linux", {"libc": ("glibc", "2.31")}, "has 2.31"),
        ("Linux", {"libc": ("", "")}, "another C library"),
        ("Windows", {}, ""),
        ("Windows", {"folder": "x" * 130}, "too long"),
        ("Windows", {"folder": "x" * 130, "LongPathsEnabled": "REG_DWORD 0x1"}, ""),
        ("FreeBSD", {}, "this is FreeBSD"),
    ],
)
def test_a_system_without_the_packages_is_refused_first(system, facts, told, monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: system)
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    monkeypatch.setattr(platform, "libc_ver", lambda: facts["libc"])
    monkeypatch.setattr(computer, "answer_of", lambda *command: facts.get(command[-1], ""))
    fault = computer.system_fault(bootstrap.Path(facts.get("folder", "fissure"), ".venv"))
    assert told in fault and bool(fault) == bool(told)


def test_a_missing_visual_cpp_runtime_is_named(monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Windows")
    monkeypatch.setattr(computer, "_RUNTIME", ("nowhere140.dll",))
    assert "Visual C++" in computer.runtime_fault(sys.executable)
    monkeypatch.setattr(computer, "_RUNTIME", ())
    assert not computer.runtime_fault(sys.executable)


def test_nothing_is_made_on_such_a_system(checkout, monkeypatch):
    monkeypatch.setattr(computer, "system_fault", lambda _: "Too old.")
    with pytest.raises(SystemExit, match="Too old"):
        bootstrap.install_python_packages(for_tests=False)
    assert not bootstrap.ENVIRONMENT.exists()


NO_MATCH = "ERROR: No matching distribution found for torch==1.0"


@pytest.mark.parametrize(
    ("complaints", "told"),
    [
        (NO_MATCH, "has no torch==1.0 for this Python"),
        (f"Retrying (Retry(total=0)) after connection broken by\n{NO_MATCH}", "network"),
        (f"Retry(total=0) SSLError(CERTIFICATE_VERIFY_FAILED)\n{NO_MATCH}", "certificate"),
        ("Retry(total=4) timed out\nOSError: [Errno 28] No space left on device", "disk is full"),
        ("OSError: [WinError 5] Access is denied: 'torch_cpu.dll'", "Close Fissure"),
        (r"OSError: [Errno 13] Permission denied: 'torch\\lib\\c10.dll'", "Close Fissure"),
        (f"Retrying (Retry(total=4)) after Read timed out\n{NO_MATCH}", "has no torch==1.0"),
        (f"satisfies the requirement torch==1.0 (from versions: none)\n{NO_MATCH}", "firewall"),
        ("something new", "the reason that it gives"),
    ],
)
def test_a_failure_gets_its_own_cause(complaints, told):
    assert told in failures.cause(1, complaints)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux needs system libraries")
def test_without_the_right_to_install_it_prints_the_line(monkeypatch, capsys):
    commands = []

    def succeeds(*command, quiet=False):
        commands.append(" ".join(map(str, command)))
        return command[0] != "sudo"

    monkeypatch.setattr(bootstrap, "succeeds", succeeds)
    monkeypatch.setitem(bootstrap.QT_LIBRARIES, "libnowhere.so.1", "libnowhere1")
    monkeypatch.setattr(bootstrap.os, "geteuid", lambda: 1000)
    bootstrap.install_system_packages()
    line = capsys.readouterr().err.splitlines()[-1]
    assert line.split()[:3] == ["sudo", "apt-get", "install"] and "libnowhere1" in line
    assert not any("apt-get" in command for command in commands)
