import gc
import os
import sys

import pytest

if sys.platform != "win32":  # where Qt has no fonts off the screen
    os.environ.setdefault("QT_QPA_PLATFORM", "offscreen")
pytest.importorskip("PySide6")

from fissure.gui.launch import collect_on_this_thread
from tests.gui.driver import Driver


@pytest.fixture
def open_window(qtbot, qapp):
    """Opens real windows on the real engine, and fails if a thread outlives the test."""
    qapp.setStyle("Fusion")
    collector = collect_on_this_thread(qapp)
    drivers = []

    def opener():
        drivers.append(Driver(qtbot))
        return drivers[-1]

    yield opener
    for driver in drivers:
        driver.close()
        assert all(worker.isFinished() for worker in driver.bench.engine.workers)
        driver.window.deleteLater()
    qtbot.wait(1)
    collector.stop()
    gc.collect()
    gc.enable()


@pytest.fixture
def user(open_window):
    return open_window()
