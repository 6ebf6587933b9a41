"""Takes the folders of the user's computer out of text that others will read."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from fissure.engine.core.windows import without_prefixes

# A slash that follows any other sign goes on with a name, as in "Set (2)/cats/1.jpg".
_START = r"""(?:(?<![^\s'"`“‘„«(\[{<>=:,;|#*])|(?<![\w./\\])(?![\\/]))"""
_WORD = r"""(?:[^\s/\\'"“”]|(?<=\w)')+"""
_SUFFIX = r"\.(?:[a-z][a-z\d]{1,10}|[A-Z][A-Z\d]{1,3})"
_IMAGE_SUFFIX = r"\.(?i:jpe?g|png|bmp|gif|tiff?|webp|avif|hei[cf]|dcm)"
# A folder's name may hold spaces, but does not go on past a file's suffix or a colon.
# The first look ahead only spares the second, which reads on to the next space however far.
_WORD_AND_SPACE = rf"(?={_WORD} )(?!\S*(?:[:;]|{_SUFFIX}[^\w\s]*) ){_WORD} +"
_FRACTION = r"(?<= )\d+/\d+(?![\w/\\]|\.\w)"
_FOLDER = rf"(?:{_WORD_AND_SPACE}){{0,9}}(?!{_FRACTION}){_WORD}(?<!:)[\\/]+"
_FILE = rf"(?:{_WORD}{_SUFFIX}|(?:{_WORD_AND_SPACE}){{1,9}}{_WORD}{_IMAGE_SUFFIX})(?![\w/\\]|\.\w)"
# Where no file ends the path, a comma or a full stop ends a clause, unless a name goes on after it.
_NO_CLAUSE = r"(?![^/\\]*[.,'] (?:[^/\\]* )?[a-z\d])"
_FOLDERS = re.compile(
    rf"{_START}(?:file:/*?)?(?:[A-Za-z]:[\\/]+|\\\\+|~[\\/]|/(?P<top>{_WORD})/)"
    rf"(?:(?:{_FOLDER})*(?=(?P<file>{_FILE}))|(?:{_NO_CLAUSE}{_FOLDER})*)"
)
_USER_FOLDER = re.compile(
    r"(?<![\w./\\])(?:/home/|/Users/|[A-Za-z]:[\\/]+Users[\\/]+)[\w-]+(?:[.'][\w-]+)*"
)
# An ONNX layer is named like a path, such as /features/0/Conv, so its folders decide.
_USUAL_TOP_FOLDERS = frozenset(
    "home Users root tmp var private mnt media Volumes run opt usr srv data scratch work "
    "workspace content kaggle".split()
)
_START_OF_PATH = re.compile(r"/(?<![\w.]/)|\\")
_IDENTIFIERS = ("class_names", "label_map", "corrected", "head", "params", "asked")
_BYTES = "thumbnail"  # in base 64, where every JPEG begins like a path
_SEPARATORS = re.compile(r"[\\/]+")
_ROOT = re.compile(rf"{_START}(?:[A-Za-z]:)?[\\/]+")
_LONE_DRIVE = re.compile(r"[A-Za-z]:[\\/]+")
_HOLDS_HOME_FOLDERS = re.compile(r"([A-Za-z]:)?/(home|Users)")
_LONGEST_PATH = 1024

_folders_in_use: set[str] = set()


def note_in_use(path: Path) -> None:
    """Remember the folders above a path that is read or written, to know them again in a text."""
    with suppress(OSError):  # the working folder may be gone
        whole = without_prefixes(os.path.abspath(path))  # noqa: PTH100
        folder = _SEPARATORS.sub("/", whole).rpartition("/")[0]
        while "/" in folder and folder not in _folders_in_use:
            _folders_in_use.update((folder, folder[folder.index("/") :]))  # and without its drive
            folder = folder.rpartition("/")[0]


def _without_folders_in_use(text: str) -> str:
    """These need no guessing, whatever their root and their names. Each becomes "~"."""
    # The name that follows one of these is a user's own, and must go too.
    above_home = {_SEPARATORS.sub("/", str(folder)) for folder in Path.home().parents}
    kept, done = [], 0
    for root in _ROOT.finditer(text):
        start = root.start()
        separators = _SEPARATORS.finditer(text, root.end(), start + _LONGEST_PATH)
        for end in reversed([one.start() for one in separators] if start >= done else []):
            folder = _SEPARATORS.sub("/", text[start:end])
            if folder in _folders_in_use:
                if folder not in above_home and not _HOLDS_HOME_FOLDERS.fullmatch(folder):
                    kept += [text[done:start], "~"]
                    done = end
                break
    return "".join([*kept, text[done:]])


def may_hold_path(text: str) -> bool:
    """A quick test, which serves for JSON too."""
    return bool(_START_OF_PATH.search(text))


def without_paths(text: str) -> str:
    """Cut each absolute path in the text down to its last name."""
    if not may_hold_path(text):
        return text
    text = _without_folders_in_use(without_prefixes(text))
    if (home := Path.home()).name:
        text = re.sub(rf"(?<![\w./\\]){re.escape(str(home))}(?![\w-])", "~", text)
    return _FOLDERS.sub(_unless_local, _USER_FOLDER.sub(_tilde_if_last, text))


def _tilde_if_last(found: re.Match[str]) -> str:
    """The last name of a home folder is the user's own."""
    whole = _FOLDERS.match(found.string, found.start())
    return found[0] if whole and whole.end() > found.end() else "~"


def _unless_local(found: re.Match[str]) -> str:
    if not found["file"] and _LONE_DRIVE.fullmatch(found[0]):  # as in "Type A:/B"
        return found[0]
    local = found["top"] is None or found["file"] or starts_at_root(found[0].partition("/")[2])
    return "" if local else found[0]


def starts_at_root(path: str) -> bool:
    """Say whether a path that lacks its first slash begins with a computer's own folders."""
    folders = path.lstrip("/").split("/")[:-1]
    return bool(folders) and (
        folders[0] in _USUAL_TOP_FOLDERS
        or not {"home", "homes", "users"}.isdisjoint(map(str.lower, folders[1:]))
        or os.path.isdir(f"/{folders[0]}")  # noqa: PTH112
    )


def json_without_paths(value: Any) -> Any:
    """Apply `without_paths` to the texts in decoded JSON. Names that are looked up stay."""
    match value:
        case str():
            return without_paths(value)
        case list():
            return [json_without_paths(item) for item in value]
        case dict():
            return {
                key: item if key in (*_IDENTIFIERS, _BYTES) else json_without_paths(item)
                for key, item in value.items()
            }
        case _:
            return value
