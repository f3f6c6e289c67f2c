"""Putting arrays, shapes and traced values on devices."""

from typing import Any

import jax
from jax.sharding import NamedSharding, Sharding


def place(tree: Any, shardings: Any) -> Any:
    """`jax.device_put` that takes shapes too. `shardings` has one for each leaf."""

    def put(leaf: Any, sharding: Sharding) -> Any:
        if getattr(leaf, "sharding", None) == sharding and getattr(leaf, "committed", True):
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
