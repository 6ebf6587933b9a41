"""Questions to the user."""

from collections.abc import Callable
from pathlib import Path

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QFileDialog, QMessageBox, QWidget

from fissure.engine.errors import ConsentNeeded


def files_to_open(parent: QWidget, title: str, kinds: str = "") -> list[Path]:
    return [Path(name) for name in QFileDialog.getOpenFileNames(parent, title, "", kinds)[0]]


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
    return chosen


def ask_consent(parent: QWidget, request: ConsentNeeded, given: Callable[[], object]) -> None:
    box = QMessageBox(QMessageBox.Icon.Warning, "Run this program?", "", parent=parent)
    box.setTextFormat(Qt.TextFormat.PlainText)
    box.setText(
        f"{request.cause}\n\nAllow it only if you trust whoever made it. Your answer holds "
        "for this exact file, on this computer.\n\n"
        f"SHA-256: {request.sha256[:32]}\n{request.sha256[32:]}"
    )
    box.addButton("Allow it to run", QMessageBox.ButtonRole.AcceptRole).clicked.connect(
        lambda: given()
    )
    box.setDefaultButton(box.addButton("Do not run it", QMessageBox.ButtonRole.RejectRole))
    box.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
    box.open()
