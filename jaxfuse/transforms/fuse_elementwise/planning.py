"""Which chains share a launch, and which are left to XLA."""

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence

from jax.extend.core import Var
from jax.sharding import Sharding

from jaxfuse.cost import Target
from jaxfuse.ir import Graph, primitives, size, variables
from jaxfuse.kernels.group import MAX_ELEMENTS, Group, Leaf, Operand, Shape
from jaxfuse.transforms.fuse_elementwise import profit
from jaxfuse.transforms.fuse_elementwise.buffers import Boundary, Threading, overwritten
from jaxfuse.transforms.fuse_elementwise.chains import MAX_BUFFERS, Chain, find_chains
from jaxfuse.transforms.fuse_elementwise.equations import is_elementwise
from jaxfuse.transforms.fuse_elementwise.placement import Placement, place

# Each leaf has its own code in a kernel, and its operands wait for all the others'.
MAX_LEAVES = 16


@dataclasses.dataclass(frozen=True)
class Kernel:
    """One launch.

    Attributes:
        group: What it computes, on each device's shards.
        chains: The chain behind each of the group's leaves.
        placements: The placement of each leaf.
        arguments: The variables that it reads.
    """

    group: Group
    chains: tuple[Chain, ...]
    placements: tuple[Placement, ...]
    arguments: tuple[Var, ...]


@dataclasses.dataclass(frozen=True)
class Launches:
    """The kernels for one jaxpr, and for each thing left out its position and the reason."""

    kernels: Sequence[Kernel]
    declined: Sequence[tuple[int, str]]


_Placed = tuple[Chain, Placement]


def plan(
    graph: Graph,
    *,
    spare_bytes: int | None,
    target: Target,
    min_ops: int,
    lacking: Collection[str],
    boundary: Boundary,
    shardings: Mapping[Var, Sharding | None] | None,
) -> Launches:
    """Plans the kernels of one jaxpr.

    Args:
        graph: The jaxpr.
        spare_bytes: What kernels may add to the peak, or `None` to take all that is legal.
        target: The device.
        min_ops: The fewest operations that make a chain.
        lacking: The operations that the back end doesn't have.
        boundary: What is known of the buffers of its inputs and outputs.
        shardings: What is known of the inputs' shardings, or `None` on one device.
    """
    chains = find_chains(graph, lacking)
    declined = list(_splits(graph, chains, lacking)) if spare_bytes is None else []
    threading = boundary.threading
    objections = None
    if spare_bytes is not None:
        objections = profit.Objections(graph, chains, boundary, target, spare_bytes)

    def decline(chains: Iterable[Chain], reason: str) -> None:
        declined.extend(
            (chain.positions[-1], f"a chain is left to XLA: {reason}") for chain in chains
        )

    def admit(chain: Chain) -> Placement | str:
        if objections and (objection := objections.to(chain)):
            return objection
        return Placement() if shardings is None else place(graph, chain, shardings, threading)

    placed: list[_Placed] = []
    for chain in chains:
        if chain.operations < min_ops:
            continue
        if isinstance(placement := admit(chain), str):
            decline([chain], placement)
        elif math.prod(placement.shard_shape(chain.shape)) > MAX_ELEMENTS:
            decline([chain], "its arrays have more than 2**31 elements")
        else:
            placed.append((chain, placement))

    if objections:
        fits = objections.affordable([chain for chain, _ in placed])
        waiting = (chain for (chain, _), ok in zip(placed, fits) if not ok)
        decline(waiting, "holding its operands for a shared launch could raise peak memory")
        placed = [each for each, ok in zip(placed, fits) if ok]

    pools = _pools(graph)
    kernels = []
    for alike in _alike(graph, placed, target):
        planned = [_kernel(graph, batch, threading, pools) for batch in _batches(alike)]
        leaves = [pair for each in planned for pair in zip(each.chains, each.group.leaves)]
        if objections and (objection := objections.to_sharing(leaves, len(planned))):
            decline((chain for chain, _ in alike), objection)
        else:
            kernels += planned
    return Launches(kernels, declined)


def _splits(
    graph: Graph, chains: Sequence[Chain], lacking: Collection[str]
) -> Iterator[tuple[int, str]]:
    """The elementwise equations on arrays that no kernel can hold, though their neighbours fit."""
    chained = {position for chain in chains for position in chain.positions}
    for position, eqn in enumerate(graph.eqns):
        name = eqn.primitive.name
        if position in chained or name not in primitives.ELEMENTWISE or size(eqn.outvars[0]) < 2:
            continue
        neighbours = *graph.predecessors[position], *graph.successors[position]
        if not chained.isdisjoint(neighbours) and not is_elementwise(eqn, lacking):
            what = f"{name} on {eqn.invars[-1].aval.dtype}"
            yield position, f"a chain is split at {what}, which the back end can't run as given"


def _alike(graph: Graph, placed: Iterable[_Placed], target: Target) -> list[list[_Placed]]:
    """The chains that can share launches."""

    def order(each: _Placed) -> tuple[bool, Shape, int]:
        chain, _ = each
        # Small leaves go by shape, which makes equal groups. Large ones go as their operands become
        # ready, so that few wait at a time.
        large = chain.size > target.launch_bound_elements
        ready = max(graph.producers(chain.dense_operands), default=-1)
        return large, () if large else chain.shape, ready

    found: dict[Hashable, list[_Placed]] = defaultdict(list)
    for chain, placement in placed:
        found[chain.phase, chain.translation.formula, placement.mesh].append((chain, placement))
    return [sorted(alike, key=order) for alike in found.values()]


def _batches(alike: Sequence[_Placed]) -> list[Sequence[_Placed]]:
    translation = alike[0][0].translation
    buffers = len(translation.operands) + len(translation.results) + len(translation.sums)
    count = max(1, min(MAX_LEAVES, MAX_BUFFERS // buffers))
    return [alike[start : start + count] for start in range(0, len(alike), count)]


def _pools(graph: Graph) -> dict[Var, Var]:
    """For each scalar that is only ever added to others, the sum that it ends up in."""
    pools: dict[Var, Var] = {}
    for eqn in reversed(graph.eqns):
        if eqn.primitive.name == "add" and eqn.outvars[0].aval.shape == ():
            total = pools.get(eqn.outvars[0], eqn.outvars[0])
            for var in variables(eqn.invars):
                once = len(graph.consumers(var)) == 1 and eqn.invars[0] is not eqn.invars[1]
                if once and var not in graph.returned:
                    pools[var] = total
    return pools


def _kernel(
    graph: Graph, batch: Sequence[_Placed], threading: Threading, pools: Mapping[Var, Var]
) -> Kernel:
    readers = Counter(var for chain, _ in batch for var, _ in chain.translation.operands)
    position = {var: index for index, var in enumerate(readers)}
    leaves = []
    previous: list[Hashable] = []
    for chain, placement in batch:
        shape = placement.shard_shape(chain.shape)
        operands = tuple(
            Operand(position[var], shape if seen == chain.shape else seen)
            for var, seen in chain.translation.operands
        )
        overwrites = tuple(
            position[var] if var is not None and readers[var] == 1 else None
            for var in overwritten(graph, chain, threading)
        )
        totals: list[Hashable] = [(pools.get(v, v), placement.axes) for v in chain.translation.sums]
        pooled = tuple(i for i, (own, other) in enumerate(zip(totals, previous)) if own == other)
        leaves.append(Leaf(shape, operands, overwrites, pooled))
        previous = totals
    chains, placements = zip(*batch)
    return Kernel(
        Group(chains[0].translation.formula, tuple(leaves)), chains, placements, (*readers,)
    )
