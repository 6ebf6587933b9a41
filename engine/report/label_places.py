"""Keeps the labels inside a plot clear of its points, in the window and in reports."""

import numpy as np

from fissure.engine.results.blocks import Landmark

_FARTHEST = 0.11  # of the plot's width and height, so that a label stays in the region it names
_HALF_SIZE = np.array([0.045, 0.07])
_STEPS = np.linspace(-_FARTHEST, _FARTHEST, 9)
_SHIFTS = np.array(sorted(((x, y) for x in _STEPS for y in _STEPS), key=lambda s: np.hypot(*s)))


def clear_place(landmark: Landmark, points: np.ndarray, spans: np.ndarray) -> np.ndarray:
    """The nearest place that hides the fewest points. `spans` are the plot's width and height."""
    origin = np.array([landmark.x, landmark.y])
    offsets = (points - origin) / np.maximum(spans, 1e-300)
    near = offsets[(np.abs(offsets) < _FARTHEST + _HALF_SIZE).all(1)]
    hidden = [(np.abs(near - shift) < _HALF_SIZE).all(1).sum() for shift in _SHIFTS]
    return origin + _SHIFTS[np.argmin(hidden)] * spans
