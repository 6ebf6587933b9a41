"""The four threads behind the window. Nothing else in the engine knows of Qt."""

from __future__ import annotations

import gc
import logging
import queue
import threading
import time
from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import import_module
from typing import TYPE_CHECKING, Any

from PySide6.QtCore import QObject, QThread, Signal

from fissure.engine.core.errors import UserError
from fissure.engine.core.progress import Progress, finish
from fissure.engine.core.windows import IS_WINDOWS

if TYPE_CHECKING:
    from fissure.engine.app.window.services import Services

ServiceCall = Callable[["Services"], Any]

_PROGRESS_GAP = 0.1  # seconds
_LINGER = 0.15  # seconds: while a slider moves, its next urgent task is about to come
_STACK_BYTES = 2**24  # macOS gives threads too little for importing torch
_log = logging.getLogger(__name__)


class _TaskStopped(Exception):
    pass


@dataclass(eq=False)
class Task:
    """`call` runs on a worker and may return a generator. The rest run on the GUI thread."""

    call: ServiceCall
    done: Callable[[Any], None] | None = None
    failed: Callable[[Exception], None] | None = None
    progressed: Callable[[Progress], None] | None = None
    ended: Callable[[], None] | None = None  # however it ended, and before `done` or `failed`
    urgent: bool = False  # it goes ahead of the others, even between two steps of the one in hand
    stop_requested: threading.Event = field(default_factory=threading.Event)

    def stop(self) -> None:
        self.stop_requested.set()

    def abandon(self) -> None:
        """Stop it, and hear no more of it."""
        self.stop()
        self.done = self.progressed = None
        self.failed = lambda _: None


class WorkerThread(QThread):
    """Does its tasks one at a time: the urgent ones first, and otherwise in order."""

    unhandled = Signal(object)  # an exception from a task that has no `failed`
    _reported = Signal(object, str, object)

    def __init__(self, name: str, services: Callable[[], Services], parent: QObject) -> None:
        super().__init__(parent)
        self.setObjectName(name)
        self.setStackSize(_STACK_BYTES)
        self._services = services
        self._queue: queue.SimpleQueue[Task | None] = queue.SimpleQueue()
        self._urgent: queue.SimpleQueue[Task] = queue.SimpleQueue()
        self._latest: dict[str, Task] = {}
        self.tasks: list[Task] = []  # running and waiting
        self._reported.connect(self._deliver)

    def submit(self, task: Task, supersedes: str | None = None) -> Task:
        """Any earlier task with the same `supersedes` is abandoned."""
        if supersedes:
            if earlier := self._latest.get(supersedes):
                earlier.abandon()
            self._latest[supersedes] = task
        self.tasks.append(task)
        if task.urgent:
            self._urgent.put(task)
        self._queue.put(task)  # an urgent one too, to wake the thread
        return task

    def stop_all(self) -> None:
        for task in self.tasks:
            task.stop()

    def shut_down(self) -> None:
        self.stop_all()
        self._queue.put(None)
        self.wait()

    def run(self) -> None:
        while task := self._queue.get():
            self._do_urgent()
            if not task.urgent:
                self._do(task)

    def _do_urgent(self) -> None:
        with suppress(queue.Empty):
            task = self._urgent.get_nowait()
            while True:
                self._do(task)
                task = self._urgent.get(timeout=_LINGER)

    def _do(self, task: Task) -> None:
        try:
            self._reported.emit(task, "done", self._perform(task))
        except _TaskStopped:
            self._reported.emit(task, "stopped", None)
        except BaseException as error:  # users' model code may even call sys.exit
            if not isinstance(error, UserError):
                _log.exception("A task on the %s thread failed", self.objectName())
            self._reported.emit(task, "failed", error)

    def _perform(self, task: Task) -> object:
        reported = 0.0

        def watch(progress: Progress) -> None:
            nonlocal reported
            if not task.urgent:
                self._do_urgent()
            if task.stop_requested.is_set():
                raise _TaskStopped
            if progress.refreshed or time.monotonic() - reported > _PROGRESS_GAP:
                reported = time.monotonic()
                self._reported.emit(task, "progressed", progress)

        if task.stop_requested.is_set():
            raise _TaskStopped
        answer = task.call(self._services())
        return finish(answer, watch) if isinstance(answer, Generator) else answer

    def _deliver(self, task: Task, event: str, payload: Any) -> None:
        if event == "progressed":
            if task.progressed:
                task.progressed(payload)
            return
        self.tasks.remove(task)
        if task.ended:
            task.ended()
        if event == "done" and task.done:
            task.done(payload)
        elif event == "failed":
            (task.failed or self.unhandled.emit)(payload)


def _load_font_library() -> None:
    """It asks for Python's lock while it holds the lock of Windows' loader.

    That would deadlock with any thread that holds the first and wants the second, as the window's
    does, so it is loaded before there is another thread.
    """
    with suppress(Exception):  # such as from a user's faulty matplotlibrc, which a report will name
        import_module("matplotlib.ft2font")


class Engine(QObject):
    """`jobs` runs methods and imports, and `inspection` answers the inspector.

    `files` serves the project, and `saving` brings its file up to date.
    """

    def __init__(self, parent: QObject | None = None) -> None:
        super().__init__(parent)
        self._services: Services | None = None
        self._loading = threading.Lock()
        names = ("jobs", "files", "inspection", "saving")
        self.workers = [WorkerThread(name, self._loaded, self) for name in names]
        self.jobs, self.files, self.inspection, self.saving = self.workers
        if IS_WINDOWS:
            _load_font_library()
        for worker in self.workers:
            worker.start()

    @property
    def idle(self) -> bool:
        return not any(worker.tasks for worker in self.workers)

    def _loaded(self) -> Services:
        with self._loading:
            if self._services is None:
                # Not at start-up: this imports torch, which takes seconds.
                from fissure.engine.app.window.services import Services

                self._services = Services()
                gc.freeze()  # or every collection would walk through all of torch
            return self._services

    def when_stopped(self, then: Callable[[], None]) -> None:
        """Stop all computing, and call `then` once it has ended and kept what it had done."""
        self.jobs.stop_all()
        self.inspection.stop_all()
        self.saving.stop_all()

        def after(worker: WorkerThread, action: Callable[[], None]) -> None:
            worker.submit(Task(lambda _: None, ended=action))

        after(self.jobs, lambda: after(self.inspection, lambda: after(self.saving, then)))

    def shut_down(self) -> None:
        for worker in self.workers:
            worker.shut_down()
        if self._services:
            self._services.session.release()
            self._services.session.compute_on("")
