"""Which arrays of an NNX step are state."""

from collections.abc import Iterator
from typing import Any

from jaxfuse._jax.dispatch import Call
from jaxfuse.donation.state import Match, buffer_type
from jaxfuse.flax.donation import flax_state
from jaxfuse.flax.nnx.packing import Packed


def nnx_state(call: Call, matches: list[Match]) -> list[Match]:
    """An object that isn't donated comes back with only its changed values, and those are its state."""
    matches = flax_state(call, matches, in_place=(Packed,))
    closed_over = len(call.leaves) - call.in_tree.num_leaves
    pairs = zip(_objects(call.in_tree, closed_over), _objects(call.out_tree, 0))
    for (before, inputs), (after, outputs) in pairs:
        if before != after and before.node_data() == after.node_data():
            matches = [match for match in matches if match[0][0] not in inputs]
            values = zip(_children(before, inputs.start), _children(after, outputs.start))
            matches += [(old, new) for (_, old), (_, new) in values if _alike(call, old, new)]
    return matches


def _alike(call: Call, inputs: range, outputs: range) -> bool:
    before = [buffer_type(call.in_avals[at]) for at in inputs]
    return bool(before) and before == [buffer_type(call.out_avals[at]) for at in outputs]


def _objects(tree: Any, start: int) -> Iterator[tuple[Any, range]]:
    """Each `Packed` in a tree structure, with the positions of its leaves."""
    for child, leaves in _children(tree, start):
        is_packed = (child.node_data() or (None,))[0] is Packed
        yield from [(child, leaves)] if is_packed else _objects(child, leaves.start)


def _children(tree: Any, start: int) -> Iterator[tuple[Any, range]]:
    for child in tree.children():
        yield child, range(start, start := start + child.num_leaves)
