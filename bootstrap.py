"""Sets Fissure up in .venv, then opens the window, or with `test` runs the tests.

    python bootstrap.py [FILE… | COMMAND…]
    python bootstrap.py test [PYTEST OPTIONS…]

It needs only the standard library, and is quick once everything is in place.
"""

from __future__ import annotations

import ctypes
import hashlib
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
LEAST_PYTHON = (3, 11)

# Debian's package for each library that Qt loads
QT_LIBRARIES = {
    "libEGL.so.1": "libegl1",
    "libGL.so.1": "libgl1",
    "libglib-2.0.so.0": "libglib2.0-0",
    "libdbus-1.so.3": "libdbus-1-3",
    "libfontconfig.so.1": "libfontconfig1",
    "libxkbcommon.so.0": "libxkbcommon0",
    "libxkbcommon-x11.so.0": "libxkbcommon-x11-0",
    "libX11-xcb.so.1": "libx11-xcb1",
    "libxcb-cursor.so.0": "libxcb-cursor0",
    "libxcb-icccm.so.4": "libxcb-icccm4",
    "libxcb-image.so.0": "libxcb-image0",
    "libxcb-keysyms.so.1": "libxcb-keysyms1",
    "libxcb-randr.so.0": "libxcb-randr0",
    "libxcb-render-util.so.0": "libxcb-render-util0",
    "libxcb-shape.so.0": "libxcb-shape0",
    "libxcb-xkb.so.1": "libxcb-xkb1",
}


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def succeeds(*command: str | Path, quiet: bool = False) -> bool:
    output = subprocess.DEVNULL if quiet else sys.stderr
    try:
        return subprocess.call([*map(str, command)], cwd=ROOT, stdout=output, stderr=output) == 0
    except OSError:
        return False


def suitable_python() -> str:
    check = f"import sys; sys.exit(sys.version_info < {LEAST_PYTHON})"
    for name in (sys.executable, "python3.11", "python3.12", "python3.13", "python3.14"):
        if succeeds(name, "-c", check, quiet=True):
            return name
    sys.exit("Fissure needs Python 3.11 or later. Install it from python.org, and try again.")


def install_python_packages(for_tests: bool) -> None:
    recipe = [(ROOT / name).read_bytes() for name in ("pyproject.toml", "constraints.txt")]
    wanted = hashlib.sha256(b"".join([*recipe, os.fsencode(ROOT)])).hexdigest()
    stamp = ENVIRONMENT / "installed.txt"
    installed = stamp.read_text() if stamp.is_file() and PYTHON.exists() else ""
    if installed == f"{wanted} dev" or (installed == wanted and not for_tests):
        return
    if not succeeds(PYTHON, "-m", "pip", "--version", quiet=True):
        say(f"Making an environment in {ENVIRONMENT}")
        if not succeeds(suitable_python(), "-m", "venv", "--clear", ENVIRONMENT):
            sys.exit(
                "That failed. On Debian or Ubuntu, first run: sudo apt-get install python3-venv"
            )
    say("Installing what Fissure needs. The first time, this fetches several gigabytes.")
    target = ".[dev]" if for_tests else "."
    if not succeeds(PYTHON, "-m", "pip", "install", "-c", "constraints.txt", "-e", target):
        sys.exit("That failed. Check the network and the free disk space, and try again.")
    stamp.write_text(f"{wanted} dev" if for_tests else wanted)


def missing_system_packages() -> list[str]:
    missing = []
    for library, package in QT_LIBRARIES.items():
        try:
            ctypes.CDLL(library)
        except OSError:
            missing.append(package)
    has_fonts = any(Path("/usr/share/fonts").rglob("*.[to]t[fc]"))
    return missing if has_fonts else [*missing, "fonts-dejavu-core"]


def install_system_packages() -> None:
    """Only where no password is needed. Elsewhere the user gets the line to run."""
    missing = missing_system_packages() if sys.platform == "linux" else []
    if not missing:
        return
    as_root = [] if os.geteuid() == 0 else ["sudo", "-n"]
    if shutil.which("apt-get") and succeeds(*as_root, "true", quiet=True):
        say("Installing the system libraries that Qt needs.")
        apt = [*as_root, "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-y"]
        succeeds(*apt, "update")
        if succeeds(*apt, "install", "--no-install-recommends", *missing):
            return
    say("The window needs some system libraries. On Debian or Ubuntu, run:")
    say(f"    sudo apt-get install {' '.join(missing)}")


def hand_over(*arguments: str | Path) -> NoReturn:
    command = [str(PYTHON), *map(str, arguments)]
    if os.name == "nt":  # where exec would return to the prompt at once
        signal.signal(signal.SIGINT, lambda *_: None)  # or Ctrl-C would kill it while it saves
        sys.exit(subprocess.call(command))
    os.execv(command[0], command)


def enter_environment() -> None:
    """For main.py: go on in .venv, if this Python lacks what Fissure needs."""
    if all(map(importlib.util.find_spec, ("torch", "PySide6", "msgspec"))):
        return
    if not PYTHON.exists() or Path(sys.prefix).resolve() == ENVIRONMENT.resolve():
        sys.exit("Fissure is not set up yet. Run: python bootstrap.py")
    hand_over(ROOT / "main.py", *sys.argv[1:])


def main(arguments: list[str]) -> NoReturn:
    testing = arguments[:1] == ["test"]
    install_python_packages(testing)
    install_system_packages()
    if testing:
        os.chdir(ROOT)
        hand_over("-m", "pytest", "--numprocesses=auto", "--maxprocesses=4", *arguments[1:])
    has_display = any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM")))
    if sys.platform == "linux" and not has_display and not arguments:
        say("There is no display, so the demo runs without a window.")
        arguments = ["demo"]
    hand_over(ROOT / "main.py", *arguments)


if __name__ == "__main__":
    main(sys.argv[1:])
