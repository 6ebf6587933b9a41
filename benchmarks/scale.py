"""How the window and the engine stand up to size: 100,000 digits, 10,000 photos, and 2 GB.

It wants an idle machine, a display (`xvfb-run` will do) and 5 GB of free disk.
"""

import argparse
import gc
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks.publishing import machine, publish
from fissure import resources

IMAGES, PHOTOS = 100_000, 10_000
_TICK = 5  # milliseconds between two looks at the event loop
_TRIES, _SCREENS = 15, 120
Line = tuple[str, float, str, float]  # what, the figure, its unit, the most that is allowed

_SHOW_WINDOW = """
import os, sys, time
from PySide6.QtWidgets import QMainWindow
def painted(*_):
    print(time.time(), flush=True)
    os._exit(0)
QMainWindow.paintEvent = painted
from fissure.cli import main
main([])
"""


def digits(path: Path, count: int) -> Path:
    """The demo's digits, each shifted in several ways."""
    with np.load(resources.DEMO_TEST) as file:
        images, labels = file["images"], file["labels"]
    shifts = [(down, right) for down in (0, 1, -1, 2, -2) for right in (0, 1, -1, 2, -2)]
    shifted = np.concatenate([np.roll(images, shift, (1, 2)) for shift in shifts])
    np.savez(path, images=shifted[:count], labels=np.tile(labels, len(shifts))[:count])
    return path


def _command(*words: object) -> tuple[dict[str, Any], float]:
    """What `fissure …` prints, and its peak memory."""
    command = [sys.executable, "-m", "fissure", *map(str, words), "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout
        output, usage = process.stdout.read(), os.wait4(process.pid, 0)[2]
    return json.loads(output), usage.ru_maxrss


def growth(folder: Path) -> Iterator[Line]:
    costs = []
    for count in (IMAGES // 10, IMAGES):
        data = digits(folder / f"{count}.npz", count + min(count // 9, 2000))
        subject = ("--model", resources.DEMO_MODEL, "--data", data, "--limit", count)
        project = ("--project", folder / f"{count}.h5")
        run, memory = _command("run", "pgd", *project, *subject, "--set", "steps=3")
        costs.append((run["seconds"], memory))
    for place, (what, most) in enumerate((("time", 11), ("peak memory", 1.5))):
        yield f"PGD on ten times the images: {what}", costs[1][place] / costs[0][place], "×", most


def start_up(folder: Path) -> Iterator[Line]:
    def once() -> float:
        began = time.time()
        return float(subprocess.check_output([sys.executable, "-c", _SHOW_WINDOW])) - began

    yield "The window appears", float(np.median([once() for _ in range(3)])), "s", 1.5


def _large_project(folder: Path) -> Path:
    import fissure

    path, random = folder / "large.h5", np.random.default_rng(0)
    noise = np.lib.format.open_memmap(folder / "noise.npy", "w+", np.uint8, (IMAGES, 142, 142))
    for start in range(0, IMAGES, 1000):
        noise[start : start + 1000] = random.integers(256, size=(1000, 142, 142), dtype=np.uint8)
    noise.flush()
    np.save(folder / "labels.npy", np.arange(IMAGES) % 10)
    with fissure.open_project(path) as project:
        # With the preprocessing given, images that the model can only guess at are not refused.
        model = fissure.load_model(resources.DEMO_MODEL, scale=1, mean=0, std=1)
        fissure.run("accuracy", model, folder / "noise.npy", project=project, limit=100)
    return path


class _Patience:
    """The part of pytest-qt that the tests' driver needs."""

    def __init__(self) -> None:
        from PySide6.QtTest import QTest

        self.__dict__.update({name: getattr(QTest, name) for name in ("keyClick", "keyClicks")})
        self.mouseClick = lambda widget, button, pos: QTest.mouseClick(widget, button, pos=pos)

    def wait(self, milliseconds: int) -> None:
        from PySide6.QtCore import QEventLoop, QTimer

        loop = QEventLoop()
        QTimer.singleShot(milliseconds, loop.quit)
        loop.exec()

    def waitUntil(self, condition: Callable[[], bool], timeout: int) -> None:
        while not condition():
            self.wait(2)


class _Stopwatch:
    """The real window, with someone to use it and to time it."""

    def __init__(self) -> None:
        from PySide6.QtWidgets import QApplication

        from fissure.gui.launch import collect_on_this_thread
        from tests.gui.driver import Driver

        self._app = QApplication.instance() or QApplication([])
        QApplication.setStyle("Fusion")
        self._collector = collect_on_this_thread(self._app)
        self.user = Driver(_Patience())

    def close(self) -> None:
        self.user.close()
        self._collector.stop()

    def delay_until_idle(self, meanwhile: Callable[[], object] = lambda: None) -> float:
        """The event loop's 99th percentile, in milliseconds."""
        from PySide6.QtCore import Qt, QTimer

        ticks: list[float] = []
        clock = QTimer(interval=_TICK, timerType=Qt.TimerType.PreciseTimer)
        clock.timeout.connect(lambda: ticks.append(time.perf_counter()))
        clock.start()
        meanwhile()
        self.user.settle()
        clock.stop()
        return float(np.percentile(np.diff(ticks), 99)) * 1000 - _TICK

    def finish(self) -> None:
        """Until everything that was asked for has arrived, and has been painted."""
        bench = self.user.bench
        for _ in range(2):
            self._app.processEvents()
            self.user.wait(lambda: bench.engine.idle and not bench.thumbnails.busy)
        self._app.processEvents()

    def slowest(self, action: Callable[[int], object]) -> float:
        spent = []
        for attempt in range(_TRIES):
            began = time.perf_counter()
            action(attempt)
            self.finish()
            spent.append(time.perf_counter() - began)
            self.user.qtbot.wait(120)
        return 1000 * max(spent[1:])  # the first also loads the model

    def jumps(self) -> float:
        bar = self.user.gallery.images.verticalScrollBar()
        return self.slowest(lambda n: bar.setValue(bar.maximum() * n // _TRIES))

    def opening(self, path: Path) -> Line:
        user = self.user
        user.bench.close_project()
        user.settle()
        gc.collect()
        began = time.perf_counter()
        user.bench.open(path)
        user.wait(user.gallery.count)
        self._app.processEvents()
        # The search for damage goes on behind the scenes, on another thread.
        user.wait(lambda: not (user.bench.engine.files.tasks or user.bench.thumbnails.busy))
        what = f"A project of {path.stat().st_size / 1e9:.1f} GB opens"
        return what, time.perf_counter() - began, "s", 2


def window(folder: Path) -> Iterator[Line]:
    watch = _Stopwatch()
    user = watch.user
    user.set_up(resources.DEMO_MODEL, digits(folder / "many.npz", IMAGES + 2000))
    jobs = (
        ("Attack", "PGD", {"steps": 3}),
        ("Uncertainty", None, {"passes": 10, "rate": 0.5}),
    )
    for step, title, settings in jobs:
        user.start(step, title, limit=IMAGES, **settings)
        delay = watch.delay_until_idle()
        yield f"Event loop's p99 delay during {title or step.lower()}", delay, "ms", 50
    assert user.gallery.count() == IMAGES
    yield "The gallery jumps to unseen images", watch.jumps(), "ms", 100
    plot = user.chart("PCS")
    user.space.board.area.ensureWidgetVisible(plot)
    actions: dict[str, Callable[[int], object]] = {
        "The plot pans": lambda n: plot.box.translateBy(x=0.01),
        "A click on a point fills the inspector": lambda n: user.click_point(
            plot, int(np.abs(plot.points - (0.3 + n / 40, 0.5)).sum(1).argmin())
        ),
    }
    for what, action in actions.items():
        yield what, watch.slowest(action), "ms", 100
    yield watch.opening(_large_project(folder))
    watch.close()


def _project_of_photos(folder: Path, count: int, size: tuple[int, int]) -> Path:
    """Distinct JPEGs with a photo's grain, and a network so small that it costs next to nothing."""
    import cv2
    import torch
    from torch import nn

    import fissure

    random, path = np.random.default_rng(0), folder / "photos.h5"
    grain = random.integers(24, size=(*size[::-1], 3), dtype=np.uint8)
    for number in range(count):
        scene = cv2.resize(random.integers(232, size=(12, 16, 3), dtype=np.uint8), size)
        file = folder / "photos" / str(number % 2) / f"IMG_{number:05}.jpg"
        file.parent.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(file), scene + grain, (cv2.IMWRITE_JPEG_QUALITY, 85))
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(3, 4, 16, 16), nn.ReLU(), nn.Flatten(), nn.Linear(784, 2))
    model = fissure.load_model(network.eval(), preset="torchvision", size=224, output="logits")
    with fissure.open_project(path) as project:
        fissure.run("accuracy", model, folder / "photos", project=project, limit=10)
    return path


def _resident_megabytes() -> float:
    return float(psutil.Process().memory_info().rss / 1e6)


def photos(folder: Path, count: int, size: tuple[int, int], kept: Path | None) -> Iterator[Line]:
    from PySide6.QtCore import QPoint, Qt

    if kept and kept.exists():
        path = Path(shutil.copy(kept, folder))
    else:
        path = _project_of_photos(folder, count, size)
        if kept:
            shutil.copy(path, kept)
    watch = _Stopwatch()
    user, viewer = watch.user, watch.user.space.viewer
    user.set_up(path)
    user.bench.score()
    yield "Event loop's p99 delay while they are scored", watch.delay_until_idle(), "ms", 50
    assert user.gallery.count() == count
    user.click(user.space.run_bar.images)
    user.click(user.gallery.expand)
    yield "The gallery, at full height, jumps to unseen photos", watch.jumps(), "ms", 100
    bar = user.gallery.images.verticalScrollBar()

    def scroll() -> None:
        for screen in range(_SCREENS):
            bar.setValue(bar.maximum() * screen // _SCREENS)
            watch.finish()

    before = _resident_megabytes()
    yield "Event loop's p99 delay while scrolling", watch.delay_until_idle(scroll), "ms", 50
    yield f"Memory gained over {_SCREENS} screens", _resident_megabytes() - before, "MB", 200
    bar.setValue(0)
    actions: dict[str, Callable[[int], object]] = {
        "A click on a photo fills the inspector": user.click_thumbnail,
        "An arrow fills the viewer": lambda _: (
            user.selection.enlarge(),
            user.qtbot.keyClick(viewer.canvas, Qt.Key.Key_Right),
        ),
        "The viewer zooms": lambda _: user.wheel(viewer.canvas, QPoint(200, 300), 1),
    }
    for what, action in actions.items():
        yield what, watch.slowest(action), "ms", 100
    yield watch.opening(path)
    watch.close()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    names = ["start_up", "growth", "window", "photos"]
    parser.add_argument("--parts", nargs="+", choices=names, default=names)
    parser.add_argument("--photos", type=int, default=PHOTOS, help="how many")
    parser.add_argument("--photo-size", type=int, nargs=2, default=(500, 375), metavar="PIXELS")
    parser.add_argument("--keep", type=Path, help="a file for the imported photos, to use again")
    parser.add_argument("--write", action="store_true", help="put the tables in the manual")
    chosen = parser.parse_args()
    of_photos = partial(
        photos, count=chosen.photos, size=tuple(chosen.photo_size), kept=chosen.keep
    )
    parts = dict(zip(names, (start_up, growth, window, of_photos), strict=True))
    tables: dict[str, list[str]] = {}
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(FISSURE_HOME=folder, FISSURE_PROJECTS=folder)
        for name in chosen.parts:
            heading = ["| Measure | Figure | Goal |", "|---" * 3 + "|"]
            lines = tables.setdefault("scale-photos" if name == "photos" else "scale", heading)
            for what, figure, unit, most in parts[name](Path(folder)):
                unit, outcome = (
                    unit if unit == "×" else f" {unit}",
                    "met" if figure < most else "missed",
                )
                lines.append(f"| {what} | {figure:.3g}{unit} | under {most:g}{unit}, {outcome} |")
                print(lines[-1], flush=True)
    if chosen.write:
        for name, lines in tables.items():
            publish("performance.md", name, "\n".join([*lines, "", f"{machine()}."]))
    return 0


if __name__ == "__main__":
    sys.exit(main())
