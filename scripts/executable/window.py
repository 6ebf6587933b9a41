"""Works the built app's real window from outside, with Xvfb and xdotool. As a command, times it.

python -m scripts.executable.window dist/cpu
"""

import argparse
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import cv2
import numpy as np
import psutil
from PIL import Image, ImageColor, ImageGrab

from fissure.gui.common.theme import LIGHT
from scripts.executable.app import PATIENCE, App, Failed, expect, program_in

T = TypeVar("T")


def wait_for(what: str, look: Callable[[], T | None], process: subprocess.Popen[bytes]) -> T:
    deadline = time.monotonic() + PATIENCE
    while not (found := look()):
        expect(process.poll() is None, f"The app ended with {process.returncode} before {what}.")
        if time.monotonic() > deadline:
            raise Failed(f"Waited in vain for {what}.")
        time.sleep(0.02)
    return found


def settle(process: subprocess.Popen[bytes]) -> None:
    watched = psutil.Process(process.pid)
    wait_for("its work was done", lambda: watched.cpu_percent(interval=2) < 5, process)


@contextmanager
def ending(process: subprocess.Popen[T]) -> Iterator[subprocess.Popen[T]]:
    with process:
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(30)
            except subprocess.TimeoutExpired:
                process.kill()


class Screen:
    def __init__(self, display: str) -> None:
        self.display = display

    def picture(self) -> Image.Image:
        return ImageGrab.grab(xdisplay=self.display)

    def accented_button(self) -> tuple[int, int] | None:
        """Each page has one. Unlike a bar of a chart, it has writing on it."""
        accent = ImageColor.getrgb(LIGHT.accent)
        mask = cv2.inRange(np.asarray(self.picture()), accent, accent)
        for x, y, width, height, area in cv2.connectedComponentsWithStats(mask)[2][1:].tolist():
            if 20 < height < 50 and width > 1.5 * height and 0.6 < area / (width * height) < 0.99:
                return x + width // 2, y + height // 2
        return None

    def press_accented_button(self, process: subprocess.Popen[bytes]) -> None:
        x, y = wait_for("a button appeared", self.accented_button, process)
        self.xdotool("mousemove", str(x), str(y), "click", "1")
        settle(process)

    def key(self, keys: str) -> None:
        focus = ("search", "--onlyvisible", "--name", "Fissure$", "windowfocus", "--sync")
        self.xdotool(*focus)  # there is no window manager to do it
        self.xdotool("key", keys)

    def xdotool(self, *arguments: str) -> None:
        command = ["env", f"DISPLAY={self.display}", "xdotool", *arguments]
        subprocess.run(command, check=True, timeout=60)


@contextmanager
def virtual_screen() -> Iterator[Screen]:
    command = ["Xvfb", "-displayfd", "1", "-noreset", "-screen", "0", "1366x768x24"]
    with ending(subprocess.Popen(command, stdout=subprocess.PIPE, text=True)) as server:
        assert server.stdout
        yield Screen(f":{server.stdout.readline().strip()}")


def work_on_the_demo(app: App, screenshot: Path) -> None:
    with virtual_screen() as screen, ending(app.open_window(DISPLAY=screen.display)) as process:
        try:
            screen.press_accented_button(process)  # Try the photo demo
            screen.key("ctrl+4")  # See how sure it is
            settle(process)
            screen.press_accented_button(process)  # Run
        finally:
            screen.picture().save(screenshot)
        screen.key("ctrl+q")
        expect(process.wait(PATIENCE) == 0, f"The window ended with {process.returncode}.")


def seconds_to_start_page(dist: Path) -> float:
    with tempfile.TemporaryDirectory() as home, virtual_screen() as screen:
        start = time.perf_counter()
        with ending(
            App(program_in(dist), Path(home)).open_window(DISPLAY=screen.display)
        ) as process:
            wait_for("the start page was drawn", screen.accented_button, process)
            return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description="Times the app from its start to a drawn window.")
    parser.add_argument("dist", type=Path, help="the folder that holds the app, such as dist/cpu")
    parser.add_argument("--starts", type=int, default=5)
    options = parser.parse_args()
    seconds = [seconds_to_start_page(options.dist) for _ in range(options.starts)]
    each = ", ".join(f"{one:.2f}" for one in seconds)
    print(f"The start page is drawn after {statistics.median(seconds):.2f} s (median of {each}).")


if __name__ == "__main__":
    main()
