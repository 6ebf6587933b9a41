"""Progress, time left, Stop, the queue, the file's state and the device, each in a fixed place."""

from functools import partial

from PySide6.QtCore import Signal
from PySide6.QtGui import QResizeEvent
from PySide6.QtWidgets import QProgressBar, QStatusBar

from fissure.engine.core.errors import DamagedProject
from fissure.gui.common.theme import GAP
from fissure.gui.common.widgets import (
    Elided,
    Text,
    button,
    holder,
    literal,
    menu_button,
    named,
    restyle,
    row,
)
from fissure.gui.shell.device_button import DeviceButton
from fissure.gui.state.activities import duration_text
from fissure.gui.state.workbench import Workbench

_EARLY_COPY = "Early copy"
_DAMAGE_HELP = "Use another copy, or Check for damage in the File menu to save what is sound."
_BEHIND_HELP = (
    "A copy of the file alone would lack your latest work, which is in a folder beside it."
)
_ROOM_FOR_A_TITLE = 160


class StatusBar(QStatusBar):
    room_changed = Signal()

    def __init__(self, bench: Workbench) -> None:
        super().__init__()
        self._bench = bench
        self.setSizeGripEnabled(False)
        self.text = Elided()
        self._bar = named(QProgressBar(maximum=1000, textVisible=False), "Progress")
        self._bar.setFixedWidth(200)
        self._left = Text("", "muted")
        devices = DeviceButton(bench, self)
        self.device, self.ask_for_cluster = devices.button, devices.ask_for_cluster
        self._left.setMinimumWidth(self.fontMetrics().horizontalAdvance("about 00 min left"))
        self.stop = button(
            "Stop", bench.activities.stop_current, help="Stop, and keep what is done"
        )
        self.queue, self._waiting = menu_button("", "quiet")
        self._waiting.aboutToShow.connect(self._list_waiting)
        self.file_state = Text("", "muted")
        self._controls = (
            self.queue,
            self._bar,
            self._left,
            self.stop,
            self.file_state,
            self.device,
        )
        self.news = row()  # the banner's place, for one line
        layout = row(self.news, self.text, *self._controls, grow=self.text)
        layout.setContentsMargins(GAP, 0, GAP, 0)
        content = holder(layout)
        content.setMinimumHeight(self.stop.sizeHint().height() + 2)
        self.addWidget(content, 1)
        bench.changed.connect(self._update)
        bench.activities.progressed.connect(self._update)
        bench.keeper.changed.connect(self._update)
        self._update()

    @property
    def room_for_news(self) -> int:
        """The width that the controls leave, and the name of what is running."""
        shown = [one for one in self._controls if not one.isHidden()]
        taken = sum(max(one.sizeHint().width(), one.minimumWidth()) + GAP for one in shown)
        return self.width() - taken - 4 * GAP - _ROOM_FOR_A_TITLE * (not self.stop.isHidden())

    def resizeEvent(self, event: QResizeEvent) -> None:
        super().resizeEvent(event)
        self.room_changed.emit()

    def _update(self) -> None:
        activities, room = self._bench.activities.all, self.room_for_news
        for widget in (self._bar, self._left, self.stop):
            widget.setVisible(bool(activities))
        waiting = self._bench.activities.waiting
        self.queue.setVisible(bool(waiting))
        self.queue.setText(f"{len(waiting)} waiting")
        self._show_file_state()
        if self.room_for_news < room:
            self.room_changed.emit()
        if not activities:
            path, keeper = self._bench.overview.path, self._bench.keeper
            is_kept = not (keeper.read_only or self._damage())
            place = f"Your work is kept in {path}" if is_kept else str(path)
            self.text.setText(keeper.failure or (place if path else ""))
            return
        current = activities[0]
        note = current.progress.note if current.progress else ""
        note = "" if note == current.title else note
        stopping = current.task.stop_requested.is_set()
        self.text.setText(
            current.title + (": stopping…" if stopping else f": {note}" if note else "…")
        )
        self._bar.setValue(round(1000 * current.progress.fraction) if current.progress else 0)
        left = current.seconds_left
        self._left.setText("" if left is None else f"about {duration_text(left)} left")

    def _damage(self) -> DamagedProject | None:
        path = self._bench.overview.path
        return self._bench.keeper.damage.get(path) if path else None

    def _show_file_state(self) -> None:
        keeper, running = self._bench.keeper, any(one.run for one in self._bench.activities.all)
        damage = self._damage()
        if damage:
            text, help = "Damaged", f"{damage.cause} {_DAMAGE_HELP}"
        elif keeper.failure:
            text, help = "Not saved", f"{_BEHIND_HELP} {keeper.failure}"
        elif keeper.read_only:
            text, help = "Read only", "Use Save as to work on a copy."
        elif running:
            text, help = "Saves after this run", _BEHIND_HELP
        elif keeper.saving:
            text, help = "Saving…", _BEHIND_HELP
        elif keeper.behind:
            text, help = "Not saved yet", _BEHIND_HELP
        elif keeper.too_early:
            text, help = _EARLY_COPY, "It lacks work that the original was still saving."
        else:
            text, help = "Saved", "A copy of the project's file holds all your work."
        self.file_state.setVisible(bool(self._bench.overview.path))
        if text != self.file_state.text():
            self.file_state.setText(text)
            hindered = damage or keeper.failure or keeper.read_only or text == _EARLY_COPY
            restyle(self.file_state, "role", "warning" if hindered else "muted")
        self.file_state.explain(help)

    def _list_waiting(self) -> None:
        self._waiting.clear()
        activities = self._bench.activities
        for activity in activities.waiting:
            name = f"run {activity.run}, {activity.title}" if activity.run else activity.title
            self._waiting.addAction(
                literal(f"Do not start {name}"), partial(activities.stop, activity)
            )
        self._waiting.addSeparator()
        self._waiting.addAction("Stop everything", lambda: activities.stop(*activities.all))
