"""Tries a built app as its user would: from another folder, with an empty environment.

python -m scripts.executable.check dist/cpu [--installer FILE] [--only NAME…] [--skip NAME…]
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from fissure import __version__, resources
from scripts.executable import dlls, installation, samples, window
from scripts.executable.app import App, Failed, expect, program_in

TEST_FILES = Path(__file__).resolve().parents[2] / "tests/engine"
KERAS_FILES = TEST_FILES / "importers/keras/releases"
_NETWORK = ("HF_", "HTTP_PROXY", "HTTPS_PROXY", "SSL_CERT_")
_PROGRAM = """
import torch
from timm.layers import Linear
from torch import nn
from torchvision.ops import nms

def load_model():
    assert len(nms(torch.tensor([[0.0, 0, 1, 1]] * 2), torch.ones(2), 0.5)) == 1  # compiled code
    model = nn.Sequential(
        nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2),
        nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(),
        Linear(400, 120), nn.ReLU(), Linear(120, 84), nn.ReLU(), Linear(84, 10),
    )
    model.load_state_dict(torch.load("lenet5.pt"))
    return model
"""


class Checks:
    """Each public method is one. `demo` makes the project that `pdf` and `onnx` read."""

    def __init__(self, app: App, dist: Path) -> None:
        self._app, self._dist = app, dist
        with np.load(resources.DEMO_TEST) as file:
            images, labels = file["images"][:200], file["labels"][:200]
        np.savez(app.home / "digits.npz", images=images, labels=labels)
        np.savez(app.home / "few.npz", images=images[:10], labels=labels[:10])
        shutil.copy(resources.DEMO_MODEL, app.home / "lenet5.pt")

    def libraries(self) -> None:
        """On Windows. That the app starts proves nothing, since its builder has more than users."""
        if sys.platform == "win32":
            lacking = dlls.missing(dlls.imports_in(self._app.program.parent))
            expect(not lacking, f"These are neither in the app nor part of Windows: {lacking}")

    def version(self) -> None:
        said = self._app.run("--version").stdout
        expect(said.strip() == f"fissure {__version__}", f"It says {said!r}.")
        refusal = self._app.run("ε.onnx")
        expect(refusal.returncode == 2 and "ε.onnx is neither" in refusal.stderr, refusal.stderr)

    def demo(self) -> None:
        found = self._app.json("demo", "--out", "demo")
        summary = found["summary"]
        expect(0 < summary["robust_accuracy"] < summary["clean_accuracy"], str(summary))
        page = Path(found["report"]).read_text("utf-8")
        expect(summary["verdict"] in page and "data:image/" in page, "The report lacks its parts.")

    def photo_demo(self) -> None:
        found = self._app.json("demo", "--photos", "--limit", "10", "--out", "gears")
        expect(found["summary"]["clean_accuracy"] > 0.5, str(found["summary"]))
        expect("gears.onnx" in Path(found["report"]).read_text("utf-8"), "It is not the gears'.")

    def pdf(self) -> None:
        self._app.json("report", "demo/demo.h5", "--to", "report.pdf")
        content = (self._app.home / "report.pdf").read_bytes()
        expect(content.startswith(b"%PDF") and b"/Image" in content, "The PDF has no pictures.")

    def onnx(self) -> None:
        self._app.json("export", "demo/demo.h5", "1", "--to", "lenet5.onnx")
        found = self._app.json("check", "--model", "lenet5.onnx", "--data", "digits.npz")
        expect(found["accuracy"] > 0.95, str(found))

    def keras(self) -> None:
        """The labels are TensorFlow's own predictions, on standard normal noise."""
        noise = np.load(KERAS_FILES / "images.npy").transpose(0, 2, 3, 1)
        labels = np.load(KERAS_FILES / "2-nested.keras.npy").argmax(1)
        np.savez(self._app.home / "noise.npz", images=(noise / 8 + 0.5).clip(0, 1), labels=labels)
        shutil.copy(KERAS_FILES / "2-nested.keras", self._app.home / "net.keras")
        scaling = ("--scale", "1", "--mean", "0.5", "--std", "0.125", "--channels", "rgb")
        found = self._app.json("check", "--model", "net.keras", "--data", "noise.npz", *scaling)
        expect((found["classes"], found["accuracy"]) == (5, 1), str(found))

    def timm(self) -> None:
        """Downloads 47 MB, so it is told how this computer reaches the network."""
        told = {k: v for k, v in os.environ.items() if k.upper().startswith(_NETWORK)}
        model = "timm/resnet18.a1_in1k"
        found = self._app.json("check", "--model", model, "--data", "few.npz", **told)
        expect((found["classes"], found["input_shape"]) == (1000, [3, 224, 224]), str(found))

    def tflite(self) -> None:
        """The labels are LiteRT's own answers, on an int8 file."""
        model = samples.int8_tflite(self._app.home)
        found = self._app.json("check", "--model", model, "--data", "tflite.npz")
        expect(found["accuracy"] == 1, str(found))

    def transformers(self) -> None:
        """The labels are the library's own answers. The app holds only a part of that library."""
        for model in samples.transformers_folders(self._app.home):
            found = self._app.json("check", "--model", model, "--data", f"{model}.npz")
            expect(found["accuracy"] == 1, str(found))

    def ultralytics(self) -> None:
        model = samples.yolo_checkpoint(self._app.home)
        found = self._app.json("check", "--model", model, "--data", "yolo.npz")
        expect(found["accuracy"] == 1, str(found))

    def teachable_machine(self) -> None:
        """Its zip holds a TF.js model."""
        model = samples.teachable_machine_zip(self._app.home)
        found = self._app.json("check", "--model", model, "--data", "colours")
        expect(found["accuracy"] == 1, str(found))

    def safetensors(self) -> None:
        save_file(torch.load(resources.DEMO_MODEL), self._app.home / "lenet5.safetensors")
        found = self._app.json("check", "--model", "lenet5.safetensors", "--data", "digits.npz")
        expect(found["accuracy"] > 0.95, str(found))

    def images(self) -> None:
        """HEIC and JPEG-LS each need a compiled decoder."""
        folder = self._app.home / "scans"
        samples.jpeg_ls_dicom(folder / "0" / "scan.dcm")
        shutil.copytree(TEST_FILES / "data/heic", folder / "1")
        found = self._app.json("check", "--model", "lenet5.pt", "--data", "scans")
        expect(found["images"] == len([*folder.glob("*/*")]), str(found))

    def program(self) -> None:
        (self._app.home / "net.py").write_text(_PROGRAM, "utf-8")
        model = ("--model", "net.py:load_model", "--trust-code")
        found = self._app.json("check", *model, "--data", "digits.npz")
        expect(found["accuracy"] > 0.95, str(found))

    def training(self) -> None:
        """torch's optimisers import parts of it that nothing else does."""
        shutil.copy(resources.DEMO_TRAIN, self._app.home / "train.npz")
        found = self._app.json(
            *("run", "train", "--project", "trained.h5", "--set", "epochs=1"),
            *("--data", "digits.npz", "--train-data", "train.npz"),
        )
        expect(found["summary"]["accuracy"] > 0.8, str(found))

    def cluster(self) -> None:
        """Its workers are the app itself, started again."""
        found = self._app.json(
            *("run", "fgsm", "--project", "cluster.h5", "--cluster", "local"),
            *("--model", "lenet5.pt", "--data", "digits.npz", "--set", "epsilon=0.3"),
        )
        expect(found["summary"]["robust_accuracy"] < 0.5, str(found))

    def window(self) -> None:
        """Only Linux has xdotool. Elsewhere the window is given a model and images to set up."""
        app, wanted = self._app, "accuracy"
        if sys.platform == "linux":
            window.work_on_the_demo(app, self._dist / "window.png")
            wanted = "uncertainty"
        else:
            files = (app.home / "lenet5.pt", app.home / "digits.npz")
            with window.ending(app.open_window(*files)) as process:
                window.wait_for("the images were scored", lambda: self._has_run(wanted), process)
        for log in app.home.rglob("fissure.log"):
            expect("Traceback" not in (text := log.read_text("utf-8")), text)
        expect(self._has_run(wanted), f"The window saved no finished run of {wanted}.")

    def _has_run(self, method: str) -> bool:
        project = next(self._app.projects.glob("*.h5"), None)
        shown = self._app.run("show", project, "--json") if project else None
        runs = json.loads(shown.stdout)["runs"] if shown and shown.returncode == 0 else []
        return any(run["complete"] and run["method"] == method for run in runs)


NAMES = [name for name in vars(Checks) if not name.startswith("_")]


@contextmanager
def installed(dist: Path, installer: Path | None) -> Iterator[App]:
    """A copy, in a folder with an awkward name, so that nothing is found by its old place."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        home, name = (
            Path(scratch, "Zoë 图片"),
            "Fissure.app" if sys.platform == "darwin" else "fissure",
        )
        if installer:
            with installation.installed_by(installer, home / "apps" / name):
                yield App(program_in(home / "apps"), home)
        else:
            shutil.copytree(dist / name, home / "apps" / name, symlinks=True)
            yield App(program_in(home / "apps"), home)


def failures(checks: Checks, names: list[str]) -> list[str]:
    failed = []
    for name in names:
        try:
            getattr(checks, name)()
        except (Failed, OSError, LookupError, ValueError, subprocess.SubprocessError):
            traceback.print_exc()
            failed.append(name)
        print(f"{name}: {'FAILED' if name in failed else 'passed'}", flush=True)
    return failed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("dist", type=Path, help="the folder that holds the app, such as dist/cpu")
    parser.add_argument("--installer", type=Path, help="on Windows: install it, and uninstall it")
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--skip", nargs="+", choices=NAMES, default=[])
    options = parser.parse_args()
    names = [name for name in NAMES if name in options.only and name not in options.skip]
    with installed(options.dist, options.installer) as app:
        failed = failures(Checks(app, options.dist), names)
    if failed:
        sys.exit(f"The app failed these checks: {', '.join(failed)}")


if __name__ == "__main__":
    main()
