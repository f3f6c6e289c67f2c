"""Giving a fresh `TrainState` the types and devices that it will have after a step.

`TrainState.create` leaves Python numbers and arrays on no device in particular. The state comes
back from a step as committed arrays, for which `jit` would compile a second time.
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax.training.train_state import TrainState
from jax.sharding import Mesh, NamedSharding, Sharding

from jaxfuse._jax.dispatch import Call, Jit
from jaxfuse.flax.placement import as_shape, committed_sharding, place
from jaxfuse.ir import walk

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def is_fresh(argument: Any) -> bool:
    return isinstance(argument, TrainState) and isinstance(argument.step, int)


def settle(jit: Jit, arguments: Arguments, *, stated_shardings: bool) -> Arguments:
    """`arguments`, with each `TrainState` among them as `jit` would return it."""
    if not _states(arguments):
        return arguments
    arguments = _with_states(arguments, _placed(jit, arguments, stated_shardings))
    returned = _states(jit.jitted.eval_shape(*arguments[0], **arguments[1]))
    return _with_states(arguments, [_typed(state, returned) for state in _states(arguments)])


def _is_state(node: Any) -> bool:
    return isinstance(node, TrainState)


def _states(tree: Any) -> list[TrainState]:
    return list(filter(_is_state, jax.tree.leaves(tree, is_leaf=_is_state)))


def _with_states(arguments: Arguments, states: list[TrainState]) -> Arguments:
    remaining = iter(states)
    return jax.tree.map(
        lambda node: next(remaining) if _is_state(node) else node, arguments, is_leaf=_is_state
    )


def _placed(jit: Jit, arguments: Arguments, stated_shardings: bool) -> list[TrainState]:
    """The states, with each uncommitted leaf where the step runs."""
    states = _states(arguments)
    given = list(filter(None, map(committed_sharding, jax.tree.leaves(arguments))))
    stated = [jax.tree.map(lambda _: None, state) for state in states]
    if stated_shardings or not given:
        call = jit.call(*arguments)
        given += filter(None, (*call.in_shardings, *call.out_shardings, *_meshes_used(call)))
        tree: Any = call.in_tree
        stated = _states(tree.unflatten(call.in_shardings[len(call.leaves) - tree.num_leaves :]))
    if (default := _replicated(given)) is None:
        return states

    def put(leaf: Any, sharding: Sharding | None) -> Any:
        return leaf if committed_sharding(leaf) else place(leaf, sharding or default)

    return [jax.tree.map(put, *pair) for pair in zip(states, stated)]


def _meshes_used(call: Call) -> Iterator[Sharding]:
    """A sharding on the mesh of `jax.set_mesh`, and of each `shard_map` or constraint."""
    meshes = [jax.sharding.get_mesh()]
    for eqn, _ in walk(call.program.jaxpr):
        meshes.append(getattr(eqn.params.get("sharding"), "mesh", eqn.params.get("mesh")))
    return (NamedSharding(m, jax.P()) for m in meshes if isinstance(m, Mesh) and not m.empty)


def _replicated(shardings: list[Sharding]) -> Sharding | None:
    for sharding in shardings:
        if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, Mesh):
            return NamedSharding(sharding.mesh, jax.P())
    return next((s for s in shardings if s.num_devices == 1), None)


def _typed(state: TrainState, returned: list[TrainState]) -> TrainState:
    """A weak scalar that comes back strong, as the scale of a `DynamicScale` does, starts so."""

    def strengthen(leaf: Any, after: jax.ShapeDtypeStruct) -> Any:
        before = as_shape(leaf)
        if not before.weak_type or after.weak_type or before.dtype != after.dtype:
            return leaf
        if isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf.update(weak_type=False)
        return jnp.asarray(
            leaf if isinstance(leaf, jax.Array) else jax.device_put(leaf), after.dtype
        )

    structure: Any = jax.tree.structure(state)
    alike = (each for each in returned if structure == jax.tree.structure(each))
    successor = next(alike, None)
    return state if successor is None else jax.tree.map(strengthen, state, successor)
