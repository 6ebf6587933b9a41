"""How soon the window answers about one photo, and how closely it follows a slider.

It works on a copy of the project, and wants an idle machine.
"""

import argparse
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PySide6.QtCore import QEventLoop, QTimer
from PySide6.QtWidgets import QApplication

from fissure.gui.launch import collect_on_this_thread
from fissure.gui.shell.window import MainWindow

_TICK = 5  # milliseconds between two looks at the event loop


class Clock:
    def __init__(self) -> None:
        self.longest_stall = 0.0

    def until(self, condition: Callable[[], object]) -> float:
        began = last = time.perf_counter()
        while not condition():
            loop = QEventLoop()
            QTimer.singleShot(_TICK, loop.quit)
            loop.exec()
            self.longest_stall = max(self.longest_stall, time.perf_counter() - last)
            last = time.perf_counter()
        return time.perf_counter() - began


def measure(window: MainWindow, photo: Path) -> None:
    screen, clock = window.ask.screen, Clock()
    inquiry = screen.inquiry

    def follow(key: str, when: str) -> None:
        slider, waits = screen.sliders.of[key], []
        for tick in range(1, 11):
            slider.setValue(tick)
            waits.append(clock.until(lambda: not inquiry.behind))
        slider.setValue(0)
        first, usual = 1000 * waits[0], 1000 * np.median(waits)
        print(f"Slider {key}, {when}: {first:.0f} ms for the first move, median {usual:.0f} ms")

    window.ask.open(photo)
    print(f"The model's answer: {clock.until(lambda: inquiry.asked):.2f} s")
    assert inquiry.asked
    for done, question in enumerate(inquiry.asked.questions):
        if done == 1:
            follow("blur", "while a question is being answered")
        seconds = clock.until(lambda key=question: key in inquiry.replies)  # type: ignore[misc]
        print(f"Question {question}: {seconds:.2f} s more")
    for key in ("blur", "epsilon"):
        follow(key, "afterwards")
    print(f"Longest stall of the window: {1000 * clock.longest_stall:.0f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("project", type=Path)
    parser.add_argument("photo", type=Path)
    options = parser.parse_args()
    app = QApplication([])
    collect_on_this_thread(app)
    with tempfile.TemporaryDirectory() as folder:
        window = MainWindow()
        window.show()
        window.bench.drop([Path(shutil.copy(options.project, folder))])
        Clock().until(lambda: window.bench.overview.model and window.bench.engine.idle)
        measure(window, options.photo)
        window.close()
        Clock().until(lambda: not window.isVisible())


if __name__ == "__main__":
    main()
