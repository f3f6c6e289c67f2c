"""The AdamW update on the GPU at hand: generated kernels, XLA's fusion, PyTorch and a plain copy.

python -m benchmarks.kernels
"""

import statistics
import sys

import jax
import jax.numpy as jnp
import optax

import jaxfuse
from benchmarks import workloads
from benchmarks.measure import entrant, fuse, jit, race

# AdamW reads a parameter, its gradient and two moments, and writes all but the gradient.
ACCESSES = 7


def update_entrant(wrap, tx, grads):
    params = jax.tree.map(jnp.ones_like, grads)
    step = wrap(lambda state, grads: workloads.apply(tx, state, grads))
    return entrant(step, (params, tx.init(params)), grads)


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


def update_entrants(grads, fuse_elementwise):
    adamw, leaves = optax.adamw(1e-3), jax.tree.leaves(grads)
    fused = lambda step: fuse(step, passes=[fuse_elementwise])
    # A copy reads and writes each element.
    block = jnp.zeros(ACCESSES * sum(leaf.size for leaf in leaves) // 2)
    entrants = {
        "jit": update_entrant(jit, adamw, grads),
        "optax.flatten": update_entrant(jit, optax.flatten(adamw), grads),
        "fuse": update_entrant(fused, adamw, grads),
        "torch": torch_entrant([leaf.shape for leaf in leaves]),
        "copy": entrant(jax.jit(jnp.copy), block),
    }
    return {name: run for name, run in entrants.items() if run}


def timed():
    if jax.default_backend() != "gpu":
        sys.exit("the timed benchmark needs a GPU")
    grads = jax.tree.map(lambda x: jnp.full(x.shape, 0.01, x.dtype), workloads.update_only()[2])
    moved = ACCESSES * sum(leaf.nbytes for leaf in jax.tree.leaves(grads))
    times = race(update_entrants(grads, jaxfuse.FuseElementwise("always")), rounds=9, calls=50)
    seconds = {name: statistics.median(each) for name, each in times.items()}
    print(jax.devices()[0].device_kind)
    for name, each in seconds.items():
        print(f"{name:14} {each * 1e3:7.3f} ms {moved / each / 1e9:7.0f} GB/s")
    fused, copy = seconds.pop("fuse"), seconds.pop("copy")
    ahead = {f"ahead of {name}": fused < each for name, each in seconds.items()}
    return ahead | {"90% of the copy's bandwidth": copy / fused >= 0.9}


def main():
    targets = timed()
    for target, met in targets.items():
        print("met   " if met else "MISSED", target)
    sys.exit(not all(targets.values()))


if __name__ == "__main__":
    main()
