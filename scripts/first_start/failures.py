"""Tells from pip's complaints why it failed."""

from __future__ import annotations

import re

# The first that matches counts: without a network, pip ends by saying that no package matches.
_LOCAL = {
    r"No space left|Errno 28|Errno 122|WinError 112": (
        "The disk is full. Make room here and in the folder for temporary files"
    ),
    r"enable-long-paths|WinError 206": (
        "A path is too long for Windows. Move this folder to one with a shorter path"
    ),
    r"WinError (5|32)\]|Errno 13\].*\.(dll|pyd)'": (
        "A file is in use or protected. Close Fissure if it is running"
    ),
    r"Errno (13|30)\]": "You may not write to this folder. Move it to one of your own",
    r"MemoryError": "The memory ran out. Close other programs",
}
_REMOTE = {
    r"CERTIFICATE_VERIFY_FAILED|certificate verify failed": (
        "The package server's certificate is not trusted, as behind some firewalls. "
        "Name your organisation's certificate file in PIP_CERT"
    ),
    r"ProxyError": "The proxy could not be used. Check HTTPS_PROXY",
    r"DO NOT MATCH THE HASHES|is invalid\.": (
        "A download is damaged. Clear pip's cache with `python -m pip cache purge`"
    ),
    r"Retry\(total=0|Max retries exceeded|ConnectionError|[Tt]imed out|[Ii]ncomplete[-R]": (
        "The package server could not be reached. Check the network"
    ),
    # pip is silent about a server that refuses it, or that answers with some other page.
    r"satisfies the requirement (\S+).* \(from versions: none\)": (
        "The package server offered no {0} at all. A firewall or a login page may be in the way. "
        "Check the network, and pip's mirror if it has one (`python -m pip config list`)"
    ),
    r"No matching distribution found for (\S+)": (
        "The package server has no {0} for this Python and this system. "
        "If pip is set to use a mirror, check that it is up to date"
    ),
    r"ResolutionImpossible": (
        "The versions in constraints.txt cannot all be had here, as pip says above. "
        "Check whether pip has constraints or a mirror of its own (`python -m pip config list`)"
    ),
}
_PASSING = re.compile(r".*Retrying \(Retry\(total=[1-9].*")  # only the last try tells
_KILLED = -9


def cause(status: int, complaints: str) -> str:
    if status == _KILLED:
        complaints = "MemoryError"
    complaints = _PASSING.sub("", complaints)
    for pattern, advice in {**_LOCAL, **_REMOTE}.items():
        if found := re.search(pattern, complaints):
            return f"{advice.format(*found.groups())}, and try again."
    return "pip failed, for the reason that it gives above."


def is_local(fault: str) -> bool:
    """Whether what `cause` said lies with this computer, and not with a server."""
    return fault.startswith(tuple(_LOCAL.values()))
