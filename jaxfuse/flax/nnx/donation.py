"""Which arrays of an NNX step are state."""

from jaxfuse._jax.dispatch import Call
from jaxfuse.donation.state import Match, buffer_type
from jaxfuse.flax.donation import children, flax_state, nodes
from jaxfuse.flax.nnx.packing import Packed


def nnx_state(call: Call, matches: list[Match]) -> list[Match]:
    """An object that isn't donated comes back with only its changed values, and those are its state."""
    matches = flax_state(call, matches, in_place=(Packed,))
    closed_over = len(call.leaves) - call.in_tree.num_leaves
    pairs = zip(nodes(call.in_tree, (Packed,), closed_over), nodes(call.out_tree, (Packed,), 0))
    for (_, before, inputs), (_, after, outputs) in pairs:
        if before != after and before.node_data() == after.node_data():
            matches = [match for match in matches if match[0][0] not in inputs]
            values = zip(children(before, inputs.start), children(after, outputs.start))
            matches += [(old, new) for (_, old), (_, new) in values if _alike(call, old, new)]
    return matches


def _alike(call: Call, inputs: range, outputs: range) -> bool:
    before = [buffer_type(call.in_avals[at]) for at in inputs]
    return bool(before) and before == [buffer_type(call.out_avals[at]) for at in outputs]
