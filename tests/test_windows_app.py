"""The parts of the Windows build that need no Windows."""

import shutil
from pathlib import Path

import pytest

from fissure import resources
from scripts.executable import dlls, icon, installer


def test_a_dll_must_be_in_the_app_or_part_of_windows():
    imports = {
        r"_internal\torch\lib\torch_cpu.dll": [
            *("KERNEL32.dll", "api-ms-win-crt-heap-l1-1-0.dll"),
            *("C10.dll", "VCRUNTIME140_THREADS.dll"),
        ],
        r"_internal\torch\lib\c10.dll": [],
    }
    assert [*dlls.missing(imports)] == ["vcruntime140_threads.dll"]
    assert not dlls.missing(imports | {r"_internal\vcruntime140_threads.dll": []})


def test_the_builders_newest_runtime_goes_into_the_app(monkeypatch, tmp_path):
    versions = {"Qt/msvcp140.dll": "44", "System32/msvcp140.dll": "51"}
    versions["System32/vcruntime140_threads.dll"] = "51"
    for name, version in versions.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(version)
    monkeypatch.setenv("SYSTEMROOT", str(tmp_path))
    monkeypatch.setattr(dlls.sys, "base_prefix", str(tmp_path / "python"))
    monkeypatch.setattr(dlls, "_version", Path.read_text)
    entries = dlls.with_one_runtime([(r"Qt\msvcp140.dll", f"{tmp_path}/Qt/msvcp140.dll", "BINARY")])
    assert {place: Path(source).read_text() for place, source, _ in entries} == {
        "msvcp140.dll": "51",
        r"Qt\msvcp140.dll": "51",
        "vcruntime140_threads.dll": "51",
    }


def test_the_uninstaller_names_each_file_and_empties_no_folder(tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/a$b.dll").touch()
    assert [*installer.removal(tmp_path)] == [
        r'Delete "$INSTDIR\lib\a$$b.dll"',
        r'RMDir "$INSTDIR\lib"',
    ]
    assert "RMDir /r" not in installer.SCRIPT.read_text("utf-8")


@pytest.mark.skipif(not shutil.which("makensis"), reason="needs NSIS")
def test_the_installer_compiles_without_a_warning(tmp_path):
    (app := tmp_path / "fissure").mkdir()
    (app / "fissure.exe").write_text("a stand-in")
    png = icon.draw_icon(resources.ICON, tmp_path / "icon.png")
    icon.draw_installer_pictures(png, tmp_path / installer.PICTURES)
    assert installer.make_installer(app, quick=True).read_bytes().startswith(b"MZ")
