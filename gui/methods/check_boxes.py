"""A question that is answered by ticking any of several boxes."""

from collections.abc import Mapping, Sequence
from functools import partial

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QCheckBox, QWidget

from fissure.gui.common.theme import GAP
from fissure.gui.common.widgets import Text, button, column, flow, literal, row

_FEW = 4  # boxes, which need no help to be ticked all at once


class CheckBoxes(QWidget):
    edited = Signal()

    def __init__(self, question: str, offered: Mapping[str, str]) -> None:
        super().__init__()
        self.offered = dict(offered)
        self.boxes = {key: QCheckBox(literal(words)) for key, words in offered.items()}
        answers = flow(across=2 * GAP, down=GAP * 3 // 4)
        widest = max(box.sizeHint().width() for box in self.boxes.values())
        for box in self.boxes.values():
            box.setMinimumWidth(widest if len(offered) > _FEW else 0)  # many stand in columns
            box.toggled.connect(self.edited)
            answers.addWidget(box)
        heading = row(Text(question, scale=1.1, bold=True), gap=GAP // 2)
        for text, keys in (("All", list(offered)), ("None", [])) if len(offered) > _FEW else ():
            shortcut = button(text, partial(self.choose, keys), "quiet")
            shortcut.setStyleSheet("padding: 0 4px")
            heading.addWidget(shortcut)
        heading.addStretch()
        self.setLayout(column(heading, answers, gap=GAP * 3 // 4))
        self.setAccessibleName(question)

    @property
    def chosen(self) -> list[str]:
        return [key for key, box in self.boxes.items() if box.isChecked()]

    def choose(self, keys: Sequence[str]) -> None:
        for key, box in self.boxes.items():
            box.setChecked(key in keys)
