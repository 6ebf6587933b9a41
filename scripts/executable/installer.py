"""Packs the Windows app into one installer, with NSIS. That runs on Linux too."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from fissure import __version__

SCRIPT = Path(__file__).with_name("installer.nsi")
PICTURES = "installer-pictures"  # beside the app; pyinstaller.spec draws them


def _makensis() -> str:
    usual = Path(os.environ.get("PROGRAMFILES(X86)", ""), "NSIS")
    if found := shutil.which("makensis") or shutil.which("makensis", path=usual):
        return found
    sys.exit("The installer is made with NSIS. Install it, and try again.")


def removal(app: Path) -> Iterator[str]:
    """Names each of the app's files, so that whatever else a user keeps in its folder stays."""
    for path in sorted(app.rglob("*"), reverse=True):
        name = "\\".join(path.relative_to(app).parts).replace("$", "$$")
        yield f'{"RMDir" if path.is_dir() else "Delete"} "$INSTDIR\\{name}"'


def make_installer(app: Path, *, quick: bool = False) -> Path:
    installer = app.resolve().with_name(f"fissure-{__version__}-windows-x86_64-setup.exe")
    with tempfile.TemporaryDirectory() as scratch:
        (removing := Path(scratch, "removal.nsh")).write_text("\n".join(removal(app)), "utf-8-sig")
        defines = {
            "APP": app.resolve(),
            "COMPRESSOR": "zlib" if quick else "/SOLID lzma",
            "INSTALLER": installer,
            "KILOBYTES": sum(file.stat().st_size for file in app.rglob("*")) // 1024,
            "LONGEST_NAME": max(len(str(file.relative_to(app))) for file in app.rglob("*")),
            "PICTURES": app.resolve().with_name(PICTURES),
            "REMOVAL": removing,
            "VERSION": __version__,
            "VERSION_NUMBERS": ".".join([*re.findall(r"\d+", __version__), "0", "0", "0"][:4]),
        }
        options = (f"-D{name}={value}" for name, value in defines.items())
        if subprocess.call([_makensis(), "-V2", "-WX", *options, SCRIPT]):
            sys.exit("NSIS could not make the installer.")
    return installer
