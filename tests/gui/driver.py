"""Uses the window as a person does: with drops, clicks and keys."""

import numpy as np
from PySide6.QtCore import QMimeData, QPoint, QPointF, Qt, QUrl
from PySide6.QtGui import QDragEnterEvent, QDropEvent, QMouseEvent, QWheelEvent
from PySide6.QtWidgets import QApplication

from fissure import resources
from fissure.engine.core.paths import projects_folder
from fissure.engine.jobs.method import Step
from fissure.gui.results.charts.cards import ChartCard
from fissure.gui.setup.readings_dialog import ReadingsDialog
from fissure.gui.shell.window import MainWindow

LEFT, NO_KEY = Qt.MouseButton.LeftButton, Qt.KeyboardModifier.NoModifier
PATIENCE = 240_000  # ms; only a failing test waits this long


class Driver:
    def __init__(self, qtbot):
        self.qtbot = qtbot
        self.window = MainWindow()
        self.window.setMaximumSize(4096, 4096)  # or Windows would hold it within a smaller screen
        self.window.resize(1366, 768)
        self.window.show()
        self.bench, self.space = self.window.bench, self.window.workspace
        self.selection, self.inspector = self.bench.selection, self.space.inspector
        self.gallery, self.panel = self.space.gallery, self.space.method_panel
        self.projects_folder = projects_folder()
        self.errors = []
        self.bench.failed.connect(self.errors.append)

    def wait(self, condition):
        self.qtbot.waitUntil(lambda: bool(condition()), timeout=PATIENCE)

    def settle(self, *, errors=0):
        self.wait(lambda: self.bench.engine.idle)
        self.qtbot.wait(20)  # for layouts, and the thumbnails that they ask for
        self.wait(lambda: self.bench.engine.idle)
        found, self.errors[:] = list(self.errors), []
        assert len(found) == errors, found

    def close(self):
        if self.window.isVisible():
            self.window.close()
            self.wait(lambda: not self.window.isVisible())

    def drop(self, *paths, on=None):
        mime = QMimeData()
        mime.setUrls([QUrl.fromLocalFile(str(path)) for path in paths])
        point = on.mapTo(self.window, on.rect().center()) if on else QPoint(1200, 400)
        copy = Qt.DropAction.CopyAction
        entering = QDragEnterEvent(QPointF(point), copy, mime, LEFT, NO_KEY)
        QApplication.sendEvent(self.window, entering)
        assert entering.isAccepted()
        QApplication.sendEvent(self.window, QDropEvent(QPointF(point), copy, mime, LEFT, NO_KEY))

    def set_up(self, *paths):
        self.drop(*paths)
        self.settle()

    def set_up_for_training(self, folder, digits, *, evaluation, training):
        """Brings the demo's model, with so many digits of each kind."""
        for name, rows in (("first", slice(evaluation)), ("second", slice(100, 100 + training))):
            np.savez(folder / f"{name}.npz", images=digits[0][rows], labels=digits[1][rows])
        self.set_up(folder / "first.npz")
        self.drop(folder / "second.npz", on=self.space.setup.training)
        self.settle()
        self.set_up(resources.DEMO_MODEL)

    def click(self, widget, at=None):
        assert widget.isVisible() and widget.isEnabled()
        self.qtbot.mouseClick(widget, LEFT, pos=at or widget.rect().center())

    def drag(self, widget, points):
        points = [QPointF(*point) for point in points]
        self.qtbot.mousePress(widget, LEFT, pos=points[0].toPoint())
        for point in points[1:]:
            where = (point, widget.mapToGlobal(point))
            move = QMouseEvent(
                QMouseEvent.Type.MouseMove, *where, Qt.MouseButton.NoButton, LEFT, NO_KEY
            )
            QApplication.sendEvent(widget, move)
        self.qtbot.mouseRelease(widget, LEFT, pos=points[-1].toPoint())

    def wheel(self, widget, at, notches):
        where, turn = (QPointF(at), QPointF(widget.mapToGlobal(at))), QPoint(0, 120 * notches)
        state = (Qt.MouseButton.NoButton, NO_KEY, Qt.ScrollPhase.NoScrollPhase, False)
        QApplication.sendEvent(widget, QWheelEvent(*where, QPoint(), turn, *state))

    def type(self, editor, text):
        editor.selectAll()
        self.qtbot.keyClick(editor, Qt.Key.Key_Delete)
        self.qtbot.keyClicks(editor, str(text))

    def choose(self, box, text):
        """Opens the list, and clicks the line."""
        line = box.findText(text)
        assert line >= 0, text
        box.showPopup()
        box.view().setCurrentIndex(box.model().index(line, 0))
        self.qtbot.keyClick(box.view(), Qt.Key.Key_Return)
        assert box.currentText() == text

    def tick(self, question, keys):
        for key, box in question.boxes.items():
            if box.isChecked() != (key in keys):
                self.click(box, QPoint(6, box.height() // 2))

    def go_to(self, step):
        steps = self.space.sidebar.steps
        item = self.space.sidebar.step_item(step)
        self.click(steps.viewport(), steps.visualItemRect(item).center())
        assert self.bench.step == step

    def readings(self, topic):
        """Opens the choice for a guess, and waits for the scores."""
        self.click(self.space.setup.confirm[topic])
        self.settle()
        return next(one for one in self.window.findChildren(ReadingsDialog) if one.isVisible())

    def state(self, topic, name):
        dialog = self.readings(topic)
        self.click(next(row for row in dialog.rows if row.reading.name == name))
        self.click(dialog.use)
        self.settle()

    def start(self, step, title=None, **settings):
        self.go_to(Step(step))
        if title:
            self.choose(self.panel.methods, title)
        if self.panel.again.isVisible():
            self.click(self.panel.again)
        for key, value in settings.items():
            editor = self.panel.form.editors[key]
            if not editor.isVisible():
                self.click(self.panel.more)
            if hasattr(editor, "boxes"):
                self.tick(editor, value.split(","))
            else:
                (self.choose if hasattr(editor, "showPopup") else self.type)(editor, value)
        self.click(self.panel.run_button)

    def run(self, step, title=None, **settings):
        self.start(step, title, **settings)
        self.settle()
        assert self.view.entry.info.complete

    @property
    def view(self):
        return self.selection.view

    def shown(self, column):
        """That column, for the images in the gallery, in their order."""
        assert self.gallery.count() == len(self.selection.rows)
        return self.view.columns[column][self.selection.rows]

    def cards(self, kind):
        return [card for card in self.space.board.cards.values() if isinstance(card, kind)]

    def chart(self, title):
        charts = (card.chart for card in self.cards(ChartCard))
        return next((chart for chart in charts if chart.accessibleName().startswith(title)), None)

    def click_thumbnail(self, place):
        images = self.gallery.images
        if not images.isVisible():
            self.click(self.space.run_bar.images)
        self.click(images.viewport(), images.visualRect(images.model().index(place, 0)).center())
        self.wait(lambda: self.inspector.shown)

    def click_point(self, plot, point):
        x, y = np.rint(plot.on_screen(plot.points)[point]).astype(int).tolist()
        self.click(plot.canvas.viewport(), QPoint(x, y))
