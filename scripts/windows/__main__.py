"""Sets up Wine, and runs the tests or builds the app with Python for Windows.

    python -m scripts.windows test [FOLDER…] [--again] [PYTEST OPTIONS…]
    python -m scripts.windows app [--quick]
    python -m scripts.windows python ARGUMENT…

It needs only the standard library, Debian and micromamba.
"""

import argparse
import sys
from collections import Counter, defaultdict
from pathlib import Path

from scripts.executable.installer import make_installer
from scripts.windows import record
from scripts.windows.wine import ROOT, Wine

_USUAL = ["tests/engine", "tests/cli", "tests/formats"]
_WITH_DASK = ("tests/engine/jobs/cluster", "tests/gui/methods/test_cluster.py")  # it hangs on Wine
# Under Wine, torch crashes where `unflatten` should raise an error. It does without Fissure too.
_CRASHES = (
    "tests/engine/importers/pytorch/test_modules.py::test_the_form_of_the_input_is_found[flat]"
)
_NOTHING_LEFT = 5  # pytest's exit status


def test(wine: Wine, arguments: list[str]) -> None:
    """It can be stopped at any time, and then goes on with the tests that have not passed."""
    options = ["-q", "--tb=short", "--continue-on-collection-errors", "-p", record.__name__]
    options += [f"--ignore={place}" for place in _WITH_DASK]
    options.append(f"--deselect={_CRASHES}")
    places = [] if any(word.startswith("tests") for word in arguments) else _USUAL
    status = wine.python("-m", "pytest", *options, *places, *arguments).returncode
    folders: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for name, outcome in record.outcomes(wine.checkout).items():
        folders[name.partition("::")[0].rpartition("/")[0]][outcome] += 1
    print("So far:")
    for folder, counts in sorted(folders.items()):
        print(f"  {folder}: {', '.join(f'{n} {outcome}' for outcome, n in counts.most_common())}")
    sys.exit(0 if status == _NOTHING_LEFT else status)


def python(wine: Wine, *arguments: str) -> None:
    if status := wine.python(*arguments).returncode:
        sys.exit(status)


def app(wine: Wine, *, quick: bool) -> None:
    """Builds it and its installer. The check then installs, tries and uninstalls it."""
    python(wine, "-m", "PyInstaller", "--noconfirm", "pyinstaller.spec")
    installer = make_installer(wine.checkout / "dist/fissure", quick=quick)
    checks = ("--installer", f"dist/{installer.name}", "--skip", "cluster")  # Dask hangs on Wine
    python(wine, "-m", "scripts.executable.check", "dist", *checks)
    print(f"Made {installer}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", type=Path, default=ROOT / "build/wine", help="for all of it")
    parser.add_argument("command", choices=("test", "app", "python"))
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    if options.command == "app" and options.arguments not in ([], ["--quick"]):
        parser.error("app takes only --quick")
    wine = Wine(options.folder)
    wine.set_up()
    wine.copy_checkout()
    if options.command == "test":
        test(wine, options.arguments)
    elif options.command == "app":
        app(wine, quick=bool(options.arguments))
    else:
        python(wine, *options.arguments)


if __name__ == "__main__":
    main()
