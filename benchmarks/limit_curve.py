"""Plots time against memory for `long_context`: limits, and `remat` on each block by hand.

python -m benchmarks.limit_curve curve.png
"""

import argparse
import statistics
import sys

import flax.linen as nn
import jax
from matplotlib.figure import Figure

from benchmarks import workloads
from benchmarks.measure import MIB, entrant, figures, fuse, jit, race

LIMITS = (120, 160, 420)
POLICIES = {"remat": None, "remat, dots_saveable": jax.checkpoint_policies.dots_saveable}


def measure():
    """The peak in MiB and the time as a ratio to `jit`'s, by name for the rivals, else by limit."""
    step, *args = workloads.long_context()
    steps, states = {"jit": jit(step)}, {"jit": args[0]}
    for name, policy in POLICIES.items():
        # A rematted block has another name, so each rival brings its own parameters.
        rival, states[name], _ = workloads.long_context(nn.remat(workloads.Block, policy=policy))
        steps[name] = jit(rival)
    peaks = {name: figures(steps[name], states[name], args[1]).peak_bytes for name in steps}
    for limit in sorted({*(size * MIB for size in LIMITS), *(peaks[name] for name in POLICIES)}):
        steps[limit], states[limit], peaks[limit] = fuse(step, memory_limit=limit), args[0], limit
    times = race({name: entrant(steps[name], states[name], args[1]) for name in steps}, 4, 1)
    ratio = lambda name: statistics.median(a / b for a, b in zip(times[name], times["jit"]))
    return {name: (peaks[name] / MIB, ratio(name)) for name in steps}, peaks


def main():
    parser = argparse.ArgumentParser(description="Time against memory for long_context.")
    parser.add_argument("picture", help="the file to write")
    picture = parser.parse_args().picture
    points, peaks = measure()
    figure = Figure(figsize=(6.5, 3.6), layout="constrained")
    axes = figure.subplots()
    ours = [point for name, point in points.items() if isinstance(name, int)]
    axes.plot(*zip(*ours), "o-", label="fuse(memory_limit=...)")
    for name in ("jit", *POLICIES):
        axes.plot(*points[name], "s", label=name)
    axes.set(xlabel="Limit, or compiled peak (MiB)", ylabel="Time, as a ratio to jit's")
    axes.legend()
    figure.savefig(picture, dpi=110)
    for name, (size, ratio) in points.items():
        print(f"{name if isinstance(name, str) else 'fuse':22} {size:6.0f} MiB {ratio:5.2f}x")
    sys.exit(any(points[peaks[name]][1] > points[name][1] for name in POLICIES))


if __name__ == "__main__":
    main()
