"""What the tests of other libraries share: a few steps of training under `jit` and under `fuse`."""

import jax
import numpy as np
from helpers import messages
from interpreter import interpreted

import jaxfuse
from jaxfuse.tolerance import first_difference

# The updates move first, since tiling would take the backward loop away from them.
FORCED = (
    jaxfuse.SelectToCond("always"),
    jaxfuse.ChainUpdates("early"),
    jaxfuse.TileRows(2),
    jaxfuse.ReleaseBuffers("always"),
)
QUICKLY = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}


def copied(tree, jitter=False):
    """Through NumPy, which compiles nothing and drops the weak types that would compile again."""

    def copy(leaf):
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return jax.random.clone(leaf)
        leaf = np.array(leaf)
        moves = jitter and leaf.dtype == np.float32
        return jax.device_put(np.nextafter(leaf, 2 * leaf) if moves else leaf)

    return jax.tree.map(copy, tree)


def trains_like_jit(step, start, batch, compiled=True, passes=FORCED):
    """Checks three calls of `step(state, batch) -> (state, loss)`. Returns what was applied."""
    jitted = jax.jit(step, compiler_options=QUICKLY)
    fused = jaxfuse.fuse(step, passes=passes, donate=True, strict=True, compiler_options=QUICKLY)
    actual, expected, jittered = copied(start), copied(start), copied(start, jitter=True)
    applied = messages(fused, actual, batch, kind="applied")
    if not compiled:
        fused, jitted = (interpreted(each.trace(actual, batch)) for each in (fused, jitted))
    for _ in range(3):
        results = fused(actual, batch), jitted(expected, batch), jitted(jittered, batch)
        difference = first_difference(*results)
        assert difference is None, difference
        assert all(np.isfinite(loss) for _, loss in results)
        actual, expected, jittered = (copied(state) for state, _ in results)
    return applied
