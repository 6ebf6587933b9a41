"""Sets Fissure up in .venv, then opens the window, or with `test` runs the tests.

    python bootstrap.py [FILE… | COMMAND…]
    python bootstrap.py test [PYTEST OPTIONS…]

It needs only the standard library, and is quick once everything is in place.
"""

from __future__ import annotations

import hashlib
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

if sys.version_info < (3, 8):  # noqa: UP036  (it could not read the modules below)
    sys.exit("Fissure needs Python 3.11 or later, and this one is version " + sys.version[:3] + ".")

from scripts.first_start import computer, failures, repair, torch_builds

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
ESSENTIAL = ("torch", "PySide6", "msgspec")
STAMP = "installed.txt"  # in the environment: what was installed, or else UNFINISHED
UNFINISHED = "unfinished"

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


def lenient() -> dict[str, str]:
    """On Windows, pip would fail at printing a path with letters that the code page lacks."""
    return {**os.environ, "PYTHONIOENCODING": ":backslashreplace"}


def succeeds(*command: str | Path, quiet: bool = False) -> bool:
    output = subprocess.DEVNULL if quiet else sys.stderr
    try:
        return not subprocess.call(command, cwd=ROOT, env=lenient(), stdout=output, stderr=output)
    except OSError:
        return False


def stop_if(fault: str) -> None:
    if fault:
        sys.exit(fault)


def pip_install(*arguments: str) -> str:
    """Returns why it failed, or nothing. Only wheels are taken: a user has no compiler."""
    command = [str(PYTHON), *"-m pip install --no-user --only-binary :all:".split(), *arguments]
    complaints = []
    with subprocess.Popen(
        command,
        cwd=ROOT,
        env=lenient(),
        stdout=sys.stderr,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
    ) as pip:
        for line in pip.stderr or ():
            say(line.rstrip())
            complaints.append(line)
    return failures.cause(pip.returncode, "".join(complaints)) if pip.returncode else ""


def site_packages() -> Path | None:
    """None unless the environment's Python starts."""
    code = "import json, sysconfig; print(json.dumps(sysconfig.get_path('purelib')))"
    answer = computer.answer_of(PYTHON, "-I", "-c", code)
    site = Path(json.loads(answer.splitlines()[-1])) if answer else None
    # Without its pyvenv.cfg, that Python would install into the system's own folders.
    return site if site and ENVIRONMENT.resolve() in site.resolve().parents else None


def usable_environment() -> Path:
    """Mends the environment, or makes it anew. Returns its folder of packages."""
    site, python = site_packages(), computer.python_at(PYTHON)
    if site and python and not python.fault:
        broken = repair.forget_broken_packages(site)
        if broken:
            say(f"These were left incomplete, and are installed again: {', '.join(broken)}")
        if "pip" not in broken and succeeds(PYTHON, "-m", "pip", "--version", quiet=True):
            return site
    base = computer.suitable_python()
    if not succeeds(*base, "-c", "import ensurepip, venv", quiet=True):
        version = computer.answer_of(*base, "-c", "import sys; print(sys.version_info.minor)")
        sys.exit(
            f"Python 3.{version} lacks venv. "
            f"On Debian or Ubuntu: sudo apt-get install python3.{version}-venv"
        )
    say(f"Making an environment in {ENVIRONMENT}")
    site = site_packages() if succeeds(*base, "-m", "venv", "--clear", ENVIRONMENT) else None
    if not site:
        sys.exit(
            "That failed. Unless another reason is given above, check that you may write there, "
            "and that Fissure is not running."
        )
    return site


def fetch_torch(build: str, versions: dict[str, str]) -> str:
    """Returns why it failed, or nothing."""
    if build == torch_builds.on_pypi():
        label, source = "", ["--force-reinstall"]  # pip takes any build for this version
    elif torch_builds.is_offered(build, versions["torch"]):
        label = f"+{build}"
        source = ["--index-url", torch_builds.index_of(build), "--retries", "2", "--timeout", "20"]
    else:
        return f"{torch_builds.index_of(build)} does not answer, or does not have it."
    say(f"Installing the {build} build of PyTorch.")
    exact = [f"{name}=={version}{label}" for name, version in versions.items()]
    return pip_install("--no-deps", *source, *exact)


def install_torch(wanted: str, present: str | None, versions: dict[str, str]) -> bool:
    """Says whether it did. Otherwise the build that is there stays, or PyPI's is taken later."""
    if not present and wanted == torch_builds.on_pypi():
        return False
    fault = fetch_torch(wanted, versions)
    if not fault:
        return True
    if not present and failures.is_local(fault):  # another build would fail too
        sys.exit(fault)
    say(f"The {wanted} build of PyTorch could not be installed. {fault}")
    if wanted == torch_builds.CPU:
        say("The usual build is taken instead. It works as well, but is several gigabytes larger.")
    else:
        say("So Fissure will use the CPU, and not the NVIDIA card. Run this again to try anew.")
    return False


def require_space(build: str) -> None:
    stop_if(computer.space_fault(ROOT, gigabytes=3 if build == torch_builds.CPU else 8))


def stamp_text() -> str:
    stamp = ENVIRONMENT / STAMP
    return stamp.read_text("ascii", "replace") if stamp.is_file() else ""


def install_python_packages(for_tests: bool) -> None:
    recipe = [(ROOT / name).read_bytes() for name in ("pyproject.toml", "constraints.txt")]
    current = hashlib.sha256(b"".join([*recipe, os.fsencode(ROOT)])).hexdigest()
    stamp = ENVIRONMENT / STAMP
    installed = stamp_text()
    for_tests = for_tests or installed.endswith(" dev")
    done = f"{current} dev" if for_tests else current
    versions = torch_builds.pins(ROOT / "constraints.txt")

    site = site_packages() if installed == done else None
    present = torch_builds.installed(site, versions) if site else None
    if site and present and all((site / name).is_dir() for name in ESSENTIAL):
        wanted, _ = torch_builds.wanted(present)
        if wanted == present:
            return
        stamp.write_text(UNFINISHED)
        if not install_torch(wanted, present, versions):
            stamp.write_text(done)
            return

    stop_if(computer.system_fault(ENVIRONMENT))
    site = usable_environment()
    stamp.write_text(UNFINISHED)
    stop_if(computer.runtime_fault(PYTHON))
    present = torch_builds.installed(site, versions)
    wanted, remark = torch_builds.wanted(present)
    if remark:
        say(remark)
    if not present:
        require_space(wanted)
    if wanted != present and not install_torch(wanted, present, versions) and not present:
        require_space(torch_builds.on_pypi())
    say("Installing what Fissure needs. The first time, this takes some minutes.")
    stop_if(pip_install("-c", "constraints.txt", "-e", ".[dev]" if for_tests else "."))
    if not succeeds(PYTHON, "-c", "import torch, torchvision"):
        sys.exit(f"PyTorch does not load, as it says above. Delete {ENVIRONMENT}, and try again.")
    stamp.write_text(done)


def missing_system_packages() -> list[str]:
    missing = [package for name, package in QT_LIBRARIES.items() if not computer.can_load(name)]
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
    inside = Path(sys.prefix).resolve() == ENVIRONMENT.resolve()
    if inside and stamp_text() == UNFINISHED:
        sys.exit("Setting Fissure up was not finished. Run: python bootstrap.py")
    if all(map(importlib.util.find_spec, ESSENTIAL)):
        return
    if inside or not site_packages():
        sys.exit("Fissure is not set up yet. Run: python bootstrap.py")
    hand_over(ROOT / "main.py", *sys.argv[1:])


def main(arguments: list[str]) -> NoReturn:
    if arguments in (["-h"], ["--help"]) and stamp_text() in ("", UNFINISHED):
        print(__doc__)  # Fissure's own help would first need the whole download
        sys.exit()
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
    try:
        main(sys.argv[1:])
    except KeyboardInterrupt:
        sys.exit("Stopped. Run this again to go on.")
    except OSError as error:
        sys.exit(f"{error}. Check that you may write to {ROOT}, and that its disk has room.")
