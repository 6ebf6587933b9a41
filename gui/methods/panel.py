"""Above the results: the current step's tools, their settings, and the button that runs one."""

import time
from collections.abc import Mapping

from msgspec.structs import replace
from PySide6.QtCore import Qt, QTimer, Signal
from PySide6.QtWidgets import QApplication, QComboBox, QFrame

from fissure.engine.app.window.views import MethodView, too_few_against_attacker
from fissure.engine.core.errors import UserError
from fissure.engine.jobs.method import Step, Takes
from fissure.engine.jobs.run_info import RunInfo
from fissure.engine.worker import Task
from fissure.gui.common.theme import GAP, icon
from fissure.gui.common.widgets import (
    Text,
    button,
    column,
    disable,
    holder,
    literal,
    named,
    restyle,
    row,
    tip,
)
from fissure.gui.methods.form import MethodForm
from fissure.gui.methods.pickers import SetPicker
from fissure.gui.methods.tool_cards import ToolCards
from fissure.gui.state.activities import duration_text
from fissure.gui.state.workbench import Workbench


class MethodPanel(QFrame):
    checked = Signal()  # the run button now says whether the method can run

    def __init__(self, bench: Workbench) -> None:
        super().__init__()
        self.setObjectName("toolbar")
        self._bench = bench
        self._methods: list[MethodView] = []
        self._forms: dict[str, MethodForm] = {}
        self._suggested: dict[str, dict[str, object]] = {}
        self._last_used: dict[str, str] = {}
        self._kept_open: set[str] = set()  # other methods' forms make way for their results
        self._estimated: object = None
        self._pressed: tuple[object, float] = None, 0
        self._followed: object = None  # the run whose method was last brought up
        self.methods = named(QComboBox(maxVisibleItems=20), "Method")
        self.methods.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToContents)
        self.methods.activated.connect(self._method_chosen)
        self.tools = ToolCards(bench)
        self.tools.chosen.connect(self._bring_up)
        self.tools.more.clicked.connect(self.methods.showPopup)
        self.all_tools = button("Tools", bench.show_nothing, "quiet", "Choose another tool")
        self._title = Text(scale=1.15, bold=True)
        self._about = Text(role="muted", scale=0.9, wrap=True)
        self.more = button("More settings", self._update, "quiet")
        self.more.setCheckable(True)
        self.usual = button(
            "Reset", lambda: self.form.reset(), "quiet", "Back to the usual settings"
        )
        self.run_button = button("Run", self._run, "primary")
        self.run_button.setMinimumWidth(96)
        self.remark = Text("", "muted", scale=0.85)
        self.complaint = Text("", "bad", wrap=True)
        self._body = column()
        self._settle = QTimer(self, singleShot=True, interval=400)
        self._settle.timeout.connect(self._estimate)
        self.again = button("", self._show_settings, help="Show its settings, to run it again")
        buttons = (self.usual, self.more, self.again)
        top = row(
            self.all_tools, self._title, self.methods, self._about, *buttons, grow=self._about
        )
        bottom = row(self._body, column(self.remark, self.run_button, None, gap=1), grow=self._body)
        self._settings = holder(column(bottom, self.complaint, gap=2))
        self.setLayout(column(self.tools, top, self._settings, gap=GAP // 2, margin=GAP))
        bench.changed.connect(self._update)
        bench.recalled.connect(self._recall)

    @property
    def method(self) -> MethodView | None:
        return self._methods[self.methods.currentIndex()] if self._methods else None

    @property
    def form(self) -> MethodForm:
        assert self.method
        return self._forms[self.method.name]

    @property
    def picker(self) -> SetPicker | None:
        return self.form.images if self.method else None

    def _method_chosen(self) -> None:
        if method := self.method:
            self._last_used[method.step] = method.name
        self._update()

    def _follow_suggestions(self) -> None:
        earlier, self._suggested = self._suggested, self._bench.overview.suggested
        if earlier != self._suggested:
            for name in self._forms.keys() & {*earlier, *self._suggested}:
                self._forms[name].suggest(self._suggested.get(name, {}))

    def _update(self) -> None:
        bench = self._bench
        self._follow_suggestions()
        known = bench.catalogue.methods if bench.catalogue else ()
        methods = [method for method in known if method.step == bench.step]
        if methods != self._methods:
            self._methods = methods
            self.methods.clear()
            for place, offered in enumerate(methods):
                self.methods.addItem(offered.title, offered.name)
                help = tip(offered.about, offered.title)
                self.methods.setItemData(place, help, Qt.ItemDataRole.ToolTipRole)
            self.methods.setCurrentIndex(max(self.methods.findData(self._first_offered()), 0))
        shown = bench.overview.run(bench.shown_run)
        if shown and bench.shown_run != self._followed:
            self.methods.setCurrentIndex(max(self.methods.findData(shown.info.method), 0))
        self._followed = shown and bench.shown_run
        method = self.method
        if method is None:
            return
        self.tools.setVisible(shown is None)
        self.tools.show_methods(methods, method.name)
        self.all_tools.setVisible(shown is not None and len(methods) > 1)
        self.all_tools.setIcon(icon("arrow-left", "accent"))
        self.methods.setVisible(len(methods) > 1)
        self._title.setVisible(len(methods) == 1)
        self._title.setText(method.title)
        self._about.setText(method.about)
        self._about.explain(f"{method.about}\n\n{method.paper}".strip())
        self.methods.setToolTip(tip(method.about, method.title))
        self.run_button.setText(method.title if method.gives_verdict else "Run")
        resumable = shown is not None and bench.state_of(shown) == "stopped"
        restyle(self.run_button, "role", "" if resumable else "primary")
        if method.name not in self._forms:
            self._add_form(method)
        for name, form in self._forms.items():
            form.setVisible(name == method.name)
        self.form.unfold(self.more.isChecked())
        self.form.follow(bench)
        own_run = bool(shown and shown.info.method == method.name)
        folded = own_run and method.name not in self._kept_open
        self._settings.setVisible(not folded)
        self.more.setVisible(not folded)
        self.again.setVisible(folded)
        self.again.setText(literal(f"{self.run_button.text()} again…"))
        self._check()

    def _first_offered(self) -> str | None:
        """The method last used or recommended, or, without a model, one that needs none."""
        bench = self._bench
        if bench.step in self._last_used or bench.overview.model:
            return self._last_used.get(bench.step) or self.tools.recommended()
        return next((m.name for m in self._methods if Takes.MODEL not in m.takes), None)

    def _add_form(self, method: MethodView) -> None:
        assert self._bench.catalogue
        titles = {known.name: known.title for known in self._bench.catalogue.methods}
        form = self._forms[method.name] = MethodForm(method, titles)
        form.follow(self._bench)
        form.suggest(self._suggested.get(method.name, {}))
        form.edited.connect(self._check)
        form.submitted.connect(self.run_button.click)
        self._body.addWidget(form)

    def _show_settings(self) -> None:
        if run := self._bench.overview.run(self._bench.shown_run):
            self._recall(replace(run.info, params=run.info.params | run.info.asked))

    def _recall(self, run: RunInfo) -> None:
        self._bring_up(run.method)
        if self.form.asks_questions:  # such a form is too tall to stand above a result
            self._bench.show_nothing()
        else:
            self._kept_open.add(run.method)
            self._update()
        self.form.recall(run)
        self._unfold_changes()

    def open(self, name: str) -> bool:
        """Goes to a method's form as it stands, and says whether there is one."""
        method = self._bench.catalogue.method(name) if self._bench.catalogue else None
        if method is None:
            return False
        if method.is_baseline:  # it stands for Set up
            self._bench.score()
            return False
        self._bench.go_to(method.step)
        self._bench.show_nothing()
        self._bring_up(name)
        return True

    def propose(self, name: str, settings: Mapping[str, object], other: str | None = None) -> None:
        """Opens a method's form with these settings, and the usual ones for the rest.

        `other` is the second model, for a method that takes one.
        """
        if self.open(name):
            self.form.reset()
            self.form.fill(settings)
            self.form.set_against(self._bench.overview.latest.get(other or ""))
            self._unfold_changes()

    def _bring_up(self, name: str) -> None:
        self.methods.setCurrentIndex(self.methods.findData(name))
        self._method_chosen()

    def _unfold_changes(self) -> None:
        if self.form.changed(advanced_only=True) and not self.more.isChecked():
            self.more.click()

    def _check(self) -> None:
        assert self.method
        overview = self._bench.overview
        self.form.show_automatic(overview.automatic.get(self.method.name, {}))
        problem = obstacle = overview.obstacles.get(self.method.name, "")
        try:
            self.form.request()
        except UserError as error:
            problem = problem or str(error)
        remark = problem or self._forewarning()
        restyle(self.complaint, "role", "bad" if problem and not obstacle else "warning")
        self.complaint.setText(remark)
        self.complaint.setVisible(bool(remark))
        disable(self.run_button, problem)
        self._show_changes()
        self.checked.emit()
        if problem or self._question() != self._estimated:
            self._estimated = None
            self.remark.setText(" ")
            self._settle.start()

    def _show_changes(self) -> None:
        """A setting that is folded away must not count unseen."""
        hidden = len(self.form.changed(advanced_only=True))
        more = f"More settings ({hidden} changed)" if hidden else "More settings"
        self.more.setText("Fewer settings" if self.more.isChecked() else more)
        self.usual.setVisible(bool(self.form.changed()) and not self._settings.isHidden())

    def _forewarning(self) -> str:
        """Says beforehand why an audit or hardening could not pass."""
        assert self.method
        bench = self._bench
        model = bench.overview.model
        data = bench.overview.data.get(bench.overview.chosen.data or "")
        if not self.method.gives_verdict or bench.shown_run or not (model and data):
            return ""
        if not data.labelled:
            return "The images have no labels, so an audit can fail the model but not pass it."
        settings = self.form.values()
        require = settings.get("require")
        training = bench.overview.data.get(bench.overview.chosen.train_data or "")
        few = too_few_against_attacker(model, training)
        attacker = isinstance(require, tuple) and "attacker" in require
        if self.method.step == Step.HARDEN and attacker and few:
            return (
                "With so few training images, expect little against an attacker. Hardening "
                "against poor images alone needs far fewer."
            )
        if "architecture" in model.assumed:
            return "Until the architecture is confirmed in Set up, an audit can fail but not pass."
        for guess in bench.overview.guesses:
            if guess.prevents_pass:
                return f"Until you confirm {guess.subject} in Set up, an audit cannot pass."
        if not isinstance(require, tuple):
            return ""
        if settings.get("preset") == "quick" and require != ("ordinary",):
            return "Quick is a first look: it can pass a model only on ordinary images."
        return ""

    def _question(self) -> object:
        """Everything that an estimate depends on."""
        overview = self._bench.overview
        return self.method, self.form.request(), overview.chosen, overview.path, self._bench.device

    def _estimate(self) -> None:
        """Estimates the time, but only while nothing else runs, which would slow the trial."""
        if self._bench.activities.all:
            return
        if self.tools.isVisible():
            self.tools.measure()
        if not (self.method and self.run_button.isVisible() and self.run_button.isEnabled()):
            return
        name, question = self.method.name, self._question()
        settings, given, _ = self.form.request()

        def show(seconds: float | None) -> None:
            if question == self._estimated:
                self.remark.setText(" " if seconds is None else f"about {duration_text(seconds)}")
                if seconds is not None:
                    self.tools.note_estimate(name, seconds)

        self._estimated = question
        self.remark.setText("estimating…")  # which takes seconds with a photo model
        # A failure here is left for the run itself to report.
        task = Task(lambda s: s.session.estimate(name, settings, given), show, lambda _: show(None))
        self._bench.engine.jobs.submit(task, supersedes="estimate")

    def _run(self) -> None:
        assert self.method
        question, now = self._question(), time.monotonic()
        double_click = now - self._pressed[1] < QApplication.doubleClickInterval() / 1000
        if not (double_click and question == self._pressed[0]):
            self._pressed = question, now
            self._bench.start(self.method.name, *self.form.request())
