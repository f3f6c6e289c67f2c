"""Generated kernels against XLA's own fusion.

python -m benchmarks.kernels compiled    # launches and memory for an H100; needs no GPU
python -m benchmarks.kernels timed       # the AdamW update on the GPU at hand
"""

import argparse
import statistics
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxfuse
from benchmarks import workloads
from jaxfuse.passes.fuse_elementwise import FuseElementwise
from jaxfuse.report.hlo import read_figures

MIB = 2**20
# AdamW reads a parameter, its gradient and two moments, and writes all but the gradient.
ACCESSES = 7


def compare(name, passes):
    """The figures of a workload under `jit` and under `fuse`, with the state donated."""
    step, *args = getattr(workloads, name)()
    mesh = jax.sharding.Mesh(np.array(jaxfuse.offline_devices("h100")), ("d",))
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), args)
    args = workloads.place(shapes, mesh)
    plain = jax.jit(step, donate_argnums=0)
    fused = jaxfuse.fuse(step, passes=passes, donate=True, strict=True)
    before, after = (read_figures(f.lower(*args).compile()) for f in (plain, fused))
    print(
        f"{name}: launches {before.launches} -> {after.launches}, temporaries "
        f"{before.temporary_bytes / MIB:.3f} -> {after.temporary_bytes / MIB:.3f} MiB"
    )
    return before, after


def compiled():
    _, update = compare("update_only", [FuseElementwise("always")])
    plain, step = compare("unrolled", None)
    return {
        "update_only: at most 20 launches": update.launches <= 20,
        "update_only: under 4 MiB of temporaries": update.temporary_bytes < 4 * MIB,
        "unrolled: at most 520 launches": step.launches <= 520,
        "unrolled: at most 1.02x the temporaries": (
            step.temporary_bytes <= 1.02 * plain.temporary_bytes
        ),
    }


def jax_entrant(step, state, *args):
    """A function that makes some calls of `step`, threading the state, and waits for them."""

    def run(calls):
        nonlocal state
        for _ in range(calls):
            state = step(state, *args)
        jax.block_until_ready(state)

    return run


def update_entrant(wrap, tx, grads):
    params = jax.tree.map(jnp.ones_like, grads)
    step = wrap(lambda state, grads: workloads.apply(tx, state, grads))
    return jax_entrant(step, (params, tx.init(params)), grads)


def torch_entrant(shapes):
    """`None` where PyTorch, or its CUDA support, is not installed."""
    try:
        import torch
    except ImportError:
        return None
    if not torch.cuda.is_available():
        return None
    params = [torch.ones(shape, device="cuda", requires_grad=True) for shape in shapes]
    for param in params:
        param.grad = torch.full_like(param, 0.01)
    optimizer = torch.optim.AdamW(params, lr=1e-3, weight_decay=1e-4, fused=True)

    def run(calls):
        for _ in range(calls):
            optimizer.step()
        torch.cuda.synchronize()

    return run


def race(entrants, rounds=9, calls=50):
    """Median seconds a call, taken in turns so that drift hits all alike. One round warms up."""
    times = {name: [] for name in entrants}
    for _ in range(rounds + 1):
        for name, run in entrants.items():
            start = time.perf_counter()
            run(calls)
            times[name].append((time.perf_counter() - start) / calls)
    return {name: statistics.median(each[1:]) for name, each in times.items()}


def update_entrants(grads, fuse_elementwise):
    adamw, leaves = optax.adamw(1e-3), jax.tree.leaves(grads)
    jit = lambda step: jax.jit(step, donate_argnums=0)
    fuse = lambda step: jaxfuse.fuse(step, passes=[fuse_elementwise], donate=True, strict=True)
    # A copy reads and writes each element.
    block = jnp.zeros(ACCESSES * sum(leaf.size for leaf in leaves) // 2)
    entrants = {
        "jit": update_entrant(jit, adamw, grads),
        "optax.flatten": update_entrant(jit, optax.flatten(adamw), grads),
        "fuse": update_entrant(fuse, adamw, grads),
        "torch": torch_entrant([leaf.shape for leaf in leaves]),
        "copy": jax_entrant(jax.jit(jnp.copy), block),
    }
    return {name: run for name, run in entrants.items() if run}


def timed():
    if jax.default_backend() != "gpu":
        sys.exit("the timed benchmark needs a GPU")
    grads = jax.tree.map(lambda x: jnp.full(x.shape, 0.01, x.dtype), workloads.update_only()[2])
    moved = ACCESSES * sum(leaf.nbytes for leaf in jax.tree.leaves(grads))
    seconds = race(update_entrants(grads, FuseElementwise("always")))
    print(jax.devices()[0].device_kind)
    for name, each in seconds.items():
        print(f"{name:14} {each * 1e3:7.3f} ms {moved / each / 1e9:7.0f} GB/s")
    fused, copy = seconds.pop("fuse"), seconds.pop("copy")
    ahead = {f"ahead of {name}": fused < each for name, each in seconds.items()}
    return ahead | {"90% of the copy's bandwidth": copy / fused >= 0.9}


def main():
    benchmarks = {"compiled": compiled, "timed": timed}
    parser = argparse.ArgumentParser(description="Generated kernels against XLA's own fusion.")
    parser.add_argument("benchmark", choices=benchmarks)
    targets = benchmarks[parser.parse_args().benchmark]()
    for target, met in targets.items():
        print("met   " if met else "MISSED", target)
    sys.exit(not all(targets.values()))


if __name__ == "__main__":
    main()
