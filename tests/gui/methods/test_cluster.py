"""The status bar's choice of a cluster, with a worker on this computer."""

import pytest
from PySide6.QtWidgets import QInputDialog

from fissure import resources

pytest.importorskip("distributed")


def compute_on(user, address):
    menu = user.window.status.device.menu()
    menu.popup(user.window.pos())
    user.click(menu, menu.actionGeometry(menu.actions()[-1]).center())
    dialog = next(d for d in user.window.findChildren(QInputDialog) if d.isVisible())
    dialog.setTextValue(address)
    dialog.accept()
    user.settle()


def test_a_local_cluster_is_joined_and_left(user, digits_file, monkeypatch):
    monkeypatch.setattr("fissure.engine.jobs.cluster.client.free_cores", lambda: 1)
    user.set_up(resources.DEMO_MODEL, digits_file)
    found = []
    for address, shown in (("local", "cluster local"), ("", "Computing on")):
        compute_on(user, address)
        assert shown in user.window.status.device.text()
        user.run("Attack", "FGSM", limit=20, epsilon="0.2")
        found.append((user.view.entry.info.device, user.view.result.summary))
    assert ["cluster" in device for device, _ in found] == [True, False]
    assert found[0][1] == found[1][1]
