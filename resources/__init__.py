"""Files that ship with the application."""

from pathlib import Path

FOLDER = Path(__file__).resolve().parent
DEMO_MODEL = FOLDER / "demo" / "lenet5.pt"
DEMO_TEST = FOLDER / "demo" / "mnist-test.npz"
DEMO_TRAIN = FOLDER / "demo" / "mnist-train.npz"
GEARS_MODEL = FOLDER / "demo" / "gears.onnx"
GEARS_TEST = FOLDER / "demo" / "gears.zip"
GEARS_TRAIN = FOLDER / "demo" / "gears-training.zip"
ICON = FOLDER / "icon.svg"
