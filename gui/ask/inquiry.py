"""The image that is being asked about, and the engine's answers so far."""

from functools import partial

from PySide6.QtCore import QObject, QTimer, Signal

from fissure.engine.app.window.ask_views import AskedImage, Origin, Settings, TryView
from fissure.engine.core.errors import UserError, first_line
from fissure.engine.jobs.method import Step
from fissure.engine.methods.ask.reply import Reply
from fissure.engine.methods.ask.state import Question
from fissure.engine.worker import Task
from fissure.gui.state.workbench import Workbench

_PATIENCE = 500  # ms for which a try may go on after the sliders have left it
_REST = 250  # ms for which the sliders must rest before the detector sees a try


class Inquiry(QObject):
    """One try is computed at a time, and always the latest, so a moving slider builds no queue."""

    opened = Signal()  # `asked` is another, or none
    tried = Signal()  # `shown`, `wanted`, `verdict` or `kept_as` has changed
    refused = Signal()  # the try that was wanted cannot be had
    replied = Signal(str)
    progressed = Signal(str, float)

    def __init__(self, bench: Workbench, parent: QObject) -> None:
        super().__init__(parent)
        self._bench, self._worker = bench, bench.engine.inspection
        self._tasks: dict[str, Task] = {}
        self._active = False
        self._stale = QTimer(self, singleShot=True, interval=_PATIENCE)
        self._stale.timeout.connect(self._give_up)
        self._rest = QTimer(self, singleShot=True, interval=_REST)
        self._rest.timeout.connect(self._screen)
        self._subject: object = None
        self._runs: set[str] = set()
        self._recording: Task | None = None
        self._detectors: list[str] = []
        self._clear()
        bench.changed.connect(self._follow_project)

    def _clear(self) -> None:
        self._abandon(*self._tasks)
        self.asked: AskedImage | None = None
        self.shown: TryView | None = None
        self.wanted: Settings = {}
        self.verdict: Reply | None = None  # the detector's, on `shown`
        self.kept_as: str | None = None  # the run that holds `shown`
        self.replies: dict[Question, Reply] = {}
        self._keep_next = False

    @property
    def opening(self) -> bool:
        return "open" in self._tasks

    @property
    def behind(self) -> bool:
        """Whether the sliders have moved on from the try that is shown."""
        return self.shown is not None and self.shown.settings != self.wanted

    def _submit(self, name: str, task: Task) -> None:
        def ended() -> None:
            if self._tasks.get(name) is task:
                del self._tasks[name]
                QTimer.singleShot(0, self, self._go_on)  # after `done`, which comes next

        task.ended, self._tasks[name] = ended, task
        self._worker.submit(task)

    def _abandon(self, *names: str) -> None:
        for name in names:
            if task := self._tasks.pop(name, None):
                task.abandon()

    def set_active(self, active: bool) -> None:
        """Nothing is computed for a screen that is out of sight."""
        self._active = active
        if active:
            self._go_on()
        else:
            self._abandon(*(self._tasks.keys() - {"open"}))

    def open(self, origin: Origin) -> None:
        def arrived(asked: AskedImage) -> None:
            self.asked, self.shown = asked, asked.unchanged
            self.opened.emit()

        def failed(error: Exception) -> None:
            self.opened.emit()
            self._bench.fail(partial(self.open, origin), error)

        self._clear()
        self._submit("open", Task(lambda s: s.asking.open(origin), arrived, failed, urgent=True))
        self.opened.emit()

    def want(self, settings: Settings) -> None:
        self.wanted, self._keep_next = settings, False
        self._abandon("verdict")
        self._rest.stop()
        if "try" in self._tasks and not self._stale.isActive():
            self._stale.start()
        self._go_on()
        self.tried.emit()

    def _give_up(self) -> None:
        if task := self._tasks.get("try"):
            task.stop()

    def _go_on(self) -> None:
        """Asks for whatever is wanted and is neither here nor on its way."""
        asked = self.asked
        if not (asked and self._active) or self._bench.activities.locked:
            return
        if self.behind:
            self._try(asked, self.wanted)
        elif self._keep_next:
            self.keep()
        elif self.verdict is None and not self._rest.isActive():
            self._rest.start()
        for question in asked.questions:
            if question not in self.replies and question not in self._tasks:
                self._ask(asked, question)

    def _try(self, asked: AskedImage, settings: Settings) -> None:
        def arrived(shown: TryView) -> None:
            self.shown, self.verdict, self.kept_as = shown, None, None
            self.tried.emit()

        def failed(error: Exception) -> None:
            self.refused.emit()
            self._bench.failed.emit(error)

        if "try" not in self._tasks:
            self._stale.stop()
            task = Task(lambda s: s.asking.change(asked, settings), arrived, failed, urgent=True)
            self._submit("try", task)

    def _ask(self, asked: AskedImage, question: Question) -> None:
        def arrived(reply: Reply) -> None:
            self.replies[question] = reply
            self.replied.emit(question)
            if len(self.replies) == len(asked.questions):
                self._bench.keeper.save()  # the features that have been computed on the way

        def failed(error: Exception) -> None:
            arrived(_failure(error))
            self._bench.failed.emit(error)

        task = Task(lambda s: s.asking.question(asked, question), arrived, failed)
        task.progressed = lambda progress: self.progressed.emit(question, progress.fraction)
        self._submit(question, task)

    def _screen(self) -> None:
        def arrived(verdict: Reply) -> None:
            if self.shown is shown:
                self.verdict = verdict
                self.tried.emit()

        asked, shown = self.asked, self.shown
        ready = self._active and "detector" in self.replies and not self._bench.activities.locked
        if asked and shown and shown.changes and ready and not self.behind:
            task = Task(lambda s: s.asking.screen(asked, shown), arrived, urgent=True)
            task.failed = lambda error: arrived(_failure(error))
            if self.verdict is None and "verdict" not in self._tasks:
                self._submit("verdict", task)

    def keep(self) -> None:
        """Stores the try as a run, as soon as it is the one that the sliders stand at."""
        asked, shown, bench = self.asked, self.shown, self._bench

        def recorded(run: str) -> None:
            if self.shown is shown:
                self.kept_as = run
                self.tried.emit()
            if asked and shown and not bench.activities.locked:  # or it waits to be resumed
                task = Task(lambda s: s.asking.complete(asked, shown, run), ended=stored)
                bench.activities.add(self._worker, "Keeping the try", task, run)
                bench.refresh()

        def stored() -> None:
            bench.keeper.save()
            bench.refresh()

        self._keep_next = self.behind
        busy = self.behind or self._recording in self._worker.tasks
        if asked and shown and not (busy or self.kept_as):
            bench.told.emit("")
            self._recording = Task(lambda s: s.asking.keep(asked, shown), recorded, urgent=True)
            self._worker.submit(self._recording)

    def _follow_project(self) -> None:
        bench, overview = self._bench, self._bench.overview
        if (subject := (overview.path, overview.chosen)) != self._subject:
            self._subject = subject
            self._clear()
            self.opened.emit()
        listed, self._runs = self._runs, {run.info.id for run in overview.runs}
        if self.kept_as in listed - self._runs:  # it has been deleted
            self.kept_as = None
            self.tried.emit()
        finished = (run for run in overview.runs if run.info.complete)
        detectors = [run.info.id for run in finished if bench.step_of(run) == Step.DETECT]
        if detectors != self._detectors:
            self._detectors, self.verdict = detectors, None
            self._abandon("detector", "verdict")
            self.replies.pop("detector", None)
            self.replied.emit("detector")
            self.tried.emit()
        self._go_on()


def _failure(error: Exception) -> Reply:
    reason = str(error) if isinstance(error, UserError) else first_line(error)
    return Reply("This could not be found out.", reason)
