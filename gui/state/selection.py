"""Which images are in view. Plots, gallery and inspector share this, and never call each other."""

import numpy as np
from PySide6.QtCore import QObject, Signal

from fissure.engine.app.window.views import ResultView
from fissure.engine.results.blocks import Where, matching


class Selection(QObject):
    """Images are known by id, so a selection survives sorting, filtering and a growing run."""

    view_changed = Signal()
    rows_changed = Signal()
    current_changed = Signal()
    enlarge_wanted = Signal()  # the current image is to be shown in the viewer

    def __init__(self, parent: QObject) -> None:
        super().__init__(parent)
        self.view: ResultView | None = None
        self.rows = np.empty(0, np.int64)  # of the view's table: filtered, then sorted
        self.current: int | None = None  # the id of the image in the inspector
        self._reset()

    def _reset(self) -> None:
        self.pick_name = ""  # what was clicked or lassoed
        self._pick: Where | np.ndarray = ()
        self.filters: Where = ()
        self.order: str | None = None
        self.descending = False

    def show(self, view: ResultView | None) -> None:
        same_run = view and self.view and view.entry.info.id == self.view.entry.info.id
        self.view = view
        if not same_run:
            self._reset()
            self.set_current(None)
        self._update_rows()
        self.view_changed.emit()
        self.rows_changed.emit()

    def pick(self, name: str, images: Where | np.ndarray, *, inspect: bool = True) -> None:
        """Narrow the gallery to the images that meet some conditions, or have some ids."""
        self.pick_name, self._pick = name if len(images) else "", images if len(images) else ()
        self._refresh()
        if inspect and self.view and len(self.rows):
            self.set_current(int(self.view.ids[self.rows[0]]))

    def set_filters(self, filters: Where) -> None:
        self.filters = filters
        self._refresh()

    @property
    def narrowed(self) -> bool:
        return bool(self.pick_name or self.filters)

    def widen(self) -> None:
        self.pick_name, self._pick, self.filters = "", (), ()
        self._refresh()

    def set_order(self, column: str | None, descending: bool) -> None:
        self.order, self.descending = column, descending
        self._refresh()

    def set_current(self, id: int | None) -> None:
        if id != self.current or id is not None:  # choosing it again brings the gallery back
            self.current = id
            self.current_changed.emit()

    @property
    def place(self) -> int | None:
        """Where the current image stands among those in view."""
        ids = self.view.ids[self.rows] if self.view else self.rows
        found = np.flatnonzero(ids == self.current)
        return int(found[0]) if len(found) else None

    def move_to(self, place: int) -> None:
        """Make the image at that place current, or else the nearest that there is."""
        if self.view and len(self.rows):
            self.set_current(int(self.view.ids[self.rows[np.clip(place, 0, len(self.rows) - 1)]]))

    def enlarge(self) -> None:
        if self.current is None:
            self.move_to(0)
        if self.current is not None:
            self.enlarge_wanted.emit()

    def row_of(self, id: int | None) -> int | None:
        found = np.flatnonzero(self.view.ids == id).tolist() if self.view else []
        return found[0] if found else None

    def _refresh(self) -> None:
        self._update_rows()
        self.rows_changed.emit()

    def _update_rows(self) -> None:
        view = self.view
        if view is None or not len(view.ids):
            self.rows = np.empty(0, np.int64)
            return
        if isinstance(self._pick, np.ndarray):
            kept = np.isin(view.ids, self._pick) & matching(self.filters, view.columns)
        else:
            kept = matching(self._pick + self.filters, view.columns)
        self.rows = ordered(view, np.flatnonzero(kept), self.order, self.descending)


def ordered(view: ResultView, rows: np.ndarray, column: str | None, descending: bool) -> np.ndarray:
    """Rows without a value come last either way."""
    if column not in view.columns:
        return rows[::-1] if descending else rows
    values = view.columns[column][rows]
    keys = np.unique(values, return_inverse=True)[1] if values.dtype.kind == "U" else values * 1.0
    return rows[np.argsort(-keys if descending else keys, kind="stable")]
