"""The picture of a try, on which a rectangle can be drawn to cover a part."""

from PySide6.QtCore import QPointF, QRect, QRectF, QSize, Qt, Signal
from PySide6.QtGui import QColor, QImage, QKeyEvent, QMouseEvent, QPainter, QPaintEvent, QPen
from PySide6.QtWidgets import QSizePolicy, QWidget

from fissure.engine.app.window.ask_views import TryView
from fissure.engine.methods.ask.cover import Box
from fissure.gui.common.theme import GAP, colours
from fissure.gui.common.widgets import draw_image, scaled_font, tip, to_image

_WHOLE = QRectF(0, 0, 1, 1)
_FIRST_COVER = QRectF(0.35, 0.35, 0.3, 0.3)
_LEAST_COVER, _KEY_STEP = 0.01, 0.05  # shares of a side
_ASIDE = 0.23  # the share of the width that the two small pictures take
_ARROWS = {
    Qt.Key.Key_Left: QPointF(-1, 0),
    Qt.Key.Key_Right: QPointF(1, 0),
    Qt.Key.Key_Up: QPointF(0, -1),
    Qt.Key.Key_Down: QPointF(0, 1),
}


class Stage(QWidget):
    """Beside the try stand the image as it came and the magnified change."""

    covered = Signal()

    def __init__(self) -> None:
        super().__init__()
        self.setAccessibleName("The picture with your changes")
        self.setToolTip(
            tip(
                "Drag to cover a part, and drag the cover to move it. With the keyboard: arrows "
                "move it, Shift and arrows size it, and Delete takes it away."
            )
        )
        self.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Expanding)
        self.setMinimumSize(240, 160)
        self.setFocusPolicy(Qt.FocusPolicy.StrongFocus)
        self.setMouseTracking(True)
        self.setFont(scaled_font(self, 0.85))
        self.cover: QRectF | None = None  # in shares of the picture
        self.picture = QImage()
        self._aside: list[tuple[str, QImage | None]] = []
        self._pressed: tuple[QPointF, QRectF | None] | None = None  # where, and the cover held

    @property
    def box(self) -> Box | None:
        cover = self.cover
        return (cover.left(), cover.top(), cover.right(), cover.bottom()) if cover else None

    def show_cover(self, box: Box | None) -> None:
        self.cover = QRectF(QPointF(*box[:2]), QPointF(*box[2:])) if box else None
        self.update()

    def show_try(self, unchanged: TryView, shown: TryView) -> None:
        self.picture = to_image(shown.picture)
        change = (f"Change ×{shown.factor}", to_image(shown.change))
        self._aside = [
            ("As it came", to_image(unchanged.picture)),
            change if shown.changes else ("No change", None),
        ]
        self.update()

    def frame(self) -> QRect:
        """Where the large picture is. With the small ones, it stands in the middle."""
        room = QSize(round(self.width() * (1 - _ASIDE)) - GAP, self.height())
        frame = QRect(self.rect())
        frame.setSize(self.picture.size().scaled(room, Qt.AspectRatioMode.KeepAspectRatio))
        spare = self.width() - frame.width() - GAP - self._small_side(frame)
        frame.moveTo(spare // 2, (self.height() - frame.height()) // 2)
        return frame

    def _small_side(self, frame: QRect) -> int:
        fitting = (self.height() - GAP) // 2 - self.fontMetrics().height()
        return min(round(self.width() * _ASIDE), frame.width(), fitting)

    def paintEvent(self, event: QPaintEvent) -> None:
        if self.picture.isNull():
            return
        frame, theme, line = self.frame(), colours(), self.fontMetrics().height()
        side = self._small_side(frame)
        size = self.picture.size().scaled(side, side, Qt.AspectRatioMode.KeepAspectRatio)
        top = min(frame.top(), self.height() - 2 * (size.height() + line) - GAP)
        small = QRect(frame.right() + 1 + GAP, top, side, size.height())
        with QPainter(self) as painter:
            draw_image(painter, frame, self.picture)
            painter.setPen(theme.muted)
            for title, image in self._aside:
                if image is None:
                    painter.fillRect(small, QColor(theme.panel))
                else:
                    draw_image(painter, small, image)
                under = QRect(small.left(), small.bottom() + 1, side, line)
                painter.drawText(under, Qt.AlignmentFlag.AlignCenter, title)
                small.translate(0, size.height() + line + GAP)
            if self.hasFocus() and not self.cover:
                painter.setPen(theme.accent)
                painter.drawRect(frame.adjusted(0, 0, -1, -1))
            if cover := self.cover:
                corners = (self._on_screen(cover.topLeft()), self._on_screen(cover.bottomRight()))
                # Two lines, so that it shows on any photo.
                for colour, style in ((theme.card, "SolidLine"), (theme.text, "DashLine")):
                    painter.setPen(QPen(QColor(colour), 1.5, Qt.PenStyle[style]))
                    painter.drawRect(QRectF(*corners))

    def _on_screen(self, share: QPointF) -> QPointF:
        frame = QRectF(self.frame())
        return frame.topLeft() + QPointF(share.x() * frame.width(), share.y() * frame.height())

    def _share(self, event: QMouseEvent) -> QPointF:
        frame = self.frame()
        at = event.position() - frame.topLeft().toPointF()
        return QPointF(at.x() / max(frame.width(), 1), at.y() / max(frame.height(), 1))

    def _cover_at(self, at: QPointF) -> QRectF | None:
        return self.cover if self.cover and self.cover.contains(at) else None

    def mousePressEvent(self, event: QMouseEvent) -> None:
        if event.button() == Qt.MouseButton.LeftButton and _WHOLE.contains(
            at := self._share(event)
        ):
            self._pressed = at, self._cover_at(at)

    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        at = self._share(event)
        if self._pressed is None:
            shape = "SizeAll" if self._cover_at(at) else "Cross" if _WHOLE.contains(at) else "Arrow"
            return self.setCursor(Qt.CursorShape[f"{shape}Cursor"])
        start, held = self._pressed
        self._put(_moved(held, at - start) if held else QRectF(start, at).normalized())

    def mouseReleaseEvent(self, event: QMouseEvent) -> None:
        self._pressed = None

    def keyPressEvent(self, event: QKeyEvent) -> None:
        key = Qt.Key(event.key())
        if key in (Qt.Key.Key_Delete, Qt.Key.Key_Backspace):
            self.uncover()
        elif key not in _ARROWS:
            super().keyPressEvent(event)
        elif not self.cover:
            self._put(_FIRST_COVER)
        elif event.modifiers() & Qt.KeyboardModifier.ShiftModifier:
            step = _ARROWS[key] * _KEY_STEP
            self._put(self.cover.adjusted(0, 0, step.x(), step.y()))
        else:
            self._put(_moved(self.cover, _ARROWS[key] * _KEY_STEP))

    def uncover(self) -> None:
        self.show_cover(None)
        self.covered.emit()

    def _put(self, cover: QRectF) -> None:
        cover = cover & _WHOLE
        if min(cover.width(), cover.height()) >= _LEAST_COVER:
            self.cover = cover
            self.update()
            self.covered.emit()


def _moved(cover: QRectF, by: QPointF) -> QRectF:
    """It keeps its size, and stops at the picture's edges."""
    across = min(max(by.x(), -cover.left()), 1 - cover.right())
    down = min(max(by.y(), -cover.top()), 1 - cover.bottom())
    return cover.translated(across, down)
