"""What the tests of other libraries share: a few steps of training under `jit` and under `fuse`."""

import jax
import numpy as np
from helpers import assert_same, messages
from interpreter import interpreted

import jaxfuse
from jaxfuse.tolerance import jitter

# The updates move first, since tiling would take the backward loop away from them.
FORCED = (
    jaxfuse.SelectToCond("always"),
    jaxfuse.ChainUpdates("early"),
    jaxfuse.TileRows(2),
    jaxfuse.ReleaseBuffers("always"),
)
# What users get, with each pass forced that can be.
FORCED_IN_DEFAULT_ORDER = tuple(
    {type(forced): forced for forced in FORCED}.get(type(each), each)
    for each in jaxfuse.default_passes()
)
QUICKLY = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}


def copied(tree):
    """Through NumPy, which compiles nothing and drops the weak types that would compile again."""
    is_key = lambda leaf: jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return jax.tree.map(lambda x: jax.random.clone(x) if is_key(x) else np.array(x), tree)


def trains_like_jit(step, start, batch, compiled=True, passes=None):
    """Checks three calls of `step(state, batch) -> (state, loss)`, each by its change in the state.

    Without `passes`, they are forced in both orders. Returns what was applied in the first.
    """
    options = {"donate": True, "strict": True, "compiler_options": QUICKLY}
    orders = [passes] if passes else [FORCED, FORCED_IN_DEFAULT_ORDER]
    steps = [jaxfuse.fuse(step, passes=order, **options) for order in orders]
    jitted, state = jax.jit(step, compiler_options=QUICKLY), copied(start)
    applied = [messages(fused, jax.device_put(state), batch, kind="applied") for fused in steps]
    assert passes or " tiles" in applied[1]
    if not compiled:
        jitted, *steps = (interpreted(each.trace(state, batch)) for each in (jitted, *steps))
    call = lambda step, state: step(jax.device_put(copied(state)), batch)
    for _ in range(3):
        expected, jittered = call(jitted, state), call(jitted, jitter(state))
        assert np.isfinite(expected[1])
        for fused in steps:
            assert_same(call(fused, state), expected, jittered, before=(state, None))
        state = copied(expected[0])
    return applied[0]
