import shutil
import sys

import pytest

import bootstrap


@pytest.fixture
def commands(monkeypatch):
    """What bootstrap would run. Everything succeeds but sudo."""
    ran = []

    def succeeds(*command, quiet=False):
        ran.append(" ".join(map(str, command)))
        return command[0] != "sudo"

    monkeypatch.setattr(bootstrap, "succeeds", succeeds)
    return ran


def test_packages_are_installed_only_when_something_has_changed(commands, monkeypatch, tmp_path):
    for name in ("pyproject.toml", "constraints.txt"):
        shutil.copy(bootstrap.ROOT / name, tmp_path)
    for name, path in (("ROOT", tmp_path), ("ENVIRONMENT", tmp_path), ("PYTHON", tmp_path)):
        monkeypatch.setattr(bootstrap, name, path)

    def installs(for_tests):
        commands.clear()
        bootstrap.install_python_packages(for_tests)
        return any("pip install -c constraints.txt" in command for command in commands)

    assert [installs(for_tests) for for_tests in (False, False, True, True, False)] == [
        1,
        0,
        1,
        0,
        0,
    ]
    (tmp_path / "constraints.txt").write_text("numpy==2.0.0")
    assert installs(False)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux needs system libraries")
def test_without_the_right_to_install_it_prints_the_line(commands, monkeypatch, capsys):
    monkeypatch.setitem(bootstrap.QT_LIBRARIES, "libnowhere.so.1", "libnowhere1")
    monkeypatch.setattr(bootstrap.os, "geteuid", lambda: 1000)
    bootstrap.install_system_packages()
    line = capsys.readouterr().err.splitlines()[-1]
    assert line.split()[:3] == ["sudo", "apt-get", "install"] and "libnowhere1" in line
    assert not any("apt-get" in command for command in commands)
