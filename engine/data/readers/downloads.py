"""The standard sets, fetched once from torchvision's addresses and kept in the user's folder."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fissure.engine.core.errors import UserError, first_line, reading, writing
from fissure.engine.core.files import rename_over
from fissure.engine.core.paths import home_folder
from fissure.engine.core.progress import Phases, Progress, Work

STANDARD_SETS = {
    "mnist": "MNIST",
    "fashion-mnist": "Fashion-MNIST",
    "cifar10": "CIFAR-10",
    "cifar100": "CIFAR-100",
    "svhn": "SVHN",
}
_TIMEOUT = 20  # seconds of silence
_LARGEST = 2**29  # more than any of the files, so that a faulty server cannot fill the disk


@dataclass(frozen=True)
class RemoteFile:
    name: str
    md5: str
    urls: Sequence[str]


def remote_files(name: str, *, training: bool) -> list[RemoteFile]:
    """Look up the files of one split in torchvision. The images come first."""
    from torchvision import datasets  # slow to import

    if name == "svhn":
        url, file, md5 = datasets.SVHN.split_list["train" if training else "test"]
        return [RemoteFile(file, md5, [url])]
    if name in ("cifar10", "cifar100"):
        cifar = datasets.CIFAR10 if name == "cifar10" else datasets.CIFAR100
        return [RemoteFile(cifar.filename, cifar.tgz_md5, [cifar.url])]
    mnist = datasets.MNIST if name == "mnist" else datasets.FashionMNIST
    return [
        RemoteFile(file, md5, [mirror + file for mirror in mnist.mirrors])
        for file, md5 in mnist.resources
        if file.startswith("train") == training
    ]


def missing_class_names(name: str) -> Sequence[str]:
    """Return the class names of a standard set whose files lack them."""
    from torchvision.datasets import FashionMNIST

    return FashionMNIST.classes if name == "fashion-mnist" else ()


def standard_name(path: Path) -> str | None:
    """Return the set that a bare name means, in any spelling, unless a file has that name."""
    bare = str(path).lower().replace("-", "").replace("_", "")
    name = next((name for name in STANDARD_SETS if name.replace("-", "") == bare), None)
    return name if name and not path.exists() else None


def fetch(name: str, *, training: bool) -> Work[Path]:
    """Return the file of images of one split, downloading it and its labels if need be."""
    files, folder = remote_files(name, training=training), home_folder() / "datasets" / name
    phases = Phases({file.name: 1 if "labels" in file.name else 19 for file in files})
    for file in files:
        if not _is_intact(folder / file.name, file.md5):
            yield from phases.run(file.name, _from_any_mirror(file, folder, STANDARD_SETS[name]))
    return folder / files[0].name


def is_fetched(name: str, *, training: bool) -> bool:
    folder = home_folder() / "datasets" / name
    return all((folder / file.name).exists() for file in remote_files(name, training=training))


def _is_intact(path: Path, md5: str) -> bool:
    from torchvision.datasets.utils import check_integrity

    with reading(path, "a download"):
        return check_integrity(path, md5)


def _from_any_mirror(file: RemoteFile, folder: Path, title: str) -> Work[None]:
    from http.client import HTTPException

    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix=".", dir=folder)  # others may download too
    with scratch:
        draft = Path(scratch.name, file.name)
        for url in file.urls:
            try:
                yield from _download(url, draft, title)
            except (OSError, HTTPException) as error:
                cause = getattr(error, "reason", None)
                reason = first_line(cause if isinstance(cause, OSError) else error)
                continue
            if _is_intact(draft, file.md5):
                with writing(folder):
                    rename_over(draft, folder / file.name)
                return
            reason = "what arrived has the wrong checksum"
    raise UserError(
        f"{title} could not be downloaded ({reason}).",
        f"If this computer is offline, connect it and try again, or fetch {file.urls[0]} "
        f"elsewhere and put it in {folder}.",
    )


def _download(url: str, draft: Path, title: str) -> Work[None]:
    """torchvision's `download_url` has no timeout or size limit, and cannot be stopped."""
    from urllib.request import urlopen

    yield Progress(0, f"Downloading {title}")
    with urlopen(url, timeout=_TIMEOUT) as response, draft.open("wb", buffering=0) as file:
        total = response.length or 0
        while file.tell() < _LARGEST and (chunk := response.read1(2**18)):
            with writing(draft.parent):
                file.write(chunk)
            done = f"{file.tell() / 1e6:.0f}" + (f" of {total / 1e6:.0f}" if total else "")
            yield Progress(file.tell() / total if total else 0, f"Downloading {title}: {done} MB")
