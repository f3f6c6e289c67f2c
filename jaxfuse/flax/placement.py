"""Putting arrays, shapes and traced values on devices."""

from typing import Any

import jax
from jax.sharding import NamedSharding, Sharding


def committed_sharding(leaf: Any) -> Sharding | None:
    if isinstance(leaf, jax.ShapeDtypeStruct) or (isinstance(leaf, jax.Array) and leaf.committed):
        return leaf.sharding
    return None


def as_shape(leaf: Any) -> jax.ShapeDtypeStruct:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf
    aval, sharding = jax.typeof(leaf), committed_sharding(leaf)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)


def place(tree: Any, shardings: Any) -> Any:
    """`jax.device_put` that takes shapes too. `shardings` has one for each leaf."""

    def put(leaf: Any, sharding: Sharding) -> Any:
        if committed_sharding(leaf) == sharding:
            return leaf
        if isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf.update(sharding=sharding)
        return jax.device_put(leaf, sharding)

    return jax.tree.map(put, tree, shardings)


def constrain(value: Any, sharding: Any) -> Any:
    """States the sharding of a traced value, on a mesh with automatic or explicit axes."""
    if sharding is None:
        return value
    named = isinstance(sharding, NamedSharding)
    mesh = sharding.mesh if named else jax.sharding.get_abstract_mesh()
    if mesh.explicit_axes:
        return jax.sharding.reshard(value, sharding)
    return jax.lax.with_sharding_constraint(value, sharding)
