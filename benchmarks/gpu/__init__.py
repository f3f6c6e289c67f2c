"""All that a first run on a GPU needs, in under 10 minutes: `python -m benchmarks gpu`.

Each part runs in a process of its own, so a crash or a hang costs only that part. This module
doesn't import JAX, which would take the GPU's memory from them.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
SECONDS = 560
NO_GPU = 3  # The exit status of a part that finds none.
# Each part's share of the time. The cheap and the basic come first.
PARTS = {
    "machine": 2,
    "costs": 3,
    "prices": 7,
    "tests": 9,
    "peak": 5,
    "FuseElementwise": 6,
    "FuseAttention": 6,
    "SelectToCond": 4,
    "TileRows": 10,
    "ChainUpdates": 3,
    "ReleaseBuffers": 3,
    "SafeWhere": 2,
    "CoalesceCollectives": 3,
    "defaults": 15,
    "limits": 15,
}


def write(folder, part, name, status="ok", **figures):
    """Adds one result to `results.jsonl`, and prints it."""
    with (folder / "results.jsonl").open("a", encoding="utf-8") as results:
        print(json.dumps({"part": part, "name": name, "status": status, **figures}), file=results)
    shown = (f"{k}={v:.4g}" if isinstance(v, float) else f"{k}={v}" for k, v in figures.items())
    print(f"{status:7} {part}: {name}", *shown, sep="  ", file=sys.__stdout__, flush=True)


def run_parts(commands, shares, folder, seconds, env=None):
    """Runs each part's command. One may overrun its share, while the rest keep half of theirs."""
    deadline, later = time.monotonic() + seconds, sum(shares[part] for part in commands)
    unit = seconds / later
    for part, command in commands.items():
        later -= shares[part]
        limit = min(2 * unit * shares[part], deadline - time.monotonic() - unit * later / 2)
        log = folder / f"{part}.log"
        status = _run(command, limit, log, env)
        if status == NO_GPU:
            return
        if status is None:
            write(folder, part, "the rest", "failed", reason=f"stopped after {limit:.0f} s")
        elif status:
            write(folder, part, "the rest", "failed", reason=f"exit status {status}, see {log}")


def _run(command, seconds, log, env):
    """The exit status, or `None` if the time ran out."""
    with log.open("w", encoding="utf-8") as errors:
        process = subprocess.Popen(
            command, cwd=ROOT, env=env, stderr=errors, start_new_session=True
        )
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        return None
    finally:
        if process.returncode is None:
            os.killpg(process.pid, signal.SIGKILL)  # With the compilers that it started.
            with contextlib.suppress(subprocess.TimeoutExpired):  # It may be stuck in the driver.
                process.wait(2)


def main(arguments):
    parser = argparse.ArgumentParser(prog="python -m benchmarks gpu", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--small", action="store_true", help="tiny sizes, on any device")
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "gpu", help="for the results")
    options = parser.parse_args(arguments)
    if unknown := [part for part in options.parts if part not in PARTS]:
        parser.error(f"no part is called {unknown[0]}")
    folder = options.out.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    results = folder / "results.jsonl"
    results.write_text("", encoding="utf-8")

    worker = [sys.executable, "-m", "benchmarks.gpu.worker", folder, str(int(options.small))]
    commands = {part: [*worker, part] for part in options.parts or PARTS}
    with tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as scratch:
        # Set, even if empty, XLA_FLAGS keeps the tests from turning optimization off.
        env = {"XLA_FLAGS": "", **os.environ, "TMPDIR": scratch, "CUDA_CACHE_PATH": scratch}
        env["JAX_ENABLE_COMPILATION_CACHE"] = "false"
        if not options.small:
            env["JAX_PLATFORMS"] = "cuda,cpu"
        run_parts(commands, PARTS, folder, SECONDS, env)

    lines = results.read_text(encoding="utf-8").splitlines()
    ok, skipped, failed = (
        sum(f'"status": "{status}"' in line for line in lines)
        for status in ("ok", "skipped", "failed")
    )
    print(f"{ok} ok, {skipped} skipped, {failed} failed. The results are in {results}")
    return int(bool(failed) or not ok)
