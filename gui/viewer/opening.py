"""Lets a double-click or Space on a picture open the viewer."""

from collections.abc import Callable

from PySide6.QtCore import QEvent, QObject, QPoint, QPointF, Qt, QTimer
from PySide6.QtGui import QKeyEvent, QMouseEvent
from PySide6.QtWidgets import QApplication, QWidget

from fissure.gui.common.widgets import Card
from fissure.gui.state.selection import Selection


class OpensViewer(QObject):
    """For a widget whose click makes an image the current one. The widget keeps this alive."""

    def __init__(
        self,
        widget: QWidget,
        selection: Selection,
        has_picture_at: Callable[[QPoint], bool] = lambda _: True,
    ) -> None:
        super().__init__(widget)
        self._selection, self._has_picture_at = selection, has_picture_at
        self._pressed_at = QPointF()
        self._second_click = QTimer(self, singleShot=True)
        widget.installEventFilter(self)

    def eventFilter(self, watched: QObject, event: QEvent) -> bool:
        if isinstance(event, QMouseEvent) and event.button() == Qt.MouseButton.LeftButton:
            if isinstance(watched, QWidget):
                self._on_widget(watched, event)
                return False
            return self._on_window(watched, event)
        is_space = isinstance(event, QKeyEvent) and event.key() == Qt.Key.Key_Space
        if is_space and event.type() == QEvent.Type.KeyPress and isinstance(watched, QWidget):
            if isinstance(watched, Card):
                watched.clicked.emit()
            if not event.isAutoRepeat():  # type: ignore[attr-defined]
                self._selection.enlarge()
            return True
        return False

    def _on_widget(self, widget: QWidget, event: QMouseEvent) -> None:
        if not self._has_picture_at(event.position().toPoint()):
            return
        if event.type() == QEvent.Type.MouseButtonDblClick:
            QTimer.singleShot(0, self, self._selection.enlarge)  # once the widget has chosen
        elif event.type() == QEvent.Type.MouseButtonPress:
            widget.setFocus()  # for Space
            # This click may bring up the inspector or the gallery, and so move the picture from
            # under the pointer. The second one is therefore caught wherever it lands.
            self._pressed_at = event.globalPosition()
            self._second_click.start(2 * QApplication.doubleClickInterval())
            if window := widget.window().windowHandle():
                window.installEventFilter(self)

    def _on_window(self, window: QObject, event: QMouseEvent) -> bool:
        if not self._second_click.isActive():
            window.removeEventFilter(self)
            return False
        away = (event.globalPosition() - self._pressed_at).manhattanLength()
        near = away <= 2 * QApplication.styleHints().mouseDoubleClickDistance()
        if event.type() != QEvent.Type.MouseButtonDblClick or not near:
            return False
        self._second_click.stop()
        self._selection.enlarge()
        return True
