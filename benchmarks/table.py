"""Prints the table of targets: `python -m benchmarks [NAME ...]`. See also `... gpu --help`."""

import argparse
import gc
import importlib.util
import sys

import jax

import jaxfuse
from benchmarks import (  # noqa: F401  They add to BENCHMARKS.
    against_experts,
    attention,
    products,
    published,
    skipping,
    trainers,
)
from benchmarks.targets import BENCHMARKS

PUBLISHERS = "diffusers", "keras", "transformers"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
    names = parser.parse_args().names or list(BENCHMARKS)
    if unknown := [name for name in names if name not in BENCHMARKS]:
        parser.error(f"no benchmark is called {unknown[0]}")
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    print(f"{'':65} {'jit':>9} {'fuse':>9} {'ratio':>7}  target")
    missed = False
    for name in names:
        if absent := missing_for(name):
            print(f"{name:30} skipped: {absent}")
            continue
        if name.startswith("h100") and importlib.util.find_spec("tokamax"):
            importlib.import_module("tokamax")  # Midway, that would make JAX forget its traces.
        for result in BENCHMARKS[name]():
            print(f"{name:30} {result}", flush=True)
            missed |= not result.met
        jax.clear_caches()
        gc.collect()
    sys.exit(missed)


def missing_for(name):
    if "published" in name and not all(map(importlib.util.find_spec, PUBLISHERS)):
        return "needs the extra 'published'"
    if name.startswith("trainer") and not importlib.util.find_spec(name.split("_")[1]):
        return "needs the extra 'trainers'"
    if name.startswith("h100") and "kernel" in name and not importlib.util.find_spec("tokamax"):
        return "needs the extra 'attention'"
    try:
        if name.startswith("h100"):
            jaxfuse.offline_devices("h100")
        elif name.startswith("nnx"):
            importlib.import_module("flax.nnx")
    except jaxfuse.JaxfuseError:
        return "needs the extra 'offline'"
    except ImportError:
        return "this release of Flax can't import NNX on this release of JAX"
