"""The commands and their flags. These names are a contract."""

import argparse
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NoReturn, get_args

from fissure.engine.core.errors import UserError
from fissure.engine.core.version import VERSION
from fissure.engine.data.bit_depth import DEPTHS
from fissure.engine.data.info import Role
from fissure.engine.data.shapes import Filter
from fissure.engine.jobs.params import parse_framing, parse_number, parse_size
from fissure.engine.models.pipelines import PIPELINES

COMMANDS = {
    "demo": "audit the bundled model without a window",
    "methods": "list every method with its parameters",
    "check": "say what was understood of a model and its images, and score them",
    "run": "run one method",
    "audit": "audit a model, and exit with its verdict",
    "reproduce": "run a paper's experiments, and set our figures beside the published ones",
    "apply": "run the steps of a plan",
    "save-plan": "save the runs of a project as a plan",
    "resume": "finish runs that were stopped",
    "show": "list the runs of a project",
    "edits": "correct labels or exclude images for later runs, and list what has been edited",
    "rescue": "save what is sound of a damaged project in a new one",
    "report": "write a report on some runs, as HTML or PDF",
    "export": "write a run's images, model, tables or plots to files",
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


def _parsed(parse: Callable[[str], object], text: str) -> object:
    try:
        return parse(text)
    except UserError as error:
        raise argparse.ArgumentTypeError(f"{error.cause} {error.fix}".rstrip(".")) from None


def _share(text: str) -> float:
    if (share := parse_number(text)) is None or not 0 < share < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a share between 0 and 1, such as 0.7")
    return share


def _add_trust_flags(command: argparse._ActionsContainer) -> None:
    command.add_argument(
        "--trust-code", action="store_true", help="let a model that is a program run"
    )


def _add_common_flags(command: argparse.ArgumentParser) -> None:
    group = command.add_argument_group("common options")
    group.add_argument(
        "--limit",
        type=_whole(1),
        metavar="N",
        help="the first N evaluation images; an audit draws them at random",
    )
    group.add_argument("--sample", type=_whole(1), metavar="N", help="N images, drawn at random")
    group.add_argument("--seed", type=_whole(0), default=0, help="of all randomness (default 0)")
    group.add_argument("--device", help="cpu, cuda, cuda:N or mps (default: the best there is)")
    group.add_argument("--threads", type=_whole(1), metavar="N", help="CPU threads to use")
    group.add_argument(
        "--cluster", metavar="ADDRESS", help="a Dask scheduler; or local, for a worker on each GPU"
    )
    group.add_argument("--json", action="store_true", help="print one JSON object")


def _add_subject_flags(command: argparse.ArgumentParser, *, required: bool) -> None:
    command.add_argument(
        "--model", required=required, metavar="M", help="a model file, run:ID or project:ID"
    )
    command.add_argument(
        "--data", required=required, type=Path, metavar="D", help="evaluation images"
    )
    command.add_argument(
        "--bit-depth",
        type=int,
        choices=DEPTHS,
        metavar="BITS",
        help="how many bits of 16-bit images are in use, 8 to 16 (inferred if not given)",
    )
    group = command.add_argument_group("model options (detected if not given)")
    group.add_argument("--arch", help="the architecture of a file that holds only weights")
    group.add_argument("--scale", type=int, choices=(1, 255), help="the top of the pixel range")
    group.add_argument("--mean", type=_numbers, help="subtracted from each channel, as 0.5,0.5,0.5")
    group.add_argument("--std", type=_numbers, help="by which each channel is then divided")
    group.add_argument("--channels", choices=("rgb", "bgr"), help="the order of the channels")
    group.add_argument(
        "--classes", dest="class_list", type=Path, metavar="FILE", help="a name for each output"
    )
    group.add_argument("--layout", choices=("nchw", "nhwc"), help="of a program's input")
    group.add_argument(
        "--output",
        choices=("logits", "probabilities", "log-probabilities"),
        help="what the model's numbers are",
    )
    group.add_argument("--head", metavar="NAME", help="which of several outputs holds the scores")
    group.add_argument(
        "--resize",
        dest="framing",
        type=partial(_parsed, parse_framing),
        metavar="HOW",
        help="for images of another size: stretch, crop (keeps 0.875), crop:SHARE, "
        "pad or pad-right (with black), or such as pad:128 or pad:124,116,104",
    )
    group.add_argument("--filter", choices=get_args(Filter), help="that resizes images")
    group.add_argument(
        "--size",
        type=partial(_parsed, parse_size),
        metavar="WxH",
        help="of the input, for a model that takes any: 224, or such as 192x48",
    )
    group.add_argument(
        "--preset",
        choices=PIPELINES,
        metavar="MAKER",
        help=f"scale and resize as this tool does: {', '.join(PIPELINES)}",
    )
    _add_trust_flags(group)


def _add_job_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--project", required=True, type=Path, metavar="P.h5", help="made if missing"
    )
    _add_subject_flags(command, required=False)
    command.add_argument("--train-data", type=Path, metavar="T", help="training images")
    command.add_argument(
        "--split", type=_share, metavar="SHARE", help="take this share of --data for training"
    )
    command.add_argument(
        "--set", type=_setting, action="append", default=[], metavar="KEY=VALUE", help="a parameter"
    )
    command.add_argument("--report", type=Path, metavar="R", help="write a .html or .pdf report")
    _add_signing_flags(command)


def _add_signing_flags(command: argparse.ArgumentParser) -> None:
    group = command.add_argument_group("for the report (default: as in the project's last report)")
    group.add_argument("--purpose", metavar="TEXT", help="what the model is to be used for")
    group.add_argument("--author", metavar="NAME", help="who signs")
    group.add_argument("--signed", metavar="DATE", help="the date of signing: YYYY-MM-DD, or today")


def _add_edit_flags(command: argparse.ArgumentParser) -> None:
    command.epilog = "An IMAGE is its number (the column source), or its file's name."
    command.add_argument(
        "--correct",
        action="append",
        nargs=2,
        default=[],
        metavar=("IMAGE", "CLASS"),
        help="give an image its right label",
    )
    for flag, help in (
        ("--exclude", "leave images out"),
        ("--keep", "record that images are right as they were imported"),
        ("--undo", "take back the edits to these images"),
    ):
        command.add_argument(
            flag, action="extend", nargs="+", default=[], metavar="IMAGE", help=help
        )
    command.add_argument("--undo-all", action="store_true", help="first take back every edit")
    command.add_argument("--to", type=Path, metavar="FILE", help="write the labels as a .csv table")
    command.add_argument(
        "--run", metavar="RUN", help="edit the images of this run (default: the project's first)"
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
    commands["demo"].add_argument(
        "--photos",
        action="store_true",
        help="the model that inspects gears, not the one for digits",
    )
    _add_subject_flags(commands["check"], required=True)
    commands["check"].add_argument(
        "--readings", action="store_true", help="also score the rival readings of each guess"
    )
    commands["run"].add_argument("method", metavar="METHOD", help="see `fissure methods`")
    commands["run"].add_argument(
        "--inputs",
        action="extend",
        nargs="+",
        default=[],
        metavar="RUN",
        help="take a run's images",
    )
    commands["run"].add_argument(
        "--seeds",
        choices=get_args(Role),
        default="evaluation",
        help="the imported images to start from (default: evaluation)",
    )
    commands["run"].add_argument(
        "--against",
        action="append",
        default=[],
        metavar="M",
        help="a further model: a file, run:ID or project:ID",
    )
    commands["reproduce"].add_argument(
        "paper", metavar="PAPER", help="kuk, kuk-follow-up, peacepact, robot or mmutant"
    )
    commands["apply"].add_argument("plan", type=Path, metavar="PLAN", help="a .toml file")
    for name in ("run", "audit", "reproduce", "apply"):
        _add_job_flags(commands[name])
    for name in ("save-plan", "resume", "show", "edits", "rescue", "report", "export"):
        commands[name].add_argument("project", type=Path, metavar="P.h5")
    commands["resume"].add_argument("run", nargs="?", metavar="RUN", help="default: all unfinished")
    _add_trust_flags(commands["resume"])
    for name in ("report", "save-plan"):
        commands[name].add_argument(
            "runs", nargs="*", metavar="RUN", help="default: all that are not a part of another"
        )
    commands["show"].add_argument(
        "--verify", action="store_true", help="first check every byte against its checksum"
    )
    _add_edit_flags(commands["edits"])
    commands["rescue"].add_argument(
        "--to", required=True, type=Path, metavar="NEW.h5", help="a file that does not exist yet"
    )
    commands["save-plan"].add_argument(
        "--to", required=True, type=Path, metavar="FILE", help="a .toml file"
    )
    commands["report"].add_argument(
        "--to", required=True, type=Path, metavar="FILE", help="a .html or .pdf file"
    )
    _add_signing_flags(commands["report"])
    commands["export"].add_argument("run", metavar="RUN")
    commands["export"].add_argument(
        "--to",
        required=True,
        type=Path,
        metavar="X",
        help="a .npz or .csv file, or a folder; for a model, a .onnx or .safetensors file; for a "
        "chart, a .png, .svg or .csv file",
    )
    commands["export"].add_argument(
        "--chart",
        metavar="WHICH",
        help="a table or plot, by its number or a part of its title; or all, into a folder",
    )
    for command in commands.values():
        _add_common_flags(command)
    return top
