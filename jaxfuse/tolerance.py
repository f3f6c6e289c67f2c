"""How far a rewritten step's results may lie from those of `jax.jit`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# A leaf may differ by this much times its largest finite magnitude, or times 1 if that is less.
TOLERANCES = {"float64": 1e-9, "float32": 1e-4, "float16": 1e-2, "bfloat16": 4e-2}
_NARROWER = 0.25
_NOISE_FACTOR = 10


def tolerance(dtype: Any) -> float:
    """Zero for integers and bools. A complex type has that of its parts."""
    if not jnp.issubdtype(dtype, jnp.inexact):
        return 0.0
    return TOLERANCES.get(jnp.finfo(dtype).dtype.name, _NARROWER)


def first_difference(actual: Any, expected: Any, jittered: Any = None) -> str | None:
    """Describes the first leaf of `actual` that is not `expected` within the tolerance.

    `jittered` is what `expected` becomes when its inputs change in their last bit. Some leaves
    amplify that, as Adam does a gradient that is zero but for rounding, and may differ as much more.
    """
    structures: list[Any] = [jax.tree.structure(tree) for tree in (actual, expected)]
    if structures[0] != structures[1]:
        return "the structure is {}, not {}".format(*structures)
    others = zip(
        jax.tree.leaves(expected), jax.tree.leaves(expected if jittered is None else jittered)
    )
    for (path, got), (wanted, moved) in zip(jax.tree.leaves_with_path(actual), others):
        if difference := _leaf_difference(got, wanted, moved):
            return f"result{jax.tree_util.keystr(path)} {difference}"
    return None


def _leaf_difference(actual: Any, expected: Any, jittered: Any) -> str | None:
    types = [(t.shape, t.dtype, t.weak_type) for t in map(jax.typeof, (actual, expected))]
    if types[0] != types[1]:
        return f"is {jax.typeof(actual)!r}, not {jax.typeof(expected)!r}"
    if types[0][1] == jax.dtypes.float0:
        return None
    got, wanted = _on_host(actual), _on_host(expected)
    if not (allowed := tolerance(wanted.dtype)):
        return None if np.array_equal(got, wanted) else "differs"
    # A NaN or Inf may vanish with the discarded work that it came from, but none may appear.
    wide = np.complex128 if np.iscomplexobj(wanted) else np.float64
    finite = np.isfinite(wanted.astype(wide))
    got, wanted = got[finite].astype(wide), wanted[finite].astype(wide)
    error = np.abs(got - wanted).max(initial=0)
    noise = np.nan_to_num(np.abs(_on_host(jittered)[finite].astype(wide) - wanted)).max(initial=0)
    bound = allowed * np.abs(wanted).max(initial=1) + _NOISE_FACTOR * noise
    return None if error <= bound else f"is off by {error:.3g}"


def _on_host(leaf: Any) -> np.ndarray:
    if not isinstance(leaf, jax.Array):
        return np.asarray(leaf)
    if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        leaf = jax.random.key_data(leaf)
    if leaf.is_fully_addressable:
        return np.asarray(leaf)
    return np.stack([np.asarray(shard.data) for shard in leaf.addressable_shards])
