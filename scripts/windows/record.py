"""A pytest plug-in that notes each outcome at once, and leaves out the tests that have passed."""

import json
from pathlib import Path
from typing import Any

NAME = "outcomes.jsonl"  # in the folder where pytest runs


def outcomes(folder: Path) -> dict[str, str]:
    """The latest of each test: passed, skipped or failed."""
    lines = (folder / NAME).read_bytes().splitlines() if (folder / NAME).exists() else []
    return {entry["test"]: entry["outcome"] for entry in map(json.loads, lines)}


def _note(test: str, outcome: str, details: str = "") -> None:
    with Path(__file__).parents[2].joinpath(NAME).open("a", encoding="ascii") as file:
        print(json.dumps({"test": test, "outcome": outcome, "details": details}), file=file)


def pytest_collection_modifyitems(config: Any, items: list[Any]) -> None:
    known = {} if config.getoption("again") else outcomes(config.rootpath)
    items[:] = [item for item in items if known.get(item.nodeid, "failed") == "failed"]


def pytest_addoption(parser: Any) -> None:
    parser.addoption("--again", action="store_true", help="also the tests that have passed")


def pytest_runtest_logstart(nodeid: str) -> None:
    _note(nodeid, "failed", "Python ended during this test.")


def pytest_runtest_logreport(report: Any) -> None:
    if report.when == "call" or not report.passed:
        _note(report.nodeid, report.outcome, report.longreprtext)
