"""The `fissure` command."""

import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

from fissure.cli.arguments import COMMANDS, parser
from fissure.cli.status import Status
from fissure.engine.errors import UserError
from fissure.engine.params import suggestion


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # a console that lacks ε must not end the command
            stream.reconfigure(errors="replace")
    try:
        if arguments and (arguments[0] in COMMANDS or arguments[0].startswith("-")):
            options = parser().parse_args(arguments)
            from fissure.cli.commands import dispatch

            return dispatch(options)
        return _open_window([Path(argument) for argument in arguments])
    except UserError as error:
        print(f"fissure: {error}", file=sys.stderr)
        return Status.BAD_INPUT
    except KeyboardInterrupt:
        print("fissure: Stopped. What was done is kept; `fissure resume` goes on.", file=sys.stderr)
        return Status.INTERRUPTED
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        sys.stdout = None  # or Python complains again as it exits
        return Status.DONE
    except Exception:
        traceback.print_exc()
        print("fissure: This is a fault in Fissure. Please report the above.", file=sys.stderr)
        return Status.INTERNAL_ERROR


def _open_window(files: list[Path]) -> int:
    for file in files:
        if not file.exists():
            raise UserError(
                f"{file} is neither a command nor a file.", suggestion(str(file), list(COMMANDS))
            )
    from fissure.gui.launch import launch

    return launch(files)
