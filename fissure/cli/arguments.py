"""The commands and their flags. These names are a contract."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from fissure.engine.errors import UserError
from fissure.engine.version import VERSION

COMMANDS = {
    "demo": "audit the bundled model without a window",
    "methods": "list every method with its parameters",
    "check": "say what was understood of a model and its images, and score them",
    "run": "run one method",
    "audit": "audit a model, and exit with its verdict",
    "resume": "finish runs that were stopped",
    "show": "list the runs of a project",
    "export": "write a run's images and columns to files",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message[0].upper()}{message[1:]}.", f"See `{self.prog} --help`.")


def _whole(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) < 2**63:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of {least} or more")
        return int(text)

    return parse


def _numbers(text: str) -> tuple[float, ...]:
    try:
        numbers = tuple(float(part) for part in text.strip("[]() ").split(","))
        if all(map(math.isfinite, numbers)):
            return numbers
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a list of numbers such as 0.5,0.5,0.5")


def _setting(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form KEY=VALUE")
    return key, value


def _common(command: argparse.ArgumentParser) -> None:
    group = command.add_argument_group("common options")
    group.add_argument("--limit", type=_whole(1), metavar="N", help="the first N evaluation images")
    group.add_argument("--seed", type=_whole(0), default=0, help="of all randomness (default 0)")
    group.add_argument("--device", help="cpu, cuda, cuda:N or mps (default: the best there is)")
    group.add_argument("--threads", type=_whole(1), metavar="N", help="CPU threads to use")
    group.add_argument("--json", action="store_true", help="print one JSON object")


def _subject(command: argparse.ArgumentParser, *, required: bool) -> None:
    command.add_argument("--model", required=required, metavar="M", help="a model file, or run:ID")
    command.add_argument(
        "--data", required=required, type=Path, metavar="D", help="evaluation images"
    )
    group = command.add_argument_group("model options (detected if not given)")
    group.add_argument("--arch", help="the architecture of a file that holds only weights")
    group.add_argument("--scale", type=int, choices=(1, 255), help="the top of the pixel range")
    group.add_argument("--mean", type=_numbers, help="subtracted from each channel, as 0.5,0.5,0.5")
    group.add_argument("--std", type=_numbers, help="by which each channel is then divided")
    group.add_argument("--channels", choices=("rgb", "bgr"), help="the order of the channels")
    group.add_argument(
        "--trust-code", action="store_true", help="let a model that is a program run"
    )


def _job(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--project", required=True, type=Path, metavar="P.h5", help="made if missing"
    )
    _subject(command, required=False)
    command.add_argument("--train-data", type=Path, metavar="T", help="training images")
    command.add_argument(
        "--set", type=_setting, action="append", default=[], metavar="KEY=VALUE", help="a parameter"
    )


def parser() -> argparse.ArgumentParser:
    top = _Parser(
        prog="fissure",
        description="Finds where an image classifier breaks. Without a command, `fissure [FILE…]` "
        "opens the window with any project, model or images given.",
        allow_abbrev=False,
    )
    top.add_argument("--version", action="version", version=f"fissure {VERSION}")
    subparsers = top.add_subparsers(dest="command", required=True, metavar="COMMAND")
    commands = {
        name: subparsers.add_parser(name, help=about, description=about, allow_abbrev=False)
        for name, about in COMMANDS.items()
    }
    commands["demo"].add_argument("--out", type=Path, metavar="DIR", help="the folder to write to")
    _subject(commands["check"], required=True)
    commands["run"].add_argument("method", metavar="METHOD", help="see `fissure methods`")
    commands["run"].add_argument(
        "--inputs",
        action="extend",
        nargs="+",
        default=[],
        metavar="RUN",
        help="take a run's images",
    )
    _job(commands["run"])
    _job(commands["audit"])
    for name in ("resume", "show", "export"):
        commands[name].add_argument("project", type=Path, metavar="P.h5")
    commands["resume"].add_argument("run", nargs="?", metavar="RUN", help="default: all unfinished")
    commands["export"].add_argument("run", metavar="RUN")
    commands["export"].add_argument(
        "--to", required=True, type=Path, metavar="X", help="a .npz or .csv file, or a folder"
    )
    for command in commands.values():
        _common(command)
    return top
