"""Draws the icon as a PNG file, which PyInstaller converts, and the installer's pictures."""

from pathlib import Path

from PIL import Image
from PySide6.QtCore import Qt
from PySide6.QtGui import QImage, QPainter
from PySide6.QtSvg import QSvgRenderer

SIDE = 1024  # the largest that macOS shows
_PANEL = (328, 628)  # twice the size of the last page's left side, for fine screens


def draw_icon(svg: Path, png: Path) -> Path:
    image = QImage(SIDE, SIDE, QImage.Format.Format_ARGB32)
    image.fill(Qt.GlobalColor.transparent)
    with QPainter(image) as painter:
        QSvgRenderer(str(svg)).render(painter)
    if not image.save(str(png)):
        raise OSError(f"{png} could not be written")
    return png


def draw_installer_pictures(png: Path, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    with Image.open(png) as icon:
        sizes = [(side, side) for side in (16, 24, 32, 48, 64, 256)]
        icon.save(folder / "fissure.ico", sizes=sizes)
        logo = icon.resize((176, 176), Image.Resampling.LANCZOS)
    panel = Image.new("RGB", _PANEL, "#E8EAEE")
    panel.paste(logo, ((panel.width - logo.width) // 2, 48), logo)
    panel.save(folder / "side.bmp")
