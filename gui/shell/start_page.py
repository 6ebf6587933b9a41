"""What a new user sees first."""

from functools import partial

from PySide6.QtCore import Qt
from PySide6.QtGui import QIcon, QShowEvent
from PySide6.QtWidgets import QLabel, QPushButton, QWidget

from fissure import resources
from fissure.engine.importers.registry import format_titles
from fissure.gui.common.theme import GAP
from fissure.gui.common.widgets import STRETCH, Elided, Text, button, column, empty, holder, row
from fissure.gui.setup.adding import AddMenus
from fissure.gui.state.preferences import Preferences
from fissure.gui.state.workbench import Workbench

_WIDTH, _RECENT_SHOWN = 620, 5


class StartPage(QWidget):
    def __init__(self, bench: Workbench, adder: AddMenus, preferences: Preferences) -> None:
        super().__init__()
        self._bench, self._preferences = bench, preferences
        logo = QLabel()
        logo.setPixmap(QIcon(str(resources.ICON)).pixmap(56, 56))
        slogan = Text("Find where an image classifier breaks, see why, and mend it.", "muted")
        heading = row(
            logo, column(Text("Fissure", scale=2.2, bold=True), slogan, gap=0), STRETCH, gap=2 * GAP
        )
        invitation = Text("Drop a model and labelled images here", scale=1.35, bold=True)
        kinds = Text(
            f"Models: {format_titles()}\n"
            "Images: a folder for each class, a table of labels, a zip file or arrays",
            "muted",
            wrap=True,
        )
        for text in (invitation, kinds):
            text.setAlignment(Qt.AlignmentFlag.AlignCenter)
        choosers = adder.model_button("Choose a model"), adder.images_button("Choose images")
        parts = (invitation, kinds, row(STRETCH, *choosers, STRETCH))
        self.target = holder(column(STRETCH, *parts, STRETCH, gap=2 * GAP, margin=3 * GAP), "drop")
        self.target.setMinimumHeight(220)
        self.photo_demo = button(
            "Try the photo demo",
            partial(bench.try_demo, photos=True),
            "primary",
            "A model that inspects gears on a conveyor belt. The pictures are computer-rendered.",
        )
        self.demo = button(
            "Try the digits demo",
            partial(bench.try_demo, photos=False),
            help="A small model that reads handwritten digits",
        )
        self.open = button("Open a project…", adder.project)
        self.recent: list[QPushButton] = []
        self._recent = column(gap=0)
        actions = row(self.photo_demo, self.demo, self.open, STRETCH)
        body = holder(column(heading, self.target, actions, self._recent, gap=2 * GAP))
        body.setFixedWidth(_WIDTH)
        self.setLayout(
            column(STRETCH, row(STRETCH, body, STRETCH), STRETCH, STRETCH, margin=2 * GAP)
        )

    def showEvent(self, event: QShowEvent) -> None:
        empty(self._recent)
        paths = self._preferences.recent()[:_RECENT_SHOWN]
        self._recent.addWidget(Text("Recent projects", bold=True))
        if not paths:
            self._recent.addWidget(Text("None yet. Projects are saved as you work.", "muted"))
        self.recent = [
            button(p.stem[:40], partial(self._bench.open, p), "quiet", str(p)) for p in paths
        ]
        for link, path in zip(self.recent, paths, strict=True):
            folder = Elided(str(path.parent), "muted", scale=0.85)
            self._recent.addLayout(row(link, folder, grow=folder))
