"""The process of one part: `python -m benchmarks.gpu.worker FOLDER SMALL PART`."""

import contextlib
import faulthandler
import functools
import sys
import traceback
from pathlib import Path

from benchmarks.gpu import NO_GPU, write


@contextlib.contextmanager
def going_on(record, name):
    """Records what went wrong inside, in place of raising it."""
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        if isinstance(error, ModuleNotFoundError):
            record(name, "skipped", reason=f"needs {error.name}, which is not installed")
        else:
            record(name, "failed", reason=f"{type(error).__name__}: {error}".splitlines()[0])


class Outcomes:
    """A pytest plugin that records each test as it ends."""

    def __init__(self, record):
        self._record = record

    def pytest_runtest_logreport(self, report):
        if report.passed and report.when == "call":
            self._record(report.nodeid)
        elif not report.passed:
            reason = report.longrepr[-1] if report.skipped else report.longreprtext[-300:]
            self._record(report.nodeid, report.outcome, reason=reason)


def run_tests(record):
    import pytest

    arguments = ["tests/kernels/test_on_a_gpu.py", "-p", "no:cacheprovider", "--capture=sys"]
    with contextlib.redirect_stdout(sys.stderr):
        status = pytest.main(arguments, plugins=[Outcomes(record)])
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        record("pytest", "failed", reason=f"{status!r}, see tests.log")


def run_measurements(record, part, small):
    import jax

    if not small and jax.default_backend() != "gpu":
        record("device", "failed", reason="JAX finds no GPU. Use --small to try this on a CPU")
        sys.exit(NO_GPU)
    from benchmarks.gpu.parts import MEASUREMENTS

    for name, measure in MEASUREMENTS[part](small):
        with going_on(record, name):
            record(name, **measure())


def main(folder, small, part):
    faulthandler.enable()
    record = functools.partial(write, Path(folder), part)
    with going_on(record, "the rest"):
        if part == "tests":
            run_tests(record)
        else:
            run_measurements(record, part, bool(int(small)))


if __name__ == "__main__":
    main(*sys.argv[1:])
