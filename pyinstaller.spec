# A folder app that needs no Python. It holds whichever torch is installed, so this one file gives
# both downloads. `python -m scripts.executable.build` prepares an environment and runs it.
import shutil
import sys
from pathlib import Path

sys.path.insert(0, SPECPATH)

from fissure import __version__, resources
from scripts.executable import contents, dlls, installer, licences
from scripts.executable.icon import draw_icon, draw_installer_pictures

root, work = Path(SPECPATH), Path(workpath)

analysis = Analysis(
    [str(root / "scripts" / "executable" / "start.py")],
    pathex=[str(root)],
    hookspath=[str(root / "scripts" / "hooks")],
    datas=contents.data_files(),
    binaries=contents.libraries_loaded_by_name(),
    hiddenimports=contents.modules_loaded_by_name() + contents.transformers_modules(),
    excludes=contents.LEFT_OUT + contents.unused_transformers_models(),
    module_collection_mode={"fpdf": "py"},  # the LGPL asks that it can be replaced
)
files = contents.each_library_once(contents.needed(analysis.binaries + analysis.datas))
if sys.platform == "win32":
    files = dlls.with_one_runtime(files)

components, strays = licences.trace(contents.third_party_sources(analysis.pure + files))
files += contents.version_records(component.name for component in components)
notice = work / "THIRD-PARTY-LICENCES.txt"
notice.write_text(licences.notice(components, strays), "utf-8")
icon = draw_icon(resources.ICON, work / "fissure.png")
modules = PYZ(analysis.pure)


def program(name, console):
    return EXE(
        modules,
        analysis.scripts,
        [("X utf8", None, "OPTION")],  # or Windows writes ? for ε into a pipe
        name=name,
        console=console,
        exclude_binaries=True,
        icon=None if sys.platform == "linux" else str(icon),
    )


# A Windows program has a console always or never, so there are two. A double click starts
# fissure.exe, and a shell that is told `fissure` prefers fissure.com.
programs = [program("fissure", console=sys.platform == "linux")]
if sys.platform == "win32":
    programs.append(program("fissure.com", console=True))
collected = COLLECT(*programs, files, name="fissure")

app = Path(collected.name)
shutil.copy(notice, app)
if sys.platform == "linux":
    shutil.copy(icon, app)  # here a program cannot carry its icon
    contents.strip_symbols(app / "_internal")
elif sys.platform == "win32":
    (app / "fissure.com.exe").rename(app / "fissure.com")
    draw_installer_pictures(icon, app.with_name(installer.PICTURES))
else:
    BUNDLE(
        collected,
        [(notice.name, str(notice), "DATA")],
        name="Fissure.app",
        icon=str(icon),
        version=__version__,
    )
