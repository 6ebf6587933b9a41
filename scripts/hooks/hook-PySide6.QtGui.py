"""PyInstaller's own hook, less the plug-ins that would bring in GTK, QML or a VNC server."""

import re

from PyInstaller.utils.hooks.qt import add_qt6_dependencies

UNUSED = re.compile(
    r"[/\\](egldeviceintegrations|generic)[/\\]"
    r"|q(gtk3|vnc|eglfs|linuxfb|minimalegl|vkkhrdisplay|pdf|tvirtualkeyboardplugin)\.\w+$"
)

hiddenimports, binaries, datas = add_qt6_dependencies(__file__)
binaries = [entry for entry in binaries if not UNUSED.search(entry[0])]
