"""A form made from the declarations of a method's parameters."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from PySide6.QtCore import Qt, Signal
from PySide6.QtWidgets import QComboBox, QLineEdit, QWidget

from fissure.engine.core.errors import UserError
from fissure.engine.jobs.params import AUTOMATIC, Field
from fissure.engine.jobs.setting_words import WORDS, is_share
from fissure.gui.common.theme import GAP
from fissure.gui.common.widgets import Text, column, flow, holder, restyle, tip
from fissure.gui.methods.check_boxes import CheckBoxes
from fissure.gui.methods.pickers import Picker

_FIELD_WIDTH = 104

Editor = QLineEdit | QComboBox | Picker | CheckBoxes


def _entered(editor: Editor) -> str:
    if isinstance(editor, CheckBoxes):
        return ",".join(editor.chosen) or ","  # which is refused, where "" would mean "auto"
    if isinstance(editor, Picker):
        return ",".join(editor.chosen)
    return editor.text() if isinstance(editor, QLineEdit) else editor.currentData()


def _explain_choice(box: QComboBox, help: str, choice: str) -> None:
    box.setToolTip(tip(help, choice))


def labelled(label: str, editor: QWidget, help: str = "") -> QWidget:
    caption = Text(label, "muted", scale=0.85)
    caption.setBuddy(editor)
    caption.explain(help)
    editor.setAccessibleName(label)
    made = holder(column(caption, editor, gap=1))
    made.setToolTip(tip(help, label))
    return made


class SettingsForm(QWidget):
    """`extra` widgets stand among the everyday fields. The advanced ones are folded away.
    Questions with check boxes come first.

    `titles` has the methods' titles by name, for settings that pick several methods.
    """

    edited = Signal()
    submitted = Signal()

    def __init__(
        self, fields: Sequence[Field], extra: Sequence[QWidget], titles: Mapping[str, str]
    ) -> None:
        super().__init__()
        self._words = {**titles, **WORDS}
        self._fields = {field.key: field for field in fields}
        self.editors = {field.key: self._editor(field) for field in fields}
        self._usual = {key: _entered(editor) for key, editor in self.editors.items()}
        self._suggested: dict[str, object] = {}
        self._cells: dict[str, QWidget] = {}
        self._unfolded = False
        self._flow = flow(across=GAP, down=GAP // 2)
        # A form with questions never stands above a result, so it can afford more room.
        gap = 2 * GAP if self.asks_questions else 0
        questions = column(gap=gap)
        self.setLayout(column(questions, self._flow, gap=gap))
        self.setContentsMargins(gap // 4, gap // 2, 0, gap // 4)
        for widget in extra:
            self._flow.addWidget(widget)
        for field in fields:
            editor = self.editors[field.key]
            if isinstance(editor, CheckBoxes):
                editor.setToolTip(tip(field.about.help))
                questions.addWidget(editor)
                self._cells[field.key] = editor
            else:
                self._cells[field.key] = labelled(field.about.label, editor, field.about.help)
                self._cells[field.key].setParent(self)
        self._arranged: list[str] | None = None
        self._arrange()
        self.edited.connect(self._arrange)

    @property
    def asks_questions(self) -> bool:
        return any(isinstance(editor, CheckBoxes) for editor in self.editors.values())

    def _is_folded(self, field: Field) -> bool:
        if field.about.applies:
            key, choice = field.about.applies
            if choice not in _entered(self.editors[key]).split(","):
                return True
        return field.about.advanced or len(field.choices) == 1

    def _arrange(self) -> None:
        everyday = [key for key, field in self._fields.items() if not self._is_folded(field)]
        shown = list(dict.fromkeys([*everyday, *(self._fields if self._unfolded else ())]))
        if shown == self._arranged:
            return
        self._arranged = shown
        for key, cell in self._cells.items():
            self._flow.removeWidget(cell)
            cell.setVisible(key in shown)
        for key in shown:
            if not isinstance(self._cells[key], CheckBoxes):
                self._flow.addWidget(self._cells[key])
        self._flow.invalidate()

    def _editor(self, field: Field) -> Editor:
        if field.kind == "several" and (captions := field.about.captions):
            offered = {choice: captions.get(choice, choice) for choice in field.choices}
            boxes = CheckBoxes(field.about.label, offered)
            boxes.choose(field.default or field.choices)
            boxes.edited.connect(self.edited)
            return boxes
        if field.kind == "several":
            picker = Picker("chosen", AUTOMATIC if field.optional else "none")
            picker.offer({choice: self._words.get(choice, choice) for choice in field.choices})
            picker.choose(list(field.default or ()))
            picker.edited.connect(self.edited)
            return picker
        if field.kind in ("choice", "bool"):
            box = QComboBox()
            box.setMinimumWidth(_FIELD_WIDTH * 3 // 4)
            choices = field.choices or ("true", "false")
            for choice in (AUTOMATIC, *choices) if field.optional else choices:
                box.addItem(words := WORDS.get(choice, choice), choice)
                box.setItemData(box.count() - 1, tip("", words), Qt.ItemDataRole.ToolTipRole)
            box.setCurrentIndex(box.findData(field.show(field.default)))
            box.setToolTip(tip(field.about.help, box.currentText()))
            box.currentTextChanged.connect(partial(_explain_choice, box, field.about.help))
            box.currentIndexChanged.connect(self.edited)
            return box
        edit = QLineEdit("" if field.default is None else field.show(field.default))
        edit.setPlaceholderText(AUTOMATIC if field.optional else "")
        edit.setMinimumWidth(_FIELD_WIDTH)
        edit.setMaximumWidth(
            max(_FIELD_WIDTH, edit.fontMetrics().horizontalAdvance(field.about.label))
        )
        edit.textChanged.connect(self.edited)
        edit.returnPressed.connect(self.submitted)
        return edit

    def changed(self, *, advanced_only: bool = False) -> list[str]:
        """The keys of the settings that are not the usual ones."""
        keys = [k for k, f in self._fields.items() if self._is_folded(f) or not advanced_only]
        return [key for key in keys if _entered(self.editors[key]) != self._usual[key]]

    def set_default(self, key: str, value: object) -> None:
        """Makes another value the usual one, and shows it unless the user has entered their own."""
        if self._fields[key].default != value:
            untouched, field = key not in self.changed(), replace(self._fields[key], default=value)
            self._fields[key], self._usual[key] = field, "" if value is None else field.show(value)
            self.fill({key: value} if untouched else {})

    def suggest(self, values: Mapping[str, object]) -> None:
        """Starts afresh from these, in place of the defaults, and goes back to them on a reset."""
        self._suggested = dict(values)
        self.reset()
        self._usual = {key: _entered(editor) for key, editor in self.editors.items()}
        self.edited.emit()

    def reset(self) -> None:
        self.fill({key: field.default for key, field in self._fields.items()} | self._suggested)

    def unfold(self, open: bool) -> None:
        self._unfolded = open
        self._arrange()

    def show_automatic(self, chosen: Mapping[str, object]) -> None:
        """What "auto" comes to for this model, as long as the other settings are the usual ones."""
        usual = all(
            editor.currentData() == self._fields[key].default
            for key, editor in self.editors.items()
            if isinstance(editor, QComboBox) and key in ("norm", "mode")
        )
        for key, editor in self.editors.items():
            field, value = self._fields[key], chosen.get(key)
            if isinstance(editor, QLineEdit) and field.optional:
                text = field.show(value) if usual and value is not None else ""
                text = f"{value:.0%}" if text and is_share(field) else text
                editor.setPlaceholderText(
                    f"{AUTOMATIC}: {text}" if 0 < len(text) < 8 else AUTOMATIC
                )

    def fill(self, values: Mapping[str, object]) -> None:
        for key in self.editors.keys() & values.keys():
            editor, value = self.editors[key], values[key]
            text = self._fields[key].show(value)
            if isinstance(editor, CheckBoxes):
                editor.choose(list(editor.offered) if value is None else text.split(","))
            elif isinstance(editor, Picker):
                editor.choose([word for word in text.split(",") if word in editor.offered])
            elif isinstance(editor, QComboBox):
                editor.setCurrentIndex(max(editor.findData(text), 0))
            else:
                editor.setText("" if value is None else text)
                editor.setCursorPosition(0)  # of a long number, the first digits matter

    def values(self) -> dict[str, object]:
        """Raises UserError for the first field that cannot be read, and marks every such field."""
        values, complaints = {}, []
        for key, editor in self.editors.items():
            field, entered = self._fields[key], _entered(editor)
            untouched = entered == self._usual[key] and key not in self._suggested
            if isinstance(editor, CheckBoxes) and untouched:
                entered = field.show(field.default)  # which may be "auto", shown as all ticked
            try:
                values[key] = field.parse(entered)
            except UserError as error:
                fix = "Give a share, such as 0.9 or 90%." if is_share(field) else error.fix
                cause = f"{field.about.label} cannot be that."
                if field.kind == "several":
                    cause, fix = f"“{field.about.label}” has no answer.", "Tick at least one."
                complaints.append(UserError(cause, fix))
            restyle(editor, "invalid", key not in values)
        if complaints:
            raise complaints[0]
        return values
