"""How far a rewritten step's results may lie from those of `jax.jit`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# A leaf may differ by this much times its own largest finite magnitude.
TOLERANCES = {"float64": 1e-9, "float32": 1e-4, "float16": 1e-2, "bfloat16": 4e-2}
_NARROWER = 0.25
_NOISE_FACTOR = 10
# Adding an update to the state rounds, and so does decaying it.
_STATE_ROUNDINGS = 2


def tolerance(dtype: Any) -> float:
    """Zero for integers and bools. A complex type has that of its parts."""
    if not jnp.issubdtype(dtype, jnp.inexact):
        return 0.0
    return TOLERANCES.get(jnp.finfo(dtype).dtype.name, _NARROWER)


def first_difference(
    actual: Any,
    expected: Any,
    jittered: Any = None,
    *,
    before: Any = None,
    may_vanish: bool = False,
) -> str | None:
    """Describes the first leaf of `actual` that is not `expected` within the tolerance.

    Args:
        actual: The results to check.
        expected: Those of `jax.jit`.
        jittered: What `expected` becomes on `jitter`ed inputs. A leaf that is zero but for rounding
            has no scale of its own, and Adam amplifies one. It may differ as much more.
        before: The state that the step updated, where `expected` has its successor, and `None` for
            other subtrees: `(state, None)` for `(state, loss)`. Such a leaf is held to the scale of
            its change, since a wrong update is small beside the state.
        may_vanish: Whether a NaN or Inf in `expected` may have come from discarded work, and so be
            missing. None may ever appear.
    """
    structures: list[Any] = [jax.tree.structure(tree) for tree in (actual, expected)]
    if structures[0] != structures[1]:
        return "the structure is {}, not {}".format(*structures)
    others = zip(*(_leaves_like(expected, tree) for tree in (expected, jittered, before)))
    for (path, got), references in zip(jax.tree.leaves_with_path(actual), others):
        if difference := _leaf_difference(got, *references, may_vanish=may_vanish):
            return f"result{jax.tree_util.keystr(path)} {difference}"
    return None


def jitter(tree: Any, seed: int = 0) -> Any:
    """`tree` with each float array's elements moved up or down in their last bits. Zeros stay."""
    random = np.random.default_rng(seed)

    def moved(leaf: Any) -> Any:
        is_array = isinstance(leaf, jax.Array | np.ndarray) and not isinstance(leaf, jax.Ref)
        if not is_array or not jnp.issubdtype(leaf.dtype, jnp.inexact):
            return leaf
        # One factor for all would pass through a normalization, and leave its rounding as it was.
        up = random.integers(2, size=leaf.shape, dtype=bool)
        eps = float(jnp.finfo(leaf.dtype).eps)
        if isinstance(leaf, np.ndarray):
            return np.where(up, leaf * (1 + eps), leaf * (1 - eps)).astype(leaf.dtype)
        return jnp.where(up, leaf * (1 + eps), leaf * (1 - eps))

    return jax.tree.map(moved, tree)


def _leaves_like(tree: Any, partial: Any) -> list[Any]:
    """For each leaf of `tree` that of `partial`, in which `None` stands for any subtree."""
    structure: Any
    leaves, structure = jax.tree.flatten(partial, is_leaf=lambda node: node is None)
    subtrees = structure.flatten_up_to(tree)
    return [leaf for leaf, subtree in zip(leaves, subtrees) for _ in jax.tree.leaves(subtree)]


def _leaf_difference(
    actual: Any, expected: Any, jittered: Any, before: Any, *, may_vanish: bool
) -> str | None:
    types = [(t.shape, t.dtype, t.weak_type) for t in map(jax.typeof, (actual, expected))]
    if types[0] != types[1]:
        return f"is {jax.typeof(actual)!r}, not {jax.typeof(expected)!r}"
    if types[0][1] == jax.dtypes.float0:
        return None
    got, wanted = _on_host(actual), _on_host(expected)
    if not tolerance(dtype := wanted.dtype):
        return None if np.array_equal(got, wanted) else "differs"
    got, wanted = _widened(got), _widened(wanted)
    finite = np.isfinite(wanted)
    if (wrong := _special_mismatches(got, wanted, may_vanish)).any():
        return f"has {got[wrong][0]:.3g} in place of {wanted[wrong][0]:.3g}"

    def distance(other: Any, if_infinite: Any) -> np.ndarray:
        apart = np.abs(_widened(_on_host(other))[finite] - wanted[finite])
        return np.where(np.isfinite(apart), apart, if_infinite)

    error, size = np.abs(got[finite] - wanted[finite]), np.abs(wanted[finite])
    noise = np.zeros_like(size) if jittered is None else distance(jittered, 0)
    if error.max(initial=0) > _bound(dtype, size, noise):
        return f"is off by {error.max():.3g}, at a scale of {size.max():.3g}"
    if before is not None:
        change = distance(before, size)  # A best loss so far starts at Inf.
        rounding = _STATE_ROUNDINGS * float(jnp.finfo(dtype).eps) * size
        if (error - rounding).max(initial=0) > _bound(dtype, change, noise - rounding):
            return f"is off by {error.max():.3g}, in a change of {change.max():.3g}"
    return None


def _special_mismatches(got: np.ndarray, wanted: np.ndarray, may_vanish: bool) -> np.ndarray:
    """Where one has a NaN or Inf that the other lacks."""
    same = (got == wanted) | (np.isnan(got) & np.isnan(wanted))
    if may_vanish:
        return ~(same | np.isfinite(got) | np.isnan(wanted))
    return ~(same | (np.isfinite(got) & np.isfinite(wanted)))


def _bound(dtype: Any, sizes: np.ndarray, noise: np.ndarray) -> float:
    # XLA may flush subnormals to zero. It computes narrower types in float32, so theirs only round.
    info = jnp.finfo(dtype)
    flushed = float(jnp.finfo(np.float64 if info.bits == 64 else np.float32).tiny)
    least = max(flushed, float(info.smallest_subnormal))
    return tolerance(dtype) * sizes.max(initial=0) + _NOISE_FACTOR * noise.max(initial=0) + least


def _widened(values: np.ndarray) -> np.ndarray:
    return values.astype(np.complex128 if np.iscomplexobj(values) else np.float64)


def _on_host(leaf: Any) -> np.ndarray:
    if not isinstance(leaf, jax.Array):
        return np.asarray(leaf)
    if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        leaf = jax.random.key_data(leaf)
    if leaf.is_fully_addressable:
        return np.asarray(leaf)
    return np.stack([np.asarray(shard.data) for shard in leaf.addressable_shards])
