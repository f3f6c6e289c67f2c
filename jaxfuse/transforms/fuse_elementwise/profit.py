"""Where a kernel should beat XLA's own fusion.

XLA runs a large leaf at the speed of memory, and fuses a chain into whatever makes or reads its
values. What it leaves is the cost of one launch for each of many small leaves of state. A kernel
fuses with nothing, so it saves launches only where all that it reads is in memory anyway.
"""

import functools
from collections.abc import Sequence

import numpy as np
from jax.extend.core import Var

from jaxfuse.analysis.twins import first_twins
from jaxfuse.cost import Target
from jaxfuse.cost.stored import ALIGNMENT, is_surely_stored
from jaxfuse.ir import Graph, nbytes, primitives, size
from jaxfuse.kernels.group import Leaf
from jaxfuse.transforms.fuse_elementwise.buffers import Boundary, overwritten
from jaxfuse.transforms.fuse_elementwise.chains import Chain

_SCALAR_WORK = primitives.ELEMENTWISE | {"stage"}


class Objections:
    """Why chains are better left to XLA."""

    def __init__(
        self,
        graph: Graph,
        chains: Sequence[Chain],
        boundary: Boundary,
        target: Target,
        spare_bytes: int,
    ) -> None:
        self._target, self._spare_bytes = target, spare_bytes
        self._graph, self._chains, self._boundary = graph, chains, boundary

    def to(self, chain: Chain) -> str | None:
        """The objection to one chain, whatever it is grouped with."""
        graph, results = self._graph, chain.translation.results
        if not self._updates_state(chain):
            return "it updates no state, and XLA fuses it with its neighbours"
        if chain.size > self._target.launch_bound_elements:
            return "its arrays are large enough for XLA's own kernel to be bound by memory"
        arrays = [*(var for var, _ in chain.translation.operands if size(var) > 1), *results]
        if any(size(var) < chain.size or var.aval.dtype == np.bool_ for var in arrays):
            return "its broadcasts or masks could need launches of their own"
        threading = self._boundary.threading
        for result, taken in zip(results, overwritten(graph, chain, threading)):
            if result in threading and taken is None:
                return "the old state is still needed, so XLA would have to copy it"
            if result not in threading and not self._boundary.fresh:
                return "which buffers its results take is decided further out, and may need copies"
        if not all(map(self._is_stored, chain.dense_operands)):
            return "XLA may fuse it with what computes its operands"
        inside = set(chain.positions)
        readers = {p for var in arrays for p in graph.consumers(var) if p not in inside}
        if not readers <= self._before_updates or any(
            not inside.issuperset(graph.consumers(var)) for var in results
        ):
            return "XLA may fuse it with another reader of its arrays"
        return None

    def to_sharing(self, leaves: Sequence[tuple[Chain, Leaf]], launches: int) -> str | None:
        """The objection to running these chains in that many launches."""
        if len(leaves) < self._target.least_shared_launches:
            return "too few others could share its launch"
        threading = self._boundary.threading
        for chain, leaf in leaves:
            pairs = zip(chain.translation.results, leaf.overwrites)
            if any(result in threading and taken is None for result, taken in pairs):
                return "the old state is still needed, so XLA would have to copy it"
        operands = {var for chain, _ in leaves for var, _ in chain.translation.operands}
        scalars = len({self._first_equal.get(v, v) for v in operands if not self._is_stored(v)})
        sums = sum(len(chain.translation.sums) - len(leaf.pooled) for chain, leaf in leaves)
        if launches + scalars + sums >= len(leaves):
            return "its scalars and sums would need as many launches as it saves"
        if ALIGNMENT * (scalars + sums + launches) > self._spare_bytes and scalars + sums:
            return "the step is so small that the kernel's scalars would raise peak memory"
        return None

    @functools.cached_property
    def _first_equal(self) -> dict[Var, Var]:
        """A scalar that is computed again for each leaf is one value to XLA."""
        is_scalar = lambda eqn: eqn.primitive.name in _SCALAR_WORK and not eqn.outvars[0].aval.shape
        return first_twins(self._graph, is_scalar)

    def _updates_state(self, chain: Chain) -> bool:
        graph, results = self._graph, chain.translation.results
        reads_input = any(var not in graph.producer for var in chain.dense_operands)
        return bool(results) and graph.returned.issuperset(results) and reads_input

    @functools.cached_property
    def _before_updates(self) -> set[int]:
        """The equations that updates wait for, such as the forward pass."""
        updates = filter(self._updates_state, self._chains)
        positions = {position for chain in updates for position in chain.positions}
        return self._graph.ancestors(positions) - positions

    def _is_stored(self, var: Var) -> bool:
        return is_surely_stored(self._graph, var, self._boundary.stored)

    def affordable(self, chains: Sequence[Chain]) -> list[bool]:
        """For each chain, whether its gradient can wait for the others' without raising the peak."""
        graph = self._graph
        costs = [
            sum(nbytes(v) for v in each.dense_operands if v in graph.producer) for each in chains
        ]
        spare, fits = self._spare_bytes, [False] * len(chains)
        for index in sorted(range(len(chains)), key=costs.__getitem__):
            spare -= costs[index]
            fits[index] = spare >= 0
        return fits
