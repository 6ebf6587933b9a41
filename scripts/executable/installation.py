"""Tries the Windows installer and its uninstaller, without their windows."""

import os
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from scripts.executable.app import PATIENCE, expect

_ENTRY = r"HKCU\Software\Microsoft\Windows\CurrentVersion\Uninstall\Fissure"


def _traces() -> tuple[bool, bool]:
    """Whether Fissure is in the Start menu, and in the list of installed apps."""
    menu = Path(os.environ["APPDATA"], "Microsoft/Windows/Start Menu/Programs")
    listed = subprocess.run(["reg", "query", _ENTRY], capture_output=True).returncode == 0
    return (menu / "Fissure.lnk").is_file(), listed


@contextmanager
def installed_by(installer: Path, folder: Path) -> Iterator[None]:
    expect(not any(_traces()), "Fissure is installed here, and this check would replace it.")
    # NSIS wants the folder last and without quotes, whatever it holds.
    status = subprocess.call(f'"{installer.resolve()}" /S /D={folder}', timeout=PATIENCE)
    expect(status == 0, f"The installer ended with {status}.")
    projects = {folder / "mine.h5", folder / "_internal" / "astray.h5"}
    try:
        expect(all(_traces()), "It is not in the Start menu, or not in the list of apps.")
        for project in projects:
            project.write_bytes(b"the user's work")
        yield
    finally:
        subprocess.run([folder / "uninstall.exe", "/S"], check=True, timeout=PATIENCE)
        deadline = time.monotonic() + PATIENCE
        while any(_traces()):  # it hands over to a copy of itself, which removes these last
            expect(time.monotonic() < deadline, "The uninstaller did not finish.")
            time.sleep(2)
    left = {path for path in folder.rglob("*") if path.is_file()}
    expect(projects <= left, "The uninstaller removed a project.")
    expect(left == projects, f"The uninstaller left {sorted(left - projects)[:5]}.")
    print("installer: passed", flush=True)
