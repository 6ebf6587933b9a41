"""The `fissure` command."""

import sys
import traceback
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from fissure.cli.arguments import COMMANDS, parser
from fissure.cli.status import Status
from fissure.cli.terminal import prepare, write
from fissure.engine.core.errors import UserError
from fissure.engine.jobs.params import suggestion

_MAY_BE_EMPTY = ("--purpose", "--author", "--signed")  # which leaves a line to fill in by hand


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    prepare(sys.stdout)
    prepare(sys.stderr)
    try:
        if arguments and (arguments[0] in COMMANDS or arguments[0].startswith("-")):
            _refuse_blanks(arguments)
            options = parser().parse_args(arguments)
            from fissure.cli.commands import dispatch

            return dispatch(options)
        return _open_window([Path(argument) for argument in arguments])
    except UserError as error:
        write(sys.stderr, f"fissure: {error}\n")
        return Status.BAD_INPUT
    except KeyboardInterrupt:
        write(sys.stderr, "fissure: Stopped. What was done is kept; `fissure resume` goes on.\n")
        return Status.INTERRUPTED
    except Exception:
        write(sys.stderr, traceback.format_exc())
        write(sys.stderr, "fissure: This is a fault in Fissure. Please report the above.\n")
        return Status.INTERNAL_ERROR


def _refuse_blanks(arguments: list[str]) -> None:
    """An unset shell variable would otherwise mean this folder, or a default criterion."""
    for before, word in pairwise(arguments):
        name, equals, value = word.removeprefix("--set=").partition("=")
        if before in _MAY_BE_EMPTY or name in _MAY_BE_EMPTY:
            continue
        if not word.strip():
            raise UserError(f"The argument after {before} is empty.", "Give it a value.")
        if equals and not value.strip() and (before == "--set" or word.startswith("--")):
            raise UserError(f"{name} is given no value.", "Give it one, or leave it out.")


def _open_window(files: list[Path]) -> int:
    for file in files:
        if not file.exists():
            raise UserError(
                f"{file} is neither a command nor a file.", suggestion(str(file), list(COMMANDS))
            )
    from fissure.gui.launch import launch

    return launch(files)
