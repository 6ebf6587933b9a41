"""Small pictures, fetched when they are first looked at and kept for a while."""

import math
from collections import OrderedDict
from typing import NamedTuple

import numpy as np
from PySide6.QtCore import QObject, QTimer, Signal
from PySide6.QtGui import QImage

from fissure.engine.app.window.views import ResultView, ThumbnailRequest
from fissure.engine.worker import Task, WorkerThread
from fissure.gui.common.widgets import to_image

_KEPT_BYTES = 2**27
_OVERHEAD = 1024  # bytes, for each picture
_BATCH = 256
_SIDE_STEP = 64  # so that a slider does not ask for every size on its way

_Key = tuple[int, bool]  # an image's id, and whether it is whole


class _Kept(NamedTuple):
    side: int  # that was asked for
    image: QImage | None  # None if it cannot be read

    @property
    def size(self) -> int:
        return _OVERHEAD + (0 if self.image is None else self.image.sizeInBytes())


class Thumbnails(QObject):
    arrived = Signal()

    def __init__(self, worker: WorkerThread, parent: QObject) -> None:
        super().__init__(parent)
        self._worker = worker
        self._kept: OrderedDict[_Key, _Kept] = OrderedDict()
        self.kept_bytes = 0
        self._wanted: dict[_Key, ThumbnailRequest] = {}
        self._task: Task | None = None
        self._timer = QTimer(self, singleShot=True, interval=0)
        self._timer.timeout.connect(self._fetch)

    @property
    def busy(self) -> bool:
        return bool(self._task or self._wanted)

    def clear(self) -> None:
        self._kept.clear()
        self.kept_bytes = 0
        self._wanted.clear()
        if self._task:
            self._task.abandon()

    def get(
        self, view: ResultView, id: int, side: float = 256, *, whole: bool = False
    ) -> QImage | None:
        """A smaller one, or None, for now: `arrived` says when to ask again.

        `side` is in the screen's pixels. Unless `whole`, a photo is cropped as the model sees it.
        """
        key, side = (id, whole), math.ceil(side / _SIDE_STEP) * _SIDE_STEP
        if kept := self._kept.get(key):
            self._kept.move_to_end(key)
        if kept is None or kept.side < side:
            ref = view.locate(id)
            assert ref.rows
            self._wanted[key] = ThumbnailRequest(ref.key, ref.rows[0], side, whole)
            self._timer.start()
        return kept.image if kept else None

    def _fetch(self) -> None:
        if self._task or not self._wanted:
            return
        # The gallery's come first: it asks only for what is in sight.
        keys = sorted(self._wanted, key=lambda key: not key[1])
        keys = [key for key in keys if self._wanted[key].key == self._wanted[keys[0]].key][:_BATCH]
        requests = [self._wanted[key] for key in keys]
        self._wanted.clear()

        def store(pictures: list[np.ndarray | None]) -> None:
            for key, request, pixels in zip(keys, requests, pictures, strict=True):
                if pixels is not None:
                    self._keep(key, _Kept(request.side, to_image(pixels)))
            self._announce()

        def failed(error: Exception) -> None:
            for key, request in zip(keys, requests, strict=True):
                self._keep(key, _Kept(request.side, None))
            self._announce()
            self._worker.unhandled.emit(error)

        task = Task(lambda s: s.browser.thumbnails(requests), store, failed, ended=self._ended)
        self._task = self._worker.submit(task)

    def _announce(self) -> None:
        self._wanted.clear()  # what has been scrolled past meanwhile is not asked for again
        self.arrived.emit()

    def _keep(self, key: _Key, new: _Kept) -> None:
        if old := self._kept.pop(key, None):
            self.kept_bytes -= old.size
        self._kept[key] = new
        self.kept_bytes += new.size
        while self.kept_bytes > _KEPT_BYTES:
            self.kept_bytes -= self._kept.popitem(last=False)[1].size

    def _ended(self) -> None:
        self._task = None
        self._timer.start()
