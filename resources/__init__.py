"""Files that ship with the application."""

from pathlib import Path

FOLDER = Path(__file__).resolve().parent
DEMO_MODEL = FOLDER / "demo" / "lenet5.pt"
DEMO_TEST = FOLDER / "demo" / "mnist-test.npz"
DEMO_TRAIN = FOLDER / "demo" / "mnist-train.npz"
ICON = FOLDER / "icon.svg"
