"""The status bar shows the device, and lets the user choose another."""

import torch

from fissure import resources
from fissure.engine.app.window import device_choice


def entries(user):
    menu = user.window.status.device.menu()
    menu.popup(user.window.pos())
    return menu, {action.text(): action for action in menu.actions()}


def test_a_gpu_is_left_for_the_cpu_and_a_broken_one_says_why(open_window, monkeypatch, digits_file):
    cards = [torch.device("cuda", 0), torch.device("cuda", 1)]
    monkeypatch.setattr(device_choice, "gpus", lambda: cards)
    monkeypatch.setattr(device_choice, "device_fault", lambda d: "it is old" * (d == cards[0]))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Card")
    user = open_window()
    user.settle()
    assert user.window.status.device.text() == "Computing on: Card (GPU 2)"
    menu, actions = entries(user)
    assert actions["Card (GPU 2)"].isChecked() and not actions["Card (GPU 1)"].isEnabled()
    assert "it is old" in actions["Card (GPU 1)"].toolTip()
    user.click(menu, menu.actionGeometry(actions["CPU"]).center())
    user.settle()
    assert user.window.status.device.text() == "Computing on: CPU"
    user.set_up(resources.DEMO_MODEL, digits_file)
    assert (user.view.entry.info.device, user.view.entry.info.gpu_fault) == ("CPU", "")
