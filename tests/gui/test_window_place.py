"""The window comes back as it was left, as far as the screen allows."""

import pytest
from PySide6.QtCore import QMargins, QRect
from PySide6.QtGui import QGuiApplication

from fissure.gui.shell.window import MainWindow

WINDOWS_FRAME = QMargins(8, 31, 8, 8)


@pytest.fixture
def reopened(user):
    """Closes the window, and gives the next one."""
    windows = []

    def reopen():
        user.close()
        windows.append(window := MainWindow())
        window.show()
        return window

    yield reopen
    for window in windows:
        window.close()
        window.deleteLater()


@pytest.mark.parametrize("shift, excess", [(0, 200), (0, 0), (300, -60)])
def test_one_from_a_larger_screen_fits_with_its_frame(user, reopened, shift, excess):
    screen = QGuiApplication.primaryScreen().availableGeometry()
    user.window.setGeometry(screen.adjusted(0, 0, excess, excess).translated(shift, shift))
    assert screen.contains(reopened().geometry().marginsAdded(WINDOWS_FRAME))


def test_one_that_fits_keeps_its_place(user, reopened):
    user.window.setGeometry(place := QRect(20, 60, 760, 600))
    assert reopened().geometry() == place


def test_a_maximised_one_stays_so(user, reopened):
    user.window.showMaximized()
    assert reopened().isMaximized()
