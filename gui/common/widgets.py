"""Small parts that every panel uses. All of them show users' text as text, never as markup."""

import html
import re
import textwrap
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
from PySide6.QtCore import QRect, QSize, Qt, Signal
from PySide6.QtGui import (
    QAction,
    QFont,
    QImage,
    QKeyEvent,
    QMouseEvent,
    QPainter,
    QPaintEvent,
    QPixmap,
    QPixmapCache,
    QResizeEvent,
)
from PySide6.QtWidgets import (
    QBoxLayout,
    QFrame,
    QGridLayout,
    QHBoxLayout,
    QLabel,
    QLayout,
    QMenu,
    QPushButton,
    QScrollArea,
    QSizePolicy,
    QVBoxLayout,
    QWidget,
)
from superqt import QFlowLayout

from fissure.engine.data.shapes import is_large
from fissure.engine.report.texts import without_flags
from fissure.engine.results.glossary import TERMS, terms_in
from fissure.gui.common.theme import GAP

W = TypeVar("W", bound=QWidget)

Item = QWidget | QLayout | None
STRETCH = None  # in a row or a column: takes up the spare room
_LONG_WORD = re.compile(r"[\w.-]{32,}", re.ASCII)
_BREAK = "\N{ZERO WIDTH SPACE}"


def tip(text: str, about: str = "") -> str:
    """A tooltip: `text`, and the meaning of each term in it or in the words that it is `about`."""
    text = without_flags(text)
    lines = [html.escape(text).replace("\n", "<br>")] if text and about not in TERMS else []
    lines += (f"<b>{term}</b>: {html.escape(TERMS[term])}" for term in terms_in(f"{about} {text}"))
    return "".join(f"<p>{line}</p>" for line in lines)  # only as HTML does it wrap


def disable(control: QWidget | QAction, reason: str, help: str = "") -> None:
    """Disables a control and says why. Without a reason it is enabled, and shows `help`."""
    control.setEnabled(not reason)
    control.setToolTip(tip(reason or help))


def literal(text: str) -> str:
    """Escapes text for buttons and menus, where & would mark a shortcut."""
    return text.replace("&", "&&")


def named(widget: W, name: str) -> W:
    """Names a widget for screen readers, where no label stands beside it."""
    widget.setAccessibleName(name)
    return widget


def scaled_font(widget: QWidget, scale: float, *, bold: bool = False) -> QFont:
    font = QFont(widget.font())
    font.setPointSizeF(font.pointSizeF() * scale)
    font.setWeight(QFont.Weight.DemiBold if bold else QFont.Weight.Normal)
    return font


def restyle(widget: QWidget, name: str, value: object) -> None:
    """Set a property that the style sheet looks at."""
    if widget.property(name) != value:
        widget.setProperty(name, value)
        widget.style().unpolish(widget)
        widget.style().polish(widget)


def _with_breaks(word: re.Match[str]) -> str:
    """A label wraps only between words, and would cut off a checksum or a long file name."""
    return _BREAK.join(textwrap.wrap(word[0], 8))


class Text(QLabel):
    """A label whose tooltip explains its terms. It leaves out asides for the command line."""

    def __init__(
        self,
        text: str = "",
        role: str = "",
        *,
        scale: float = 1,
        bold: bool = False,
        wrap: bool = False,
    ) -> None:
        super().__init__()
        self._help = ""
        self.setTextFormat(Qt.TextFormat.PlainText)
        self.setWordWrap(wrap)
        self.setText(text)
        self.setProperty("role", role)
        self.setFont(scaled_font(self, scale, bold=bold))
        if wrap:  # one long file name must not widen the window
            self.setMinimumWidth(1)

    def setText(self, text: str) -> None:
        shown = without_flags(text)
        super().setText(_LONG_WORD.sub(_with_breaks, shown) if self.wordWrap() else shown)
        self.explain(self._help)

    def text(self) -> str:
        return super().text().replace(_BREAK, "")

    def explain(self, help: str) -> None:
        self._help = help
        self.setToolTip(tip(help, self.text()))


class Elided(Text):
    """One line that gives up its end rather than widen its panel."""

    def __init__(
        self, text: str = "", role: str = "", *, scale: float = 1, bold: bool = False
    ) -> None:
        super().__init__(text, role, scale=scale, bold=bold)
        self.setMinimumWidth(1)

    def explain(self, help: str) -> None:
        super().explain(help)
        if not help and self.fontMetrics().horizontalAdvance(self.text()) > self.width():
            self.setToolTip(tip(self.text()))

    def sizeHint(self) -> QSize:
        return super().sizeHint() + QSize(2, 0)  # or a fraction of a pixel would cut it short

    def resizeEvent(self, event: QResizeEvent) -> None:
        self.explain(self._help)

    def paintEvent(self, event: QPaintEvent) -> None:
        text = self.fontMetrics().elidedText(self.text(), Qt.TextElideMode.ElideRight, self.width())
        with QPainter(self) as painter:
            painter.drawText(self.rect(), self.alignment(), text)


def button(text: str, action: Callable[[], object], role: str = "", help: str = "") -> QPushButton:
    made = QPushButton(literal(text))
    made.setProperty("role", role)
    made.setToolTip(tip(help, text))
    made.setCursor(Qt.CursorShape.PointingHandCursor)
    made.setFocusPolicy(Qt.FocusPolicy.TabFocus)
    made.setAutoDefault(True)  # Enter works as Space does
    made.clicked.connect(lambda: action())
    return made


def menu_button(text: str, role: str = "") -> tuple[QPushButton, QMenu]:
    made = button(text, lambda: None, role)
    made.setProperty("menu", True)
    menu = QMenu(made)
    menu.setToolTipsVisible(True)
    made.setMenu(menu)
    return made, menu


def _fill(box: QBoxLayout, items: Sequence[Item], gap: int, margin: int, grow: Item) -> QBoxLayout:
    box.setSpacing(gap)
    box.setContentsMargins(margin, margin, margin, margin)
    for item in items:
        if item is STRETCH:
            box.addStretch()
        elif isinstance(item, QLayout):
            box.addLayout(item, int(item is grow))
        else:
            box.addWidget(item, int(item is grow))
    return box


def row(*items: Item, gap: int = GAP, margin: int = 0, grow: Item = None) -> QBoxLayout:
    """Lays items out from left to right. The one that is also given as `grow` takes spare room."""
    return _fill(QHBoxLayout(), items, gap, margin, grow)


def column(*items: Item, gap: int = GAP, margin: int = 0, grow: Item = None) -> QBoxLayout:
    return _fill(QVBoxLayout(), items, gap, margin, grow)


def flow(across: int, down: int) -> QFlowLayout:
    """Makes a layout that wraps, with these gaps."""
    layout = QFlowLayout()
    layout.setContentsMargins(0, 0, 0, 0)
    layout.setHorizontalSpacing(across)
    layout.setVerticalSpacing(down)
    return layout


def label_grid(down: int) -> QGridLayout:
    """Makes a grid for labels and their values."""
    layout = QGridLayout()
    layout.setVerticalSpacing(down)
    layout.setHorizontalSpacing(GAP * 3 // 2)
    layout.setColumnStretch(1, 1)
    return layout


def holder(layout: QLayout, name: str = "") -> QFrame:
    frame = QFrame()
    frame.setObjectName(name)
    frame.setLayout(layout)
    return frame


def scrolled(layout: QLayout) -> QScrollArea:
    area = QScrollArea()
    area.setWidgetResizable(True)
    area.setFocusPolicy(Qt.FocusPolicy.NoFocus)  # Tab goes to what is in it
    area.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
    # A bar that came and went would change the width, and with it the height, without end.
    area.setVerticalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOn)
    area.setWidget(holder(layout, "scrolled"))
    return area


def empty(layout: QLayout) -> None:
    while (item := layout.takeAt(0)) is not None:
        if widget := item.widget():
            widget.hide()
            widget.deleteLater()
        elif inner := item.layout():
            empty(inner)


class Card(QFrame):
    clicked = Signal()

    def __init__(self) -> None:
        super().__init__()
        self.setObjectName("card")

    def set_clickable(self, clickable: bool) -> None:
        restyle(self, "clickable", clickable)
        self.setCursor(
            Qt.CursorShape.PointingHandCursor if clickable else Qt.CursorShape.ArrowCursor
        )
        self.setFocusPolicy(Qt.FocusPolicy.TabFocus if clickable else Qt.FocusPolicy.NoFocus)

    def mousePressEvent(self, event: QMouseEvent) -> None:
        if event.button() == Qt.MouseButton.LeftButton:
            self.clicked.emit()

    def keyPressEvent(self, event: QKeyEvent) -> None:
        if event.key() in (Qt.Key.Key_Space, Qt.Key.Key_Return, Qt.Key.Key_Enter):
            self.clicked.emit()
        else:
            super().keyPressEvent(event)


def to_image(pixels: np.ndarray) -> QImage:
    """Turns HWC bytes into an image."""
    height, width, channels = pixels.shape
    kind = QImage.Format.Format_Grayscale8 if channels == 1 else QImage.Format.Format_RGB888
    return QImage(pixels.tobytes(), width, height, width * channels, kind).copy()


def draw_image(painter: QPainter, box: QRect, image: QImage) -> None:
    """Draws it centred and in proportion. A small one is enlarged without smoothing."""
    target = QRect(box)
    target.setSize(image.size().scaled(box.size(), Qt.AspectRatioMode.KeepAspectRatio))
    target.moveCenter(box.center())
    size = target.size() * painter.device().devicePixelRatioF()
    if size.width() < image.width() or is_large(max(image.width(), image.height())):
        return painter.drawPixmap(target, _smoothed(image, size))
    painter.drawImage(target, image)


def _smoothed(image: QImage, size: QSize) -> QPixmap:
    """Kept, since a gallery is painted again at every step of a scroll."""
    key, smooth = f"{image.cacheKey()} {size.width()} {size.height()}", QPixmap()
    if not QPixmapCache.find(key, smooth):
        smooth = QPixmap.fromImage(
            image.scaled(size, mode=Qt.TransformationMode.SmoothTransformation)
        )
        QPixmapCache.insert(key, smooth)
    return smooth


class ImageStrip(QWidget):
    """As many of its pictures as fit in one line."""

    picked = Signal(int)

    def __init__(self, side: int) -> None:
        super().__init__()
        self._side = side
        self._images: list[QImage | None] = []
        self.setFixedHeight(side)
        self.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Fixed)

    def show_images(self, images: list[QImage | None]) -> None:
        self._images = images
        self.update()

    def _boxes(self) -> list[QRect]:
        pitch = self._side + GAP // 2
        count = min(len(self._images), (self.width() + GAP // 2) // pitch)
        return [QRect(place * pitch, 0, self._side, self._side) for place in range(count)]

    def paintEvent(self, event: QPaintEvent) -> None:
        with QPainter(self) as painter:
            for box, image in zip(self._boxes(), self._images, strict=False):
                if image is not None:
                    draw_image(painter, box, image)

    def mousePressEvent(self, event: QMouseEvent) -> None:
        for place, box in enumerate(self._boxes()):
            if box.contains(event.position().toPoint()):
                return self.picked.emit(place)
        event.ignore()
