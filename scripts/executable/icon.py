"""Draws the icon as a PNG file, which PyInstaller converts for Windows and macOS."""

from pathlib import Path

from PySide6.QtCore import Qt
from PySide6.QtGui import QImage, QPainter
from PySide6.QtSvg import QSvgRenderer

SIDE = 1024  # the largest that macOS shows


def draw_icon(svg: Path, png: Path) -> Path:
    image = QImage(SIDE, SIDE, QImage.Format.Format_ARGB32)
    image.fill(Qt.GlobalColor.transparent)
    with QPainter(image) as painter:
        QSvgRenderer(str(svg)).render(painter)
    if not image.save(str(png)):
        raise OSError(f"{png} could not be written")
    return png
