"""Questions to the user."""

from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path

from PySide6.QtCore import Qt
from PySide6.QtWidgets import (
    QDialog,
    QDialogButtonBox,
    QFileDialog,
    QInputDialog,
    QLabel,
    QMessageBox,
    QPushButton,
    QWidget,
)

from fissure.engine.core.errors import ConsentNeeded, HeadNeeded
from fissure.engine.core.files import unused_path
from fissure.gui.common.widgets import button, literal


def files_to_open(
    parent: QWidget, title: str, kinds: str = "", folder: Path | None = None
) -> list[Path]:
    start = str(folder) if folder and folder.is_dir() else ""
    return [Path(name) for name in QFileDialog.getOpenFileNames(parent, title, start, kinds)[0]]


def folder_to_open(parent: QWidget, title: str) -> Path | None:
    name = QFileDialog.getExistingDirectory(parent, title)
    return Path(name) if name else None


def file_to_write(
    parent: QWidget, title: str, suggestion: Path, kinds: dict[str, str]
) -> Path | None:
    """`kinds` names each suffix, the usual one first."""
    filters = {f"{name} (*{suffix})": suffix for suffix, name in kinds.items()}
    dialog = QFileDialog(parent, title, str(suggestion), ";;".join(filters))
    dialog.setAcceptMode(QFileDialog.AcceptMode.AcceptSave)
    # The dialog adds the suffix itself, so that its question about overwriting is about that file.
    dialog.setDefaultSuffix(next(iter(kinds)))
    dialog.filterSelected.connect(lambda chosen: dialog.setDefaultSuffix(filters[chosen]))
    chosen = Path(dialog.selectedFiles()[0]) if dialog.exec() else None
    dialog.deleteLater()
    return chosen and with_one_suffix(chosen, kinds, f".{dialog.defaultSuffix()}")


def with_one_suffix(chosen: Path, kinds: Collection[str], usual: str) -> Path:
    """A name that has to be changed becomes a new one, as nobody was asked about overwriting it."""
    if chosen.suffix.lower() not in kinds:  # the dialog took the .2 of "v1.2" for a suffix
        return unused_path(chosen.with_name(f"{chosen.name}{usual}"))
    if (typed := chosen.with_suffix("")).suffix.lower() in kinds:  # Windows' added its own too
        return unused_path(typed)
    return chosen


def button_box(dialog: QDialog, accept: QPushButton) -> QDialogButtonBox:
    """Puts `accept`, as the default, beside Cancel in the platform's order."""
    # A dialog hears of a default only from its own child. Without one, Enter would press Cancel.
    accept.setParent(dialog)
    accept.setDefault(True)
    box = QDialogButtonBox()
    box.addButton(accept, QDialogButtonBox.ButtonRole.ApplyRole)
    box.addButton(button("Cancel", dialog.reject), QDialogButtonBox.ButtonRole.RejectRole)
    return box


def _ask(
    parent: QWidget, title: str, text: str, answers: dict[str, Callable[[], object]], refusal: str
) -> QMessageBox:
    box = QMessageBox(QMessageBox.Icon.Question, title, "", parent=parent)
    box.setTextFormat(Qt.TextFormat.PlainText)
    box.setText(text)
    roles = QMessageBox.ButtonRole
    actions = {box.addButton(literal(name), roles.AcceptRole): do for name, do in answers.items()}
    box.setDefaultButton(box.addButton(refusal, roles.RejectRole))
    box.buttonClicked.connect(lambda button: actions.get(button, lambda: None)())
    box.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
    box.open()
    return box


def ask_text(
    parent: QWidget,
    title: str,
    question: str,
    text: str,
    given: Callable[[str], object],
    *,
    long: bool = False,
) -> None:
    dialog = QInputDialog(parent.window())
    dialog.setOption(QInputDialog.InputDialogOption.UsePlainTextEditForTextInput, long)
    dialog.setWindowTitle(title)
    dialog.setLabelText(question)
    dialog.setTextValue(text)
    for label in dialog.findChildren(QLabel):
        label.setTextFormat(Qt.TextFormat.PlainText)
        label.setWordWrap(True)
        label.setMinimumWidth(380)
    dialog.textValueSelected.connect(lambda answer: given(answer.strip()))
    dialog.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
    dialog.open()


def ask_consent(
    parent: QWidget,
    request: ConsentNeeded,
    given: Callable[[], object],
    refused: Callable[[], object],
) -> None:
    text = (
        f"{request.cause}\n\nAllow it only if you trust whoever made it. Your answer holds for "
        "this exact content, on this computer."
    )
    box = _ask(parent, "Run this program?", text, {"Allow it to run": given}, "Do not run it")
    box.rejected.connect(refused)


def ask_head(parent: QWidget, request: HeadNeeded, chosen: Callable[[str], object]) -> None:
    answers: dict[str, Callable[[], object]] = {h: partial(chosen, h) for h in request.heads}
    _ask(
        parent, "Which output?", f"{request.cause}\n\nWhich one is to be tested?", answers, "Cancel"
    )
