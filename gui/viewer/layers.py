"""The pictures that can be shown of one image."""

from dataclasses import dataclass, replace

import numpy as np
import pyqtgraph as pg
from PySide6.QtCore import QRectF, QSizeF
from PySide6.QtGui import QImage

from fissure.engine.app.window.views import Inspection
from fissure.engine.core.wording import how_sure
from fissure.engine.results.difference_image import magnified
from fissure.gui.common.widgets import to_image


@dataclass(frozen=True, eq=False)
class Layer:
    title: str
    levels: tuple[np.ndarray, ...]  # HWC bytes; any after the first are smaller copies
    frame: QRectF  # where the model's input lies in it, which ties the layers together
    note: str = ""
    tone: str = "muted"  # the note's colour role
    outlined: bool = False
    change: np.ndarray | None = None  # in levels, if that is what the colours stand for
    heat: QImage | None = None

    @classmethod
    def of(cls, title: str, pixels: np.ndarray) -> "Layer":
        """From HWC floats in [0,1], of the model's input size."""
        height, width, channels = pixels.shape
        levels = np.rint(pixels[..., : 3 if channels >= 3 else 1].clip(0, 1) * 255)
        return cls(title, (np.ascontiguousarray(levels, np.uint8),), QRectF(0, 0, width, height))

    @property
    def size(self) -> QSizeF:
        return QSizeF(self.levels[0].shape[1], self.levels[0].shape[0])

    def values_at(self, x: int, y: int) -> list[str]:
        """One for each channel, from 0 to 255."""
        if self.change is None:
            return [str(value) for value in self.levels[0][y, x]]
        steps = (round(float(value), 1) for value in self.change[y, x])
        return [f"{step:+g}".replace("-", "−") if step else "0" for step in steps]


@dataclass(frozen=True)
class Layers:
    original: Layer
    change: Layer | None  # None, like the result, if the image is unchanged
    result: Layer | None
    photo: Layer | None  # None if the model is given the image as it is

    @classmethod
    def of(cls, shown: Inspection) -> "Layers":
        title = "Original" if shown.changed else "What the model sees"
        original = _with_answer(Layer.of(title, shown.original), shown, shown.before)
        change = result = photo = None
        if shown.changed:
            difference = shown.result - shown.original
            picture, factor = magnified(difference)
            largest = f"up to {round(float(np.abs(difference).max()) * 255, 1):g} of 255"
            change = Layer.of(f"Change ×{factor}", picture)
            change = replace(change, change=difference * 255, note=largest)
            result = _with_answer(Layer.of("Result", shown.result), shown, shown.after)
        if whole := shown.photo:
            height, width, _ = whole.levels[0].shape
            frame = QRectF(*whole.frame)
            cropped = not frame.adjusted(-0.5, -0.5, 0.5, 0.5).contains(QRectF(0, 0, width, height))
            seen = "the outlined part" if cropped else "all of it"
            note = f"{width}×{height}; the model sees {seen}"
            photo = Layer("Whole photo", whole.levels, frame, note, outlined=True)
        return cls(original, change, result, photo)

    def under_heat(self, heat: np.ndarray) -> "Layers":
        """`heat` has a map from 0 to 1 for the original, and one for the result."""
        shades = pg.colormap.get("viridis").getLookupTable(nPts=256, alpha=False)
        before, after = (to_image(shades[np.rint(one * 255).astype(np.uint8)]) for one in heat)
        return replace(
            self,
            original=replace(self.original, heat=before),
            result=self.result and replace(self.result, heat=after),
            photo=self.photo and replace(self.photo, heat=before),
        )


def _with_answer(layer: Layer, shown: Inspection, probabilities: np.ndarray) -> Layer:
    if not len(probabilities):
        return layer
    answer = int(probabilities.argmax())
    tone = "muted" if shown.label is None else "good" if answer == shown.label else "bad"
    note = f"{shown.class_names[answer]}, {how_sure(probabilities[answer])}"
    return replace(layer, note=note, tone=tone)
