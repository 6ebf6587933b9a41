"""A disk that fills up, and a user whom permissions bind."""

import os
import resource
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_NOBODY = 65534


@contextmanager
def small_disk(folder: Path) -> Iterator[None]:
    """A file system of its own in `folder`, if this user may mount one."""
    folder.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", str(folder)]
    mounted = os.geteuid() == 0 and subprocess.run(mount, capture_output=True).returncode == 0
    try:
        yield
    finally:
        if mounted:
            subprocess.run(["umount", str(folder)], check=True)


@contextmanager
def full(disk: Path, free: int) -> Iterator[None]:
    """Without a small disk, a limit on this process's file sizes stands in."""
    ballast, limits = disk / "ballast", resource.getrlimit(resource.RLIMIT_FSIZE)
    if disk.is_mount():
        ballast.write_bytes(bytes(shutil.disk_usage(disk).free - free))
    else:
        resource.setrlimit(resource.RLIMIT_FSIZE, (free, limits[1]))
    try:
        yield
    finally:
        ballast.unlink(missing_ok=True)
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def become_ordinary(*folders: Path) -> None:
    """No folder is read-only for root, so root hands these to nobody, and goes on as nobody."""
    if os.geteuid() == 0:
        for folder in filter(Path.exists, folders):
            for path in (folder, *folder.rglob("*")):
                os.chown(path, _NOBODY, _NOBODY)
        os.setgid(_NOBODY)
        os.setuid(_NOBODY)
