"""Says, before anything is downloaded, whether the pinned packages exist for this computer."""

from __future__ import annotations

import ctypes
import json
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

VERSIONS = ("3.11", "3.12", "3.13", "3.14")
_LEAST_MACOS = 14
_LEAST_GLIBC = {"linux-x86_64": (2, 34), "linux-aarch64": (2, 39)}  # of Qt's wheels
_RUNTIME = ("vcruntime140.dll", "vcruntime140_threads.dll", "msvcp140.dll")  # torch imports them
_DEEPEST_FILE = 140  # characters from the environment's folder, in torch's licences
_ASK = """
import json, platform, sysconfig
kind = "free-threaded" if sysconfig.get_config_var("Py_GIL_DISABLED") else ""
kind = kind or platform.python_implementation()
target = sysconfig.get_platform()
target = "macosx-" + platform.machine() if target.startswith("macosx") else target
print(json.dumps([platform.python_version(), kind, target]))
"""


class Python(NamedTuple):
    version: str
    kind: str  # "CPython" for the usual one
    target: str  # such as "win-amd64"

    @property
    def fault(self) -> str:
        if self.version.rpartition(".")[0] not in VERSIONS:
            return f"is version {self.version}"
        if self.version == "3.14.1":
            return "is version 3.14.1, which torchvision refuses"
        if re.search("a|b|rc", self.version):  # torch fails on Ubuntu 22.04's 3.11.0rc1
            return f"is a preview, {self.version}"
        if self.kind != "CPython":
            return f"is a {self.kind} build"
        if self.target not in ("win-amd64", "macosx-arm64", *_LEAST_GLIBC):
            return f"is built for {self.target}"
        return ""


def answer_of(*command: str | Path) -> str:
    """What a program prints, or nothing if it is missing, fails or hangs."""
    try:
        done = subprocess.run(command, capture_output=True, timeout=30, stdin=subprocess.DEVNULL)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return "" if done.returncode else done.stdout.decode(errors="replace").strip()


def python_at(*command: str | Path) -> Python | None:
    answer = answer_of(*command, "-I", "-c", _ASK)
    return Python(*json.loads(answer.splitlines()[-1])) if answer else None


def suitable_python() -> tuple[str, ...]:
    """The command of this Python if it will do, or else of another that is installed."""
    own = (getattr(sys, "_base_executable", sys.executable),)  # not that of a broken .venv
    others = [("py", f"-{v}") if sys.platform == "win32" else (f"python{v}",) for v in VERSIONS]
    for command in (own, *others):
        if (python := python_at(*command)) and not python.fault:
            return command
    fault = python.fault if (python := python_at(*own)) else "does not start"
    build = {"win32": ", 64-bit (x64)", "darwin": ", for Apple silicon"}.get(sys.platform, "")
    source = "from python.org"
    if sys.platform == "linux":  # for which python.org has only the source
        source = "with your package manager, with conda, or with `uv python install 3.12`"
    sys.exit(
        f"Fissure needs Python {VERSIONS[0]} to {VERSIONS[-1]}{build}, and this one {fault}. "
        f"Install one {source}, and try again."
    )


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)))


def _mac_fault() -> str:
    # Python itself may be an Intel program under Rosetta, or be told 10.16 for any later macOS.
    if answer_of("/usr/sbin/sysctl", "-n", "hw.optional.arm64") != "1":
        return "PyTorch no longer runs on Macs with an Intel processor, so neither does Fissure."
    version = answer_of("/usr/bin/sw_vers", "-productVersion")
    if version and _numbers(version) < (_LEAST_MACOS,):
        return f"Fissure needs macOS {_LEAST_MACOS} or later, and this is {version}. Update macOS."
    return ""


def _linux_fault() -> str:
    least = _LEAST_GLIBC.get(f"linux-{platform.machine()}")
    if not least:
        return f"PyTorch and Qt are not built for this processor ({platform.machine()})."
    library, version = platform.libc_ver()
    if library != "glibc" or _numbers(version) < least:
        found = version if library == "glibc" else "another C library"
        return (
            f"Qt needs glibc {least[0]}.{least[1]} or later, and this Linux has {found}. "
            "Use a later release of Debian, Ubuntu or Fedora."
        )
    return ""


def can_load(library: str) -> bool:
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True


def _allows_long_paths() -> bool:
    key = r"HKLM\SYSTEM\CurrentControlSet\Control\FileSystem"
    return answer_of("reg", "query", key, "/v", "LongPathsEnabled").endswith("0x1")


def runtime_fault(python: Path) -> str:
    """Asks the Python that will run Fissure. This one may be a 32-bit program, with other DLLs."""
    code = f"import ctypes; print([*map(ctypes.CDLL, {_RUNTIME})])"
    if platform.system() != "Windows" or answer_of(python, "-I", "-c", code):
        return ""
    return (
        "PyTorch needs a recent Microsoft Visual C++ Redistributable. Install it from "
        "https://aka.ms/vs/17/release/vc_redist.x64.exe, and try again."
    )


def _windows_fault(environment: Path) -> str:
    if len(str(environment)) + _DEEPEST_FILE > 259 and not _allows_long_paths():
        return (
            f"The path of {environment.parent} is too long for PyTorch's files on Windows. "
            r"Move the folder to a shorter one, such as C:\fissure, and try again."
        )
    return ""


def system_fault(environment: Path) -> str:
    """Why no Python could set Fissure up here, with the remedy; or nothing."""
    system = platform.system()
    if system == "Windows":
        return _windows_fault(environment)
    if system == "Darwin":
        return _mac_fault()
    if system == "Linux":
        return _linux_fault()
    return f"Fissure runs on Windows, macOS and Linux, and this is {system}."


def space_fault(folder: Path, gigabytes: int) -> str:
    free = shutil.disk_usage(folder).free / 1e9
    if free >= gigabytes:
        return ""
    return (
        f"Fissure needs {gigabytes} GB on the disk of {folder}, which has {free:.1f} GB free. "
        "Make room, and try again."
    )
