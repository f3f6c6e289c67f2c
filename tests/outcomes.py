"""Finds the tests that ran in no environment.

`pytest --outcomes DIR` adds a run's outcomes to DIR, and `python tests/outcomes.py DIR` judges them.
"""

import sys
import uuid
from pathlib import Path

NEEDS_GPU = "needs a GPU"


class Recorder:
    """A pytest plugin. Each process writes a file of its own."""

    def __init__(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        self._path, self._lines = folder / f"{uuid.uuid4()}.txt", []

    def pytest_itemcollected(self, item):  # Before `-k` deselects any.
        self._lines.append(f"exists {item.nodeid}")

    def pytest_collectreport(self, report):
        if report.skipped:
            self._lines.append(f"exists {report.nodeid}")

    def pytest_runtest_logreport(self, report):
        excused = report.skipped and NEEDS_GPU in str(report.longrepr)
        if excused or (report.when == "call" and not report.skipped):
            self._lines.append(f"ran {report.nodeid}")

    def pytest_sessionfinish(self):
        self._path.write_text("\n".join(self._lines), encoding="utf-8")


def never_ran(folder):
    """The tests that were skipped or left out everywhere, and the modules that always were."""
    names = {"exists": set(), "ran": set()}
    for path in folder.iterdir():
        for line in path.read_text(encoding="utf-8").splitlines():
            kind, name = line.split(" ", 1)
            names[kind].add(name)
    modules = {name.partition("::")[0] for name in names["ran"]}
    return sorted(names["exists"] - names["ran"] - modules)


if __name__ == "__main__":
    if missing := never_ran(Path(sys.argv[1])):
        sys.exit("\n  ".join(["These tests ran in no environment:", *missing]))
