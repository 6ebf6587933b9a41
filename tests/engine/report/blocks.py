"""One block of every kind, each with a word that no other holds."""

from typing import get_args

import numpy as np
from msgspec import Struct

from fissure.engine.results.blocks import (
    Bars,
    Block,
    Cell,
    Curves,
    Finding,
    Gist,
    Group,
    Headline,
    Heatmap,
    NextStep,
    Note,
    Picture,
    Pictures,
    Scatter,
    Scenario,
    Scenarios,
    Series,
    Table,
    Threshold,
    Verdict,
)

COLUMNS = {"source": np.arange(3), "x": np.array([0.0, 1, 2]), "y": np.array([2.0, 0, 1])}
_ALL = (Group("all", ()),)
_SERIES = (Series("line", x=(0, 1, 2), y=(2, 0, 1)),)
_AXES = {"caption": "", "x_label": "x", "y_label": "y"}
BY_WORD = {
    "Aardvark": Verdict("pass", "Aardvark"),
    "Badger": Headline("Badger", "1"),
    "Coyote": Finding("Coyote", ()),
    "Dingo": Note("Dingo"),
    "Egret": Table("Egret", "", header=("name",), rows=((Cell("cell"),),)),
    "Ferret": Curves("Ferret", series=_SERIES, **_AXES),
    "Gecko": Scatter("Gecko", x_column="source", y_column="source", groups=_ALL, **_AXES),
    "Heron": Bars("Heron", bars=_ALL, heights=(3,), details=("3 of 3",), **_AXES),
    "Ibis": Heatmap("Ibis", rows=_ALL, columns=_ALL, cells=((0, 0, 3),), **_AXES),
    "Jackal": Scenarios((Scenario("ordinary", "Jackal", "pass", "It is.", required=True),)),
    "Koala": NextStep("Koala", "3 of 3"),
    "Lemur": Pictures("Lemur", "", (Picture("first", "", shown=(), images=()),)),
    "Marmot": Threshold("Marmot", "", "x", *_ALL, *_ALL, (0.25, 0.5), (0, 1), (2, 1), (3, 3)),
    "Narwhal": Gist("Narwhal"),
}
assert {type(block) for block in BY_WORD.values()} == set(get_args(Block))


class UnknownBlock(Struct, frozen=True):
    title: str = ""
    x_label: str = ""
    y_label: str = ""
