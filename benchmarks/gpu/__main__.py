"""Checks a GPU against the CPU, and then times Fissure there beside its fastest peer.

It ends within ten minutes, and needs no Qt, network or data beyond the repository. Each row is
written as soon as it is known. One that fails, or outruns its share of the time, says so.
"""

import _thread
import argparse
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from benchmarks.gpu import agreement
from benchmarks.gpu.subjects import MODELS, Subject
from benchmarks.publishing import machine, publish
from benchmarks.speed import attacks, rivals
from benchmarks.speed.dropout import dropout
from benchmarks.speed.mutants import screening
from benchmarks.speed.timing import HEADER, Row
from benchmarks.speed.training import training
from fissure.engine.core.devices import choose_device, device_fault, keep_freed_memory
from fissure.engine.core.errors import first_line
from fissure.engine.core.precision import precision_restored

_SECONDS = 570  # which leaves time to start and to end
_OVERDRAFT = 2  # a contest may take so many times its share of the time that is left


@dataclass(frozen=True)
class Remark:
    """A row without times."""

    work: str
    model: str
    check: str
    equal: bool

    def line(self) -> str:
        return f"| {self.work} | {self.model} | | | | | | {self.check.replace('|', '/')} |"


def _agreement(subject: Subject, _: int) -> Iterator[Remark]:
    text, agrees = agreement.of_one_model(subject)
    yield Remark("Agreement with the CPU", subject.model.title, text, agrees)


def _every_method(subject: Subject, _: int) -> Iterator[Remark]:
    text, agrees = agreement.of_every_method(subject.device)
    yield Remark("Every method against the CPU", subject.model.title, text, agrees)


def _pgd(subject: Subject, rounds: int) -> Iterable[Row]:
    return attacks.pgd(subject.arena, rounds, subject.epsilon)


def _dropout(subject: Subject, rounds: int) -> Iterable[Row]:
    chance = 0.3 / len(subject.arena.images) ** 0.5  # three standard errors, at most, of 50 passes
    return dropout(subject.arena, rounds, "dense", 0.5, max(chance, 0.02))


def _mutants(subject: Subject, rounds: int) -> Iterable[Row]:
    return screening(subject.arena, rounds, subject.model.mutation_rate, 2 if subject.tiny else 20)


def _training(subject: Subject, rounds: int) -> Iterable[Row]:
    size = min(subject.arena.batch_sizes[0], 128)
    return training(subject.arena, rounds, size, 2 if subject.tiny else 4)


def _worst_case(subject: Subject, rounds: int) -> Iterable[Row]:
    arena = subject.arena.head(subject.scaled(subject.model.ensemble_images))
    return (replace(row, goal=20) for row in attacks.worst_case(arena, rounds, subject.epsilon))


# Each with its share of the time. The longest is last, where it gets what the others have left.
CONTESTS: dict[str, tuple[Callable[[Subject, int], Iterable[Row | Remark]], float]] = {
    "agreement": (_agreement, 2),
    "methods": (_every_method, 8),
    "pgd": (_pgd, 3),
    "dropout": (_dropout, 1),
    "mutants": (_mutants, 1),
    "training": (_training, 1),
    "worst-case": (_worst_case, 6),
}


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """Interrupts as Ctrl+C does, which works on Windows too."""
    expired = threading.Event()

    def expire() -> None:
        expired.set()
        _thread.interrupt_main()

    timer = threading.Timer(seconds, expire)
    timer.start()
    try:
        yield
    except KeyboardInterrupt:
        if not expired.is_set():
            raise
        raise TimeoutError(f"it did not end within {seconds:.0f} s") from None
    finally:
        timer.cancel()


def _rows(
    entries: list[tuple[str, Subject]], rounds: int, seconds: float
) -> Iterator[Row | Remark]:
    end, weights = time.monotonic() + seconds, [CONTESTS[work][1] for work, _ in entries]
    for number, (work, subject) in enumerate(entries):
        own = weights[number] / sum(weights[number:])
        share = min(_OVERDRAFT * own, (1 + own) / 2)  # the later ones keep half of theirs
        print(f"{work}, {subject.model.title}: ", end="", file=sys.stderr, flush=True)
        try:
            # Fissure turns TF32 off, and the rivals must not be left without it.
            with _time_limit(max(share * (end - time.monotonic()), 0.1)), precision_restored():
                found = list(CONTESTS[work][0](subject, rounds))
        except Exception as error:
            if not isinstance(error, TimeoutError):
                traceback.print_exc()
            found = [Remark(work, subject.model.title, f"no result: {first_line(error)}", False)]
        yield from found


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--work", nargs="+", choices=CONTESTS, default=list(CONTESTS))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--device", help="cpu or pretend rehearse it without a GPU")
    parser.add_argument("--share", type=float, default=1, help="of the images, for a small card")
    parser.add_argument("--tiny", action="store_true", help="only show that it runs")
    parser.add_argument("--seconds", type=float, default=_SECONDS)
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / ".cache" / "gpu.md")
    parser.add_argument("--write", action="store_true", help="put the table in the manual")
    chosen = parser.parse_args()
    if chosen.write and (chosen.tiny or chosen.device in ("cpu", "pretend")):
        parser.error("a rehearsal's figures do not go into the manual")
    return chosen


def _device(name: str | None, stack: ExitStack) -> torch.device:
    if name == "pretend":
        from tests.pretend_gpu import PretendGpu

        return stack.enter_context(PretendGpu()).device
    device = choose_device(name)
    if device.type == "cpu" and name != "cpu":
        sys.exit("PyTorch sees no GPU here.")
    if fault := device_fault(device):
        sys.exit(f"The GPU cannot be used, because {fault}.")
    return device


def main() -> int:
    chosen, lines, sound = _arguments(), [], True
    sys.stdout.reconfigure(errors="replace")  # for a Windows console
    chosen.out.parent.mkdir(parents=True, exist_ok=True)
    keep_freed_memory()  # for the rivals too
    with ExitStack() as stack:
        device = _device(chosen.device, stack)
        file = stack.enter_context(chosen.out.open("w", encoding="utf-8"))

        def write(line: str) -> None:
            lines.append(line)
            print(line, file=file, flush=True)
            print(line, flush=True)

        subjects = {n: Subject(MODELS[n], device, chosen.share, chosen.tiny) for n in chosen.models}
        entries = [
            (work, subject)
            for work in CONTESTS
            for name, subject in subjects.items()
            if work in chosen.work and (work != "methods" or (name == "lenet5" and not chosen.tiny))
        ]
        rounds = 1 if chosen.tiny else 2
        write(f"{machine(device)}; the best of {rounds} rounds (`worst-case`, mutants: one).")
        write(f"Not installed: {', '.join(rivals.MISSING)}.\n" if rivals.MISSING else "")
        write(HEADER)
        for row in _rows(entries, rounds, chosen.seconds):
            write(row.line())
            sound &= row.equal
    if chosen.write:
        publish("performance.md", f"speed on {device.type}", "\n".join(lines))
    return int(not sound)


if __name__ == "__main__":
    sys.exit(main())
