"""Installs Fissure from a wheel and from a git URL, and tries each outside the checkout.

    python -m scripts.check_installs [wheel | git]… [--only NAME…]

Each gets an environment of its own, which borrows only the dependencies from this one. The git URL
gives the last commit, and the wheel the files as they are.
"""

import argparse
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

from scripts.executable import check
from scripts.executable.app import App, expect

ROOT = Path(__file__).resolve().parents[1]
SOURCES = ("wheel", "git")
NAMES = [name for name in check.NAMES if name not in ("libraries", "window")]  # the app's own


def _wheel(scratch: Path) -> Path:
    command = [sys.executable, "-m", "build", "--outdir", scratch, ROOT]
    built = subprocess.run(command, capture_output=True, text=True)
    expect(built.returncode == 0, built.stdout + built.stderr)
    return next(scratch.glob("*.whl"))


def install(source: str, scratch: Path) -> App:
    folder = scratch / "environment"
    venv.create(folder)
    paths = sysconfig.get_paths("venv", vars={"base": folder, "platbase": folder})
    Path(paths["purelib"], "dependencies.pth").write_text(sysconfig.get_path("purelib"), "utf-8")
    python = App(Path(paths["scripts"], "python"), scratch)
    what = _wheel(scratch) if source == "wheel" else f"git+{ROOT.as_uri()}"
    pip = [python.program, "-I", "-m", "pip", "install", "--quiet", "--no-deps"]
    subprocess.run([*pip, "--ignore-installed", what], check=True, cwd=scratch)
    found = python.run("-c", "import fissure.engine as engine; print(engine.__file__)")
    expect(found.stdout.startswith(str(folder)), f"It runs other code: {found}")
    return App(Path(paths["scripts"], "fissure"), scratch)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sources", nargs="*", metavar="wheel | git", default=SOURCES)
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
    options = parser.parse_args()
    if not set(options.sources) <= set(SOURCES):
        parser.error("It installs from wheel or from git.")
    failed = []
    for source in options.sources:
        print(f"From {source}:", flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            app = install(source, Path(scratch).resolve())
            names = [name for name in NAMES if name in options.only]
            failed += [
                f"{n} ({source})" for n in check.failures(check.Checks(app, app.home), names)
            ]
    if failed:
        sys.exit(f"These checks failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
