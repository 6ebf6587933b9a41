# A folder app that needs no Python:  .venv/bin/pyinstaller --noconfirm pyinstaller.spec
from pathlib import Path

from PyInstaller.utils.hooks import collect_data_files

root = Path(SPECPATH)
resources = [
    (str(path), str("fissure" / path.parent.relative_to(root)))
    for path in (root / "resources").rglob("*")
    if path.is_file() and path.suffix not in (".py", ".pyc")
]

analysis = Analysis(
    [str(root / "fissure" / "__main__.py")],
    pathex=[str(root)],
    hookspath=[str(root / "scripts" / "hooks")],
    datas=resources + collect_data_files("timm"),
    hiddenimports=[
        # Loaded by name, where PyInstaller cannot see it.
        "torchvision._C_stable",
        "torchvision.image_stable",
        "matplotlib.backends.backend_agg",
        "matplotlib.backends.backend_pdf",
        "matplotlib.backends.backend_svg",
    ],
    excludes=["triton", "tkinter", "keras", "pytest", "hypothesis", "mypy", "onnxscript"],
)
program = EXE(PYZ(analysis.pure), analysis.scripts, exclude_binaries=True, name="fissure")
COLLECT(program, analysis.binaries, analysis.datas, name="fissure")
