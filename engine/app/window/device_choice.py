"""The device that the window's runs compute on. The user's choice is remembered."""

import shutil
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import torch

from fissure.engine.app.window.views import DeviceOption, DevicesView
from fissure.engine.core.devices import CPU, device_fault, device_name, gpus
from fissure.engine.core.paths import home_folder

_BUILT_WITHOUT_CUDA = (
    "This computer has an NVIDIA GPU, but this copy of Fissure was built for the CPU alone. "
    "Install the one for NVIDIA GPUs to use it."
)
_NO_DRIVER = "This computer has an NVIDIA GPU, but its driver is too old or is not running."


class DeviceChoice:
    def __init__(self, device: torch.device | None = None) -> None:
        if device:
            self.device = device

    @cached_property
    def device(self) -> torch.device:
        """The one that was last chosen if it still works, or else the best that does."""
        remembered = ""
        with suppress(OSError, ValueError):
            remembered = _file().read_text("utf-8").strip()
        devices = sorted((*gpus(), CPU), key=lambda device: str(device) != remembered)
        return next(device for device in devices if not device_fault(device))

    def choose(self, key: str) -> DevicesView:
        """It holds for the runs that start from now on."""
        self.device = torch.device(key)
        with suppress(OSError):  # then it holds until the window is closed
            _file().parent.mkdir(parents=True, exist_ok=True)
            _file().write_text(key, "utf-8")
        return self.view()

    def view(self) -> DevicesView:
        options = [_option(device, numbered=len(gpus()) > 1) for device in (*gpus(), CPU)]
        if not gpus() and shutil.which("nvidia-smi"):
            fault = _NO_DRIVER if torch.version.cuda else _BUILT_WITHOUT_CUDA
            options.insert(0, DeviceOption("cuda", "NVIDIA GPU", fault))
        chosen = next(option for option in options if option.key == str(self.device))
        return DevicesView(tuple(options), chosen)


def _option(device: torch.device, *, numbered: bool) -> DeviceOption:
    name = device_name(device)
    if numbered and device.index is not None:
        name = f"{name} (GPU {device.index + 1})"
    fault = device_fault(device)
    return DeviceOption(str(device), name, fault and f"{name} cannot be used, because {fault}.")


def _file() -> Path:
    return home_folder() / "device.txt"
