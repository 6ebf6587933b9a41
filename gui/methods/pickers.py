"""Buttons with a menu of things to tick: choices, image sets, models."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from PySide6.QtCore import Qt, Signal
from PySide6.QtGui import QMouseEvent
from PySide6.QtWidgets import QMenu, QPushButton

from fissure.engine.data.info import Role
from fissure.engine.jobs.run_info import SetRef
from fissure.gui.common.widgets import disable, literal, tip

_WIDEST = 300  # pixels of text


class _TickMenu(QMenu):
    """Stays open while things are ticked."""

    def mouseReleaseEvent(self, event: QMouseEvent) -> None:
        if (action := self.actionAt(event.position().toPoint())) and action.isCheckable():
            action.trigger()
        else:
            super().mouseReleaseEvent(event)


class Picker(QPushButton):
    """`nothing` is what the button says while nothing is ticked."""

    edited = Signal()

    def __init__(self, noun: str, nothing: str, *, several: bool = True) -> None:
        super().__init__()
        self._noun, self._nothing, self._several = noun, nothing, several
        self.offered: dict[Any, str] = {}
        self.chosen: list[Any] = []
        self.setProperty("menu", True)
        self.setMenu(_TickMenu(self) if several else QMenu(self))
        self.menu().setToolTipsVisible(True)
        self.menu().aboutToShow.connect(self._fill)
        self._show()

    def offer(self, names: Mapping[Any, str]) -> None:
        self.offered = dict(names)
        self.choose([key for key in self.chosen if key in names])

    def choose(self, keys: list[Any]) -> None:
        changed, self.chosen = keys != self.chosen, keys
        self._show()
        if changed:
            self.edited.emit()

    def _show(self) -> None:
        names = [self.offered[key] for key in self.chosen]
        text = f"{len(names)} {self._noun}" if len(names) > 1 else "".join(names) or self._nothing
        text = self.fontMetrics().elidedText(text, Qt.TextElideMode.ElideRight, _WIDEST)
        self.setText(literal(text))
        self.setToolTip(tip("\n".join(names)))
        for action, key in zip(self.menu().actions(), self.offered, strict=False):
            action.setChecked(key in self.chosen)

    def _fill(self) -> None:
        self.menu().clear()
        for key, name in self.offered.items():
            action = self.menu().addAction(literal(name), partial(self._toggle, key))
            action.setCheckable(True)
            action.setToolTip(tip("", name))
        if not self.offered:
            action = self.menu().addAction(f"The project has no other {self._noun}")
            disable(action, "Add one under Set up, or make one under Harden.")
        self._show()

    def _toggle(self, key: Any) -> None:
        others = [other for other in self.chosen if other != key and self._several]
        self.choose(others if key in self.chosen and self._several else [*others, key])


class SetPicker(Picker):
    """Imported images of one role, or image sets that runs have made."""

    def __init__(self, *, several: bool) -> None:
        super().__init__("sets", "Evaluation images", several=several)

    @property
    def sets(self) -> tuple[SetRef, ...]:
        return tuple(key for key in self.chosen if isinstance(key, SetRef))

    @property
    def role(self) -> Role:
        return next((key for key in self.chosen if not isinstance(key, SetRef)), "evaluation")

    def offer(self, names: Mapping[Any, str]) -> None:
        super().offer(names)
        self.choose(self.chosen or list(names)[:1])

    def _toggle(self, key: Any) -> None:
        sets = [ref for ref in self.sets if ref != key and self._several]
        if key not in self.sets or not self._several:
            sets.append(key)
        self.choose((sets or list(self.offered)[:1]) if isinstance(key, SetRef) else [key])
