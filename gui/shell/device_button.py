"""Shows what runs compute on, and opens a menu of the other devices."""

from functools import partial

from PySide6.QtCore import QObject
from PySide6.QtGui import QActionGroup

from fissure.engine.app.window.views import DevicesView
from fissure.engine.worker import ServiceCall, Task
from fissure.gui.common import dialogs
from fissure.gui.common.widgets import disable, literal, menu_button
from fissure.gui.state.workbench import Workbench

_HELP = "Choose what the next runs compute on"
_CLUSTER_QUESTION = (
    "The address of a Dask scheduler, such as tcp://node1:8786; or local, for a worker on "
    "each GPU. Leave it empty to compute here.\n\nUse only a cluster that you trust: it "
    "gets your model and images, and can run code on this computer."
)


class DeviceButton(QObject):
    def __init__(self, bench: Workbench, parent: QObject) -> None:
        super().__init__(parent)
        self._bench = bench
        self._devices: DevicesView | None = None
        self.button, self._menu = menu_button("", "quiet")
        self._menu.aboutToShow.connect(self._list_devices)
        bench.changed.connect(self._update)
        self._update()
        self._ask(lambda services: services.session.devices.view())

    def _ask(self, call: ServiceCall) -> None:
        self._bench.engine.files.submit(Task(call, self._learn))

    def _learn(self, devices: DevicesView) -> None:
        self._devices, self._bench.device = devices, devices.chosen.key
        self._bench.changed.emit()

    def _update(self) -> None:
        devices, cluster = self._devices, self._bench.cluster
        if devices is None:
            self.button.setText("Starting the engine…")
            return disable(self.button, "Wait a few seconds.")
        place = f"cluster {cluster}" if cluster else devices.chosen.name
        faults = [option.fault for option in devices.options if option.fault]
        if faults and not cluster and len(faults) == len(devices.options) - 1:
            place += " (the GPU cannot be used)"
        self.button.setText(literal(f"Computing on: {place}"))
        disable(self.button, "", " ".join(faults) or _HELP)

    def _list_devices(self) -> None:
        assert self._devices
        self._menu.clear()
        group = QActionGroup(self._menu)
        for option in self._devices.options:
            action = self._menu.addAction(literal(option.name), partial(self._choose, option.key))
            group.addAction(action).setCheckable(True)
            action.setChecked(option == self._devices.chosen and not self._bench.cluster)
            disable(action, option.fault)
        self._menu.addSeparator()
        cluster = self._menu.addAction("A cluster…", self.ask_for_cluster)
        group.addAction(cluster).setCheckable(True)
        cluster.setChecked(bool(self._bench.cluster))

    def _choose(self, key: str) -> None:
        if self._bench.cluster:
            self._bench.compute_on("")
        self._ask(lambda services: services.session.devices.choose(key))

    def ask_for_cluster(self) -> None:
        bench, title = self._bench, "Compute on a cluster"
        dialogs.ask_text(self.button, title, _CLUSTER_QUESTION, bench.cluster, bench.compute_on)
