"""Where a kernel should beat XLA's own fusion.

XLA runs a large leaf at the speed of memory, and fuses a chain into whatever makes or reads its
values. What it leaves is the cost of one launch for each of many small leaves of state. A kernel
fuses with nothing, so it saves launches only where all that it reads is in memory anyway.
"""

import functools
import math
from collections.abc import Hashable, Sequence

import numpy as np
from jax.extend.core import JaxprEqn, Var

from jaxfuse.graph import Graph, Timeline, nbytes, primitives, size
from jaxfuse.kernels.group import Leaf
from jaxfuse.passes.fuse_elementwise.buffers import Boundary, overwritten
from jaxfuse.passes.fuse_elementwise.chains import Chain

# Up to here, moving a leaf's bytes takes a GPU less time than launching a kernel does.
SMALL_ELEMENTS = 2**16
# Fewer launches than this are not worth the time to compile a kernel.
MIN_LEAVES = 8
_SHARE_OF_PEAK = 0.01
# XLA gives each temporary at least this many bytes.
_ALIGNMENT = 256
# XLA gives a sum a launch of its own if it is this long and has this many results, and else fuses it
# with its reader. A very long one is split in two, and the second part needs a wider result.
_LONG_SUM, _LEAST_RESULTS = 256, 8
_SPLIT_SUM, _LEAST_RESULTS_IF_SPLIT = 4096, 128
_SCALAR_WORK = primitives.ELEMENTWISE | {"stage"}
_WRITE_TO_MEMORY = primitives.EQUALIZERS | {"cond", "reduce_scatter", "scan", "while"}


class Objections:
    """Why chains are better left to XLA."""

    def __init__(self, graph: Graph, chains: Sequence[Chain], boundary: Boundary) -> None:
        self._graph, self._chains, self._boundary = graph, chains, boundary

    def to(self, chain: Chain) -> str | None:
        """The objection to one chain, whatever it is grouped with."""
        graph, results = self._graph, chain.translation.results
        if not self._updates_state(chain):
            return "it updates no state, and XLA fuses it with its neighbours"
        if chain.size > SMALL_ELEMENTS:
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
        if len(leaves) < MIN_LEAVES:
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
        if _ALIGNMENT * (scalars + sums + launches) > self._spare_bytes and scalars + sums:
            return "the step is so small that the kernel's scalars would raise peak memory"
        return None

    @functools.cached_property
    def _spare_bytes(self) -> float:
        return _SHARE_OF_PEAK * sum(map(nbytes, self._graph.invars))

    @functools.cached_property
    def _first_equal(self) -> dict[Var, Var]:
        """A scalar that is computed again for each leaf is one value to XLA."""
        first: dict[Var, Var] = {}
        computed: dict[Hashable, Var] = {}
        for eqn in self._graph.eqns:
            if eqn.primitive.name in _SCALAR_WORK and eqn.outvars[0].aval.shape == ():
                operands = [first.get(a, a) if isinstance(a, Var) else repr(a) for a in eqn.invars]
                key = eqn.primitive, repr(eqn.params), *operands
                first[eqn.outvars[0]] = computed.setdefault(key, eqn.outvars[0])
        return first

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
        """Whether `jit`'s program has this value in memory too."""
        while (position := self._graph.producer_of(var)) is not None:
            eqn = self._graph.eqns[position]
            if not _keeps_the_elements(eqn):
                return eqn.primitive.name in _WRITE_TO_MEMORY or _is_long_reduction(eqn)
            if not isinstance(source := eqn.invars[0], Var):
                return False
            var = source
        return var in self._boundary.stored


def _keeps_the_elements(eqn: JaxprEqn) -> bool:
    """Whether the result is the operand's buffer, seen in another shape."""
    name = eqn.primitive.name
    if name == "reshape":
        return eqn.params["dimensions"] is None
    views = "broadcast_in_dim", "pvary", "reduce_sum", "squeeze"
    return name in views and size(eqn.invars[0]) == size(eqn.outvars[0])


def _is_long_reduction(eqn: JaxprEqn) -> bool:
    """Over leading or trailing dimensions. Others may become an ordinary loop."""
    if eqn.primitive.name != "reduce_sum":
        return False
    shape, axes = eqn.invars[0].aval.shape, eqn.params["axes"]
    reduced = [axis in axes for axis, length in enumerate(shape) if length > 1]
    at_one_end = reduced in (sorted(reduced), sorted(reduced, reverse=True))
    length = math.prod(shape[axis] for axis in axes)
    least_results = _LEAST_RESULTS if length <= _SPLIT_SUM else _LEAST_RESULTS_IF_SPLIT
    return at_one_end and length >= _LONG_SUM and size(eqn.outvars[0]) >= least_results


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
