"""A Windows in one folder: Wine, Python, Fissure's packages, and a checkout without links."""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
_TOOLS = {"patchelf": "patchelf", "x86_64-w64-mingw32-ld": "binutils-mingw-w64-x86-64"}
# Debian 13 has Wine 10. Debian 12's Wine 8 loads no package that is written in Rust, and no window.
_SUITE = "trixie"
_DEBIAN = "wine64 libwine fonts-wine libz-mingw-w64 libc6 libgcc-s1 libunwind8".split()
_PYTHON, _ICU = "3.11", "78"
# Windows has ICU as icuuc.dll, with no version in its names, and Wine has none. Qt takes these.
_ICU_NAMES = """UCNV_FROM_U_CALLBACK_SUBSTITUTE UCNV_TO_U_CALLBACK_SUBSTITUTE
ucnv_cbFromUWriteUChars ucnv_cbToUWriteUChars ucnv_close ucnv_countAvailable ucnv_fromUCountPending
ucnv_fromUnicode ucnv_getAvailableName ucnv_getFromUCallBack ucnv_getMaxCharSize ucnv_getName
ucnv_getStandardName ucnv_getToUCallBack ucnv_open ucnv_reset ucnv_setFromUCallBack
ucnv_setToUCallBack ucnv_toUCountPending ucnv_toUnicode""".split()
# Qt asks for the screen's colour profile, and Wine's mscms.dll ends the program for that.
_COLOUR_NAMES = """GetColorProfileFromHandle CloseColorProfile WcsCreateIccProfile
OpenColorProfileW""".split()
# Microsoft's own, where a program brings them. NumPy needs functions that Wine's lack.
_NATIVE = "ucrtbase msvcp140 msvcp140_1 msvcp140_2 vcruntime140 vcruntime140_1".split()


def call(*command: str | Path, cwd: Path | None = None) -> None:
    if subprocess.call([*map(str, command)], cwd=cwd):
        sys.exit(f"This failed: {' '.join(map(str, command))}")


def output(*command: str | Path) -> str:
    return subprocess.check_output(command, cwd=ROOT, text=True)


class Wine:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self._debian = self.folder / "debian"
        self._programs = self._debian / "usr/lib/wine"
        self.drive = self.folder / "prefix/drive_c"
        self.checkout = self.drive / "fissure"

    def set_up(self) -> None:
        """Each step is done once. The packages are fetched again when their pins change."""
        if missing := [package for tool, package in _TOOLS.items() if not shutil.which(tool)]:
            sys.exit(f"First run: sudo apt-get install {' '.join(missing)}")
        if not shutil.which("micromamba"):
            sys.exit("Python for Windows comes from conda-forge. Install micromamba first.")
        self.folder.mkdir(parents=True, exist_ok=True)
        self._once(self._fetch_wine, _SUITE)
        self._once(self._make_prefix, " ".join(_NATIVE))
        self._once(self._fetch_python, _PYTHON)
        self._once(self._add_icu, _ICU)
        self._once(self._remove_colour_profiles, " ".join(_COLOUR_NAMES))
        self._once(self._fetch_packages, (ROOT / "constraints.txt").read_text("utf-8"))

    def _once(self, step: Callable[[], None], recipe: str) -> None:
        stamp = self.folder / f"{step.__name__.strip('_')}.done"
        if not stamp.is_file() or stamp.read_text("utf-8") != recipe:
            step()
            stamp.write_text(recipe, "utf-8")

    def _fetch_wine(self) -> None:
        """From this computer's own Debian mirror, with its own C library. Nothing is installed."""
        apt = self.folder / "apt"
        shutil.rmtree(apt, ignore_errors=True)
        (apt / "lists/partial").mkdir(parents=True)
        mirrors = output("apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian")
        if not mirrors:
            sys.exit("This needs Debian, and its list of packages: sudo apt-get update")
        key = "signed-by=/usr/share/keyrings/debian-archive-keyring.gpg"
        (apt / "sources.list").write_text(f"deb [{key}] {mirrors.split()[0]} {_SUITE} main\n")
        private = {
            "Etc::SourceList": apt / "sources.list",
            "Etc::SourceParts": "-",
            "State::Lists": apt / "lists",
            "State::Status": os.devnull,
            "Cache": apt,
        }
        get = ("apt-get", "-qq", *(f"-oDir::{name}={path}" for name, path in private.items()))
        call(*get, "update")
        call(*get, "download", *_DEBIAN, cwd=apt)
        for package in apt.glob("*.deb"):
            call("dpkg-deb", "--extract", package, self._debian)
        libraries = self._debian / "usr/lib/x86_64-linux-gnu"
        # In place of a script that looks for it in /usr
        (self._programs / "wineserver64").replace(self._programs / "wineserver")
        if not (data := self._debian / "usr/share/wine/wine").exists():
            data.symlink_to(".")  # where it looks for its tables, once it has been moved
        for program in ("wine64", "wineserver"):
            loader = ("--set-interpreter", libraries / "ld-linux-x86-64.so.2")
            call("patchelf", *loader, self._programs / program)
            call("patchelf", "--force-rpath", "--set-rpath", libraries, self._programs / program)
        # As the package's own installation does
        zlib = bytearray((self._debian / "usr/x86_64-w64-mingw32/lib/zlib1.dll").read_bytes())
        zlib[64:96] = b"Wine builtin DLL".ljust(32, b"\0")
        (libraries / "wine/x86_64-windows/zlib1.dll").write_bytes(zlib)
        shutil.rmtree(apt)

    def _make_prefix(self) -> None:
        self.run("wineboot", "--init", check=True, cwd=self.folder)
        for name in _NATIVE:
            self._set("DllOverrides", name, "native,builtin")
        self._set("WineDbg", "ShowCrashDialog", "0", "REG_DWORD")

    def _set(self, key: str, name: str, value: str, kind: str = "REG_SZ") -> None:
        entry = (rf"HKCU\Software\Wine\{key}", "/v", name, "/t", kind, "/d", value, "/f")
        self.run("reg", "add", *entry, check=True, cwd=self.folder, capture_output=True)

    def _remove_colour_profiles(self) -> None:
        """Put in a library whose every function says that it has failed."""
        source, code, names = (self.folder / f"mscms.{kind}" for kind in ("s", "o", "def"))
        labels = (f".globl {name}\n{name}:\n" for name in _COLOUR_NAMES)
        source.write_text("".join([*labels, "xor %eax, %eax\nret\n"]))
        names.write_text("\n".join(["EXPORTS", *_COLOUR_NAMES, ""]))
        call("x86_64-w64-mingw32-as", "-o", code, source)
        self._link("mscms.dll", code, names)
        self._set("DllOverrides", "mscms", "native")

    def _link(self, name: str, *parts: Path) -> None:
        library = self.drive / "windows/system32" / name
        call("x86_64-w64-mingw32-ld", "--dll", "--entry=0", "-o", library, *parts)

    def _conda(self, prefix: Path, package: str) -> None:
        shutil.rmtree(prefix, ignore_errors=True)
        source = ("--override-channels", "--channel", "conda-forge", "--platform", "win-64")
        call("micromamba", "create", "--yes", "--quiet", "--prefix", prefix, *source, package)

    def _fetch_python(self) -> None:
        self._conda(self.drive / "python", f"python={_PYTHON}")
        shutil.rmtree(self.drive / "python/lib", ignore_errors=True)  # Linux's place, beside Lib
        # The app expects it to be part of Windows.
        shutil.copy(self.drive / "python/ucrtbase.dll", self.drive / "windows/system32")

    def _add_icu(self) -> None:
        icu, system = self.folder / "icu", self.drive / "windows/system32"
        self._conda(icu, f"icu={_ICU}")
        for name in ("icuuc", "icudt"):
            shutil.copy(icu / f"Library/bin/{name}{_ICU}.dll", system)
        forwards = (f"{name} = icuuc{_ICU}.{name}_{_ICU}" for name in _ICU_NAMES)
        (icu / "icuuc.def").write_text("\n".join(["EXPORTS", *forwards, ""]))
        self._link("icuuc.dll", icu / "icuuc.def")
        shutil.rmtree(icu)

    def _fetch_packages(self) -> None:
        """Without dependencies, since pip would choose them for Linux. The pins name them all."""
        site = self.drive / "python/Lib/site-packages"
        shutil.rmtree(site, ignore_errors=True)
        call(
            *(sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--no-deps"),
            *("--platform", "win_amd64", "--python-version", _PYTHON, "--only-binary", ":all:"),
            *("--target", site, "--requirement", ROOT / "constraints.txt", "setuptools"),
        )

    def copy_checkout(self) -> None:
        """As git makes it on Windows, where a link becomes a file that holds its target's name."""
        listing = output("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard")
        names = {name for name in listing.split("\0") if name and os.path.lexists(ROOT / name)}
        for name in names:
            source, copy = ROOT / name, self.checkout / name
            copy.parent.mkdir(parents=True, exist_ok=True)
            if source.is_symlink():
                copy.write_text(str(source.readlink()))
            elif not copy.exists() or copy.stat().st_mtime_ns != source.stat().st_mtime_ns:
                shutil.copy2(source, copy)
        for copy in self.checkout.rglob("*.py"):
            name = copy.relative_to(self.checkout).as_posix()
            if name not in names and not name.startswith(("build/", "dist/")):
                copy.unlink()

    def run(self, *command: str | Path, **options: Any) -> subprocess.CompletedProcess[Any]:
        told = ("HOME", "DISPLAY", "XAUTHORITY", "OMP_NUM_THREADS")
        environment = {name: os.environ[name] for name in told if name in os.environ} | {
            "GIT_PYTHON_REFRESH": "quiet",  # Foolbox looks for git, and there is none
            "HF_HUB_DISABLE_SYMLINKS": "1",  # Wine says that it has made a link, and makes none
            "KMP_AFFINITY": "disabled",  # or torch's OpenMP calls a function that Wine lacks
            "LC_ALL": "C.UTF-8",
            "WINEARCH": "win64",
            "WINEDEBUG": os.environ.get("WINEDEBUG", "-all"),
            # The debugger would keep a program that has crashed waiting for ever.
            "WINEDLLOVERRIDES": "mscoree,mshtml,winemenubuilder.exe,winedbg.exe=d",
            "WINEPATH": r"C:\python;C:\python\Library\bin",
            "WINEPREFIX": str(self.drive.parent),
        }
        if data := os.environ.get("FISSURE_TEST_DATA"):
            environment["FISSURE_TEST_DATA"] = f"Z:{Path(data).resolve()}"
        options = {"cwd": self.checkout, "stdin": subprocess.DEVNULL} | options
        return subprocess.run([self._programs / "wine64", *command], env=environment, **options)

    def python(self, *arguments: str | Path, **options: Any) -> subprocess.CompletedProcess[Any]:
        return self.run(r"C:\python\python.exe", *arguments, **options)
