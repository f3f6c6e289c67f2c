"""Generated sequences of calls that donate: nothing is lost, and each leaf keeps its buffer."""

from typing import NamedTuple

import jax
import numpy as np
from jax import P

import jaxfuse
from generated.meshes import Mesh
from jaxfuse.tolerance import first_difference

UPDATES = {
    "decay": lambda leaf, other, table: 0.9 * leaf,
    "follow": lambda leaf, other, table: 0.5 * leaf + other,
    "closed_over": lambda leaf, other, table: leaf * table,
}
# None is like `other` and depends on it, which would make that a state too.
METRICS = {
    "none": lambda leaf, other, table: None,
    "scalar": lambda leaf, other, table: (leaf * other).max(),
    "like_state": lambda leaf, other, table: 2 * leaf,
    "closed_over": lambda leaf, other, table: leaf - table,
}


class Call(NamedTuple):
    """`tie` says which two arguments are one array: "none", "state" or "other"."""

    trains: bool
    tie: str = "none"
    times: int = 1


class Donating(NamedTuple):
    updates: tuple[str, ...]
    metric: str
    calls: tuple[Call, ...]
    mesh: Mesh | None = None


def check_donation(case):
    rng = np.random.default_rng(0)
    # JAX embeds a small constant, and passes a large one as an argument.
    table, other, *leaves = rng.normal(size=(2 + len(case.updates), 64, 64)).astype(np.float32)
    where = case.mesh and jax.NamedSharding(case.mesh.made(), P(*case.mesh.w))

    def step(state, other, trains, table):
        if not trains:
            return other.max()
        new = [UPDATES[name](leaf, other, table) for name, leaf in zip(case.updates, state)]
        return METRICS[case.metric](state[0], other, table), new

    def arguments(tie, put):
        state = [put(leaf) for leaf in leaves]
        if tie == "state":
            state[-1] = state[0]
        return state, state[0] if tie == "other" else put(other)

    closed_over = jax.device_put(table)
    fused = jaxfuse.fuse(
        lambda *args: step(*args, closed_over), donate=True, strict=True, static_argnums=2
    )
    for call in case.calls:
        expected = step(*arguments(call.tie, np.asarray), call.trains, table)
        for _ in range(call.times):
            # A copy on the device: an array that shares NumPy's memory can't be donated.
            state, second = arguments(call.tie, lambda leaf: _copy(jax.device_put(leaf, where)))
            keeps_buffers = call.trains and call.tie == "none" and not case.mesh
            buffers = keeps_buffers and _buffers(state)
            actual = fused(state, second, call.trains)
            difference = first_difference(actual, expected)
            assert difference is None, difference
            kept = [closed_over, second, *([] if call.trains else state)]
            assert not any(leaf.is_deleted() for leaf in kept), "an array was lost"
            assert not keeps_buffers or _buffers(actual[1]) == buffers, "a leaf changed buffers"


_copy = jax.jit(lambda leaf: leaf + 0)


def _buffers(leaves):
    return [leaf.unsafe_buffer_pointer() for leaf in leaves]
