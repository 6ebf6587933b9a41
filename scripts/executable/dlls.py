"""The Windows app's DLLs. Its builder has Visual C++'s in System32, and its user may not."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from scripts.executable.contents import Entry

_RUNTIME = re.compile(r"(vcruntime|msvcp|vcomp|concrt)140(_\w+)?\.dll")
_OVERLOOKED = "vcruntime140_threads.dll"  # torch imports it, and PyInstaller takes it for Windows'
# Every Windows 10 and 11 has these. Media Foundation is not here: the N editions lack it.
_OF_WINDOWS = set(
    """advapi32 authz avicap32 bcrypt bcryptprimitives cabinet cfgmgr32 combase comctl32 comdlg32
    crypt32 d2d1 d3d11 d3d12 d3d9 dbghelp dnsapi dwmapi dwrite dxgi gdi32 icuuc imagehlp imm32
    iphlpapi kernel32 mpr mscms msvcrt mswsock ncrypt netapi32 ntdll ole32 oleaut32 opengl32 pdh
    powrprof propsys psapi rpcrt4 secur32 setupapi shcore shell32 shlwapi ucrtbase
    uiautomationcore user32 userenv usp10 uxtheme version winhttp winmm wintrust ws2_32 wsock32
    wtsapi32""".split()
)
_OF_WINDOWS_TOO = ("api-ms-win-", "ext-ms-win-", "winspool.drv")
_OF_THE_DRIVER = {"nvcuda", "nvml"}


def _version(library: Path) -> tuple[int, int]:
    import pefile

    with pefile.PE(library, fast_load=True) as file:
        file.parse_data_directories([pefile.DIRECTORY_ENTRY["IMAGE_DIRECTORY_ENTRY_RESOURCE"]])
        fixed = getattr(file, "VS_FIXEDFILEINFO", None)
        return (fixed[0].FileVersionMS, fixed[0].FileVersionLS) if fixed else (0, 0)


def with_one_runtime(entries: list[Entry]) -> list[Entry]:
    """Make every copy of Visual C++'s runtime the newest that this computer has.

    Qt brings its own. The first that is loaded serves torch too, which may need a later one.
    """
    folders = (Path(sys.base_prefix), Path(os.environ["SYSTEMROOT"], "System32"))
    copies: dict[str, list[Entry]] = {_OVERLOOKED: []}
    others = []
    for entry in entries:
        name = PureWindowsPath(entry[0]).name.lower()
        (copies.setdefault(name, []) if _RUNTIME.fullmatch(name) else others).append(entry)
    for name, found in copies.items():
        sources = [*(Path(entry[1]) for entry in found), *(folder / name for folder in folders)]
        if not (sources := [source for source in sources if source.is_file()]):
            sys.exit(f"{name} is missing. Install the latest Microsoft Visual C++ Redistributable.")
        places = [name, *(place for place, _, _ in found if place.lower() != name)]
        newest = str(max(sources, key=_version))
        others += [(place, newest, "BINARY") for place in places]
    return others


def imports_in(app: Path) -> dict[str, set[str]]:
    """The DLLs that each of its programs and libraries needs in order to load."""
    import pefile

    found = {}
    for path in app.rglob("*"):
        if path.suffix.lower() in (".com", ".dll", ".exe", ".pyd"):
            with pefile.PE(path, fast_load=True) as file:
                table = pefile.DIRECTORY_ENTRY["IMAGE_DIRECTORY_ENTRY_IMPORT"]
                file.parse_data_directories([table], import_dllnames_only=True)
                needed = getattr(file, "DIRECTORY_ENTRY_IMPORT", ())
                found[str(path.relative_to(app))] = {entry.dll.decode() for entry in needed}
    return found


def missing(imports: Mapping[str, Iterable[str]]) -> dict[str, str]:
    """Each DLL that is neither in the app nor part of Windows, and a file that needs it."""
    inside = {PureWindowsPath(name).name.lower() for name in imports}
    return {
        name: importer
        for importer, names in imports.items()
        for name in map(str.lower, names)
        if name not in inside and not name.startswith(_OF_WINDOWS_TOO)
        if name.removesuffix(".dll") not in _OF_WINDOWS | _OF_THE_DRIVER
    }
