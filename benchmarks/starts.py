"""A second start under a limit, with JAX's persistent cache on. Each start is a process."""

import os
import statistics
import subprocess
import sys
import tempfile
import time

from benchmarks import workloads
from benchmarks.measure import MIB, compared, fuse, jit

STEPS = {
    "jit": jit,
    "limit": lambda step: fuse(step, memory_limit=160 * MIB),
    "least": lambda step: fuse(step, memory_limit="least"),
}


def second_start():
    with tempfile.TemporaryDirectory() as folder:
        env = os.environ | {"JAX_COMPILATION_CACHE_DIR": folder}
        env["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"

        def start(name):
            command = [sys.executable, "-m", "benchmarks.starts", name]
            return float(subprocess.run(command, env=env, capture_output=True, check=True).stdout)

        _, *later = ([start(name) for name in STEPS] for _ in range(4))
    plain, *ours = map(statistics.median, zip(*later))
    for name, own in zip([*STEPS][1:], ours):
        yield compared(f"{name}: ms to be compiled", plain, own, "<= 3x")


if __name__ == "__main__":
    step, *args = workloads.long_context()
    began = time.perf_counter()
    STEPS[sys.argv[1]](step).lower(*args).compile()
    print(1e3 * (time.perf_counter() - began))
