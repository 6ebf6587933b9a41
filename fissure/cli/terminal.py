"""Progress on standard error, and Ctrl-C as an orderly stop."""

import errno
import io
import os
import signal
import threading
from pathlib import Path
from typing import TextIO, TypeVar

from tqdm import tqdm

from fissure.engine.core import windows
from fissure.engine.core.progress import Progress, Work, finish

T = TypeVar("T")
_BAR = "{desc}: {percentage:3.0f}% |{bar:20}|"
tqdm.set_lock(threading.RLock())  # its default lock is shared between processes, which we lack


def prepare(stream: TextIO | None) -> None:
    """A console that lacks ε must not end the command."""
    if isinstance(stream, io.TextIOWrapper):
        # Windows gives a pipe or a file a code page, in which most names turn into ???.
        widen = windows.IS_WINDOWS and not os.environ.get("PYTHONIOENCODING")
        stream.reconfigure(encoding="utf-8" if widen else None, errors="replace")


def write(stream: TextIO, text: str) -> None:
    """A reader that has seen enough, such as `head`, changes neither the work nor the status."""
    try:
        stream.write(text)
        stream.flush()
    except OSError as error:
        # EINVAL is how Windows tells of a closed pipe.
        if not isinstance(error, BrokenPipeError) and error.errno != errno.EINVAL:
            raise
        with Path(os.devnull).open("wb") as nowhere:  # or Python complains again as it exits
            os.dup2(nowhere.fileno(), stream.fileno())


def watch(work: Work[T], title: str) -> T:
    """Drives `work`. Ctrl-C takes effect at its next yield, so nothing is cut off halfway."""
    interrupted = threading.Event()

    def interrupt(*_: object) -> None:
        if interrupted.is_set():  # a second Ctrl-C does not wait
            raise KeyboardInterrupt
        interrupted.set()

    def show(progress: Progress) -> None:
        if interrupted.is_set():
            raise KeyboardInterrupt
        bar.set_description_str(progress.note or title, refresh=False)
        bar.update(progress.fraction - bar.n)

    on_main_thread = threading.current_thread() is threading.main_thread()
    previous = signal.signal(signal.SIGINT, interrupt) if on_main_thread else None
    try:
        # With disable=None it draws only on a terminal, and a log file stays clean.
        with tqdm(
            total=1, bar_format=_BAR, leave=False, disable=None, delay=0.2, miniters=0
        ) as bar:
            outcome = finish(work, show)
        if interrupted.is_set():  # after its last yield: the rest of the command must not go on
            raise KeyboardInterrupt
        return outcome
    finally:
        if previous is not None:
            signal.signal(signal.SIGINT, previous)
