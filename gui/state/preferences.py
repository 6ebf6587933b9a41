"""What the window remembers from one start to the next."""

from pathlib import Path

from PySide6.QtCore import QByteArray, QSettings

from fissure.engine.core.paths import home_folder

_MOST_RECENT = 8


class Preferences:
    def __init__(self) -> None:
        self._store = QSettings(str(home_folder() / "window.ini"), QSettings.Format.IniFormat)

    @property
    def theme(self) -> str:
        return str(self._store.value("theme", "system"))

    @theme.setter
    def theme(self, choice: str) -> None:
        self._store.setValue("theme", choice)

    @property
    def geometry(self) -> QByteArray:
        stored = self._store.value("geometry")
        return stored if isinstance(stored, QByteArray) else QByteArray()

    @geometry.setter
    def geometry(self, value: QByteArray) -> None:
        self._store.setValue("geometry", value)

    @property
    def layout(self) -> list[QByteArray]:
        stored = self._store.value("layout")
        parts = stored if isinstance(stored, list) else []
        return [part for part in parts if isinstance(part, QByteArray)]

    @layout.setter
    def layout(self, parts: list[QByteArray]) -> None:
        self._store.setValue("layout", parts)

    def tile_height(self, kind: str) -> int | None:
        """The size that was chosen for that kind of image in the gallery."""
        stored = str(self._store.value(f"tiles/{kind}", ""))
        return int(stored) if stored.isdecimal() else None

    def set_tile_height(self, kind: str, height: int) -> None:
        self._store.setValue(f"tiles/{kind}", height)

    def recent(self) -> list[Path]:
        paths = map(Path, str(self._store.value("recent", "")).splitlines())
        return [path for path in paths if path.is_file()]

    def remember(self, project: Path) -> None:
        paths = list(dict.fromkeys([project, *self.recent()]))[:_MOST_RECENT]
        self._store.setValue("recent", "\n".join(map(str, paths)))
        self._store.sync()
