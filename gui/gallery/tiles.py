"""The gallery's list of images, and how each is drawn."""

import numpy as np
from PySide6.QtCore import QModelIndex, QPersistentModelIndex, QRect, QSize, Qt
from PySide6.QtGui import QColor, QFontMetrics, QPainter, QStandardItemModel
from PySide6.QtWidgets import QListView, QStyledItemDelegate, QStyleOptionViewItem

from fissure.engine.app.window.views import ResultView, value_text
from fissure.gui.common.theme import GAP, colours, icon
from fissure.gui.common.widgets import draw_image, scaled_font, tip
from fissure.gui.state.selection import Selection
from fissure.gui.state.thumbnails import Thumbnails

Index = QModelIndex | QPersistentModelIndex

_TOOLTIP_COLUMNS = ("set", "source", "label", "prediction", "distance", "pcs", "vro", "mark")
_PHOTO_PROPORTIONS = 4 / 3
_WIDEST_WORDS = 120  # long names widen a tile up to this


def _cell(view: ResultView, name: str, row: int) -> str:
    return value_text(view.columns[name][row], view.about[name], view.class_names)


def _caption(view: ResultView, row: int) -> list[str]:
    """The true class, and the answer if it is a wrong one."""
    label = _cell(view, "label", row)
    answer = view.columns["prediction"][row] if "prediction" in view.columns else np.nan
    if np.isnan(answer) or answer == view.columns["label"][row]:
        return [label]
    return [label, f"→ {_cell(view, 'prediction', row)}"]


class GalleryModel(QStandardItemModel):
    """It holds no items. Qt asks for the count once for each row, so that must not call Python."""

    def __init__(self, parent: QListView) -> None:
        super().__init__(0, 1, parent)
        self.view: ResultView | None = None
        self.rows = np.empty(0, np.int64)
        self._ids = self.rows

    def show(self, view: ResultView | None, rows: np.ndarray) -> bool:
        """Whether the images are other ones, and not just more of them."""
        ids, before = view.ids[rows] if view else rows, len(self._ids)
        grown = before > 0 and np.array_equal(ids[:before], self._ids)
        if not grown:
            self.clear()
        self.view, self.rows, self._ids = view, rows, ids
        self.setColumnCount(1)
        self.setRowCount(len(ids))
        return not grown

    def id_at(self, index: Index) -> int:
        return int(self._ids[index.row()])

    def index_of(self, id: int | None) -> QModelIndex:
        found = np.flatnonzero(self._ids == id)
        return self.index(int(found[0]), 0) if len(found) else QModelIndex()

    def data(self, index: Index, role: int = Qt.ItemDataRole.DisplayRole) -> str | None:
        if self.view is None or not index.isValid():
            return None
        view, row = self.view, int(self.rows[index.row()])
        if role == Qt.ItemDataRole.ToolTipRole:
            names = (name for name in _TOOLTIP_COLUMNS if name in view.columns)
            lines = [f"{view.about[name].label}: {_cell(view, name, row)}" for name in names]
            return tip("\n".join([view.file_name(row), *lines]).strip())
        if role == Qt.ItemDataRole.AccessibleTextRole:
            return " ".join([*_caption(view, row), view.file_name(row)])
        return " ".join(_caption(view, row)) if role == Qt.ItemDataRole.DisplayRole else None


class TileDelegate(QStyledItemDelegate):
    """A picture over its class, its file's name, and the value that the images are sorted by."""

    def __init__(
        self, images: QListView, rows: GalleryModel, selection: Selection, thumbnails: Thumbnails
    ) -> None:
        super().__init__(images)
        self._rows, self._selection, self._thumbnails = rows, selection, thumbnails
        self._font = scaled_font(images, 0.92)
        self._metrics = QFontMetrics(self._font)
        self._size = QSize(1, 1)
        self._picture_height = self._class_lines = 1

    def fit(self, picture_height: int, room: int) -> QSize:
        """Sets the tiles' size, so that a whole number of them fill a row of that width."""
        view = self._rows.view
        names = sorted(view.class_names, key=len)[-2:] if view else []
        has_files = bool(view and any(view.file_names.values()))
        both = self._metrics.horizontalAdvance(" → ".join(names))
        words = _WIDEST_WORDS if has_files else min(both, _WIDEST_WORDS)
        picture = picture_height * (_PHOTO_PROPORTIONS if view and view.has_photos else 1)
        least = round(max(picture, words)) + GAP
        width = max(room // max(room // least, 1), 1)
        self._picture_height, self._class_lines = picture_height, 1 if both <= width - GAP else 2
        lines = self._class_lines + has_files + (self._selection.order is not None)
        self._size = QSize(width, picture_height + GAP + 2 + lines * self._metrics.height())
        return self._size

    def sizeHint(self, option: QStyleOptionViewItem, index: Index) -> QSize:
        return self._size

    def paint(self, painter: QPainter, option: QStyleOptionViewItem, index: Index) -> None:
        view, theme, cell = self._rows.view, colours(), option.rect
        assert view
        id, row = self._rows.id_at(index), int(self._rows.rows[index.row()])
        painter.save()
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        if id == self._selection.current:
            painter.setPen(QColor(theme.accent))
            painter.setBrush(QColor(theme.selected))
            painter.drawRoundedRect(cell.toRectF().adjusted(0.5, 0.5, -0.5, -0.5), 4, 4)
        box = cell.adjusted(GAP // 2, GAP // 2, -GAP // 2, 0)
        box.setHeight(self._picture_height)
        # By the height alone, or every change of the window's width would fetch them anew.
        side = 1.5 * box.height() * painter.device().devicePixelRatioF()
        image = self._thumbnails.get(view, id, side, whole=True)
        if image is None:
            painter.fillRect(box, QColor(theme.window))
        else:
            draw_image(painter, box, image)
        if "mark" in view.columns and view.columns["mark"][row]:
            badge = QRect(box.right() - 2 * GAP, box.top(), 2 * GAP + 1, 2 * GAP + 1)
            painter.fillRect(badge, QColor(theme.card))
            icon("flag", "warning").paint(painter, badge)
        painter.setFont(self._font)
        line = QRect(box.left(), box.bottom() + 3, box.width(), self._metrics.height())
        for text, colour in self.lines(view, row):
            painter.setPen(QColor(colour))
            # Files' names, and classes' too, often differ only at their ends.
            shown = self._metrics.elidedText(text, Qt.TextElideMode.ElideMiddle, line.width())
            painter.drawText(line, Qt.AlignmentFlag.AlignCenter, shown)
            line.translate(0, line.height())
        painter.restore()

    def lines(self, view: ResultView, row: int) -> list[tuple[str, str]]:
        """Each with its colour."""
        theme, order, caption = colours(), self._selection.order, _caption(view, row)
        lines = list(zip(caption, (theme.text, theme.bad), strict=False))
        if len(caption) > self._class_lines:
            lines = [(" ".join(caption), theme.bad)]
        if name := view.file_name(row):
            lines.append((name.rpartition("/")[2], theme.muted))
        if order in view.columns:
            value = _cell(view, order, row)
            labelled = f"{view.about[order].label} {value}"
            fits = self._metrics.horizontalAdvance(labelled) <= self._size.width() - GAP
            lines.append((labelled if fits else value, theme.muted))
        return lines
