"""A label inside a plot keeps clear of the points."""

import numpy as np

from fissure.engine.report.label_places import clear_place
from fissure.engine.results.blocks import Landmark

LABEL, SPANS = Landmark("HL", 85, 0.2), np.array([100, 1])


def test_a_label_stays_where_nothing_is():
    assert clear_place(LABEL, np.array([[10, 0.9], [np.nan, 0]]), SPANS).tolist() == [85, 0.2]


def test_a_label_steps_aside_from_a_cluster_but_stays_near():
    points = np.random.default_rng(0).uniform([83, 0.17], [87, 0.23], (200, 2))
    place = clear_place(LABEL, points, SPANS)
    assert (np.abs(points - place) > [4, 0.06]).any(1).all()
    assert (np.abs(place - [85, 0.2]) <= [11, 0.11]).all()
