"""Where the links in fissure/ are not real (Windows), the sub-packages are at the top level."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]


def pre_safe_import_module(api):
    if not (ROOT / "fissure" / "engine").is_dir():
        api.append_package_path(str(ROOT))
