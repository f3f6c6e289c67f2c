"""Telling Flax's state from what only looks like state."""

from collections.abc import Iterator
from typing import Any

from flax.training.train_state import TrainState

from jaxfuse._jax.dispatch import Call
from jaxfuse.donation.state import Match


def flax_state(call: Call, matches: list[Match], in_place: tuple[type, ...] = ()) -> list[Match]:
    """Leaves out parameters that only have gradients returned, and a batch with its prediction.

    `in_place` are the kinds of node that always come back updated.
    """
    kinds, closed_over = (TrainState, *in_place), len(call.leaves) - call.in_tree.num_leaves
    owners = {at: kind for kind, _, own in nodes(call.in_tree, kinds, closed_over) for at in own}
    if not owners:
        return matches
    returned = {at for *_, own in nodes(call.out_tree, kinds, 0) for at in own}

    def is_state(inputs: range, outputs: range) -> bool:
        if owners.get(inputs[0]) is TrainState:
            return outputs[0] in returned
        return inputs[0] in owners or len(inputs) > 1

    return [match for match in matches if is_state(*match)]


def nodes(tree: Any, kinds: tuple[type, ...], start: int) -> Iterator[tuple[type, Any, range]]:
    """The outermost nodes of these kinds in a tree structure, with the positions of their leaves."""
    kind, _ = tree.node_data() or (object, None)
    if owner := next((each for each in kinds if issubclass(kind, each)), None):
        yield owner, tree, range(start, start + tree.num_leaves)
    else:
        for child, leaves in children(tree, start):
            yield from nodes(child, kinds, leaves.start)


def children(tree: Any, start: int) -> Iterator[tuple[Any, range]]:
    """Each with the positions of its leaves, if those of `tree` begin at `start`."""
    for child in tree.children():
        yield child, range(start, start := start + child.num_leaves)
