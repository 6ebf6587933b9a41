"""The window draws every kind of block."""

import numpy as np
import pytest
from PySide6.QtCore import QObject, QPointF, Qt, Signal
from PySide6.QtWidgets import QLabel

from fissure.engine.app.window.views import ResultView, RunEntry
from fissure.engine.jobs.run_info import Inputs, Label, RunInfo
from fissure.engine.results.alarms import alarms_of
from fissure.engine.results.blocks import (
    Condition,
    Curves,
    Group,
    Guide,
    Heatmap,
    Result,
    Series,
    Threshold,
)
from fissure.gui.results.board import ResultBoard
from fissure.gui.results.charts.cards import card_for
from fissure.gui.state.selection import Selection
from tests.engine.report.blocks import BY_WORD, COLUMNS, UnknownBlock


class NoThumbnails(QObject):
    arrived = Signal()

    def get(self, view, id):
        return None


def shown_on_a_board(qtbot, blocks):
    info = RunInfo(id="1", method="any", params={}, seed=0, inputs=Inputs())
    entry = RunEntry(info, "", "", sets={}, model_made=None, label=Label(), plan_source=None)
    selection = Selection(None)
    board = ResultBoard(selection, NoThumbnails(None), export=print)
    qtbot.addWidget(board)
    board.resize(900, 1600)
    board.show()
    result, alarms = Result(blocks=blocks), alarms_of(blocks)
    selection.show(ResultView(entry, result, COLUMNS, {}, (), np.arange(3), alarms))
    qtbot.waitUntil(lambda: all(card.isVisible() for card in board.cards.values()))
    return board, selection


def test_every_kind_of_block_gets_a_card_on_the_board(qtbot):
    blocks = (*BY_WORD.values(), BY_WORD["Dingo"])  # a repeated block is shown twice
    board, _ = shown_on_a_board(qtbot, blocks)
    for word, card in zip([*BY_WORD, "Dingo"], board.cards.values(), strict=True):
        assert card.window() is board
        assert word in [label.text() for label in card.findChildren(QLabel)]


def test_the_alarms_and_their_images_follow_the_slider(qtbot):
    # Images 0 and 1 should raise the alarm, and image 2 should not. Their values are 0, 1 and 2.
    alarm, other = (Group(op, (Condition("source", op, 2),)) for op in "<=")
    counts = {"missed": (0, 1, 2, 2), "false_alarms": (1, 1, 1, 0), "totals": (2, 1)}
    block = Threshold("Alarms", "", "x", alarm, other, (0, 0.5, 1.5, 2.5), **counts)
    board, selection = shown_on_a_board(qtbot, (block,))
    (card,) = board.cards.values()
    qtbot.mouseClick(card.missed, Qt.MouseButton.LeftButton)
    assert (card.missed.value.text(), selection.rows.tolist()) == ("50.0%", [0])
    qtbot.keyClick(card.slider, Qt.Key.Key_Right)
    assert (card.missed.value.text(), selection.rows.tolist()) == ("100.0%", [0, 1])
    qtbot.mouseClick(card.false_alarms, Qt.MouseButton.LeftButton)
    assert selection.rows.tolist() == [2]
    qtbot.keyClick(card.slider, Qt.Key.Key_End)
    assert (card.false_alarms.value.text(), selection.rows.tolist()) == ("0.0%", [])


def test_a_heatmap_of_two_rows_has_room_for_the_title_beside_them(qtbot):
    groups = (Group("ants", ()), Group("bees", ()))
    block = Heatmap("Confusions", "", "Prediction", "True class", groups, groups, ((0, 0, 1),))
    board, _ = shown_on_a_board(qtbot, (block,))
    (chart,) = (card.chart for card in board.cards.values())
    chart.resize(chart.width(), chart.minimumHeight())
    assert 2 * chart.box(0, 0).height() > chart.fontMetrics().horizontalAdvance("True class")


@pytest.mark.parametrize("x, y", [(0, 0), (0.5, 50), (0.99, 90), (1, 100), (1.5, 100)])
def test_the_labels_of_guides_are_whole_and_apart_wherever_the_lines_are(qtbot, x, y):
    guides = (Guide("x", x, "threshold"), Guide("y", y, "required"))
    block = Curves("Scores", "", "x", "y", (Series("One", (0, 1), (100, 0)),), (0, 100), guides)
    board, _ = shown_on_a_board(qtbot, (block,))
    (plot,) = (card.chart for card in board.cards.values())
    for width in (900, 400):
        board.resize(width, 400)
        qtbot.waitUntil(lambda width=width: width - 100 < plot.width() < width)
        plot.grab()  # which lays it out
        upright, level = (plot.guides.labels[guide] for guide in guides)
        assert upright.isVisible() and level.isVisible()
        first, second, room = (item.sceneBoundingRect() for item in (upright, level, plot.box))
        assert room.contains(first) and room.contains(second) and not first.intersects(second)
        crossing = plot.box.mapViewToScene(QPointF(x, y))
        assert min(abs(crossing.x() - edge) for edge in (first.left(), first.right())) < 3
        assert min(abs(crossing.y() - edge) for edge in (second.top(), second.bottom())) < 3


def test_an_unknown_kind_is_an_error():
    with pytest.raises(AssertionError, match="UnknownBlock"):
        card_for(UnknownBlock(), None, None, None)
