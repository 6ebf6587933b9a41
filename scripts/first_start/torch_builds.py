"""Chooses among PyTorch's builds. PyPI has one for each system, and its own index has the rest."""

from __future__ import annotations

import os
import platform
import re
import sys
import threading
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from urllib.parse import unquote

from scripts.first_start.computer import answer_of

INDEX = "https://download.pytorch.org/whl"
PATIENCE = 5.0  # seconds for the index to answer
CPU = "cpu"
# The compute capabilities of each, as `torch.cuda` lists them, and the least driver for its CUDA.
CUDA = {"cu130": (7.5, 99.0, 580), "cu126": (5.0, 9.0, 528)}
PACKAGES = ("torch", "torchvision")


def on_pypi() -> str:
    return "cu130" if platform.system() == "Linux" else CPU


def wanted(present: str | None = None) -> tuple[str, str]:
    """The build for this computer, and a remark if it has a card that none can use.

    One that is `present` stays if it does as well, since another is gigabytes to download.
    """
    build, remark = _best(present)
    return (present if present and build == CPU else build), remark  # each can use the CPU


def _suits(build: str, card: tuple[float, int]) -> bool:
    oldest, newest, least_driver = CUDA[build]
    return oldest <= card[0] <= newest and card[1] >= least_driver


def _best(present: str | None) -> tuple[str, str]:
    if chosen := os.environ.get("FISSURE_TORCH"):
        if chosen not in (CPU, *CUDA):
            sys.exit(f"FISSURE_TORCH is {chosen!r}. Make it one of {', '.join((CPU, *CUDA))}.")
        return chosen, ""
    listing = answer_of(
        "nvidia-smi", "--query-gpu=compute_cap,driver_version", "--format=csv,noheader"
    )
    cards = [(float(a), int(b)) for a, b in re.findall(r"^(\d+\.\d+), *(\d+)", listing, re.M)]
    if cards and present in CUDA and _suits(present, max(cards)):
        return present, ""
    for build in CUDA:
        if any(_suits(build, card) for card in cards):
            return build, ""
    if cards and max(cards)[0] < CUDA["cu126"][0]:
        return CPU, "PyTorch no longer supports this NVIDIA card, so Fissure will use the CPU."
    if cards or answer_of("nvidia-smi", "-L"):  # an old driver does not know that query
        return CPU, (
            "The NVIDIA driver is too old for PyTorch, so Fissure will use the CPU. "
            "To use the card, update the driver and run this again."
        )
    return CPU, ""


def pins(constraints: Path) -> dict[str, str]:
    every = dict(re.findall(r"^([\w.-]+)==([\w.]+)", constraints.read_text("utf-8"), re.M))
    return {name: every[name] for name in PACKAGES}


def installed(site: Path, versions: dict[str, str]) -> str | None:
    """The build that is there, if both packages are of it and at their pinned versions."""
    builds = set()
    for name, version in versions.items():
        record = next(site.glob(f"{name}-*.dist-info"), None)
        found, _, build = (record.stem if record else "").partition("+")
        if found != f"{name}-{version}":
            return None
        builds.add(build or on_pypi())
    return builds.pop() if len(builds) == 1 else None


def index_of(build: str) -> str:
    return f"{(os.environ.get('FISSURE_TORCH_INDEX') or INDEX).rstrip('/')}/{build}"


def is_offered(build: str, version: str) -> bool:
    """pip would try a blocked index for minutes. No timeout covers a look-up of a name, either."""
    from urllib.request import urlopen

    url = f"{index_of(build)}/torch/"
    page: list[str] = []

    def fetch() -> None:
        with suppress(OSError, ValueError, HTTPException), urlopen(url, None, PATIENCE) as answer:
            page.append(answer.read(2**24).decode(errors="replace"))

    thread = threading.Thread(target=fetch, daemon=True)
    thread.start()
    thread.join(PATIENCE)
    return any(f"torch-{version}+{build}-" in unquote(one) for one in page)
