"""Finds what a stopped or damaged installation has left, which pip would take for installed."""

from __future__ import annotations

import csv
import shutil
from pathlib import Path


def _is_whole(record: Path) -> bool:
    if not (record / "INSTALLER").is_file() or not (record / "RECORD").is_file():
        return False
    rows = csv.reader((record / "RECORD").read_text("utf-8", "replace").splitlines())
    names = [row[0] for row in rows if row and not row[0].endswith(".pyc")]
    return bool(names) and all((record.parent / name).exists() for name in names)


def forget_broken_packages(site: Path) -> list[str]:
    """Remove their records, so that pip installs them again. Return their names."""
    for aside in site.glob("~*"):  # pip's name for a package that it was replacing
        shutil.rmtree(aside, ignore_errors=True)
    broken = [record for record in sorted(site.glob("*.dist-info")) if not _is_whole(record)]
    for record in broken:
        shutil.rmtree(record)
    return [record.name.partition("-")[0] for record in broken]
