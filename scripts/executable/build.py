"""Builds the app in an environment of its own, checks it, and packs it for download.

    python -m scripts.executable.build cpu|cuda

It needs only the standard library, and for `cpu` NSIS on Windows, or on Linux micromamba, mamba or
conda.
"""

import argparse
import os
import platform
import shutil
import subprocess
import sys
import tarfile
import tomllib
from pathlib import Path

from fissure import __version__
from scripts.executable.installer import make_installer
from scripts.first_start import torch_builds

ROOT = Path(__file__).resolve().parents[2]
SYSTEM = {"win32": "windows", "darwin": "macos"}.get(sys.platform, "linux")
# PyPI's torch has CUDA on Linux and nowhere else, so the other builds come from these.
CONDA_CPU = ("python=3.11", "pip", "pytorch=2.13.*=cpu_mkl*", "torchvision=0.28.*=cpu*")
WINDOWS_CUDA_INDEX = torch_builds.index_of("cu130")
TORCH = torch_builds.PACKAGES


def call(*command: str | Path, **environment: str) -> None:
    if subprocess.call([*map(str, command)], cwd=ROOT, env=os.environ | environment):
        sys.exit(f"This failed: {' '.join(map(str, command))}")


def requirements() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    extras = project["optional-dependencies"]
    return [*project["dependencies"], *extras["cluster"], *extras["executable"]]


def make_environment(kind: str, folder: Path) -> Path:
    """Gives its Python. Nothing else is installed there, so nothing else can get into the app."""
    python = folder / ("Scripts/python.exe" if SYSTEM == "windows" else "bin/python")
    pins = (ROOT / "constraints.txt").read_text("utf-8").splitlines()
    if (SYSTEM, kind) == ("linux", "cpu"):
        pins = [pin for pin in pins if pin.partition("==")[0] not in TORCH]
        if not python.exists():
            channel = ("--override-channels", "--channel", "conda-forge")
            call(conda(), "create", "--yes", "--prefix", folder, *channel, *CONDA_CPU)
    elif not python.exists():
        call(sys.executable, "-m", "venv", folder)
    (constraints := folder / "constraints.txt").write_text("\n".join(pins), "utf-8")
    install = (python, "-m", "pip", "install", "--no-compile", "--constraint", constraints)
    if (SYSTEM, kind) == ("windows", "cuda"):
        call(*install, "--no-deps", "--index-url", WINDOWS_CUDA_INDEX, *TORCH)
    call(*install, *requirements())
    return python


def conda() -> str:
    if found := next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None):
        return found
    sys.exit("The small build takes torch from conda-forge. Install micromamba, and try again.")


def pack(app: Path, kind: str) -> Path:
    machine = platform.machine().lower().replace("amd64", "x86_64")
    name = app.with_name(f"fissure-{__version__}-{SYSTEM}-{machine}-{kind}")
    if SYSTEM == "linux":
        with tarfile.open(archive := Path(f"{name}.tar.gz"), "w:gz", compresslevel=6) as file:
            file.add(app, app.name)
        return archive
    if SYSTEM == "macos":  # zipfile would follow the links that the signature rests on
        call("ditto", "-c", "-k", "--keepParent", app.with_name("Fissure.app"), f"{name}.zip")
        return Path(f"{name}.zip")
    return Path(shutil.make_archive(os.fspath(name), "zip", app.parent, app.name))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kind", choices=("cpu", "cuda"), help="on a Mac, cpu also uses the GPU")
    parser.add_argument("--no-check", action="store_true", help="do not try the app out")
    parser.add_argument("--no-archive", action="store_true", help="leave it as a folder")
    options = parser.parse_args()
    if (SYSTEM, options.kind) == ("macos", "cuda"):
        parser.error("macOS has no CUDA. Build cpu, which uses Apple's GPU.")
    work, dist = ROOT / "build" / options.kind, ROOT / "dist" / options.kind
    python = make_environment(options.kind, work / "environment")
    places = ("--workpath", work, "--distpath", dist)
    # Where conda and the system both have a library, such as OpenSSL, the app needs conda's.
    first = {"LD_LIBRARY_PATH": str(python.parents[1] / "lib")} if SYSTEM == "linux" else {}
    call(python, "-m", "PyInstaller", "--noconfirm", *places, "pyinstaller.spec", **first)
    check: tuple[str | Path, ...] = (python, "-m", "scripts.executable.check", dist)
    # NSIS holds at most 2 GB, which is too little for CUDA.
    if (SYSTEM, options.kind) == ("windows", "cpu") and not options.no_archive:
        check += ("--installer", installer := make_installer(dist / "fissure"))
        print(f"Made {installer}")
    if not options.no_check:
        call(*check)
    print(f"Made {dist if options.no_archive else pack(dist / 'fissure', options.kind)}")


if __name__ == "__main__":
    main()
