"""Where a kernel should beat XLA's own fusion.

XLA runs a large leaf at the speed of memory, and fuses a chain into whatever makes or reads its
values. What it leaves is the cost of one launch for each of many small leaves of state.
"""

from collections.abc import Sequence

import numpy as np
from jax.extend.core import Var

from jaxfuse.graph import Graph, Timeline, nbytes, size
from jaxfuse.passes.fuse_elementwise.chains import Chain

# Up to here, moving a leaf's bytes takes a GPU less time than launching a kernel does.
SMALL_ELEMENTS = 2**16
# Fewer launches than this are not worth the time to compile a kernel.
MIN_LEAVES = 8
_SHARE_OF_PEAK = 0.01


def objection(graph: Graph, chain: Chain, inputs: frozenset[Var]) -> str | None:
    """Why a chain is better left to XLA, whatever it is grouped with. `inputs` are the jaxpr's."""
    translation = chain.translation
    returned = translation.results and graph.returned.issuperset(translation.results)
    if not returned or inputs.isdisjoint(chain.dense_operands):
        return "it updates no state, and XLA fuses it with its neighbours"
    if chain.size > SMALL_ELEMENTS:
        return "its arrays are large enough for XLA's own kernel to be bound by memory"
    arrays = [var for var, _ in translation.operands if size(var) > 1] + list(translation.results)
    if any(size(var) < chain.size or var.aval.dtype == np.bool_ for var in arrays):
        return "its broadcasts or masks could need launches of their own"
    return None


def affordable(graph: Graph, chains: Sequence[Chain]) -> list[bool]:
    """For each chain, whether its gradient can wait for the others' without raising the peak."""

    def held(chain: Chain) -> int:
        return sum(nbytes(var) for var in chain.dense_operands if var in graph.producer)

    costs = [held(chain) for chain in chains]
    if not any(costs):
        return [True] * len(chains)
    budget = _SHARE_OF_PEAK * (sum(map(nbytes, graph.invars)) + Timeline(graph).peak)
    fits = [False] * len(chains)
    for index in sorted(range(len(chains)), key=costs.__getitem__):
        budget -= costs[index]
        fits[index] = budget >= 0
    return fits
