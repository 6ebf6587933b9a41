"""A label inside a plot keeps clear of the points, and of other labels."""

import numpy as np
import pytest
from matplotlib.figure import Figure

from fissure.engine.report.label_places import clear_place
from fissure.engine.report.plots import draw
from fissure.engine.results.blocks import Curves, Guide, Landmark, Series

LABEL, SPANS = Landmark("HL", 85, 0.2), np.array([100, 1])


def test_a_label_stays_where_nothing_is():
    assert clear_place(LABEL, np.array([[10, 0.9], [np.nan, 0]]), SPANS).tolist() == [85, 0.2]


def test_a_label_steps_aside_from_a_cluster_but_stays_near():
    points = np.random.default_rng(0).uniform([83, 0.17], [87, 0.23], (200, 2))
    place = clear_place(LABEL, points, SPANS)
    assert (np.abs(points - place) > [4, 0.06]).any(1).all()
    assert (np.abs(place - [85, 0.2]) <= [11, 0.11]).all()


@pytest.mark.parametrize("x, y", [(0, 0), (1, 91), (1, 100), (1.5, 96)])
def test_the_labels_of_guides_are_whole_and_apart(monkeypatch, x, y):
    figures, subplots = [], Figure.subplots
    monkeypatch.setattr(Figure, "subplots", lambda self: figures.append(self) or subplots(self))
    guides = (Guide("x", x, "threshold"), Guide("y", y, "required"))
    draw(Curves("", "", "x", "y", (Series("", (0, 1), (100, 0)),), (0, 100), guides), {}, "png")
    (figure,) = figures
    first, second = (text.get_window_extent() for text in figure.axes[0].texts)
    assert figure.bbox.count_contains([*first.corners(), *second.corners()]) == 8
    assert not first.overlaps(second)
