"""Telling Flax's state from what only looks like state."""

from collections.abc import Iterator
from typing import Any

import jax
from flax.training.train_state import TrainState

from jaxfuse._jax.dispatch import Call
from jaxfuse.donation.state import Match


def flax_state(call: Call, matches: list[Match], in_place: tuple[type, ...] = ()) -> list[Match]:
    """Leaves out parameters that only have gradients returned, and a batch with its prediction.

    `in_place` are the kinds of node that always come back updated.
    """
    kinds = (TrainState, *in_place)
    owners = list(_owners(call.in_tree, kinds))
    if not any(owners):
        return matches
    owners[:0] = [None] * (len(call.leaves) - len(owners))  # Refs that the step closes over.
    new_owners = list(_owners(call.out_tree, kinds))

    def is_state(inputs: range, outputs: range) -> bool:
        if owners[inputs[0]] is TrainState:
            return new_owners[outputs[0]] is not None
        return owners[inputs[0]] in in_place or len(inputs) > 1

    return [match for match in matches if is_state(*match)]


def _owners(tree: Any, kinds: tuple[type, ...]) -> Iterator[type | None]:
    """For each leaf of a tree structure, which of these kinds of node it lies in."""
    kind, _ = tree.node_data() or (object, None)
    owner = next((each for each in kinds if issubclass(kind, each)), None)
    if owner or jax.tree_util.treedef_is_leaf(tree):
        yield from [owner] * tree.num_leaves
    else:
        for child in tree.children():
            yield from _owners(child, kinds)
