"""Above the gallery: how many images are shown, why those, and in what order."""

from collections.abc import Callable
from functools import partial

import numpy as np
from PySide6.QtCore import QSize, Qt
from PySide6.QtGui import QResizeEvent
from PySide6.QtWidgets import QComboBox, QPushButton, QSizePolicy, QWidget

from fissure.engine.app.window.views import ResultView, value_text
from fissure.engine.jobs.params import parse_number
from fissure.engine.results.blocks import OPERATORS, Condition
from fissure.engine.results.columns import Column
from fissure.gui.common.theme import GAP
from fissure.gui.common.widgets import (
    STRETCH,
    Text,
    button,
    column,
    empty,
    holder,
    literal,
    named,
    restyle,
    row,
    tip,
)
from fissure.gui.state.selection import Selection

_WIDEST_CHIP, _CHIP_PADDING, _CROSS = 440, 22, "  ×"
_TOOLTIP = Qt.ItemDataRole.ToolTipRole


def _fill_with_columns(box: QComboBox, view: ResultView | None, first: str | None = None) -> None:
    names: list[str | None] = [None] if first else []
    names += view.columns if view else []
    if names == [box.itemData(place) for place in range(box.count())]:
        return  # a live update must not close the list under the pointer
    box.clear()
    for place, name in enumerate(names):
        about = view.about[name] if view and name else Column(first or "")
        box.addItem(about.label, name)
        box.setItemData(place, tip(about.help, about.label), _TOOLTIP)
    box.setToolTip(box.currentData(_TOOLTIP) or "")


def _column_box(name: str) -> QComboBox:
    box = named(QComboBox(maxVisibleItems=20), name)
    box.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToContents)
    box.currentIndexChanged.connect(lambda: box.setToolTip(box.currentData(_TOOLTIP) or ""))
    return box


def _choices(view: ResultView, name: str) -> dict[str, bool | int | str]:
    """The values of a column that has only a few, by the words that stand for them."""
    values = view.columns[name]
    if view.about[name].holds_class:
        return {text: number for number, text in enumerate(view.class_names)}
    if values.dtype.kind == "U":
        return {text: text for text in np.unique(values).tolist() if text}
    return {"yes": True, "no": False} if view.about[name].yes_or_no else {}


class _Chip(QPushButton):
    """Where room is short it gives up the end of its words, and never its cross."""

    def __init__(self, words: str, remove: Callable[[], object]) -> None:
        super().__init__(literal(words + _CROSS))
        self._words = words
        self.setProperty("role", "chip")
        self.setToolTip(tip(f"{words}\nClick to remove."))
        self.setCursor(Qt.CursorShape.PointingHandCursor)
        self.setFocusPolicy(Qt.FocusPolicy.TabFocus)
        self.setAutoDefault(True)
        self.setMinimumWidth(1)
        self.clicked.connect(lambda: remove())

    def sizeHint(self) -> QSize:
        wanted = self.fontMetrics().horizontalAdvance(self._words + _CROSS) + _CHIP_PADDING
        return QSize(min(wanted + 2, _WIDEST_CHIP), super().sizeHint().height())

    def resizeEvent(self, event: QResizeEvent) -> None:
        metrics = self.fontMetrics()
        room = self.width() - _CHIP_PADDING - metrics.horizontalAdvance(_CROSS)
        words = metrics.elidedText(self._words, Qt.TextElideMode.ElideRight, room)
        self.setText(literal(words + _CROSS))


class FilterBar(QWidget):
    def __init__(self, selection: Selection, size: QWidget, expand: QWidget) -> None:
        super().__init__()
        self._selection = selection
        self._count = Text(bold=True)
        self._chips = row(gap=GAP // 2)
        self._chip_texts: list[str] = []
        self.filter_button = button("Filter", self._toggle_editor, help="Narrow by any column")
        self.filter_button.setCheckable(True)
        self.order = _column_box("Sort by")
        self.order.activated.connect(self._sort)
        self.direction = button("↑", self._reverse, help="Reverse the order")
        self.direction.setAccessibleName("Reverse the order")

        self.column = _column_box("Column")
        self.column.currentIndexChanged.connect(self._offer_values)
        self.operator = named(QComboBox(), "Comparison")
        self.operator.addItems(list(OPERATORS))
        self.value = named(QComboBox(editable=True), "Value")
        self.value.setMinimumWidth(140)
        self.value.setInsertPolicy(QComboBox.InsertPolicy.NoInsert)
        if edit := self.value.lineEdit():
            edit.returnPressed.connect(self._add_filter)
        self.apply = button("Apply", self._add_filter)
        self._complaint = Text("", "bad")
        parts = (Text("Show only", "muted"), self.column, self.operator, self.value, self.apply)
        self._editor = holder(row(*parts, self._complaint, STRETCH))
        self._editor.hide()

        chips = holder(row(self._chips, STRETCH, gap=0))  # in the room that the controls leave
        chips.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Preferred)
        sorting = (Text("Sort by", "muted"), self.order, self.direction)
        controls = (Text("Size", "muted"), size, self.filter_button, *sorting, expand)
        layout = column(row(self._count, chips, *controls, grow=chips), self._editor, gap=GAP // 2)
        layout.setContentsMargins(0, 0, GAP, 0)
        self.setLayout(layout)
        selection.rows_changed.connect(self._show)

    def chips(self) -> list[QPushButton]:
        items = (self._chips.itemAt(place) for place in range(self._chips.count()))
        return [w for item in items if item and isinstance(w := item.widget(), QPushButton)]

    def _show(self) -> None:
        selection, view = self._selection, self._selection.view
        shown, total = len(selection.rows), len(view.ids) if view else 0
        sets = [shown_set.name for shown_set in view.result.sets] if view else []
        whole = f"{total:,} images in {len(sets)} sets" if len(sets) > 1 else f"{total:,} images"
        self._count.setText(whole if shown == total else f"{shown:,} of {total:,} images")
        self._count.explain("\n".join(sets))
        _fill_with_columns(self.order, view, "As stored")
        _fill_with_columns(self.column, view)
        self.order.setCurrentIndex(max(self.order.findData(selection.order), 0))
        self.direction.setText("↓" if selection.descending else "↑")
        chips = {selection.pick_name: partial(selection.pick, "", (), inspect=False)}
        for condition in selection.filters:
            others = tuple(other for other in selection.filters if other != condition)
            chips[self._words(condition)] = partial(selection.set_filters, others)
        chips.pop("", None)
        if list(chips) != self._chip_texts:
            self._chip_texts = list(chips)
            empty(self._chips)
            for text, remove in chips.items():
                self._chips.addWidget(_Chip(text, remove))

    def _words(self, condition: Condition) -> str:
        view = self._selection.view
        assert view
        about = view.about[condition.column]
        value = value_text(condition.value, about, view.class_names, aligned=False)
        return f"{about.label} {condition.op} {value}"

    def _sort(self) -> None:
        self._selection.set_order(self.order.currentData(), self._selection.descending)

    def _reverse(self) -> None:
        self._selection.set_order(self._selection.order, not self._selection.descending)

    def _toggle_editor(self) -> None:
        self._editor.setVisible(self.filter_button.isChecked())
        if self.filter_button.isChecked():
            self.column.setFocus()

    def _offer_values(self) -> None:
        view, name = self._selection.view, self.column.currentData()
        choices = _choices(view, name) if view and name else {}
        self.value.clear()
        self.value.clearEditText()
        self.value.addItems(list(choices))
        self.operator.setCurrentText("=" if choices or name == "source" else "<")
        self._complaint.clear()

    def _add_filter(self) -> None:
        view, name, text = self._selection.view, self.column.currentData(), self.value.currentText()
        if view is None or name is None:
            return
        choices = _choices(view, name)
        words = choices or view.columns[name].dtype.kind == "U"
        value = choices.get(text.strip()) if words else parse_number(text)
        restyle(self.value, "invalid", value is None)
        if value is None:
            self._complaint.setText("Choose from the list." if words else "Type a number.")
            return
        self._complaint.clear()
        if view.about[name].is_share and isinstance(value, float) and value > 1:
            value /= 100  # it is shown as a percentage, so 90 means 90%
        condition = Condition(name, list(OPERATORS)[self.operator.currentIndex()], value)  # type: ignore[arg-type]
        self._selection.set_filters(tuple(dict.fromkeys((*self._selection.filters, condition))))
