"""No text that the window can show names a flag, a command or a setting's key."""

import ast
import re
import threading
from pathlib import Path

from fissure.engine import catalogue
from fissure.engine.core.errors import ConsentNeeded
from fissure.engine.worker import Task
from fissure.gui.common.widgets import Text, tip
from tests.gui.manners import FOR_TERMINALS

ROOT = Path(__file__).parents[2]
# What only a terminal or a report's command is given.
NEVER_SHOWN = {"engine/app/export/command_line.py", "gui/launch.py"}
KEYS = {field.key for method in catalogue.registered() for field in method.fields}
# The fields of these take such text, so their help and their errors must quote it.
TYPED_AS_PAIRS = {"engine/workflows/robot/params.py", "engine/workflows/plans/choices.py"}
SETTING = re.compile(rf"\b({'|'.join(KEYS)})=|\b({'|'.join(k for k in KEYS if '_' in k)})\b")


def sentences(path):
    """Each string with several words, but for docstrings. What an f-string fills in is "X"."""
    passed_over = set()
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Expr):
            passed_over.add(node.value)
        elif node in passed_over:
            continue
        elif isinstance(node, ast.JoinedStr):
            passed_over.update(node.values)
            yield "".join(p.value if isinstance(p, ast.Constant) else "X" for p in node.values)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value


def test_every_error_and_note_keeps_them_in_an_aside(qapp):
    found, asides, label = [], 0, Text()
    for path in (*ROOT.glob("engine/**/*.py"), *ROOT.glob("gui/**/*.py")):
        name = path.relative_to(ROOT).as_posix()
        for text in () if name in NEVER_SHOWN else sentences(path):
            if not re.search(r"[A-Z][a-z]* [a-z]", text):  # it holds no start of a sentence
                continue
            label.setText(text)
            shown = label.text()
            asides += shown != text
            if FOR_TERMINALS.search(shown) or (
                name not in TYPED_AS_PAIRS and SETTING.search(shown)
            ):
                found.append(f"{name}: {text}")
    assert not found, "\n".join(found)
    assert asides > 20


def test_the_banner_and_tooltips_drop_the_aside_and_keep_a_users_brackets(user):
    error = ConsentNeeded("net (copy=2).pt", "")
    banner = user.window.banner
    banner.show_error(error)
    assert banner.cause.text().startswith("net (copy=2).pt is a program")
    assert banner.fix.text() == "If you trust whoever made it, allow it to run."
    assert "--trust-code" in str(error) and "--" not in tip(str(error))


def test_a_checksum_wraps_and_stays_the_same_text(qtbot):
    checksum = "0123456789abcdef" * 4
    qtbot.addWidget(label := Text(checksum, wrap=True))
    third = label.fontMetrics().horizontalAdvance(checksum) // 3
    assert label.heightForWidth(third) >= 3 * label.fontMetrics().height()
    assert label.text() == checksum


def test_news_leaves_the_status_bar_when_a_job_needs_the_room(user, tmp_path):
    window = user.window
    banner, status = window.banner, window.status
    window.resize(1100, 700)
    user.settle()
    user.bench.wrote.emit("Wrote the acceptance report of 2026.pdf.", tmp_path / "a.pdf")
    assert status.isAncestorOf(banner)
    go_on = threading.Event()
    user.bench.activities.add(user.bench.engine.files, "Harden", Task(lambda _: go_on.wait(30)))
    try:
        assert banner.isVisible() and not status.isAncestorOf(banner)
        assert banner.folder.isVisible() and status.stop.isVisible()
    finally:
        go_on.set()
    user.settle()
