"""Real processes, forked from one that has imported torch and does nothing else."""

import gc
import io
import multiprocessing
import signal
import traceback
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from importlib import import_module
from typing import Any

import psutil

from fissure import cli
from fissure.engine.importers.registry import FORMATS

_PATIENCE = 600  # seconds
_ALWAYS = ("fissure.cli.commands", "fissure.engine.app.window.services", "torch._dynamo")
_FOR_SOME_METHODS = ("scipy.stats", "sklearn.linear_model", "sklearn.metrics", "sklearn.neighbors")


class Fault(Exception):
    """A child raised, died or hung."""


def import_for_children(*, everything: bool) -> None:
    readers = tuple(kind.module for kind in FORMATS)
    for name in _ALWAYS + readers + _FOR_SOME_METHODS * everything:
        import_module(name)
    parser = cli.parser()  # building it would be a third of the time of a short command
    cli.parser = lambda: parser
    gc.freeze()  # or each child's collector would copy the whole heap


class Child:
    def __init__(self, call: Callable[..., Any], *arguments: object) -> None:
        self._answers, answer = multiprocessing.get_context("fork").Pipe(duplex=False)

        def work() -> None:
            signal.signal(signal.SIGINT, signal.default_int_handler)  # even in a background job
            try:
                answer.send((True, call(*arguments)))
            except BaseException:
                answer.send((False, traceback.format_exc()))

        self._process = multiprocessing.get_context("fork").Process(target=work)
        self._process.start()
        answer.close()
        self.facts = psutil.Process(self._process.pid)

    def ends_within(self, seconds: float) -> bool:
        return self._answers.poll(seconds)

    def cpu_seconds(self) -> float:
        return sum(self.facts.cpu_times()[:2])

    def kill(self) -> bool:
        """Whether it was still at work."""
        self._process.kill()
        self._process.join()
        try:
            self._answers.recv()
        except EOFError:
            return True
        return False

    def answer(self, patience: float = _PATIENCE) -> Any:
        if not self.ends_within(patience):
            self.kill()
            raise Fault(f"It hung for {patience:.0f} s.")
        try:
            went_well, answer = self._answers.recv()
        except EOFError:
            self._process.join()
            raise Fault(f"It died with status {self._process.exitcode}.") from None
        self._process.join()
        if not went_well:
            raise Fault(answer)
        return answer


def apart(call: Callable[..., Any], *arguments: object) -> Any:
    return Child(call, *arguments).answer()


def command(*arguments: object) -> tuple[int, str]:
    """`fissure …` in this process: its status, and what it said on standard error."""
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()) as said:
        return cli.main([str(argument) for argument in arguments]), said.getvalue()
