"""Runs Fissure and its rivals in turn, checks their results, and prints the table.

It wants an idle machine. Finished rows are kept in benchmarks/.cache until the whole table is
done, so an interrupted run goes on.
"""

import argparse
import dataclasses
import json
import sys
from functools import cache, partial
from pathlib import Path

import torch

from benchmarks.publishing import machine, publish
from benchmarks.speed import attacks, rivals
from benchmarks.speed.arena import GPU_FACTOR, MODELS, arena
from benchmarks.speed.dropout import dropout
from benchmarks.speed.mutants import screening
from benchmarks.speed.timing import HEADER, Row
from fissure.engine.core.devices import choose_device, keep_freed_memory
from fissure.engine.core.precision import precision_restored

CACHE = Path(__file__).parents[1] / ".cache"
_DEEPFOOL = partial(attacks.smallest, method="deepfool", settings={"steps": 50, "overshoot": 0.02})


def _cw(**settings: float) -> partial:
    return partial(attacks.smallest, method="cw", settings={"rounds": 1, **settings})


# The work, the model, the images on a CPU, and the contest. Each ε breaks about half.
CONTESTS = (
    ("pgd", "lenet5", 1024, partial(attacks.pgd, epsilon=0.075)),
    ("pgd", "resnet20", 64, partial(attacks.pgd, epsilon=0.0025)),
    ("pgd", "resnet18", 8, partial(attacks.pgd, epsilon=0.0008)),
    ("deepfool", "lenet5", 128, _DEEPFOOL),
    ("deepfool", "resnet20", 16, _DEEPFOOL),
    ("cw", "lenet5", 128, _cw(constant=1.0, steps=200, learning_rate=0.2)),
    ("cw", "resnet20", 16, _cw(constant=0.1, steps=100, learning_rate=0.005)),
    ("worst-case", "robust-lenet5", 200, partial(attacks.worst_case, epsilon=0.3)),
    ("worst-case", "resnet20", 100, partial(attacks.worst_case, epsilon=1 / 255)),
    ("dropout", "lenet5", 2048, partial(dropout, placement="dense", rate=0.5)),
    ("dropout", "resnet20", 128, partial(dropout, placement="dense", rate=0.5)),
    ("dropout", "lenet5", 2048, partial(dropout, placement="throughout", rate=0.5)),
    ("dropout", "resnet20", 128, partial(dropout, placement="throughout", rate=0.02)),
    ("mutants", "lenet5", 10_000, partial(screening, rate=0.05, candidates=100)),
    ("mutants", "resnet20", 10_000, partial(screening, rate=0.005, candidates=10)),
)


def table(rows: list[Row], device: torch.device, rounds: int) -> str:
    order = list(dict.fromkeys(row.work for row in rows))
    lines = [HEADER, *(row.line() for row in sorted(rows, key=lambda row: order.index(row.work)))]
    absent = f" Not installed: {', '.join(rivals.MISSING)}." * bool(rivals.MISSING)
    return "\n".join(
        [
            *lines,
            "",
            f"{machine(device)}; the best of {rounds} rounds (`worst-case`, mutants: one).{absent}",
        ]
    )


def main() -> int:
    works = list(dict.fromkeys(work for work, *_ in CONTESTS))
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--work", nargs="+", choices=works, default=works)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--write", action="store_true", help="put the table in the manual")
    parser.add_argument("--keep", action="store_true", help="keep the rows for a later --write")
    chosen = parser.parse_args()
    if chosen.write and (len(chosen.work), len(chosen.models)) != (len(works), len(MODELS)):
        parser.error("--write replaces the whole table, so it takes every work and model")
    device, load = choose_device(chosen.device), cache(arena)
    keep_freed_memory()  # for the rivals too
    CACHE.mkdir(exist_ok=True)
    rows, kept, left_out = [], [], []
    # Small models first, so that an interrupted run has the most rows to keep.
    for number, (work, model, count, contest) in sorted(
        enumerate(CONTESTS), key=lambda entry: MODELS.index(entry[1][1])
    ):
        if work not in chosen.work or model not in chosen.models:
            continue
        print(f"{work}, {model}: ", end="", file=sys.stderr, flush=True)
        path = CACHE / f"speed-{device.type}-{number}.json"
        if path.exists():
            print("kept from an earlier run", file=sys.stderr)
        else:
            try:
                wanted, whole = (
                    count * (1 if device.type == "cpu" else GPU_FACTOR),
                    load(model, device),
                )
                subject = whole.head(wanted) if work == "mutants" else whole.right(wanted)
                with precision_restored():  # or the next rivals would be left without TF32
                    found = list(contest(subject, chosen.rounds))
            except (OSError, ModuleNotFoundError) as error:
                print(f"left out ({error})", file=sys.stderr)
                left_out.append(f"{work} on {model}")
                continue
            path.write_text(json.dumps([dataclasses.asdict(row) for row in found]))
        rows += [Row(**row) for row in json.loads(path.read_text())]
        kept.append(path)
    text = table(rows, device, chosen.rounds) + f" Left out: {', '.join(left_out)}." * bool(
        left_out
    )
    print(text)
    if chosen.write:
        publish("performance.md", f"speed on {device.type}", text)
    for path in () if chosen.keep else kept:
        path.unlink()
    return int(not all(row.equal for row in rows))


if __name__ == "__main__":
    sys.exit(main())
