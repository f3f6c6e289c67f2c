"""`python -m benchmarks gpu` outlives its parts. CI also runs the whole of it, small."""

import json
import sys

from benchmarks import gpu
from benchmarks.gpu import worker


def results(folder):
    return [json.loads(line) for line in (folder / "results.jsonl").read_text().splitlines()]


def test_it_goes_on_after_a_crash_and_a_hang_and_keeps_what_they_wrote(tmp_path):
    def part(name, then):
        write = f"gpu.write(pathlib.Path({str(tmp_path)!r}), {name!r}, 'first')"
        imports = "import os, pathlib, time; from benchmarks import gpu"
        return [sys.executable, "-c", f"{imports}; {write}; {then}"]

    endings = {"crash": "os.kill(os.getpid(), 9)", "hang": "time.sleep(600)", "last": ""}
    commands = {name: part(name, then) for name, then in endings.items()}
    gpu.run_parts(commands, {"crash": 30, "hang": 1, "last": 29}, tmp_path, seconds=60)
    assert [(each["part"], each["status"]) for each in results(tmp_path)] == [
        *(("crash", "ok"), ("crash", "failed"), ("hang", "ok"), ("hang", "failed"), ("last", "ok"))
    ]


def test_it_says_when_pytest_is_missing(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pytest", None)
    monkeypatch.setattr(worker.faulthandler, "enable", lambda: None)
    worker.main(tmp_path, "1", "tests")
    [result] = results(tmp_path)
    assert result["status"] == "skipped" and "needs pytest" in result["reason"]


def test_every_part_has_measurements():
    from benchmarks.gpu.parts import MEASUREMENTS

    assert {*MEASUREMENTS, "tests"} == {*gpu.PARTS}
